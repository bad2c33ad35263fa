"""The most traffic that given GPUs take. The workload's clock is not yet scaled."""

import math
from dataclasses import replace

from ..models.scenario import missed_text
from ..models.workloads import Workload
from .contest import OPTIMISM, USUAL_USE, Contest, Entry
from .layouts import Candidate, Layout
from .options import Finalist
from .trials import LOAD_STEP, largest_load

_SLOWEST_RATE_PER_S = 0.001


class Busiest(Contest):
    """The score is minus the requests a second."""

    def _bound(self, layout: Layout, candidate: Candidate) -> float:
        return -candidate.capacity.rate_per_s * self.most_replicas(layout) * OPTIMISM

    def _rate(self, entry: Entry, workload: Workload, least: float, close: bool) -> Entry | None:
        """Searched from the entry's own. A short run could pass at a rate that cannot last."""
        design, most = entry.candidate.design, entry.candidate.capacity.rate_per_s * entry.replicas

        def passes(rate_per_s: float) -> bool:
            return not self._missed(design, entry.replicas, workload.at_rate(rate_per_s))

        found = largest_load(passes, -entry.score, least, most * OPTIMISM, close)
        return None if found is None else entry._replace(score=-found)

    def _enter(self, layout: Layout, candidate: Candidate, bar: float) -> Entry | None:
        replicas, bound = self.most_replicas(layout), self._bound(layout, candidate)
        if bound >= bar:
            self._lose(layout, bound, f"takes at most {-bound:,.3g} requests/s")
            return None
        least = float(f"{max(-bar * LOAD_STEP, _SLOWEST_RATE_PER_S):.3g}")
        guess = -least if bar < math.inf else bound / OPTIMISM * USUAL_USE
        entry = self._rate(Entry(guess, layout, candidate, replicas), self._digest, least, False)
        if entry is None:
            missed = self._missed(candidate.design, replicas, self._digest.at_rate(least))
            self._lose(layout, -least, f"misses {missed_text(missed)} at {least:,g} requests/s")
        return entry

    def _settle(self, entry: Entry) -> Entry | None:
        return self._rate(entry, self._workload, _SLOWEST_RATE_PER_S, True)

    def _standing(self, entry: Entry) -> str:
        return f"takes {-entry.score:,g} requests/s"

    def _finalist(self, entry: Entry) -> Finalist:
        scenario, design, rate = self._scenario(entry), entry.candidate.design, -entry.score
        scenario = replace(scenario, traffic=replace(scenario.traffic, rate=rate))
        beyond = self._missed(design, entry.replicas, self._workload.at_rate(rate * LOAD_STEP**2))
        return Finalist(
            scenario, design, self._workload.at_rate(rate), 1.0, beyond or ["throughput"]
        )
