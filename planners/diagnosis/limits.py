"""Says what bounds each node of a graph. A kernel goes by the roofline of the GPU that runs it."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...estimators.traces.entries import can_price, row_sizes, shape_signatures
from ...estimators.traces.factors import equal_rows
from ...estimators.traces.move import Retyping
from ...models.base.ops import Floats
from ...models.hardware.devices import Device
from ...models.records.kernel_rows import RowOp, row_operator
from ...profilers.traces.gpu_trace import Flags, GpuTrace, Ids, Phase, Shape, take
from ...profilers.traces.kinds import HEAVY, KernelKind, dtype_index
from ...sim.replay.graph import Kinds, NodeKind, TraceGraph
from ...sim.replay.what_ifs.applying import Outcome
from ...sim.replay.what_ifs.columns import kernel_kinds, launches, looked_up, pageable_copies
from .results import COMMUNICATION, COMPUTE, COPIES, HOST, MEMORY

# FLOPs for each byte at which an unknown device turns from memory to compute. They are an A100's.
_TENSOR_CORE_RIDGE = 150.0
_PLAIN_RIDGE = 10.0  # in fp32, and on a CPU
_TOKENS_PER_EXPERT = 1 / 16  # of a step's; models route each token to 1/4 to 1/32 of their experts


class Limits(NamedTuple):
    """Arrays with an entry for each node."""

    limit: Kinds  # an index into `LIMITS`
    least_us: Floats  # of a kernel at the datasheet's peaks; NaN if its shape or GPU is unknown


def find_limits(outcome: Outcome, source: Device | None, dtype: str | None) -> Limits:
    """Sort the nodes of a replay, which `dtype` may have given another precision."""
    graph, device = outcome.graph, outcome.target
    kind = kernel_kinds(graph)
    is_heavy = np.isin(kind, HEAVY)
    work = outcome.resized.work if outcome.resized else np.ones(len(graph))
    computes = is_heavy & _likely_computes(graph, kind, work, device)
    least_us = np.full(len(graph), np.nan)
    retyped = Retyping(source, device, dtype) if source and device and not device.is_cpu else None
    is_tf32 = looked_up(graph, graph.entry, lambda trace: trace.dtype) == dtype_index("tf32")
    resized = outcome.resized.shape if outcome.resized else np.full(len(graph), -1)
    for rank, trace in enumerate(graph.traces):
        signature = _signatures(graph, trace, rank)
        chosen = np.flatnonzero((signature >= 0) & (graph.kind == NodeKind.KERNEL))
        for node, alike in equal_rows(chosen, signature, is_heavy, is_tf32, resized):
            recorded = trace.operators.signatures[signature[node]]
            shape = recorded.shape
            if outcome.resized and resized[node] >= 0:
                shape = outcome.resized.shapes[resized[node]]
            flops, size_bytes, own = 0.0, recorded.input_bytes + recorded.output_bytes, "fp32"
            size_bytes *= math.nan if dtype else work[node]
            if is_heavy[node] and (op := _operator(shape, is_tf32[node])):
                op = retyped(op) if retyped else op
                flops, size_bytes, own = float(op.flops), float(op.bytes_moved), op.dtype
                computes[alike] = flops > _ridge(device, own, trace) * size_bytes
            if device:
                least_s = np.maximum(
                    flops / device.flops_per_s(own), size_bytes / device.bytes_per_s
                )
                least_us[alike] = 1e6 * least_s * recorded.scale

    # The host stages a pageable copy within its call.
    copies = (graph.kind == NodeKind.COPY) | np.isin(
        range(len(graph)), launches(graph)[pageable_copies(graph)]
    )
    limit = np.select(
        [computes, graph.kind == NodeKind.KERNEL, graph.kind == NodeKind.COLLECTIVE, copies],
        [COMPUTE, MEMORY, COMMUNICATION, COPIES],
        HOST,
    )
    return Limits(limit.astype(np.int8), least_us)


def _signatures(graph: TraceGraph, trace: GpuTrace, rank: int) -> Ids:
    """Return the signature that says what each of a rank's kernels does, or -1."""
    is_own = graph.rank == rank
    if trace.names:
        return take(shape_signatures(trace), np.where(is_own, graph.entry, -1))
    operator = np.where(is_own, graph.operator, -1)
    call = take(trace.operators.call, operator)
    return take(trace.operators.signature, np.where(call < 0, operator, call))


def _operator(shape: Shape | None, is_tf32: bool) -> RowOp | None:
    if not (shape and can_price(shape)):
        return None
    cells = dict(shape)
    name, dtype = str(cells["op"]), str(cells["dtype"])
    op = row_operator(name, dtype, str(cells.get("kv_dtype", dtype)), *np.array(row_sizes(shape)))
    return replace(op, dtype="tf32") if is_tf32 and dtype == "fp32" else op


def _ridge(device: Device | None, dtype: str, trace: GpuTrace) -> float:
    if device:
        return device.flops_per_s(dtype) / device.bytes_per_s
    return _TENSOR_CORE_RIDGE if trace.names and dtype != "fp32" else _PLAIN_RIDGE


def _likely_computes(graph: TraceGraph, kind: Ids, work: Floats, device: Device | None) -> Flags:
    """Judge heavy kernels without their shapes.

    A product does about as many FLOPs for each byte of its weights as its step has tokens.
    """

    def step_tokens(trace: GpuTrace) -> Floats:
        return np.array([step.tokens for step in trace.steps], float)

    tokens = looked_up(graph, graph.step, step_tokens, 0) * work
    rows = np.where(kind == KernelKind.MOE, tokens * _TOKENS_PER_EXPERT, tokens)
    streams = np.array(["gemv" in name or "decode" in name for name in map(str.lower, graph.names)])
    by_phase = (graph.phase != Phase.DECODE) & ~streams.astype(bool)[graph.name]
    is_counted = (tokens > 0) & (kind != KernelKind.ATTENTION)
    ridge = _ridge(device, "bf16", graph.traces[0])
    return np.asarray(np.where(is_counted, rows > ridge, by_phase))
