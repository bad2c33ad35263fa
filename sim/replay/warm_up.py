"""Finds the host's one-off work in a trace, such as loading kernels, and leaves it out."""

import re
from dataclasses import replace

import numpy as np

from ...profilers.traces.gpu_trace import GpuTrace, Ids, Numbering, take
from .graph import EdgeKind, Marks, NodeKind, TraceGraph

_LEAST_US = 1000.0  # shorter one-off work cannot be told from the host's jitter
_TIMES_USUAL = 5.0
_STEP_NUMBER = re.compile(r"#\d+$")


def warmed_up(graph: TraceGraph) -> TraceGraph:
    """Give the host's one-off work the time that such work usually takes.

    It is work in the first of several steps, or within an operator that launches some kernel for
    the first time, which takes several times as long as the same work ever does elsewhere.
    """
    duration_us = graph.duration_us.copy()
    on_host = ~graph.is_on_gpu & ~np.isin(graph.kind, (NodeKind.WAIT, NodeKind.COLLECTIVE))
    for rank, trace in enumerate(graph.traces):
        nodes = np.flatnonzero(on_host & (graph.rank == rank) & (duration_us > 0))
        times_us = duration_us[nodes]
        if not (times_us > _LEAST_US).any():
            continue
        alike = _alike(graph, trace, nodes)
        in_later_step = np.bincount(alike, graph.step[nodes] > 0)[alike] > 0
        is_first = (graph.step[nodes] <= 0) & in_later_step
        is_first |= _loads_kernel(graph, trace, nodes)
        longest_us = np.zeros(alike.max() + 1)
        np.maximum.at(longest_us, alike[~is_first], times_us[~is_first])
        is_once = is_first & (times_us > np.maximum(_LEAST_US, _TIMES_USUAL * longest_us[alike]))
        counts = np.bincount(alike, ~is_once)
        usual_us = np.bincount(alike, times_us * ~is_once) / np.maximum(counts, 1)
        duration_us[nodes[is_once]] = usual_us[alike[is_once]]
    return replace(graph, duration_us=duration_us)


def _alike(graph: TraceGraph, trace: GpuTrace, nodes: Ids) -> Ids:
    """Number the nodes by their kind, their phase and their operator's name."""
    numbers = Numbering()
    labels = (_STEP_NUMBER.sub("", each.name) for each in trace.operators.signatures)
    names = np.array([numbers[label] for label in labels], np.int64)
    name = take(names[trace.operators.signature], graph.operator[nodes].astype(np.int64)) + 1
    key = (graph.phase[nodes] * len(NodeKind) + graph.kind[nodes]) * (len(numbers) + 1) + name
    return np.unique(key, return_inverse=True)[1]


def _loads_kernel(graph: TraceGraph, trace: GpuTrace, nodes: Ids) -> Marks:
    """Mark the nodes that lie within the first launch of some kernel, or within its operator."""
    kernels = np.flatnonzero(trace.is_kernel)
    kernels = kernels[np.argsort(trace.issued_us[kernels], kind="stable")]
    firsts = kernels[np.unique(trace.name[kernels], return_index=True)[1]]
    operators = trace.operators
    outermost = operators.nearest(
        ~operators.is_annotation & take(operators.is_annotation, operators.parent, True)
    )
    own = take(outermost, graph.operator[nodes].astype(np.int64))
    # The time before a call has that call's operator, even if most of it was spent outside.
    is_within = take(operators.duration_us, own, 0) > graph.duration_us[nodes] / 2
    is_within &= np.isin(own, take(outermost, trace.operator[firsts]))
    # A call that stalls after it has queued its work goes on as host time.
    edges = graph.edges.where(graph.edges.kind == EdgeKind.THREAD)
    call = graph.call.astype(np.int64)
    call[edges.target] = np.where(call[edges.target] < 0, call[edges.source], call[edges.target])
    is_in_call = take(trace.calls.duration_us, call[nodes], 0) > graph.duration_us[nodes] / 2
    return np.asarray(is_within | (is_in_call & np.isin(call[nodes], trace.launch[firsts])))
