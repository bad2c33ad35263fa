"""Moves a calibration towards a user's few measurements, as far as they insist."""

import hashlib
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ...models.base.errors import InputError
from ...models.base.progress import Progress, no_progress
from ...models.base.units import plural
from ...models.checkpoints.catalogue import load_model
from ...models.files.csv_tables import Row, column_key
from ...models.records.calibration import Calibration
from ...models.records.results import Configurable, Record
from ..fits.kernels import adjust_kernels, read_timed_benchmarks
from ..fits.memory import adjust_memory
from ..fits.training import adjust_training
from ..solvers.folds import FOLDS
from .calibrate_serving import Adjusted, Narrowing, Ratios, adjust_to_runs, check_unit
from .calibrate_traces import TracedPart, TraceFit
from .predict import predict_rows

_NOTICEABLE = 0.02  # a rise in the relative error that deserves a warning
_TELLING_FIGURES = 3  # no two serving runs agree in so many measured figures


@dataclass(frozen=True)
class FigureError:
    """The median relative error of one measured figure."""

    table: str
    figure: str
    rows: int
    before: float
    after: float | None  # from fits that left each row out, so None for a single row


@dataclass(frozen=True)
class Calibrated(Configurable):
    """Where `calibrate` wrote the calibration, and how much it helps."""

    out: str
    errors: list[FigureError]
    intervals: list[Narrowing]  # of serving runs and of traces
    warnings: list[str]
    record: Record
    traced: list[TracedPart] = field(default_factory=list)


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
    tables, warnings = _without_seen_rows(start, tables)
    has_seen_rows = bool(warnings)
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
    if not (errors or has_seen_rows):
        raise InputError(
            "No row has a measured figure that can be fitted. Fill in a measured_ column; at a "
            "given request rate, it must be a latency."
        )
    warnings += _regression_warnings(errors)
    return Calibrating(_with_provenance(calibration, start, tables), errors, intervals, warnings)


def traced_errors(fit: TraceFit) -> list[FigureError]:
    """Returns the error of the kernels' time in the steps of each phase of some traces."""
    return [
        FigureError(
            fit.table,
            f"{phase} kernels",
            len(before),
            _median_error(before),
            _median_error(after) if after else None,
        )
        for phase, (before, after) in fit.ratios.items()
        if before
    ]


def _fingerprint(kind: str, row: Row) -> str:
    """Hashes a row's cells, whatever its file and the order of its columns.

    A benchmark's figures alone identify it, since the scenario that describes it may have been
    saved again with other settings.
    """
    named = zip(row.table.columns, row.cells, strict=False)
    cells = {column_key(name): text.strip() for name, text in named if text.strip()}
    measured = {key: text for key, text in cells.items() if key.startswith("measured")}
    if kind == "serving" and len(measured) >= _TELLING_FIGURES:
        cells = measured
    return hashlib.sha256(repr((kind, sorted(cells.items()))).encode()).hexdigest()[:12]


def _without_seen_rows(
    start: Calibration, tables: dict[str, list[Row]]
) -> tuple[dict[str, list[Row]], list[str]]:
    """Drops the rows that `start` was made from, with a warning for each file that has any."""
    seen = set(start.seen_rows)
    fresh = defaultdict(list)
    skipped = Counter[str]()
    for kind, rows in tables.items():
        for row in rows:
            if _fingerprint(kind, row) in seen:
                skipped[str(row.table.path)] += 1
            else:
                fresh[kind].append(row)
    return dict(fresh), [
        f"{path}: skipped {plural(rows, 'row')} that the calibration {start.name} has already "
        "seen, so that nothing counts twice."
        for path, rows in skipped.items()
    ]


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
    """Adds the rows' sources and fingerprints."""
    sources = dict(start.sources)
    for kind, rows in tables.items():
        sources[kind] = sorted({*sources.get(kind, []), *(r.text("source") or "own" for r in rows)})
    seen = {_fingerprint(kind, row) for kind, rows in tables.items() for row in rows}
    return replace(calibration, sources=sources, seen_rows=sorted({*start.seen_rows, *seen}))
