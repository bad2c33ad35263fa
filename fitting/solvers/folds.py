"""Cross-validation that leaves whole groups out."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from ...models.base.ops import Floats

FOLDS = 5

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


def authors_of(source: str) -> str:
    """Returns what the sources of one team share, which is the part of the name before a dash.

    Those named `llamacpp-` are of many teams, and a fold without them all would lack the engine.
    """
    return source if source.startswith("llamacpp-") else source.partition("-")[0]


def assign_folds(keys: Iterable[K]) -> list[set[K]]:
    """Deals the rows' groups, the largest first, into folds with about equally many rows."""
    folds: list[set[K]] = [set() for _ in range(FOLDS)]
    rows = [0] * FOLDS
    for key, count in Counter(keys).most_common():
        smallest = rows.index(min(rows))
        folds[smallest].add(key)
        rows[smallest] += count
    return [fold for fold in folds if fold]


def held_out_splits(
    rows: Sequence[T], group: Callable[[T], Hashable | None]
) -> Iterator[tuple[list[T], list[T]]]:
    """Yields the rows to fit on and the rows to test on, for each fold.

    A row whose group is None is never left out.
    """
    keyed = [(row, group(row)) for row in rows]
    for fold in assign_folds(key for _, key in keyed if key is not None):
        if seen := [row for row, key in keyed if key not in fold]:
            yield seen, [row for row, key in keyed if key in fold]


def balanced_weights(groups: Sequence[Hashable]) -> Floats:
    """Weighs each row so that n rows of one group count as the square root of n.

    Rows of one source share its quirks, so many of them say less than their number.
    """
    sizes = Counter(groups)
    return np.array([sizes[group] ** -0.5 for group in groups])
