"""The memory that a count of tensors cannot see, learned from measured runs.

A peak is reported at three levels, each of which adds to the one before. `allocated` adds library
workspaces to the tensors, `reserved` adds the blocks that PyTorch's allocator keeps, and `device`
adds the CUDA context. Each addition is linear in the sizes that were counted.
"""

from collections.abc import Mapping
from typing import NamedTuple

from ...models.base.units import GIB
from ...models.records.calibration import MEMORY_OVERHEAD_TERMS, POOLED, Calibration
from ..intervals import Spread, measured_spreads, widest

LEVELS = tuple(MEMORY_OVERHEAD_TERMS)
FITS, TIGHT, DOES_NOT_FIT = "fits", "tight", "does not fit"

# The parts whose sizes follow from shapes alone, whatever kernels run.
_EXACT_PARTS = ("weights", "master_weights", "optimizer", "gradients", "kv_cache")
_EXACT_WEIGHT = 0.4  # the share of those parts that counts towards the scale of an error
_TEN_OVER_FIVE_PER_CENT = 1.28 / 1.645  # the ratio of those two tails' normal quantiles
_ASSUMED_SPREAD = Spread(0.7, 1.4)


class Usage(NamedTuple):
    """The bytes at the peak, by level: the estimate, and the ends of its 90% interval."""

    middle: dict[str, float]
    low: dict[str, float]
    high: dict[str, float]

    @property
    def low_bytes(self) -> float:
        """The least GPU that may run the job: short of memory, the allocator frees spare blocks."""
        return self.low["allocated"] + self.middle["device"] - self.middle["reserved"]


def overhead_features(parts: Mapping[str, float], distributed: bool) -> dict[str, float]:
    """The sizes in bytes that the learned terms multiply. The two constant terms are in GiB."""
    exact_bytes = sum(parts.get(name, 0) for name in _EXACT_PARTS)
    sizes = {name: parts.get(name, 0) for name in ("activations", "logits", "buffers")}
    return sizes | {"once": GIB, "distributed": distributed * GIB, "exact": exact_bytes}


def error_scale(size_bytes: float, exact_bytes: float) -> float:
    """The bytes of a peak that its error is proportional to. Exact parts count for less."""
    return max(size_bytes - (1 - _EXACT_WEIGHT) * exact_bytes, _EXACT_WEIGHT * size_bytes)


class MemoryOverhead:
    """The learned terms of one framework or, if it was not measured, those that all share."""

    def __init__(self, calibration: Calibration, framework: str = POOLED) -> None:
        learned = calibration.unseen
        self.is_measured = framework != POOLED and framework in learned
        self._terms = learned.get(framework) or learned.get(POOLED) or MEMORY_OVERHEAD_TERMS
        # A measured framework errs as on a model left out of the fit; any other, as a whole
        # framework left out.
        group = "memory/model" if self.is_measured else "memory/framework"
        spreads = measured_spreads(calibration, group)
        self._spreads = {level: widest(spreads.get(level, _ASSUMED_SPREAD)) for level in LEVELS}

    @property
    def context_bytes(self) -> float:
        """The CUDA context of a process on one GPU."""
        return max(self._terms["device"]["once"], 0) * GIB

    def middle(self, parts: Mapping[str, float], features: Mapping[str, float]) -> dict[str, float]:
        """The estimated peak at each level, given the counted parts and their features."""
        levels = {}
        size_bytes = sum(parts.values())
        for level in LEVELS:
            gap_bytes = sum(term * features[name] for name, term in self._terms[level].items())
            # The count of tensors may be too high, but no later level is below the one before.
            size_bytes += gap_bytes if level == "allocated" else max(gap_bytes, 0)
            levels[level] = size_bytes = max(size_bytes, features["exact"])
        return levels

    def usage(
        self, parts: Mapping[str, float], distributed: bool, doubtful_bytes: float = 0
    ) -> Usage:
        """The peak of these counted parts, of which `doubtful_bytes` may not be there at all."""
        features = overhead_features(parts, distributed)
        return self.around(self.middle(parts, features), features["exact"], doubtful_bytes)

    def around(
        self, middle: dict[str, float], exact_bytes: float, doubtful_bytes: float = 0
    ) -> Usage:
        """Put an interval around the peak at each level. It never goes below the exact parts."""
        usage = Usage(middle, low={}, high={})
        for level, size_bytes in middle.items():
            scale = error_scale(size_bytes, exact_bytes)
            if doubtful_bytes:  # two cases are equally likely, so each end is one case's 10% point
                scale *= _TEN_OVER_FIVE_PER_CENT
            below_bytes, above_bytes = self._spreads[level].margins(scale)
            low_bytes = size_bytes - (below_bytes + doubtful_bytes)
            usage.low[level] = max(low_bytes, min(exact_bytes, size_bytes))
            usage.high[level] = size_bytes + above_bytes
        return usage


def verdict(low_bytes: float, high_bytes: float, capacity_bytes: float) -> str:
    """A job fits if the whole interval of its peak does, and is tight if only a part does."""
    if high_bytes <= capacity_bytes:
        return FITS
    return TIGHT if low_bytes <= capacity_bytes else DOES_NOT_FIT
