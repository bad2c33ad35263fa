"""A watcher stops a trial early only if the whole run would have failed."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import roofcast
from roofcast.models.scenarios.serving import Targets
from roofcast.planners.trials.trial import EarlyStop, failed, run_trial
from roofcast.sim.compiled import load_loop
from roofcast.sim.serving.cluster import simulate


@pytest.fixture(scope="module")
def whole():
    options = {"gpu": "h100", "workload": "chat", "rate": 15, "requests": 4000, "warm_up": 0}
    return roofcast.simulate("llama-3.1-8b", **options)._details.run


@pytest.mark.parametrize("latency", ["ttft", "tpot"])
def test_a_trial_has_the_whole_runs_verdict(whole, latency):
    stopped = []
    for percentile in (50, 80, 89.9, 90.1, 99):
        limit_s = float(np.nanpercentile(whole.latencies_s[latency], percentile))
        targets = Targets(**{latency: limit_s}, percentile=90)
        trial = run_trial(whole.design, whole.workload, targets)
        assert trial.missed == [latency] * (percentile < 90)
        stopped.append(trial.run.completed < whole.completed)
    assert stopped[0] and not any(stopped[2:])


def test_a_quick_count_is_a_close_lower_bound(whole):
    weighted = replace(whole, workload=replace(whole.workload, weights=np.arange(4000.0) % 3))
    limits_s = {name: np.nanpercentile(whole.latencies_s[name], 90) for name in ("ttft", "tpot")}
    for run in (whole, weighted):
        least = run.least_miss_counts(Targets(**limits_s), 0, 4000)
        full = run.miss_counts(Targets(**limits_s))
        assert least["tpot"] == full["tpot"]
        assert full["ttft"] / 2 < least["ttft"] <= full["ttft"]


def test_a_hopeless_design_stops_in_its_warm_up(whole):
    workload = replace(whole.workload.at_rate(500), measured=slice(2000, 3500))
    stop = EarlyStop(Targets(ttft=0.5))
    run = simulate(whole.design, workload, watch=stop)
    assert stop.missed == ["ttft"] and not run.is_measuring
    assert failed(simulate(whole.design, workload), Targets(ttft=0.5)) == ["ttft"]


@pytest.mark.skipif(not load_loop(), reason="the Python loop needs SimPy")
def test_a_replay_loads_no_library_that_it_does_without(write):
    rows = "".join(f"2026-03-01T10:00:{second:02}.25Z,100,10\n" for second in range(9))
    trace = write("trace.csv", "arrived_at,input_tokens,output_tokens\n" + rows)
    program = (
        "import sys, roofcast\n"
        f"roofcast.simulate('llama-3.1-8b', gpu='h100', trace={str(trace)!r})\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"bs4", "pandas", "scipy", "simpy"}.isdisjoint(loaded)
