"""Predicting measured runs, and fitting to them."""

import os
from collections.abc import Sequence
from pathlib import Path

from roofcast.fitting.commands.calibrate import Calibrated, calibrate_on_tables, regression_warnings
from roofcast.fitting.commands.predict import Answer, predict_table
from roofcast.fitting.commands.refit import Refit, refit_folder
from roofcast.models.base.errors import InputError
from roofcast.models.files import StrPath, check_writable
from roofcast.models.records.calibration import load_calibration
from roofcast.models.records.measurements import misspelt_columns
from roofcast.models.records.results import make_record
from roofcast.models.scenarios.options import parse_options
from roofcast.profilers.logs.importers import import_measurements
from roofcast.reports.progress import progress_bar


def predict(kind: str, cases: StrPath, *, calibration: StrPath | None = None) -> list[Answer]:
    """A row of figures and 90% intervals for each row of the CSV table `cases`.

    A row that cannot be answered has its cause in `error`. A misspelt column gives a warning.
    """
    with progress_bar() as progress:
        return predict_table(kind, cases, load_calibration(calibration), progress)


def calibrate(
    files: StrPath | Sequence[StrPath],
    *,
    out: StrPath,
    calibration: StrPath | None = None,
    model: StrPath | None = None,
    gpu: StrPath | None = None,
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    engine: str | None = None,
    engine_version: str | None = None,
    weight_dtype: str | None = None,
    kv_dtype: str | None = None,
    max_num_seqs: int | None = None,
    max_batched_tokens: int | str | None = None,
    op: str | None = None,
) -> Calibrated:
    """Move the constants that these measurements inform, and write all of them to `out`.

    It starts from `calibration`, or the shipped one. Three rows are enough. A file is a
    measurement table, or a tool's output, whose conditions the arguments from `model` on give.
    """
    conditions = parse_options(locals() | dict.fromkeys(("files", "out", "calibration")))
    check_writable(out)
    paths = [files] if isinstance(files, str | os.PathLike) else list(files)
    if any(Path(path).resolve() == Path(out).resolve() for path in paths):
        raise InputError(f"--out {out} is one of the measurement tables. Name another file.")
    tables, notes = import_measurements(paths, conditions)
    with progress_bar() as progress:
        fitted, errors = calibrate_on_tables(load_calibration(calibration), tables, progress)
    notes += misspelt_columns(row for rows in tables.values() for row in rows)
    fitted.save(out)
    return Calibrated(
        str(out), errors, notes + regression_warnings(errors), make_record(load_calibration(out))
    )


def refit(folder: StrPath, *, out: StrPath, without: str | Sequence[str] = ()) -> Refit:
    """Fit every constant afresh on a folder of measurement tables, and write them to `out`.

    Each of `without`, like "serving.gpu=l4,a10g", leaves the matching rows out.
    """
    check_writable(out)
    rules = [without] if isinstance(without, str) else list(without)
    with progress_bar() as progress:
        calibration, rows, skipped = refit_folder(folder, rules, progress)
    calibration.save(out)
    return Refit(str(out), rows, rules, skipped, make_record(load_calibration(out)))
