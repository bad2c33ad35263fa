"""Branch and bound over layouts: for the least cost at a given load, or the most load."""

import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..models.calibration import Calibration
from ..models.deployment import MOST_REPLICAS
from ..models.progress import Progress, tracked
from ..models.scenario import Scenario
from ..models.workloads import Workload
from ..sim.cluster import Design
from ..sim.summary import make_design
from .layouts import LABELS, Candidate, Layout
from .options import Finalist
from .search import first_passing
from .trials import Failure, largest_load, loaded, missed_targets

DIGEST_REQUESTS = 32_000  # a longer workload is searched on a digest, and confirmed whole
_OPTIMISM = 1.15  # on the closed form, before it may rule a design out unsimulated
_USUAL_USE = 0.75  # of the closed form's rate, where a search starts
_MOST_OVERSIZING = 50  # times the replicas that even traffic would need, where a search gives up
_SLOWEST_RATE_PER_S = 0.001


class Entry(NamedTuple):
    score: float  # lower is better
    layout: Layout
    candidate: Candidate
    replicas: int  # running


class Contest(ABC):
    """Layouts are tried best bound first. Each need only be shown not to make the list."""

    def __init__(
        self, scenario: Scenario, calibration: Calibration, workload: Workload, gpus: int | None
    ) -> None:
        self.losses: dict[tuple[str, int], tuple[float, str]] = {}  # a bound, and the reason
        self._calibration, self._workload, self._gpus = calibration, workload, gpus
        self._failures: dict[tuple[str, int], list[Failure]] = defaultdict(list)
        self._digest = workload.digest(DIGEST_REQUESTS)
        self._targets, self._spare = scenario.targets, scenario.deployment.spare

    def run(self, layouts: Sequence[Layout], top: int, progress: Progress) -> list[Finalist]:
        """The best `top`, spread over as many GPU types as there are."""
        per_gpu = math.ceil(top / max(1, len({layout.device.id for layout in layouts})))
        entries: list[Entry] = []
        for layout in tracked(sorted(layouts, key=self._layout_bound), "Searching", progress):
            listed = _shortlist(entries, top, per_gpu)
            own = [entry for entry in listed if entry.layout.device.id == layout.device.id]
            bars = [
                group[-1].score for group, n in ((listed, top), (own, per_gpu)) if len(group) == n
            ]
            best = None
            for candidate in layout.candidates:
                bar = best.score if best else min(bars, default=math.inf)
                best = self._enter(layout, candidate, bar) or best
            if best:
                entries.append(best)
                self.losses[layout.device.id, layout.tp] = (best.score, self._standing(best))
        listed = _shortlist(entries, top, per_gpu)
        confirmed = [self._confirm(entry) for entry in tracked(listed, "Confirming", progress)]
        return [finalist for _, finalist in sorted(filter(None, confirmed), key=lambda c: c[0])]

    def most_replicas(self, layout: Layout) -> int:
        """That may run, spares apart."""
        return min(MOST_REPLICAS, (self._gpus or 2**30) // layout.tp) - self._spare

    def _layout_bound(self, layout: Layout) -> float:
        return min(self._bound(layout, candidate) for candidate in layout.candidates)

    def _lose(self, layout: Layout, bound: float, reason: str) -> None:
        """A layout's reason is that of its most promising candidate."""
        key = (layout.device.id, layout.tp)
        if key not in self.losses or bound < self.losses[key][0]:
            self.losses[key] = (bound, reason)

    def _missed(self, design: Design, replicas: int, workload: Workload) -> list[str]:
        return missed_targets(replace(design, replicas=replicas), workload, self._targets)

    def _scenario(self, entry: Entry, replicas: int) -> Scenario:
        scenario = entry.candidate.scenario
        return replace(
            scenario, deployment=replace(scenario.deployment, replicas=replicas + self._spare)
        )

    @abstractmethod
    def _bound(self, layout: Layout, candidate: Candidate) -> float:
        """The best score that the candidate could have."""

    @abstractmethod
    def _enter(self, layout: Layout, candidate: Candidate, bar: float) -> Entry | None:
        """Its best score, if that beats `bar`."""

    @abstractmethod
    def _standing(self, entry: Entry) -> str:
        """Why an entry that met the targets may still not be listed."""

    @abstractmethod
    def _confirm(self, entry: Entry) -> tuple[float, Finalist] | None:
        """On the whole workload."""


def _shortlist(entries: list[Entry], top: int, per_gpu: int) -> list[Entry]:
    taken: Counter[str] = Counter()
    listed = []
    for entry in sorted(entries, key=lambda entry: entry.score):
        taken[entry.layout.device.id] += 1
        if taken[entry.layout.device.id] <= per_gpu:
            listed.append(entry)
    return listed[:top]


def _labels(names: list[str]) -> str:
    return " and ".join(LABELS[name] for name in names)


class Cheapest(Contest):
    """The score is dollars an hour."""

    def _usd_per_hour(self, layout: Layout, replicas: int) -> float:
        assert layout.price is not None
        return layout.price.total_usd_per_hour(layout.tp, replicas + self._spare)

    def _even_replicas(self, candidate: Candidate) -> float:
        """What perfectly even traffic would need. A short run may leave work for its end."""
        workload, targets = self._workload, self._targets
        if workload.concurrency:
            return workload.concurrency / candidate.capacity.decodes
        span_s = (
            workload.arrival_s[-1]
            + (targets.ttft or 0)
            + (targets.tpot or 1) * workload.output_tokens.mean()
        )
        return float(
            len(workload) * targets.percentile / 100 / span_s / candidate.capacity.rate_per_s
        )

    def _fewest_possible(self, candidate: Candidate) -> int:
        if self._workload.concurrency:  # clients that wait in a queue slow their own sending
            return 1
        return math.ceil(self._even_replicas(candidate) / _OPTIMISM)

    def _bound(self, layout: Layout, candidate: Candidate) -> float:
        return self._usd_per_hour(layout, self._fewest_possible(candidate))

    def most_replicas(self, layout: Layout) -> int:
        even = min(map(self._even_replicas, layout.candidates))
        return min(super().most_replicas(layout), math.ceil(_MOST_OVERSIZING * max(even, 4)))

    def _enter(self, layout: Layout, candidate: Candidate, bar: float) -> Entry | None:
        allowed, fewest = self.most_replicas(layout), self._fewest_possible(candidate)
        dear = first_passing(lambda n: self._usd_per_hour(layout, n) >= bar, 1, allowed, fewest)
        most = allowed if dear is None else dear - 1
        if fewest > most:
            needs = f"needs at least {self._size(layout, fewest)}"
            self._lose(layout, self._usd_per_hour(layout, fewest), needs)
            return None
        missed: dict[int, list[str]] = {}
        limits = candidate.design.costs.server.limits
        failures = self._failures[layout.device.id, layout.tp]

        def passes(replicas: int) -> bool:
            known = next(filter(None, (f.implies(replicas, limits) for f in failures)), None)
            missed[replicas] = known or self._missed(candidate.design, replicas, self._digest)
            if missed[replicas] and not known:
                failures.append(Failure(replicas, limits, missed[replicas]))
            return not missed[replicas]

        guess = math.ceil(self._even_replicas(candidate) / _USUAL_USE)
        # Most candidates lose, and one run at the most that they may cost shows it.
        guess = most if most <= 1.5 * guess else guess
        replicas = first_passing(passes, 1, most, guess, max(1, guess // 10))
        if replicas is None:
            reason = f"misses {_labels(missed[most])} with {self._size(layout, most)}"
            self._lose(layout, self._usd_per_hour(layout, most + 1), reason)
            return None
        return Entry(self._usd_per_hour(layout, replicas), layout, candidate, replicas)

    def _size(self, layout: Layout, replicas: int) -> str:
        gpus = (replicas + self._spare) * layout.tp
        return f"{gpus:,} GPU{'s' * (gpus > 1)}, ${self._usd_per_hour(layout, replicas):,.2f}/h"

    def _standing(self, entry: Entry) -> str:
        return f"meets the targets with {self._size(entry.layout, entry.replicas)}"

    def _fewest(self, design: Design, workload: Workload, guess: int, most: int) -> int | None:
        return first_passing(lambda n: not self._missed(design, n, workload), 1, most, guess)

    def run(self, layouts: Sequence[Layout], top: int, progress: Progress) -> list[Finalist]:
        """The winner of a cautious search also says what the middle estimate would need."""
        finalists = super().run(layouts, top, progress)
        if not finalists or not finalists[0].scenario.cautious:
            return finalists
        best, *others = finalists
        costs, replicas = best.design.costs, best.scenario.deployment.replicas - self._spare
        usual = make_design(best.scenario, costs.server, self._calibration, slowdown=1)
        middle = self._fewest(usual, self._digest, round(replicas / costs.slowdown), replicas)
        return [replace(best, middle_replicas=(middle or replicas) + self._spare), *others]

    def _confirm(self, entry: Entry) -> tuple[float, Finalist] | None:
        design, replicas, is_whole = (
            entry.candidate.design,
            entry.replicas,
            self._digest is self._workload,
        )
        if not is_whole:
            found = self._fewest(design, self._workload, replicas, self.most_replicas(entry.layout))
            if found is None:
                self.losses[entry.layout.device.id, entry.layout.tp] = (
                    math.inf,
                    "misses the targets on the whole trace",
                )
                return None
            replicas = found
        missed: dict[float, list[str]] = {}

        def passes(workload: Workload, factor: float) -> bool:
            if factor > 1:
                missed[factor] = self._missed(design, replicas, loaded(workload, factor))
            return not missed.get(factor)

        headroom = largest_load(lambda f: passes(self._digest, f), 1 + 0.5 / replicas, 1) or 1
        if not is_whole:
            missed.clear()
            headroom = (
                largest_load(lambda f: passes(self._workload, f), headroom, 1, close=True) or 1
            )
        scenario = self._scenario(entry, replicas)
        limited_by = next((names for _, names in sorted(missed.items()) if names), [])
        finalist = Finalist(scenario, design, self._workload, headroom, limited_by)
        return self._usd_per_hour(entry.layout, replicas), finalist


class Busiest(Contest):
    """The score is minus the requests a second. The workload's own clock is not yet scaled."""

    def _bound(self, layout: Layout, candidate: Candidate) -> float:
        return -candidate.capacity.rate_per_s * self.most_replicas(layout) * _OPTIMISM

    def _enter(self, layout: Layout, candidate: Candidate, bar: float) -> Entry | None:
        replicas, bound = self.most_replicas(layout), self._bound(layout, candidate)
        if bound >= bar:
            self._lose(layout, bound, f"takes at most {-bound:,.3g} requests/s")
            return None
        least = float(f"{max(-bar * 1.02, _SLOWEST_RATE_PER_S):.3g}")
        missed = self._missed(candidate.design, replicas, self._digest.at_rate(least))
        if missed:
            self._lose(layout, -least, f"misses {_labels(missed)} at {least:,g} requests/s")
            return None

        def passes(rate_per_s: float) -> bool:
            at_rate = self._digest.at_rate(rate_per_s)
            return rate_per_s == least or not self._missed(candidate.design, replicas, at_rate)

        guess = least if bar < math.inf else -bound / _OPTIMISM * _USUAL_USE
        return Entry(-(largest_load(passes, guess, least) or least), layout, candidate, replicas)

    def _standing(self, entry: Entry) -> str:
        return f"takes {-entry.score:,g} requests/s"

    def _confirm(self, entry: Entry) -> tuple[float, Finalist] | None:
        missed: dict[float, list[str]] = {}

        def passes(rate_per_s: float) -> bool:
            at_rate = self._workload.at_rate(rate_per_s)
            missed[rate_per_s] = self._missed(entry.candidate.design, entry.replicas, at_rate)
            return not missed[rate_per_s]

        floor = -entry.score if passes(-entry.score) else _SLOWEST_RATE_PER_S
        rate_per_s = largest_load(passes, -entry.score, floor, close=True)
        if rate_per_s is None:
            return None
        scenario = self._scenario(entry, entry.replicas)
        scenario = replace(scenario, traffic=replace(scenario.traffic, rate=rate_per_s))
        limited_by = next((names for _, names in sorted(missed.items()) if names), [])
        workload = self._workload.at_rate(rate_per_s)
        return -rate_per_s, Finalist(scenario, entry.candidate.design, workload, 1.0, limited_by)
