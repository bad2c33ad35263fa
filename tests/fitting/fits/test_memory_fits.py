import csv

import pytest

import roofcast
from roofcast.fitting.commands.refit import models_beside
from roofcast.fitting.fits.footprint import fit_footprint
from roofcast.models.records.calibration import load_calibration
from roofcast.models.records.measurements import read_cases


def test_the_footprint_fit_finds_the_median_of_what_one_gpu_logs_outside_torch(shared):
    path = shared / "measured/vllm-startup.csv"
    with path.open() as file:
        logged = [row["non_torch_gib"] for row in csv.DictReader(file) if row["tp"] == "1"]
    logged_gib = sorted(map(float, filter(None, logged)))
    fitted = fit_footprint(read_cases(path, "vllm-startup"), models_beside(path.parent))
    assert fitted["runtime_bytes"] / 2**30 == pytest.approx(logged_gib[len(logged_gib) // 2], 0.1)


def test_the_memory_fit_can_make_a_weight_negative(write, tmp_path):
    """Made-up runs of many teams take a tenth less than the shipped estimate."""
    header = "model,gpu,framework,method,micro_batch,seq_len,recompute"
    rows = [
        f"{model},h200,torchtune,lora,{batch},1024,none"
        for model in ("qwen3-0.6b", "llama-3.2-3b", "llama-3.1-8b")
        for batch in range(1, 9)
    ]
    cases = write("cases.csv", "\n".join([header, *rows]))
    truth = [0.9 * each["peak_allocated_gib"] for each in roofcast.predict("memory", cases)]
    lines = [f"team{at},{row},{truth[at]}" for at, row in enumerate(rows)]
    table = write(
        "m/memory.csv", "\n".join([f"source,{header},measured_peak_allocated_gib", *lines])
    )
    roofcast.refit(table.parent, out=(out := tmp_path / "fitted.json"))
    fitted = load_calibration(out)
    assert fitted.unseen["torchtune"]["allocated"]["activations"] < 0
    answers = roofcast.predict("memory", cases, calibration=out)
    assert answers[-1]["peak_allocated_gib"] == pytest.approx(truth[-1], rel=0.03)
