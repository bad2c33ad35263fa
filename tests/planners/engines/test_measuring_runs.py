"""The measuring runs that a plan prints, against simulations of those same runs."""

import re

import pytest

import roofcast


@pytest.mark.parametrize("options", [{"pp": 2}, {"draft_tokens": 3, "acceptance": 0.8}])
def test_a_measuring_run_lasts_about_as_long_as_the_plan_says(options):
    replica = {"model": "llama-3.1-8b", "gpu": "h100", "tp": 1, "pp": 1} | options
    traffic = {"input_tokens": 200, "output_tokens": 400, "rate": 30, "requests": 300}
    plan = roofcast.plan(**replica, **traffic, tpot="12ms", disaggregate=False, top=1)
    run = max(plan.measurement.runs, key=lambda each: each.concurrency * each.output_tokens)
    requests = int(re.search(r"--num-prompts (\d+)", run.command)[1])
    simulation = roofcast.simulate(
        **replica,
        input_tokens=run.input_tokens,
        output_tokens=run.output_tokens,
        length_spread=0.5,
        concurrency=run.concurrency,
    )
    assert run.concurrency > 16
    assert requests / simulation.request_rate_per_s == pytest.approx(run.duration_s, rel=0.15)
