"""Moves a calibration towards a user's few measurements, as far as they insist."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from ...estimators.kernel.constants import device_key, measured_devices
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
from ..rows.observations import observations_of, observe
from ..solvers.folds import FOLDS, ROWS_TO_KNOW
from .predict import predict_rows

_ROUNDS = 2  # of replaying the serving runs and solving
# A figure that is so many times off is in the wrong unit. A slow CPU can be tens of times off.
_WRONG_UNIT = 200
_NOTICEABLE = 0.02  # a rise in the relative error that deserves a warning


@dataclass(frozen=True)
class FigureError:
    """The median relative error of one measured figure."""

    table: str
    figure: str
    rows: int
    before: float
    after: float | None  # from fits that left each row out, so None for a single row


@dataclass(frozen=True)
class Calibrated(Result):
    """Where `calibrate` wrote the calibration, and how much it helps."""

    out: str
    errors: list[FigureError]
    warnings: list[str]
    record: Record


def _adjust_serving(calibration: Calibration, rows: Sequence[Row]) -> Calibration:
    adjusted = calibration
    for _ in range(_ROUNDS):
        runs = [observe(row, load_model, adjusted) for row in rows]
        if faults := [run.fault for run in runs if run.fault]:
            raise InputError(faults[0])
        adjusted, _ = adjust_serving(calibration, observations_of(runs))
    return adjusted


# Kernels come first, since engines and frameworks are fitted on top of them.
_ADJUSTERS: dict[str, Callable[[Calibration, Sequence[Row]], Calibration]] = {
    "kernels": lambda calibration, rows: adjust_kernels(calibration, read_timed_benchmarks(rows)),
    "serving": _adjust_serving,
    "training": lambda calibration, rows: adjust_training(calibration, rows, load_model),
    "memory": lambda calibration, rows: adjust_memory(calibration, rows, load_model),
}


def calibrate_on_tables(
    start: Calibration, tables: dict[str, list[Row]], progress: Progress = no_progress
) -> tuple[Calibration, list[FigureError]]:
    """Adjusts `start` to the rows of each kind of table, and cross-validates the gain."""
    calibration = start
    errors = []
    for kind, adjust in _ADJUSTERS.items():
        if not (rows := tables.get(kind)):
            continue
        adjusted = adjust(calibration, rows)
        before = _ratios(kind, rows, start)
        for figure, ratios in before.items():
            _check_unit(rows[0], figure, statistics.median(ratios))
        after: dict[str, list[float]] = defaultdict(list)
        for fold in range(min(FOLDS, len(rows)) if len(rows) > 1 else 0):
            progress(f"Leaving {kind} rows out", fold / FOLDS)
            seen = [row for index, row in enumerate(rows) if index % FOLDS != fold]
            for figure, ratios in _ratios(
                kind, rows[fold::FOLDS], adjust(calibration, seen)
            ).items():
                after[figure] += ratios
        for figure, ratios in before.items():
            held_out = _median_error(after[figure]) if after[figure] else None
            errors.append(FigureError(kind, figure, len(ratios), _median_error(ratios), held_out))
        calibration = adjusted
    if not errors:
        raise InputError("No row has a measured figure. Fill in a measured_ column.")
    return _with_provenance(calibration, start, tables), errors


def regression_warnings(errors: Sequence[FigureError]) -> list[str]:
    """Warns of each figure that calibrating made worse."""
    return [
        f"The error of {each.figure} rose on rows left out. Add rows, or check them."
        for each in errors
        if (each.after or 0) > each.before + _NOTICEABLE
    ]


def _median_error(ratios: Sequence[float]) -> float:
    return statistics.median(abs(ratio - 1) for ratio in ratios)


def _check_unit(row: Row, figure: str, ratio: float) -> None:
    if not 1 / _WRONG_UNIT < ratio < _WRONG_UNIT:
        raise InputError(
            f"{row.table.path}: measured_{figure} is about {1 / ratio:.2g} times the estimate. "
            "Check that it is in the unit that its name says."
        )


def _ratios(kind: str, rows: Sequence[Row], calibration: Calibration) -> dict[str, list[float]]:
    """Returns each estimate over its measurement, by figure."""
    ratios = defaultdict(list)
    for row, figures in predict_rows(kind, rows, calibration):
        if isinstance(figures, InputError):
            raise InputError(f"{row.location}: {figures}")
        for figure, value in figures.items():
            if figure != "oom" and value and (measured := row.number(f"measured_{figure}")):
                ratios[figure].append(value / measured)
    return ratios


def _with_provenance(
    calibration: Calibration, start: Calibration, tables: dict[str, list[Row]]
) -> Calibration:
    """Adds the rows' sources, and lists the new GPUs that have too few rows to count as known."""
    sources = dict(start.sources)
    for kind, rows in tables.items():
        sources[kind] = sorted({*sources.get(kind, []), *(r.text("source") or "own" for r in rows)})
    key_of = cache(lambda name: device_key(load_device(name)))
    timed_rows = tables.get("kernels", []) + tables.get("serving", [])
    counts = Counter(key_of(row.text("gpu")) for row in timed_rows)
    new = measured_devices(replace(calibration, barely_measured={})) - measured_devices(start)
    few = sorted(key for key in new if counts[key] < ROWS_TO_KNOW)
    barely = calibration.barely_measured | {ANY_KERNEL: few}
    return replace(calibration, sources=sources, barely_measured=barely)
