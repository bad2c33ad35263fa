"""A trace's totals equal those of Holistic Trace Analysis. docs/oracles.md has the definitions."""

import pytest

import roofcast
from oracles.answers import read_answers


@pytest.mark.parametrize("answer", read_answers("hta"), ids=lambda answer: answer["file"])
def test_kernel_idle_and_communication_totals_agree(shared, answer):
    found = roofcast.inspect(next(shared.glob(f"*/{answer['file']}")))
    assert found.kernels == answer["kernels"]
    communication_us = answer["nccl_us"] + answer["own_all_reduce_us"]
    assert (found.kernel_us, found.span_us, found.gpu_idle_us, found.communication_us) == (
        pytest.approx(
            (answer["kernel_us"], answer["span_us"], answer["idle_us"], communication_us), abs=0.01
        )
    )
    overlap_percent = 100 * found.overlapped_us / (found.communication_us or 1)
    assert overlap_percent == pytest.approx(answer["overlap_percent"], abs=0.01)
    assert found.gpu_idle_us == pytest.approx(answer["idle_as_given_us"], rel=0.006)
