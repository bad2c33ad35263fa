"""The constants at which to simulate a design, so that what it meets has a stated chance.

The fitted constants are not all slow at once. The fluid model finds the steps that a replica runs
at the limit of its targets, their slopes say which constants matter there, and the design point is
the likeliest deviation that takes those steps to their quantile. That moves the limit, so it is
done again. This is the first-order reliability method. Separate pools may have GPUs and layouts
that are known more or less well, so each has its own distribution and its own design point.

The design point depends on the traffic's lengths, but not on its load or seed, nor on the number of
replicas. So a plan's saved scenario gives the same one in `simulate`.
"""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ...estimators.intervals import Certainty, least_certain
from ...estimators.serving.confidence import STEP, Sensitivity, ServingConfidence
from ...estimators.serving.constants import NAMES
from ...estimators.serving.step import StepCosts
from ...estimators.serving.step_time import FrontEndWork, TimeBreakdown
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
    decode_steps,
    lone_prefill,
    max_batch_size,
    steps_at,
    total_s,
)
from .run import Run
from .steady import MAX_REQUESTS_TO_WARM, USES_TO_WARM

_SLOW_HOST = 1.0 * (np.array(NAMES) == "host")  # This deviation makes the host e times slower.
HOST_BOUND = 5 * _SLOW_HOST  # This one leaves the host to set a step's time; its opposite, the GPU.
_ALIKE = 1.02  # Times or rates within this factor are not told apart.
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
        self._source = source or RequestSource(scenario.traffic, contents=scenario.contents())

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


class _PoolReliability:
    """`Reliability` for one pool. Its methods take that pool, at any constants."""

    def __init__(self, whole: "Reliability", pool: Design) -> None:
        self._middle = replace(pool, prefill=None)
        self._targets = whole.targets
        self._calibration = whole.calibration
        self._lengths = partial(whole.shape.lengths, whole.middle)
        self._decodes = pool is whole.middle
        self._prefills = pool is whole.middle.pools[-1]
        self._capacities = WeakKeyDictionary[StepCosts, Capacity]()
        self.confidence = ServingConfidence(pool.config, whole.calibration)

    def design_at(self, chance: float) -> Design:
        if chance > 0.5 and self._middle.config.architecture.pooling:
            # No measurement set its scale, so each way to fail gets the whole of it. Otherwise a
            # GPU that is quick enough to wait for its host would be given a slower host for that.
            times = self._deciding_times(self._middle)
            sides = (self._slopes(times, side) for side in (HOST_BOUND, -HOST_BOUND))
            return self._hardest([self.moved(states, chance) for states in sides])
        design = self.moved(self._middle_states[0], chance)
        again = self.moved(self.limit_states(design), chance)
        if chance < 0.5:
            return again
        # A step takes the longer of the GPU's time and the host's, so the slopes at the middle show
        # only one of two ways to fail. The conformal scale was set on those slopes, and so already
        # allows for hosts that proved slow. The point for a slow host therefore goes without it.
        deviation = self.confidence.unscaled_point(self._middle_states[1], chance)
        slow_host = self._middle.deviated(self._calibration, deviation)
        return self._hardest([again, slow_host, design])

    def moved(self, limit_states: list[Sensitivity], chance: float) -> Design:
        """Returns the pool at the constants that take these times to their quantile."""
        deviation = self.confidence.design_point(limit_states, chance)
        return self._middle.deviated(self._calibration, deviation)

    def capacity(self, pool: Design) -> Capacity:
        if (found := self._capacities.get(pool.costs)) is None:
            mean = self._lengths().mean.in_pool(pool.config)
            found = self._capacities[pool.costs] = capacity(pool, mean, self._targets.tpot)
        return found

    def limit_states(self, pool: Design) -> list[Sensitivity]:
        return self._slopes(self._deciding_times(pool), pool.costs.deviation)

    def lone_prefill_s(self, pool: Design) -> float:
        prompt = self._lengths().tail_prompt
        steps_s = total_s(pool.costs, prompt, lone_prefill(pool.config, prompt))
        if not pool.config.architecture.pooling:
            return steps_s
        # The front end may take most of a pooling model's time.
        return steps_s + float(pool.costs.front_end_s(FrontEndWork(1, prompt.prefill_tokens)))

    @cached_property
    def _middle_states(self) -> tuple[list[Sensitivity], Sensitivity]:
        """The limit states at the middle, and the first of them under a slow host."""
        times = self._deciding_times(self._middle)
        return self._slopes(times, None), self._slopes(times[:1], _SLOW_HOST)[0]

    def _deciding_times(self, pool: Design) -> list[TimeBreakdown]:
        mean, prompt = self._lengths()
        targets = self._targets
        times = [breakdown(pool.costs, mean.in_pool(pool.config), self.capacity(pool).steps)]
        if self._decodes and not targets.limits_s():
            times.append(breakdown(pool.costs, mean, [Step(1, 0)]))
        if self._prefills and (targets.ttft or not targets.tpot):
            times.append(breakdown(pool.costs, prompt, lone_prefill(pool.config, prompt)))
        return times

    def _slopes(self, times: list[TimeBreakdown], deviation: Floats | None) -> list[Sensitivity]:
        return [self.confidence.sensitivity(STEP, time, deviation) for time in times]

    def _hardest(self, pools: list[Design]) -> Design:
        """Returns the deviation that makes the targets hardest.

        A slow host may delay a lone prefill most, while slow kernels cost a full batch most. Each
        target must hold at its own quantile, so the pool then has both.
        """
        least = min(pools, key=lambda pool: self.capacity(pool).rate_per_s)
        if not (self._prefills and self._targets.ttft):
            return least
        latest = max(pools, key=self.lone_prefill_s)
        if self.lone_prefill_s(latest) <= _ALIKE * self.lone_prefill_s(least):
            return least
        if self.capacity(latest).rate_per_s <= _ALIKE * self.capacity(least).rate_per_s:
            return latest
        deviations = np.array([pool.costs.deviation for pool in (least, latest)])
        return self._middle.deviated(self._calibration, deviations.max(axis=0))


@dataclass(frozen=True)
class Reliability:
    """How far one design may be from its `middle` estimate, under one traffic and its targets.

    A `design` that its methods take is that one, at any constants and with any replicas.
    """

    middle: Design
    shape: TrafficShape
    targets: Targets
    calibration: Calibration

    @cached_property
    def _pools(self) -> list[_PoolReliability]:
        return [_PoolReliability(self, pool) for pool in self.middle.pools]

    @property
    def confidence(self) -> ServingConfidence:
        """The distribution of the constants of the pool that decodes."""
        return self._pools[0].confidence

    @property
    def prefill_confidence(self) -> ServingConfidence:
        """The same for the pool that computes prompts, which may be the same pool."""
        return self._pools[-1].confidence

    def design_at(self, chance: float) -> Design:
        """Returns the design at its design point. The real one is no slower with this chance."""
        if chance == 0.5:
            return self.middle
        return _joined(*(pool.design_at(chance) for pool in self._pools))

    def end_of_interval(self, of_run: list[Sensitivity], chance: float) -> Design:
        """Returns the design at which the times of `run_sensitivities` are at their quantile."""
        by_pool = [of_run[:1], of_run[-1:]] if self.middle.prefill else [of_run]
        pools = zip(self._pools, by_pool, strict=True)
        return _joined(*(pool.moved(times, chance) for pool, times in pools))

    def certainty(self, of_run: list[Sensitivity]) -> Certainty:
        """Returns what a result reports of the less certain pool, given `run_sensitivities`."""
        pools = zip(self._pools, (of_run[0], of_run[-1]), strict=False)
        return least_certain([pool.confidence.certainty(time) for pool, time in pools])

    def capacities(self, design: Design) -> list[Capacity]:
        """Returns the capacity of one replica of each pool."""
        return [own.capacity(pool) for own, pool in zip(self._pools, design.pools, strict=True)]

    def gpus_per_rate(self, design: Design) -> float:
        """Returns the GPUs that one request a second takes, in all the pools."""
        pools = zip(design.pools, self.capacities(design), strict=True)
        return sum(pool.config.gpus / most.rate_per_s for pool, most in pools)

    def limit_states(self, design: Design) -> list[Sensitivity]:
        """Returns the slopes of the times that decide the targets, at this design's constants.

        For each pool they are its steps at its capacity and then, for a TTFT target, a lone
        prefill. With no target any load may be asked about, so a lone decode and a lone prefill
        both count. So the first is the decode pool's, and the last the prefill pool's.
        """
        pools = zip(self._pools, design.pools, strict=True)
        return [state for own, pool in pools for state in own.limit_states(pool)]

    def is_too_slow(self, design: Design) -> bool:
        """Whether it misses a target even with no other request, so that no count would do."""
        mean = self.shape.lengths(design).mean
        steps_per_token = decode_steps(design.config, mean) / (mean.decode_tokens or 1)
        lone_s = {
            "ttft": self._pools[-1].lone_prefill_s(design.pools[-1]),
            "tpot": total_s(design.costs, mean, [Step(1, 0, steps_per_token)]),
        }
        return any(lone_s[name] > limit_s for name, limit_s in self.targets.limits_s().items())


def _joined(decode: Design, prefill: Design | None = None) -> Design:
    return replace(decode, prefill=prefill)


def run_sensitivities(run: Run, calibration: Calibration) -> list[Sensitivity]:
    """Returns the slopes of a run's steps at its mean batch, and those of its mean prefill.

    They give an interval around the middle estimate. So both the slopes and the batch are those of
    the middle, whichever constants the run had.
    """
    design = run.design.deviated(calibration, np.zeros(len(NAMES)))
    mean = MeanRequest.of(run.workload, _ANY_CONTEXT, run.metrics.cached_tokens.astype(np.int64))

    def slopes(pool: Design, request: MeanRequest, steps: list[Step]) -> Sensitivity:
        time = breakdown(pool.costs, request, steps)
        return ServingConfidence(pool.config, calibration).sensitivity(STEP, time)

    entrance = design.pools[-1]
    of_prefill = slopes(entrance, mean, lone_prefill(entrance.config, mean))
    if not mean.decode_tokens:
        return [of_prefill]
    request = mean.in_pool(design.config)
    return [slopes(design, request, _mean_steps(design, request, run.workload)), of_prefill]


def _mean_steps(design: Design, request: MeanRequest, workload: Workload) -> list[Step]:
    """Returns the steps of the smallest batch that keeps up with the load, or of the largest."""
    batches = design.replicas * design.config.virtual_engines
    rounds = decode_steps(design.config, request)

    def steps(batch: int) -> list[Step]:
        return steps_at(design.config, request, batch, (batch - 1) / rounds)

    def keeps_up(batch: int) -> bool:
        decoding: float = workload.concurrency or len(workload)
        if workload.rate_per_s and not workload.concurrency:  # This is Little's law.
            step_s = total_s(design.costs, request, steps(batch))
            decoding = workload.rate_per_s * rounds * step_s
        return batch >= round(decoding / batches)

    return steps(1 + bisect_left(range(1, max_batch_size(design, request)), True, key=keeps_up))
