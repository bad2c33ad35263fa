"""--host-speed, in every command, and beside a calibration that has seen the host."""

import tomllib

import pytest

import roofcast
from roofcast.profilers.live import host

# The host sets the pace of so small a model without CUDA graphs.
HOST_BOUND = {"gpu": "h100", "input_tokens": 64, "output_tokens": 32, "cuda_graphs": False}
SMALL = "llama-3.2-1b"


def tpot_ms(**options):
    return roofcast.estimate(SMALL, **HOST_BOUND | options).tpot_ms


def test_the_host_scales_its_own_time_and_no_kernel():
    usual, slow = (roofcast.estimate(SMALL, **HOST_BOUND, host_speed=x) for x in (None, 0.5))
    assert usual.bound_by == "host"
    assert slow.tpot_ms == pytest.approx(2 * usual.tpot_ms)
    assert [each for each in slow.operators if each.name != "host"] == [
        each for each in usual.operators if each.name != "host"
    ]
    assert slow.certainty.unchecked == usual.certainty.unchecked
    # The reference is an assumption, so stating a speed narrows nothing.
    assert slow.intervals["tpot_ms"] == pytest.approx([2 * t for t in usual.intervals["tpot_ms"]])
    assert tpot_ms(host_speed=1) == pytest.approx(usual.tpot_ms)


def test_a_device_file_holds_the_speed_and_the_option_overrides_it(tmp_path):
    (tmp_path / "usual.toml").write_text('format = 1\nlike = "h100"\n')
    (tmp_path / "slow.toml").write_text('format = 1\nlike = "h100"\nhost_speed = 0.5\n')
    usual_ms = tpot_ms(gpu=tmp_path / "usual.toml")
    assert tpot_ms(gpu=tmp_path / "slow.toml") == pytest.approx(2 * usual_ms)
    assert tpot_ms(gpu=tmp_path / "slow.toml", host_speed=1) == pytest.approx(usual_ms)


def test_a_simulation_has_the_same_host_as_an_estimate():
    usual, slow = (
        roofcast.simulate(SMALL, **HOST_BOUND, concurrency=1, requests=20, host_speed=x)
        for x in (None, 0.5)
    )
    assert slow.tpot_ms["p50"] == pytest.approx(2 * usual.tpot_ms["p50"], rel=0.01)
    assert slow.ttft_ms["p50"] == pytest.approx(2 * usual.ttft_ms["p50"], rel=0.01)


def test_a_plan_rents_more_for_a_slow_host_and_saves_it():
    question = {"gpu": "h100", "input_tokens": 64, "output_tokens": 64, "rate": 100, "tpot": "20ms"}
    usual, slow = (roofcast.plan(SMALL, **question, host_speed=x).options[0] for x in (None, 0.25))
    assert slow.gpus > usual.gpus
    assert tomllib.loads(slow.scenario)["hardware"] == {"host_speed": 0.25}
    assert "host_speed" not in usual.scenario


def test_training_waits_for_launches_only_where_kernels_are_short():
    def slowdown(**job):
        job |= {"gpu": "h100", "gpus": 1, "recompute": "none", "zero": 0, "top": 1}
        usual, slow = (roofcast.train(SMALL, **job, host_speed=x).options[0] for x in (None, 0.5))
        assert slow.certainty.unchecked == usual.certainty.unchecked
        return slow.step_s / usual.step_s

    assert slowdown(seq_len=16, micro_batch=1, global_batch=8) > 1.7
    assert slowdown(seq_len=4096, micro_batch=2, global_batch=16) < 1.05


@pytest.mark.parametrize("stated", ["", 0.5])
def test_a_host_that_runs_have_shown_does_not_count_twice(tmp_path, stated):
    measured_ms = tpot_ms(host_speed=0.5)
    runs = tmp_path / "runs.csv"
    runs.write_text(
        "model,gpu,concurrency,input_tokens,output_tokens,cuda_graphs,host_speed,measured_tpot_ms\n"
        f"{SMALL},h100,1,64,32,0,{stated},{measured_ms}\n"
    )
    roofcast.calibrate(runs, out=(out := tmp_path / "mine.json"))
    # Runs that state no speed are what a speed is relative to.
    own = stated or 1
    assert tpot_ms(calibration=out) == pytest.approx(measured_ms, rel=0.04)
    for factor in (0.5, 1, 1.25):
        found_ms = tpot_ms(calibration=out, host_speed=own * factor)
        assert found_ms == pytest.approx(tpot_ms(calibration=out) / factor)
    if stated:  # Another machine is as slow as is stated for it.
        other = {"gpu": "h200", "host_speed": 0.5}
        assert tpot_ms(calibration=out, **other) == pytest.approx(tpot_ms(**other), rel=0.15)


def test_a_fit_takes_out_the_speeds_that_its_rows_state(tmp_path):
    def refitted_ms(speed):
        (tmp_path / "serving.csv").write_text(
            "model,gpu,concurrency,input_tokens,output_tokens,cuda_graphs,host_speed,"
            f"measured_tpot_ms\n{SMALL},h100,1,64,32,0,{speed},{10 / speed}\n"
        )
        roofcast.refit(tmp_path, out=(out := tmp_path / f"{speed}.json"))
        return tpot_ms(calibration=out)

    assert refitted_ms(0.5) == pytest.approx(refitted_ms(1), rel=0.03)


def test_the_measured_speed_is_that_of_the_fastest_step(monkeypatch):
    clock_s = [0.0]
    lengths = iter([3, 0.5, 7])

    def step(requests):
        clock_s[0] += next(lengths) * host.REFERENCE_STEP_S

    assert 0.01 < host.measured_host_speed() < 100
    monkeypatch.setattr(host, "_STEPS", 3)
    monkeypatch.setattr(host, "_step", step)
    monkeypatch.setattr(host.time, "perf_counter", lambda: clock_s[0])
    assert host.measured_host_speed() == 2
