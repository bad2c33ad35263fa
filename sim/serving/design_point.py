"""The constants at which to simulate a design, so that what it meets has a stated chance.

The fitted constants are not all slow at once. The fluid model finds the steps that a replica runs
at the limit of its targets, their slopes say which constants matter there, and the design point is
the likeliest deviation that takes those steps to their quantile. That moves the limit, so it is
done again. This is the first-order reliability method.

The design point depends on the traffic's lengths, but not on its load or seed, nor on the number of
replicas. So a plan's saved scenario gives the same one in `simulate`.
"""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...estimators.serving.confidence import STEP, Sensitivity, ServingConfidence
from ...estimators.serving.constants import NAMES
from ...estimators.serving.step_time import TimeBreakdown
from ...models.base.ops import Floats
from ...models.records.calibration import Calibration
from ...models.scenarios.serving import Scenario, Targets
from ...models.traffic.sharing import Ints
from ...models.traffic.workloads import RequestSource, Workload
from .design import Design
from .fluid import (
    Capacity,
    MeanRequest,
    Step,
    breakdown,
    cacheable_tokens,
    capacity,
    lone_prefill,
    max_batch_size,
    steps_at,
    total_s,
)
from .run import Run
from .steady import MAX_REQUESTS_TO_WARM, USES_TO_WARM

_SLOW_HOST = 1.0 * (np.array(NAMES) == "host")  # This deviation makes the host e times slower.
_SAMPLED_REQUESTS = 4000
_ANY_CONTEXT = 2**62


class Lengths(NamedTuple):
    """The two requests that stand for a traffic."""

    mean: MeanRequest
    tail_prompt: MeanRequest  # It is the prompt at the targets' percentile.


class TrafficShape:
    """The lengths of a scenario's requests, from a sample that is the same at any load and seed.

    `source` saves reading a trace again. Nothing is drawn until it is needed.
    """

    def __init__(self, scenario: Scenario, source: RequestSource | None = None) -> None:
        self._scenario = scenario
        self._source = source or RequestSource(scenario.traffic)

    def lengths(self, design: Design) -> Lengths:
        """Returns what this design computes of the requests, after any hits in its prefix cache."""
        has_cache = design.pools[-1].config.mechanisms.cache.prefix_caching
        return self._with_cache if has_cache else self._without_cache

    @cached_property
    def _sample(self) -> Workload:
        traffic = replace(self._scenario.traffic, rate=None, concurrency=None, warm_up=None)
        if not traffic.trace:
            uses = USES_TO_WARM * (traffic.shared.prefix_groups or 0)
            warm_up = min(uses, MAX_REQUESTS_TO_WARM) or None
            traffic = replace(traffic, rate=1, requests=_SAMPLED_REQUESTS, warm_up=warm_up)
        return self._source.workload(traffic)

    @cached_property
    def _with_cache(self) -> Lengths:
        return self._lengths(cacheable_tokens(self._sample))

    @cached_property
    def _without_cache(self) -> Lengths:
        return self._lengths(np.zeros(len(self._sample), dtype=np.int64))

    def _lengths(self, cached: Ints) -> Lengths:
        computed = (self._sample.input_tokens - cached)[self._sample.measured]
        tail = float(np.percentile(computed, self._scenario.targets.percentile))
        return Lengths(
            MeanRequest.of(self._sample, _ANY_CONTEXT, cached), MeanRequest.fixed(tail, 1)
        )


@dataclass(frozen=True)
class Reliability:
    """How far one design may be from its `middle` estimate, under one traffic and its targets."""

    middle: Design
    shape: TrafficShape
    targets: Targets
    calibration: Calibration

    @cached_property
    def confidence(self) -> ServingConfidence:
        """The distribution of the design's constants."""
        return ServingConfidence(self.middle.config, self.calibration)

    def design_at(self, chance: float) -> Design:
        """Returns the design at its design point. The real one is no slower with this chance."""
        if chance == 0.5:
            return self.middle

        def moved(limit_states: list[Sensitivity]) -> Design:
            deviation = self.confidence.design_point(limit_states, chance)
            return self.middle.deviated(self.calibration, deviation)

        times = self._deciding_times(self.middle)
        design = moved(self._slopes(times, None))
        if chance < 0.5:
            return moved(self.limit_states(design))
        # A step takes the longer of the GPU's time and the host's, so the slopes at the middle show
        # only one of two ways to fail. The conformal scale was set on those slopes, and so already
        # allows for hosts that proved slow. The point for a slow host therefore goes without it.
        (on_host,) = self._slopes(times[:1], _SLOW_HOST)
        slow_host = self.confidence.unscaled_point(on_host, chance)
        points = moved(self.limit_states(design)), self.middle.deviated(self.calibration, slow_host)
        return max(*points, design, key=self._slowness)

    def capacities(self, design: Design) -> list[Capacity]:
        """Returns the capacity of one replica of each pool."""
        mean = self.shape.lengths(design).mean
        return [
            capacity(pool, mean.in_pool(pool.config), self.targets.tpot) for pool in design.pools
        ]

    def gpus_per_rate(self, design: Design) -> float:
        """Returns the GPUs that one request a second takes, in all the pools."""
        pools = zip(design.pools, self.capacities(design), strict=True)
        return sum(pool.config.gpus / most.rate_per_s for pool, most in pools)

    def limit_states(self, design: Design) -> list[Sensitivity]:
        """Returns the slopes of the times that decide the targets, at this design's constants.

        They are each pool's steps at its capacity and then, for a TTFT target, a lone prefill. With
        no target any load may be asked about, so a lone decode and a lone prefill both count.
        """
        return self._slopes(self._deciding_times(design), design.costs.deviation)

    def is_too_slow(self, design: Design) -> bool:
        """Whether it misses a target even with no other request, so that no count would do."""
        mean = self.shape.lengths(design).mean
        lone_s = {
            "ttft": self._lone_prefill_s(design),
            "tpot": total_s(design.costs, mean, [Step(1, 0)]) * bool(mean.decode_tokens),
        }
        return any(lone_s[name] > limit_s for name, limit_s in self.targets.limits_s().items())

    def _deciding_times(self, design: Design) -> list[TimeBreakdown]:
        mean, tail_prompt = self.shape.lengths(design)
        times = [
            breakdown(pool.costs, mean.in_pool(pool.config), most.steps)
            for pool, most in zip(design.pools, self.capacities(design), strict=True)
        ]
        if not self.targets.limits_s():
            times.append(breakdown(design.costs, mean, [Step(1, 0)]))
        if self.targets.ttft or not self.targets.tpot:
            costs = design.pools[-1].costs
            times.append(breakdown(costs, tail_prompt, lone_prefill(costs.config, tail_prompt)))
        return times

    def _slopes(self, times: list[TimeBreakdown], deviation: Floats | None) -> list[Sensitivity]:
        return [self.confidence.sensitivity(STEP, time, deviation) for time in times]

    def _lone_prefill_s(self, design: Design) -> float:
        costs = design.pools[-1].costs
        prompt = self.shape.lengths(design).tail_prompt
        return total_s(costs, prompt, lone_prefill(costs.config, prompt))

    def _slowness(self, design: Design) -> float:
        """Ranks the deviations of one design by how hard they make its targets."""
        prefill_s = self._lone_prefill_s(design) if self.targets.ttft else 1
        return self.gpus_per_rate(design) * prefill_s


def run_sensitivities(run: Run, calibration: Calibration) -> list[Sensitivity]:
    """Returns the slopes of a run's steps at its mean batch, and those of its mean prefill.

    They give an interval around the middle estimate. So both the slopes and the batch are those of
    the middle, whichever constants the run had.
    """
    design = run.design.deviated(calibration, np.zeros(len(NAMES)))
    confidence = ServingConfidence(design.config, calibration)
    mean = MeanRequest.of(run.workload, _ANY_CONTEXT, run.metrics.cached_tokens.astype(np.int64))
    entrance = design.pools[-1]
    times = [breakdown(entrance.costs, mean, lone_prefill(entrance.config, mean))]
    if mean.decode_tokens:
        request = mean.in_pool(design.config)
        times.insert(
            0, breakdown(design.costs, request, _mean_steps(design, request, run.workload))
        )
    return [confidence.sensitivity(STEP, time) for time in times]


def _mean_steps(design: Design, request: MeanRequest, workload: Workload) -> list[Step]:
    """Returns the steps of the smallest batch that keeps up with the load, or of the largest."""
    batches = design.replicas * design.config.parallel.pp

    def steps(batch: int) -> list[Step]:
        return steps_at(design.config, request, batch, (batch - 1) / request.decode_tokens)

    def keeps_up(batch: int) -> bool:
        decoding: float = workload.concurrency or len(workload)
        if workload.rate_per_s and not workload.concurrency:  # This is Little's law.
            step_s = total_s(design.costs, request, steps(batch))
            decoding = workload.rate_per_s * request.decode_tokens * step_s
        return batch >= round(decoding / batches)

    return steps(1 + bisect_left(range(1, max_batch_size(design, request)), True, key=keeps_up))
