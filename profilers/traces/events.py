"""Gathers the events of the PyTorch profiler into flat tables, which `links` then joins."""

import math
from array import array
from collections.abc import Callable
from functools import cache
from typing import Any

from ..tool_names import TOOL_NAMES
from .aten import signature_of
from .collectives import Message, Messages, read_message
from .gpu_trace import (
    Numbering,
    Signature,
    TraceBuilder,
)
from .kinds import label_of

_LONGEST_US = 1e18
CALL_COLUMNS = OPERATOR_COLUMNS = 7
_NO_STREAM = (None, -1, 2**32 - 1)
Event = dict[str, Any]


class Events:
    """Takes a trace's events one by one, in any order, and keeps a few numbers of each."""

    def __init__(self) -> None:
        self.origin_us: float = 0  # times since 1970 would lose digits as floats
        self.messages = Messages({}, {})
        self._has_origin = False
        self.python_calls = 0
        self.sms = 0  # of the GPU, if a kernel's blocks for each SM show them
        self.peak_bytes: float | None = None
        self.builder = TraceBuilder()
        self.threads = Numbering()
        self.call_names = Numbering()
        self.frame_names = Numbering()
        self._handles = Numbering({None: 0})  # HIP's calls name their streams by address
        self._signature_ids: dict[str, int] = {}
        self.signatures: list[Signature] = []
        self.operator_messages: dict[int, Message] = {}
        # Each of these is a flat table, whose columns are named where it is filled.
        self.correlations = array("d")
        self.calls = array("d")
        self.operators = array("d")
        self.syncs = array("d")
        self.flows = array("d")
        self.frames = array("d")
        self._adders: Callable[[object], Any] = cache(self._adder)
        self._frame_role = cache(lambda name: label_of("python_functions", name))

    @property
    def device_ids(self) -> list[object]:
        """The profiler's ids of the GPUs that did any work."""
        return list(self.builder.devices)

    def _adder(self, category: object) -> Any:
        kind = TOOL_NAMES["kineto_categories"].get(str(category).lower())
        return kind and getattr(self, f"_add_{kind}")

    def add(self, event: Event) -> None:
        """Take an event. One that is malformed raises whichever error it causes."""
        if not (adder := self._adders(event.get("cat"))):
            return
        if event.get("ph") == "X":  # an event with an end
            duration_us = event["dur"]
            if duration_us < 0 and adder in (self._add_operator, self._add_annotation):
                duration_us = 0  # it was still running when the profiler stopped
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
            self.messages.of_entries[len(self.builder)] = read_message(args)
        grid = args.get("grid")
        blocks = math.prod(map(float, grid)) if isinstance(grid, list) else math.nan
        if not self.sms and blocks > 0 and isinstance(per_sm := args.get("blocks per SM"), float):
            self.sms = round(blocks / per_sm) if per_sm > 0 else 0
        self.builder.add(
            event["name"],
            is_kernel,
            args.get("device", event.get("pid")),
            args.get("stream", event.get("tid")),
            start_us,
            duration_us,
            float(args.get("bytes", math.nan)),
            blocks,
        )
        self.correlations.append(args.get("correlation", -1))

    def _add_copy(self, event: Event, args: Event, start_us: float, duration_us: float) -> None:
        self._add_kernel(event, args, start_us, duration_us, is_kernel=False)

    def _add_call(self, event: Event, args: Event, start_us: float, duration_us: float) -> None:
        thread = self.threads[event.get("pid"), event.get("tid")]
        name = self.call_names[event["name"]]
        correlation = args.get("correlation", -1)
        handle = self._handles[args.get("stream")]
        size_bytes = float(args.get("size", math.nan))
        self.calls.extend((thread, start_us, duration_us, name, correlation, handle, size_bytes))

    def _add_operator(
        self, event: Event, args: Event, start_us: float, duration_us: float, is_mark: bool = False
    ) -> None:
        key = name = event["name"] + ""
        if dims := args.get("Input Dims") or args.get("Input dims"):
            details = args.get("Input type"), args.get("Concrete Inputs"), args.get("Input Strides")
            key = f"{name}{dims}{details}"
        if (signature := self._signature_ids.get(key)) is None:
            signature = self._signature_ids[key] = len(self.signatures)
            self.signatures.append(signature_of(name, args))
        if "Collective name" in args:
            self.operator_messages[len(self.operators) // OPERATOR_COLUMNS] = read_message(args)
        thread = self.threads[event.get("pid"), event.get("tid")]
        sequence = args.get("Sequence number", -1)
        is_backward = bool(args.get("Fwd thread id"))
        self.operators.extend(
            (thread, start_us, duration_us, signature, is_mark, sequence, is_backward)
        )

    def _add_annotation(
        self, event: Event, args: Event, start_us: float, duration_us: float
    ) -> None:
        self._add_operator(event, args, start_us, duration_us, is_mark=True)

    def _add_python(self, event: Event, _: Event, start_us: float, duration_us: float) -> None:
        self.python_calls += 1
        if role := self._frame_role(event["name"]):
            thread = self.threads[event.get("pid"), event.get("tid")]
            self.frames.extend((thread, start_us, duration_us, self.frame_names[event["name"]]))
        if role == "step":
            self._add_operator(event, {}, start_us, duration_us, is_mark=True)

    def _add_sync(self, event: Event, args: Event, *_: float) -> None:
        device = args.get("device", event.get("pid"))
        stream, awaited_stream = (
            -1 if (each := args.get(key)) in _NO_STREAM else self.builder.streams[device, each]
            for key in ("stream", "wait_on_stream")
        )
        recorded = args.get("wait_on_cuda_event_record_corr_id", -1)
        correlation = args.get("correlation", -1)
        self.syncs.extend(
            (correlation, self.builder.devices[device], stream, awaited_stream, recorded)
        )

    def _add_flow(self, event: Event, _: Event, start_us: float, __: float) -> None:
        thread = self.threads[event.get("pid"), event.get("tid")]
        self.flows.extend((thread, start_us, event["id"], event.get("ph") == "f"))

    def _add_instant(self, _: Event, args: Event, *__: float) -> None:
        if args.get("Device Type") and "Total Allocated" in args:  # type 0 is the CPU
            self.peak_bytes = max(self.peak_bytes or 0, float(args["Total Allocated"]))
