"""Replays of real traces, against the times in the files."""

import gzip
import json
import os
import subprocess
import sys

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
    # No kernel has a delay of its own: there are five statistics, and no lag at all.
    assert len(np.unique(graph.edges.lag_us)) <= 6
    assert len(np.flatnonzero(graph.duration_us[graph.is_on_gpu & ~graph.is_work])) <= 1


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


RANK = """
import sys, torch, torch.distributed as dist
from torch import nn, profiler

rank, folder = int(sys.argv[1]), sys.argv[2]
torch.set_num_threads(1)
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
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_only_the_slow_rank_of_a_real_run_over_gloo_is_worth_speeding_up(tmp_path):
    pytest.importorskip("torch")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", RANK]
    ranks = [subprocess.Popen([*command, rank, tmp_path], env=environment) for rank in "01"]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    spans_us = []
    for rank in "01":
        events = json.loads((tmp_path / f"{rank}.json").read_text())["traceEvents"]
        work = [e for e in events if e["name"] in ("aten::addmm", "aten::add_")]
        spans_us.append(max(e["ts"] + e["dur"] for e in work) - min(e["ts"] for e in work))
    graph = build_graph(read_ranks([tmp_path]))
    assert graph.assumptions == ()
    assert replay(graph).rank_spans_us == pytest.approx(spans_us, rel=0.03)
    assert halved(graph, graph.rank == 0) > 0.97
    assert halved(graph, graph.rank == 1) < 0.8
