"""Keeps a learned time from falling when one of a kernel's sizes doubles.

A shape's time is the least of its own and of all that doubling leads to. Real kernels have slow
spots rather than fast ones, so this bends fewer times than raising the larger shapes would.
"""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...models.base.ops import AttentionOp, Collective, Conv, Counts, Floats, Gemm, Moe, Op

_LONGEST_CACHE = 2**21  # tokens; under a window, no bound would end the doubling
_MOST_SHAPES = 40_000  # in a level; tiny shapes have so many doubles that they go a few at a time
Places = NDArray[np.intp]


def _sizes(op: Op) -> list[str]:
    match op:
        case AttentionOp():
            return ["batch", "prefix" if op.decode else "new", "heads", "kv_heads"]
        case Collective():
            return ["size_bytes"]
        case Conv():
            return ["batch", "image_size", "inputs", "outputs"]
        case Gemm():
            return ["m", "n", "k", "batch"]
        case Moe():
            return ["m", "n", "k"]
    return ["m", "n"]


class _Level(NamedTuple):
    """The distinct shapes that lie equally many doublings from the smallest."""

    times_s: Floats
    asked: Places  # the caller's rows here
    places: Places  # of those rows, and then of the doubles that came from the level below
    halves: Places  # of each of those doubles, in the level below


def fastest_of_doublings(
    op: Op, timer: Callable[[Op], Floats], least: Callable[[Op], Counts]
) -> Floats:
    """`least` bounds the timer from below and never falls, and so ends the search."""
    sizes = _sizes(op)
    arrays = [f.name for f in fields(op) if isinstance(getattr(op, f.name), np.ndarray)]
    names = sizes + [name for name in arrays if name not in sizes]
    columns = np.broadcast_arrays(*(np.atleast_1d(getattr(op, name)) for name in names))
    asked = np.stack(columns, axis=1).astype(float)
    is_cache = np.array(sizes) == "prefix"  # which doubles with its new token
    depths = np.frexp(asked[:, : len(sizes)] + is_cache)[1].sum(axis=1)

    def shaped(shapes: Floats) -> Op:
        return replace(op, **dict(zip(names, shapes.T, strict=True)))

    levels: list[_Level] = []
    depth, doubles, halves, to_beat_s = depths.min(), asked[:0], np.zeros(0, np.intp), np.zeros(0)
    while len(doubles) or depth <= depths.max():
        rows = np.flatnonzero(depths == depth)
        depth += 1
        if not len(rows) + len(doubles):
            continue
        shapes, places = _distinct(np.concatenate([asked[rows], doubles]))
        if len(shapes) > _MOST_SHAPES + len(asked) > _MOST_SHAPES + 1:
            levels.clear()
            pieces = np.array_split(asked, min(len(asked), 8))
            return np.concatenate(
                [fastest_of_doublings(shaped(each), timer, least) for each in pieces]
            )
        levels.append(_Level(timer(shaped(shapes)), rows, places, halves))
        wanted_s = np.zeros(len(shapes))  # a time above this changes no answer
        np.maximum.at(wanted_s, places, np.append(np.full(len(rows), np.inf), to_beat_s))
        doubles, halves = _doubled(shapes, sizes)
        to_beat_s = np.minimum(wanted_s, levels[-1].times_s)[halves]
        could = least(shaped(doubles)) < to_beat_s
        doubles, halves, to_beat_s = doubles[could], halves[could], to_beat_s[could]

    answers_s = np.empty(len(asked))
    for level, below in zip(levels[::-1], [*levels[-2::-1], levels[0]], strict=True):
        own_s, doubles_s = np.split(level.times_s[level.places], [len(level.asked)])
        answers_s[level.asked] = own_s
        np.minimum.at(below.times_s, level.halves, doubles_s)
    return answers_s


def _doubled(shapes: Floats, sizes: list[str]) -> tuple[Floats, Places]:
    """Each shape with each size doubled in turn, and the row that each came from."""
    doubles, halves = [], []
    for column, name in enumerate(sizes):
        double = shapes.copy()
        double[:, column] = 2 * shapes[:, column] + (name == "prefix")
        most: dict[str, Counts] = {"prefix": _LONGEST_CACHE, "kv_heads": shapes[:, column - 1]}
        halves.append(np.flatnonzero(double[:, column] <= most.get(name, np.inf)))
        doubles.append(double[halves[-1]])
    return np.concatenate(doubles), np.concatenate(halves)


def _distinct(shapes: Floats) -> tuple[Floats, Places]:
    """Each shape once, and where each row's lies among them."""
    as_bytes = shapes.view(f"V{shapes.strides[0]}").ravel()  # far quicker than rows to sort
    _, firsts, places = np.unique(as_bytes, return_index=True, return_inverse=True)
    return shapes[firsts], places
