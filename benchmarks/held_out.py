"""Answers to measured rows, each from a fit that left the row's whole group out."""

import csv
import importlib.util
import json
import re
import sys
import tempfile
from collections.abc import Callable, Hashable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from multiprocessing import get_context
from pathlib import Path
from types import ModuleType

from replays import replay_errors

from roofcast.fitting.commands.refit import (
    Replayed,
    fit_runs,
    models_beside,
    refit_folder,
    replayed,
)
from roofcast.fitting.fits.footprint import fit_footprint
from roofcast.fitting.fits.kernels import fit_kernels, read_timed_benchmarks
from roofcast.fitting.fits.training import fit_training
from roofcast.fitting.solvers.folds import assign_folds
from roofcast.models.hardware.devices import catalogue
from roofcast.models.records.calibration import (
    POOLED,
    Calibration,
    EngineOverheads,
    KernelConstants,
    load_calibration,
)
from roofcast.models.records.measurements import read_folder

ROOFCAST = str(Path(sys.executable).with_name("roofcast"))
_REPLAYS = "replay/runs"
_SAME_AUTHORS = re.compile(r"^(dstack|llmq|ms-swift|inferencex)-.*")
_NOT_SHAPE = ("id", "source", "gpu", "library", "library_version", "dtype", "kv_dtype")

Row = dict[str, str]
Rows = list[Row]


def load_scorer(shared: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("score", shared / "score.py")
    assert spec and spec.loader
    scorer = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(scorer)
    return scorer


def _grouping(shared: Path, by: str) -> Callable[[Row], Hashable]:
    models = models_beside(shared / "measured")
    if by == "model":
        return lambda row: models(row["model"]).shape
    if by == "calculon":  # the runs that it validates on are Megatron's without data parallelism
        return lambda row: (row["source"], row["dp"]) == ("megatron", "1")
    if by == "shape":  # on every GPU and in every type at once
        return lambda row: tuple(
            value for key, value in row.items() if key not in _NOT_SHAPE and "measured" not in key
        )
    if by == "source":
        return lambda row: _SAME_AUTHORS.sub(r"\1", row["source"])
    return lambda row: row.get(by)


def write_rows(path: Path, rows: Rows) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


@cache
def _start(shared: Path) -> Calibration:
    """What stays in when runs are left out: kernel constants, and the footprint of start-up logs.

    It lacks the trees, which neither serving nor training uses.
    """
    tables, models = read_folder(shared / "measured"), models_beside(shared / "measured")
    kernels = fit_kernels(read_timed_benchmarks(tables["kernels"]))
    return replace(kernels, footprint=fit_footprint(tables["vllm-startup"], models))


@cache
def _first_replays(shared: Path, table: str) -> dict[str | None, Replayed]:
    """By the row's id. No run informs `_start`, so every fold can use the same ones."""
    rows, models = read_folder(shared / "measured")[table], models_beside(shared / "measured")
    return {row.text("id"): replayed(row, models, _start(shared)) for row in rows}


def fit_serving_rows(shared: Path, seen: dict[str, Rows]) -> Calibration:
    """As `refit` does with these rows of the serving and the designs table."""
    runs = [_first_replays(shared, name)[row["id"]] for name, rows in seen.items() for row in rows]
    return fit_runs(_start(shared), runs, models_beside(shared / "measured"))[0]


def _answer(
    shared: Path, kind: str, seen: dict[str, Rows], unseen: dict[str, Rows]
) -> dict[str, Rows]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "models").symlink_to(shared / "models")
        write_rows(Path(folder, f"{kind}.csv"), seen[kind])
        if kind == "serving":
            calibration = fit_serving_rows(shared, {n: seen[n] for n in seen if n != _REPLAYS})
        elif kind == "training":
            rows = read_folder(folder)[kind]
            calibration = fit_training(_start(shared), rows, models_beside(folder))
        else:
            calibration = refit_folder(folder)[0]
        calibration.save(path := Path(folder, "calibration.json"))
        command = [ROOFCAST, "predict", kind, "CASES", "--calibration", str(path)]
        return {
            name: [replay_errors(shared, row["id"], path) for row in rows]
            if name == _REPLAYS
            else load_scorer(shared).predict(command, rows, [shared / "models"])
            for name, rows in unseen.items()
            if rows
        }


def _stored_answer(
    shared: Path, kind: str, seen: dict[str, Rows], unseen: dict[str, Rows], path: Path
) -> dict[str, Rows]:
    if not path.exists():
        path.write_text(json.dumps(_answer(shared, kind, seen, unseen)))
    answers: dict[str, Rows] = json.loads(path.read_text())
    return answers


def held_out(
    shared: Path, kind: str, by: str, jobs: int, store: Path
) -> dict[str, tuple[Rows, Rows]]:
    """For each scored table its rows, and the installed command's answers.

    Designs share their sources' machines under other names, so they are only in the fits that
    leave models out. A fold found in `store` is not run again.
    """
    scorer, group = load_scorer(shared), _grouping(shared, by)
    scored = [kind, *("designs", _REPLAYS) * ((kind, by) == ("serving", "model"))]
    tables = {name: scorer.read(next(shared.glob(f"measured/{name}.csv*"))) for name in scored}
    keys = [group(row) for name in scored for row in tables[name]]
    folds = [{True}] if by == "calculon" else assign_folds(keys)
    seen = [
        {n: [r for r in rows if group(r) not in f] for n, rows in tables.items()} for f in folds
    ]
    unseen = [{n: [r for r in tables[n] if group(r) in f] for n in scored} for f in folds]
    paths = [store / f"{kind}-{by}.fold{index}.json" for index in range(len(folds))]
    if kind == "serving" and not all(path.exists() for path in paths):
        for name in set(scored) - {_REPLAYS}:  # before the workers fork, so that they inherit them
            _first_replays(shared, name)
    with ProcessPoolExecutor(jobs, get_context("fork")) as pool:
        answers = list(pool.map(partial(_stored_answer, shared, kind), seen, unseen, paths))

    def pooled(folds: list[dict[str, Rows]], name: str) -> Rows:
        return [*chain(*(fold.get(name, []) for fold in folds))]

    return {n.partition("/")[0]: (pooled(unseen, n), pooled(answers, n)) for n in scored}


def plain_roofline(shared: Path, kind: str) -> tuple[Rows, Rows]:
    """The baseline: datasheet peaks, with no time for launches or the host, and nothing fitted."""
    scorer, instant_s = load_scorer(shared), 1e-12
    ideal = KernelConstants(instant_s, 1, 1, 1, instant_s, overlap=50, cache=1)._asdict()
    host = {name: instant_s if name.endswith("_s") else 1 for name in EngineOverheads._fields}
    names = [name for name in load_calibration().kernels if " in " not in name]
    kernels = {name: dict.fromkeys(catalogue(), ideal) for name in names}
    rows = scorer.read(next(shared.glob(f"measured/{kind}.csv*")))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "roofline.json")
        Calibration(kernels=kernels, overheads={POOLED: {POOLED: host}}).save(path)
        command = [ROOFCAST, "predict", kind, "CASES", "--calibration", str(path)]
        return rows, scorer.predict(command, rows, [shared / "models"])
