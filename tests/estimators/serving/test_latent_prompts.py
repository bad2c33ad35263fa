"""A prompt's attention over latents and over selected blocks, against closed forms."""

import pytest

import roofcast
from roofcast.estimators.serving.step import StepCosts
from roofcast.models.base.settings import build
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.records.calibration import load_calibration
from roofcast.models.scenarios.options import parse_options
from roofcast.models.serving import operators
from roofcast.models.serving.deployment import Deployment
from roofcast.models.serving.resolve import resolve

LAYERS, HEADS = 61, 16  # of DeepSeek V3, on each of eight GPUs
CACHED = 100_000


def configured(model="deepseek-v3", **options):
    return resolve(load_model(model), build(Deployment, parse_options({"tp": 8, **options})))


def flops(config, name, new, prefix):
    ops = operators.attention_operators(config, 1, new, prefix)
    return sum(count * op.flops for op, count in ops if op.name == name)


@pytest.mark.parametrize("new", [16, 4096])
def test_every_chunk_expands_all_the_cached_latents(new):
    config = configured(gpu="b200")
    assert flops(config, "latent_up", new, CACHED) == 2 * LAYERS * CACHED * 512 * HEADS * 256
    assert flops(config, "latent_up", new, 0) == 0


def test_a_short_chunk_waits_at_least_until_its_keys_and_values_are_written_and_read():
    config = configured(gpu="b200")
    least_s = LAYERS * CACHED * HEADS * (192 + 128) * 2 * 2 / config.device.bytes_per_s
    assert StepCosts(config, load_calibration()).prefill_attention_ps(16, CACHED) > 1e12 * least_s


@pytest.mark.parametrize(
    ("options", "new", "is_absorbed"),
    [
        ({"gpu": "h200"}, 512, True),
        ({"gpu": "h200"}, 513, False),
        ({"gpu": "h200", "kv_dtype": "fp8"}, 128, True),
        ({"gpu": "h200", "kv_dtype": "fp8"}, 129, False),
        ({"gpu": "h200", "engine": "sglang"}, 8192, True),
        ({"gpu": "h200", "engine": "sglang"}, 8193, False),
        ({"gpu": "h200", "engine": "sglang", "cuda_graphs": False}, 512, False),
        ({"gpu": "h200", "engine": "sglang", "pp": 2}, 512, False),
        ({"gpu": "b200", "engine": "sglang"}, 512, False),
    ],
)
def test_a_chunk_attends_to_the_latents_themselves_where_the_engine_does(options, new, is_absorbed):
    config = configured(**options)
    pairs = LAYERS * HEADS * new * (CACHED + (new + 1) / 2)
    widths = 576 + 512 if is_absorbed else 192 + 128
    assert flops(config, "attention", new, CACHED) == pytest.approx(2 * pairs * widths)
    assert bool(flops(config, "latent_up", new, CACHED)) != is_absorbed


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_estimate_times_a_long_prompts_attention_as_the_simulator_does(engine):
    options = {"gpu": "h200", "engine": engine}
    costs = StepCosts(configured(**options), load_calibration())
    chunks_ps = sum(costs.prefill_attention_ps(8192, prefix) for prefix in range(0, 2**17, 8192))
    estimate = roofcast.estimate(
        "deepseek-v3", tp=8, input_tokens=2**17, output_tokens=2, **options
    )
    times_ms = {each.name: each.time_ms for each in estimate.operators if each.phase == "prefill"}
    own_ms = times_ms["attention"] + times_ms["latent_up"] + times_ms.get("latent_copies", 0)
    assert own_ms == pytest.approx(chunks_ps / 1e9, rel=0.05)


def test_an_indexer_that_selects_blocks_writes_one_score_for_each():
    ops = operators.attention_operators(configured("minimax-m3", gpu="h200"), 1, 4096, CACHED)
    written, read = (
        next(op for op, _ in ops if op.name == name) for name in ("indexer", "indexer_top_k")
    )
    vectors_bytes = (CACHED + 2 * 4096) * 128 * 2  # of the keys, and of one head's queries
    assert written.bytes_moved - vectors_bytes == pytest.approx(4 * read.scores)
