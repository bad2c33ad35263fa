"""Scores `predict` on groups left out of the fit, and rewrites the figures of docs/accuracy.md.

    python benchmarks/accuracy.py ../shared                  # all runs
    python benchmarks/accuracy.py ../shared serving-source   # one; the page keeps the others

The folder holds `score.py`, `measured/` and `models/`. Answers are stored in build/held_out/.
"""

import argparse
import json
from pathlib import Path

from accuracy_page import Run, write_page
from held_out import held_out, load_scorer, plain_roofline

ROOT = Path(__file__).resolve().parents[1]
RUNS = (
    "serving-source",
    "serving-model",
    "serving-roofline",
    "kernels-shape",
    "kernels-gpu",
    "kernels-roofline",
    "layers-shape",
    "layers-gpu",
    "memory-source",
    "training-source",
    "training-calculon",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("runs", nargs="*", help=", ".join(RUNS))
    parser.add_argument("--stored", action="store_true", help="run only the folds not stored")
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    shared, store = arguments.shared.resolve(), ROOT / "build" / "held_out"
    if unknown := set(arguments.runs) - set(RUNS):
        parser.error(f"no run is named {min(unknown)}")
    store.mkdir(parents=True, exist_ok=True)
    runs = {}
    for name in RUNS:
        path, (kind, by) = store / f"{name}.json", name.split("-")
        if name in (arguments.runs or RUNS) and not (arguments.stored and path.exists()):
            for fold in () if arguments.stored else store.glob(f"{name}.fold*"):
                fold.unlink()
            if by == "roofline":
                answered = {kind: plain_roofline(shared, kind)}
            else:
                answered = held_out(shared, kind, by, arguments.jobs, store)
            path.write_text(json.dumps(answered))
        if path.exists():
            runs |= {
                f"{table}-{by}": Run(*own) for table, own in json.loads(path.read_text()).items()
            }
    write_page(ROOT / "docs" / "accuracy.md", runs, load_scorer(shared))


if __name__ == "__main__":
    main()
