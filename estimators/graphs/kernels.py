"""The time of a graph's kernels, from the constants of the nearest benchmarked ones."""

from dataclasses import replace

import numpy as np

from ...models.base.ops import Elementwise, Floats
from ...models.graphs.ops import GraphOp, GroupedConv, Reduction
from ...models.hardware.devices import Device
from ...models.records.calibration import Calibration, KernelConstants
from ..kernel import constants
from ..kernel.borrowing import sm_clocks_per_s
from ..kernel.parts import as_parts, wanted_power
from ..kernel.roofline import l2_hit_share, paced, roofline_cost
from ..kernel.timer import datasheet_s
from ..kernel.work import Work, operator_work

# What `GraphPricer` gives for an operator. Energy is in seconds at the rated power.
COMPUTE, MEMORY, LAUNCH, LEAST, ENERGY, FLOPS, KERNELS = range(7)
TIMES = slice(LEAST)
_OPERANDS_PER_SM_CLOCK = 32  # that L1 delivers; a depthwise kernel needs one for each product
_CHANNEL_GRAIN = 8  # of tensor cores' loads


def _conv_work(op: GroupedConv, device: Device) -> Work:
    memory_s = op.bytes_moved / device.bytes_per_s
    if 1 < op.groups == op.inputs:
        operands_per_s = _OPERANDS_PER_SM_CLOCK * sm_clocks_per_s(device)
        return Work("map/fp32", op.flops / 2 / operands_per_s, memory_s)
    if (op.dtype, op.groups, op.kernel_size, op.stride) == ("fp32", 1, 3, 1):
        return operator_work(op, device)  # the one kind that was benchmarked
    # An implicit product. Winograd's method gains nothing on tensor cores.
    grain = 1 if op.dtype == "fp32" else _CHANNEL_GRAIN
    padded = np.ceil(op.inputs / op.groups / grain) * grain
    as_gemm = replace(op.as_gemm, k=padded * op.kernel_size**2)
    side_s = op.transposes * 2 * op.image_bytes / device.bytes_per_s
    return operator_work(as_gemm, device)._replace(memory_s=memory_s, side_s=side_s)


def _work(op: GraphOp, device: Device) -> Work:
    if isinstance(op, GroupedConv):
        return _conv_work(op, device)
    if isinstance(op, Elementwise):
        kernel = "norm/fp32" if isinstance(op, Reduction) else "map/fp32"
        return Work(kernel, memory_s=op.bytes_moved / device.bytes_per_s)
    return operator_work(op, device)


class GraphPricer:
    def __init__(self, device: Device, calibration: Calibration) -> None:
        self._device, self._calibration = device, calibration
        self._power = constants.power_shares(calibration, device)
        self._pace = constants.device_factors(calibration, device)
        self._kernels: dict[str, KernelConstants] = {}
        self._known: dict[GraphOp, Floats] = {}

    def __call__(self, op: GraphOp) -> Floats:
        if op not in self._known:
            self._known[op] = self._priced(op)
        return self._known[op]

    def _kernel(self, name: str) -> KernelConstants:
        """PyTorch's kernels were timed one by one. In a graph they queue up, as engines' do."""
        if name not in self._kernels:
            own, queued, copy = (
                constants.kernel_constants(self._calibration, each, self._device)
                for each in (name, "gemm/16bit", "map/fp32")
            )
            # Nothing gains more from L2 than a plain copy does.
            self._kernels[name] = own._replace(
                launch_s=queued.launch_s, side_passes=copy.memory, cache=min(own.cache, copy.cache)
            )
        return self._kernels[name]

    def _priced(self, op: GraphOp) -> Floats:
        device, is_warm = self._device, isinstance(op, Elementwise)
        demand = _work(op, device)
        cached = l2_hit_share(op, device) if is_warm else 0.0
        kernel, least_s = self._kernel(demand.kernel), datasheet_s(op, device, is_warm)
        if demand.kernel.startswith(("map", "norm")):
            cost = roofline_cost(demand, kernel, cached=cached)
        else:
            factors = (self._pace.compute, self._pace.memory)
            cost = paced(roofline_cost(demand, kernel, factors=factors), self._pace, least_s)
        power = min(float(wanted_power(as_parts(op, demand, cost, device), self._power)), 1)
        times_s = cost.compute_s, cost.memory_s, cost.launch_s, least_s
        return np.array([*times_s, power * cost.total_s, op.flops, 1], float)
