import pytest

from roofcast.ideas.kernels.atomic_sum import Setup, run


def test_atomics_bound_a_naive_sum_and_memory_a_blocked_one():
    values = 1_695_000  # a millisecond of the RTX 3090's clocks
    naive = run(Setup(gpu="rtx-3090", values=values))
    blocked = run(Setup(gpu="rtx-3090", values=values, values_per_atomic=1000))
    assert naive == {"bound_us": pytest.approx(1000), "bound_by": "atomics"}
    assert blocked == {"bound_us": pytest.approx(6.78e6 / 936e3), "bound_by": "memory"}
