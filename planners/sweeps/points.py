"""One point of a sweep: a scenario with some keys changed, and its answer."""

import os
from collections.abc import Collection, Mapping
from contextlib import chdir
from pathlib import Path
from typing import Any, NamedTuple

from ...models.base.errors import InputError, error_context
from ...models.base.validation import check_keys
from ...models.files import StrPath, read_toml
from ...models.records.results import Result
from ...models.scenarios.documents import open_scenario
from ...models.scenarios.examples import scenario_path
from ...models.scenarios.fleet import read_fleet
from ...models.scenarios.fleet_options import FLEET_OPTIONS
from ...models.scenarios.jobs import QUEUE_OPTIONS, read_queue
from ...models.scenarios.serving import SERVING_OPTIONS, command_for, read_scenario
from ...models.scenarios.training import TRAINING_OPTIONS, read_training_scenario
from ...sim.metrics.summary import run_scenario
from ..analysis.fleets import evaluate_fleet
from ..training.job_queue import simulate_queue
from ..training.plan import plan_training

Answer = dict[str, Any]
"""The JSON document of a point's result, or a document that has only the key `error`."""


class Point(NamedTuple):
    """A scenario and its changed keys. Its paths are as the user gave them, from `folder`."""

    folder: str
    scenario: str  # This is a path, or the name of an example.
    overrides: dict[str, Any]
    prices: str | None

    @property
    def path(self) -> Path:
        """The scenario's file."""
        return scenario_path(self.scenario) or Path(self.scenario)


class SweptScenario:
    """The scenario file of a sweep. It decides the command to run, and the keys that may vary."""

    def __init__(self, scenario: StrPath, prices: StrPath | None) -> None:
        name = os.fspath(scenario)
        self._base = Point(os.getcwd(), name, {}, os.fspath(prices) if prices else None)
        with open_scenario(self._base.path) as document:
            self._document = document
        self.command = command_for(document)
        tables = document.get("services")
        listed = enumerate(tables if isinstance(tables, list) else [], 1)
        self._services = [t.get("name", f"service {n}") for n, t in listed if isinstance(t, dict)]

    def _keys(self) -> Collection[str]:
        if "jobs" in self._document:
            return QUEUE_OPTIONS
        if self.command == "train":
            return TRAINING_OPTIONS
        return [*SERVING_OPTIONS, *(FLEET_OPTIONS if self.command == "fleet" else ())]

    def point(self, given: Mapping[str, Any]) -> Point:
        """Checks one grid point's keys. Each may follow the name of its section or its service."""
        overrides = {}
        for target, value in given.items():
            owner, _, key = target.rpartition(".")
            key = key.lstrip("-").replace("-", "_")
            with error_context("--vary"):
                check_keys([key], self._keys())
                if owner and self._services and owner not in self._document:
                    check_keys([owner], self._services)
                name = f"{owner}.{key}" if owner in self._services else key
                if name in overrides:
                    raise InputError(f"{key} is given twice. Keep one.")
            overrides[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
        return self._base._replace(overrides=overrides)


def answer(point: Point) -> Answer:
    """Runs one point, in whichever process or node calls it."""
    try:
        # A node of a Ray cluster may lack the folder, which a point with no files does not need.
        with chdir(point.folder if os.path.isdir(point.folder) else os.curdir):
            return _result(point).to_dict()
    except InputError as error:
        return {"error": str(error)}
    except Exception as error:  # A fault in one point must not end the others.
        return {"error": f"{type(error).__name__}: {error}"}


def _result(point: Point) -> Result:
    path = point.path
    _, _, overrides, prices = point
    document = read_toml(path)
    command = command_for(document)
    if "jobs" in document:
        return simulate_queue(read_queue(path, overrides), prices)
    if command == "fleet":
        return evaluate_fleet(read_fleet(path, overrides), prices)
    if command == "train":
        return plan_training(read_training_scenario(path, overrides), 1, False, prices)
    return run_scenario(read_scenario(path, overrides), prices=prices)
