"""The built-in controllers. They use only what a user's own can."""

import math
from collections import deque
from collections.abc import Callable

from ...models.scenarios.fleet_options import AutoscaleConfig, RackConfig
from .views import CAPS, FleetView, PoolView, RackView

_USUAL_BUSY_SHARE = 0.7
_CALM_S = 60  # after a cap has acted, before any is raised
_SIGNALS: dict[str, Callable[[PoolView], float]] = {
    "utilisation": lambda pool: pool.busy_replicas,
    "queue": lambda pool: pool.requests,
    "decode_tokens": lambda pool: pool.decode_tokens_per_s,
}


class _Window:
    """The values of the last so many seconds."""

    def __init__(self, length_s: float) -> None:
        self._length_s, self._rows = length_s, deque[tuple[float, float]]()

    def add(self, time_s: float, value: float) -> list[float]:
        self._rows.append((time_s, value))
        while len(self._rows) > 1 and self._rows[0][0] <= time_s - self._length_s:
            self._rows.popleft()
        return [value for _, value in self._rows]


class Autoscaler:
    """Of one service. Like Kubernetes' own, it asks for the signal over its target, at once if
    that is more, and for less only when less has been enough for a while."""

    def __init__(self, service: str, scaling: AutoscaleConfig) -> None:
        self._service, self._scaling = service, scaling
        self._signals = [_Window(scaling.scale_window) for _ in range(2)]
        self._asked = [_Window(scaling.scale_down_after) for _ in range(2)]

    def __call__(self, fleet: FleetView) -> None:
        scaling, now_s = self._scaling, fleet.time_s
        pools = [pool for pool in fleet.pools if pool.service == self._service]
        target, shares = scaling.scale_target or _USUAL_BUSY_SHARE, []
        for pool, window in zip(pools, self._signals, strict=False):
            signals = window.add(now_s, _SIGNALS[scaling.autoscale](pool))
            shares.append(sum(signals) / len(signals) / target / pool.most_replicas)
        if scaling.scale_together:
            shares = [max(shares)] * len(pools)
        elif scaling.autoscale == "decode_tokens":  # which says nothing of the prefill pool
            shares[1:] = [1] * len(shares[1:])
        for pool, share, window in zip(pools, shares, self._asked, strict=False):
            least = scaling.min_replicas * pool.most_replicas / pools[0].most_replicas
            needed = math.ceil(max(share * pool.most_replicas, least) - 1e-9)
            if now_s < scaling.scale_window:  # the fleet is still filling
                needed = pool.most_replicas
            pool.scale(round(max(window.add(now_s, needed))))


_Part = tuple[int, RackView]  # a priority, and those of its replicas in one rack


class _Budget:
    """Near it, the lowest priorities are capped as far as the present draw needs. Past it, as far
    as it takes for no load to exceed it. Caps rise again only by what is sure to fit."""

    def __init__(self, budget_w: float, racks: RackConfig) -> None:
        self.caps: dict[int, float] = {}  # by priority
        self._budget_w, self._goal_w = budget_w, racks.cap_at * budget_w
        self._delay_s, self._changed_s = racks.cap_delay, -math.inf
        self._recent = _Window(_CALM_S)

    def update(self, time_s: float, parts: list[_Part]) -> None:
        power_w, before = sum(rack.power_w for _, rack in parts), dict(self.caps)
        peak_w, waited_s = max(self._recent.add(time_s, power_w)), time_s - self._changed_s
        if power_w > self._budget_w:
            self._lower(parts, lambda rack: rack.rated_w, self._budget_w)
        elif power_w > self._goal_w and waited_s > self._delay_s + 1:
            self._lower(parts, lambda rack: rack.power_w - rack.host_w, self._goal_w)
        elif self.caps and waited_s > self._delay_s + _CALM_S:
            self._raise(parts, self._goal_w - peak_w)
        if self.caps != before:
            self._changed_s = time_s

    def _lower(
        self, parts: list[_Part], wanted_w: Callable[[RackView], float], goal_w: float
    ) -> None:
        for priority in sorted({priority for priority, _ in parts}, reverse=True):
            for cap in reversed(CAPS[: CAPS.index(self.caps.get(priority, 1)) + 1]):
                if cap < 1:
                    self.caps[priority] = cap
                drawn_w = (min(wanted_w(r), self.caps.get(p, 1) * r.rated_w) for p, r in parts)
                if sum(drawn_w) + sum(rack.host_w for _, rack in parts) <= goal_w:
                    return

    def _raise(self, parts: list[_Part], room_w: float) -> None:
        priority = min(self.caps)
        rated_w, own = sum(r.rated_w for p, r in parts if p == priority), self.caps.pop(priority)
        if (cap := max([own, *(c for c in CAPS if (c - own) * rated_w <= room_w)])) < 1:
            self.caps[priority] = cap


class Capper:
    """Keeps the row's budget and each rack's. A replica gets the lower of their two caps."""

    def __init__(self, racks: RackConfig) -> None:
        self._racks = racks
        self._budgets: dict[int | None, _Budget] = {}  # by rack; None is the row

    def __call__(self, fleet: FleetView) -> None:
        parts = [(pool.priority, rack) for pool in fleet.pools for rack in pool.racks]
        scopes: dict[int | None, list[_Part]] = {None: parts} if self._racks.row_budget_w else {}
        for part in parts if self._racks.rack_budget_w else ():
            scopes.setdefault(part[1].rack, []).append(part)
        for scope, own in scopes.items():
            if scope not in self._budgets:
                budget_w = self._racks.row_budget_w if scope is None else self._racks.rack_budget_w
                self._budgets[scope] = _Budget(budget_w or 0, self._racks)
            self._budgets[scope].update(fleet.time_s, own)
        for priority, rack in parts:
            budgets = filter(None, map(self._budgets.get, (None, rack.rack)))
            if (cap := min(budget.caps.get(priority, 1) for budget in budgets)) != rack.cap:
                rack.set_cap(cap)
