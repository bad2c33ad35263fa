from dataclasses import replace

import pytest

from roofcast.ideas.systems.scattered_gpus import Setup, run

IDLE = Setup(
    gpu="rtx-4090",
    model="llama-3.2-1b",
    other_gpus=[],
    gpus=32,
    regions=1,
    tasks=4000,
    load=0.1,
    task_s=3600,
    slack=(2, 2),
    data_gb=0,
    near_gb_s=1,
    far_gb_s=0.001,
    mtbf_h=(3, 3),
)


def test_a_task_races_its_gpus_life():
    """Of two exponential times with means 1 and 3, the first is shorter three times in four."""
    assert run(IDLE)["completed_share"] == pytest.approx(0.75, abs=0.02)


def test_only_an_aware_policy_keeps_tasks_near_their_data():
    setup = replace(IDLE, regions=2, data_gb=100, mtbf_h=(1e9, 1e9))
    assert run(setup)["completed_share"] == pytest.approx(1, abs=0.01)
    assert run(replace(setup, policy="fastest"))["completed_share"] == pytest.approx(0.5, abs=0.03)
