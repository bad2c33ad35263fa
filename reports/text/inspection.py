"""What a tool's file shows, as text."""

import re
from functools import singledispatch

from ...fitting.commands.inspection import (
    Counters,
    Inspection,
    KernelTotals,
    Measurements,
    Telemetry,
    TraceInspection,
)
from ...profilers.logs.telemetry import GpuLog
from ..formatting import indented, lines, paragraph, plural, sections, table

_NAME_WIDTH = 56
_NAMESPACES = re.compile(
    r"^void |\b(?:at|c10|native|std|cutlass|internal)::|\(anonymous namespace\)::|<unnamed>::"
)
_RETURN_TYPE = re.compile(r"^enable_if<.*?>::type ")
_FUNCTOR = re.compile(r"\w*(?:Functor\w*|_kernel_cuda|_kernel_impl|_kernel)\b")


def short(name: str, width: int = _NAME_WIDTH) -> str:
    """PyTorch's element-wise kernels differ only deep inside their templates."""
    name = _RETURN_TYPE.sub("", _NAMESPACES.sub("", name))
    if "elementwise_kernel<" in name and (inner := _FUNCTOR.findall(name.partition("<")[2])):
        name = f"elementwise {inner[-1]}"
    return name if len(name) <= width else name[: width - 3] + "..."


def microseconds(time_us: float | None) -> str:
    if time_us is None:
        return "-"
    unit, size_us = ("s", 1e6) if time_us >= 1e6 else ("ms", 1e3) if time_us >= 1e3 else ("us", 1)
    return f"{time_us / size_us:,.4g} {unit}"


def _figure(value: object) -> str:
    return "-" if value is None else f"{value:,.6g}" if isinstance(value, float) else str(value)


def inspection_text(found: Inspection) -> str:
    return sections(f"Format: {found.format}", *_parts(found), *map(paragraph, found.warnings))


@singledispatch
def _parts(found: Inspection) -> list[str]:
    raise NotImplementedError


def _ranking(found: KernelTotals) -> str:
    rows = [
        (
            short(k.name),
            f"{k.launches:,}",
            microseconds(k.time_us),
            f"{k.share:.1%}",
            f"{k.speedup_if_halved:.3f}x",
        )
        for k in found.top_kernels
    ]
    return table(["kernel", "launches", "time", "share", "if halved"], rows) if rows else ""


@_parts.register
def _totals(found: KernelTotals) -> list[str]:
    return [
        f"{plural(found.kernels, 'kernel')} took {microseconds(found.kernel_us)}.",
        _ranking(found),
    ]


@_parts.register
def _trace(found: TraceInspection) -> list[str]:
    if not found.span_us:
        return []

    def share(time_us: float | None) -> str:
        return (
            "not recorded"
            if time_us is None
            else f"{microseconds(time_us)}, {time_us / found.span_us:.0%}"
        )

    facts = [
        (
            "Work",
            f"{plural(found.kernels, 'kernel')} and {found.copies:,} copies, "
            f"on {found.gpus} x {found.gpu or 'an unnamed GPU'}",
        ),
        ("Busy", share(found.gpu_busy_us)),
        ("Idle", share(found.gpu_idle_us)),
        ("Waiting for the host", share(found.host_wait_us)),
        ("Launch and queue (TKLQT)", microseconds(found.tklqt_us)),
        ("Bound by", "the host's CPU" if found.bound_by == "host" else "the GPU"),
    ]
    if found.communication_us:
        hidden = f"{found.overlapped_us / found.communication_us:.0%} of it beside compute"
        facts.insert(3, ("Communication", f"{share(found.communication_us)}; {hidden}"))
    chains = [
        lines(
            f"{c.repeats:,} times; fused, {c.launches_saved:,} launches fewer"
            + (f", and {c.saved_bytes / 1e6:,.4g} MB less moved" if c.saved_bytes else "")
            + ":",
            indented("\n".join(map(short, c.kernels))),
        )
        for c in found.chains[:3]
    ]
    operators = [
        (
            " ".join(str(v) if k in ("op", "dtype") else f"{k}={v}" for k, v in o.shape.items()),
            f"{o.calls:,}",
            *map(microseconds, (o.measured_us, o.estimated_us, o.bound_us)),
        )
        for o in found.operators
    ]
    return [
        table([], facts, left=(0, 1)),
        _ranking(found),
        lines("Repeated chains:", *chains) if chains else "",
        table(["operator", "calls", "measured", "estimate", "speed of light"], operators)
        if operators
        else "",
    ]


@_parts.register
def _counters(found: Counters) -> list[str]:
    rows = [
        (
            short(k.name, 40),
            microseconds(k.time_us),
            *(
                "-" if p is None else f"{p:.0f}%"
                for p in (k.compute_percent, k.memory_percent, k.dram_percent, k.occupancy_percent)
            ),
            k.bound_by,
        )
        for k in found.launches
    ]
    return [
        table(
            ["kernel", "time", "compute", "memory", "DRAM", "occupancy", "bound by"],
            rows,
            left=(0, 6),
        )
    ]


def log_text(log: GpuLog) -> str:
    sums = ((log.duration_s, "s"), (log.energy_j, "J"))
    title = ", ".join([f"GPU {log.gpu}", *(f"{x:,.1f} {unit}" for x, unit in sums if x)])
    rows = [
        (name, _figure(r.mean), _figure(r.peak), f"{r.samples:,}")
        for name, r in log.readings.items()
    ]
    return table([title, "mean", "peak", "samples"], rows)


@_parts.register
def _telemetry(found: Telemetry) -> list[str]:
    return list(map(log_text, found.logs))


@_parts.register
def _measurements(found: Measurements) -> list[str]:
    columns = dict.fromkeys(
        key for row in found.rows for key, value in row.items() if value is not None
    )
    varied = [key for key in columns if len({row.get(key) for row in found.rows}) > 1]
    common = [(key, _figure(found.rows[0][key])) for key in columns if key not in varied]
    rows = [[_figure(row.get(key)) for key in varied] for row in found.rows]
    return [
        f"{plural(len(found.rows), 'row')} of a {found.table} table.",
        table([], common, left=(0, 1)) if common else "",
        table(varied, rows, left=()) if varied else "",
    ]
