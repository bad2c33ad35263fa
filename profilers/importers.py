"""Gathers the files that `calibrate` is given into rows of the measurement tables."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

from ..models.base.errors import InputError, flag
from ..models.benchmarks.cells import failure_note
from ..models.checkpoints.catalogue import load_model, shipped_models
from ..models.files import StrPath
from ..models.files.csv_tables import Row, Table, as_csv
from ..models.files.kinds import log_kind, misplaced
from ..models.hardware.devices import find_device, is_device_file
from ..models.metrics.sources import is_metrics
from ..models.records.measurements import read_measured_tables
from .benchmarked import Benchmarked
from .folders import expand_folders
from .formats import KINETO, recognise
from .logs.imported import Cells, Imported
from .logs.telemetry import SensorLog, loaded_power_w
from .services import import_metrics
from .traces.gpu_trace import GpuTrace, Phase
from .traces.kinds import KernelKind
from .traces.ranks import read_ranks, trace_files
from .traces.timeline import operator_times_us

_REQUIRED_COLUMNS = {"kernels": ("gpu", "op"), "serving": ("model", "gpu")}
_VOCABULARY_PADDING = 128  # Engines pad each rank's part of the vocabulary by less than this.
_MOST_FAILED_SHARE = 0.05  # with more, the requests that finished met a lighter load than stated


def import_measurements(
    paths: Iterable[StrPath],
    conditions: Mapping[str, object],
    scenario: Benchmarked | None = None,
    load: Mapping[str, object] | None = None,
    beside_traces: bool = False,
) -> tuple[dict[str, list[Row]], list[str]]:
    """Read measurement tables and tools' files. Return their rows by kind of table, and notes.

    `conditions` are cells, such as the GPU, that the user sets in every row of the tools' files.
    They override the `scenario`, which overrides what those files say of the deployment.
    `load` holds the options that describe a service's metrics, such as their window.
    `beside_traces` says that the conditions also describe traces, which `take_traces` has taken.
    """
    are_metrics = {path: is_metrics(path) for path in paths}
    metrics = list(compress(are_metrics, are_metrics.values()))
    if load and not metrics:
        raise InputError(f"{flag(min(load))} is for a server's metrics, and none are given.")
    files, notes = expand_folders(path for path in are_metrics if not are_metrics[path])
    formats = {path: recognise(path) for path in files}
    tools = {path: each for path, each in formats.items() if each}
    tables: dict[str, list[Row]] = defaultdict(list)
    for path in (path for path in formats if path not in tools):
        for name, rows in _read_table(path).items():
            tables[name] += rows
    if conditions and not (tools or metrics or beside_traces):
        raise InputError(
            f"{flag(min(conditions))} is for tools' files. In a table, fill in its column."
        )
    results: dict[StrPath, Imported] = {}
    power_logs = []
    for path, file_format in tools.items():
        match content := file_format.read(path):
            case Imported() if content.table not in _REQUIRED_COLUMNS:
                raise InputError(
                    f"{path}: a start-up log holds no times. Give it to `roofcast compare`."
                )
            case Imported():
                results[path] = _without_failed_runs(content)
            case GpuTrace() if file_format is KINETO:
                results[path] = traced_operators(content)
            case SensorLog():
                power_logs.append(content)
            case _:
                raise InputError(
                    f"{path}: {file_format.name} output names kernels but not their shapes. "
                    "Use `roofcast inspect` on it."
                )
    for path, imported in results.items():
        # Among other runs, a benchmark whose requests failed costs only its own.
        has_others = tables or any(each.rows for each in results.values())
        if not (imported.rows or (has_others and imported.table == "serving" and imported.notes)):
            cause = " ".join(imported.notes) or "Check that its run finished."
            raise InputError(f"{path}: holds no usable measurement. {cause}")
        if scenario:
            imported = _with_scenario(imported, scenario)
        results[path] = _with_conditions(path, imported, conditions)
    notes += (
        scenario.notes if scenario and any(r.table == "serving" for r in results.values()) else []
    )
    if metrics:
        name, imported = import_metrics(metrics, {**conditions, **(load or {})}, scenario)
        results[name] = _with_conditions(name, imported, conditions)
    runs = [row for each in results.values() if each.table == "serving" for row in each.rows]
    for log in power_logs:
        _add_power(log, runs)
    if scenario and not (results or beside_traces):
        notes.append("A table describes its own runs, so the scenario gives only its calibration.")
    for path, imported in results.items():
        tables[imported.table] += rows_from_dicts(path, imported.rows, imported.lines)
        notes += [f"{path}: {note}" for note in imported.notes]
    return dict(tables), notes


def _read_table(path: StrPath) -> dict[str, list[Row]]:
    try:
        return read_measured_tables([path])
    except InputError:
        # A table with a fault may have the columns of a trace of requests.
        if (kind := log_kind(path)) and kind.name not in ("measurements", "requests"):
            raise misplaced(path, kind, "a measurement") from None
        raise


def _without_failed_runs(imported: Imported) -> Imported:
    """Leave out the serving runs in which too many requests failed."""
    kept = [
        (row.get("failed_requests") or 0) * (1 - _MOST_FAILED_SHARE)
        <= (row.get("requests") or 0) * _MOST_FAILED_SHARE
        for row in imported.rows
    ]
    outdated = [
        failure_note(row) for row, is_kept in zip(imported.rows, kept, strict=True) if not is_kept
    ]
    notes = [note for note in imported.notes if note not in outdated]
    notes += [
        f"The run at line {line} is left out, since requests failed."
        for line, is_kept in zip(imported.lines, kept, strict=False)
        if not is_kept
    ]
    return Imported(
        imported.table,
        list(compress(imported.rows, kept)),
        notes,
        list(compress(imported.lines, kept)),
    )


def traced_operators(trace: GpuTrace) -> Imported:
    """Make a kernels row for each operator shape in a trace.

    Its time is the median of its calls, since the first calls are slow.
    """
    common = {"gpu": trace.gpu_name, "library": "torch", "cold": 1}
    rows = [
        common
        | dict(shape)
        | {"calls": len(times_us), "measured_time_us": statistics.median(times_us)}
        for shape, times_us in operator_times_us(trace).items()
    ]
    notes = [] if rows or not trace.names else ["Profile with record_shapes=True."]
    if is_of_a_model(trace):
        notes.append(
            "With --model or a scenario, its whole steps would count, CUDA graphs included, and "
            "would move and narrow `plan` and `train`. Without, only its operators' shapes do."
        )
        if names := _models_with_its_head(trace):
            notes[-1] += f" To judge by its output layer, add --model {' or '.join(names)}."
    return Imported("kernels", rows, notes)


def _models_with_its_head(trace: GpuTrace) -> list[str]:
    """Name the built-in models whose output layer, whole or split among the ranks, it ran."""
    shapes: list[dict[str, Any]] = [dict(each.shape or ()) for each in trace.operators.signatures]
    weights = {(each["k"], each["n"]) for each in shapes if each.get("op") == "gemm"}
    return [
        name
        for name, head in ((name, load_model(name).embedding) for name in shipped_models())
        if any(
            k == head.hidden and 0 <= n * ranks - head.vocabulary < _VOCABULARY_PADDING * ranks
            for k, n in weights
            for ranks in (1, trace.world_size or 1)
        )
    ]


def is_of_a_model(trace: GpuTrace) -> bool:
    """Tell whether a trace runs attention or a backward pass, and so not only lone kernels."""
    kinds = trace.kind if trace.names else trace.operators.column("kind", int)
    return KernelKind.ATTENTION in kinds or any(s.phase == Phase.BACKWARD for s in trace.phases)


def take_traces(paths: Iterable[StrPath]) -> tuple[list[GpuTrace], list[StrPath]]:
    """Read the traces of a model's steps among files and folders. Also return the other paths."""
    traces, others = [], []
    for path in paths:
        files = [] if is_metrics(path) else trace_files(path)
        own = [trace for file in files for trace in read_ranks([file]) if is_of_a_model(trace)]
        traces += own
        others += [] if own else [path]
    return traces, others


def rows_from_dicts(path: StrPath, rows: Sequence[Cells], lines: Sequence[int] = ()) -> list[Row]:
    """Make table rows of dicts, so that they are read and checked as a file's rows are.

    In messages, `path` names them, with these `lines` of that file or else counted from 1.
    """
    if not rows:
        return []
    if not isinstance(rows, Sequence) or not all(isinstance(row, Mapping) for row in rows):
        raise InputError(f"{path} is neither a file nor a list of dicts. Give one of them.")
    columns = list(dict.fromkeys(key for row in rows for key in row))
    text = as_csv([columns, *(map(row.get, columns) for row in rows)])
    if not lines:
        return list(Table(f"{path} as a table", columns, text, lines_above=-1))
    table = Table(path, columns, text)
    return [replace(row, line=line) for row, line in zip(table, lines, strict=True)]


def _with_scenario(imported: Imported, scenario: Benchmarked) -> Imported:
    """Set a scenario's deployment in each serving row, and its GPU in any other row."""
    if imported.table != "serving":
        gpu = scenario.deployment.gpu
        return imported._replace(rows=[row | {"gpu": gpu or row["gpu"]} for row in imported.rows])
    rows = []
    notes = list(imported.notes)
    for row in imported.rows:
        row, taken = scenario.with_traffic(row)
        rows.append(row | scenario.deployment_cells())
        notes += taken
    return imported._replace(rows=rows, notes=list(dict.fromkeys(notes)))


def _with_conditions(
    path: StrPath, imported: Imported, conditions: Mapping[str, object]
) -> Imported:
    """Set the user's conditions in each row, and refuse rows that still lack a required one."""
    # --op names only the collectives that a log leaves unnamed.
    rows = [
        row | dict(conditions) | {"op": row.get("op") or conditions.get("op")}
        for row in imported.rows
    ]
    for row in rows:
        if missing := [flag(key) for key in _REQUIRED_COLUMNS[imported.table] if not row[key]]:
            raise InputError(
                f"{path}: does not say what was run, or on what. Add {' and '.join(missing)}."
            )
        gpu = str(row["gpu"])
        if not ("gpu" in conditions or is_device_file(gpu) or find_device(gpu)):
            raise InputError(
                f"{path}: its GPU, {row['gpu']!r}, is not in the catalogue. Add --gpu with a name "
                "from `roofcast gpus`, or with your own TOML file."
            )
    return imported._replace(rows=rows)


def _add_power(log: SensorLog, runs: list[Cells]) -> None:
    """Give the one serving run its power. Its GPUs are taken to be those that drew the most."""
    if len(runs) != 1:
        raise InputError(
            f"{log.path}: a power log does not say what ran. Give it with one benchmark's "
            "run, logged at the same time."
        )
    (run,) = runs
    powers_w = sorted(filter(None, map(loaded_power_w, log.series().values())))
    gpus = int(run.get("tp") or 1) * int(run.get("pp") or 1) * int(run.get("replicas") or 1)
    if len(powers_w) < gpus:
        raise InputError(
            f"{log.path}: has the power of {len(powers_w)} of the run's {gpus} GPUs. "
            "Log power.draw for each."
        )
    run["measured_power_w"] = sum(powers_w[-gpus:])
