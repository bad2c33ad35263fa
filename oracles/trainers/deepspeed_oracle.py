"""Runs the printed configs and code through DeepSpeed, Transformers and PEFT.

DeepSpeed's parser takes each config for the job's own number of ranks. Then the printed code runs
on one CPU rank, with a tiny model of the same family, and takes a whole step. That shows the real
types of the master weights and moments. Adapters are counted on the full model, with no storage.
"""

import contextlib
import io
import json
import logging
import os
import sys
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.utils.cpp_extension

from oracles.trainers.cases import Case, Options
from oracles.trainers.checks import DTYPE_NAMES, check
from roofcast.models.checkpoints.catalogue import shipped_models
from roofcast.models.training.rank_parameters import RankParameters

_TINY = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 32),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_hidden_layers"), 2),
    "vocab_size": 64,
}
_LIGER_DEFAULTS = {"fused_linear_cross_entropy": True, "rms_norm": True}
_NOT_SHAPES = ("ids", "quantization_config", "layer_types", "torch_dtype", "architectures")
# PEFT gives some fused projections one adapter, where roofcast counts one for each part.
_ADAPTER_TOLERANCE = 0.3


def random_model(case: Case, changes: Options, dtype: str = "bfloat16") -> Any:
    """Return the case's model with a changed config, and with random weights."""
    import transformers

    shape = shipped_models()[case.trainer.model.name]
    values = {key: value for key, value in shape.items() if key not in _NOT_SHAPES} | changes
    config = transformers.AutoConfig.for_model(**values)
    model: torch.nn.Module = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    return model


def _check_adapters(case: Case, adapters: Any) -> None:
    import peft

    layers = 2
    with torch.device("meta"):
        model = peft.get_peft_model(random_model(case, {"num_hidden_layers": layers}), adapters)
    real = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    holdings = RankParameters(case.trainer.model, case.trainer.job)
    sized = sum(holdings.layer(layer).trained for layer in case.trainer.model.stack[:layers])
    assert abs(real / sized - 1) < _ADAPTER_TOLERANCE, f"{real:,} adapter weights, not {sized:,}"


def _parsed(case: Case, config: Options) -> Options:
    from deepspeed.runtime.config import DeepSpeedConfig

    ranks = SimpleNamespace(get_data_parallel_world_size=lambda: case.trainer.job.gpus)
    parsed = DeepSpeedConfig(config, mpu=ranks)
    zero = parsed.zero_config
    offloads = {
        "gradients": zero.offload_optimizer and zero.stage >= 2,
        "optimizer": zero.offload_optimizer,
        "weights": zero.offload_param and zero.stage == 3,
    }
    return {
        "dp": parsed.world_size,
        "micro_batch": parsed.train_micro_batch_size_per_gpu,
        "passes": parsed.gradient_accumulation_steps,
        "zero": int(zero.stage),
        "offload": [part for part, is_on in offloads.items() if is_on],
        "gpu_update_share": round(1 - getattr(zero.offload_optimizer, "ratio", 1), 6),
    }


def for_one_cpu(config: Options) -> str:
    """The same config for one rank, with the host in place of a drive and no pinned memory."""
    own = json.loads(json.dumps(config))
    del own["train_batch_size"]
    if "fp16" in own:  # the usual scale overflows at first, and those steps are skipped
        own["fp16"]["loss_scale"] = 1
    for section in own["zero_optimization"].values():
        if isinstance(section, dict):
            section |= {"device": "cpu", "pin_memory": False}
    return json.dumps(own)


def _run_code(case: Case) -> tuple[Options, Options, Options | None]:
    """Return the code's variables, how it loaded the model, and its choice of Liger's kernels."""
    import peft
    import transformers

    def load(source: str, **options: Any) -> torch.nn.Module:
        assert source == case.trainer.model.source
        return random_model(case, _TINY, options["dtype"])

    variables: Options = {}
    with (
        mock.patch.object(
            transformers.AutoModelForCausalLM, "from_pretrained", side_effect=load
        ) as loading,
        mock.patch("transformers.integrations.liger.apply_liger_kernel") as liger,
        mock.patch("peft.LoraConfig", wraps=peft.LoraConfig) as adapters,
    ):
        exec(case.printed.settings_code, variables)
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    if adapters.called:
        _check_adapters(case, peft.LoraConfig(**adapters.call_args.kwargs))
    return variables, dict(loading.call_args.kwargs), liger.call_args and liger.call_args.args[1]


def _trainers_engine(args: Any, model: torch.nn.Module) -> Any:
    """Start DeepSpeed as the Trainer does, after its check of the config against the arguments."""
    import deepspeed

    args.hf_deepspeed_config.trainer_config_finalize(args, model, num_training_steps=1)
    config = args.hf_deepspeed_config.config
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = None if "optimizer" in config else torch.optim.AdamW(trained)
    started = deepspeed.initialize(
        model=model, model_parameters=trained, optimizer=optimizer, config=config
    )
    return started[0]


def _states(engine: Any) -> Options:
    """Take a step, and read the types that the optimizer then holds."""
    for _ in range(engine.gradient_accumulation_steps()):
        tokens = torch.zeros((1, 4), dtype=torch.long)
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()
    states = engine.basic_optimizer.state
    updated, state = next(iter(states.items()))
    return {
        "updated": DTYPE_NAMES[str(updated.dtype)],
        "moments": DTYPE_NAMES[str(state["exp_avg"].dtype)],
    }


def _model_facts(model: Any, loading: Options, liger: Options | None) -> Options:
    kernels = {} if liger is None else _LIGER_DEFAULTS | liger
    is_4_bit = getattr(loading.get("quantization_config"), "load_in_4bit", False)
    adapters = getattr(model, "peft_config", {}).get("default")
    loss = "fused" if kernels.get("cross_entropy") else "plain"
    return {
        "weights": "nf4" if is_4_bit else DTYPE_NAMES[f"torch.{loading['dtype']}"],
        "attention": "eager" if loading.get("attn_implementation") == "eager" else "fused",
        "loss": "fused_linear" if kernels.get("fused_linear_cross_entropy") else loss,
        "fused_ops": kernels.get("rms_norm", False),
        "method": "full" if not adapters else "dora" if adapters.use_dora else "lora",
    }


def _resolve(case: Case) -> Options:
    import transformers

    settings = json.loads(case.printed.settings)
    has_deepspeed = case.printed.settings_for == "DeepSpeed"
    resolved = _parsed(case, settings) if has_deepspeed else {"offload": []}
    Path("ds_config.json").write_text(for_one_cpu(settings) if has_deepspeed else "")
    Path("training_args.json").write_text(case.printed.settings)
    checkpointing = transformers.PreTrainedModel.activation_checkpointing_enable
    with mock.patch.object(
        transformers.PreTrainedModel,
        checkpointing.__name__,
        autospec=True,
        side_effect=checkpointing,
    ) as recomputing:
        variables, loading, liger = _run_code(case)
    model = variables["model"]
    engine = variables.get("engine")
    recomputes = recomputing.called
    swaps = recomputes and recomputing.call_args.kwargs.get("offload")
    if args := variables.get("args"):
        recomputes = args.activation_checkpointing
        swaps = (args.activation_checkpointing_kwargs or {}).get("offload")
        liger = args.liger_kernel_config or {} if args.use_liger_kernel else None
        resolved["micro_batch"] = args.per_device_train_batch_size
        resolved["passes"] = args.gradient_accumulation_steps
        if has_deepspeed:
            engine = _trainers_engine(args, model)
        else:
            resharded = (args.fsdp_config or {}).get("reshard_after_forward", True)
            resolved["zero"] = (3 if resharded else 2) if args.fsdp else 0
            trained = next(weight for weight in model.parameters() if weight.requires_grad)
            resolved["updated"] = DTYPE_NAMES[str(trained.dtype)]
    if engine and case.trainer.job.optimizer in ("adam", "adamw"):
        resolved |= _states(engine)
    if swaps:
        resolved["offload"].insert(0, "activations")
    resolved["recompute"] = "full" if recomputes else "none"
    return resolved | _model_facts(model, loading, liger)


def resolve(case: Case) -> Options:
    """Return what the tools make of a case, in a folder that holds its printed files."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        return _resolve(case)


def start_one_rank() -> None:
    """Make one CPU rank, and stand in for DeepSpeed's kernels, which need a compiler."""
    ranks = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    os.environ |= {"DS_ACCELERATOR": "cpu", "HF_HUB_OFFLINE": "1", **ranks}
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    warnings.simplefilter("ignore")
    logging.disable()
    vars(torch.utils.cpp_extension)["load"] = mock.MagicMock()
    import deepspeed

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None
    deepspeed.init_distributed("gloo")
    accelerator = deepspeed.get_accelerator()
    for name in ("CPUAdam", "FusedAdam", "CPULion", "FusedLion", "PinMemory"):
        getattr(deepspeed.ops.op_builder, f"{name}Builder").load = mock.MagicMock()
    type(accelerator).is_fp16_supported = lambda self: True
    type(accelerator).supported_dtypes = lambda self: [torch.float, torch.bfloat16, torch.half]


def prepare() -> None:
    """Start the rank, and stand in for the libraries and checks that need a GPU."""
    start_one_rank()
    import peft
    import transformers.modeling_utils
    import transformers.training_args

    # PEFT remembers these answers, and would otherwise take the stand-in for the real library.
    peft.import_utils.is_bnb_available()
    peft.import_utils.is_bnb_4bit_available()
    optimizers = SimpleNamespace(AdamW8bit=torch.optim.AdamW, PagedAdamW32bit=torch.optim.AdamW)
    sys.modules["bitsandbytes"] = mock.MagicMock(optim=optimizers, __spec__=mock.Mock())
    vars(transformers.training_args)["is_torch_bf16_gpu_available"] = lambda: True
    transformers.TrainingArguments._setup_devices = torch.device("cpu")
    transformers.TrainingArguments._n_gpu = 0
    transformers.TrainingArguments.distributed_state = None
    vars(transformers.modeling_utils)["save_on_cpu"] = lambda **_: contextlib.nullcontext()


if __name__ == "__main__":
    prepare()
    check(("deepspeed", "transformers"), resolve)
