import itertools

import numpy as np
import pytest
from matplotlib.figure import Figure

import roofcast
from roofcast.planners.advice import curve as curves

MODEL = "llama-3.1-8b"
LENGTHS = {"input_tokens": 1000, "output_tokens": 200, "length_spread": 0.5}


@pytest.fixture(scope="module")
def plan():
    return roofcast.plan(MODEL, gpu=["h100", "l40s"], gpus=8, **LENGTHS)


def figures(run):
    return 1e3 / run.tpot_ms["mean"], run.output_tokens_per_s / run.gpus


def test_speed_rises_and_each_types_throughput_falls(plan):
    speeds = [point.tokens_per_s_per_user for point in plan.curve]
    assert speeds == sorted(speeds) and not plan.options and plan.confidence == 50
    assert max(point.gpus for point in plan.curve) <= 8
    for gpu in ("h100-sxm", "l40s"):
        own = [point.tokens_per_s_per_gpu for point in plan.curve if point.gpu == gpu]
        assert len(own) >= 5 and own == sorted(own, reverse=True)
    for place, point in enumerate(plan.curve):
        least = min(faster.usd_per_million_output_tokens for faster in plan.curve[place:])
        assert point.is_cheapest == (point.usd_per_million_output_tokens == least)


def test_simulating_a_points_scenario_repeats_it(plan, write):
    assert any(point.prefill_replicas for point in plan.curve)
    for point in plan.curve[::2]:
        run = roofcast.simulate(write("point.toml", point.scenario))
        assert figures(run) == pytest.approx(
            (point.tokens_per_s_per_user, point.tokens_per_s_per_gpu)
        )
        assert run.usd_per_million_tokens == pytest.approx(point.usd_per_million_tokens)


def test_a_point_holds_in_a_far_longer_run(plan, write):
    point = plan.curve[1]
    run = roofcast.simulate(
        write("p.toml", point.scenario), requests=30 * point.concurrency, seed=1
    )
    expected = point.tokens_per_s_per_user, point.tokens_per_s_per_gpu
    assert figures(run) == pytest.approx(expected, rel=0.04)


def test_no_plain_deployment_lies_far_above_the_curve(plan):
    own = [point for point in plan.curve if point.gpu == "h100-sxm"]
    speeds = [point.tokens_per_s_per_user for point in own]
    heights = [point.tokens_per_s_per_gpu for point in own]
    for tp, clients in itertools.product((1, 2, 8), (1, 16, 256)):
        run = roofcast.simulate(MODEL, gpu="h100", tp=tp, concurrency=clients, **LENGTHS)
        speed, height = figures(run)
        assert speed < 1.05 * speeds[-1]
        assert height < 1.1 * np.interp(speed, speeds, heights)


def test_a_confidence_slows_the_curve(plan):
    safe = roofcast.plan(MODEL, gpu="h100", gpus=8, confidence=90, **LENGTHS)
    assert safe.curve[-1].tokens_per_s_per_user < 0.95 * plan.curve[-1].tokens_per_s_per_user
    assert "chance of 90%" in " ".join(str(safe).split())


def test_a_trace_and_a_gpu_with_no_price_have_a_curve(trace_of, write):
    trace = trace_of(workload="chat", rate=1, requests=300)
    found = roofcast.plan("llama-3.2-1b", trace=trace, gpu="mi210", gpus=1)
    point = found.curve[0]
    run = roofcast.simulate(write("p.toml", point.scenario))
    assert point.usd_per_million_tokens is run.usd_per_hour is None
    assert figures(run) == pytest.approx((point.tokens_per_s_per_user, point.tokens_per_s_per_gpu))
    assert "tokens/s/GPU" in str(found)


def test_a_point_fills_the_node_that_it_pays_for(write):
    prices = write("prices.csv", "gpu,usd_per_hour,gpus\nh100,16,8\n")
    found = roofcast.plan(MODEL, gpu="h100", prices=prices, disaggregate=False, **LENGTHS)
    for point in found.curve:
        assert point.usd_per_million_output_tokens == pytest.approx(
            2 / 3600 / point.tokens_per_s_per_gpu * 1e6
        )


def test_a_model_that_fits_nowhere_has_no_curve(run):
    done = run("plan llama-3.1-70b --workload chat --gpu l4 --gpus 2")
    assert done.status == 1 and "does not fit" in done.out


@pytest.mark.parametrize("extra", ["--mix", "--spare 1", "--api-price 1", "--output-tokens 1"])
def test_what_a_curve_cannot_use_is_refused(run, extra):
    done = run(f"plan {MODEL} --gpu h100 --input-tokens 9 --output-tokens 9", extra)
    assert done.status == 2 and extra.split()[0] in done.err


def test_the_frame_and_the_plots_hold_the_points(plan):
    assert list(plan.to_frame().concurrency) == [point.concurrency for point in plan.curve]
    for kind, key in (("curve", "tokens_per_s_per_gpu"), ("cost", "usd_per_million_output_tokens")):
        lines = plan.plot(kind, Figure().subplots()).lines
        drawn = sorted((x, y, line.get_label()) for line in lines for x, y in line.get_xydata())
        assert drawn == [(p.tokens_per_s_per_user, getattr(p, key), p.gpu) for p in plan.curve]


def test_a_plan_traces_its_curve_only_for_a_plot_and_lies_under_it(monkeypatch):
    calls = []
    trace = curves._curve
    monkeypatch.setattr(curves, "_curve", lambda *given: calls.append(1) or trace(*given))
    found = roofcast.plan(MODEL, gpu="h100", rate=20, tpot="30ms", top=1, savings=False, **LENGTHS)
    assert str(found) and found.to_dict()["curve"] is None and not calls
    found.plot("cost", Figure().subplots())
    ax = found.plot("curve", Figure().subplots())
    ((speed, height),) = ax.collections[0].get_offsets()
    assert (speed, height) == pytest.approx(figures(found.options[0])) and len(calls) == 1
    assert height < 1.05 * np.interp(speed, *ax.lines[0].get_data())
