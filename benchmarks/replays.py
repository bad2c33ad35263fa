"""Real runs replayed request by request, each beside its measured times."""

from pathlib import Path

import pandas as pd

import roofcast
from roofcast.fitting.rows.serving import read_deployment
from roofcast.fitting.rows.traffic import read_sharing
from roofcast.models.records.measurements import read_cases


def replay_errors(shared: Path, name: str, calibration: Path | None = None) -> dict[str, str]:
    """Over its requests, the median and the 90th percentile of the error, and its median sign."""
    folder = shared / "measured" / "replay"
    (row,) = (r for r in read_cases(folder / "runs.csv", "serving") if r.text("id") == name)
    trace = folder / (row.text("file") or "")
    run = roofcast.simulate(
        shared / "models" / (row.text("model") or "").replace("/", "--"),
        trace=trace,
        calibration=calibration,
        **read_deployment(row).given(),
        **read_sharing(row).given(),
    )
    simulated = run.per_request()
    order = ["arrived_at", "input_tokens", "output_tokens"]  # as a trace is read
    measured = pd.read_csv(trace).sort_values(order, ignore_index=True)
    figures = {}
    for column in ("e2e_s", "ttft_ms"):
        errors = (simulated[column] / measured[f"measured_{column}"] - 1).fillna(1)
        figures[f"{column} median"] = errors.abs().median()
        figures[f"{column} p90"] = errors.abs().quantile(0.9)
        figures[f"{column} bias"] = errors.median()
    return {key: str(value) for key, value in figures.items()}
