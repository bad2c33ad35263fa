"""Makes the model of error from a fit, and checks it on sources that the fit did not see."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from ...estimators.posterior import END_CHANCE, Posterior, Variance, quantile
from ...models.base.ops import Floats
from ...models.records.error_model import ErrorModel, packed_root, term_name
from .conditioning import Measurement, condition
from .levels import Fit, Level, covariance_of

_LEAST_LEARNED = 0.03  # a term that lost less of its variance is stored as one that nobody saw
_FEWEST_ERRORS = 40  # with fewer, one or two rows would set a tail
_ROWS_OF_A_SOURCE = 5  # sources weigh alike, but a smaller one weighs by its rows
_OWN_RUNS = 3  # an own scale is set on a site's other runs, after so many of its own
_LEAST_SCALE = 0.25
# No scale covers a miss that no constant moves, such as that of a power at its limit.
_LARGEST_SCALE = 6.0
_NEARLY_ALL = 0.03  # an own scale may cover this much less than the largest one does
_OWN_SCALES = np.arange(1, 10, 0.1)  # those that are tried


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
    return ErrorModel(spreads, list(kept.values()), root, dict(noise))


def prior_model(
    levels: Mapping[str, Level], names: Sequence[str], noise: Mapping[str, float]
) -> ErrorModel:
    """Returns the error of constants that no row has informed, so that a user's runs can."""
    spreads = _named({name: level.spread for name, level in levels.items()}, names)
    return ErrorModel(spreads, noise=dict(noise))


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
    before: float  # these two are the prediction's `Variance`
    after: float


def with_conformal_scales(
    model: ErrorModel,
    names: Sequence[str],
    folds: Sequence[HeldOut],
    least_scale: float = _LEAST_SCALE,
) -> ErrorModel:
    """Sets each figure's scales so that 90% of held-out measurements lie inside their intervals.

    `scales` make that hold on a new source, and `own_scales` on a site's other runs once three of
    them are known.
    """
    reach = quantile(END_CHANCE)
    scales = {}
    new = _by_figure([miss for fold in folds for miss in _new_misses(fold, names)])
    for figure, (ratios, variance, weights) in new.items():
        # This is the square of the scale that would put each miss at its interval's end.
        needed = (ratios / reach) ** 2 - model.noise[figure] ** 2
        needed /= np.maximum(variance.before, 1e-9)
        below, above = (
            np.quantile(needed * side, END_CHANCE, weights=weights, method="inverted_cdf")
            for side in (ratios < 0, ratios > 0)
        )
        low, high = np.clip([below, above], least_scale**2, _LARGEST_SCALE**2) ** 0.5
        scales[figure] = float(low), float(high)
    model = replace(model, scales=scales)

    own_scales = {}
    known = _by_figure([miss for fold in folds for miss in _known_misses(fold, names)])
    for figure, (ratios, variance, weights) in known.items():
        inside = []
        for scale in _OWN_SCALES.tolist():
            tried = Posterior(replace(model, own_scales={figure: scale}), names)
            lowest, highest = (
                reach * tried.deviation(figure, variance, up) for up in (False, True)
            )
            inside.append(np.average((-lowest <= ratios) & (ratios <= highest), weights=weights))
        # No scale widens an interval beyond its prior, which may itself hold under 90% of these.
        enough = min(2 * END_CHANCE - 1, inside[-1] - _NEARLY_ALL)
        own_scales[figure] = float(_OWN_SCALES[np.searchsorted(inside, enough)])
    return replace(model, own_scales=own_scales)


def _by_figure(misses: Sequence[_Miss]) -> dict[str, tuple[Floats, Variance, Floats]]:
    """Returns the log ratios, variances and weights of each figure that has enough misses."""
    found = {}
    for figure in {miss.figure for miss in misses}:
        own = [miss for miss in misses if miss.figure == figure]
        if len(own) >= _FEWEST_ERRORS:
            sources, _, ratios, before, after = map(np.array, zip(*own, strict=True))
            _, source_of, counts = np.unique(sources, return_inverse=True, return_counts=True)
            weights = 1 / np.maximum(counts, _ROWS_OF_A_SOURCE)[source_of]
            found[figure] = ratios, Variance(before, after), weights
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
    variances = np.column_stack(posterior.variance(groups, slopes))
    for row, error, (before, after) in zip(rows, errors, variances, strict=True):
        each = fold.measurements[row]
        yield _Miss(each.source, each.figure, -error, before, after)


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
