"""DataStates-LLM (study `datastates`): a checkpoint is copied out during the next step's passes.

Those passes leave the state alone, so only the optimizer step waits for the copy. The host writes a
checkpoint out while it arrives, and has room for one. The step's time and the checkpoint's size
come from `train`.
"""

from pydantic import PositiveFloat

from ...models.hardware.tiers import port_bytes_per_s
from .. import Count, Figures, ModelSetup


class Setup(ModelSetup):
    """Each pipeline stage is a node of `tp` GPUs."""

    tp: Count
    pp: Count
    seq_len: Count
    batch: Count
    checkpoint_every_steps: Count
    node_storage_gb_s: PositiveFloat
    network_gb_s: PositiveFloat
    lazy: bool = True  # or else training stops until the checkpoint is stored


def period_s(step_s: float, steps: int, copy_s: float, write_s: float, lazy: bool) -> float:
    """Return the time from one checkpoint to the next, which is `steps` steps later."""
    stored_s = max(copy_s, write_s)
    if not lazy:
        return steps * step_s + stored_s
    return max((steps - 1) * step_s + max(step_s, copy_s), stored_s)


def run(setup: Setup) -> Figures:
    """Return the mean time of a step, and the stall that each checkpoint causes."""
    gpus = setup.tp * setup.pp
    best = setup.train(
        "Raise pp, or lower batch.",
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
    )
    assert best.run  # since `tokens` is given
    size_bytes = best.run.checkpoint_bytes
    steps = setup.checkpoint_every_steps
    copy_s = size_bytes / gpus / port_bytes_per_s(setup.device, "host")
    write_s = size_bytes / (setup.pp * setup.node_storage_gb_s * 1e9)
    whole_s = period_s(best.step_s, steps, copy_s, write_s, setup.lazy)
    return {
        "step_s": whole_s / steps,
        "stall_s": whole_s - steps * best.step_s,
        "checkpoint_bytes": size_bytes,
        "bound_by": "storage" if write_s >= whole_s else best.bound_by,
        "certainty": {"basis": best.certainty.basis, "unchecked": ["checkpoints"]},
    }
