"""Every constant afresh, from a folder of measurement tables."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...models.base.errors import InputError
from ...models.base.progress import Progress, no_progress, with_progress
from ...models.checkpoints.catalogue import load_model
from ...models.files import StrPath
from ...models.files.csv_tables import Row
from ...models.llm.architecture import Architecture
from ...models.records.calibration import Calibration
from ...models.records.measurements import read_folder
from ...models.records.results import Record, Result
from ..fits.corrections import fit_corrections, with_power_spread
from ..fits.footprint import fit_footprint
from ..fits.kernels import fit_kernels, read_timed_benchmarks
from ..fits.memory import fit_memory
from ..fits.overheads import fit_serving
from ..fits.spreads import fit_spreads
from ..fits.training import fit_training
from ..rows.observations import Observation, Stack, observe
from ..rows.replay import Replay
from ..rows.serving import ModelLoader, read_case

_FAR_MOVE = 0.35  # in the log of a run's time, beyond which its first replay no longer serves


@dataclass(frozen=True)
class Refit(Result):
    out: str
    rows: dict[str, int]
    left_out: list[str]
    skipped: list[str]  # rows that could not be replayed, each with its cause
    record: Record


def models_beside(folder: StrPath) -> ModelLoader:
    """Looks for `org/name` in `models/org--name`, inside the folder or beside it."""

    @cache
    def find(name: str) -> Architecture:
        for parent in (Path(folder), Path(folder).resolve().parent):
            if (own := parent / "models" / name.replace("/", "--")).is_dir():
                return load_model(own)
        return load_model(name)

    return find


def refit_folder(
    folder: StrPath, without: Sequence[str] = (), progress: Progress = no_progress
) -> tuple[Calibration, dict[str, int], list[str]]:
    """Kernels first, and frozen. Then whole runs."""
    progress("Fitting kernels", 0)
    tables = read_folder(folder, without)
    timed = read_timed_benchmarks(tables["kernels"])
    kernels = replace(
        fit_corrections(fit_kernels(timed), timed, progress),
        sources={
            kind: sorted({r.text("source") or kind for r in rows}) for kind, rows in tables.items()
        },
        left_out=list(without),
    )
    models = models_beside(folder)
    start = replace(kernels, footprint=fit_footprint(tables["vllm-startup"], models))
    rows = with_progress(tables["serving"] + tables["designs"], "Replaying runs", progress)
    runs = [replayed(row, models, start) for row in rows]
    calibration, skipped = fit_runs(start, runs, models, progress)
    calibration = fit_memory(calibration, tables["memory"], models)
    calibration = fit_training(calibration, tables["training"], models, progress)
    counts = {kind: len(rows) for kind, rows in tables.items()}
    return with_power_spread(calibration, timed), counts, skipped


class Replayed(NamedTuple):
    """What the replay of one row gave."""

    row: Row
    observations: list[Observation]
    follows_speed: bool = False  # requests arrive regardless, so speed decides the batches
    fault: str | None = None  # why it could not be replayed


def replayed(row: Row, models: ModelLoader, calibration: Calibration) -> Replayed:
    """Simulates a measured run, to count the steps that its figures are made of."""
    try:
        case = read_case(row, models)
        return Replayed(row, observe(row, Replay(case, calibration)), case.load == "rate")
    except InputError as error:
        return Replayed(row, [], fault=f"{row.table.path}, line {row.line}: {error}")


def fit_runs(
    start: Calibration,
    runs: Sequence[Replayed],
    models: ModelLoader,
    progress: Progress = no_progress,
) -> tuple[Calibration, list[str]]:
    """Solves for overheads, replays the runs whose steps those may change, and solves again.

    `runs` were replayed with `start`, which no serving run informs. Fits that leave different runs
    out can therefore share them.
    """
    guess = fit_serving(start, gathered(runs)[0])
    runs = [
        replayed(run.row, models, guess) if _is_stale(run, start, guess) else run
        for run in with_progress(runs, "Replaying runs again", progress)
    ]
    observations, skipped = gathered(runs)
    progress("Measuring intervals", 0)
    spreads = start.spreads | fit_spreads(start, observations)
    return replace(fit_serving(start, observations), spreads=spreads), skipped


def _is_stale(run: Replayed, before: Calibration, after: Calibration) -> bool:
    """Whether a run may take other steps under new constants. Most only take longer over them."""
    stepped = [each for each in run.observations if each.figure not in ("ttft", "power")]
    if run.follows_speed or not stepped:
        return run.follows_speed
    stack = Stack(stepped)
    moves = stack.errors(stack.constants(after)) - stack.errors(stack.constants(before))
    return bool(np.abs(moves).max() > _FAR_MOVE)


def gathered(runs: Iterable[Replayed]) -> tuple[list[Observation], list[str]]:
    """The observations of all the runs, and the faults of those that were skipped."""
    observations, skipped = [], []
    for run in runs:
        observations += run.observations
        if run.fault:
            skipped.append(run.fault)
    return observations, skipped
