"""What an operator asks of a device at datasheet speeds, once it is cut into tiles and waves.

A kernel computes its output in tiles, one on each SM at a time. A wave is one round of tiles over
all SMs. Tiles are padded and the last wave is partly empty, so the work exceeds the operator's
FLOPs. Nothing here is fitted.
"""

import math

import numpy as np

from ...models.base.dtypes import DTYPES, value_bytes
from ...models.base.ops import (
    AttentionOp,
    Collective,
    Conv,
    Elementwise,
    ExpertExchange,
    FloatOrArray,
    Gemm,
    Moe,
    Op,
    Rowwise,
)
from ...models.base.sequence_ops import (
    CausalConv,
    IndexerScores,
    IndexerTopK,
    Scan,
    SparseAttention,
    SparseLayer,
)
from ...models.base.units import MIB
from ...models.hardware.devices import Device
from ...models.hardware.topology import collective_route
from .demands import Work
from .latent_work import latent_prefill_work, scoring_work, selecting_work, sparse_work
from .relatives import sm_clocks_per_s
from .scan_work import conv_work, scan_work
from .tiles.gemm import padded_outputs

WINOGRAD_SAVING = 2.25  # Winograd's method needs 16 multiplications for a 3 x 3 kernel's 36.
# torch caches no memory on a CPU, and glibc returns every block from this size on to the system.
FRESH_BLOCK_BYTES = 32 * MIB
_STANDARD_TILE = 128 * 128  # `Work.waves` counts tiles with this many outputs.
_EXPONENTIALS_PER_SM_CLOCK = 16
_MATH_ISSUE_SHARE = 0.8  # Loads leave this share of an SM's issue slots to fp32 arithmetic.
_FREE_LANES = 96  # An SM can fill this many fp32 lanes and still issue its loads.
_MOE_LAUNCHES = 6  # They are top-k, a sort, two GEMMs, the activation and a sum.
_LAUNCHES_PER_LOOPED_EXPERT = 2  # They find an expert's tokens, even if it has none.
_GGUF_DIRECT_ROWS = 8  # Beyond these, GGUF weights are dequantised into memory and read back.
_SCORE_BYTES = 14  # An eager score is written in 32 bits, normalised in place, and read in 16.
_FULL_SPEED_QUERIES = 64  # A prefill tile needs this many to keep the tensor cores busy.
_DECODE_QUERY_TILE = 16  # The heads that share a KV head fill the rows of one matrix instruction.
_COPIED_VALUES_PER_SM_CLOCK = 16  # An SM loads and stores one sector of 16-bit values in a clock.


def operator_work(op: Op, device: Device) -> Work:
    """Count the work of any operator."""
    memory_s = op.bytes_moved / device.bytes_per_s
    match op:
        case Gemm():
            return _gemm(op, device, memory_s)
        case Moe():
            return _moe(op, device, memory_s)
        case SparseAttention():
            return sparse_work(op, device)
        case SparseLayer():  # The pricer adds the layer's other kernels.
            work = sparse_work(op.attention, device)
            return work._replace(kernel=work.kernel.replace(op.attention.kind, op.kind))
        case AttentionOp():
            return _attention(op, device, memory_s)
        case CausalConv():
            return conv_work(op, device)
        case Scan():
            return scan_work(op, device)
        case IndexerScores():
            return scoring_work(op, device)
        case IndexerTopK():
            return selecting_work(op, device)
        case Elementwise():
            return Work("elementwise/16bit", memory_s=memory_s)
        case Rowwise():
            kind = "norm" if op.name in ("softmax", "layernorm") else "map"
            return Work(f"{kind}/fp32", memory_s=memory_s, waves=op.m / device.sms)
        case Conv():
            gemm = _gemm(op.as_gemm, device, memory_s)
            # Winograd's method gains nothing on tensor cores.
            is_winograd = (op.kernel_size == 3) & (op.stride == 1) & (op.dtype == "fp32")
            return gemm._replace(
                kernel=gemm.kernel.replace("gemm", "conv"),
                arithmetic_s=gemm.arithmetic_s / np.where(is_winograd, WINOGRAD_SAVING, 1),
            )
        case ExpertExchange():
            return _exchange(op, device)
        case Collective():
            link, bytes_per_s = collective_route(device, op.gpus, op.kind == "all_to_all")
            if op.across_nodes:
                link, bytes_per_s = "network", device.network_gb_s * 1e9
            kernel = f"{op.kind if op.nccl else 'engine_all_reduce'}/{link}"
            return Work(kernel, memory_s=op.bytes_moved / bytes_per_s, waves=op.gpus)
    raise TypeError(f"No work is counted for {type(op).__name__}.")


def benchmark_work(op: Op, device: Device) -> Work:
    """Count the work of an operator that is timed alone, which differs only on a CPU.

    There PyTorch convolves without Winograd's method, and faults in each page of a large output.
    """
    work = operator_work(op, device)
    if not device.is_cpu:
        return work
    if isinstance(op, Conv):
        work = work._replace(arithmetic_s=operator_work(op.as_gemm, device).arithmetic_s)
    fresh_bytes = sum(size * (size >= FRESH_BLOCK_BYTES) for size in _allocated_bytes(op))
    return work._replace(extra_passes_s=work.extra_passes_s + fresh_bytes / device.bytes_per_s)


def _allocated_bytes(op: Op) -> list[FloatOrArray]:
    """Return the size of each block that PyTorch allocates for an operator on a CPU."""
    match op:
        case Conv():  # It works on copies of its input and output, in a layout of its own.
            return [op.input_values * value_bytes(op.dtype), *2 * _allocated_bytes(op.as_gemm)]
        case Gemm():
            return [op.batch * op.m * op.n * max(value_bytes(op.dtype), 2)]
        case Rowwise():
            return [op.m * op.n * value_bytes(op.dtype)]
    return []


def peak_flops_per_s(dtype: str, device: Device) -> float:
    """Return a GEMM's peak. CDNA multiplies fp32 on its matrix units, at twice the vector rate."""
    has_matrix_fp32 = dtype == "fp32" and device.architecture in ("CDNA", "CDNA 2")
    return device.flops_per_s(dtype) * (1 + has_matrix_fp32)


def _issued_flops_per_s(dtype: str, device: Device) -> float:
    """Return the peak that an SM can issue. With 128 fp32 lanes, loads compete for the slots."""
    peak = peak_flops_per_s(dtype, device)
    if dtype != "fp32" or device.vendor != "NVIDIA":
        return peak
    return min(peak, max(peak * _MATH_ISSUE_SHARE, 2 * _FREE_LANES * sm_clocks_per_s(device)))


def _variant(dtype: str, device: Device) -> str:
    """Name the variant of GEMM. A type that the device cannot compute in is weight-only."""
    bits = DTYPES[dtype].bits
    if bits == 16:
        return "16bit"
    if bits > 16 or device.computes_in(dtype):
        return {"fp4": "fp4", "mxfp8": "fp8_block"}.get(DTYPES[dtype].math or "", dtype)
    return "weights8" if bits > 6 else "weights4"


def _quantising_bytes(dtype: str, device: Device) -> float:
    """Return the traffic that quantises one 16-bit input value for a low-bit GEMM, or else 0."""
    bits = DTYPES[dtype].bits
    return 2 + bits / 8 if bits < 16 and device.computes_in(dtype) else 0.0


def _gemm(op: Gemm, device: Device, memory_s: FloatOrArray) -> Work:
    outputs = padded_outputs(op, device)
    quantising_bytes = _quantising_bytes(op.dtype, device)
    side_bytes = op.batch * op.m * op.k * quantising_bytes
    if DTYPES[op.dtype].math is None and DTYPES[op.dtype].whole_model:  # These are GGUF's types.
        side_bytes = side_bytes + (op.m > _GGUF_DIRECT_ROWS) * 4.0 * op.batch * op.k * op.n
    return Work(
        f"gemm/{_variant(op.dtype, device)}",
        arithmetic_s=2 * outputs * op.k / _issued_flops_per_s(op.dtype, device),
        memory_s=memory_s,
        extra_passes_s=side_bytes / device.bytes_per_s,
        waves=outputs / device.sms / _STANDARD_TILE,
        launches=1 + bool(quantising_bytes),
    )


def _moe(op: Moe, device: Device, memory_s: FloatOrArray) -> Work:
    # Each expert's rows are padded to a tile. The padding dominates while experts have few rows.
    padded_rows = np.hypot(op.rows, op.experts_read * op.tile_rows / 2)
    # The kernel also visits the output tiles of other GPUs' experts, to fill them with zeros.
    outputs = padded_rows * ((op.matrices - 1) * op.n + op.k * (op.ep if op.masked else 1))
    loop_launches = int(np.max(op.experts) * _LAUNCHES_PER_LOOPED_EXPERT) if op.looped else 0
    # Rows are gathered, activated, and scattered back.
    side_rows = op.m * op.top_k if op.masked else op.rows
    side_bytes = 2 * side_rows * (3 * op.k + 2 * op.matrices * op.n)
    return Work(
        f"moe/{_variant(op.dtype, device)}",
        arithmetic_s=op.flops / op.rows * padded_rows / device.flops_per_s(op.dtype),
        memory_s=memory_s,
        extra_passes_s=side_bytes / device.bytes_per_s,
        waves=outputs / _STANDARD_TILE / device.sms,
        launches=_MOE_LAUNCHES + 2 * bool(_quantising_bytes(op.dtype, device)) + loop_launches,
    )


def _exchange(op: ExpertExchange, device: Device) -> Work:
    """SMs copy the tokens, so few SMs or the slower link may set the time. Each doubling of the
    GPUs adds to the wait for the last of them."""
    nodes = -(-op.gpus // device.domain_gpus)
    link, bytes_per_s = collective_route(device, min(op.gpus, device.domain_gpus), True)
    link_s = op.bytes_moved / bytes_per_s
    if nodes > 1:
        link = "network"
        link_s = np.maximum(link_s, op.network_bytes(nodes) / (device.network_gb_s * 1e9))
    values = op.size_bytes / value_bytes(op.dtype) * op.copies
    sms_share = np.where(op.sms, np.minimum(op.sms / device.sms, 1), 1)
    # A combine that sends fewer than 16 bits must first quantise every output.
    is_quantising = op.kind == "expert_combine" and DTYPES[op.dtype].bits < 16
    return Work(
        f"{op.kernel}_{'quantising_' * is_quantising}{op.kind.removeprefix('expert_')}/{link}",
        arithmetic_s=values / (_COPIED_VALUES_PER_SM_CLOCK * sm_clocks_per_s(device) * sms_share),
        memory_s=link_s,
        waves=math.log2(op.gpus),
    )


def _attention(op: AttentionOp, device: Device, memory_s: FloatOrArray) -> Work:
    if op.kind == "latent_attention_prefill":
        return latent_prefill_work(op, device)
    if op.decode:
        tiles = op.batch * op.kv_heads * np.ceil(op.heads / op.kv_heads / _DECODE_QUERY_TILE)
        padded_pairs = tiles * _DECODE_QUERY_TILE * op.pairs
    else:
        # Tiles on the diagonal are computed whole and then masked.
        tiles = op.batch * op.heads * np.ceil(op.new / op.query_tile)
        padded_pairs = tiles * op.query_tile * (op.pairs / op.new + op.query_tile / 2)
    widths = op.head_dim + op.value_dim
    gemms_s = 2 * padded_pairs * widths / device.flops_per_s(op.dtype)
    if not op.decode:  # A tile of few queries does little with each key that it loads.
        gemms_s = gemms_s * max(_FULL_SPEED_QUERIES / op.query_tile, 1) ** 0.5
    exponentials_s = padded_pairs / (_EXPONENTIALS_PER_SM_CLOCK * sm_clocks_per_s(device))
    scores = op.new * (op.prefix + op.new)  # Eager attention stores them all, masked ones too.
    side_bytes = op.unfused * _SCORE_BYTES * op.batch * op.heads * scores
    side_bytes = side_bytes + op.copied * 2 * op.bytes_moved
    variant = "16bit" if DTYPES[op.kv_dtype].bits >= 16 else "kv8"
    return Work(
        f"{op.kind}/{'fp8' if op.dtype == 'fp8' else variant}",
        arithmetic_s=np.hypot(gemms_s, exponentials_s),  # The softmax partly overlaps the GEMMs.
        memory_s=memory_s,
        extra_passes_s=side_bytes / device.bytes_per_s,
        waves=tiles / device.sms * widths / 256,  # A standard tile has keys and values of 128.
        launches=2 + 2 * op.unfused,  # One of them writes the KV cache.
    )
