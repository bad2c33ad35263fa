"""A pool whose replicas start, drain, fail and are capped while it serves.

The pool has GPUs for the most replicas that it may run. Each of those is in one `State`:

    OFF -> STARTING -> SPARE -> SERVING -> DRAINING -> OFF

As a Kubernetes controller does, `_reconcile` moves replicas towards the count that is wanted,
whenever that count or the replicas' health changes.
"""

from array import array
from collections import defaultdict
from dataclasses import dataclass, replace
from enum import Enum, auto

from ...estimators.serving.power import StepPowerModel
from ...estimators.serving.step import StepCosts
from ...models.records.calibration import Calibration
from ...models.scenarios.fleet import Fleet, Service
from ..core.events import Environment
from ..serving.cluster import DeploymentSim
from ..serving.replica_pool import ReplicaPool
from ..serving.routers import CLOSED
from .meters import Bill, EngineMeter, PoolMeter, PowerDomain, TimeWeightedValue
from .placement import Gpu

_HOST_SHARE = 0.5  # assumed: of a GPU's rated power, for its part of CPUs, fans and network


class State(Enum):
    """What a replica is doing. Its GPUs are paid for in every state but OFF."""

    OFF = auto()
    STARTING = auto()  # it is loading its weights
    SPARE = auto()  # it is ready, but gets no requests
    SERVING = auto()
    DRAINING = auto()  # it finishes its requests, and gets no more
    BROKEN = auto()


_WANTED = (State.SERVING, State.SPARE, State.STARTING)  # the last are the first to be let go
_LOADED = (State.SPARE, State.SERVING, State.DRAINING)
_POWERED = (*_WANTED, State.DRAINING)


@dataclass(eq=False)
class ManagedReplica:
    """The GPUs of one replica, and its state."""

    index: int
    gpus: list[Gpu]
    domain: PowerDomain
    meters: dict[int, EngineMeter]  # by the index of each of its engines in the pool
    state: State = State.OFF
    transitions: int = 0  # counted so that a start-up can tell whether it was called off
    outages: int = 0  # that hold it now, or have been announced


@dataclass
class FleetContext:
    """What all the pools of a fleet have in common."""

    fleet: Fleet
    calibration: Calibration

    def __post_init__(self) -> None:
        self.env = Environment()
        self.bill = Bill(self.env)


@dataclass(eq=False)
class ManagedPool:
    """One pool of a service's `cluster`, with the GPUs of each of its replicas."""

    context: FleetContext
    service: Service
    cluster: DeploymentSim
    role: str  # both, prefill or decode
    pool: ReplicaPool
    gpus: list[list[Gpu]]

    def __post_init__(self) -> None:
        env = self.context.env
        config = self.pool.config
        scaling = self.service.scaling
        self._spare = 0 if self.role == "prefill" else self.service.scenario.deployment.spare
        self.wanted = self.max_replicas = len(self.gpus) - self._spare
        self.serving = 0
        load_s = config.weights_bytes * config.gpus / (scaling.weights_gb_s * 1e9)
        self.startup_s = scaling.startup + load_s
        self.meter = PoolMeter(TimeWeightedValue(env))
        self.history: dict[str, array[float]] = defaultdict(lambda: array("d"))  # by tick
        self.power_models = {1.0: StepPowerModel(self.pool.design.costs)}  # by cap
        self.domains = {
            gpus[0].rack: PowerDomain(TimeWeightedValue(env), self.power_models[1])
            for gpus in self.gpus
        }
        self.replicas: list[ManagedReplica] = []
        for index, gpus in enumerate(self.gpus):
            domain = self.domains[gpus[0].rack]
            engines = range(index * config.virtual_engines, (index + 1) * config.virtual_engines)
            meters = {n: EngineMeter(self.pool.engines[n], self.meter, domain) for n in engines}
            for meter in meters.values():
                meter.engine.on_leap = meter
            replica = ManagedReplica(index, gpus, domain, meters)
            self.replicas.append(replica)
            self.pool.loads[index] += CLOSED
            self._set(replica, State.SERVING if index < self.max_replicas else State.SPARE)
        self.nameplate_w = sum(each.host_w + each.rated_w for each in self.domains.values())
        self.end_tick()

    def scale(self, replicas: int) -> None:
        """Asks for this many serving replicas, beside the spares."""
        if replicas != self.wanted:
            self.wanted = replicas
            self._reconcile()

    def end_tick(self) -> None:
        """Switches off the draining replicas that have no requests left, and tells the cluster
        among how many its streams are shared."""
        if self.role != "prefill":
            self.cluster.serving_replicas = max(self.serving, 1)
        if self.serving + self._spare < len(self.replicas):
            for replica in self.replicas:
                if replica.state is State.DRAINING and self._is_empty(replica):
                    self._set(replica, State.OFF)

    def announce_outage(self, victims: list[ManagedReplica]) -> None:
        """These replicas are about to be lost, so they drain, and others take their place."""
        for replica in victims:
            replica.outages += 1
            if replica.state in _WANTED:
                self._set(replica, State.DRAINING if replica.state in _LOADED else State.OFF)
        self._reconcile()

    def begin_outage(self, victims: list[ManagedReplica], state: State) -> list[int]:
        """Puts the announced victims in this state. Returns the requests that are lost."""
        return [request for replica in victims for request in self._set(replica, state)]

    def end_outage(self, victims: list[ManagedReplica]) -> None:
        """These replicas may start again, unless another outage holds them."""
        for replica in victims:
            replica.outages -= 1
            if not replica.outages:
                self._set(replica, State.OFF)
        self._reconcile()

    def order_cap(self, domain: PowerDomain, cap: float) -> None:
        """Caps each GPU of the domain at this share of its rated power, after `cap_delay`."""
        if cap != domain.ordered_cap:
            domain.ordered_cap = cap
            self.context.env.call_later(self.context.fleet.racks.cap_delay, self._cap, domain, cap)

    def _reconcile(self) -> None:
        target = self.wanted + self._spare
        running = self._healthy(*_WANTED)
        for replica in running[target:]:
            self._set(replica, State.DRAINING if replica.state is State.SERVING else State.OFF)
        # A replica that still drains is taken back before a cold one is started.
        for replica in self._healthy(State.DRAINING, State.OFF)[: max(target - len(running), 0)]:
            if replica.state is State.DRAINING:
                self._set(replica, State.SPARE)
            else:
                self._set(replica, State.STARTING)
                self.context.env.call_later(
                    self.startup_s, self._end_startup, replica, replica.transitions
                )
        for place, replica in enumerate(self._healthy(State.SERVING, State.SPARE)):
            self._set(replica, State.SERVING if place < self.wanted else State.SPARE)
        # Requests that came while no replica served were queued at ones that do not run.
        for replica in self.replicas:
            if self.serving and replica.state not in _LOADED and not self._is_empty(replica):
                for request in self._wipe(replica):
                    self.cluster.submit(request)

    def _end_startup(self, replica: ManagedReplica, transitions: int) -> None:
        if replica.transitions == transitions:
            self._set(replica, State.SPARE)
            self._reconcile()

    def _set(self, replica: ManagedReplica, state: State) -> list[int]:
        """Changes a replica's state, and its bill, power and routing. Returns the lost requests."""
        before = replica.state
        replica.state = state
        replica.transitions += 1
        if change := (state is not State.OFF) - (before is not State.OFF):
            self.context.bill.hold(replica.gpus, change)
        if change := (state in _POWERED) - (before in _POWERED):
            self._switch_power(replica, change)
        if change := (state is State.SERVING) - (before is State.SERVING):
            self.serving += change
            self.pool.loads[replica.index] -= change * CLOSED
        if state not in _LOADED:
            return self._wipe(replica) if before in _LOADED else []
        for meter in replica.meters.values():
            if meter.engine.is_halted:
                meter.engine.is_halted = False
                meter.engine.interrupt()
        return []

    def _switch_power(self, replica: ManagedReplica, change: int) -> None:
        """Adds a replica's idle draw and its rating to its domain, or with -1 takes them off."""
        gpu = replica.gpus[0]
        gpus = change * len(replica.gpus) / gpu.tenants
        rated_w = gpu.type.device.tdp_w
        given_w = self.context.fleet.racks.host_w
        host_w = _HOST_SHARE * rated_w if given_w is None else given_w
        replica.domain.host_w += gpus * host_w
        replica.domain.rated_w += gpus * rated_w
        replica.domain.power_w.add(gpus * (host_w + gpu.type.idle_w))

    def _wipe(self, replica: ManagedReplica) -> list[int]:
        """Gives a replica empty, halted engines. Returns the requests that the old ones held."""
        lost = []
        for index, meter in replica.meters.items():
            lost += self.pool.wipe(index)
            meter(0, None)
            meter.engine = self.pool.engines[index]
            meter.engine.on_leap = meter
            meter.engine.costs = replica.domain.power_model.costs
        return lost

    def _is_empty(self, replica: ManagedReplica) -> bool:
        return not self.pool.loads[replica.index] % CLOSED

    def _healthy(self, *states: State) -> list[ManagedReplica]:
        """The replicas in these states that no outage holds, in the order of `states`."""
        return [r for state in states for r in self.replicas if r.state is state and not r.outages]

    def _cap(self, domain: PowerDomain, cap: float) -> None:
        """Brings a cap into force. Each engine's next step is priced under it."""
        if cap not in self.power_models:
            config = self.pool.config
            throttle = config.throttle._replace(power_share=min(cap, config.throttle.power_share))
            capped = replace(config, throttle=throttle)
            costs = StepCosts(capped, self.context.calibration, self.pool.design.costs.deviation)
            self.power_models[cap] = StepPowerModel(costs)
        domain.power_model = self.power_models[cap]
        domain.cap = cap
        for replica in self.replicas:
            if replica.domain is domain:
                for meter in replica.meters.values():
                    meter.engine.costs = domain.power_model.costs
                    meter.engine.interrupt()
