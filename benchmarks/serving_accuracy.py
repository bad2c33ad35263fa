"""Scores `predict serving` on models left out of the fit, through the installed command.

    python benchmarks/serving_accuracy.py ../shared

The folder holds `score.py`, `measured/` and `models/`. Models with the same layer shapes are left
out together, in five folds. The folds' answers are pooled and scored once.
"""

import argparse
import importlib.util
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from roofcast.fitting.refit import models_beside
from roofcast.fitting.spreads import deal

ROOFCAST = str(Path(sys.executable).with_name("roofcast"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    shared, measured = arguments.shared.resolve(), arguments.shared / "measured"
    spec = importlib.util.spec_from_file_location("score", shared / "score.py")
    assert spec and spec.loader
    scorer = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(scorer)

    tables = {name: scorer.read(measured / f"{name}.csv") for name in ("serving", "vllm-startup")}
    models = models_beside(measured)

    def answer(fold: set[object]) -> tuple[list[dict[str, str]], list[dict[str, str]]]:
        unseen = {
            name: [row for row in rows if models(row["model"]).shape in fold]
            for name, rows in tables.items()
        }
        with tempfile.TemporaryDirectory() as folder:
            calibration = str(Path(folder, "calibration.json"))
            refit = [ROOFCAST, "refit", str(measured), "--out", calibration]
            for name, rows in unseen.items():
                if names := sorted({row["model"] for row in rows}):
                    refit += ["--without", f"{name}.model={','.join(names)}"]
            subprocess.run(refit, check=True, stdout=subprocess.DEVNULL)
            command = [ROOFCAST, "predict", "serving", "CASES", "--calibration", calibration]
            return unseen["serving"], scorer.predict(
                command, unseen["serving"], [shared / "models"]
            )

    folds = deal([models(row["model"]).shape for row in tables["serving"]])
    with ThreadPoolExecutor(arguments.jobs) as pool:
        rows, answers = zip(*pool.map(answer, folds), strict=True)
    scorer.show(
        scorer.score([r for fold in rows for r in fold], [a for fold in answers for a in fold])
    )


if __name__ == "__main__":
    main()
