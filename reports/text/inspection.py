"""What a profiler's or a benchmark's file shows, as text."""

import re
from collections.abc import Iterator, Mapping, Sequence

from ...fitting.commands.inspect_sources import RecordedTraffic, ServiceMetrics
from ...fitting.commands.inspection import (
    Counters,
    Inspection,
    KernelTotals,
    Measurements,
    Telemetry,
    TimedOperator,
    TraceInspection,
)
from ...models.base.units import long_duration, plural
from ...profilers.logs.telemetry import GpuLog
from ...profilers.traces.timeline import RankedKernel
from ..formatting import (
    lines,
    listing,
    microseconds,
    number,
    paragraph,
    sections,
    significant,
    table,
    titled,
)

_NAME_WIDTH = 56  # characters
_CHAINS_SHOWN = 3
_NAMESPACES = re.compile(
    r"^void |\b(?:at|c10|native|std|cutlass|internal)::|\(anonymous namespace\)::|<unnamed>::"
)
_RETURN_TYPE = re.compile(r"^enable_if<.*?>::type ")
_FUNCTOR = re.compile(r"\w*(?:Functor\w*|_kernel_cuda|_kernel_impl|_kernel)\b")
_FIRST_FUNCTION = re.compile(r"^[\d, ]*(\w+)\(")


def short_name(kernel: str, width: int = _NAME_WIDTH) -> str:
    """Shorten a kernel's name. PyTorch's element-wise ones differ only deep in their templates."""
    name = _RETURN_TYPE.sub("", _NAMESPACES.sub("", kernel))
    name = " ".join(name.split())
    templates = name.partition("<")[2] * ("elementwise_kernel<" in name)
    if inner := _FUNCTOR.findall(templates) or _FIRST_FUNCTION.findall(templates):
        name = f"elementwise {inner[-1]}"
    return name if len(name) <= width else name[: width - 3] + "..."


def _text(found: Inspection, *parts: str) -> str:
    return sections(f"Format: {found.format}", *parts, *map(paragraph, found.warnings))


def file_headline(found: Inspection) -> list[str]:
    """Headline an inspected file with its format."""
    return [f"What this {found.format} file shows"]


def totals_text(found: KernelTotals) -> str:
    """Show a summary of kernels, which has no timeline."""
    total = f"{plural(found.kernels, 'kernel')} took {microseconds(found.kernel_us)}."
    return _text(found, total, kernels_table(found.top_kernels))


def kernels_table(kernels: Sequence[RankedKernel]) -> str:
    """Show kernels' times, and what halving each would gain."""
    return table(
        {
            "kernel": short_name(kernel.name),
            "launches": kernel.launches,
            "time": microseconds(kernel.time_us),
            "share": f"{kernel.share:.1%}",
            "gain if halved": f"{kernel.speedup_if_halved:.3f}x",
        }
        for kernel in kernels
    )


def operators_table(operators: Sequence[TimedOperator]) -> str:
    """Show operators' measured times beside their estimates."""
    return table(
        {
            "operator": " ".join(
                str(value) if key in ("op", "dtype") else f"{key}={value}"
                for key, value in operator.shape.items()
            ),
            "calls": operator.calls,
            "measured": microseconds(operator.measured_us),
            "estimate": operator.estimated_us and microseconds(operator.estimated_us),
            "speed of light": operator.bound_us and microseconds(operator.bound_us),
        }
        for operator in operators
    )


def trace_text(found: TraceInspection) -> str:
    """Show how busy the GPU was, its kernels, what fusion would save, and its operators."""
    if not found.span_us:
        return _text(found)
    chains = []
    for chain in found.chains[:_CHAINS_SHOWN]:
        title = f"{chain.repeats:,} times; fused, {chain.launches_saved:,} launches fewer"
        if chain.saved_bytes:
            title += f", and {chain.saved_bytes / 1e6:,.4g} MB less moved"
        chains.append(titled(f"{title}:", "\n".join(map(short_name, chain.kernels))))
    fusions = lines("Repeated chains:", *chains) if chains else ""
    return _text(
        found,
        listing(_trace_facts(found)),
        kernels_table(found.top_kernels),
        fusions,
        operators_table(found.operators),
    )


def trace_headline(found: TraceInspection) -> list[str]:
    """Headline a trace with how busy its GPU was, if it shows any work."""
    if not found.bound_by:
        return file_headline(found)
    busy = found.gpu_busy_us / (found.span_us or 1)
    return [
        f"The GPU is busy for {busy:.0%} of {microseconds(found.span_us)}",
        f"It is bound by the {'GPU' if found.bound_by == 'gpu' else 'host'}.",
    ]


def _trace_facts(found: TraceInspection) -> Iterator[tuple[str, str]]:
    def with_share(time_us: float | None) -> str:
        if time_us is None:
            return "not recorded"
        return f"{microseconds(time_us)}, {time_us / found.span_us:.0%}"

    work = f"{plural(found.kernels, 'kernel')} and {found.copies:,} copies"
    yield "Work", f"{work}, on {found.gpus} x {found.gpu or 'an unnamed GPU'}"
    yield "Busy", with_share(found.gpu_busy_us)
    yield "Idle", with_share(found.gpu_idle_us)
    if found.communication_us:
        hidden = f"{found.overlapped_us / found.communication_us:.0%} of it beside compute"
        yield "Communication", f"{with_share(found.communication_us)}; {hidden}"
    yield "Waiting for the host", with_share(found.host_wait_us)
    yield "Launch and queue (TKLQT)", microseconds(found.tklqt_us)
    yield "Bound by", "the host's CPU" if found.bound_by == "host" else "the GPU"


def counters_text(found: Counters) -> str:
    """Show Nsight Compute's counters for each launch, in percent of the peak."""
    launches = table(
        {
            "kernel": short_name(launch.name, 40),
            "time": microseconds(launch.time_us),
            "compute, %": number(launch.compute_percent),
            "memory, %": number(launch.memory_percent),
            "DRAM, %": number(launch.dram_percent),
            "occupancy, %": number(launch.occupancy_percent),
            "bound by": launch.bound_by,
        }
        for launch in found.launches
    )
    return _text(found, launches)


def telemetry_text(found: Telemetry) -> str:
    """Show the readings of each GPU in a log."""
    return _text(found, *map(readings_table, found.logs))


def readings_table(log: GpuLog) -> str:
    """Show the mean and the peak of each of one GPU's readings."""
    totals = {"s": log.duration_s, "J": log.energy_j}
    parts = [f"{total:,.1f} {unit}" for unit, total in totals.items() if total]
    title = ", ".join([f"GPU {log.gpu}", *parts])
    readings = table(
        {
            title: name,
            "mean": own.mean,
            "peak": own.peak,
            "samples": own.samples,
        }
        for name, own in log.readings.items()
    )
    return readings or title


def measurements_text(found: Measurements) -> str:
    """Show the columns that all rows share once, and then a table of those that vary."""
    rows = found.rows
    columns = dict.fromkeys(key for row in rows for key, value in row.items() if value is not None)
    varied = [key for key in columns if len({row.get(key) for row in rows}) > 1]
    # What the rows repeat of a server is shown with them.
    server = {
        key: value
        for key, value in (found.server or {}).items()
        if not (rows and rows[0].get(key) == value)
    }
    logged = (found.sizes or {}) | server
    return _text(
        found,
        listing(
            (key, value) for key, value in logged.items() if isinstance(value, str | int | float)
        ),
        f"{plural(len(rows), 'row')} of a {found.table} table.",
        listing((key, rows[0][key]) for key in columns if key not in varied),
        listing((map(row.get, varied) for row in rows if varied), varied),
    )


def metrics_text(found: ServiceMetrics) -> str:
    """Show a service's totals, its histograms, and the load that each row stands for."""
    totals = {
        "engine": found.engine,
        "model": found.rows[0]["model"] if found.rows else None,
        "replicas": found.replicas,
        "time": found.duration_s and long_duration(found.duration_s),
        "requests": _whole(found.requests),
        "requests/s": found.request_rate_per_s and significant(found.request_rate_per_s),
        "tokens in": _whole(found.total_input_tokens),
        "tokens out": _whole(found.total_output_tokens),
        "prefix hits": None if found.prefix_hit_rate is None else f"{found.prefix_hit_rate:.2%}",
        "preemptions": _whole(found.preemptions),
        "KV pool, tokens": _whole(found.kv_pool_tokens),
    }
    histograms = table(
        {"": name, **{key: significant(value, 4) for key, value in figures.items()}}
        for name, figures in found.histograms.items()
    )
    shown = ("request_rate_per_s", "concurrency", "measured_ttft_ms", "measured_tpot_ms")
    loads = table({"": row["notes"], **{key: row[key] for key in shown}} for row in found.rows)
    caveat = "The means are exact, but a percentile is an estimate within its bucket."
    histograms = histograms and lines(histograms, caveat)
    return _text(found, _facts(totals), histograms, loads * (len(found.rows) > 1))


def traffic_text(found: RecordedTraffic) -> str:
    """Show the totals and the rates of recorded traffic."""
    totals = {
        "requests": _whole(found.requests),
        "tokens in": _whole(found.input_tokens),
        "of them cached": _whole(found.cached_tokens),
        "tokens out": _whole(found.output_tokens),
        "time": found.span_s and long_duration(found.span_s),
        "interval": found.interval_s and long_duration(found.interval_s),
        "busiest interval's requests": _whole(found.busiest_interval_requests),
        "mean requests/s": found.mean_rate_per_s and significant(found.mean_rate_per_s),
        "peak requests/s": found.peak_rate_per_s and significant(found.peak_rate_per_s),
    }
    return _text(found, _facts(totals))


def _whole(count: float | None) -> str | None:
    return None if count is None else number(count)


def _facts(facts: Mapping[str, object]) -> str:
    return listing((label, value) for label, value in facts.items() if value)
