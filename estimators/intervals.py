"""The 90% interval around an estimate, and what a result says about how sure it is.

`posterior.py` finds an estimate's `Spread`, and `Spread.around` turns that into an interval.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple


class Spread(NamedTuple):
    """The two factors on an estimate between which 90% of measurements lie."""

    low: float
    high: float

    def widened(self, exponent: float) -> "Spread":
        """Stretch both ends on a log scale, for an estimate that is less sure than its group's."""
        return Spread(self.low**exponent, self.high**exponent)

    def around(
        self, estimate: float, floor: float = 0, ceiling: float = math.inf
    ) -> tuple[float, float]:
        """Return the interval of an estimate, cut off at its physical limits."""
        return max(estimate * self.low, floor), min(estimate * self.high, ceiling)

    def margins(self, uncertain: float) -> tuple[float, float]:
        """Return how far an interval reaches below and above an estimate.

        This suits a sum, such as a peak of memory, of which only the amount `uncertain` can be off.
        """
        return (1 - self.low) * uncertain, (self.high - 1) * uncertain


ASSUMED_SPREAD = Spread(0.5, 2.0)  # It stands in where too few rows were measured.


@dataclass(frozen=True)
class Certainty:
    """What a result says about how sure it is."""

    basis: str  # The GPU's constants are "measured", "transferred" from its kin, or "datasheet".
    step_time_interval: tuple[float, float]  # The factors on the estimated time of a step.
    overheads_from: str  # The engine version or framework whose constants were used.
    unchecked: tuple[str, ...]  # The mechanisms in use that no measurement covers.


def make_certainty(
    basis: str, spread: Spread, overheads_from: str, uses: Mapping[str, object]
) -> Certainty:
    """Describe an estimate. `uses` says of each unmeasured mechanism whether it relies on it."""
    unchecked = tuple(name for name, is_used in uses.items() if is_used)
    return Certainty(basis, (spread.low, spread.high), overheads_from, unchecked)


def least_certain(certainties: Sequence[Certainty]) -> Certainty:
    """Return the certainty of a whole: that of its widest part, with all that is unchecked."""
    widest_part = max(certainties, key=lambda part: part.step_time_interval[1])
    unchecked = dict.fromkeys(name for part in certainties for name in part.unchecked)
    return replace(widest_part, unchecked=tuple(unchecked))
