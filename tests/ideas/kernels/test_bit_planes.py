import pytest

from roofcast.ideas.kernels.bit_planes import Setup, run
from roofcast.models.base.errors import InputError


def answer(gpu="a100-sxm-80gb", m=16384, weight_bits=1, input_bits=1):
    return run(
        Setup(gpu=gpu, m=m, k=16384, n=16384, weight_bits=weight_bits, input_bits=input_bits)
    )


def test_each_pair_of_planes_runs_at_the_datasheets_binary_peak():
    assert answer(weight_bits=3, input_bits=2)["bound_us"] == pytest.approx(6 * 2**43 / 4992e6)


def test_one_row_waits_for_its_weights():
    found = answer(m=1, weight_bits=2)
    assert found["bound_by"] == "memory"
    assert found["moved_bytes"] == pytest.approx(64 * 2**20, rel=0.002)


def test_a_gpu_without_binary_tensor_cores_is_refused():
    with pytest.raises(InputError, match="1-bit tensor cores"):
        answer("mi300x")
