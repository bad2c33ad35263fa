"""Readings of this machine's GPUs while something runs, through NVML."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pynvml

from ...models.base.errors import InputError
from ...models.base.units import MIB
from ...models.records.results import Result
from ..logs.telemetry import ENERGY, POWER, TIME, GpuLog, summarise
from .nvml import visible_gpus

_INSTANT_POWER = 186  # the field; the plain reading is a mean over a second on Ampere and later
_THROTTLES = {
    0x2: "application clocks",
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x10: "sync boost",
    0x20: "software thermal",
    0x40: "hardware thermal",
    0x80: "power brake",
}


def _power_w(handle: Any) -> float:
    with suppress(pynvml.NVMLError):
        (field,) = pynvml.nvmlDeviceGetFieldValues(handle, [_INSTANT_POWER])
        if field.nvmlReturn == pynvml.NVML_SUCCESS:
            return float(field.value.uiVal) / 1e3
    return float(pynvml.nvmlDeviceGetPowerUsage(handle)) / 1e3


def _used_mib(handle: Any) -> float:
    """Version 1 of the call counts the driver's own reserve as used."""
    with suppress(pynvml.NVMLError):
        return float(pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2).used) / MIB
    return float(pynvml.nvmlDeviceGetMemoryInfo(handle).used) / MIB


def _throttle_bits(handle: Any) -> int:
    """Drivers before release 535 have only the older call, which CUDA 14 removes."""
    try:
        return int(pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle))
    except pynvml.NVMLError:
        if not hasattr(pynvml, "nvmlDeviceGetCurrentClocksThrottleReasons"):
            raise
        return int(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle))


_READERS: dict[str, Callable[[Any], float]] = {
    POWER: _power_w,
    ENERGY: lambda handle: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle),
    "memory_used_mib": _used_mib,
    "utilisation_percent": lambda handle: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu,
    "clock_mhz": lambda handle: pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM),
}


@dataclass(frozen=True)
class SampledGpu(GpuLog):
    throttled: dict[str, float]  # the share of samples, by reason
    unsupported: list[str]  # readings that this GPU, or its MIG mode, does not give


@dataclass(frozen=True)
class Samples(Result):
    driver: str
    gpus: list[SampledGpu]
    exit_status: int | None = None


class Sampler:
    """Samples the visible GPUs inside a `with` block. Afterwards `samples` has the result."""

    def __init__(self, interval_s: float) -> None:
        self._interval_s, self._stop = interval_s, threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._gpus = visible_gpus()
        if not self._gpus:
            raise InputError(
                "NVML finds no NVIDIA GPU or no driver here, so there is nothing to sample. "
                "`roofcast profile --out FILE` still times kernels, and `roofcast inspect` reads "
                "logs from other machines."
            )
        self._series: list[dict[str, list[float]]] = [defaultdict(list) for _ in self._gpus]
        self._throttles: list[Counter[str]] = [Counter() for _ in self._gpus]

    def __enter__(self) -> Self:
        pynvml.nvmlInit()
        self._driver = str(pynvml.nvmlSystemGetDriverVersion())
        self._handles = [pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid) for gpu in self._gpus]
        self._sample()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        self._sample()
        pynvml.nvmlShutdown()

    def _run(self) -> None:
        while not self._stop.wait(self._interval_s):
            self._sample()

    def _sample(self) -> None:
        for handle, series, throttles in zip(
            self._handles, self._series, self._throttles, strict=True
        ):
            for name, read in _READERS.items():
                try:
                    series[name].append(read(handle))
                except pynvml.NVMLError:
                    series[name].append(np.nan)
            series[TIME].append(time.monotonic())
            with suppress(pynvml.NVMLError):
                bits = _throttle_bits(handle)
                throttles.update(name for bit, name in _THROTTLES.items() if bits & bit)

    @property
    def samples(self) -> Samples:
        if not self._stop.is_set():
            raise InputError("The samples are not complete. Read them after the `with` block.")
        gpus = []
        for gpu, series, throttles in zip(self._gpus, self._series, self._throttles, strict=True):
            log = summarise(
                gpu.name, {name: np.array(each, float) for name, each in series.items()}
            )
            shares = {name: count / len(series[TIME]) for name, count in throttles.items()}
            lacking = [name for name in _READERS if np.isnan(series[name]).all()]
            gpus.append(SampledGpu(**vars(log), throttled=shares, unsupported=lacking))
        return Samples(self._driver, gpus)
