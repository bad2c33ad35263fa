"""A framework's one set of defaults, which `train`, `memory` and `predict` all start from."""

from collections.abc import Mapping
from typing import Any

from ..base.dtypes import DTYPES
from ..base.errors import InputError, check_choice
from ..base.settings import build
from ..hardware.devices import Device
from .job import GENERIC, Framework, Training, frameworks, offload_tiers

Options = Mapping[str, Any]

# The ZeRO stage from which each part is sharded. A framework offloads only what it shards.
SHARDED_FROM = {"optimizer": 1, "gradients": 2, "weights": 3}


def named_framework(options: Options) -> Framework:
    """Return the framework that these options name, or plain PyTorch."""
    name = options.get("framework", GENERIC)
    check_choice("framework", name, frameworks())
    return frameworks()[name]


def check_dtype_supported(device: Device, options: Options) -> None:
    """Refuse a `dtype` that this GPU has no products for."""
    if (dtype := options.get("dtype")) in DTYPES and not device.computes_in(dtype):
        raise InputError(f"{device.id} does not compute in {dtype}. Drop --dtype.")


def training_job(options: Options, device: Device | None = None) -> Training:
    """Return the job that the framework runs when it is given these parsed options."""
    framework = named_framework(options)
    values = {**framework.defaults, **options}
    if device and not device.computes_in("bf16"):
        values.setdefault("dtype", "fp16")
    if values.get("tp", 1) == 1:
        values |= {"sequence_parallel": False, "tp_overlap": False}
    if framework.shards_master:
        values |= _sharded_master(values)
    if framework.has_rules and not values.get("patched"):
        offload = values.get("offload", "none")
        values.setdefault("zero", max(framework.zeros[0], least_zero(offload)))
        values["offload"] = whole_offload(framework, offload, values["zero"])
        values["master_weights"] = _master_weights(framework, values)
    return build(Training, values)


def least_zero(offload: str) -> int:
    """Return the lowest ZeRO stage that can offload these parts. A drive needs the highest."""
    tiers = offload_tiers(offload)
    stages = [
        3 if tiers[part] == "nvme" else stage
        for part, stage in SHARDED_FROM.items()
        if part in tiers
    ]
    return max(stages, default=0)


def whole_offload(framework: Framework, offload: str, zero: int) -> str:
    """Add the parts that the framework always offloads together with the named ones."""
    tiers = offload_tiers(offload)
    others = [
        other
        for part in tiers
        for other in framework.offloads_with.get(part, ())
        if other not in tiers and zero >= SHARDED_FROM[other]
    ]
    return "+".join([offload, *dict.fromkeys(others)])


def _sharded_master(values: Options) -> dict[str, str]:
    """FSDP stores fp32 weights and casts them to compute, or else keeps no master copy at all."""
    stored = DTYPES.get(values.get("weight_dtype", ""))
    master = values.get("master_weights")
    if stored is None and master in (None, "fp32") and values.get("train") != "qlora":
        return {"weight_dtype": "fp32"}
    if stored and stored.bits == 16 and master is None:
        return {"master_weights": "none"}
    return {}


def _master_weights(framework: Framework, values: Options) -> str | None:
    """Return the type of the master copy, where None leaves it to the framework.

    The sharded optimizers of DeepSpeed and Megatron always update a copy of the weights, so pure
    16-bit training has a 16-bit one there. Transformers can do without it by sharding with FSDP,
    which it does when the job asks for no copy and offloads no state.
    """
    stated: str | None = values.get("master_weights")
    is_usually_pure = framework.master_weights == "none" and values.get("train", "full") == "full"
    if stated is None and is_usually_pure and values.get("dtype") == "fp16":
        return "fp32"  # the loss scaling that fp16 needs works only on fp32 master weights
    is_pure = stated == "none" or (stated is None and is_usually_pure)
    if not is_pure or values["zero"] == 0 or framework.least_master == "none":
        return stated
    takes_fsdp = stated and is_usually_pure and values["zero"] >= 2
    if takes_fsdp and not least_zero(values["offload"]):
        return stated
    return framework.least_master
