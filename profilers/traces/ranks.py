"""Reads the traces of one run's ranks."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...models.base.errors import InputError
from ...models.files import StrPath
from ...models.files.kinds import assuming_intact, log_kind
from .gpu_trace import GpuTrace
from .kineto import read_kineto

_FORMAT = "pytorch-profiler"
_CLOCK_SKEW_S = 5.0  # hosts' clocks are taken to agree at least this well


def is_trace(path: StrPath) -> bool:
    """Tell whether a file is a trace of the PyTorch profiler."""
    kind = log_kind(path)
    return kind is not None and kind.name == _FORMAT


def trace_files(path: StrPath) -> list[StrPath]:
    """Return the traces in a folder, or the path itself if it is a trace."""
    if not (folder := Path(path).expanduser()).is_dir():
        return [path] if is_trace(path) else []
    files = sorted(folder.glob("[!.]*.json*"))
    return [file for file in files if file.is_file() and is_trace(file)]


def read_ranks(paths: Sequence[StrPath]) -> list[GpuTrace]:
    """Read files or folders as the ranks of one run, in the order of their ranks.

    Some ranks may be missing. Each trace keeps its own zero of time, which is its `origin_ns`.
    """
    traces = []
    for path in paths:
        if not (files := trace_files(path)):
            raise InputError(
                f"{path}: is not a trace of the PyTorch profiler, or a folder of them. "
                "Give only the traces of one run's ranks."
            )
        for file in files:
            with assuming_intact(file, _FORMAT):
                traces.append(read_kineto(file))
    # An engine's front end writes a trace of its own, in which nothing is computed.
    traces = [t for t in traces if t.names or t.rank is not None] or traces
    if all(trace.rank is None for trace in traces) and len(traces) == 1:
        return [replace(traces[0], rank=0)]
    for trace in traces:
        if trace.rank is None:
            raise InputError(
                f"{trace.path}: names no rank, so it is not part of a distributed run. "
                "Give one trace at a time."
            )
    traces.sort(key=lambda trace: trace.rank or 0)
    for one, other in itertools.pairwise(traces):
        if cause := _mismatch(one, other):
            raise InputError(
                f"{one.path} and {other.path} {cause}. Give one trace for each rank of one run."
            )
    return traces


def _mismatch(one: GpuTrace, other: GpuTrace) -> str | None:
    """Say why two traces cannot be ranks of one run."""
    if one.rank == other.rank:
        return f"are both of rank {one.rank}"
    if one.world_size and other.world_size and one.world_size != other.world_size:
        return f"are of runs with {one.world_size} and {other.world_size} ranks"
    if one.steps and other.steps:
        starts_s, ends_s = (
            [t.origin_ns / 1e9 + at_us / 1e6 for t, at_us in zip((one, other), times, strict=True)]
            for times in (
                (one.steps[0].start_us, other.steps[0].start_us),
                (one.steps[-1].end_us, other.steps[-1].end_us),
            )
        )
        if (gap_s := max(starts_s) - min(ends_s)) > _CLOCK_SKEW_S:
            return f"were recorded {gap_s:,.0f} s apart"
    return None
