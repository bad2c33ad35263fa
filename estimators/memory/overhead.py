"""The memory that a count of tensors cannot see, learned from measured runs.

A peak is reported at three levels, each of which adds to the one before. `allocated` adds library
workspaces to the tensors, `reserved` adds the blocks that PyTorch's allocator keeps, and `device`
adds the CUDA context. Each addition is linear in the sizes that were counted.

What a job needs is less than that peak. An allocator that is short of memory gives its unused
segments back and tries again, so of its spare blocks only those in split segments stay.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...models.base.ops import Floats
from ...models.base.units import GIB
from ...models.records.calibration import MEMORY_OVERHEAD_TERMS, POOLED, Calibration
from ...models.records.error_model import Groups
from ..posterior import END_CHANCE, Variance, chance_below, posterior_of, quantile
from .job_groups import framework_groups

LEVELS = tuple(MEMORY_OVERHEAD_TERMS)
# The weights as one vector: the level that each belongs to, and the size that it multiplies.
TERMS = [(level, size) for level, sizes in MEMORY_OVERHEAD_TERMS.items() for size in sizes]
# A framework may hold copies of states that the count lacks. Only a site has a weight for that.
TERMS.append(("allocated", "exact"))
NAMES = tuple(map("_".join, TERMS))
# Each level includes those before it, so their weights act on its peak too.
_ACTS_ON = np.array([[own in LEVELS[: at + 1] for own, _ in TERMS] for at in range(len(LEVELS))])
FITS, TIGHT, DOES_NOT_FIT = "fits", "tight", "does not fit"

# The parts whose sizes follow from shapes alone, whatever kernels run.
EXACT_PARTS = ("weights", "master_weights", "optimizer", "gradients", "kv_cache")
_SPLIT_SHARE = 0.25  # of the allocator's spare blocks, which it cannot give back
# Of its need, what a job may add where no peak was logged: on another rank, in an evaluation, or
# as it saves a checkpoint.
_UNCOUNTED_SHARE = 0.05


class Count(NamedTuple):
    """The tensors that were counted on one GPU, in bytes."""

    parts: Mapping[str, float]  # at the peak
    features: Mapping[str, float]  # the sizes that the learned terms multiply
    doubtful_bytes: float = 0  # of the parts, what may not be there at all
    possible_load_bytes: float = 0  # what the GPU may have to hold instead, as the model loads


class Need(NamedTuple):
    """The least memory in which a job runs, in bytes, with the ends of its 90% interval."""

    low: float
    middle: float
    high: float

    def verdict(self, capacity_bytes: float) -> str:
        """A job fits if the whole interval does, and is tight if only a part does."""
        if self.high <= capacity_bytes:
            return FITS
        return TIGHT if self.low <= capacity_bytes else DOES_NOT_FIT

    def oom_chance(self, capacity_bytes: float) -> float:
        """The chance of running out of memory, which a tight job has between 5% and 95%."""
        end = self.high if capacity_bytes > self.middle else self.low
        if not end or end == self.middle:
            return float(self.middle > capacity_bytes)
        ends = math.log(self.middle / capacity_bytes) / abs(math.log(end / self.middle))
        return chance_below(ends * quantile(END_CHANCE))


class Usage(NamedTuple):
    """The bytes at the peak, by level: the estimate, and the ends of its 90% interval."""

    middle: dict[str, float]
    low: dict[str, float]
    high: dict[str, float]
    split_share: float  # of the spare blocks, which stay when memory is short
    possible_load_bytes: float = 0

    @property
    def need(self) -> Need:
        """The tensors and the context, with the spare blocks that stay.

        At the high end they all stay and the context is twice as large, unless the peak on the
        device is known better than that. That end also has room for any load that is possible.
        """
        allocated, reserved, device = self.middle.values()
        spare_bytes = reserved - allocated
        low = device - (allocated - self.low["allocated"]) - (1 - _SPLIT_SHARE) * spare_bytes
        middle = device - (1 - self.split_share) * spare_bytes
        high = self.high["allocated"] + spare_bytes + 2 * (device - reserved)
        high = max(min(high, self.high["device"]), self.possible_load_bytes + device - reserved)
        return Need(low, middle, high + _UNCOUNTED_SHARE * middle)


def overhead_features(parts: Mapping[str, float], distributed: bool) -> dict[str, float]:
    """The sizes in bytes that the learned terms multiply, by the terms' `NAMES`.

    The constant terms are in GiB. Sizes that do not follow from the parts at the peak are 0.
    """
    exact_bytes = sum(parts.get(name, 0) for name in EXACT_PARTS)
    sizes = {name: parts.get(name, 0) for name in ("activations", "logits", "buffers")}
    sizes |= {"once": GIB, "distributed": distributed * GIB, "exact": exact_bytes}
    by_term = {name: sizes.get(size, 0) for name, (_, size) in zip(NAMES, TERMS, strict=True)}
    return by_term | {"exact": exact_bytes}


def term_bytes(features: Mapping[str, float]) -> Floats:
    """The bytes by which each weight raises the peak at each level, as [level, weight]."""
    return np.asarray(_ACTS_ON * [features[name] for name in NAMES])


def fitted_weights(calibration: Calibration, groups: Groups) -> Floats:
    """The weights of a job's framework or, if it was not measured, those that all share."""
    learned = calibration.unseen
    own = learned.get(groups["framework"] or POOLED) or learned.get(POOLED) or MEMORY_OVERHEAD_TERMS
    return np.array([own[level].get(size, 0) for level, size in TERMS])


class MemoryOverhead:
    """The likeliest weights of a job, and their error.

    `groups` come from `job_groups`. A traced module or an engine has none, since no unknown
    training loop adds to its tensors.
    """

    def __init__(self, calibration: Calibration, groups: Groups | None = None) -> None:
        groups = groups or {**framework_groups(), "script": None}
        self._posterior = posterior = posterior_of(calibration.errors.get("memory"), NAMES)
        self._covariances = posterior.prior_covariance(groups), posterior.covariance(groups)
        weights = fitted_weights(calibration, groups) + posterior.shift(groups)
        self._terms: dict[str, dict[str, float]] = {level: {} for level in LEVELS}
        for (level, _), name, weight in zip(TERMS, NAMES, weights.tolist(), strict=True):
            self._terms[level][name] = weight
        self.is_measured = groups["framework"] is not None and (
            groups["framework"] in calibration.unseen or posterior.own_runs(groups, "framework") > 0
        )

    @property
    def context_bytes(self) -> float:
        """The CUDA context of a process on one GPU."""
        return max(self._terms["device"]["device_once"], 0) * GIB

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

    def usage(self, count: Count) -> Usage:
        """The peak of a count of tensors, with its interval."""
        parts, features, doubtful_bytes, load_bytes = count
        usage = self.around(self.middle(parts, features), features, doubtful_bytes)
        return usage._replace(split_share=_SPLIT_SHARE, possible_load_bytes=load_bytes)

    def around(
        self, middle: dict[str, float], features: Mapping[str, float], doubtful_bytes: float = 0
    ) -> Usage:
        """Put an interval around the peak at each level. It never goes below the exact parts.

        The allocator is taken to have given back all that it can, as in a replay of its blocks.
        """
        sizes = term_bytes(features)
        variances = np.transpose([(sizes @ each * sizes).sum(axis=1) for each in self._covariances])
        # With doubtful bytes two cases are equally likely, so each end is one case's 10% point.
        reach = quantile(2 * END_CHANCE - 1 if doubtful_bytes else END_CHANCE)
        usage = Usage(middle, low={}, high={}, split_share=1)
        for (level, size_bytes), variance in zip(middle.items(), variances, strict=True):
            relative = Variance(*variance / max(size_bytes, GIB) ** 2)
            below, above = (self._posterior.deviation(level, relative, up) for up in (False, True))
            low_bytes = size_bytes * math.exp(-reach * below) - doubtful_bytes
            usage.low[level] = max(low_bytes, min(features["exact"], size_bytes))
            usage.high[level] = size_bytes * math.exp(reach * above)
        return usage
