"""Times in whole picoseconds, by one count such as a step's tokens.

The fluid model reads a few dozen of them, and the compiled event loop takes all. So each lookup has
one formula, which takes either a count or an array of counts, and gives the same times for both.
"""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...models.base.ops import Floats
from .tables import SIZES

WholePs = NDArray[np.int64]
Counts = Any  # An integer, or an array of them.
Times = Any  # A number for an integer, and an array for an array.

_SIZES = SIZES.tolist()


class Polyline:
    """A time at each of `SIZES`, with straight lines between them. A size of 0 takes no time."""

    def __init__(self, times_ps: Floats) -> None:
        self.times_ps = times_ps
        self._times_ps = times_ps.data  # A memoryview gives Python's own floats.

    def __call__(self, size: Counts) -> Times:
        if isinstance(size, np.ndarray):
            return np.interp(size, SIZES, self.times_ps, left=0)
        # This is numpy's own arithmetic, which is several times quicker without it on one size.
        sizes, times_ps = _SIZES, self._times_ps
        end = bisect_right(sizes, size)
        if not 0 < end < len(sizes):
            return times_ps[-1] if end else 0.0
        slope = (times_ps[end] - times_ps[end - 1]) / (sizes[end] - sizes[end - 1])
        return slope * (size - sizes[end - 1]) + times_ps[end - 1]


class Lookup(dict[int, int]):
    """A time by a count, which is rounded to a multiple of `grain_ps` when it is first read."""

    __slots__ = ("_grain_ps", "_time_ps")

    def __init__(self, time_ps: Callable[[Counts], Times], grain_ps: int = 1) -> None:
        self._time_ps = time_ps
        self._grain_ps = grain_ps

    def __missing__(self, count: int) -> int:
        time_ps: int = round(self._time_ps(count) / self._grain_ps) * self._grain_ps
        self[count] = time_ps
        return time_ps

    def below(self, end: int) -> WholePs:
        """Return the time at every count from 0 to just before `end`."""
        grains: Floats = np.rint(self._time_ps(np.arange(float(end))) / self._grain_ps)
        return grains.astype(np.int64) * self._grain_ps


class StepLookups(NamedTuple):
    """All that `StepCosts.step_ps` and its attention times read, for the compiled event loop.

    The arrays have every count that a step can have under the engine's limits. Nano-batches and
    streaming are left out.
    """

    decode_tokens_ps: WholePs
    prefill_tokens_ps: WholePs
    outputs_ps: WholePs
    decode_base_ps: WholePs
    prefill_base_ps: WholePs
    images_ps: WholePs
    host_serial_ps: WholePs
    host_overlapped_ps: WholePs
    knots: NDArray[np.int64]
    decode_slopes_ps: WholePs  # These two have a row for each knot, and one for beyond the last.
    prefill_slopes_ps: WholePs
    # The tokens of all ranks can be millions, so their times are the corners of a `Polyline`.
    cross_dp_sizes: Floats
    cross_dp_ps: Floats

    ranks: int
    decode_query_len: int
    pass_tokens: int
    decode_graph_tokens: int
    prefill_graph_tokens: int
    prefill_launch_ps: int
    adapter_ps: int
    token_ps: int
    prompt_token_ps: int
    decode_pieces_ps: int
    prefill_pieces_ps: int
    eager_ps: int
    eager_decode_ps: int
    eager_prefill_ps: int
    eager_pass_ps: int
    eager_images_ps: int
    mixed_share: float
    reread_saving: float
