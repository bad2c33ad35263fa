"""Whether three serving rows of a GPU that the fit never saw lower the error on its other rows.

    python benchmarks/three_rows.py ../shared

The serving rows of all five GPUs are left out of one fit.
"""

import random
import statistics
import sys
import tempfile
from pathlib import Path

from held_out import ROOFCAST, Rows, fit_serving_rows, load_scorer, write_rows

import roofcast

GPUS = ("a100-sxm-40gb", "gh200", "h20", "mi300x", "rtx-pro-6000-server")


def main(shared: Path, folder: Path) -> None:
    scorer, models = load_scorer(shared), [shared / "models"]
    rows = scorer.read(shared / "measured" / "serving.csv")
    seen = [row for row in rows if row["gpu"] not in GPUS]
    fit_serving_rows(shared, {"serving": seen}).save(before := folder / "before.json")

    def error(others: Rows, calibration: Path) -> float:
        command = [ROOFCAST, "predict", "serving", "CASES", "--calibration", str(calibration)]
        scores = scorer.score(others, scorer.predict(command, others, models))
        return statistics.fmean(score["headline"] for score in scores.values())

    for gpu in GPUS:
        own = [row for row in rows if row["gpu"] == gpu]
        random.Random(0).shuffle(own)
        write_rows(three := folder / "three.csv", [r | scorer.question(r, models) for r in own[:3]])
        roofcast.calibrate(three, out=(after := folder / "after.json"), calibration=before)
        print(f"{gpu:20} {error(own[3:], before):6.1%} before, {error(own[3:], after):6.1%} after")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]).resolve(), Path(scratch))
