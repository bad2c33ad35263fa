"""A plan's stated chance, its likely size, and the benchmark that narrows the gap."""

import itertools
import math
import shlex
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure

import roofcast
from roofcast.estimators.posterior import T_SCALE, TAILS
from roofcast.estimators.serving.constants import OVERALL, serving_groups, serving_posterior
from roofcast.models.base.errors import InputError
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.records.calibration import load_calibration
from roofcast.models.records.error_model import ErrorModel
from roofcast.models.scenarios.serving import scenario_from_options
from roofcast.models.serving.resolve import resolve
from roofcast.sim.serving.design import make_design
from roofcast.sim.serving.design_point import Reliability, TrafficShape

ONE = {"model": "llama-3.1-8b", "gpu": "h100", "tp": 1, "top": 1, "disaggregate": False}
SHORT = {"input_tokens": 1000, "output_tokens": 40, "length_spread": 0.5}


def reliability_of(calibration=None, **options):
    scenario = scenario_from_options({"rate": 1, **options})
    calibration = calibration or load_calibration(None)
    config = resolve(load_model(scenario.model), scenario.deployment)
    middle = make_design(scenario.deployment, config, calibration)
    return Reliability(middle, TrafficShape(scenario), scenario.targets, calibration)


def flags(command):
    words = shlex.split(command)
    return {a: b for a, b in itertools.pairwise([*words, ""]) if a.startswith("--")}


@pytest.fixture(scope="module")
def question(trace_of):
    return ONE | {"trace": trace_of(**SHORT, rate=150, requests=1000), "ttft": 0.5, "tpot": 0.02}


@pytest.fixture(scope="module")
def plan(question):
    return roofcast.plan(**question)


def test_the_design_points_chance_is_that_of_drawing_the_constants():
    """The method is of first order, so the error is made small enough for that to be exact."""
    shipped = load_calibration(None)
    spreads = {
        level: {name: 0.3 * size for name, size in shipped.errors["serving"].spreads[level].items()}
        for level in ("source", "machine", "model", "site")
    }
    errors = ErrorModel(spreads, noise={"throughput": 0.01})
    calibration = replace(shipped, errors={"serving": errors})
    reliability = reliability_of(calibration, model="qwen3-32b", gpu="h200", **SHORT, tpot=0.06)
    middle = reliability.middle
    covariance = serving_posterior(calibration).covariance(serving_groups(middle.config))
    covariance[OVERALL, OVERALL] += 0.01**2
    rng = np.random.default_rng(0)
    draws = rng.multivariate_normal(0 * covariance[0], covariance, 200, check_valid="ignore")
    draws *= T_SCALE / np.sqrt(rng.chisquare(TAILS, (len(draws), 1)) / TAILS)
    designs = (middle.deviated(calibration, draw) for draw in (*draws, *-draws))
    needs = np.array(list(map(reliability.gpus_per_rate, designs)))
    for chance in (0.1, 0.75, 0.9):
        enough = reliability.gpus_per_rate(reliability.design_at(chance))
        assert np.mean(needs <= enough) == pytest.approx(chance, abs=0.05)


@pytest.mark.parametrize("model", ["llama-3.1-8b", "qwen3-30b-a3b"])
@pytest.mark.parametrize("chance", [0.5, 0.9])
def test_a_better_gpu_takes_no_less_though_only_it_waits_for_the_host(model, chance):
    traffic = {"model": model, "tp": 2, "input_tokens": 1000, "output_tokens": 300, "tpot": 0.025}
    worse, better = (reliability_of(**traffic, gpu=gpu) for gpu in ("h100", "h200"))
    # Each GPU has an error of its own, which may differ by a few percent.
    assert better.gpus_per_rate(better.design_at(chance)) < 1.05 * worse.gpus_per_rate(
        worse.design_at(chance)
    )


def test_the_design_point_depends_on_neither_the_load_nor_the_seed_nor_the_count():
    chat = {"model": "llama-3.1-8b", "gpu": "h100", "workload": "assistant", "ttft": 1}
    other = {"rate": None, "concurrency": 9, "seed": 5, "requests": 77, "replicas": 3}
    first, second = (reliability_of(**chat | more).design_at(0.9) for more in ({}, other))
    assert first.costs.deviation.any()
    assert np.array_equal(first.costs.deviation, second.costs.deviation)


def test_more_confidence_costs_more_and_the_likely_size_is_the_middle_plans(plan, question):
    middle = roofcast.plan(**question, cautious=False)
    bolder = roofcast.plan(**question, confidence=75)
    assert (middle.confidence, plan.confidence, plan.cautious) == (50, 90, True)
    likely, between, safe = (each.options[0] for each in (middle, bolder, plan))
    assert likely.gpus <= between.gpus < safe.gpus
    for option in (likely, between, safe):
        assert (option.middle_gpus, option.middle_usd_per_hour) == (
            likely.gpus,
            likely.usd_per_hour,
        )
    # The curve was drawn through two of the three plans, and predicts the third.
    outlook = safe._outlook
    assert outlook.chance_of(safe.gpus - 1) < 0.9 <= outlook.chance_of(safe.gpus)
    assert outlook.chance_of(likely.gpus - 1) < 0.5 <= outlook.chance_of(likely.gpus)
    assert outlook.gpus_at(0.75) == pytest.approx(between.gpus, rel=0.25)


def test_the_likely_rate_is_the_middle_plans_at_any_confidence(question):
    most = question | {"gpus": 1}
    middle = roofcast.plan(**most, confidence=50).options[0]
    for percent in (25, 95):
        option = roofcast.plan(**most, confidence=percent).options[0]
        assert option.middle_request_rate_per_s == pytest.approx(middle.request_rate_per_s)
        assert option._outlook.middle.limits == middle._outlook.sized.limits


def test_a_rate_needs_one_gpu_only_if_one_gpu_is_said_to_take_it(question):
    """A budget below the measured range takes a little more, but must not win one question only."""
    likely = question | {"confidence": 50}
    most = roofcast.plan(**likely, gpus=1).options[0].request_rate_per_s
    needs = (roofcast.plan(**likely, rate=most * by).options[0].gpus for by in (1, 1.03))
    assert list(needs) == [1, 2]


def test_an_optimistic_plan_promises_nothing_that_is_unlikely(question):
    text = " ".join(str(roofcast.plan(**question, confidence=25)).split())
    assert "Most likely it takes" in text and "must meet the targets" not in text
    assert "Measure, then buy: to raise the chance from 25% to 90%" in text


@pytest.mark.parametrize("load", [{"rate": 10}, {"concurrency": 8}])
def test_the_interval_around_the_middle_is_the_same_at_any_confidence(load):
    question = {"gpu": "h100", **SHORT, **load, "requests": 100, "warm_up": 0, "tpot": 0.025}
    likely, safe = (
        roofcast.simulate("llama-3.1-8b", **question, confidence=percent) for percent in (50, "95%")
    )
    assert safe.confidence == 95 and safe.tpot_ms["mean"] > likely.tpot_ms["mean"]
    assert safe.certainty == likely.certainty


@pytest.mark.parametrize(("given", "message"), [(99.5, "out of range"), ("abc", "like 90")])
def test_a_confidence_that_cannot_be_used_says_why(given, message):
    with pytest.raises(InputError, match=message):
        roofcast.plan(**ONE, **SHORT, rate=1, ttft=1, confidence=given)


def test_the_plots_agree_with_the_plan_and_with_a_simulation(plan, write):
    best = plan.options[0]
    chances = dict(plan.plot("chance", Figure().subplots()).lines[0].get_xydata())
    assert min(gpus for gpus, percent in chances.items() if percent >= 90) == best.gpus
    ax = plan.plot("tpot", Figure().subplots())
    rate, tpot_ms = ax.lines[0].get_xydata()[1]
    run = roofcast.simulate(write("p.toml", best.scenario), rate=rate, confidence=50)
    assert tpot_ms == pytest.approx(run.tpot_ms["p99"], rel=0.05)
    band = ax.collections[0].get_paths()[0]
    assert band.contains_point((rate, tpot_ms)) and not band.contains_point((rate, tpot_ms / 2))


def test_a_fleet_takes_the_same_design_point_as_a_simulation(plan, write):
    path = write("p.toml", plan.options[0].scenario)
    safe, likely = (roofcast.fleet(path, confidence=percent) for percent in (90, 50))
    assert (safe.confidence, likely.cautious) == (90, False)
    mean_ms = safe.services[0].tpot_ms["mean"]
    assert mean_ms == pytest.approx(plan.options[0].tpot_ms["mean"], rel=0.03)
    assert likely.services[0].tpot_ms["mean"] < 0.95 * mean_ms


def test_either_option_overrides_the_other_in_a_file(plan, write):
    best = plan.options[0]
    new = write("new.toml", best.scenario)
    old = write("old.toml", best.scenario.replace("confidence = 90.0", "cautious = true"))
    assert roofcast.simulate(old).ttft_ms == best.ttft_ms
    middles = roofcast.simulate(old, confidence=50), roofcast.simulate(new, cautious=False)
    assert middles[0].tpot_ms == middles[1].tpot_ms
    assert middles[0].tpot_ms["mean"] < best.tpot_ms["mean"]
    with pytest.raises(InputError, match="--no-cautious means --confidence 50"):
        roofcast.simulate(new, cautious=False, confidence=75)
    with pytest.raises(InputError, match="is out of range"):
        roofcast.simulate(new, confidence=0.9)


def test_a_target_that_is_only_likely_gets_the_highest_confidence_that_meets_it():
    lone = {"input_tokens": 100, "output_tokens": 5, "rate": 0.01, "percentile": 50}
    at_72 = roofcast.simulate("llama-3.1-8b", gpu="h100", **lone, tpot=1, confidence=72)
    question = ONE | lone | {"tpot": at_72.tpot_ms["p50"] / 1e3, "gpus": 1}
    refused = roofcast.plan(**question)
    highest = refused.highest_confidence
    assert not refused.options and f"--confidence {highest:g}" in refused.message
    assert roofcast.plan(**question, confidence=highest).options
    assert not roofcast.plan(**question, confidence=highest + 5).options
    assert roofcast.plan(**question | {"tpot": 0.001}).highest_confidence is None


def test_a_close_ranking_is_named_and_a_clear_one_is_not(question, write):
    def runner_up(usd_per_hour):
        prices = write("prices.csv", f"gpu,usd_per_hour\nh100,4\nh200,{usd_per_hour}\n")
        both = roofcast.plan(**question | {"gpu": ["h100", "h200"], "top": 2}, prices=prices)
        return both.options[1], "ranking is within the error" in " ".join(str(both).split())

    close, is_said = runner_up(4.5)
    assert close.ranking_within_error and is_said and close.middle_gpus
    clear, is_said = runner_up(10)
    assert clear.chance_beats_first < close.chance_beats_first / 2
    assert not (clear.ranking_within_error or is_said)


def test_a_plan_for_experts_uses_all_of_its_target():
    """Prompts spread over every step would read all the experts each time, and bound it too low."""
    traffic = {"input_tokens": 4000, "output_tokens": 400, "tpot": 0.016, "percentile": 50}
    traffic["max_num_seqs"] = 256
    best = roofcast.plan(**ONE | {"model": "qwen3-30b-a3b"}, **traffic, gpus=1, confidence=50)
    assert 14.5 < best.options[0].tpot_ms["p50"] <= 16


def test_an_engine_that_runs_prompts_whole_gets_the_budget_that_it_needs():
    old = {"engine_version": "0.6.0", "max_batched_tokens": 512}
    plan = roofcast.plan(**ONE, **SHORT, **old, rate=1, ttft=2)
    assert plan.options[0].max_batched_tokens == 2048 and "raised to 2048" in plan.warnings[0]


def test_the_printed_commands_measure_one_replica_and_then_narrow_the_plan(
    run, write, tmp_path, monkeypatch
):
    """The real GPU is a tenth slower than the estimate, and each benchmark is its simulation."""
    monkeypatch.chdir(tmp_path)
    real = {"scale_bandwidth": 0.9, "scale_compute": 0.9, "confidence": 50}
    asked = "--input-tokens 1000 --output-tokens 40 --length-spread 0.5 --tpot 30ms --percentile 50"
    before = run("plan llama-3.1-8b --gpu h100 --gpus 1 --save plan.toml", asked, "--json").json
    printed = run("plan llama-3.1-8b --gpu h100 --gpus 1 --save plan.toml", asked).out.splitlines()
    benchmarks = {line: flags(line) for line in printed if "--save-result" in line}
    assert len({each["--seed"] for each in benchmarks.values()}) == 3
    for line, given in benchmarks.items():
        inputs, outputs = (int(given[f"--random-{side}-len"]) for side in ("input", "output"))
        clients, spread = int(given["--max-concurrency"]), float(given["--random-range-ratio"])
        requests = int(given["--num-prompts"])
        traffic = {"input_tokens": inputs, "output_tokens": outputs, "length_spread": spread}
        result = roofcast.simulate(
            "plan.toml", **real, **traffic, concurrency=clients, requests=requests, warm_up=0
        )
        saved = {
            "completed": requests,
            "max_concurrency": clients,
            "request_rate": "inf",
            "total_input_tokens": inputs * requests,
            "total_output_tokens": outputs * requests,
            "mean_ttft_ms": result.ttft_ms["mean"],
            "mean_tpot_ms": result.tpot_ms["mean"],
            "output_throughput": result.output_tokens_per_s,
        } | dict(pair.split("=") for pair in line.partition(" --metadata ")[2].split())
        write(given["--result-filename"], saved)
    calibrate, replan = (line.split(maxsplit=1)[1] for line in printed if "  roofcast " in line)
    assert run(calibrate).status == 0
    first, second = before["options"][0], run(replan, "--json").json["options"][0]

    def log_gap(safe_per_s, option):
        return math.log(option["middle_request_rate_per_s"] / safe_per_s)

    promised = log_gap(before["measurement"]["safe_request_rate_after_per_s"], first)
    gap = log_gap(second["request_rate_per_s"], second)
    assert gap < 0.8 * log_gap(first["request_rate_per_s"], first)
    assert gap - 0.03 < promised < 0.9 * log_gap(first["request_rate_per_s"], first)
    assert second["middle_request_rate_per_s"] < first["middle_request_rate_per_s"]
    rate = second["request_rate_per_s"]
    assert roofcast.simulate(
        write("first.toml", first["scenario"]), **real, rate=rate
    ).meets_targets


def test_a_ttft_target_takes_none_of_the_margin_from_the_throughput():
    """A slow host delays this model's lone prefill most, and slow kernels its full batches."""
    question = {"gpu": "h200", "tp": 2, "ep": 2, "attention_dp": 2, "max_batched_tokens": 2048}
    question |= {"workload": "rag", "concurrency": 160, "requests": 600, "tpot": 0.12}
    question |= {"percentile": 50}

    def rate_per_s(**options):
        return roofcast.simulate("qwen3-30b-a3b", **question, **options).request_rate_per_s

    safe_per_s = rate_per_s(confidence=90)
    assert safe_per_s < 0.92 * rate_per_s(confidence=50)
    assert rate_per_s(confidence=90, ttft=2) < 1.03 * safe_per_s
