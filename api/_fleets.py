"""Fleets, and sweeps over a grid of scenarios."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Unpack

import roofcast
from roofcast._command import Prices, Report, ScenarioFile, command, listed, output_file
from roofcast._option_types import FleetOptions
from roofcast.models.base.errors import InputError
from roofcast.models.base.settings import Option, options_for
from roofcast.models.base.units import count
from roofcast.models.files import StrPath, read_toml, write_text
from roofcast.models.scenarios.documents import is_time
from roofcast.models.scenarios.examples import scenario_path
from roofcast.models.scenarios.fleet import read_fleet
from roofcast.models.scenarios.fleet_options import FLEET_OPTIONS
from roofcast.models.scenarios.jobs import read_queue
from roofcast.models.scenarios.options import ALL_OPTIONS
from roofcast.models.scenarios.serving import Scenario
from roofcast.reports.formatting import csv_text
from roofcast.reports.progress import progress_bar

_Grid = Mapping[str, Iterable[object]] | Sequence[str] | str


@command(
    options_for("fleet", Scenario) | FLEET_OPTIONS,
    common=("gpu", "replicas", "spare", "rate", "duration", "autoscale", "over_time"),
)
def fleet(
    scenario: ScenarioFile,
    *,
    prices: Prices = None,
    over_time: Annotated[StrPath | None, output_file("Write each tick's state, as CSV.")] = None,
    controllers: "Sequence[roofcast._types.Controller]" = (),
    report: Report = None,
    **options: Unpack[FleetOptions],
) -> "roofcast._types.FleetRun | roofcast._types.QueueRun":
    """A cluster over time: autoscaling, power budgets, shared GPUs and failures.

    The options override the scenario, for every service. A scenario of training jobs gives how
    long their queue takes.

    In Python, `controllers` are your own, called at every tick after the built-in ones.
    """
    from roofcast.planners.analysis.fleets import evaluate_fleet
    from roofcast.planners.training.job_queue import simulate_queue

    if not isinstance(controllers, Sequence) or not all(map(callable, controllers)):
        raise InputError("controllers is not a list of functions. Write controllers=[mine].")
    path = scenario_path(scenario) or Path(scenario)
    if "jobs" in read_toml(path):
        if over_time or controllers:
            raise InputError(f"{path}: a queue of jobs has no --over-time or controllers. Drop it.")
        return simulate_queue(read_queue(path, options), prices)
    with progress_bar() as progress:
        run = evaluate_fleet(read_fleet(path, options), prices, controllers, progress)
    if over_time:
        table = run.over_time()
        write_text(over_time, csv_text(list(table), table.to_dict("records")) + "\n")
    return run


@command()
def sweep(
    scenario: ScenarioFile,
    *,
    vary: Annotated[
        _Grid,
        Option("KEY=A,B,C", "A key and its values. Repeat it for a grid.", is_repeated=True),
    ],
    out: Annotated[StrPath | None, output_file("Write every column, as CSV.")] = None,
    store: Annotated[
        StrPath | None,
        Option("FOLDER", "Where finished points are kept. Default: ~/.cache/roofcast/sweeps."),
    ] = None,
    workers: Annotated[
        int | None, Option("N", "Local processes. Default: one for each core.", count)
    ] = None,
    ray: Annotated[str | None, Option("ADDRESS", "Run on this Ray cluster, or auto.")] = None,
    prices: Prices = None,
) -> "roofcast._types.Sweep":
    """A grid of serving, training or fleet scenarios, as a table. Run it again to resume.

    A point that fails has its cause in the column `error`.

    In Python, `vary` is like {"tp": [1, 2]} or ["tp=1,2"].
    """
    from roofcast.planners.sweeps.points import SweptScenario
    from roofcast.planners.sweeps.sweep import run_sweep

    grid = _parse_grid(vary)
    with progress_bar() as progress:
        answer = run_sweep(SweptScenario(scenario, prices), grid, store, workers, ray, progress)
    if out:
        write_text(out, csv_text(list(answer.rows[0]), answer.rows) + "\n")
    return answer


def _parse_grid(vary: _Grid) -> dict[str, list[object]]:
    """Return each varied key with its values, as plain data that can be stored."""
    pairs: Iterable[tuple[str, object]]
    if isinstance(vary, Mapping):
        pairs = vary.items()
    else:
        pairs = (str(text).partition("=")[::2] for text in listed(vary))
    grid: dict[str, list[object]] = {}
    for written_key, given in pairs:
        key = str(written_key).strip()
        if isinstance(given, str):
            words = [word.strip() for word in given.split(",") if word.strip()]
            # A time stays text, so that its parser can ask for a missing unit.
            name = key.rpartition(".")[2].replace("-", "_")
            keeps_text = is_time(name, ALL_OPTIONS | FLEET_OPTIONS)
            given = words if keeps_text else list(map(_as_number, words))
        values = list(map(_storable, listed(given)))
        if not values or key in grid:
            raise InputError(f"--vary {key} needs values, once. Write it like --vary tp=1,2,4.")
        grid[key] = values
    if not grid:
        raise InputError("--vary is empty. Write it like --vary tp=1,2,4.")
    return grid


def _as_number(word: str) -> object:
    """Return a number only if it prints as the same word, so that the version 0.10 stays text."""
    for kind in (int, float):
        with suppress(ValueError):
            if str(number := kind(word)) == word and abs(number) < math.inf:
                return number
    return word


def _storable(value: object) -> object:
    """Return a path or a numpy number as the plain value that JSON can hold."""
    if callable(value):
        raise InputError("--vary holds a function, which cannot be stored. Call `simulate`.")
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value
