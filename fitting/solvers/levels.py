"""The one fitter: a robust fit of constants that are shared down a hierarchy.

Each constant is its starting value, moved by one term for each level of the hierarchy, such as an
engine, its generation and its version. The terms add to the constant's logarithm, which keeps it
positive, or in a signed fit to the constant itself. A prior holds each term at 0 until its rows
insist, so a group with few rows stays near its parent. The last level may be that of the sites,
whose terms keep one slow machine from being blamed on its GPU or its engine.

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
_FITTING_SPREADS = (5, 8, 11)  # by then the terms are near their values
_GROUPS_IN_A_GUESS = 4  # a level's assumed spread weighs as so many groups that are known exactly
_LEAST_GAIN = 0.02  # a term whose rows could remove less of its variance is left out of the solve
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


def student(scale: Floats | float, degrees_of_freedom: float = 4) -> RowFunction:
    """The loss of Student's t. It is a likelihood, so the fit's curvature is then a precision."""
    return lambda error: (degrees_of_freedom + 1) / (degrees_of_freedom * scale**2 + error**2)


class Level(NamedTuple):
    """One level of the hierarchy. No two levels may use the same key."""

    keys: Sequence[Hashable | None]  # each row's group, or None for a row that has none
    spread: Floats  # the prior's scale for each constant's term; 0 fixes the term at 0
    degrees_of_freedom: float = NORMAL_TAILS  # with few, some groups may lie very far out
    fits_spread: bool = False  # `spread` is then only where the estimate of it starts
    is_local: bool = False  # its groups are somebody's machines, so its terms are never shipped


class Order(NamedTuple):
    """A constraint on two groups with one parent: the terms of `lower` are at most `higher`'s."""

    lower: Hashable
    higher: Hashable
    constants: Sequence[int]  # the indices of the constants that it applies to


class Fit(NamedTuple):
    """What `fit_levels` found, and how sure it is.

    The inverse of `curvature` is the covariance of the `informed` terms, if the loss is taken as
    quadratic near its minimum, leaving constraints aside. Other terms keep their priors. The
    sites' terms are integrated out of it.
    """

    terms: dict[Hashable, Floats]  # each group's term for each constant
    constants: Floats  # [row, constant], with the terms of all the row's groups applied
    informed: list[tuple[Hashable, int]]  # the group and the constant of each row of `curvature`
    curvature: Floats  # the Gauss-Newton Hessian of the loss and the prior, at the last iteration
    prior_curvature: Floats  # the part of its diagonal that comes from the prior
    spreads: list[Floats]  # of each level, as given or as fitted


class _Terms:
    """The terms of some levels' groups as one vector, with the prior of each."""

    def __init__(self, levels: Sequence[Level], group_levels: Sequence[int], width: int) -> None:
        self._levels = levels
        self._group_levels = np.array(group_levels, dtype=int)
        self._width = width
        self.spreads = np.array([level.spread for level in levels]).reshape(-1, width) * 1.0
        self.values = np.zeros(len(group_levels) * width)
        self._freedom = np.repeat([levels[at].degrees_of_freedom for at in group_levels], width)

    @property
    def variances(self) -> Floats:
        """Each term's prior variance. Student's t is a normal that widens for a term far out."""
        scales = self.spreads[self._group_levels].ravel()
        return np.asarray((self._freedom * scales**2 + self.values**2) / (self._freedom + 1))

    def fit_spreads(self, learned: Floats) -> None:
        """Moves each spread to the root mean square of its terms, allowing for their shrinkage.

        A term counts only as far as the rows have determined it (MacKay, Bayesian Interpolation).
        `learned` is the share of each term's prior variance that the rows have removed.
        """
        variances = self.variances
        squares = self.values**2 / np.where(variances > 0, variances, 1)
        for at, level in enumerate(self._levels):
            if level.fits_spread:
                found, count = (
                    column.reshape(-1, self._width)[self._group_levels == at].sum(axis=0)
                    for column in (squares, learned)
                )
                total = found * self.spreads[at] ** 2 + _GROUPS_IN_A_GUESS * level.spread**2
                self.spreads[at] = np.sqrt(total / (count + _GROUPS_IN_A_GUESS))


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
    value of each constant, without a site's terms. A start that lies far from the answer needs
    more `iterations`.

    If the last level is local, it is that of the sites. A site lies within one group of every other
    level, so its terms are solved for apart, and thousands of sites cost little.
    """
    width = start.shape[-1]
    upper = list(levels)
    site_levels = [upper.pop()] if upper[-1].is_local else []
    level_of = {key: at for at, level in enumerate(upper) for key in level.keys if key is not None}
    group_index = {key: index for index, key in enumerate(level_of)}

    # Rows that are in the same group at every level form a cell, whose rows all move alike.
    cell_index: dict[tuple[Hashable, ...], int] = {}
    paths = zip(*(level.keys for level in levels), strict=True)
    cells = np.array([cell_index.setdefault(path, len(cell_index)) for path in paths])
    cell_rows = np.split(np.argsort(cells, kind="stable"), np.cumsum(np.bincount(cells))[:-1])
    members = np.zeros((len(cell_index), len(group_index)), dtype=bool)
    for cell, path in enumerate(cell_index):
        members[cell, [group_index[key] for key in path[: len(upper)] if key is not None]] = True
    to_cells = sparse.csr_array(sparse.kron(sparse.csr_array(members), sparse.eye_array(width)))
    shared = _Terms(upper, list(level_of.values()), width)
    sites = _Terms(site_levels, [0] * len(cell_index) * len(site_levels), width)

    def moved(constants: Floats, by: Floats | float) -> Floats:
        return constants + by if signed else constants * np.exp(by)

    # The constraints are `constrained @ shared.values <= limits`.
    constrained = _order_matrix(orders, group_index, width)
    limits = np.zeros(len(constrained))
    if bounds:
        cell_starts = np.broadcast_to(start, (len(cells), width))[[rows[0] for rows in cell_rows]]
        down, up = (end - cell_starts if signed else np.log(end / cell_starts) for end in bounds)
        constrained = np.vstack([constrained, to_cells.toarray(), -to_cells.toarray()])
        limits = np.concatenate([limits, up.ravel(), -down.ravel()])

    constants = moved(start, np.zeros((len(cells), width)))
    for iteration in range(iterations):
        error = errors(constants)
        if iteration not in _REUSING_SLOPES:
            slopes = slopes_at(errors, constants, signed)
        weighted = slopes * (weights * loss(error))[:, None]
        blocks = np.array([weighted[rows].T @ slopes[rows] for rows in cell_rows])
        pulls = np.array([error[rows] @ weighted[rows] for rows in cell_rows])
        if site_levels:  # What a site's own terms can explain pulls little on the others.
            site_variances = sites.variances.reshape(-1, width)
            pulls -= np.einsum("cij,cj->ci", blocks, sites.values.reshape(-1, width))
            left = np.linalg.inv(np.eye(width) + blocks * site_variances[:, None, :])
            blocks = left @ blocks
            pulls = np.einsum("cij,cj->ci", left, pulls)

        # The solve is in units of each term's prior deviation. Most terms belong to a constant
        # that no row of their group exercises, and stay at 0.
        exercised = to_cells.T @ np.einsum("cii->ci", blocks).ravel()
        is_held = np.abs(shared.values) + np.abs(constrained).sum(axis=0) > 0
        variances = shared.variances
        free = np.flatnonzero((variances > 0) & (is_held | (exercised * variances > _LEAST_GAIN)))
        units = np.sqrt(variances[free])
        to_free = sparse.csr_array(to_cells[:, free] @ sparse.diags_array(units))
        by_cell = sparse.bsr_array((blocks, np.arange(len(blocks)), np.arange(len(blocks) + 1)))
        curvature = (to_free.T @ (by_cell.tocsr() @ to_free)).toarray()
        curvature[np.diag_indices(len(free))] += 1
        gradient = to_free.T @ pulls.ravel() + shared.values[free] / units
        room = limits - constrained @ shared.values
        move = _best_move(curvature, gradient, constrained[:, free] * units, room)
        longest = np.abs(move * units).max(initial=_SETTLED_MOVE)
        move *= min(1, _LONGEST_MOVE / longest)
        shared.values[free] += move * units
        totals = (to_cells @ shared.values).reshape(-1, width)
        if site_levels:
            pulls += np.einsum("cij,cj->ci", blocks, (to_free @ move).reshape(-1, width))
            site_moves = -site_variances * pulls - sites.values.reshape(-1, width)
            reach = np.abs(site_moves).max(axis=1, keepdims=True, initial=_LONGEST_MOVE)
            sites.values += (site_moves * _LONGEST_MOVE / reach).ravel()
            totals += sites.values.reshape(-1, width)
        constants = moved(start, totals[cells])

        if iteration in _FITTING_SPREADS and any(level.fits_spread for level in levels):
            covariance = covariance_of(curvature)
            learned = np.zeros(len(variances))
            learned[free] = 1 - covariance.diagonal()
            shared.fit_spreads(learned)
            if site_levels:
                sites.fit_spreads(_learned_of_sites(blocks, site_variances, to_free, covariance))
        if iteration >= _ITERATIONS and longest <= _SETTLED_MOVE:
            break

    keys = list(group_index)
    return Fit(
        terms=dict(zip(keys, shared.values.reshape(-1, width), strict=True)),
        constants=constants,
        informed=[(keys[term // width], term % width) for term in free.tolist()],
        curvature=curvature / np.outer(units, units),
        prior_curvature=units**-2,
        spreads=[*shared.spreads, *sites.spreads],
    )


def covariance_of(curvature: Floats) -> Floats:
    """Inverts a curvature through its Cholesky factor, which is several times as quick as LU."""
    lower = np.tril(linalg.lapack.dpotri(linalg.cholesky(curvature, lower=True), lower=True)[0])
    return np.asarray(lower + np.tril(lower, -1).T)


def _learned_of_sites(
    blocks: Floats, variances: Floats, to_free: sparse.csr_array, covariance: Floats
) -> Floats:
    """Returns the share of each site term's variance that its rows remove.

    `blocks` is each site's curvature, after its own terms were solved for. Rows say less about a
    site's terms where the terms above it, with this `covariance`, are unsure too.
    """
    width = variances.shape[1]
    learned = []
    for cell, block in enumerate(blocks):
        own = to_free[cell * width : (cell + 1) * width]
        used = np.unique(own.indices)
        pulled = block @ own[:, used].toarray()
        lost = ((pulled @ covariance[np.ix_(used, used)]) * pulled).sum(axis=1)
        learned.append(variances[cell] * (block.diagonal() - lost))
    return np.concatenate(learned)


def slopes_at(errors: RowFunction, constants: Floats, signed: bool = False) -> Floats:
    """The derivative of each row's error by each constant's term, from forward differences."""
    error = errors(constants)
    nudged = constants + _NUDGE if signed else constants * np.exp(_NUDGE)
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
