"""Finds the one-off work in a trace, such as loading kernels and weights, and leaves it out."""

import re
from dataclasses import replace

import numpy as np

from ...profilers.traces.gpu_trace import Flags, GpuTrace, Ids, Numbering, take
from ...profilers.traces.kinds import CallKind, Direction, KernelKind
from .graph import EdgeKind, NodeKind, TraceGraph

_LEAST_US = 1000.0  # shorter one-off work cannot be told from the host's jitter
_TIMES_USUAL = 5.0
_LEAST_WEIGHTS = 8  # tensors; a batch has fewer
_PRODUCTS = (KernelKind.GEMM, KernelKind.CONVOLUTION)
_LATER_STEP = re.compile(r"ProfilerStep#[1-9]")
_STEP_NUMBER = re.compile(r"#\d+$")


def warmed_up(graph: TraceGraph) -> TraceGraph:
    """Give the host's one-off work the time that such work usually takes.

    It is work in the first of several steps, or within an operator that launches some kernel for
    the first time, which takes several times as long as the same work ever does elsewhere.
    All that precedes the end of an upload of weights takes no time.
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
        if trace.steps and _LATER_STEP.match(trace.steps[0].label):
            is_first &= graph.kind[nodes] != NodeKind.KERNEL  # a CPU's have run before
        is_first |= _loads_kernel(graph, trace, nodes)
        longest_us = np.zeros(alike.max() + 1)
        np.maximum.at(longest_us, alike[~is_first], times_us[~is_first])
        is_once = is_first & (times_us > np.maximum(_LEAST_US, _TIMES_USUAL * longest_us[alike]))
        counts = np.bincount(alike, ~is_once)
        usual_us = np.bincount(alike, times_us * ~is_once) / np.maximum(counts, 1)
        duration_us[nodes[is_once]] = usual_us[alike[is_once]]
    for rank, trace in enumerate(graph.traces):
        if (entry := _last_weight(trace)) is not None:
            is_own = graph.rank == rank
            stop = np.argmax(is_own & (graph.entry == entry)) + 1
            duration_us[:stop][is_own[:stop]] = 0
    return replace(graph, duration_us=duration_us)


def _last_weight(trace: GpuTrace) -> int | None:
    """Return the last copy with which a trace begins by loading a model, if it does.

    Those are many uploads into new memory before the first product, far larger than all after it.
    """
    issued_us, calls = trace.issued_us, trace.calls
    is_upload = trace.direction == Direction.HOST_TO_DEVICE
    is_early = issued_us < issued_us[np.isin(trace.kind, _PRODUCTS)].min(initial=np.inf)
    early = np.flatnonzero(is_upload & is_early)
    if len(early) < _LEAST_WEIGHTS or is_early.all():
        return None
    last = early[issued_us[early].argmax()]
    allocates = (calls.start_us[calls.kind == CallKind.MALLOC] < issued_us[last]).any()
    later_bytes = np.nansum(trace.bytes[is_upload & ~is_early])
    is_once = np.nansum(trace.bytes[early]) > _TIMES_USUAL * later_bytes
    return int(last) if allocates and is_once else None


def _alike(graph: TraceGraph, trace: GpuTrace, nodes: Ids) -> Ids:
    """Number the nodes by their kind, their phase and their operator's name."""
    numbers = Numbering()
    labels = (_STEP_NUMBER.sub("", each.name) for each in trace.operators.signatures)
    names = np.array([numbers[label] for label in labels], np.int64)
    name = take(names[trace.operators.signature], graph.operator[nodes].astype(np.int64)) + 1
    key = (graph.phase[nodes] * len(NodeKind) + graph.kind[nodes]) * (len(numbers) + 1) + name
    return np.unique(key, return_inverse=True)[1]


def _loads_kernel(graph: TraceGraph, trace: GpuTrace, nodes: Ids) -> Flags:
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
