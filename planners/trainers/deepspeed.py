"""DeepSpeed: the config of a training job, the code that starts it, and what it refuses."""

import json
from typing import Any

from ...models.llm.blocks import SINGLE_GPU
from . import model_code
from .model_code import TORCH_DTYPES, Code, call
from .rows import Rows, Run, Tool, filled, nested

CONFIG_FILE = "ds_config.json"
OPTIMIZERS = {
    "adamw": "AdamW",
    "adam": "Adam",
    "lion": "Lion",
    "sgd": "SGD",
    "sgd_momentum": "SGD",
}
# Those that DeepSpeed does not build itself, and takes ready-made.
_CLIENT_OPTIMIZERS = {
    "adamw8bit": "bitsandbytes.optim.AdamW8bit",
    "paged_adamw": "bitsandbytes.optim.PagedAdamW32bit",
    "adafactor": "torch.optim.Adafactor",
}
_DRIVE_FOLDER = "/local_nvme"
_USUAL_BUFFER_VALUES = 10**8  # DeepSpeed's default for the weights that it reads from a drive


def _device(run: Run, part: str) -> str | None:
    tier = run.job.offloaded.get(part)
    if tier is None or (part == "optimizer" and not run.job.updates_on_cpu):
        return None
    return "nvme" if tier == "nvme" else "cpu"


def _offload_rows(part: str, section: str) -> Rows:
    name = f"zero_optimization.{section}"
    return {
        f"{name}.device": lambda r: _device(r, part),
        f"{name}.pin_memory": lambda r: _device(r, part) is not None,
        f"{name}.nvme_path": lambda r: _device(r, part) == "nvme" and _DRIVE_FOLDER,
    }


def _buffer_values(run: Run) -> int | None:
    """Each rank's part of the largest parameter must fit in one buffer."""
    blocks = [run.model.embedding, *(block for block, _ in run.model.blocks)]
    largest = max(m.copies * m.inputs * m.outputs for b in blocks for m in b.matrices(SINGLE_GPU))
    values = -(-largest // run.job.dp)
    return values if _device(run, "weights") == "nvme" and values > _USUAL_BUFFER_VALUES else None


def mixed_dtype(run: Run) -> str | None:
    """Return the type of the 16-bit section that the config turns on, if any.

    That section makes DeepSpeed keep master weights, so a job that was sized without any has none.
    """
    is_pure = run.job.zero == 0 and run.job.master_weights == "none"
    return None if is_pure or run.autocasts else run.half_dtype


def _is_adam(run: Run) -> bool:
    return run.job.optimizer in ("adam", "adamw")


def _is_narrow(run: Run) -> bool:
    return run.dtypes.master == "bf16"


def _has_wide_moments(run: Run) -> bool:
    return run.dtypes.moment == "fp32"


CONFIG: Rows = {
    "train_batch_size": lambda r: r.job.global_batch,
    "train_micro_batch_size_per_gpu": lambda r: r.job.batch,
    "gradient_accumulation_steps": lambda r: r.job.passes,
    "bf16.enabled": lambda r: mixed_dtype(r) == "bf16",
    "bf16.bf16_master_weights_and_grads": _is_narrow,
    "bf16.bf16_optimizer_states": lambda r: _is_narrow(r) and not _has_wide_moments(r),
    "fp16.enabled": lambda r: mixed_dtype(r) == "fp16",
    "torch_autocast.enabled": lambda r: r.autocasts,
    "torch_autocast.dtype": lambda r: r.autocasts and TORCH_DTYPES[r.half_dtype or "fp32"],
    "data_types.grad_accum_dtype": lambda r: (
        mixed_dtype(r) is not None and r.job.zero > 0 and r.job.grad_dtype == "fp32" and "fp32"
    ),
    # DeepSpeed builds its fused optimizer, or the one for the CPU, only if the config names it.
    "optimizer.type": lambda r: OPTIMIZERS.get(r.job.optimizer),
    "optimizer.params.momentum": lambda r: r.job.optimizer == "sgd_momentum" and 0.9,
    "zero_allow_untested_optimizer": lambda r: (
        r.job.zero > 0 and not _is_adam(r) and r.job.optimizer != "lion"
    ),
    "zero_optimization.stage": lambda r: r.job.zero,
    "zero_optimization.overlap_comm": lambda r: r.job.zero in (1, 2) and r.job.dp > 1,
    **_offload_rows("optimizer", "offload_optimizer"),
    "zero_optimization.offload_optimizer.ratio": lambda r: (
        r.job.gpu_update_share > 0 and round(1 - r.job.gpu_update_share, 6)
    ),
    **_offload_rows("weights", "offload_param"),
    "zero_optimization.offload_param.buffer_size": _buffer_values,
}

ZERO_RULES: Rows = {
    "DeepSpeed offloads weights only at ZeRO stage 3. Use --zero 3, or drop weights from "
    "--offload.": lambda r: "weights" in r.job.offloaded and r.job.zero < 3,
    "DeepSpeed offloads gradients only from ZeRO stage 2. Raise --zero, or drop gradients from "
    "--offload.": lambda r: "gradients" in r.job.offloaded and r.job.zero < 2,
    "DeepSpeed offloads the optimizer only from ZeRO stage 1. Raise --zero, or drop "
    "--offload.": lambda r: r.job.updates_on_cpu and r.job.zero < 1,
    "DeepSpeed offloads to a drive only at ZeRO stage 3. Use --zero 3.": lambda r: (
        _device(r, "optimizer") == "nvme" and r.job.zero < 3
    ),
    "DeepSpeed shares the update with the GPU only at ZeRO stage 3. Use --zero 3, or drop "
    "--gpu-update-share.": lambda r: r.job.gpu_update_share and r.job.zero < 3,
    "DeepSpeed's pipelines run only at ZeRO stages 0 and 1. Lower --zero, or use --pp 1.": (
        lambda r: r.job.pp > 1 and r.job.zero > 1
    ),
    "DeepSpeed has no {job.optimizer} for the CPU. Use --optimizer adamw, or drop optimizer from "
    "--offload.": lambda r: "optimizer" in r.job.offload and r.job.optimizer not in OPTIMIZERS,
    "DeepSpeed's 16-bit master weights need bf16 compute and ZeRO. Use --master-weights fp32, or "
    "bf16 with --zero 1 or more.": lambda r: (
        r.dtypes.master == "fp16" or (_is_narrow(r) and (r.half_dtype != "bf16" or not r.job.zero))
    ),
    "DeepSpeed keeps 16-bit moments only beside 16-bit master weights. Add --master-weights bf16, "
    "or drop --optimizer-state.": lambda r: (
        r.job.optimizer_state in ("bf16", "fp16") and "fp32" in (r.dtypes.master, r.dtypes.trained)
    ),
    "DeepSpeed keeps fp32 moments beside bf16 master weights only on the CPU. Add --offload "
    "optimizer, or drop --optimizer-state.": lambda r: (
        _is_narrow(r) and _has_wide_moments(r) and not r.job.updates_on_cpu
    ),
    "DeepSpeed offloads bf16 master weights only with Adam. Use --optimizer adamw, or "
    "--master-weights fp32.": lambda r: _is_narrow(r) and r.job.updates_on_cpu and not _is_adam(r),
    "DeepSpeed sums 16-bit gradients in fp32 only under ZeRO. Raise --zero, or drop "
    "--grad-dtype.": lambda r: (
        mixed_dtype(r) and r.job.zero == 0 and r.dtypes.gradient != r.dtypes.trained
    ),
}

START_RULES: Rows = {
    **model_code.START_RULES,
    "DeepSpeed no longer shards over part of the ranks, since MiCS was removed. Drop "
    "--shard-group, or use --framework torchtitan or megatron.": lambda r: (
        r.job.zero and r.replicas > 1
    ),
}

MOMENT_OMISSIONS: Rows = {
    "{job.optimizer_state} moments": lambda r: (
        r.job.optimizer_state in ("int8", "fp8") and r.job.optimizer != "adamw8bit"
    ),
    "fp32 moments without master weights": lambda r: (
        _has_wide_moments(r) and r.dtypes.master == "none" and r.dtypes.trained != "fp32"
    ),
}


def config(run: Run) -> dict[str, Any]:
    """Return DeepSpeed's config for this run."""
    return nested(filled(CONFIG, run))


def _code(run: Run) -> str:
    """The config cannot turn on recomputation, fused kernels or adapters: the model does."""
    job = run.job
    optimizer = _CLIENT_OPTIMIZERS.get(job.optimizer)
    modules = ["deepspeed", *model_code.imports(run)]
    if optimizer:
        modules.append(optimizer.partition(".")[0])
    lines = [f"import {', '.join(sorted(modules))}"]
    if job.zero == 3:
        sharding = call("transformers.integrations.HfDeepSpeedConfig", {}, CONFIG_FILE)
        lines.append(f"sharding = {sharding}  # shards the weights as they load")
    lines += model_code.loading_lines(run)
    if (kernels := model_code.liger_kernels(run)) is not None:
        lines.insert(1, "from transformers.integrations.liger import apply_liger_kernel")
        lines.append(call("apply_liger_kernel", {}, Code("model"), kernels))
    if job.recompute == "full":
        swapping = {"offload": True} if "activations" in job.offloaded else {}
        lines.append(call("model.activation_checkpointing_enable", swapping))
    lines.append(
        "trained = [weight for weight in model.train().parameters() if weight.requires_grad]"
    )
    keywords = {"model": Code("model"), "model_parameters": Code("trained"), "config": CONFIG_FILE}
    if optimizer:
        keywords["optimizer"] = Code(f"{optimizer}(trained)")
    lines.append(f"engine, *_ = {call('deepspeed.initialize', keywords)}")
    if job.compile:
        lines.append("engine.compile()")
    return "\n".join(lines)


DEEPSPEED = Tool(
    name="DeepSpeed",
    version="0.20.4",
    usage=f"Save them as {CONFIG_FILE}, with your learning rate under optimizer.params",
    settings=lambda run: json.dumps(config(run)),
    rules={**ZERO_RULES, **model_code.RULES},
    start_rules=START_RULES,
    omissions={
        **model_code.OMISSIONS,
        **MOMENT_OMISSIONS,
        "{job.optimizer}": lambda r: r.job.optimizer not in OPTIMIZERS | _CLIENT_OPTIMIZERS,
    },
    code=_code,
)
