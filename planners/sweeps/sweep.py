"""A grid of scenarios, as a table. Each finished point is stored, so a sweep resumes."""

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from ...models.base.errors import InputError, check_range
from ...models.base.progress import Progress, no_progress
from ...models.files import StrPath
from ...models.records.results import Result, flatten
from .points import Point, SweptScenario
from .store import Store
from .workers import on_processes, on_ray

_MOST_POINTS = 100_000


@dataclass(frozen=True)
class Sweep(Result):
    """`docs/fleets.md` explains the fields."""

    command: str
    varied: list[str]
    rows: list[dict[str, Any]]
    failed: int
    resumed: int


def run_sweep(
    question: SweptScenario,
    vary: Mapping[str, Sequence[Any]],
    store: StrPath | None,
    workers: int | None,
    ray: str | None,
    progress: Progress = no_progress,
) -> Sweep:
    check_range("workers", workers, 1, 4096)
    if ray and workers:
        raise InputError("--workers counts local processes, which --ray does not use. Drop one.")
    if (count := math.prod(map(len, vary.values()))) > _MOST_POINTS:
        raise InputError(f"--vary makes {count:,} points. Keep to {_MOST_POINTS:,}.")
    grid = [dict(zip(vary, values, strict=True)) for values in itertools.product(*vary.values())]
    points, kept = list(map(question.point, grid)), Store(store)
    names = list(map(kept.name, points))
    answers = {name: found for name in names if (found := kept.read(name))}
    resumed = sum(name in answers for name in names)
    left: dict[str, Point] = {n: p for n, p in zip(names, points, strict=True) if n not in answers}
    progress("Sweeping", resumed / count)
    if left:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        finished = on_ray(left, ray) if ray else on_processes(left, workers or cores or 1)
        with closing(finished):  # stops the workers on an interrupt
            for name, answer in finished:
                if "error" not in answer:
                    kept.write(name, answer)
                answers[name] = answer
                progress("Sweeping", len(answers) / count)
    rows = [
        {**given, **dict(flatten(answers[name])), **given}
        for given, name in zip(grid, names, strict=True)
    ]
    columns = [*dict.fromkeys(key for row in rows for key in row if key != "error"), "error"]
    rows = [{column: row.get(column) for column in columns} for row in rows]
    failed = sum(bool(row["error"]) for row in rows)
    return Sweep(question.command, list(vary), rows, failed, resumed)
