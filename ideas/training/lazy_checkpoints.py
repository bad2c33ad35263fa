"""A checkpoint is copied to the host during the next step's passes, which leave the state alone.

The host writes it out while it arrives, and has room for one.
"""

from dataclasses import dataclass
from typing import Any

from pydantic import PositiveFloat, PositiveInt

import roofcast

from ...models.base.errors import InputError
from ...models.hardware.tiers import port_bytes_per_s
from .. import OnGpu


@dataclass(frozen=True, kw_only=True)
class Setup(OnGpu):
    """Each pipeline stage is a node of `tp` GPUs."""

    model: str
    tp: PositiveInt
    pp: PositiveInt
    seq_len: PositiveInt
    batch: PositiveInt
    checkpoint_every_steps: PositiveInt
    node_storage_gb_s: PositiveFloat
    network_gb_s: PositiveFloat
    lazy: bool = True


def period_s(step_s: float, steps: int, copy_s: float, write_s: float, lazy: bool) -> float:
    """From one checkpoint to the next. The update, at a step's very end, waits for the copy."""
    stored_s = max(copy_s, write_s)
    if not lazy:
        return steps * step_s + stored_s
    return max((steps - 1) * step_s + max(step_s, copy_s), stored_s)


def run(setup: Setup) -> dict[str, Any]:
    gpus = setup.tp * setup.pp
    plan = roofcast.train(
        setup.model,
        gpus=gpus,
        gpus_per_node=setup.tp,
        network_gb_s=setup.network_gb_s,
        framework="megatron-deepspeed",
        tp=setup.tp,
        pp=setup.pp,
        seq_len=setup.seq_len,
        global_batch=setup.batch,
        micro_batch=setup.batch,
        recompute="full",
        offload="none",
        tokens="1M",
        **setup.gpu_options,
    )
    if not plan.options:
        raise InputError(f"{plan.message} Raise pp, or lower batch.")
    best = plan.to_dict()["options"][0]
    size_bytes, steps = best["run"]["checkpoint_bytes"], setup.checkpoint_every_steps
    copy_s = size_bytes / gpus / port_bytes_per_s(setup.device, "host")
    write_s = size_bytes / (setup.pp * setup.node_storage_gb_s * 1e9)
    whole_s = period_s(best["step_s"], steps, copy_s, write_s, setup.lazy)
    return {
        "step_s": whole_s / steps,
        "stall_s": whole_s - steps * best["step_s"],
        "copy_s": copy_s,
        "write_s": write_s,
        "checkpoint_bytes": size_bytes,
        "bound_by": "storage" if write_s >= whole_s else best["bound_by"],
        "certainty": {"basis": best["certainty"]["basis"], "unchecked": ["checkpoints"]},
    }
