"""Exports of Nsight Systems (`nsys stats --format csv`) and Nsight Compute (`ncu --csv`)."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ...models.base.errors import InputError, error_context
from ...models.files import StrPath, read_text
from ...models.files.csv_tables import Row, Table, parse_number
from .gpu_trace import GpuTrace, TraceBuilder

_MICROSECONDS = {
    "n": 1e-3,
    "u": 1.0,
    "μ": 1.0,
    "µ": 1.0,
    "m": 1e3,
    "s": 1e6,
}  # by a unit's first letter
_NEAR_A_ROOF = 60  # percent; below it on both sides, Nsight Compute itself blames latency
# Each figure's names on the raw page, and on the details page of newer and older releases.
_COUNTERS = {
    "time_us": ("gpu__time_duration.sum", "gpu__time_duration.avg", "Duration"),
    "compute_percent": (
        "sm__throughput.avg.pct_of_peak_sustained_elapsed",
        "Compute (SM) Throughput",
        "Compute (SM) [%]",
        "SM [%]",
    ),
    "memory_percent": (
        "gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed",
        "Memory Throughput",
        "Memory [%]",
    ),
    "dram_percent": (
        "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
        "dram__throughput.avg.pct_of_peak_sustained_elapsed",
        "DRAM Throughput",
        "SOL DRAM",
    ),
    "occupancy_percent": (
        "sm__warps_active.avg.pct_of_peak_sustained_active",
        "Achieved Occupancy",
    ),
    "waves": ("launch__waves_per_multiprocessor", "Waves Per SM"),
}
_FIGURES = {name: figure for figure, names in _COUNTERS.items() for name in names}


def _from_header(path: StrPath, sign: str, *expected: str) -> Table:
    """The tools print their progress, and the program its output, above the table."""
    text = read_text(path)
    header = re.search(f"^.*{sign}", text, re.MULTILINE | re.IGNORECASE)
    start = header.start() if header else 0
    body = re.sub(r"^==\w+==.*", "", text[start:], flags=re.MULTILINE)
    table = Table(path, expected, body, text.count("\n", 0, start))
    table.require(*expected)
    return table


def _number(text: str, separator: str) -> float | None:
    """These tools group thousands with commas. Saved anew with semicolons, a file has points."""
    if not any(map(str.isdigit, text)):
        return None
    mark = "." if separator == ";" else ","
    if re.fullmatch(rf"[1-9]\d{{0,2}}([{mark}]\d{{3}})+", text):
        text = text.replace(mark, "")
    try:
        if (value := parse_number(text, separator)) < 0:
            raise ValueError("which is negative. Export it again.")
    except ValueError as error:
        raise InputError(f"a cell is {text[:40]!r}, {error}") from None
    return value


def _timed_rows(table: Table, *names: str) -> Iterator[tuple[Row, list[float]]]:
    """Each row, with these columns in microseconds. Their headers end in their units."""
    columns = []
    for name in names:
        headers = (
            re.fullmatch(rf"{name} \((\w+)\)", c.strip(), re.IGNORECASE) for c in table.columns
        )
        if (
            not (header := next(filter(None, headers), None))
            or header[1][0].lower() not in _MICROSECONDS
        ):
            raise InputError(f"{table.path}: has no column {name} (ns). Export it again.")
        columns.append((header[0], _MICROSECONDS[header[1][0].lower()]))
    for row in table:
        with error_context(f"{table.path}, line {row.line}"):
            times = [(_number(row.text(c) or "", table.separator), unit) for c, unit in columns]
            if any(time is None for time, _ in times) or not row.text("Name"):
                raise InputError("its time or name is missing. Export it again, or drop the line.")
        yield row, [(time or 0) * unit for time, unit in times]


def read_gpu_trace(path: StrPath) -> GpuTrace:
    builder, gpu_name = TraceBuilder(), None
    for row, (start_us, duration_us) in _timed_rows(
        _from_header(path, "Strm", "Strm", "Name"), "Start", "Duration"
    ):
        name, device = row.text("Name") or "", row.text("Device")
        gpu_name = gpu_name or (device and re.sub(r" \(\d+\)$", "", device))
        is_kernel = not name.startswith("[CUDA mem")
        builder.add(name, is_kernel, (device, row.text("Strm")), (start_us, duration_us))
    return builder.build(gpu_name)


def read_kernel_summary(path: StrPath) -> list[tuple[str, int, float]]:
    """Each kernel's name, launches and total microseconds."""
    table, totals = _from_header(path, "Instances", "Instances", "Name"), []
    for row, (time_us,) in _timed_rows(table, "Total Time"):
        with error_context(f"{path}, line {row.line}"):
            totals.append((row.text("Name") or "", row.count("Instances") or 0, time_us))
    return totals


@dataclass(frozen=True)
class CountedKernel:
    """One launch. Percentages are of the peak; None is a counter that was not collected."""

    name: str
    bound_by: str  # compute, dram, cache, memory, too few blocks, latency, or unknown
    time_us: float | None = None
    compute_percent: float | None = None
    memory_percent: float | None = None
    dram_percent: float | None = None
    occupancy_percent: float | None = None
    waves: float | None = None


def _bottleneck(figures: dict[str, float]) -> str:
    compute, dram = figures.get("compute_percent"), figures.get("dram_percent")
    memory = figures.get("memory_percent", dram)
    if compute is None or memory is None:
        return "unknown"
    if max(compute, memory) < _NEAR_A_ROOF:
        return "too few blocks" if figures.get("waves", 1) < 1 else "latency"
    if compute >= memory:
        return "compute"
    if dram is None:
        return "memory"
    return "dram" if dram > 0.9 * memory else "cache"


def read_counters(path: StrPath) -> list[CountedKernel]:
    table = _from_header(path, "Kernel Name", "ID", "Kernel Name")
    launches: dict[tuple[str | None, str], dict[str, float]] = defaultdict(dict)
    units: Row | None = None
    for row in table:
        if not (name := row.text("Kernel Name")):
            units = row  # the raw page has a row of them
            continue
        readings = [(row.text("Metric Name"), row.text("Metric Unit"), row.text("Metric Value"))]
        readings += [(raw, units.text(raw) if units else None, row.text(raw)) for raw in _FIGURES]
        figures = launches[row.text("ID"), name]
        for metric, unit, text in readings:
            figure = _FIGURES.get(metric or "", "")
            if not figure or (figure.endswith("percent") and unit not in ("%", None)):
                continue  # Memory Throughput comes in bytes a second too
            with error_context(f"{path}, line {row.line}"):
                if (value := _number(text or "", table.separator)) is not None:
                    scale = _MICROSECONDS.get((unit or "ns")[0], 1) if figure == "time_us" else 1
                    figures[figure] = value * scale
    return [CountedKernel(name, _bottleneck(f), **f) for (_, name), f in launches.items()]
