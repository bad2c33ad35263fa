"""Finds how each kernel's work changes with the batch."""

import math
import re
from typing import NamedTuple

import numpy as np

from ....models.base.ops import Floats
from ....profilers.traces.gpu_trace import Flags, Ids, Phase, Shape, Signature
from ....profilers.traces.kinds import KernelKind
from ..graph import NodeKind, TraceGraph
from ..moving import Resized
from .columns import looked_up, signatures
from .tensors import Tensors, is_recurrent

_UPDATES = re.compile(r"multi_tensor|adam", re.IGNORECASE)
_PACKED_ONCE = 4  # A pass is so many times as quick if the weights need no packing.
_ALWAYS_GROW = (KernelKind.GEMM, KernelKind.ATTENTION, KernelKind.MOE)


class Growth(NamedTuple):
    """How the work of one operator depends on the batch."""

    share: float = 0.0  # of its FLOPs, or else of its bytes, that grows in proportion
    cell: str | None = None  # the size in its `shape` that does
    rows: float = math.inf  # that each of its weights is multiplied by, if it has any


class Batch(NamedTuple):
    """Arrays with an entry for each node, which say what another batch does to it."""

    traced: int | None  # None if shapes were not recorded
    work: Floats  # its new work over the old
    rows: Floats  # as in `Growth`
    result: Floats  # the new size of its result over the old
    is_constant: Flags  # whether that is of one size at any batch, as a gradient is
    shape: Ids
    shapes: list[Shape]

    @property
    def resized(self) -> Resized:
        """The same, for `move`."""
        return Resized(self.work, self.shape, self.shapes)


def scaled_batch(graph: TraceGraph, scale: float, traced_batch: int | None = None) -> Batch:
    """Find each node's work at `scale` times the batch.

    Work with no recorded shapes grows, unless it is the optimizer's or averages gradients.
    """
    tensors = [Tensors(trace, traced_batch) for trace in graph.traces]
    listed, own = signatures(graph)
    growths = [
        _growth(call, each) if call.inputs else Growth(math.nan)
        for trace, each in zip(graph.traces, tensors, strict=True)
        for call in trace.operators.signatures
    ] + [Growth(math.nan)]
    _, shaped = signatures(graph, _calls(graph))
    index = np.where(shaped < len(listed) - 1, shaped, own)
    share = np.array([each.share for each in growths])[index]

    updates = {id(trace): each.updates for trace, each in zip(graph.traces, tensors, strict=True)}
    is_update = looked_up(graph, graph.operator, lambda trace: updates[id(trace)], False)
    is_update |= graph.phase == Phase.OPTIMIZER
    is_update |= np.array([bool(_UPDATES.search(name)) for name in graph.names], bool)[graph.name]
    is_collective = graph.kind == NodeKind.COLLECTIVE
    if (graph.phase == Phase.BACKWARD).any():  # gradients and shards travel in flat buffers
        has_rows = np.array([any(len(t.dims) > 1 for t in call.inputs) for call in listed])[own]
        is_update |= is_collective & ~has_rows
    share = np.where(graph.is_work & ~is_update, np.nan_to_num(share, nan=1), 0.0)
    work = 1 + share * (scale - 1)
    is_constant = np.array([each.cell == "k" for each in growths])[index] | (share == 0)

    shapes = [_scaled(call.shape, g.cell, scale) for call, g in zip(listed, growths, strict=True)]
    has_shape = np.array([bool(shape) for shape in shapes])[index] & (share > 0)
    return Batch(
        tensors[0].batch if any(call.inputs for call in listed) else None,
        work,
        np.array([each.rows for each in growths])[index],
        np.where(is_constant, 1.0, work),
        is_constant,
        np.where(has_shape, index, -1),
        shapes,
    )


def _calls(graph: TraceGraph) -> Ids:
    """Return the operator whose `shape` covers each node, or -1."""
    on_cpu = looked_up(graph, graph.operator, lambda trace: trace.operators.call)
    return np.where(graph.entry >= 0, looked_up(graph, graph.entry, lambda t: t.call), on_cpu)


def _growth(call: Signature, tensors: Tensors) -> Growth:
    cells = dict(call.shape or ())
    is_gemm = cells.get("op") == "gemm"  # as is a convolution that the kernels table lacks
    cell = "batch" if "batch" in cells and not is_gemm else "m" if "m" in cells else None
    first = call.inputs[0].dims
    if is_recurrent(call):  # Each step in time passes over the weights again.
        return Growth(1.0, rows=_PACKED_ONCE * first[1])
    if call.kind == KernelKind.CONVOLUTION and len(first) > 2:
        # The backward pass's first argument is the gradient of the output.
        output = first if "backward" in call.name or not call.output else call.output.dims
        rows = float(first[0] * math.prod(output[2:]))
        return Growth(float(tensors.may_hold_batch(first[0])), cell, rows)
    if is_gemm and call.kind == KernelKind.MOE:  # Its `batch` counts the experts.
        cell = "m" if int(cells["batch"]) > 1 else "k"  # The weights' gradient is one product.
        return Growth(1.0, cell, float(cells[cell]))
    if is_gemm:
        cell = tensors.gemm_dimension(*(int(cells[key]) for key in ("batch", "m", "n", "k")))
        rows = float(cells[cell]) if cell and cell != "batch" else math.inf
        return Growth(float(bool(cell)), cell, rows)
    if call.kind in _ALWAYS_GROW:
        return Growth(1.0, cell)
    growing = [each.bytes for each in call.inputs if tensors.follows(each.dims)]
    if not growing or call.kind != KernelKind.ROWWISE:  # a lookup reads only some of its table
        return Growth(float(bool(growing)), cell)
    result_bytes = call.output.bytes if call.output else 0.0
    all_bytes = sum(each.bytes for each in call.inputs) + result_bytes
    return Growth((sum(growing) + result_bytes) / (all_bytes or 1), cell)


def _scaled(shape: Shape | None, cell: str | None, scale: float) -> Shape:
    """Return a shape with one size multiplied, or nothing if that leaves no whole number."""
    cells = dict(shape or ())
    size = float(cells[cell]) * scale if cell else 0.0
    if not cell or not size or abs(round(size) / size - 1) > 0.02:
        return ()
    return tuple((cells | {cell: round(size)}).items())
