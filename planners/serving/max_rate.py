"""Searches for the highest request rate at which a given number of GPUs meets the targets."""

from dataclasses import replace

from ...models.scenarios.serving import missed_text
from ...sim.serving.design import Design
from ..space.candidates import Candidate, Layout
from ..trials.loads import Load
from ..trials.sampling import level_of, load_at
from .best_first import OPTIMISM, BestFirstSearch, CandidateBracket
from .finalists import Finalist
from .outlook import Size

_LOWEST_RATE_PER_S = 0.001
_FIRST_STRIDE = 6
_MOST_OVER_BOUND = 2  # A median can meet a target that the fluid model's mean misses.
_PREFILL_UTILISATION = 0.8  # Prompts queue, so their pool needs slack where decoders need none.


def _rate_per_s(level: int) -> float:
    return load_at(level, _LOWEST_RATE_PER_S)


class MaxRateSearch(BestFirstSearch):
    """A level stands for a request rate, and the score is minus that rate."""

    def _bracket(self, layout: Layout, candidate: Candidate) -> CandidateBracket:
        """Starts at the fluid bound, since a short run could pass at a rate that cannot last."""
        bracket = CandidateBracket(layout, candidate, range(0), 0)
        each_per_s = candidate.capacity.rate_per_s
        most_per_s = each_per_s * self._replicas(bracket)
        if prefill := candidate.prefill_capacity:
            # The pools get GPUs in the ratio in which they would fill at the same rate.
            decode_per_gpu = each_per_s / layout.tp
            prefill_per_gpu = prefill.rate_per_s * _PREFILL_UTILISATION / candidate.prefill_tp
            prefill_gpus = (
                decode_per_gpu / (decode_per_gpu + prefill_per_gpu) * (self.space.gpus or 0)
            )
            bracket.prefill_replicas = max(round(prefill_gpus / candidate.prefill_tp), 1)
            most_per_s = min(
                each_per_s * self._replicas(bracket), prefill.rate_per_s * bracket.prefill_replicas
            )
        start = level_of(most_per_s * OPTIMISM, _LOWEST_RATE_PER_S) if most_per_s > 0 else 1
        return replace(bracket, levels=range(start, 1, _FIRST_STRIDE), level=start)

    def _replicas(self, bracket: CandidateBracket) -> int:
        return self.max_replicas(bracket.layout) - bracket.prefill_room

    def _start_near(self, bracket: CandidateBracket, finalist: Finalist) -> None:
        bound = self._bracket(finalist.layout, finalist.candidate).level
        bracket.level += level_of(finalist.size.rate_per_s or 0, _LOWEST_RATE_PER_S) - bound

    def _lowest_level(self, bracket: CandidateBracket) -> int:
        return level_of(_rate_per_s(bracket.levels.start) * _MOST_OVER_BOUND, _LOWEST_RATE_PER_S)

    def _score(self, bracket: CandidateBracket) -> float:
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

    def _finalist(self, bracket: CandidateBracket) -> Finalist:
        limited_by = bracket.missed.get(bracket.level - 1) or ["throughput"]
        return replace(super()._finalist(bracket), headroom=1.0, limited_by=limited_by)
