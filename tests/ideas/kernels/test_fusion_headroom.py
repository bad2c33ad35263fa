import pytest

import roofcast
from roofcast.ideas.kernels.fusion_headroom import Setup, Task, run
from roofcast.models.base.errors import InputError

PRODUCT = {"op": "gemm", "m": 4000, "k": 4000, "n": 4000}
CONV = {
    "op": "conv2d",
    "batch": 10,
    "image_size": 21,
    "k": 3,
    "n": 8,
    "kernel_size": 3,
    "stride": 2,
}


def answer(product=PRODUCT, then=("relu", "add"), **options):
    tasks = [Task(product=product, then=list(then))]
    return run(Setup(gpu="a100-sxm-40gb", tasks=tasks, **options))


def bound_us(*task, **options):
    found = answer(*task, **options)
    return found["baseline_us"] / found["mean_speedup"]


def test_the_fused_bound_is_the_products_at_the_tf32_peak():
    assert bound_us() == pytest.approx(2 * 4000**3 / 156e6)


@pytest.mark.parametrize(("product", "outputs"), [(PRODUCT, 4000**2), (CONV, 10 * 8 * 10 * 10)])
def test_unfused_kernels_move_the_output_again(product, outputs):
    added_us = bound_us(product, fused=False) - bound_us(product)
    assert added_us == pytest.approx((2 + 3) * 4 * outputs / 1555e3)


def test_a_compiled_baseline_keeps_one_further_kernel():
    assert answer(compiled=True)["baseline_us"] == answer(then=["relu"])["baseline_us"]


def test_a_lone_product_can_gain_only_its_distance_from_the_roof():
    plain = roofcast.bound([PRODUCT | {"dtype": "fp32"}], gpu="a100-sxm-40gb")
    found = answer(then=[], tuned_dtype="fp32")
    assert found["mean_speedup"] == pytest.approx(plain.estimated_us / plain.fused_us)


@pytest.mark.parametrize("product", [{}, {"op": "gemm", "m": 4}, PRODUCT | {"m": "4000"}])
def test_a_faulty_product_is_refused(product):
    with pytest.raises(InputError):
        answer(product)
