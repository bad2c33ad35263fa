import pytest

import roofcast
from roofcast.ideas.training.rollout_pipeline import Setup, run

TRAFFIC = {"model": "qwen3-4b", "gpu": "h100", "input_tokens": 128, "output_tokens": 512}
JOB = {**TRAFFIC, "generators": 2, "trainers": 2, "steps": 1000, "rollouts": 64}


def test_generating_agrees_with_the_simulator():
    served = roofcast.simulate(**TRAFFIC, requests=32)
    expected_s = 32 * 512 / served.output_tokens_per_s
    assert run(Setup(**JOB))["generating_s"] == pytest.approx(expected_s, rel=0.1)


@pytest.mark.parametrize("ahead", [0, 1, 4])
def test_its_hours_are_those_of_a_schedule_run_step_by_step(ahead):
    found = run(Setup(**JOB, steps_ahead=ahead))
    written_s, trained_s = 0.0, [0.0] * (ahead + 1)
    for _ in range(JOB["steps"]):
        written_s = max(written_s, trained_s[-1 - ahead]) + found["generating_s"]
        trained_s.append(max(written_s, trained_s[-1]) + found["training_s"])
    total_s = trained_s[-1] + JOB["steps"] * found["syncing_s"]  # both pools stop for new weights
    assert found["gpu_hours"] == pytest.approx(4 * total_s / 3600, rel=0.002)
