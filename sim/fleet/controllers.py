"""The built-in autoscaler and power capper. They use only what a user's controller can."""

import math
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

from ...models.scenarios.fleet import Fleet, Service
from .views import CAPS, FleetView, RackView

_DEFAULT_BUSY_SHARE = 0.7
_CALM_S = 60  # after a cap has acted, before any is raised
# For each choice of `autoscale`, what it reads of a `PoolView`.
_SIGNALS = {
    "utilisation": "busy_replicas",
    "queue": "requests",
    "decode_tokens": "decode_tokens_per_s",
}


def _window(length_s: float, tick_s: float) -> deque[float]:
    """Keeps the values of the ticks in the last `length_s`, and always the latest."""
    return deque(maxlen=max(math.ceil(length_s / tick_s - 1e-9), 1))


@dataclass
class Autoscaler:
    """Scales one service as Kubernetes' horizontal autoscaler does.

    It asks for as many replicas as the mean signal over its target. It grows at once, and shrinks
    only to the most that it has needed within `scale_down_after`.
    """

    service: Service
    tick_s: float

    def __post_init__(self) -> None:
        scaling = self.service.scaling
        # Each has a window for the pool that decodes, and one for any that prefills.
        self._signals = [_window(scaling.scale_window, self.tick_s) for _ in range(2)]
        self._needs = [_window(scaling.scale_down_after, self.tick_s) for _ in range(2)]

    def __call__(self, fleet: FleetView) -> None:
        scaling = self.service.scaling
        pools = [pool for pool in fleet.pools if pool.service == self.service.name]
        target = scaling.scale_target or _DEFAULT_BUSY_SHARE
        shares = []  # that each pool needs of its most replicas
        for pool, signals in zip(pools, self._signals, strict=False):
            signals.append(getattr(pool, _SIGNALS[scaling.autoscale]))
            shares.append(sum(signals) / len(signals) / target / pool.most_replicas)
        if scaling.scale_together:
            shares = [max(shares)] * len(pools)
        elif scaling.autoscale == "decode_tokens":  # which says nothing of a prefill pool
            shares = [shares[0], 1]
        for pool, share, needs in zip(pools, shares, self._needs, strict=False):
            least = scaling.min_replicas * pool.most_replicas / pools[0].most_replicas
            needed = math.ceil(max(share * pool.most_replicas, least) - 1e-9)
            if fleet.time_s < scaling.scale_window:  # the fleet is still filling
                needed = pool.most_replicas
            needs.append(needed)
            pool.scale(round(max(needs)))


_Consumer = tuple[int, RackView]  # a pool's priority, and its replicas in one rack


@dataclass
class _Budget:
    """Chooses a cap for each priority, so that some consumers keep one power budget.

    Near the budget, the least urgent are capped as far as the present draw needs. Past it, they are
    capped so far that no load could exceed it. Caps rise again only by what is sure to fit.
    """

    budget_w: float
    fleet: Fleet

    def __post_init__(self) -> None:
        self.caps: dict[int, float] = {}  # by priority; one that is absent has no cap
        self._changed_s = -math.inf
        self._recent_w = _window(_CALM_S, self.fleet.day.tick)

    def update(self, time_s: float, consumers: list[_Consumer]) -> None:
        before = dict(self.caps)
        power_w = sum(rack.power_w for _, rack in consumers)
        self._recent_w.append(power_w)
        goal_w = self.fleet.racks.cap_at * self.budget_w
        delay_s = self.fleet.racks.cap_delay
        waited_s = time_s - self._changed_s
        if power_w > self.budget_w:
            self._lower(consumers, lambda rack: rack.rated_w, self.budget_w)
        elif power_w > goal_w and waited_s > delay_s + 1:
            self._lower(consumers, lambda rack: rack.power_w - rack.host_w, goal_w)
        elif self.caps and waited_s > delay_s + _CALM_S:
            self._raise(consumers, goal_w - max(self._recent_w))
        if self.caps != before:
            self._changed_s = time_s

    def _lower(
        self, consumers: list[_Consumer], demand_w: Callable[[RackView], float], goal_w: float
    ) -> None:
        """Lowers caps a notch at a time, until GPUs that want `demand_w` would meet the goal."""
        hosts_w = sum(rack.host_w for _, rack in consumers)
        for priority in sorted({priority for priority, _ in consumers}, reverse=True):
            for cap in CAPS[CAPS.index(self.caps.get(priority, 1)) :: -1]:
                if cap < 1:
                    self.caps[priority] = cap
                gpus_w = sum(
                    min(demand_w(r), self.caps.get(p, 1) * r.rated_w) for p, r in consumers
                )
                if gpus_w + hosts_w <= goal_w:
                    return

    def _raise(self, consumers: list[_Consumer], room_w: float) -> None:
        """Raises the most urgent priority's cap, by as much as fits even if it uses all of that."""
        priority = min(self.caps)
        present = self.caps.pop(priority)
        rated_w = sum(rack.rated_w for own, rack in consumers if own == priority)
        cap = max([present, *(cap for cap in CAPS if (cap - present) * rated_w <= room_w)])
        if cap < 1:
            self.caps[priority] = cap


class PowerCapper:
    """Keeps the row's budget and each rack's. A replica gets the lower of their two caps."""

    def __init__(self, fleet: Fleet) -> None:
        # A budget that is not given is never reached.
        self._row = _Budget(fleet.racks.row_budget_w or math.inf, fleet)
        self._racks: dict[int, _Budget] = defaultdict(
            lambda: _Budget(fleet.racks.rack_budget_w or math.inf, fleet)
        )

    def __call__(self, fleet: FleetView) -> None:
        consumers = [(pool.priority, rack) for pool in fleet.pools for rack in pool.racks]
        self._row.update(fleet.time_s, consumers)
        by_rack = defaultdict(list)
        for priority, rack in consumers:
            by_rack[rack.rack].append((priority, rack))
        for number, own in by_rack.items():
            self._racks[number].update(fleet.time_s, own)
        for priority, rack in consumers:
            cap = min(self._row.caps.get(priority, 1), self._racks[rack.rack].caps.get(priority, 1))
            if cap != rack.cap:
                rack.set_cap(cap)
