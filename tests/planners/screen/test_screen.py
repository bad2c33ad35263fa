"""The screen against the simulator, which is what it stands in for."""

import importlib.util
from dataclasses import replace

import numpy as np
import pytest

from roofcast.estimators.serving.step import StepCosts
from roofcast.planners.screen.steps import StepArrays
from roofcast.planners.serving.best_first import OPTIMISM
from roofcast.planners.serving.plan import best_size
from roofcast.sim.serving.fluid import MeanRequest, step_s


@pytest.fixture(scope="module")
def exhaustive(root):
    spec = importlib.util.spec_from_file_location("exhaustive", root / "benchmarks/exhaustive.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


CHAT = {"workload": "chat", "rate": 40, "ttft": 2, "tpot": 0.05, "confidence": 50}


@pytest.mark.parametrize(
    "options",
    [
        {"model": "gemma-3-27b"},
        {"model": "qwen3-30b-a3b", "engine": "sglang"},
        {"model": "qwen3-32b", "draft_tokens": 3, "acceptance": 0.7},
    ],
)
def test_the_arrays_of_step_times_are_those_of_the_simulator(exhaustive, options):
    pools = exhaustive.ask(CHAT | options, ["h100", "a100"]).screened.unloaded_s
    replicas = [pool.replica for pool in pools if not pool.replica.is_offloaded]
    assert len(replicas) > 7
    arrays = StepArrays(replicas, [None] * len(replicas))
    rows = np.arange(len(replicas))[:, None]
    request = MeanRequest(1024, 100, 512, 3000, 0)
    # These sizes have CUDA graphs of their own, or are too large for any.
    for decodes, prompt in ((16, 0), (32, 1024 - 32 * arrays.config.decode_query_len), (0, 1024)):
        ranks = arrays.ranks[rows]
        found = arrays.step_s(
            rows, decodes * ranks, 3000, prompt_tokens=prompt, chunk_tokens=1024, busy_ranks=ranks
        )
        for replica, time_s in zip(replicas, found[:, 0], strict=True):
            config = replica.config
            costs = StepCosts(config, replica.settings.calibration)
            count = config.parallel.attention_dp
            expected_s = step_s(costs, request, decodes * count, prompt * count)
            assert time_s == pytest.approx(expected_s, rel=0.06), (config.parallel, decodes, prompt)


@pytest.mark.parametrize(
    "options",
    [
        {"model": "qwen3-32b"},
        {"model": "qwen3-30b-a3b", "workload": "rag", "ttft": 5, "engine": "sglang"},
        {"model": "llama-3.1-8b", "rate": 200, "percentile": 50, "tpot": 0.02},
    ],
)
def test_the_guess_is_near_what_the_simulator_needs_and_not_above_it(exhaustive, options):
    question = exhaustive.ask(CHAT | options, ["h100"], None)
    together = [c for c in question.screened.candidates if not (c.prefill or c.is_unchecked)]
    for candidate in sorted(together, key=lambda each: each.gpus_per_rate)[:3]:
        replicas = max(round(candidate.main.replicas), 1)

        def misses(factor, candidate=candidate, replicas=replicas):
            rate = factor * replicas * candidate.main.rate_per_s
            load = question.load.with_traffic(replace(question.load.traffic, rate=rate))
            return load.confirm(candidate.design.sized(replicas), record=False).missed

        assert misses(OPTIMISM * 1.03) and not misses(0.6)


@pytest.mark.parametrize("number", [1, 2, 4])
def test_the_cheapest_option_is_what_simulating_every_candidate_finds(exhaustive, number):
    options, gpus = exhaustive.random_question(number)
    question = exhaustive.ask(options, gpus, most_gpus=8)
    planned_usd = best_size(question).usd_per_hour
    # Starting above the plan's cost shows that the exhaustive search finds designs at all.
    best_usd, found = exhaustive.cheapest_usd(question, 1.2 * planned_usd)
    assert found and planned_usd <= 1.03 * best_usd
