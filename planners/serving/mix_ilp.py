"""The integer programme behind a mix of GPU types."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...models.base.ops import Floats
from ...models.traffic.sharing import Ints


class GpuLimit(NamedTuple):
    """Of GPUs. `each` says how many of them one rental of each kind uses."""

    each: Sequence[int]
    most: int


def cheapest_mix(
    loads: Floats, prices: Sequence[float], limits: Sequence[GpuLimit]
) -> tuple[list[int], Floats] | None:
    """The rentals of each kind, and its share of each class of requests. None if nothing serves.

    `loads[kind, class]` is how many rentals the whole class would keep busy, or infinite.
    """
    from scipy.optimize import Bounds, LinearConstraint, milp

    (kinds, classes), is_able = loads.shape, np.isfinite(loads)
    carried = np.kron(np.eye(kinds), np.ones(classes)) * np.where(is_able, loads, 0).ravel()
    served = np.hstack([np.zeros((classes, kinds)), np.tile(np.eye(classes), kinds)])
    none = np.zeros(loads.size)
    found = milp(
        np.r_[prices, none],
        integrality=np.r_[np.ones(kinds), none].astype(int),
        bounds=Bounds(0, np.r_[np.full(kinds, np.inf), is_able.ravel()]),
        constraints=[
            LinearConstraint(served, 1, 1),
            LinearConstraint(np.hstack([-np.eye(kinds), carried]), ub=0),
            *(LinearConstraint(np.r_[each, none], ub=most) for each, most in limits),
        ],
        options={"mip_rel_gap": 0},
    )
    if found.x is None:
        return None
    rentals = np.rint(found.x[:kinds]).astype(int)
    shares = found.x[kinds:].reshape(loads.shape).clip(0, 1) * (rentals[:, None] > 0)
    return rentals.tolist(), _evened(loads, rentals, shares)


def _evened(loads: Floats, rentals: Ints, shares: Floats) -> Floats:
    """The shares that leave the busiest kind least busy, so that rounding's slack helps all."""
    from scipy.optimize import linprog

    (kinds, classes), is_able = loads.shape, np.isfinite(loads) & (rentals[:, None] > 0)
    carried = np.kron(np.eye(kinds), np.ones(classes)) * np.where(is_able, loads, 0).ravel()
    found = linprog(
        np.r_[1, np.zeros(loads.size)],
        A_ub=np.hstack([-rentals[:, None], carried]),
        b_ub=np.zeros(kinds),
        A_eq=np.hstack([np.zeros((classes, 1)), np.tile(np.eye(classes), kinds)]),
        b_eq=np.ones(classes),
        bounds=[(0, None), *((0, float(able)) for able in is_able.ravel())],
    )
    return shares if found.x is None else found.x[1:].reshape(loads.shape).clip(0, 1)
