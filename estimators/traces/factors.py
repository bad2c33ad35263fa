"""Factors on measured times, with their error."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...models.base.ops import FloatOrArray, Floats
from ...profilers.traces.gpu_trace import Ids


class Factors(NamedTuple):
    """The factor on each of some times, and the deviation of its logarithm on either side."""

    factor: Floats
    below: Floats
    above: Floats

    @classmethod
    def ones(cls, size: int) -> "Factors":
        """Return factors that change nothing."""
        return cls(np.ones(size), np.zeros(size), np.zeros(size))

    def at(self, places: NDArray[np.integer]) -> "Factors":
        """Return the factors at these places."""
        return Factors(*(column[places] for column in self))

    def put(self, places: NDArray[np.integer], factors: "Factors") -> None:
        """Set the factors at these places."""
        for column, values in zip(self, factors, strict=True):
            column[places] = values

    def on_share(self, share: Floats, rest_deviation: FloatOrArray = 0.0) -> "Factors":
        """Return the factors on whole times, of which these scale only a share."""
        whole = 1 + share * (self.factor - 1)
        rest = (1 - share) / whole
        below, above = (rest * rest_deviation + (1 - rest) * side for side in self[1:])
        return Factors(whole, below, above)


def equal_rows(places: Ids, *columns: NDArray[Any]) -> Iterator[tuple[int, Ids]]:
    """Yield each set of `places` that agree in all the columns, after the first of them."""
    if not len(places):
        return
    ordered = places[np.lexsort([column[places] for column in columns])]
    differs = np.any([np.diff(column[ordered]) for column in columns], axis=0)
    for members in np.split(ordered, np.flatnonzero(differs) + 1):
        yield int(members[0]), members
