"""The designs that a search chooses among. Each is completed only if it is to be simulated."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ...estimators.memory.host import replica_needs
from ...models.base.settings import with_options
from ...models.base.units import GIB
from ...models.hardware.bills import host_bytes, no_room
from ...models.hardware.tiers import HOST_SHARE
from ...models.serving.deployment import Deployment
from ...models.serving.engines import SchedulerConfig
from ...sim.serving.design import Design, make_design
from ...sim.serving.design_point import Reliability
from .replicas import SMALLEST_MEASURED_BUDGET, PricedReplica
from .search_space import Layout, rentals

_MOST_OVERSIZING = 50  # A search gives up at this many times the screen's replicas.
_CLEARLY_MORE = 1.25  # Rates for each GPU are compared in steps of this factor.


@dataclass(frozen=True, eq=False)
class Pool:
    """Replicas of one kind with their batch limits, and what the screen expects of them."""

    replica: PricedReplica
    limits: SchedulerConfig
    rate_per_s: float  # One replica should serve this rate within the targets.
    replicas: float  # The load should need this many. It is not rounded.
    slowness: float = 0  # Its worst latency on an idle replica should be this share of the target.

    @cached_property
    def layout(self) -> Layout:
        """The GPU type and the degrees of parallelism, and what it needs of any instance."""
        layout = self.replica.layout
        if not layout.offer.instances:
            return layout
        return layout._replace(host_needs=replica_needs(self.replica.config))

    @property
    def is_paced(self) -> bool:
        """Whether the plan chose its batch limits, in place of the engine's."""
        return self.limits != self.replica.config.limits

    def ample_replicas(self, clients: int | None = None) -> float:
        """Returns a count so far above the guess, and the clients, that more would not help."""
        return _MOST_OVERSIZING * max(self.replicas, clients or 0, 4)

    def completed(self, deployment: Deployment) -> Deployment:
        """Gives a deployment these limits. One that stays is left to the engine's default."""
        own = self.replica.config.limits
        changes = (None if new == old else new for new, old in zip(self.limits, own, strict=True))
        return self.replica.settings.completed(deployment, *changes)


@dataclass(frozen=True, eq=False)
class Candidate:
    """One replica with all its settings, or one replica of each pool if it is disaggregated.

    The search decides only how many replicas it needs.
    """

    main: Pool  # In a disaggregated candidate, this is the decode pool.
    prefill: Pool | None = None
    has_host_cache: bool = False
    is_dominated: bool = False  # Its layout has a candidate with fewer bits or a host cache.

    @cached_property
    def layout(self) -> Layout:
        """The layout of the main pool, whose needs include any host cache."""
        layout = self.main.layout
        if not (self.has_host_cache and (needs := layout.host_needs)):
            return layout
        offloaded_bytes = needs.offloaded_bytes + self.host_cache_gib * GIB
        return layout._replace(host_needs=needs._replace(offloaded_bytes=offloaded_bytes))

    @cached_property
    def host_cache_gib(self) -> float:
        """A replica's host cache: the usual size, or what its cheapest instance has left."""
        replica = self.main.replica
        usual = replica.settings.with_host_cache(replica.deployment)
        usual_gib = usual.mechanisms.cache.kv_offload_gib or 0
        layout = self.main.layout
        if not (able := list(filter(layout.held_by, layout.offer.instances))):
            return usual_gib
        price = min(able, key=lambda each: each.usd_per_hour / layout.held_by(each))
        share_bytes = host_bytes(price, layout.offer.device) / layout.held_by(price)
        left_gib = math.floor((share_bytes - layout.needs.host_bytes) * HOST_SHARE / GIB - 1e-6)
        return min(usual_gib, float(max(left_gib, 1)))

    @property
    def lacks_instance(self) -> str:
        """Says why no instance holds one replica of each pool, or is ""."""
        offer = self.layout.offer
        pools = [(self.layout, 1), *((pool.layout, 1) for pool in self.pools[1:])]
        if not offer.instances or all(rentals(*pools)):
            return ""
        needs = [(layout.needs, replicas) for layout, replicas in pools]
        return f"fits no instance: {no_room(offer.instances, offer.device, needs)}"

    @property
    def pools(self) -> list[Pool]:
        """The main pool, followed by the prefill pool if there is one."""
        return [self.main, self.prefill] if self.prefill else [self.main]

    @cached_property
    def layout_keys(self) -> list[object]:
        """The layout of each pool."""
        return [pool.layout.key for pool in self.pools]

    @property
    def gpus_per_rate(self) -> float:
        """The GPUs that the screen expects one request a second to take, in all the pools."""
        return sum(pool.layout.gpus / pool.rate_per_s for pool in self.pools)

    @property
    def is_unchecked(self) -> bool:
        """Whether the plan gave it a token budget below the measured range."""
        given = self.main.replica.settings.scenario.deployment.max_batched_tokens
        least = min(SMALLEST_MEASURED_BUDGET, self.main.replica.config.limits.max_batched_tokens)
        return given is None and self.main.limits.max_batched_tokens < least

    @property
    def without_limits(self) -> object:
        """What it shares with the candidates that differ from it only in their batch limits."""
        return self.main.replica, self.prefill, self.has_host_cache

    @cached_property
    def unpaced(self) -> "Candidate":
        """The same candidate with the engine's own batch limits, which quicker steps may allow."""
        return replace(self, main=replace(self.main, limits=self.main.replica.config.limits))

    @cached_property
    def complexity(self) -> tuple[int, ...]:
        """Orders candidates of equal cost: by lossy types, then by what makes them hard to run."""
        deployment = self.main.replica.deployment
        lossy = (deployment.weight_dtype == "fp8") + (deployment.kv_dtype == "fp8")
        types = len({pool.layout.offer.name for pool in self.pools})
        spans_nodes = any(pool.replica.config.nodes > 1 for pool in self.pools)
        return lossy, types, len(self.pools), spans_nodes, self.has_host_cache

    @property
    def preference(self) -> tuple[object, ...]:
        """Settles ties further: clearly more room comes first, then fewer splits and limits."""
        room = round(math.log(self.gpus_per_rate, _CLEARLY_MORE))
        splits = (pool.layout.parallel for pool in self.pools)
        kinds = sum(
            n > 1 for each in splits for n in (each.pp, each.ep, each.attention_dp, each.dcp)
        )
        return self.complexity, room, kinds, self.main.is_paced, self.gpus_per_rate

    @cached_property
    def deployment(self) -> Deployment:
        """Its options, with the longest context that it safely holds."""
        settings = self.main.replica.settings
        deployment = self.main.replica.deployment
        if self.has_host_cache:
            deployment = with_options(deployment, kv_offload_gib=self.host_cache_gib)
        deployment = self.main.completed(deployment)
        if self.prefill:
            deployment = settings.with_prefill_pool(deployment, self.prefill.replica.deployment)
        return settings.with_longest_context(deployment)

    @cached_property
    def fault(self) -> str:
        """Says why it would not start, or is "". Its limits may differ from its replica's."""
        settings = self.main.replica.settings
        return settings.refusal(self.deployment) or settings.memory_error(self.deployment)

    @cached_property
    def reliability(self) -> Reliability:
        """Gives its design at any confidence."""
        settings = self.main.replica.settings
        tables = {pool.replica.config.role: pool.replica.tables for pool in self.pools}
        middle = make_design(
            self.deployment,
            settings.resolve(self.deployment),
            settings.calibration,
            tables=lambda config, _: tables[config.role],
        )
        return Reliability(middle, settings.shape, settings.scenario.targets, settings.calibration)

    @cached_property
    def design(self) -> Design:
        """Its design, with the constants of the plan's confidence."""
        return self.reliability.design_at(self.main.replica.settings.scenario.chance)


def rentable(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Keeps those that some instance holds.

    A host cache no longer dominates its absence where it crowds replicas out of an instance.
    """

    def is_crowded(cached: Candidate) -> bool:
        prices = cached.layout.offer.instances
        return any(cached.layout.held_by(e) < cached.main.layout.held_by(e) for e in prices)

    crowded = {
        c.main for c in candidates if c.has_host_cache and not c.is_dominated and is_crowded(c)
    }
    return [
        replace(each, is_dominated=False) if each.main in crowded else each
        for each in candidates
        if not each.lacks_instance
    ]
