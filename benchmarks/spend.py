"""Scores plans, and calibrations on three runs, with each case's source left out of the fit.

    python benchmarks/accuracy.py ../shared serving-source   # makes each fold's calibration
    python benchmarks/spend.py ../shared                     # all runs; or name some

It rewrites two tables of docs/accuracy.md. Results are stored in build/held_out/.
"""

import argparse
import json
import math
import statistics
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from accuracy_page import NAMES, fill_page, table
from held_out import ROOFCAST, Row, Rows, load_scorer, serving_folds, write_rows

import roofcast

ROOT = Path(__file__).resolve().parents[1]
STORE = ROOT / "build" / "held_out"
# For each run of plans: the confidence, and how many runs of the deployment `calibrate` sees first.
PLANS = {"50": (50, 0), "75": (75, 0), "90": (90, 0), "calibrated": (90, 3)}
OWN_RUNS = 3
_LAYOUT = ("pp", "replicas", "attention_dp", "prefill_tp", "prefill_replicas", "draft_tokens")
_FIGURES = ("tpot_ms", "output_tokens_per_s", "ttft_ms")


def _decisions(shared: Path) -> Any:
    """Imports the `decisions.py` that comes with the measurements."""
    sys.path.insert(0, str(shared))
    return __import__("decisions")


def plan_spends(shared: Path, confidence: int, own_runs: int) -> list[float]:
    """Returns, for each case, the GPUs that its plan rents over those that were really needed."""
    decisions = _decisions(shared)
    tables = [decisions.read(shared / "measured" / f"{name}.csv") for name in ("field", "serving")]
    spends = []
    for sources, calibration in serving_folds(shared, STORE):
        rows = [row for rows in tables for row in rows if row["source"] in sources]
        options = ["--confidence", str(confidence), "--calibration", str(calibration)]
        options.append("--no-savings")
        for case, spend in decisions.spends(ROOFCAST, rows, [shared / "models"], own_runs, options):
            print(f"{case['source']:18} {case['id']:>5} {spend:6.2f}", flush=True)
            spends.append(spend)
    return spends


def _deployments(shared: Path) -> Iterator[tuple[Rows, Path]]:
    """Yields the field runs of each deployment that has enough, with its fold's calibration."""
    decisions = _decisions(shared)
    field = [r for r in decisions.read(shared / "measured/field.csv") if r["engine"] != "llama.cpp"]
    for sources, calibration in serving_folds(shared, STORE):
        rows = [row for row in field if row["source"] in sources]
        for runs in decisions.grouped(rows, (*decisions.DEPLOYMENT, *_LAYOUT)).values():
            if len(runs) > OWN_RUNS:
                yield runs, calibration


def _after_own_runs(shared: Path, runs: Rows, calibration: Path) -> list[tuple[Row, Row]]:
    """Calibrates on a light, a middling and a heavy load, and answers the other runs."""
    scorer = load_scorer(shared)
    by_load = sorted(runs, key=lambda row: float(row["concurrency"] or row["requests"] or 0))
    given = _decisions(shared).spread_over(by_load, OWN_RUNS)
    others = [row for row in runs if row not in given]
    with tempfile.TemporaryDirectory() as folder:
        own, asked, out = (Path(folder, name) for name in ("own.csv", "asked.csv", "own.json"))
        write_rows(own, [row | scorer.question(row, [shared / "models"]) for row in given])
        write_rows(asked, [scorer.question(row, [shared / "models"]) for row in others])
        try:
            roofcast.calibrate(own, out=out, calibration=calibration)
        except roofcast.InputError as error:
            print(f"{runs[0]['source']} {runs[0]['id']} is left out: {str(error)[:150]}")
            return []
        answers = roofcast.predict("serving", asked, calibration=out)
    return list(zip(others, answers, strict=True))


def _plans_table(results: dict[str, Any]) -> str:
    rows = []
    for name, (confidence, own_runs) in PLANS.items():
        spends = results[name]
        missed = statistics.fmean(spend < 0.9 for spend in spends)
        no_plan = statistics.fmean(map(math.isinf, spends))
        figures = f"{statistics.median(spends):.2f}", f"{missed:.0%}", f"{no_plan:.0%}"
        rows.append([confidence, own_runs or "none", len(spends), *figures])
    return table(["confidence", "own runs", "cases", "median spend", "missed", "no plan"], rows)


def _own_runs_table(shared: Path, pairs: list[tuple[Row, Row]]) -> str:
    scores = load_scorer(shared).score(*zip(*pairs, strict=True))
    rows = [
        [
            NAMES[figure],
            sum(group["rows"] for group in scores[figure]["groups"].values()),
            f"{scores[figure]['headline']:.1%}",
            *(f"{scores[figure][key]:.0%}" for key in ("p90", "inside", "width")),
        ]
        for figure in _FIGURES
    ]
    return table(["figure", "rows", "error", "p90", "inside", "width"], rows)


def main() -> None:
    names = (*PLANS, "own-runs")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("runs", nargs="*", help=", ".join(names))
    arguments = parser.parse_args()
    shared = arguments.shared.resolve()
    if unknown := set(arguments.runs) - set(names):
        parser.error(f"no run is named {min(unknown)}")
    paths = {name: STORE / f"spend-{name}.json" for name in names}
    for name in arguments.runs or names:
        if name in PLANS:
            found: list[Any] = plan_spends(shared, *PLANS[name])
        else:
            with ProcessPoolExecutor(2) as pool:
                each = pool.map(
                    partial(_after_own_runs, shared), *zip(*_deployments(shared), strict=True)
                )
                found = [pair for pairs in each for pair in pairs]
        paths[name].write_text(json.dumps(found))
    results = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    parts = {}
    if PLANS.keys() <= results.keys():
        parts["spend"] = lambda: _plans_table(results)
    if "own-runs" in results:
        parts["own runs"] = lambda: _own_runs_table(shared, results["own-runs"])
    fill_page(ROOT / "docs" / "accuracy.md", parts)


if __name__ == "__main__":
    main()
