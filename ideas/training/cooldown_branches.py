"""One run at a constant learning rate, with a short cooldown branching off for each length."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

import roofcast

from ...models.base.errors import InputError
from ...models.checkpoints.catalogue import load_model
from .. import OnGpu


@dataclass(frozen=True, kw_only=True)
class Setup(OnGpu):
    """With a `cooldown_share` of 1, each length is trained from scratch."""

    model: str
    gpus: PositiveInt
    seq_len: PositiveInt
    global_batch: PositiveInt
    tokens_per_parameter: Annotated[list[PositiveFloat], Field(min_length=1)]
    cooldown_share: Annotated[float, Field(gt=0, le=1)]
    micro_batch: PositiveInt | None = None
    storage_gb_s: PositiveFloat = 1


def run(setup: Setup) -> dict[str, float | str]:
    lengths = [ratio * load_model(setup.model).parameters for ratio in setup.tokens_per_parameter]
    tokens = (1 - setup.cooldown_share) * max(lengths) + setup.cooldown_share * sum(lengths)
    plan = roofcast.train(
        setup.model,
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
        storage_gb_s=setup.storage_gb_s,
        **setup.gpu_options,
    )
    if not plan.options or not (whole := plan.options[0].run):
        raise InputError(plan.message or "No layout fits.")
    # The trunk stores its state for each shorter branch, which reads it back.
    branches = (len(lengths) - 1) * (setup.cooldown_share < 1)
    forking_s = 2 * branches * whole.checkpoint_bytes / (setup.storage_gb_s * 1e9)
    return {
        "tokens": tokens,
        "gpu_hours": whole.gpu_hours + setup.gpus * forking_s / 3600,
        "energy_kwh": whole.energy_kwh,
        "stored_bytes": branches * whole.checkpoint_bytes,
        "bound_by": plan.options[0].bound_by,
    }
