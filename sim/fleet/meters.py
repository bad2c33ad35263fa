"""What running steps draw, and how those on one GPU slow each other."""

from collections.abc import Callable
from functools import lru_cache

import simpy

from ...estimators.serving.power import StepPower, StepPowerModel, mva_slowdowns
from ...estimators.serving.step import StepBatch
from ..engine.replica import Replica
from .floor import Kind, TimeWeightedValue

_CONTENDED = {
    "time_slices": (("compute", "memory", "link", "launch"),),
    "mps": (("compute",), ("memory",)),
}
_GRAIN = 50  # shares of a step are rounded to one in so many, so that few cases are ever solved

_stretches = lru_cache(maxsize=2**16)(mva_slowdowns)


class Section:
    """A pool's replicas in one rack. They are metered, and capped, together."""

    def __init__(self, env: simpy.Environment, rack: int, gauge: StepPowerModel) -> None:
        self.rack, self.gauge, self.ordered_cap, self.cap = rack, gauge, 1.0, 1.0
        self.power_w = TimeWeightedValue(env)
        self.host_w = self.rated_w = 0.0  # of those that are powered


class Work:
    """A pool's busy engines, and the tokens that they have decoded."""

    def __init__(self, env: simpy.Environment) -> None:
        self.env, self.busy, self.decoded = env, TimeWeightedValue(env), 0


class Meter:
    """Of one engine. It is told of each leap."""

    def __init__(self, replica: Replica, work: Work, section: Section) -> None:
        self.replica, self.section, self._work = replica, section, work
        self.reading: StepPower | None = None
        self.on_change: Callable[[], None] | None = None  # if it has neighbours
        self._since_ps = self._decodes = self._clock = 0

    def __call__(self, step_ps: int, batch: StepBatch | None) -> None:
        work, before, clock = self._work, self.reading, self.replica.scheduler.clock
        self.reading = reading = self.section.gauge.read(step_ps, batch) if batch else None
        now_ps = int(work.env.now)
        if before:
            before.spent_ps += now_ps - self._since_ps
            work.decoded += self._decodes * (clock - self._clock)
        self._since_ps, self._clock, self._decodes = now_ps, clock, batch[0] if batch else 0
        if (before is None) != (reading is None):
            work.busy.add(1 if reading else -1)
        if self.on_change:
            self.on_change()
        elif reading is not before:
            after_w = reading.active_w if reading else 0
            self.section.power_w.add(after_w - (before.active_w if before else 0))


class Neighbours:
    """The engines on one GPU. Time slices take turns on all of it. Under MPS they contend for
    bandwidth, and for compute unless each keeps to SMs of its own."""

    def __init__(self, kind: Kind, share_by: str, meters: list[Meter], sm_shares: float) -> None:
        self._resources = _CONTENDED[share_by][share_by == "mps" and sm_shares < 1 + 1e-9 :]
        self._meters, self._most_w, self._active_w = meters, kind.device.tdp_w - kind.idle_w, 0.0
        self._demands: dict[StepPower, tuple[float, ...]] = {}
        for meter in meters:
            meter.on_change = self._change

    def _demand(self, reading: StepPower) -> tuple[float, ...]:
        if reading not in self._demands:
            shares = (sum(reading.shares[name] for name in names) for names in self._resources)
            self._demands[reading] = tuple(round(share * _GRAIN) / _GRAIN for share in shares)
        return self._demands[reading]

    def _change(self) -> None:
        running = [(meter.replica, meter.reading) for meter in self._meters if meter.reading]
        demands = tuple(self._demand(reading) for _, reading in running)
        active_w = 0.0
        for (replica, reading), factor in zip(
            running, _stretches(demands) if demands else (), strict=True
        ):
            replica.stretch(factor)
            active_w += reading.active_w / factor
        active_w = min(active_w, self._most_w)
        self._meters[0].section.power_w.add(active_w - self._active_w)
        self._active_w = active_w
