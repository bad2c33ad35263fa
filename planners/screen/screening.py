"""Turns layouts into candidates with a guess of their size, and says why the others have none."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...estimators.serving.confidence import STEP, ServingConfidence
from ...estimators.serving.step import StepCosts
from ...models.base.ops import Floats
from ...models.base.units import duration
from ...models.scenarios.serving import TARGET_NAMES
from ...models.serving.deployment import Deployment
from ...models.serving.engines import SchedulerConfig
from ...sim.serving.design_point import HOST_BOUND
from ...sim.serving.fluid import cacheable_tokens
from ..space.candidates import Candidate, Pool
from ..space.engine_settings import EngineSettings
from ..space.replicas import DOES_NOT_FIT, SMALLEST_MEASURED_BUDGET, PricedReplica, ReplicaPricer
from ..space.search_space import Layout, SearchSpace
from .demand import Demand
from .pacing import batch_limits
from .pairing import paired
from .queueing import LoadCurves, QueueingModel
from .steps import StepArrays

_SLACK = 1.03  # The screen's latencies may exceed a target by this factor, for its own error.
_ROLE_GAIN = 1.3  # A replica of one role is taken to be at most so much quicker than one of both.
_OWN_TARGETS = {"prefill": ("ttft",), "decode": ("tpot",), None: ("ttft", "tpot")}
_NOTABLE_HIT_RATE = 0.02  # Below this prefix cache hit rate, no design is built around prefixes.
_TYPICAL_BATCH = 64  # A GPU type's design point is found for a step with this many decodes.
_NEAR_BEST = 0.8  # Batch limits are kept if they promise this share of their layout's best rate.
_MOST_LIMITS = 4  # At most this many are kept, beside the engine's own.


class Dropped(NamedTuple):
    """A layout that has no candidate, and why."""

    layout: Layout
    reason: str
    pool: Pool | None = None  # It starts, but is too slow.

    @property
    def rank(self) -> tuple[float, int, bool]:
        """Orders the nearest miss first: the slow, then the largest of those that cannot run."""
        slowness = self.pool.slowness if self.pool else np.inf
        return slowness, -self.layout.gpus, not self.reason.startswith(DOES_NOT_FIT)


class PoolCurves(NamedTuple):
    """Pools of one role, with a row of `curves` for each."""

    pools: list[Pool]
    curves: LoadCurves


@dataclass
class Screened:
    """What the screen makes of a space."""

    demand: Demand
    candidates: list[Candidate] = field(default_factory=list)
    dropped: list[Dropped] = field(default_factory=list)
    unloaded_s: dict[Pool, dict[str, float]] = field(default_factory=dict)
    """The latencies on an idle replica, of each layout that starts with its own limits."""
    curves: dict[str | None, list[PoolCurves]] = field(default_factory=lambda: defaultdict(list))
    """By role, the load curves of the pools that are quick enough, for each precision."""


class Screen:
    """Screens layouts for one model, traffic and set of targets.

    `rate_per_s` is the load to size for. It is None for a closed loop, or to find the highest rate.
    """

    def __init__(
        self,
        settings: EngineSettings,
        space: SearchSpace,
        pricer: ReplicaPricer,
        rate_per_s: float | None,
    ) -> None:
        self._settings = {role: replace(settings, role=role) for role in _OWN_TARGETS}
        self._space = space
        self._pricer = pricer
        self._targets = settings.scenario.targets
        workload = settings.workload
        deployment = settings.scenario.deployment
        cache = deployment.mechanisms.cache
        has_cache = cache.prefix_caching is not False and settings.model.is_decoder
        cached = cacheable_tokens(workload) * has_cache
        self._has_hits = bool(cached.sum() > _NOTABLE_HIT_RATE * workload.input_tokens.sum())
        # The counts play no part in what a replica is, so they are left out of what is priced.
        deployment = replace(deployment, replicas=1, spare=0)
        if self._has_hits and space.choose_router:
            deployment = replace(deployment, router="prefix_aware")
        self._precisions = space.precisions(settings.model, deployment)
        self._demand = Demand.of(settings, cached, rate_per_s)
        # A spare could stand in for only one pool, and a host cache replaces the KV connector.
        could_help = self._demand.request.decode_tokens
        is_possible = not (space.spare or cache.kv_offload_gib)
        self._disaggregates = space.disaggregate and could_help and is_possible

    def run(self, layouts: Sequence[Layout]) -> Screened:
        """Screens these layouts in every role and precision."""
        screened = Screened(self._demand)
        dropped: dict[object, Dropped] = {}
        for deployment in self._precisions:
            found, faults = self._candidates(layouts, deployment, screened)
            for fault in faults:  # The precision that got further gives the reason.
                known = dropped.get(fault.layout.key, fault)
                dropped[fault.layout.key] = min(fault, known, key=lambda each: each.rank[0])
            # On a GPU that computes in FP8, fewer bits are never slower.
            beaten = {c.layout.key for c in found if c.layout.offer.device.computes_in("fp8")}
            screened.candidates = [
                replace(each, is_dominated=True) if each.layout.key in beaten else each
                for each in screened.candidates
            ] + found
        viable = {each.layout.key for each in screened.candidates}
        screened.dropped = [fault for key, fault in dropped.items() if key not in viable]
        return screened

    def _candidates(
        self, layouts: Sequence[Layout], deployment: Deployment, screened: Screened
    ) -> tuple[list[Candidate], list[Dropped]]:
        """Returns the candidates in one precision, and the faults of replicas that do both."""
        faults = []
        replicas = []
        refused = []  # The engine may take these in another role.
        for layout in layouts:
            found = self._pricer.replica(self._settings[None], layout, deployment, self._has_hits)
            if not isinstance(found, str):
                replicas.append(found)
                continue
            faults.append(Dropped(layout, found))
            refused += [layout] * (not found.startswith(DOES_NOT_FIT))
        pools, unloaded_s = self._pools(replicas, screened)
        screened.unloaded_s |= unloaded_s
        limits_s = self._targets.limits_s()
        for pool, lone_s in unloaded_s.items():
            if pool.slowness <= _SLACK:
                continue
            reason = too_slow(lone_s, limits_s, "at least ")
            if pool.replica.is_offloaded:
                reason = f"{DOES_NOT_FIT}, and with weights on the host {reason}"
            faults.append(Dropped(pool.layout, reason, None if pool.replica.is_offloaded else pool))
        candidates = [each for pool in pools for each in self._with_host_cache(pool)]
        if self._disaggregates:
            candidates += self._disaggregated(unloaded_s, refused, deployment, screened)
        return candidates, faults

    def _disaggregated(
        self,
        unloaded_s: dict[Pool, dict[str, float]],
        refused: list[Layout],
        deployment: Deployment,
        screened: Screened,
    ) -> list[Candidate]:
        """Tries layouts as separate pools, given their latencies where they do both phases."""
        on_gpu = {pool: own for pool, own in unloaded_s.items() if not pool.replica.is_offloaded}
        alike = {pool.layout.key: pool.replica for pool in on_gpu}

        def could_serve(role: str) -> list[Layout]:
            """The kernels that dispatch tokens to experts change with the role, so those pass."""
            limits_s = self._limits_s(role)
            return refused + [
                pool.layout
                for pool, lone_s in on_gpu.items()
                if pool.layout.parallel.ep > 1 or _slowness(lone_s, limits_s) <= _ROLE_GAIN
            ]

        def pools(role: str, layouts: Iterable[Layout]) -> list[Pool]:
            price = partial(self._pricer.replica, self._settings[role])
            found = (price(e, deployment, self._has_hits, alike.get(e.key)) for e in layouts)
            return self._pools([each for each in found if not isinstance(each, str)], screened)[0]

        # A prefill pool holds no long-lived cache, so it does not split one along the tokens.
        whole = (e._replace(parallel=replace(e.parallel, dcp=1)) for e in could_serve("prefill"))
        prefills = pools("prefill", {each.key: each for each in whole}.values())
        types = {pool.layout.offer.name for pool in prefills}
        is_paired = self._space.pairs_gpu_types and types
        paired_layouts = (e for e in could_serve("decode") if is_paired or e.offer.name in types)
        return paired(pools("decode", paired_layouts), prefills, self._space)

    def _limits_s(self, role: str | None) -> dict[str, float]:
        """Returns the targets that a pool of this role answers for."""
        return {n: s for n, s in self._targets.limits_s().items() if n in _OWN_TARGETS[role]}

    def _pools(
        self, replicas: list[PricedReplica], screened: Screened
    ) -> tuple[list[Pool], dict[Pool, dict[str, float]]]:
        """Sizes replicas of one role under each of their batch limits.

        It returns the best of those that are quick enough, and each replica's latencies when it is
        idle, under its own limits.
        """
        if not replicas:
            return [], {}
        settings = replicas[0].settings
        steps = StepArrays(replicas, self._deviations(replicas))
        limits = batch_limits(replicas, steps, self._demand, settings.scenario.deployment)
        given = [self._given_replicas(replica) for replica in replicas]
        model = QueueingModel(steps, limits, self._demand, np.take(given, limits.replica))
        curves = model.curves()
        rates_per_s = model.capacity_per_s(curves, _SLACK)
        idle_s = model.unloaded_s()
        limits_s = self._limits_s(settings.role)
        lone_s = [{n: float(idle_s[n][row]) for n in limits_s} for row in range(len(rates_per_s))]
        columns = (*limits[:3], rates_per_s, model.needed_replicas(curves, rates_per_s))
        pools = [
            Pool(
                replicas[at], SchedulerConfig(seqs, tokens), rate, need, _slowness(own_s, limits_s)
            )
            for own_s, at, seqs, tokens, rate, need in zip(
                lone_s, *(each.ravel().tolist() for each in columns), strict=True
            )
        ]

        kept: list[int] = []
        starts = np.searchsorted(limits.replica[:, 0], range(len(replicas) + 1)).tolist()
        for first, stop in pairwise(starts):
            quick = [row for row in range(first, stop) if pools[row].slowness <= _SLACK]
            kept += _promising(quick, pools) if first in quick else []
        chosen = [pools[row] for row in kept]
        own_curves = LoadCurves(*(each[kept] for each in curves))
        screened.curves[settings.role].append(PoolCurves(chosen, own_curves))
        return chosen, {pools[row]: lone_s[row] for row in starts[:-1]}

    def _given_replicas(self, replica: PricedReplica) -> float:
        """Returns about how many replicas the given GPUs make. Separate pools get half each."""
        gpus = (self._space.gpus or 1) / (2 if replica.settings.role else 1)
        return max(gpus // replica.layout.gpus - self._space.spare, 1)

    def _deviations(self, replicas: list[PricedReplica]) -> list[Floats | None]:
        """Returns each GPU type's design point, for a typical step of one of its layouts.

        A time reaches its own quantile only at its own design point. So a cautious screen errs on
        the quick side for the other layouts, as a screen should.
        """
        settings = replicas[0].settings
        if (chance := settings.scenario.chance) == 0.5:
            return [None] * len(replicas)
        by_type = defaultdict(list)
        for replica in replicas:
            by_type[replica.layout.offer.name].append(replica)
        found = {}
        for name, own in by_type.items():
            typical = own[len(own) // 3]
            config = typical.config
            request = self._demand.request.in_pool(config)
            decodes = min(_TYPICAL_BATCH, config.limits.max_num_seqs) * bool(request.decode_tokens)
            prompt = min(round(request.prefill_tokens), config.limits.max_batched_tokens)
            costs = StepCosts(config, settings.calibration, None, typical.tables)
            step = costs.breakdown(decodes, round(request.decode_context), prompt)
            confidence = ServingConfidence(config, settings.calibration)
            # A pooling model must allow for the same slow host on every GPU.
            side = HOST_BOUND if config.architecture.pooling and chance > 0.5 else None
            slopes = confidence.sensitivity(STEP, step, side)
            found[name] = confidence.design_point([slopes], chance)
        return [found[replica.layout.offer.name] for replica in replicas]

    def _with_host_cache(self, pool: Pool) -> list[Candidate]:
        """Returns a pool as a candidate and, for shared prefixes, the same with a host cache."""
        replica = pool.replica
        is_free = replica.deployment.mechanisms.cache.kv_offload_gib is None
        has_host = not (replica.is_offloaded or replica.config.device.has_unified_memory)
        if self._has_hits and is_free and has_host:
            settings = replica.settings
            if settings.starts(settings.with_host_cache(replica.deployment)):
                return [Candidate(pool, is_dominated=True), Candidate(pool, has_host_cache=True)]
        return [Candidate(pool)]


def _promising(rows: list[int], pools: list[Pool]) -> list[int]:
    """Keeps a replica's own limits, which are the first row, and the best of the paced ones.

    The best with a token budget in the measured range is always among them.
    """
    own, *paced = rows
    paced.sort(key=lambda row: -pools[row].rate_per_s)
    checked = [r for r in paced if pools[r].limits.max_batched_tokens >= SMALLEST_MEASURED_BUDGET]
    kept = [own]
    for group in (checked, paced):
        least_per_s = _NEAR_BEST * max(pools[row].rate_per_s for row in (own, *group[:1]))
        kept += [row for row in group[:_MOST_LIMITS] if pools[row].rate_per_s >= least_per_s]
    return list(dict.fromkeys(kept))


def _slowness(unloaded_s: dict[str, float], limits_s: dict[str, float]) -> float:
    """Returns the worst latency on an idle replica, over its target."""
    return max((unloaded_s[name] / limit_s for name, limit_s in limits_s.items()), default=0)


def too_slow(unloaded_s: dict[str, float], limits_s: dict[str, float], qualifier: str = "") -> str:
    """Names the latencies that are over their targets on an idle replica, or returns ""."""
    late = [name for name, limit_s in limits_s.items() if unloaded_s[name] > limit_s]
    times = (f"{TARGET_NAMES[name]} is {qualifier}{duration(unloaded_s[name])}" for name in late)
    return f"{' and '.join(times)} even with no other request" if late else ""
