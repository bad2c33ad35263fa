"""The designs worth trying on a GPU, and why the rest are not."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...estimators.serving.tables import StepTables
from ...models.base.units import duration
from ...models.hardware.devices import Device
from ...models.hardware.prices import Price
from ...models.llm.architecture import Architecture
from ...models.records.calibration import Calibration
from ...models.scenarios.serving import TARGET_NAMES, Scenario
from ...models.serving.deployment import Deployment
from ...models.serving.engines import SchedulerConfig
from ...models.traffic.sharing import Ints
from ...models.traffic.workloads import Workload
from ...sim.serving.cluster import simulate
from ...sim.serving.design import Design, make_design, step_slowdown
from . import search_space
from .engine_settings import EngineSettings
from .fluid import Capacity, MeanRequest, capacity, most_decodes, repeated_tokens, step_s
from .margins import STANDARD_ERRORS

_BUDGETS = (256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192)
_SEQUENCES = (4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768)
SMALLEST_MEASURED_BUDGET = 1024  # tokens a step, of the runs that the calibration was fitted on
_SMALL_LIMITS = SchedulerConfig(64, 1024)  # which leave more room for the KV cache than any default
_PROMPT_SHARE = 0.7  # of the TTFT target, that a lone prompt may take and leave time to queue


@dataclass(frozen=True)
class Candidate:
    """One replica with its batch limits, or one of each pool."""

    scenario: Scenario
    design: Design
    capacity: Capacity
    prefill_capacity: Capacity | None = None
    is_dominated: bool = False  # by another of its layout with fewer bits, or with a host cache
    is_paced: bool = False  # its limits were lowered for the sake of the TPOT target
    is_unchecked: bool = False  # the search gave it a token budget below the measured range

    @property
    def family(self) -> Deployment:
        """What it has in common with the candidates that differ from it only in their limits."""
        return replace(
            self.scenario.deployment,
            max_num_seqs=None,
            max_batched_tokens=None,
            max_graph_tokens=None,
            context=None,
        )

    @property
    def prefill_tp(self) -> int:
        return self.design.prefill.costs.server.gpus if self.design.prefill else 0

    @property
    def complexity(self) -> tuple[int, int]:
        """Of two at one price, the plainer is listed."""
        deployment = self.scenario.deployment
        lossy = (deployment.weight_dtype == "fp8") + (deployment.kv_dtype == "fp8")
        return lossy, 2 * bool(self.prefill_tp) + bool(deployment.mechanisms.cache.kv_offload_gib)


@dataclass(frozen=True)
class Layout:
    """A GPU type and a degree of tensor parallelism, which is the decoders' if pools are apart."""

    device: Device
    tp: int
    price: Price | None
    candidates: tuple[Candidate, ...] = ()
    fault: str = ""  # why there are no candidates
    unloaded_s: dict[str, float] | None = None  # the targets' latencies with nothing else running
    most_gpus: int | None = None  # that are available

    @property
    def aggregated(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if not candidate.prefill_tp]


class _Replica(NamedTuple):
    """With the largest limits that fit. Without `roomy` it cannot run."""

    roomy: Candidate | None
    unloaded_s: dict[str, float]
    fault: str


class LayoutEnumerator:
    def __init__(
        self,
        model: Architecture,
        calibration: Calibration,
        scenario: Scenario,
        workload: Workload,
        context: int,
        space: search_space.SearchSpace,
    ) -> None:
        deployment, self._limits_s = scenario.deployment, scenario.targets.limits_s()
        self._settings = EngineSettings(model, calibration, deployment, context, workload.traits)
        repeated = repeated_tokens(workload) * (deployment.mechanisms.cache.prefix_caching != 0)
        self._has_hits = repeated.sum() > search_space.NOTABLE_HITS * workload.input_tokens.sum()
        if self._has_hits and space.choose_router:
            deployment = replace(deployment, router="prefix_aware")
        self._calibration, self._scenario = calibration, scenario
        self._precisions = search_space.precisions(deployment, model, space)
        self._mix = MeanRequest.of(workload, context, repeated)
        self._hard_requests = _hard_requests(workload, scenario, context, repeated)
        # Pools apart only spare decodes from prompts. Spares would have to stand in for either,
        # and vLLM's host cache takes the place of the connector between them.
        wants_apart = space.disaggregate and "tpot" in self._limits_s and self._mix.decodes
        self._tries_apart = wants_apart and not (
            deployment.spare or deployment.mechanisms.cache.kv_offload_gib
        )

    def layouts(
        self, gpu: str, device: Device, tps: Sequence[int], price: Price | None
    ) -> list[Layout]:
        found = {tp: Layout(device, tp, price) for tp in tps}
        for deployment in self._precisions:
            scenario = replace(self._scenario, deployment=replace(deployment, gpu=gpu), price=price)
            replicas = {tp: self._replica(scenario, tp) for tp in tps}
            prefill = self._for_prefill(list(replicas.values())) if self._tries_apart else None
            for tp, replica in replicas.items():
                own = [*self._aggregated(replica), *self._apart(replica, prefill)]
                before = found[tp].candidates
                if not own and found[tp].unloaded_s is not None and (before or not replica.roomy):
                    continue  # with fewer bits it got less far
                if device.computes_in("fp8"):
                    before = tuple(replace(candidate, is_dominated=True) for candidate in before)
                found[tp] = replace(
                    found[tp],
                    candidates=(*before, *own),
                    fault=replica.fault,
                    unloaded_s=replica.unloaded_s if replica.roomy else None,
                )
        return list(found.values())

    def _replica(self, scenario: Scenario, tp: int) -> _Replica:
        settings = self._settings
        usual = settings.with_limits(replace(scenario.deployment, tp=tp), None, None)
        if not self._has_hits:
            usual = settings.without_idle_cache(usual)
        server = settings.resolve(usual)
        if fault := settings.refusal(usual):
            return _Replica(None, {}, fault)
        if not settings.fault(usual):
            return self._alone(replace(scenario, deployment=usual))
        # Smaller limits free memory, so the smallest decide whether it can run at all.
        sequences, tokens = map(min, _SMALL_LIMITS, server.limits)
        tokens = max(tokens, scenario.deployment.max_num_seqs or 0)
        small = settings.with_limits(usual, sequences, tokens if server.engine.chunked else None)
        if not (fault := settings.fault(small)):
            return self._alone(replace(scenario, deployment=small))
        longest_step_s = min(self._limits_s.values())
        size_gib = search_space.offloaded_gib(
            settings.resolve(small), self._calibration, longest_step_s
        )
        if size_gib:
            offloaded = search_space.with_group(small, "placement", weights_offload_gib=size_gib)
            if self._settings.starts(offloaded):
                replica = self._alone(replace(scenario, deployment=offloaded))
                if not replica.fault:
                    return replica
        return _Replica(None, {}, f"does not fit: {fault}")

    def _alone(self, scenario: Scenario) -> _Replica:
        """Times the hardest requests on a replica that starts, with nothing else running."""
        roomy = self._candidate(scenario, None)
        alone = simulate(roomy.design, self._hard_requests, record=False).latencies_s
        unloaded_s = {n: float(np.nan_to_num(alone[n][int(n == "tpot")])) for n in self._limits_s}
        faults = (
            f"{TARGET_NAMES[name]} is {duration(unloaded_s[name])} even with no other request"
            for name, limit_s in self._limits_s.items()
            if unloaded_s[name] > limit_s
        )
        return _Replica(roomy, unloaded_s, next(faults, ""))

    def _candidate(self, scenario: Scenario, tables: StepTables | None) -> Candidate:
        """`tables` are those of another candidate of its layout, if there is one."""
        deployment = self._settings.with_longest_context(scenario.deployment)
        scenario, server = (
            replace(scenario, deployment=deployment),
            self._settings.resolve(deployment),
        )
        slowdown = step_slowdown(server, self._calibration, scenario.cautious)
        own_tables = tables or StepTables(server, self._calibration)
        design = make_design(deployment, server, self._calibration, slowdown, lambda *_: own_tables)
        is_chosen = self._scenario.deployment.max_batched_tokens is None
        return Candidate(
            scenario,
            design,
            capacity(design, self._mix, scenario.targets.tpot),
            is_unchecked=is_chosen and server.limits.max_batched_tokens < SMALLEST_MEASURED_BUDGET,
        )

    def _limited(
        self, deployment: Deployment, usual: SchedulerConfig, limits: SchedulerConfig
    ) -> Deployment | None:
        """With those of the limits that differ from its `usual` ones, if it then starts."""
        sequences, tokens = deployment.max_num_seqs, deployment.max_batched_tokens
        if limits.max_num_seqs != usual.max_num_seqs:
            sequences = limits.max_num_seqs
        if limits.max_batched_tokens != usual.max_batched_tokens:
            tokens = limits.max_batched_tokens
        limited = self._settings.with_limits(deployment, sequences, tokens)
        return limited if self._settings.starts(limited) else None

    def _aggregated(self, replica: _Replica) -> list[Candidate]:
        if not (roomy := replica.roomy) or replica.fault:
            return []
        costs, deployment = roomy.design.costs, roomy.scenario.deployment
        deployments, usual = [deployment], costs.server.limits
        is_open = deployment.mechanisms.cache.kv_offload_gib is None and not costs.streaming
        if self._has_hits and is_open:
            cached = search_space.with_host_cache(deployment, costs.server.device)
            deployments += [cached] if self._limited(cached, usual, usual) else []
        return [
            replace(
                self._candidate(replace(roomy.scenario, deployment=limited), costs.tables),
                is_dominated=own is not deployments[-1],
                is_paced=limits != usual,
            )
            for own in deployments
            for limits in (*self._paced_limits(roomy), usual)
            if (limited := self._limited(own, usual, limits))
        ]

    def _paced_limits(self, roomy: Candidate) -> list[SchedulerConfig]:
        """Limits around those at which even a full step meets the TPOT target.

        They trade a longer wait for the first token against even gaps after it.
        """
        tpot_s, fixed = self._scenario.targets.tpot, self._scenario.deployment
        costs, usual = roomy.design.costs, roomy.design.costs.server.limits
        if tpot_s is None or not self._mix.decodes:
            return []
        sequences = usual.max_num_seqs
        largest = most_decodes(roomy.design, self._mix)
        if fixed.max_num_seqs is None and step_s(costs, self._mix, largest, 0) > tpot_s:
            smaller = [n for n in _SEQUENCES if n < largest]
            fast = [n for n in smaller if step_s(costs, self._mix, n, 0) <= 0.9 * tpot_s]
            sequences = max(fast, default=sequences)
        if costs.server.engine.prefill_first:  # decodes wait for a whole prompt, however it is cut
            return [usual._replace(max_num_seqs=sequences)] * (sequences != usual.max_num_seqs)
        budgets = [usual.max_batched_tokens]
        if fixed.max_batched_tokens is None and costs.server.engine.chunked:
            ladder = [b for b in _BUDGETS if (fixed.max_num_seqs or 0) <= b < budgets[0]]
            decodes = min(roomy.capacity.decodes, sequences, _BUDGETS[0])
            paced = sum(step_s(costs, self._mix, decodes, b - decodes) <= tpot_s for b in ladder)
            # The likeliest winner first, since it then wins a tie.
            rungs = [max(paced - 1, 0) + offset for offset in (1, 0, -1, 2, 3)]
            near = [ladder[rung] for rung in rungs if 0 <= rung < len(ladder)]
            if SMALLEST_MEASURED_BUDGET in ladder and max(near) < SMALLEST_MEASURED_BUDGET:
                near.append(SMALLEST_MEASURED_BUDGET)
            budgets = near + budgets
        choices = [SchedulerConfig(min(sequences, budget), budget) for budget in budgets]
        return [limits for limits in choices if limits != usual]

    def _for_prefill(self, replicas: list[_Replica]) -> Candidate | None:
        """The one that gets most prompts out of a GPU, of those that are quick enough."""
        limit_s, prompts = self._limits_s.get("ttft", np.inf), self._mix._replace(decodes=0)
        ranked = []
        for roomy, unloaded_s, _ in replicas:
            ttft_s = unloaded_s.get("ttft", 0)
            if roomy and not roomy.design.costs.streaming and ttft_s <= limit_s:
                own = capacity(roomy.design, prompts, None)
                rank = (max(ttft_s / limit_s, _PROMPT_SHARE), roomy.scenario.deployment.tp / own[0])
                ranked.append((rank, replace(roomy, capacity=own)))
        return min(ranked, key=lambda pair: pair[0])[1] if ranked else None

    def _apart(self, replica: _Replica, prefill: Candidate | None) -> list[Candidate]:
        decode, tpot_s = replica.roomy, self._scenario.targets.tpot or np.inf
        if not (decode and prefill) or decode.design.costs.streaming:
            return []
        sender, receiver = prefill.design.costs, decode.design.costs
        deployment = search_space.with_group(
            decode.scenario.deployment,
            "phases",
            prefill_replicas=1,
            prefill_tp=sender.server.gpus,
            prefill_max_num_seqs=prefill.scenario.deployment.max_num_seqs,
            prefill_max_batched_tokens=prefill.scenario.deployment.max_batched_tokens,
        )
        # A connector between the pools changes what the engine leaves for its cache.
        deployment = self._settings.with_limits(
            deployment, deployment.max_num_seqs, deployment.max_batched_tokens
        )
        if not self._settings.starts(deployment):
            return []
        deployment = self._settings.with_longest_context(deployment)
        tables = {costs.server.gpus: costs.tables for costs in (sender, receiver)}
        server = self._settings.resolve(deployment)
        # Pools apart have an interval of their own.
        slowdown = step_slowdown(server, self._calibration, self._scenario.cautious)
        if replica.unloaded_s["tpot"] * slowdown / receiver.slowdown > tpot_s:
            return []
        design = make_design(
            deployment, server, self._calibration, slowdown, lambda own, _: tables[own.gpus]
        )
        own = capacity(design, self._mix._replace(inputs=0, repeated=0), tpot_s)
        scenario = replace(decode.scenario, deployment=deployment)
        prompts = capacity(design.pools[1], self._mix._replace(decodes=0), None)
        return [Candidate(scenario, design, own, prompts)]


def _hard_requests(
    workload: Workload, scenario: Scenario, context: int, repeated: Ints
) -> Workload:
    """One after the other: the requests at the target's percentile of TTFT, and of TPOT.

    Alone on a replica, the first grows with what no cache could hold of its prompt, and the second
    with the mean context.
    """
    served = (workload.total_tokens <= context)[workload.measured]
    inputs, outputs, cached = (
        column[workload.measured][served]
        for column in (workload.input_tokens, workload.output_tokens, repeated)
    )
    new, picks = np.maximum(inputs - cached, 1), []
    for hardness, counted in ((1.0 * new, outputs > 0), (inputs + outputs / 2, outputs > 1)):
        pool = np.flatnonzero(counted) if counted.any() else np.arange(len(inputs))
        allowed = min(scenario.targets.allowed_misses(len(pool)), len(pool) - 1)
        if not scenario.traffic.trace:  # another sample may have more hard requests
            allowed = max(allowed - math.ceil(STANDARD_ERRORS * math.sqrt(allowed)), 0)
        picks.append(pool[np.argsort(hardness[pool], kind="stable")[-1 - allowed]])
    prompts = np.array([new[picks[0]], inputs[picks[1]]])
    return Workload(np.zeros(2), prompts, outputs[picks], slice(None), concurrency=1)
