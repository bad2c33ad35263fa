"""Searches for the least cost at which a given load meets its targets."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ...estimators.serving.step import PS_PER_S
from ...models.base.units import plural
from ...models.scenarios.serving import missed_text
from ...models.serving.engines import SchedulerConfig
from ...sim.serving.design import Design
from ...sim.serving.fluid import Capacity
from ...sim.serving.run import Run
from ...sim.serving.steady import with_warm_up_of
from ..search import first_passing
from ..space.candidates import Candidate, Layout
from ..trials.loads import Load
from ..trials.trial import Trial
from .best_first import OPTIMISM, BestFirstSearch, CandidateBracket
from .finalists import Finalist

_MIN_REQUESTS_TO_INFER = 3000  # With fewer, chance decides a tail as much as the batch limits do.
_MAX_OVERSIZING = 50  # The search gives up at this many times the fluid model's replicas.
_HOPELESS_FACTOR = 3  # The search for a runner-up gives up at this many times the winner's cost.
_FEW_REPLICAS = 8  # This many replicas are always tried.


class _Failure(NamedTuple):
    """A failed trial, which decides some trials of the same design with other batch limits."""

    replicas: int
    limits: SchedulerConfig
    missed: list[str]


def _implied_misses(failures: list[_Failure], replicas: int, limits: SchedulerConfig) -> list[str]:
    """Names targets that must fail with no more replicas than in an earlier failure.

    Lower batch limits can only delay first tokens, and higher ones can only delay the later ones.
    """
    for failure in failures:
        changes = np.subtract(limits, failure.limits)
        is_no_better = {"ttft": changes.max() <= 0, "tpot": changes.min() >= 0}
        missed = [name for name in failure.missed if is_no_better.get(name)]
        if missed and replicas <= failure.replicas:
            return missed
    return []


def _waits_for_prefill(run: Run) -> bool:
    """Whether the slowest 2% of first tokens spent more time in the prefill pool than after it."""
    sent = ~np.isnan(run.queued_s)
    first_token_s = np.fmin(run.first_token_s, run.now_s)[sent]
    prefilled_s = np.fmin(run.metrics.prefilled_ps[sent] / PS_PER_S, first_token_s)
    waits_s = first_token_s - run.queued_s[sent]
    slowest = waits_s >= np.quantile(waits_s, 0.98)
    return bool(2 * (first_token_s - prefilled_s)[slowest].sum() < waits_s[slowest].sum())


@dataclass
class MinCostSearch(BestFirstSearch):
    """A level is a number of running replicas, and the score is dollars an hour.

    For a disaggregated candidate, the level counts decode replicas. Its prefill pool grows whenever
    that pool caused a miss.
    """

    _failures: dict[object, list[_Failure]] = field(default_factory=dict)

    def max_replicas(self, layout: Layout) -> int:
        candidates = layout.aggregated or layout.candidates
        fluid = min(self._fluid_replicas(candidate.capacity) for candidate in candidates)
        return min(super().max_replicas(layout), math.ceil(_MAX_OVERSIZING * max(fluid, 4)))

    def _fluid_replicas(self, capacity: Capacity) -> float:
        """Returns the replicas that perfectly even traffic would need."""
        workload = self.load.workload
        targets = self.load.targets
        if workload.concurrency:
            return workload.concurrency / capacity.batch_size
        if rate_per_s := self.load.traffic.rate:
            return rate_per_s * targets.percentile / 100 / capacity.rate_per_s
        # A trace that ends may leave work until after its last arrival.
        span_s = workload.arrival_s[-1] + (targets.ttft or 0)
        span_s += (targets.tpot or 1) * workload.output_tokens.mean()
        return float(len(workload) * targets.percentile / 100 / span_s / capacity.rate_per_s)

    def _min_replicas(self, capacity: Capacity) -> int:
        """Returns the lower bound. Clients that queue send more slowly, so theirs is one."""
        if self.load.traffic.concurrency:
            return 1
        return math.ceil(self._fluid_replicas(capacity) / OPTIMISM)

    def _bracket(self, layout: Layout, candidate: Candidate) -> CandidateBracket:
        lowest = self._min_replicas(candidate.capacity)
        bracket = CandidateBracket(layout, candidate, range(lowest, 0, max(1, lowest // 8)), lowest)
        prefill = candidate.prefill_capacity
        self._resize_prefill(bracket, self._min_replicas(prefill) if prefill else 0)
        return bracket

    def _resize_prefill(self, bracket: CandidateBracket, replicas: int) -> None:
        """Sets the prefill pool's size, and lets the other pool have only the GPUs left."""
        bracket.prefill_replicas = replicas
        highest = self.max_replicas(bracket.layout) - bracket.prefill_room
        bracket.levels = range(bracket.levels.start, highest + 1, bracket.levels.step)

    def _grow_prefill(self, bracket: CandidateBracket, trial: Trial) -> bool:
        """Enlarges the prefill pool if it caused this trial's miss, and says whether it did."""
        if not trial.missed or "tpot" in trial.missed or not _waits_for_prefill(trial.run):
            return False
        self._resize_prefill(bracket, bracket.prefill_replicas * 9 // 8 + 1)
        return True

    def _start_near(self, bracket: CandidateBracket, finalist: Finalist) -> None:
        def scaled(replicas: int, known: Capacity, own: Capacity) -> int:
            return max(round(replicas * known.rate_per_s / own.rate_per_s), 1)

        known, own = finalist.candidate, bracket.candidate
        bracket.level = scaled(finalist.design.replicas, known.capacity, own.capacity)
        if known.prefill_capacity and own.prefill_capacity:
            replicas = finalist.size.prefill_replicas
            self._resize_prefill(
                bracket, scaled(replicas, known.prefill_capacity, own.prefill_capacity)
            )

    def _lowest_level(self, bracket: CandidateBracket) -> int:
        return 1

    def _at(self, bracket: CandidateBracket, level: int) -> tuple[Design, Load]:
        return bracket.design(level), self.load

    def _usd_per_hour(self, bracket: CandidateBracket, replicas: int) -> float:
        price = bracket.layout.offer.price
        assert price
        return price.total_usd_per_hour(
            (bracket.layout.tp, replicas + self.space.spare),
            (bracket.candidate.prefill_tp or 1, bracket.prefill_replicas),
        )

    def _score(self, bracket: CandidateBracket) -> float:
        return self._usd_per_hour(bracket, bracket.level)

    def _is_hopeless(self, bracket: CandidateBracket) -> bool:
        if not self._listed or bracket.passing is not None:
            return False
        is_large = bracket.level + bracket.prefill_replicas > _FEW_REPLICAS
        return is_large and self._score(bracket) > _HOPELESS_FACTOR * self._score(self._listed[0])

    def _failures_like(self, bracket: CandidateBracket, stage: str) -> list[_Failure]:
        """Returns one stage's failures of the candidates that differ only in batch limits."""
        return self._failures.setdefault((bracket.candidate.without_limits, stage), [])

    def _narrow(self, bracket: CandidateBracket) -> None:
        if bracket.prefill_replicas and bracket.passing is None:
            trial = self.load.screen(bracket.design(bracket.next_level))
            if self._grow_prefill(bracket, trial):
                return
            bracket.missed[bracket.next_level] = trial.missed
        super()._narrow(bracket)

    def _screen(self, bracket: CandidateBracket, level: int) -> list[str]:
        limits = bracket.candidate.limits
        failures = self._failures_like(bracket, "screen")
        if implied := _implied_misses(failures, level, limits):
            return implied
        missed = super()._screen(bracket, level)
        if not bracket.prefill_replicas and len(self.load.workload) >= _MIN_REQUESTS_TO_INFER:
            failures.append(_Failure(level, limits, missed))
        return missed

    def _confirm(self, bracket: CandidateBracket) -> None:
        level = bracket.level
        limits = bracket.candidate.limits
        failures = self._failures_like(bracket, "confirm")
        if bracket.prefill_replicas:
            self._confirm_disaggregated(bracket)
        elif implied := _implied_misses(failures, level, limits):
            bracket.missed[level] = implied
            bracket.floor = bracket.level = bracket.passing = level + 1
        else:
            super()._confirm(bracket)
            failures.append(_Failure(level, limits, bracket.missed[level]))

    def _confirm_disaggregated(self, bracket: CandidateBracket) -> None:
        """Grows the pool that causes a miss. Once it passes, each pool sheds what it can."""
        size = bracket.prefill_replicas
        trial = self._long_trial(bracket, bracket.level)
        if self._grow_prefill(bracket, trial):
            return
        if trial.missed:
            bracket.missed[bracket.level] = trial.missed
            bracket.refute()
            return

        def passes(prefill_replicas: int) -> bool:
            design = bracket.candidate.design.sized(bracket.level, prefill_replicas)
            if prefill_replicas == size:
                return True
            trial = (
                self.load.screen(design)
                if self.is_rough
                else self.load.confirm(design, record=False)
            )
            return not trial.missed

        if (smallest := first_passing(passes, 1, size, size) or size) < size:
            self._resize_prefill(bracket, smallest)
            bracket.missed = {}
        super()._confirm(bracket)

    def _standing(self, bracket: CandidateBracket) -> str:
        def size(replicas: int) -> str:
            gpus = (replicas + self.space.spare) * bracket.layout.tp
            gpus += bracket.prefill_replicas * bracket.candidate.prefill_tp
            pools = " in two pools" if bracket.prefill_replicas else ""
            return f"{plural(gpus, 'GPU')}{pools}, ${self._usd_per_hour(bracket, replicas):,.2f}/h"

        if bracket.proof:
            return f"meets the targets with {size(bracket.level)}"
        if missed := bracket.missed.get(bracket.level - 1):
            return f"misses {missed_text(missed)} with {size(bracket.level - 1)}"
        return f"needs at least {size(bracket.level)}"

    def _finalist(self, bracket: CandidateBracket) -> Finalist:
        """Adds the headroom, unless the requests all arrive at once."""
        finalist = super()._finalist(bracket)
        workload = self.load.workload
        if workload.concurrency:
            most = len(finalist.run.workload) / workload.concurrency
        elif workload.rate_per_s:  # A short run could pass at a rate that cannot last.
            fluid_per_s = bracket.candidate.capacity.rate_per_s * bracket.level
            most = fluid_per_s * OPTIMISM / workload.rate_per_s
        else:
            return finalist
        load = self.load.with_traffic(with_warm_up_of(self.load.traffic, finalist.run))
        headroom, limited_by = load.headroom(finalist.design, 1 + 0.5 / bracket.level, most)
        return replace(finalist, headroom=headroom, limited_by=limited_by)
