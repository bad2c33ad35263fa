"""What another batch, another precision or fusion does to the time of a CPU's operators.

Each keeps its measured speed. Three things make it other than proportional to its work: a fixed
cost for each call, a pass over its weights however few rows there are, and page faults. Those of
the trace are taken out, since the profiler's records change the heap, and the usual ones put in.
"""

import math
import re

import numpy as np

from ....estimators.posterior import END_CHANCE, quantile
from ....estimators.traces.factors import Factors, equal_rows
from ....models.base.ops import Floats
from ....models.base.units import MIB
from ....models.hardware.devices import Device
from ....profilers.traces.gpu_trace import Flags, Ids, Phase, Signature
from ....profilers.traces.kinds import KernelKind
from ..graph import NodeKind, TraceGraph
from ..warm_up import warmed_up
from .batch import Batch
from .columns import kernel_kinds, signatures
from .overhead import BUSY_GAP_US
from .tensors import is_recurrent
from .traffic import is_in_place, own_bytes, result_of

OPERATOR_US = 1.5  # to dispatch a call and allocate its result
_ONEDNN_US = 35.0  # the same for oneDNN, which runs convolutions and products in bf16
_WEIGHT_ROWS = 12.0  # Reading and packing a weight takes as long as multiplying it this often.
_CACHED_US_PER_BYTE = 1e-5

# These two are of one core. The trace says by how much its own machine and threads differ.
_FAULT_US_PER_BYTE = 1.6 / 4096
_STREAMED_US_PER_BYTE = 2e-5
_STREAMS = re.compile(  # the operators that have next to no arithmetic
    r"aten::(add|sub|rsub|mul|div|pow|neg|relu|clamp(_min)?|hardtanh|sigmoid|silu|zero_|fill_"
    r"|native_batch_norm|(threshold|hardtanh|sigmoid|tanh|silu)_backward)$"
)
_FILLS = ("aten::zero_", "aten::fill_", "aten::copy_")  # the first to touch an empty tensor
_RELEASE_SHARE = 0.2  # of a fault's time, more, to give the page back
_CLEAR_SHARE = 0.3  # Less delay than this share of a result's faults may be only slow memory.
_MOST_FAULTS = 0.9  # of a measured time
_STALLED = 2.0  # times a call's usual time
_SLOWEST_FAULTS = 10.0  # times their usual time, where a virtual machine's host has to find pages

# glibc maps a block of 32 MiB anew each time, and keeps one under 128 KiB. In between, it returns
# the top of the heap once that holds twice the largest block, so the largest blocks fault in part.
_ALWAYS_MAPPED_BYTES, _NEVER_MAPPED_BYTES = 32 * MIB, MIB / 8
_NEAR_LARGEST = ((0.125, 0.5), (0.0, 1.0))
_TRIMMED_SHARE = 0.1
# More do where many are freed together: gradients, and a convolution's copies in inference.
_FREED_TOGETHER_SHARE = 0.35
_TRACED_SHARE = 0.3  # of the trace's own faults, which recur without the profiler
_UNLUCKY_SHARE = 0.3  # more, at the upper end of the interval

_RUN_DEVIATION = 0.075  # of the log of a step's time, from one run to the next
_DEVIATION = 0.05  # more, for each factor of e in the work
_BF16_DEVIATION = 0.25
_HEADROOM = 1.15  # of a profiled peak over the best rate that was measured


class CpuTimes:
    """Divides the measured time of each node, and says what a change multiplies it by."""

    def __init__(self, graph: TraceGraph, batch: Batch) -> None:
        self._graph, self._batch = graph, batch
        listed, signature = signatures(graph)
        self._kind = kind = kernel_kinds(graph)
        self._blocks_bytes = np.array(list(map(_new_bytes, listed)))[signature].T * graph.is_work
        # Heavier operators hide their traffic behind their arithmetic.
        self._moved_bytes = np.nan_to_num([own_bytes(call) for call in listed])[signature]
        self._moved_bytes *= kind == KernelKind.ROWWISE
        self._products = np.array(list(map(_products, listed)))[signature]
        self._is_fp32, self._is_recurrent, streams = np.array(
            [
                (
                    any(each.dtype == "fp32" for each in call.inputs),
                    is_recurrent(call),
                    bool(_STREAMS.match(call.name)),
                )
                for call in listed
            ]
        )[signature].T
        streams &= self._moved_bytes > 0
        pages_us = _pages_us(self._blocks_bytes)
        time_us = _steady_us(graph, signature, pages_us[:2].sum(axis=0))
        self._pace = self._memory_pace(time_us, streams & (self._blocks_bytes[0] > MIB / 2))
        mapped_us, heap_us, _ = self._pace * pages_us
        rest_us = np.maximum(time_us - mapped_us, (1 - _MOST_FAULTS) * time_us)
        self._faults_us = self._heap_faults_us(rest_us, heap_us, signature, streams)
        self._clean_us = rest_us - self._faults_us
        # The pages go back to the system between operators.
        pauses_us = np.maximum(rest_us - BUSY_GAP_US, 0) * (graph.kind == NodeKind.HOST)
        release_us = _RELEASE_SHARE * (time_us - self._clean_us).sum()
        self._clean_us -= pauses_us * min(release_us / (pauses_us.sum() or 1), 1)

    def _memory_pace(self, time_us: Floats, streams: Flags) -> float:
        """Return the time of a page fault over that of the constants, as these nodes show it.

        If too few of them faulted, it is taken to follow the speed at which they moved their bytes.
        """
        time_us = time_us[streams]
        streamed_us = _STREAMED_US_PER_BYTE * self._moved_bytes[streams]
        faulted = time_us > 3 * streamed_us
        if faulted.sum() > 2:
            pages_us = _FAULT_US_PER_BYTE * self._blocks_bytes[0, streams]
            paces = (time_us - streamed_us) / pages_us
            return float(np.clip(np.median(paces[faulted]), 0.2, 1.5))
        if streams.any():
            return float(np.clip(np.quantile(time_us / streamed_us, 0.25), 0.2, 1))
        return 1.0

    def _heap_faults_us(
        self, time_us: Floats, pages_us: Floats, signature: Ids, streams: Flags
    ) -> Floats:
        """Tell from each node's time how much of it went into faults. All take `pages_us`.

        A call has faulted if it is slower than the best of its like by about its result's pages.
        Even the best has, if it is that much slower than its bytes or the other GEMMs allow. Those
        that show nothing either way are taken to have faulted as often as the rest.
        """
        best_us, worst_us = time_us.copy(), time_us.copy()
        for _, own in equal_rows(np.flatnonzero(pages_us), signature):
            best_us[own], worst_us[own] = time_us[own].min(), time_us[own].max()
        streamed_us = OPERATOR_US + 1.5 * self._pace * _STREAMED_US_PER_BYTE * self._moved_bytes
        streams = streams & (best_us - streamed_us < 2 * pages_us)
        best_us = np.where(streams, np.minimum(best_us, streamed_us), best_us)
        size = self._products / _arithmetic_share(self._batch.rows)
        if (is_gemm := (self._kind == KernelKind.GEMM) & (self._products > 1e7)).any():
            late_us = best_us - size * np.quantile(best_us[is_gemm] / size[is_gemm], 0.25)
            shows = (
                is_gemm & (pages_us > 0.1 * best_us) & (abs(late_us - pages_us) < 0.4 * pages_us)
            )
            best_us -= shows * np.minimum(late_us, pages_us)
        late_us, clear_us = time_us - best_us, _CLEAR_SHARE * pages_us
        faults_us = np.minimum(late_us, _SLOWEST_FAULTS * pages_us) * (late_us > clear_us)
        is_known = streams | (worst_us - best_us > clear_us)
        usual = min(faults_us @ is_known / (pages_us @ is_known or 1), 1)
        return np.where(is_known, faults_us, usual * np.minimum(pages_us, _MOST_FAULTS * time_us))

    def factors(self, is_inner: Flags, bf16_device: Device | None) -> Factors:
        """Return the factors at the new batch, and in bf16 if there is a device to say how fast.

        `is_inner` marks the operators whose results are fused away, and so are never allocated.
        """
        graph, batch, clean_us = self._graph, self._batch, self._clean_us
        is_convolution = self._kind == KernelKind.CONVOLUTION
        fixed_us = np.where(is_convolution, _ONEDNN_US, OPERATOR_US)
        working_us = np.maximum(clean_us - fixed_us, 0.1 * clean_us)
        new_us = clean_us + working_us * _arithmetic_share(batch.rows) * (batch.work - 1)
        deviation = np.hypot(_RUN_DEVIATION, _DEVIATION * np.log(batch.work))
        result = batch.result * ~is_inner
        if bf16_device:
            is_cast = self._is_fp32 & graph.is_work
            new_us = np.where(is_cast, self._in_bf16_us(new_us, bf16_device), new_us)
            deviation = np.hypot(deviation, _BF16_DEVIATION * is_cast)
            result[is_cast] /= 2

        pace = self._pace * (1 + _RELEASE_SHARE)
        mapped_us, _, largest_us = pace * _pages_us(self._blocks_bytes * result)
        new_us += mapped_us
        is_freed = batch.is_constant | (is_convolution & (graph.phase != Phase.BACKWARD).all())
        faults_us = np.where(is_freed, _FREED_TOGETHER_SHARE, _TRIMMED_SHARE) * largest_us
        faults_us += _TRACED_SHARE * self._faults_us * result * (mapped_us == 0)
        # A heap that has held more is trimmed later, and more of the remaining blocks fit it.
        heap_bytes = self._blocks_bytes[0] * (self._blocks_bytes[0] < _ALWAYS_MAPPED_BYTES)
        unfused = 1 - heap_bytes @ is_inner / (heap_bytes.sum() or 1)
        usual_us = new_us + faults_us * np.minimum(result * unfused, 1) ** 2
        below, above = (
            np.hypot(deviation, np.log(_ratio(end_us, usual_us)) / quantile(END_CHANCE))
            for end_us in (new_us, new_us + faults_us + _UNLUCKY_SHARE * largest_us)
        )
        return Factors(_ratio(usual_us, graph.duration_us), below, above)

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


def _steady_us(graph: TraceGraph, signature: Ids, pages_us: Floats) -> Floats:
    """Give a call that stalled its best time in another step, and that of its faults.

    Other processes stall a call, and so do slow faults. One-off work is left to `--warmed-up`.
    """
    time_us = graph.duration_us.copy()
    nodes = np.flatnonzero((graph.kind == NodeKind.KERNEL) & (graph.step >= 0))
    place = np.zeros(len(graph), int)
    for _, own in equal_rows(nodes, graph.lane, graph.step, signature):
        place[own] = np.arange(len(own))
    same = np.unique(signature[nodes] * len(graph) + place[nodes], return_inverse=True)[1]
    best_us = np.full(len(nodes), np.inf)
    np.minimum.at(best_us, same, time_us[nodes])
    usual_us = best_us[same] + pages_us[nodes]
    is_stalled = time_us[nodes] > _STALLED * usual_us + BUSY_GAP_US
    is_stalled &= (warmed_up(graph).duration_us == time_us)[nodes]
    time_us[nodes[is_stalled]] = usual_us[is_stalled]
    return time_us


def _new_bytes(call: Signature) -> tuple[float, float, float]:
    """Return the sizes of the blocks that an operator is the first to write to."""
    result = result_of(call)
    if not result or (is_in_place(call) and call.name not in _FILLS):
        return 0.0, 0.0, 0.0
    if call.kind == KernelKind.CONVOLUTION:  # oneDNN copies both into a layout of its own
        return result.bytes, result.bytes, call.inputs[0].bytes
    return result.bytes, 0.0, 0.0


def _pages_us(blocks_bytes: Floats) -> Floats:
    """Return each node's time to fault in its blocks: the mapped, the heap's, and its largest."""
    is_mapped = blocks_bytes >= _ALWAYS_MAPPED_BYTES
    in_heap = ~is_mapped & (blocks_bytes > _NEVER_MAPPED_BYTES)
    largest = np.interp(blocks_bytes / blocks_bytes[in_heap].max(initial=MIB), *_NEAR_LARGEST)
    shares = np.array([is_mapped, in_heap, in_heap * largest])
    return np.asarray((shares * blocks_bytes).sum(axis=1) * _FAULT_US_PER_BYTE)


def _products(call: Signature) -> float:
    """Return the multiplications of a GEMM or of a convolution's forward pass, or else 0."""
    cells = dict(call.shape or ())
    if cells.get("op") == "gemm":
        return math.prod(float(cells[key]) for key in ("batch", "m", "n", "k"))
    if cells.get("op") == "conv2d" and call.output and "backward" not in call.name:
        return float(math.prod(call.output.dims) * math.prod(call.inputs[1].dims[1:]))
    return 0.0


def _ratio(top: Floats, bottom: Floats) -> Floats:
    """Divide, with 1 where there is nothing to divide by."""
    return np.divide(top, bottom, out=np.ones(len(top)), where=bottom > 0)
