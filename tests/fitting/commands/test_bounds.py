import itertools
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import roofcast
from roofcast.estimators.kernel.work import benchmark_work, operator_work
from roofcast.models.base.ops import Conv
from roofcast.models.hardware.devices import load_device

FLOPS_PER_US, BYTES_PER_US = 989e6, 3350e3  # an H100
SQUARE = {"op": "gemm", "m": 8192, "n": 8192, "k": 8192}
SQUARE_US = 2 * 8192**3 / FLOPS_PER_US


def test_fusing_a_thin_network_leaves_only_its_weights_input_and_output():
    with torch.device("meta"):
        network = nn.Sequential(
            nn.Linear(64, 256, bias=False), nn.ReLU(), nn.Linear(256, 32, bias=False)
        ).bfloat16()
        found = roofcast.bound(network, torch.empty(10**5, 64, dtype=torch.bfloat16), gpu="h100")
    outside_bytes = 2 * (10**5 * (64 + 32) + 256 * (64 + 32))
    assert found.fused_us == pytest.approx(outside_bytes / BYTES_PER_US)
    assert found.unfused_us == pytest.approx((outside_bytes + 4 * 2 * 10**5 * 256) / BYTES_PER_US)
    assert found.bound_by == "memory" and found.estimated_us > found.unfused_us


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(8, 64, 3, 2, 1),
            nn.Conv2d(64, 64, (5, 3), padding="same", groups=4),
            nn.ConvTranspose2d(64, 64, 2, 2),
        )

    def forward(self, images):
        tokens = self.stem(images).flatten(2).mT.unsqueeze(1).contiguous()
        return nn.functional.scaled_dot_product_attention(tokens[:, :, :256], tokens, tokens)


def test_a_modules_flops_are_those_that_torch_counts():
    with FlopCounterMode(display=False) as counter, torch.device("meta"):
        Mixed()(torch.empty(2, 8, 32, 32))
    found = roofcast.bound(Mixed(), torch.empty(2, 8, 32, 32), gpu="h100")
    assert found.flops == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_only_the_gathered_rows_of_a_table_are_read():
    with torch.device("meta"):
        table = nn.Embedding(10**6, 1024)
    found = roofcast.bound(table, torch.zeros(100, dtype=torch.long), gpu="h100")
    assert found.fused_us == pytest.approx((2 * 100 * 4096 + 800) / BYTES_PER_US)


def test_scores_follow_their_definitions():
    times = [(2, 2), (1.25, 5), (4, 2)]
    rows = [
        SQUARE
        | {"id": f"k{m}", "measured_time_us": m * SQUARE_US, "baseline_time_us": b * SQUARE_US}
        for m, b in times
    ]
    found = roofcast.bound(rows, gpu="h100", threshold=1.5)
    assert [o.share_of_bound for o in found.operators] == pytest.approx([0.5, 0.8, 0.25], rel=1e-3)
    assert [o.sol_score for o in found.operators] == pytest.approx([0.5, 4 / 4.25, 0.25], rel=1e-3)
    assert (found.geometric_mean_speedup, found.share_above_threshold) == pytest.approx(
        (2 ** (1 / 3), 1 / 3)
    )
    assert not found.warnings


def test_a_claim_that_beats_physics_is_flagged(write, run):
    done = run(
        "bound",
        write("ops.csv", "op,m,n,k\ngemm,8192,8192,8192"),
        "--gpu h100 --measured 0.5ms --baseline 2ms",
    )
    assert done.status == 0 and "cannot take 500 us" in done.out and "SOL score" not in done.out


def test_a_cpus_page_faults_are_fitted_and_charged_only_to_large_outputs(write, tmp_path):
    facts = "sms = 2\nmemory_mib = 8192\nbandwidth_gb_s = 30\nfp16_tflops = 0.4\nfp32_tflops = 0.4"
    cpu = write("cpu.toml", f'format = 1\nvendor = "CPU"\ntdp_w = 100\n{facts}')

    def true_us(m, n, k):
        """300 GFLOP/s, and new pages at 2 GB/s."""
        return 2 * m * n * k / 3e5 + (4 * m * n >= 2**25) * 4 * m * n / 2e3

    shapes = itertools.product((512, 2048), (1024, 3072, 8192, 20480), (256, 512, 1024))
    lines = [f"{cpu},gemm,fp32,1,{m},{n},{k},{true_us(m, n, k)}" for m, n, k in shapes]
    table = write("cpu.csv", "\n".join(["gpu,op,dtype,cold,m,n,k,measured_time_us", *lines]))
    roofcast.calibrate(table, out=(fitted := tmp_path / "cpu.json"))
    for m, n, k in ((1000, 8000, 300), (1000, 50000, 300)):
        row = {"op": "gemm", "dtype": "fp32", "m": m, "n": n, "k": k}
        found = roofcast.bound([row], gpu=cpu, calibration=fitted)
        assert found.estimated_us == pytest.approx(true_us(m, n, k), rel=0.1)


def test_only_a_gpu_convolves_by_winograds_method():
    gpu, conv = load_device("h100"), Conv("conv", "fp32", 64, 56, 256, 256, 3, 1, 1)
    cpu = replace(gpu, vendor="CPU")
    assert benchmark_work(conv, gpu) == operator_work(conv, gpu)
    assert benchmark_work(conv, cpu).arithmetic_s == pytest.approx(
        conv.flops / cpu.flops_per_s("fp32")
    )


def test_a_cold_row_has_the_time_and_power_that_predict_gives(write):
    table = write("k.csv", "gpu,op,dtype,m,n,cold,calls\nrtx-4090,add,fp32,1000,4000,1,2")
    (alone,), found = roofcast.predict("kernels", table), roofcast.bound(table, gpu="rtx-4090")
    assert found.bytes_moved == 2 * 3 * 4 * 1000 * 4000
    assert found.estimated_us == pytest.approx(2 * alone["time_us"], rel=1e-5)
    assert found.estimated_us > found.unfused_us
    assert found.power_w == pytest.approx(alone["power_w"], rel=1e-5)
    assert found.energy_j == pytest.approx(found.power_w * found.estimated_us / 1e6)


@pytest.mark.parametrize("arguments", [("kernels", [SQUARE]), ([1], "cases.csv")])
def test_predict_refuses_what_is_no_kind_or_no_file(arguments):
    with pytest.raises(roofcast.InputError):
        roofcast.predict(*arguments)


def test_a_table_of_no_operators_is_refused(write):
    with pytest.raises(roofcast.InputError, match="no operator"):
        roofcast.bound(write("ops.csv", "op,m,n,k\n"), gpu="h100")


EVERY_OPERATOR = [
    {"op": "gemm", "dtype": "bf16", "m": 16, "n": 4096, "k": 4096},
    {"op": "gemm", "dtype": "fp8", "m": 8192, "n": 8192, "k": 8192},
    {"op": "moe", "m": 512, "n": 2048, "k": 4096, "experts": 8, "top_k": 2},
    {"op": "attention_prefill", "batch": 4, "seq_len": 4096, "heads": 32, "head_dim": 128},
    {"op": "attention_decode", "batch": 32, "seq_len": 2048, "heads": 32, "head_dim": 128},
    {"op": "conv2d", "dtype": "fp32", "batch": 64, "image_size": 56, "k": 256, "n": 256}
    | {"kernel_size": 3},
    *({"op": op, "dtype": "fp32", "m": 1024, "n": 2048} for op in ("add", "gelu", "layernorm")),
]


@pytest.mark.parametrize("gpu", ["l40s", "l4", "rtx-4090", "rtx-5090", "h200", "b300", "mi300x"])
def test_no_estimate_is_below_its_bound(gpu):
    found = roofcast.bound(EVERY_OPERATOR, gpu=gpu)
    assert all(each.bound_us <= each.estimated_us for each in found.operators)
    assert found.fused_us <= found.unfused_us <= found.estimated_us_low <= found.estimated_us


def test_an_add_that_would_fit_in_l2_is_estimated_as_cold_like_its_bound():
    found = roofcast.bound([{"op": "add", "dtype": "fp32", "m": 1024, "n": 2048}], gpu="l40s")
    assert found.unfused_us == pytest.approx(3 * 4 * 1024 * 2048 / 864e3)
    assert 1.05 < found.estimated_us / found.unfused_us < 3
