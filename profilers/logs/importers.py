"""Any file that holds measurements, as rows of the measurement tables."""

import csv
import io
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from ...models.base.errors import InputError, flag
from ...models.files import StrPath
from ...models.files.csv_tables import Row, Table
from ...models.hardware.devices import find_device
from ...models.records.measurements import read_measured_tables
from ..traces.gpu_trace import GpuTrace
from ..traces.kineto import read_kineto
from ..traces.timeline import operator_times_us
from . import formats
from .benchmark_logs import Cells, Imported, read_llama_bench, read_nccl, read_vllm_bench
from .server_logs import read_request_log, read_startup
from .telemetry import loaded_power_w, read_telemetry

LOGS = {
    formats.NCCL: read_nccl,
    formats.VLLM_BENCH: read_vllm_bench,
    formats.LLAMA_BENCH: read_llama_bench,
    formats.VLLM_STARTUP: read_startup,
    formats.REQUEST_LOG: read_request_log,
}
TELEMETRY = (formats.SMI_QUERY, formats.SMI_DMON, formats.DCGM)
_NEEDED = {"kernels": ("gpu", "op"), "serving": ("model", "gpu")}


def _is_sound(cell: object) -> bool:
    return isinstance(cell, str | None) or (isinstance(cell, int | float) and 0 <= cell < 1e20)


def read_log(path: StrPath, kind: str) -> Imported:
    try:
        imported = LOGS[kind](path)
        if not all(_is_sound(cell) for row in imported.rows for cell in row.values()):
            raise ValueError
    except InputError:
        raise
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise InputError(
            f"{path}: is {kind} output, but cut short or edited. Copy it again."
        ) from None
    return imported._replace(notes=list(dict.fromkeys(imported.notes)))


def traced_operators(trace: GpuTrace) -> Imported:
    """A row for each recorded shape, with the median of its calls, since the first are slow."""
    common = {"gpu": trace.gpu_name, "library": "torch", "cold": 1}
    rows = [
        common
        | dict(shape)
        | {"calls": len(each_us), "measured_time_us": statistics.median(each_us)}
        for shape, each_us in operator_times_us(trace).items()
    ]
    return Imported("kernels", rows, ["Profile with record_shapes=True."] * (not rows))


def as_csv(rows: Iterable[Cells], columns: Sequence[str]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def rows_from_dicts(path: StrPath, rows: Sequence[Cells]) -> list[Row]:
    """Their lines count from 1."""
    if not rows:
        return []
    if not isinstance(rows, Sequence) or not all(isinstance(row, Mapping) for row in rows):
        raise InputError(f"{path} is neither a file nor a list of dicts. Give one of them.")
    columns = list(dict.fromkeys(key for row in rows for key in row))
    return list(Table(f"{path} as a table", columns, as_csv(rows, columns), lines_above=-1))


def _completed(path: StrPath, imported: Imported, conditions: Mapping[str, object]) -> list[Cells]:
    if not imported.rows:
        cause = " ".join(imported.notes) or "Check that its run finished."
        raise InputError(f"{path}: holds no usable measurement. {cause}")
    given = {key: value for key, value in conditions.items() if key != "op"}
    rows = [
        row | given | ({"op": row["op"] or conditions.get("op")} if "op" in row else {})
        for row in imported.rows
    ]
    for row in rows:
        if missing := [flag(key) for key in _NEEDED[imported.table] if not row[key]]:
            raise InputError(
                f"{path}: does not say what was run, or on what. Add {' and '.join(missing)}."
            )
        if "gpu" not in given and not find_device(str(row["gpu"])):
            raise InputError(
                f"{path}: its GPU, {row['gpu']!r}, is not in the catalogue. Add --gpu with a name "
                "from `roofcast gpus`, or with your own TOML file."
            )
    return rows


def _add_power(path: StrPath, kind: str, runs: list[Cells]) -> None:
    """A run's GPUs are taken to be those that drew the most."""
    if len(runs) != 1:
        raise InputError(
            f"{path}: a power log does not say what ran. Give it with one `vllm bench` or "
            "`llama-bench` run, logged at the same time."
        )
    powers_w = sorted(filter(None, map(loaded_power_w, read_telemetry(path, kind).values())))
    gpus = int(runs[0].get("tp") or 1) * int(runs[0].get("pp") or 1)
    if len(powers_w) < gpus:
        raise InputError(
            f"{path}: has the power of {len(powers_w)} of the run's {gpus} GPUs. "
            "Log power.draw for each."
        )
    runs[0]["measured_power_w"] = sum(powers_w[-gpus:])


def import_measurements(
    paths: Iterable[StrPath], conditions: Mapping[str, object]
) -> tuple[dict[str, list[Row]], list[str]]:
    """Rows by table, and notes. `conditions` hold for the tools' files, and not for tables."""
    kinds = {path: formats.recognise(path) for path in paths}
    tables = defaultdict(
        list, read_measured_tables(path for path, kind in kinds.items() if not kind)
    )
    if conditions and not any(kinds.values()):
        raise InputError(
            f"{flag(min(conditions))} is for tools' files. In a table, fill in its column."
        )
    found: dict[StrPath, Imported] = {}
    for path, kind in kinds.items():
        if kind == formats.VLLM_STARTUP:
            raise InputError(
                f"{path}: a start-up log holds no times. Give it to `roofcast compare`."
            )
        if kind == formats.KINETO or kind in LOGS:
            imported = read_log(path, kind) if kind in LOGS else traced_operators(read_kineto(path))
            found[path] = imported._replace(rows=_completed(path, imported, conditions))
        elif kind and kind not in TELEMETRY:
            raise InputError(
                f"{path}: {kind} output names kernels but not their shapes. "
                "Use `roofcast inspect` on it."
            )
    runs = [row for each in found.values() if each.table == "serving" for row in each.rows]
    for path, kind in kinds.items():
        if kind and kind in TELEMETRY:
            _add_power(path, kind, runs)
    for path, each in found.items():
        tables[each.table] += rows_from_dicts(path, each.rows)
    notes = [f"{path}: {note}" for path, each in found.items() for note in each.notes]
    return dict(tables), notes
