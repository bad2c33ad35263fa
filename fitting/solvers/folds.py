"""Leaving groups out, and reading intervals off the errors."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import TypeVar

import numpy as np

from ...models.base.ops import Floats

FOLDS = 5
ROWS_TO_KNOW = 30  # a user's rows; with fewer, an interval stays as wide as with none
_TAIL = 0.05

K = TypeVar("K", bound=Hashable)


def assign_folds(keys: Sequence[K]) -> list[set[K]]:
    """Whole groups into folds of about equal size, the largest first."""
    folds: list[set[K]] = [set() for _ in range(FOLDS)]
    rows = [0] * FOLDS
    for key, count in Counter(keys).most_common():
        smallest = rows.index(min(rows))
        folds[smallest].add(key)
        rows[smallest] += count
    return [fold for fold in folds if fold]


def balanced_weights(groups: Sequence[Hashable]) -> Floats:
    """Rows of one source share its quirks, so many of them say less than their number."""
    sizes = Counter(groups)
    return np.array([sizes[group] ** -0.5 for group in groups])


def conformal_interval(
    errors: Sequence[tuple[str, float]], alike_from: int | None = None
) -> Floats:
    """The 5% and 95% points of errors, each with its source, moved out for a small sample.

    Sources with `alike_from` rows or more weigh alike. A smaller one weighs by its rows, or it
    would set the tails alone.
    """
    sources, values = zip(*errors, strict=True)
    tail, weights = max(0, _TAIL - 1 / (len(errors) + 1)), balanced_weights(sources)
    if alike_from:
        weights = np.minimum(weights**2, 1 / alike_from)
    return np.quantile(values, [tail, 1 - tail], weights=weights, method="inverted_cdf")
