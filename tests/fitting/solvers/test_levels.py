import numpy as np
import pytest
from scipy.optimize import least_squares

from roofcast.fitting.solvers.levels import Level, Order, fit_levels, soft_l1


def test_a_fit_pools_two_groups_whose_rows_break_their_order_and_leaves_the_third():
    measured = np.repeat([1.1, 1.0, 1.5], 50)
    level = Level(np.repeat(["best", "middle", "worst"], 50).tolist(), np.ones(1))
    orders = [Order("best", "middle", [0]), Order("middle", "worst", [0])]
    fit = fit_levels(lambda own: np.log(own[:, 0] / measured), 1, np.ones(1), [level], orders)
    found = [np.exp(fit.terms[name]).item() for name in ("best", "middle", "worst")]
    assert found == pytest.approx([1.1**0.5, 1.1**0.5, 1.5], rel=0.005)


def test_a_signed_linear_fit_has_the_mean_and_covariance_of_bayesian_regression():
    rng = np.random.default_rng(0)
    noise = 0.3
    spread = np.array([2.0, 0.1, 1.0])
    features = rng.normal(size=(40, 3)) * [1, 1, 0]  # no row informs the last constant
    measured = features @ [-1.5, 0.4, 0] + rng.normal(0, noise, 40)
    fit = fit_levels(
        lambda constants: (features * constants).sum(axis=1) - measured,
        1,
        np.zeros(3),
        [Level(["all"] * 40, spread)],
        loss=lambda error: np.full_like(error, noise**-2),
        signed=True,
    )
    covariance = np.linalg.inv(features.T @ features / noise**2 + np.diag(spread**-2))
    assert fit.terms["all"] == pytest.approx(covariance @ features.T @ measured / noise**2, 1e-4)
    assert fit.informed == [("all", 0), ("all", 1)]
    assert np.linalg.inv(fit.curvature) == pytest.approx(covariance[:2, :2], rel=1e-4)


def test_a_bounded_robust_fit_agrees_with_scipy():
    sizes = np.geomspace(0.01, 100, 60)
    measured = (0.02 + sizes / 1.3) * np.random.default_rng(0).lognormal(0, 0.05, 60)
    measured[::10] *= 4
    bounds = ((1e-3, 0.1), (10.0, 1.0))  # the true rate, 1.3, is out of bounds

    def errors(constants):
        floor, rate = constants.T
        return np.log((floor + sizes / rate) / measured)

    start = np.array([1.0, 0.5])
    level = Level(["all"] * 60, np.full(2, 100.0))
    fit = fit_levels(errors, 1, start, [level], loss=soft_l1(0.1), bounds=bounds, iterations=50)
    expected = least_squares(errors, start, bounds=bounds, loss="soft_l1", f_scale=0.1).x
    assert fit.constants[0] == pytest.approx(expected, rel=0.005)
    assert fit.constants[0, 1] == pytest.approx(1)
