"""Links the events of the PyTorch profiler to each other.

A correlation id links GPU work to its runtime call. A call belongs to the operator that was
running on its thread. That link is by time, because the ids in old traces do not give it.
"""

import math
from array import array
from dataclasses import replace

import numpy as np

from ...models.base.ops import Floats
from .events import CALL_COLUMNS, OPERATOR_COLUMNS, Events
from .gpu_trace import GpuTrace, Ids, Operators, RuntimeCalls, take
from .kinds import CallKind, KernelKind, call_kind, dtype_index

_ROUNDING_US = 1.001  # old traces round starts and durations to microseconds


def link_events(events: Events, gpu_name: str | None) -> GpuTrace:
    """Return the trace, without its collectives and steps."""
    operator_order, operator_columns = _in_order(events.operators, OPERATOR_COLUMNS)
    _, call_columns = _in_order(events.calls, CALL_COLUMNS)
    parent, owner = _nest(operator_columns, call_columns)
    operators = _operators(events, operator_columns, parent)
    place = np.argsort(operator_order)
    for row, message in events.operator_messages.items():
        events.messages.of_operators[int(place[row])] = message
    trace = events.builder.build(gpu_name)
    launch = _find(call_columns[4].astype(np.int64), np.array(events.correlations, np.int64))
    trace = replace(
        trace,
        launch=launch,
        bytes=np.where(np.isnan(trace.bytes), take(call_columns[6], launch, np.nan), trace.bytes),
        calls=_calls(events, call_columns, owner, trace, launch),
        operators=operators,
        threads=[str(thread) for _, thread in events.threads],
        python_calls=events.python_calls,
        peak_allocated_bytes=events.peak_bytes,
    )
    return _told_by_operators(trace)


def _operators(events: Events, columns: Floats, parent: Ids) -> Operators:
    thread, start_us, duration_us = columns[0].astype(np.int64), *columns[1:3].copy()
    signature, is_mark, sequence, is_backward = columns[3:].astype(np.int64)
    operators = Operators(
        events.signatures, signature, is_mark > 0, thread, start_us, duration_us, parent
    )
    # The last forward operator with a sequence number is the one that made its node.
    forward = _find(np.where(is_backward, -1, sequence), np.where(is_backward, sequence, -1))
    flow_thread, flow_us, flow, is_end = np.reshape(events.flows, (-1, 4)).T
    ends = _find(thread + 1j * start_us, flow_thread + 1j * flow_us)
    sources = take(ends, _find(np.where(is_end, -1, flow), flow))
    is_linked = (is_end > 0) & (ends >= 0) & (sources >= 0)
    forward[ends[is_linked]] = sources[is_linked]
    return replace(operators, forward=forward)


def _calls(
    events: Events, columns: Floats, owner: Ids, trace: GpuTrace, launch: Ids
) -> RuntimeCalls:
    thread, start_us, duration_us = columns[0].astype(np.int64), *columns[1:3].copy()
    name, correlation, handle = columns[3:6].astype(np.int64)
    names = list(map(str, events.call_names))
    kind = np.array(list(map(call_kind, names)), np.int64)[name]
    entry = _find(launch, np.arange(len(name)))
    kind[(kind == CallKind.OTHER) & (entry >= 0)] = CallKind.LAUNCH
    # A call without work of its own is on the stream of any launch with the same address.
    alike = take(entry, _find(np.where((entry >= 0) & (handle > 0), handle, -1), handle))
    entry = np.where(entry < 0, alike, entry)
    synced, *records = np.array(events.syncs, np.int64).reshape(-1, 5).T
    record = _find(synced, correlation)
    device, stream, awaited_stream, recorded = (take(each, record) for each in records)
    device = np.where(record < 0, take(trace.device, entry), device)
    stream = np.where(record < 0, take(trace.stream, entry), stream)
    awaited_call = _find(correlation, recorded)
    is_known = awaited_call >= 0
    stream[awaited_call[is_known]] = awaited_stream[is_known]
    _, frames = _in_order(events.frames, 4)
    frame = _nest(frames, columns)[1] if frames.size else np.full(len(name), -1)
    return RuntimeCalls(
        names,
        name,
        kind,
        thread,
        start_us,
        duration_us,
        owner,
        device,
        stream,
        awaited_stream,
        awaited_call,
        list(events.frame_names),
        take(frames[3].astype(np.int64), frame),
    )


def _in_order(values: "array[float]", width: int) -> tuple[Ids, Floats]:
    """Sort rows that begin with a thread, a start and a duration. Return the order and columns."""
    columns = np.reshape(values, (-1, width)).T
    order = np.lexsort((-columns[2], columns[1], columns[0]))
    return order, columns[:, order]


def _find(keys: np.ndarray, wanted: np.ndarray) -> Ids:
    """Return the last index at which each wanted value is in `keys`. -1 is never found."""
    order = np.argsort(keys, kind="stable")
    index = take(order, np.searchsorted(keys[order], wanted, "right") - 1)
    return np.where((take(keys, index) == wanted) & (wanted != -1), index, -1)


def _nest(operators: Floats, calls: Floats) -> tuple[Ids, Ids]:
    """Return the innermost operator that holds each operator, and each call."""
    count = operators.shape[1]
    thread, start_us, duration_us = np.hstack((operators[:3], calls[:3]))
    order = np.lexsort((-duration_us, start_us, thread))
    # A parent lasts until its child's end, but for rounding, and beyond its child's start.
    needed_us = start_us + np.maximum(duration_us - _ROUNDING_US, np.minimum(duration_us / 2, 0.5))
    columns = (order, thread[order], needed_us[order], (start_us + duration_us)[order])
    parents = array("q")
    running: list[tuple[int, float]] = []
    last_thread = None
    for row, on_thread, until_us, end_us in zip(*(each.data for each in columns), strict=True):
        if on_thread != last_thread:
            running, last_thread = [(-1, math.inf)], on_thread
        while running[-1][1] < until_us:
            running.pop()
        parents.append(running[-1][0])
        if row < count:
            running.append((row, end_us))
    parent = np.empty(len(order), np.int64)
    parent[order] = parents
    return parent[:count], parent[count:]


def _told_by_operators(trace: GpuTrace) -> GpuTrace:
    """Complete the kernels' kinds and types with what their operators say."""
    operators = trace.operators
    kinds = operators.column("kind", np.int64)
    is_eager = trace.is_kernel & ~trace.is_replayed
    source = np.where(is_eager, take(operators.nearest(kinds > 0), trace.operator), -1)
    told = take(kinds, source, KernelKind.OTHER)
    # Libraries also do convolutions and experts with their ordinary products.
    is_part = (trace.kind == KernelKind.GEMM) & np.isin(
        told, (KernelKind.CONVOLUTION, KernelKind.MOE)
    )
    kind = np.where(is_part | (trace.kind == KernelKind.OTHER), told, trace.kind)
    dtypes = [
        dtype_index(str(dict(each.shape or ()).get("dtype", each.inputs and each.inputs[0].dtype)))
        for each in operators.signatures
    ]
    told_dtype = take(np.array(dtypes, np.int64)[operators.signature], source)
    return replace(trace, kind=kind, dtype=np.where(trace.dtype < 0, told_dtype, trace.dtype))
