"""What an option would need if its step times were other than those that it was sized for.

The search simulates two points: the size for the plan's confidence, and the size for the middle
estimate. The fluid model gives the curve through them, from which come the chance of any other
size, the chance that one option beats another, and what a benchmark would be worth.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ...estimators.posterior import END_CHANCE, chance_below, quantile
from ...estimators.serving.confidence import Sensitivity, ServingConfidence
from ...models.base.ops import Floats
from ...sim.serving.design import Design
from ..space.candidates import Candidate
from ..space.search_space import usd_per_hour_of
from ..trials.loads import Load
from ..trials.trial import percentile_ms
from .brackets import Size

_CHANCES = (0.01, 0.1, 0.5, 0.75, 0.9, 0.95, 0.975, 0.99)
_OUT_OF_REACH = 20.0  # This logarithm stands for a need that no count meets.
_JUST_OVER = 0.01  # A count that failed was short by at least this share of a replica.
_NODES = np.array([NormalDist().inv_cdf((node + 0.5) / 60) for node in range(60)])
_LOAD_SHARES = (0.1, 0.5, 0.8, 1, 1.15, 1.35, 1.6, 1.9, 2.3, 2.8, 3.4, 4)
_FAR_PAST = 2  # No heavier load is tried once each latency is this many times its target.


class LoadCurves(NamedTuple):
    """Latencies at the targets' percentile, for factors on the planned load."""

    factors: list[float]
    # At the fast end of the 90% interval, the middle and the slow end, each by the target's name.
    # A latency is infinite where the queue grows without end, or the targets are far exceeded.
    latencies_ms: list[dict[str, list[float]]]


@dataclass(frozen=True)
class Outlook:
    """One option's *need* at any chance: its running GPUs, or else one over its highest rate."""

    candidate: Candidate
    load: Load  # It has the rate that the option was confirmed at.
    sized: Size
    middle: Size | None  # It is None if only an optimistic plan meets the targets.
    headroom: float | None
    is_limited_by_ttft: bool

    @property
    def chance(self) -> float:
        """The chance that the option was sized for."""
        return self.load.scenario.chance

    @property
    def gpu_step(self) -> int:
        """The fewest GPUs by which the deployment can grow."""
        return math.gcd(*(pool.layout.gpus for pool in self.candidate.pools))

    def rate_at(self, chance: float) -> float:
        """Returns the rate that the given GPUs take with this chance, which may be 0."""
        return round(math.exp(-self._log_need(chance)), 6)

    def gpus_at(self, chance: float) -> int | None:
        """Returns the GPUs that meet the targets with this chance, or None if no count does."""
        if (log_need := self._log_need(chance)) > _OUT_OF_REACH / 2:
            return None
        return int(self._whole_gpus(np.array(log_need)))

    def chance_of(self, size: float) -> float:
        """Returns the chance of meeting the targets with so many GPUs, or else at this rate."""
        supply = 1 / size if self.sized.rate_per_s else size - self._spare_gpus
        deviations, log_needs = self._curve
        rising = log_needs + 1e-9 * (deviations - quantile(self.chance) - 1)
        return chance_below(float(np.interp(math.log(supply), rising, deviations)))

    def chance_to_beat(self, other: "Outlook") -> float:
        """Returns the chance that this option truly costs less than another, or takes more.

        Their errors are correlated, since they share an engine and a model, and perhaps a GPU.
        """
        mine, theirs = (each._confidence for each in (self, other))
        apart = mine.difference_deviation(self.limit_state, theirs, other.limit_state)
        first, second = (each._typical_deviation for each in (self, other))
        correlation = np.clip((first**2 + second**2 - apart**2) / (2 * first * second), -1, 1)
        own_nodes = correlation * _NODES[:, None] + math.sqrt(1 - correlation**2) * _NODES
        return float(np.mean(self._scores(own_nodes) < other._scores(_NODES)[:, None] - 1e-9))

    @cached_property
    def limit_state(self) -> Sensitivity:
        """The slopes of the time that fails first as the load grows."""
        states = self.candidate.reliability.limit_states(self.candidate.design)
        return states[-1 if self.is_limited_by_ttft else 0]

    @cached_property
    def load_curves(self) -> LoadCurves:
        """Simulates the option under lighter and heavier loads. That takes a few seconds."""
        replicas = self.sized.replicas - self.load.scenario.deployment.spare
        factors = list(self._load_factors())
        designs = map(self.candidate.reliability.design_at, (1 - END_CHANCE, 0.5, END_CHANCE))
        sized = (design.sized(replicas, self.sized.prefill_replicas) for design in designs)
        return LoadCurves(factors, [self._latencies_ms(design, factors) for design in sized])

    def _latencies_ms(self, design: Design, factors: list[float]) -> dict[str, list[float]]:
        targets = self.load.targets
        limits_s = targets.limits_s()
        found = {name: [math.inf] * len(factors) for name in limits_s}
        for place, factor in enumerate(factors):
            run = self.load.scaled(factor).finished_run(design)
            if run.overloaded:
                break
            for name, times_ms in found.items():
                times_ms[place] = percentile_ms(run, name, targets) or math.nan
            if all(found[name][place] > _FAR_PAST * 1e3 * s for name, s in limits_s.items()):
                break
        return found

    def _load_factors(self) -> Iterator[float]:
        """Yields loads up to a little beyond what the option would take at its middle estimate."""
        safe = self.headroom or 1
        likely = math.exp(self._log_need(self.chance) - self._log_need(0.5))
        for share in _LOAD_SHARES:
            yield share * safe
            if share > 1.2 * max(likely, 1):
                return

    @property
    def _spare_gpus(self) -> int:
        return self.load.scenario.deployment.spare * self.candidate.layout.gpus

    @property
    def _fewest_gpus(self) -> int:
        return sum(pool.layout.gpus for pool in self.candidate.pools)

    @property
    def _confidence(self) -> ServingConfidence:
        """The distribution of the constants of the pool that fails first."""
        reliability = self.candidate.reliability
        return reliability.prefill_confidence if self.is_limited_by_ttft else reliability.confidence

    @property
    def _typical_deviation(self) -> float:
        confidence = self._confidence
        sides = (confidence.log_deviation(self.limit_state, is_slow) for is_slow in (False, True))
        return math.sqrt(math.prod(sides))

    def _whole_gpus(self, log_needs: Floats) -> Floats:
        steps = np.ceil(np.exp(log_needs) / self.gpu_step - 1e-9)
        return np.asarray(np.maximum(steps * self.gpu_step, self._fewest_gpus) + self._spare_gpus)

    def _scores(self, normal_scores: Floats) -> Floats:
        """Returns the cost, or the need of a search for the rate, at these standard scores."""
        deviations, log_needs = self._curve
        knots = [NormalDist().inv_cdf(chance_below(each)) for each in deviations]
        found = np.interp(normal_scores, knots, log_needs)
        price = self.candidate.layout.offer.price
        if self.sized.rate_per_s or not price:
            return np.asarray(found)
        if len({pool.layout.offer.name for pool in self.candidate.pools}) > 1:
            return self._whole_gpus(found) * (self.sized.usd_per_hour or 0) / self.sized.gpus
        is_split = bool(self.candidate.prefill)
        return usd_per_hour_of(self.candidate.layout, self._whole_gpus(found), is_split)

    def _log_need(self, chance: float) -> float:
        return float(np.interp(quantile(chance), *self._curve))

    @cached_property
    def _curve(self) -> tuple[Floats, Floats]:
        """Returns deviations, and the logarithm of the need at each."""
        chances = sorted({*_CHANCES, self.chance})
        fluid = np.array([self._fluid_log_need(chance) for chance in chances])
        fluid = np.maximum.accumulate(fluid) - fluid[chances.index(0.5)]
        at_sized = float(fluid[chances.index(self.chance)])
        sized, middle = self._simulated_needs(at_sized)
        # The fluid model has no queues, so it is stretched to pass through both simulated points.
        # Beyond them it is never flattened, since whole replicas can hide a slope.
        stretch = max(math.log(sized / middle) / at_sized, 0) if abs(at_sized) > 1e-6 else 1
        between = np.clip(fluid, min(at_sized, 0), max(at_sized, 0))
        log_needs = math.log(middle) + stretch * between + max(stretch, 1) * (fluid - between)
        return np.array(list(map(quantile, chances))), np.minimum(log_needs, _OUT_OF_REACH)

    def _simulated_needs(self, fluid_log_ratio: float) -> tuple[float, float]:
        """Returns the need at the plan's chance, and at the middle.

        A count says only that the need lies between it and the count below. Within that, the
        headroom places the first, and the fluid model the second.
        """

        def placed(guess: float, size: Size | None) -> float:
            if size is None:
                return guess
            if size.rate_per_s:
                return 1 / size.rate_per_s
            running = size.gpus - self._spare_gpus
            is_fewest = running == self._fewest_gpus
            failed = 0 if is_fewest else running - self.gpu_step * (1 - _JUST_OVER)
            return min(max(guess, failed), running)

        sized = placed((self.sized.gpus - self._spare_gpus) / (self.headroom or 1), self.sized)
        return sized, placed(sized / math.exp(fluid_log_ratio), self.middle)

    def _fluid_log_need(self, chance: float) -> float:
        """Returns the logarithm of the GPUs that a request a second takes in the fluid model."""
        needs = []
        unpaced = self.candidate.unpaced
        can_unpace = self.candidate.main.is_paced and not unpaced.fault
        for candidate in (self.candidate, *[unpaced] * can_unpace):
            reliability = candidate.reliability
            design = reliability.design_at(chance)
            if chance <= max(self.chance, 0.5) or not reliability.is_too_slow(design):
                needs.append(math.log(reliability.gpus_per_rate(design)))
        return min(needs, default=2 * _OUT_OF_REACH)
