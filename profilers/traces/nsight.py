"""Reads exports of Nsight Systems (`nsys stats -f csv`) and Nsight Compute (`ncu --csv`)."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from ...models.base.errors import InputError, error_context
from ...models.files import StrPath, read_text
from ...models.files.csv_tables import Row, Table, parse_number
from ..tool_names import TOOL_NAMES
from .gpu_trace import GpuTrace, TraceBuilder

# Microseconds in a unit of time, by the unit's first letter. Unicode has two signs for micro.
_MICROSECONDS = {"n": 1e-3, "u": 1.0, "μ": 1.0, "µ": 1.0, "m": 1e3, "s": 1e6}
_NEAR_PEAK_PERCENT = 60  # with compute and memory both below it, Nsight Compute blames latency
_FIGURES: dict[str, str] = TOOL_NAMES["ncu_metrics"]


def _open_table(path: StrPath, *columns: str) -> Table:
    """Open the table whose header has these columns, of which the first is unique to it.

    The tools print their progress, and the profiled program its output, above and within it.
    """
    text = read_text(path)
    header = re.search(f"(?im)^.*{columns[0]}", text)
    start = header.start() if header else 0
    body = re.sub(r"(?m)^==\w+==.*", "", text[start:])
    table = Table(path, columns, body, lines_above=text.count("\n", 0, start))
    table.require(*columns)
    return table


def _number(row: Row, column: str) -> float | None:
    """Read a cell, in which these tools group thousands. One without digits gives None."""
    text = row.text(column) or ""
    if not any(map(str.isdigit, text)):
        return None
    name = f"{row.location}: {column}"
    if (value := parse_number(name, text, row.table.separator, has_thousands=True)) < 0:
        raise InputError(f"{name} is negative. Export it again.")
    return value


class _TimeColumn:
    """A column of Nsight Systems whose heading ends in its unit, such as `Duration (ns)`."""

    def __init__(self, table: Table, name: str) -> None:
        pattern = rf"(?im)^{name} \(([{''.join(_MICROSECONDS)}])\w*\)"
        if not (found := re.search(pattern, "\n".join(table.columns))):
            raise InputError(f"{table.path}: has no column {name} (ns). Export it again.")
        self._heading = found[0]
        self._unit_us = _MICROSECONDS[found[1].lower()]

    def read_us(self, row: Row) -> float:
        time = _number(row, self._heading)
        if time is None or not row.text("Name"):
            raise InputError(
                f"{row.location}: its time or name is missing. Export it again, or drop the line."
            )
        return time * self._unit_us


def read_gpu_trace(path: StrPath) -> GpuTrace:
    """Read the report `cuda_gpu_trace`, which has kernels and copies but not their launches."""
    table = _open_table(path, "Strm", "Name")
    start = _TimeColumn(table, "Start")
    duration = _TimeColumn(table, "Duration")
    builder = TraceBuilder()
    gpu_name = None
    for row in table:
        name = row.text("Name") or ""
        device = row.text("Device")  # such as NVIDIA L4 (0)
        gpu_name = gpu_name or (device and re.sub(r" \(\d+\)$", "", device))
        is_kernel = not name.startswith("[CUDA mem")
        builder.add(
            name, is_kernel, device, row.text("Strm"), start.read_us(row), duration.read_us(row)
        )
    return builder.build(gpu_name)


class KernelSummary(NamedTuple):
    """The report `cuda_gpu_kern_sum`."""

    totals: list[tuple[str, int, float]]  # each kernel's name, launches and total microseconds


def read_kernel_summary(path: StrPath) -> KernelSummary:
    """Read the report `cuda_gpu_kern_sum`."""
    table = _open_table(path, "Instances", "Name")
    total = _TimeColumn(table, "Total Time")
    totals = []
    for row in table:
        with error_context(row.location):
            launches = row.count("Instances") or 0
        totals.append((row.text("Name") or "", launches, total.read_us(row)))
    return KernelSummary(totals)


@dataclass(frozen=True)
class CountedKernel:
    """One launch's counters. Percentages are of the peak, and None was not collected."""

    name: str
    bound_by: str  # compute, dram, cache, memory, too few blocks, latency, or unknown
    time_us: float | None = None
    compute_percent: float | None = None
    memory_percent: float | None = None
    dram_percent: float | None = None
    occupancy_percent: float | None = None
    waves: float | None = None  # its blocks over those that the GPU can run at once


def _bottleneck(figures: dict[str, float]) -> str:
    """Name what limits a launch, by the rules in docs/profiling.md."""
    compute = figures.get("compute_percent")
    dram = figures.get("dram_percent")
    memory = figures.get("memory_percent", dram)
    if compute is None or memory is None:
        return "unknown"
    if max(compute, memory) < _NEAR_PEAK_PERCENT:
        return "too few blocks" if figures.get("waves", 1) < 1 else "latency"
    if compute >= memory:
        return "compute"
    if dram is None:
        return "memory"
    return "dram" if dram > 0.9 * memory else "cache"


class KernelCounters(NamedTuple):
    """An export of Nsight Compute."""

    launches: list[CountedKernel]


def read_counters(path: StrPath) -> KernelCounters:
    """Read the details page, which has a row for each metric, or the raw page, with a column."""
    launches: dict[tuple[str | None, str], dict[str, float]] = defaultdict(dict)
    units: Row | None = None
    for row in _open_table(path, "Kernel Name", "ID"):
        if not (name := row.text("Kernel Name")):
            units = row  # the raw page has a row of units under its header
            continue
        # Each metric that the row may hold, with its unit and the column of its value.
        metrics = [(row.text("Metric Name"), row.text("Metric Unit"), "Metric Value")]
        metrics += [(raw, units.text(raw) if units else None, raw) for raw in _FIGURES]
        figures = launches[row.text("ID"), name]
        for metric, unit, column in metrics:
            figure = _FIGURES.get(metric or "", "")
            if not figure or (figure.endswith("percent") and unit not in ("%", None)):
                continue  # Memory Throughput also comes in bytes per second
            if (value := _number(row, column)) is not None:
                scale = _MICROSECONDS.get((unit or "ns")[0], 1) if figure == "time_us" else 1
                figures[figure] = value * scale
    return KernelCounters(
        [CountedKernel(name, _bottleneck(each), **each) for (_, name), each in launches.items()]
    )
