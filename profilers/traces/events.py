"""Gathers the events of the PyTorch profiler, and links them to each other.

A correlation id links GPU work to its runtime call. A call belongs to the operator that was
running on its thread. That link is by time, because the ids in old traces do not give it.
"""

import math
from array import array
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from ...models.base.ops import Floats
from ..tool_names import TOOL_NAMES
from .aten import signature_of
from .collectives import Message, Messages, read_message
from .gpu_trace import (
    GpuTrace,
    Ids,
    Numbering,
    Operators,
    RuntimeCalls,
    Signature,
    TraceBuilder,
    take,
)
from .kinds import CallKind, KernelKind, call_kind, dtype_index, label_of

_LONGEST_US = 1e18
_ROUNDING_US = 1.001  # old traces round starts and durations to microseconds
_NO_STREAM = (None, -1, 2**32 - 1)
Event = dict[str, Any]


class Events:
    """Takes a trace's events one by one, in any order, and keeps a few numbers of each."""

    def __init__(self) -> None:
        self.origin_us: float = 0  # times since 1970 would lose digits as floats
        self.messages = Messages({}, {})
        self._has_origin = False
        self._python_calls = 0
        self._peak_bytes: float | None = None
        self._builder = TraceBuilder()
        self._threads = Numbering()
        self._call_names = Numbering()
        self._handles = Numbering({None: 0})  # HIP's calls name their streams by address
        self._signature_ids: dict[str, int] = {}
        self._signatures: list[Signature] = []
        self._operator_messages: dict[int, Message] = {}
        # Each of these is a flat table, whose columns are named where it is filled.
        self._correlations = array("q")
        self._calls = array("d")
        self._operators = array("d")
        self._syncs = array("q")
        self._flows = array("d")
        self._adders: Callable[[object], Any] = cache(self._adder)
        self._marks_step = cache(lambda name: label_of("step_functions", name))

    @property
    def device_ids(self) -> list[object]:
        """The profiler's ids of the GPUs that did any work."""
        return list(self._builder.devices)

    def _adder(self, category: object) -> Any:
        kind = TOOL_NAMES["kineto_categories"].get(str(category).lower())
        return kind and getattr(self, f"_add_{kind}")

    def add(self, event: Event) -> None:
        """Take an event. One that is malformed raises whichever error it causes."""
        if not (adder := self._adders(event.get("cat"))):
            return
        if event.get("ph") == "X":  # an event with an end
            duration_us = event["dur"]
        elif adder in (self._add_flow, self._add_instant):
            duration_us = 0
        else:
            return
        if not self._has_origin:
            self.origin_us, self._has_origin = math.floor(event["ts"]), True
        start_us = event["ts"] - self.origin_us
        if not (0 <= duration_us < _LONGEST_US and abs(start_us) < _LONGEST_US):
            raise ValueError
        adder(event, event.get("args") or {}, start_us, duration_us)

    def _add_kernel(
        self, event: Event, args: Event, start_us: float, duration_us: float, is_kernel: bool = True
    ) -> None:
        if "Collective name" in args:
            self.messages.of_entries[len(self._builder)] = read_message(args)
        grid = args.get("grid")
        self._builder.add(
            event["name"],
            is_kernel,
            args.get("device", event.get("pid")),
            args.get("stream", event.get("tid")),
            start_us,
            duration_us,
            float(args.get("bytes", math.nan)),
            math.prod(map(float, grid)) if isinstance(grid, list) else math.nan,
        )
        self._correlations.append(args.get("correlation", -1))

    def _add_copy(self, event: Event, args: Event, start_us: float, duration_us: float) -> None:
        self._add_kernel(event, args, start_us, duration_us, is_kernel=False)

    def _add_call(self, event: Event, args: Event, start_us: float, duration_us: float) -> None:
        thread = self._threads[event.get("pid"), event.get("tid")]
        name = self._call_names[event["name"]]
        correlation = args.get("correlation", -1)
        handle = self._handles[args.get("stream")]
        size_bytes = float(args.get("size", math.nan))
        self._calls.extend((thread, start_us, duration_us, name, correlation, handle, size_bytes))

    def _add_operator(
        self, event: Event, args: Event, start_us: float, duration_us: float, is_mark: bool = False
    ) -> None:
        key = name = event["name"] + ""
        if dims := args.get("Input Dims") or args.get("Input dims"):
            details = args.get("Input type"), args.get("Concrete Inputs"), args.get("Input Strides")
            key = f"{name}{dims}{details}"
        if (signature := self._signature_ids.get(key)) is None:
            signature = self._signature_ids[key] = len(self._signatures)
            self._signatures.append(signature_of(name, args))
        if "Collective name" in args:
            self._operator_messages[len(self._operators) // 7] = read_message(args)
        thread = self._threads[event.get("pid"), event.get("tid")]
        sequence = args.get("Sequence number", -1)
        is_backward = bool(args.get("Fwd thread id"))
        self._operators.extend(
            (thread, start_us, duration_us, signature, is_mark, sequence, is_backward)
        )

    def _add_annotation(
        self, event: Event, args: Event, start_us: float, duration_us: float
    ) -> None:
        self._add_operator(event, args, start_us, duration_us, is_mark=True)

    def _add_python(self, event: Event, _: Event, start_us: float, duration_us: float) -> None:
        self._python_calls += 1
        if self._marks_step(event["name"]):
            self._add_operator(event, {}, start_us, duration_us, is_mark=True)

    def _add_sync(self, event: Event, args: Event, *_: float) -> None:
        device = args.get("device", event.get("pid"))
        stream, awaited_stream = (
            -1 if (each := args.get(key)) in _NO_STREAM else self._builder.streams[device, each]
            for key in ("stream", "wait_on_stream")
        )
        recorded = args.get("wait_on_cuda_event_record_corr_id", -1)
        correlation = args.get("correlation", -1)
        self._syncs.extend(
            (correlation, self._builder.devices[device], stream, awaited_stream, recorded)
        )

    def _add_flow(self, event: Event, _: Event, start_us: float, __: float) -> None:
        thread = self._threads[event.get("pid"), event.get("tid")]
        self._flows.extend((thread, start_us, event["id"], event.get("ph") == "f"))

    def _add_instant(self, _: Event, args: Event, *__: float) -> None:
        if args.get("Device Type") and "Total Allocated" in args:  # type 0 is the CPU
            self._peak_bytes = max(self._peak_bytes or 0, float(args["Total Allocated"]))

    def build(self, gpu_name: str | None) -> GpuTrace:
        """Return the trace, without its collectives and steps."""
        operator_order, operator_columns = _in_order(self._operators, 7)
        _, call_columns = _in_order(self._calls, 7)
        parent, owner = _nest(operator_columns, call_columns)
        operators = self._build_operators(operator_columns, parent)
        place = np.argsort(operator_order)
        for row, message in self._operator_messages.items():
            self.messages.of_operators[int(place[row])] = message
        trace = self._builder.build(gpu_name)
        launch = _find(call_columns[4].astype(np.int64), np.array(self._correlations, np.int64))
        trace = replace(
            trace,
            launch=launch,
            bytes=np.where(
                np.isnan(trace.bytes), take(call_columns[6], launch, np.nan), trace.bytes
            ),
            calls=self._build_calls(call_columns, owner, trace, launch),
            operators=operators,
            threads=[str(thread) for _, thread in self._threads],
            python_calls=self._python_calls,
            peak_allocated_bytes=self._peak_bytes,
        )
        return _told_by_operators(trace)

    def _build_operators(self, columns: Floats, parent: Ids) -> Operators:
        thread, start_us, duration_us = columns[0].astype(np.int64), *columns[1:3].copy()
        signature, is_mark, sequence, is_backward = columns[3:].astype(np.int64)
        operators = Operators(
            self._signatures, signature, is_mark > 0, thread, start_us, duration_us, parent
        )
        # The last forward operator with a sequence number is the one that made its node.
        forward = _find(np.where(is_backward, -1, sequence), np.where(is_backward, sequence, -1))
        flow_thread, flow_us, flow, is_end = np.reshape(self._flows, (-1, 4)).T
        ends = _find(thread + 1j * start_us, flow_thread + 1j * flow_us)
        sources = take(ends, _find(np.where(is_end, -1, flow), flow))
        is_linked = (is_end > 0) & (ends >= 0) & (sources >= 0)
        forward[ends[is_linked]] = sources[is_linked]
        return replace(operators, call=_shaped_calls(operators), forward=forward)

    def _build_calls(
        self, columns: Floats, owner: Ids, trace: GpuTrace, launch: Ids
    ) -> RuntimeCalls:
        thread, start_us, duration_us = columns[0].astype(np.int64), *columns[1:3].copy()
        name, correlation, handle = columns[3:6].astype(np.int64)
        names = list(map(str, self._call_names))
        kind = np.array(list(map(call_kind, names)), np.int64)[name]
        entry = _find(launch, np.arange(len(name)))
        kind[(kind == CallKind.OTHER) & (entry >= 0)] = CallKind.LAUNCH
        # A call without work of its own is on the stream of any launch with the same address.
        alike = take(entry, _find(np.where((entry >= 0) & (handle > 0), handle, -1), handle))
        entry = np.where(entry < 0, alike, entry)
        synced, *records = np.reshape(self._syncs, (-1, 5)).T
        record = _find(synced, correlation)
        device, stream, awaited_stream, recorded = (take(each, record) for each in records)
        device = np.where(record < 0, take(trace.device, entry), device)
        stream = np.where(record < 0, take(trace.stream, entry), stream)
        awaited_call = _find(correlation, recorded)
        is_known = awaited_call >= 0
        stream[awaited_call[is_known]] = awaited_stream[is_known]
        return RuntimeCalls(
            names,
            name,
            kind,
            thread,
            start_us,
            duration_us,
            correlation,
            owner,
            device,
            stream,
            awaited_stream,
            awaited_call,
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


def _shaped_calls(operators: Operators) -> Ids:
    """Find `Operators.call`. A wrapper, such as aten::linear, yields to the operator within it."""
    has_shape = np.array([bool(each.shape) for each in operators.signatures], bool)
    is_call = has_shape[operators.signature]
    kind = operators.column("kind", np.int64)
    outer = take(operators.nearest(is_call), operators.parent)
    is_call[outer[is_call & (take(kind, outer) == kind)]] = False
    return operators.nearest(is_call)


def _told_by_operators(trace: GpuTrace) -> GpuTrace:
    """Complete the kernels' kinds and types with what their operators say."""
    operators = trace.operators
    kinds = operators.column("kind", np.int64)
    is_eager = trace.is_kernel & (take(trace.calls.kind, trace.launch) != CallKind.GRAPH_LAUNCH)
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
