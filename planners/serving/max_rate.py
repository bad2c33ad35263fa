"""Searches for the highest request rate at which a given number of GPUs meets the targets."""

import math
from bisect import bisect_left
from dataclasses import replace

from ...models.scenarios.serving import missed_text
from ...sim.serving.design import Design
from ..space.candidates import Candidate
from ..space.search_space import SearchSpace
from ..trials.loads import Load
from ..trials.sampling import level_of, load_at
from .best_first import OPTIMISM, BestFirstSearch
from .brackets import CandidateBracket, Size
from .finalists import Finalist

_LOWEST_RATE_PER_S = 0.001
_FIRST_STRIDE = 6
_MOST_OVER_BOUND = 2  # No rate is tried that is more than this many times the screen's bound.
_SPLIT_ERROR = 0.12  # The best prefill pool may differ from the screen's by this share.


def _rate_per_s(level: int) -> float:
    return load_at(level, _LOWEST_RATE_PER_S)


def prefill_sizes(candidate: Candidate, space: SearchSpace) -> list[int]:
    """Lists the sizes of prefill pool near that at which two pools fill all the GPUs together."""
    if not (prefill := candidate.prefill):
        return [0]

    def keeps_up(replicas: int) -> bool:
        decoders = space.most_replicas(candidate.layout, (prefill.layout, replicas))
        return replicas * prefill.rate_per_s >= decoders * candidate.main.rate_per_s

    even = bisect_left(range(space.most_replicas(prefill.layout)), True, key=keeps_up)
    step = math.ceil(_SPLIT_ERROR * even)
    return sorted({max(even + change, 1) for change in (-step, 0, step)})


class MaxRateSearch(BestFirstSearch):
    """A level stands for a request rate, and the score is minus that rate."""

    def _open(self, candidate: Candidate) -> list[CandidateBracket]:
        """Starts at the screen's bound, since a short run could pass at a rate that cannot last."""
        brackets = []
        for prefill_replicas in prefill_sizes(candidate, self.space):
            bracket = CandidateBracket(candidate, range(0), 0, prefill_replicas)
            most_per_s = candidate.main.rate_per_s * self._replicas(bracket)
            if candidate.prefill:
                most_per_s = min(most_per_s, candidate.prefill.rate_per_s * prefill_replicas)
            if most_per_s > 0:
                bracket.level = level_of(most_per_s * OPTIMISM, _LOWEST_RATE_PER_S)
                bracket.levels = range(bracket.level, 1, _FIRST_STRIDE)
                brackets.append(bracket)
        return brackets

    def _replicas(self, bracket: CandidateBracket) -> int:
        return self.space.most_replicas(bracket.candidate.layout, *bracket.prefill_pools)

    def _lowest_level(self, bracket: CandidateBracket) -> int:
        return level_of(_rate_per_s(bracket.levels.start) * _MOST_OVER_BOUND, _LOWEST_RATE_PER_S)

    def score(self, bracket: CandidateBracket) -> float:
        return -_rate_per_s(bracket.level)

    def _at(self, bracket: CandidateBracket, level: int) -> tuple[Design, Load]:
        traffic = replace(self.load.traffic, rate=_rate_per_s(level))
        return bracket.design(self._replicas(bracket)), self.load.with_traffic(traffic)

    def _standing(self, bracket: CandidateBracket) -> str:
        if bracket.proof:
            return f"takes {_rate_per_s(bracket.level):,g} requests/s"
        if missed := bracket.missed.get(bracket.level - 1):
            return f"misses {missed_text(missed)} at {_rate_per_s(bracket.level - 1):,g} requests/s"
        return f"takes at most {_rate_per_s(bracket.level):,g} requests/s"

    def _size(self, bracket: CandidateBracket) -> Size:
        return super()._size(bracket)._replace(rate_per_s=_rate_per_s(bracket.level))

    def finalist(self, bracket: CandidateBracket) -> Finalist:
        limited_by = bracket.missed.get(bracket.level - 1) or ["throughput"]
        return replace(super().finalist(bracket), headroom=1.0, limited_by=limited_by)
