"""The one fitter: a robust fit of constants that are shared down a hierarchy.

Each constant is its starting value, moved by one term for each level of the hierarchy, such as an
engine, its generation and its version. The terms add to the constant's logarithm, which keeps it
positive, or in a signed fit to the constant itself. A prior holds each term at 0 until its rows
insist, so a group with few rows stays near its parent.

The method is Gauss-Newton with iteratively reweighted least squares, under linear constraints.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, sparse

from ...models.base.ops import Floats

NORMAL_TAILS = 1e6  # Student's t with this many degrees of freedom is a normal distribution
_ITERATIONS = 14
# Slopes cost the most and change slowly, so these iterations reuse those of the one before.
_REUSING_SLOPES = (1, 3, 5, 6, 8, 9, 11, 12, 13)
_LONGEST_MOVE = 0.5  # of any term in one iteration
_SETTLED_MOVE = 1e-4  # a fit with extra iterations ends once no term moves further
_NUDGE = 1e-4  # the step of the finite differences
_LEAST_SLOPE = 1e-8  # a smaller one is a rounding error
_RIDGE = 1e-12

# Maps an array with an entry or a row for each measurement to one number for each.
RowFunction = Callable[[Floats], Floats]


def cauchy(noise: float) -> RowFunction:
    """A loss under which a row pulls ever less, the further its error is beyond `noise`.

    A loss is given as the weight of each row's squared error, as a function of that error.
    """
    return lambda error: 1 / (noise**2 + error**2)


def soft_l1(noise: float) -> RowFunction:
    """A convex loss, under which all rows whose error is far beyond `noise` pull equally."""
    return lambda error: 1 / (noise * np.hypot(noise, error))


RUN_LOSS = cauchy(0.07)  # for the log errors of whole runs, some of which are simply broken


class Level(NamedTuple):
    """One level of the hierarchy. No two levels may use the same key."""

    keys: Sequence[Hashable | None]  # each row's group, or None for a row that has none
    spread: Floats  # the prior's scale for each constant's term; 0 fixes the term at 0
    degrees_of_freedom: float = NORMAL_TAILS  # with few, some groups may lie very far out


class Order(NamedTuple):
    """A constraint on two groups with one parent: the terms of `lower` are at most `higher`'s."""

    lower: Hashable
    higher: Hashable
    constants: Sequence[int]  # the indices of the constants that it applies to


class Fit(NamedTuple):
    """What `fit_levels` found, and how sure it is.

    The inverse of `curvature` is the covariance of the `informed` terms in the Laplace
    approximation of the posterior, leaving constraints aside. Other terms keep their priors.
    """

    terms: dict[Hashable, Floats]  # each group's term for each constant
    constants: Floats  # [row, constant], with the terms of all the row's groups applied
    informed: list[tuple[Hashable, int]]  # the group and the constant of each row of `curvature`
    curvature: Floats  # the Gauss-Newton Hessian of the loss and the prior, at the last iteration


def fit_levels(
    errors: RowFunction,
    weights: Floats | float,
    start: Floats,
    levels: Collection[Level],
    orders: Sequence[Order] = (),
    *,
    loss: RowFunction = RUN_LOSS,
    signed: bool = False,
    bounds: tuple[Sequence[float], Sequence[float]] | None = None,
    iterations: int = _ITERATIONS,
) -> Fit:
    """Finds the terms that minimise the weighted loss of all rows, plus the priors.

    `errors` maps the constants of every row, [row, constant], to each row's error. `start` has a
    value for each constant, or a row of them for each row. `bounds` are the lowest and the highest
    value of each constant. A start that lies far from the answer needs more `iterations`.
    """
    width = start.shape[-1]
    level_of = {key: level for level in levels for key in level.keys if key is not None}
    group_index = {key: index for index, key in enumerate(level_of)}
    spread = np.array([level.spread for level in level_of.values()]).ravel()
    freedom = np.repeat([level.degrees_of_freedom for level in level_of.values()], width)

    # Rows that are in the same group at every level form a cell, whose rows all move alike.
    groups = np.array([[group_index.get(key, -1) for key in level.keys] for level in levels]).T
    cell_groups, cells = np.unique(groups, axis=0, return_inverse=True)
    cell_rows = [np.flatnonzero(cells == cell) for cell in range(len(cell_groups))]
    members = (cell_groups[:, :, None] == np.arange(len(group_index))).any(axis=1)
    to_cells = sparse.csr_array(
        sparse.kron(sparse.csr_array(members), sparse.eye_array(width)) @ sparse.diags_array(spread)
    )

    def moved(constants: Floats, by: Floats | float) -> Floats:
        return constants + by if signed else constants * np.exp(by)

    # The constraints are `constrained @ terms <= limits`.
    constrained = _order_matrix(orders, group_index, width) * spread
    limits = np.zeros(len(constrained))
    if bounds:
        cell_starts = np.broadcast_to(start, (len(cells), width))[[rows[0] for rows in cell_rows]]
        down, up = (end - cell_starts if signed else np.log(end / cell_starts) for end in bounds)
        constrained = np.vstack([constrained, to_cells.toarray(), -to_cells.toarray()])
        limits = np.concatenate([limits, up.ravel(), -down.ravel()])

    terms = np.zeros(len(spread))  # in units of their spread
    constants = moved(start, np.zeros((len(cells), width)))
    for iteration in range(iterations):
        error = errors(constants)
        if iteration not in _REUSING_SLOPES:
            slopes = _slopes(errors, constants, moved(constants, _NUDGE), error)
        weighted = slopes * (weights * loss(error))[:, None]
        blocks = np.array([weighted[rows].T @ slopes[rows] for rows in cell_rows])
        pulls = np.concatenate([error[rows] @ weighted[rows] for rows in cell_rows])
        by_cell = sparse.bsr_array((blocks, np.arange(len(blocks)), np.arange(len(blocks) + 1)))
        of_rows = to_cells.T @ (by_cell.tocsr() @ to_cells)
        of_prior = (freedom + 1) / (freedom + terms**2)  # Student's t, reweighted like the rows
        gradient = to_cells.T @ pulls + of_prior * terms
        # Most terms belong to a constant that no row of their group exercises, and stay at 0.
        free = np.flatnonzero(of_rows.diagonal() + np.abs(terms) + np.abs(constrained).sum(axis=0))
        curvature = of_rows.tocsr()[free][:, free].toarray() + np.diag(of_prior[free])
        room = limits - constrained @ terms
        move = _best_move(curvature, gradient[free], constrained[:, free], room)
        longest = np.abs(move * spread[free]).max(initial=_SETTLED_MOVE)
        terms[free] += move * min(1, _LONGEST_MOVE / longest)
        constants = moved(start, (to_cells @ terms).reshape(-1, width)[cells])
        if iteration >= _ITERATIONS and longest <= _SETTLED_MOVE:
            break

    keys = list(group_index)
    return Fit(
        terms=dict(zip(keys, (terms * spread).reshape(-1, width), strict=True)),
        constants=constants,
        informed=[(keys[term // width], term % width) for term in free.tolist()],
        curvature=curvature / np.outer(spread[free], spread[free]),
    )


def _slopes(errors: RowFunction, constants: Floats, nudged: Floats, error: Floats) -> Floats:
    """The derivative of each row's error by each constant's term, from forward differences."""
    slopes = np.empty(constants.shape)
    trial = constants.copy()
    for index in range(constants.shape[1]):
        trial[:, index] = nudged[:, index]
        slopes[:, index] = (errors(trial) - error) / _NUDGE
        trial[:, index] = constants[:, index]
    return np.where(np.abs(slopes) > _LEAST_SLOPE, slopes, 0)


def _order_matrix(orders: Sequence[Order], group_index: dict[Hashable, int], width: int) -> Floats:
    """A matrix from the terms to the amounts by which they break the orders."""
    pairs = [(order, constant) for order in orders for constant in order.constants]
    matrix = np.zeros((len(pairs), len(group_index) * width))
    for row, (order, constant) in zip(matrix, pairs, strict=True):
        row[group_index[order.lower] * width + constant] = 1
        row[group_index[order.higher] * width + constant] = -1
    return matrix


def _best_move(curvature: Floats, gradient: Floats, constrained: Floats, room: Floats) -> Floats:
    """The minimum of a quadratic, subject to `constrained @ move <= room`.

    Its dual is a least-squares problem in Lagrange multipliers that may not be negative.
    """
    root = linalg.cholesky(curvature, lower=True, check_finite=False)
    downhill = linalg.solve_triangular(root, -gradient, lower=True, check_finite=False)
    if len(room):
        normals = linalg.solve_triangular(root, constrained.T, lower=True, check_finite=False)
        # Constraints can repeat each other, as in a chain of orders, so this needs a ridge.
        gram = linalg.cholesky(normals.T @ normals + _RIDGE * np.eye(len(room)), lower=True)
        broken = linalg.solve_triangular(gram, normals.T @ downhill - room, lower=True)
        downhill -= normals @ optimize.nnls(gram.T, broken)[0]
    return np.asarray(linalg.solve_triangular(root.T, downhill, check_finite=False))
