"""What engines resolve their settings to, and the memory that they then hold.

Expected values are what vLLM's and SGLang's own resolvers gave, or are counted by hand.
"""

import re

import numpy as np
import pytest

import roofcast
from roofcast.estimators.memory.kv_pool import kv_pool
from roofcast.estimators.memory.sglang_pool import static_fraction
from roofcast.estimators.memory.startup import max_startable_sequences, startup_error
from roofcast.estimators.serving.step import StepCosts
from roofcast.models.base.settings import build
from roofcast.models.base.units import GIB, MIB
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.records.calibration import load_calibration
from roofcast.models.serving.cuda_graphs import captured_graphs
from roofcast.models.serving.deployment import Deployment
from roofcast.models.serving.resolve import resolve, resolve_prefill

LLAMA = "llama-3.1-8b"
HYBRID = "qwen3.5-27b"
SGLANG = {"engine": "sglang"}
FEW_REQUESTS = {"input_tokens": 100, "output_tokens": 4, "requests": 60}


def config(model=LLAMA, has_adapters=False, **options):
    deployment = build(Deployment, {"gpu": "h100"} | options)
    return resolve(load_model(model), deployment, has_adapters=has_adapters)


def pool_gib(*arguments, **options):
    return kv_pool(config(*arguments, **options), load_calibration()).size_bytes / GIB


def prompt_step_s(own, tokens):
    costs = StepCosts(own, load_calibration())
    return costs.step_ps(0, 0, 0, (1, tokens, 0, tokens, 1))[0] / 1e12


@pytest.mark.parametrize(
    ("options", "decode", "prefill"),
    [
        ({}, 512, 512),
        ({"max_num_seqs": 48, "max_batched_tokens": 384}, 96, 96),
        ({"max_num_seqs": 50}, 96, 96),
        ({"max_batched_tokens": 300}, 300, 300),
        ({"max_num_seqs": 48, "max_batched_tokens": 384, "max_graph_tokens": 512}, 384, 384),
        ({"max_num_seqs": 48, "engine_version": "0.9.2"}, 512, 512),
        ({"max_num_seqs": 48, "model": "gpt-oss-20b"}, 1024, 1024),
        ({"gpu": "b200"}, 1024, 8192),
        ({"gpu": "b300", "max_num_seqs": 48, "max_batched_tokens": 384}, 48, 384),
        ({"gpu": "rtx-5090"}, 512, 512),
        ({"cuda_graphs": False}, 0, 0),
        (SGLANG, 256, 8192),
        (SGLANG | {"model": "llama-2-7b"}, 256, 4096),
        (SGLANG | {"tp": 4}, 512, 8192),
        (SGLANG | {"max_num_seqs": 2048}, 2048, 8192),
        (SGLANG | {"max_num_seqs": 2048, "max_graph_tokens": 100}, 100, 8192),
        (SGLANG | {"gpu": "mi300x"}, 512, 0),
        (SGLANG | {"max_num_seqs": 2048, "engine_version": "0.5.9"}, 256, 0),
    ],
)
def test_the_largest_graphs_follow_the_limits(options, decode, prefill):
    graphs = captured_graphs(config(**options))
    assert (graphs.decode.max_tokens, graphs.prefill.max_tokens) == (decode, prefill)


def test_a_step_is_padded_to_the_next_graph_and_not_past_the_last():
    tokens = np.array([0.0, 3, 9, 257, 512, 513, 1025])
    usual = captured_graphs(config()).prefill
    assert usual.padded(tokens).tolist() == [0, 4, 16, 272, 512, 513, 1025]
    sglang = captured_graphs(config(**SGLANG)).prefill
    assert sglang.padded(tokens).tolist() == [0, 4, 12, 288, 512, 576, 1280]


def test_a_small_limit_slows_prompts_until_larger_graphs_are_paid_for():
    small = {"model": "qwen3-0.6b", "max_num_seqs": 48}
    usual_s = prompt_step_s(config("qwen3-0.6b"), 384)
    assert prompt_step_s(config(**small), 384) > 1.2 * usual_s
    assert prompt_step_s(config(**small, max_graph_tokens=384), 384) == usual_s
    assert pool_gib(**small, max_graph_tokens=384) < pool_gib(**small)


def test_llama_cpp_runs_a_step_in_passes_and_leaves_a_margin():
    own = config(engine="llama.cpp", gpu="rtx-4090")
    assert own.limits.max_batched_tokens == 2048
    assert prompt_step_s(own, 2048) == pytest.approx(4 * prompt_step_s(own, 512), rel=0.15)
    memory = roofcast.memory(LLAMA, gpu="rtx-4090", engine="llama.cpp")
    assert memory.at_peak["margin"] == pytest.approx(GIB)


@pytest.mark.parametrize(
    ("options", "dtype"),
    [({}, "bf16"), (SGLANG, "bf16"), ({"weight_dtype": "fp32"}, "fp32")],
)
def test_an_fp32_checkpoint_is_served_in_16_bits_unless_told_otherwise(options, dtype):
    answer = roofcast.memory("gemma-2-9b", gpu="l4", context=4096, **options)
    assert (answer.weight_dtype, answer.kv_dtype) == (dtype, dtype)
    assert answer.weights_bytes == answer.parameters * (4 if dtype == "fp32" else 2)


@pytest.mark.parametrize(
    ("options", "fraction"),
    [
        ({}, 0.83),
        ({"max_num_seqs": 4096}, 0.735),
        ({"gpu": "rtx-4090", "max_num_seqs": 2048}, 0.541),
        ({"gpu": "mi300x", "max_num_seqs": 4096, "context": 32768}, 0.7055),
        ({"gpu": "mi300x", "memory_fraction": 0.9, "context": 32768}, 0.765),
        ({"gpu": "mi300x", "memory_fraction": 0.9, "context": 8192}, 0.9),
        ({"model": "kimi-k2", "gpu": "mi300x", "tp": 8, "memory_fraction": 0.9}, 0.9),
        ({"model": "deepseek-v3", "gpu": "mi300x", "tp": 8, "memory_fraction": 0.9}, 0.765),
        ({"model": HYBRID, "max_num_seqs": 4096}, 0.680),
        ({"model": HYBRID, "max_num_seqs": 4096, "text_only": True}, 0.735),
        ({"model": "gemma-3-27b", "max_num_seqs": 4096}, 0.735),
    ],
)
def test_sglang_s_static_fraction(options, fraction):
    assert static_fraction(config(**SGLANG, **options)) == pytest.approx(fraction, abs=5e-4)


def test_sglang_s_page_is_larger_on_b200():
    pages = [config(**SGLANG, gpu=gpu).engine.block_tokens for gpu in ("h100", "b200")]
    assert pages == [1, 64]
    assert config(HYBRID, **SGLANG, gpu="b200").engine.block_tokens == 1


@pytest.mark.parametrize(
    ("model", "engine", "state_mib"),
    [
        (HYBRID, "vllm", 146.8),
        (HYBRID, "sglang", 146.8),
        ("qwen3-next-80b", "vllm", 37.7),
        ("qwen3-next-80b", "sglang", 73.7),
    ],
)
def test_recurrent_state_has_the_type_that_the_engine_gives_it(model, engine, state_mib):
    state = config(model, engine=engine).stored_state
    assert state.fixed_bytes / MIB == pytest.approx(state_mib, abs=0.1)


def test_sglang_runs_one_request_for_every_five_states():
    answer = roofcast.memory(HYBRID, gpu="h100", context=1024, **SGLANG)
    states = answer.kv_pool_bytes * 0.9 / 1.9 // (146.8125 * MIB) - 1
    assert answer.max_concurrency == states // 5 > 0
    runs = [
        roofcast.simulate(HYBRID, gpu="h100", max_num_seqs=limit, **SGLANG, **FEW_REQUESTS)
        for limit in (None, 4096)
    ]
    assert runs[0].max_num_seqs == answer.max_concurrency
    assert runs[1].max_num_seqs == 1


def test_vllm_s_block_holds_a_recurrent_layer_s_state():
    assert config(HYBRID, engine_version="0.24.0").engine.block_tokens == 784
    assert config(HYBRID).engine.block_tokens == 832


def test_vllm_refuses_more_sequences_than_it_has_blocks_of_state():
    calibration = load_calibration()
    assert "recurrent state" in startup_error(config(HYBRID, context=8192), calibration)
    most = max_startable_sequences(config(HYBRID, context=8192), calibration)
    blocks = pool_gib(HYBRID, max_num_seqs=most) * GIB / (16 * 832 * 4096)
    assert blocks / 2 < most < blocks
    job = {"model": HYBRID, "gpu": "h100", "context": 8192}
    assert roofcast.memory(**job, max_num_seqs=most).engine_starts
    refused = roofcast.memory(**job, max_num_seqs=1024)
    assert not refused.engine_starts and not refused.fits
    with pytest.raises(roofcast.DoesNotFitError, match=f"--max-num-seqs {most} "):
        roofcast.simulate(**job, max_num_seqs=1024, **FEW_REQUESTS)
    for answer in (roofcast.memory(**job), roofcast.simulate(**job, **FEW_REQUESTS)):
        assert any(f"--max-num-seqs {most}," in warning for warning in answer.warnings)


def test_sglang_keeps_every_token_of_gemma_3_on_hopper_only():
    job = {"model": "gemma-3-27b", "context": 20_500, **SGLANG}
    assert roofcast.memory(**job, gpu="h100").kv_bytes == 20_500 * 62 * 2 * 16 * 128 * 2
    elsewhere = roofcast.memory(**job, gpu="b200")
    token_bytes = (10 + 0.8 * 52) * 2 * 16 * 128 * 2
    assert elsewhere.kv_pool_tokens == pytest.approx(elsewhere.kv_pool_bytes / token_bytes, abs=64)
    assert elsewhere.max_concurrency <= elsewhere.kv_pool_tokens // 20_500


def test_separate_pools_fall_back_to_vllm_s_older_rule():
    deployment = build(Deployment, {"gpu": "h100", "tp": 2, "prefill_replicas": 1})
    decode = resolve(load_model("qwen3-32b"), deployment)
    older = pool_gib("qwen3-32b", tp=2, engine_version="0.24.0")
    for own in (decode, resolve_prefill(decode, deployment)):
        assert kv_pool(own, load_calibration()).size_bytes / GIB == older
    assert pool_gib("qwen3-32b", tp=2) > older + 3


def test_vllm_s_margin_comes_off_the_device_and_not_off_a_fraction():
    older = pool_gib(memory_fraction=0.9, engine_version="0.24.0")
    assert pool_gib(memory_fraction=0.9) == pytest.approx(older)
    amd = {"model": "qwen2.5-7b", "gpu": "mi300x", "max_num_seqs": 256, "max_batched_tokens": 2048}
    assert pool_gib(**amd) - pool_gib(**amd, engine_version="0.35.0") == pytest.approx(1)


@pytest.mark.parametrize("rank", [16, 12])
def test_slots_for_adapters_come_out_of_the_pool(rank):
    # PEFT counts 41,943,040 parameters for rank 16 on all seven projections of this model.
    taken_gib = pool_gib() - pool_gib(has_adapters=True, adapter_slots=64, adapter_rank=rank)
    assert taken_gib == pytest.approx(64 * 41_943_040 * 2 / GIB)


def test_only_some_engines_leave_out_the_tower_when_images_are_off():
    tower_gib = config(HYBRID).stage.weights_by_role["towers"] / GIB
    # The largest image has 16,384 embeddings, and the pool's margin is 3/4 of the activations.
    cache_gib = 1.75 * 16384 * 5120 * 2 / GIB
    freed_gib = pool_gib(HYBRID, text_only=True) - pool_gib(HYBRID)
    assert freed_gib == pytest.approx(tower_gib + cache_gib, rel=1e-3)
    assert "towers" in config(HYBRID, text_only=True, **SGLANG).stage.weights_by_role
    assert load_model(HYBRID).takes_images and not load_model(LLAMA).takes_images


def test_a_given_pool_must_fit_beside_the_weights(run):
    command = "simulate qwen3-32b --gpu h100 --input-tokens 100 --output-tokens 4 --requests 8"
    refused = run(command, "--kv-cache-tokens 125000")
    assert refused.status == 1
    named = re.search(r"largest pool that fits has ([\d,]+)", " ".join(refused.err.split()))
    most = int(named[1].replace(",", ""))
    assert 50_000 < most < (79.2 - 61.0) * GIB / 262_144
    assert [run(command, f"--kv-cache-tokens {n}").status for n in (most, most + 1)] == [0, 1]


@pytest.mark.parametrize(
    "job",
    [
        {"model": LLAMA},
        {"model": "gemma-3-27b"},
        {"model": HYBRID},
        {"model": HYBRID, **SGLANG},
        {"model": LLAMA, "gpu": "rtx-4090", **SGLANG},
    ],
)
def test_memory_and_estimate_agree_on_the_largest_batch(job):
    job = {"gpu": "h100"} | job
    answer = roofcast.memory(**job, context=4096)
    assert answer.max_batch == roofcast.memory(**{"engine": "vllm"} | job, context=4096).max_batch
    for batch, fits in ((answer.max_concurrency, True), (answer.max_concurrency + 1, False)):
        assert roofcast.memory(**job, context=4096, batch=batch).fits == fits
        point = roofcast.estimate(**job, batch=batch, input_tokens=3840, output_tokens=256)
        assert point.fits == fits


def test_memory_and_simulate_agree_that_a_context_does_not_start():
    job = {"model": LLAMA, "gpu": "rtx-4090", "context": 131_072}
    assert not roofcast.memory(**job).engine_starts
    with pytest.raises(roofcast.DoesNotFitError, match="131,072 tokens"):
        roofcast.simulate(**job, **FEW_REQUESTS)
