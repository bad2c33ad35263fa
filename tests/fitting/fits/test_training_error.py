"""The model of error of training's time and memory, against simulated and made-up truths."""

from dataclasses import replace

import numpy as np
import pytest

import roofcast
from roofcast.estimators.memory.job_groups import job_groups
from roofcast.estimators.memory.overhead import MemoryOverhead, fitted_weights, term_bytes
from roofcast.estimators.training.confidence import step_slopes
from roofcast.estimators.training.constants import NAMES
from roofcast.fitting.rows.training import case_reader, read_memory_case
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.records.calibration import load_calibration
from roofcast.profilers.importers import rows_from_dicts

HEADER = "model,gpu,framework,method,micro_batch,seq_len"
JOBS = [f"llama-3.2-1b,h100,torchtitan,full,{batch},2048" for batch in (1, 2, 3, 4, 6)]
OTHER = "qwen3-4b,a100,torchtune,lora,2,2048"
FIGURES = [("training", "step_s"), ("memory", "peak_reserved_gib")]


def row_of(**job):
    return rows_from_dicts("job", [{"gpu": "h100", "seq_len": 2048, "micro_batch": 1} | job])[0]


@pytest.mark.parametrize("name", ["compute", "memory", "link", "network", "launch_s"])
def test_slopes_foretell_a_step_that_is_simulated_again_with_a_slower_constant(name):
    shipped = load_calibration()
    job = {"framework": "megatron", "gpus": 32, "tp": 4, "pp": 2, "global_batch": 32}
    case = case_reader(load_model, shipped)(row_of(model="llama-3.1-8b", **job))
    step_s, plan, counts = case.critical_path(shipped)
    pooled = shipped.training["pooled"]
    slower = {"pooled": pooled | {name: 1.02 * pooled.get(name, 1)}}
    again_s = case.critical_path(replace(shipped, training=shipped.training | slower)).step_s
    slope = step_slopes(plan, counts, shipped)[NAMES.index(name)]
    assert 0 < slope == pytest.approx(np.log(again_s / step_s) / np.log(1.02), rel=0.1)


def test_a_step_that_waits_for_offloaded_state_is_less_sure():
    def reach(**options):
        job = {"gpu": "h100", "gpus": 8, "seq_len": 4096, "global_batch": 16, "zero": 3}
        best = roofcast.train("llama-3.1-8b", framework="deepspeed", **job, **options).options[0]
        return best.step_s_high / best.step_s

    assert reach(offload="optimizer") > 1.1 * reach()


def test_the_fit_and_the_estimate_add_up_the_same_peak():
    shipped = load_calibration()
    case = read_memory_case(row_of(model="qwen3-4b", framework="transformers", gpus=4), load_model)
    groups = job_groups(case.model, case.job)
    (count,) = case.stages
    added_bytes = term_bytes(count.features) @ fitted_weights(shipped, groups)
    middle = MemoryOverhead(shipped, groups).usage(count).middle
    assert [*middle.values()] == pytest.approx(sum(count.parts.values()) + added_bytes)


@pytest.fixture
def calibrated(write, tmp_path):
    """Calibrates on the first of `JOBS`, each measured at a factor above its shipped estimate."""

    def calibrate(kind, figure, factors):
        cases = write("cases.csv", "\n".join([HEADER, *JOBS, OTHER]))
        before = roofcast.predict(kind, cases)
        runs = zip(JOBS, before, factors, strict=False)
        lines = [f"{job},{answer[figure] * factor}" for job, answer, factor in runs]
        table = write("runs.csv", "\n".join([f"{HEADER},measured_{figure}", *lines]))
        done = roofcast.calibrate(table, out=(out := tmp_path / "mine.json"))
        return before, roofcast.predict(kind, cases, calibration=out), done.warnings

    return calibrate


@pytest.mark.parametrize(("kind", "figure"), FIGURES)
def test_three_runs_move_and_narrow_their_site_more_than_another(calibrated, kind, figure):
    before, after, warnings = calibrated(kind, figure, [1.2] * 3)
    *_, own, other = (new[figure] / old[figure] for old, new in zip(before, after, strict=True))
    assert own == pytest.approx(1.2, rel=0.07)
    assert 1 < other < own - 0.05 and not warnings
    old, new = (each[3][f"{figure}_high"] / each[3][figure] for each in (before, after))
    assert new < old - 0.03


@pytest.mark.parametrize(("kind", "figure"), FIGURES)
def test_a_broken_run_is_named_and_moves_nothing(calibrated, kind, figure):
    before, after, warnings = calibrated(kind, figure, [1, 4, 1, 1])
    (warning,) = warnings
    assert "line 3: measures 4 times" in warning
    assert after[4][figure] == pytest.approx(before[4][figure], rel=0.01)
