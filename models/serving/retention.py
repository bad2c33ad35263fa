"""KV cache budgets and sparse reads: the tokens that each layer keeps, and that a step reads."""

import math
from collections import defaultdict
from typing import NamedTuple

from ..base.settings import OptionGroup, ranged
from ..base.units import MOST_TOKENS, number, tokens
from ..llm.sizes import SequenceState

_PYRAMID_DEPTHS = (1 / 8, 3 / 8, 5 / 8, 7 / 8)  # each stands for a quarter of the layers
_SIZING = ("memory",)  # `memory` also takes the options that change sizes


class View(NamedTuple):
    """The part of a sequence that some of the layers keep, or read."""

    weight: float  # the share of the layers that have this view
    share: float  # the share of the sequence's tokens that they see
    max_tokens: float  # the most tokens that they see, which may be infinite

    def knot(self, window: float) -> float:
        """The sequence length past which layers with this view and this `window` see no more."""
        most = min(window, self.max_tokens)
        return math.ceil(most / self.share) if most < math.inf else most


class Retention(OptionGroup):
    """The options that evict tokens from a running request's KV cache, or skip reading them."""

    title = "KV cache budgets"

    kv_budget_tokens: int | None = ranged(
        None,
        tokens,
        "N",
        1,
        MOST_TOKENS,
        "Each layer keeps this many of a sequence's tokens.",
        also=_SIZING,
    )
    kv_budget_share: float | None = ranged(
        None,
        number,
        "SHARE",
        1e-3,
        1,
        "Each layer keeps this share of a sequence's tokens.",
        also=_SIZING,
    )
    kv_pyramid: float = ranged(
        1,
        number,
        "RATIO",
        0,
        1,
        "The last layer's budget over the first's; the mean stays.",
        also=_SIZING,
    )
    kv_window: int | None = ranged(
        None,
        tokens,
        "N",
        1,
        MOST_TOKENS,
        "No layer keeps more tokens, whatever its budget.",
        also=_SIZING,
    )
    kv_read_share: float = ranged(
        1, number, "SHARE", 1e-4, 1, "A decode step reads this share of the tokens that are kept."
    )
    kv_read_tokens: int | None = ranged(
        None, tokens, "N", 1, MOST_TOKENS, "A decode step reads at most this many cached tokens."
    )

    def check(self) -> None:
        self.exclude("kv_budget_tokens", "kv_budget_share")
        self.require(("kv_budget_tokens", "kv_budget_share"), "kv_pyramid")

    def kept_views(self) -> list[View]:
        """What the layers keep. Under a pyramid, the budget falls linearly with a layer's depth."""
        slope = 1 - self.kv_pyramid
        depths = _PYRAMID_DEPTHS if slope else (0.5,)
        views = []
        for depth in depths:
            factor = (1 - slope * depth) / (1 - slope / 2)  # over the mean budget
            share = min(self.kv_budget_share * factor, 1) if self.kv_budget_share else 1
            budget = (
                math.ceil(self.kv_budget_tokens * factor) if self.kv_budget_tokens else math.inf
            )
            views.append(View(1 / len(depths), share, min(budget, self.kv_window or math.inf)))
        return views

    def read_views(self) -> list[View]:
        """What a decode step reads of the tokens that the layers keep."""
        read_share = self.kv_read_share
        read_tokens = self.kv_read_tokens or math.inf
        return [
            View(weight, share * read_share, min(max(max_tokens * read_share, 1), read_tokens))
            for weight, share, max_tokens in self.kept_views()
        ]

    def kept(self, state: SequenceState) -> SequenceState:
        """A sequence's state under the budgets, each of which acts as one more sliding window."""
        bytes_by_knot: dict[float, float] = defaultdict(float)  # for each token up to that length
        for window, token_bytes in ((math.inf, state.full_bytes_per_token), *state.windows):
            for view in self.kept_views():
                bytes_by_knot[view.knot(window)] += token_bytes * view.weight * view.share
        full_bytes = bytes_by_knot.pop(math.inf, 0)
        windows = tuple((int(knot), size) for knot, size in sorted(bytes_by_knot.items()) if size)
        return SequenceState(full_bytes, windows, state.fixed_bytes)
