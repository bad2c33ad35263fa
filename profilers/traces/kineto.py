"""Reads traces of the PyTorch profiler, whose library is called Kineto."""

import itertools
import re
from array import array
from dataclasses import replace
from typing import Any

import ijson
import numpy as np

from ...models.base.errors import InputError
from ...models.files import StrPath
from ...models.files.reading import read_start, stream_text
from ..tool_names import TOOL_NAMES
from .aten import shape_of
from .gpu_trace import GpuTrace, Numbering, Shape, TraceBuilder

_DEEPEST_NESTING = 1000  # the parser's time grows with the square of the depth
_LONGEST_US = 1e18
_GPU_NAME = re.compile(r'"deviceProperties"\s*:\s*\[\s*\{[^}]*?"name"\s*:\s*"([^"]*)"')


def read_kineto(path: StrPath) -> GpuTrace:
    """Read a trace of `export_chrome_trace`, which may be larger than memory."""
    start = read_start(path)
    steps = (1 if mark in "[{" else -1 for mark in re.findall(r"[][{}]", start))
    if max(itertools.accumulate(steps), default=0) > _DEEPEST_NESTING:
        raise InputError(f"{path}: is nested too deeply. Check that it is the right file.")
    file = ijson.from_iter(map(str.encode, stream_text(path)))
    prefix = "item" if start.lstrip().startswith("[") else "traceEvents.item"
    events = _Events()
    try:
        for number, event in enumerate(ijson.items(file, prefix, use_float=True), 1):
            try:
                events.add(event)
            except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
                raise InputError(
                    f"{path}: event {number:,} lacks a sound name, ts or dur. Export it again."
                ) from None
    except ijson.JSONError:
        raise InputError(f"{path}: its JSON is cut short or damaged. Export it again.") from None
    named = _GPU_NAME.search(start)
    return events.build(named[1] if named else None)


class _Events:
    """Gathers three kinds of event: work on a GPU, the host's launch calls, and its operators.

    A correlation id links GPU work to its launch. A launch belongs to the operator that was
    running on its thread.
    """

    def __init__(self) -> None:
        self._builder = TraceBuilder()
        self._correlations = array("q")  # of each entry of the builder
        self._launches = array("d")  # a thread, a start and a correlation id for each
        self._operators = array("d")  # a thread, a start and an end for each
        self._shapes: list[Shape] = []  # of each operator
        self._interned: dict[Shape, Shape] = {}  # so that equal shapes share their memory
        self._threads = Numbering()
        self._origin_us: float | None = None  # times since 1970 would lose digits as floats

    def add(self, event: dict[str, Any]) -> None:
        kind = TOOL_NAMES["kineto_categories"].get(str(event.get("cat")).lower())
        if event.get("ph") != "X" or not kind:  # X marks an event with an end
            return
        if self._origin_us is None:
            self._origin_us = event["ts"]
        args = event.get("args") or {}
        start_us = event["ts"] - self._origin_us
        duration_us = event["dur"]
        if not (0 <= duration_us < _LONGEST_US and abs(start_us) < _LONGEST_US):
            raise ValueError
        if kind in ("kernel", "copy"):
            device = args.get("device", event.get("pid"))
            stream = args.get("stream", event.get("tid"))
            self._builder.add(
                event["name"], kind == "kernel", device, stream, start_us, duration_us
            )
            self._correlations.append(args.get("correlation", -1))
            return
        thread = self._threads[event.get("pid"), event.get("tid")]
        if kind == "launch":
            if "correlation" in args:
                self._launches.extend((thread, start_us, args["correlation"]))
        elif shape := shape_of(event["name"], args):
            self._operators.extend((thread, start_us, start_us + duration_us))
            self._shapes.append(self._interned.setdefault(shape, shape))

    def build(self, gpu_name: str | None) -> GpuTrace:
        """Join each entry to its launch, and that to its operator.

        The second join is by time, because the ids in old traces do not link the two.
        """
        import pandas

        def by_start(values: "array[float]", last_column: str) -> pandas.DataFrame:
            columns = ["thread", "start_us", last_column]
            table = pandas.DataFrame(np.reshape(values, (-1, 3)), columns=columns)
            return table.sort_values("start_us", kind="stable")

        launches = by_start(self._launches, "correlation")
        operators = by_start(self._operators, "end_us").reset_index(names="call")
        # This finds the last operator to start on the launch's thread, which may have ended since.
        joined = pandas.merge_asof(launches, operators, on="start_us", by="thread")
        joined = joined.drop_duplicates("correlation").set_index("correlation")
        entries = joined.reindex(self._correlations)
        return replace(
            self._builder.build(gpu_name),
            launched_us=entries.start_us.to_numpy(),
            call=entries.call.where(entries.start_us <= entries.end_us, -1).to_numpy(int),
            shapes=self._shapes,
        )
