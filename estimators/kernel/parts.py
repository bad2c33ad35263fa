"""Time split by kernel kind and resource, as one vector that sums and interpolates.

After the times come three more entries: the kernels launched, and the seconds that the FLOPs and
the bytes would take at the datasheet's peaks, from which power follows.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...models.base.ops import Collective, Counts, Floats, Moe, Op
from ...models.hardware.devices import Device
from ...models.llm.architecture import CountedOps
from ...models.records.calibration import (
    Calibration,
    DeviceFactors,
    EngineOverheads,
    KernelConstants,
    PowerShares,
)
from ...models.serving.engine_config import UNTHROTTLED, Throttle
from ...models.serving.engines import Engine
from . import constants
from .roofline import Cost, roofline_cost
from .work import Work, operator_work, peak_flops_per_s

KINDS = EngineOverheads._fields[EngineOverheads._fields.index("gemm") :]
RESOURCES = DeviceFactors._fields
TIMES = len(KINDS) * len(RESOURCES)
KERNELS, PEAK_COMPUTE, PEAK_MEMORY = range(TIMES, TIMES + 3)
WIDTH = TIMES + 3
_BODY = slice(2)  # compute and memory, of the resources
_SLOWEST_CLOCK = 0.15  # of the boost clock, below which a driver does not go
_PRODUCTS = slice(KINDS.index("attention_decode"))  # the dense and the expert ones come first
_MEMORY = RESOURCES.index("memory")
_ON_ANY = np.ones(len(RESOURCES))
_ON_BODY = np.isin(RESOURCES, RESOURCES[_BODY]).astype(float)


def _bodies_of(suffix: str) -> Floats:
    """The weights on parts that sum the compute and memory time of the kinds so named."""
    times = np.outer([kind.endswith(suffix) for kind in KINDS], _ON_BODY).ravel()
    return np.pad(times, (0, WIDTH - TIMES))


_ATTENDING = _bodies_of("attention_decode")
_UNPACKING = _bodies_of("weight_only")


def _kind(op: Op, demand: Work) -> str:
    """Which of an engine's kernels does this work."""
    variant = demand.kernel.partition("/")[2]
    if op.name == "dispatch":
        return "dispatch"
    if isinstance(op, Collective):
        return "collective_through_host" if variant == "host" else "collective"
    if op.name == "sampling":
        return "sampling"
    if op.kind in ("gemm", "moe") and variant not in ("16bit", "fp32", "tf32"):
        low_bit = "4bit" if variant == "fp4" else "8bit"
        return f"{op.kind}_{'weight_only' if variant.startswith('weights') else low_bit}"
    return {"conv": "gemm", "rowwise": "elementwise"}.get(op.kind, op.kind.removeprefix("latent_"))


def as_parts(op: Op, demand: Work, cost: Cost, device: Device) -> Floats:
    parts = np.zeros((*np.shape(cost.total_s), WIDTH))
    parts[..., KERNELS] = demand.launches
    if not isinstance(op, Collective):
        parts[..., PEAK_COMPUTE] = op.flops / peak_flops_per_s(op.dtype, device)
        parts[..., PEAK_MEMORY] = op.bytes_moved / device.bytes_per_s
    if op.kind == "attention_decode":  # with so little to compute, its SMs only wait for loads
        cost = cost._replace(compute_s=0.0, memory_s=cost.memory_s + cost.compute_s)
    for index, time_s in enumerate(cost, KINDS.index(_kind(op, demand)) * len(RESOURCES)):
        parts[..., index] = time_s
    return parts


class Pricer:
    """Operators into parts, for one engine on one device."""

    def __init__(
        self,
        device: Device,
        calibration: Calibration,
        engine: Engine,
        throttle: Throttle = UNTHROTTLED,
    ) -> None:
        self.device = device
        self._used = device  # without the units that the engine's kernels leave idle
        if engine.expands_weights:
            self._used = replace(device, fp8_tflops=None, int8_tops=None, fp4_tflops=None)
        self._calibration, self._throttle = calibration, throttle
        self._power = constants.power_shares(calibration, device)
        self._scales = scales(
            constants.engine_overheads(calibration, engine, device),
            constants.device_factors(calibration, device),
        )
        self._kernels: dict[str, KernelConstants] = {}

    def one(self, op: Op) -> Floats:
        demand = operator_work(op, self._used)
        if demand.kernel not in self._kernels:
            found = constants.kernel_constants(self._calibration, demand.kernel, self.device)
            self._kernels[demand.kernel] = found
        kernel, on_link = self._kernels[demand.kernel], isinstance(op, Collective)
        factors = self._body_factors(op, demand)
        parts = as_parts(
            op, demand, roofline_cost(demand, kernel, on_link, factors=factors), self.device
        )
        if self._throttle != UNTHROTTLED:
            clock = _throttled_clock(wanted_power(parts, self._power), self._power, self._throttle)
            cost = roofline_cost(demand, kernel, on_link, clock=clock, factors=factors)
            parts = as_parts(op, demand, cost, self.device)
        # No fitted factor may take it past the datasheet. How many experts are read is a guess.
        least_s = parts[..., PEAK_COMPUTE] if isinstance(op, Moe) else at_peaks_s(parts)
        return self.at_least(parts, least_s)

    def _body_factors(self, op: Op, demand: Work) -> tuple[float, float]:
        """What this engine and device multiply the operator's compute and memory times by."""
        if isinstance(op, Collective) or op.kind == "attention_decode":  # all on one resource
            return 1.0, 1.0
        on_compute, on_memory = by_kind(self._scales)[KINDS.index(_kind(op, demand)), _BODY]
        return on_compute, on_memory

    def at_least(self, parts: Floats, least_s: Floats) -> Floats:
        time_s = parts[..., :TIMES] @ self._scales
        stretch = np.maximum(least_s / np.where(time_s > 0, time_s, np.inf), 1)
        parts[..., :TIMES] *= stretch[..., None]
        return parts

    def total(self, ops: CountedOps) -> Floats:
        return sum((count * self.one(op) for op, count in ops), np.zeros(WIDTH))


def at_peaks_s(parts: Floats) -> Floats:
    return np.asarray(np.maximum(parts[..., PEAK_COMPUTE], parts[..., PEAK_MEMORY]))


def by_kind(parts: Floats) -> Floats:
    """The times, as [..., kind, resource]."""
    return parts[..., :TIMES].reshape(*parts.shape[:-1], len(KINDS), len(RESOURCES))


def _factors(overheads: EngineOverheads, pace: DeviceFactors) -> tuple[Floats, Floats]:
    """On each kind's time, and on each resource's, in this engine on this device.

    Engines tile their products more or less well, but all stream weights at the DRAM's pace. So
    the first leaves out the memory time of `_PRODUCTS`.
    """
    kinds = np.stack([getattr(overheads, kind) for kind in KINDS], axis=-1)
    own = (pace.compute * overheads.compute, pace.memory, pace.link, pace.launch * overheads.launch)
    return kinds, np.stack(own, axis=-1)


def scales(overheads: EngineOverheads, pace: DeviceFactors) -> Floats:
    """What each of the times is multiplied by."""
    factors = np.outer(*_factors(overheads, pace))
    factors[_PRODUCTS, _MEMORY] = pace.memory
    return factors.ravel()


def resource_s(parts: Floats, overheads: EngineOverheads, pace: DeviceFactors) -> Floats:
    """Seconds on each resource. The constants may be arrays, with a value for each row."""
    (kinds, resources), times_s = _factors(overheads, pace), by_kind(parts)
    scaled_s = (kinds[..., None, :] @ times_s)[..., 0, :]
    excess = kinds[..., _PRODUCTS] - 1
    scaled_s[..., _MEMORY] -= np.einsum("...k,...k", times_s[..., _PRODUCTS, _MEMORY], excess)
    return np.asarray(scaled_s * resources)


class StepClasses(NamedTuple):
    """Classes of steps, a row each: all that their time and energy depend on."""

    parts: Floats
    sequences: Floats
    eager: Floats  # 1 where the host launches each kernel, for want of a CUDA graph
    overlapped: Floats  # 1 where the host prepares a step while the one before it runs
    broadcasts: Floats  # 1 where other ranks must be told of the step
    power_limit: Floats  # as in `Throttle`
    clock: Floats
    transit_s: Floats  # to stream what is offloaded, with the link to itself
    tier_weights_s: Floats  # to read what is computed inside the tier
    tier_cache_s: Floats
    exposed: Floats  # the share of the shorter of compute and transit that the longer does not hide


class StepTime(NamedTuple):
    gpu_s: Floats  # on each resource
    host_s: Floats  # the GPU waits
    offload_s: Floats  # the same, for a tier

    @property
    def total_s(self) -> Floats:
        return np.asarray(self.gpu_s @ _ON_ANY + self.host_s + self.offload_s)


def host_s(
    overheads: EngineOverheads, sequences: Counts, overlapped: Counts, broadcasts: Counts
) -> tuple[Counts, Counts]:
    """The host's time between two steps, and its time beside one."""
    batch_s = overheads.sequence_s * sequences
    between_s = overheads.step_s + overheads.broadcast_s * broadcasts
    return between_s + batch_s * (1 - overlapped), batch_s * overlapped


def front_end_s(
    overheads: EngineOverheads, requests: Counts, tokens: Counts, streams: Counts
) -> Counts:
    """The front end is one event loop, so a new request takes turns with every open stream."""
    own_s = overheads.request_s * requests + overheads.prompt_token_s * tokens
    return own_s + overheads.stream_s * streams


def step_time(steps: StepClasses, overheads: EngineOverheads, pace: DeviceFactors) -> StepTime:
    gpu_s = resource_s(steps.parts, overheads, pace)
    between_s, beside_s = host_s(overheads, steps.sequences, steps.overlapped, steps.broadcasts)
    beside_s = beside_s + steps.eager * steps.parts[..., KERNELS] * overheads.eager_kernel_s
    busy_s = gpu_s @ _ON_ANY
    idle_s = between_s + np.maximum(beside_s - busy_s, 0)
    transit_s = steps.transit_s * overheads.transit
    hidden_s = np.minimum(transit_s, busy_s + idle_s) * (1 - steps.exposed)
    tier_s = steps.tier_weights_s * overheads.tier_weights
    tier_s += steps.tier_cache_s * overheads.tier_attention
    return StepTime(gpu_s, idle_s, transit_s - hidden_s + tier_s)


def _wanted_energy(parts: Floats, gpu_s: Floats, power: PowerShares, clock: Counts = 1.0) -> Floats:
    """Above idle and with no limit, in seconds at the rated power. Power goes as clock squared."""
    by_time = gpu_s @ _ON_ANY * power.busy + gpu_s @ _ON_BODY * power.working
    by_time += parts @ _ATTENDING * power.attending + parts @ _UNPACKING * power.unpacking
    by_work = parts[..., PEAK_COMPUTE] * power.compute * clock
    return np.asarray(by_time * clock**2 + by_work + parts[..., PEAK_MEMORY] * power.memory)


def wanted_power(parts: Floats, power: PowerShares) -> Floats:
    """The share of the rated power that these kernels would draw, end to end and with no limit."""
    gpu_s = by_kind(parts).sum(axis=-2)
    return np.asarray(power.idle + _wanted_energy(parts, gpu_s, power) / gpu_s.sum(axis=-1))


def _throttled_clock(wanted: Floats, power: PowerShares, throttle: Throttle) -> Floats:
    """Over the clock that the rated power allows, at which the kernel's constants were measured."""
    rated, limited = (
        np.sqrt(np.clip((limit - power.idle) / (wanted - power.idle), _SLOWEST_CLOCK**2, 1))
        for limit in (1, throttle.power_limit)
    )
    return np.asarray(np.minimum(np.minimum(limited, throttle.clock) / rated, 1))


def active_energy(steps: StepClasses, time: StepTime, power: PowerShares) -> Floats:
    """Each step's energy above idle, in seconds at the rated power. It keeps within the limit."""
    wanted = _wanted_energy(steps.parts, time.gpu_s, power, steps.clock)
    return np.minimum(wanted, np.maximum(steps.power_limit - power.idle, 0) * time.total_s)
