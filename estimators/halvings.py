"""Keeps a learned time from falling when the traffic through a kernel doubles."""

from collections.abc import Callable
from dataclasses import fields, replace

import numpy as np
from numpy.typing import NDArray

from ..models.ops import Attend, Collective, Conv, Floats, Gemm, Op

Timer = Callable[[Op], Floats]


def _traffic(op: Op) -> dict[str, int]:
    """The sizes that a workload sets, each with its least value. A model sets the others."""
    match op:
        case Attend():
            return {"batch": 1, **({"prefix": 0} if op.decode else {"new": 1})}
        case Collective():
            return {"size_bytes": 1}
        case Conv():
            return {"batch": 1}
        case Gemm():
            return {"m": 1, "batch": 1}
    return {"m": 1}


def slowest_of_halvings(op: Op, timer: Timer) -> Floats:
    """For each shape, the longest time of it and of all that halving its traffic leads to."""
    traffic = _traffic(op)
    names = [
        field.name
        for field in fields(op)
        if field.name in traffic or isinstance(getattr(op, field.name), np.ndarray)
    ]
    columns = np.broadcast_arrays(*(np.atleast_1d(getattr(op, name)) for name in names))

    def slowest(shapes: Floats, left: list[str]) -> Floats:
        if not left:
            shapes, places = _distinct(shapes)
            return timer(replace(op, **dict(zip(names, shapes.T, strict=True))))[places]
        levels, halves = _levels(shapes, names.index(left[0]), traffic[left[0]])
        ends = np.cumsum([len(level) for level in levels])[:-1]
        times_s = np.split(slowest(np.concatenate(levels), left[1:]), ends)
        longest_s = times_s.pop()
        for own_s, half in zip(reversed(times_s), reversed(halves), strict=True):
            longest_s = np.maximum(own_s, np.append(longest_s, 0.0)[half])
        return longest_s

    return slowest(np.stack(columns, axis=1).astype(float), list(traffic))


def _distinct(shapes: Floats) -> tuple[Floats, NDArray[np.intp]]:
    """Each shape once, and where each row's lies among them."""
    as_bytes = shapes.view(f"V{shapes.strides[0]}").ravel()  # far quicker than rows to sort
    _, firsts, places = np.unique(as_bytes, return_index=True, return_inverse=True)
    return shapes[firsts], places


def _levels(shapes: Floats, column: int, least: int) -> tuple[list[Floats], list[NDArray[np.intp]]]:
    """Ever smaller shapes, and where each one's half lies in the next level; -1 if it has none."""
    levels, halves = [shapes], []
    while (can_halve := shapes[:, column] >= max(2 * least, 1)).any():
        shapes = shapes[can_halve]
        shapes[:, column] //= 2
        shapes, places = _distinct(shapes)
        half = np.full(len(can_halve), -1)
        half[can_halve] = places
        halves.append(half)
        levels.append(shapes)
    return levels, halves
