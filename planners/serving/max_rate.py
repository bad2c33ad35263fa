"""The most traffic that given GPUs take."""

from dataclasses import replace

from ...models.scenarios.serving import missed_text
from ...sim.serving.design import Design
from ..space.layouts import Candidate, Layout
from .best_first import OPTIMISM, BestFirstSearch, CandidateBracket
from .loads import Load
from .results import Finalist
from .trials import load_at, rung_of

_SLOWEST_RATE_PER_S = 0.001
_STRIDE = 6
_PREFILL_LOAD = 0.8  # prompts queue, so their pool needs slack where decoders need none


def _rate_per_s(rung: int) -> float:
    return load_at(rung, _SLOWEST_RATE_PER_S)


class MaxRateSearch(BestFirstSearch):
    """A rung is a rate, and the score is minus the requests a second."""

    def _bracket(self, layout: Layout, candidate: Candidate) -> CandidateBracket:
        """A short run could pass at a rate that cannot last, so none is tried."""
        bracket, each = (
            CandidateBracket(layout, candidate, range(0), 0),
            candidate.capacity.rate_per_s,
        )
        most = each * self._replicas(bracket)
        if prefill := candidate.prefill_capacity:
            # The pools get GPUs in the ratio in which they would fill at the same rate.
            prefill_each = prefill.rate_per_s * _PREFILL_LOAD
            share = each / layout.tp / (each / layout.tp + prefill_each / candidate.prefill_tp)
            bracket.prefill_replicas = max(
                round(share * (self._gpus or 0) / candidate.prefill_tp), 1
            )
            most = min(
                each * self._replicas(bracket), prefill.rate_per_s * bracket.prefill_replicas
            )
        start = rung_of(most * OPTIMISM, _SLOWEST_RATE_PER_S) if most > 0 else 1
        return replace(bracket, rungs=range(start, 1, _STRIDE), rung=start)

    def _replicas(self, bracket: CandidateBracket) -> int:
        return self.most_replicas(bracket.layout) - bracket.prefill_room

    def _score(self, bracket: CandidateBracket) -> float:
        return -_rate_per_s(bracket.rung)

    def _at(self, bracket: CandidateBracket, rung: int) -> tuple[Design, Load]:
        return bracket.design(self._replicas(bracket)), self._load.at_rate(_rate_per_s(rung))

    def _standing(self, bracket: CandidateBracket) -> str:
        if bracket.settled:
            return f"takes {_rate_per_s(bracket.rung):,g} requests/s"
        if missed := bracket.missed.get(bracket.rung - 1):
            return f"misses {missed_text(missed)} at {_rate_per_s(bracket.rung - 1):,g} requests/s"
        return f"takes at most {_rate_per_s(bracket.rung):,g} requests/s"

    def _finalist(self, bracket: CandidateBracket) -> Finalist:
        assert bracket.proof is not None
        return Finalist(
            self._scenario(bracket, self._replicas(bracket)),
            bracket.design(self._replicas(bracket)),
            bracket.proof.run,
            1.0,
            bracket.missed.get(bracket.rung - 1) or ["throughput"],
        )
