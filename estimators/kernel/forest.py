"""Boosted trees as plain arrays, evaluated with numpy.

A tree has at most 64 leaves, numbered from the left, so a set of them is one word. A test that
fails rules out the leaves to its left; a row's leaf is the first that no test rules out.
"""

import base64
import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...models.base.errors import InputError
from ...models.base.ops import Floats

LEAVES = 64
_BLOCK_ROWS = 64  # so that a block's words stay in the CPU's cache
_TYPES = ("u1", "<f4", "u1", "u1", "<f2")  # of the fields of `Trees`, as stored
_MOST_TREES = 4096
_TREE_BYTES = LEAVES * sum(np.dtype(kind).itemsize for kind in _TYPES)


class Trees(NamedTuple):
    """Each array is [tree, 64]. A test sends a row left if its feature is at most the threshold."""

    features: NDArray[np.uint8]
    thresholds: NDArray[np.float32]
    firsts: NDArray[np.uint8]  # the first leaf to the left of each test
    counts: NDArray[np.uint8]  # and how many there are; 0 for a test that is not used
    values: NDArray[np.float32]  # of the leaves

    def packed(self) -> str:
        """The arrays end to end, deflated, in base 64."""
        raw = b"".join(np.asarray(a, kind).tobytes() for a, kind in zip(self, _TYPES, strict=True))
        return base64.b64encode(zlib.compress(raw, 9)).decode()


def _unpacked(packed: str) -> Trees:
    try:
        raw = zlib.decompressobj().decompress(base64.b64decode(packed), _MOST_TREES * _TREE_BYTES)
        count = len(raw) // _TREE_BYTES
        layout = np.dtype(
            [(n, k, (count, LEAVES)) for n, k in zip(Trees._fields, _TYPES, strict=True)]
        )
        trees = Trees(*np.frombuffer(raw, layout).item())
        if (trees.firsts + trees.counts.astype(int)).max() < LEAVES and np.isfinite(
            trees.values
        ).all():
            return trees
    except (ValueError, zlib.error):
        pass
    raise InputError("The calibration's trees are damaged. Make the file again.")


class Forest:
    def __init__(self, packed: str, features: int) -> None:
        trees = _unpacked(packed)
        self._values = trees.values.ravel().astype(np.float32)
        self._offsets = np.arange(len(trees.values)) * LEAVES - 1  # leaves are counted from 1
        one = np.uint64(1)
        spared = ~(
            ((one << trees.counts.astype(np.uint64)) - one) << trees.firsts.astype(np.uint64)
        )
        # For each feature: its thresholds in order, and the leaves left once a value exceeds each.
        self._tables = []
        for feature in range(features):
            tree, test = np.nonzero((trees.features == feature) & (trees.counts > 0))
            thresholds, places = np.unique(trees.thresholds[tree, test], return_inverse=True)
            words = np.full((len(thresholds) + 1, len(trees.values)), ~np.uint64(0))
            np.bitwise_and.at(words, (places + 1, tree), spared[tree, test])
            self._tables.append((thresholds, np.bitwise_and.accumulate(words)))

    def __call__(self, rows: Floats) -> Floats:
        """The sum of the trees for each row of features."""
        bins = [np.searchsorted(t, x) for (t, _), x in zip(self._tables, rows.T, strict=True)]
        # A feature that is the same in every row is looked up once.
        fixed = [
            words[b[0]] for (_, words), b in zip(self._tables, bins, strict=True) if not np.ptp(b)
        ]
        varied = [(words, b) for (_, words), b in zip(self._tables, bins, strict=True) if np.ptp(b)]
        common = np.bitwise_and.reduce([self._tables[0][1][0], *fixed])
        sums = np.empty(len(rows))
        for start in range(0, len(rows), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            alive = np.tile(common, (len(sums[block]), 1))
            for words, each_bin in varied:
                alive &= words[each_bin[block]]
            alive ^= alive - np.uint64(1)  # the bits up to its first leaf, and with it
            leaves = np.bitwise_count(alive)
            sums[block] = self._values.take(self._offsets + leaves).sum(axis=1, dtype=float)
        return sums
