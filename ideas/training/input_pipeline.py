"""A graph network's training step, with the features of its sampled nodes fetched for it."""

import math
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import Annotated, Any

from pydantic import Field

import roofcast

from ...estimators.graphs.input_pipeline import fetch_time
from ...models.graphs.input_pipeline import FeedConfig, Method, Rows
from ...models.hardware.tiers import parse_tier_edits
from .. import OnGpu
from .._shared import bottleneck

_Size = Annotated[int, Field(gt=0, le=10**5)]
_Speed = Annotated[float, Field(ge=0.01, le=10**5)]
_VALUE_BYTES = 4


@dataclass(frozen=True, kw_only=True)
class Setup(OnGpu):
    """`docs/input-pipelines.md` explains the keys."""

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
    """The distinct nodes after each hop from the batch, if neighbours are drawn evenly."""
    counts = [float(min(setup.batch, setup.nodes))]
    for fanout in setup.fanouts:
        reached = -math.expm1(-counts[-1] * fanout / setup.nodes)
        counts.append(counts[-1] + (setup.nodes - counts[-1]) * reached)
    return counts


def _kernels_s(setup: Setup, counts: list[float]) -> float:
    """Each layer sums its neighbours and has two products. Backward takes twice that again."""
    operators: list[dict[str, Any]] = []
    for fanout, (targets, sources) in zip(setup.fanouts, pairwise(counts), strict=True):
        m, width = round(targets), setup.features if sources == counts[-1] else setup.hidden
        operators.append({"op": "add", "m": m * fanout, "n": width, "calls": 3})
        operators.append({"op": "gemm", "m": m, "k": width, "n": setup.hidden, "calls": 6})
    table = [each | {"dtype": "fp32"} for each in operators]
    bound = setup.bound(table)
    return bound.estimated_us * 1e-6


def run(setup: Setup) -> dict[str, Any]:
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
