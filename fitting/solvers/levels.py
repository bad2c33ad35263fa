"""A robust fit of positive constants that are shared down a hierarchy.

Each constant's logarithm is a sum of one term for each level, such as an engine, its generation
and its version. A term moves from 0 only as far as its rows insist, so a group with few rows
stays near its parent.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, sparse

from ...models.base.ops import Floats

_ITERATIONS = 14
_NEW_SLOPES_AT = (0, 2, 4, 7, 10)  # of those; slopes change slowly, and cost the most
_NOISE = 0.07  # the usual log error of a row; larger ones count ever less
_LONGEST_MOVE = 0.5
_NUDGE = 1e-4
_LEAST_SLOPE = 1e-8  # a smaller one is rounding
_RIDGE = 1e-12
NORMAL_TAILS = 1e6


class Level(NamedTuple):
    keys: Sequence[Hashable | None]  # each row's group, or None where it has none
    spread: Floats  # for each constant, how far its log usually lies from the parent's
    freedom: float = NORMAL_TAILS  # of Student's t; with little, a few groups may lie very far out


class Order(NamedTuple):
    """Two groups with one parent, of which the first may have no higher constants."""

    lower: Hashable
    higher: Hashable
    constants: Sequence[int]  # the places of those that are held so


Terms = dict[Hashable, Floats]


def fit_levels(
    errors: Callable[[Floats], Floats],
    weights: Floats,
    start: Floats,
    levels: Sequence[Level],
    orders: Sequence[Order] = (),
) -> Terms:
    """`errors` maps each row's constants, [row, constant], to its log error. Returns log terms."""
    width = len(start)
    level_of = {key: level for level in levels for key in level.keys if key is not None}
    places = {key: place for place, key in enumerate(level_of)}
    spread = np.array([level.spread for level in level_of.values()]).ravel()
    freedom = np.repeat([level.freedom for level in level_of.values()], width)
    # Rows that are in the same group at every level form a cell, and have the same constants.
    groups = np.array([[places.get(key, -1) for key in level.keys] for level in levels]).T
    cell_groups, cells = np.unique(groups, axis=0, return_inverse=True)
    members = (cell_groups[:, :, None] == np.arange(len(places))).any(axis=1)
    to_cells = sparse.csr_array(
        sparse.kron(sparse.csr_array(members), sparse.eye_array(width)) @ sparse.diags_array(spread)
    )
    cell_rows = [np.flatnonzero(cells == cell) for cell in range(len(cell_groups))]
    excess = _excess(orders, places, spread)
    terms = np.zeros(len(spread))  # in units of their spread

    for turn in range(_ITERATIONS):
        constants = (start * np.exp(to_cells @ terms).reshape(-1, width))[cells]
        error = errors(constants)
        if turn in _NEW_SLOPES_AT:
            slopes = _slopes(errors, constants, error)
        weighted = slopes * (weights / (_NOISE**2 + error**2))[:, None]  # a Cauchy loss
        blocks = np.array([weighted[rows].T @ slopes[rows] for rows in cell_rows])
        pulls = np.concatenate([error[rows] @ weighted[rows] for rows in cell_rows])
        by_cell = sparse.bsr_array((blocks, np.arange(len(blocks)), np.arange(len(blocks) + 1)))
        curvature = to_cells.T @ (by_cell.tocsr() @ to_cells)
        prior = (freedom + 1) / (freedom + terms**2)
        gradient = to_cells.T @ pulls + prior * terms
        # Most terms belong to a constant that no row of their group exercises, and stay at 0.
        free = np.flatnonzero(curvature.diagonal() + np.abs(terms) + np.abs(excess).sum(axis=0))
        curvature = curvature.tocsr()[free][:, free].toarray()
        curvature[np.diag_indices(len(free))] += prior[free]
        move = _best_move(curvature, gradient[free], excess[:, free], -excess @ terms)
        longest = np.abs(move * spread[free]).max(initial=1e-9)
        terms[free] += move * min(1, _LONGEST_MOVE / longest)
    return dict(zip(places, (terms * spread).reshape(-1, width), strict=True))


def _slopes(errors: Callable[[Floats], Floats], constants: Floats, error: Floats) -> Floats:
    """Of each row's error, by the log of each of its constants."""
    slopes, nudged = np.empty(constants.shape), constants.copy()
    for place in range(constants.shape[1]):
        nudged[:, place] *= np.exp(_NUDGE)
        slopes[:, place] = (errors(nudged) - error) / _NUDGE
        nudged[:, place] = constants[:, place]
    return np.where(np.abs(slopes) > _LEAST_SLOPE, slopes, 0)


def _excess(orders: Sequence[Order], places: dict[Hashable, int], spread: Floats) -> Floats:
    """A matrix from the terms to the amounts by which they break the orders."""
    width = len(spread) // len(places)
    pairs = [(order, constant) for order in orders for constant in order.constants]
    excess = np.zeros((len(pairs), len(spread)))
    for row, (order, constant) in zip(excess, pairs, strict=True):
        row[places[order.lower] * width + constant] = 1
        row[places[order.higher] * width + constant] = -1
    return excess * spread


def _best_move(curvature: Floats, gradient: Floats, excess: Floats, room: Floats) -> Floats:
    """The minimum of a quadratic, subject to `excess @ move <= room`.

    Its dual is a least-squares problem in multipliers that may not be negative.
    """
    root = linalg.cholesky(curvature, lower=True, check_finite=False)
    downhill = linalg.solve_triangular(root, -gradient, lower=True, check_finite=False)
    if len(room):
        normals = linalg.solve_triangular(root, excess.T, lower=True, check_finite=False)
        # Orders can repeat each other, as in a chain, so their products need a ridge.
        products = linalg.cholesky(normals.T @ normals + _RIDGE * np.eye(len(room)), lower=True)
        broken = linalg.solve_triangular(products, normals.T @ downhill - room, lower=True)
        downhill -= normals @ optimize.nnls(products.T, broken)[0]
    return np.asarray(linalg.solve_triangular(root.T, downhill, check_finite=False))
