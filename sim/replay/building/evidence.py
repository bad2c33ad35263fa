"""How closely recorded times must agree to show a dependency, and searches through them."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....models.base.ops import Floats
from ....profilers.traces.gpu_trace import Flags, Ids

DELAYED_US = 5.0  # work that starts this long after its launch and its turn was waiting
PROMPT_US = 20.0  # a waiting stream or a spinning thread goes on within this
LONG_US = 100.0  # a call or a pause that lasts longer is doing more than its usual work
WAKING_US = 2000.0  # a thread may take this long to get a core again
LATENCY_US = 2.0  # from a launch's return to its kernel's start, where the trace cannot tell
ROUNDING_US = 1.01  # older traces count whole microseconds


def tolerance_us(waited_us: Floats) -> Floats:
    """Return how far the end of a wait may be from its cause. A long wait ends in a wake-up."""
    return PROMPT_US + 0.05 * waited_us


def median(values: Floats, default: float) -> float:
    """Return the median, or the default if there are no values."""
    return float(np.median(values)) if len(values) else default


def begins_run(*columns: NDArray[Any]) -> Flags:
    """Mark the rows that differ from the row before."""
    begins = np.ones(len(columns[0]), bool)
    begins[1:] = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    return begins


def runs(column: Ids) -> dict[int, slice]:
    """Return the rows of each value in a sorted column."""
    bounds = [*np.flatnonzero(begins_run(column)).tolist(), len(column)]
    return {int(column[a]): slice(a, b) for a, b in pairwise(bounds)}


def last_marked(is_marked: Flags, group: Ids) -> Ids:
    """Return, for each row, the last marked row up to it in its run of `group`, or -1."""
    found = np.maximum.accumulate(np.where(is_marked, np.arange(len(group)), -1))
    return np.where(group[found] == group, found, -1)


def greatest(count: int, index: Ids, values: Floats) -> Floats:
    """Return the greatest of the values with each index, or minus infinity."""
    found = np.full(count, -np.inf)
    np.maximum.at(found, index, values)
    return found
