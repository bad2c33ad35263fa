"""One pool of replicas: each engine with its memory and its links, and the router before them."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import simpy

from ...estimators.serving.memory import tier_room_bytes
from ...models.base.units import GIB
from ...models.hardware.tiers import TIERS
from ...models.serving.engine_config import EngineConfig
from ...models.traffic.workloads import Workload
from ..core.request_metrics import RequestMetrics
from ..core.sequence import Sequence
from ..core.wiring import Place, Wiring
from ..engine.eviction import Store, store_maker
from ..engine.kv_cache import KVCacheManager
from ..engine.kv_connector import KVConnector
from ..engine.prefixes import SharedBlocks, TierCache, in_whole_pages
from ..engine.replica import Replica
from ..engine.scheduler import Scheduler
from ..engine.sglang_scheduler import ProjectingScheduler
from ..engine.static_scheduler import PaddedScheduler, StaticScheduler
from .design import Design
from .routers import Router, make_router

_SCHEDULERS = {"continuous": Scheduler, "static": StaticScheduler, "padded": PaddedScheduler}

HandOver = Callable[[int, Sequence], None]  # from an engine of the pool


class SimContext(NamedTuple):
    """What all the engines of a run have in common."""

    env: simpy.Environment
    workload: Workload
    metrics: RequestMetrics
    wiring: Wiring
    stores: dict[Hashable, Store]  # of tiers' prefix caches, by owner
    leap: bool
    record: bool


class ReplicaPool:
    """With `hand_over` they only prefill. With `beside` they run on those engines' GPUs, and use
    their memory. `first_index` makes every engine's number its own, to order simultaneous events.
    """

    def __init__(
        self,
        world: SimContext,
        name: str,
        design: Design,
        router: str | Router,
        on_finish: Callable[[list[int]], None],
        hand_over: HandOver | None = None,
        beside: "ReplicaPool | None" = None,
        first_index: int = 0,
    ) -> None:
        self.server, self._world, self._design = design.costs.server, world, design
        self.places = [
            Place(name, replica, lane)
            for replica in range(design.replicas)
            for lane in range(design.lanes)
        ]
        self.loads = [0] * design.replicas
        self._lanes, self._first_index, self._on_finish = design.lanes, first_index, on_finish
        self._lane_loads = [[0] * design.lanes for _ in self.loads]
        caches = self.server.mechanisms.cache.prefix_caching and self.server.state.token_bytes
        self._keeps_prefixes = bool(caches) and not design.prefill
        self._traits = world.workload.traits
        if self._keeps_prefixes:
            self._traits = in_whole_pages(self._traits, self.server.engine.block_tokens)
        self._router = make_router(router, world.workload, design.replicas, self._cache_tokens())
        self._lane_routers = [
            make_router("prefix_aware", world.workload, design.lanes, design.lane_pool.tokens)
            for _ in self.loads
        ]
        self._hand_over = hand_over
        self.replicas: list[Replica] = []
        for index, place in enumerate(beside.places if beside else self.places):
            kv_pool = (
                beside.replicas[index].scheduler.kv_pool
                if beside
                else self._pool(place, not hand_over)
            )
            self.replicas.append(self._replica(index, place, kv_pool))

    def wipe(self, index: int) -> list[Sequence]:
        """Puts an empty, halted engine in this one's place. Returns what the old one held."""
        old, place = self.replicas[index], self.places[index]
        old.halt()
        self.replicas[index] = self._replica(index, place, self._pool(place, not self._hand_over))
        self.replicas[index].halt()
        self.count(index, -len(lost := old.scheduler.sequences()))
        for sequence in (*old.scheduler.waiting, *old.scheduler.arriving):
            if sequence.source:  # nobody will now fetch its cache
                sequence.source[1]()
        return lost

    def _cache_tokens(self) -> float:
        """That one replica's caches hold."""
        server, design = self.server, self._design
        token_bytes = max(server.state.token_bytes * server.parallel.attention_tp * design.lanes, 1)
        lower_bytes = max(server.tier(name).cache_gib * GIB for name in TIERS)
        return max(design.lane_pool.tokens * design.lanes, lower_bytes / token_bytes)

    def _pool(self, place: Place, decodes: bool) -> KVCacheManager:
        server, world, shared = self.server, self._world, None
        traits, cache, keeps_prefixes = self._traits, server.mechanisms.cache, self._keeps_prefixes
        if keeps_prefixes or server.has_adapters:
            make_store = store_maker(cache.eviction, world.env, traits.block_tokens)
            tiers = [
                TierCache(
                    tier.name,
                    world.stores.setdefault(world.wiring.owner(place, tier), make_store()),
                    tier.cache_gib * GIB,
                    world.wiring.tier(place, server, tier),
                )
                for tier in map(server.tier, TIERS)
                if tier.cache_gib and traits.blocks
            ]
            adapters = world.wiring.tier(place, server, server.tier()).reading
            shared = SharedBlocks(
                server, traits, world.metrics, make_store(), tiers, adapters, keeps_prefixes
            )
        return KVCacheManager(self._design.lane_pool, server, decodes, shared)

    def _replica(self, index: int, place: Place, kv_pool: KVCacheManager) -> Replica:
        server, world, hand_over = self.server, self._world, self._hand_over
        paths = world.wiring.tier(place, server, server.tier())
        kind = _SCHEDULERS[server.mechanisms.generation.batching]
        # To project the peak, one scheduler must see every request in the pool through to its end.
        is_alone = not (hand_over or self._design.crowded)
        if kind is Scheduler and server.engine.projects_peak and is_alone:
            kind = ProjectingScheduler
        scheduler = kind(
            server,
            kv_pool,
            world.metrics,
            KVConnector(server, kv_pool, paths, _swap_room_bytes(server, self._design)),
            world.workload.traits.priorities is not None,
            hand_over and partial(hand_over, index),
        )
        number, costs = self._first_index + index, self._design.costs
        return Replica(
            world.env, number, scheduler, costs, self._finish, paths, world.leap, world.record
        )

    def route(self, request: int, chosen: int | None = None) -> int:
        """The engine that takes it, of the `chosen` replica if there is one."""
        replica, lane = self._router(request, self.loads) if chosen is None else chosen, 0
        if self._lanes > 1:
            lane = self._lane_routers[replica](request, self._lane_loads[replica])
        self.count(index := replica * self._lanes + lane, 1)
        return index

    def count(self, index: int, by: int) -> None:
        replica, lane = divmod(index, self._lanes)
        self.loads[replica] += by
        self._lane_loads[replica][lane] += by

    def _finish(self, number: int, requests: list[int]) -> None:
        self.count(number - self._first_index, -len(requests))
        for request in requests:
            self._world.metrics.engines[request] = number
        self._on_finish(requests)


def _swap_room_bytes(server: EngineConfig, design: Design) -> float:
    """For one engine: what an offloaded cache leaves of the tier."""
    if server.mechanisms.cache.preemption != "swap":
        return 0
    live_bytes = (
        server.mechanisms.placement.kv_offload_share * design.kv_pool.size_bytes * server.gpus
    )
    return (tier_room_bytes(server, design.replicas) - live_bytes) / design.lanes
