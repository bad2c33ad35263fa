"""What a controller sees and sets at each tick. Rates and power are means over that tick."""

import math
import operator
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Protocol

from ...models.base.errors import InputError
from ..serving.routers import CLOSED
from .managed_pool import ManagedPool
from .meters import PowerDomain

CAPS = tuple(step / 20 for step in range(6, 21))  # the shares of a GPU's rating that can be set


@dataclass(frozen=True)
class RackView:
    """One pool's powered replicas in one rack."""

    rack: int
    power_w: float  # which includes `host_w`
    host_w: float  # that their servers draw beside the GPUs
    rated_w: float  # of their GPUs
    cap: float  # the last that was ordered
    _pool: ManagedPool = field(repr=False)
    _domain: PowerDomain = field(repr=False)

    def set_cap(self, share: float) -> None:
        """Caps each GPU at this share of its rated power, after `cap_delay`. The share is rounded
        down to a twentieth, from 0.3 to 1."""
        if not isinstance(share, Real) or math.isnan(share):
            raise InputError(f"a controller set the cap {share!r:.40}. Give a share, up to 1.")
        allowed = max((cap for cap in CAPS if cap <= float(share) + 1e-9), default=CAPS[0])
        self._pool.order_cap(self._domain, allowed)


@dataclass(frozen=True)
class PoolView:
    """One pool of a service."""

    service: str
    role: str  # both, prefill or decode
    priority: int  # the highest number is capped first
    most_replicas: int
    replicas: int  # that were last asked for
    serving: int
    busy_replicas: float
    requests: int  # that are unfinished at present
    decode_tokens_per_s: float
    racks: list[RackView]
    _pool: ManagedPool = field(repr=False)

    def scale(self, replicas: int) -> None:
        """Asks for from 1 to `most_replicas`. New replicas first start up, and old ones drain."""
        if not isinstance(replicas, Integral):
            raise InputError(f"a controller scaled to {replicas!r:.40}. Give a whole number.")
        self._pool.scale(min(max(operator.index(replicas), 1), self.most_replicas))

    def set_cap(self, share: float) -> None:
        """Caps the pool's GPUs in every rack, as `RackView.set_cap` does."""
        for rack in self.racks:
            rack.set_cap(share)


@dataclass(frozen=True)
class FleetView:
    """The whole fleet at one tick."""

    time_s: float
    power_w: float
    pools: list[PoolView]


class Controller(Protocol):
    """A fleet's controller. Any function with this signature is one."""

    def __call__(self, fleet: FleetView, /) -> object:
        """Reads the view, and acts through its methods. It is called at every tick."""


def read_pool(pool: ManagedPool, tick_s: float) -> PoolView:
    """Reads a pool's meters at the end of a tick, and starts them afresh."""
    config = pool.pool.config
    tokens = config.mechanisms.generation.tokens_per_step * pool.meter.decoded_tokens
    pool.meter.decoded_tokens = 0
    return PoolView(
        service=pool.service.name,
        role=pool.role,
        priority=pool.service.tenancy.priority,
        most_replicas=pool.max_replicas,
        replicas=pool.wanted,
        serving=pool.serving,
        busy_replicas=pool.meter.busy_engines.take_mean(tick_s) / config.virtual_engines,
        requests=sum(pool.pool.loads) % CLOSED,
        decode_tokens_per_s=tokens / tick_s,
        racks=[
            RackView(rack, d.power_w.take_mean(tick_s), d.host_w, d.rated_w, d.ordered_cap, pool, d)
            for rack, d in pool.domains.items()
        ],
        _pool=pool,
    )
