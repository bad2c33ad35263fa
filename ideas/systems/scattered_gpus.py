"""REACH (study `reach`): tasks with deadlines on volunteers' GPUs, which may drop out.

The GPUs are of several kinds, and may lie far from a task's data. Their relative speeds come from
`estimate`. Arrivals are Poisson, and task sizes and times to failure are exponential.
"""

from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat

import roofcast

from .. import Count, Figures, ModelSetup

# The batch of inference that a task repeats.
_BATCH: dict[str, Any] = {"batch": 16, "input_tokens": 512, "output_tokens": 256}


class Setup(ModelSetup):
    """The pool, the tasks and the scheduler."""

    other_gpus: Annotated[list[str], Field(max_length=16)]
    gpus: Annotated[int, Field(gt=0, le=4096)]
    regions: Count
    tasks: Annotated[int, Field(gt=0, le=100_000)]
    load: PositiveFloat  # as a share of what the pool could compute
    task_s: PositiveFloat  # the mean task on `gpu`
    slack: tuple[PositiveFloat, PositiveFloat]  # the range of deadlines, over a task's time there
    data_gb: NonNegativeFloat  # of the mean task
    near_gb_s: PositiveFloat  # inside a region
    far_gb_s: PositiveFloat
    mtbf_h: tuple[PositiveFloat, PositiveFloat]  # a range, sampled log-uniformly
    policy: Literal["fastest", "aware"] = "aware"  # of distance and of the risk of dropping out


def run(setup: Setup) -> Figures:
    """Return the shares of tasks that complete, and that run far from their data.

    Tasks wait in order for a free GPU, until their deadline. One whose GPU drops out is lost.
    """
    random = np.random.default_rng(0)
    rates = [
        roofcast.estimate(**replace(setup, gpu=gpu).options, **_BATCH).output_tokens_per_s
        for gpu in (setup.gpu, *setup.other_gpus)
    ]
    slowness = np.resize(rates[0] / np.array(rates), setup.gpus)  # against `setup.gpu`
    regions = random.integers(setup.regions, size=setup.gpus)
    low, high = np.log(sorted(setup.mtbf_h))
    mtbf_s = 3600 * np.exp(random.uniform(low, high, setup.gpus))

    gap_s = setup.task_s / (setup.load * np.sum(1 / slowness))
    arrivals_s = random.exponential(gap_s, setup.tasks).cumsum()
    sizes = random.exponential(1, setup.tasks)
    slacks = random.uniform(min(setup.slack), max(setup.slack), setup.tasks)
    deadlines_s = arrivals_s + sizes * setup.task_s * slacks
    homes = random.integers(setup.regions, size=setup.tasks)
    lives = random.exponential(1, setup.tasks)  # until the GPU drops out, in units of its MTBF

    free_s = np.zeros(setup.gpus)
    completed = far = 0
    for arrival_s, size, deadline_s, home, life in zip(
        arrivals_s, sizes, deadlines_s, homes, lives, strict=True
    ):
        if (now_s := max(arrival_s, free_s.min())) >= deadline_s:
            continue
        moving_s = setup.data_gb / np.where(regions == home, setup.near_gb_s, setup.far_gb_s)
        takes_s = size * (setup.task_s * slowness + moving_s)
        in_time = now_s + takes_s <= deadline_s
        worth = 1 / slowness
        if setup.policy == "aware":  # the likeliest to finish, or if none can, the quickest
            worth = np.where(in_time, np.exp(-takes_s / mtbf_s), -takes_s)
        gpu = int(np.where(free_s <= now_s, worth, -np.inf).argmax())
        stays_s = life * mtbf_s[gpu]
        free_s[gpu] = min(now_s + min(takes_s[gpu], stays_s), deadline_s)
        completed += bool(in_time[gpu] and stays_s >= takes_s[gpu])
        far += bool(regions[gpu] != home)
    return {"completed_share": completed / setup.tasks, "far_share": far / setup.tasks}
