"""The model of error, on made-up measurements whose true terms are known."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from roofcast.estimators.posterior import Posterior, chance_below, quantile
from roofcast.fitting.solvers.conditioning import Measurement, condition
from roofcast.fitting.solvers.error_model import HeldOut, error_model, with_conformal_scales
from roofcast.fitting.solvers.levels import Level, fit_levels
from roofcast.models.records.error_model import ErrorModel

NAMES = ("memory", "host")
NOISE = 0.02


def normal_loss(error):
    return np.full_like(error, NOISE**-2)


def made_up(rng, site_spread, rows_of_sites):
    """Returns the site, slopes and log time of each row. The sites alternate between two GPUs."""
    sites = np.repeat(np.arange(len(rows_of_sites)), rows_of_sites)
    slopes = rng.dirichlet((1, 1), len(sites))
    terms = rng.normal(0, site_spread, (len(rows_of_sites), 2))[sites]
    terms += np.array([[0.2, 0], [-0.1, 0.3]])[sites % 2]
    return sites, slopes, (slopes * terms).sum(axis=1) + rng.normal(0, NOISE, len(sites))


def fitted(sites, slopes, logs, site_spread, **site_options):
    levels = {
        "gpu": Level([("gpu", str(site % 2)) for site in sites], np.full(2, 0.5)),
        "site": Level([("site", str(site)) for site in sites], site_spread, **site_options),
    }

    def errors(constants):
        return (slopes * np.log(constants)).sum(axis=1) - logs

    return fit_levels(errors, 1, np.ones(2), levels.values(), loss=normal_loss), levels


@pytest.mark.parametrize("chance", [0.01, 0.3, 0.5, 0.75, 0.9, 0.95, 0.999])
def test_quantiles_are_students_with_the_normal_interval(chance):
    scale = stats.norm.ppf(0.95) / stats.t.ppf(0.95, 2)
    assert quantile(chance) == pytest.approx(scale * stats.t.ppf(chance, 2), rel=1e-3, abs=1e-9)
    assert chance_below(quantile(chance)) == pytest.approx(chance)


def test_solving_for_sites_apart_gives_the_terms_and_covariance_of_the_whole_solve():
    spread = np.array([0.05, 0.3])
    rows = made_up(np.random.default_rng(0), spread, [5] * 12)
    apart, _ = fitted(*rows, spread, is_local=True)
    whole, _ = fitted(*rows, spread)
    assert apart.constants == pytest.approx(whole.constants, rel=1e-4)
    assert whole.informed[:4] == apart.informed
    covariance = np.linalg.inv(whole.curvature)[:4, :4]
    assert np.linalg.inv(apart.curvature) == pytest.approx(covariance, rel=1e-3, abs=1e-8)


def test_the_spread_of_sites_is_recovered_and_none_of_their_terms_is_kept():
    rows = made_up(np.random.default_rng(1), [0.05, 0.4], [6] * 300)
    fit, levels = fitted(*rows, np.array([0.2, 0.2]), is_local=True, fits_spread=True)
    model = error_model(fit, levels, NAMES, {})
    assert model.spreads["site"] == pytest.approx({"memory": 0.05, "host": 0.4}, rel=0.15)
    assert sorted(model.terms) == [f"gpu {gpu}: {name}" for gpu in "01" for name in sorted(NAMES)]

    posterior = Posterior(model, NAMES)
    seen, unseen = (posterior.covariance({"gpu": gpu, "site": "new"}) for gpu in ("0", "other"))
    assert seen.diagonal() ** 0.5 == pytest.approx([0.05, 0.4], rel=0.15)
    assert (unseen - seen).diagonal() == pytest.approx([0.25, 0.25], rel=0.01)


def test_a_slow_machine_with_many_rows_counts_as_one_machine():
    sites = np.repeat([0, 2, 4, 6, 8], [500, 5, 5, 5, 5])
    slopes = np.tile([1.0, 0], (len(sites), 1))
    fit, _ = fitted(sites, slopes, 0.5 * (sites == 0), np.full(2, 0.2), is_local=True)
    assert fit.terms["gpu", "0"][0] == pytest.approx(0.5 / 5, rel=0.05)


PRIOR = ErrorModel(
    {"gpu": {"memory": 0.1}, "site": {"memory": 0.1, "host": 0.4}}, noise={"time": 0.03}
)
OWN = {"gpu": "a", "site": "own"}


def conditioned(slopes, logs, model=PRIOR):
    runs = [Measurement("own", OWN, run, "time") for run in range(len(logs))]
    slopes = np.array(slopes, dtype=float)
    return condition(model, NAMES, runs, lambda shifts: (slopes * shifts).sum(axis=1) - logs)


def test_runs_narrow_what_they_exercised_and_carry_over_through_shared_groups_alone():
    model, broken = conditioned([[1, 0]] * 3, np.full(3, 0.2))
    posterior = Posterior(model, NAMES)
    assert not broken
    assert posterior.shift(OWN) == pytest.approx([0.2, 0], abs=0.003)
    memory, host = posterior.covariance(OWN).diagonal() ** 0.5
    assert memory < 0.02 and host == pytest.approx(0.4)
    # The GPU and the site are equally unsure, so each takes half of the blame.
    assert posterior.shift({"gpu": "a", "site": "other"}) == pytest.approx([0.1, 0], abs=0.003)
    assert not posterior.shift({"gpu": "b", "site": "other"}).any()


def test_the_posterior_is_that_of_bayesian_regression_on_the_evidence():
    rng = np.random.default_rng(2)
    first, _ = conditioned(rng.dirichlet((1, 1), 2), np.array([0.1, 0.15]))
    model, _ = conditioned(rng.dirichlet((1, 1), 5), rng.normal(0.12, 0.02, 5), first)
    slopes = np.concatenate([np.transpose([e.slopes[n] for n in NAMES]) for e in model.evidence])
    misses = np.concatenate([each.misses for each in model.evidence])
    covariance = np.linalg.inv(np.diag([1 / 0.02, 1 / 0.16]) + slopes.T @ slopes)
    posterior = Posterior(model, NAMES)
    assert posterior.covariance(OWN) == pytest.approx(covariance)
    assert posterior.shift(OWN) == pytest.approx(covariance @ slopes.T @ misses)
    assert posterior.own_runs(OWN, "site") == 7
    assert len(json.dumps(model, default=vars)) < 1000  # a site needs two equations at most


def test_one_broken_run_is_named_but_a_site_that_is_slow_throughout_is_believed():
    model, broken = conditioned([[1, 0]] * 3, np.log([1.1, 3.3, 1.1]))
    assert broken == pytest.approx({1: 3}, rel=0.02)
    assert Posterior(model, NAMES).shift(OWN)[0] == pytest.approx(np.log(1.1), abs=0.005)
    model, broken = conditioned([[1, 0]] * 3, np.log([3, 3, 3]))
    assert not broken
    assert Posterior(model, NAMES).shift(OWN)[0] == pytest.approx(np.log(3), rel=0.02)
    # Its own terms take most of such a miss, which is far more than two GPUs differ by.
    assert Posterior(model, NAMES).shift({"gpu": "a", "site": "other"})[0] < 0.05


def test_runs_that_depend_on_no_constant_leave_the_model_as_it_was():
    model, broken = conditioned([[0, 0]] * 3, np.full(3, 0.5))
    assert not model.evidence and not broken


def test_conformal_scales_make_the_interval_hold_where_sites_differ_more_than_was_assumed():
    rng = np.random.default_rng(3)

    def fold(sites):
        slopes = rng.dirichlet((1, 1), (sites, 6))
        terms = rng.normal(0, [0.28, 0.8], (sites, 1, 2))  # twice the prior's
        errors = (slopes * terms).sum(axis=2) + rng.normal(0, 0.05, (sites, 6))
        runs = [
            Measurement(str(site), {"gpu": str(site), "site": str(site)}, run, "time")
            for site in range(sites)
            for run in range(6)
        ]
        return HeldOut(PRIOR, runs, errors.ravel(), slopes.reshape(-1, 2))

    model = with_conformal_scales(replace(PRIOR), NAMES, [fold(200)])
    assert model.scales["time"] == pytest.approx((2, 2), rel=0.2)
    assert model.own_scales["time"] > 1  # runs are noisier than the prior's 0.03
    new = fold(200)
    posterior = Posterior(model, NAMES)
    ends = np.log([posterior.spread("time", OWN, slopes) for slopes in new.slopes])
    assert 0.85 < np.mean((ends[:, 0] < -new.errors) & (-new.errors < ends[:, 1])) < 0.95
