"""Keeps a learned time from falling when one of a kernel's sizes doubles.

A shape's time is the least of its own and of all that doubling leads to. Real kernels have slow
spots rather than fast ones, so this bends fewer times than raising the larger shapes would.

The search is a branch and bound. It goes up one level of doublings at a time, so that a shape that
several others lead to is timed once, and then hands the least times back down.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....models.base.ops import Collective, FloatOrArray, Floats, Op

_MAX_PREFIX = 2**21  # Under a sliding window, no bound would end the doubling of cached tokens.
_MAX_SHAPES = 40_000  # Tiny shapes have so many doubles in a level that they go a few at a time.
_DECODE_SIZES = ["batch", "prefix", "heads", "kv_heads"]
# The fields that may double, by the kind of operator.
_SIZES = {
    "gemm": ["m", "n", "k", "batch"],
    "moe": ["m", "n", "k"],
    "attention_prefill": ["batch", "new", "heads", "kv_heads"],
    "attention_decode": _DECODE_SIZES,
    "latent_attention_decode": _DECODE_SIZES,
    "conv": ["batch", "image_size", "inputs", "outputs"],
    "rowwise": ["m", "n"],
    "latent_attention_prefill": ["batch", "new"],
    "sparse_attention": ["batch", "new"],
    "delta_rule_prefill": ["batch", "new", "heads"],
    "delta_rule_decode": ["batch", "heads"],
    "mamba2_prefill": ["batch", "heads"],  # Half a chunk really takes longer than a whole one.
    "conv1d_prefill": ["batch", "new", "channels"],
    "conv1d_decode": ["batch", "channels"],
    "indexer_scores": ["batch", "new", "prefix"],
    "indexer_top_k": ["batch", "new", "prefix"],
}
Indices = NDArray[np.intp]


class _Level(NamedTuple):
    """The distinct shapes that lie equally many doublings from the smallest."""

    times_s: Floats
    asked: Indices  # The caller's rows that lie on this level.
    places: Indices  # Where in `times_s` those rows lie, and then the doubles of the level below.
    halves: Indices  # Where in the level below each of those doubles came from.


def fastest_of_doublings(
    op: Op, timer: Callable[[Op], Floats], bound: Callable[[Op], FloatOrArray]
) -> Floats:
    """Return for each of an operator's shapes the least time of any shape that doubling leads to.

    `bound` must lie below `timer` and never fall as a size doubles, so that it ends the search.
    """
    sizes = ["size_bytes"] if isinstance(op, Collective) else _SIZES.get(op.kind)
    if not sizes:  # A whole layer has no single size to double.
        return timer(op)
    arrays = [name for name, value in vars(op).items() if isinstance(value, np.ndarray)]
    names = list(dict.fromkeys(sizes + arrays))
    asked = np.column_stack(np.broadcast_arrays(*(getattr(op, name) for name in names)))
    asked = asked.astype(float)
    is_prefix = np.array(sizes) == "prefix"  # It doubles together with its one new token.
    depths = np.frexp(asked[:, : len(sizes)] + is_prefix)[1].sum(axis=1)

    def shaped(shapes: Floats) -> Op:
        return replace(op, **dict(zip(names, shapes.T, strict=True)))

    levels: list[_Level] = []
    depth = depths.min()
    # The doubles that the last level led to, where each came from, and the time that it must beat.
    doubles, halves, to_beat_s = asked[:0], np.zeros(0, np.intp), np.zeros(0)
    while len(doubles) or depth <= depths.max():
        rows = np.flatnonzero(depths == depth)
        depth += 1
        if not len(rows) + len(doubles):
            continue
        shapes, places = _distinct(np.concatenate([asked[rows], doubles]))
        if len(asked) > 1 and len(shapes) > _MAX_SHAPES + len(asked):
            levels.clear()
            pieces = np.array_split(asked, min(len(asked), 8))
            return np.concatenate(
                [fastest_of_doublings(shaped(piece), timer, bound) for piece in pieces]
            )
        times_s = timer(shaped(shapes))
        levels.append(_Level(times_s, rows, places, halves))
        useful_below_s = np.zeros(len(shapes))  # A time above this changes no answer.
        np.maximum.at(useful_below_s, places, np.append(np.full(len(rows), np.inf), to_beat_s))
        doubles, halves = _doubled(shapes, sizes)
        to_beat_s = np.minimum(useful_below_s, times_s)[halves]
        may_win = bound(shaped(doubles)) < to_beat_s
        doubles, halves, to_beat_s = doubles[may_win], halves[may_win], to_beat_s[may_win]

    answers_s = np.empty(len(asked))
    while levels:
        level = levels.pop()
        answers_s[level.asked], doubles_s = np.split(
            level.times_s[level.places], [len(level.asked)]
        )
        if levels:
            np.minimum.at(levels[-1].times_s, level.halves, doubles_s)
    return answers_s


def _doubled(shapes: Floats, sizes: list[str]) -> tuple[Floats, Indices]:
    """Return each shape with each size doubled in turn, and the row that each came from."""
    doubles = []
    halves = []
    for column, name in enumerate(sizes):
        double = shapes.copy()
        double[:, column] = 2 * shapes[:, column] + (name == "prefix")
        # KV heads cannot outnumber the query heads, which are in the column before.
        limits: dict[str, FloatOrArray] = {"prefix": _MAX_PREFIX, "kv_heads": shapes[:, column - 1]}
        halves.append(np.flatnonzero(double[:, column] <= limits.get(name, np.inf)))
        doubles.append(double[halves[-1]])
    return np.concatenate(doubles), np.concatenate(halves)


def _distinct(shapes: Floats) -> tuple[Floats, Indices]:
    """Return each shape once, and where each row lies among them."""
    as_bytes = shapes.view(f"V{shapes.strides[0]}").ravel()  # Bytes sort far quicker than rows.
    _, firsts, places = np.unique(as_bytes, return_index=True, return_inverse=True)
    return shapes[firsts], places
