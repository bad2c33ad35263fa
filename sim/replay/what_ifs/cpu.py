"""What another batch or precision does to the time of a CPU's operators.

Each keeps its measured speed. Three things make it other than proportional to its work: a fixed
cost for each call, a pass over its weights however few rows there are, and the cost of large
tensors, which leave the cache and whose pages are faulted in anew. The constants are those of one
core of a server of 2025, with torch 2.13 and glibc.
"""

import math

import numpy as np

from ....estimators.traces.factors import Factors, equal_rows
from ....models.base.ops import Floats
from ....models.base.units import MIB
from ....models.hardware.devices import Device
from ....profilers.traces.gpu_trace import Signature
from ....profilers.traces.kinds import KernelKind
from ..graph import Indices, TraceGraph
from .batch import Batch
from .columns import kernel_kinds, signatures
from .traffic import is_in_place, own_bytes, result_of

OPERATOR_US = 1.5  # to dispatch a call and allocate its result
_ONEDNN_US = 35.0  # the same for oneDNN, which runs convolutions and products in bf16
_WEIGHT_ROWS = 12.0  # Reading and packing a weight takes as long as multiplying it this often.
# At each size, the share of a new tensor's pages that are faulted in. glibc maps every block of
# 32 MiB anew. It keeps smaller ones, unless they happen to lie at the top of the heap.
_FAULTED = (MIB * np.array([0.125, 1, 4, 8, 31.99, 32]), (0.0, 0.02, 0.15, 0.25, 0.35, 1.0))
_FAULT_US_PER_BYTE = 2.0 / 4096
# At each size of an operator's tensors, the share that comes from memory and not from the cache.
_MISSED = ((4 * MIB, 32 * MIB), (0.0, 1.0))
_MISS_US_PER_BYTE = 2e-5  # 25 GB/s, in the place of 50
_CACHED_US_PER_BYTE = 1e-5
_MOST_FOR_SIZE = 0.9  # the largest share of a measured time that is put down to those two
_DEVIATION = 0.05  # of the log of a time, for each factor of e in the work
_BF16_DEVIATION = 0.2
_HEADROOM = 1.15  # of a profiled peak over the best rate that was measured


def batch_factors(graph: TraceGraph, batch: Batch) -> Factors:
    """Return the factor on each node's time."""
    listed, signature = signatures(graph)
    results = [None if is_in_place(call) else result_of(call) for call in listed]
    new_bytes = np.array([each.bytes if each else 0.0 for each in results])[signature]
    kind = kernel_kinds(graph)
    moved_bytes = np.nan_to_num([own_bytes(call) for call in listed])[signature]
    moved_bytes *= kind == KernelKind.ROWWISE  # Others hide their misses behind arithmetic.
    time_us = graph.duration_us
    fixed_us = np.where(kind == KernelKind.CONVOLUTION, _ONEDNN_US, OPERATOR_US)
    busy_us = np.maximum(time_us - fixed_us, 0.1 * time_us)
    growing = 1 / (1 + _WEIGHT_ROWS / np.maximum(batch.rows, 1))

    # A call that is slower than its like by up to the cost of all its pages has faulted them in.
    size = moved_bytes + np.array(list(map(_products, listed)))[signature] / growing
    slower_us = _above_usual_us(graph.name, busy_us - _missed_us(moved_bytes), size)
    usual, usual_after = (np.interp(new_bytes * by, *_FAULTED) for by in (1, batch.result))
    pages_us = new_bytes * _FAULT_US_PER_BYTE
    faulted = np.clip(_ratio(slower_us, pages_us), usual, usual > 0)
    faulted_after = np.maximum(usual_after, faulted * np.minimum(_ratio(usual_after, usual), 1))
    before_us = faulted * pages_us + _missed_us(moved_bytes)
    after_us = faulted_after * pages_us * batch.result + _missed_us(moved_bytes * batch.work)
    # Where a call took less than the costs of its size, this machine's are lower.
    paid = np.where(before_us > 0, np.minimum(_ratio(_MOST_FOR_SIZE * busy_us, before_us), 1), 1)
    change_us = (busy_us - paid * before_us) * growing * (batch.work - 1)
    factor = 1 + _ratio(change_us + paid * (after_us - before_us), time_us)

    deviation = _DEVIATION * np.abs(np.log(batch.work))
    unsure_us = np.abs(faulted_after - faulted) * pages_us * batch.result
    unsure = np.log1p(_ratio(unsure_us, time_us * factor))
    return Factors(factor, deviation + unsure / 2, deviation + unsure)


def bf16_factors(graph: TraceGraph, batch: Batch, device: Device) -> Factors:
    """Return the factor on each node's time if a model in fp32 is cast to bf16.

    Products follow the peaks that `profile` measured. Other operators still compute in fp32, and
    gain only by moving fewer bytes.
    """
    listed, signature = signatures(graph)
    kind = kernel_kinds(graph)
    is_fp32 = np.array([any(t.dtype == "fp32" for t in call.inputs) for call in listed])[signature]
    is_fp32 &= graph.is_work & (graph.duration_us > 0)
    is_product = np.isin(kind, (KernelKind.GEMM, KernelKind.CONVOLUTION))
    time_us = graph.duration_us
    flops_per_us = device.flops_per_s("bf16") / 1e6
    arithmetic = 1 / (1 + _WEIGHT_ROWS / np.maximum(batch.rows * batch.work, 1))
    share = arithmetic * device.flops_per_s("fp32") / 1e6 / flops_per_us + (1 - arithmetic) / 2
    # oneDNN's convolutions in fp32 can be faster than the GEMM that measured the peak.
    least_us = 2 * np.array(list(map(_products, listed)))[signature] * batch.work / flops_per_us
    product_us = _ONEDNN_US + np.maximum(time_us * share, least_us * _HEADROOM)
    moved_bytes = np.nan_to_num([own_bytes(call) for call in listed])[signature] * batch.work
    moving_us = moved_bytes * _CACHED_US_PER_BYTE + _missed_us(moved_bytes)
    light_us = time_us - np.minimum(time_us, moving_us) * (kind == KernelKind.ROWWISE) / 2
    factor = _ratio(np.where(is_product, product_us, light_us), time_us)
    deviation = _BF16_DEVIATION * is_fp32
    return Factors(np.where(is_fp32, factor, 1.0), deviation, deviation)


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


def _above_usual_us(name: Indices, busy_us: Floats, size: Floats) -> Floats:
    """Return by how much each node is slower than the better calls of its name, for its size."""
    above_us = np.zeros(len(name))
    for _, own in equal_rows(np.flatnonzero((size > 0) & (busy_us > 10 * OPERATOR_US)), name):
        above_us[own] = busy_us[own] - size[own] * np.quantile(busy_us[own] / size[own], 0.25)
    return above_us


def _ratio(top: Floats, bottom: Floats) -> Floats:
    """Divide, with 0 where there is nothing to divide by."""
    return np.divide(top, bottom, out=np.zeros(len(top)), where=bottom > 0)
