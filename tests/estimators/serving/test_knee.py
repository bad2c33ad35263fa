import shlex

import pytest

import roofcast
from roofcast.models.base.units import GIB

LENGTHS = {"input_tokens": 1024, "output_tokens": 256}
SERVERS = {
    "vllm": {"model": "llama-3.1-8b", "gpu": "h100"},
    "sglang": {"model": "llama-3.1-8b", "gpu": "h100", "engine": "sglang"},
    "trtllm": {"model": "llama-3.1-8b", "gpu": "h200", "engine": "trtllm", "weight_dtype": "fp8"},
    "experts": {"model": "gpt-oss-20b", "gpu": "b200"},
}
OTHERS = {
    "transformers": {"model": "llama-3.1-8b", "gpu": "h100", "engine": "transformers"},
    "ranks": {"model": "qwen3-30b-a3b", "gpu": "h200", "tp": 2, "ep": 2, "attention_dp": 2},
    "llama.cpp": {
        "model": "llama-3.2-1b",
        "gpu": "rtx-4090",
        "engine": "llama.cpp",
        "context": 1280,
        "max_num_seqs": 256,
    },
}


@pytest.mark.parametrize("name", SERVERS | OTHERS)
def test_the_knee_is_where_single_estimates_level_off(name):
    def at(batch):
        return roofcast.estimate(**(SERVERS | OTHERS)[name], **LENGTHS, batch=batch)

    knee = at(1).knee
    own = at(knee.batch)
    assert own.knee_batch == knee.batch and own.fits and knee.limited_by is None
    assert (own.output_tokens_per_s, own.ttft_ms, own.tpot_ms) == pytest.approx(
        (knee.output_tokens_per_s, knee.ttft_ms, knee.tpot_ms)
    )
    half, twice, fourfold = (at(round(knee.batch * n)).output_tokens_per_s for n in (0.5, 2, 4))
    assert own.output_tokens_per_s > 1.1 * half
    assert twice <= 1.1 * own.output_tokens_per_s and fourfold <= 1.1 * twice


@pytest.mark.parametrize("name", SERVERS)
def test_its_flags_start_a_server_that_holds_it_and_frees_that_memory(name, tmp_path):
    options = SERVERS[name]
    knee = roofcast.estimate(**options, **LENGTHS).knee
    program = {"sglang": "python -m sglang.launch_server --model-path", "trtllm": "trtllm-serve"}
    command = f"{program.get(name, 'vllm serve')} {options['model']} {knee.flags}"
    (tmp_path / "serve.sh").write_text(command)
    stopped = roofcast.estimate(
        **options, **LENGTHS, config=tmp_path / "serve.sh", batch=knee.batch
    )
    assert stopped.config.read["max_num_seqs"] == knee.batch
    assert stopped.config.read["memory_fraction"] == knee.memory_fraction
    assert stopped.fits and stopped.knee.freed_bytes == 0 and not stopped.warnings

    before = roofcast.memory(**options)
    after = roofcast.memory(
        **options, max_num_seqs=knee.max_num_seqs, memory_fraction=knee.memory_fraction
    )
    assert after.verdict != "does not fit"  # It still holds a request of the whole context.
    assert before.kv_pool_bytes - after.kv_pool_bytes == pytest.approx(knee.freed_bytes, rel=0.01)
    assert knee.freed_bytes > 10 * GIB


def test_a_full_cache_or_the_engines_limit_may_come_first():
    small = roofcast.estimate("llama-3.1-8b", gpu="l4", **LENGTHS)
    assert small.knee.limited_by == "memory" and small.knee.freed_bytes == 0
    assert [
        roofcast.estimate("llama-3.1-8b", gpu="l4", **LENGTHS, batch=small.knee_batch + more).fits
        for more in (0, 1)
    ] == [True, False]
    assert "KV cache is full" in " ".join(str(small).split())
    held = roofcast.estimate(**SERVERS["vllm"], **LENGTHS, max_num_seqs=16)
    assert (held.knee_batch, held.knee.limited_by) == (16, "engine")


def test_a_full_pipeline_frees_nothing():
    lengths = {"input_tokens": 8000, "output_tokens": 256}
    knee = roofcast.estimate("llama-3.1-70b", gpu="h100", pp=4, **lengths).knee
    assert (knee.limited_by, knee.freed_bytes, knee.memory_fraction) == ("memory", 0, None)


@pytest.mark.parametrize("model", ["llama-3.1-8b", "llama-3.2-3b"])
def test_its_flags_limit_a_context_that_would_not_start(model, tmp_path):
    assert roofcast.memory(model, gpu="rtx-4090", memory_fraction=0.8).verdict == "does not fit"
    knee = roofcast.estimate(model, gpu="rtx-4090", memory_fraction=0.8, **LENGTHS).knee
    (config := tmp_path / "serve.sh").write_text(f"vllm serve {model} {knee.flags}")
    assert roofcast.memory(gpu="rtx-4090", config=config).verdict != "does not fit"
    assert roofcast.estimate(gpu="rtx-4090", config=config, **LENGTHS, batch=knee.batch).fits


def test_no_knee_where_no_request_fits():
    found = roofcast.estimate("llama-3.1-8b", gpu="l4", input_tokens=100_000, output_tokens=2)
    assert not found.fits and found.knee_batch is None and "no knee" in str(found)


def test_a_pipelines_flag_counts_all_its_batches():
    knee = roofcast.estimate("llama-3.1-70b", gpu="h200", tp=2, pp=2, **LENGTHS).knee
    assert shlex.split(knee.flags)[:2] == ["--max-num-seqs", str(2 * knee.batch)]


def test_an_embedding_models_knee_lies_within_one_step():
    options = {"gpu": "h100", "task": "embed", "input_tokens": 128}
    found = roofcast.estimate("qwen3-0.6b", **options)
    assert found.knee.tpot_ms is None and 1 < found.knee_batch <= 8192 // 128
    assert list(found.activity) == ["prefill"]
    own = roofcast.estimate("qwen3-0.6b", **options, batch=found.knee_batch)
    assert own.output_tokens_per_s == pytest.approx(found.knee.output_tokens_per_s)


def test_decode_keeps_the_dram_busy_and_prefill_the_tensor_cores():
    found = roofcast.estimate(**SERVERS["vllm"], input_tokens=2048, output_tokens=256)
    prefill, decode = found.activity["prefill"], found.activity["decode"]
    # A decode reads 7.5 billion weights of 2 bytes, and 2,175 cached tokens of 128 KiB.
    read_bytes = 2 * 7.505e9 + 2175 * 2**17
    assert decode.dram_active == pytest.approx(read_bytes / 3.35e12 / found.tpot_ms * 1e3, rel=0.01)
    # A prompt's token takes 2 FLOPs for each of the layers' weights, and attention adds a little.
    step_s = sum(each.time_ms for each in found.operators if each.phase == "prefill") / 1e3
    assert 1 < prefill.tensor_active / (2 * 6.98e9 * 2048 / 989e12 / step_s) < 1.1
    assert decode.tensor_active < 0.01 and prefill.dram_active < decode.dram_active / 2
    assert decode.dram_active < decode.sm_active < found.sm_active < prefill.sm_active < 1


def test_activity_counts_the_gpus_waits():
    def decode(**options):
        found = roofcast.estimate("qwen3-0.6b", gpu="h100", **LENGTHS, **options)
        return found.activity["decode"].sm_active, found.tpot_ms

    (graphs, graphs_ms), (eager, eager_ms) = decode(), decode(cuda_graphs=False)
    assert eager_ms > 2 * graphs_ms
    assert eager * eager_ms == pytest.approx(graphs * graphs_ms, rel=0.01)
    assert decode(pp=2)[0] < 0.6 * graphs  # Each stage idles while the other runs.


def test_a_graphs_tensor_activity_is_its_share_of_the_peak():
    run = roofcast.graph("resnet50", gpu="h100", batch=256, channels_last=True)
    assert run.tensor_active == pytest.approx(run.share_of_peak) and run.sm_active > 0.9
    assert roofcast.graph("resnet50", gpu="h100", batch=1).sm_active < 0.3
    assert roofcast.graph("resnet50", gpu="h100", dtype="fp32").tensor_active == 0
