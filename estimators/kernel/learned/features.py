"""The features from which boosted trees learn a correction to a kernel's roofline time.

The trees of a stored calibration refer to features by position, so their order is part of the
file's format.
"""

import math
from functools import lru_cache

import numpy as np

from ....models.base import ops, sequence_ops
from ....models.base.dtypes import DTYPES
from ....models.base.ops import FloatOrArray, Floats, Op
from ....models.base.units import MIB
from ....models.hardware.devices import Device
from ....models.serving.engines import version_key
from ..constants import Library
from ..demands import Work, padded
from .forest import Forest

_SIZES = 7
_SETTINGS = 4
TREE_FEATURES = _SIZES + _SETTINGS + 16  # The rest describe the roofline, library and GPU.
_LIBRARIES = ("vllm", "trtllm", "nccl", "torch")
# Where no release is stated, the one with the most measured rows stands in.
_USUAL_VERSIONS = {"vllm": "0.24.0", "trtllm": "1.3.0", "nccl": "2.29.2", "sglang": "0.5.14"}
_MAX_LOG_CORRECTION = math.log(8)
_load_forest = lru_cache(maxsize=8)(Forest)  # A calibration has one for each family.


def kernel_family(op: Op) -> str:
    """Name the family of kernels that share one forest and one interval."""
    if isinstance(op, ops.ExpertExchange):
        return "expert_exchange"
    return "collective" if isinstance(op, ops.Collective) else op.kind


def learned_correction(packed: str, rows: Floats) -> Floats:
    """Return the factor on time that these packed trees give for each row of features."""
    logs = _load_forest(packed, TREE_FEATURES)(rows)
    return np.exp(np.clip(logs, -_MAX_LOG_CORRECTION, _MAX_LOG_CORRECTION))


def feature_rows(
    op: Op, work: Work, time_s: FloatOrArray, device: Device, library: Library
) -> Floats:
    """Describe a kernel whose roofline time is `time_s`, as [shape, feature]."""
    sizes, settings = _shape(op)
    dtype = "bf16" if isinstance(op, ops.Collective) else op.dtype
    version = version_key(library.version or _USUAL_VERSIONS.get(library.name, ""))
    on_log_scale = [
        work.arithmetic_s / time_s,
        work.memory_s / time_s,
        work.extra_passes_s / time_s,
        work.arithmetic_s / np.maximum(work.memory_s, 1e-30),
        1e6 * time_s,
        1e6 * work.memory_s,
        work.waves,
        *sizes,
        *[1.0] * (_SIZES - len(sizes)),
    ]
    columns = [
        *(np.log(np.maximum(value, 1e-9)) for value in on_log_scale),
        *settings,
        *[0] * (_SETTINGS - len(settings)),
        DTYPES[dtype].bits,
        DTYPES[dtype].math in (None, "int8"),
        _LIBRARIES.index(library.name) if library.name in _LIBRARIES else 0,
        sum(part * 100.0**-place for place, part in enumerate(version)),
        device.fp16_tflops / device.sms,
        device.fp16_tflops / device.bandwidth_gb_s,
        device.bandwidth_gb_s / device.sms,
        device.l2_bytes / device.sms / MIB,
        device.flops_per_s(dtype) / device.flops_per_s("fp16"),
    ]
    rows = np.column_stack(np.broadcast_arrays(*columns))
    return rows.astype(np.float32).astype(float)  # The trees' thresholds have this precision.


def _alignment(size: FloatOrArray) -> FloatOrArray:
    """Return the largest power of two that divides a size, up to a tile's side."""
    return np.gcd(np.asarray(size, np.int64), 256)


def _filled_share(size: FloatOrArray, tile: int) -> FloatOrArray:
    """Return the share of its tiles that a size fills."""
    return np.asarray(size / padded(size, tile))


def _shape(op: Op) -> tuple[list[FloatOrArray], list[FloatOrArray]]:
    """Return an operator's sizes, which the trees see on a log scale, and its other settings."""
    match op:
        case ops.Gemm():
            sizes = [op.m, op.n, op.k, op.batch, op.m * op.n, op.n * op.k, op.m * op.k]
            return sizes, [*map(_alignment, sizes[:3]), _filled_share(op.m, 128)]
        case ops.Moe():
            sizes = [op.m, op.n, op.k, op.experts, op.top_k, op.rows, op.experts_read]
            return sizes, [np.asarray(op.balanced, float), op.rows / op.experts_read, op.n * op.k]
        case ops.AttentionOp():
            length = op.prefix + op.new
            sizes = [op.batch, length, op.heads, op.kv_heads, op.head_dim, op.batch * op.kv_heads]
            return [*sizes, np.minimum(length, op.window)], [
                1.0 * np.isfinite(op.window),
                DTYPES[op.kv_dtype].bits,
                op.heads / op.kv_heads,
                op.batch * length,
            ]
        case sequence_ops.SparseLayer():
            sizes, settings = _shape(op.attention)
            return sizes, [*settings[1:], np.log(op.bytes_moved / op.flops)]
        case sequence_ops.Scan():
            sizes = [op.batch, op.new, op.heads, op.groups, op.tokens, op.batch * op.heads]
            return [*sizes, op.tokens * op.heads], [op.fused, op.heads / op.groups]
        case sequence_ops.CausalConv():
            return [op.batch, op.new, op.channels, op.tokens, op.batch * op.channels], []
        case sequence_ops.IndexerOp():
            return [op.batch, op.new, op.prefix, op.tokens, op.keys, op.batch * op.keys], []
        case ops.Conv():
            sizes = [op.batch, op.image_size, op.inputs, op.outputs, op.as_gemm.m, op.as_gemm.k]
            filled = _filled_share(op.outputs, 64), _filled_share(op.image_size, 8)
            return [*sizes, op.outputs / op.inputs], [op.kernel_size, op.stride, *filled]
        case ops.Rowwise():
            return [op.m, op.n], [ops.ROWWISE.index(op.name)]
        case ops.ExpertExchange():
            sizes = [op.size_bytes, op.copies, op.top_k, op.experts, op.gpus]
            kernel = ops.EXCHANGE_KERNELS.index(op.kernel)
            return sizes, [ops.EXCHANGES.index(op.kind), kernel, op.sms, DTYPES[op.dtype].bits]
        case ops.Collective():
            return [op.size_bytes], [ops.COLLECTIVES.index(op.kind), op.gpus]
    return [], []
