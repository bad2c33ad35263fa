"""Removes what holds a run up: synchronisations, pageable copies and a slow rank."""

from dataclasses import replace

import numpy as np

from ....estimators.traces.transfers import COPY_LATENCY_US
from ....models.hardware.devices import Device
from ....models.records.calibration import KernelConstants
from ....profilers.traces.gpu_trace import Flags, GpuTrace
from ....profilers.traces.kinds import Direction
from ..graph import EdgeKind, NodeKind, TraceGraph
from ..run import Schedule
from .columns import directions, launches, looked_up, pageable_copies, synchronisations


def without_synchronisations(graph: TraceGraph, chosen: Flags) -> TraceGraph:
    """Let the host go on without waiting for the GPU in the `chosen` nodes."""
    edges = graph.edges
    is_gone = chosen & (graph.kind == NodeKind.WAIT)
    return replace(
        graph,
        duration_us=np.where(is_gone, 0.0, graph.duration_us),
        call=np.where(is_gone, -1, graph.call),
        edges=edges.where(~(chosen[edges.target] & (edges.kind == EdgeKind.SYNC))),
    )


def within_pageable_uploads(graph: TraceGraph) -> Flags:
    """Mark the nodes of calls that upload pageable memory. Only pinning it removes their waits."""

    def uploading(trace: GpuTrace) -> Flags:
        is_upload = trace.is_pageable & (trace.direction == Direction.HOST_TO_DEVICE)
        return np.isin(np.arange(len(trace.calls.kind)), trace.launch[is_upload])

    return looked_up(graph, graph.call, uploading, False)


def with_pinned_copies(
    graph: TraceGraph, device: Device | None = None, chosen: Flags | None = None
) -> TraceGraph:
    """Make pageable copies, or the `chosen` among them, from pinned memory and without blocking.

    They then run at the speed of the device's link to its host, or else at the best speed of the
    trace's own. The host still waits for a copy from the GPU, since it wants the values.
    """
    copies = pageable_copies(graph)
    copies &= True if chosen is None else chosen
    if not copies.any():
        return graph
    direction = directions(graph)
    size_bytes = looked_up(graph, graph.entry, lambda trace: trace.bytes, np.nan)
    duration_us = graph.duration_us.copy()
    crosses = np.isin(direction, (Direction.HOST_TO_DEVICE, Direction.DEVICE_TO_HOST))
    crosses &= (size_bytes > 0) & (duration_us > 0)
    if crosses.any():
        bytes_per_us = (size_bytes[crosses] / duration_us[crosses]).max()
        if device:
            bytes_per_us = max(bytes_per_us, device.host_link_gb_s * 1e3 * KernelConstants().memory)
        latency_us = min(duration_us[crosses].min(), COPY_LATENCY_US)
        pinned_us = latency_us + size_bytes[copies] / bytes_per_us
        duration_us[copies] = np.fmin(duration_us[copies], pinned_us)

    uploads = copies & (direction == Direction.HOST_TO_DEVICE)
    own_launches = launches(graph)[uploads]
    own_launches = own_launches[own_launches >= 0]
    if len(own_launches):  # they no longer stage the data
        usual_us = np.median(duration_us[graph.kind == NodeKind.LAUNCH])
        duration_us[own_launches] = np.minimum(duration_us[own_launches], usual_us)
    # PyTorch follows a blocking copy with a synchronisation, inside the same operator.
    is_freed = np.zeros(len(graph), bool)
    for index in (graph.call, graph.operator):
        keys = index.astype(np.int64) * len(graph.traces) + graph.rank
        is_freed |= np.isin(keys, keys[uploads & (index >= 0)])
    is_freed &= synchronisations(graph)
    return without_synchronisations(replace(graph, duration_us=duration_us), is_freed)


def with_level_rank(graph: TraceGraph, rank: int) -> TraceGraph:
    """Give one rank's kernels and host time the others' mean time in a step, name by name.

    `rank` is an index into `graph.traces`. What no other rank does keeps its time.
    """
    keys = graph.name.astype(np.int64) * len(NodeKind) + graph.kind
    size = len(graph.names) * len(NodeKind)
    # Threads that only run collectives, or only watch them, are left out.
    is_busy = np.isin(graph.kind, (NodeKind.KERNEL, NodeKind.COPY, NodeKind.LAUNCH))
    counts = np.isin(graph.lane, graph.lane[is_busy]) & (graph.kind != NodeKind.COLLECTIVE)
    is_own = counts & (graph.rank == rank)

    def mean_us(chosen: Flags) -> np.ndarray:
        totals_us = np.zeros((len(graph.traces), size))
        np.add.at(totals_us, (graph.rank[chosen], keys[chosen]), graph.duration_us[chosen])
        totals_us /= [[len(trace.steps) or 1] for trace in graph.traces]
        return np.array(totals_us.sum(axis=0) / np.maximum((totals_us > 0).sum(axis=0), 1))

    own_us, others_us = mean_us(is_own), mean_us(counts & ~is_own)
    factors = np.divide(others_us, own_us, out=np.ones(size), where=own_us * others_us > 0)
    return graph.scaled(np.where(is_own, factors[keys], 1.0))


def slowest_rank(schedule: Schedule) -> int:
    """Return the index of the rank whose own work makes up most of the critical path."""
    graph, path = schedule.graph, schedule.critical_path
    own_us = graph.duration_us[path] * (graph.kind[path] != NodeKind.COLLECTIVE)
    return int(np.bincount(graph.rank[path], own_us, len(graph.traces)).argmax())
