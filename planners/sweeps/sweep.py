"""Answers `roofcast sweep`: a grid of scenarios as a table, which resumes if it is run again."""

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from ...models.base.errors import InputError, check_range
from ...models.base.progress import Progress, no_progress
from ...models.files import StrPath
from ...models.records.results import Result, flatten
from .points import SweptScenario
from .store import Store
from .workers import on_processes, on_ray

_MAX_POINTS = 100_000


@dataclass(frozen=True)
class Sweep(Result):
    """The answer of `roofcast sweep`. `docs/fleets.md` explains the fields."""

    command: str
    varied: list[str]
    rows: list[dict[str, Any]]
    failed: int
    resumed: int


def run_sweep(
    scenario: SweptScenario,
    vary: Mapping[str, Sequence[Any]],
    store: StrPath | None,
    workers: int | None,
    ray: str | None,
    progress: Progress = no_progress,
) -> Sweep:
    """Runs every combination of the values in `vary` that the `store` does not yet hold."""
    check_range("workers", workers, 1, 4096)
    if ray and workers:
        raise InputError("--workers counts local processes, which --ray does not use. Drop one.")
    if (count := math.prod(map(len, vary.values()))) > _MAX_POINTS:
        raise InputError(f"--vary makes {count:,} points. Keep to {_MAX_POINTS:,}.")
    grid = [dict(zip(vary, values, strict=True)) for values in itertools.product(*vary.values())]
    points = list(map(scenario.point, grid))
    kept = Store(store)
    names = list(map(kept.name, points))
    answers = {name: found for name in names if (found := kept.read(name))}
    resumed = sum(name in answers for name in names)
    left = {n: p for n, p in zip(names, points, strict=True) if n not in answers}
    progress("Sweeping", resumed / count)
    if left:
        finished = on_ray(left, ray) if ray else on_processes(left, workers)
        with closing(finished):  # Closing it stops the workers after an interrupt.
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
    return Sweep(scenario.command, list(vary), rows, failed, resumed)
