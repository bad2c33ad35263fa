"""Scores `predict` on groups left out of the fit, through the installed command.

    python benchmarks/accuracy.py ../shared serving
    python benchmarks/accuracy.py ../shared memory --by source

The folder holds `score.py`, `measured/` and `models/`. Models with the same layer shapes are left
out together, in five folds. The folds' answers are pooled and scored once.
"""

import argparse
import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from roofcast.fitting.folds import deal
from roofcast.fitting.refit import models_beside

ROOFCAST = str(Path(sys.executable).with_name("roofcast"))
# The tables that each kind's answers depend on. Kernel rows have no model, and always stay in.
TABLES = {"serving": ("serving", "vllm-startup", "kernels"), "memory": ("memory",)}

Rows = list[dict[str, str]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("kind", choices=TABLES)
    parser.add_argument("--by", choices=("model", "source"), default="model")
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    shared, kind, column = arguments.shared.resolve(), arguments.kind, arguments.by
    spec = importlib.util.spec_from_file_location("score", shared / "score.py")
    assert spec and spec.loader
    scorer = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(scorer)

    paths = {name: next(shared.glob(f"measured/{name}.csv*")) for name in TABLES[kind]}
    tables = {name: scorer.read(path) for name, path in paths.items() if name != "kernels"}
    models = models_beside(shared / "measured")

    def group(row: dict[str, str]) -> Hashable:
        return models(row["model"]).shape if column == "model" else row.get(column)

    def answer(fold: set[Hashable]) -> tuple[Rows, Rows]:
        unseen = {name: [r for r in rows if group(r) in fold] for name, rows in tables.items()}
        with tempfile.TemporaryDirectory() as folder:
            for path in (*paths.values(), shared / "models"):
                Path(folder, path.name).symlink_to(path)
            calibration = str(Path(folder, "calibration.json"))
            refit = [ROOFCAST, "refit", folder, "--out", calibration]
            for name, rows in unseen.items():
                if values := sorted({row[column] for row in rows}):
                    refit += ["--without", f"{name}.{column}={','.join(values)}"]
            subprocess.run(refit, check=True, stdout=subprocess.DEVNULL)
            command = [ROOFCAST, "predict", kind, "CASES", "--calibration", calibration]
            return unseen[kind], scorer.predict(command, unseen[kind], [shared / "models"])

    with ThreadPoolExecutor(arguments.jobs) as pool:
        folds = list(pool.map(answer, deal(list(map(group, tables[kind])))))
    rows, answers = ([row for fold in folds for row in fold[side]] for side in (0, 1))
    scores = scorer.score(rows, answers)
    scorer.show(scores)
    print({name: f"{score['headline']:.2%}" for name, score in scores.items()})
    if kind == "memory":
        print(scorer.verdicts(rows, answers))


if __name__ == "__main__":
    main()
