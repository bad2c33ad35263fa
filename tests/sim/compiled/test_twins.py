"""The compiled event loop gives exactly what the Python loop gives."""

import _thread
import random
import shutil
import sysconfig
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.records.calibration import load_calibration
from roofcast.models.scenarios.serving import scenario_from_options
from roofcast.models.serving.resolve import resolve
from roofcast.models.traffic.workloads import RequestSource
from roofcast.sim import compiled
from roofcast.sim.engine.scheduler import BY_KV_CACHE
from roofcast.sim.serving.cluster import run_in_python, simulate
from roofcast.sim.serving.compiled_run import can_run_compiled, run_compiled
from roofcast.sim.serving.design import make_design

CAN_COMPILE = (
    shutil.which((sysconfig.get_config_var("CC") or "cc").split()[0])
    and (Path(sysconfig.get_path("include")) / "Python.h").exists()
)
pytestmark = pytest.mark.skipif(not CAN_COMPILE, reason="needs a C compiler and Python's headers")

# Each mechanism's ways of being on. A mix takes at most one from each list.
MECHANISMS = [
    [{"kv_allocation": "reserved", "context": 600, "kv_cache_tokens": 9000}, {"kv_allocation": "virtual", "block_tokens": 200}, {"block_tokens": 1}, {"prefix_caching": False}, {"context": 400}],
    [{"shared_prefix_tokens": 100, "prefix_groups": 6}, {"turns": 3, "conversations": 4}, {"shared_prefix_tokens": 70, "turns": 2}],
    [{"prefill_replicas": 1}, {"prefill_replicas": 3, "prefill_gpu": "a100", "prefill_max_batched_tokens": 64, "transfer_gb_s": 0.05}, {"prefill_replicas": 2, "prefill_pp": 2, "transfer_gb_s": 0.5}],
    [{"cuda_graphs": False}],
    [{"draft_tokens": 3, "acceptance": 0.7}, {"draft_tokens": 1, "acceptance": 0.9, "draft_layers": 0}],
    [{"replicas": 3, "router": "prefix_aware"}, {"replicas": 2, "router": "round_robin"}, {"replicas": 4}],
    [{"pp": 4}, {"tp": 2, "pp": 2}, {"tp": 4, "ep": 4, "attention_dp": 2}, {"tp": 4, "ep": 4, "attention_dp": 4}],
    [{"engine": "sglang"}, {"engine": "sglang"}, {"engine": "trtllm"}, {"engine": "trtllm", "chunked_prefill": True}, {"engine_version": "0.6.1"}],
]  # fmt: skip
LOADS = [{"rate": 20}, {"rate": 150}, {"rate": 900, "burstiness": 0.2}, {"concurrency": 30}, {}]
LENGTHS = [{"length_cv": 0.7}, {"length_cv": 0.7}, {"length_cv": 2}, {"length_spread": 0}]


def random_options(seed, models):
    rng = random.Random(seed)
    options = {"input_tokens": 140, "output_tokens": rng.choice([3, 60, 200]), "requests": 150}
    options |= {"seed": seed, "warm_up": 20, **rng.choice(LOADS), **rng.choice(LENGTHS)}
    options |= {"kv_cache_tokens": rng.choice([1500, 3000, 9000])}
    options |= rng.choice([{"max_num_seqs": 6, "max_batched_tokens": 64}, {"max_num_seqs": 24}])
    for ways in MECHANISMS:
        options |= rng.choice(ways) if rng.random() < 0.45 else {}
    if options.keys() & {"shared_prefix_tokens", "turns"}:
        options["kv_offload_gib"] = rng.choice([0, 0.02, 1])
    model = "experts" if "ep" in options else rng.choice(list(models))
    options["kv_cache_tokens"] *= 5 if model == "recurrent" else 1
    return {"model": models[model], **options}


def design_and_workload(**options):
    scenario = scenario_from_options({"gpu": "h100", **options})
    workload = RequestSource(scenario.traffic).workload(scenario.traffic, scenario.seed)
    has_adapters = workload.traits.adapters is not None
    config = resolve(load_model(scenario.model), scenario.deployment, has_adapters=has_adapters)
    return make_design(scenario.deployment, config, load_calibration()), workload


def everything_in(run):
    transfers = [
        (each.what, [(link.name, link.bytes_per_s) for link in each.links], *each[2:])
        for each in run.transfers
    ]
    return vars(run.metrics) | {
        "hit_tokens": +run.metrics.hit_tokens,
        "rejected": run.rejected,
        "logs": [log.tobytes() for log in run.logs],
        "engines": run.engines,
        "transfers": transfers,
        "links": [(link.name, size) for link, size in run.transfers.moved_bytes().items()],
        "now_s": run.now_s,
    }


def assert_twins(design, workload, leap=True, record=True, stop_at=None):
    """Returns the compiled run. Both loops must also show their watchers the same."""
    assert can_run_compiled(design, workload)
    outcomes = []
    for loop in (run_in_python, run_compiled):
        seen = []

        def watch(so_far, sent, seen=seen):
            seen.append((sent, so_far.now_s, so_far.first_token_s.tobytes()))
            return sent == stop_at

        run = loop(design, workload, leap, record, watch)
        outcomes.append(everything_in(run) | {"seen": seen})
    for name, expected in outcomes[0].items():
        if isinstance(expected, np.ndarray):
            np.testing.assert_array_equal(outcomes[1][name], expected, err_msg=name)
        else:
            is_equal = outcomes[1][name] == expected  # pytest is slow to explain long bytes
            assert is_equal, name
    return run


def test_both_loops_have_the_same_slow_host():
    load = {"input_tokens": 140, "output_tokens": 30, "requests": 40, "concurrency": 8}
    usual, slow = (
        assert_twins(*design_and_workload(model="llama-3.2-1b", host_speed=speed, **load))
        for speed in (None, 0.25)
    )
    assert slow.now_s > 1.5 * usual.now_s


def test_it_is_built_where_there_is_a_compiler():
    assert compiled.load_loop(), "Build it with `pip install --editable .`."


def test_any_mix_gives_the_same_times_counters_and_logs(models):
    arisen = Counter()
    for seed in range(120):
        options = random_options(seed, models)
        print(seed, options)
        design, workload = design_and_workload(**options)
        if workload.concurrency and seed % 3 == 0:
            workload = workload.ramped(100)
        stop_at = 21 if seed % 7 == 0 else None
        run = assert_twins(design, workload, seed % 10 > 0, seed % 11 > 0, stop_at)
        arisen["preemptions"] += bool(run.metrics.stalls_ps)
        arisen["hits"] += bool(run.metrics.cached_tokens.any())
        arisen["hits in the host"] += bool(run.metrics.hit_tokens["host"])
        arisen["rejections"] += bool(run.rejected.any())
        arisen["transfers"] += any(run.transfers)
        arisen["stops"] += bool(np.isnan(run.finished_s[~run.rejected]).any())
    assert min(arisen.values()) >= 5, arisen


@pytest.mark.parametrize("options", [{}, {"prefill_replicas": 2, "transfer_gb_s": 3}])
def test_a_large_batch_is_projected_alike(models, options):
    """The compiled loop sums the forecasts that end together, which takes hundreds of them."""
    traffic = {"input_tokens": 50, "output_tokens": 60, "length_spread": 0.5, "concurrency": 400}
    limits = {"engine": "sglang", "kv_cache_tokens": 25_000, "max_num_seqs": 512}
    run = assert_twins(*design_and_workload(model=models["full"], **traffic, **limits, **options))
    assert (run.logs[0]["blocked"] == BY_KV_CACHE).mean() > 0.3


@pytest.mark.parametrize("options", [{}, {"prefill_replicas": 1, "engine": "sglang"}])
def test_a_run_may_outlast_64_bits_of_picoseconds(models, options):
    traffic = {"workload": "code", "rate": 1e-6, "requests": 100}
    run = assert_twins(*design_and_workload(model=models["full"], **traffic, **options))
    assert run.now_s * 1e12 > 2**64


@pytest.mark.parametrize(
    "options",
    [
        {"samples": 2},
        {"adapters": 2},
        {"urgent_share": 0.5},
        {"preemption": "swap"},
        {"nano_batches": 2},
        {"batching": "static"},
        {"prefill_sm_share": 0.4},
        {"weights_offload_share": 0.3},
        {"kv_offload_gib": 1, "offload_tier": "nvme"},
        {"eviction": "lfu"},
        {"router": lambda arrival, loads: 0},
    ],
)
def test_what_it_lacks_runs_in_python(models, options):
    traffic = {"workload": "code", "rate": 1, "requests": 10}
    assert not can_run_compiled(*design_and_workload(model=models["full"], **traffic, **options))


def test_a_binary_of_other_sources_is_not_used(monkeypatch):
    monkeypatch.setattr(compiled, "sources_digest", lambda: "0")
    with pytest.warns(UserWarning, match="Rebuild it"):
        assert compiled.load_loop.__wrapped__() is None


@pytest.fixture(scope="module")
def chat(models):
    return design_and_workload(model=models["full"], workload="chat", rate=100, requests=20_000)


def test_runs_on_threads_do_not_disturb_each_other(chat):
    design, workload = chat

    def ends(replicas):
        return simulate(design.sized(replicas), workload, watch=lambda *_: False).finished_s

    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_equal(list(threads.map(ends, range(1, 5))), list(map(ends, range(1, 5))))


def test_a_watchers_error_ends_the_run(chat):
    with pytest.raises(ZeroDivisionError):
        simulate(*chat, watch=lambda *_: 1 / 0)


def test_ctrl_c_ends_a_long_run(chat):
    """The signal comes from another thread, which runs only if the loop has let go of the GIL."""
    design, workload = chat
    outputs = np.full(len(workload), 1000)
    endless = replace(workload, output_tokens=outputs, concurrency=1).repeated(0, 10**6)
    start_s = time.process_time()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, _thread.interrupt_main).start()
        simulate(design, endless, leap=False, record=False)  # a billion steps
    assert time.process_time() - start_s < 5
