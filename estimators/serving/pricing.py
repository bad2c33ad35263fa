"""Prices operators as one engine runs them, into the parts that a step adds up."""

import math
from dataclasses import replace

import numpy as np

from ...models.base.ops import (
    Collective,
    Elementwise,
    ExpertExchange,
    FloatOrArray,
    Floats,
    Gemm,
    Moe,
    Op,
)
from ...models.hardware.devices import Device
from ...models.hardware.edits import base_device
from ...models.llm.architecture import CountedOps
from ...models.records.calibration import Calibration, KernelConstants
from ...models.serving.engine_config import UNTHROTTLED, Throttle
from ...models.serving.engines import EngineSpec
from ..kernel import constants, parts
from ..kernel.demands import Work, padded
from ..kernel.power import clock_under_limit
from ..kernel.pricer import Kernel, Pricer
from ..kernel.relatives import reference, sm_clocks_per_s
from ..kernel.tiles.gemm import Tiling, tilings
from ..kernel.work import operator_work
from .ggml import GgmlKernels

_SUSTAINED_SHARE = 0.85  # of its benchmarked speed, which a data-centre GPU keeps under load
_SWITCH_SLOWDOWN = 1.15  # A byte that the switch reduces takes this much longer than one in a ring.
_MARLIN_LAUNCHES = 2  # Marlin's least time, in launches of a 16-bit GEMM: it also sums its splits.
_MARLIN_ROWS = 16  # It pads the rows to a multiple of this.
_MARLIN_BLOCK_ROWS = 64  # It expands the weights anew for so many rows.
_CLOCKS_TO_EXPAND = 0.01  # A weight takes just over one instruction on one of an SM's 128 lanes.
_MARLIN_EXPERTS_ON = (8, 12)  # the major compute capabilities that have no better expert kernel
# Experts with block scales run in this library after a dispatch, and in TensorRT-LLM under any
# data-parallel attention.
_DEEP_GEMM = "moe/deep_gemm"
_NETWORK_HOP_S = 5e-6  # from one node to the next, as NCCL's own tuning model has it


def _sustained_share(device: Device) -> float:
    """Return the tensor cores' speed under a lasting load, as a share of that in a short benchmark.

    The power limit lowers the clock, unless the GPU has more watts for each FLOP than the reference
    of its microarchitecture. GeForce cards and the H20 have, as their tensor cores are cut down.
    """
    if device.is_cpu:
        return 1.0
    own, usual = (gpu.tdp_w / gpu.fp16_tflops for gpu in (base_device(device), reference(device)))
    return min(_SUSTAINED_SHARE * math.cbrt(max(own / usual, 1)), 1.0)


def _marlin_s(op: Gemm, device: Device) -> FloatOrArray:
    """Return the seconds in which Marlin expands a GEMM's weights and multiplies, at the peaks.

    It deals the weights out to the SMs in equal stripes, so no wave is partly empty.
    """
    rows = padded(op.m, _MARLIN_ROWS)
    blocks: FloatOrArray = np.ceil(op.m / _MARLIN_BLOCK_ROWS)
    expanding_s = blocks * _CLOCKS_TO_EXPAND / sm_clocks_per_s(device)
    return op.batch * op.k * op.n * (2 * rows / device.flops_per_s("fp16") + expanding_s)


def _share_of_ring_time(gpus: int, device: Device) -> float:
    """Return an all-reduce's time on the wire, as a share of a ring's.

    Hopper's NVSwitch reduces by itself (NVLS), so a GPU sends the buffer once and then its own part
    of the sum. A ring sends nearly twice the buffer. Timings on Blackwell show no such gain.
    """
    if device.architecture != "Hopper":
        return 1.0
    return min(_SWITCH_SLOWDOWN * (gpus + 1) / (2 * (gpus - 1)), 1.0)


def _network_hops(op: Collective, device: Device) -> int:
    """Return the hops between nodes that a collective waits for in turn.

    NCCL's timings are all from one node, while those of dispatch and combine include the network.
    """
    if isinstance(op, ExpertExchange):
        return 0
    nodes = max(-(-op.gpus // device.domain_gpus), 1 + op.across_nodes)
    if op.kind == "all_reduce":  # A small one goes up a tree and down again.
        return 2 * math.ceil(math.log2(nodes))
    return min(nodes - 1, 1) if op.kind == "all_to_all" else nodes - 1


def _deep_gemm_constants(calibration: Calibration, device: Device) -> KernelConstants:
    """Return the constants of DeepGEMM's grouped GEMMs, which TensorRT-LLM's benchmarks ran.

    Those also sorted the tokens, which a dispatch has done already. So the fastest launch holds.
    """
    name = "moe/fp8_block"
    found = constants.kernel_constants(calibration, name, device, "trtllm fp8_block")
    fastest = constants.kernel_constants(calibration, name, device)
    return found._replace(launch_s=min(found.launch_s, fastest.launch_s))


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
        self._ggml = GgmlKernels(engine, device) if engine.backend else None
        self._pricer = Pricer(
            device, calibration, count_work=self._work, find_constants=self._constants
        )

    def _work(self, op: Op, device: Device) -> Work:
        """Count an operator's work in the engine's kernel, where that is not the benchmarks'."""
        work = operator_work(op, device)
        if work.kernel == "gemm/fp8" and self._engine.fuses_quantising:
            return work._replace(extra_passes_s=0.0, launches=1)
        if work.kernel == "moe/fp8_block" and isinstance(op, Moe):
            is_deep_gemm = op.dispatched or not (op.masked or self._engine.triton_experts)
            return work._replace(kernel=_DEEP_GEMM) if is_deep_gemm else work
        if "/weights" in work.kernel and self._engine.marlin:
            if isinstance(op, Gemm):
                return work._replace(arithmetic_s=_marlin_s(op, device))
            if isinstance(op, Moe) and int(device.cuda_capability or 0) in _MARLIN_EXPERTS_ON:
                return operator_work(replace(op, tile_rows=_MARLIN_ROWS), device)
        if isinstance(op, Collective) and work.kernel.endswith("all_reduce/nvlink"):
            return work._replace(memory_s=work.memory_s * _share_of_ring_time(op.gpus, device))
        return work

    def _constants(
        self, calibration: Calibration, name: str, device: Device, library: str
    ) -> KernelConstants:
        """Return the constants of the engine's own kernel, under a lasting load."""
        if name == "moe/fp8" and self._engine.triton_experts:
            name = "moe/fp8_block"
        if name == _DEEP_GEMM:
            found = _deep_gemm_constants(calibration, device)
        else:
            found = constants.kernel_constants(calibration, name, device, library)
        if name.startswith(("gemm", "moe")) or "attention_prefill" in name:
            share = _sustained_share(device)
            found = found._replace(compute=found.compute * share, wave_s=found.wave_s / share)
        if name == "gemm/fp8" and self._engine.fuses_quantising:  # One of two launches is left.
            return found._replace(launch_s=found.launch_s / 2)
        if name.startswith("gemm/weights") and self._engine.marlin:
            plain = constants.kernel_constants(calibration, "gemm/16bit", device)
            launch_s = min(found.launch_s, _MARLIN_LAUNCHES * plain.launch_s)
            return found._replace(launch_s=launch_s, memory=max(found.memory, plain.memory))
        return found

    def kernel(self, op: Op) -> Kernel:
        """Return the kernel in which the engine runs an operator."""
        kernel = (self._ggml and self._ggml.kernel(op)) or self._pricer.kernel(op)
        if isinstance(op, Collective) and (hops := _network_hops(op, kernel.device)):
            launch_s = kernel.constants.launch_s + hops * _NETWORK_HOP_S
            return kernel._replace(constants=kernel.constants._replace(launch_s=launch_s))
        return kernel

    def tiling(self, kernel: Kernel) -> Tiling | None:
        """Return how a GEMM of one shape is cut up. Marlin and ggml have ways of their own."""
        is_marlin = "/weights" in kernel.work.kernel and self._engine.marlin
        if not isinstance(kernel.op, Gemm) or is_marlin or self._ggml:
            return None
        return next(iter(tilings(kernel.op, kernel.device)), None)

    def sparse(self, op: Op) -> parts.SparseParts:
        """Return the parts of one call of an operator that need not be 0."""
        return self.priced(self.kernel(op))

    def priced(self, kernel: Kernel) -> parts.SparseParts:
        """Return the same for what `kernel` returned."""
        op = kernel.op
        factors = self._overlap_factors(kernel)
        cost = kernel.cost(factors=factors)
        if self._throttle != UNTHROTTLED:
            cost = kernel.cost(self._throttled_clock(parts.as_parts(kernel, cost)), factors)
        if isinstance(op, Gemm | Elementwise):
            cost = cost._replace(launch_s=cost.launch_s * np.logical_not(op.fused))
        # Most of the experts' launches are small kernels, however well their GEMMs are tuned.
        is_moe = isinstance(op, Moe)
        priced = parts.sparse_parts(kernel, cost, "routing" if is_moe else None)
        # No fitted factor may take it past the datasheet. The experts read are only a guess,
        # so their bytes set no floor.
        floor_s = priced.peak_compute_s if is_moe else priced.at_peaks_s
        return priced.raised_to(floor_s, self._time_factors)

    def one(self, op: Op) -> Floats:
        """Return the parts of one call of an operator, with a row for each of its shapes."""
        return self.total([(op, 1)])

    def total(self, ops: CountedOps) -> Floats:
        """Return the parts of all calls of these operators together."""
        return parts.summed_parts((self.sparse(op), count) for op, count in ops)

    def raise_to(self, priced: Floats, floor_s: Floats) -> None:
        """Stretch parts in place, so that with the engine's factors they take at least so long."""
        time_s = priced[..., parts.TIMES] @ self._time_factors
        priced[..., parts.TIMES] *= parts.stretch_to(floor_s, time_s)

    def _overlap_factors(self, kernel: Kernel) -> tuple[float, float]:
        """Return what a kernel's compute and memory times will be multiplied by."""
        if isinstance(kernel.op, Collective) or kernel.op.kind == "attention_decode":
            return 1.0, 1.0  # All of its time is charged to one resource.
        kind = parts.FACTOR_KINDS.index(parts.kind_of(kernel))
        compute, memory, *_ = parts.by_kind(self._time_factors)[kind]
        return compute, memory

    def _throttled_clock(self, priced: Floats) -> Floats:
        """Return a kernel's clock under the throttle, as a share of its clock at the rated power.

        Its constants were measured at the rated power.
        """
        rated, limited = (
            clock_under_limit(priced, self.power, self._pricer.device, limit)
            for limit in (1, self._throttle.power_share)
        )
        return np.asarray(np.minimum(limited, self._throttle.clock_share) / rated)
