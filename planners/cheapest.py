"""The least cost at which a given load meets its targets."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from ..models.progress import Progress
from ..models.scenario import missed_text
from ..models.workloads import Workload
from ..sim.cluster import Design
from ..sim.summary import make_design
from .contest import OPTIMISM, USUAL_USE, Contest, Entry
from .layouts import Candidate, Layout
from .options import Finalist
from .search import first_passing
from .trials import Failure, largest_load, loaded

_MOST_OVERSIZING = 50  # times the replicas that even traffic would need, where a search gives up


class Cheapest(Contest):
    """The score is dollars an hour."""

    @cached_property
    def _failures(self) -> dict[tuple[str, int], list[Failure]]:
        return defaultdict(list)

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
        return math.ceil(self._even_replicas(candidate) / OPTIMISM)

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

        guess = math.ceil(self._even_replicas(candidate) / USUAL_USE)
        # Most candidates lose, and one run at the most that they may cost shows it.
        guess = most if most <= 1.5 * guess else guess
        replicas = first_passing(passes, 1, most, guess, max(1, guess // 10))
        if replicas is None:
            reason = f"misses {missed_text(missed[most])} with {self._size(layout, most)}"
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
        middle = self._fewest(usual, self._workload, round(replicas / costs.slowdown), replicas)
        return [replace(best, middle_replicas=(middle or replicas) + self._spare), *others]

    def _settle(self, entry: Entry) -> Entry | None:
        most = self.most_replicas(entry.layout)
        if replicas := self._fewest(entry.candidate.design, self._workload, entry.replicas, most):
            return entry._replace(
                score=self._usd_per_hour(entry.layout, replicas), replicas=replicas
            )
        return None

    def _finalist(self, entry: Entry) -> Finalist:
        design, workload = entry.candidate.design, self._workload
        finalist = Finalist(self._scenario(entry), design, workload, None, [])
        if workload.concurrency:
            most = len(workload) / workload.concurrency
        elif workload.rate_per_s:  # a short run could pass at a rate that cannot last
            most = (
                entry.candidate.capacity.rate_per_s
                * entry.replicas
                * OPTIMISM
                / workload.rate_per_s
            )
        else:
            return finalist
        missed: dict[float, list[str]] = {}

        def headroom(requests: Workload, guess: float, close: bool) -> float:
            def passes(factor: float) -> bool:
                missed[factor] = (
                    self._missed(design, entry.replicas, loaded(requests, factor))
                    if factor > 1
                    else []
                )
                return not missed[factor]

            missed.clear()
            return largest_load(passes, guess, 1, most, close) or 1

        found = headroom(self._digest, 1 + 0.5 / entry.replicas, False)
        if self._digest is not workload:
            found = headroom(workload, found, True)
        limited_by = next((names for _, names in sorted(missed.items()) if names), ["throughput"])
        return replace(finalist, headroom=found, limited_by=limited_by)
