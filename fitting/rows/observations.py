"""The measured figures of serving runs, each beside the engine steps that it is made of.

A simulation is too slow to repeat inside a fit. So each run is simulated once to count its steps,
and the fit prices those same steps again with each set of constants that it tries.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ...estimators.kernel import constants
from ...estimators.serving.step_time import (
    StepClasses,
    StepTime,
    active_energy,
    front_end_s,
    step_time,
)
from ...models.base.errors import InputError
from ...models.base.ops import Floats
from ...models.files.csv_tables import Row
from ...models.records.calibration import Calibration, DeviceFactors, EngineOverheads, PowerShares
from ...models.serving.engine_config import EngineConfig
from .replay import COLUMNS, Replay, TimeBreakdown
from .serving import read_case
from .typed import ModelLoader, positive_number

# The vector of all the constants that a run depends on, and where each group lies in it.
START = np.array([*EngineOverheads(), *DeviceFactors(), *PowerShares()])
OVERHEADS = slice(0, len(EngineOverheads._fields))
FACTORS = slice(OVERHEADS.stop, OVERHEADS.stop + len(DeviceFactors._fields))
POWER = slice(FACTORS.stop, None)


class Observation(NamedTuple):
    """One measured figure of one run."""

    source: str
    config: EngineConfig
    figure: str
    measured: float  # seconds, for throughput per token; for power, a share of the rated power
    breakdown: TimeBreakdown
    shares_prefixes: bool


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
        return ObservedRun(row, _observations(row, replay), replay.case.load == "rate")
    except InputError as error:
        return ObservedRun(row, [], fault=f"{row.location}: {error}")


def _observations(row: Row, replay: Replay) -> list[Observation]:
    case = replay.case
    simulated = replay.figures()
    source = row.text("source") or ""
    shares_prefixes = bool(case.workload.traits.blocks)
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
            found.append(
                Observation(source, case.config, figure, value, breakdown, shares_prefixes)
            )
    return found


def observations_of(runs: Sequence[ObservedRun]) -> list[Observation]:
    """Lists the observations of all these runs."""
    return [observation for run in runs for observation in run.observations]


class ObservationArrays:
    """Observations stacked into arrays, so that one call prices them all with any constants."""

    def __init__(self, observations: Sequence[Observation]) -> None:
        self._servers = [each.config for each in observations]
        self._measured = np.array([each.measured for each in observations])
        self._is_power = np.array([each.figure == "power" for each in observations])
        steps, counts, front_end = zip(*(each.breakdown for each in observations), strict=True)
        self._steps = StepClasses(*map(np.concatenate, zip(*steps, strict=True)))
        self._counts = np.concatenate(counts)
        self._front_end = np.transpose(front_end)
        # For each class of step, the index of its observation.
        self._owner = np.repeat(np.arange(len(counts)), list(map(len, counts)))
        # The classes whose observation is a power.
        self._metered = np.flatnonzero(self._is_power[self._owner])
        self._metered_steps = StepClasses(*(column[self._metered] for column in self._steps))

    def constants(self, calibration: Calibration) -> Floats:
        """Returns a vector like `START` for each observation, as `predict` would pick it."""
        vectors: dict[Hashable, list[float]] = {}
        keys = [
            (s.engine.name, s.engine.version, constants.device_key(s.device)) for s in self._servers
        ]
        for key, config in dict(zip(keys, self._servers, strict=True)).items():
            vectors[key] = [
                *constants.engine_overheads(calibration, config.engine, config.device),
                *constants.device_factors(calibration, config.device),
                *constants.power_shares(calibration, config.device),
            ]
        return np.array([vectors[key] for key in keys])

    def errors(self, vectors: Floats) -> Floats:
        """Returns the log of each prediction over its measurement, given each one's constants."""
        by_class = vectors[:, : POWER.start].take(self._owner, axis=0).T
        overheads = EngineOverheads(*by_class[OVERHEADS])
        time = step_time(self._steps, overheads, DeviceFactors(*by_class[FACTORS]))
        steps_s = np.bincount(self._owner, self._counts * time.total_s)
        times_s = steps_s + front_end_s(EngineOverheads(*vectors.T[OVERHEADS]), *self._front_end)

        owners = self._owner[self._metered]
        metered_time = StepTime(*(part_s[self._metered] for part_s in time))
        shares = PowerShares(*vectors[owners, POWER].T)
        energy = active_energy(self._metered_steps, metered_time, shares)
        active_s = np.bincount(owners, self._counts[self._metered] * energy, len(vectors))
        power = PowerShares(*vectors.T[POWER]).idle + active_s / steps_s
        return np.asarray(np.log(np.where(self._is_power, power, times_s) / self._measured))

    def errors_with(self, calibration: Calibration) -> Floats:
        """Returns the log errors of a calibration's own constants."""
        return self.errors(self.constants(calibration))
