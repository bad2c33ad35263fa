import itertools

import pytest

from roofcast.ideas.training.lazy_checkpoints import Setup, period_s, run


def test_the_period_equals_a_step_by_step_run():
    for steps, copy_s, write_s in itertools.product((1, 3), (0.5, 5), (1, 4, 20)):
        now_s, stored_s, starts_s = 0.0, 0.0, []
        for _ in range(5):
            now_s = max(now_s, stored_s)
            starts_s.append(now_s)
            copied_s, stored_s = now_s + copy_s, now_s + max(copy_s, write_s)
            for _ in range(steps):
                now_s = max(now_s + 2, copied_s)
        assert period_s(2, steps, copy_s, write_s, True) == starts_s[-1] - starts_s[-2]


def test_a_blocking_checkpoint_stalls_for_twelve_bytes_a_parameter():
    job = {"tp": 2, "pp": 2, "seq_len": 512, "batch": 8, "checkpoint_every_steps": 100}
    job |= {"model": "llama-3.2-1b", "gpu": "l40s", "node_storage_gb_s": 1, "network_gb_s": 5}
    assert run(Setup(**job, lazy=False))["stall_s"] == pytest.approx(12 * 1.2358 / 2, rel=1e-3)
    assert run(Setup(**job))["stall_s"] == pytest.approx(0, abs=1e-9)
