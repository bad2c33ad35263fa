"""What NVIDIA's drivers really give: MIG instances, lost GPUs and old calls."""

from types import SimpleNamespace

import pynvml
import pytest

import roofcast
from roofcast.profilers.live.nvml import visible_gpus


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
