import csv
import io
import re
import sys
from types import SimpleNamespace

import pytest

import roofcast

GIB = 2**30


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        (
            "meta-llama/Llama-3.1-70B-Instruct",
            "--weight-dtype fp16",
            {"weights_bytes": 141_107_412_992},
        ),
        (
            "meta-llama/Llama-3.1-8B-Instruct",
            "--context 8192 --kv-dtype fp8 --weight-dtype fp32",
            {"kv_bytes": 536_870_912, "weights_bytes": 32_121_044_992},
        ),
        ("openai/gpt-oss-120b", "--context 1", {"kv_bytes": 73_728}),
        ("openai/gpt-oss-20b", "--context 131072", {"kv_bytes": 3_224_371_200}),
        ("google/gemma-3-27b-it", "--context 131072", {"kv_bytes": 11_173_625_856}),
        ("Qwen/Qwen3-4B", "--context 4096", {"kv_bytes": 603_979_776}),
        ("meta-llama/Meta-Llama-3-70B", "--context 8192", {"kv_bytes": 2_684_354_560}),
        ("deepseek-ai/DeepSeek-V3", "--context 4096", {"kv_bytes": 287_834_112}),
        ("Qwen/Qwen3.5-27B", "--context 262144", {"kv_bytes": 17_258_315_776}),
        (
            "meta-llama/Llama-3.1-405B",
            "--gpu H100 --tp 8",
            {"fits": False, "weights_bytes": pytest.approx(94.5 * GIB, rel=0.001)},
        ),
        (
            "nvidia/Llama-3.1-70B-Instruct-FP8",
            "--gpu H100 --context 131072 --kv-dtype fp8",
            {"verdict": "does not fit"},
        ),
        (
            "meta-llama/Llama-2-7b-hf",
            "--train full --dp 8 --zero 2",
            {"model_states_bytes": 6_738_415_616 * (2 + 14 / 8)},
        ),
    ],
)
def test_cases_that_other_tools_got_wrong(run, model, options, expected):
    answer = run("memory --json", model, options).json
    assert {key: answer[key] for key in expected} == expected


def test_each_gpu_gets_only_its_experts():
    answer = roofcast.memory("Qwen/Qwen3-235B-A22B", tp=8, ep=8)
    assert answer.weights_by_role["experts"] == 56_774_098_944


def test_kv_pools_and_weights_match_vllms_start_up_logs(shared_rows, shared_model):
    rows = [
        row for row in shared_rows("measured/vllm-startup.csv") if float(row["kv_pool_gib"]) > 10
    ]
    assert len(rows) > 30
    for row in rows:
        keys = (
            "gpu",
            "engine",
            "engine_version",
            "tp",
            "pp",
            "context",
            "weight_dtype",
            "kv_dtype",
            "memory_fraction",
        )
        answer = roofcast.memory(
            shared_model(row["model"]), **{key: row[key] or None for key in keys}
        )
        assert answer.kv_pool_bytes / GIB == pytest.approx(float(row["kv_pool_gib"]), rel=0.02), row
        if row["kv_pool_tokens"]:
            assert answer.kv_pool_tokens == pytest.approx(int(row["kv_pool_tokens"]), rel=0.02), row


@pytest.mark.parametrize(
    ("zero", "bytes_each"), [(0, 16), (1, 4 + 12 / 64), (2, 2 + 14 / 64), (3, 16 / 64)]
)
def test_model_states_follow_the_zero_paper(zero, bytes_each):
    answer = roofcast.memory("llama-3.1-8b", train="full", dp=64, zero=zero)
    assert answer.model_states_bytes == pytest.approx(answer.parameters * bytes_each)


def test_adapters_have_the_parameters_that_peft_reports():
    # Llama 2 7B with rank 8 on q and v has 4,194,304, each with a 32-bit gradient.
    answer = roofcast.memory("llama-2-7b", train="lora", lora_rank=8, lora_targets="q+v")
    assert answer.gradients_bytes == 4 * 4_194_304


@pytest.mark.parametrize(
    "job",
    [
        {"model": "qwen3-8b", "gpu": "l4", "context": 4096},
        {"model": "gemma-3-12b", "gpu": "a100", "context": 2000, "engine": "vllm"},
        {
            "model": "llama-3.2-1b",
            "gpu": "h100",
            "context": 1024,
            "train": "full",
            "attention": "eager",
        },
    ],
)
def test_the_largest_batch_and_context_are_the_edge(job):
    answer = roofcast.memory(**job | {"batch": 12})
    for key, most in (("batch", answer.max_batch), ("context", answer.max_context)):
        verdicts = [
            roofcast.memory(**job | {"batch": 12, key: size}).verdict for size in (most, most + 1)
        ]
        assert verdicts[0] == "fits" != verdicts[1]


@pytest.mark.parametrize(
    "job",
    [
        {"model": "llama-3.1-70b", "gpu": "h100", "context": 8192},
        {"model": "llama-3.1-405b", "gpu": "l40s", "tp": 8, "engine": "vllm", "context": 8192},
        {"model": "llama-3.1-8b", "gpu": "rtx-4090", "train": "full"},
        {"model": "qwen3-8b", "gpu": "h100", "train": "lora", "batch": 4, "context": 4096},
    ],
)
def test_each_suggested_change_fits(job):
    answer = roofcast.memory(**job)
    assert answer.verdict == "does not fit" and answer.changes
    for change in answer.changes:
        assert roofcast.memory(**job | change.options).verdict == "fits", change.text
    with pytest.raises(roofcast.DoesNotFitError, match=re.escape(answer.changes[0].text)):
        roofcast.require_fit(**job)


def test_a_tight_job_warns_unless_strict():
    job = {"model": "qwen3-8b", "gpu": "l4", "context": 1024}
    job["batch"] = roofcast.memory(**job).max_batch + 1
    with pytest.warns(UserWarning, match="Tight on l4"):
        roofcast.require_fit(**job)
    with pytest.raises(roofcast.DoesNotFitError):
        roofcast.require_fit(strict=True, **job)


def test_an_engine_starts_only_with_room_for_one_whole_context():
    job = {"model": "llama-3.1-70b-fp8", "gpu": "h100", "engine": "vllm"}
    tokens = roofcast.memory(**job).kv_pool_tokens
    answers = [
        roofcast.memory(context=context, **job)
        for context in (tokens // 128 * 64, tokens, tokens + 1)
    ]
    assert [(a.engine_starts, a.max_concurrency) for a in answers] == [
        (True, 2),
        (True, 1),
        (False, 0),
    ]


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("key", ["attention_dp", "ep"])
def test_llama_cpp_refuses_the_kinds_of_parallelism_that_it_lacks(key, tp):
    message = f"--{key.replace('_', '-')} does nothing in llama.cpp"
    with pytest.raises(roofcast.InputError, match=message):
        roofcast.memory("qwen3-30b-a3b", gpu="h100", engine="llama.cpp", tp=tp, **{key: 2})


def test_engines_split_the_model_in_their_own_ways():
    job = {"model": "deepseek-v2-lite", "gpu": "h100", "context": 1024}
    whole = roofcast.memory(**job)
    vllm, llama_cpp = (roofcast.memory(engine=name, tp=2, **job) for name in ("vllm", "llama.cpp"))
    assert vllm.kv_bytes == whole.kv_bytes  # a latent cache is copied
    assert llama_cpp.kv_bytes == whole.kv_bytes * 14 // 27  # whole layers are dealt out
    # SGLang holds back at least 10 GiB on this GPU.
    sglang = roofcast.memory(engine="sglang", **job)
    assert (
        sglang.capacity_bytes - sglang.weights_bytes - sglang.kv_pool_bytes
    ) / GIB == pytest.approx(15.3, abs=1)


@pytest.fixture
def two_gpus(monkeypatch):
    free_gib = [2, 70]
    nvml = SimpleNamespace(
        NVMLError=OSError,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetName=lambda index: "NVIDIA H100 80GB HBM3",
        nvmlDeviceGetUUID=lambda index: f"GPU-{index}abc",
        nvmlDeviceGetMemoryInfo=lambda index: SimpleNamespace(
            total=80 * GIB, free=free_gib[index] * GIB
        ),
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)


@pytest.mark.parametrize(
    ("visible", "tp", "free_gib"), [("0,1", 1, 2), ("1,0", 1, 70), ("GPU-1a", 1, 70), ("1,0", 2, 2)]
)
def test_without_a_name_the_local_gpus_free_memory_decides(
    two_gpus, monkeypatch, visible, tp, free_gib
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    answer = roofcast.memory("qwen3-8b", context=1024, tp=tp)
    assert (answer.capacity_bytes, answer.fits) == (free_gib * GIB, free_gib == 70)


def test_with_no_gpu_there_are_sizes_and_no_verdict(run):
    done = run("memory qwen3-8b --engine vllm --json")
    assert (done.status, done.json["verdict"], done.json["fits"]) == (0, None, None)
    with pytest.raises(roofcast.InputError, match="No GPU is present"):
        roofcast.require_fit("qwen3-8b")


def test_predict_memory_agrees_with_memory(run, write):
    rows = "id,model,gpu,gpus,method,zero,seq_len,micro_batch,recompute\na,qwen3-8b,h100,8,full,3,4096,2,full\nb,qwen3-8b,l4,1,full,0,4096,2,\nc,qwen3-8b,l4,1,prefix,,1,1,"
    fits, too_large, bad = csv.DictReader(
        io.StringIO(run("predict memory", write("cases.csv", rows)).out)
    )
    same = roofcast.memory(
        "qwen3-8b",
        gpu="h100",
        train="full",
        dp=8,
        zero=3,
        seq_len=4096,
        micro_batch=2,
        recompute="full",
    )
    assert float(fits["peak_allocated_gib"]) == pytest.approx(
        same.peak_allocated_bytes / GIB, rel=1e-5
    )
    assert (fits["oom"], too_large["oom"], bad["oom"]) == ("0", "1", "")
    assert "prefix" in bad["error"]


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        ("llama-3.1-405b", {}, {"tp": 8, "pp": 2}),
        ("llama-3.1-8b", {"train": "lora", "batch": 6, "context": 8192}, {"recompute": "full"}),
        ("llama-3.1-405b", {"train": "full", "global_batch": 1024}, {"zero": 3}),
        (
            "llama-3.1-8b",
            {"engine": "vllm", "memory_fraction": 0.15, "context": 1024},
            {"memory_fraction": 0.9},
        ),
    ],
)
def test_the_advice_includes_a_change_that_keeps_the_job(model, options, expected):
    changes = roofcast.memory(model, gpu="h100", **options).changes
    change = next(each for each in changes if expected.items() <= each.options.items())
    assert not change.alters_results
    assert roofcast.memory(model, gpu="h100", **options | change.options).verdict == "fits"


def test_an_engine_without_a_pool_needs_only_the_batch():
    job = {"model": "llama-3.1-8b", "gpu": "l4", "context": 128}
    with_engine = roofcast.memory(**job, engine="transformers")
    assert with_engine.kv_pool_bytes is None
    assert with_engine.peak_bytes < roofcast.memory(**job).peak_bytes


def test_no_engine_is_an_engine_without_a_pool_that_chunks_long_prompts():
    def sized(context, **engine):
        return roofcast.memory("llama-3.1-8b", batch=2, context=context, **engine).at_peak

    transformers = {"engine": "transformers", "gpu": "h100"}
    assert sized(4096) == sized(4096, **transformers)
    chunked, whole = sized(16_384), sized(16_384, **transformers)
    # 32 layers keep a key and a value for 8 heads of 128, at 2 bytes each.
    assert chunked["kv_cache"] == whole["kv_cache"] == 2 * 16_384 * 32 * 2 * 8 * 128 * 2
    assert whole["activations"] == 4 * chunked["activations"] == 4 * sized(4096)["activations"]


def test_no_part_is_negative_when_the_weights_alone_do_not_fit():
    answer = roofcast.memory("llama-3.1-70b", gpu="l4", engine="trtllm")
    assert min(answer.at_peak.values()) > 0


def test_an_image_encoder_runs_its_patches(shared_model):
    assert roofcast.memory(shared_model("google/vit-base-patch16-224")).context == 14 * 14 + 1


@pytest.mark.parametrize(("batch", "is_suggested"), [(8, True), (256, False)])
def test_a_shorter_context_is_suggested_only_if_it_is_of_use(batch, is_suggested):
    answer = roofcast.memory("llama-3.1-8b", gpu="l4", batch=batch, context=8192)
    assert answer.max_context and answer.changes
    assert any("context" in change.options for change in answer.changes) == is_suggested


def test_what_the_engine_refuses_is_sized_and_timed_with_a_warning():
    refused = {"gpu": "t4", "kv_dtype": "fp8"}
    lengths = {"input_tokens": 100, "output_tokens": 10}
    sized = roofcast.memory("qwen3-0.6b", **refused)
    timed = roofcast.estimate("qwen3-0.6b", **refused, **lengths)
    run = roofcast.simulate("qwen3-0.6b", **refused, **lengths, rate=1, requests=20)
    assert sized.engine_starts is False
    assert all("would not start" in each.warnings[-1] for each in (sized, timed, run))
    assert not roofcast.memory("qwen3-0.6b", gpu="t4").warnings
    assert roofcast.memory("llama-2-7b", gpu="v100-pcie-32gb", engine_version="0.6.3").engine_starts


def test_a_quantised_model_that_one_gpu_could_not_load_never_surely_fits():
    job = {"train": "qlora", "framework": "transformers", "gpu": "l4", "dp": 8, "zero": 3}
    job |= {"recompute": "full", "seq_len": 512}
    unknown, sharded, whole = (
        roofcast.memory("llama-3.1-70b", loads_whole=each, **job) for each in (None, False, True)
    )
    assert (unknown.verdict, sharded.verdict, whole.verdict) == ("tight", "fits", "does not fit")
    assert unknown.fits and "--loads-whole" in unknown.warnings[0]
    assert whole.at_peak["weights"] > whole.parameters / 2  # at four bits each


def test_no_part_is_negative_where_the_learned_terms_lower_the_count():
    answer = roofcast.memory("glm-4.5-air", train="lora", framework="transformers", gpu="l4")
    assert min(answer.at_peak.values()) > 0
    assert sum(answer.at_peak.values()) == pytest.approx(answer.peak_bytes)
