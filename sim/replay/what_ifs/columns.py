"""Facts from a graph's traces, as arrays with an entry for each node."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....profilers.traces.gpu_trace import Flags, GpuTrace, Ids, Signature, take
from ....profilers.traces.kinds import KernelKind
from ..graph import EdgeKind, Indices, NodeKind, TraceGraph

_PAUSE_US = 2000.0


def looked_up(
    graph: TraceGraph,
    index: Indices | Ids,
    column: Callable[[GpuTrace], NDArray[Any]],
    missing: float = -1,
) -> NDArray[Any]:
    """Return a column of each node's own trace at its `index`, such as `graph.entry`."""
    columns = [column(trace) for trace in graph.traces]
    offsets = np.cumsum([0, *map(len, columns)])
    return take(
        np.concatenate(columns), np.where(index < 0, -1, index + offsets[graph.rank]), missing
    )


def signatures(graph: TraceGraph, operator: Ids | None = None) -> tuple[list[Signature], Ids]:
    """Return all ranks' signatures, and the index among them of each node's `operator`.

    By default that is the node's innermost. The last signature stands for none.
    """
    index = graph.operator if operator is None else operator
    tables = [trace.operators.signatures for trace in graph.traces]
    offsets = np.cumsum([0, *map(len, tables)])
    own = looked_up(graph, index, lambda trace: trace.operators.signature)
    listed = [each for table in tables for each in table]
    return [*listed, Signature("")], np.where(own < 0, len(listed), own + offsets[graph.rank])


def kernel_kinds(graph: TraceGraph) -> Ids:
    """Return the `KernelKind` of each kernel, copy and collective, and -1 for other nodes."""
    own = looked_up(graph, graph.entry, lambda trace: trace.kind)
    of_operator = looked_up(graph, graph.operator, lambda t: t.operators.column("kind", np.int64))
    kinds = np.where(own < 0, np.maximum(of_operator, KernelKind.OTHER), own)
    kinds[graph.kind == NodeKind.COLLECTIVE] = KernelKind.COLLECTIVE
    return np.where(graph.is_work, kinds, -1)


def call_kinds(graph: TraceGraph) -> Ids:
    """Return the `CallKind` of each node's call, or -1."""
    return looked_up(graph, graph.call, lambda trace: trace.calls.kind)


def directions(graph: TraceGraph) -> Ids:
    """Return the `Direction` of each node on a GPU, or -1."""
    return looked_up(graph, graph.entry, lambda trace: trace.direction)


def pageable_copies(graph: TraceGraph) -> Flags:
    """Mark the copies from or to host memory that is not pinned."""
    return looked_up(graph, graph.entry, lambda trace: trace.is_pageable, False)


def launches(graph: TraceGraph) -> Indices:
    """Return the node that launched each node, or -1."""
    found = np.full(len(graph), -1, np.int32)
    edges = graph.edges.where(graph.edges.kind == EdgeKind.LAUNCH)
    found[edges.target] = edges.source
    return found


def synchronisations(graph: TraceGraph) -> Flags:
    """Mark the nodes in which the host waits for the GPU, or would if it were ahead."""
    found = (graph.kind == NodeKind.WAIT) & (graph.call >= 0) & ~graph.is_on_gpu
    found[graph.edges.target[graph.edges.kind == EdgeKind.SYNC]] = True
    return np.asarray(found)


def pauses(graph: TraceGraph) -> Flags:
    """Mark the host's time that is too long to be the cost of a launch, such as to load data."""
    return graph.is_host & (graph.duration_us > _PAUSE_US)


def between(size: int, firsts: NDArray[Any], lasts: NDArray[Any]) -> Flags:
    """Mark the positions after each of `firsts`, up to and with the same entry of `lasts`."""
    opened, closed = (np.bincount(ends + 1, minlength=size + 1) for ends in (firsts, lasts))
    return np.cumsum(opened - closed)[:size] > 0


def without(graph: TraceGraph, gone: Flags) -> TraceGraph:
    """Remove the time of some nodes, their delays, and their need of a place in a queue."""
    edges = graph.edges
    edges = replace(edges, lag_us=np.where(gone[edges.target], 0.0, edges.lag_us))
    return replace(
        graph,
        duration_us=np.where(gone, 0.0, graph.duration_us),
        edges=edges.where(~(gone[edges.target] & (edges.kind == EdgeKind.QUEUE))),
    )
