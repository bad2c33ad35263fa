"""Moves a calibration towards a user's few measurements, as far as they insist."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...models.base.errors import InputError
from ...models.base.progress import Progress, no_progress
from ...models.checkpoints.catalogue import load_model
from ...models.files.csv_tables import Row
from ...models.records.calibration import Calibration
from ...models.records.results import Record, Result
from ..fits.kernels import adjust_kernels, read_timed_benchmarks
from ..fits.memory import adjust_memory
from ..fits.training import adjust_training
from ..solvers.folds import FOLDS
from .calibrate_serving import Adjusted, Narrowing, Ratios, adjust_to_runs, check_unit
from .predict import predict_rows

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
    intervals: list[Narrowing]  # of serving runs
    warnings: list[str]
    record: Record


# It also returns the broken rows that it left out, each with its ratio to what the others imply.
_Adjuster = Callable[[Calibration, Sequence[Row]], tuple[Calibration, list[tuple[Row, float]]]]


def _cross_validated(
    kind: str,
    adjust: _Adjuster,
    start: Calibration,
    base: Calibration,
    rows: Sequence[Row],
    progress: Progress,
) -> Adjusted:
    """Adjusts `base` to all the rows, and to all but each fold of them."""
    adjusted, broken = adjust(base, rows)
    warnings = {
        row.location: f"{row.location}: measures {ratio:.2g} times what the other runs imply, so "
        "it is left out. Look for a cold start, a busy machine or a wrong unit."
        for row, ratio in broken
    }
    rows = [row for row in rows if row.location not in warnings] or rows
    before = _ratios(kind, rows, start)
    for figure, ratios in before.items():
        check_unit(rows[0].table.path, figure, ratios)
    after: Ratios = defaultdict(list)
    for fold in range(min(FOLDS, len(rows)) if len(rows) > 1 else 0):
        progress(f"Leaving {kind} rows out", fold / FOLDS)
        seen = [row for index, row in enumerate(rows) if index % FOLDS != fold]
        for figure, ratios in _ratios(kind, rows[fold::FOLDS], adjust(base, seen)[0]).items():
            after[figure] += ratios
    return Adjusted(adjusted, before, after, warnings=list(warnings.values()))


# Kernels come first, since engines and frameworks are fitted on top of them.
_KINDS = ("kernels", "serving", "training", "memory")
_ADJUSTERS: dict[str, _Adjuster] = {
    "kernels": lambda start, rows: (adjust_kernels(start, read_timed_benchmarks(rows)), []),
    "training": lambda start, rows: adjust_training(start, rows, load_model),
    "memory": lambda start, rows: adjust_memory(start, rows, load_model),
}


class Calibrating(NamedTuple):
    """A calibration that has seen a user's tables, and what `Calibrated` says about it."""

    calibration: Calibration
    errors: list[FigureError]
    intervals: list[Narrowing]
    warnings: list[str]


def calibrate_on_tables(
    start: Calibration, tables: dict[str, list[Row]], progress: Progress = no_progress
) -> Calibrating:
    """Adjusts `start` to the rows of each kind of table, and cross-validates the gain."""
    calibration = start
    errors = []
    intervals: list[Narrowing] = []
    warnings: list[str] = []
    for kind in _KINDS:
        if not (rows := tables.get(kind)):
            continue
        if kind == "serving":
            adjusted = adjust_to_runs(start, calibration, rows, progress)
        else:
            adjusted = _cross_validated(kind, _ADJUSTERS[kind], start, calibration, rows, progress)
        for figure, ratios in adjusted.before.items():
            held_out = _median_error(after) if (after := adjusted.after.get(figure)) else None
            errors.append(FigureError(kind, figure, len(ratios), _median_error(ratios), held_out))
        calibration = adjusted.calibration
        intervals += adjusted.intervals
        warnings += adjusted.warnings
    if not errors:
        raise InputError(
            "No row has a measured figure that can be fitted. Fill in a measured_ column; at a "
            "given request rate, it must be a latency."
        )
    warnings += _regression_warnings(errors)
    return Calibrating(_with_provenance(calibration, start, tables), errors, intervals, warnings)


def _regression_warnings(errors: Sequence[FigureError]) -> list[str]:
    """Warns of each figure that calibrating made worse."""
    return [
        f"The error of {each.figure} rose on rows left out. Add rows, or check them."
        for each in errors
        if (each.after or 0) > each.before + _NOTICEABLE
    ]


def _median_error(ratios: Sequence[float]) -> float:
    return statistics.median(abs(ratio - 1) for ratio in ratios)


def _ratios(kind: str, rows: Sequence[Row], calibration: Calibration) -> Ratios:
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
    """Adds the rows' sources."""
    sources = dict(start.sources)
    for kind, rows in tables.items():
        sources[kind] = sorted({*sources.get(kind, []), *(r.text("source") or "own" for r in rows)})
    return replace(calibration, sources=sources)
