import itertools
from dataclasses import replace

import numpy as np
import pytest

from roofcast import InputError
from roofcast.estimators.kernel import constants
from roofcast.estimators.kernel.constants import Library
from roofcast.estimators.kernel.learned.doublings import fastest_of_doublings
from roofcast.estimators.kernel.learned.forest import Forest
from roofcast.estimators.kernel.timer import KernelTimer
from roofcast.fitting.fits.corrections import export_trees
from roofcast.models.base.ops import AttentionOp, Collective, Conv, Gemm, Moe, Rowwise
from roofcast.models.hardware.devices import load_device
from roofcast.models.records.calibration import load_calibration

GPUS = ("h100", "b200", "l4", "mi300x", "t4")


@pytest.fixture(scope="module")
def timer():
    return KernelTimer(load_calibration())


def sizes(seed, *bits):
    rng = np.random.default_rng(seed)
    return [np.round(2 ** rng.uniform(0, most, 12)) for most in bits]


def operators():
    """Each with its library, and the sizes that may double."""
    m, k, n, few = sizes(0, 14, 8, 8, 5)
    k, n = 64 * k, 64 * n
    vllm, torch = Library("vllm", "0.24.0"), Library("torch")
    heads = (32.0, 8.0, 128.0, 128.0)
    return [
        (Gemm("gemm", "bf16", m, k, n), vllm, ["m", "n", "k"]),
        (Gemm("gemm", "fp8", m, k, n), Library("trtllm"), ["m"]),
        (Gemm("gemm", "fp32", m, k, n, few), torch, ["m", "batch"]),
        (Moe("moe", "bf16", m, k, n, 64.0, 4.0), vllm, ["m", "n", "k"]),
        (
            AttentionOp("", "bf16", "bf16", True, few, 1, m, *heads),
            vllm,
            ["batch", "prefix", "heads", "kv_heads"],
        ),
        (AttentionOp("", "bf16", "fp8", False, few, m, 0, *heads), vllm, ["batch", "new", "heads"]),
        (Rowwise("softmax", "fp32", m, n), torch, ["m", "n"]),
        (Conv("conv2d", "fp32", few, 56.0, 64.0, n, 1.0), torch, ["batch", "inputs", "outputs"]),
        (Collective("", "all_gather", m * k, 4), Library("nccl"), ["size_bytes"]),
    ]


@pytest.mark.parametrize("gpu", GPUS)
def test_twice_the_work_never_takes_less_time(timer, gpu):
    device = load_device(gpu)
    for op, library, names in operators():
        times_s = timer.time_s(op, device, library)
        for name in names:
            doubled = replace(op, **{name: 2 * getattr(op, name) + (name == "prefix")})
            assert (timer.time_s(doubled, device, library) >= times_s * (1 - 1e-9)).all(), name


@pytest.mark.parametrize("gpu", GPUS)
def test_with_cold_data_no_corrected_time_beats_the_datasheet(timer, gpu):
    device = load_device(gpu)
    for op, library, _ in operators()[:-1]:
        bound_s = np.maximum(
            op.flops / device.flops_per_s(op.dtype) / (2.25 if isinstance(op, Conv) else 1),
            op.bytes_moved / device.bytes_per_s,
        )
        assert (timer.time_s(op, device, library, warm=False) >= bound_s * (1 - 1e-9)).all()


@pytest.mark.parametrize("max_shapes", [40_000, 0])
def test_the_fastest_of_doublings_equals_trying_them_all(monkeypatch, max_shapes):
    monkeypatch.setattr("roofcast.estimators.kernel.learned.doublings._MAX_SHAPES", max_shapes)

    def least(op):
        return op.m * op.n / 500

    def jagged(op):
        return least(op) + 2 + np.sin(op.m * 1.7 + op.n * 0.9)

    m, n = sizes(1, 9, 4)
    expected = [
        min(
            jagged(Rowwise("add", "fp32", a << i, b << j))
            for i, j in itertools.product(range(14), repeat=2)
        )
        for a, b in np.array([m, n], int).T.tolist()
    ]
    op = Rowwise("add", "fp32", m, n)
    assert fastest_of_doublings(op, jagged, least) == pytest.approx(expected)
    assert (expected < jagged(op)).any()


def test_packed_trees_predict_what_scikit_learn_does():
    from sklearn.ensemble import HistGradientBoostingRegressor

    rows = np.random.default_rng(0).normal(size=(3000, 4)).astype(np.float32).astype(float)
    targets = np.sin(3 * rows[:, 0]) * rows[:, 1] + (rows[:, 2] > 0.3)
    model = HistGradientBoostingRegressor(max_iter=30, max_leaf_nodes=64, min_samples_leaf=3)
    packed = export_trees(model.fit(rows[:2000], targets[:2000])).packed()
    rows[:, 3] = 0.5
    assert Forest(packed, 4)(rows) == pytest.approx(model.predict(rows), abs=1e-3)
    for damaged in (packed[:200], "", "not trees"):
        with pytest.raises(InputError, match="damaged"):
            Forest(damaged, 4)


def test_an_unmeasured_gpu_with_less_power_reaches_less_of_its_peak():
    device, calibration = load_device("a10"), load_calibration()
    full, less = (
        constants.kernel_constants(calibration, "gemm/16bit", replace(device, tdp_w=watts)).compute
        for watts in (200, 25)
    )
    assert less == pytest.approx(full / 2)  # power goes as the clock cubed
