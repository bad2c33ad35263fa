"""The search over types of GPU and their number, against asking about each in turn."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import roofcast
from roofcast.estimators.intervals import Spread
from roofcast.estimators.training.campaign import SteadyState
from roofcast.models.training.campaign import Campaign
from roofcast.planners.training.renting.costs import run_cost

GPUS = ["l4", "a100-sxm-80gb", "h100-sxm"]
JOB = {"seq_len": 1024, "global_batch": 16, "tokens": "100M", "framework": "transformers"}
LORA = {"model": "llama-3.2-3b", "method": "lora", **JOB}


@cache
def each_in_turn(method):
    """Every safe layout on every count that divides the batch, cheapest first."""
    job = LORA | {"method": method, "top": 24}
    plans = (roofcast.train(gpu=gpu, gpus=n, **job) for gpu in GPUS for n in (1, 2, 4, 8, 16))
    options = [each for plan in plans for each in plan.options if each.verdict == "fits"]
    return sorted(options, key=lambda each: each.usd)


@pytest.mark.parametrize("method", ["full", "lora"])
def test_the_cheapest_in_time_is_that_of_brute_force(method):
    every = each_in_turn(method)
    soonest_s = min(each.within_s for each in every)
    winners = set()
    for deadline in (None, *(1.001 * np.geomspace(every[0].within_s / 2, soonest_s, 3))):
        plan = roofcast.train(**LORA | {"method": method}, gpu=GPUS, deadline=deadline)
        best = next(each for each in every if each.within_s <= (deadline or math.inf))
        first = plan.options[0]
        assert (first.gpu, first.gpus, first.usd) == (best.gpu, best.gpus, pytest.approx(best.usd))
        assert [each.usd for each in plan.options] == sorted(each.usd for each in plan.options)
        assert all(each.within_s <= (deadline or math.inf) for each in plan.options)
        winners.add((first.gpu, first.gpus))
    assert len(winners) > 2


def test_a_type_that_lost_costs_no_less_than_its_bound():
    every = each_in_turn("lora")
    plan = roofcast.train(**LORA, gpu=GPUS, top=1)
    assert {each.gpu for each in plan.gpu_types} == set(GPUS)
    for fared in plan.gpu_types:
        least_usd = min(each.usd for each in every if each.gpu == fared.gpu)
        assert fared.cost_ratio <= 1.06 * least_usd / every[0].usd


def test_each_option_and_alternative_is_repeated_by_its_scenario(write):
    plan = roofcast.train(**LORA, cloud="lambda", deadline="2h")
    assert plan.alternatives[-1].run_s < 0.6 * plan.options[0].run_s
    for option in (*plan.options, *plan.alternatives):
        assert option.instances * option.instance_gpus >= option.gpus
        hourly = option.instances * option.instance_usd_per_hour
        assert option.usd == pytest.approx(hourly * option.run_s / 3600)
        again = roofcast.train(write("job.toml", option.scenario)).options[0]
        assert (again.gpu, again.gpus, again.usd) == (option.gpu, option.gpus, option.usd)


@pytest.mark.parametrize("cluster", ["", "--gpus 2"])
def test_a_missed_deadline_is_a_no_with_the_soonest_and_changes_that_work(run, cluster):
    asked = "train llama-3.2-3b --method lora --framework transformers --seq-len 1024 --gpu h100"
    asked += f" --global-batch 16 --tokens 100M --deadline 4min --json {cluster}"
    outcome = run(asked)
    assert outcome.status == 1 and not outcome.json["options"]
    mine = [each for each in each_in_turn("lora") if each.gpu == "h100-sxm"]
    soonest_s = min(each.within_s for each in mine if not cluster or each.gpus == 2)
    assert outcome.json["soonest"]["within_s"] == pytest.approx(soonest_s, rel=0.02)
    assert len(outcome.json["changes"]) >= 2
    for change in outcome.json["changes"]:
        assert run(asked, change["text"]).status == 0, change["text"]


def test_a_gpu_with_no_price_or_no_such_type_is_named():
    plan = roofcast.train(**LORA, gpu=["h20", "t4", "l4"], dtype="bf16")
    reasons = {each.gpu: each.reason for each in plan.gpu_types}
    assert "no price" in reasons["h20"] and "bf16" in reasons["t4"] and "h20" in plan.warnings[-1]
    alone = roofcast.train(**LORA, gpu="h20")
    assert alone.options[0].usd is None and "GPU-hours" in alone.warnings[-1]


def test_a_bare_question_states_its_assumptions_and_prices_a_million_tokens():
    plan = roofcast.train("llama-3.2-1b", method="lora")
    best = plan.options[0]
    assert "--seq-len 2048 --global-batch 64" in plan.warnings[0]
    assert plan.usd_for == "a million tokens" and best.run is None
    steps = 1e6 / (64 * 2048)
    assert best.usd == pytest.approx(steps * best.step_s * best.usd_per_hour / 3600, rel=0.01)
    assert all(each.gpus == 1 for each in plan.options + plan.alternatives if each.gpu == "gh200")
    assert all(each.gpu in str(plan) for each in plan.gpu_types)
    assert plan.plot("cost").get_ylabel() == "cost, USD"
    assert roofcast.train("llama-3.2-1b", method="lora", gpu="l4", gpus=6).global_batch == 66


def test_a_batch_that_grows_with_the_gpus_is_compared_over_the_whole_data_set(write):
    job = {"model": "llama-3.2-1b", "method": "lora", "micro_batch": 2, "top": 1}
    job["dataset"] = write("lengths.csv", "tokens\n" + "500\n700\n" * 200)
    plan = roofcast.train(**job, gpu=GPUS, accumulation_steps=4)
    every = (
        roofcast.train(**job, gpu=gpu, gpus=n, global_batch=8 * n) for gpu in GPUS for n in (1, 2)
    )
    assert plan.options[0].usd == pytest.approx(min(each.options[0].usd for each in every))
    assert plan.alternatives[0].global_batch == 8 * plan.alternatives[0].gpus > 8


@pytest.mark.parametrize("confidence", [75, 90, 97])
@pytest.mark.parametrize("gpus", [8, 2000])
def test_runs_with_random_speeds_and_failures_end_in_time_as_often_as_promised(confidence, gpus):
    campaign = Campaign(tokens=1e5, confidence=confidence, gpu_mtbf=2e7, restart=3000)
    steady = SteadyState(gpus, 1, 1, 1, 1, 1, checkpoint_bytes=1e10, host_bytes_per_s=1e10)
    cost = run_cost(campaign, steady, Spread(1 / 1.1, 1.1))
    run = cost.run
    rng = np.random.default_rng(0)

    def time_s():
        left_s = 1e5 * 1.1 ** np.clip(rng.standard_t(2) / 2.92, -20, 20)
        clock_s = 0
        while left_s > 0:
            work_s = min(run.checkpoint_every_s, left_s)
            failure_s = rng.exponential(campaign.gpu_mtbf / gpus)
            if failure_s < work_s + run.checkpoint_stall_s:
                clock_s += failure_s + campaign.restart + run.checkpoint_write_s
            else:
                clock_s += work_s + run.checkpoint_stall_s
                left_s -= work_s
        return clock_s

    share = np.mean([time_s() <= cost.within_s for _ in range(600)])
    assert confidence / 100 - 0.04 < share < confidence / 100 + 0.15


def test_every_option_is_the_answer_for_its_own_gpus():
    job = {"model": "qwen3-0.6b", "objective": "grpo", **JOB, "global_batch": 32}
    plan = roofcast.train(**job, gpu=["l4", "a40"])
    for option in (*plan.options, *plan.alternatives):
        assert option.usd == roofcast.train(**job, gpu=option.gpu, gpus=option.gpus).options[0].usd


def test_a_batch_that_grows_with_the_gpus_leaves_the_run_its_steps():
    job = {"model": "llama-3.2-3b", "gpu": "h100", "micro_batch": 1, "accumulation_steps": 8}
    plan = roofcast.train(**job, tokens="30M", framework="deepspeed", zero=2)
    assert max(each.global_batch for each in plan.options) * plan.seq_len * 100 <= 30e6


def test_a_winner_that_is_unsure_or_needs_other_builds_says_so():
    plan = roofcast.train(**LORA, gpu=["mi300x", "a10g"])
    assert plan.options[0].gpu == "mi300x" and any("CUDA" in each for each in plan.warnings)
    first, second = plan.options[0], plan.options[-1]
    assert "less sure" not in str(plan)
    unsure = replace(first, usd_high=2 * second.usd_high)
    assert "less sure" in str(replace(plan, options=[unsure, second]))
