"""Confirms the screen's candidates, best first, and simulates only those that could still win.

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

import numpy as np

from ...models.base.progress import Progress
from ...models.base.settings import with_options
from ...sim.serving.cluster import simulate
from ...sim.serving.design import Design
from ..screen.screening import Screened, too_slow
from ..search import first_passing
from ..space.candidates import Candidate
from ..space.replicas import PricedReplica
from ..space.search_space import Layout, SearchSpace, pools_usd_per_hour
from ..trials.loads import Load
from ..trials.trial import SteadyTrial, Trial
from .brackets import NO_FLOOR, CandidateBracket, Size
from .finalists import Finalist

# The screen's capacity is raised by this factor before it rules a design out. It already errs on
# the high side: `benchmarks/screen.py` measures by how much.
OPTIMISM = 1.05
# A token budget below the measured range must be over twice as good to win. One replica in place of
# two is not enough, since the least gain in capacity can make that difference.
UNCHECKED_GAIN = 2.001
_NEARLY_TOO_SLOW = 0.85  # of a target. A simulation of an idle replica may find more than it.


@dataclass
class BestFirstSearch(ABC):
    """Finds the best few candidates. A subclass says what a level and a score are.

    A failing trial ends early, so a losing candidate costs little. Levels are tried on a short run,
    and only a candidate that would make the list is confirmed on a long one.
    """

    load: Load
    space: SearchSpace
    screened: Screened
    retries: bool = True
    """Whether a design that could come first, but passes marginally, gets a longer trial."""
    best_checked: str = ""
    """If a design with an unchecked token budget won, what is known of the best other one."""
    _records: bool = False  # Only a design that is to be reported needs its steps logged.
    _brackets: list[CandidateBracket] = field(default_factory=list)
    _listed: list[CandidateBracket] = field(default_factory=list)

    def run(self, top: int, progress: Progress) -> list[CandidateBracket]:
        """Returns the best `top` designs, spread over the GPU types, with the best first.

        If all the others are disaggregated, the last is the best that is not, for comparison.
        """
        self._records = True
        candidates = self.screened.candidates
        per_gpu = math.ceil(top / max(1, len({each.layout.offer.name for each in candidates})))
        everything = self._opened(candidates)
        brackets = [bracket for bracket in everything if not bracket.candidate.is_dominated]
        checked = [bracket for bracket in brackets if not bracket.candidate.is_unchecked]
        listed = self._listed

        def adds_variety(bracket: CandidateBracket) -> bool:
            offer, parallel, _ = bracket.candidate.layout
            shown = [own for own in (b.candidate.layout for b in listed) if own.offer is offer]
            return len(shown) < per_gpu and all(parallel != own.parallel for own in shown)

        while len(listed) < top:
            progress("Searching", len(listed) / top)
            best = None
            if len(listed) == top - 1 > 0 and all(each.prefill_replicas for each in listed):
                best = self._best([each for each in brackets if not each.prefill_replicas])
            if not (best := best or self._best(list(filter(adds_variety, brackets)))):
                break
            simplest = self._simplest(best, everything)
            if not self._confirm_whole(simplest):
                best.proof, best.level = None, max(best.level, best.levels.stop)
                continue
            if not listed and not best.candidate.is_unchecked:
                brackets = checked
            listed.append(simplest)
        self._brackets = brackets
        if any(bracket.candidate.is_unchecked for bracket in listed):
            self.best_checked = "no layout meets the targets"
            if left := [bracket for bracket in checked if not bracket.is_exhausted]:
                best = min(left, key=self.score)
                gpu = best.candidate.layout.offer.device.id
                self.best_checked = f"the best is {gpu}, which {self._standing(best)}"
        return listed

    def best_size(self, candidates: Sequence[Candidate], under: float = math.inf) -> Size | None:
        """Returns only the size of the best design, if one has a score under `under`."""
        best = self._best(self._opened(candidates), under)
        return self._size(best) if best else None

    def standings(self) -> list[tuple[Layout, str]]:
        """Says of each layout what is known of its best candidate, with the best layout first.

        A candidate that could still meet the targets is better than any that cannot.
        """
        self._check_leaders()

        def rank(bracket: CandidateBracket) -> tuple[bool, bool, float]:
            if bracket.fault:  # One pool is quicker when idle than two, between which caches move.
                pools = bracket.candidate.pools
                return True, len(pools) > 1, max(pool.slowness for pool in pools)
            return False, bracket.is_exhausted, self.score(bracket)

        best: dict[object, CandidateBracket] = {}
        for bracket in sorted(self._brackets, key=rank):
            best.setdefault(bracket.candidate.layout.key, bracket)
        return [(b.candidate.layout, b.fault or self._standing(b)) for b in best.values()]

    def _check_leaders(self) -> None:
        """Makes sure that no GPU type is led by a candidate that is too slow even when idle."""
        too_slow_pools: dict[PricedReplica, str] = {}
        led = set()
        for bracket in sorted(self._brackets, key=self.score):
            slowest = max(bracket.candidate.pools, key=lambda pool: pool.slowness)
            if (name := bracket.candidate.layout.offer.name) in led:
                continue
            if bracket.fault is None and slowest.slowness > _NEARLY_TOO_SLOW:
                bracket.fault = too_slow_pools.get(slowest.replica) or self.fault(bracket.candidate)
            if not bracket.fault:
                led.add(name)
            elif not bracket.candidate.main.is_paced:
                too_slow_pools[slowest.replica] = bracket.fault

    def unloaded_s(self, candidate: Candidate) -> dict[str, float]:
        """Simulates the tail requests on an idle replica, which bounds the latencies from below."""
        requests = self.screened.demand.tail_requests
        latencies_s = simulate(candidate.design, requests, record=False).latencies_s
        return {
            name: float(np.nan_to_num(latencies_s[name][int(name == "tpot")]))
            for name in self.load.targets.limits_s()
        }

    def _opened(self, candidates: Sequence[Candidate]) -> list[CandidateBracket]:
        """Opens the brackets, in the order that settles ties: the simplest, then the roomiest."""
        ordered = sorted(candidates, key=lambda each: each.preference)
        return [bracket for candidate in ordered for bracket in self._open(candidate)]

    def _best(
        self, brackets: list[CandidateBracket], under: float = math.inf
    ) -> CandidateBracket | None:
        """Narrows the most promising bracket until one that is confirmed leads all the others."""
        queue = sorted((self._priority(bracket), place) for place, bracket in enumerate(brackets))
        proven = [bracket for bracket in brackets if bracket.proof]
        while queue:
            _, place = heapq.heappop(queue)
            bracket = brackets[place]
            if bracket.proof:
                return bracket if self.score(bracket) < under else None
            if bracket.is_exhausted or self._is_hopeless(bracket) or self._bound(bracket) >= under:
                continue
            if self._learn_from_others(bracket):
                pass
            elif bracket.fault is None:
                bracket.fault = self.fault(bracket.candidate)
            else:
                self._shorten_stride(bracket, proven)
                self._narrow(bracket)
                proven += [bracket] * bool(bracket.proof)
            heapq.heappush(queue, (self._priority(bracket), place))
        return None

    def fault(self, candidate: Candidate) -> str:
        """Says why no number of replicas would do, or returns ""."""
        if candidate.fault:
            return candidate.fault
        return too_slow(self.unloaded_s(candidate), self.load.targets.limits_s())

    def _shorten_stride(self, bracket: CandidateBracket, proven: list[CandidateBracket]) -> None:
        """Takes a refuted bracket back to the easiest level at which it would still lead."""
        to_beat = min(map(self._priority, proven), default=math.inf)
        while (
            NO_FLOOR < bracket.floor < bracket.level
            and self._handicapped(bracket, self.score(bracket)) >= to_beat
        ):
            bracket.level = bracket.passing = bracket.level - 1

    def _priority(self, bracket: CandidateBracket) -> float:
        return self._handicapped(bracket, self._bound(bracket))

    def _bound(self, bracket: CandidateBracket) -> float:
        """Returns the best score still possible, which a stride may have skipped."""
        is_refuted = not bracket.proof and bracket.floor > NO_FLOOR
        return self.score(replace(bracket, level=bracket.floor) if is_refuted else bracket)

    def _handicapped(self, bracket: CandidateBracket, score: float) -> float:
        """Returns the score, handicapped for first place if no measurement covers the design."""
        if self._listed or not bracket.candidate.is_unchecked:
            return score
        return max(score * UNCHECKED_GAIN, score / UNCHECKED_GAIN)  # A score may be negative.

    def _simplest(self, best: CandidateBracket, others: list[CandidateBracket]) -> CandidateBracket:
        """Returns the candidate of the same layout that does as well with the fewest changes."""

        def changes(bracket: CandidateBracket) -> tuple[tuple[int, ...], bool]:
            return bracket.candidate.complexity, bracket.candidate.main.is_paced

        layouts = best.candidate.layout_keys
        for other in sorted((b for b in others if b.candidate.layout_keys == layouts), key=changes):
            if changes(other) >= changes(best):
                break
            if (
                other.candidate.is_unchecked <= best.candidate.is_unchecked
                and other.levels.start <= best.level
                and not other.candidate.fault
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
                    if simpler.proof and self.score(simpler) <= self.score(best):
                        return simpler
        return best

    def _narrow(self, bracket: CandidateBracket) -> None:
        """Tries one more level briefly, or confirms the bracket if such trials have closed it."""
        if bracket.passing is not None and bracket.passing - bracket.level < self._gap(
            bracket.level
        ):
            bracket.level = bracket.passing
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
        if self.load.is_screened_whole:
            return self._long_trial(bracket, level).missed
        design, load = self._at(bracket, level)
        return load.screen(design).missed

    def _long_trial(self, bracket: CandidateBracket, level: int) -> Trial:
        """Runs the deciding trial at a level, unless it has just passed there."""
        key = level, bracket.prefill_replicas
        trials = bracket.long_trials
        if key not in trials:
            design, load = self._at(bracket, level)
            record = self._records and not load.tries_part(design)
            trial = load.confirm(design, record, self.retries and not self._listed)
            if trial.missed:
                return trial
            trials.clear()
            trials[key] = trial
        return trials[key]

    def _confirm(self, bracket: CandidateBracket) -> None:
        """Confirms the bracket at its level or a lower one. If that fails, its level moves up."""

        def passes(level: int) -> bool:
            if self.load.is_screened_whole and not self._passes_screening(bracket, level):
                return False
            bracket.missed[level] = self._long_trial(bracket, level).missed
            return not bracket.missed[level]

        lowest = max(self._lowest_level(bracket), bracket.floor)
        gap = self._gap(bracket.level)
        level = first_passing(passes, lowest, bracket.level, bracket.level, gap=gap)
        if level is not None:
            bracket.level = level
            bracket.proof = self._long_trial(bracket, level)
        else:
            bracket.refute(gap)

    def _confirm_whole(self, bracket: CandidateBracket) -> bool:
        """Runs all of a deployment of which only a part was tried, and eases it until it passes."""
        design, load = self._at(bracket, bracket.level)
        if not load.tries_part(design):
            return True
        while not bracket.is_exhausted:
            design, load = self._at(bracket, bracket.level)
            bracket.proof = load.confirm(design)
            if not bracket.proof.missed:
                return True
            self._ease(bracket)
        return False

    def _gap(self, level: int) -> int:
        """Returns how far apart two levels near this one must be to be worth telling apart."""
        return 1

    def _ease(self, bracket: CandidateBracket) -> None:
        """Makes the targets easier to meet by a percent or two."""
        bracket.level += 1

    def finalist(self, bracket: CandidateBracket) -> Finalist:
        """Returns the confirmed design, with the scenario that reproduces its trial."""
        assert bracket.proof
        design, _ = self._at(bracket, bracket.level)
        candidate = bracket.candidate
        deployment = with_options(
            candidate.deployment,
            replicas=design.replicas + self.space.spare,
            spare=self.space.spare,
            prefill_replicas=bracket.prefill_replicas,
        )
        own = candidate.layout.offer
        other = candidate.pools[-1].layout.offer
        size = self._size(bracket)
        scenario = replace(
            self.load.scenario,
            deployment=deployment,
            price=size.rental.price if size.rental else None,
            prefill_price=None if other is own else other.price,
        )
        if isinstance(bracket.proof, SteadyTrial):
            scenario = replace(scenario, traffic=bracket.proof.traffic)
        return Finalist(scenario, candidate, design, size, bracket.proof.run)

    def _size(self, bracket: CandidateBracket) -> Size:
        candidate = bracket.candidate
        design, _ = self._at(bracket, bracket.level)
        replicas = design.replicas + self.space.spare
        pools = (candidate.layout, replicas), *bracket.prefill_pools
        return Size(
            candidate.layout,
            candidate.prefill.layout if candidate.prefill else None,
            replicas,
            bracket.prefill_replicas,
            sum(layout.gpus * count for layout, count in pools),
            pools_usd_per_hour(*pools),
            None,
            design.config.limits,
        )

    def _is_hopeless(self, bracket: CandidateBracket) -> bool:
        """Whether it is so far behind the winner that it is not worth finding out how far."""
        return False

    def _learn_from_others(self, bracket: CandidateBracket) -> bool:
        """Raises its bound by what other candidates' trials showed, and says whether it rose."""
        return False

    @abstractmethod
    def _open(self, candidate: Candidate) -> list[CandidateBracket]:
        """Opens a candidate's brackets at the bound that the screen gives."""

    @abstractmethod
    def _lowest_level(self, bracket: CandidateBracket) -> int:
        """Returns the lowest level that a simulation may confirm, whatever the screen says."""

    @abstractmethod
    def score(self, bracket: CandidateBracket) -> float:
        """Returns the score at the bracket's present level. Lower is better."""

    @abstractmethod
    def _at(self, bracket: CandidateBracket, level: int) -> tuple[Design, Load]:
        """Returns the design and the load that a level stands for."""

    @abstractmethod
    def _standing(self, bracket: CandidateBracket) -> str:
        """Says what is known of a candidate, as a phrase that follows its GPU's name."""
