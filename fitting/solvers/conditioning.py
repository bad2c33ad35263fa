"""Conditions a model of error on a user's own runs, and finds the runs that are broken.

No constant is fitted again. The runs become linear equations, which `estimators/posterior.py`
solves together with the prior. They so move and narrow only the constants that they exercised, and
reach another deployment only through the groups that it shares with them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...estimators.posterior import T_SCALE, TAILS, Posterior
from ...models.base.ops import Floats
from ...models.records.error_model import ErrorModel, Evidence, Groups
from .levels import RowFunction, slopes_at, student

_ITERATIONS = 10
_LONGEST_MOVE = 0.7  # of any constant's logarithm, in one iteration
_SETTLED_MOVE = 0.003
_NUDGE = 1e-4  # the step of the finite differences
_LEAST_STEEPNESS = 0.1  # of the squared slopes, below which no term could explain a miss
_OUTLIER_DEVIATIONS = 2.0  # a site whose runs lie further than this from the prior is an outlier
# A figure is broken if its site's other runs put it both so many deviations and so many times off.
_BROKEN_DEVIATIONS = 6.0
_BROKEN_RATIO = 1.8
_BROKEN_TOGETHER = 2  # a run with so many broken figures is left out whole
_NOISE_DEVIATIONS = 3.0  # a part's miss within so many of its own may be mere noise
_FEWEST_RUNS_TO_JUDGE = 3  # of two runs that disagree, either may be the broken one


class Measurement(NamedTuple):
    """Where one measured figure belongs."""

    source: str
    groups: Groups
    run: Hashable  # the figures of one run share it
    figure: str
    doubt: float = 0  # a deviation that this one has beyond its figure's noise


def condition(
    model: ErrorModel,
    names: Sequence[str],
    measurements: Sequence[Measurement],
    errors: RowFunction,
    iterations: int = _ITERATIONS,
) -> tuple[ErrorModel, dict[int, float]]:
    """Adds the measurements to a model's evidence, by iterated Gauss-Newton with Student's t.

    `errors` maps the shifts of the constants `names`, as [measurement, constant], to the log of
    each prediction over its measurement. At a shift of 0 the constants are the calibration's,
    without any evidence.

    Also returns the broken measurements, which were left out. Each index has the ratio of its
    measurement to what its site's other runs imply.
    """
    by_site: dict[Hashable, list[int]] = defaultdict(list)
    for index, each in enumerate(measurements):
        by_site[tuple(each.groups.items())].append(index)
    sites = [(measurements[rows[0]].groups, rows) for rows in by_site.values()]
    before = Posterior(model, names)
    noise = np.array([math.hypot(before.noise(each.figure), each.doubt) for each in measurements])
    # A run's figures are made of the same steps, so their misses are not independent.
    figures_of_run = Counter(each.run for each in measurements)
    shares = np.array([figures_of_run[each.run] ** -0.5 for each in measurements])

    def shifts_of(posterior: Posterior) -> Floats:
        shifts = np.zeros((len(measurements), len(names)))
        for groups, rows in sites:
            shifts[rows] = posterior.shift(groups)
        return shifts

    shifts = shifts_of(before)
    error = errors(shifts)
    slopes = slopes_at(errors, shifts, signed=True)
    broken: dict[int, float] = {}
    outlier_variances = []
    for groups, rows in sites:
        own = slopes[rows]
        covariance = own @ before.covariance(groups) @ own.T
        excess = _common(error[rows], noise[rows]) ** 2
        excess -= _OUTLIER_DEVIATIONS**2 * _common(covariance.diagonal(), noise[rows])
        steepness = _common((own**2).sum(axis=1), noise[rows])  # 0 for a power held at its limit
        outlier_variances.append(max(excess, 0) / max(steepness, _LEAST_STEEPNESS))
        covariance += outlier_variances[-1] * own @ own.T + np.diag(noise[rows] ** 2)
        found = _broken([measurements[row].run for row in rows], -error[rows], covariance)
        broken |= {rows[at]: ratio for at, ratio in found.items()}

    shares[list(broken)] = 0
    weights = shares / noise**2
    for _ in range(iterations):
        misses = (slopes * shifts).sum(axis=1) - error
        evidence = [
            Evidence(
                dict(groups),
                *_equations(names, slopes[rows], misses[rows], weights[rows]),
                runs,
                more,
            )
            for (groups, rows), more in zip(sites, outlier_variances, strict=True)
            if (runs := len({measurements[row].run for row in rows if row not in broken}))
        ]
        evidence = [site for site in evidence if site.slopes]
        conditioned = replace(model, evidence=[*model.evidence, *evidence])
        move = shifts_of(Posterior(conditioned, names)) - shifts
        reach = np.abs(move).max(axis=1, keepdims=True, initial=_LONGEST_MOVE)
        shifts += move * _LONGEST_MOVE / reach
        error = errors(shifts)
        slopes = slopes_at(errors, shifts, signed=True)
        # A run counts for less if it disagrees with its site's others, but never for disagreeing
        # with the prior. Otherwise a site that is slow throughout would be disbelieved.
        for _, rows in sites:
            apart = error[rows] - _common(error[rows], noise[rows])
            weights[rows] = shares[rows] * student(noise[rows] * T_SCALE, TAILS)(apart)
    return conditioned, broken


def condition_on_parts(
    model: ErrorModel,
    names: Sequence[str],
    groups: Groups,
    errors: RowFunction,
    noise: Floats,
    by_shape: Collection[str] = (),
) -> ErrorModel:
    """Adds one run to a model's evidence, whose parts were timed apart and so miss independently.

    `errors` maps rows of shifts to the log of each part's estimate over its time, as [part, row].
    No part is doubted for being far off. Instead each constant's prior is Student's t, so that one
    slow kind of kernel takes its own miss, and does not spread it over what all kinds share.

    The constants `by_shape` depend on the kernels that a library picks for a shape, and a step
    tries only one model's shapes. So that model's terms may take any miss beyond the noise.
    """
    before = Posterior(model, names)
    variances = before.prior_covariance(groups).diagonal()
    start = shift = before.shift(groups)
    nudges = _NUDGE * np.eye(len(names) + 1, len(names))  # The last row nudges nothing.
    tried = []
    own_variances = None
    for _ in range(3 * _ITERATIONS):
        found = errors(shift + nudges)
        slopes = (found[:, :-1] - found[:, -1:]) / _NUDGE
        slopes[np.abs(slopes) < _NUDGE] = 0
        equations = _equations(names, slopes, slopes @ shift - found[:, -1], noise**-2)
        if own_variances is None:
            beyond = np.maximum(found[:, -1] ** 2 - (_NOISE_DEVIATIONS * noise) ** 2, 0)
            own_variances = (slopes.T**2 * beyond).max(axis=1) * np.isin(names, [*by_shape])
        # An equation that says nothing gives one constant its further variance as an outlier.
        further = np.maximum(((shift - start) ** 2 - variances) / (TAILS + 1), own_variances)
        outlying = [
            Evidence(dict(groups), {name: [0.0]}, [0.0], 0, more)
            for name, more in zip(names, further.tolist(), strict=True)
            if more > 0
        ]
        evidence = [*model.evidence, Evidence(dict(groups), *equations, 1), *outlying]
        conditioned = replace(model, evidence=evidence)
        move = Posterior(conditioned, names).shift(groups) - shift
        tried.append(
            (float(((errors((shift + move)[None])[:, 0] / noise) ** 2).sum()), conditioned)
        )
        if (reach := np.abs(move).max()) < _SETTLED_MOVE:
            return conditioned
        shift = shift + move * min(_LONGEST_MOVE / reach, 1)
    # At a kink, as where a step stops waiting for the host, the iterations may swing to and fro.
    return min(tried, key=lambda each: each[0])[1]


def _common(values: Floats, noise: Floats) -> float:
    """Returns the median of a site's values, in which a noisy figure counts for little."""
    return float(np.quantile(values, 0.5, weights=noise**-2, method="inverted_cdf"))


def _equations(
    names: Sequence[str], slopes: Floats, misses: Floats, weights: Floats
) -> tuple[dict[str, list[float]], list[float]]:
    """Reduces a site's equations to no more than there are constants that they involve."""
    used = np.flatnonzero(np.abs(slopes).sum(axis=0)).tolist()
    roots = np.sqrt(weights)
    rotation, reduced = np.linalg.qr(slopes[:, used] * roots[:, None])
    by_name = {names[at]: column.tolist() for at, column in zip(used, reduced.T, strict=True)}
    return by_name, (rotation.T @ (misses * roots)).tolist()


def _broken(runs: Sequence[Hashable], misses: Floats, covariance: Floats) -> dict[int, float]:
    """Leaves each of a site's runs out in turn, and drops the least likely while it is far off.

    `misses` are the logs of the measurements over the predictions, and `covariance` is theirs.
    """
    broken: dict[int, float] = {}
    while True:
        kept = [row for row in range(len(runs)) if row not in broken]
        by_run: dict[Hashable, list[int]] = defaultdict(list)
        for at, row in enumerate(kept):
            by_run[runs[row]].append(at)
        if len(by_run) < _FEWEST_RUNS_TO_JUDGE:
            return broken
        precision = np.linalg.inv(covariance[np.ix_(kept, kept)])
        pulls = precision @ misses[kept]
        suspects = []
        for own in by_run.values():
            left = np.linalg.inv(precision[np.ix_(own, own)])  # its covariance, given the others
            surprise = left @ pulls[own]
            limit = np.maximum(_BROKEN_DEVIATIONS * left.diagonal() ** 0.5, math.log(_BROKEN_RATIO))
            if far := np.count_nonzero(is_far := np.abs(surprise) > limit):
                dropped = np.flatnonzero(is_far | (far >= _BROKEN_TOGETHER))
                ratios = {kept[own[at]]: math.exp(surprise[at]) for at in dropped}
                suspects.append((float(surprise @ pulls[own]), ratios))
        if not suspects:
            return broken
        broken |= max(suspects, key=lambda suspect: suspect[0])[1]
