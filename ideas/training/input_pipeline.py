"""A GraphSAGE training step, with the features of its sampled nodes fetched from outside the GPU.

The studies `pytorch-direct`, `gcn-zero-copy`, `data-efficient-training` and `lsm-gnn` differ in how
they fetch. The kernels are timed by `bound`. All constants of the fetch are assumed.
"""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat

from roofcast import InputError

from ...estimators.kernel.work import FRESH_BLOCK_BYTES
from ...models.base.units import GIB
from ...models.hardware.devices import Device
from ...models.hardware.tiers import (
    BANDWIDTH_EFFICIENCY,
    Tier,
    load_tier,
    parse_tier_edits,
    port_bytes_per_s,
)
from .. import Count, Figures, GpuSetup, Share, bottleneck, gemm_row, rowwise_row
from .._rows import LINE_BYTES, Rows

_VALUE_BYTES = 4
_HEADER_BYTES = 24  # A PCIe packet has this header, with its framing.
_ROUND_TRIP_S = 1.5e-6
_IN_FLIGHT_PER_GB_S = 16  # PCIe 3 has tags for 256 requests in flight, at its 16 GB/s.
_THREAD_BYTES_PER_S = 10e9  # One CPU thread copies this fast.
_THREAD_ROW_S = 100e-9  # The start of each row misses the CPU's caches and TLB.
_FAULT_S_PER_BYTE = 1e-6 / 4096  # Each fresh page takes a fault.
_HOST_LINE_BYTES = 64
_DRIVE_BLOCK_BYTES = 512
_DRIVE_READS_PER_S = 1.5e6


class Setup(GpuSetup):
    """The graph, the network and the host. `docs/input-pipelines.md` explains each key."""

    nodes: Count
    features: Count
    batch: Count
    fanouts: Annotated[list[Annotated[int, Field(gt=0, le=100)]], Field(min_length=1, max_length=5)]
    hidden: Count
    host_ms: Annotated[float, Field(ge=0, le=10**6)]
    method: Literal["pageable", "staged", "zero_copy", "aligned", "row_by_row"] = "staged"
    gpus: Count = 1
    threads: Count = 16
    drives: Annotated[int, Field(ge=0, le=1000)] = 0
    remote_share: Share = 0
    cache_gib: NonNegativeFloat = 0
    pooled: bool = False
    skew: Annotated[float, Field(ge=0, lt=1)] = 0
    overlap: bool = False
    hosts: Count = 1
    scale_host_link: Annotated[float, Field(ge=0.01, le=100)] = 1
    network_gb_s: Annotated[float, Field(ge=0.01, le=10**5)] | None = None
    tiers: dict[str, Any] | None = None

    def tier(self, name: str) -> Tier:
        """Return the host's memory or its drives, as `tiers` edits them."""
        return load_tier(name, self.device, parse_tier_edits("tiers", self.tiers or {}))

    @property
    def hit_share(self) -> float:
        """The share of reads that hit the GPUs' caches, which hold the most popular rows."""
        held_bytes = self.cache_gib * GIB * (self.gpus if self.pooled else 1)
        table_bytes = self.nodes * self.features * _VALUE_BYTES
        return math.pow(min(held_bytes / table_bytes, 1), 1 - self.skew)

    @property
    def device(self) -> Device:
        """The GPU, with its links as these keys edit them."""
        device = super().device
        return replace(
            device,
            host_link_gb_s=self.scale_host_link * device.host_link_gb_s,
            network_gb_s=self.network_gb_s or device.network_gb_s,
        )


def fetch_stages_s(setup: Setup, wanted: Rows) -> dict[str, float]:
    """Return the seconds of each stage of one GPU's fetch. A hit in its own cache is free."""
    device = setup.device
    rows = replace(wanted, count=wanted.count * (1 - setup.hit_share))
    peer_share = setup.hit_share * (1 - 1 / setup.gpus) * setup.pooled
    host = setup.tier("host")
    call_s = host.latency_us * 1e-6
    host_bytes_per_s = host.internal_bytes_per_s / setup.gpus
    link_s = rows.size_bytes / min(port_bytes_per_s(device, "host"), host_bytes_per_s)
    drive_s = _drives_s(setup, rows) if setup.drives else 0
    cpu_s = 0.0
    if setup.method in ("zero_copy", "aligned"):  # A drive writes straight into the GPU.
        link_s = max(max(_requests_s(setup, rows), link_s) - drive_s, 0)
    elif setup.method == "row_by_row":
        link_s += max(rows.count - 1, 0) * call_s
    else:
        cpu_s = _gather_s(setup, rows, host_bytes_per_s)
        if setup.method == "pageable":  # The driver copies it to a pinned buffer, on one thread.
            link_s = max(link_s, rows.size_bytes / _THREAD_BYTES_PER_S)
    return {
        "drive_s": drive_s,
        "cpu_s": cpu_s,
        "network_s": rows.size_bytes * setup.remote_share / port_bytes_per_s(device, "network"),
        "link_s": call_s + link_s,
        "peer_s": wanted.size_bytes * peer_share / port_bytes_per_s(device, "peer"),
    }


def _gather_s(setup: Setup, rows: Rows, host_bytes_per_s: float) -> float:
    """Time the CPU's gather, which reads whole lines, also of the buffer that it writes."""
    work_s = rows.count * _THREAD_ROW_S + rows.size_bytes / _THREAD_BYTES_PER_S
    if setup.method == "pageable" and rows.size_bytes >= FRESH_BLOCK_BYTES:
        work_s += rows.size_bytes * _FAULT_S_PER_BYTE
    moved_bytes = rows.blocks(_HOST_LINE_BYTES) * _HOST_LINE_BYTES + 2 * rows.size_bytes
    return max(work_s * setup.gpus / setup.threads, moved_bytes / host_bytes_per_s)


def _requests_s(setup: Setup, rows: Rows) -> float:
    """Time zero-copy reads. A request for less than a line still pays a header and a tag."""
    count, payload_bytes = rows.requests(is_aligned=setup.method == "aligned")
    lines = (payload_bytes + count * _HEADER_BYTES) / (LINE_BYTES + _HEADER_BYTES)
    in_flight = _IN_FLIGHT_PER_GB_S * setup.device.host_link_gb_s
    wire_s = lines * LINE_BYTES / port_bytes_per_s(setup.device, "host")
    return max(wire_s, count * _ROUND_TRIP_S / in_flight)


def _drives_s(setup: Setup, rows: Rows) -> float:
    """Time the drives, which are bound by their links or by their reads a second."""
    drive = setup.tier("nvme")
    one_s = max(
        rows.blocks(_DRIVE_BLOCK_BYTES) * _DRIVE_BLOCK_BYTES / drive.link_bytes_per_s,
        rows.count / (BANDWIDTH_EFFICIENCY * _DRIVE_READS_PER_S),
    )
    return drive.latency_us * 1e-6 + one_s * setup.gpus / setup.drives


def sampled_nodes(setup: Setup) -> list[float]:
    """Return the expected distinct nodes after each hop, if neighbours are drawn uniformly."""
    counts = [float(min(setup.batch, setup.nodes))]
    for fanout in setup.fanouts:
        reached = -math.expm1(-counts[-1] * fanout / setup.nodes)
        counts.append(counts[-1] + (setup.nodes - counts[-1]) * reached)
    return counts


def _kernels_s(setup: Setup, counts: list[float]) -> float:
    """Return the time of each layer's aggregation and two GEMMs. Backward takes twice that."""
    rows = []
    for fanout, (targets, sources) in zip(setup.fanouts, pairwise(counts), strict=True):
        nodes = round(targets)
        width = setup.features if sources == counts[-1] else setup.hidden
        rows.append(rowwise_row("add", nodes * fanout, width, calls=3))
        rows.append(gemm_row(nodes, width, setup.hidden, calls=6))
    return setup.bound(rows).estimated_us * 1e-6


def run(setup: Setup) -> Figures:
    """Return the time of a step, and of each stage of its fetch."""
    if setup.cache_gib * GIB > setup.device.memory_bytes:
        raise InputError(f"cache_gib exceeds the memory of {setup.device.id}. Lower it.")
    counts = sampled_nodes(setup)
    rows = Rows(counts[-1], setup.features * _VALUE_BYTES)
    stages_s = fetch_stages_s(setup, rows)
    fetch_s = sum(stages_s.values())
    stages_s["train_s"] = train_s = _kernels_s(setup, counts) + setup.host_ms / 1e3
    step_s = max(fetch_s, train_s) if setup.overlap else fetch_s + train_s
    return stages_s | {
        "fetch_s": fetch_s,
        "step_s": step_s,
        "samples_per_s": setup.hosts * setup.gpus * counts[0] / step_s,
        "fetched_bytes": rows.size_bytes,
        "hit_share": setup.hit_share,
        "bound_by": bottleneck(stages_s).removesuffix("_s"),
    }
