"""llama.cpp's sizes and speeds, against its own tools, its logs and published runs."""

import re

import pytest

import roofcast
from roofcast import InputError
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.ggml.mixes import file_precision
from roofcast.models.llm.blocks import SINGLE_GPU
from roofcast.models.llm.sizes import fullest_stage
from roofcast.models.serving.deployment import Deployment
from roofcast.models.serving.engines import load_engine
from roofcast.models.serving.resolve import resolve

MIB = 2**20
# The MiB that `llama-quantize --dry-run` of build 9222 prints, for files with these models' shapes.
# The last model's rows are no multiple of 256, so most of its tensors fall back to other types.
MODELS = (
    "meta-llama--Llama-3.1-8B",
    "Qwen--Qwen3-30B-A3B",
    "mistralai--Mixtral-8x7B-v0.1",
    "Qwen--Qwen2.5-0.5B",
)
QUANTISED_MIB = {
    "iq1_s": (1919, 6114, 9366, 295),
    "iq2_xxs": (2281, 7797, 11974, 301),
    "iq2_m": (2804, 9693, 14777, 308),
    "iq3_xs": (3348, 12009, 18453, 317),
    "iq3_m": (3602, 12881, 20437, 321),
    "q2_k_s": (2843, 10026, 15289, 310),
    "q2_k": (3024, 10731, 16509, 317),
    "q3_k_m": (3825, 14025, 21501, 333),
    "q3_k_l": (4114, 15158, 23049, 346),
    "q4_0": (4438, 16497, 25218, 330),
    "q4_k_s": (4468, 16642, 25506, 362),
    "q4_k_m": (4685, 17691, 27130, 374),
    "q5_k_m": (5460, 20713, 31689, 395),
    "q6_k": (6283, 23924, 36602, 477),
    "q8_0": (8138, 30973, 47327, 501),
    "mxfp4": (8138, 16285, 24479, 501),
}


def sized(model="gpt-oss-20b", **options):
    return roofcast.memory(model, **{"gpu": "rtx-4090", "engine": "llama.cpp"} | options)


def tpot_ms(model, **options):
    job = {"engine": "llama.cpp", "input_tokens": 16, "output_tokens": 8, "concurrency": 1}
    return roofcast.simulate(model, **job | options, requests=2, cautious=False).tpot_ms["mean"]


@pytest.mark.parametrize("place", range(len(MODELS)), ids=MODELS)
def test_a_file_type_has_the_size_that_llama_quantize_gives(shared, place):
    model = load_model(shared / "models" / MODELS[place])
    for name, sizes_mib in QUANTISED_MIB.items():
        stage = fullest_stage(model, SINGLE_GPU, file_precision(model, name))
        assert stage.weights_bytes / MIB == pytest.approx(sizes_mib[place], rel=0.003), name


def test_the_buffers_equal_those_of_a_servers_log(shared):
    log = (shared / "samples" / "llama-server.log").read_text()
    weights, *caches, compute = map(float, re.findall(r"CUDA0 \w+ buffer size = +([\d.]+)", log))
    job = {"engine_version": "b7772", "weight_dtype": "fp16", "context": 65536}
    answer = sized(**job)
    assert answer.weights_bytes / MIB == pytest.approx(weights, rel=0.002)
    assert answer.kv_bytes / MIB == sum(caches)
    config = resolve(load_model("gpt-oss-20b"), Deployment(gpu="l4", engine="llama.cpp", **job))
    assert config.compute_buffer_bytes / MIB == pytest.approx(compute, rel=0.001)


def test_keys_and_values_may_differ_in_type():
    # A block of 32 values takes 34 bytes in q8_0, and 22 in q5_0.
    blocks = 32 * 8 * 128 * 4096 // 32
    job = {"model": "llama-3.1-8b", "context": 4096}
    assert sized(**job, kv_dtype="q8_0", v_dtype="q5_0").kv_bytes == blocks * (34 + 22)
    assert sized(**job, k_dtype="q8_0").kv_bytes == blocks * (34 + 64)


def test_n_cpu_moe_counts_the_dense_layers_that_come_first():
    job = {"model": "deepseek-v3", "weight_dtype": "q8_0", "context": 4096}
    assert sized(**job, n_cpu_moe=3).offloaded_bytes == 0
    two_layers_bytes = 2 * 256 * 3 * 7168 * 2048 * 34 / 32
    assert sized(**job, n_cpu_moe=5).offloaded_bytes == pytest.approx(two_layers_bytes)


def test_the_output_layer_is_the_first_that_the_gpu_gets():
    answer = sized("llama-3.1-8b", weight_dtype="q8_0", gpu_layers=1)
    assert answer.weights_bytes == pytest.approx(128256 * 4096 * 34 / 32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "vllm", "n_cpu_moe": 2}, "--n-cpu-moe is llama.cpp's"),
        ({"engine": "sglang", "v_dtype": "fp8"}, "--v-dtype is llama.cpp's"),
        ({"gpu": None, "engine": None, "k_dtype": "q8_0"}, "--k-dtype is llama.cpp's"),
        ({"kv_dtype": "int4"}, "no cache type of llama.cpp"),
        ({"kv_dtype": "fp8", "engine_version": "b9222"}, "no cache type of llama.cpp b9222"),
        ({"model": "llama-3.1-8b", "n_cpu_moe": 2}, "has no experts"),
        ({"model": "deepseek-v3", "k_dtype": "q8_0"}, "one latent vector"),
    ],
)
def test_what_llama_cpp_or_another_engine_lacks_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        sized(**options)


def test_builds_come_before_numbered_releases():
    old, build, release = (load_engine("llama.cpp", v) for v in ("b2824", "11102", "1.0.0"))
    assert (old.integer_gemms, build.integer_gemms, release.integer_gemms) == (False, True, True)
    assert build.reserves_logits and not release.reserves_logits


def test_vllm_takes_its_fraction_of_all_of_a_unified_memory():
    def pool_bytes(fraction):
        job = {"gpu": "gb10", "engine_version": "0.24.0", "memory_fraction": fraction}
        return roofcast.memory("llama-3.1-8b", **job).kv_pool_bytes

    assert pool_bytes(0.9) - pool_bytes(0.8) == pytest.approx(0.1 * 122_502 * MIB)
    with pytest.raises(InputError, match="would not start"):
        pool_bytes(0.98)


@pytest.mark.parametrize(
    ("gpu", "shallow_ms", "deep_ms"), [("m2-ultra", 12.66, 22.09), ("gb10", 16.38, 33.10)]
)
def test_a_decode_deep_in_a_context_takes_as_long_as_in_llama_bench(gpu, shallow_ms, deep_ms):
    job = {"gpu": gpu, "weight_dtype": "q8_0"}
    assert tpot_ms("qwen3-30b-a3b", **job) == pytest.approx(shallow_ms, rel=0.25)
    assert tpot_ms("qwen3-30b-a3b", **job, input_tokens=32768) == pytest.approx(deep_ms, rel=0.25)


def test_experts_on_the_host_take_as_long_as_its_memory_needs():
    job = {"gpu": "rtx-4070", "n_cpu_moe": 31, "context": 1024}
    # Published runs gave 24 to 28 tokens a second, and 9.7 with the memory at a third of its speed.
    assert tpot_ms("gpt-oss-120b", **job, host_bandwidth_gb_s=96) == pytest.approx(38, rel=0.2)
    assert tpot_ms("gpt-oss-120b", **job, host_bandwidth_gb_s=32) == pytest.approx(103, rel=0.2)


@pytest.mark.parametrize("offload", [{"n_cpu_moe": 12}, {"gpu_layers": 9}])
def test_an_estimate_with_offload_equals_its_simulation(offload):
    job = {"gpu": "rtx-4090", "engine": "llama.cpp", "input_tokens": 2048, "output_tokens": 8}
    estimate = roofcast.estimate("gpt-oss-20b", **job, **offload)
    run = roofcast.simulate("gpt-oss-20b", **job, **offload, requests=1, cautious=False)
    assert estimate.tpot_ms == pytest.approx(run.tpot_ms["mean"], rel=0.02)
    assert estimate.ttft_ms == pytest.approx(run.ttft_ms["mean"], rel=0.02)
