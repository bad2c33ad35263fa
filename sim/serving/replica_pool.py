"""One pool of equal replicas: it builds their engines, and routes sequences among them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ...estimators.memory.kv_pool import tier_room_bytes
from ...models.base.units import GIB
from ...models.hardware.tiers import TIERS
from ..core.links import Path
from ..core.sequence import Sequence
from ..engine.adapters import AdapterCache
from ..engine.context import EngineId, SimContext
from ..engine.eviction import make_store
from ..engine.kv_cache import KVCacheManager
from ..engine.kv_connector import KVConnector
from ..engine.prefix_cache import (
    PrefixCache,
    TierCache,
    has_divisible_blocks,
    has_prefix_cache,
)
from ..engine.replica import Replica
from ..engine.scheduler import Scheduler
from ..engine.sglang_scheduler import ProjectingScheduler
from ..engine.static_scheduler import PaddedScheduler, StaticScheduler
from .design import Design
from .routers import make_router

# By the option `batching`.
_SCHEDULERS = {"continuous": Scheduler, "static": StaticScheduler, "padded": PaddedScheduler}

OnFinish = Callable[[list[int]], None]  # gets the ids of requests that have finished


def engine_ids(pool_name: str, design: Design) -> list[EngineId]:
    """A pool's engines, in the order of their numbers."""
    stages = range(design.config.virtual_engines)
    return [EngineId(pool_name, each, stage) for each in range(design.replicas) for stage in stages]


def routers_cache_tokens(design: Design) -> float:
    """A router guesses what each replica has cached, up to the size of its largest cache."""
    config = design.config
    gpus = config.parallel.attention_tp * config.parallel.pp
    token_bytes = max(config.state.token_bytes * gpus, 1)
    tier_bytes = max(config.tier(name).cache_gib * GIB for name in TIERS)
    return max(design.engine_pool.tokens * config.virtual_engines, tier_bytes / token_bytes)


@dataclass(eq=False)
class ReplicaPool:
    """`engines` has one engine for each replica, or with P pipeline stages P in a row."""

    context: SimContext
    name: str
    design: Design
    on_finish: OnFinish
    # A pool that only prefills has the pool that decodes for it, and a function that takes each
    # prefilled sequence, after the index of its engine.
    decode_pool: "ReplicaPool | None" = None
    hand_over: Callable[[int, Sequence], None] | None = None

    def __post_init__(self) -> None:
        design = self.design
        traits = self.context.workload.traits
        self.config = config = design.config
        self._stages = config.virtual_engines  # of each replica
        self.ids = engine_ids(self.name, design)
        # Engines are numbered over the whole deployment, decoders first.
        self._first_number = len(self.decode_pool.ids) if self.decode_pool else 0

        # The unfinished requests of each replica, and of each engine.
        self.loads: list[int] = [0] * design.replicas
        self._engine_loads: list[int] = [0] * len(self.ids)
        # Under SM partitioning, this pool runs on the decode pool's replicas and in its KV caches.
        self._host_pool = self.decode_pool if design.partitioned_costs else None
        if self._host_pool:
            self.loads = self._host_pool.loads
            self._engine_loads = self._host_pool._engine_loads

        cache_tokens = routers_cache_tokens(design)
        engine_tokens = design.engine_pool.tokens
        self._router = make_router(design.router, traits, design.replicas, cache_tokens)
        # A replica's virtual engines have separate caches here, so a prefix should keep to one.
        self._engine_routers = [
            make_router("prefix_aware", traits, self._stages, engine_tokens) for _ in self.loads
        ]

        self._block_tokens: list[int] = []
        if has_prefix_cache(config):
            self._block_tokens = traits.in_whole_pages(config.engine.block_tokens).tolist()
        self.engines: list[Replica] = list(map(self._new_engine, range(len(self.ids))))

    def route(self, sequence: Sequence, replica: int | None = None) -> int:
        """Chooses an engine, of this replica if one is given, and adds the sequence to its load."""
        if replica is None:
            replica = self._router(sequence, self.loads)
        index = replica * self._stages
        if self._stages > 1:
            loads = self._engine_loads[index : index + self._stages]
            index += self._engine_routers[replica](sequence, loads)
        self.add_load(index, 1)
        return index

    def add_load(self, index: int, requests: int) -> None:
        """Changes the count of an engine's unfinished requests, and its replica's."""
        self.loads[index // self._stages] += requests
        self._engine_loads[index] += requests

    def wipe(self, index: int) -> list[int]:
        """Puts an empty, halted engine in this one's place. Returns the requests that are lost."""
        old = self.engines[index]
        old.halt()
        self.engines[index] = self._new_engine(index)
        self.engines[index].halt()
        lost = old.scheduler.unfinished()
        self.add_load(index, -len(lost))
        for sequence in (*old.scheduler.waiting, *old.scheduler.arriving):
            if sequence.remote_kv:  # nobody will fetch it
                sequence.remote_kv.free()
        return [sequence.request_id for sequence in lost]

    def _new_engine(self, index: int) -> Replica:
        config = self.config
        engine_id = (self._host_pool or self).ids[index]
        tier = self.context.tier_paths(engine_id, config, config.tier())
        if self._host_pool:
            kv_cache = self._host_pool.engines[index].scheduler.kv_cache
        else:
            kv_cache = self._new_kv_cache(engine_id, tier.reading)
        kind = _SCHEDULERS[config.mechanisms.generation.batching]
        # To project the peak, one scheduler must see every sequence in the cache to its end.
        sees_all = not (self.hand_over or self.design.partitioned_costs)
        if kind is Scheduler and config.engine.projects_peak and sees_all:
            kind = ProjectingScheduler
        connector = KVConnector(kv_cache, tier, self._swap_room_bytes())
        hand_over = self.hand_over and partial(self.hand_over, index)
        scheduler = kind(self.context, kv_cache, connector, hand_over)
        pipeline = partial(self._engines_of, index // self._stages) if self._stages > 1 else None
        number = self._first_number + index
        return Replica(number, scheduler, self.design.costs, self._finish, pipeline)

    def _engines_of(self, replica: int) -> list[Replica]:
        return self.engines[replica * self._stages : (replica + 1) * self._stages]

    def _new_kv_cache(self, engine_id: EngineId, adapter_path: Path) -> KVCacheManager:
        config = self.config
        context = self.context
        new_store = partial(
            make_store, config.mechanisms.cache.eviction, context.env, self._block_tokens
        )
        evictable = new_store(has_divisible_blocks(config))
        prefixes = None
        if has_prefix_cache(config):
            tiers = [
                TierCache(
                    tier.name,
                    context.tier_stores.setdefault(engine_id.tier_name(tier), new_store(False)),
                    tier.cache_gib * GIB,
                    context.tier_paths(engine_id, config, tier),
                )
                for tier in map(config.tier, TIERS)
                if tier.cache_gib
            ]
            prefixes = PrefixCache(context, config, self._block_tokens, evictable, tiers)
        adapters = AdapterCache(config, evictable, adapter_path) if config.has_adapters else None
        return KVCacheManager(self.design.engine_pool, config, evictable, prefixes, adapters)

    def _swap_room_bytes(self) -> float:
        """One engine's share of what offloaded weights and KV leave of the offload tier."""
        config = self.config
        if config.mechanisms.cache.preemption != "swap":
            return 0
        share = config.mechanisms.placement.kv_offload_share
        offloaded_bytes = share * self.design.kv_pool.size_bytes * config.gpus
        return (tier_room_bytes(config, self.design.replicas) - offloaded_bytes) / self._stages

    def _finish(self, number: int, sequences: list[Sequence]) -> None:
        self.add_load(number - self._first_number, -len(sequences))
        requests = []
        for sequence in sequences:
            self.context.metrics.engines[sequence.request_id] = number
            requests.append(sequence.request_id)
        self.on_finish(requests)
