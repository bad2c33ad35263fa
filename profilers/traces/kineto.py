"""Traces of the PyTorch profiler, streamed."""

import itertools
import re
from array import array
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import ijson
import numpy as np

from ...models.base.errors import InputError
from ...models.files import StrPath, open_utf8, read_start
from .aten import shape_of
from .gpu_trace import GpuTrace, Ids, Numbering, Shape, TraceBuilder

# Older releases name the categories otherwise.
_ON_GPU = {"kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"}
_CALLS = {"cuda_runtime", "cuda_driver", "runtime", "xpu_runtime"}
_OPERATORS = {"cpu_op", "operator"}
_DEEPEST = 1000
_LONGEST_US = 1e18
_GPU_NAME = re.compile(r'"deviceProperties"\s*:\s*\[\s*\{[^}]*?"name"\s*:\s*"([^"]*)"')


def _events(path: StrPath, is_bare: bool) -> Iterator[Any]:
    with open_utf8(path) as file:
        try:
            yield from ijson.items(file, "item" if is_bare else "traceEvents.item", use_float=True)
        except (ijson.JSONError, UnicodeError):
            raise InputError(
                f"{path}: its JSON is cut short or damaged. Export it again."
            ) from None


class _Reader:
    def __init__(self) -> None:
        self.builder, self.correlations = TraceBuilder(), array("q")
        self.launches = array("d")  # each a correlation, a thread and a start
        self.operators = array("d")  # each a thread, a start and an end
        self.shapes: list[Shape] = []
        self._threads, self._shared = Numbering(), dict[Shape, Shape]()
        self._origin_us: float | None = None  # times since 1970 are too large for a float

    def read(self, event: dict[str, Any]) -> None:
        category = str(event.get("cat")).lower()
        if event.get("ph") != "X" or not (
            category in _ON_GPU or category in _CALLS or category in _OPERATORS
        ):
            return
        if self._origin_us is None:
            self._origin_us = event["ts"]
        args, start_us = event.get("args") or {}, event["ts"] - self._origin_us
        if not (0 <= (duration_us := event["dur"]) < _LONGEST_US and abs(start_us) < _LONGEST_US):
            raise ValueError
        if category in _ON_GPU:
            place = (args.get("device", event.get("pid")), args.get("stream", event.get("tid")))
            self.builder.add(event["name"], category == "kernel", place, (start_us, duration_us))
            self.correlations.append(args.get("correlation", -1))
            return
        thread = self._threads[event.get("pid"), event.get("tid")]
        if category in _CALLS:
            if "correlation" in args:
                self.launches.extend((args["correlation"], thread, start_us))
        elif shape := shape_of(event["name"], args):
            self.operators.extend((thread, start_us, start_us + duration_us))
            self.shapes.append(self._shared.setdefault(shape, shape))


def read_kineto(path: StrPath) -> GpuTrace:
    start, reader = read_start(path), _Reader()
    levels = (1 if mark in "[{" else -1 for mark in re.findall(r"[][{}]", start))
    if max(itertools.accumulate(levels), default=0) > _DEEPEST:  # the parser's cost is its square
        raise InputError(f"{path}: is nested too deeply. Check that it is the right file.")
    for number, event in enumerate(_events(path, start.lstrip().startswith("[")), 1):
        try:
            reader.read(event)
        except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError):
            raise InputError(
                f"{path}: event {number:,} lacks a sound name, ts or dur. Export the trace again."
            ) from None
    named = _GPU_NAME.search(start)
    trace = reader.builder.build(named[1] if named else None)
    # A last row stands for launches that were not recorded.
    launches = np.append(reader.launches, [-2, -1, np.nan]).reshape(-1, 3)
    order = np.argsort(launches[:, 0], kind="stable")
    found = order[np.searchsorted(launches[order, 0], reader.correlations).clip(max=len(order) - 1)]
    _, thread, launched_us = launches[
        np.where(launches[found, 0] == reader.correlations, found, -1)
    ].T
    operators = np.array(reader.operators).reshape(-1, 3)
    call = _enclosing(operators, thread, launched_us)
    return replace(trace, launched_us=launched_us, call=call, shapes=reader.shapes)


def _enclosing(operators: np.ndarray, thread: np.ndarray, time_us: np.ndarray) -> Ids:
    """The operator last begun on each thread, if it still ran. Old traces' ids link nothing."""
    found = np.full(len(thread), -1)
    for each in np.unique(operators[:, 0]):
        own, asked = np.flatnonzero(operators[:, 0] == each), thread == each
        own = own[np.argsort(operators[own, 1], kind="stable")]
        place = np.searchsorted(operators[own, 1], time_us[asked], side="right") - 1
        is_inside = (place >= 0) & (time_us[asked] <= operators[own[place], 2])
        found[asked] = np.where(is_inside, own[place], -1)
    return found
