"""Requests with images, and models that give a vector or a score in place of tokens."""

import json
import shlex
from itertools import pairwise

import numpy as np
import pytest

import roofcast
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.records.calibration import load_calibration
from roofcast.models.scenarios.serving import scenario_from_options
from roofcast.models.serving import operators
from roofcast.models.serving.deployment import Deployment
from roofcast.models.serving.resolve import resolve
from roofcast.models.traffic.workloads import RequestSource
from roofcast.sim.serving.cluster import run_in_python
from roofcast.sim.serving.compiled_run import can_run_compiled, run_compiled
from roofcast.sim.serving.design import make_design
from roofcast.sim.serving.fluid import MeanRequest, lone_prefill, total_s

SEES = {"model": "gemma-3-12b", "gpu": "h100"}
IMAGES = {"images": 2, "image_size": "1280x720"}  # Gemma 3 makes 260 tokens of each.
SHAPE = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
SHAPE |= {"num_attention_heads": 12, "vocab_size": 30522, "max_position_embeddings": 512}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    path = tmp_path_factory.mktemp("encoder") / "config.json"
    path.write_text(json.dumps({"model_type": "bert", "architectures": ["BertModel"], **SHAPE}))
    return str(path.parent)


def design_and_workload(**options):
    scenario = scenario_from_options(options)
    source = RequestSource(scenario.traffic, contents=scenario.contents())
    config = resolve(load_model(scenario.model), scenario.deployment)
    design = make_design(scenario.deployment, config, load_calibration())
    return design, source.workload(scenario.traffic)


def test_a_lone_request_pays_for_its_images_tokens_tower_and_decoding():
    lengths = {"output_tokens": 5, **SEES}
    point = roofcast.estimate(**lengths, input_tokens=100, **IMAGES)
    (tower_ms,) = (each.time_ms for each in point.operators if each.name == "image_tower")
    # SigLIP has 0.41 billion parameters in its layers, and makes 4,096 patches of an image.
    flops = 2 * (2 * 0.41e9 * 4096 + 27 * 4 * 4096**2 * 1152)
    assert 0.3 < flops / 989e12 / (tower_ms / 1e3) < 0.8
    text = roofcast.simulate(**lengths, input_tokens=620, requests=1, text_only=True)
    seen = roofcast.simulate(**lengths, input_tokens=100, requests=1, **IMAGES)
    decoding_ms = 2 * 1280 * 720 * 15e-6
    assert seen.image_tokens == 520
    assert seen.ttft_ms["mean"] - text.ttft_ms["mean"] == pytest.approx(tower_ms + decoding_ms, 0.1)
    assert seen.ttft_ms["mean"] == pytest.approx(point.ttft_ms, rel=0.03)
    assert seen.tpot_ms["mean"] == pytest.approx(text.tpot_ms["mean"])
    assert "image towers" in seen.certainty.unchecked


def test_the_fluid_model_encodes_a_chunked_prompts_images_once():
    options = {"input_tokens": 3000, "output_tokens": 1, "requests": 1, "max_batched_tokens": 1024}
    design, workload = design_and_workload(**SEES, **options, images=8, image_size=500)
    run = run_in_python(design, workload, True, True, None)
    request = MeanRequest.fixed(3000 + 8 * 260, 1)
    fluid_s = total_s(design.costs, request, lone_prefill(design.config, request))
    assert fluid_s == pytest.approx(run.first_token_s[0], rel=0.05)


def test_only_the_prefill_pool_runs_the_tower():
    options = {"output_tokens": 20, "requests": 20, "rate": 1, "prefill_replicas": 1, **SEES}
    text = roofcast.simulate(**options, input_tokens=620)
    seen = roofcast.simulate(**options, input_tokens=100, **IMAGES)
    assert seen.pools[0].busy_share == pytest.approx(text.pools[0].busy_share, rel=0.05)
    assert seen.pools[1].busy_share > 1.4 * text.pools[1].busy_share


def test_images_follow_a_shared_prefix_and_stay_in_a_conversation():
    options = {"input_tokens": 100, "output_tokens": 10, "shared_prefix_tokens": 60, "turns": 2}
    _, workload = design_and_workload(**SEES, **IMAGES, **options, rate=1, requests=50)
    assert set(workload.input_tokens) == {620, 620 + 10 + 40 + 520}


@pytest.mark.parametrize(
    "options",
    [
        {**SEES, **IMAGES, "output_tokens": 30, "max_batched_tokens": 512},
        {**SEES, **IMAGES, "output_tokens": 30, "prefill_replicas": 1, "engine": "sglang"},
        {"model": "qwen3.5-35b-a3b", "tp": 2, "attention_dp": 2, "images": 1, "image_size": 64},
        {"model": "qwen3-0.6b", "task": "embed", "output_tokens": None},
        {"output_tokens": None, "rate": 2000},
    ],
)
def test_the_compiled_loop_gives_the_same_times(encoder, options):
    usual = {"model": encoder, "gpu": "h100", "input_tokens": 100, "output_tokens": 9, "rate": 60}
    design, workload = design_and_workload(**usual | options, length_cv=0.5, requests=80)
    if not can_run_compiled(*design_and_workload(**usual | {"model": "qwen3-0.6b"})):
        pytest.skip("needs the compiled loop")
    assert can_run_compiled(design, workload)
    one, other = (run(design, workload, True, True, None) for run in (run_in_python, run_compiled))
    np.testing.assert_array_equal(one.metrics.finished_ps, other.metrics.finished_ps)


def test_a_plan_counts_images_and_its_commands_carry_them():
    question = {"input_tokens": 100, "output_tokens": 50, "rate": 25, "ttft": "1s", "tp": 1}
    question |= {"savings": False, "disaggregate": False, **SEES}
    text = roofcast.plan(**question).options[0]
    seen = roofcast.plan(**question, **IMAGES).options[0]
    assert seen.gpus > text.gpus
    assert "--language-model-only" in text.command
    assert "text alone" in " ".join(text.launch_notes)
    assert "--language-model-only" not in seen.command
    assert """--limit-mm-per-prompt '{"image":2,"video":0}'""" in seen.command
    assert "text alone" not in " ".join(seen.launch_notes)
    words = shlex.split(seen.bench_command)
    flags = dict(pairwise(words))
    assert flags["--random-mm-bucket-config"] == "{(720, 1280, 1): 1.0}"
    assert (flags["--random-input-len"], flags["--backend"]) == ("100", "openai-chat")
    assert 'image_size = "1280x720"' in seen.scenario


def test_an_answer_without_images_says_so():
    lengths = {"input_tokens": 10, "output_tokens": 2, **SEES}
    assert "text alone" in roofcast.estimate(**lengths).warnings[0]
    assert "text alone" in roofcast.simulate(**lengths, requests=1).warnings[0]
    assert not roofcast.simulate(**lengths, requests=1, text_only=True).warnings


def test_a_fleets_service_has_its_own_images_and_task(write, encoder):
    services = f"""
        gpu = "h100"
        [[services]]
        name = "photos"
        model = "gemma-3-12b"
        input_tokens = 100
        output_tokens = 20
        rate = 1
        requests = 30
        images = 2
        image_size = "1280x720"
        [[services]]
        name = "search"
        model = "{encoder}"
        input_tokens = 512
        rate = 10
        requests = 300
    """
    fleet = roofcast.fleet(write("fleet.toml", services))
    assert [service.rejected for service in fleet.services] == [0, 0]
    assert fleet.services[0].ttft_ms["p50"] > 70


def test_an_encoders_flops_are_those_that_torch_counts(encoder):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from torch.utils.flop_counter import FlopCounterMode

    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        layers = transformers.BertConfig(**SHAPE, attn_implementation="eager")
        transformers.BertModel(layers).encoder(torch.zeros(3, 400, 768))
    config = resolve(load_model(encoder), Deployment(gpu="l4"))
    ops = operators.token_operators(config, 1200) + operators.sampling_operators(config, 3)
    ops += operators.attention_operators(config, 3, 400, 0)
    assert sum(op.flops * n for op, n in ops) == pytest.approx(counter.get_total_flops())


@pytest.mark.parametrize(
    ("model_type", "name", "labels", "task"),
    [
        ("modernbert", "ModernBertModel", 2, "embed"),
        ("modernbert", "ModernBertForSequenceClassification", 1, "rerank"),
        ("xlm-roberta", "XLMRobertaForSequenceClassification", 1, "rerank"),
        ("qwen2", "Qwen2ForSequenceClassification", 3, "classify"),
        ("qwen2", "Qwen2Model", 2, "embed"),
    ],
)
def test_a_checkpoints_class_gives_its_task_and_head(write, model_type, name, labels, task):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    shape = {"num_hidden_layers": 3, "num_labels": labels, "architectures": [name]}
    config = transformers.AutoConfig.for_model(model_type, **shape)
    path = write("model/config.json", config.to_json_string(use_diff=False))
    with torch.device("meta"):
        module = getattr(transformers, name)(config)
    assert load_model(path).parameters == sum(each.numel() for each in module.parameters())
    assert roofcast.simulate(path, gpu="l4", input_tokens=300, requests=3).task == task


def test_an_encoder_takes_whole_prompts_up_to_its_context(encoder, run):
    command = f"simulate {encoder} --gpu l4 --input-tokens 512 --requests 30"
    answer = run(f"{command} --max-batched-tokens 1700 --json").json
    assert (answer["completed"], answer["steps"], answer["kv_pool_tokens"]) == (30, 10, 0)
    assert (answer["task"], answer["tpot_ms"]["mean"]) == ("embed", None)
    tokens_an_hour = 3600 * 512 * answer["request_rate_per_s"]
    usd = answer["usd_per_hour"] / tokens_an_hour * 1e6
    assert answer["usd_per_million_input_tokens"] == pytest.approx(usd)
    text = run(command).out
    assert "per million input tokens" in text and "output" not in text


def test_a_trace_for_an_encoder_needs_no_outputs(encoder, write):
    trace = write("embeddings.csv", "arrived_at,input_tokens\n0,100\n1,512\n2,513\n")
    answer = roofcast.simulate(encoder, gpu="l4", trace=trace)
    assert (answer.completed, answer.rejected) == (2, 1)


def test_a_decoder_that_pools_loses_its_output_layer():
    sizes = [roofcast.memory("llama-3.1-8b", gpu="h100", task=t) for t in ("generate", "embed")]
    assert sizes[0].weights_bytes - sizes[1].weights_bytes == 128256 * 4096 * 2


@pytest.mark.parametrize(
    ("task", "serves", "endpoint"),
    [(None, "--runner pooling", "/v1/embeddings"), ("rerank", "--convert classify", "/v1/rerank")],
)
def test_a_pooling_model_is_planned_against_its_latency(encoder, task, serves, endpoint):
    question = {"gpu": "l4", "input_tokens": 256, "rate": 600, "ttft": "150ms", "task": task}
    best = roofcast.plan("qwen3-0.6b" if task else encoder, **question, savings=False).options[0]
    assert best.ttft_ms["p99"] <= 150 and best.gpus > 1
    assert serves in best.command
    assert f"--endpoint {endpoint}" in best.bench_command


@pytest.fixture
def long_encoder(write):
    shape = SHAPE | {"hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 4096}
    shape |= {"num_hidden_layers": 24, "max_position_embeddings": 8192}
    return write(
        "long/config.json", {"model_type": "bert", "architectures": ["BertModel"], **shape}
    )


@pytest.mark.parametrize("gpu", ["h100", "t4"])  # The tokeniser binds the one, the GPU the other.
@pytest.mark.parametrize("batch", [1, 32])
def test_an_encoders_estimate_agrees_with_its_simulation(encoder, gpu, batch):
    question = {"gpu": gpu, "input_tokens": 512}
    point = roofcast.estimate(encoder, batch=batch, **question)
    loop = roofcast.simulate(encoder, concurrency=batch, requests=600, **question)
    assert point.ttft_ms == pytest.approx(loop.ttft_ms["mean"], rel=0.15)
    if batch > 1:
        assert point.input_tokens_per_s == pytest.approx(loop.input_tokens_per_s, rel=0.15)
        assert (point.bound_by == "host") == (gpu == "h100")


def test_a_lone_prompt_is_tokenised_once(long_encoder):
    question = {"model": long_encoder, "gpu": "b200", "input_tokens": 4000}
    overheads = design_and_workload(**question, requests=1)[0].costs.overheads
    point = roofcast.estimate(**question)
    kernels_ms = sum(each.time_ms for each in point.operators if each.name != "host")
    host_s = overheads.request_s + 4000 * overheads.prompt_token_s + overheads.step_s
    assert point.bound_by == "host"
    assert point.ttft_ms == pytest.approx(1e3 * host_s + kernels_ms, rel=0.1)


def test_a_quicker_gpu_is_never_later_at_its_design_point(long_encoder):
    question = {"input_tokens": 4000, "rate": 0.01, "requests": 9, "ttft": "60ms", "confidence": 90}
    times_ms = [
        roofcast.simulate(long_encoder, gpu=gpu, **question).ttft_ms["p50"]
        for gpu in ("b200", "h100", "a100-sxm-80gb", "l40s", "l4")
    ]
    assert times_ms == sorted(times_ms)
    plan = roofcast.plan(
        long_encoder, gpu=["b200", "a100-sxm-80gb"], input_tokens=4000, rate=2, ttft="30ms"
    )
    assert plan.out_of_reach[0].gpu == "b200"


def test_a_plan_keeps_an_encoders_context_and_caches_no_prefix(long_encoder):
    question = {"gpu": "l4", "input_tokens": 400, "rate": 5, "ttft": "2s", "savings": False}
    best = roofcast.plan(long_encoder, shared_prefix_tokens=300, **question).options[0]
    assert best.context == 8192 and "--max-model-len" not in best.command
    assert (
        roofcast.plan(long_encoder, max_batched_tokens=3072, **question).options[0].context == 3072
    )


def test_no_plan_puts_an_encoder_in_a_pipeline(encoder):
    plan = roofcast.plan(encoder, gpu="h100", input_tokens=400, rate=1, ttft="2s", pp=2, tp=1)
    assert not plan.options and "no pipeline parallelism for encoders" in str(plan)


@pytest.mark.parametrize(
    ("model_type", "keys", "is_encoder"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, True),
        ("gemma3_text", {"use_bidirectional_attention": False}, False),
        ("qwen2", {"is_causal": False}, True),
    ],
)
def test_a_config_can_make_an_encoder_of_a_decoder(write, model_type, keys, is_encoder):
    causal = SHAPE | {"model_type": model_type, "architectures": ["TextModel"]}
    causal |= {"num_key_value_heads": 4}
    path = write("model/config.json", causal | keys)
    traffic = {"input_tokens": 500, "shared_prefix_tokens": 400, "rate": 5, "requests": 30}
    answer = roofcast.simulate(path, gpu="l4", **traffic)
    assert (answer.kv_pool_tokens == 0) == (not answer.prefix_hit_rate) == is_encoder
    assert load_model(path).parameters == load_model(write("causal/config.json", causal)).parameters


@pytest.mark.parametrize(("stated", "context"), [(256, 256), (4096, 512), (None, 512)])
def test_sentence_transformers_limit_the_context(write, stated, context):
    path = write("model/config.json", {"model_type": "bert", **SHAPE})
    assert load_model(path).context == 512
    write("model/sentence_bert_config.json", {"max_seq_length": stated})
    assert load_model(path).context == context


def test_a_plan_refuses_what_sentence_transformers_limit_rejects(write):
    path = write("model/config.json", {"model_type": "qwen2", "num_key_value_heads": 4, **SHAPE})
    write("model/sentence_bert_config.json", {"max_seq_length": 256})
    question = {"task": "embed", "gpu": "l4", "input_tokens": 300, "rate": 1, "ttft": "1s"}
    with pytest.raises(roofcast.InputError, match="context of 256"):
        roofcast.plan(path, **question)
    with pytest.raises(roofcast.InputError, match="at most 256"):  # YaRN does not lift it.
        roofcast.plan(path, context=512, **question)
    write("model/sentence_bert_config.json", {"max_seq_length": "long"})
    with pytest.raises(roofcast.InputError, match=r"sentence_bert_config\.json.*max_seq_length"):
        roofcast.plan(path, **question)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("memory llama-3.1-8b --images 1 --image-size 99", "has no image tower"),
        ("memory gemma-3-12b --images 1", "needs their size"),
        ("memory gemma-3-12b --images 1 --image-size 0x9", "like 1280x720"),
        ("memory gemma-3-12b --images 9 --image-size 99 --context 1k", "take 2,340 tokens"),
        ("memory gemma-3-12b --images 1 --image-size 99 --text-only", "do not go together"),
        ("estimate qwen3-0.6b --input-tokens 9", "--task embed"),
        ("simulate qwen3-0.6b --input-tokens 9 --requests 1", "--task embed"),
        ("estimate ENCODER --input-tokens 9 --task generate", "is made to embed"),
        ("simulate ENCODER --input-tokens 9 --output-tokens 9 --rate 1", "not tokens"),
        ("simulate ENCODER --input-tokens 9 --rate 1 --tpot 1s", "Use --ttft"),
        ("simulate ENCODER --input-tokens 9 --rate 1 --chunked-prefill", "no KV cache"),
        ("simulate ENCODER --input-tokens 9 --rate 1 --prefill-replicas 1", "gives no tokens"),
        (
            "plan gemma-3-12b --workload chat --rate 1 --engine llama.cpp --images 1 --image-size 99",
            "text alone",
        ),
        ("plan ENCODER --input-tokens 9 --rate 1 --ttft 1s --engine trtllm", "--engine vllm"),
    ],
)
def test_what_does_not_go_together_is_refused(run, encoder, command, message):
    answer = run(f"{command.replace('ENCODER', encoder)} --gpu h100")
    assert answer.status == 2 and message in " ".join(answer.err.split())
