"""What another batch does to the time of a CPU's operators.

Each keeps its measured speed. Three things make it other than proportional to its work: a fixed
cost for each call, a pass over its weights however few rows there are, and the cost of large
tensors, which leave the cache and whose pages are faulted in anew. The constants are those of one
core of a server of 2025, with torch 2.13 and glibc.
"""

import numpy as np

from ....estimators.traces.factors import Factors
from ....models.base.ops import Floats
from ....models.base.units import MIB
from ....profilers.traces.kinds import KernelKind
from ..graph import TraceGraph
from .batch import Batch
from .columns import kernel_kinds, signatures
from .traffic import is_in_place, own_bytes, result_of

OPERATOR_US = 1.5  # to dispatch a call and allocate its result
_CONVOLUTION_US = 35.0  # the same for oneDNN, which looks up a kernel for each call
_WEIGHT_ROWS = 12.0  # Reading and packing a weight takes as long as multiplying it this often.
# At each size, the share of a new tensor's pages that are faulted in. glibc maps every block of
# 32 MiB anew. It keeps smaller ones, unless they happen to lie at the top of the heap.
_FAULTED = ((2 * MIB, 8 * MIB, 32 * MIB - 1, 32 * MIB), (0.0, 0.15, 0.3, 1.0))
_FAULT_US_PER_BYTE = 2.0 / 4096
# At each size of an operator's tensors, the share that comes from memory and not from the cache.
_MISSED = ((4 * MIB, 32 * MIB), (0.0, 1.0))
_MISS_US_PER_BYTE = 2e-5  # 25 GB/s, in the place of 50
_MOST_FOR_SIZE = 0.8  # the largest share of a measured time that is put down to those two
_DEVIATION = 0.05  # of the log of a time, for each factor of e in the work


def batch_factors(graph: TraceGraph, batch: Batch) -> Factors:
    """Return the factor on each node's time."""
    listed, signature = signatures(graph)
    results = [None if is_in_place(call) else result_of(call) for call in listed]
    new_bytes = np.array([each.bytes if each else 0.0 for each in results])[signature]
    moved_bytes = np.nan_to_num([own_bytes(call) for call in listed])[signature]
    kind = kernel_kinds(graph)
    moved_bytes *= kind == KernelKind.ROWWISE  # Others hide their misses behind arithmetic.

    def faults_us(work: Floats | float) -> Floats:
        size_bytes = new_bytes * work
        return np.array(size_bytes * np.interp(size_bytes, *_FAULTED) * _FAULT_US_PER_BYTE)

    def size_us(work: Floats | float) -> Floats:
        size_bytes = moved_bytes * work
        missed_us = size_bytes * np.interp(size_bytes, *_MISSED) * _MISS_US_PER_BYTE
        return np.array(faults_us(work) + missed_us)

    time_us = graph.duration_us
    fixed_us = np.where(kind == KernelKind.CONVOLUTION, _CONVOLUTION_US, OPERATOR_US)
    busy_us = np.maximum(time_us - fixed_us, 0.1 * time_us)
    # Where a call took less than the costs of its size, this machine's are lower.
    before_us = size_us(1.0)
    paid = np.minimum(1, (_MOST_FOR_SIZE * busy_us + 1e-9) / (before_us + 1e-9))
    growing = 1 / (1 + _WEIGHT_ROWS / np.maximum(batch.rows, 1))
    change_us = (busy_us - paid * before_us) * growing * (batch.work - 1)
    change_us += paid * (size_us(batch.work) - before_us)
    factor = 1 + np.divide(change_us, time_us, out=np.zeros(len(graph)), where=time_us > 0)

    deviation = _DEVIATION * np.abs(np.log(batch.work))
    unsure_us = np.abs(faults_us(batch.work) - batch.work * faults_us(1.0))
    unsure = np.divide(unsure_us, time_us * factor, out=np.zeros(len(graph)), where=time_us > 0)
    return Factors(factor, deviation + np.log1p(unsure) / 2, deviation + np.log1p(unsure))
