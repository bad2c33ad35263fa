"""The kernels that engines run, against kernel timings, drawn routings and the engines' source."""

import numpy as np
import pytest

import roofcast
from roofcast.estimators.kernel.parts import by_kind
from roofcast.estimators.serving.pricing import EnginePricer
from roofcast.estimators.serving.step import NO_PROMPTS, StepCosts
from roofcast.models.base.ops import Collective, Gemm, Moe
from roofcast.models.base.settings import build
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.hardware.devices import load_device
from roofcast.models.records.calibration import load_calibration
from roofcast.models.scenarios.options import parse_options
from roofcast.models.serving import operators
from roofcast.models.serving.cuda_graphs import captured_graphs
from roofcast.models.serving.deployment import Deployment
from roofcast.models.serving.engines import load_engine
from roofcast.models.serving.resolve import resolve


def configured(model, **options):
    return resolve(load_model(model), build(Deployment, parse_options(options)))


def kernels_s(gpu, ops):
    """Before the factors that are fitted to serving runs."""
    return by_kind(
        EnginePricer(load_device(gpu), load_calibration(), load_engine()).total(ops)
    ).sum()


def named(ops, name):
    return [(op, count) for op, count in ops if op.name == name]


@pytest.mark.parametrize(
    ("gpu", "gpus", "size_mib", "measured_us"),
    [  # from aiconfigurator's kernel tables
        ("rtx-pro-6000-server", 4, 128, 8038),
        ("rtx-pro-6000-server", 8, 1, 137),
        ("rtx-pro-6000-server", 8, 16, 1275),
        ("h100", 2, 1024, 3219),
        ("h100", 4, 1024, 4535),
        ("h100", 8, 1024, 4009),  # faster than on four, since the switch reduces
    ],
)
def test_all_reduces_take_as_long_as_measured(gpu, gpus, size_mib, measured_us):
    op = Collective("all_reduce", "all_reduce", size_mib * 2.0**20, gpus)
    assert kernels_s(gpu, [(op, 1)]) * 1e6 == pytest.approx(measured_us, rel=0.25)


def test_two_geforce_cards_reduce_more_slowly_than_two_with_peer_to_peer():
    def time_s(gpu):
        ops = operators.token_operators(configured("llama-3.1-8b", gpu=gpu, tp=2), 2048)
        return kernels_s(gpu, named(ops, "all_reduce"))

    assert time_s("rtx-4090") > 1.5 * time_s("l40s")


def test_a_card_without_ecc_streams_weights_at_a_higher_share_of_its_peak():
    def share(gpu):
        time_s = kernels_s(gpu, [(Gemm("", "bf16", 1, 2**13, 2**15), 1)])
        return 2**29 / time_s / load_device(gpu).bytes_per_s

    assert share("rtx-6000-ada") > 1.05 * share("l40s")


def test_marlin_gains_with_few_rows_and_loses_with_many():
    # Its paper has nearly the whole gain up to 16 rows. Prompts took 1.2 times as long on an A100.
    def over_16_bits(gpu, rows):
        packed_s, plain_s = (
            kernels_s(gpu, [(Gemm("", dtype, rows, 8192, 28672), 1)]) for dtype in ("int4", "fp16")
        )
        return packed_s / plain_s

    assert over_16_bits("a100", 16) < 1 / 3 and over_16_bits("rtx-3090", 16) < 1 / 3
    assert over_16_bits("a100", 8192) == pytest.approx(1.2, abs=0.1)


def test_the_experts_read_match_a_drawn_routing():
    config = configured("qwen3-30b-a3b", gpu="h100")
    ((op, _),) = named(operators.token_operators(config, 32), "experts")
    rng = np.random.default_rng(0)
    popularity = rng.gamma(1 / op.skew, size=(300, 1, 128))  # of 128 experts, in 300 batches
    chosen = np.argsort(rng.exponential(size=(300, 32, 128)) / popularity)[..., :8]
    assert op.experts_read == pytest.approx(np.mean([len(set(c.flat)) for c in chosen]), rel=0.05)


def test_experts_that_mask_other_ranks_tokens_cost_more_than_those_sent_only_their_own():
    masked, dispatched = (
        kernels_s("h200", [(Moe("", "bf16", 4096, 5120, 1536, 160, 8, ep=8, masked=masked), 1)])
        for masked in (True, False)
    )
    assert masked > 1.2 * dispatched


@pytest.mark.parametrize(
    ("options", "is_slower"),
    [
        ({"gpu": "rtx-4090"}, True),
        ({"gpu": "rtx-4090", "kv_dtype": "fp8"}, False),  # FlashInfer keeps decodes apart
        ({"gpu": "rtx-4090", "engine_version": "0.7.3"}, False),  # so did V0
        ({"gpu": "h100"}, False),  # FlashAttention 3 still groups the heads
    ],
)
def test_a_prompt_slows_the_decodes_beside_it_under_flash_attention_2(options, is_slower):
    costs = StepCosts(configured("qwen2.5-7b", **options), load_calibration())
    prompt = (1, 1024, costs.prefill_attention_ps(1024, 0), 1024, 1)

    def reading_ps(prompts):
        short, long = (
            costs.step_ps(64, *costs.decode_attention_ps(64, 64 * context), prompts)[0]
            for context in (8000, 16000)
        )
        return long - short

    # Seven heads each fill a tile of 64 queries, which takes about three times the reading.
    assert reading_ps(prompt) / reading_ps(NO_PROMPTS) == (
        pytest.approx(3.2, rel=0.3) if is_slower else pytest.approx(1)
    )
    breakdown = costs.breakdown(64, 8000, 1024)
    step_ps = costs.step_ps(64, *costs.decode_attention_ps(64, 64 * 8000), prompt)[0]
    assert costs.time(breakdown.steps).total_s * 1e12 == pytest.approx(step_ps, rel=0.005)


@pytest.mark.parametrize(
    ("options", "tokens", "is_fused"),
    [
        ({}, 32, True),  # 0.5 MiB, which is vLLM's limit on eight H100s
        ({}, 33, False),
        ({"engine_version": "0.16"}, 32, False),
        ({"gpu": "a100"}, 32, False),
    ],
)
def test_small_all_reduces_do_the_norm_after_them(options, tokens, is_fused):
    config = configured("llama-3.1-70b", **{"gpu": "h100", "tp": 8} | options)
    norms = named(operators.token_operators(config, tokens), "norm")
    assert sum(count for _, count in norms) == 2 * 80 + 1
    launching_s = kernels_s(config.device.id, norms) / 161
    assert (launching_s < 2e-6) == is_fused


def test_tritons_scan_of_a_prompt_takes_several_times_flashinfers():
    def scan_s(engine):
        config = configured("qwen3.5-27b", gpu="h100", engine=engine)
        return kernels_s("h100", named(operators.attention_operators(config, 1, 8192, 0), "scan"))

    assert 2.5 < scan_s("sglang") / scan_s("vllm") < 6  # the measured medians differ 5.6 times


def test_a_draft_with_a_small_vocabulary_reads_less_of_the_output_layer():
    def tpot_ms(**options):
        options |= {"draft_tokens": 4, "acceptance": 0, "input_tokens": 100, "output_tokens": 50}
        return roofcast.simulate("llama-3.1-8b", gpu="a100", requests=1, **options).tpot_ms["mean"]

    spared_ms = 4 * (128256 - 32000) * 4096 * 2 / 2039e9 * 1e3  # at the peak bandwidth
    assert 1 < (tpot_ms() - tpot_ms(draft_vocabulary=32000)) / spared_ms < 1.6


@pytest.mark.parametrize(
    ("engine", "version", "decode", "prefill"),
    [
        ("vllm", "0.7.3", False, False),
        ("vllm", "0.10.2", True, True),
        ("vllm", "0.11.0", False, True),
        ("sglang", "0.5.9", False, False),
        ("sglang", "0.5.12", False, True),
    ],
)
def test_which_graphs_are_piecewise(engine, version, decode, prefill):
    config = configured("llama-3.1-8b", gpu="h100", engine=engine, engine_version=version)
    assert [graphs.piecewise for graphs in captured_graphs(config)] == [decode, prefill]


@pytest.mark.parametrize(("model", "each_layer"), [("minimax-m2", 3), ("qwen3-235b-a22b", 2)])
def test_a_norm_over_all_heads_adds_an_all_reduce(model, each_layer):
    config = configured(model, gpu="h200", tp=4)
    all_reduces = sum(
        count for _, count in named(operators.token_operators(config, 1), "all_reduce")
    )
    assert all_reduces == each_layer * config.architecture.layers + 1  # and the embedding's


@pytest.mark.parametrize(("version", "overlaps"), [("0.5.9", False), ("0.5.12", True)])
def test_older_sglang_does_not_overlap_steps_while_it_speculates(version, overlaps):
    options = {"gpu": "h100", "engine": "sglang", "engine_version": version}
    assert configured("qwen3-8b", **options).engine.lookahead_steps
    speculating = configured("qwen3-8b", draft_tokens=3, acceptance=0.7, **options)
    assert bool(speculating.engine.lookahead_steps) == overlaps


@pytest.mark.parametrize(("version", "overlaps"), [("0.5.8", False), ("1.0.1", True)])
def test_older_sglang_does_not_overlap_steps_while_it_caches_recurrent_state(version, overlaps):
    options = {"gpu": "b200", "tp": 2, "engine": "sglang", "engine_version": version}
    assert configured("qwen3-next-80b", prefix_caching=False, **options).engine.lookahead_steps
    assert bool(configured("qwen3-next-80b", **options).engine.lookahead_steps) == overlaps


def test_only_tensorrt_llm_keeps_its_own_all_reduce_beyond_eight_gpus_of_a_rack():
    def growth(engine, gpu):
        question = {"gpu": gpu, "engine": engine, "input_tokens": 1000, "output_tokens": 2}
        narrow, wide = (
            roofcast.estimate("llama-3.1-405b", tp=tp, weight_dtype="fp8", **question)
            for tp in (8, 16)
        )
        return wide.tpot_ms / narrow.tpot_ms

    assert growth("trtllm", "gb200") < 0.8 * growth("sglang", "gb200")
    assert growth("trtllm", "gb200") < 0.8 * growth("trtllm", "b200")
