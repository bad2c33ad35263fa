"""The time of one kernel in one library: its roofline, times a learned correction."""

import math
from typing import NamedTuple

import numpy as np

from ...models.base.dtypes import DTYPES
from ...models.base.ops import (
    COLLECTIVES,
    ROWWISE,
    AttentionOp,
    Collective,
    Conv,
    Counts,
    Floats,
    Gemm,
    Moe,
    Op,
    Rowwise,
)
from ...models.hardware.devices import Device
from ...models.records.calibration import Calibration, library_entry
from ...models.serving.engines import version_key
from . import constants
from .constants import ASSUMED_SPREAD
from .cpus import kernel_work
from .doublings import fastest_of_doublings
from .forest import Forest
from .parts import as_parts, wanted_power
from .relatives import reference
from .roofline import Cost, l2_hit_share, roofline_cost
from .work import WINOGRAD_SAVING, Work, operator_work, peak_flops_per_s

_SIZES, _SETTINGS = 7, 4
TREE_FEATURES = _SIZES + _SETTINGS + 16
_LIBRARIES = ("vllm", "trtllm", "nccl", "torch")
_LARGEST_CORRECTION = math.log(8)


class Library(NamedTuple):
    name: str = ""
    version: str = ""


def kernel_family(op: Op) -> str:
    """The kernels that share one forest."""
    return "collective" if isinstance(op, Collective) else op.kind


def _alignment(size: Counts) -> Counts:
    """The largest power of two that divides it, up to a tile's side."""
    return np.gcd(np.asarray(size, np.int64), 256).astype(float)


def _filled(size: Counts, grain: int) -> Counts:
    return np.asarray(size / (np.ceil(size / grain) * grain))


def _shape(op: Op) -> tuple[list[Counts], list[Counts]]:
    """Its sizes, and its other settings."""
    settings: list[Counts]
    match op:
        case Gemm():
            sizes = [op.m, op.n, op.k, op.batch, op.m * op.n, op.n * op.k, op.m * op.k]
            return sizes, [_alignment(op.m), _alignment(op.n), _alignment(op.k), _filled(op.m, 128)]
        case Moe():
            sizes = [op.m, op.n, op.k, op.experts, op.top_k, op.rows, op.experts_read]
            return sizes, [np.asarray(op.balanced, float), op.rows / op.experts_read, op.n * op.k]
        case AttentionOp():
            length = op.prefix + op.new
            sizes = [op.batch, length, op.heads, op.kv_heads, op.head_dim, op.batch * op.kv_heads]
            settings = [1.0 * np.isfinite(op.window), DTYPES[op.kv_dtype].bits]
            settings += [op.heads / op.kv_heads, op.batch * length]
            return [*sizes, np.minimum(length, op.window)], settings
        case Conv():
            sizes = [op.batch, op.image_size, op.inputs, op.outputs, op.as_gemm.m, op.as_gemm.k]
            settings = [
                op.kernel_size,
                op.stride,
                _filled(op.outputs, 64),
                _filled(op.image_size, 8),
            ]
            return [*sizes, op.outputs / op.inputs], settings
        case Rowwise():
            return [op.m, op.n], [ROWWISE.index(op.name)]
        case Collective():
            return [op.size_bytes], [COLLECTIVES.index(op.kind), op.gpus]
    return [], []


def tree_features(
    calibration: Calibration, op: Op, device: Device, library: Library, warm: bool
) -> Floats:
    """What the trees see, as [row, feature].

    They see the kernel on the reference GPU of the device's microarchitecture, so all of its GPUs
    get one correction and stay in the order of their rooflines.
    """
    device = reference(device)
    demand = operator_work(op, device)
    time_s = roofline_s(calibration, op, demand, device, library, warm)
    sizes, settings = _shape(op)
    shares = [part_s / time_s for part_s in (demand.tensor_s, demand.memory_s, demand.side_s)]
    balance = demand.tensor_s / np.maximum(demand.memory_s, 1e-30)
    logged = [*shares, balance, 1e6 * time_s, 1e6 * demand.memory_s, demand.waves]
    logged += [*sizes, *[1.0] * _SIZES][:_SIZES]
    dtype = "bf16" if isinstance(op, Collective) else op.dtype
    columns = [
        *(np.log(np.maximum(size, 1e-9)) for size in logged),
        *[*settings, *[0] * _SETTINGS][:_SETTINGS],
        DTYPES[dtype].bits,
        DTYPES[dtype].math in (None, "int8"),
        _LIBRARIES.index(library.name) if library.name in _LIBRARIES else 0,
        sum(part * 100.0**-place for place, part in enumerate(version_key(library.version))),
        device.fp16_tflops / device.sms,
        device.fp16_tflops / device.bandwidth_gb_s,
        device.bandwidth_gb_s / device.sms,
        device.l2_bytes / device.sms / 2**20,
        device.flops_per_s(dtype) / device.flops_per_s("fp16"),
    ]
    # At the precision of the trees' thresholds.
    return (
        np.stack(np.broadcast_arrays(*map(np.atleast_1d, columns)), axis=-1)
        .astype(np.float32)
        .astype(float)
    )


def library_key(library: Library, op: Op) -> str:
    return library.name if isinstance(op, Collective) else f"{library.name} {op.dtype}"


def roofline_s(
    calibration: Calibration, op: Op, demand: Work, device: Device, library: Library, warm: bool
) -> Counts:
    kernel = constants.kernel_constants(
        calibration, demand.kernel, device, library_key(library, op)
    )
    cached = l2_hit_share(op, device) if warm else 0.0
    return roofline_cost(demand, kernel, isinstance(op, Collective), cached).total_s


class Timing(NamedTuple):
    """An estimate, the ends of its 90% interval, and the datasheet's floor under all three."""

    time_s: Floats
    low_s: Floats
    high_s: Floats
    least_s: Counts


class KernelTimer:
    def __init__(self, calibration: Calibration) -> None:
        self._calibration = calibration
        self._forests: dict[str, Forest] = {}

    def time_s(self, op: Op, device: Device, library: Library, warm: bool = True) -> Floats:
        """`warm` says that the kernel is repeated, so that its data may stay in L2."""
        return fastest_of_doublings(
            op,
            lambda each: self._corrected_s(each, device, library, warm),
            lambda each: datasheet_s(each, device, warm),
        )

    def timing(self, op: Op, device: Device, library: Library, warm: bool) -> Timing:
        time_s, least_s = self.time_s(op, device, library, warm), datasheet_s(op, device, warm)
        low, high = self.spread(op, device, library)
        return Timing(time_s, np.maximum(time_s * low, least_s), time_s * high, least_s)

    def spread(self, op: Op, device: Device, library: Library) -> tuple[float, float]:
        """The factors on a time between which 90% of measurements lie."""
        key = library_entry(operator_work(op, device).kernel, library_key(library, op))
        is_known = constants.is_well_measured(self._calibration, key, device)
        return self._ends(kernel_family(op), "shape" if is_known else "device")

    def power_w(self, op: Op, device: Device, times_s: Floats) -> Floats:
        """While the kernel repeats."""
        demand = operator_work(op, device)
        kernel = constants.kernel_constants(self._calibration, demand.kernel, device)
        cost = roofline_cost(demand, kernel, isinstance(op, Collective))
        stretched = Cost(*(part_s * times_s / cost.total_s for part_s in cost))
        power = constants.power_shares(self._calibration, device)
        return (
            np.minimum(wanted_power(as_parts(op, demand, stretched, device), power), 1)
            * device.tdp_w
        )

    @property
    def power_spread(self) -> tuple[float, float]:
        return self._ends("power", "shape")

    def _ends(self, group: str, novelty: str) -> tuple[float, float]:
        low, high = self._calibration.spreads.get(f"kernel/{group}", {}).get(
            novelty, ASSUMED_SPREAD
        )
        return min(low, 1.0), max(high, 1.0)

    def _corrected_s(self, op: Op, device: Device, library: Library, warm: bool) -> Floats:
        demand, name = kernel_work(op, device), kernel_family(op)
        times_s = np.atleast_1d(roofline_s(self._calibration, op, demand, device, library, warm))
        packed = self._calibration.corrections.get(name)
        if packed and not device.is_cpu:  # the trees know only GPUs' libraries
            if name not in self._forests:
                self._forests[name] = Forest(packed, TREE_FEATURES)
            logs = self._forests[name](tree_features(self._calibration, op, device, library, warm))
            times_s = times_s * np.exp(np.clip(logs, -_LARGEST_CORRECTION, _LARGEST_CORRECTION))
        return np.asarray(np.maximum(times_s, datasheet_s(op, device, warm)))


def min_compute_s(op: Op, device: Device) -> Counts:
    if isinstance(op, Collective):
        return 0.0
    saving = WINOGRAD_SAVING if isinstance(op, Conv) else 1
    return op.flops / peak_flops_per_s(op.dtype, device) / saving


def datasheet_s(op: Op, device: Device, warm: bool = False) -> Counts:
    """The plain roofline, which no estimate beats but where hardware is known to.

    A repeated kernel reads from L2, Winograd's method skips FLOPs, a switch can reduce in the
    network, and CDNA multiplies fp32 on its matrix units.
    """
    if isinstance(op, Collective):
        return operator_work(op, device).memory_s / (1 + (op.kind == "all_reduce"))
    cold_share = 1 - l2_hit_share(op, device) if warm else 1
    return np.maximum(min_compute_s(op, device), cold_share * op.bytes_moved / device.bytes_per_s)
