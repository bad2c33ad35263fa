"""A pool whose replicas start, stop, fail and are capped."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import simpy

from ...estimators.serving.power import StepPowerModel
from ...estimators.serving.step import PS_PER_S, StepCosts
from ...models.records.calibration import Calibration
from ...models.scenarios.fleet import Service
from ...models.scenarios.fleet_options import RackConfig
from ..core.timer import TimerEvent
from ..serving.replica_pool import ReplicaPool
from ..serving.routers import CLOSED
from .floor import Bill, Gpu
from .meters import Meter, Section, Work

_HOST_SHARE = 0.5  # assumed: of a GPU's rated power, for its part of CPUs, fans and network


class State(Enum):
    OFF = auto()
    STARTING = auto()
    SPARE = auto()
    SERVING = auto()
    DRAINING = auto()
    BROKEN = auto()  # and still paid for


_ON = (State.STARTING, State.SPARE, State.SERVING)  # from the first to be let go
_LOADED = (State.SPARE, State.SERVING, State.DRAINING)
_POWERED = (*_ON, State.DRAINING)


@dataclass(eq=False)
class Slot:
    """The GPUs of one replica."""

    index: int
    gpus: list[Gpu]
    section: Section
    meters: dict[int, Meter]  # by engine
    state: State = State.OFF
    changes: int = 0
    outages: int = 0  # that hold it now, or have been announced


class Site(NamedTuple):
    """What all the pools of a fleet have in common."""

    env: simpy.Environment
    bill: Bill
    racks: RackConfig
    calibration: Calibration

    def after(self, delay_s: float, act: Callable[[], object]) -> None:
        TimerEvent(self.env, round(delay_s * PS_PER_S), lambda _: act())


class Slots:
    """`resend` takes a request that waited at a replica that is not running."""

    def __init__(
        self,
        site: Site,
        service: Service,
        role: str,
        engines: ReplicaPool,
        gpus: list[list[Gpu]],
        resend: Callable[[int], None],
    ) -> None:
        self.service, self.role, self.engines, self.work = service, role, engines, Work(site.env)
        self._site, self._resend, server = site, resend, engines.server
        self._spare = service.scenario.deployment.spare * (role != "prefill")
        self.wanted = self.most = len(gpus) - self._spare
        self.lanes, self.serving = server.parallel.pp, 0
        self.gauges = {1.0: StepPowerModel(engines.replicas[0].costs)}  # by cap
        weights_bytes, scaling = server.weights_bytes * server.gpus, service.scaling
        self.startup_s = scaling.startup + weights_bytes / (scaling.weights_gb_s * 1e9)
        racks = dict.fromkeys(own[0].rack for own in gpus)
        self.sections = {rack: Section(site.env, rack, self.gauges[1]) for rack in racks}
        self.slots: list[Slot] = []
        for index, own in enumerate(gpus):
            section = self.sections[own[0].rack]
            numbers = range(index * self.lanes, (index + 1) * self.lanes)
            meters = {n: Meter(engines.replicas[n], self.work, section) for n in numbers}
            self.slots.append(slot := Slot(index, own, section, meters))
            engines.loads[index] += CLOSED
            self._connect(slot)
            self._set(slot, State.SERVING if index < self.most else State.SPARE)
        self.nameplate_w = sum(each.host_w + each.rated_w for each in self.sections.values())

    def _connect(self, slot: Slot) -> None:
        for number, meter in slot.meters.items():
            meter.replica = replica = self.engines.replicas[number]
            replica.on_step, replica.costs = meter, slot.section.gauge.costs

    def _set(self, slot: Slot, state: State) -> list[int]:
        """Returns the requests that are lost by it."""
        before, slot.state = slot.state, state
        slot.changes += 1
        if change := (state is not State.OFF) - (before is not State.OFF):
            self._site.bill.hold(slot.gpus, change)
        if change := (state in _POWERED) - (before in _POWERED):
            self._power(slot, change)
        if change := (state is State.SERVING) - (before is State.SERVING):
            self.serving += change
            self.engines.loads[slot.index] -= change * CLOSED
        if state in _LOADED:
            for meter in slot.meters.values():
                if meter.replica.is_halted:
                    meter.replica.is_halted = False
                    meter.replica.interrupt()
        return self._wipe(slot) if before in _LOADED and state not in _LOADED else []

    def _power(self, slot: Slot, change: int) -> None:
        gpu, section, stated_w = slot.gpus[0], slot.section, self._site.racks.host_w
        gpus, rated_w = change * len(slot.gpus) / gpu.tenants, gpu.kind.device.tdp_w
        host_w = _HOST_SHARE * rated_w if stated_w is None else stated_w
        section.host_w += gpus * host_w
        section.rated_w += gpus * rated_w
        section.power_w.add(gpus * (host_w + gpu.kind.idle_w))

    def _wipe(self, slot: Slot) -> list[int]:
        lost = [sequence.request for n in slot.meters for sequence in self.engines.wipe(n)]
        for meter in slot.meters.values():
            meter(0, None)
        self._connect(slot)
        return lost

    def _is_empty(self, slot: Slot) -> bool:
        return not self.engines.loads[slot.index] % CLOSED

    def _in(self, *states: State) -> list[Slot]:
        """Of those that no outage holds, in the order of `states`."""
        return [s for state in states for s in self.slots if s.state is state and not s.outages]

    def scale(self, replicas: int) -> None:
        if replicas != self.wanted:
            self.wanted = replicas
            self._reconcile()

    def _reconcile(self) -> None:
        on = self._in(*reversed(_ON))
        for slot in on[self.wanted + self._spare :]:
            self._set(slot, State.DRAINING if slot.state is State.SERVING else State.OFF)
        short = max(self.wanted + self._spare - len(on), 0)
        for slot in self._in(State.DRAINING, State.OFF)[:short]:
            if slot.state is State.DRAINING:
                self._set(slot, State.SPARE)
            else:
                self._start(slot)
        for place, slot in enumerate(self._in(State.SERVING, State.SPARE)):
            self._set(slot, State.SERVING if place < self.wanted else State.SPARE)
        for slot in self.slots if self.serving else ():  # requests that came while none served
            if slot.state not in _LOADED and not self._is_empty(slot):
                for request in self._wipe(slot):
                    self._resend(request)

    def _start(self, slot: Slot) -> None:
        self._set(slot, State.STARTING)
        changes = slot.changes

        def finish() -> None:
            if slot.changes == changes:
                self._set(slot, State.SPARE)
                self._reconcile()

        self._site.after(self.startup_s, finish)

    def release_drained(self) -> None:
        for slot in self.slots if self.serving + self._spare < len(self.slots) else ():
            if slot.state is State.DRAINING and self._is_empty(slot):
                self._set(slot, State.OFF)

    def announce(self, slots: list[Slot]) -> None:
        """An outage is coming to these, so others take their place."""
        for slot in slots:
            slot.outages += 1
            if slot.state in _ON:
                self._set(slot, State.DRAINING if slot.state in _LOADED else State.OFF)
        self._reconcile()

    def lose(self, slots: list[Slot], state: State) -> list[int]:
        """The announced outage is here. Returns the requests that are lost."""
        return [request for slot in slots for request in self._set(slot, state)]

    def restore(self, slots: list[Slot]) -> None:
        for slot in slots:
            slot.outages -= 1
            if not slot.outages:
                self._set(slot, State.OFF)
        self._reconcile()

    def order_cap(self, section: Section, share: float) -> None:
        if share != section.ordered_cap:
            section.ordered_cap = share
            self._site.after(self._site.racks.cap_delay, lambda: self._cap(section, share))

    def _cap(self, section: Section, share: float) -> None:
        if share not in self.gauges:
            own, server = self.gauges[1].costs, self.engines.server
            throttle = server.throttle._replace(power_limit=min(share, server.throttle.power_limit))
            capped = replace(server, throttle=throttle)
            self.gauges[share] = StepPowerModel(
                StepCosts(capped, self._site.calibration, own.slowdown)
            )
        section.gauge, section.cap = self.gauges[share], share
        for slot in self.slots:
            for meter in slot.meters.values() if slot.section is section else ():
                meter.replica.costs = section.gauge.costs
                meter.replica.interrupt()
