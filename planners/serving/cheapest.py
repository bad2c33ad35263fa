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
from .options import Finalist
from .trials import Failure, waits_for_prefill

_FEWEST_TO_INFER = 3000  # requests; with fewer, chance decides a tail as much as the limits do
_MOST_OVERSIZING = 50  # times the replicas that even traffic would need, where a search gives up
_FAR = 3  # times the winner's cost, where the search for a runner-up gives up
_FEW_REPLICAS = 8  # are always tried


class Cheapest(BestFirstSearch):
    """A rung is a number of running replicas, and the score is dollars an hour.

    With the pools apart the rung counts the decoders, and a miss grows the pool that caused it.
    """

    @cached_property
    def _failures(self) -> dict[tuple[Deployment, str], list[Failure]]:
        return defaultdict(list)

    def _usd_per_hour(self, climb: CandidateBracket, replicas: int) -> float:
        price = climb.layout.price
        assert price is not None
        prefill = (climb.candidate.prefill_tp or 1, climb.prefill_replicas)
        return price.total_usd_per_hour((climb.layout.tp, replicas + self._spare), prefill)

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

    def _climb(self, layout: Layout, candidate: Candidate) -> CandidateBracket:
        fewest, prefill = self._fewest(candidate.capacity), candidate.prefill_capacity
        climb = CandidateBracket(layout, candidate, range(fewest, 0, max(1, fewest // 8)), fewest)
        self._set_prefill(climb, self._fewest(prefill) if prefill else 0)
        return climb

    def _set_prefill(self, climb: CandidateBracket, replicas: int) -> None:
        climb.prefill_replicas, rungs = replicas, climb.rungs
        most = self.most_replicas(climb.layout) - climb.prefill_room
        climb.rungs = range(rungs.start, most + 1, rungs.step)

    def _lowest(self, climb: CandidateBracket) -> int:
        return 1

    def _score(self, climb: CandidateBracket) -> float:
        return self._usd_per_hour(climb, climb.rung)

    def _is_far(self, climb: CandidateBracket, winner: CandidateBracket) -> bool:
        is_large = climb.passing is None and climb.rung + climb.prefill_replicas > _FEW_REPLICAS
        return is_large and self._score(climb) > _FAR * self._score(winner)

    def _grow_prefill(self, climb: CandidateBracket, trial: Trial) -> bool:
        """Enlarges the prefill pool if it caused this trial's miss, and says whether it did."""
        if not trial.missed or "tpot" in trial.missed or not waits_for_prefill(trial.run):
            return False
        self._set_prefill(climb, climb.prefill_replicas + climb.prefill_replicas // 8 + 1)
        return True

    def _advance(self, climb: CandidateBracket) -> None:
        if climb.prefill_replicas and climb.passing is None:
            trial = self._load.screen(climb.design(climb.next_trial))
            if self._grow_prefill(climb, trial):
                return
            climb.missed[climb.next_trial] = trial.missed
        super()._advance(climb)

    def _settle(self, climb: CandidateBracket) -> None:
        if climb.prefill_replicas:
            self._settle_apart(climb)
            return
        limits, rung = climb.candidate.design.costs.server.limits, climb.rung
        failures = self._failures[climb.candidate.family, "confirmed"]
        if known := next(filter(None, (f.implies(rung, limits) for f in failures)), None):
            climb.missed[rung], climb.unconfirmed = known, rung
            climb.rung = climb.passing = rung + 1
            return
        super()._settle(climb)
        if not climb.settled:
            failures.append(Failure(rung, limits, climb.missed[rung]))

    def _settle_apart(self, climb: CandidateBracket) -> None:
        """A miss grows the pool that caused it. Once it passes, each pool sheds what it can."""
        count = climb.prefill_replicas
        trial = self._confirm(climb, climb.rung)
        if self._grow_prefill(climb, trial):
            return

        def passes(replicas: int) -> bool:
            design = climb.design(1).sized(climb.rung, replicas)
            return replicas == count or not self._load.confirm(design, record=False).missed

        if not trial.missed and (fewest := first_passing(passes, 1, count, count) or count) < count:
            self._set_prefill(climb, fewest)
            climb.missed = {}
        climb.screened = None
        super()._settle(climb)

    def _at(self, climb: CandidateBracket, rung: int) -> tuple[Design, Load]:
        return climb.design(rung), self._load

    def _screen(self, climb: CandidateBracket, rung: int) -> list[str]:
        if climb.prefill_replicas:
            return super()._screen(climb, rung)
        limits = climb.candidate.design.costs.server.limits
        failures = self._failures[climb.candidate.family, "screened"]
        if known := next(filter(None, (f.implies(rung, limits) for f in failures)), None):
            return known
        missed = super()._screen(climb, rung)
        if missed and len(self._load.workload) >= _FEWEST_TO_INFER:
            failures.append(Failure(rung, limits, missed))
        return missed

    def _size(self, climb: CandidateBracket, replicas: int) -> str:
        gpus = (replicas + self._spare) * climb.layout.tp
        gpus += climb.prefill_replicas * climb.candidate.prefill_tp
        apart = " in two pools" * bool(climb.prefill_replicas)
        return (
            f"{gpus:,} GPU{'s' * (gpus > 1)}{apart}, ${self._usd_per_hour(climb, replicas):,.2f}/h"
        )

    def _standing(self, climb: CandidateBracket) -> str:
        if climb.settled:
            return f"meets the targets with {self._size(climb, climb.rung)}"
        if missed := climb.missed.get(climb.rung - 1):
            return f"misses {missed_text(missed)} with {self._size(climb, climb.rung - 1)}"
        return f"needs at least {self._size(climb, climb.rung)}"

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

    def _finalist(self, climb: CandidateBracket) -> Finalist:
        assert climb.proof is not None
        design, replicas, workload = climb.design(climb.rung), climb.rung, self._load.workload
        finalist = Finalist(self._scenario(climb, replicas), design, climb.proof.run, None, [])
        if workload.concurrency:
            most = len(climb.proof.run.workload) / workload.concurrency
        elif workload.rate_per_s:  # a short run could pass at a rate that cannot last
            most = climb.candidate.capacity.rate_per_s * replicas * OPTIMISM / workload.rate_per_s
        else:
            return finalist
        load = self._load.warmed_like(climb.proof.run)
        found, limited_by = load.headroom(design, 1 + 0.5 / replicas, most)
        return replace(finalist, headroom=found, limited_by=limited_by)
