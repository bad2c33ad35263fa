"""Reads traces of the PyTorch profiler, whose library is called Kineto."""

import itertools
import re
from array import array
from dataclasses import replace
from typing import Any

import ijson
import numpy as np

from ...models.base.errors import InputError
from ...models.base.ops import Floats
from ...models.files import StrPath
from ...models.files.reading import read_start, stream_text
from .aten import shape_of
from .gpu_trace import GpuTrace, Ids, Numbering, Shape, TraceBuilder

# The categories of events that are read, under the names of new and old releases.
_ON_GPU = {"kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"}
_LAUNCHES = {"cuda_runtime", "cuda_driver", "runtime", "xpu_runtime"}
_CATEGORIES = {*_ON_GPU, *_LAUNCHES, "cpu_op", "operator"}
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
        self._launches = array("d")  # a correlation id, a thread and a start for each
        self._operators = array("d")  # a thread, a start and an end for each
        self._shapes: list[Shape] = []  # of each operator
        self._interned: dict[Shape, Shape] = {}  # so that equal shapes share their memory
        self._threads = Numbering()
        self._origin_us: float | None = None  # times since 1970 would lose digits as floats

    def add(self, event: dict[str, Any]) -> None:
        category = str(event.get("cat")).lower()
        if event.get("ph") != "X" or category not in _CATEGORIES:  # X marks an event with an end
            return
        if self._origin_us is None:
            self._origin_us = event["ts"]
        args = event.get("args") or {}
        start_us = event["ts"] - self._origin_us
        duration_us = event["dur"]
        if not (0 <= duration_us < _LONGEST_US and abs(start_us) < _LONGEST_US):
            raise ValueError
        if category in _ON_GPU:
            device = args.get("device", event.get("pid"))
            stream = args.get("stream", event.get("tid"))
            is_kernel = category == "kernel"
            self._builder.add(event["name"], is_kernel, device, stream, start_us, duration_us)
            self._correlations.append(args.get("correlation", -1))
            return
        thread = self._threads[event.get("pid"), event.get("tid")]
        if category in _LAUNCHES:
            if "correlation" in args:
                self._launches.extend((args["correlation"], thread, start_us))
        elif shape := shape_of(event["name"], args):
            self._operators.extend((thread, start_us, start_us + duration_us))
            self._shapes.append(self._interned.setdefault(shape, shape))

    def build(self, gpu_name: str | None) -> GpuTrace:
        # A last row stands for the launches that were not recorded.
        ids, threads, starts_us = np.append(self._launches, [-2, -1, np.nan]).reshape(-1, 3).T
        order = np.argsort(ids, kind="stable")
        closest = order[np.searchsorted(ids[order], self._correlations).clip(max=len(ids) - 1)]
        launch = np.where(ids[closest] == self._correlations, closest, -1)
        operators = np.array(self._operators).reshape(-1, 3)
        return replace(
            self._builder.build(gpu_name),
            launched_us=starts_us[launch],
            call=_enclosing(operators, threads[launch], starts_us[launch]),
            shapes=self._shapes,
        )


def _enclosing(operators: Floats, thread: Floats, time_us: Floats) -> Ids:
    """Find the operator that was running at each time on each thread, or -1.

    Times are matched because the ids in old traces do not link launches to operators.
    """
    threads, starts_us, ends_us = operators.T
    found = np.full(len(thread), -1)
    for each in np.unique(threads):
        own = np.flatnonzero(threads == each)
        own = own[np.argsort(starts_us[own], kind="stable")]
        asked = thread == each
        latest = np.searchsorted(starts_us[own], time_us[asked], side="right") - 1
        is_inside = (latest >= 0) & (time_us[asked] <= ends_us[own[latest]])
        found[asked] = np.where(is_inside, own[latest], -1)
    return found
