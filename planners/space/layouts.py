"""Lists the candidates worth simulating on a GPU type, and says why other layouts have none."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...estimators.serving.tables import StepTables
from ...models.base.settings import with_options
from ...models.base.units import duration
from ...models.llm.architecture import Architecture
from ...models.records.calibration import Calibration
from ...models.scenarios.serving import TARGET_NAMES, Scenario
from ...models.serving.deployment import Deployment
from ...models.serving.engines import SchedulerConfig
from ...models.traffic.sharing import Ints
from ...models.traffic.workloads import Workload
from ...sim.serving.cluster import simulate
from ...sim.serving.design import make_design, step_slowdown
from ..trials.margins import STANDARD_ERRORS
from .candidates import SMALLEST_MEASURED_BUDGET, Candidate, Layout
from .engine_settings import EngineSettings
from .fluid import MeanRequest, cacheable_tokens, capacity, max_batch_size, step_s
from .offers import GpuOffer
from .search_space import SearchSpace, precisions, weights_to_offload_gib, with_host_cache

_TOKEN_BUDGETS = (256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192)
_SEQUENCE_LIMITS = (4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768)
_SMALL_LIMITS = SchedulerConfig(64, 1024)  # These leave more KV cache than any engine's defaults.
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

    def __init__(
        self,
        model: Architecture,
        calibration: Calibration,
        scenario: Scenario,
        workload: Workload,
        context: int,
        space: SearchSpace,
    ) -> None:
        deployment = scenario.deployment
        cache = deployment.mechanisms.cache
        self._calibration = calibration
        self._scenario = scenario
        self._limits_s = scenario.targets.limits_s()
        self._settings = EngineSettings(model, calibration, deployment, context, workload.traits)
        cached = cacheable_tokens(workload) * (cache.prefix_caching is not False)
        self._has_hits = cached.sum() > _NOTABLE_HIT_RATE * workload.input_tokens.sum()
        if self._has_hits and space.choose_router:
            deployment = replace(deployment, router="prefix_aware")
        self._precisions = precisions(deployment, model, space)
        self._request = MeanRequest.of(workload, context, cached)
        self._tail_requests = _tail_requests(workload, scenario, context, cached)
        # Disaggregation only keeps prefills out of decode steps, so it needs a TPOT target. A spare
        # would have to stand in for either pool, and vLLM's host cache replaces the KV connector.
        could_help = space.disaggregate and scenario.targets.tpot and self._request.decode_tokens
        self._disaggregates = could_help and not (deployment.spare or cache.kv_offload_gib)

    def layouts(self, offer: GpuOffer, tps: Sequence[int]) -> list[Layout]:
        """Returns one layout for each of `tps`."""
        found = {tp: Layout(offer, tp) for tp in tps}
        scenario = replace(self._scenario, price=offer.price)
        for deployment in self._precisions:
            baselines = {
                tp: self._baseline(scenario, replace(deployment, gpu=offer.name, tp=tp))
                for tp in tps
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

    def _baseline(self, scenario: Scenario, deployment: Deployment) -> _Baseline:
        """Tries the engine's default limits, then small limits, and last offloaded weights."""
        settings = self._settings
        default = settings.with_limits(deployment, None, None)
        if not self._has_hits:
            default = settings.without_idle_cache(default)
        if refusal := settings.refusal(default):
            return _Baseline(fault=refusal)
        if not settings.memory_error(default):
            return self._timed(scenario, default)
        config = settings.resolve(default)
        sequences, tokens = map(min, _SMALL_LIMITS, config.limits)
        tokens = max(tokens, deployment.max_num_seqs or 0)
        small = settings.with_limits(default, sequences, tokens if config.engine.chunked else None)
        if not (error := settings.memory_error(small)):
            return self._timed(scenario, small)
        step_limit_s = min(self._limits_s.values())
        if gib := weights_to_offload_gib(settings.resolve(small), self._calibration, step_limit_s):
            offloaded = with_options(small, weights_offload_gib=gib)
            if settings.starts(offloaded) and not (found := self._timed(scenario, offloaded)).fault:
                return found
        return _Baseline(fault=f"does not fit: {error}")

    def _timed(self, scenario: Scenario, deployment: Deployment) -> _Baseline:
        """Simulates the tail requests on an idle replica, which bounds the latencies from below."""
        candidate = self._candidate(scenario, deployment)
        latencies_s = simulate(candidate.design, self._tail_requests, record=False).latencies_s
        unloaded_s = {
            name: float(np.nan_to_num(latencies_s[name][int(name == "tpot")]))
            for name in self._limits_s
        }
        faults = (
            f"{TARGET_NAMES[name]} is {duration(unloaded_s[name])} even with no other request"
            for name, limit_s in self._limits_s.items()
            if unloaded_s[name] > limit_s
        )
        return _Baseline(candidate, unloaded_s, next(faults, ""))

    def _candidate(
        self, scenario: Scenario, deployment: Deployment, *relatives: Candidate
    ) -> Candidate:
        """Prices a deployment. It reuses the step tables of `relatives` with as many GPUs."""
        deployment = self._settings.with_longest_context(deployment)
        config = self._settings.resolve(deployment)
        tables = {each.design.costs.server.gpus: each.design.costs.tables for each in relatives}
        design = make_design(
            deployment,
            config,
            self._calibration,
            step_slowdown(config, self._calibration, scenario.cautious),
            lambda pool, _: tables.get(pool.gpus) or StepTables(config, self._calibration),
        )
        scenario = replace(scenario, deployment=deployment)
        request = self._request
        if design.prefill:
            decode_only = request._replace(prefill_tokens=0, shared_tokens=0)
            return Candidate(
                scenario,
                design,
                capacity(design, decode_only, scenario.targets.tpot),
                capacity(design.prefill, request._replace(decode_tokens=0), None),
            )
        is_chosen = self._scenario.deployment.max_batched_tokens is None
        return Candidate(
            scenario,
            design,
            capacity(design, request, scenario.targets.tpot),
            is_unchecked=is_chosen and config.limits.max_batched_tokens < SMALLEST_MEASURED_BUDGET,
        )

    def _with_limits(
        self, deployment: Deployment, default: SchedulerConfig, limits: SchedulerConfig
    ) -> Deployment | None:
        """Sets those of `limits` that differ from `default`. Returns None if it would not start."""
        sequences = deployment.max_num_seqs
        tokens = deployment.max_batched_tokens
        if limits.max_num_seqs != default.max_num_seqs:
            sequences = limits.max_num_seqs
        if limits.max_batched_tokens != default.max_batched_tokens:
            tokens = limits.max_batched_tokens
        limited = self._settings.with_limits(deployment, sequences, tokens)
        return limited if self._settings.starts(limited) else None

    def _aggregated(self, baseline: _Baseline) -> list[Candidate]:
        """Varies the baseline's batch limits, with and without a prefix cache on the host."""
        base = baseline.candidate
        if not base or baseline.fault:
            return []
        costs = base.design.costs
        deployments = [base.scenario.deployment]
        is_free = deployments[0].mechanisms.cache.kv_offload_gib is None and not costs.streaming
        if self._has_hits and is_free:
            cached = with_host_cache(deployments[0], costs.server.device)
            if self._with_limits(cached, base.limits, base.limits):
                deployments.append(cached)
        return [
            replace(
                self._candidate(base.scenario, limited, base),
                is_dominated=deployment is not deployments[-1],
                is_paced=limits != base.limits,
            )
            for deployment in deployments
            for limits in (*self._paced_limits(base), base.limits)
            if (limited := self._with_limits(deployment, base.limits, limits))
        ]

    def _paced_limits(self, base: Candidate) -> list[SchedulerConfig]:
        """Lists batch limits near those at which even a full step meets the TPOT target.

        Lower limits trade a longer wait for the first token against even gaps after it.
        """
        tpot_s = self._scenario.targets.tpot
        fixed = self._scenario.deployment
        costs = base.design.costs
        request = self._request
        if tpot_s is None or not request.decode_tokens:
            return []
        sequences, budget = base.limits
        largest = max_batch_size(base.design, request)
        if fixed.max_num_seqs is None and step_s(costs, request, largest, 0) > tpot_s:
            smaller = (limit for limit in _SEQUENCE_LIMITS if limit < largest)
            fast = (limit for limit in smaller if step_s(costs, request, limit, 0) <= 0.9 * tpot_s)
            sequences = max(fast, default=sequences)
        engine = costs.server.engine
        if engine.prefill_first:  # Decodes wait for a whole prompt, however it is chunked.
            choices = [SchedulerConfig(sequences, budget)]
        else:
            budgets = []
            if fixed.max_batched_tokens is None and engine.chunked:
                lower = [b for b in _TOKEN_BUDGETS if (fixed.max_num_seqs or 0) <= b < budget]
                decodes = min(base.capacity.batch_size, sequences, _TOKEN_BUDGETS[0])
                passing = sum(step_s(costs, request, decodes, b - decodes) <= tpot_s for b in lower)
                # The likeliest winner comes first, because the first of equals is kept.
                places = [max(passing - 1, 0) + offset for offset in (1, 0, -1, 2, 3)]
                budgets = [lower[place] for place in places if 0 <= place < len(lower)]
                if SMALLEST_MEASURED_BUDGET in lower and max(budgets) < SMALLEST_MEASURED_BUDGET:
                    budgets.append(SMALLEST_MEASURED_BUDGET)
            choices = [SchedulerConfig(min(sequences, b), b) for b in (*budgets, budget)]
        return [limits for limits in choices if limits != base.limits]

    def _best_prefill(self, baselines: list[_Baseline]) -> Candidate | None:
        """Picks the layout that prefills most prompts a GPU, among those that are quick enough."""
        limit_s = self._limits_s.get("ttft", math.inf)
        ranked = []
        for base, unloaded_s, _ in baselines:
            ttft_s = (unloaded_s or {}).get("ttft", 0)
            if base and not base.design.costs.streaming and ttft_s <= limit_s:
                prefills = capacity(base.design, self._request._replace(decode_tokens=0), None)
                gpu_s = base.scenario.deployment.tp / prefills.rate_per_s
                ranked.append((max(ttft_s / limit_s, _PREFILL_SHARE), gpu_s, base))
        return min(ranked, key=lambda entry: entry[:2])[2] if ranked else None

    def _disaggregated(self, baseline: _Baseline, prefill: Candidate | None) -> list[Candidate]:
        """Pairs the baseline, as the decode pool, with a prefill pool, if that could work."""
        decode, unloaded_s, _ = baseline
        if not (decode and unloaded_s and prefill) or decode.design.costs.streaming:
            return []
        deployment = with_options(
            decode.scenario.deployment,
            prefill_replicas=1,
            prefill_tp=prefill.design.costs.server.gpus,
            prefill_max_num_seqs=prefill.scenario.deployment.max_num_seqs,
            prefill_max_batched_tokens=prefill.scenario.deployment.max_batched_tokens,
        )
        # A KV connector between the pools changes how much memory the engine leaves for its cache.
        if not (connected := self._with_limits(deployment, decode.limits, decode.limits)):
            return []
        candidate = self._candidate(decode.scenario, connected, prefill, decode)
        # Disaggregated runs have an interval of their own, and so another slow end.
        tpot_s = unloaded_s["tpot"] * candidate.design.costs.slowdown / decode.design.costs.slowdown
        return [candidate] if tpot_s <= self._limits_s["tpot"] else []


def _tail_requests(workload: Workload, scenario: Scenario, context: int, cached: Ints) -> Workload:
    """Returns two requests, sent in turn: those at the targets' percentile of TTFT and of TPOT.

    On an idle replica, TTFT grows with the uncached prompt, and TPOT with the mean context.
    """
    served = (workload.total_tokens <= context)[workload.measured]
    inputs, outputs, cached = (
        column[workload.measured][served]
        for column in (workload.input_tokens, workload.output_tokens, cached)
    )
    uncached = np.maximum(inputs - cached, 1)

    def at_percentile(tokens: NDArray[np.float64], judged: NDArray[np.bool_]) -> int:
        requests = np.flatnonzero(judged) if judged.any() else np.arange(len(inputs))
        late = min(scenario.targets.allowed_misses(len(requests)), len(requests) - 1)
        if not scenario.traffic.trace:  # Another sample may have more long requests.
            late = max(late - math.ceil(STANDARD_ERRORS * math.sqrt(late)), 0)
        return int(requests[np.argsort(tokens[requests], kind="stable")[-1 - late]])

    first = at_percentile(1.0 * uncached, outputs > 0)
    second = at_percentile(inputs + outputs / 2, outputs > 1)
    prompts = np.array([uncached[first], inputs[second]])
    return Workload(np.zeros(2), prompts, outputs[[first, second]], slice(None), concurrency=1)
