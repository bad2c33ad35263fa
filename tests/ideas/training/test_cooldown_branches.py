import pytest

from roofcast.ideas.training.cooldown_branches import Setup, run
from roofcast.models.checkpoints.catalogue import load_model

JOB = {"model": "qwen3-0.6b", "gpu": "h100", "gpus": 1, "seq_len": 512, "global_batch": 8}


def study(ratios, share):
    return run(Setup(**JOB, micro_batch=8, tokens_per_parameter=ratios, cooldown_share=share))


def test_it_trains_each_distinct_step_once():
    lengths, steps = (20, 40, 100), set()
    for length in lengths:  # a step is the trunk's until its run starts to cool
        steps |= {(step, length if step >= 0.75 * length else None) for step in range(length)}
    expected = len(steps) * load_model(JOB["model"]).parameters
    assert study(list(lengths), 0.25)["tokens"] == pytest.approx(expected)


def test_from_scratch_it_costs_the_sum_of_its_runs():
    apart = sum(study([ratio], 0.1)["gpu_hours"] for ratio in (5, 15))
    assert study([5, 15], 1)["gpu_hours"] == pytest.approx(apart)
