"""Tasks with deadlines, on unlike GPUs that lie far from their data and may drop out."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

import roofcast

from ...models.base.ops import Floats
from .. import OnGpu

# What a task repeats.
_BATCH: dict[str, Any] = {"batch": 16, "input_tokens": 512, "output_tokens": 256}


@dataclass(frozen=True, kw_only=True)
class Setup(OnGpu):
    """`task_s` is the mean task on `gpu`, and `slack` the range of deadlines over that time."""

    model: str
    other_gpus: Annotated[list[str], Field(max_length=16)]
    gpus: Annotated[int, Field(gt=0, le=4096)]
    regions: PositiveInt
    tasks: Annotated[int, Field(gt=0, le=100_000)]
    load: PositiveFloat  # of what the pool could compute
    task_s: PositiveFloat
    slack: tuple[PositiveFloat, PositiveFloat]
    data_gb: NonNegativeFloat
    near_gb_s: PositiveFloat
    far_gb_s: PositiveFloat
    mtbf_h: tuple[PositiveFloat, PositiveFloat]  # a range, even in its logarithm
    policy: Literal["fastest", "aware"] = "aware"


class Pool(NamedTuple):
    slowness: Floats  # against `gpu`
    region: Floats
    mtbf_s: Floats


def _pool(setup: Setup, random: np.random.Generator) -> Pool:
    rates = [
        roofcast.estimate(
            setup.model, gpu=gpu, calibration=setup.calibration, **_BATCH
        ).output_tokens_per_s
        for gpu in (setup.gpu, *setup.other_gpus)
    ]
    low, high = sorted(math.log(3600 * hours) for hours in setup.mtbf_h)
    return Pool(
        np.resize(rates[0] / np.array(rates), setup.gpus),
        random.integers(setup.regions, size=setup.gpus).astype(float),
        np.exp(random.uniform(low, high, setup.gpus)),
    )


def run(setup: Setup) -> dict[str, float]:
    """Tasks wait in order for a free GPU, until their deadline. One whose GPU drops out is lost."""
    random = np.random.default_rng(0)
    pool = _pool(setup, random)
    gap_s = setup.task_s / (setup.load * np.sum(1 / pool.slowness))
    arrivals_s = random.exponential(gap_s, setup.tasks).cumsum()
    sizes = random.exponential(1, setup.tasks)
    deadlines_s = arrivals_s + sizes * setup.task_s * random.uniform(
        min(setup.slack), max(setup.slack), setup.tasks
    )
    homes, lives = (
        random.integers(setup.regions, size=setup.tasks),
        random.exponential(1, setup.tasks),
    )
    free_s, completed, lost, far = np.zeros(setup.gpus), 0, 0, 0
    for arrival_s, size, deadline_s, home, life in zip(
        arrivals_s, sizes, deadlines_s, homes, lives, strict=True
    ):
        if (now_s := max(arrival_s, free_s.min())) >= deadline_s:
            continue
        moving_s = setup.data_gb / np.where(pool.region == home, setup.near_gb_s, setup.far_gb_s)
        takes_s = size * (setup.task_s * pool.slowness + moving_s)
        in_time = now_s + takes_s <= deadline_s
        worth = 1 / pool.slowness
        if setup.policy == "aware":  # its chance to finish; of hopeless ones, the shortest
            worth = np.where(in_time, np.exp(-takes_s / pool.mtbf_s), -takes_s)
        gpu = int(np.where(free_s <= now_s, worth, -np.inf).argmax())
        stays_s = life * pool.mtbf_s[gpu]
        free_s[gpu] = min(now_s + min(takes_s[gpu], stays_s), deadline_s)
        completed += bool(in_time[gpu] and stays_s >= takes_s[gpu])
        lost += bool(stays_s < min(takes_s[gpu], deadline_s - now_s))
        far += bool(pool.region[gpu] != home)
    counts = {"completed_share": completed, "lost_share": lost, "far_share": far}
    return {name: count / setup.tasks for name, count in counts.items()}
