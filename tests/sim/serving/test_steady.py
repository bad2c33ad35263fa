"""Lasting traffic is answered for its steady state, whatever the size of the sample."""

import json

import numpy as np
import pytest

import roofcast
from roofcast.sim.serving.steady import mser_truncation


@pytest.mark.parametrize("seed", range(5))
def test_mser_cuts_a_transient_and_little_else(seed):
    noise = np.random.default_rng(seed).normal(size=400)
    rising = 30 * np.minimum(np.arange(400) / 100, 1)
    assert 85 <= mser_truncation(rising + noise) <= 130


def test_a_short_sample_of_long_answers_agrees_with_a_long_one():
    """Tokens here take far longer than the 30 ms that the first guess at a warm-up assumes."""
    design = {"gpu": "l40s", "replicas": 4, "scale_bandwidth": 0.6}
    traffic = {"input_tokens": 400, "output_tokens": 4000, "length_spread": 0.9, "rate": 0.45}
    short, long = (
        roofcast.simulate("llama-3.1-8b", **design, **traffic, requests=n) for n in (300, 6000)
    )
    assert long.tpot_ms["mean"] > 45
    assert short.tpot_ms["mean"] == pytest.approx(long.tpot_ms["mean"], rel=0.15)
    assert short.output_tokens_per_s == pytest.approx(0.45 * 4000, rel=0.08)


def test_a_pool_that_fills_slowly_is_seen_to_overflow():
    design = {"gpu": "l40s", "replicas": 2, "scale_bandwidth": 0.6, "ttft": 2}
    run = roofcast.simulate("llama-3.1-8b", workload="reasoning", rate=0.36, requests=400, **design)
    assert run.overloaded and not run.meets_targets
    assert run.output_tokens_per_s < 0.95 * 0.36 * 4000


@pytest.mark.parametrize("requests", [100, 2000])
def test_shared_prefixes_are_measured_on_a_warm_cache(requests):
    sharing = {"shared_prefix_tokens": 1920, "prefix_groups": 100}
    traffic = {"input_tokens": 2048, "output_tokens": 10, "rate": 5, "requests": requests}
    run = roofcast.simulate("llama-3.1-8b", gpu="h100", **traffic, **sharing)
    assert run.prefix_hit_rate == pytest.approx(1920 / 2048, abs=0.015)


@pytest.mark.parametrize(("load", "is_overloaded"), [(0.95, False), (1.02, True)])
def test_a_repeated_trace_is_overloaded_just_past_capacity(write, load, is_overloaded):
    design = {"model": "llama-3.1-8b", "gpu": "h100", "max_num_seqs": 16}
    rows = "".join(f"{second},500,100\n" for second in range(30))
    trace = write("t.csv", "arrived_at,input_tokens,output_tokens\n" + rows)
    capacity = roofcast.simulate(**design, trace=trace, rate=30).output_tokens_per_s / 100
    run = roofcast.simulate(**design, trace=trace, rate=load * capacity)
    assert run.overloaded == is_overloaded


def test_repeating_a_trace_gives_a_cache_nothing_more_to_find(write):
    requests = [
        {
            "timestamp": 1000 * n,
            "input_length": 1024,
            "output_length": 5,
            "hash_ids": [n // 2, 99 + n],
        }
        for n in range(40)
    ]
    trace = write("t.jsonl", "\n".join(map(json.dumps, requests)))
    once, repeated = (
        roofcast.simulate("llama-3.1-8b", gpu="h100", trace=trace, rate=rate) for rate in (None, 1)
    )
    assert (once.requests, repeated.requests) == (40, 1000)
    assert repeated.prefix_hit_rate == once.prefix_hit_rate == 0.25


def test_a_fleet_settles_as_one_deployment_does(write):
    text = (
        'model = "llama-3.1-8b"\ngpu = "l40s"\nworkload = "reasoning"\nrate = 0.1\nrequests = 99\n'
    )
    path = write("s.toml", text + "cautious = true\n")
    (service,) = roofcast.fleet(path).services
    assert service.tpot_ms == pytest.approx(roofcast.simulate(path).tpot_ms)


def test_clients_with_equal_answers_do_not_slow_down_as_the_run_goes_on():
    loop = {"input_tokens": 1000, "output_tokens": 100, "concurrency": 20, "cautious": True}
    short, long = (
        roofcast.simulate("llama-3.1-8b", gpu="h100", **loop, requests=n) for n in (200, 8000)
    )
    assert short.ttft_ms["mean"] == pytest.approx(long.ttft_ms["mean"], rel=0.1)


def test_a_fleet_that_is_still_filling_is_not_taken_for_overloaded():
    """Many replicas always have a few requests waiting, and that number grows as they fill."""
    design = {"gpu": "h100", "replicas": 26, "cautious": True}
    run = roofcast.simulate("llama-3.1-8b", workload="code", rate=320, **design)
    assert run.output_tokens_per_s == pytest.approx(320 * 28, rel=0.08)
