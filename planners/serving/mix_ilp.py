"""The integer linear program behind a mix of GPU types.

Its variables are the number of rentals of each layout, and the share of each class of requests that
each layout takes. It minimises the cost, while every class is served and no layout is overloaded.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...models.base.ops import Floats


class GpuLimit(NamedTuple):
    """At most `gpus` may be rented, of which one rental of each layout uses `per_rental`."""

    per_rental: Sequence[int]
    gpus: int


def cheapest_mix(
    loads: Floats, prices: Sequence[float], limits: Sequence[GpuLimit]
) -> tuple[list[int], Floats] | None:
    """Returns each layout's rentals and its share of each class, or None if nothing serves all.

    `loads[layout, class]` is the number of rentals that the whole class would keep busy. It is
    infinite if the layout cannot serve the class.
    """
    from scipy.optimize import Bounds, LinearConstraint, milp

    layouts, classes = loads.shape
    is_able = np.isfinite(loads)
    carried = np.kron(np.eye(layouts), np.ones(classes)) * np.where(is_able, loads, 0).ravel()
    served = np.tile(np.eye(classes), layouts)
    no_shares = np.zeros(loads.size)

    def solve(costs: Floats, capacity: Floats, is_integer: bool) -> Floats | None:
        """The first variables have `costs`, and `capacity` says how much load each can carry."""
        first = np.ones_like(costs)
        constraints = [
            LinearConstraint(np.hstack([np.zeros((classes, len(costs))), served]), 1, 1),
            LinearConstraint(np.hstack([-capacity, carried]), ub=0),
        ]
        if is_integer:
            constraints += [
                LinearConstraint(np.r_[use, no_shares], ub=most) for use, most in limits
            ]
        return milp(
            np.r_[costs, no_shares],
            integrality=np.r_[first * is_integer, no_shares].astype(int),
            bounds=Bounds(0, np.r_[first * np.inf, is_able.ravel()]),
            constraints=constraints,
            options={"mip_rel_gap": 0},
        ).x

    if (cheapest := solve(np.array(prices, float), np.eye(layouts), is_integer=True)) is None:
        return None
    rentals = np.rint(cheapest[:layouts])
    is_able &= rentals[:, None] > 0
    # Rounding up leaves slack. Minimising the highest utilisation gives some of it to every layout.
    balanced = solve(np.ones(1), rentals[:, None], is_integer=False)
    shares = (cheapest if balanced is None else balanced)[-loads.size :].reshape(loads.shape)
    return rentals.astype(int).tolist(), shares.clip(0, 1) * is_able
