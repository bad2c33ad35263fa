"""The time that PyTorch's profiler adds to the host's work, and its removal."""

from dataclasses import replace

import numpy as np

from ....models.base.ops import Floats
from ....profilers.traces.gpu_trace import GpuTrace, Ids
from ..graph import NodeKind, TraceGraph

# Measured with torch 2.13 on a server's core of 2025. benchmarks/what_ifs.py measures them anew.
_OPERATOR_US = 0.75
_SHAPES_US = 0.45  # more for each operator, with `record_shapes`
_PYTHON_CALL_US = 0.55  # with `with_stack`
_MOST = 0.75  # the largest share of a node's time that is put down to the profiler
BUSY_GAP_US = 50.0  # A longer gap between operators holds a pause.


def profiler_overhead_us(trace: GpuTrace) -> float:
    """Return what recording operators and Python's calls cost. CUPTI's own cost is not known."""
    return _each_us(trace) * len(trace.operators.parent) + _PYTHON_CALL_US * trace.python_calls


def _each_us(trace: GpuTrace) -> float:
    return _OPERATOR_US + _SHAPES_US * trace.operators.have_shapes


def overhead_inside_us(trace: GpuTrace, kernels: Ids) -> Floats:
    """Return what recording the operators inside each of these operators cost."""
    is_kernel = np.isin(np.arange(len(trace.operators.parent)), kernels)
    counts = np.bincount(trace.operators.nearest(is_kernel) + 1, minlength=len(is_kernel) + 1)
    return _each_us(trace) * (counts[kernels + 1] - 1.0)


def without_profiler(graph: TraceGraph) -> TraceGraph:
    """Take the profiler's own time out of a trace that ran on a CPU.

    A kernel loses that of the operators inside it, and the host's time between kernels the rest.
    """
    duration_us = graph.duration_us.copy()
    for rank, trace in enumerate(graph.traces):
        kernels, host = (
            np.flatnonzero((graph.rank == rank) & (graph.kind == kind))
            for kind in (NodeKind.KERNEL, NodeKind.HOST)
        )
        inside_us = overhead_inside_us(trace, graph.operator[kernels].astype(np.int64))
        duration_us[kernels] -= np.minimum(inside_us, _MOST * duration_us[kernels])
        # A long pause holds no more events than a short one.
        weights_us = np.minimum(duration_us[host], BUSY_GAP_US)
        outside_us = profiler_overhead_us(trace) - inside_us.sum()
        taken_us = weights_us * outside_us / (weights_us.sum() or 1)
        duration_us[host] -= np.minimum(taken_us, _MOST * duration_us[host])
    return replace(graph, duration_us=duration_us)
