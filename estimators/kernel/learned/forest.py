"""Boosted trees as plain arrays, which numpy evaluates without walking them.

A tree has at most 64 leaves, numbered from the left, so a set of leaves is one 64-bit mask. A split
that sends a row right rules out the leaves to its left, and the row ends in the first leaf that no
split rules out. So one lookup for each feature, and the AND of those masks, evaluates all trees.
"""

import base64
import zlib
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....models.base.errors import InputError
from ....models.base.ops import Floats

LEAVES = 64
_BLOCK_ROWS = 64  # The masks of this many rows stay in the CPU's cache.
_STORED_TYPES = ("u1", "<f4", "u1", "u1", "<f2")  # There is one for each field of `Trees`.
_MAX_TREES = 4096
_TREE_BYTES = LEAVES * np.dtype(",".join(_STORED_TYPES)).itemsize
_ONE = np.uint64(1)


class Trees(NamedTuple):
    """Arrays of [tree, 64]. A split sends a row left if its feature is at most the threshold."""

    features: NDArray[np.uint8]
    thresholds: NDArray[np.float32]
    firsts: NDArray[np.uint8]  # The first leaf to the left of each split.
    counts: NDArray[np.uint8]  # The number of leaves to its left, or 0 for an unused split.
    values: NDArray[np.float32]  # The value of each leaf.

    def packed(self) -> str:
        """Return the arrays end to end, deflated and in base 64, as a calibration stores them."""
        raw = b"".join(array.tobytes() for array in map(np.asarray, self, _STORED_TYPES))
        return base64.b64encode(zlib.compress(raw, 9)).decode()


def _unpacked(packed: str) -> Trees:
    with suppress(ValueError, zlib.error):
        raw = zlib.decompressobj().decompress(base64.b64decode(packed), _MAX_TREES * _TREE_BYTES)
        shape = len(raw) // _TREE_BYTES, LEAVES
        layout = np.dtype([("", stored, shape) for stored in _STORED_TYPES])
        trees = Trees(*np.frombuffer(raw, layout).item())
        last_leaf = (trees.firsts + trees.counts.astype(int)).max()
        if last_leaf < LEAVES and np.isfinite(trees.values).all():
            return trees
    raise InputError("The calibration's trees are damaged. Make the file again.")


class Forest:
    """Packed trees over a number of features, ready to be called on rows."""

    def __init__(self, packed: str, features: int) -> None:
        trees = _unpacked(packed)
        self._values = trees.values.ravel().astype(np.float32)
        self._offsets = np.arange(len(trees.values)) * LEAVES - 1  # Leaves are counted from 1.
        ruled_out = ((_ONE << trees.counts) - _ONE) << trees.firsts
        # Each feature has its thresholds in order, and for each bin between them the leaves that
        # remain, as [bin, tree].
        self._tables = []
        for feature in range(features):
            tree, split = np.nonzero((trees.features == feature) & (trees.counts > 0))
            thresholds, bins = np.unique(trees.thresholds[tree, split], return_inverse=True)
            masks = np.full((len(thresholds) + 1, len(trees.values)), ~np.uint64(0))
            np.bitwise_and.at(masks, (bins + 1, tree), ~ruled_out[tree, split])
            self._tables.append((thresholds, np.bitwise_and.accumulate(masks)))

    def __call__(self, rows: Floats) -> Floats:
        """Return the sum of the trees for each row of features."""
        common = np.full(len(self._offsets), ~np.uint64(0))
        varied = []
        for (thresholds, masks), column in zip(self._tables, rows.T, strict=True):
            bins = np.searchsorted(thresholds, column)
            if np.ptp(bins):
                varied.append((masks, bins))
            else:  # A feature that is the same in every row is looked up once.
                common &= masks[bins[0]]
        sums = np.empty(len(rows))
        for start in range(0, len(rows), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            remaining = np.tile(common, (len(sums[block]), 1))
            for masks, bins in varied:
                remaining &= masks[bins[block]]
            remaining ^= remaining - _ONE  # This sets the bits up to and with the first leaf.
            leaves = np.bitwise_count(remaining)
            sums[block] = self._values.take(self._offsets + leaves).sum(axis=1, dtype=float)
        return sums
