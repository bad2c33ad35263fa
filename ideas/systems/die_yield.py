"""Lite-GPU (study `lite-gpu`): several small dies in place of each large GPU.

Smaller dies yield better, but need more tensor parallelism. The cost of silicon comes from the
usual dies-per-wafer formula and Murphy's yield model, and the throughput from `simulate`.
"""

import math
from typing import Annotated

from pydantic import Field, PositiveFloat

import roofcast

from .. import Count, Figures, ServingSetup

_WAFER_MM = 300  # in diameter
_WAVES = 3  # the requests that each client sends


class Setup(ServingSetup):
    """`tp` and `die_mm2` describe whole GPUs, each of which is cut into `split_gpu` dies."""

    tp: Count
    split_gpu: Count
    concurrency: Annotated[int, Field(gt=0, le=4096)]
    die_mm2: Annotated[float, Field(ge=1, le=2000)]
    defects_per_cm2: Annotated[float, Field(gt=0, le=10)]
    wafer_usd: PositiveFloat


def dies_per_wafer(die_mm2: float) -> float:
    """Return the dies that a wafer's area holds, less those that its edge cuts."""
    return math.pi * _WAFER_MM * (_WAFER_MM / 4 / die_mm2 - 1 / math.sqrt(2 * die_mm2))


def good_share(die_mm2: float, defects_per_cm2: float) -> float:
    """Return the yield by Murphy's model, in which defect density has a triangular distribution."""
    defects = die_mm2 / 100 * defects_per_cm2
    return (math.expm1(-defects) / defects) ** 2


def run(setup: Setup) -> Figures:
    """Return the yield, and the silicon cost and the throughput of one replica."""
    dies = setup.tp * setup.split_gpu
    die_mm2 = setup.die_mm2 / setup.split_gpu
    served = roofcast.simulate(
        tp=dies,
        split_gpu=setup.split_gpu,
        concurrency=setup.concurrency,
        requests=_WAVES * setup.concurrency,
        **setup.request_options,
    )
    good = good_share(die_mm2, setup.defects_per_cm2)
    return {
        "good_share": good,
        "silicon_usd": dies * setup.wafer_usd / (dies_per_wafer(die_mm2) * good),
        "output_tokens_per_s": served.output_tokens_per_s,
        "bound_by": served.bound_by,
    }
