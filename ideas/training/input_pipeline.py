"""A GraphSAGE training step, with the features of its sampled nodes fetched from outside the GPU.

The studies `pytorch-direct`, `gcn-zero-copy`, `data-efficient-training` and `lsm-gnn` differ in how
they fetch. The fetch is timed by `estimators/graphs/input_pipeline.py`, and the kernels by `bound`.
"""

import math
from dataclasses import fields, replace
from itertools import pairwise
from typing import Annotated, Any

from pydantic import Field

import roofcast

from ...estimators.graphs.input_pipeline import fetch_time
from ...models.graphs.input_pipeline import FeedConfig, Method, Rows
from ...models.hardware.tiers import parse_tier_edits
from .. import Figures, GpuSetup
from .._shared import KernelRow, bottleneck, gemm_row

_Size = Annotated[int, Field(gt=0, le=10**5)]
_Speed = Annotated[float, Field(ge=0.01, le=10**5)]
_VALUE_BYTES = 4


class Setup(GpuSetup):
    """The graph, the network and the host. `docs/input-pipelines.md` explains each key."""

    nodes: Annotated[int, Field(gt=0, le=10**12)]
    features: _Size
    batch: _Size
    fanouts: Annotated[list[Annotated[int, Field(gt=0, le=100)]], Field(min_length=1, max_length=5)]
    hidden: _Size
    host_ms: Annotated[float, Field(ge=0, le=10**6)]
    method: Method = "staged"
    gpus: _Size = 1
    threads: _Size = 16
    drives: Annotated[int, Field(ge=0, le=1000)] = 0
    remote_share: Annotated[float, Field(ge=0, le=1)] = 0
    cache_gib: Annotated[float, Field(ge=0)] = 0
    pooled: bool = False
    skew: Annotated[float, Field(ge=0, lt=1)] = 0
    overlap: bool = False
    hosts: _Size = 1
    scale_host_link: Annotated[float, Field(ge=0.01, le=100)] = 1
    network_gb_s: _Speed | None = None
    tiers: dict[str, Any] | None = None


def sampled_nodes(setup: Setup) -> list[float]:
    """Return the expected distinct nodes after each hop, if neighbours are drawn uniformly."""
    counts = [float(min(setup.batch, setup.nodes))]
    for fanout in setup.fanouts:
        reached = -math.expm1(-counts[-1] * fanout / setup.nodes)
        counts.append(counts[-1] + (setup.nodes - counts[-1]) * reached)
    return counts


def _kernels_s(setup: Setup, counts: list[float]) -> float:
    """Return the time of each layer's aggregation and two GEMMs. Backward takes twice that."""
    rows: list[KernelRow] = []
    for fanout, (targets, sources) in zip(setup.fanouts, pairwise(counts), strict=True):
        nodes = round(targets)
        width = setup.features if sources == counts[-1] else setup.hidden
        rows.append({"op": "add", "dtype": "fp32", "m": nodes * fanout, "n": width, "calls": 3})
        rows.append(gemm_row(nodes, width, setup.hidden, calls=6))
    return setup.bound(rows).estimated_us * 1e-6


def run(setup: Setup) -> Figures:
    """Return the time of a step, and of each stage of its fetch."""
    device = setup.device
    if setup.cache_gib * 2**30 > device.memory_bytes:
        raise roofcast.InputError(f"cache_gib exceeds the memory of {device.id}. Lower it.")
    device = replace(
        device,
        host_link_gb_s=setup.scale_host_link * device.host_link_gb_s,
        network_gb_s=setup.network_gb_s or device.network_gb_s,
    )
    feed = FeedConfig(**{each.name: getattr(setup, each.name) for each in fields(FeedConfig)})
    counts = sampled_nodes(setup)
    rows = Rows(counts[-1], setup.features * _VALUE_BYTES)
    table_bytes = setup.nodes * rows.row_bytes
    moved = fetch_time(
        rows, table_bytes, feed, device, parse_tier_edits("tiers", setup.tiers or {})
    )
    stages_s = moved._asdict() | {"train_s": _kernels_s(setup, counts) + setup.host_ms / 1e3}
    both_s = (moved.total_s, stages_s["train_s"])
    step_s = max(both_s) if feed.overlap else sum(both_s)
    return stages_s | {
        "fetch_s": moved.total_s,
        "step_s": step_s,
        "samples_per_s": setup.hosts * setup.gpus * counts[0] / step_s,
        "fetched_bytes": rows.size_bytes,
        "hit_share": feed.hit_share(table_bytes),
        "bound_by": bottleneck(stages_s).removesuffix("_s"),
    }
