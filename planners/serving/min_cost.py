"""The least cost at which a given load meets its targets."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

from ...models.base.progress import Progress
from ...models.scenarios.serving import missed_text
from ...models.serving.deployment import Deployment
from ...sim.serving.design import Design, make_design
from ..search import first_passing
from ..space.fluid import Capacity
from ..space.layouts import Candidate, Layout
from .best_first import OPTIMISM, BestFirstSearch, CandidateBracket
from .loads import Load, Trial
from .results import Finalist
from .trials import Failure, waits_for_prefill

_FEWEST_TO_INFER = 3000  # requests; with fewer, chance decides a tail as much as the limits do
_MOST_OVERSIZING = 50  # times the replicas that even traffic would need, where a search gives up
_FAR = 3  # times the winner's cost, where the search for a runner-up gives up
_FEW_REPLICAS = 8  # are always tried


class MinCostSearch(BestFirstSearch):
    """A rung is a number of running replicas, and the score is dollars an hour.

    With the pools apart the rung counts the decoders, and a miss grows the pool that caused it.
    """

    @cached_property
    def _failures(self) -> dict[tuple[Deployment, str], list[Failure]]:
        return defaultdict(list)

    def _usd_per_hour(self, bracket: CandidateBracket, replicas: int) -> float:
        price = bracket.layout.price
        assert price is not None
        prefill = (bracket.candidate.prefill_tp or 1, bracket.prefill_replicas)
        return price.total_usd_per_hour((bracket.layout.tp, replicas + self._spare), prefill)

    def _even_replicas(self, capacity: Capacity) -> float:
        """What perfectly even traffic would need. A trace that ends may leave work for its end."""
        workload, targets = self._load.workload, self._targets
        if workload.concurrency:
            return workload.concurrency / capacity.decodes
        if rate_per_s := self._load.traffic.rate:
            return rate_per_s * targets.percentile / 100 / capacity.rate_per_s
        span_s = (
            workload.arrival_s[-1]
            + (targets.ttft or 0)
            + (targets.tpot or 1) * workload.output_tokens.mean()
        )
        return float(len(workload) * targets.percentile / 100 / span_s / capacity.rate_per_s)

    def most_replicas(self, layout: Layout) -> int:
        even = min(self._even_replicas(c.capacity) for c in layout.aggregated or layout.candidates)
        return min(super().most_replicas(layout), math.ceil(_MOST_OVERSIZING * max(even, 4)))

    def _fewest(self, capacity: Capacity) -> int:
        """Clients that wait in a queue slow their own sending, so one replica may serve them."""
        if self._load.traffic.concurrency:
            return 1
        return math.ceil(self._even_replicas(capacity) / OPTIMISM)

    def _bracket(self, layout: Layout, candidate: Candidate) -> CandidateBracket:
        fewest, prefill = self._fewest(candidate.capacity), candidate.prefill_capacity
        bracket = CandidateBracket(layout, candidate, range(fewest, 0, max(1, fewest // 8)), fewest)
        self._set_prefill(bracket, self._fewest(prefill) if prefill else 0)
        return bracket

    def _set_prefill(self, bracket: CandidateBracket, replicas: int) -> None:
        bracket.prefill_replicas, rungs = replicas, bracket.rungs
        most = self.most_replicas(bracket.layout) - bracket.prefill_room
        bracket.rungs = range(rungs.start, most + 1, rungs.step)

    def _lowest(self, bracket: CandidateBracket) -> int:
        return 1

    def _score(self, bracket: CandidateBracket) -> float:
        return self._usd_per_hour(bracket, bracket.rung)

    def _is_far(self, bracket: CandidateBracket, winner: CandidateBracket) -> bool:
        is_large = (
            bracket.passing is None and bracket.rung + bracket.prefill_replicas > _FEW_REPLICAS
        )
        return is_large and self._score(bracket) > _FAR * self._score(winner)

    def _grow_prefill(self, bracket: CandidateBracket, trial: Trial) -> bool:
        """Enlarges the prefill pool if it caused this trial's miss, and says whether it did."""
        if not trial.missed or "tpot" in trial.missed or not waits_for_prefill(trial.run):
            return False
        self._set_prefill(bracket, bracket.prefill_replicas + bracket.prefill_replicas // 8 + 1)
        return True

    def _advance(self, bracket: CandidateBracket) -> None:
        if bracket.prefill_replicas and bracket.passing is None:
            trial = self._load.screen(bracket.design(bracket.next_trial))
            if self._grow_prefill(bracket, trial):
                return
            bracket.missed[bracket.next_trial] = trial.missed
        super()._advance(bracket)

    def _settle(self, bracket: CandidateBracket) -> None:
        if bracket.prefill_replicas:
            self._settle_apart(bracket)
            return
        limits, rung = bracket.candidate.design.costs.server.limits, bracket.rung
        failures = self._failures[bracket.candidate.family, "confirmed"]
        if known := next(filter(None, (f.implies(rung, limits) for f in failures)), None):
            bracket.missed[rung], bracket.unconfirmed = known, rung
            bracket.rung = bracket.passing = rung + 1
            return
        super()._settle(bracket)
        if not bracket.settled:
            failures.append(Failure(rung, limits, bracket.missed[rung]))

    def _settle_apart(self, bracket: CandidateBracket) -> None:
        """A miss grows the pool that caused it. Once it passes, each pool sheds what it can."""
        count = bracket.prefill_replicas
        trial = self._confirm(bracket, bracket.rung)
        if self._grow_prefill(bracket, trial):
            return

        def passes(replicas: int) -> bool:
            design = bracket.design(1).sized(bracket.rung, replicas)
            return replicas == count or not self._load.confirm(design, record=False).missed

        if not trial.missed and (fewest := first_passing(passes, 1, count, count) or count) < count:
            self._set_prefill(bracket, fewest)
            bracket.missed = {}
        bracket.screened = None
        super()._settle(bracket)

    def _at(self, bracket: CandidateBracket, rung: int) -> tuple[Design, Load]:
        return bracket.design(rung), self._load

    def _screen(self, bracket: CandidateBracket, rung: int) -> list[str]:
        if bracket.prefill_replicas:
            return super()._screen(bracket, rung)
        limits = bracket.candidate.design.costs.server.limits
        failures = self._failures[bracket.candidate.family, "screened"]
        if known := next(filter(None, (f.implies(rung, limits) for f in failures)), None):
            return known
        missed = super()._screen(bracket, rung)
        if missed and len(self._load.workload) >= _FEWEST_TO_INFER:
            failures.append(Failure(rung, limits, missed))
        return missed

    def _size(self, bracket: CandidateBracket, replicas: int) -> str:
        gpus = (replicas + self._spare) * bracket.layout.tp
        gpus += bracket.prefill_replicas * bracket.candidate.prefill_tp
        apart = " in two pools" * bool(bracket.prefill_replicas)
        return f"{gpus:,} GPU{'s' * (gpus > 1)}{apart}, ${self._usd_per_hour(bracket, replicas):,.2f}/h"

    def _standing(self, bracket: CandidateBracket) -> str:
        if bracket.settled:
            return f"meets the targets with {self._size(bracket, bracket.rung)}"
        if missed := bracket.missed.get(bracket.rung - 1):
            return f"misses {missed_text(missed)} with {self._size(bracket, bracket.rung - 1)}"
        return f"needs at least {self._size(bracket, bracket.rung)}"

    def run(self, layouts: Sequence[Layout], top: int, progress: Progress) -> list[Finalist]:
        """The winner of a cautious search also says what the middle estimate would need."""
        finalists = super().run(layouts, top, progress)
        if not finalists or not finalists[0].scenario.cautious:
            return finalists
        best, *others = finalists
        slow = best.design
        design = make_design(best.scenario.deployment, slow.costs.server, self._calibration)

        def fewest(sized: Callable[[int], Design], most: int) -> int:
            def search(passes: Callable[[Design], bool], guess: int) -> int:
                return (
                    first_passing(lambda n: n == most or passes(sized(n)), 1, most, guess) or most
                )

            load = self._load
            found = search(
                lambda own: not load.screen(own).missed, round(most / slow.costs.slowdown)
            )
            if load.is_screened_whole:
                return found
            return search(lambda own: not load.confirm(own, record=False).missed, found)

        replicas, prefill = fewest(design.sized, slow.replicas), None
        if slow.prefill:
            prefill = fewest(partial(design.sized, replicas), slow.prefill.replicas)
        best = replace(
            best, middle_replicas=replicas + self._spare, middle_prefill_replicas=prefill
        )
        return [best, *others]

    def _finalist(self, bracket: CandidateBracket) -> Finalist:
        assert bracket.proof is not None
        design, replicas, workload = bracket.design(bracket.rung), bracket.rung, self._load.workload
        finalist = Finalist(self._scenario(bracket, replicas), design, bracket.proof.run, None, [])
        if workload.concurrency:
            most = len(bracket.proof.run.workload) / workload.concurrency
        elif workload.rate_per_s:  # a short run could pass at a rate that cannot last
            most = bracket.candidate.capacity.rate_per_s * replicas * OPTIMISM / workload.rate_per_s
        else:
            return finalist
        load = self._load.warmed_like(bracket.proof.run)
        found, limited_by = load.headroom(design, 1 + 0.5 / replicas, most)
        return replace(finalist, headroom=found, limited_by=limited_by)
