"""Runs `make gpu-check` once on the CPU, and gives its results to what must take them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import roofcast
from gpu_check.results import TABLES, Results
from gpu_check.stages.replay import CALIBRATED
from roofcast.fitting.rows.training import read_memory_case
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.hardware.devices import load_device
from roofcast.models.records.measurements import read_cases


@pytest.fixture(scope="module")
def rehearsal(root, tmp_path_factory):
    out = tmp_path_factory.mktemp("with a space")
    words = ["make", "gpu-check", "DEVICE=cpu", f"PYTHON={sys.executable}", f"OUT={out}"]
    # It takes under a minute, but no stage may run out of time on a busy machine.
    done = subprocess.run([*words, "BUDGET=4000"], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return Results(out), done.stdout


def test_every_stage_is_done_and_every_row_is_shown_beside_its_prediction(rehearsal):
    results, printed = rehearsal
    assert {stage["outcome"] for stage in results.findings("stages").values()} == {"done"}
    assert len(list(results.folder.iterdir())) <= 8
    assert set(results.findings("tests").values()) == {"skipped"}
    assert set(results.findings("replay")) == {"decode", "serving", "training"}
    assert all(results.findings("calibrate")[name]["median_errors"][1] for name in CALIBRATED)
    for table in ("power", "serving", "training", "memory"):
        assert len(results.rows(table)) >= 4
        for row in results.rows(table):
            assert any(
                line.startswith(row["id"]) and " to " in line for line in printed.split("\n")
            )


def test_no_row_of_the_cpu_passes_for_a_gpus(rehearsal):
    results, printed = rehearsal
    rows = [row for table in TABLES for row in results.rows(table)]
    (gpu,) = {row["gpu"] for row in rows}
    assert load_device(results.folder / gpu).is_cpu and "rehearsal on the CPU" in printed
    assert not any(
        row.get("measured_power_w") or row.get("measured_peak_reserved_gib") for row in rows
    )
    assert set(results.findings("step_us")) == {"decode"}


def test_a_rows_columns_describe_the_job_whose_peak_it_has(rehearsal):
    for row in read_cases(rehearsal[0].table("memory"), "memory"):
        counted_bytes = sum(read_memory_case(row, load_model).stages[0].parts.values())
        assert counted_bytes / 2**30 == pytest.approx(
            row.number("measured_peak_allocated_gib"), rel=0.02
        )


def test_the_traces_have_shapes(rehearsal):
    events = json.loads(rehearsal[0].traces()["training"])["traceEvents"]
    assert any(event["name"] == "aten::mm" and event["args"]["Input Dims"] for event in events)


def test_calibrate_takes_the_tables(rehearsal, tmp_path):
    tables = [rehearsal[0].table(name) for name in TABLES]
    done = roofcast.calibrate(tables, out=tmp_path / "mine.json")
    assert {error.table for error in done.errors} == set(TABLES.values())
    assert not [warning for warning in done.warnings if "is not read" in warning]


def test_the_scorer_takes_a_table(rehearsal, shared):
    program = Path(sys.executable).with_name("roofcast")
    words = [
        sys.executable,
        shared / "score.py",
        "memory",
        "memory.csv",
        "--json",
        "--roofcast",
        program,
    ]
    scores = json.loads(subprocess.check_output(words, cwd=rehearsal[0].folder))
    assert (scores["scores"]["peak_allocated_gib"]["unanswered"], scores["verdicts"]["ran"]) == (
        0,
        8,
    )
