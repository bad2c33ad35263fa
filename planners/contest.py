"""Branch and bound over layouts. `cheapest` and `busiest` say what is scored."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..models.calibration import Calibration
from ..models.deployment import MOST_REPLICAS
from ..models.progress import Progress, tracked
from ..models.scenario import Scenario
from ..models.workloads import Workload
from ..sim.cluster import Design
from .layouts import Candidate, Layout
from .options import Finalist
from .trials import digest, missed_targets

OPTIMISM = 1.15  # on the closed form, before it may rule a design out unsimulated
USUAL_USE = 0.75  # of the closed form's rate, where a search starts


class Entry(NamedTuple):
    score: float  # lower is better
    layout: Layout
    candidate: Candidate
    replicas: int  # running


class Contest(ABC):
    """Layouts are tried best bound first. Each need only be shown not to make the list.

    A long workload is searched on a digest. Whatever would make the list is settled on all of it,
    before it may push another layout out.
    """

    def __init__(
        self, scenario: Scenario, calibration: Calibration, workload: Workload, gpus: int | None
    ) -> None:
        self.losses: dict[tuple[str, int], tuple[float, str]] = {}  # a bound, and the reason
        self._calibration, self._workload, self._gpus = calibration, workload, gpus
        self._digest = digest(workload)
        self._targets, self._spare = scenario.targets, scenario.deployment.spare

    def run(self, layouts: Sequence[Layout], top: int, progress: Progress) -> list[Finalist]:
        """The best `top`, spread over as many GPU types as there are."""
        per_gpu = math.ceil(top / max(1, len({layout.device.id for layout in layouts})))
        entries: list[Entry] = []
        for layout in tracked(sorted(layouts, key=self._layout_bound), "Searching", progress):
            listed = _shortlist(entries, top, per_gpu)
            own = [entry for entry in listed if entry.layout.device.id == layout.device.id]
            full = [group for group, room in ((listed, top), (own, per_gpu)) if len(group) == room]
            if entry := self._best_entry(
                layout, min((g[-1].score for g in full), default=math.inf)
            ):
                entries.append(entry)
                self.losses[layout.device.id, layout.tp] = (entry.score, self._standing(entry))
        listed = _shortlist(entries, top, per_gpu)
        return [self._finalist(entry) for entry in tracked(listed, "Confirming", progress)]

    def _best_entry(self, layout: Layout, bar: float) -> Entry | None:
        best = None
        for candidate in layout.candidates:
            best = self._enter(layout, candidate, best.score if best else bar) or best
        if best is None or self._digest is self._workload:
            return best
        self.losses[layout.device.id, layout.tp] = (
            math.inf,
            "misses the targets on the whole trace",
        )
        return self._settle(best)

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

    def _scenario(self, entry: Entry) -> Scenario:
        scenario, replicas = entry.candidate.scenario, entry.replicas + self._spare
        return replace(scenario, deployment=replace(scenario.deployment, replicas=replicas))

    @abstractmethod
    def _bound(self, layout: Layout, candidate: Candidate) -> float:
        """The best score that the candidate could have."""

    @abstractmethod
    def _enter(self, layout: Layout, candidate: Candidate, bar: float) -> Entry | None:
        """Its best score on the digest, if that beats `bar`."""

    @abstractmethod
    def _settle(self, entry: Entry) -> Entry | None:
        """Its score on the whole workload."""

    @abstractmethod
    def _standing(self, entry: Entry) -> str:
        """Why an entry that met the targets may still not be listed."""

    @abstractmethod
    def _finalist(self, entry: Entry) -> Finalist: ...


def _shortlist(entries: list[Entry], top: int, per_gpu: int) -> list[Entry]:
    taken: Counter[str] = Counter()
    listed = []
    for entry in sorted(entries, key=lambda entry: entry.score):
        taken[entry.layout.device.id] += 1
        if taken[entry.layout.device.id] <= per_gpu:
            listed.append(entry)
    return listed[:top]
