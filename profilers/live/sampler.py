"""Reads the sensors of this machine's GPUs through NVML while something runs."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pynvml

from ...models.base.errors import InputError
from ...models.base.units import MIB
from ...models.records.results import Result
from ..logs.telemetry import ENERGY, POWER, TIME, GpuLog, summarise
from ..tool_names import TOOL_NAMES
from .nvml import LocalGpu, visible_gpus

# NVML's field for instant power. On Ampere and later, the plain reading is a mean over a second.
_INSTANT_POWER = 186


def _power_w(handle: Any) -> float:
    with suppress(pynvml.NVMLError):
        (field,) = pynvml.nvmlDeviceGetFieldValues(handle, [_INSTANT_POWER])
        if field.nvmlReturn == pynvml.NVML_SUCCESS:
            return float(field.value.uiVal) / 1e3
    return float(pynvml.nvmlDeviceGetPowerUsage(handle)) / 1e3


def _used_mib(handle: Any) -> float:
    """Prefer version 2 of the call, since version 1 counts the driver's own reserve as used."""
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
    """One GPU's readings, with what only NVML tells."""

    throttled: dict[str, float]  # for each reason, the share of samples that it held in
    unsupported: list[str]  # readings that this GPU, or its MIG mode, does not give


@dataclass(frozen=True)
class Samples(Result):
    """The result of sampling, with the driver's version."""

    driver: str
    gpus: list[SampledGpu]
    exit_status: int | None = None  # of the command that was sampled


class _Recording:
    """The readings of one GPU so far."""

    def __init__(self, gpu: LocalGpu) -> None:
        self._name = gpu.name
        self._handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        self._series: dict[str, list[float]] = defaultdict(list)
        self._throttles = Counter[str]()

    def sample(self) -> None:
        for name, read in _READERS.items():
            try:
                self._series[name].append(read(self._handle))
            except pynvml.NVMLError:
                self._series[name].append(np.nan)
        self._series[TIME].append(time.monotonic())
        with suppress(pynvml.NVMLError):
            bits = _throttle_bits(self._handle)
            reasons = TOOL_NAMES["nvml_throttles"]
            self._throttles.update(name for name, bit in reasons.items() if bits & bit)

    def summary(self) -> SampledGpu:
        series = {name: np.array(each, float) for name, each in self._series.items()}
        return SampledGpu(
            **vars(summarise(self._name, series)),
            throttled={name: n / len(series[TIME]) for name, n in self._throttles.items()},
            unsupported=[name for name in _READERS if np.isnan(series[name]).all()],
        )


class Sampler:
    """Samples `gpus`, or all the visible ones, in a `with` block. Then `samples` has the result."""

    def __init__(self, interval_s: float, gpus: Sequence[LocalGpu] = ()) -> None:
        self._interval_s = interval_s
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._gpus = gpus or visible_gpus()
        if not self._gpus:
            raise InputError(
                "NVML finds no NVIDIA GPU or no driver here, so there is nothing to sample. "
                "`roofcast profile --out FILE` still times kernels, and `roofcast inspect` reads "
                "logs from other machines."
            )

    def __enter__(self) -> Self:
        pynvml.nvmlInit()
        self._driver = str(pynvml.nvmlSystemGetDriverVersion())
        self._recordings = list(map(_Recording, self._gpus))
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
        for recording in self._recordings:
            recording.sample()

    @property
    def samples(self) -> Samples:
        """The summary of each GPU's readings, once the `with` block has ended."""
        if not self._stop.is_set():
            raise InputError("The samples are not complete. Read them after the `with` block.")
        return Samples(self._driver, [each.summary() for each in self._recordings])
