"""Measured figures of serving runs, each beside the steps that it is made of."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ..estimators import constants
from ..estimators.parts import Steps, active_energy, activity_s, step_time
from ..models.calibration import Calibration, Overheads, Pace, Power
from ..models.deployment import Server
from ..models.errors import check_positive
from ..models.ops import Floats
from ..models.tables import Row
from .replay import COLUMNS, Counted, Replay


class Observation(NamedTuple):
    source: str
    server: Server
    figure: str
    measured: float  # a time in seconds, or for power a share of the limit
    counted: Counted

    @property
    def shape(self) -> Hashable:
        """Models with the same layers count as one."""
        return self.server.architecture.blocks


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
        counted = replay.counted("throughput" if figure == "power" else figure)
        found.append(Observation(row.text("source") or "", case.server, figure, value, counted))
    return found


class Stack:
    """Observations in arrays, to price them all at once with any constants."""

    def __init__(self, observations: Sequence[Observation]) -> None:
        self.observations = observations
        counted = [o.counted for o in observations]
        self.measured = np.array([o.measured for o in observations])
        self._steps = Steps(*map(np.concatenate, zip(*(c.steps for c in counted), strict=True)))
        self._counts = np.concatenate([c.counts for c in counted])
        self._owner = np.repeat(np.arange(len(counted)), [len(c.counts) for c in counted])
        self._requests, self._prompt_tokens = np.array([c[2:] for c in counted]).T

    @property
    def weights(self) -> Floats:
        """Rows of one source share its quirks, so many of them say less than their number."""
        sizes = Counter((o.source, o.figure) for o in self.observations)
        return np.array([sizes[o.source, o.figure] ** -0.5 for o in self.observations])

    def _total(self, each_step: Floats) -> Floats:
        return np.bincount(self._owner, self._counts * each_step).astype(float)

    def _split(self, timing: Floats) -> tuple[Overheads, Pace]:
        columns = timing.T
        return Overheads(*columns[: len(Overheads._fields)]), Pace(
            *columns[len(Overheads._fields) :]
        )

    def timing(self, calibration: Calibration) -> Floats:
        """Each observation's overheads and pace, side by side."""
        engines = {
            (o.server.engine.name, o.server.engine.version): o.server.engine
            for o in self.observations
        }
        overheads = {key: constants.overheads(calibration, e) for key, e in engines.items()}
        servers = [o.server for o in self.observations]
        return np.array(
            [
                (
                    *overheads[s.engine.name, s.engine.version],
                    *constants.pace(calibration, s.device),
                )
                for s in servers
            ]
        )

    def times_s(self, timing: Floats) -> Floats:
        steps_s = self._total(step_time(self._steps, *self._split(timing[self._owner])).total_s)
        own = self._split(timing)[0]
        return steps_s + self._requests * own.request_s + self._prompt_tokens * own.prompt_token_s

    def power_shares(self, timing: Floats, power: Floats) -> Floats:
        time = step_time(self._steps, *self._split(timing[self._owner]))
        energy = active_energy(activity_s(self._steps, time), Power(*power[self._owner].T))
        return power[:, 0] + self._total(energy) / self._total(time.total_s)

    def errors(self, calibration: Calibration) -> Floats:
        """The log of each prediction over its measurement."""
        timing = self.timing(calibration)
        power = np.array([constants.power(calibration, o.server.device) for o in self.observations])
        is_power = np.array([o.figure == "power" for o in self.observations])
        predicted = np.where(is_power, self.power_shares(timing, power), self.times_s(timing))
        return np.log(predicted / self.measured)
