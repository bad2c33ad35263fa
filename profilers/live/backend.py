"""Describes one of torch's devices, and times calls on it."""

import os
import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ...models.base.errors import InputError
from ...models.base.units import MIB

_USUAL_CACHE_BYTES = 32 * MIB
_INFINITY_CACHE_BYTES = 256 * MIB  # AMD's largest. It lies behind the L2, and torch omits it.
_LEAD_CYCLES = 2_000_000  # about 1 ms, in which the host can launch any kernel, also on 8 GPUs
_FEWEST_REPEATS = 3
_MOST_REPEATS = 30
_STABLE_ERROR = 0.03  # a timing ends once its standard error is this share of its median


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.processor() or platform.machine()


def _cpu_cache_bytes() -> int:
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((1024 * int(size.read_text().strip("K\n")) for size in sizes), default=0)


class Backend:
    """The device `name`, or by default the first of CUDA, an Apple GPU and the CPU.

    `facts` has those keys of a device file that torch or the system can tell.
    """

    def __init__(self, name: str | None) -> None:
        has_gpu = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
        name = name or next((kind for kind, is_here in has_gpu.items() if is_here), "cpu")
        if not re.fullmatch(r"cpu|mps|cuda(:\d{1,2})?", name):
            raise InputError(f"--device {name!r} is not known. Use cpu, mps, cuda or cuda:N.")
        self.device = torch.device(name)
        self.kind = self.device.type
        self.index = self.device.index or 0
        if not has_gpu.get(self.kind, True) or self.index >= max(torch.cuda.device_count(), 1):
            raise InputError(
                f"--device {name}: torch finds no such GPU, or no driver for it. "
                "--device cpu still works, and so does `roofcast inspect`."
            )
        self.name, self.facts = self._describe()
        self.cache_bytes = int(self.facts.get("l2_mib", 0) * MIB) or _USUAL_CACHE_BYTES
        if self.facts["vendor"] == "AMD":
            self.cache_bytes = max(self.cache_bytes, _INFINITY_CACHE_BYTES)
        # Writing these fp32 values, which take twice the cache, flushes it.
        self._flush_buffer = torch.zeros(self.cache_bytes // 2, device=self.device)

    def _describe(self) -> tuple[str, dict[str, Any]]:
        """Return the device's name and its facts."""
        if self.kind == "cuda":
            torch.cuda.set_device(self.index)
            found = torch.cuda.get_device_properties(self.device)
            facts = {
                "vendor": "AMD" if torch.version.hip else "NVIDIA",
                "sms": found.multi_processor_count,
                "memory_mib": found.total_memory // MIB,
                "l2_mib": found.L2_cache_size / MIB,
                "compute_capability": "" if torch.version.hip else f"{found.major}.{found.minor}",
            }
            return found.name, {key: value for key, value in facts.items() if value}
        if self.kind == "mps":
            if not hasattr(torch.backends.mps, "get_core_count"):
                raise InputError(
                    f"torch {torch.__version__} cannot describe an Apple GPU. Upgrade it to 2.9 or "
                    "later, or add --device cpu."
                )
            facts = {"vendor": "Apple", "sms": torch.backends.mps.get_core_count()}
            memory_mib = torch.mps.recommended_max_memory() // MIB
            return torch.backends.mps.get_name(), facts | {"memory_mib": memory_mib}
        threads = torch.get_num_threads()
        has_sizes = hasattr(os, "sysconf")  # Windows has none
        memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if has_sizes else 0
        facts = {"vendor": "CPU", "sms": threads, "memory_mib": memory_bytes // MIB or 8192}
        cache_mib = (_cpu_cache_bytes() or _USUAL_CACHE_BYTES) / MIB
        return f"{_cpu_name()}, {threads} threads", facts | {"l2_mib": cache_mib}

    def wait(self) -> None:
        """Wait until the device has finished all work that is queued on it."""
        if self.kind != "cpu":
            getattr(torch, self.kind).synchronize()  # `_describe` selected the GPU

    def _once_s(self, call: Callable[[], object], cold: bool) -> float:
        if cold:
            self._flush_buffer.add_(1)
        if self.kind == "cuda":
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
            # This keeps the GPU busy, so that the launch is queued before the timer starts.
            torch.cuda._sleep(_LEAD_CYCLES)  # type: ignore[no-untyped-call]
            start.record()
            call()
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3
        self.wait()
        start_s = time.perf_counter()
        call()
        self.wait()
        return time.perf_counter() - start_s

    def time_s(self, call: Callable[[], object], cold: bool = False, most_s: float = 0.25) -> float:
        """Return a call's median time, over repeats until it is stable or `most_s` have passed.

        One call warms up first. With `cold`, the cache is flushed before each repeat.
        """
        self._once_s(call, False)
        deadline_s = time.monotonic() + most_s
        times_s = [self._once_s(call, cold) for _ in range(_FEWEST_REPEATS)]
        while len(times_s) < _MOST_REPEATS and time.monotonic() < deadline_s:
            error_s = statistics.stdev(times_s) / len(times_s) ** 0.5
            if error_s < _STABLE_ERROR * statistics.median(times_s):
                break
            times_s.append(self._once_s(call, cold))
        return max(statistics.median(times_s), 1e-9)
