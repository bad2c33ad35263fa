"""Smaller dies yield better, but must talk to each other: tokens for each dollar of silicon."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt

import roofcast

from .. import OnGpu

_WAFER_MM = 300
_WAVES = 3  # of requests


@dataclass(frozen=True, kw_only=True)
class Setup(OnGpu):
    """`die_mm2` and `tp` are of whole GPUs, each of which is cut into `split_gpu`."""

    model: str
    tp: PositiveInt
    split_gpu: PositiveInt
    input_tokens: PositiveInt
    output_tokens: PositiveInt
    concurrency: Annotated[int, Field(gt=0, le=4096)]
    die_mm2: Annotated[float, Field(ge=1, le=2000)]
    defects_per_cm2: Annotated[float, Field(gt=0, le=10)]
    wafer_usd: PositiveFloat


def dies_per_wafer(die_mm2: float) -> float:
    """Its area's worth, less those that the edge cuts."""
    return math.pi * _WAFER_MM * (_WAFER_MM / 4 / die_mm2 - 1 / math.sqrt(2 * die_mm2))


def good_share(die_mm2: float, defects_per_cm2: float) -> float:
    """Murphy's model, in which the density of defects varies as a triangle around its mean."""
    defects = die_mm2 / 100 * defects_per_cm2
    return (math.expm1(-defects) / defects) ** 2


def run(setup: Setup) -> dict[str, Any]:
    dies, die_mm2 = setup.tp * setup.split_gpu, setup.die_mm2 / setup.split_gpu
    served = roofcast.simulate(
        setup.model,
        tp=dies,
        split_gpu=setup.split_gpu,
        input_tokens=setup.input_tokens,
        output_tokens=setup.output_tokens,
        concurrency=setup.concurrency,
        requests=_WAVES * setup.concurrency,
        **setup.gpu_options,
    )
    good = good_share(die_mm2, setup.defects_per_cm2)
    return {
        "good_share": good,
        "silicon_usd": dies * setup.wafer_usd / (dies_per_wafer(die_mm2) * good),
        "output_tokens_per_s": served.output_tokens_per_s,
        "bound_by": served.bound_by,
    }
