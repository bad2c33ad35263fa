"""Measured figures of serving runs, each beside the steps that it is made of."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ...estimators.kernel import constants
from ...estimators.kernel.parts import StepClasses, StepTime, active_energy, front_end_s, step_time
from ...models.base.errors import check_positive
from ...models.base.ops import Floats
from ...models.files.csv_tables import Row
from ...models.records.calibration import (
    Calibration,
    Constants,
    DeviceFactors,
    EngineOverheads,
    PowerShares,
)
from ...models.serving.engine_config import EngineConfig
from .replay import COLUMNS, Counted, Replay

# A row of all the constants that a run depends on, and where each group of them lies in it.
START = np.array([*EngineOverheads(), *DeviceFactors(), *PowerShares()])
OVERHEADS = slice(0, len(EngineOverheads._fields))
PACE = slice(OVERHEADS.stop, OVERHEADS.stop + len(DeviceFactors._fields))
POWER = slice(PACE.stop, None)


def split(row: Floats) -> tuple[Constants, Constants, Constants]:
    """A row's overheads, pace and power, as a calibration holds them."""
    values = row.tolist()
    return (
        EngineOverheads(*values[OVERHEADS])._asdict(),
        DeviceFactors(*values[PACE])._asdict(),
        PowerShares(*values[POWER])._asdict(),
    )


class Observation(NamedTuple):
    source: str
    server: EngineConfig
    figure: str
    measured: float  # a time in seconds, or for power a share of the limit
    counted: Counted
    shares_prefixes: bool = False

    @property
    def shape(self) -> Hashable:
        """Models with the same layers count as one."""
        return self.server.architecture.shape


def observe(row: Row, replay: Replay) -> list[Observation]:
    case, simulated, found = replay.case, replay.figures(), []
    for column, (figure, unit) in COLUMNS.items():
        value = row.number(f"measured_{column}")
        check_positive(f"measured_{column}", value)
        if value is None or figure == "energy" or math.isnan(simulated[figure]):
            continue
        if case.load == "rate" and figure in ("throughput", "power"):
            continue  # these follow the arrivals, not the steps
        value *= unit
        if figure == "throughput":
            value = 1 / value
        elif figure == "power":
            value /= case.deployment.replicas * case.server.gpus * case.server.device.tdp_w
        if counted := replay.counted("throughput" if figure == "power" else figure):
            facts = (case.server, figure, value, counted, bool(case.workload.traits.blocks))
            found.append(Observation(row.text("source") or "", *facts))
    return found


class Stack:
    """Observations in arrays, to price them all at once with any constants."""

    def __init__(self, observations: Sequence[Observation]) -> None:
        self._servers = [o.server for o in observations]
        self._measured = np.array([o.measured for o in observations])
        self._is_power = np.array([o.figure == "power" for o in observations])
        counted = [o.counted for o in observations]
        self._steps = StepClasses(
            *map(np.concatenate, zip(*(c.steps for c in counted), strict=True))
        )
        self._counts = np.concatenate([c.counts for c in counted])
        self._owner = np.repeat(np.arange(len(counted)), [len(c.counts) for c in counted])
        self._front_end = np.array([c[2:] for c in counted]).T
        self._metered = np.flatnonzero(self._is_power[self._owner])
        self._metered_steps = StepClasses(*(column[self._metered] for column in self._steps))

    def constants(self, calibration: Calibration) -> Floats:
        """A row like `START` for each observation, as `predict` would pick them."""
        rows: dict[Hashable, list[float]] = {}
        keys = [
            (s.engine.name, s.engine.version, constants.device_key(s.device)) for s in self._servers
        ]
        for key, server in dict(zip(keys, self._servers, strict=True)).items():
            rows[key] = [
                *constants.engine_overheads(calibration, server.engine, server.device),
                *constants.device_factors(calibration, server.device),
                *constants.power_shares(calibration, server.device),
            ]
        return np.array([rows[key] for key in keys])

    def errors(self, rows: Floats) -> Floats:
        """The log of each prediction over its measurement."""
        each = rows[:, : POWER.start].take(self._owner, axis=0).T
        time = step_time(self._steps, EngineOverheads(*each[OVERHEADS]), DeviceFactors(*each[PACE]))
        steps_s = np.bincount(self._owner, self._counts * time.total_s)
        metered, owners = self._metered, self._owner[self._metered]
        metered_time = StepTime(*(part_s[metered] for part_s in time))
        energy = active_energy(
            self._metered_steps, metered_time, PowerShares(*rows[owners, POWER].T)
        )
        active_s = np.bincount(owners, self._counts[metered] * energy, len(rows))
        times_s = steps_s + front_end_s(EngineOverheads(*rows.T[OVERHEADS]), *self._front_end)
        power_shares = PowerShares(*rows.T[POWER]).idle + active_s / steps_s
        return np.asarray(np.log(np.where(self._is_power, power_shares, times_s) / self._measured))
