"""Fits every constant afresh, from a folder of measurement tables."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from ...models.base.progress import Progress, no_progress, with_progress
from ...models.checkpoints.catalogue import load_model
from ...models.files import StrPath
from ...models.llm.architecture import Architecture
from ...models.records.calibration import Calibration
from ...models.records.measurements import SERVING_TABLES, read_folder
from ...models.records.results import Record, Result
from ..fits.corrections import fit_corrections
from ..fits.footprint import fit_footprint
from ..fits.kernels import fit_kernels, read_timed_benchmarks
from ..fits.kernels_error import with_power_noise
from ..fits.memory import fit_memory
from ..fits.overheads import fit_serving, with_checked_intervals
from ..fits.training import fit_training
from ..rows.observations import ObservationArrays, ObservedRun, observations_of, observe
from ..rows.typed import ModelLoader

_FAR_MOVE = 0.35  # in the log of a run's time; beyond it, the run is replayed again


@dataclass(frozen=True)
class Refit(Result):
    """What `refit` read, and where it wrote the calibration."""

    out: str
    rows: dict[str, int]  # by table, the skipped ones included
    left_out: list[str]  # the rules of `--without`
    skipped: list[str]  # the serving rows that could not be replayed, each with its cause
    record: Record


def models_beside(folder: StrPath) -> ModelLoader:
    """Returns a loader that looks for `org/name` in `models/org--name`, in or beside the folder."""

    @cache
    def find(name: str) -> Architecture:
        for parent in (Path(folder), Path(folder).resolve().parent):
            if (config := parent / "models" / name.replace("/", "--")).is_dir():
                return load_model(config)
        return load_model(name)

    return find


def refit_folder(
    folder: StrPath, without: Sequence[str] = (), progress: Progress = no_progress
) -> tuple[Calibration, dict[str, int], list[str]]:
    """Fits kernels first, and then whole runs on top of them.

    Returns the calibration, and the `rows` and `skipped` of a `Refit`.
    """
    progress("Fitting kernels", 0)
    tables = read_folder(folder, without)
    models = models_beside(folder)
    timed = read_timed_benchmarks(tables["kernels"], models)
    start = replace(
        fit_corrections(fit_kernels(timed), timed, progress),
        footprint=fit_footprint(tables["vllm-startup"], models),
        sources={
            kind: sorted({r.text("source") or kind for r in rows}) for kind, rows in tables.items()
        },
        left_out=list(without),
    )
    serving = [row for kind in SERVING_TABLES for row in tables[kind]]
    runs = [
        observe(row, models, start) for row in with_progress(serving, "Replaying runs", progress)
    ]
    calibration, skipped = fit_runs(start, runs, models, progress)
    calibration = fit_memory(calibration, tables["memory"], models)
    calibration = fit_training(calibration, tables["training"], models, progress)
    counts = {kind: len(rows) for kind, rows in tables.items()}
    return with_power_noise(calibration, timed), counts, skipped


def fit_runs(
    start: Calibration,
    runs: Sequence[ObservedRun],
    models: ModelLoader,
    progress: Progress = no_progress,
) -> tuple[Calibration, list[str]]:
    """Solves for overheads, replays the runs whose steps those may change, and solves again.

    `runs` were replayed with `start`, which no serving run informs. Fits that leave different runs
    out can therefore share them. Returns the calibration, and the faults of the refused rows.
    """
    guess = fit_serving(start, observations_of(runs))
    runs = [
        observe(run.row, models, guess) if _is_stale(run, start, guess) else run
        for run in with_progress(runs, "Replaying runs again", progress)
    ]
    observations = observations_of(runs)
    progress("Measuring intervals", 0)
    calibration = with_checked_intervals(fit_serving(start, observations), start, observations)
    return calibration, [run.fault for run in runs if run.fault]


def _is_stale(run: ObservedRun, before: Calibration, after: Calibration) -> bool:
    """Says whether a run may take other steps under new constants. Most only take longer."""
    stepped = [each for each in run.observations if each.figure not in ("ttft", "power")]
    if run.is_open_loop or not stepped:
        return run.is_open_loop
    arrays = ObservationArrays(stepped)
    return bool(np.abs(arrays.errors_with(after) - arrays.errors_with(before)).max() > _FAR_MOVE)
