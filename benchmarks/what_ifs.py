"""Profiles models on this CPU, predicts what-ifs with `inspect`, and then runs them for real.

python benchmarks/what_ifs.py FOLDER [MODEL ...]

It needs Linux, torch, Transformers, a C++ compiler and an idle machine for about ten minutes.
Traces and times are kept in FOLDER, and a second run only predicts again. The precision is tried if
FOLDER holds `cpu.toml`, from `roofcast profile --device cpu --out FOLDER/cpu.csv` on one thread.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

import roofcast

# Each is an error against the step in the profiled process, but for the second. The last three are
# for comparison: the same step measured in a new process, and the whole step scaled in proportion,
# as it was traced and as it was timed without the profiler.
ERRORS = ["predicted", "in a new process", "speed-up", "remeasured", "trace scaled", "step scaled"]


def scored(path: Path) -> Iterator[dict[str, Any]]:
    """Compare the times that were measured after one trace with those predicted from it."""
    trace, device = path.with_suffix(".json"), path.with_name("cpu.toml")
    traced: Any = roofcast.inspect(trace)
    for run in json.loads(path.read_text()):
        options, after_us, steps = run["options"], run["after_us"], run["steps"]
        [(change, value)] = options.items()
        if change == "to_dtype" and not device.exists():
            continue
        found: Any = roofcast.inspect(
            trace, gpu=device if change == "to_dtype" else None, **options
        )
        replay, scale = found.replay, options.get("scale_batch", 1)
        ratios = (
            replay.span_us / steps / after_us,
            replay.span_us / steps / run["alone_us"],
            found.speedup / (run["before_us"] / after_us),
            run["alone_us"] / after_us,
            traced.replay.span_us / steps * scale / after_us,
            run["before_us"] * scale / after_us,
        )
        yield {
            **{key: run[key] for key in ("model", "mode", "threads")},
            "change": change,
            "to": value,
            "before ms": run["before_us"] / 1000,
            "after ms": after_us / 1000,
            **{key: ratio - 1 for key, ratio in zip(ERRORS, ratios, strict=True)},
            "inside": replay.span_us_low <= after_us * steps <= replay.span_us_high,
            "new inside": replay.span_us_low <= run["alone_us"] * steps <= replay.span_us_high,
            "width": (replay.span_us_high - replay.span_us_low) / replay.span_us,
        }


def summary(rows: pd.DataFrame) -> "pd.Series[Any]":
    """Give the runs within 15%, with the median and the worst error, and those in the interval."""
    errors = {key: rows[key].abs() for key in ERRORS}
    cells = {key: f"{sum(e <= 0.15)}, {e.median():.0%}, {e.max():.0%}" for key, e in errors.items()}
    inside = {key: rows[key].sum() for key in ("inside", "new inside")}
    return pd.Series({"runs": len(rows), **cells, **inside, "width": f"{rows.width.median():.0%}"})


def report(folder: Path) -> None:
    rows = pd.DataFrame(row for path in sorted(folder.glob("*.runs")) for row in scored(path))
    print(rows.round(2).to_string(index=False), end="\n\n")
    for keys in (["change", "threads"], ["change"]):
        print(rows.groupby(keys).apply(summary).to_string(), end="\n\n")


def main() -> None:
    import what_if_runs

    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    what_if_runs.record(folder, sys.argv[2:])
    print(what_if_runs.profiler_costs())
    report(folder)


if __name__ == "__main__":
    main()
