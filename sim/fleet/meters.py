"""What a fleet costs and draws as it runs, and how engines on one GPU slow each other."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache

from ...estimators.serving.power import StepPower, StepPowerModel, mva_slowdowns
from ...estimators.serving.step import PS_PER_S, StepBatch
from ..core.events import Environment
from ..engine.replica import Replica
from .placement import Gpu, GpuType

# For each way of sharing a GPU: the resources that tenants contend for, each as parts of a step.
_CONTENDED: dict[str, list[tuple[str, ...]]] = {
    "time_slices": [("compute", "memory", "link", "launch")],
    "mps": [("compute",), ("memory",)],
}
_GRAIN = 50  # shares of a step are rounded to one in this many, so that few cases are ever solved

_slowdowns = lru_cache(maxsize=2**16)(mva_slowdowns)


@dataclass(slots=True)
class TimeWeightedValue:
    """A quantity that changes in steps, and its integral over time."""

    env: Environment
    value: float = 0.0
    _area: float = 0.0  # value times picoseconds, up to `_since_ps`
    _since_ps: int = 0
    _last_total: float = 0.0

    def add(self, change: float) -> None:
        """Changes the value from the present on."""
        now_ps = self.env.now
        self._area += self.value * (now_ps - self._since_ps)
        self._since_ps = now_ps
        self.value += change

    def total(self) -> float:
        """The integral so far, in units of the value times seconds."""
        self.add(0)
        return self._area / PS_PER_S

    def take_mean(self, elapsed_s: float) -> float:
        """The mean since the last call of this method, which was `elapsed_s` ago."""
        before = self._last_total
        self._last_total = self.total()
        return max(self._last_total - before, 0) / elapsed_s


class Bill:
    """A GPU is paid for while any replica holds it, and an instance while any of its GPUs is."""

    def __init__(self, env: Environment) -> None:
        self.gpus = TimeWeightedValue(env)
        self.usd_per_hour = TimeWeightedValue(env)
        self._holders = Counter[Gpu]()
        self._instances = Counter[tuple[GpuType, int]]()  # the paid GPUs of each

    def hold(self, gpus: list[Gpu], change: int) -> None:
        """With a `change` of 1 a replica takes these GPUs, and with -1 it gives them up."""
        edge = int(change > 0)  # the count after the first holder comes, or after the last leaves
        for gpu in gpus:
            self._holders[gpu] += change
            if self._holders[gpu] != edge:
                continue
            self.gpus.add(change)
            if price := gpu.type.price:
                instance = (gpu.type, gpu.number // price.gpus)
                self._instances[instance] += change
                if self._instances[instance] == edge:
                    self.usd_per_hour.add(change * price.usd_per_hour)


@dataclass(eq=False)
class PowerDomain:
    """A pool's replicas in one rack, which are metered and capped together."""

    power_w: TimeWeightedValue
    power_model: StepPowerModel  # under the cap that is in force
    cap: float = 1.0  # that is in force, as a share of each GPU's rated power
    ordered_cap: float = 1.0  # which comes into force after a delay
    # Over the replicas that are powered: what their hosts draw, and their GPUs' rated power.
    host_w: float = 0.0
    rated_w: float = 0.0


@dataclass
class PoolMeter:
    """How many of a pool's engines are busy, and the tokens that they have decoded in this tick."""

    busy_engines: TimeWeightedValue
    decoded_tokens: int = 0


@dataclass(eq=False)
class EngineMeter:
    """Tracks an engine's power, busy time and decoded tokens. It is the engine's `on_leap`."""

    engine: Replica
    pool: PoolMeter
    domain: PowerDomain
    step_power: StepPower | None = None  # of the running step, or None while it is idle
    on_change: Callable[[], None] | None = None  # a shared GPU does the power's accounting instead
    # At the start of the present leap: the time, the decodes of each step, and the decode clock.
    _start_ps: int = 0
    _decodes: int = 0
    _clock: int = 0
    _busy_share: float = 1  # of its time; a batch draws nothing while it waits in a pipeline

    def __call__(self, step_ps: int, batch: StepBatch | None) -> None:
        """Closes the accounts of the last leap, and opens those of the one that starts."""
        scheduler = self.engine.scheduler
        now_ps = scheduler.context.env.now
        clock = scheduler.decoding.clock
        before = self.step_power
        self.step_power = after = self.domain.power_model.read(step_ps, batch) if batch else None
        if before:
            before.spent_ps += round((now_ps - self._start_ps) * self._busy_share)
            self.pool.decoded_tokens += self._decodes * (clock - self._clock)
        self._start_ps = now_ps
        self._decodes = scheduler.num_decodes
        self._clock = clock
        before_w = before.active_w * self._busy_share if before else 0
        self._busy_share = self.engine.busy_share
        if (before is None) != (after is None):
            self.pool.busy_engines.add(1 if after else -1)
        if self.on_change:
            self.on_change()
        elif (after_w := after.active_w * self._busy_share if after else 0) != before_w:
            self.domain.power_w.add(after_w - before_w)


class SharedGpu:
    """Slows the steps of the engines on one GPU, by mean value analysis of what they contend for.

    Time slices take turns on the whole GPU. Under MPS they contend for bandwidth, and also for
    compute unless their `sm_shares` add up to at most 1.
    """

    def __init__(
        self, gpu: Gpu, share_by: str, meters: list[EngineMeter], sm_shares: float
    ) -> None:
        has_own_sms = share_by == "mps" and sm_shares < 1 + 1e-9
        self._resources = [("memory",)] if has_own_sms else _CONTENDED[share_by]
        self._meters = meters
        self._max_active_w = gpu.type.device.tdp_w - gpu.type.idle_w
        self._active_w = 0.0
        self._demand = cache(self._new_demand)
        for meter in meters:
            meter.on_change = self._update

    def _new_demand(self, step: StepPower) -> tuple[float, ...]:
        """The share of its time that a step alone spends on each contended resource."""
        shares = (sum(step.shares[name] for name in names) for names in self._resources)
        return tuple(round(share * _GRAIN) / _GRAIN for share in shares)

    def _update(self) -> None:
        running = [(meter.engine, meter.step_power) for meter in self._meters if meter.step_power]
        demands = tuple(self._demand(step) for _, step in running)
        active_w = 0.0
        factors = _slowdowns(demands) if demands else []
        for (engine, step), factor in zip(running, factors, strict=True):
            engine.slow_down(factor)
            active_w += step.active_w / factor
        active_w = min(active_w, self._max_active_w)
        self._meters[0].domain.power_w.add(active_w - self._active_w)
        self._active_w = active_w
