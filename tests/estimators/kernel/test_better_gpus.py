"""A GPU that is at least another's equal in every respect is never estimated to be slower."""

import itertools
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import roofcast
from roofcast.estimators.kernel.constants import Library
from roofcast.estimators.kernel.pricer import Pricer
from roofcast.estimators.serving.step import NO_PROMPTS, StepCosts
from roofcast.fitting.rows.training import case_reader
from roofcast.models.base.ops import AttentionOp, Collective, Conv, Gemm, Moe, Rowwise
from roofcast.models.base.sequence_ops import (
    CausalConv,
    DeltaRule,
    IndexerScores,
    IndexerTopK,
    SparseAttention,
)
from roofcast.models.base.settings import build
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.hardware.devices import catalogue, load_device
from roofcast.models.hardware.edits import Hardware
from roofcast.models.records.calibration import load_calibration
from roofcast.models.scenarios.options import parse_options
from roofcast.models.serving.deployment import Deployment
from roofcast.models.serving.resolve import resolve
from roofcast.profilers.importers import rows_from_dicts

PEAKS = ("fp32_tflops", "tf32_tflops", "fp16_tflops", "bf16_tflops", "fp8_tflops", "fp4_tflops")
FIGURES = (*PEAKS, "sms", "boost_mhz", "bandwidth_gb_s", "l2_mib", "tdp_w")
LINKS = ("link_gb_s", "host_link_gb_s", "network_gb_s")
ROUNDING = 3e-3  # a calibration keeps four digits, and a decode's slope is carried to long contexts


def dominates(a, b, figures=FIGURES):
    """From the datasheets alone. A clock that no datasheet states is not compared."""
    pairs = [(getattr(a, name) or 0, getattr(b, name) or 0) for name in figures]
    if not (a.boost_mhz and b.boost_mhz):
        del pairs[figures.index("boost_mhz")]
    is_kin = a.architecture.removesuffix(" Ultra") == b.architecture.removesuffix(" Ultra")
    is_kin &= (a.cuda_capability or 0) // 12 == (b.cuda_capability or 0) // 12  # RTX Blackwell's SM
    return is_kin and all(own >= other for own, other in pairs)


def pairs(figures=FIGURES):
    both = itertools.permutations(catalogue().values(), 2)
    return [(a, b) for a, b in both if dominates(a, b, figures)]


def improved():
    """A user's own devices, each a GPU of the catalogue with one thing made better."""
    found = []
    for gpu in map(load_device, ("h100", "b200", "l4", "rtx-3090", "a100-pcie-40gb")):
        for names in (["bandwidth_gb_s"], ["tdp_w"], ["boost_mhz"], ["l2_mib"], ["sms"], PEAKS):
            raised = {name: value * 1.25 for name in names if (value := getattr(gpu, name))}
            found.append((replace(gpu, id=f"{gpu.id} with more {names[0]}", **raised), gpu))
        for edit in ("scale_compute", "scale_bandwidth"):
            found.append((Hardware(**{edit: 1.6}).edited(gpu), gpu))
    return found


def assert_in_order(times, ranked):
    times = cache(times)
    ratios = {(a.id, b.id): np.divide(times(a), times(b)) for a, b in ranked}
    slower = {key: (r.max(), r.argmax()) for key, r in ratios.items() if r.max() > 1 + ROUNDING}
    assert not slower


def test_the_pairs_include_those_that_were_seen_reversed():
    found = {(a.id, b.id) for a, b in pairs()}
    assert found >= {
        ("h200-sxm", "h100-sxm"),
        ("a100-pcie-80gb", "a100-pcie-40gb"),
        ("b300", "b200"),
        ("gb300", "gb200"),
        ("mi325x", "mi300x"),
    }


def kernels():
    rng = np.random.default_rng(0)
    m, k, n, few = (np.round(2 ** rng.uniform(2, most, 60)) for most in (15, 14, 14, 6))
    vllm, trtllm, torch = Library("vllm", "0.24.0"), Library("trtllm"), Library("torch")
    heads = (32.0, 8.0, 128.0, 128.0)
    prompts = {"decode": False, "batch": few, "new": m}
    scan = {"state_dtype": "fp32", "heads": 16, "groups": 8, "head_dim": 128, "state_size": 128}
    return [
        (Gemm("", "bf16", m, 16 * k, n), vllm),
        (Gemm("", "fp8", m, k, 16 * n), trtllm),
        (Gemm("", "int4", m, k, 16 * n), trtllm),
        (Gemm("", "fp32", m, k, n, few), torch),
        (Moe("", "bf16", m, k, n, 64.0, 4.0), vllm),
        (AttentionOp("", "bf16", "bf16", True, few, 1, m, *heads), vllm),
        (AttentionOp("", "bf16", "fp8", False, few, m, 0, *heads), trtllm),
        (Rowwise("softmax", "fp32", m, n), torch),
        (Conv("", "fp32", few, 56.0, 64.0, n, 1.0), torch),
        (DeltaRule("", "bf16", **prompts, **scan), vllm),
        (DeltaRule("", "bf16", **prompts, **scan, fused=True), vllm),
        (DeltaRule("", "bf16", decode=True, batch=k, new=1, **scan), vllm),
        (CausalConv("", "bf16", **prompts, channels=n, kernel_size=4), vllm),
        (IndexerScores("", "fp8", **prompts, prefix=k, heads=32, head_dim=128), vllm),
        (IndexerTopK("", "fp32", **prompts, prefix=k, top_k=2048), vllm),
        (SparseAttention("", "bf16", "bf16", False, few, m, k, 64, 1, 576, 512, 2048, True), vllm),
        (AttentionOp("", "bf16", "bf16", False, few, m, 0, 8, 8, 192, 128, expanded=True), trtllm),
    ]


def corrected_s(op, device, library, warm):
    """Before the search over doublings, which takes long and only picks the least of these."""
    return Pricer(device, load_calibration(), library, trees=True).time_s(op, warm)


def test_kernels():
    asked = kernels()

    def times_s(device):
        return [corrected_s(op, device, library, True) for op, library in asked]

    assert_in_order(times_s, pairs() + improved())


def test_collectives():
    kinds = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
    ops = [Collective("", kind, 2.0 ** np.arange(10, 31), n) for kind in kinds for n in (2, 4)]

    def times_s(device):
        return [corrected_s(op, device, Library("nccl"), False) for op in ops]

    def wiring(device):
        return device.link, device.is_desktop

    assert_in_order(times_s, [(a, b) for a, b in pairs(FIGURES + LINKS) if wiring(a) == wiring(b)])


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("llama-3.1-8b", {}),
        ("qwen3-0.6b", {"engine": "sglang"}),
        ("qwen3-30b-a3b", {"engine": "trtllm", "weight_dtype": "fp8", "kv_dtype": "fp8"}),
        ("llama-3.2-3b", {"engine": "llama.cpp", "weight_dtype": "q4_0"}),
        ("qwen3-32b", {"engine_version": "0.6.3", "weight_dtype": "int4", "tp": 2}),
    ],
)
def test_serving_steps(model, options):
    limits = {"gpu": "h100", "max_num_seqs": 256, "max_batched_tokens": 4096, "context": 4096}
    deployment = build(Deployment, parse_options(limits | options))
    config, calibration = resolve(load_model(model), deployment), load_calibration()

    def times_ps(device):
        own = replace(config, device=device)
        costs, found = StepCosts(own, calibration), []
        for decodes, length in itertools.product((1, 8, 64, 160, 256), (100, 4000, 30000, 128000)):
            attention = costs.decode_attention_ps(decodes, decodes * length)
            found.append(costs.step_ps(decodes, *attention, NO_PROMPTS)[0])
        for tokens, prefix in itertools.product((30, 200, 400, 1000, 4096), (0, 3000, 128000)):
            prompts = (1, tokens, costs.prefill_attention_ps(tokens, prefix), tokens, 1)
            found.append(costs.step_ps(0, 0, 0, prompts)[0])
        return found

    figures = FIGURES + ("int8_tops",) * bool(config.engine.integer_gemms)  # A B300 has little.
    ranked = pairs(FIGURES + LINKS) if "tp" in options else pairs(figures) + improved()
    assert_in_order(times_ps, ranked)


@pytest.mark.parametrize(
    ("model", "batch", "better", "worse"),
    [
        ("llama-3.1-8b", 32, "h200", "h100"),
        ("llama-3.1-8b", 32, "a100-pcie-80gb", "a100-pcie-40gb"),
        ("qwen3-0.6b", 1, "b300", "b200"),
    ],
)
def test_estimates(model, batch, better, worse):
    fast, slow = (
        roofcast.estimate(model, gpu=gpu, batch=batch, input_tokens=1024, output_tokens=128)
        for gpu in (better, worse)
    )
    assert fast.ttft_ms <= slow.ttft_ms and fast.tpot_ms <= slow.tpot_ms


@pytest.mark.parametrize(
    "job",
    [
        {"model": "llama-3.2-1b", "framework": "torchtitan", "gpus": 1, "seq_len": 4096},
        {"model": "qwen3-0.6b", "framework": "transformers", "method": "lora", "seq_len": 256},
        {"model": "llama-3.2-3b", "framework": "megatron", "gpus": 4, "tp": 2, "seq_len": 2048},
    ],
)
def test_training_steps(job):
    calibration = load_calibration()
    read = case_reader(cache(load_model), calibration)

    def times_s(device):
        (row,) = rows_from_dicts("job", [job | {"gpu": device.id, "micro_batch": 2}])
        return read(row).critical_path(calibration).step_s

    assert_in_order(times_s, pairs(FIGURES + LINKS) if "tp" in job else pairs())


@pytest.mark.parametrize("job", [{"batch": 1}, {"batch": 64, "train": True}])
def test_graphs(job):
    def time_s(device):
        return roofcast.graph("resnet50", gpu=device.id, dtype="fp16", **job).step_s

    assert_in_order(time_s, pairs())
