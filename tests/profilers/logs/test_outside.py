"""What drivers, engines and the Hub really give."""

import json
from types import SimpleNamespace

import huggingface_hub
import pynvml
import pytest
from huggingface_hub import errors

import roofcast
from roofcast import InputError
from roofcast.models.checkpoints.catalogue import hub_revision, load_model
from roofcast.profilers.live.nvml import visible_gpus

SET_ASIDE = "INFO Available KV cache memory: 61.2 GiB\n"
WARMED_UP = (
    "INFO Memory after warmup: 60.1 GiB free, 0.5 GiB committed to the KV cache, 1.0 GiB kept for "
    "transient activations (0.9 GiB allocated at peak, 1.0 GiB of torch reservation growth); 30000 "
    "KV cache blocks (58.59 GiB) fit within the requested 79.1 GiB.\n"
)
TOKENS = "INFO GPU KV cache size: 480,000 tokens\n"


@pytest.mark.parametrize(
    ("log", "pool_gib"),
    [(SET_ASIDE + WARMED_UP + TOKENS, 58.59), (WARMED_UP + TOKENS + SET_ASIDE + TOKENS, 61.2)],
)
def test_the_pool_is_the_final_one_of_the_last_start(write, log, pool_gib):
    (row,) = roofcast.inspect(write("vllm.log", log)).rows
    assert row == {"kv_pool_gib": pool_gib, "kv_pool_tokens": 480_000}


@pytest.mark.parametrize(
    ("metric", "bound_by"),
    [("gpu__dram_throughput", "cache"), ("dram__throughput", "cache"), ("other", "memory")],
)
def test_dram_is_blamed_only_if_its_counter_is_high(write, metric, bound_by):
    names = ("sm__throughput", "gpu__compute_memory_throughput", metric)
    header = ",".join(f"{name}.avg.pct_of_peak_sustained_elapsed" for name in names)
    page = f"ID,Process ID,Kernel Name,{header}\n,,,%,%,%\n0,1,k,10,85,5\n"
    assert roofcast.inspect(write("ncu.csv", page)).launches[0].bound_by == bound_by


def trace_from(write, sample_text, gpu_name):
    properties = {"deviceProperties": [{"id": 0, "name": gpu_name}]}
    return write("trace.json", properties | json.loads(sample_text("trace.json")))


@pytest.mark.parametrize("gpu_name", ["NVIDIA A100-SXM4-40GB", "NVIDIA A100-PG509-200"])
def test_another_gpu_than_the_traces_is_refused(write, sample_text, gpu_name):
    path = trace_from(write, sample_text, gpu_name)
    for gpu in ("h200", write("mine.toml", 'like = "h200"')):
        with pytest.raises(InputError, match=f"recorded on {gpu_name}.*a100-sxm-40gb"):
            roofcast.inspect(path, gpu=gpu)
    assert roofcast.inspect(path, gpu="a100-40gb").operators[0].estimated_us


def test_a_gpu_outside_the_catalogue_keeps_its_name(write, sample_text):
    found = roofcast.inspect(trace_from(write, sample_text, "NVIDIA PG509-210"), gpu="a100")
    assert found.gpu == "NVIDIA PG509-210" and "estimates are for a100" in found.warnings[0]


def failing(code):
    raise pynvml.NVMLError(code)


@pytest.fixture
def mig_machine(fake_gpus, monkeypatch):
    """The second GPU gives no memory, as in a container, and has instances with handles 7 and 8."""

    def memory(handle, *_):
        if handle == 1:
            failing(pynvml.NVML_ERROR_NO_PERMISSION)
        return SimpleNamespace(total=10 + handle, free=handle, used=10)

    calls = {
        "MemoryInfo": memory,
        "UUID": lambda handle: f"{'MIG' if handle > 1 else 'GPU'}-{handle}",
        "MaxMigDeviceCount": lambda handle: 3 * handle,
        "MigDeviceHandleByIndex": lambda _, n: 6 + n if n else failing(pynvml.NVML_ERROR_NOT_FOUND),
        "GpuInstanceId": lambda handle: handle - 6,
        "ComputeInstanceId": lambda _: 0,
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", call)


@pytest.mark.parametrize(
    ("listed", "totals"), [("0", [10]), ("MIG-8", [18]), ("MIG-GPU-1/2/0", [18]), ("1", [17])]
)
def test_a_mig_instance_has_its_own_memory(mig_machine, monkeypatch, listed, totals):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert [gpu.total_bytes for gpu in visible_gpus()] == totals


def test_a_gpu_with_no_memory_reading_is_still_sampled(mig_machine, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMaxMigDeviceCount", lambda _: 0)
    with roofcast.sample_gpus() as sampler:
        pass
    assert ["memory_used_mib" in gpu.unsupported for gpu in sampler.samples.gpus] == [True, False]


def test_a_lost_gpu_hides_no_other(fake_gpus, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    lost = pynvml.NVML_ERROR_GPU_IS_LOST
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda n: n or failing(lost))
    assert [gpu.uuid for gpu in visible_gpus()] == ["GPU-1"]


def test_an_old_driver_still_gives_its_throttles(fake_gpus, monkeypatch):
    absent = pynvml.NVML_ERROR_FUNCTION_NOT_FOUND
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", lambda _: failing(absent))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksThrottleReasons", lambda _: 4, False)
    with roofcast.sample_gpus() as sampler:
        pass
    assert sampler.samples.gpus[0].throttled == {"power cap": 1}


@pytest.fixture
def hub(monkeypatch, write, sample_text):
    config = json.loads(sample_text("config.json"))

    def download(repository, name, revision=None):
        response = SimpleNamespace(status_code=401, headers={}, request=None)
        if repository == "org/private":
            raise errors.RepositoryNotFoundError("401", response=response)
        if revision not in (None, "refs/pr/2"):
            raise errors.RevisionNotFoundError("404", response=response)
        if name != "config.json":
            raise FileNotFoundError(name)
        return write(f"{revision}/{name}", config | {"num_hidden_layers": 2 if revision else 3})

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)


def test_an_id_may_name_a_revision(hub):
    main, other = load_model("org/revised"), load_model("org/revised@refs/pr/2")
    assert other.parameters < main.parameters
    assert (other.source, hub_revision(other), hub_revision(main)) == (
        "org/revised",
        "refs/pr/2",
        None,
    )


@pytest.mark.parametrize(
    ("name", "said"), [("org/private", "hf auth login"), ("org/revised@v9", "no revision 'v9'")]
)
def test_the_hubs_refusals_are_explained(hub, name, said):
    with pytest.raises(InputError, match=said):
        load_model(name)
