"""The Trainer of Transformers: its arguments, alone or around a DeepSpeed config."""

import json
from typing import Any

from . import deepspeed, model_code
from .deepspeed import CONFIG_FILE, DEEPSPEED
from .model_code import call
from .rows import Rows, Run, Tool, filled, nested

_ARGUMENTS_FILE = "training_args.json"
# None stands for the Trainer's default, AdamW.
_OPTIMIZERS = {
    "adamw": None,
    "adam": None,
    "adamw8bit": "adamw_8bit",
    "paged_adamw": "paged_adamw_32bit",
    "lion": "lion_32bit",
    "sgd": "sgd",
    "adafactor": "adafactor",
}
# The Trainer's defaults, which it checks against those of a DeepSpeed config that has an optimizer.
_OPTIMIZER_PARAMETERS = {"lr": 5e-5, "weight_decay": 0.0}


def uses_fsdp(run: Run) -> bool:
    """Whether the job is one that only FSDP runs as sized: sharded, with no master copy."""
    job = run.job
    has_no_copy = job.master_weights == "none" or (run.autocasts and job.train == "full")
    return job.zero >= 2 and has_no_copy and not (job.updates_on_cpu or "weights" in job.offloaded)


def uses_deepspeed(run: Run) -> bool:
    """Whether the job shards, offloads or keeps master weights, for which it needs DeepSpeed."""
    job = run.job
    needs_it = job.zero or job.updates_on_cpu or "weights" in job.offloaded
    return bool(needs_it or run.dtypes.master != "none") and not uses_fsdp(run)


def _mixed_dtype(run: Run) -> str | None:
    """Under FSDP, mixed precision would widen 16-bit weights to fp32, and fp16's needs fp32."""
    if uses_deepspeed(run):
        return deepspeed.mixed_dtype(run)
    is_pure = run.dtypes.trained != "fp32"
    return None if is_pure and (uses_fsdp(run) or run.half_dtype == "fp16") else run.half_dtype


ARGUMENTS: Rows = {
    "per_device_train_batch_size": lambda r: r.job.batch,
    "gradient_accumulation_steps": lambda r: r.job.passes > 1 and r.job.passes,
    "bf16": lambda r: _mixed_dtype(r) == "bf16",
    "fp16": lambda r: _mixed_dtype(r) == "fp16",
    "tf32": lambda r: r.job.dtype == "tf32",
    "optim": lambda r: not r.job.updates_on_cpu and _OPTIMIZERS.get(r.job.optimizer),
    "activation_checkpointing": lambda r: r.job.recompute == "full",
    "activation_checkpointing_kwargs.offload": lambda r: (
        r.job.recompute == "full" and "activations" in r.job.offloaded
    ),
    "use_liger_kernel": lambda r: model_code.liger_kernels(r) is not None,
    "liger_kernel_config": lambda r: model_code.liger_kernels(r) or None,
    "torch_compile": lambda r: r.job.compile,
    "fsdp": uses_fsdp,
    "fsdp_config": lambda r: uses_fsdp(r) and r.job.zero == 2 and {"reshard_after_forward": False},
    "deepspeed": lambda r: uses_deepspeed(r) and CONFIG_FILE,
}

_OMISSIONS: Rows = {
    **model_code.OMISSIONS,
    **deepspeed.MOMENT_OMISSIONS,
    "{job.optimizer}": lambda r: r.job.optimizer not in _OPTIMIZERS and not r.job.updates_on_cpu,
}


def _arguments(run: Run) -> dict[str, Any]:
    return nested(filled(ARGUMENTS, run))


def _deepspeed_config(run: Run) -> str:
    """The Trainer brings its own optimizer, unless DeepSpeed's must run on the CPU."""
    config = deepspeed.config(run)
    if run.job.updates_on_cpu:
        config["optimizer"].setdefault("params", {}).update(_OPTIMIZER_PARAMETERS)
    else:
        config.pop("optimizer", None)
    return json.dumps(config)


def _code(run: Run) -> str:
    """The arguments come first, since ZeRO 3 shards a model only if they exist when it loads."""
    if uses_deepspeed(run):
        arguments = f"args = {call('transformers.TrainingArguments', _arguments(run))}"
    else:
        parser = "transformers.HfArgumentParser(transformers.TrainingArguments)"
        arguments = f"(args,) = {parser}.parse_json_file({_ARGUMENTS_FILE!r})"
    lines = [f"import {', '.join(model_code.imports(run))}", arguments]
    return "\n".join([*lines, *model_code.loading_lines(run)])


TRANSFORMERS = Tool(
    name="Transformers",
    version="5.27",
    usage=f"Save them as {_ARGUMENTS_FILE}, with your learning rate",
    settings=lambda run: json.dumps(_arguments(run)),
    rules=model_code.RULES,
    start_rules={
        **model_code.START_RULES,
        "The Trainer's FSDP shards over all the ranks. Drop --shard-group, or use --framework "
        "torchtitan.": lambda r: r.job.zero and r.replicas > 1,
    },
    omissions={
        **_OMISSIONS,
        "16-bit moments beside fp32 weights": lambda r: (
            r.dtypes.trained == "fp32" and r.dtypes.moment in ("bf16", "fp16")
        ),
        "{job.grad_dtype} gradients": lambda r: r.dtypes.gradient != r.dtypes.trained,
    },
    code=_code,
)

TRANSFORMERS_WITH_DEEPSPEED = DEEPSPEED._replace(
    usage=f"Save them as {CONFIG_FILE}",
    settings=_deepspeed_config,
    omissions=_OMISSIONS,
    code=_code,
)
