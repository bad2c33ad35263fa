import pytest

import roofcast
from roofcast.ideas.kernels.packed_weights import Setup, run


@pytest.mark.parametrize("m", [1, 4096])
def test_eight_bits_agree_with_the_shipped_type(m):
    shape = {"m": m, "k": 4096, "n": 4096}
    shipped = roofcast.bound([shape | {"op": "gemm", "dtype": "int8_weights"}], gpu="a10")
    found = run(Setup(gpu="a10", weight_bits=8, **shape))
    assert found["bound_us"] == pytest.approx(shipped.fused_us, rel=0.001)
    assert found["bound_by"] == shipped.bound_by


def test_a_column_holds_its_bits_and_one_scale():
    found = run(Setup(gpu="a10", m=1, k=64, n=1, weight_bits=5))
    assert found["weight_bytes"] == 40 + 2
