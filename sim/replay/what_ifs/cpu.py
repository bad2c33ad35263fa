"""What another batch, another precision or fusion does to the time of a CPU's operators.

Each keeps its measured speed. Three things make it other than proportional to its work: a fixed
cost for each call, a pass over its weights however few rows there are, and the cost of large
tensors, which leave the cache and whose pages are faulted in anew. The constants are those of one
core of a server of 2025, with torch 2.13 and glibc.
"""

import math
import re

import numpy as np

from ....estimators.traces.factors import Factors, equal_rows
from ....models.base.ops import Floats
from ....models.base.units import MIB
from ....models.hardware.devices import Device
from ....profilers.traces.gpu_trace import Ids, Signature
from ....profilers.traces.kinds import KernelKind
from ..graph import Indices, Marks, TraceGraph
from .batch import Batch
from .columns import kernel_kinds, signatures
from .tensors import is_recurrent
from .traffic import is_in_place, own_bytes, result_of

OPERATOR_US = 1.5  # to dispatch a call and allocate its result
_ONEDNN_US = 35.0  # the same for oneDNN, which runs convolutions and products in bf16
_WEIGHT_ROWS = 12.0  # Reading and packing a weight takes as long as multiplying it this often.
_CACHED_US_PER_BYTE = 1e-5
# At each size of an operator's tensors, the share that comes from memory and not from the cache.
_MISSED = ((4 * MIB, 32 * MIB), (0.0, 1.0))
_MISS_US_PER_BYTE = 2e-5  # more

# glibc maps a block of 32 MiB anew each time, and keeps one under 128 KiB. In between, it returns
# the top of the heap once that holds twice the largest block, so the largest tensors fault in part.
_ALWAYS_MAPPED_BYTES, _NEVER_MAPPED_BYTES = 32 * MIB, MIB / 8
_TRIMMED_SHARE = 0.3
# The profiler's records break up the heap, so only this share of activations' faults is real.
_UNPROFILED_SHARE = 0.4
_CLEAR_SHARE = 0.3  # Less delay than this share of a result's faults may be only slow memory.
_NEAR_LARGEST = ((0.125, 0.5), (0.0, 1.0))
_FAULT_US_PER_BYTE = 2.0 / 4096
_NO_ARITHMETIC = re.compile(r"aten::(add|sub|mul|div|neg|relu|hardtanh|threshold_backward)$")

_MOST_FOR_SIZE = 0.9  # the largest share of a measured time that is put down to misses and faults
_DEVIATION = 0.05  # of the log of a time, for each factor of e in the work
_BF16_DEVIATION = 0.25
_HEADROOM = 1.15  # of a profiled peak over the best rate that was measured


class CpuTimes:
    """Divides the measured time of each node, and says what a change multiplies it by."""

    def __init__(self, graph: TraceGraph, batch: Batch) -> None:
        self._graph, self._batch = graph, batch
        listed, signature = signatures(graph)
        self._kind = kind = kernel_kinds(graph)
        results = [None if is_in_place(call) else result_of(call) for call in listed]
        self._new_bytes = np.array([each.bytes if each else 0.0 for each in results])[signature]
        self._new_bytes *= graph.is_work
        # Heavier operators hide their misses behind their arithmetic.
        self._moved_bytes = np.nan_to_num([own_bytes(call) for call in listed])[signature]
        self._moved_bytes *= kind == KernelKind.ROWWISE
        self._products = np.array(list(map(_products, listed)))[signature]
        self._is_fp32, self._is_recurrent, is_plain = np.array(
            [
                (
                    any(each.dtype == "fp32" for each in call.inputs),
                    is_recurrent(call),
                    bool(_NO_ARITHMETIC.match(call.name)),
                )
                for call in listed
            ]
        )[signature].T
        fixed_us = np.where(kind == KernelKind.CONVOLUTION, _ONEDNN_US, OPERATOR_US)
        self._busy_us = np.maximum(graph.duration_us - fixed_us, 0.1 * graph.duration_us)
        self._faulted = self._faulted_share(signature, is_plain)
        # Where a call took less than the costs of its size, this machine's are lower.
        size_us = self._size_us(self._faulted, 1.0, 1.0)
        paid = np.minimum(_ratio(_MOST_FOR_SIZE * self._busy_us, size_us), 1)
        self._paid, self._for_size_us = np.where(size_us > 0, paid, 1), paid * size_us

    def _faulted_share(self, signature: Ids, is_plain: Marks) -> Floats:
        """Tell from its time how much of each result was faulted in.

        An operator with next to no arithmetic shows that by itself, and so stands for the others.
        A call that is slower than its like has faulted too.
        """
        new_bytes, moved_bytes = self._new_bytes, self._moved_bytes
        pages_us = new_bytes * _FAULT_US_PER_BYTE
        unexplained_us = self._busy_us - _missed_us(moved_bytes)
        own = _ratio(unexplained_us - 2 * _CACHED_US_PER_BYTE * moved_bytes, pages_us)
        own = np.minimum(own, 1) * (own > _CLEAR_SHARE)
        weights = new_bytes * (new_bytes > _NEVER_MAPPED_BYTES) * is_plain
        usual = own @ weights / weights.sum() if weights.any() else _TRIMMED_SHARE / 2
        size = moved_bytes + self._products / _arithmetic_share(self._batch.rows)
        slower_us = np.maximum(
            _above_usual_us(self._graph.name, unexplained_us, size, 0.25),
            _above_usual_us(signature, unexplained_us, new_bytes, 0.1),
        )
        slower = _ratio(slower_us, pages_us)
        share = np.where(is_plain, np.maximum(own, slower), np.maximum(usual, slower))
        return np.clip(share, new_bytes >= _ALWAYS_MAPPED_BYTES, new_bytes > _NEVER_MAPPED_BYTES)

    def _faulted_after(self, result: Floats) -> Floats:
        """Return the same share without the profiler, once the results are so much larger."""
        new_bytes = self._new_bytes * result
        trimmed = _TRIMMED_SHARE * _near_largest(new_bytes)
        own = self._faulted * np.where(self._batch.is_constant, 1, _UNPROFILED_SHARE)
        shrunk = np.where(self._new_bytes < _ALWAYS_MAPPED_BYTES, own * result, trimmed)
        grown = np.maximum(own, trimmed * np.clip(result - 1, 0, 1))
        return np.where(new_bytes >= _ALWAYS_MAPPED_BYTES, 1.0, np.where(result < 1, shrunk, grown))

    def _size_us(self, faulted: Floats, result: Floats | float, moved: Floats | float) -> Floats:
        faults_us = faulted * self._new_bytes * result * _FAULT_US_PER_BYTE
        return np.asarray(faults_us + _missed_us(self._moved_bytes * moved))

    def factors(self, is_inner: Marks, bf16_device: Device | None) -> Factors:
        """Return the factors at the new batch, and in bf16 if there is a device to say how fast.

        `is_inner` marks the operators whose results are fused away, and so are never allocated.
        """
        time_us, work, rows = self._graph.duration_us, self._batch.work, self._batch.rows
        working_us = self._busy_us - self._for_size_us
        new_us = time_us - self._for_size_us + working_us * _arithmetic_share(rows) * (work - 1)
        deviation = _DEVIATION * np.abs(np.log(work))
        width = np.ones(len(time_us))
        if bf16_device:
            is_cast = self._is_fp32 & self._graph.is_work
            new_us = np.where(is_cast, self._in_bf16_us(new_us, bf16_device), new_us)
            deviation = np.hypot(deviation, _BF16_DEVIATION * is_cast)
            width[is_cast] = 0.5
        result = self._batch.result * width * ~is_inner
        faulted = self._faulted_after(result)
        new_us += self._paid * self._size_us(faulted, result, work * width)
        unsure_us = np.abs(faulted - self._faulted) * self._new_bytes * result * _FAULT_US_PER_BYTE
        deviation += np.log1p(_ratio(unsure_us, new_us)) / 2
        return Factors(np.where(time_us > 0, _ratio(new_us, time_us), 1.0), deviation, deviation)

    def _in_bf16_us(self, time_us: Floats, device: Device) -> Floats:
        """Products follow the measured peaks. The rest compute in fp32, but move fewer bytes."""
        work, flops_per_s = self._batch.work, device.flops_per_s("bf16")
        arithmetic = _arithmetic_share(self._batch.rows * work)
        share = arithmetic * device.flops_per_s("fp32") / flops_per_s + (1 - arithmetic) / 2
        # oneDNN's convolutions in fp32 can be faster than the GEMM that measured the peak.
        least_us = 2e6 * self._products * work * _HEADROOM / flops_per_s
        product_us = _ONEDNN_US + np.maximum(time_us * share, least_us)
        moving_us = np.minimum(time_us, self._moved_bytes * work * _CACHED_US_PER_BYTE)
        is_product = np.isin(self._kind, (KernelKind.GEMM, KernelKind.CONVOLUTION, KernelKind.MOE))
        return np.asarray(
            np.where(is_product | self._is_recurrent, product_us, time_us - moving_us / 2)
        )


def _arithmetic_share(rows: Floats) -> Floats:
    """Return the share of a product's time that is not its pass over the weights."""
    return 1 / (1 + _WEIGHT_ROWS / np.maximum(rows, 1))


def _near_largest(size_bytes: Floats) -> Floats:
    """Weigh each block by whether it is large enough to make the heap grow and shrink."""
    largest_bytes = size_bytes[size_bytes < _ALWAYS_MAPPED_BYTES].max(initial=MIB)
    return np.array(np.interp(size_bytes / largest_bytes, *_NEAR_LARGEST))


def _missed_us(moved_bytes: Floats) -> Floats:
    return np.array(moved_bytes * np.interp(moved_bytes, *_MISSED) * _MISS_US_PER_BYTE)


def _products(call: Signature) -> float:
    """Return the multiplications of a GEMM or of a convolution's forward pass, or else 0."""
    cells = dict(call.shape or ())
    if cells.get("op") == "gemm":
        return math.prod(float(cells[key]) for key in ("batch", "m", "n", "k"))
    if cells.get("op") == "conv2d" and call.output and "backward" not in call.name:
        return float(math.prod(call.output.dims) * math.prod(call.inputs[1].dims[1:]))
    return 0.0


def _above_usual_us(group: Indices | Ids, busy_us: Floats, size: Floats, quantile: float) -> Floats:
    """Return by how much each node is slower than the better calls of its group, for its size."""
    above_us = np.zeros(len(group))
    for _, own in equal_rows(np.flatnonzero((size > 0) & (busy_us > 10 * OPERATOR_US)), group):
        above_us[own] = busy_us[own] - size[own] * np.quantile(busy_us[own] / size[own], quantile)
    return above_us


def _ratio(top: Floats, bottom: Floats) -> Floats:
    """Divide, with 0 where there is nothing to divide by."""
    return np.divide(top, bottom, out=np.zeros(len(top)), where=bottom > 0)
