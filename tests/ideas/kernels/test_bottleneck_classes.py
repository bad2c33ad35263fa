import pytest

from roofcast.ideas.kernels.bottleneck_classes import Setup, run


@pytest.mark.parametrize(
    ("kernel", "bound_by"),
    [
        ({"op": "gemm", "m": 4096, "n": 4096, "k": 4096}, "compute"),
        ({"op": "add", "m": 4096, "n": 4096}, "memory"),
        ({"op": "add", "m": 4, "n": 4}, "latency"),
    ],
)
def test_it_names_the_bottleneck(kernel, bound_by):
    assert run(Setup(gpu="t4", **kernel))["bound_by"] == bound_by


def test_a_sum_moves_three_tensors_within_the_rated_power():
    found = run(Setup(gpu="t4", op="add", m=4000, n=4000))
    assert found["bytes_moved"] == 192e6
    assert found["fused_us"] == pytest.approx(600)
    assert found["bandwidth_share"] == pytest.approx(600 / found["estimated_us"])
    assert 0 < found["energy_j"] <= 70e-6 * found["estimated_us"]
