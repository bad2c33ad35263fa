"""Prices operators as one engine runs them, into the parts that a step adds up."""

from dataclasses import replace

import numpy as np

from ...models.base.ops import Collective, Elementwise, Floats, Moe, Op
from ...models.hardware.devices import Device
from ...models.llm.architecture import CountedOps
from ...models.records.calibration import Calibration, KernelConstants
from ...models.serving.engine_config import UNTHROTTLED, Throttle
from ...models.serving.engines import EngineSpec
from ..kernel import constants, parts
from ..kernel.pricer import Kernel, Pricer
from ..kernel.work import Work, operator_work

_SLOWEST_CLOCK = 0.15  # A driver does not go below this share of the boost clock.
_MARLIN_LAUNCHES = 2  # Marlin's least time, in launches of a 16-bit GEMM: it also sums its splits.
_SWITCH_SLOWDOWN = 1.15  # A byte that the switch reduces takes this much longer than one in a ring.


def _share_of_ring_time(gpus: int, device: Device) -> float:
    """Return an all-reduce's time on the wire, as a share of a ring's.

    Hopper's NVSwitch reduces by itself (NVLS), so a GPU sends the buffer once and then its own part
    of the sum. A ring sends nearly twice the buffer. Timings on Blackwell show no such gain.
    """
    if device.architecture != "Hopper":
        return 1.0
    return min(_SWITCH_SLOWDOWN * (gpus + 1) / (2 * (gpus - 1)), 1.0)


class EnginePricer:
    """Turns operators into parts, for one engine on one device.

    It uses the fastest library's constants on cold data. The engine's fitted factors take the place
    of the learned trees. The parts leave those factors out, so that the fit can vary them.
    """

    def __init__(
        self,
        device: Device,
        calibration: Calibration,
        engine: EngineSpec,
        throttle: Throttle = UNTHROTTLED,
    ) -> None:
        self.overheads = constants.engine_overheads(calibration, engine, device)
        self.device_factors = constants.device_factors(calibration, device)
        self.power = constants.power_shares(calibration, device)
        self._time_factors = parts.time_factors(self.overheads, self.device_factors)
        self._throttle = throttle
        self._engine = engine
        self._used = device
        if engine.expands_weights:  # Its kernels leave the low-bit tensor cores idle.
            self._used = replace(device, fp8_tflops=None, int8_tops=None, fp4_tflops=None)
        self._pricer = Pricer(
            device, calibration, count_work=self._work, find_constants=self._constants
        )

    def _work(self, op: Op, device: Device) -> Work:
        """Count an operator's work in the engine's kernel, where that is not the benchmarks'."""
        work = operator_work(op, self._used)
        if work.kernel == "gemm/fp8" and self._engine.fuses_quantising:
            return work._replace(extra_passes_s=0.0, launches=1)
        if isinstance(op, Collective) and work.kernel.endswith("all_reduce/nvlink"):
            return work._replace(memory_s=work.memory_s * _share_of_ring_time(op.gpus, device))
        return work

    def _constants(
        self, calibration: Calibration, name: str, device: Device, library: str
    ) -> KernelConstants:
        """Return a kernel's constants, with the launch time of the engine's own kernel."""
        found = constants.kernel_constants(calibration, name, device, library)
        if name == "gemm/fp8" and self._engine.fuses_quantising:  # One of two launches is left.
            return found._replace(launch_s=found.launch_s / 2)
        if name.startswith("gemm/weights") and self._engine.marlin:
            plain = constants.kernel_constants(calibration, "gemm/16bit", device)
            return found._replace(launch_s=min(found.launch_s, _MARLIN_LAUNCHES * plain.launch_s))
        return found

    def one(self, op: Op) -> Floats:
        """Return the parts of one call of an operator, with a row for each of its shapes."""
        kernel = self._pricer.kernel(op)
        factors = self._overlap_factors(kernel)
        priced = parts.as_parts(kernel, kernel.cost(factors=factors))
        if self._throttle != UNTHROTTLED:
            priced = parts.as_parts(kernel, kernel.cost(self._throttled_clock(priced), factors))
        launches_s = parts.by_kind(priced)[..., parts.RESOURCES.index("launch")]
        if isinstance(op, Elementwise):
            launches_s *= np.logical_not(op.fused)[..., None]
        elif isinstance(op, Moe):  # Most are small kernels, however well its GEMMs are tuned.
            total_s = launches_s.sum(axis=-1)
            launches_s[...] = 0
            launches_s[..., parts.FACTOR_KINDS.index("elementwise")] = total_s
        # No fitted factor may take it past the datasheet. The experts read are only a guess,
        # so their bytes set no floor.
        is_moe = isinstance(op, Moe)
        floor_s = priced[..., parts.PEAK_COMPUTE] if is_moe else parts.at_peaks_s(priced)
        self.raise_to(priced, floor_s)
        return priced

    def total(self, ops: CountedOps) -> Floats:
        """Return the parts of all calls of these operators together."""
        return sum((count * self.one(op) for op, count in ops), np.zeros(parts.PARTS_SIZE))

    def raise_to(self, priced: Floats, floor_s: Floats) -> None:
        """Stretch parts in place, so that with the engine's factors they take at least so long."""
        time_s = priced[..., parts.TIMES] @ self._time_factors
        stretch = np.maximum(floor_s / np.where(time_s > 0, time_s, np.inf), 1)
        priced[..., parts.TIMES] *= stretch[..., None]

    def _overlap_factors(self, kernel: Kernel) -> tuple[float, float]:
        """Return what a kernel's compute and memory times will be multiplied by."""
        if isinstance(kernel.op, Collective) or kernel.op.kind == "attention_decode":
            return 1.0, 1.0  # All of its time is charged to one resource.
        kind = parts.FACTOR_KINDS.index(parts.kind_of(kernel))
        compute, memory, *_ = parts.by_kind(self._time_factors)[kind]
        return compute, memory

    def _throttled_clock(self, priced: Floats) -> Floats:
        """Return a kernel's clock under the throttle, as a share of its clock at the rated power.

        Its constants were measured at the rated power. Power above idle goes as the clock squared.
        """
        idle = self.power.idle
        wanted = parts.uncapped_power(priced, self.power) - idle
        rated, limited = (
            np.sqrt(np.clip((limit - idle) / wanted, _SLOWEST_CLOCK**2, 1))
            for limit in (1, self._throttle.power_share)
        )
        return np.asarray(np.minimum(np.minimum(limited, self._throttle.clock_share) / rated, 1))
