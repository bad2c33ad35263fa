"""Decides what `inspect` makes of its arguments: one file, a sweep, metrics or traffic."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from ...models.base.errors import InputError, flag
from ...models.files import StrPath, path_text
from ...models.files.kinds import families_below, log_kind, misplaced
from ...models.metrics.options import MetricsRange
from ...models.metrics.rows import load_of, serving_rows
from ...models.metrics.sources import is_metrics, read_metrics
from ...models.metrics.urls import is_url
from ...models.metrics.window import Window
from ...models.traffic.readers.request_logs import UnknownLogError
from ...models.traffic.summary import TrafficSummary, summarise_trace
from ...profilers import formats
from ...profilers.folders import expand_folders
from ...profilers.logs.imported import Imported
from ...profilers.traces.ranks import trace_files
from .inspection import Inspection, Measurements

_LATENCIES = {"ttft": 1e3, "tpot": 1e3, "itl": 1e3, "queue": 1e3, "prefill": 1e3, "e2e": 1}
_PERCENTILES = (50, 90, 99)


@dataclass(frozen=True, kw_only=True)
class ServiceMetrics(Measurements):
    """What a service did, by its metrics. Its `rows` are those that `calibrate` would fit."""

    engine: str
    replicas: int
    duration_s: float | None  # by the clock, if the metrics carry times
    requests: float | None
    request_rate_per_s: float | None  # over that time, or else over the time of its work
    total_input_tokens: float | None
    total_output_tokens: float | None
    prefix_hit_rate: float | None
    preemptions: float | None
    kv_pool_tokens: int | None
    # Each has its `count`, its exact `mean`, and percentiles that are known only to a bucket.
    histograms: dict[str, dict[str, float]]
    gauges: dict[str, dict[str, float]]


@dataclass(frozen=True)
class RecordedTraffic(TrafficSummary, Inspection):
    """The totals of a log of requests, or of an export of usage."""


def inspect_sources(
    sources: Sequence[StrPath],
    which: MetricsRange,
    trace_columns: str | None,
    inspect_one: Callable[[StrPath], Inspection],
    inspect_ranks: Callable[[Sequence[StrPath]], Inspection],
    replay_options: Collection[str],
) -> Inspection:
    """Recognises what the sources are. `inspect_one` summarises a single file of another tool.

    `inspect_ranks` takes traces of PyTorch's profiler, which alone `replay_options` are for.
    """
    if not sources:
        raise InputError("No file is given. Name a trace, a log or a benchmark's result.")
    are_traces = not trace_columns and any(map(_holds_traces, sources))
    for key in () if are_traces else replay_options:
        raise InputError(
            f"{flag(key)} replays a trace of PyTorch's profiler, and {sources[0]} is not one. No "
            "other file, not even Nsight's GPU trace, shows what each kernel waited for. Record "
            "one with torch.profiler, or drop the option."
        )
    if all(map(is_metrics, sources)):
        return _inspect_metrics(sources, which)
    for key in which.given():
        raise InputError(f"{flag(key)} is for a server's metrics. Drop it.")
    if are_traces:
        return inspect_ranks(sources)
    if trace_columns or all(map(_may_be_traffic, sources)):
        try:
            summary = summarise_trace(tuple(map(path_text, sources)), trace_columns)
            return RecordedTraffic(**vars(summary))
        except UnknownLogError as error:
            if trace_columns or log_kind(error.path):
                raise
    paths, notes = expand_folders(sources)
    return inspect_one(paths[0]) if paths == [sources[0]] else _inspect_sweep(paths, notes)


def _holds_traces(source: StrPath) -> bool:
    """A folder with a benchmark's result is a sweep, even if that was also profiled."""
    if is_url(source) or not trace_files(source):
        return False
    return "benchmark" not in families_below(source)


def _may_be_traffic(source: StrPath) -> bool:
    """People's own logs have no signature, so a file of no known kind may be one."""
    families = list(families_below(source))
    return families == [None] or ("traffic" in families and "benchmark" not in families)


def _inspect_metrics(sources: Sequence[StrPath], which: MetricsRange) -> ServiceMetrics:
    """Sums up the metrics in these files, or at these URLs."""
    window = read_metrics(sources, which.window, which.selector)
    rows, notes = serving_rows(window)
    count, clock_s = window.assumed_requests or 0, window.duration_s
    rate_per_s = count / clock_s if clock_s else load_of(window).rate_per_s
    shown = ("running", "waiting", "kv_usage")
    return ServiceMetrics(
        "prometheus",
        notes,
        "serving",
        rows,
        engine=window.engine,
        replicas=window.replicas,
        duration_s=window.duration_s,
        requests=window.requests,
        request_rate_per_s=rate_per_s if rows else None,
        total_input_tokens=window.input_tokens,
        total_output_tokens=window.output_tokens,
        prefix_hit_rate=window.prefix_hit_share,
        preemptions=window.preemptions,
        kv_pool_tokens=window.kv_cache_tokens,
        histograms=_histograms(window),
        gauges={name: window.gauges[name]._asdict() for name in shown if name in window.gauges},
    )


def _histograms(window: Window) -> dict[str, dict[str, float]]:
    found = {}
    for name in ("input_tokens", "output_tokens", *_LATENCIES):
        if histogram := window.histograms.get(name):
            per_unit = _LATENCIES.get(name, 1)
            unit = "" if name not in _LATENCIES else "_s" if per_unit == 1 else "_ms"
            ranks = _PERCENTILES if histogram.counts.any() else ()
            values = {f"p{rank}": histogram.quantile(rank / 100).value for rank in ranks}
            figures = {
                key: per_unit * each for key, each in ({"mean": histogram.mean} | values).items()
            }
            found[name + unit] = {"count": histogram.count, **figures}
    return found


def _inspect_sweep(paths: Sequence[StrPath], notes: list[str]) -> Measurements:
    """Gathers the rows of several benchmarks' results, each with the name of its file."""
    names, rows = [], []
    tables: set[str] = set()
    for path in paths:
        kind = log_kind(path)
        file_format = formats.recognise(path)
        if is_metrics(path):
            raise InputError(f"{path}: holds metrics, beside other files. Inspect each apart.")
        if kind and not file_format:
            raise misplaced(path, kind, "a benchmark's result")
        is_benchmark = kind and file_format and kind.family == "benchmark"
        found = file_format.read(path) if file_format and is_benchmark else None
        if not (kind and isinstance(found, Imported)):
            raise InputError(f"{path}: is not a benchmark's result. Inspect it alone.")
        if len(tables := tables | {found.table}) > 1:
            raise InputError(f"{path}: measures other things than {paths[0]}. Inspect it alone.")
        names.append(kind.name)
        rows += [row | {"file": str(path)} for row in found.rows]
        notes = notes + [f"{path}: {note}" for note in found.notes]
    return Measurements(", ".join(dict.fromkeys(names)), notes, tables.pop(), rows)
