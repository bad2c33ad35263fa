"""What a serving answer's interval follows from."""

import numpy as np
import pytest
from scipy.optimize import minimize

import roofcast
from roofcast.estimators.posterior import quantile
from roofcast.estimators.serving.confidence import STEP, ServingConfidence
from roofcast.estimators.serving.constants import (
    NAMES,
    OVERALL,
    figure_class,
    serving_groups,
    serving_posterior,
)
from roofcast.estimators.serving.step import NO_PROMPTS, StepCosts
from roofcast.models.base.settings import build
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.records.calibration import load_calibration
from roofcast.models.serving.deployment import Deployment
from roofcast.models.serving.resolve import resolve


def config_of(model, **options):
    return resolve(load_model(model), build(Deployment, {"gpu": "h100", **options}))


def slow_end(model, batch=1, **options):
    answer = roofcast.estimate(
        model, batch=batch, input_tokens=200, output_tokens=100, **{"gpu": "h100", **options}
    )
    return answer.intervals["tpot_ms"][1] / answer.tpot_ms


def test_streaming_weights_is_surer_than_experts_the_host_or_an_old_engine():
    dense = slow_end("qwen3-32b")
    assert dense < 1.4
    assert dense < slow_end("qwen3-30b-a3b", batch=32)
    assert dense < slow_end("qwen3-0.6b", batch=256)
    assert dense < slow_end("qwen3-32b", engine_version="0.6.3")
    assert dense < slow_end("qwen3-32b", gpu="mi300x")


def test_slopes_are_those_of_the_simulators_own_step():
    config = config_of("qwen3-30b-a3b", tp=2)
    calibration = load_calibration()
    middle = StepCosts(config, calibration)
    confidence = ServingConfidence(config, calibration)
    slopes = confidence.sensitivity(STEP, middle.breakdown(32, 1000)).slopes

    def step_ps(deviation):
        costs = StepCosts(config, calibration, deviation, middle.tables)
        attention_ps = costs.decode_attention_ps(32, 32_000)[0]
        return costs.step_ps(32, attention_ps, 0, NO_PROMPTS)[0]

    deviation = np.random.default_rng(0).normal(0.01, 0.02, len(NAMES))
    change = np.log(step_ps(deviation) / step_ps(None))
    assert change == pytest.approx(slopes @ deviation, rel=0.05)
    assert slopes[OVERALL] == pytest.approx(1, rel=1e-3)


def test_the_design_point_is_the_likeliest_at_which_both_times_reach_their_quantile():
    config = config_of("llama-3.1-8b")
    calibration = load_calibration()
    costs = StepCosts(config, calibration)
    confidence = ServingConfidence(config, calibration)
    steps = costs.breakdown(8, 500), costs.breakdown(0, 0, 4096)
    limits = [confidence.sensitivity(STEP, step) for step in steps]
    slopes = np.array([limit.slopes for limit in limits])
    wanted = quantile(0.9) * np.array([confidence.log_deviation(limit) for limit in limits])

    posterior = serving_posterior(calibration)
    figure = figure_class(config, STEP)
    covariance = posterior.covariance(serving_groups(config)) * posterior.scale(figure) ** 2
    covariance[OVERALL, OVERALL] += posterior.noise(figure) ** 2
    variances, directions = np.linalg.eigh(covariance)
    root = directions * np.sqrt(variances.clip(0))
    reaches = {"type": "ineq", "fun": lambda normal: slopes @ root @ normal - wanted}
    nearest = minimize(lambda x: x @ x, np.zeros(len(NAMES)), constraints=reaches, tol=1e-10).x
    assert confidence.design_point(limits, 0.9) == pytest.approx(root @ nearest, abs=2e-3)
