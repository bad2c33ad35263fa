"""Fleets, and grids of scenarios."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from roofcast._reporting import reporting, writing
from roofcast.models.base import units
from roofcast.models.base.errors import InputError
from roofcast.models.base.settings import taking
from roofcast.models.files import StrPath, path_text, read_toml, write_text
from roofcast.models.scenarios.examples import scenario_path
from roofcast.models.scenarios.fleet import read_fleet
from roofcast.models.scenarios.jobs import read_queue
from roofcast.models.scenarios.options import FLEET_GROUPS, FLEET_OPTIONS, TIME_KEYS, with_design
from roofcast.planners.analysis.fleets import evaluate_fleet
from roofcast.planners.sweeps.points import SweptScenario
from roofcast.planners.sweeps.sweep import Sweep, run_sweep
from roofcast.planners.training.job_queue import QueueRun, simulate_queue
from roofcast.reports.formatting import csv_text
from roofcast.reports.progress import progress_bar
from roofcast.sim.fleet.results import FleetRun
from roofcast.sim.fleet.views import Controller

_NOT_STORED = ("scenario", "prices", "over_time", "controllers")


def _path(scenario: StrPath) -> Path:
    return scenario_path(path_text(scenario)) or Path(scenario)


@taking(*FLEET_GROUPS)
@reporting
def fleet(
    scenario: StrPath,
    *,
    gpu: StrPath | None = None,
    replicas: int | None = None,
    spare: int | None = None,
    rate: float | str | None = None,
    prices: StrPath | None = None,
    cautious: bool | None = None,
    seed: int | None = None,
    calibration: StrPath | None = None,
    over_time: StrPath | None = None,
    controllers: Sequence[Controller] = (),
    report: StrPath | None = None,
    **design: Any,
) -> FleetRun | QueueRun:
    """A cluster over time: a scenario file or "example:NAME", which the other arguments override.

    `design` takes the options of docs/fleets.md. `controllers` are your own, called at every tick
    after the built-in ones. `over_time` names a file for the result's table. A scenario of
    [[jobs]] gives how long their queue takes.
    """
    given = with_design(locals(), FLEET_OPTIONS)
    options = {k: v for k, v in given.items() if k not in _NOT_STORED and v is not None}
    if not isinstance(controllers, Sequence) or not all(map(callable, controllers)):
        raise InputError("controllers is not a list of functions. Write controllers=[mine].")
    if "jobs" in read_toml(path := _path(scenario)):
        if over_time or controllers:
            raise InputError(f"{path}: a queue of jobs has no --over-time or controllers. Drop it.")
        return simulate_queue(read_queue(path, options), prices)
    with progress_bar() as progress:
        run = evaluate_fleet(read_fleet(path, options), prices, controllers, progress)
    if over_time:
        table = run.over_time()
        write_text(over_time, csv_text(list(table), table.to_dict("records")) + "\n")
    return run


@writing
def sweep(
    scenario: StrPath,
    *,
    vary: Mapping[str, Iterable[Any]] | Sequence[str] | str,
    out: StrPath | None = None,
    store: StrPath | None = None,
    workers: int | None = None,
    ray: str | None = None,
    prices: StrPath | None = None,
) -> Sweep:
    """A scenario at every combination of the values in `vary`: {"tp": [1, 2]} or ["tp=1,2"].

    Each finished point is kept in the folder `store`, so a second call runs only what is left. A
    point that fails has its cause in `error`. `out` names a CSV file for the table, and `ray` the
    address of a cluster.
    """
    grid, question = _grid(vary), SweptScenario(scenario, prices)
    count = None if workers is None else units.count("workers", workers)
    with progress_bar() as progress:
        answer = run_sweep(question, grid, store, count, ray, progress)
    if out:
        write_text(out, csv_text(list(answer.rows[0]), answer.rows) + "\n")
    return answer


def _grid(vary: Mapping[str, Iterable[Any]] | Sequence[str] | str) -> dict[str, list[Any]]:
    pairs: Iterable[tuple[str, Any]]
    if isinstance(vary, Mapping):
        pairs = vary.items()
    else:
        pairs = (str(t).partition("=")[::2] for t in ([vary] if isinstance(vary, str) else vary))
    grid: dict[str, list[Any]] = {}
    for key, given in pairs:
        if isinstance(given, str):
            words = [word.strip() for word in given.split(",") if word.strip()]
            is_time = str(key).rpartition(".")[2].strip().replace("-", "_") in TIME_KEYS
            given = words if is_time else list(map(_typed, words))
        values = list(map(_plain, given if isinstance(given, Iterable) else [given]))
        if not values or (key := str(key).strip()) in grid:
            raise InputError(f"--vary {key} needs values, once. Write it like --vary tp=1,2,4.")
        grid[key] = values
    if not grid:
        raise InputError("--vary is empty. Write it like --vary tp=1,2,4.")
    return grid


def _typed(word: str) -> object:
    """A number, if it would be written the same way again: the version 0.10 stays text."""
    for kind in (int, float):
        with suppress(ValueError):
            if str(number := kind(word)) == word and abs(number) < math.inf:
                return number
    return word


def _plain(value: Any) -> Any:
    """Of numpy's numbers and of paths too, so that it can be stored."""
    if callable(value):
        raise InputError("--vary holds a function, which cannot be stored. Call `simulate`.")
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value
