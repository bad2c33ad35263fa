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
from itertools import chain, zip_longest
from multiprocessing import get_context
from pathlib import Path
from types import ModuleType

from replays import replay_errors

from roofcast.fitting.commands.refit import fit_runs, models_beside, refit_folder
from roofcast.fitting.fits.corrections import fit_corrections
from roofcast.fitting.fits.footprint import fit_footprint
from roofcast.fitting.fits.kernels import fit_kernels, read_timed_benchmarks
from roofcast.fitting.fits.training import fit_training
from roofcast.fitting.rows.observations import ObservedRun, observe
from roofcast.fitting.rows.typed import ModelLoader
from roofcast.fitting.solvers.folds import assign_folds
from roofcast.models.files.csv_tables import Row as TableRow
from roofcast.models.hardware.devices import catalogue
from roofcast.models.records.calibration import (
    POOLED,
    Calibration,
    EngineOverheads,
    KernelConstants,
    load_calibration,
)
from roofcast.models.records.measurements import SERVING_TABLES, read_cases, read_folder

ROOFCAST = str(Path(sys.executable).with_name("roofcast"))
_REPLAYS = "replay/runs"
_WITHOUT_TREES = "physics"  # the rows of `layers` again, answered as in the step of a model
_SAME_AUTHORS = re.compile(
    r"^(dstack|llmq|ms-swift|inferencex|aiconfigurator|blis)-.*|^(llamacpp)-(spark|m2-ultra)$"
)
_MORE_TABLES = ("designs", _REPLAYS, "field")  # that a serving run scores beside `serving`
_NOT_SHAPE = ("id", "source", "gpu", "library", "library_version", "dtype", "kv_dtype")

Row = dict[str, str]
Rows = list[Row]


def load_scorer(shared: Path) -> ModuleType:
    """Imports the `score.py` that comes with the measurements."""
    spec = importlib.util.spec_from_file_location("score", shared / "score.py")
    assert spec and spec.loader
    scorer = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(scorer)
    return scorer


def _grouping(shared: Path, by: str) -> Callable[[Row], Hashable]:
    """Returns the function that gives each row's group. A group is left out whole."""
    if by == "calculon":  # the runs that it validates on are Megatron's without data parallelism
        return lambda row: (row["source"], row["dp"]) == ("megatron", "1")
    if by == "shape":  # on every GPU and in every type at once
        return lambda row: tuple(
            value for key, value in row.items() if key not in _NOT_SHAPE and "measured" not in key
        )
    if by == "model":  # Models with the same layer shapes count as one.
        return lambda row: _models(shared)(row["model"]).shape
    if by == "source":
        return lambda row: _SAME_AUTHORS.sub(r"\1\2", row["source"])
    return lambda row: row.get(by)


def _folds(tables: dict[str, Rows], group: Callable[[Row], Hashable]) -> list[set[Hashable]]:
    """Deals each table's new groups apart, so that every fold has some of each table."""
    folds: list[set[Hashable]] = []
    for turn, rows in enumerate(tables.values()):
        dealt = set().union(*folds)
        new = assign_folds(key for key in map(group, rows) if key not in dealt)
        pairs = zip_longest(folds, new[::-1] if turn else new, fillvalue=set())
        folds = [first | second for first, second in pairs]
    return folds


def write_rows(path: Path, rows: Rows) -> None:
    """Writes rows as a CSV table."""
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


@cache
def _tables(shared: Path) -> dict[str, list[TableRow]]:
    return read_folder(shared / "measured")


@cache
def _models(shared: Path) -> ModelLoader:
    return models_beside(shared / "measured")


@cache
def _start(shared: Path) -> Calibration:
    """Fits what stays in when runs are left out: kernel constants, and the engine's footprint.

    It lacks the trees, which neither serving nor training uses.
    """
    tables = _tables(shared)
    models = models_beside(shared / "measured")
    kernels = fit_kernels(read_timed_benchmarks(tables["kernels"], models))
    return replace(kernels, footprint=fit_footprint(tables["vllm-startup"], models))


# The first replay of each row, by table and id. No run informs `_start`, so all folds share these.
_first_replays: dict[tuple[str, str | None], ObservedRun] = {}


def _replay(shared: Path, table: str, index: int) -> ObservedRun:
    run = observe(_tables(shared)[table][index], _models(shared), _start(shared))
    return run._replace(row=None)  # a row holds its whole table, which is slow to send back


def _replay_all(shared: Path, jobs: int) -> None:
    _start(shared)
    with ProcessPoolExecutor(jobs, get_context("fork")) as pool:
        for table in SERVING_TABLES:
            rows = _tables(shared)[table]
            runs = pool.map(partial(_replay, shared, table), range(len(rows)), chunksize=8)
            for row, run in zip(rows, runs, strict=True):
                _first_replays[table, row.text("id")] = run._replace(row=row)


def _fit_serving_rows(shared: Path, seen: dict[str, Rows]) -> Calibration:
    """Fits as `refit` would on these rows of each serving table."""
    runs = [_first_replays[name, row["id"]] for name, rows in seen.items() for row in rows]
    return fit_runs(_start(shared), runs, _models(shared))[0]


@cache
def _other_kernels(shared: Path) -> Calibration:
    """Fits `kernels.csv` alone, whose GEMMs are part of a whole layer."""
    rows = read_cases(next(shared.glob("measured/kernels.csv*")), "kernels")
    return fit_kernels(read_timed_benchmarks(rows))


def _fit_layers(shared: Path, rows: list[TableRow]) -> Calibration:
    """Fits these rows on top of the other kernels. A GPU that they lack is left out of both."""
    gpus = {row.text("gpu") for row in rows}
    others = {
        entry: seen
        for entry, by_gpu in _other_kernels(shared).kernels.items()
        if (seen := {gpu: constants for gpu, constants in by_gpu.items() if gpu in gpus})
    }
    timed = read_timed_benchmarks(rows, _models(shared))
    return fit_corrections(fit_kernels(timed, Calibration(kernels=others)), timed)


def _answer(
    shared: Path, kind: str, seen: dict[str, Rows], unseen: dict[str, Rows], path: Path
) -> dict[str, Rows]:
    """Fits on `seen`, saves that calibration at `path`, and answers `unseen` with it."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "models").symlink_to(shared / "models")
        write_rows(Path(folder, f"{kind}.csv"), seen[kind])
        if kind == "serving":
            calibration = _fit_serving_rows(shared, {n: seen[n] for n in seen if n != _REPLAYS})
        elif kind == "training":
            rows = read_folder(folder)[kind]
            calibration = fit_training(_start(shared), rows, models_beside(folder))
        elif kind == "layers":
            calibration = _fit_layers(shared, read_folder(folder)["kernels"])
        else:
            calibration = refit_folder(folder)[0]
        calibration.save(path)
        table = "kernels" if kind == "layers" else kind

        def answers(name: str, rows: Rows) -> Rows:
            if name == _REPLAYS:
                return [replay_errors(shared, row["id"], path) for row in rows]
            used = path
            if name == _WITHOUT_TREES:
                replace(calibration, corrections={}).save(used := Path(folder, "plain.json"))
            command = [ROOFCAST, "predict", table, "CASES", "--calibration", str(used)]
            return load_scorer(shared).predict(command, rows, [shared / "models"])

        return {name: answers(name, rows) for name, rows in unseen.items() if rows}


def _stored_answer(
    shared: Path, kind: str, seen: dict[str, Rows], unseen: dict[str, Rows], path: Path
) -> dict[str, Rows]:
    if not path.exists():
        calibration = path.with_suffix(".calibration.json")
        path.write_text(json.dumps(_answer(shared, kind, seen, unseen, calibration)))
    answers: dict[str, Rows] = json.loads(path.read_text())
    return answers


def held_out(
    shared: Path, kind: str, by: str, jobs: int, store: Path
) -> dict[str, tuple[Rows, Rows]]:
    """Returns each scored table's rows, and the installed command's answers to them.

    All the tables share their folds. A fold found in `store` is not run again.
    """
    scorer = load_scorer(shared)
    group = _grouping(shared, by)
    scored = [kind, *(_MORE_TABLES if kind == "serving" else ())]
    tables = {name: scorer.read(next(shared.glob(f"measured/{name}*.csv*"))) for name in scored}
    asked = tables | ({_WITHOUT_TREES: tables[kind]} if kind == "layers" else {})
    if by == "model":  # Only llama.cpp's field runs are scored. Their models leave every table.
        asked = {"field": [row for row in tables["field"] if row["engine"] == "llama.cpp"]}
    folds = [{True}] if by == "calculon" else _folds(asked, group)
    seen = [
        {n: [r for r in rows if group(r) not in f] for n, rows in tables.items()} for f in folds
    ]
    unseen = [{n: [r for r in asked[n] if group(r) in f] for n in asked} for f in folds]
    paths = [store / f"{kind}-{by}.fold{index}.json" for index in range(len(folds))]
    if kind == "serving" and not all(path.exists() for path in paths):
        _replay_all(shared, jobs)  # before the workers fork, so that they inherit the replays
    if kind == "layers":
        _other_kernels(shared)
    with ProcessPoolExecutor(jobs, get_context("fork")) as pool:
        answers = list(pool.map(partial(_stored_answer, shared, kind), seen, unseen, paths))

    def pooled(folds: list[dict[str, Rows]], name: str) -> Rows:
        return [*chain(*(fold.get(name, []) for fold in folds))]

    return {n.partition("/")[0]: (pooled(unseen, n), pooled(answers, n)) for n in asked}


def source_folds(shared: Path, kind: str) -> list[list[str]]:
    """Returns the sources that each fold of `serving-source` or `training-source` leaves out."""
    scorer = load_scorer(shared)
    group = _grouping(shared, "source")
    names = (kind, *(_MORE_TABLES if kind == "serving" else ()))
    tables = {name: scorer.read(shared / "measured" / f"{name}.csv") for name in names}
    return [
        sorted({row["source"] for row in chain(*tables.values()) if group(row) in fold})
        for fold in _folds(tables, group)
    ]


def serving_folds(shared: Path, store: Path) -> list[tuple[list[str], Path]]:
    """Returns the sources of each fold of `serving-source`, and the calibration without them."""
    return [
        (sources, store / f"serving-source.fold{index}.calibration.json")
        for index, sources in enumerate(source_folds(shared, "serving"))
    ]


def plain_roofline(shared: Path, kind: str) -> tuple[Rows, Rows]:
    """Answers with datasheet peaks, no time for launches or the host, and nothing fitted."""
    scorer = load_scorer(shared)
    instant_s = 1e-12
    ideal = KernelConstants(instant_s, 1, 1, 1, instant_s, overlap=50, cache=1)._asdict()
    host = {name: instant_s if name.endswith("_s") else 1 for name in EngineOverheads._fields}
    names = [name for name in load_calibration().kernels if " in " not in name]
    kernels = {name: dict.fromkeys(catalogue(), ideal) for name in names}
    rows = scorer.read(next(shared.glob(f"measured/{kind}.csv*")))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "roofline.json")
        errors = load_calibration().errors  # A file needs them, and no median depends on them.
        Calibration(kernels=kernels, overheads={POOLED: {POOLED: host}}, errors=errors).save(path)
        command = [ROOFCAST, "predict", kind, "CASES", "--calibration", str(path)]
        return rows, scorer.predict(command, rows, [shared / "models"])
