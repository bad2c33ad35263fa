"""The batches of a pipeline share its stages."""

import numpy as np
import pytest

import roofcast
from roofcast.sim.engine.replica import Replica


def stage_by_stage(ready_ps, passes_ps, stages):
    """When each batch leaves a line of equal stages, each of which holds one batch at a time."""
    free_ps, ends_ps = [0] * stages, []
    for now_ps, pass_ps in zip(ready_ps, passes_ps, strict=True):
        for stage in range(stages):
            now_ps = free_ps[stage] = max(now_ps, free_ps[stage]) + pass_ps / stages
        ends_ps.append(now_ps)
    return np.array(ends_ps)


def simulate(stages, **traffic):
    return roofcast.simulate("llama-3.1-70b", gpu="h100", tp=2, pp=stages, warm_up=0, **traffic)


@pytest.mark.parametrize("stages", [2, 4])
def test_prompts_leave_when_they_would_leave_a_line_of_stages(stages, write):
    rng = np.random.default_rng(0)
    rows = zip(rng.exponential(0.15, 300).cumsum(), rng.integers(10, 4000, 300), strict=True)
    lines = "".join(f"{time_s},{tokens},1\n" for time_s, tokens in rows)
    run = simulate(stages, trace=write("t.csv", "arrived_at,input_tokens,output_tokens\n" + lines))
    log = run._details.run.logs[0]
    log = log[np.lexsort((log["step_ps"], log["start_ps"]))]
    assert (log["wait_ps"] > 0).mean() > 0.1
    ends_ps = stage_by_stage(log["start_ps"], log["step_ps"] - log["wait_ps"], stages)
    assert log["start_ps"] + log["step_ps"] == pytest.approx(ends_ps, abs=1e6)


@pytest.mark.parametrize(("stages", "rate"), [(2, 3), (4, 8)])
def test_letting_decodes_leap_changes_little(stages, rate, monkeypatch, python_loop):
    """In the exact line every batch keeps its place, with a prompt in flight or not."""
    traffic = {"workload": "chat", "rate": rate, "requests": 150}
    leaping = simulate(stages, **traffic)
    always = property(lambda _: True, lambda *_: None)
    monkeypatch.setattr(Replica, "_holds_up_others", always, raising=False)
    exact = simulate(stages, **traffic)
    assert leaping.leaps < exact.leaps / 2
    assert leaping.tpot_ms["mean"] == pytest.approx(exact.tpot_ms["mean"], rel=0.03)
    assert leaping.ttft_ms["mean"] == pytest.approx(exact.ttft_ms["mean"], rel=0.05)


def test_a_waiting_batch_keeps_no_gpu_busy():
    run = simulate(4, workload="chat", rate=8, requests=300)
    pool = run._details.decode
    assert pool.wait_s.sum() > 0.1 * pool.length_s.sum()
    priced_s = sum(pool.spent_s.values())
    assert run.pools[0].busy_share == pytest.approx(priced_s / pool.duration_s / 4, rel=0.01)


@pytest.mark.parametrize("load", [{"concurrency": 8}, {"concurrency": 4}, {"rate": 6}])
def test_leaps_are_exact_even_if_batches_end_together(load):
    traffic = {"input_tokens": 300, "output_tokens": 40, "requests": 200, **load}
    leaping, stepping = (simulate(4, leap=leap, **traffic) for leap in (True, False))
    assert leaping.leaps < stepping.leaps
    assert leaping.per_request().e2e_s.equals(stepping.per_request().e2e_s)
