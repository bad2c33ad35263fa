"""A best-first search over candidates, which simulates only those that could still win.

Each candidate has one free integer, its level. A higher level meets the targets more easily but
scores worse: it is a replica count in `min_cost.py`, and a lighter load in `max_rate.py`. The
search brackets each candidate's lowest passing level, and always narrows the bracket whose lower
bound scores best.
"""

import heapq
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ...models.base.progress import Progress, with_progress
from ...models.base.settings import with_options
from ...models.serving.deployment import MAX_REPLICAS
from ...sim.serving.design import Design
from ..search import first_passing
from ..space.candidates import Candidate, Layout
from ..space.layouts import LayoutEnumerator
from ..space.search_space import SearchSpace
from ..trials.loads import Load
from ..trials.trial import SteadyTrial, Trial
from .finalists import Finalist
from .outlook import Size

OPTIMISM = 1.15  # The fluid model's capacity is raised by this factor before it prunes a design.
# A token budget below the measured range must be over twice as good to win. One replica in place of
# two is not enough, since the least gain in capacity can make that difference.
UNCHECKED_GAIN = 2.001
_NO_FLOOR = -(2**31)


@dataclass
class CandidateBracket:
    """What the search knows of the lowest level at which one candidate meets the targets."""

    layout: Layout
    candidate: Candidate
    levels: range  # It starts at the fluid model's bound, and its step is the first stride.
    level: int  # This is the lowest level that is not known to fail.
    prefill_replicas: int = 0  # This is the size of a disaggregated candidate's prefill pool.
    passing: int | None = None  # This is the lowest level that has passed screening.
    proof: Trial | None = None  # This trial confirmed `level`, and so closed the bracket.
    missed: dict[int, list[str]] = field(default_factory=dict)  # The targets missed, by level.
    floor: int = _NO_FLOOR  # Confirmation has failed below this level.
    screened: int | None = None  # Screening alone would have chosen this level.
    stride: int = 1  # The level moves up by this much if confirmation fails again.
    long_trials: dict[tuple[int, int], Trial] = field(default_factory=dict)
    """The latest long trial that passed, under its level and the size of its prefill pool."""

    @property
    def next_level(self) -> int:
        """The level to screen next. It strides upwards until one passes, and then bisects."""
        if self.passing is not None:
            return (self.level + self.passing) // 2
        stride = max(self.levels.step, (self.level - self.levels.start) // 3)
        return min(self.level + stride, self.levels.stop) - 1

    @property
    def is_exhausted(self) -> bool:
        """Whether it has failed at every level that is allowed."""
        return self.level >= self.levels.stop

    @property
    def prefill_room(self) -> int:
        """The number of decode replicas whose GPUs the prefill pool takes."""
        return math.ceil(self.prefill_replicas * self.candidate.prefill_tp / self.layout.tp)

    def refute(self) -> None:
        """Moves up from a level that failed confirmation.

        Each further failure lengthens the stride, in case screening was far too optimistic. It
        grows slowly, since a trial that fails ends early and one that passes does not.
        """
        self.floor = self.level + 1
        self.level = min(self.level + self.stride, max(self.levels.stop - 1, self.floor))
        self.passing = self.level
        self.stride += max(self.stride // 2, 1)

    def design(self, replicas: int) -> Design:
        """Returns the candidate with this many replicas beside its prefill pool."""
        return self.candidate.design.sized(replicas, self.prefill_replicas)


@dataclass
class BestFirstSearch(ABC):
    """Finds the best few candidates. A subclass says what a level and a score are.

    A failing trial ends early, so a losing candidate costs little. Levels are screened on a short
    run, and only a candidate that would make the list is confirmed on a long one.
    """

    load: Load
    space: SearchSpace
    is_rough: bool = False
    """Whether screening decides, which is quicker and errs by a few percent of the load."""
    standings: dict[tuple[str, int], tuple[float, str]] = field(default_factory=dict)
    """For each GPU type and TP, the bound on its best candidate's score, and that in words."""
    best_checked: str = ""
    """If a design with an unchecked token budget won, what is known of the best other one."""
    _listed: list[CandidateBracket] = field(default_factory=list)
    _screening_lead: int = 0  # Screening overrated the first option's likely rate by these levels.

    def run(self, layouts: Sequence[Layout], top: int, progress: Progress) -> list[Finalist]:
        """Returns the best `top` designs, spread over the GPU types, with the best first.

        If all the others are disaggregated, the last is the best that is not, for comparison.
        """
        per_gpu = math.ceil(top / max(1, len({layout.offer.device.id for layout in layouts})))
        everything = sorted(
            (self._bracket(layout, each) for layout in layouts for each in layout.candidates),
            key=lambda bracket: bracket.candidate.complexity,
        )
        dominated = [bracket for bracket in everything if bracket.candidate.is_dominated]
        brackets = [bracket for bracket in everything if not bracket.candidate.is_dominated]
        checked = [bracket for bracket in brackets if not bracket.candidate.is_unchecked]
        listed = self._listed

        def adds_variety(bracket: CandidateBracket) -> bool:
            tps = [each.layout.tp for each in listed if each.layout.offer is bracket.layout.offer]
            return len(tps) < per_gpu and bracket.layout.tp not in tps

        while len(listed) < top:
            progress("Searching", len(listed) / top)
            best = None
            if len(listed) == top - 1 > 0 and all(each.prefill_replicas for each in listed):
                best = self._best([each for each in brackets if not each.prefill_replicas])
            if not (best := best or self._best(list(filter(adds_variety, brackets)))):
                break
            if not listed and not best.candidate.is_unchecked:
                brackets = checked
            listed.append(self._simplest(best, dominated + brackets))
        for bracket in sorted(brackets, key=self._score):
            standing = self._score(bracket), self._standing(bracket)
            self.standings.setdefault(bracket.layout.key, standing)
        if any(bracket.candidate.is_unchecked for bracket in listed):
            self.best_checked = "no layout meets the targets"
            if left := [bracket for bracket in checked if not bracket.is_exhausted]:
                best = min(left, key=self._score)
                self.best_checked = (
                    f"the best is {best.layout.offer.device.id}, which {self._standing(best)}"
                )
        # Of two that score alike, the simpler comes first, and then the one with more headroom.
        ranked = [
            (self._score(bracket), bracket.candidate.complexity, self._finalist(bracket))
            for bracket in with_progress(listed, "Confirming", progress)
        ]
        ranked.sort(key=lambda entry: (*entry[:2], -(entry[2].headroom or 0)))
        return [finalist for *_, finalist in ranked]

    def best_size(self, layouts: Sequence[Layout]) -> Size | None:
        """Returns only the size of the best design, or None if none meets the targets."""
        best = self._best([self._bracket(own, each) for own in layouts for each in own.candidates])
        return self._size(best) if best else None

    def middle_size(
        self, finalist: Finalist, at_middle: LayoutEnumerator, is_rough: bool
    ) -> Size | None:
        """Searches a finalist's batch limits and size again, as a plan for the middle would.

        A rough search starts near the finalist's size, and only screens.
        """
        chance = self.load.scenario.chance
        size = finalist.size
        is_smallest = size.replicas == self.space.spare + 1 and size.prefill_replicas <= 1
        if chance == 0.5 or (chance > 0.5 and is_smallest and not size.rate_per_s):
            return size
        search = type(self)(self.load, self.space, is_rough)
        candidates = at_middle.retuned(finalist.layout, finalist.candidate)
        brackets = [search._bracket(finalist.layout, each) for each in candidates]
        for bracket in brackets:
            if is_rough and not bracket.is_exhausted:
                search._start_near(bracket, finalist)
                bracket.level = bracket.passing = min(bracket.level, bracket.levels.stop - 1)
        best = search._best(brackets)
        if best and size.rate_per_s:  # All options are screened on one sample, so they err alike.
            if is_rough:
                best.level += self._screening_lead
            elif best.screened is not None:
                self._screening_lead = best.level - best.screened
        found = search._size(best) if best else None
        if chance < 0.5:
            return found
        # Sampling error must not make quicker steps look worse.
        return min(size, found or size, key=lambda each: (-(each.rate_per_s or 0), each.gpus))

    def max_replicas(self, layout: Layout) -> int:
        """Returns how many replicas of a layout may run, not counting spares."""
        gpus = min(self.space.gpus or 2**30, layout.offer.available_gpus or 2**30)
        return min(MAX_REPLICAS, gpus // layout.tp) - self.space.spare

    def _best(self, brackets: list[CandidateBracket]) -> CandidateBracket | None:
        """Narrows the most promising bracket until one that is confirmed leads all the others."""
        queue = sorted((self._priority(bracket), place) for place, bracket in enumerate(brackets))
        while queue:
            _, place = heapq.heappop(queue)
            bracket = brackets[place]
            if bracket.proof:
                return bracket
            if not (bracket.is_exhausted or self._is_hopeless(bracket)):
                self._shorten_stride(bracket, [each for each in brackets if each.proof])
                self._narrow(bracket)
                heapq.heappush(queue, (self._priority(bracket), place))
        return None

    def _shorten_stride(self, bracket: CandidateBracket, proven: list[CandidateBracket]) -> None:
        """Takes a refuted bracket back to the easiest level at which it would still lead."""
        to_beat = min(map(self._priority, proven), default=math.inf)
        while _NO_FLOOR < bracket.floor < bracket.level and self._handicapped(bracket) >= to_beat:
            bracket.level = bracket.passing = bracket.level - 1

    def _priority(self, bracket: CandidateBracket) -> float:
        """Returns the best handicapped score still possible, which a stride may have skipped."""
        is_refuted = not bracket.proof and bracket.floor > _NO_FLOOR
        return self._handicapped(replace(bracket, level=bracket.floor) if is_refuted else bracket)

    def _handicapped(self, bracket: CandidateBracket) -> float:
        """Returns the score, handicapped for first place if no measurement covers the design."""
        score = self._score(bracket)
        if self._listed or not bracket.candidate.is_unchecked:
            return score
        return max(score * UNCHECKED_GAIN, score / UNCHECKED_GAIN)  # A score may be negative.

    def _simplest(self, best: CandidateBracket, others: list[CandidateBracket]) -> CandidateBracket:
        """Returns the candidate of the same layout that does as well with the fewest changes."""

        def changes(bracket: CandidateBracket) -> tuple[tuple[int, int], bool]:
            return bracket.candidate.complexity, bracket.candidate.is_paced

        for other in sorted(others, key=changes):
            if changes(other) >= changes(best):
                break
            if (
                other.layout is best.layout
                and other.candidate.prefill_tp == best.candidate.prefill_tp
                and other.candidate.is_unchecked <= best.candidate.is_unchecked
                and other.levels.start <= best.level < other.levels.stop
            ):
                simpler = replace(
                    best,
                    candidate=other.candidate,
                    floor=best.level,
                    proof=None,
                    missed={best.level - 1: best.missed.get(best.level - 1, [])},
                    long_trials={},
                )
                if self._passes_screening(simpler, best.level):
                    self._confirm(simpler)
                    if simpler.proof and self._score(simpler) <= self._score(best):
                        return simpler
        return best

    def _narrow(self, bracket: CandidateBracket) -> None:
        """Screens one more level, or confirms the bracket if screening has closed it."""
        if bracket.passing == bracket.level:
            if bracket.screened is None:
                bracket.screened = bracket.level
            self._confirm(bracket)
        elif self._passes_screening(bracket, level := bracket.next_level):
            bracket.passing = level
        else:
            bracket.level = level + 1

    def _passes_screening(self, bracket: CandidateBracket, level: int) -> bool:
        if level not in bracket.missed:
            bracket.missed[level] = self._screen(bracket, level)
        return not bracket.missed[level]

    def _screen(self, bracket: CandidateBracket, level: int) -> list[str]:
        """Returns the targets that a short trial at this level misses."""
        if self._is_screening_final:
            return self._long_trial(bracket, level).missed
        design, load = self._at(bracket, level)
        return load.screen(design).missed

    def _long_trial(self, bracket: CandidateBracket, level: int) -> Trial:
        """Runs the deciding trial at a level, unless it has just passed there."""
        key = level, bracket.prefill_replicas
        trials = bracket.long_trials
        if key not in trials:
            design, load = self._at(bracket, level)
            trial = self._decide(design, load)
            if trial.missed:
                return trial
            trials.clear()
            trials[key] = trial
        return trials[key]

    @property
    def _is_screening_final(self) -> bool:
        return self.is_rough or self.load.is_screened_whole

    def _decide(self, design: Design, load: Load) -> Trial:
        if self.is_rough:
            return load.screen(design)
        return load.confirm(design, retry=not self._listed)

    def _confirm(self, bracket: CandidateBracket) -> None:
        """Confirms the bracket at its level or a lower one. If that fails, its level moves up."""

        def passes(level: int) -> bool:
            if self._is_screening_final and not self._passes_screening(bracket, level):
                return False
            bracket.missed[level] = self._long_trial(bracket, level).missed
            return not bracket.missed[level]

        lowest = max(self._lowest_level(bracket), bracket.floor)
        if (level := first_passing(passes, lowest, bracket.level, bracket.level)) is not None:
            bracket.level = level
            bracket.proof = self._long_trial(bracket, level)
        else:
            bracket.refute()

    def _finalist(self, bracket: CandidateBracket) -> Finalist:
        """Returns the confirmed design, with the scenario that reproduces its trial."""
        assert bracket.proof
        design, _ = self._at(bracket, bracket.level)
        deployment = with_options(
            bracket.candidate.deployment,
            replicas=design.replicas + self.space.spare,
            prefill_replicas=bracket.prefill_replicas,
        )
        price = bracket.layout.offer.price
        scenario = replace(self.load.scenario, deployment=deployment, price=price)
        if isinstance(bracket.proof, SteadyTrial):
            scenario = replace(scenario, traffic=bracket.proof.traffic)
        size = self._size(bracket)
        return Finalist(
            scenario, bracket.layout, bracket.candidate, design, size, bracket.proof.run
        )

    def _size(self, bracket: CandidateBracket) -> Size:
        replicas = self._at(bracket, bracket.level)[0].replicas + self.space.spare
        pools = [(bracket.layout.tp, replicas)]
        if bracket.prefill_replicas:
            pools.append((bracket.candidate.prefill_tp, bracket.prefill_replicas))
        price = bracket.layout.offer.price
        usd_per_hour = price.total_usd_per_hour(*pools) if price else None
        gpus = sum(map(math.prod, pools))
        limits = bracket.candidate.limits
        return Size(replicas, bracket.prefill_replicas, gpus, usd_per_hour, None, limits)

    def _is_hopeless(self, bracket: CandidateBracket) -> bool:
        """Whether it is so far behind the winner that it is not worth finding out how far."""
        return False

    @abstractmethod
    def _bracket(self, layout: Layout, candidate: Candidate) -> CandidateBracket:
        """Opens a candidate's bracket at the bound that the fluid model gives."""

    @abstractmethod
    def _start_near(self, bracket: CandidateBracket, finalist: Finalist) -> None:
        """Guesses a level from a finalist's, by the ratio of their fluid capacities."""

    @abstractmethod
    def _lowest_level(self, bracket: CandidateBracket) -> int:
        """Returns the lowest level that a simulation may confirm, whatever the fluid model says."""

    @abstractmethod
    def _score(self, bracket: CandidateBracket) -> float:
        """Returns the score at the bracket's present level. Lower is better."""

    @abstractmethod
    def _at(self, bracket: CandidateBracket, level: int) -> tuple[Design, Load]:
        """Returns the design and the load that a level stands for."""

    @abstractmethod
    def _standing(self, bracket: CandidateBracket) -> str:
        """Says what is known of a candidate, as a phrase that follows its GPU's name."""
