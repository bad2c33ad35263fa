"""Summarises another tool's output, with roofcast's estimates beside it where shapes are known."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any

import numpy as np

from ...estimators.kernel.timer import KernelTimer
from ...models.base.errors import InputError
from ...models.files import StrPath
from ...models.files.kinds import log_kind, misplaced
from ...models.hardware.devices import Device, catalogue, devices_with_chip, find_device
from ...models.hardware.edits import base_device
from ...models.hardware.gpu_names import squeezed
from ...models.hardware.mig import is_slice
from ...models.records.calibration import Calibration
from ...models.records.results import RESULT_FORMAT, Result
from ...profilers import formats
from ...profilers.importers import rows_from_dicts, traced_operators
from ...profilers.logs.imported import Cells, Imported
from ...profilers.logs.telemetry import GpuLog, SensorLog, summarise
from ...profilers.traces import nsight, timeline
from ...profilers.traces.gpu_trace import GpuTrace
from ..rows.kernels import read_operator

_HOST_BOUND_SHARE = 0.25  # a trace whose GPU waits for launches longer than this is host-bound
_NOT_SHAPE = ("gpu", "library", "cold", "calls", "measured_time_us")


@dataclass(frozen=True)
class Inspection(Result):
    """What `inspect` found in a file. `docs/profiling.md` explains the fields of each kind."""

    format: str
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Adds the result's version as `result_format`, since `format` names the file's."""
        return super().to_dict() | {"result_format": RESULT_FORMAT}


@dataclass(frozen=True)
class TimedOperator:
    """One call of a traced operator. It has estimates only where the GPU is known."""

    shape: dict[str, str | int]
    calls: int
    measured_us: float
    flops: float
    bytes_moved: float
    estimated_us: float | None
    estimated_us_low: float | None
    estimated_us_high: float | None
    bound_us: float | None


@dataclass(frozen=True)
class KernelTotals(Inspection):
    """The kernels that took the most time, from a trace or from a summary of one."""

    kernels: int
    kernel_us: float
    top_kernels: list[timeline.RankedKernel]


@dataclass(frozen=True)
class TraceInspection(timeline.GpuUsage, KernelTotals):
    """A timeline of kernels, from PyTorch's profiler or Nsight Systems."""

    gpu: str | None
    gpus: int
    copies: int
    bound_by: str | None
    chains: list[timeline.FusionChain]
    operators: list[TimedOperator]
    _device: Device | None = field(repr=False, compare=False)


@dataclass(frozen=True)
class Counters(Inspection):
    """The hardware counters of each kernel launch, from Nsight Compute."""

    launches: list[nsight.CountedKernel]


@dataclass(frozen=True)
class Telemetry(Inspection):
    """Each GPU's readings over time, from `nvidia-smi` or DCGM."""

    logs: list[GpuLog]


@dataclass(frozen=True)
class Measurements(Inspection):
    """A benchmark's output, as rows of the measurement table named `table`."""

    table: str
    rows: list[Cells]
    sizes: Cells | None = None  # the memory that llama-server's log reports
    server: Cells | None = None  # its settings, and the requests and tokens that it served


def inspect_file(
    path: StrPath, device: Device | None, calibration: Calibration, top: int, columns: Sequence[str]
) -> Inspection:
    """Recognises a file's format and summarises it.

    Lists are cut to their `top` entries. `columns` names those of a log that has no header.
    """
    file_format = formats.recognise(path)
    if not file_format:
        if other := log_kind(path):
            raise misplaced(path, other, "a trace, a log or a benchmark's result")
        raise InputError(
            f"{path}: is in no format that roofcast knows. Give a server's metrics, a log of "
            "requests with --trace-columns, or the output of one of these: "
            f"{', '.join(each.name for each in formats.FORMATS)}."
        )
    kind = file_format.name
    match file_format.read(path):
        case GpuTrace() as trace:
            device = _tracing_gpu(path, trace.gpu_name, device)
            found = inspect_traces(kind, [trace], device, calibration, top)
            return replace(found, chains=timeline.fusion_chains(trace)[:top])
        case nsight.KernelSummary(totals):
            totals = sorted(totals, key=lambda total: -total[2])
            kernel_us = sum(time_us for *_, time_us in totals)
            ranks = [
                timeline.ranked_kernel(*total, total[2] / (kernel_us or 1))
                for total in totals[:top]
            ]
            note = "A summary has no idle time, so shares are of the kernels' time alone."
            return KernelTotals(kind, [note], sum(n for _, n, _ in totals), kernel_us, ranks)
        case nsight.KernelCounters(launches):
            return Counters(kind, [], launches)
        case SensorLog() as log:
            logs = [summarise(*pair) for pair in log.series(columns).items()]
            is_unnamed = any(name.startswith("column ") for name in logs[0].readings)
            note = "The log has no header. Name its columns with --columns, as in --query-gpu."
            return Telemetry(kind, [note] * is_unnamed, logs)
        case Imported(table, rows, notes, sizes=sizes, server=server):
            return Measurements(kind, notes, table, rows, sizes, server)


def tracing_gpu(traces: Sequence[GpuTrace], given: Device | None) -> Device | None:
    """Returns the GPU that made a run's traces, or None if it is unknown or they differ."""
    first, *others = [_tracing_gpu(each.path, each.gpu_name, given) for each in traces]
    return first if all(each == first for each in others) else None


def _tracing_gpu(path: StrPath, gpu_name: str | None, given: Device | None) -> Device | None:
    """Returns the GPU that made a trace. `given` may stand in for it, but not contradict it."""
    named = find_device(gpu_name or "")
    possible = [named] if named else devices_with_chip(gpu_name or "")
    if not (possible and given) or given in possible:
        return given or named
    # A MIG slice has the name of its GPU's chip, and so may a card that `profile` described.
    is_own_file = squeezed(given.id) == squeezed(gpu_name or "")
    if is_own_file or (not named and is_slice(given) and base_device(given) in possible):
        return given
    # A device file may describe the same chip, such as with other clocks.
    if given not in catalogue().values() and any(
        given.sms == each.sms and given.architecture in ("", each.architecture) for each in possible
    ):
        return given
    raise InputError(
        f"{path}: was recorded on {gpu_name}, but --gpu says {given.id}. That option names the GPU "
        f"that made a trace, so give {' or '.join(each.id for each in possible)}, or leave it out."
    )


def inspect_traces(
    kind: str, traces: Sequence[GpuTrace], device: Device | None, calibration: Calibration, top: int
) -> TraceInspection:
    """Sums up what the traces of a run's ranks measured on `device`."""
    usages = (astuple(timeline.gpu_usage(trace)) for trace in traces)
    used = timeline.GpuUsage(*map(_sum, zip(*usages, strict=True)))
    rows = _operator_rows(traces)
    has_gpu_work = any(trace.names for trace in traces)
    has_shapes = any(trace.operators.have_shapes for trace in traces)
    notes = []
    if not has_gpu_work:
        notes.append(
            "Nothing ran on a GPU. If something should, profile with ProfilerActivity.CUDA."
        )
    elif not has_shapes and kind == formats.KINETO.name:
        notes.append("No operator's shapes are recorded. Profile with record_shapes=True.")
    if has_gpu_work and not device and kind == formats.KINETO.name:
        notes.append("The trace names no GPU of the catalogue. Add --gpu for estimates.")
    gpu_name = traces[0].gpu_name
    named = find_device(gpu_name or "")
    label = named.id if named else gpu_name or (device.id if device else None)
    if device and device.id != label:
        notes.append(f"The times were measured on {label}, and the estimates are for {device.id}.")
    waiting_us = used.gpu_idle_us if used.host_wait_us is None else used.host_wait_us
    bound_by = "host" if waiting_us > _HOST_BOUND_SHARE * used.span_us else "gpu"
    return TraceInspection(
        format=kind,
        warnings=notes,
        kernels=sum(int(trace.is_kernel.sum()) for trace in traces),
        kernel_us=sum(float(trace.duration_us[trace.is_kernel].sum()) for trace in traces),
        top_kernels=_ranked_kernels(traces, used.span_us)[:top],
        **vars(used),
        gpu=label,
        gpus=sum(len(np.unique(trace.device)) for trace in traces),
        copies=sum(int((~trace.is_kernel).sum()) for trace in traces),
        bound_by=bound_by if has_gpu_work else None,
        chains=[],
        operators=_beside_estimates(rows[:top], device, KernelTimer(calibration)),
        _device=device,
    )


def _sum(values: Sequence[Any]) -> Any:
    return None if None in values else sum(values)


def _ranked_kernels(traces: Sequence[GpuTrace], span_us: float) -> list[timeline.RankedKernel]:
    by_name = defaultdict(list)
    for trace in traces:
        for kernel in timeline.rank_kernels(trace, span_us):
            by_name[kernel.name].append((kernel.launches, kernel.time_us, kernel.share))
    kernels = [
        timeline.ranked_kernel(name, *map(sum, zip(*own, strict=True)))
        for name, own in by_name.items()
    ]
    return sorted(kernels, key=lambda kernel: (-kernel.share, -kernel.time_us))


def _operator_rows(traces: Sequence[GpuTrace]) -> list[Cells]:
    """Returns a row for each shape, with the median of the ranks' times. The longest come first."""
    by_shape = defaultdict(list)
    for trace in traces:
        for row in traced_operators(trace).rows:
            by_shape[tuple(cell for cell in row.items() if cell[0] not in _NOT_SHAPE)].append(row)
    rows = [
        own[0]
        | {
            "calls": sum(row["calls"] for row in own),
            "measured_time_us": statistics.median(row["measured_time_us"] for row in own),
        }
        for own in by_shape.values()
    ]
    return sorted(rows, key=lambda row: -row["calls"] * row["measured_time_us"])


def _beside_estimates(
    rows: list[Cells], device: Device | None, timer: KernelTimer
) -> list[TimedOperator]:
    operators = []
    for cells, row in zip(rows, rows_from_dicts("the trace", rows), strict=True):
        library, op = read_operator(row)
        estimates_us: list[float | None] = [None] * 4
        if device:
            timing = timer.timing(op, device, library, warm=False)
            estimates_us = [1e6 * float(np.max(each_s)) for each_s in timing]
        operators.append(
            TimedOperator(
                {key: value for key, value in cells.items() if key not in _NOT_SHAPE},
                cells["calls"],
                cells["measured_time_us"],
                float(np.max(op.flops)),
                float(np.max(op.bytes_moved)),
                *estimates_us,
            )
        )
    return operators
