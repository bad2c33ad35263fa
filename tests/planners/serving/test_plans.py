import itertools
import shlex
import tomllib

import numpy as np
import pytest

import roofcast
from roofcast.planners.search import first_passing
from roofcast.planners.trials import sampling

TARGETS = {"ttft": "1.5s", "tpot": "60ms", "disaggregate": False}
CHAT = {"workload": "chat", **TARGETS}


@pytest.fixture(scope="module")
def chat(trace_of):
    return {"trace": trace_of(workload="chat", rate=20, requests=1000), **TARGETS}


@pytest.fixture(scope="module")
def plan(chat):
    return roofcast.plan("llama-3.1-8b", gpu=["l40s", "a100", "h100"], rate=20, **chat)


def test_the_search_finds_any_threshold_from_any_guess():
    for threshold, guess, stride in itertools.product(range(12), range(-1, 13), (1, 4)):
        expected = max(threshold, 1) if threshold <= 10 else None
        assert first_passing(threshold.__le__, 1, 10, guess, stride) == expected
        rough = first_passing(threshold.__le__, 1, 10, guess, stride, gap=3)
        assert rough == expected or expected < rough < expected + 3


def test_each_options_scenario_repeats_it_and_has_no_replica_to_spare(plan, write):
    costs = [option.usd_per_hour for option in plan.options]
    assert len(costs) == 3 and costs == sorted(costs)
    for option in plan.options:
        path = write("option.toml", option.scenario)
        again = roofcast.simulate(path)
        assert (again.ttft_ms, again.tpot_ms, again.record) == (
            option.ttft_ms,
            option.tpot_ms,
            option.record,
        )
        assert again.meets_targets and again.ttft_ms["p99"] <= 1500 and again.tpot_ms["p99"] <= 60
        fewer = roofcast.simulate(path, replicas=option.replicas - 1)
        assert not fewer.meets_targets


def test_headroom_is_where_a_target_starts_to_fail(plan, write):
    for option in plan.options:
        path = write("option.toml", option.scenario)
        assert roofcast.simulate(path, rate=20 * option.headroom).meets_targets
        assert not roofcast.simulate(path, rate=20 * option.headroom * 1.1).meets_targets


@pytest.mark.parametrize(
    "traffic",
    [
        {"workload": "chat", "rate": 25, "ttft": "1s", "tpot": "40ms"},
        {"workload": "code", "rate": 12, "ttft": "2s", "tpot": "80ms"},
        {"workload": "rag", "concurrency": 30, "ttft": "3s", "tpot": "50ms"},
    ],
)
def test_the_cheapest_option_is_that_of_brute_force(trace_of, write, traffic):
    gpus, question = ["l40s", "a100", "h100"], traffic | {"cautious": True}
    lengths, rate = question.pop("workload"), question.pop("rate", 1)
    question["trace"] = trace_of(workload=lengths, rate=rate, requests=300)
    prices = {gpu["id"]: gpu["usd_per_hour"] for gpu in roofcast.list_gpus()}
    rates = dict(zip(gpus, (prices[i] for i in ("l40s", "a100-sxm-80gb", "h100-sxm")), strict=True))
    grid = itertools.product(gpus, (1, 2), range(1, 13), (None, 1024, 2048))
    # A plan warms a closed loop up, and `simulate` does so only if asked.
    warm_up = 500 if "concurrency" in question else 0
    scenario = write(
        "s.toml", f'model = "llama-3.1-8b"\ntrace = "{question["trace"]}"\nwarm_up = {warm_up}\n'
    )
    rest = {key: value for key, value in question.items() if key != "trace"}
    cheapest = next(
        rates[gpu] * tp * replicas
        for gpu, tp, replicas, budget in sorted(grid, key=lambda c: rates[c[0]] * c[1] * c[2])
        if roofcast.simulate(
            scenario, gpu=gpu, tp=tp, replicas=replicas, max_batched_tokens=budget, **rest
        ).meets_targets
    )
    best = roofcast.plan(
        "llama-3.1-8b", gpu=gpus, tp=[1, 2], top=1, disaggregate=False, **question
    ).options[0]
    assert best.usd_per_hour == pytest.approx(cheapest)


def test_a_long_workload_is_confirmed_whole(monkeypatch, write, chat):
    monkeypatch.setattr(sampling, "STRATIFIED_REQUESTS", 160)
    option = roofcast.plan("llama-3.1-8b", gpu="a100", tp=1, **chat).options[0]
    path = write("option.toml", option.scenario)
    assert option.meets_targets and option.requests == 1000
    assert not roofcast.simulate(path, replicas=option.replicas - 1).meets_targets


def test_spares_are_paid_for_and_not_counted_on(plan, chat):
    plain = plan.options[0]
    spared = roofcast.plan(
        "llama-3.1-8b", gpu=plain.gpu, tp=plain.tp, rate=20, spare=2, **chat
    ).options[0]
    assert spared.replicas == plain.replicas + 2
    assert spared.usd_per_hour == pytest.approx(
        plain.usd_per_hour * spared.replicas / plain.replicas
    )
    assert spared.ttft_ms == plain.ttft_ms


def test_whole_nodes_are_counted_whole(write):
    prices = write("prices.csv", "gpu,usd_per_hour,gpus,date\nh100,24,8,2026-12-01\n")
    option = roofcast.plan("llama-3.1-8b", gpu="h100", rate=5, prices=prices, **CHAT).options[0]
    assert (option.usd_per_hour, option.rented_gpus, option.record.price_date) == (
        24,
        8,
        "2026-12-01",
    )
    assert roofcast.simulate(write("option.toml", option.scenario)).usd_per_hour == 24


def test_the_reverse_question_finds_the_most_traffic(write, chat):
    options = roofcast.plan("llama-3.1-8b", gpu="l40s", gpus=2, top=2, **chat).options
    rates = [option.request_rate_per_s for option in options]
    assert len(rates) == 2 and rates == sorted(rates, reverse=True)
    path = write("option.toml", options[0].scenario)
    assert options[0].gpus == 2 and options[0].meets_targets
    assert roofcast.simulate(path).ttft_ms == options[0].ttft_ms
    assert not roofcast.simulate(path, rate=rates[0] * 1.1).meets_targets


def test_a_target_out_of_reach_is_named_with_the_best_value():
    question = {
        "gpu": ["h100", "l40s"],
        "workload": "chat",
        "requests": 300,
        "rate": 0.01,
        "ttft": 60,
    }
    plan = roofcast.plan("llama-3.1-70b", tpot="2ms", **question)
    (miss,) = plan.out_of_reach
    assert (plan.options, miss.target, miss.gpu) == ([], "tpot", "h100-sxm")
    assert roofcast.plan("llama-3.1-70b", tpot=miss.best_ms * 1.1e-3, **question).options
    assert not roofcast.plan("llama-3.1-70b", tpot=miss.best_ms * 0.9e-3, **question).options


def test_too_few_gpus_for_the_rate_are_explained():
    plan = roofcast.plan("llama-3.1-8b", gpu="l40s", gpus=2, rate=100, **CHAT)
    assert "ttft" in [miss.target for miss in plan.out_of_reach]
    assert "Allow more GPUs" in plan.message


def test_every_layout_that_lost_has_a_reason(plan):
    seen = [(entry.gpu, entry.tp) for entry in (*plan.options, *plan.rejected) if entry.pp == 1]
    assert sorted(seen) == sorted(
        itertools.product(["l40s", "a100-sxm-80gb", "h100-sxm"], [1, 2, 4, 8])
    )
    assert all(loss.reason for loss in plan.rejected)


def test_the_command_starts_what_was_simulated():
    option = roofcast.plan(
        "llama-3.1-70b", gpu="h100", tp=2, rate=1, weight_dtype="fp8", kv_dtype="fp8", **CHAT
    ).options[0]
    words, deployment = shlex.split(option.command), tomllib.loads(option.scenario)["deployment"]
    assert words[:3] == ["vllm", "serve", "meta-llama/Llama-3.1-70B-Instruct"]
    printed = dict(zip(words[3::2], words[4::2], strict=True))
    assert printed.items() >= {
        ("--tensor-parallel-size", "2"),
        ("--quantization", "fp8"),
        ("--kv-cache-dtype", "fp8"),
    }
    assert int(printed.get("--max-num-seqs", 1024)) == option.max_num_seqs
    assert int(printed.get("--max-num-batched-tokens", 8192)) == option.max_batched_tokens
    assert int(printed.get("--max-model-len", 131_072)) == deployment["context"]
    assert deployment["context"] <= option.kv_pool_tokens


def test_a_folders_name_stays_one_word_in_the_commands(write):
    config = {
        "model_type": "llama",
        "hidden_size": 512,
        "intermediate_size": 1024,
        "vocab_size": 999,
    }
    path = write(
        "my $(model); x/config.json", config | {"num_hidden_layers": 2, "num_attention_heads": 8}
    )
    option = roofcast.plan(path, gpu="l4", rate=1, top=1, **CHAT).options[0]
    assert (
        shlex.split(option.command)[2] == shlex.split(option.bench_command)[4] == str(path.parent)
    )


def test_a_short_spike_in_a_long_trace_is_seen(monkeypatch, write):
    gaps_s = np.random.default_rng(0).exponential(0.5, 3000)
    gaps_s[1730:1830] /= 40
    trace = write(
        "day.csv",
        "arrived_at,input_tokens,output_tokens\n"
        + "".join(f"{t},900,20\n" for t in gaps_s.cumsum()),
    )
    question = {"trace": trace, "gpu": ["a40", "a100", "h100"], "tp": 1, "ttft": 1, "top": 1}
    whole = roofcast.plan("llama-3.1-8b", **question).options[0]
    monkeypatch.setattr(sampling, "STRATIFIED_REQUESTS", 800)
    sampled = roofcast.plan("llama-3.1-8b", **question).options[0]
    assert whole.replicas > 1
    assert (sampled.usd_per_hour, sampled.middle_replicas) == (
        whole.usd_per_hour,
        whole.middle_replicas,
    )


def test_a_trace_squeezed_into_seconds_is_not_served_from_its_queue(write):
    trace = write(
        "t.csv",
        "arrived_at,input_tokens,output_tokens\n" + "".join(f"{t},2000,50\n" for t in range(400)),
    )
    lasting = {"gpu": "h100", "tp": 1, "ttft": 30, "top": 1, "max_num_seqs": 32}
    squeezed = roofcast.plan("llama-3.1-8b", trace=trace, rate=40, **lasting).options[0]
    steady = roofcast.plan(
        "llama-3.1-8b", input_tokens=2000, output_tokens=50, rate=40, **lasting
    ).options[0]
    assert squeezed.replicas == pytest.approx(steady.replicas, abs=1)
    most = roofcast.plan("llama-3.1-8b", trace=trace, gpus=steady.gpus, **lasting).options[0]
    assert most.request_rate_per_s == pytest.approx(40, rel=0.35)


def test_requests_at_one_instant_have_no_headroom(write):
    trace = write("t.csv", "arrived_at,input_tokens,output_tokens\n" + "0,500,5\n" * 50)
    assert (
        roofcast.plan("llama-3.1-8b", trace=trace, gpu="h100", ttft=1).options[0].headroom is None
    )


def test_an_overloaded_layout_is_not_cited_as_nearly_meeting_a_target():
    question = {"workload": "chat", "requests": 600, "rate": 100, "tpot": "50ms"}
    plan = roofcast.plan("llama-3.1-8b", gpu="l40s", gpus=2, **question)
    assert not plan.out_of_reach and "queue grows without end" in plan.message


def test_a_long_traces_burst_decides_its_headroom(write):
    """Most trials of so long a trace run only its peak, and must agree with the whole."""
    gaps_s = [0.02 if 4000 <= request < 5000 else 0.5 for request in range(8000)]
    rows = "".join(f"{time_s:.2f},400,1\n" for time_s in itertools.accumulate(gaps_s))
    trace = write("t.csv", "arrived_at,input_tokens,output_tokens\n" + rows)
    best = roofcast.plan("llama-3.1-8b", trace=trace, gpu="h100", tp=1, top=1, ttft=1).options[0]
    # A faster burst leaves a backlog, so it may at most slightly exceed the rate of service.
    alone = roofcast.simulate(write("p.toml", best.scenario), concurrency=64, warm_up=0)
    assert best.replicas == 1 and best.limited_by == ["ttft"]
    assert 50 * best.headroom == pytest.approx(alone.request_rate_per_s, rel=0.2)
