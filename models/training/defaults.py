"""A framework's one set of defaults, which `train`, `memory` and `predict` all start from."""

import math
from collections.abc import Mapping
from typing import Any

from ..base.dtypes import DTYPES
from ..base.errors import InputError, check_choice
from ..base.settings import build
from ..hardware.devices import Device
from .job import GENERIC, SHARDED_FROM, Framework, Training, frameworks, offload_tiers

Options = Mapping[str, Any]
"""The options that the user gave, parsed, by the names of their fields."""

# With these frameworks, DPO and GRPO are TRL's own trainers, in its present release.
_RUN_TRL = ("trl", "transformers", "huggingface", "hf", "peft", "accelerate")


def named_framework(options: Options) -> Framework:
    """Return the framework that these options name, or plain PyTorch."""
    name = options.get("framework", GENERIC)
    check_choice("framework", name, frameworks())
    return frameworks()[name]


def usual_frameworks(options: Options) -> list[str]:
    """Return the user's framework, or the usual ones that have the job's method and objective."""
    if "framework" in options:
        return [named_framework(options).name]
    if any(options.get(key, 1) > 1 for key in ("tp", "pp", "cp", "ep")):
        return ["megatron"]
    if options.get("train", "full") != "full" or options.get("objective", "sft") != "sft":
        return ["transformers"]  # Megatron-LM has no adapters, and only TRL has those losses.
    return ["megatron", "deepspeed"]


def _assumes_tiled_loss(options: Options) -> bool:
    is_trls = options.get("objective", "sft") != "sft" and options.get("framework") in _RUN_TRL
    return is_trls and "loss" not in options


def framework_warnings(options: Options) -> list[str]:
    """Say so if the named framework is answered as its nearest relative, or as one release."""
    framework = named_framework(options)
    if _assumes_tiled_loss(options):
        return [
            "This is for TRL 1.21, whose --loss tiled never holds whole logits. For an earlier "
            "release, add --loss plain."
        ]
    relative = framework.name
    if (name := options.get("framework", GENERIC)) == relative:
        return []
    text = f"{name} is answered as {relative}, the nearest framework that is modelled."
    if name in framework.relative_hints and "loss" not in options:
        text += f" {framework.relative_hints[name]}"
    if relative == "transformers" and not {"loss", "fused_ops"} & options.keys():
        text += " If it runs fused kernels, add --loss fused_linear --fused-ops."
    return [text]


def check_dtype_supported(device: Device, options: Options) -> None:
    """Refuse a `dtype` that this GPU has no GEMMs for."""
    if (dtype := options.get("dtype")) in DTYPES and not device.computes_in(dtype):
        raise InputError(f"{device.id} does not compute in {dtype}. Drop --dtype.")


def training_job(options: Options, device: Device | None = None) -> Training:
    """Return the job that the framework runs when it is given these options."""
    framework = named_framework(options)
    own_defaults = framework.relative_defaults.get(options.get("framework", GENERIC), {})
    values = {**framework.defaults, **own_defaults, **options, "framework": framework.name}
    if _assumes_tiled_loss(options):
        values["loss"] = "tiled"
    if device and not device.computes_in("bf16"):
        values.setdefault("dtype", "fp16")
    if values.get("tp", 1) == 1:
        values |= {"sequence_parallel": False, "tp_overlap": False}
    if framework.shards_master:
        # FSDP stores fp32 weights and casts them to compute, or else keeps no master copy at all.
        stored = DTYPES.get(values.get("weight_dtype", ""))
        master = values.get("master_weights")
        if stored is None and master in (None, "fp32") and values.get("train") != "qlora":
            values["weight_dtype"] = "fp32"
        elif stored and stored.bits == 16 and master is None:
            values["master_weights"] = "none"
    if framework.has_rules and not values.get("patched"):
        offload = values.get("offload", "none")
        zero = values.setdefault("zero", max(framework.zero_stages[0], min_zero_stage(offload)))
        values["offload"] = with_implied_offloads(framework, offload, zero)
        values["master_weights"] = _master_weights(framework, values)
        if _narrows_adapters(values):
            values["master_weights"] = values["master_weights"] or "none"
    return build(Training, values)


def _narrows_adapters(values: Options) -> bool:
    """Whether TRL, whose loss is the tiled one, casts an unsharded QLoRA's adapters to bf16."""
    is_mixed = values.get("dtype", "bf16") == "bf16" and values.get("autocast", True)
    is_trls = (values["framework"], values.get("loss")) == ("transformers", "tiled")
    is_4_bit = values.get("train") == "qlora" and values.get("weight_dtype") in (None, "nf4")
    return bool(is_trls and is_mixed and is_4_bit and not values["zero"])


def model_ranks(options: Options) -> int:
    """Return the GPUs of one data-parallel rank."""
    return int(math.prod(options.get(degree) or 1 for degree in ("tp", "pp", "cp")))


def ranks_within(options: Options) -> int:
    """Return the data-parallel ranks that the GPUs which train can hold, and at least 1."""
    return int(max((options["gpus"] - options.get("rollout_gpus", 0)) // model_ranks(options), 1))


def data_ranks(options: Options) -> int:
    """Return the data-parallel ranks that `gpus` make, less any GPUs that only generate."""
    replica_gpus = model_ranks(options)
    engine_gpus = options.get("rollout_gpus", 0)
    ranks, spare_gpus = divmod(options["gpus"] - engine_gpus, max(replica_gpus, 1))
    if spare_gpus or ranks < 1 or options.get("dp", ranks) != ranks:
        needed = (
            options["dp"] * replica_gpus if "dp" in options else f"a multiple of {replica_gpus}"
        )
        beside = f", beside the {engine_gpus} that generate" * bool(engine_gpus)
        raise InputError(
            f"--gpus is {options['gpus']}, and the trainer needs {needed}{beside}. Change --gpus."
        )
    return int(ranks)


def min_zero_stage(offload: str) -> int:
    """Return the lowest ZeRO stage that can offload these parts.

    A framework offloads only what it shards, and to NVMe only at stage 3.
    """
    stages = (
        3 if tier == "nvme" else SHARDED_FROM[part]
        for part, tier in offload_tiers(offload).items()
        if part in SHARDED_FROM
    )
    return max(stages, default=0)


def with_implied_offloads(framework: Framework, offload: str, zero: int) -> str:
    """Add the parts that the framework always offloads together with the named ones."""
    named = offload_tiers(offload)
    implied = [
        other
        for part in named
        for other in framework.offloads_with.get(part, ())
        if other not in named and zero >= SHARDED_FROM[other]
    ]
    return "+".join([offload, *dict.fromkeys(implied)])


def _master_weights(framework: Framework, values: Options) -> str | None:
    """Return the type of the master copy, where None leaves it to the framework.

    The sharded optimizers of DeepSpeed and Megatron always update a copy of the weights, so pure
    16-bit training has a 16-bit one there. Transformers can do without it by sharding with FSDP,
    which it does when the job asks for no copy and offloads no state.
    """
    stated: str | None = values.get("master_weights")
    zero = values["zero"]
    is_usually_pure = framework.master_weights == "none" and values.get("train", "full") == "full"
    is_pure = is_usually_pure if stated is None else stated == "none"
    if stated is None and is_pure and values.get("dtype") == "fp16":
        return "fp32"  # the loss scaling that fp16 needs works only on fp32 master weights
    is_trls = values.get("loss") == "tiled" and values.get("objective", "sft") != "sft"
    if stated is None and is_pure and is_trls and zero in (1, 2):
        return "fp32"  # TRL cannot start a reference model beside DeepSpeed's 16-bit master weights
    uses_fsdp = stated and is_usually_pure and zero >= 2 and not min_zero_stage(values["offload"])
    if is_pure and zero and not uses_fsdp:
        return framework.sharded_master_dtype or stated
    return stated
