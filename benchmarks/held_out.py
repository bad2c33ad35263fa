"""Answers to measured rows, each from a fit that left the row's whole group out."""

import csv
import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

from roofcast.fitting.folds import deal
from roofcast.fitting.refit import models_beside

ROOFCAST = str(Path(sys.executable).with_name("roofcast"))
# The tables that each kind's answers depend on. Kernel rows have no model, and stay in for serving.
_TABLES = {
    "kernels": ("kernels",),
    "serving": ("serving", "vllm-startup"),
    "memory": ("memory",),
}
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
    if by == "shape":  # on every GPU and in every type at once
        return lambda row: tuple(
            value for key, value in row.items() if key not in _NOT_SHAPE and "measured" not in key
        )
    return lambda row: row.get(by)


def _write(path: Path, rows: Rows) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def held_out(shared: Path, kind: str, by: str, jobs: int) -> tuple[Rows, Rows]:
    """The rows and their answers, through the installed command. Each GPU is a fold of its own."""
    scorer, group = load_scorer(shared), _grouping(shared, by)
    tables = {n: scorer.read(next(shared.glob(f"measured/{n}.csv*"))) for n in _TABLES[kind]}
    kept = [shared / "models", *shared.glob("measured/kernels.csv*" if kind == "serving" else "-")]

    def answer(fold: set[Hashable]) -> tuple[Rows, Rows]:
        with tempfile.TemporaryDirectory() as folder:
            for path in kept:
                Path(folder, path.name).symlink_to(path)
            for name, rows in tables.items():
                if seen := [row for row in rows if group(row) not in fold]:
                    _write(Path(folder, f"{name}.csv"), seen)
            calibration = str(Path(folder, "calibration.json"))
            refit = [ROOFCAST, "refit", folder, "--out", calibration]
            subprocess.run(refit, check=True, stdout=subprocess.DEVNULL)
            unseen = [row for row in tables[kind] if group(row) in fold]
            command = [ROOFCAST, "predict", kind, "CASES", "--calibration", calibration]
            return unseen, scorer.predict(command, unseen, [shared / "models"])

    keys = list(map(group, tables[kind]))
    folds = [{key} for key in dict.fromkeys(keys)] if by == "gpu" else deal(keys)
    with ThreadPoolExecutor(jobs) as pool:
        answered = list(pool.map(answer, folds))
    return [r for rows, _ in answered for r in rows], [a for _, some in answered for a in some]
