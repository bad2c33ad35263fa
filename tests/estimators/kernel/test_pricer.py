import pytest

from roofcast.estimators.kernel.constants import Library
from roofcast.estimators.kernel.pricer import Pricer
from roofcast.models.base.ops import Gemm
from roofcast.models.hardware.devices import load_device
from roofcast.models.records.calibration import Calibration, load_calibration

H100 = load_device("h100")
GEMV = Gemm("", "bf16", 1, 32768, 32768)  # It only streams 2 GiB of weights.


def test_a_library_gets_its_own_constants_and_any_other_the_fastest():
    calibration = Calibration(
        kernels={
            "gemm/16bit": {H100.id: {"memory": 0.8, "overlap": 8}},
            "gemm/16bit in torch bf16": {H100.id: {"memory": 0.4, "overlap": 8}},
        }
    )
    for library, share in ((None, 0.8), (Library("vllm"), 0.8), (Library("torch"), 0.4)):
        time_s = Pricer(H100, calibration, library).time_s(GEMV)
        assert time_s == pytest.approx(2**31 / 3.35e12 / share, rel=0.02)


def test_the_trees_apply_only_when_asked_for():
    op = Gemm("", "bf16", 300, 4096, 4096)
    plain, learned = (Pricer(H100, load_calibration(), Library("vllm"), on) for on in (False, True))
    assert plain.time_s(op) == plain.roofline_s(op) == learned.roofline_s(op)
    assert learned.time_s(op) != plain.time_s(op)
