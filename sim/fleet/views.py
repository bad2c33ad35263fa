"""What a controller sees and sets. Figures are means since its last call."""

import math
import operator
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Protocol

from ...models.base.errors import InputError
from .meters import Section
from .slots import Slots

CAPS = tuple(step / 20 for step in range(6, 21))  # the shares of a GPU's rating that can be set


@dataclass(frozen=True)
class RackView:
    """One pool's powered replicas in one rack."""

    rack: int
    power_w: float  # with `host_w`
    host_w: float
    rated_w: float  # of the GPUs
    cap: float  # the last that was ordered
    _pool: Slots = field(repr=False)
    _section: Section = field(repr=False)

    def set_cap(self, share: float) -> None:
        """Of each GPU's rated power: rounded down to a twentieth, from 0.3 to 1. It acts after
        `cap_delay`."""
        if not isinstance(share, Real) or math.isnan(share):
            raise InputError(f"a controller set the cap {share!r:.40}. Give a share, up to 1.")
        allowed = max((cap for cap in CAPS if cap <= float(share) + 1e-9), default=CAPS[0])
        self._pool.order_cap(self._section, allowed)


@dataclass(frozen=True)
class PoolView:
    service: str
    role: str  # both, prefill or decode
    priority: int
    most_replicas: int
    replicas: int  # that were last asked for
    serving: int
    busy_replicas: float
    requests: int  # unfinished, now
    decode_tokens_per_s: float
    racks: list[RackView]
    _pool: Slots = field(repr=False)

    def scale(self, replicas: int) -> None:
        """To a number from 1 to `most_replicas`. New ones first start, and old ones drain."""
        if not isinstance(replicas, Integral):
            raise InputError(f"a controller scaled to {replicas!r:.40}. Give a whole number.")
        self._pool.scale(min(max(operator.index(replicas), 1), self.most_replicas))

    def set_cap(self, share: float) -> None:
        for rack in self.racks:
            rack.set_cap(share)


@dataclass(frozen=True)
class FleetView:
    time_s: float
    power_w: float
    pools: list[PoolView]


class Controller(Protocol):
    def __call__(self, fleet: FleetView, /) -> object:
        """Called at every tick."""
