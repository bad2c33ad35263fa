"""The measured figures of serving runs, each beside the engine steps that it is made of.

A simulation is too slow to repeat inside a fit. So each run is simulated once to count its steps,
and the fit prices those same steps again with each set of constants that it tries.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ...estimators.kernel.constants import device_key
from ...estimators.serving.constants import Breakdowns, fitted_vector
from ...estimators.serving.step_time import TimeBreakdown
from ...models.base.errors import InputError
from ...models.base.ops import Floats
from ...models.files.csv_tables import Row
from ...models.records.calibration import Calibration
from ...models.serving.engine_config import EngineConfig
from .replay import COLUMNS, Replay
from .serving import read_case
from .typed import ModelLoader, positive_number


class Observation(NamedTuple):
    """One measured figure of one run."""

    source: str
    location: str  # the run's file and line
    config: EngineConfig
    figure: str
    measured: float  # seconds, for throughput per token; for power, a share of the rated power
    breakdown: TimeBreakdown
    doubt: float = 0  # a relative error that it has beyond the usual for its figure


class ObservedRun(NamedTuple):
    """What the replay of one row gave."""

    row: Row
    observations: list[Observation]
    is_open_loop: bool = False  # requests arrive regardless, so speed decides the batch sizes
    fault: str | None = None  # why the row was refused


def observe(row: Row, models: ModelLoader, calibration: Calibration) -> ObservedRun:
    """Simulates a measured run, to count the steps that each of its figures is made of."""
    try:
        replay = Replay(read_case(row, models), calibration)
        return ObservedRun(row, observations_in(row, replay), replay.case.load == "rate")
    except InputError as error:
        return ObservedRun(row, [], fault=f"{row.location}: {error}")


def observations_in(row: Row, replay: Replay) -> list[Observation]:
    """Lists the row's measured figures that are sums of its replay's steps."""
    case = replay.case
    simulated = replay.figures()
    source = row.text("source") or ""
    found = []
    for column, (figure, unit) in COLUMNS.items():
        value = positive_number(row, f"measured_{column}")
        if value is None or figure == "energy" or math.isnan(simulated[figure]):
            continue
        if case.load == "rate" and figure in ("throughput", "power"):
            continue  # these follow the arrivals, not the steps
        value *= unit
        if figure == "throughput":
            value = 1 / value
        elif figure == "power":
            value /= case.deployment.replicas * case.config.gpus * case.config.device.tdp_w
        if breakdown := replay.breakdown("throughput" if figure == "power" else figure):
            found.append(Observation(source, row.location, case.config, figure, value, breakdown))
    return found


def observations_of(runs: Sequence[ObservedRun]) -> list[Observation]:
    """Lists the observations of all these runs."""
    return [observation for run in runs for observation in run.observations]


class ObservationArrays:
    """Observations stacked into arrays, so that one call prices them all with any constants."""

    def __init__(self, observations: Sequence[Observation]) -> None:
        self._configs = [each.config for each in observations]
        self._measured = np.log([each.measured for each in observations])
        self._breakdowns = Breakdowns(
            [each.breakdown for each in observations],
            [each.figure == "power" for each in observations],
        )

    def constants(self, calibration: Calibration) -> Floats:
        """Returns each observation's constants as the fit left them, in the order of `NAMES`."""
        keys: list[Hashable] = [
            (engine.name, engine.version, engine.backend, device_key(device), device.host_speed)
            for engine, device in ((each.engine, each.device) for each in self._configs)
        ]
        distinct = dict(zip(keys, self._configs, strict=True))
        vectors = {key: fitted_vector(calibration, config) for key, config in distinct.items()}
        return np.array([vectors[key] for key in keys])

    def errors(self, vectors: Floats) -> Floats:
        """Returns the log of each prediction over its measurement, given each one's constants."""
        return np.asarray(self._breakdowns.log_figures(vectors) - self._measured)

    def errors_with(self, calibration: Calibration) -> Floats:
        """Returns the log errors of a calibration's own constants."""
        return self.errors(self.constants(calibration))
