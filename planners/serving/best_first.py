"""A best-first search over candidates. `cheapest` and `busiest` say what is scored."""

import heapq
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ...models.base.progress import Progress, with_progress
from ...models.records.calibration import Calibration
from ...models.scenarios.serving import Scenario
from ...models.serving.mechanisms import MAX_REPLICAS
from ...sim.serving.design import Design
from ..search import first_passing
from ..space.layouts import Candidate, Layout
from ..space.search_space import with_group
from .loads import Load, Trial
from .results import Finalist

OPTIMISM = 1.15  # on the closed form, before it may rule a design out unsimulated
UNCHECKED_GAIN = 2  # times better, that a token budget below the measured range must be to win


@dataclass
class CandidateBracket:
    """A candidate on a ladder whose higher rungs score worse, and meet the targets more easily."""

    layout: Layout
    candidate: Candidate
    rungs: range  # from the best that the closed form allows, in the search's first strides
    rung: int  # the lowest that is not known to fail
    prefill_replicas: int = 0  # beside those of the rung, where the pools are apart
    passing: int | None = None  # the lowest that is known to pass
    proof: Trial | None = None  # the trial that confirmed it at its rung
    missed: dict[int, list[str]] = field(default_factory=dict)  # by rung
    unconfirmed: int = -(2**31)  # the highest rung that passed screening but was not confirmed
    stride: int = 1  # from that rung to the next to be confirmed
    screened: Trial | None = None  # the last that passed, where screening is confirming

    @property
    def settled(self) -> bool:
        return self.proof is not None

    @property
    def next_trial(self) -> int:
        if self.passing is not None:
            return (self.rung + self.passing) // 2
        stride = max(self.rungs.step, (self.rung - self.rungs.start) // 3)
        return min(self.rung + stride, self.rungs.stop) - 1

    def design(self, replicas: int) -> Design:
        return self.candidate.design.sized(replicas, self.prefill_replicas)

    @property
    def prefill_room(self) -> int:
        """The prefill pool's GPUs, counted in the other replicas."""
        return math.ceil(self.prefill_replicas * self.candidate.prefill_tp / self.layout.tp)


class BestFirstSearch(ABC):
    """The candidate that could still score best has the next trial.

    A trial that fails ends early, and so a candidate that loses costs little. Candidates are
    screened on a short run; whatever would make the list is then confirmed on a long one.
    """

    def __init__(
        self, scenario: Scenario, calibration: Calibration, load: Load, gpus: int | None
    ) -> None:
        self.losses: dict[tuple[str, int], tuple[float, str]] = {}  # a bound, and the reason
        self.best_checked = ""  # if an unchecked design won, what is known of the best other one
        self._has_winner = False
        self._last_confirmed: tuple[object, Trial] | None = None
        self._calibration, self._load, self._gpus = calibration, load, gpus
        self._targets, self._spare = scenario.targets, scenario.deployment.spare

    def run(self, layouts: Sequence[Layout], top: int, progress: Progress) -> list[Finalist]:
        """The best `top`, spread over as many GPU types as there are. If all but one have their
        pools apart, the last is the best that has not, so that the two can be compared."""
        per_gpu = math.ceil(top / max(1, len({layout.device.id for layout in layouts})))
        brackets = [self._bracket(layout, each) for layout in layouts for each in layout.candidates]
        brackets.sort(key=lambda bracket: bracket.candidate.complexity)
        dominated = [bracket for bracket in brackets if bracket.candidate.is_dominated]
        brackets, listed = (
            [c for c in brackets if not c.candidate.is_dominated],
            list[CandidateBracket](),
        )

        def is_different(bracket: CandidateBracket) -> bool:
            kin = [own.layout.tp for own in listed if own.layout.device == bracket.layout.device]
            return len(kin) < per_gpu and bracket.layout.tp not in kin

        while len(listed) < top:
            progress("Searching", len(listed) / top)
            is_owed = len(listed) == top - 1 > 0 and all(own.prefill_replicas for own in listed)
            found = is_owed and self._best([c for c in brackets if not c.prefill_replicas], listed)
            if not (found := found or self._best(list(filter(is_different, brackets)), listed)):
                break
            if not (listed or found.candidate.is_unchecked):
                brackets = [bracket for bracket in brackets if not bracket.candidate.is_unchecked]
            listed.append(self._plainest(found, [*dominated, *brackets]))
            self._has_winner = True
        for bracket in sorted(
            brackets, key=self._score
        ):  # a layout's most promising candidate speaks
            loss = (self._score(bracket), self._standing(bracket))
            self.losses.setdefault((bracket.layout.device.id, bracket.layout.tp), loss)
        if any(bracket.candidate.is_unchecked for bracket in listed):
            self.best_checked = self._best_checked(brackets)
        finalists = [
            (bracket, self._finalist(bracket))
            for bracket in with_progress(listed, "Confirming", progress)
        ]

        def rank(pair: tuple[CandidateBracket, Finalist]) -> tuple[float, tuple[int, int], float]:
            """Of two that score alike, the plainer comes first, and then the roomier."""
            bracket, finalist = pair
            return self._score(bracket), bracket.candidate.complexity, -(finalist.headroom or 0)

        return [finalist for _, finalist in sorted(finalists, key=rank)]

    def _best_checked(self, brackets: list[CandidateBracket]) -> str:
        left = [c for c in brackets if not c.candidate.is_unchecked and c.rung < c.rungs.stop]
        if not left:
            return "no layout meets the targets"
        best = min(left, key=self._score)
        return f"the best is {best.layout.device.id}, which {self._standing(best)}"

    def _best(
        self, brackets: list[CandidateBracket], listed: list[CandidateBracket]
    ) -> CandidateBracket | None:
        queue = sorted(
            (self._priority(bracket, listed), place) for place, bracket in enumerate(brackets)
        )
        while queue:
            bracket = brackets[place := heapq.heappop(queue)[1]]
            if bracket.settled:
                return bracket
            if bracket.rung < bracket.rungs.stop and not (
                listed and self._is_far(bracket, listed[0])
            ):
                self._advance(bracket)
                heapq.heappush(queue, (self._priority(bracket, listed), place))
        return None

    def _priority(self, bracket: CandidateBracket, listed: list[CandidateBracket]) -> float:
        """The score, but a design that no measurement covers comes first only if far better."""
        score = self._score(bracket)
        if listed or not bracket.candidate.is_unchecked:
            return score
        return max(score * UNCHECKED_GAIN, score / UNCHECKED_GAIN)  # a score may be negative

    def _plainest(self, best: CandidateBracket, others: list[CandidateBracket]) -> CandidateBracket:
        """The candidate of its layout that does as well with the fewest changes to the defaults."""

        def changes(bracket: CandidateBracket) -> tuple[tuple[int, int], bool]:
            return bracket.candidate.complexity, bracket.candidate.is_paced

        for other in sorted(others, key=changes):
            if changes(other) >= changes(best):
                break
            candidate = other.candidate
            is_alike = (
                other.layout is best.layout and candidate.prefill_tp == best.candidate.prefill_tp
            )
            is_alike &= candidate.is_unchecked <= best.candidate.is_unchecked
            if is_alike and best.rung in range(other.rungs.start, other.rungs.stop):
                bracket = replace(best, candidate=candidate, missed={}, proof=None, screened=None)
                bracket.unconfirmed = best.rung - 1
                if not self._missed_when_screened(bracket, bracket.rung):
                    self._settle(bracket)
                    if bracket.settled and self._score(bracket) <= self._score(best):
                        return bracket
        return best

    def _advance(self, bracket: CandidateBracket) -> None:
        if bracket.passing == bracket.rung:
            self._settle(bracket)
        elif self._missed_when_screened(bracket, trial := bracket.next_trial):
            bracket.rung = trial + 1
        else:
            bracket.passing = trial

    def _missed_when_screened(self, bracket: CandidateBracket, rung: int) -> list[str]:
        if rung not in bracket.missed:
            bracket.missed[rung] = self._screen(bracket, rung)
        return bracket.missed[rung]

    def _screen(self, bracket: CandidateBracket, rung: int) -> list[str]:
        design, load = self._at(bracket, rung)
        trial = load.screen(design)
        if load.is_screened_whole and not trial.missed:
            bracket.screened = trial
        return trial.missed

    def _settle(self, bracket: CandidateBracket) -> None:
        """Confirms it at its rung, or at a lower one. If it fails, it moves up a rung or more."""
        proofs: dict[int, Trial] = {}

        def passes(rung: int) -> bool:
            if self._load.is_screened_whole and self._missed_when_screened(bracket, rung):
                return False
            # Each rung that passes is below the one before, so the last screened trial is its own.
            trial = bracket.screened or self._confirm(bracket, rung)
            bracket.missed[rung] = trial.missed
            if not trial.missed:
                proofs[rung] = trial
            return not trial.missed

        lowest = max(self._lowest(bracket), bracket.unconfirmed + 1)
        found = first_passing(passes, lowest, bracket.rung, bracket.rung)
        if found is None:
            # Each further failure doubles its stride, in case screening was far too kind to it.
            bracket.unconfirmed = bracket.rung
            top = max(bracket.rungs.stop - 1, bracket.rung + 1)
            bracket.rung = bracket.passing = min(bracket.rung + bracket.stride, top)
            bracket.stride *= 2
        else:
            bracket.rung, bracket.proof = found, proofs[found]

    def _confirm(self, bracket: CandidateBracket, rung: int) -> Trial:
        """The last trial is kept, since settling two pools asks for it twice."""
        key = (bracket.candidate.design.costs, rung, bracket.prefill_replicas)
        if self._last_confirmed is None or self._last_confirmed[0] != key:
            design, load = self._at(bracket, rung)
            self._last_confirmed = (key, load.confirm(design, retry=not self._has_winner))
        return self._last_confirmed[1]

    def most_replicas(self, layout: Layout) -> int:
        """That may run, spares apart."""
        gpus = min(self._gpus or 2**30, layout.most_gpus or 2**30)
        return min(MAX_REPLICAS, gpus // layout.tp) - self._spare

    def _scenario(self, bracket: CandidateBracket, replicas: int) -> Scenario:
        scenario = bracket.candidate.scenario
        deployment = replace(scenario.deployment, replicas=replicas + self._spare)
        if bracket.prefill_replicas:
            deployment = with_group(deployment, "phases", prefill_replicas=bracket.prefill_replicas)
        assert bracket.proof is not None
        return replace(scenario, deployment=deployment, traffic=bracket.proof.traffic)

    def _lowest(self, bracket: CandidateBracket) -> int:
        """The lowest rung that the simulator may prove, whatever the closed form says."""
        return bracket.rungs.start

    def _is_far(self, bracket: CandidateBracket, winner: CandidateBracket) -> bool:
        """Whether it is so far behind that it is not worth finding out how far."""
        return False

    @abstractmethod
    def _bracket(self, layout: Layout, candidate: Candidate) -> CandidateBracket: ...

    @abstractmethod
    def _score(self, bracket: CandidateBracket) -> float:
        """At its present rung. Lower is better."""

    @abstractmethod
    def _at(self, bracket: CandidateBracket, rung: int) -> tuple[Design, Load]:
        """The design and the load that a rung stands for."""

    @abstractmethod
    def _standing(self, bracket: CandidateBracket) -> str:
        """What is known of a candidate that is not listed."""

    @abstractmethod
    def _finalist(self, bracket: CandidateBracket) -> Finalist: ...
