"""What `plan` searches beside GPUs and layouts."""

import itertools
import json
import shlex

import pytest

import roofcast

RAG = {"gpu": "h100", "tp": 2, "workload": "rag", "ttft": "3s", "tpot": "25ms"}
RAG |= {"model": "qwen3-32b", "cautious": False}


def flags(command):
    words = shlex.split(command)
    return {a: b for a, b in itertools.pairwise([*words, ""]) if a.startswith("--")}


@pytest.fixture(scope="module")
def rag(trace_of):
    return RAG | {"workload": None, "trace": trace_of(workload="rag", rate=8, requests=500)}


@pytest.fixture(scope="module")
def plan(rag):
    return roofcast.plan(**rag, top=2)


def test_pools_apart_win_on_long_prompts_and_one_pool_is_listed_beside_them(plan, rag):
    apart, together = plan.options
    assert apart.prefill_replicas and not together.prefill_replicas
    assert apart.usd_per_hour < together.usd_per_hour
    alone = roofcast.plan(**rag, disaggregate=False).options[0]
    assert (alone.usd_per_hour, alone.prefill_command) == (together.usd_per_hour, None)


def test_the_pool_ratio_is_that_of_brute_force(plan, write):
    best = plan.options[0]
    path = write("best.toml", best.scenario)
    assert roofcast.simulate(path).ttft_ms == best.ttft_ms and best.meets_targets
    count = best.replicas + best.prefill_replicas - 1
    for prefill in range(1, count):
        fewer = roofcast.simulate(path, prefill_replicas=prefill, replicas=count - prefill)
        assert not fewer.meets_targets


def test_each_pool_has_its_command(plan):
    best = plan.options[0]
    commands = (best.prefill_command, best.command)
    roles = [json.loads(flags(command)["--kv-transfer-config"])["kv_role"] for command in commands]
    assert roles == ["kv_producer", "kv_consumer"]
    rate = float(flags(best.bench_command)["--request-rate"])
    assert rate == pytest.approx(8 * best.bench_load_share)
    assert "--vllm-pd-disaggregation" in best.router_command


def test_given_gpus_are_split_between_the_pools(write):
    best = roofcast.plan(**RAG, gpus=8, top=1).options[0]
    assert best.prefill_replicas and best.gpus == 8
    assert roofcast.simulate(write("best.toml", best.scenario)).meets_targets


def test_sglang_is_planned_with_its_own_scheduler_and_flags(rag):
    best = roofcast.plan(**rag, top=1, engine="sglang", kv_dtype="fp8").options[0]
    assert best.record.engine == "sglang" and best.command.startswith("sglang serve")
    assert flags(best.command)["--kv-cache-dtype"] == "fp8_e4m3"
    assert flags(best.prefill_command)["--disaggregation-mode"] == "prefill"


def test_fp8_is_chosen_only_when_allowed_and_only_if_it_saves(plan, rag):
    assert {(o.weight_dtype, o.kv_dtype) for o in plan.options} == {("bf16", "bf16")}
    busy = roofcast.plan(**rag, top=1, try_fp8=True).options[0]
    idle = roofcast.plan(**RAG, rate=0.01, top=1, try_fp8=True).options[0]
    assert busy.weight_dtype == "fp8" and busy.usd_per_hour < plan.options[0].usd_per_hour
    assert (idle.gpus, idle.weight_dtype, idle.kv_dtype) == (2, "bf16", "bf16")


def test_shared_prefixes_are_cached_routed_and_kept_in_host_memory():
    documents = {"shared_prefix_tokens": 5900, "prefix_groups": 70, "workload": None}
    lengths = {"input_tokens": 6000, "output_tokens": 10}
    question = RAG | documents | lengths | {"rate": 5, "top": 1, "tpot": None}
    cached, bare, off = (
        roofcast.plan(**question, disaggregate=False, **options).options[0]
        for options in ({}, {"kv_offload_gib": 0}, {"prefix_caching": False})
    )
    assert cached.gpus <= bare.gpus <= off.gpus and cached.gpus < off.gpus
    assert ("--kv-offloading-size" in cached.command) == (cached.gpus < bare.gpus)
    assert "--no-enable-prefix-caching" in off.command and off.prefix_hit_rate == 0
    assert "--random-prefix-len" in cached.bench_command


def test_a_small_gpu_offloads_where_the_targets_allow_it():
    question = {"model": "llama-3.1-8b", "gpu": "t4", "gpus": 1, "workload": "code", "rate": 0.01}
    slow = roofcast.plan(**question, requests=100, ttft=120, tpot=5).options[0]
    assert 0 < int(flags(slow.command)["--cpu-offload-gb"]) < 8 and slow.meets_targets
    quick = roofcast.plan(**question, requests=100, ttft=120, tpot=0.1)
    assert not quick.options and "does not fit" in quick.message


def test_along_the_frontier_cost_falls_as_latency_rises(rag):
    plan = roofcast.plan(**rag, requests=200, top=1, frontier=True)
    costs = [option.usd_per_hour for option in plan.frontier]
    assert len(costs) >= 3 and costs == sorted(set(costs), reverse=True)
    assert plan.options[0].usd_per_hour in costs
    assert plan.frontier[0].tpot_ms["p99"] < plan.frontier[-1].tpot_ms["p99"]


def test_adapters_and_priorities_reach_the_command():
    best = roofcast.plan(**RAG, rate=1, top=1, adapters=5, urgent_share=0.1).options[0]
    assert flags(best.command)["--max-loras"] == "5"
    assert flags(best.command)["--scheduling-policy"] == "priority"
