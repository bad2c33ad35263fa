"""A user's few measurements move a calibration, as far as they insist."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...estimators.kernel.constants import device_key
from ...estimators.serving.confidence import measured_devices
from ...models.base.errors import InputError
from ...models.base.progress import Progress, no_progress
from ...models.checkpoints.catalogue import load_model
from ...models.files.csv_tables import Row
from ...models.hardware.devices import load_device
from ...models.records.calibration import ANY_KERNEL, Calibration
from ...models.records.results import Record, Result
from ..fits.kernels import adjust_kernels, read_timed_benchmarks
from ..fits.memory import adjust_memory
from ..fits.overheads import adjust_serving
from ..fits.training import adjust_training
from ..solvers.folds import FOLDS, ROWS_TO_KNOW
from .predict import KINDS
from .refit import gathered, replayed

_ROUNDS = 2  # of replaying the runs and solving
_WRONG_UNIT = 200  # times off; a slow CPU can be tens of times from its first estimate
_NOTICEABLE = 0.02


@dataclass(frozen=True)
class FigureError:
    """Median shares. `after` is from fits that left each row out, and None for a single row."""

    table: str
    figure: str
    rows: int
    before: float
    after: float | None


@dataclass(frozen=True)
class Calibrated(Result):
    out: str
    errors: list[FigureError]
    warnings: list[str]
    record: Record


def _adjust_serving(calibration: Calibration, rows: Sequence[Row]) -> Calibration:
    adjusted = calibration
    for _ in range(_ROUNDS):
        observations, skipped = gathered(replayed(row, load_model, adjusted) for row in rows)
        if skipped:
            raise InputError(skipped[0])
        adjusted = adjust_serving(calibration, observations)
    servers = {id(o.server): o.server for o in observations}.values()
    runs = Counter((server.engine.name, server.engine.version) for server in servers)
    barely = dict(calibration.barely_measured)
    for name, versions in adjusted.overheads.items():
        new = {*versions} - {*calibration.overheads.get(name, ())} | {*barely.pop(name, ())}
        if few := sorted(version for version in new if runs[name, version] < ROWS_TO_KNOW):
            barely[name] = few
    return replace(adjusted, barely_measured=barely)


# In this order, since engines are fitted on top of kernels.
_ADJUSTERS: dict[str, Callable[[Calibration, Sequence[Row]], Calibration]] = {
    "kernels": lambda calibration, rows: adjust_kernels(calibration, read_timed_benchmarks(rows)),
    "serving": _adjust_serving,
    "training": lambda calibration, rows: adjust_training(calibration, rows, load_model),
    "memory": lambda calibration, rows: adjust_memory(calibration, rows, load_model),
}


def calibrate_on_tables(
    start: Calibration, tables: dict[str, list[Row]], progress: Progress = no_progress
) -> tuple[Calibration, list[FigureError]]:
    calibration, errors = start, []
    for kind, adjust in _ADJUSTERS.items():
        if not (rows := tables.get(kind)):
            continue
        adjusted, befores = adjust(calibration, rows), _errors(kind, rows, start)
        for figure, before in befores.items():
            _check_unit(rows[0], figure, statistics.median(before))
        after: dict[str, list[float]] = defaultdict(list)
        for fold in range(min(FOLDS, len(rows)) if len(rows) > 1 else 0):
            progress(f"Leaving {kind} rows out", fold / FOLDS)
            seen = [row for place, row in enumerate(rows) if place % FOLDS != fold]
            for figure, own in _errors(kind, rows[fold::FOLDS], adjust(calibration, seen)).items():
                after[figure] += own
        for figure, before in befores.items():
            held_out = _median_error(after[figure]) if after[figure] else None
            errors.append(FigureError(kind, figure, len(before), _median_error(before), held_out))
        calibration = adjusted
    if not errors:
        raise InputError("No row has a measured figure. Fill in a measured_ column.")
    return _with_sources(calibration, start, tables), errors


def _median_error(ratios: Sequence[float]) -> float:
    return statistics.median(abs(ratio - 1) for ratio in ratios)


def _check_unit(row: Row, figure: str, ratio: float) -> None:
    if not 1 / _WRONG_UNIT < ratio < _WRONG_UNIT:
        raise InputError(
            f"{row.table.path}: measured_{figure} is about {1 / ratio:.2g} times the estimate. "
            "Check that it is in the unit that its name says."
        )


def regression_warnings(errors: Sequence[FigureError]) -> list[str]:
    return [
        f"The error of {each.figure} rose on rows left out. Add rows, or check them."
        for each in errors
        if (each.after or 0) > each.before + _NOTICEABLE
    ]


def _errors(kind: str, rows: Sequence[Row], calibration: Calibration) -> dict[str, list[float]]:
    """Each estimate over its measurement."""
    errors = defaultdict(list)
    for row, figures in KINDS[kind][1](rows, calibration, no_progress):
        if isinstance(figures, InputError):
            raise InputError(f"{row.table.path}, line {row.line}: {figures}")
        for figure, value in figures.items():
            if figure != "oom" and value and (measured := row.number(f"measured_{figure}")):
                errors[figure].append(float(value) / measured)
    return errors


def _with_sources(
    calibration: Calibration, start: Calibration, tables: dict[str, list[Row]]
) -> Calibration:
    sources = dict(start.sources)
    for kind, rows in tables.items():
        sources[kind] = sorted({*sources.get(kind, []), *(r.text("source") or "own" for r in rows)})
    names = Counter(
        row.text("gpu") or "" for k in ("kernels", "serving") for row in tables.get(k, [])
    )
    counts: Counter[str] = Counter()
    for name, count in names.items():
        counts[device_key(load_device(name))] += count
    new = measured_devices(replace(calibration, barely_measured={})) - measured_devices(start)
    few = sorted(key for key in new if counts[key] < ROWS_TO_KNOW)
    barely = calibration.barely_measured | {ANY_KERNEL: few}
    return replace(calibration, sources=sources, barely_measured=barely)
