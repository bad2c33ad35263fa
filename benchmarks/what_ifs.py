"""Profiles models on this CPU, predicts what-ifs with `inspect`, and then runs them for real.

python benchmarks/what_ifs.py FOLDER [MODEL ...]

It needs Linux, torch, Transformers and a C++ compiler, and takes about ten minutes on one thread.
Traces and times are kept in FOLDER, and a second run only predicts again. The precision is tried if
FOLDER holds `cpu.toml`, from `roofcast profile --device cpu --out FOLDER/cpu.csv`.
"""

import json
import multiprocessing
import sys
from pathlib import Path
from statistics import median
from typing import Any

import pandas as pd

import roofcast

COLUMNS = ["set", "model", "mode", "what-if"]


def scored(run: dict[str, Any], folder: Path) -> dict[str, Any] | None:
    """Compare one what-if's measured time with the median of those predicted from the traces.

    The first trace is of a fresh process, whose heap has not yet held the larger batch.
    """
    options = run["options"]
    if "to_dtype" in options:
        if not (folder / "cpu.toml").exists():
            return None
        options = options | {"gpu": folder / "cpu.toml"}
    found: list[Any] = [roofcast.inspect(folder / each, **options) for each in run["traces"]]
    span_us, low_us, high_us = (
        median(getattr(each.replay, key) for each in found)
        for key in ("span_us", "span_us_low", "span_us_high")
    )
    speedup = run["before_us"] / run["after_us"]
    return {key: run[key] for key in COLUMNS} | {
        "measured ms": run["after_us"] / 1000,
        "speed-up": speedup,
        "time error": span_us / run["after_us"] - 1,
        "from the first": found[0].replay.span_us / run["after_us"] - 1,
        "speed-up error": median(each.speedup for each in found) / speedup - 1,
        "inside": low_us <= run["after_us"] <= high_us,
    }


def summary(rows: pd.DataFrame) -> "pd.Series[float]":
    errors = rows["time error"].abs()
    figures = {
        "runs": len(rows),
        "within 15%": (errors <= 0.15).sum(),
        "median": errors.median(),
        "worst": errors.max(),
        "first within 15%": (rows["from the first"].abs() <= 0.15).sum(),
        "speed-ups within 15%": (rows["speed-up error"].abs() <= 0.15).sum(),
        "inside": rows["inside"].sum(),
    }
    return pd.Series(figures)


def report(folder: Path) -> None:
    runs = [run for path in sorted(folder.glob("*.runs")) for run in json.loads(path.read_text())]
    rows = pd.DataFrame(filter(None, (scored(run, folder) for run in runs)))
    print(rows.sort_values(COLUMNS[:3]).round(2).to_string(index=False), end="\n\n")
    kinds = rows["what-if"].str.split().str[0]
    print(rows.groupby(["set", kinds]).apply(summary).round(3).to_string())


def main() -> None:
    import what_if_runs

    folder, names = Path(sys.argv[1]), sys.argv[2:]
    folder.mkdir(parents=True, exist_ok=True)
    for job in what_if_runs.jobs(folder, names):
        # Each has a process of its own, since the heap's history changes how many pages fault.
        process = multiprocessing.get_context("fork").Process(target=job)
        process.start()
        process.join()
    print(what_if_runs.profiler_costs())
    report(folder)


if __name__ == "__main__":
    main()
