"""Measures a device's peaks, its launch overhead, and how fast data reaches it."""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from ...models.base.units import MIB
from .backend import Backend

_BLOCK_BYTES = 128 * MIB
_LAUNCHES = 200
_PEAK_TRIES = 8


def peaks(backend: Backend) -> dict[str, float]:
    """Return the best rates that large, easy kernels reach, under the keys of a device file.

    Each is the best of several tries. No estimate can beat a peak, so one that was taken while the
    machine was busy would spoil them all.
    """
    tries = [_rates(backend) for _ in range(_PEAK_TRIES)]
    return {key: max(rates[key] for rates in tries) for key in tries[0]}


def _rates(backend: Backend) -> dict[str, float]:
    def tflops(dtype: torch.dtype, side: int = 1024 if backend.kind == "cpu" else 4096) -> float:
        square = torch.rand(side, side, dtype=dtype, device=backend.device)
        return 2 * side**3 / backend.time_s(partial(torch.mm, square, square)) / 1e12

    fp32_tflops = tflops(torch.float32)
    # Few CPUs are any faster in 16 bits.
    fp16_tflops = fp32_tflops if backend.kind == "cpu" else tflops(torch.float16)
    source, target = (torch.ones(_BLOCK_BYTES // 2, device=backend.device) for _ in range(2))
    copy_s = backend.time_s(partial(target.copy_, source))  # it reads and writes each byte
    sum_s = backend.time_s(source.sum)
    bandwidth_gb_s = source.nbytes * max(2 / copy_s, 1 / sum_s) / 1e9
    rates = {"fp32_tflops": fp32_tflops, "fp16_tflops": fp16_tflops}
    if backend.kind == "cpu":  # One without instructions for bf16 is too slow for a large GEMM.
        small = tflops(torch.bfloat16, 256)
        rates["bf16_tflops"] = tflops(torch.bfloat16) if small > fp32_tflops / 4 else small
    return rates | {"bandwidth_gb_s": bandwidth_gb_s}


def launch_us(backend: Backend) -> float:
    """Return the host's time to launch a kernel, as the mean over many tiny ones."""
    tiny = torch.zeros(1, device=backend.device).add_(1)
    backend.wait()
    start_s = time.perf_counter()
    for _ in range(_LAUNCHES):
        tiny.add_(1)
    backend.wait()
    return (time.perf_counter() - start_s) / _LAUNCHES * 1e6


def copies_gb_s(backend: Backend) -> dict[str, float]:
    """Return the speed of a copy to the GPU from each kind of source. A CPU has none."""
    if backend.kind == "cpu":
        return {}
    values = _BLOCK_BYTES // 4
    sources = {"pageable": torch.ones(values), "strided": torch.ones(2 * values)[::2]}
    if backend.kind == "cuda":
        sources["pinned"] = torch.ones(values).pin_memory()
        if (gpus := torch.cuda.device_count()) > 1:
            sources["peer"] = torch.ones(values, device=f"cuda:{(backend.index + 1) % gpus}")
    target = torch.empty(values, device=backend.device)
    return {
        name: _BLOCK_BYTES / backend.time_s(partial(target.copy_, source)) / 1e9
        for name, source in sources.items()
    }


def drive_gb_s(folder: Path) -> float | None:
    """Return the speed of a sequential read from the drive that holds `folder`.

    It is None without room for a test file, or without a way to drop that from the page cache.
    """
    if not hasattr(os, "posix_fadvise"):
        return None
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            size_bytes = file.write(os.urandom(_BLOCK_BYTES))
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            file.seek(0)
            block = bytearray(4 * MIB)
            start_s = time.perf_counter()
            while file.readinto(block):
                pass
            return size_bytes / (time.perf_counter() - start_s) / 1e9
    except OSError:
        return None
