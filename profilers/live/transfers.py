"""A device's peaks, and how fast data reaches it."""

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
    """The best that large, easy kernels reach in some tries, in the keys of a device file.

    No estimate can beat a peak, so one taken while the machine is busy would spoil them all.
    """
    tries = [_rates(backend) for _ in range(_PEAK_TRIES)]
    return {key: max(rates[key] for rates in tries) for key in tries[0]}


def _rates(backend: Backend) -> dict[str, float]:
    side = 1024 if backend.kind == "cpu" else 4096
    types = {"fp32_tflops": torch.float32, "fp16_tflops": torch.float32}  # few CPUs gain by 16 bits
    if backend.kind != "cpu":
        types["fp16_tflops"] = torch.float16
    rates = {}
    for dtype in set(types.values()):
        square = torch.rand(side, side, dtype=dtype, device=backend.device)
        rates[dtype] = 2 * side**3 / backend.time_s(partial(torch.mm, square, square)) / 1e12
    source, target = (torch.ones(_BLOCK_BYTES // 2, device=backend.device) for _ in range(2))
    copy_s, sum_s = backend.time_s(partial(target.copy_, source)), backend.time_s(source.sum)
    bandwidth_gb_s = source.nbytes * max(2 / copy_s, 1 / sum_s) / 1e9
    return {key: rates[dtype] for key, dtype in types.items()} | {"bandwidth_gb_s": bandwidth_gb_s}


def launch_us(backend: Backend) -> float:
    """The host's time for each of many tiny kernels."""
    tiny = torch.zeros(1, device=backend.device).add_(1)
    backend.wait()
    start_s = time.perf_counter()
    for _ in range(_LAUNCHES):
        tiny.add_(1)
    backend.wait()
    return (time.perf_counter() - start_s) / _LAUNCHES * 1e6


def copies_gb_s(backend: Backend) -> dict[str, float]:
    """To a GPU. The CPU has none."""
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
    """A sequential read. None without room, or a way to drop the file from the cache."""
    if not hasattr(os, "posix_fadvise"):
        return None
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            size_bytes = file.write(os.urandom(_BLOCK_BYTES))
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            file.seek(0)
            block, start_s = bytearray(4 * MIB), time.perf_counter()
            while file.readinto(block):
                pass
            return size_bytes / (time.perf_counter() - start_s) / 1e9
    except OSError:
        return None
