"""The time of a graph's kernels, from the constants of the most similar benchmarked ones."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from ...models.base.ops import Elementwise, Floats, Gemm, Op
from ...models.graphs.ops import GraphOp, GroupedConv, Reduction
from ...models.hardware.devices import Device
from ...models.records.calibration import Calibration, KernelConstants
from ..kernel import constants
from ..kernel.demands import Work, padded
from ..kernel.parts import as_parts
from ..kernel.power import uncapped_power
from ..kernel.pricer import Kernel, Pricer
from ..kernel.relatives import sm_clocks_per_s
from ..kernel.roofline import datasheet_s
from ..kernel.tiles.activity import active_seconds
from ..kernel.tiles.gemm import Tiling, tilings
from ..kernel.work import operator_work

# A kernel is priced as a vector with these entries, so that kernels add up: the seconds on three
# resources, the datasheet's seconds, the energy in seconds at the rated power, and two counts. The
# three `active_seconds` follow.
COMPUTE, MEMORY, LAUNCH, DATASHEET, ENERGY, FLOPS, KERNELS = range(7)
TIMES = slice(DATASHEET)
ACTIVE = slice(KERNELS + 1, None)
_OPERANDS_PER_SM_CLOCK = 32  # L1 delivers these. A depthwise kernel needs one for each multiply.
_CHANNEL_GRAIN = 8  # Tensor cores load channels in multiples of this.


def _conv_work(op: GroupedConv, device: Device) -> Work:
    memory_s = op.bytes_moved / device.bytes_per_s
    if 1 < op.groups == op.inputs:  # A depthwise convolution runs without tensor cores.
        operands_per_s = _OPERANDS_PER_SM_CLOCK * sm_clocks_per_s(device)
        return Work("map/fp32", op.flops / 2 / operands_per_s, memory_s)
    if (op.dtype, op.groups, op.kernel_size, op.stride) == ("fp32", 1, 3, 1):
        return operator_work(op, device)  # Only this kind was benchmarked.
    # Any other is an implicit GEMM. Winograd's method gains nothing on tensor cores.
    grain = 1 if op.dtype == "fp32" else _CHANNEL_GRAIN
    padded_inputs = padded(op.inputs / op.groups, grain)
    gemm = replace(op.as_gemm, k=padded_inputs * op.kernel_size**2)
    extra_passes_s = op.transposes * 2 * op.image_bytes / device.bytes_per_s
    return operator_work(gemm, device)._replace(memory_s=memory_s, extra_passes_s=extra_passes_s)


def _graph_work(op: Op, device: Device) -> Work:
    """Count an operator's work as PyTorch's and cuDNN's kernels do it."""
    if isinstance(op, GroupedConv):
        return _conv_work(op, device)
    work = operator_work(op, device)
    if isinstance(op, Elementwise):
        return work._replace(kernel="norm/fp32" if isinstance(op, Reduction) else "map/fp32")
    return work


def queued_constants(
    calibration: Calibration, name: str, device: Device, library: str
) -> KernelConstants:
    """PyTorch's kernels were timed one by one. In a graph they queue up, as an engine's do."""
    own, queued, copy = (
        constants.kernel_constants(calibration, kernel, device, library)
        for kernel in (name, "gemm/16bit", "map/fp32")
    )
    # A transpose is a plain copy, and nothing gains more from L2 than a plain copy does.
    return own._replace(
        launch_s=queued.launch_s, side_passes=copy.memory, cache=min(own.cache, copy.cache)
    )


def _tiling(op: GraphOp, kernel: Kernel) -> Tiling | None:
    """Return the tiling of a GEMM, or of a convolution that runs as one."""
    gemm = op.as_gemm if isinstance(op, GroupedConv) else op
    if isinstance(gemm, Gemm) and not kernel.work.kernel.startswith("map"):
        return next(iter(tilings(gemm, kernel.device)), None)
    return None


def graph_pricer(device: Device, calibration: Calibration) -> Callable[[GraphOp], Floats]:
    """Return a function that prices a kernel on this device, as the vector described above."""
    pricer = Pricer(device, calibration, count_work=_graph_work, find_constants=queued_constants)
    power = constants.power_shares(calibration, device)
    factors = constants.device_factors(calibration, device)

    @cache  # A network repeats its shapes.
    def price(op: GraphOp) -> Floats:
        is_warm = isinstance(op, Elementwise)  # Its input was just written by the kernel before.
        kernel = pricer.kernel(op, is_warm)
        floor_s = datasheet_s(op, device, is_warm)
        if kernel.work.kernel.startswith(("map", "norm")):
            cost = kernel.cost()
        else:  # GEMMs take the device's factors from serving runs, but cannot beat the datasheet.
            cost = kernel.cost(factors=(factors.compute, factors.memory))
            compute_s = cost.compute_s * factors.compute
            memory_s = cost.memory_s * factors.memory
            stretch = np.maximum(floor_s / (compute_s + memory_s), 1)
            cost = cost._replace(compute_s=compute_s * stretch, memory_s=memory_s * stretch)
        energy = np.minimum(uncapped_power(as_parts(kernel, cost), power, device), 1) * cost.total_s
        active_s = active_seconds(kernel, cost, _tiling(op, kernel))
        times_s = cost.compute_s, cost.memory_s, cost.launch_s, floor_s
        return np.array([*times_s, energy, op.flops, 1, *active_s])

    return price
