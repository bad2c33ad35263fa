"""Cooldowns for scaling studies (study `wsd-scaling`): one run serves every training length.

The trunk trains at a constant learning rate, and a short cooldown branches off it for each length.
The total tokens follow from that tree, and their cost comes from `train`.
"""

from typing import Annotated

from pydantic import Field, PositiveFloat

from .. import Count, Figures, ModelSetup, PositiveShare

_STORAGE_GB_S = 1


class Setup(ModelSetup):
    """With a `cooldown_share` of 1, each length is trained from scratch."""

    gpus: Count
    seq_len: Count
    global_batch: Count
    tokens_per_parameter: Annotated[list[PositiveFloat], Field(min_length=1)]
    cooldown_share: PositiveShare
    micro_batch: Count | None = None


def run(setup: Setup) -> Figures:
    """Return the tokens, GPU-hours and energy that all the lengths take together."""
    lengths = [ratio * setup.architecture.parameters for ratio in setup.tokens_per_parameter]
    tokens = (1 - setup.cooldown_share) * max(lengths) + setup.cooldown_share * sum(lengths)
    best = setup.train(
        "Raise gpus, or lower micro_batch.",
        gpus=setup.gpus,
        seq_len=setup.seq_len,
        global_batch=setup.global_batch,
        micro_batch=setup.micro_batch,
        framework="generic",
        weight_dtype="fp32",
        compile=True,
        loss="plain",
        recompute="none",
        offload="none",
        tokens=max(round(tokens), 1),
        storage_gb_s=_STORAGE_GB_S,
    )
    whole = best.run
    assert whole  # since `tokens` is given
    # The trunk stores its state for each shorter branch, which reads it back.
    branches = (len(lengths) - 1) * (setup.cooldown_share < 1)
    forking_s = 2 * branches * whole.checkpoint_bytes / (_STORAGE_GB_S * 1e9)
    return {
        "tokens": tokens,
        "gpu_hours": whole.gpu_hours + setup.gpus * forking_s / 3600,
        "energy_kwh": whole.energy_kwh,
        "bound_by": best.bound_by,
    }
