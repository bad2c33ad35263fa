"""The device under test. Every call of the check that only a GPU can answer is in this module."""

import gc
import importlib.metadata
import itertools
import platform
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import NamedTuple

import pynvml
import torch

from roofcast.models.base.errors import InputError
from roofcast.models.base.units import GIB, MIB
from roofcast.models.hardware.devices import reported_device
from roofcast.models.hardware.mig import find_slice
from roofcast.profilers.live.backend import Backend
from roofcast.profilers.live.host import measured_host_speed
from roofcast.profilers.live.nvml import visible_gpus
from roofcast.profilers.live.sampler import Sampler

from ..results import RefusedError
from .run import Cells, Run

Call = Callable[[], object]
_FEWEST_REPEATS = 3
_LONG_S = 4  # A slow GPU has no time to repeat a call once this has passed.
_SAMPLE_INTERVAL_S = 0.1
# With more than this in use before any tensor is made, another program shares the GPU.
_MOST_CONTEXT_BYTES = 2 * GIB
_MOST_CONTEXT_SHARE = 0.06  # of a small GPU's memory
_MOST_LEFT_BYTES = 256 * MIB  # that may count in a peak, though they are not the case's own


class Timing(NamedTuple):
    """The repeats of one call."""

    times_s: list[float]
    power_w: float | None  # the mean over all of them, if it was asked for and NVML gives it


class Machine(Backend):
    """The first visible GPU, or the CPU, on which everything runs in small."""

    def __init__(self, kind: str) -> None:
        super().__init__(kind)
        del self._flush_buffer  # It would count in every peak.
        self.release()
        self.is_gpu = self.kind == "cuda"
        # NVML is slow to answer, so it is asked about no other GPU.
        self._sampled = visible_gpus()[:1] if self.facts["vendor"] == "NVIDIA" else []
        self.has_nvml = bool(self._sampled)
        self.free_bytes = self.facts["memory_mib"] * MIB
        self.has_bf16 = True
        self.has_own_memory = False  # Only then is it safe, and telling, to run out of it.
        if self.is_gpu:
            self.free_bytes, total_bytes = torch.cuda.mem_get_info()
            self.has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
            context_bytes = min(_MOST_CONTEXT_BYTES, _MOST_CONTEXT_SHARE * total_bytes)
            is_shared = total_bytes - self.free_bytes > context_bytes
            is_hosts = torch.cuda.get_device_properties(self.device).is_integrated
            spills = "microsoft" in platform.release().lower()  # into the host's, under WSL
            self.has_own_memory = not (is_shared or is_hosts or spills)

    def release(self) -> None:
        """Give back all memory that no tensor uses, so that a case starts as a new process does."""
        gc.collect()
        if self.kind == "cuda":
            torch._C._cuda_clearCublasWorkspaces()  # Each keeps a whole segment reserved.
            torch.cuda.empty_cache()

    def timed(self, call: Call, least_s: float, with_power: bool = False) -> Timing:
        """Warm a call up, and repeat it for `least_s` on a GPU. Each time includes the host's."""
        call()
        self.wait()
        times_s: list[float] = []
        with self._sampling() if with_power else nullcontext() as sampler:
            while sum(times_s) < (
                _LONG_S if len(times_s) < _FEWEST_REPEATS else least_s * self.is_gpu
            ):
                start_s = time.perf_counter()
                call()
                self.wait()
                times_s.append(time.perf_counter() - start_s)
        log = sampler.samples.gpus[0] if sampler else None
        if log and log.energy_j and log.duration_s:
            return Timing(times_s, log.energy_j / log.duration_s)
        return Timing(times_s, None)

    def _sampling(self) -> AbstractContextManager[Sampler | None]:
        return Sampler(_SAMPLE_INTERVAL_S, self._sampled) if self.has_nvml else nullcontext()

    def peaks(self, call: Call) -> Cells:
        """Return the peaks of a call that makes all its tensors, as a memory table has them."""
        self.release()
        if not self.is_gpu:
            return {"measured_peak_allocated_gib": _cpu_peak_bytes(call) / GIB}
        if (left_bytes := torch.cuda.memory_allocated()) > _MOST_LEFT_BYTES:
            raise RuntimeError(f"An earlier case still holds {left_bytes / MIB:.0f} MiB.")
        torch.cuda.reset_peak_memory_stats()
        with self._sampling() as sampler:
            call()
            self.wait()
        used = sampler.samples.gpus[0].readings.get("memory_used_mib") if sampler else None
        return {
            "measured_peak_allocated_gib": torch.cuda.max_memory_allocated() / GIB,
            "measured_peak_reserved_gib": torch.cuda.max_memory_reserved() / GIB,
            "measured_peak_device_gib": used.peak / 1024 if used and self.has_own_memory else None,
        }

    def captured(self, call: Call) -> Call:
        """Return the replay of a call's CUDA graph. It runs the call once."""
        # Libraries set themselves up for each stream at its first use, which cannot be captured.
        stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self.wait()
        with torch.cuda.stream(stream):
            call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):  # It first waits for the device.
            call()
        return graph.replay

    def lowered_power_limit_w(self) -> float | None:
        """Return the GPU's cap on power, if that is below its default one."""
        if not self.has_nvml:
            return None
        pynvml.nvmlInit()
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(self._sampled[0].uuid)
            limit_mw = int(pynvml.nvmlDeviceGetEnforcedPowerLimit(handle))
            is_lowered = limit_mw < pynvml.nvmlDeviceGetPowerManagementDefaultLimit(handle)
        except pynvml.NVMLError:  # as on a laptop, or in a MIG instance
            return None
        finally:
            pynvml.nvmlShutdown()
        return limit_mw / 1e3 if is_lowered else None


def half_dtype(machine: Machine) -> str:
    """Return the 16-bit type that the device computes in."""
    return "bf16" if machine.has_bf16 else "fp16"


def _cpu_peak_bytes(call: Call) -> int:
    """The CPU's allocator keeps no peak, but tells the profiler of every block."""
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        call()
    events = sorted(profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return int(max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]")))


def identify(run: Run) -> None:
    """Save what the rows are measured on, and refuse a folder that has another device's."""
    if run.device == "cuda" and not torch.cuda.is_available():
        raise RefusedError(
            f"torch {torch.__version__} finds no GPU, or no driver for it. Name an interpreter "
            "whose torch does with PYTHON=, or rehearse with DEVICE=cpu."
        )
    versions = {name: importlib.metadata.version(name) for name in ("transformers", "peft")}
    if tuple(map(int, versions["transformers"].split(".")[:2])) < (5, 17):
        raise RefusedError(f"Transformers is {versions['transformers']}. Install 5.17 or later.")
    machine = Machine(run.device)
    if (earlier := run.results.findings("machine").get("name", machine.name)) != machine.name:
        raise RefusedError(
            f"{run.results.folder} has the results of {earlier}, and this is {machine.name}. "
            "Name another folder with OUT=."
        )
    known = reported_device(machine.name, machine.facts["memory_mib"])
    with suppress(InputError):  # The catalogue lacks some GPUs' MIG profiles.
        known = known or find_slice(machine.name)
    run.results.save(
        "machine",
        name=machine.name,
        is_gpu=machine.is_gpu,
        # `profile` writes this device file for any device that the catalogue lacks.
        gpu=known.id if known else run.results.table("kernels").with_suffix(".toml").name,
        facts=machine.facts,
        free_gib=round(machine.free_bytes / GIB, 2),
        has_own_memory=machine.has_own_memory,
        has_nvml=machine.has_nvml,
        power_limit_w=machine.lowered_power_limit_w(),
        host_speed=measured_host_speed(),
        versions={"python": platform.python_version(), "torch": torch.__version__, **versions},
    )
