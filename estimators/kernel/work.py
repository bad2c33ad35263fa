"""What an operator asks of a device at datasheet speeds, once cut into tiles and waves."""

from typing import NamedTuple

import numpy as np

from ...models.base.dtypes import DTYPES
from ...models.base.ops import (
    AttentionOp,
    Collective,
    Conv,
    Counts,
    Elementwise,
    Gemm,
    Moe,
    Op,
    Rowwise,
)
from ...models.hardware.devices import Device
from ...models.hardware.edits import base_device
from ...models.hardware.topology import collective_route
from .borrowing import sm_clocks_per_s
from .relatives import reference

# Output tiles that a library chooses among. Small ones reuse less of what they load.
_GEMM_TILES = ((128, 256), (128, 128), (64, 128), (64, 64), (32, 64), (16, 64), (1, 128))
_SPLIT_K = ((1, 1.0), (2, 1.15), (4, 1.3))  # splits of the inner dimension, and their cost
WINOGRAD_SAVING = 2.25  # in the multiplications of a 3 x 3 kernel
_EXPONENTIALS_PER_SM_CLOCK = 16
_SLOTS_FOR_MATH = 0.8
_FREE_LANES = 96  # an SM can fill so many fp32 lanes and still issue its loads
_EXPERT_TILE_ROWS = 64
_MOE_KERNELS = 6  # choose, sort, two products, the activation, sum
_KERNELS_PER_VISIT = 2  # to find an expert's tokens, even if it has none
_GGUF_DIRECT_ROWS = 8
_SCORE_BYTES = 14  # 32-bit scores written, normalised in place, and read at 16 bits
_QUERY_TILE = 128
_DECODE_QUERY_TILE = 16  # heads that share a KV head fill the rows of one matrix instruction


class Work(NamedTuple):
    kernel: str  # which constants price it, as kind/variant
    tensor_s: Counts = 0.0  # padding included
    memory_s: Counts = 0.0  # for a collective, on the wire
    side_s: Counts = 0.0  # passes over memory before or after the main kernel
    waves: Counts = 0.0
    launches: int = 1


def operator_work(op: Op, device: Device) -> Work:
    match op:
        case Gemm():
            return _gemm(op, device)
        case Moe():
            return _moe(op, device)
        case AttentionOp():
            return _attend(op, device)
        case Elementwise():
            return Work("elementwise/16bit", memory_s=op.bytes_moved / device.bytes_per_s)
        case Rowwise():
            kind = "norm" if op.name in ("softmax", "layernorm") else "map"
            return Work(
                f"{kind}/fp32",
                memory_s=op.bytes_moved / device.bytes_per_s,
                waves=op.m / device.sms,
            )
        case Conv():
            return _conv(op, device)
        case Collective():
            link, bytes_per_s = collective_route(device, op.gpus, op.kind == "all_to_all")
            if op.across_nodes:
                link, bytes_per_s = "network", device.network_gb_s * 1e9
            kernel = f"{op.kind if op.nccl else 'engine_all_reduce'}/{link}"
            return Work(kernel, memory_s=op.bytes_moved / bytes_per_s, waves=op.gpus)


def peak_flops_per_s(dtype: str, device: Device) -> float:
    """CDNA multiplies fp32 on its matrix units, at twice the datasheet's vector rate."""
    has_matrix_fp32 = dtype == "fp32" and device.architecture in ("CDNA", "CDNA 2")
    return device.flops_per_s(dtype) * (1 + has_matrix_fp32)


def _issued_flops_per_s(dtype: str, device: Device) -> float:
    """An SM with 128 fp32 lanes needs every issue slot to fill them, but loads take some."""
    peak = peak_flops_per_s(dtype, device)
    if dtype != "fp32" or device.vendor != "NVIDIA":
        return peak
    return min(peak, max(peak * _SLOTS_FOR_MATH, 2 * _FREE_LANES * sm_clocks_per_s(device)))


def _variant(dtype: str, device: Device) -> str:
    bits = DTYPES[dtype].bits
    if bits == 16:
        return "16bit"
    if bits > 16 or device.computes_in(dtype):
        return "fp4" if DTYPES[dtype].math == "fp4" else dtype
    return "weights8" if bits > 6 else "weights4"


def _conversion_bytes(dtype: str, device: Device) -> float:
    """For each input value: a low-bit product first reads its 16-bit input and writes it anew."""
    bits = DTYPES[dtype].bits
    return 2 + bits / 8 if bits < 16 and device.computes_in(dtype) else 0.0


def _wave_sms(device: Device) -> int:
    """The SMs over which a product's last wave is left part empty.

    They are the reference GPU's, or a slice's share of them, so all GPUs of a microarchitecture
    waste the same share of their peak. With their own, more SMs could make a product slower.
    """
    return max(round(reference(device).sms * device.sms / base_device(device).sms), 1)


def _gemm(op: Gemm, device: Device) -> Work:
    fastest: Counts = np.inf
    sms = _wave_sms(device)
    for rows, columns in _GEMM_TILES:
        tiles = op.batch * np.ceil(op.m / rows) * np.ceil(op.n / columns)
        reuse = min(1.0, rows * columns / (rows + columns) / 64) ** 0.5
        for splits, cost in _SPLIT_K:
            waves = np.ceil(tiles * splits / sms) / splits
            fastest = np.minimum(fastest, waves * rows * columns * cost / reuse)
    outputs = fastest * sms  # with all that is wasted
    if device.is_cpu:  # its tiles are a few registers, and waste nothing to speak of
        outputs = op.batch * op.m * op.n
    side_bytes = op.batch * op.m * op.k * _conversion_bytes(op.dtype, device)
    if DTYPES[op.dtype].math is None and DTYPES[op.dtype].whole_model:
        # Beyond a few rows, GGUF weights are expanded to 16 bits, written out and read back.
        side_bytes = side_bytes + (op.m > _GGUF_DIRECT_ROWS) * 4.0 * op.batch * op.k * op.n
    return Work(
        f"gemm/{_variant(op.dtype, device)}",
        tensor_s=2 * outputs * op.k / _issued_flops_per_s(op.dtype, device),
        memory_s=op.bytes_moved / device.bytes_per_s,
        side_s=side_bytes / device.bytes_per_s,
        waves=outputs / device.sms / (128 * 128),
        launches=1 + bool(_conversion_bytes(op.dtype, device)),
    )


def _conv(op: Conv, device: Device) -> Work:
    as_gemm = _gemm(op.as_gemm, device)
    is_winograd = np.logical_and(np.equal(op.kernel_size, 3), np.equal(op.stride, 1))
    return as_gemm._replace(
        kernel=as_gemm.kernel.replace("gemm", "conv"),
        tensor_s=as_gemm.tensor_s / np.where(is_winograd, WINOGRAD_SAVING, 1),
        memory_s=op.bytes_moved / device.bytes_per_s,
    )


def _moe(op: Moe, device: Device) -> Work:
    # Each expert's rows are padded to a tile: all of one when it has few, half when it has many.
    padded_rows = np.hypot(op.rows, op.experts_read * _EXPERT_TILE_ROWS / 2)
    columns = (op.matrices - 1) * op.n + op.k
    visits = int(np.max(op.experts) * _KERNELS_PER_VISIT) if op.looped else 0
    # Rows are gathered, activated, and scattered back.
    side_bytes = 2 * op.rows * (3 * op.k + 2 * op.matrices * op.n)
    return Work(
        f"moe/{_variant(op.dtype, device)}",
        tensor_s=op.flops / op.rows * padded_rows / device.flops_per_s(op.dtype),
        memory_s=op.bytes_moved / device.bytes_per_s,
        side_s=side_bytes / device.bytes_per_s,
        waves=padded_rows * columns / (128 * 128) / device.sms,
        launches=_MOE_KERNELS + 2 * bool(_conversion_bytes(op.dtype, device)) + visits,
    )


def _attend(op: AttentionOp, device: Device) -> Work:
    widths = op.head_dim + op.value_dim
    if op.decode:
        query_tiles = op.kv_heads * np.ceil(op.heads / op.kv_heads / _DECODE_QUERY_TILE)
        tiles = op.batch * query_tiles
        padded_pairs = tiles * _DECODE_QUERY_TILE * op.pairs
    else:
        # Tiles on the diagonal are computed whole and then masked.
        tiles = op.batch * op.heads * np.ceil(op.new / _QUERY_TILE)
        padded_pairs = tiles * _QUERY_TILE * (op.pairs / op.new + _QUERY_TILE / 2)
    exponentials_s = padded_pairs / (_EXPONENTIALS_PER_SM_CLOCK * sm_clocks_per_s(device))
    scores = op.new * (op.prefix + op.new)  # an eager kernel stores them all, masked ones too
    side_bytes = op.eager * _SCORE_BYTES * op.batch * op.heads * scores
    side_bytes = side_bytes + op.copied * 2 * op.bytes_moved
    variant = "16bit" if DTYPES[op.kv_dtype].bits >= 16 else "kv8"
    return Work(
        f"{op.kind}/{'fp8' if op.dtype == 'fp8' else variant}",
        tensor_s=np.hypot(2 * padded_pairs * widths / device.flops_per_s(op.dtype), exponentials_s),
        memory_s=op.bytes_moved / device.bytes_per_s,
        side_s=side_bytes / device.bytes_per_s,
        waves=tiles / device.sms * widths / 256,
        launches=2 + 2 * op.eager,  # one of them writes the cache
    )
