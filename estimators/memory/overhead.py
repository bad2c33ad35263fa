"""What a count of tensors cannot see, learned from measured runs.

That is library workspaces, blocks that the allocator keeps, and the driver's context. Each is
linear in the sizes that were counted, and adds to the one before: allocated, reserved, device.
"""

from collections.abc import Mapping
from typing import NamedTuple

from ...models.base.units import GIB
from ...models.records.calibration import MEMORY_OVERHEAD_TERMS, POOLED, Calibration

LEVELS = tuple(MEMORY_OVERHEAD_TERMS)
EXACT_PARTS = ("weights", "master_weights", "optimizer", "gradients", "kv_cache")
_EXACT_DOUBT = 0.4  # how much of the exactly known bytes counts towards the scale of an error
_TEN_OVER_FIVE_PER_CENT = 1.28 / 1.645  # of a normal distribution
_ASSUMED_SPREAD = (0.7, 1.4)


class Usage(NamedTuple):
    """Bytes at the peak, at each level, with the ends of their 90% intervals."""

    middle: dict[str, float]
    low: dict[str, float]
    high: dict[str, float]

    @property
    def low_bytes(self) -> float:
        """Short of memory, the allocator gives its spare blocks back."""
        return self.low["allocated"] + self.middle["device"] - self.middle["reserved"]


def overhead_features(parts: Mapping[str, float], distributed: bool) -> dict[str, float]:
    exact = sum(parts.get(name, 0) for name in EXACT_PARTS)
    sizes = {name: parts.get(name, 0) for name in ("activations", "logits", "buffers")}
    return sizes | {"once": GIB, "distributed": distributed * GIB, "exact": exact}


def error_scale(size_bytes: float, exact_bytes: float) -> float:
    return max(size_bytes - (1 - _EXACT_DOUBT) * exact_bytes, _EXACT_DOUBT * size_bytes)


class MemoryOverhead:
    """The learned terms of one framework; for any other, those that all of them share."""

    def __init__(self, calibration: Calibration, framework: str = POOLED) -> None:
        self.is_measured = framework != POOLED and framework in calibration.unseen
        self._weights = (
            calibration.unseen.get(framework)
            or calibration.unseen.get(POOLED)
            or MEMORY_OVERHEAD_TERMS
        )
        spreads = calibration.spreads.get(
            f"memory/{'model' if self.is_measured else 'framework'}", {}
        )
        self._spreads = {level: spreads.get(level, _ASSUMED_SPREAD) for level in LEVELS}

    def middle(self, parts: Mapping[str, float], sizes: Mapping[str, float]) -> dict[str, float]:
        levels, size_bytes = {}, sum(parts.values())
        for level in LEVELS:
            gap_bytes = sum(weight * sizes[name] for name, weight in self._weights[level].items())
            size_bytes += gap_bytes if level == "allocated" else max(gap_bytes, 0)
            levels[level] = size_bytes = max(size_bytes, sizes["exact"])
        return levels

    @property
    def context_bytes(self) -> float:
        """What the driver takes in a process on one GPU."""
        return max(self._weights["device"]["once"], 0) * GIB

    def usage(
        self, parts: Mapping[str, float], distributed: bool, doubtful_bytes: float = 0
    ) -> Usage:
        """`doubtful_bytes` of the parts may not be there at all."""
        sizes = overhead_features(parts, distributed)
        return self.around(self.middle(parts, sizes), sizes["exact"], doubtful_bytes)

    def around(
        self, middle: dict[str, float], exact_bytes: float, doubtful_bytes: float = 0
    ) -> Usage:
        low, high = {}, {}
        for level, size_bytes in middle.items():
            scale, (below, above) = error_scale(size_bytes, exact_bytes), self._spreads[level]
            if doubtful_bytes:  # two equal cases, so each end is one case's 10% point
                scale *= _TEN_OVER_FIVE_PER_CENT
            short_bytes = (1 - min(below, 1)) * scale + doubtful_bytes
            low[level] = max(size_bytes - short_bytes, min(exact_bytes, size_bytes))
            high[level] = size_bytes + (max(above, 1) - 1) * scale
        return Usage(middle, low, high)


FITS, TIGHT, DOES_NOT_FIT = "fits", "tight", "does not fit"


def verdict(low_bytes: float, high_bytes: float, capacity_bytes: float) -> str:
    if high_bytes <= capacity_bytes:
        return FITS
    return TIGHT if low_bytes <= capacity_bytes else DOES_NOT_FIT
