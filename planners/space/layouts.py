"""Lists the candidates worth simulating on a GPU type, and says why other layouts have none."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...estimators.serving.tables import StepTables
from ...models.base.ops import Floats
from ...models.base.units import duration
from ...models.scenarios.serving import TARGET_NAMES
from ...models.serving.deployment import Deployment
from ...models.traffic.sharing import Ints
from ...models.traffic.workloads import Workload
from ...sim.serving.cluster import simulate
from ...sim.serving.design import make_design
from ...sim.serving.design_point import Reliability
from ...sim.serving.fluid import MeanRequest, cacheable_tokens, capacity, served_requests
from ..trials.margins import STANDARD_ERRORS
from .candidates import Candidate, Layout
from .engine_settings import EngineSettings
from .pacing import SMALLEST_MEASURED_BUDGET, paced_limits
from .search_space import GpuOffer, SearchSpace

_PREFILL_SHARE = 0.7  # A prefill that takes this share of the TTFT target leaves time to queue.
_NOTABLE_HIT_RATE = 0.02  # Below this prefix cache hit rate, no design is built around prefixes.


class _Baseline(NamedTuple):
    """A layout's candidate with the largest batch limits that fit, and its latencies when idle.

    `fault` says why it cannot run, in which case it has no candidate, or why it is too slow.
    """

    candidate: Candidate | None = None
    unloaded_s: dict[str, float] | None = None
    fault: str = ""


class LayoutEnumerator:
    """Makes the layouts of each GPU type for one model, workload and set of targets."""

    def __init__(self, settings: EngineSettings, space: SearchSpace) -> None:
        self._settings = settings
        self._targets = settings.scenario.targets
        workload = settings.workload
        deployment = settings.scenario.deployment
        cache = deployment.mechanisms.cache
        cached = cacheable_tokens(workload) * (cache.prefix_caching is not False)
        self._has_hits = cached.sum() > _NOTABLE_HIT_RATE * workload.input_tokens.sum()
        if self._has_hits and space.choose_router:
            deployment = replace(deployment, router="prefix_aware")
        self._precisions = space.precisions(settings.model, deployment)
        self._request = MeanRequest.of(workload, settings.context, cached)
        self._tail_requests = _tail_requests(settings, cached)
        # Disaggregation only keeps prefills out of decode steps, so it needs a TPOT target. A spare
        # would have to stand in for either pool, and vLLM's host cache replaces the KV connector.
        could_help = space.disaggregate and self._targets.tpot and self._request.decode_tokens
        self._disaggregates = could_help and not (deployment.spare or cache.kv_offload_gib)

    def layouts(self, offer: GpuOffer, tps: Sequence[int]) -> list[Layout]:
        """Returns one layout for each of `tps`."""
        found = {tp: Layout(offer, tp) for tp in tps}
        for deployment in self._precisions:
            baselines = {
                tp: self._baseline(replace(deployment, gpu=offer.name, tp=tp)) for tp in tps
            }
            prefill = self._best_prefill(list(baselines.values())) if self._disaggregates else None
            for tp, baseline in baselines.items():
                new = (*self._aggregated(baseline), *self._disaggregated(baseline, prefill))
                old = found[tp].candidates
                if not new and found[tp].unloaded_s is not None and (old or not baseline.candidate):
                    continue  # The precision with more bits got further.
                if offer.device.computes_in("fp8"):
                    old = tuple(replace(candidate, is_dominated=True) for candidate in old)
                found[tp] = Layout(offer, tp, old + new, baseline.fault, baseline.unloaded_s)
        return list(found.values())

    def retuned(self, layout: Layout, chosen: Candidate) -> list[Candidate]:
        """Returns a candidate of another confidence, with each batch limit that suits this one."""
        unpaced = layout.retunings(chosen)[-1]
        base = self._candidate(unpaced.deployment, unpaced)
        varied = [] if base.prefill_tp else self._aggregated(_Baseline(base))
        return [each for each in varied if each.without_limits == chosen.without_limits] or [base]

    def _baseline(self, deployment: Deployment) -> _Baseline:
        """Tries the engine's default limits, then small limits, and last offloaded weights."""
        settings = self._settings
        default = settings.completed(deployment)
        if not self._has_hits:
            default = settings.without_idle_cache(default)
        if refusal := settings.refusal(default):
            return _Baseline(fault=refusal)
        if not settings.memory_error(default):
            return self._timed(default)
        small = settings.with_small_limits(default)
        if not (error := settings.memory_error(small)):
            return self._timed(small)
        offloaded = settings.with_offloaded_weights(small)
        if offloaded and settings.starts(offloaded) and not (found := self._timed(offloaded)).fault:
            return found
        return _Baseline(fault=f"does not fit: {error}")

    def _timed(self, deployment: Deployment) -> _Baseline:
        """Simulates the tail requests on an idle replica, which bounds the latencies from below."""
        candidate = self._candidate(deployment)
        latencies_s = simulate(candidate.design, self._tail_requests, record=False).latencies_s
        unloaded_s = {}
        fault = ""
        for name, limit_s in self._targets.limits_s().items():
            time_s = unloaded_s[name] = float(np.nan_to_num(latencies_s[name][int(name == "tpot")]))
            if time_s > limit_s and not fault:
                fault = f"{TARGET_NAMES[name]} is {duration(time_s)} even with no other request"
        return _Baseline(candidate, unloaded_s, fault)

    def _candidate(self, deployment: Deployment, *relatives: Candidate) -> Candidate:
        """Prices a deployment. It reuses the step tables of `relatives` with as many GPUs."""
        settings = self._settings
        calibration = settings.calibration
        deployment = settings.with_longest_context(deployment)
        config = settings.resolve(deployment)
        # A main pool's tables come last, so that they win over its prefill pool's.
        pools = (pool for each in relatives for pool in reversed(each.design.pools))
        tables = {pool.config.gpus: pool.costs.tables for pool in pools}
        middle = make_design(
            deployment,
            config,
            calibration,
            tables=lambda pool, _: tables.get(pool.gpus) or StepTables(config, calibration),
        )
        reliability = Reliability(middle, settings.shape, self._targets, calibration)
        design = reliability.design_at(settings.scenario.chance)
        own, *prefill = (
            capacity(pool, self._request.in_pool(pool.config), self._targets.tpot)
            for pool in design.pools
        )
        if prefill:
            return Candidate(deployment, design, reliability, own, prefill[0])
        is_chosen = settings.scenario.deployment.max_batched_tokens is None
        return Candidate(
            deployment,
            design,
            reliability,
            own,
            is_unchecked=is_chosen and config.limits.max_batched_tokens < SMALLEST_MEASURED_BUDGET,
        )

    def _aggregated(self, baseline: _Baseline) -> list[Candidate]:
        """Varies the baseline's batch limits, with and without a prefix cache on the host."""
        base = baseline.candidate
        if not base or baseline.fault:
            return []
        settings = self._settings
        deployments = [base.deployment]
        is_free = base.deployment.mechanisms.cache.kv_offload_gib is None
        if self._has_hits and is_free and not base.design.costs.streaming:
            cached = settings.with_host_cache(base.deployment)
            if settings.starts(settings.completed(cached)):
                deployments.append(cached)
        paced = paced_limits(
            base.design, self._request, base.capacity.batch_size, settings.scenario
        )
        # A limit that stays is not given, so that the engine keeps its own default.
        changes = [
            [None if new == old else new for new, old in zip(limits, base.limits, strict=True)]
            for limits in paced
            if limits != base.limits
        ]
        return [
            replace(
                self._candidate(limited, base),
                is_dominated=deployment is not deployments[-1],
                is_paced=any(limits),
            )
            for deployment in deployments
            for limits in (*changes, [])
            if settings.starts(limited := settings.completed(deployment, *limits))
        ]

    def _best_prefill(self, baselines: list[_Baseline]) -> Candidate | None:
        """Picks the layout that prefills most prompts a GPU, among those that are quick enough."""
        limit_s = self._targets.ttft or math.inf
        ranked = []
        for base, unloaded_s, _ in baselines:
            ttft_s = (unloaded_s or {}).get("ttft", 0)
            if base and not base.design.costs.streaming and ttft_s <= limit_s:
                prefills = capacity(base.design, self._request._replace(decode_tokens=0), None)
                gpu_s = base.deployment.tp / prefills.rate_per_s
                ranked.append((max(ttft_s / limit_s, _PREFILL_SHARE), gpu_s, base))
        return min(ranked, key=lambda entry: entry[:2])[2] if ranked else None

    def _disaggregated(self, baseline: _Baseline, prefill: Candidate | None) -> list[Candidate]:
        """Pairs the baseline, as the decode pool, with a prefill pool, if that could work."""
        decode, unloaded_s, _ = baseline
        if not (decode and unloaded_s and prefill) or decode.design.costs.streaming:
            return []
        deployment = self._settings.with_prefill_pool(decode.deployment, prefill.deployment)
        is_quick = unloaded_s["tpot"] <= self._targets.limits_s()["tpot"]
        if not (is_quick and self._settings.starts(deployment)):
            return []
        return [self._candidate(deployment, prefill, decode)]


def _tail_requests(settings: EngineSettings, cached: Ints) -> Workload:
    """Returns two requests, sent in turn: those at the targets' percentile of TTFT and of TPOT.

    On an idle replica, TTFT grows with the uncached prompt, and TPOT with the mean context.
    """
    workload = settings.workload
    scenario = settings.scenario
    served = served_requests(workload, settings.context)
    inputs = workload.input_tokens[served]
    outputs = workload.output_tokens[served]
    uncached = np.maximum(inputs - cached[served], 1)

    def at_percentile(tokens: Floats, judged: NDArray[np.bool_]) -> int:
        requests = np.flatnonzero(judged) if judged.any() else np.arange(len(inputs))
        late = min(scenario.targets.allowed_misses(len(requests)), len(requests) - 1)
        if not scenario.traffic.trace:  # Another sample may have more long requests.
            late = max(late - math.ceil(STANDARD_ERRORS * math.sqrt(late)), 0)
        return int(requests[np.argsort(tokens[requests], kind="stable")[-1 - late]])

    first = at_percentile(1.0 * uncached, outputs > 0)
    second = at_percentile(inputs + outputs / 2, outputs > 1)
    prompts = np.array([uncached[first], inputs[second]])
    return Workload(np.zeros(2), prompts, outputs[[first, second]], slice(None), concurrency=1)
