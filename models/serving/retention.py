"""How much of its cache each layer keeps, and how much of that a step reads."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from ..base.settings import OptionGroup, ranged
from ..base.units import MOST_TOKENS, number, tokens
from ..llm.sizes import SequenceState

_PYRAMID_DEPTHS = (1 / 8, 3 / 8, 5 / 8, 7 / 8)  # each stands for a quarter of the layers


class View(NamedTuple):
    """`weight` of the layers see `share` of a sequence's tokens, and at most `most_tokens`."""

    weight: float = 1
    share: float = 1
    max_tokens: float = math.inf

    def knot(self, window: float) -> float:
        """The length from which it sees no more, in layers with this window of their own."""
        most = min(window, self.max_tokens)
        return math.ceil(most / self.share) if most < math.inf else most


@dataclass(frozen=True)
class Retention(OptionGroup):
    kv_budget_tokens: int | None = ranged(
        None, tokens, "N", 1, MOST_TOKENS, "Each layer keeps this many tokens."
    )
    kv_budget_share: float | None = ranged(
        None, number, "SHARE", 1e-3, 1, "Or it keeps this share of them."
    )
    kv_pyramid: float = ranged(
        1, number, "RATIO", 0, 1, "The last layer's budget over the first's; the mean stays."
    )
    kv_window: int | None = ranged(
        None, tokens, "N", 1, MOST_TOKENS, "No layer keeps more, whatever the pyramid."
    )
    kv_read_share: float = ranged(
        1, number, "SHARE", 1e-4, 1, "A decode step reads this share of what is kept."
    )
    kv_read_tokens: int | None = ranged(
        None, tokens, "N", 1, MOST_TOKENS, "And at most this many tokens."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.exclude("kv_budget_tokens", "kv_budget_share")
        self.require(("kv_budget_tokens", "kv_budget_share"), "kv_pyramid")

    def kept_views(self) -> list[View]:
        slope, views = 1 - self.kv_pyramid, []
        depths = _PYRAMID_DEPTHS if slope else (0.5,)
        for depth in depths:
            factor = (1 - slope * depth) / (1 - slope / 2)
            share = min(self.kv_budget_share * factor, 1) if self.kv_budget_share else 1
            budget = self.kv_budget_tokens and math.ceil(self.kv_budget_tokens * factor)
            max_tokens = min(budget or math.inf, self.kv_window or math.inf)
            views.append(View(1 / len(depths), share, max_tokens))
        return views

    def read_views(self) -> list[View]:
        read, most = self.kv_read_share, self.kv_read_tokens or math.inf
        return [
            View(weight, share * read, min(max(max_tokens * read, 1), most))
            for weight, share, max_tokens in self.kept_views()
        ]

    def kept(self, state: SequenceState) -> SequenceState:
        rates: dict[float, float] = defaultdict(float)
        for window, token_bytes in ((math.inf, state.full_bytes_per_token), *state.windows):
            for view in self.kept_views():
                rates[view.knot(window)] += token_bytes * view.weight * view.share
        full_bytes = rates.pop(math.inf, 0)
        windows = tuple((int(knot), rate) for knot, rate in sorted(rates.items()) if rate)
        return SequenceState(full_bytes, windows, state.fixed_bytes)
