"""The one model of error, for kernels, serving, training and memory alike.

The logarithms of an answer's constants are jointly normal. Their covariance is the fit's own, plus
the spread of each level whose group the fit did not see, which always includes the site. A user's
runs condition that distribution, as in a Gaussian process. They are stored as `Evidence`: linear
equations that say how the constants must shift to explain what was measured.

An estimator gives its answer's group at each level, and its *slopes*: the derivative of the
answer's logarithm by that of each constant. The answer's variance follows to first order, so it is
wide only if the answer depends on constants that are unsure.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeVar

import numpy as np

from ..models.base.ops import FloatOrArray, Floats
from ..models.records.calibration import host_factors
from ..models.records.error_model import HOST_SPEED, ErrorModel, Groups, term_name
from .intervals import Spread

# Misses have heavier tails than a normal distribution, so they are taken to follow Student's t.
TAILS = 2  # its degrees of freedom, for which its distribution has a closed form
END_CHANCE = 0.95  # the chance of lying below the high end of a 90% interval
# The scale of that distribution, over the standard deviation of a normal with the same interval.
T_SCALE = 1.6449 / 2.92
# These stand in for a figure of which too few rows were measured.
ASSUMED_NOISE = 0.4
ASSUMED_OWN_SCALE = 2.0
_LONGEST_SHIFT = 7.0  # No run moves a constant by more than a factor of a thousand.
_KEPT_PRIORS = 256  # A large table has thousands of sites.

T = TypeVar("T")


def _of_class(table: Mapping[str, T], figure: str, default: T) -> T:
    """Return a table's entry for a class of figure, or else for the class that it is part of.

    A class such as "tpot, other engines, llama.cpp" is part of the one before its second comma.
    """
    return table.get(figure, table.get(",".join(figure.split(",")[:2]), default))


def quantile(chance: float) -> float:
    """Return the deviations below which a miss lies with this chance. At 95% they are 1.645."""
    return T_SCALE * (2 * chance - 1) / math.sqrt(2 * chance * (1 - chance))


def chance_below(deviations: float) -> float:
    """Return the chance that a miss lies below so many deviations. It inverts `quantile`."""
    return 0.5 + deviations / math.sqrt(2 * T_SCALE**2 + deviations**2) / 2


class Variance(NamedTuple):
    """The variance of a figure's logarithm that comes from the constants."""

    before: FloatOrArray  # any of the user's runs
    after: FloatOrArray  # all of them


class _Prior(NamedTuple):
    """One answer's constants before any of the user's runs, in two independent parts."""

    learned: Floats  # [constant, term]: the sum of its terms' rows of the covariance's root
    unseen: dict[tuple[str, str], Floats]  # by level and group, each constant's further variance


class _Equations(NamedTuple):
    """The equations of all the sites' `Evidence`, a row each."""

    by_site: list[Floats]  # each site's slopes, as [equation, constant]
    slopes: Floats  # those of all the sites, one after another
    learned: Floats  # [equation, term]: the slopes by the learned terms
    members: dict[tuple[str, str], list[int]]  # by level and group, the rows of its sites


@lru_cache(maxsize=8)
def _learned_terms(root: str, terms: tuple[str, ...]) -> tuple[Floats, dict[str, dict[str, int]]]:
    """Return the covariance's root, and each term's row in it, by its group and its constant."""
    rows: dict[str, dict[str, int]] = {}
    for row, term in enumerate(terms):
        constant = term.rpartition(": ")[2]
        rows.setdefault(term.removesuffix(constant), {})[constant] = row
    return ErrorModel(terms=list(terms), root=root).unpacked_root(), rows


def _are_kin(first: Groups, second: Groups) -> bool:
    """Whether two answers share what made one of them an outlier.

    Those of one model on one machine do. Otherwise a search would escape a slow machine by
    choosing any layout that was not measured.
    """
    is_alike = all(first.get(key) and first[key] == second.get(key) for key in ("machine", "model"))
    return is_alike or first.get("site") == second.get("site")


class Posterior:
    """The distribution of the constants `names`, for an answer in any groups."""

    def __init__(self, model: ErrorModel, names: Sequence[str]) -> None:
        self.model = model
        self._names = names
        self._places = {name: index for index, name in enumerate(names)}
        self._priors: dict[tuple[tuple[str, str | None], ...], _Prior] = {}

    def shift(self, groups: Groups) -> Floats:
        """Return how far the user's runs move each constant's logarithm."""
        if not self.model.evidence:
            return np.zeros(len(self._names))
        sites = zip(self.model.evidence, self._equations.by_site, strict=True)
        misses = np.concatenate(
            [site.misses - slopes @ self._host_shift(site.groups) for site, slopes in sites]
        )
        shift = self._with_evidence(groups) @ (self._precision @ misses)
        return np.asarray(self._host_shift(groups) + shift.clip(-_LONGEST_SHIFT, _LONGEST_SHIFT))

    def prior_covariance(self, groups: Groups, others: Groups | None = None) -> Floats:
        """Return what `covariance` was before any of the user's runs."""
        first = self._prior(groups)
        second = first if others is None else self._prior(others)
        shared = (variance for key, variance in first.unseen.items() if key in second.unseen)
        unseen = sum(shared, np.zeros(len(self._names)))
        return np.asarray(first.learned @ second.learned.T + np.diag(unseen))

    def covariance(self, groups: Groups, others: Groups | None = None) -> Floats:
        """Return the covariance of an answer's constants, or that with another answer's."""
        others = others or groups
        covariance = self.prior_covariance(groups, others)
        if self.model.evidence:
            if _are_kin(groups, others):
                covariance += np.diag(self._outlier_variances(groups))
            theirs = self._with_evidence(others)
            covariance -= self._with_evidence(groups) @ self._precision @ theirs.T
        return covariance

    def variance(self, groups: Groups, slopes: Floats) -> Variance:
        """Return the variance that the constants give a figure, or one for each row of slopes."""
        before = (slopes @ self.prior_covariance(groups) * slopes).sum(axis=-1)
        if not self.model.evidence:
            return Variance(before, before)
        return Variance(before, (slopes @ self.covariance(groups) * slopes).sum(axis=-1))

    def deviation(self, figure: str, variance: Variance, is_above: bool = True) -> Floats:
        """Return the deviation of a figure's logarithm, on one side of its estimate.

        A site's runs say less about its other loads than the constants alone imply, since no model
        is exact. So the variance that they leave has a larger scale, up to the deviation before.
        """
        scale = self.scale(figure, is_above)
        own_scale = max(_of_class(self.model.own_scales, figure, ASSUMED_OWN_SCALE), scale)
        scaled = np.minimum(scale**2 * variance.before, own_scale**2 * variance.after)
        return np.asarray(np.sqrt(np.maximum(scaled, 0) + self.noise(figure) ** 2))

    def spread(self, figure: str, groups: Groups, slopes: Floats) -> Spread:
        """Return the factors on a figure that give its 90% interval."""
        variance = self.variance(groups, slopes)
        below, above = (self.deviation(figure, variance, side) for side in (False, True))
        reach = quantile(END_CHANCE)
        return Spread(math.exp(-reach * below), math.exp(reach * above))

    def noise(self, figure: str) -> float:
        """Return how far one run's figure lies from what its site's constants would give."""
        return _of_class(self.model.noise, figure, ASSUMED_NOISE)

    def scale(self, figure: str, is_above: bool = True) -> float:
        """Return the conformal factor on the deviation that comes from the constants."""
        return _of_class(self.model.scales, figure, (1.0, 1.0))[is_above]

    def own_runs(self, groups: Groups, level: str) -> int:
        """Count the user's runs that share an answer's group at one level."""
        sites = self.model.evidence
        return sum(site.runs for site in sites if site.groups.get(level) == groups[level])

    def _host_shift(self, groups: Groups) -> Floats:
        """Return the shift for a host whose speed only its machine's runs state, or else 0."""
        if HOST_SPEED in groups or not (speed := self._host_speeds.get(groups.get("machine"))):
            return np.zeros(len(self._names))
        return np.log(host_factors(self._names, float(speed)))

    @cached_property
    def _host_speeds(self) -> dict[str | None, str | None]:
        sites = (site.groups for site in self.model.evidence)
        return {each.get("machine"): each[HOST_SPEED] for each in sites if HOST_SPEED in each}

    def _prior(self, groups: Groups) -> _Prior:
        if known := self._priors.get(key := tuple(groups.items())):
            return known
        root, rows = _learned_terms(self.model.root, tuple(self.model.terms))
        prior = _Prior(np.zeros((len(self._names), len(root))), {})
        for level, group in groups.items():
            if group is None:
                continue
            spreads = self.model.spreads.get(level, {})
            variances = np.array([spreads.get(name, 0.0) for name in self._names]) ** 2
            for name, row in rows.get(term_name(level, group, ""), {}).items():
                if (index := self._places.get(name)) is not None:
                    prior.learned[index] += root[row]
                    variances[index] = 0
            prior.unseen[level, group] = variances
        if len(self._priors) >= _KEPT_PRIORS:
            self._priors.clear()
        self._priors[key] = prior
        return prior

    def _outlier_variances(self, groups: Groups) -> Floats:
        """Return the further variance of a site's own terms, if it or its kin is an outlier."""
        variances = np.zeros(len(self._names))
        for site in self.model.evidence:
            if site.outlier_variance and _are_kin(site.groups, groups):
                variances += site.outlier_variance * np.isin(self._names, list(site.slopes))
        return variances

    @cached_property
    def _equations(self) -> _Equations:
        slopes = []
        learned = []
        members: dict[tuple[str, str], list[int]] = {}
        start = 0
        for site in self.model.evidence:
            none = [0.0] * len(site.misses)
            slopes.append(np.array([site.slopes.get(name, none) for name in self._names]).T)
            prior = self._prior(site.groups)
            learned.append(slopes[-1] @ prior.learned)
            for key in prior.unseen:
                members.setdefault(key, []).extend(range(start, start + len(none)))
            start += len(none)
        return _Equations(slopes, np.concatenate(slopes), np.concatenate(learned), members)

    def _with_evidence(self, groups: Groups) -> Floats:
        """Return the prior covariance of an answer's constants with each equation."""
        _, slopes, learned, members = self._equations
        prior = self._prior(groups)
        covariance = prior.learned @ learned.T
        kin = {site.groups["site"] for site in self.model.evidence if _are_kin(site.groups, groups)}
        outlier_variances = self._outlier_variances(groups)
        outlying = [(("site", str(site)), outlier_variances) for site in kin]
        for key, variances in (*prior.unseen.items(), *outlying):
            rows = members.get(key, [])
            covariance[:, rows] += (slopes[rows] * variances).T
        return covariance

    @cached_property
    def _precision(self) -> Floats:
        """The inverse of the equations' covariance, in which each one's noise is 1."""
        pairs = zip(self._equations.by_site, self.model.evidence, strict=True)
        gram = np.concatenate([slopes @ self._with_evidence(site.groups) for slopes, site in pairs])
        return np.linalg.inv(gram + np.eye(len(gram)))


@lru_cache(maxsize=16)
def posterior_of(model: ErrorModel | None, names: tuple[str, ...]) -> Posterior:
    """Return the posterior of one of `Calibration.errors`. Without one, intervals are assumed."""
    return Posterior(model or ErrorModel(), names)
