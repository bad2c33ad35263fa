from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import roofcast
from roofcast.estimators.memory.kv_pool import kv_pool
from roofcast.estimators.serving.step import StepCosts
from roofcast.models.checkpoints.hf_reader import read_config
from roofcast.models.records.calibration import load_calibration
from roofcast.models.serving.deployment import Deployment, Mechanisms
from roofcast.models.serving.mechanisms import CacheConfig
from roofcast.models.serving.resolve import resolve
from roofcast.models.traffic.workloads import Traffic, Workload, build_workload
from roofcast.sim.metrics.activity import ClusterActivity
from roofcast.sim.serving.cluster import simulate
from roofcast.sim.serving.design import Design

SHAPE = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_hidden_layers": 16,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
}
MODELS = {
    "full": read_config(SHAPE | {"model_type": "llama"}, "full", ""),
    "mixed": read_config(SHAPE | {"model_type": "gemma2", "sliding_window": 100}, "mixed", ""),
    "window": read_config(SHAPE | {"model_type": "mistral", "sliding_window": 170}, "window", ""),
}
PREEMPTING = [("vllm", "0.35.0"), ("vllm", "0.11.1"), ("vllm", "0.6.1")]
ENGINES = [*PREEMPTING, ("sglang", "1.0.1"), ("trtllm", "1.0"), ("transformers", "4.51.3")]


@cache
def design(model="full", engine=ENGINES[0], replicas=1, router="least_loaded", **options):
    deployment = Deployment("h100", engine=engine[0], engine_version=engine[1], **options)
    config, calibration = resolve(MODELS[model], deployment), load_calibration()
    return Design(StepCosts(config, calibration), kv_pool(config, calibration), replicas, router)


def busy(seed, requests=120, **load):
    traffic = Traffic(input_tokens=120, output_tokens=150, length_cv=0.8, requests=requests, **load)
    return build_workload(traffic, seed, steady=False)


def times(run):
    return np.array([run.queued_s, run.first_token_s, run.finished_s])


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("engine", PREEMPTING)
def test_leaps_equal_single_steps_under_preemption(model, engine):
    small = design(model, engine, replicas=2, kv_cache_tokens=1600, max_batched_tokens=128)
    leaping, stepping = (simulate(small, busy(1, rate=300), leap) for leap in (True, False))
    assert leaping.metrics.preemptions == stepping.metrics.preemptions > 0
    assert np.array_equal(times(leaping), times(stepping))
    assert len(leaping.logs[0]) < len(stepping.logs[0]) / 2


@settings(max_examples=120)
@given(
    model=st.sampled_from(list(MODELS)),
    engine=st.sampled_from(ENGINES),
    replicas=st.integers(1, 3),
    router=st.sampled_from(["least_loaded", "round_robin"]),
    kv_pool=st.sampled_from([600, 1600, 5000]),
    limits=st.sampled_from([(4, 32), (16, 256), (64, 2048)]),
    graphs=st.booleans(),
    load=st.sampled_from([{"rate": 5}, {"rate": 80, "burstiness": 0.1}, {"concurrency": 9}, {}]),
    seed=st.integers(0, 1000),
)
def test_leaps_equal_single_steps_and_every_request_ends_once(
    model, engine, replicas, router, kv_pool, limits, graphs, load, seed
):
    sizes = {"kv_cache_tokens": kv_pool, "max_num_seqs": limits[0], "max_batched_tokens": limits[1]}
    chosen, workload = (
        design(model, engine, replicas, router, cuda_graphs=graphs, **sizes),
        busy(seed, 40, **load),
    )
    leaping, stepping = (simulate(chosen, workload, leap) for leap in (True, False))
    assert np.array_equal(times(leaping), times(stepping), equal_nan=True)
    assert np.array_equal(np.isnan(leaping.finished_s), leaping.rejected)
    assert ClusterActivity(leaping).useful_share == 1
    assert stepping.logs[0]["free_bytes"].min() >= 0
    assert leaping.logs[0]["decoding"].max() <= limits[0]


@dataclass
class Request:
    index: int
    prompt: int
    answer: int
    generated: int = 0
    cached: int = 0
    target: int = 0  # the tokens to prefill since it was last admitted


def naive(chosen, workload):
    """vLLM's rules without a prefix cache, as a plain loop over every request in every step."""
    costs, (most_sequences, most_tokens) = chosen.costs, chosen.costs.config.limits
    arrival_ps = np.rint(workload.arrival_s * 1e12).astype(int).tolist()
    lengths = zip(workload.input_tokens.tolist(), workload.output_tokens.tolist(), strict=True)
    future = [Request(index, *pair) for index, pair in enumerate(lengths)]
    waiting, running, now_ps, first_ps, last_ps = [], [], 0, {}, {}

    def needed_bytes(requests):
        return sum(chosen.kv_pool.sequence_bytes(max(r.target, r.cached + 1)) for r in requests)

    def is_short(chunks):
        """Full layers take a prompt's pages only as its chunks reach them."""
        kv_pool, unreached = chosen.kv_pool, 0
        for request in running:
            reached = request.cached + sum(new for r, new in chunks if r is request)
            pages = [-(-tokens // kv_pool.block_tokens) for tokens in (request.target, reached)]
            unreached += max(pages[0] - pages[1], 0) * kv_pool.block_tokens
        return (
            needed_bytes(running) - unreached * kv_pool.state.full_bytes_per_token
            > kv_pool.size_bytes
        )

    def next_chunks():
        budget = most_tokens - sum(r.cached >= r.target for r in running)
        return [(r, min(budget, r.target - r.cached)) for r in running if r.cached < r.target]

    while future or waiting or running:
        if not (waiting or running) and arrival_ps[future[0].index] >= now_ps:
            now_ps = arrival_ps[future[0].index]
            waiting.append(future.pop(0))
        while future and arrival_ps[future[0].index] < now_ps:
            waiting.append(future.pop(0))
        preempted = False
        while is_short(next_chunks()):
            waiting.insert(0, running.pop())
            waiting[0].cached, preempted = 0, True
        decoding = [r for r in running if r.cached >= r.target]
        chunks = next_chunks()
        budget = most_tokens - len(decoding) - sum(new for _, new in chunks)
        while budget > 0 and not preempted and waiting and len(running) < most_sequences:
            request = waiting[0]
            request.target = request.prompt + request.generated
            if needed_bytes([*running, request]) > chosen.kv_pool.size_bytes:
                break
            running.append(waiting.pop(0))
            chunks.append((request, min(budget, request.target - request.cached)))
            budget -= chunks[-1][1]
        prefill_ps, decode_attention_ps = (
            sum(costs.prefill_attention_ps(new, r.cached) for r, new in chunks),
            0,
        )
        if decoding:
            cached = [r.cached for r in decoding]
            below = [(sum(min(c, knot) for c in cached), 0) for knot in costs.config.knots]
            decode_attention_ps = costs.decode_attention_ps(len(cached), sum(cached), below)[0]
        work = [(r, 1) for r in decoding] + chunks
        emitting = [r for r, new in work if r.cached + new >= r.target]
        tokens = sum(new for _, new in chunks)
        prompts = (len(chunks), tokens, prefill_ps, tokens, len(emitting) - len(decoding))
        now_ps += costs.step_ps(len(decoding), decode_attention_ps, 0, prompts)[0]
        for request, new in work:
            request.cached += new
        for request in emitting:
            request.generated += 1
            first_ps.setdefault(request.index, now_ps)
            if request.generated == request.answer:
                last_ps[request.index] = now_ps
                running.remove(request)
    return [[times_ps[i] / 1e12 for i in range(len(workload))] for times_ps in (first_ps, last_ps)]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("rate", [8, 200])
def test_the_scheduler_equals_a_naive_twin(model, rate):
    limits = {"kv_cache_tokens": 1300, "max_num_seqs": 12, "max_batched_tokens": 96}
    uncached = Mechanisms(cache=CacheConfig(prefix_caching=False))
    chosen = design(model, ("vllm", "0.11.1"), mechanisms=uncached, **limits)
    workload = busy(3, rate=rate)
    run = simulate(chosen, workload)
    assert run.metrics.preemptions > 0 or rate < 100
    assert times(run)[1:].tolist() == naive(chosen, workload)


@pytest.mark.parametrize(("pool_tokens", "is_together"), [(810, True), (790, False)])
def test_sglang_admits_a_request_only_if_the_coming_peak_fits(pool_tokens, is_together):
    """When the shorter answer ends, each holds 400 tokens. Their ends add up to 1,000."""
    workload = Workload(np.zeros(2), np.array([100, 100]), np.array([300, 500]), slice(None))
    run = simulate(design(engine=("sglang", "1.0.1"), kv_cache_tokens=pool_tokens), workload)
    assert run.metrics.preemptions == 0
    assert run.first_token_s[1] == run.first_token_s[0] or not is_together
    assert (run.first_token_s[1] > run.finished_s[0]) != is_together


@pytest.mark.parametrize("model", ["full", "mixed"])
def test_in_a_tight_pool_sglang_queues_requests_where_vllm_preempts_them(model):
    vllm, sglang = (
        simulate(design(model, engine, kv_cache_tokens=1600), busy(1, rate=300))
        for engine in (("vllm", "0.35.0"), ("sglang", "1.0.1"))
    )
    assert sglang.metrics.preemptions < vllm.metrics.preemptions / 5
    assert sglang.logs[0]["free_bytes"].min() < 0.05 * sglang.logs[0]["free_bytes"].max()


@pytest.mark.parametrize("load", [0.4, 0.75])
def test_one_at_a_time_matches_pollaczek_khinchine(load):
    config = design(max_num_seqs=1)
    traffic = Traffic(input_tokens=100, output_tokens=200, length_cv=0.7, rate=1, requests=40_000)
    workload = build_workload(traffic, steady=False)
    alone = simulate(config, replace(workload, concurrency=1), record=False)
    service_s = alone.finished_s - alone.queued_s
    rate_per_s = load / service_s.mean()
    run = simulate(config, workload.at_rate(rate_per_s), record=False)
    wait_s = (run.finished_s - run.queued_s - service_s).mean()
    assert wait_s == pytest.approx(rate_per_s * (service_s**2).mean() / (2 * (1 - load)), rel=0.06)


def test_a_closed_loop_obeys_littles_law():
    run = roofcast.simulate(
        "llama-3.1-8b", gpu="h100", workload="chat", concurrency=40, requests=4000
    )
    assert run.request_rate_per_s * run.e2e_s["mean"] == pytest.approx(40, rel=0.02)
    assert run.requests == run.completed == 4000


@pytest.mark.parametrize("engine", PREEMPTING)
def test_token_gaps_add_up_to_the_time_spent_decoding(engine):
    chosen, workload = design(engine=engine, kv_cache_tokens=4000), busy(2, rate=60)
    run = simulate(chosen, workload)
    gaps_s, counts = ClusterActivity(run).decode.token_gaps()
    assert counts.sum() == pytest.approx((workload.output_tokens - 1).sum())
    assert gaps_s @ counts == pytest.approx((run.finished_s - run.first_token_s).sum(), rel=0.02)


def test_a_step_scheduled_ahead_delays_an_arrival_by_one_step():
    pair = Workload(np.array([0, 0.2]), np.array([10, 10]), np.array([1000, 2]), slice(None))
    for engine, fewest in ((("vllm", "0.11.1"), 1), (("vllm", "0.35.0"), 2)):
        run = simulate(design(engine=engine), pair)
        steps = (run.first_token_s[1] - 0.2) / run.latencies_s["tpot"][0]
        assert fewest <= steps <= fewest + 1.5


def test_round_robin_replicas_are_independent():
    workload = busy(4, rate=100)
    both = simulate(design(replicas=2, router="round_robin"), workload)
    halves = (
        column[1::2]
        for column in (workload.arrival_s, workload.input_tokens, workload.output_tokens)
    )
    assert np.array_equal(
        times(both)[:, 1::2], times(simulate(design(), Workload(*halves, slice(None))))
    )


def test_an_overloaded_deployment_ends_and_says_so():
    calm, swamped = (
        roofcast.simulate(
            "llama-3.1-8b", gpu="l4", workload="chat", rate=rate, requests=500, tpot=10
        )
        for rate in (0.2, 20)
    )
    assert (calm.overloaded, calm.meets_targets) == (False, True)
    assert (swamped.overloaded, swamped.missed_targets, swamped.completed) == (
        True,
        ["throughput"],
        500,
    )
