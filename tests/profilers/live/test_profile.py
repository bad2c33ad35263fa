import csv
import itertools
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import roofcast
from roofcast.profilers.live import machine, microbenchmarks, transfers
from roofcast.profilers.live.backend import Backend
from roofcast.profilers.live.nvml import visible_gpus

needs_gpu = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="needs a GPU, and ROOFCAST_TEST_GPU=1"
)


def rows_of(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_an_interrupted_profile_keeps_its_rows_resumes_and_calibrates(quick, tmp_path, monkeypatch):
    out, prepared, turns = tmp_path / "cpu.csv", machine.prepared, itertools.count()

    def interrupted(*case):
        if next(turns) == 2:
            raise KeyboardInterrupt
        return prepared(*case)

    monkeypatch.setattr(machine, "prepared", interrupted)
    with pytest.raises(KeyboardInterrupt):
        roofcast.profile(out=out, device="cpu")
    kept = rows_of(out)
    done = roofcast.profile(out=out, device="cpu")
    assert (len(kept), done.resumed_rows, done.rows, done.rows_left) == (2, 2, 6, 0)
    assert rows_of(out)[:2] == kept and done.gpu == str(out.with_suffix(".toml"))
    (error,) = roofcast.calibrate(out, out=tmp_path / "c.json").errors
    assert error.rows == 6


def test_a_spent_budget_stops_after_one_row(quick, tmp_path, run):
    done = run("profile --budget 1ms --out", tmp_path / "cpu.csv", "--device cpu")
    assert "has 1 row. Run it again for 5 more." in " ".join(done.out.split())


def test_fp32_rows_do_not_run_in_tf32_where_that_is_the_default(quick, tmp_path, monkeypatch):
    seen = []

    def note(*_):
        seen.append((torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32))

    monkeypatch.setattr(transfers, "_rates", lambda _: {"fp32_tflops": 1})
    monkeypatch.setattr(machine, "prepared", lambda *_: note)
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        roofcast.profile(out=tmp_path / "cpu.csv", device="cpu")
        assert set(seen) == {(False, False)} and torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def test_another_file_is_not_overwritten(write, run):
    path = write("mine.csv", text := "gpu,op,dtype\nh100,gemm,bf16\n")
    done = run("profile --device cpu --out", path)
    assert done.status == 2 and "cannot be resumed" in done.err and path.read_text() == text


def test_every_case_does_the_work_that_its_row_states():
    from torch.utils.flop_counter import FlopCounterMode

    counted = [c for c in microbenchmarks.cases(Backend("cpu")) if c["op"] in ("gemm", "conv2d")]
    for case in counted[:12]:
        with FlopCounterMode(display=False) as counter:
            microbenchmarks.prepared(case, torch.device("meta"))()
        assert roofcast.bound([case], gpu="h100").flops == counter.get_total_flops()


def test_dealt_weights_repeat_only_after_twice_the_cache():
    cache_bytes = 2**27
    dealer = microbenchmarks.ColdWeights(cache_bytes)
    taken = [dealer.take([1024, 1024]) for _ in range(2 * cache_bytes // 2**22 + 1)]
    places = [weights.data_ptr() for weights in taken]
    assert len(set(places)) == len(places) - 1 and places[-1] == places[0]
    layers = [c for c in microbenchmarks.cases(Backend("cpu")) if c["op"] in dealer.OPS]
    assert max(c["n"] * c["k"] * c.get("kernel_size", 1) ** 2 for c in layers) <= cache_bytes // 2


def test_a_slow_spell_does_not_lower_the_peaks(monkeypatch):
    rates = itertools.chain([1, 1, 3], itertools.repeat(2))
    monkeypatch.setattr(transfers, "_rates", lambda _: {"fp32_tflops": next(rates)})
    assert transfers.peaks(None) == {"fp32_tflops": 3}


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize("words", ["--device cuda --out x.csv", "-- true"])
def test_with_no_gpu_it_says_what_still_works(run, words):
    done = run("profile", words)
    assert done.status == 2 and "no driver" in done.err and "still" in done.err


def test_with_no_torch_it_says_what_still_works(tmp_path):
    program = "import sys; sys.modules['torch'] = None; from roofcast.cli.main import main; main(['profile', '--out', 'x.csv'])"
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, cwd=tmp_path
    )
    assert (
        done.returncode == 2
        and "torch is not installed" in done.stderr
        and "still work" in done.stderr
    )


def test_the_sampler_follows_nvmls_units_and_the_visible_order(fake_gpus):
    with roofcast.sample_gpus("1h") as sampler:
        pass
    second, first = sampler.samples.gpus
    assert [gpu.readings["power_w"].mean for gpu in (first, second)] == [650, 300]
    assert (first.gpu, first.energy_j, first.readings["memory_used_mib"].peak) == (
        "card 0",
        10,
        1024,
    )
    assert (first.throttled, second.throttled) == ({"power cap": 1}, {})
    assert (first.unsupported, second.unsupported) == ([], ["utilisation_percent"])


def test_a_commands_failure_is_passed_on(fake_gpus, run):
    done = run("profile --json --", Path(sys.executable), "-c exit(3)")
    assert (done.status, done.json["exit_status"], done.json["driver"]) == (1, 3, "580.1")
    assert "Check the command" in run("profile -- no-such-program").err


@pytest.mark.gpu
@needs_gpu
def test_a_real_gpu_is_profiled_within_its_datasheet(tmp_path):
    done = roofcast.profile(out=tmp_path / "gpu.csv", device="cuda", budget="20s")
    assert done.rows >= 20 and not done.warnings
    assert done.copies_gb_s["pinned"] > done.copies_gb_s["strided"]
    products = [row for row in rows_of(tmp_path / "gpu.csv") if row["op"] == "gemm"]
    # A GeForce runs up to a fifth above its datasheet's clock.
    operators = roofcast.bound(products, gpu=done.gpu).operators
    assert all(each.share_of_bound < 1.25 for each in operators)


@pytest.mark.gpu
@needs_gpu
def test_a_real_gpus_energy_counter_agrees_with_its_power():
    if torch.version.hip or not visible_gpus():
        pytest.skip("needs NVML")
    square = torch.rand(8192, 8192, device="cuda")
    square.mm(square)
    with roofcast.sample_gpus() as sampler:
        end_s = time.monotonic() + 4
        while time.monotonic() < end_s:
            square.mm(square)
            torch.cuda.synchronize()
    gpu = sampler.samples.gpus[0]
    if {"power_w", "energy_mj"} & set(gpu.unsupported):
        pytest.skip("needs both of these sensors, which MIG and older GPUs lack")
    assert gpu.energy_j == pytest.approx(gpu.readings["power_w"].mean * gpu.duration_s, rel=0.25)
