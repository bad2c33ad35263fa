"""Runs `roofcast inspect` and `roofcast calibrate` on the recorded traces. It needs no GPU."""

import statistics
import tempfile
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import roofcast

from ..results import ARCHIVE, Results
from .run import Cells, Run

TRACED_STEPS = 3
DECODE_BATCH = 8
BATCH_SCALE = 4
LARGE_GRAPH = f"graph, {BATCH_SCALE} times the batch"
# These changes to the eager decode steps go by the names of the real runs that they predict.
WHAT_IFS: dict[str, dict[str, Any]] = {
    "graph": {"cuda_graphs": True},
    LARGE_GRAPH: {"cuda_graphs": True, "scale_batch": BATCH_SCALE, "traced_batch": DECODE_BATCH},
}
# The trace of each of these names calibrates a table, which is then scored by this figure.
CALIBRATED = {"serving": "tpot_ms", "training": "step_s"}


def _inspected(path: Path, **options: Any) -> Cells:
    return roofcast.inspect(path, **options).to_dict()


def _median_error(
    table: str, rows: list[dict[str, Any]], folder: Path, calibration: Path | None = None
) -> float | None:
    with tempfile.TemporaryDirectory(dir=folder) as own:
        copy = Results(Path(own))
        for row in rows:
            copy.add_row(table, row)
        answers = roofcast.predict(table, copy.table(table), calibration=calibration)
    figure = CALIBRATED[table]
    errors = [
        abs(float(predicted) / float(row[f"measured_{figure}"]) - 1)
        for row, answer in zip(rows, answers, strict=True)
        if (predicted := answer[figure])
    ]
    return statistics.median(errors) if errors else None


def _calibrated(results: Results, trace: Path, gpu: str) -> Cells:
    """Calibrate on one trace, and say how near that and the host's speed bring a table's rows."""
    table, folder = trace.stem, trace.parent
    options = results.findings("trace")[table] | {"gpu": gpu, "notes": None}
    options["host_speed"] = results.findings("machine")["host_speed"]
    out: Path | None = folder / "calibration.json"
    try:
        given = {key: value for key, value in options.items() if value is not None}
        found = roofcast.calibrate(trace, out=folder / "calibration.json", **given).to_dict()
    except roofcast.InputError as error:  # A trace that is far from its estimate is refused.
        found, out = {"refused": str(error).replace(f"{folder}/", "")}, None
    if rows := [row | {"gpu": gpu} for row in results.rows(table)]:
        found["median_errors"] = [
            _median_error(table, [row | {"host_speed": None} for row in rows], folder),
            _median_error(table, rows, folder),
            out and _median_error(table, rows, folder, out),
        ]
    return found


def use_traces(run: Run) -> None:
    """Save each trace's replay, the what-ifs that a real run checks, and what calibrating gains."""
    results = run.results

    def save(section: str, name: str, find: Callable[[], Cells]) -> None:
        try:
            results.save(section, **{name: find()})
        except Exception:
            traceback.print_exc()
            run.failures.append(f"{section} {name}")

    if not (traces := results.traces()):
        raise SystemExit(f"{results.folder / ARCHIVE} is missing. The stage `trace` writes it.")
    machine = results.findings("machine")
    gpu = str(results.folder / machine["gpu"]) if ".toml" in machine["gpu"] else machine["gpu"]
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, f"{Path(name).name}.json") for name in traces}
        for name, path in paths.items():
            path.write_bytes(traces[name])
            save("replay", name, partial(_inspected, path, gpu=gpu))
        for name, options in WHAT_IFS.items() if machine["is_gpu"] and "decode" in paths else ():
            save("what_ifs", name, partial(_inspected, paths["decode"], gpu=gpu, **options))
        for name in filter(paths.__contains__, CALIBRATED):
            save("calibrate", name, partial(_calibrated, results, paths[name], gpu))
