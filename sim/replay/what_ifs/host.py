"""Changes how long the host takes to launch its work."""

from dataclasses import replace

import numpy as np

from ....profilers.traces.gpu_trace import Flags
from ....profilers.traces.kinds import CallKind, Direction
from ..graph import EdgeKind, NodeKind, TraceGraph
from ..run import replay
from .columns import (
    between,
    call_kinds,
    directions,
    launches,
    pageable_copies,
    pauses,
    synchronisations,
    without,
)

_GRAPH_LAUNCH_US = 10.0  # assumed, for `CUDAGraph.replay` and its call to the runtime


def with_host_speed(graph: TraceGraph, speed: float) -> TraceGraph:
    """Make Python, the dispatcher and the launch calls `speed` times as fast."""
    edges = graph.edges
    is_on_host = np.isin(edges.kind, (EdgeKind.THREAD, EdgeKind.HANDOFF))
    edges = replace(edges, lag_us=np.where(is_on_host, edges.lag_us / speed, edges.lag_us))
    return replace(graph.scaled(np.where(graph.is_host, 1 / speed, 1.0)), edges=edges)


def with_cuda_graphs(graph: TraceGraph, is_pinned: bool = False) -> TraceGraph:
    """Launch as one graph each run of launches that could be captured together.

    A capture cannot hold a synchronisation, a pageable copy, another graph's launch or a long pause
    of the host. It starts anew with each step, and at each copy to the GPU, whose data the host has
    to make first. The host's time before a capture's first launch and after its last remains.
    `is_pinned` says that no copy is pageable any more.
    """
    is_pageable = pageable_copies(graph)
    direction = directions(graph)
    launch = launches(graph)

    def launching(work: Flags) -> Flags:
        return np.bincount(launch[work & (launch >= 0)], minlength=len(graph)) > 0

    is_launch = graph.kind == NodeKind.LAUNCH
    is_graph = is_launch & (call_kinds(graph) == CallKind.GRAPH_LAUNCH)
    is_apart = synchronisations(graph) | launching(is_pageable & (not is_pinned)) | is_graph
    is_apart |= pauses(graph)
    begins = is_apart | launching(direction == Direction.HOST_TO_DEVICE)
    is_captured = launching(graph.is_work) & ~is_apart
    # The backward pass has a thread of its own, and is captured with the rest of its step.
    takes_part = np.isin(graph.lane, np.unique(graph.lane[is_launch])) & ~graph.is_work
    by_time = np.argsort(replay(graph, fast=True).end_us, kind="stable")
    gone = np.zeros(len(graph), bool)
    duration_us = graph.duration_us.copy()
    for rank in range(len(graph.traces)):
        nodes = by_time[(takes_part & (graph.rank == rank))[by_time]]
        places = np.flatnonzero(is_captured[nodes])
        if not len(places):
            continue
        capture = np.cumsum(begins[nodes])[places]
        is_new = np.append(
            True, (np.diff(capture) != 0) | (np.diff(graph.step[nodes[places]]) != 0)
        )
        firsts, lasts = places[is_new], places[np.roll(is_new, -1)]
        gone[nodes] = between(len(nodes), firsts, lasts)
        so_far_us = np.cumsum(duration_us[nodes])
        replaced_us = so_far_us[lasts] - so_far_us[firsts] + duration_us[nodes[firsts]]
        duration_us[nodes[firsts]] = np.where(
            firsts < lasts, np.minimum(replaced_us, _GRAPH_LAUNCH_US), duration_us[nodes[firsts]]
        )
    return without(replace(graph, duration_us=duration_us), gone)
