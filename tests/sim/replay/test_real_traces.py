"""Replays of real traces, against the times in the files."""

import gzip
import importlib.util
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from roofcast.profilers.traces.ranks import read_ranks
from roofcast.sim.replay.building import build_graph
from roofcast.sim.replay.graph import EdgeKind, NodeKind
from roofcast.sim.replay.run import replay


def halved(graph, chosen):
    """Return the span with the chosen kernels twice as fast, over the span as it is."""
    faster = graph.scaled(np.where(chosen & (graph.kind == NodeKind.KERNEL), 0.5, 1))
    return replay(faster).span_us / replay(graph).span_us


@pytest.mark.parametrize(
    ("name", "halved_span"),
    [
        ("formats/kineto-a100-alexnet", 1),
        ("formats/kineto-a100-nccl", 1),
        ("formats/kineto-old-categories", 1),
        ("formats/kineto-rocm-mi250", 1),
        ("formats/kineto-shapes", 1),
        ("samples/kineto-b200-vllm-shapes", 1),
        ("samples/kineto-rocm-vllm-decode-graph", 0.5),  # the only one whose GPU is never idle
    ],
)
def test_a_trace_repeats_its_span_from_dependencies(shared, name, halved_span):
    path = shared / f"{name}.json.gz"
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    work = [e for e in events if e.get("cat", "").lower() in ("kernel", "gpu_memcpy", "gpu_memset")]
    span_us = max(e["ts"] + e["dur"] for e in work) - min(e["ts"] for e in work)
    graph = build_graph(read_ranks([path]))
    assert replay(graph).span_us == pytest.approx(span_us, rel=0.03)
    assert halved(graph, True) == pytest.approx(halved_span, abs=0.02)
    # No kernel has a delay of its own: there are six statistics, and no lag at all.
    assert len(np.unique(graph.edges.lag_us)) <= 7
    assert len(np.flatnonzero(graph.duration_us[graph.is_on_gpu & ~graph.is_work])) <= 1


@pytest.mark.parametrize(
    "name",
    [
        "formats/kineto-a100-alexnet",
        "formats/kineto-a100-nccl",
        "samples/kineto-rocm-vllm-decode-graph",
    ],
)
def test_a_replay_follows_the_durations_in_a_file_and_not_its_starts(shared, name):
    (trace,) = read_ranks([shared / f"{name}.json.gz"])
    graph, rng = build_graph([trace]), np.random.default_rng(0)
    since_us = trace.start_us - trace.start_us.min()

    def span_us(**columns):
        return replay(build_graph([replace(trace, **columns)]), fast=True).span_us

    altered_us = [factor * since_us for factor in (0, 0.5, 1.1, 2)]
    altered_us += [rng.permutation(since_us), since_us + rng.uniform(0, 20, len(since_us))]
    spans_us = [span_us(start_us=trace.start_us.min() + each) for each in altered_us]
    assert spans_us == pytest.approx([span_us()] * len(spans_us), rel=0.03)
    for factor in (0.5, 2):
        scaled = replay(graph.scaled(np.where(graph.is_work, factor, 1)), fast=True)
        longer_us = span_us(duration_us=factor * trace.duration_us)
        assert longer_us == pytest.approx(scaled.span_us, rel=0.05)


def test_inferred_waits_between_streams_include_the_recorded_ones(shared, tmp_path):
    path = shared / "formats/kineto-a100-alexnet.json.gz"
    trace = json.loads(gzip.decompress(path.read_bytes()))
    trace["traceEvents"] = [e for e in trace["traceEvents"] if e.get("cat") != "cuda_sync"]
    (bare := tmp_path / "bare.json").write_text(json.dumps(trace))

    def crossings(path):
        graph = build_graph(read_ranks([path]))
        edges = graph.edges.where(graph.edges.kind == EdgeKind.EVENT)
        return set(zip(graph.entry[edges.source], graph.entry[edges.target], strict=True))

    assert set() < crossings(path) <= crossings(bare)


RANKS = """
import os, sys, torch, torch._dynamo, torch.distributed as dist
from torch import nn, profiler

torch.set_num_threads(1)
child = os.fork()  # so that torch is imported once
rank, folder = int(not child), sys.argv[1]
dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
layers = nn.Sequential(*(nn.Linear(384, 384) for _ in range(3)))
model = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.5)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batch = torch.randn(4096 if rank else 64, 384)
with profiler.profile(
    activities=[profiler.ProfilerActivity.CPU],
    schedule=profiler.schedule(wait=1, warmup=2, active=4),
    on_trace_ready=lambda done: done.export_chrome_trace(f"{folder}/{rank}.json"),
) as recording:
    for _ in range(7):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        recording.step()
dist.destroy_process_group()
os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else 0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_only_the_slow_rank_of_a_real_run_over_gloo_is_worth_speeding_up(tmp_path):
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", RANKS, tmp_path]
    with subprocess.Popen(command, env=environment, start_new_session=True) as ranks:
        try:
            assert ranks.wait(120) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(ranks.pid, signal.SIGKILL)
    spans_us = []
    for rank in "01":
        events = json.loads((tmp_path / f"{rank}.json").read_text())["traceEvents"]
        work = [e for e in events if e["name"] in ("aten::addmm", "aten::add_")]
        spans_us.append(max(e["ts"] + e["dur"] for e in work) - min(e["ts"] for e in work))
    graph = build_graph(read_ranks([tmp_path]))
    assert (graph.edges.kind == EdgeKind.RANK).any()
    assert replay(graph).rank_spans_us == pytest.approx(spans_us, rel=0.03)
    # A busy machine adds waits for a core, which shrink both gains.
    fast, slow = (1 - halved(graph, graph.rank == rank) for rank in (0, 1))
    assert slow > max(0.1, 3 * fast)
