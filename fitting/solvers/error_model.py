"""Makes the model of error from a fit, and checks it on sources that the fit did not see."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from ...estimators.posterior import END_CHANCE, Posterior, quantile
from ...models.base.ops import Floats
from ...models.records.error_model import ErrorModel, packed_root, term_name
from .conditioning import Measurement, condition
from .levels import Fit, Level, covariance_of

_LEAST_LEARNED = 0.03  # a term that lost less of its variance is stored as one that nobody saw
_FEWEST_ERRORS = 40  # with fewer, one or two rows would set a tail
_ROWS_OF_A_SOURCE = 5  # sources weigh alike, but a smaller one weighs by its rows
_OWN_RUNS = 3  # the noise is what remains on a site's other runs, after so many of its own
_LEAST_SCALE = 0.25
_LEAST_NOISE = 0.005


def error_model(
    fit: Fit, levels: Mapping[str, Level], names: Sequence[str], noise: Mapping[str, float]
) -> ErrorModel:
    """Keeps a fit's covariance and spreads. Of its local levels, it keeps only the spreads.

    `levels` come from `prior_levels`, and `noise` is that of each figure in a usual run.
    """
    covariance = covariance_of(fit.curvature)
    learned = 1 - covariance.diagonal() * fit.prior_curvature
    terms = cast(list[tuple[tuple[str, str], int]], fit.informed)
    kept = {
        index: term_name(level, group, names[constant])
        for index, ((level, group), constant) in enumerate(terms)
        if learned[index] > _LEAST_LEARNED and not levels[level].is_local
    }
    spreads = _named(dict(zip(levels, fit.spreads, strict=True)), names)
    root = packed_root(covariance[np.ix_(list(kept), list(kept))])
    return ErrorModel(spreads, list(kept.values()), root, dict(noise), dict(noise))


def prior_model(
    levels: Mapping[str, Level], names: Sequence[str], noise: Mapping[str, float]
) -> ErrorModel:
    """Returns the error of constants that no row has informed, so that a user's runs can."""
    spreads = _named({name: level.spread for name, level in levels.items()}, names)
    return ErrorModel(spreads, noise=dict(noise), usual_noise=dict(noise))


def _named(spreads: Mapping[str, Floats], names: Sequence[str]) -> dict[str, dict[str, float]]:
    return {
        level: {name: size for name, size in zip(names, sizes.tolist(), strict=True) if size}
        for level, sizes in spreads.items()
    }


class HeldOut(NamedTuple):
    """The measurements of some sources, under a fit that left those sources out."""

    model: ErrorModel  # that fit's
    measurements: Sequence[Measurement]
    errors: Floats  # the log of each prediction over its measurement
    slopes: Floats  # [measurement, constant]


class _Miss(NamedTuple):
    source: str
    figure: str
    log_ratio: float  # of the measurement over the prediction
    variance: float  # the part of the prediction's that comes from the constants


def with_conformal_scales(
    model: ErrorModel,
    names: Sequence[str],
    folds: Sequence[HeldOut],
    least_scale: float = _LEAST_SCALE,
) -> ErrorModel:
    """Sets each figure's noise and scales so that 90% of held-out measurements lie inside.

    The scales make that hold on a new source. The noise makes it hold on a site's other runs, once
    three of them are known.
    """
    new = _by_figure([miss for fold in folds for miss in _new_misses(fold, names)])
    known = _by_figure([miss for fold in folds for miss in _known_misses(fold, names)])
    reach = quantile(END_CHANCE)
    noise = dict(model.noise)
    scales = {}
    for figure, (ratios, variances, weights) in new.items():
        for _ in range(3):  # each depends a little on the other
            # This is the square of the scale that would put each miss at its interval's end.
            needed = ((ratios / reach) ** 2 - noise[figure] ** 2) / np.maximum(variances, 1e-9)
            low, high = scales[figure] = (
                _root_of_quantile(needed * (ratios < 0), END_CHANCE, weights, least_scale),
                _root_of_quantile(needed * (ratios > 0), END_CHANCE, weights, least_scale),
            )
            if figure in known:
                misses, left, shares = known[figure]
                needed = (misses / reach) ** 2 - np.where(misses < 0, low, high) ** 2 * left
                noise[figure] = _root_of_quantile(needed, 2 * END_CHANCE - 1, shares, _LEAST_NOISE)
    return replace(model, noise=noise, scales=scales)


def _root_of_quantile(squares: Floats, share: float, weights: Floats, least: float) -> float:
    square = np.quantile(squares, share, weights=weights, method="inverted_cdf")
    return float(np.sqrt(max(square, least**2)))


def _by_figure(misses: Sequence[_Miss]) -> dict[str, tuple[Floats, Floats, Floats]]:
    """Returns the log ratios, variances and weights of each figure that has enough misses."""
    found = {}
    for figure in {miss.figure for miss in misses}:
        own = [miss for miss in misses if miss.figure == figure]
        if len(own) >= _FEWEST_ERRORS:
            sources, _, ratios, variances = map(np.array, zip(*own, strict=True))
            _, source_of, counts = np.unique(sources, return_inverse=True, return_counts=True)
            found[figure] = ratios, variances, 1 / np.maximum(counts, _ROWS_OF_A_SOURCE)[source_of]
    return found


def _sites(fold: HeldOut) -> list[list[int]]:
    sites: dict[Hashable, list[int]] = defaultdict(list)
    for index, each in enumerate(fold.measurements):
        sites[each.source, *each.groups.values()].append(index)
    return list(sites.values())


def _misses(fold: HeldOut, rows: Sequence[int], posterior: Posterior) -> Iterator[_Miss]:
    """Yields the misses of some measurements of one site."""
    groups = fold.measurements[rows[0]].groups
    slopes = fold.slopes[rows]
    errors = fold.errors[rows] + slopes @ posterior.shift(groups)
    variances = (slopes @ posterior.covariance(groups) * slopes).sum(axis=1)
    for row, error, variance in zip(rows, errors.tolist(), variances.tolist(), strict=True):
        each = fold.measurements[row]
        yield _Miss(each.source, each.figure, -error, variance)


def _new_misses(fold: HeldOut, names: Sequence[str]) -> Iterator[_Miss]:
    posterior = Posterior(fold.model, names)
    for rows in _sites(fold):
        yield from _misses(fold, rows, posterior)


def _known_misses(fold: HeldOut, names: Sequence[str]) -> Iterator[_Miss]:
    """Conditions each site on its first, middle and last run, and yields the other runs' misses."""
    for rows in _sites(fold):
        runs = list(dict.fromkeys(fold.measurements[row].run for row in rows))
        if len(runs) <= _OWN_RUNS:
            continue
        given = {runs[at] for at in np.linspace(0, len(runs) - 1, _OWN_RUNS).round().astype(int)}
        seen = [row for row in rows if fold.measurements[row].run in given]

        def errors(shifts: Floats, seen: list[int] = seen) -> Floats:
            return np.asarray(fold.errors[seen] + (fold.slopes[seen] * shifts).sum(axis=1))

        measurements = [fold.measurements[row] for row in seen]
        model, _ = condition(fold.model, names, measurements, errors, iterations=3)
        yield from _misses(fold, [row for row in rows if row not in seen], Posterior(model, names))
