import csv
import io
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import roofcast
from roofcast.estimators.kernel.roofline import l2_hit_share, roofline_cost
from roofcast.estimators.kernel.timer import KernelTimer
from roofcast.estimators.kernel.work import operator_work
from roofcast.fitting.fits.corrections import fit_corrections
from roofcast.fitting.fits.kernels import fit_kernels, read_timed_benchmarks
from roofcast.models.base.ops import Gemm
from roofcast.models.hardware.devices import load_device
from roofcast.models.records.calibration import KernelConstants, load_calibration
from roofcast.models.records.measurements import read_cases

HEADER = "id,model,gpu,engine,engine_version,load,concurrency,requests,input_tokens,output_tokens"


def test_the_kernel_fit_recovers_known_constants_despite_outliers(write):
    truth, device = KernelConstants(6e-6, 0.6, 0.7, overlap=3), load_device("h100")
    m, k, n = np.round(2 ** np.random.default_rng(0).uniform(3, 14, (3, 400)))
    op = Gemm("", "bf16", m, k, n)
    times_us = (
        roofline_cost(operator_work(op, device), truth, l2_hits=l2_hit_share(op, device)).total_s
        * 1e6
    )
    times_us[::40] *= 5
    rows = [f"h100,gemm,bf16,{a},{b},{c},{t}" for a, b, c, t in zip(m, k, n, times_us, strict=True)]
    table = write("kernels.csv", "\n".join(["gpu,op,dtype,m,k,n,measured_time_us", *rows]))
    fitted = fit_kernels(read_timed_benchmarks(read_cases(table, "kernels"))).kernels["gemm/16bit"][
        "h100-sxm"
    ]
    assert [fitted[key] for key in ("launch_s", "compute", "memory")] == pytest.approx(
        truth[:3], rel=0.06
    )


@pytest.fixture
def made_up_runs(write, tmp_path):
    """Runs of a made-up engine version whose steps cost 4 ms of host time, by six teams."""
    shipped = load_calibration()
    versions = shipped.overheads["vllm"]
    slow = {"vllm": versions | {"0.9.9": versions["pooled"] | {"step_s": 0.004}}}
    replace(shipped, overheads=slow).save(tmp_path / "truth.json")
    rows = [
        f"{model}{batch},{model},h100,vllm,0.9.9,static,{batch},,200,50"
        for model in ("qwen3-0.6b", "llama-3.2-3b", "llama-3.1-8b", "qwen3-32b")
        for batch in (1, 2, 4, 8, 16, 32)
    ]
    cases = write("cases.csv", "\n".join([HEADER, *rows]))
    truth = [
        a["tpot_ms"]
        for a in roofcast.predict("serving", cases, calibration=tmp_path / "truth.json")
    ]
    measured = [f"{row},{truth[at]},team{at % 6}" for at, row in enumerate(rows)]
    return write(
        "measured/serving.csv", "\n".join([f"{HEADER},measured_tpot_ms,source", *measured])
    ), truth


def test_refit_predicts_a_model_that_it_never_saw(made_up_runs, tmp_path):
    table, truth = made_up_runs
    out = tmp_path / "fitted.json"
    done = roofcast.refit(table.parent, out=out, without="serving.model=llama-3.1-8b")
    assert (done.rows["serving"], done.skipped) == (18, [])
    fitted, shipped = (
        [a["tpot_ms"] for a in roofcast.predict("serving", table, calibration=c)]
        for c in (out, None)
    )
    assert fitted[12:18] == pytest.approx(truth[12:18], rel=0.06)
    assert shipped[12:18] != pytest.approx(truth[12:18], rel=0.15)


def test_rows_left_out_inform_nothing(made_up_runs, tmp_path):
    table, _ = made_up_runs
    roofcast.refit(table.parent, out=tmp_path / "a.json", without="serving.model=qwen3-32b")
    table.write_text(table.read_text().replace(",qwen3-32b,h100", ",qwen3-32b,b200"))
    roofcast.refit(table.parent, out=tmp_path / "b.json", without="serving.model=qwen3-32b")
    assert (tmp_path / "a.json").read_text() == (tmp_path / "b.json").read_text()


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("model=x", "TABLE.COLUMN"),
        ("serving.modle=x", "nearest are model"),
        ("serving.gpu=h200", "no row"),
    ],
)
def test_a_rule_that_leaves_nothing_out_is_refused(made_up_runs, tmp_path, rule, message):
    with pytest.raises(roofcast.InputError, match=message):
        roofcast.refit(made_up_runs[0].parent, out=tmp_path / "out.json", without=rule)
    assert not (tmp_path / "out.json").exists()


def test_predict_is_the_simulator(write):
    cases = write("cases.csv", f"{HEADER}\na,qwen3-8b,a100,vllm,0.11.1,concurrency,16,64,500,100")
    (answer,) = roofcast.predict("serving", cases)
    trace = write("same.csv", "arrived_at,input_tokens,output_tokens\n" + "0,500,100\n" * 64)
    run = roofcast.simulate(
        "qwen3-8b", gpu="a100", engine_version="0.11.1", trace=trace, concurrency=16
    )
    expected = [run.ttft_ms["mean"], run.tpot_ms["mean"], run.output_tokens_per_s, run.power_w]
    assert [
        answer[k] for k in ("ttft_ms", "tpot_ms", "output_tokens_per_s", "power_w")
    ] == pytest.approx(expected, rel=1e-5)


def test_a_bad_row_gets_its_cause_and_the_others_their_answers(run, write):
    rows = [
        "good,qwen3-8b,h100,vllm,0.18.0,static,1,,10,10",
        "=SUM(A1),qwen3-8b,h1000,,,static,1,,10,10",
        "large,llama-3.1-405b,l4,,,static,1,,10,10",
        "other,qwen3-8b,h100,lmdeploy,9,static,1,,10,10",
    ]
    done = run("predict serving", write("cases.csv", "\n".join([HEADER, *rows])))
    good, unknown, large, other = csv.DictReader(io.StringIO(done.out))
    assert float(good["tpot_ms_low"]) < float(good["tpot_ms"]) < float(good["tpot_ms_high"])
    assert unknown["id"] == "'=SUM(A1)" and "line 3: --gpu 'h1000'" in unknown["error"]
    assert "does not fit" in large["error"] and not large["tpot_ms"]
    widths = [float(row["tpot_ms_high"]) / float(row["tpot_ms"]) for row in (good, other)]
    assert (done.status, widths[0] < widths[1]) == (0, True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 99}, "Upgrade"),
        ({"footprint": {"logit_bytes": -1}}, "no constant"),
        ({"pace": 3}, "pace is"),
    ],
)
def test_a_bad_calibration_is_explained(root, write, change, message):
    document = json.loads((root / "data/calibration.json").read_text())
    with pytest.raises(roofcast.InputError, match=f"mine.json.*{message}"):
        load_calibration(write("mine.json", document | change))


def test_the_shipped_calibration_still_fits_real_runs(shared):
    """These rows were in the fit, so this guards against drift and is no measure of accuracy."""
    command = [sys.executable, shared / "score.py", "serving", "--json", "--roofcast"]
    command += [
        Path(sys.executable).with_name("roofcast"),
        "--where",
        "source=qwen,neuralmagic,llamacpp-dai",
    ]
    scores = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["scores"]
    assert {name for name, score in scores.items() if score["unanswered"]} == set()
    assert scores["output_tokens_per_s"]["headline"] < 0.17  # no site's terms are shipped
    assert scores["ttft_ms"]["headline"] < 0.21


def test_trees_halve_the_error_on_kernel_rows_that_they_never_saw(shared):
    rows = read_cases(shared / "measured/kernels.csv.gz", "kernels")
    rows = [r for r in rows if r.text("op") == "latent_attention_decode"]
    seen, unseen = (
        read_timed_benchmarks([r for r in rows if r.line % 7]),
        [r for r in rows if not r.line % 7],
    )
    analytic = fit_kernels(seen)

    def error(calibration):
        timer = KernelTimer(calibration)
        ratios = [
            timer.time_s(b.op, b.device, b.library) / b.measured_s
            for b in read_timed_benchmarks(unseen)
        ]
        return np.median(abs(np.concatenate(ratios) - 1))

    assert error(fit_corrections(analytic, seen)) < min(0.06, error(analytic) / 2)


def test_a_kernel_row_with_a_fault_does_not_stop_the_others(write):
    lines = ["gpu,op,dtype,m,k,n", "h100,gemm,bf16,8192,8192,8192", "h100,gemm,bf16,1,,1"]
    good, bad = roofcast.predict("kernels", write("cases.csv", "\n".join(lines)))
    at_peak_us = 2 * 8192**3 / 989.4e6
    assert at_peak_us <= good["time_us_low"] < good["time_us"] < good["time_us_high"]
    assert good["time_us"] < 2 * at_peak_us
    assert 350 < good["power_w"] <= 700
    assert bad["error"].startswith("line 3: gemm needs k")


def test_a_run_whose_defaults_leave_no_pool_is_not_served_one_request_at_a_time(write):
    run = "llama-3.1-8b,h100,sglang,,concurrency,32,,1000,200"
    lines = [f"{HEADER},max_batched_tokens", f"usual,{run},8192", f"huge,{run},131072"]
    usual, huge = roofcast.predict("serving", write("cases.csv", "\n".join(lines)))
    assert huge["output_tokens_per_s"] == pytest.approx(usual["output_tokens_per_s"], rel=0.2)


def test_only_a_column_that_states_a_spread_makes_lengths_vary(write):
    run = "llama-3.1-8b,h100,offline,64,1000"
    ends = ["200,,", "200.5,,", "200,0.9,", "200,,sharegpt"]
    header = "model,gpu,load,requests,input_tokens,output_tokens,length_cv,dataset"
    cases = write("cases.csv", "\n".join([header, *(f"{run},{end}" for end in ends)]))
    whole, half, stated, named = (
        answer["output_tokens_per_s"] for answer in roofcast.predict("serving", cases)
    )
    assert half == pytest.approx(whole, rel=0.01)
    assert max(stated, named) < 0.7 * whole


def test_the_kernel_fit_keeps_a_better_gpu_ahead_though_its_rows_are_slower(write):
    m, k, n = np.round(2 ** np.random.default_rng(0).uniform(3, 14, (3, 100)))
    op, lines = Gemm("", "bf16", m, k, n), ["gpu,op,dtype,m,k,n,measured_time_us"]
    for gpu, truth in (("h100", KernelConstants(4e-6, 0.8)), ("h200", KernelConstants(6e-6, 0.6))):
        times_us = roofline_cost(operator_work(op, load_device(gpu)), truth).total_s * 1e6
        shapes = zip(m, k, n, times_us, strict=True)
        lines += [f"{gpu},gemm,bf16,{a},{b},{c},{t}" for a, b, c, t in shapes]
    fitted = fit_kernels(
        read_timed_benchmarks(read_cases(write("k.csv", "\n".join(lines)), "kernels"))
    )
    worse, better = (fitted.kernels["gemm/16bit"][gpu] for gpu in ("h100-sxm", "h200-sxm"))
    assert 4e-6 < better["launch_s"] <= worse["launch_s"] < 6e-6
    assert 0.6 < worse["compute"] <= better["compute"] < 0.8
