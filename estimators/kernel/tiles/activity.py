"""How much of the time a GPU's SMs, DRAM and tensor cores are active, as DCGM counts it.

An SM is active while it holds a warp, even one that only waits for memory or for another GPU. So
its activity follows from a kernel's thread blocks, and not from its FLOPs. Nothing here is fitted.
"""

import math
from dataclasses import dataclass

import numpy as np

from ....models.base import ops, sequence_ops
from ....models.base.ops import FloatOrArray, Floats
from ....models.hardware.devices import Device
from ..demands import wave_sms
from ..pricer import Kernel
from ..roofline import Cost
from .gemm import Tiling

_EMPTY_LAUNCH_S = 1.5e-6  # For so long in each launch, no SM holds a warp.
_COLLECTIVE_BLOCKS = 16  # NCCL has one for each channel, and the engines' own about as many.
_EXPERT_TILE_COLUMNS = 128
_SPLIT_KEYS = 128  # A decode's attention may deal its keys out to the SMs in pieces of this size.
_BLOCK_BYTES = 8192  # A block of a norm or an activation moves about so many.
_FIRST_TENSOR_CAPABILITY = 7.0


@dataclass(frozen=True)
class Activity:
    """Shares of the wall time, from 0 to 1, as DCGM's profiling fields of these names have them."""

    sm_active: float
    dram_active: float
    tensor_active: float | None  # It is None on a device with no tensor cores.


def activity_over(active_s: Floats, wall_s: float, device: Device) -> Activity:
    """Turn a sum of `active_seconds` into shares of a time that includes the GPU's waits."""
    sm, dram, tensor = (active_s / wall_s).tolist()
    is_cdna = device.architecture.startswith("CDNA")
    has_tensor_cores = is_cdna or (device.cuda_capability or 0) >= _FIRST_TENSOR_CAPABILITY
    return Activity(sm, dram, tensor if has_tensor_cores else None)


def active_seconds(kernel: Kernel, cost: Cost, tiling: Tiling | None, clock: float = 1) -> Floats:
    """Return the active seconds of the mean SM, of the DRAM and of the tensor cores.

    The kernel has one shape, and takes `cost` at `clock`, a share of the boost clock. A GEMM with
    no `tiling` spreads evenly over all SMs.
    """
    op, device, work = kernel.op, kernel.device, kernel.work
    empty_s = min(work.launches * _EMPTY_LAUNCH_S, cost.launch_s)
    blocks = tiling.waves * device.sms if tiling else _thread_blocks(op, device)
    # As in its time, a kernel leaves the share of the SMs idle that it would on the reference GPU.
    waves = round(float(blocks) / wave_sms(device), 9)
    # Equal tiles that compute leave SMs idle in their last wave. Those that wait for memory do
    # not, since several share an SM, and the last ones have the bandwidth to themselves.
    waiting_share = min(waves, 1)
    computing_share = waves / math.ceil(waves) if tiling and waves else waiting_share
    running_s = cost.total_s - empty_s
    sm_s = cost.compute_s * computing_share + (running_s - cost.compute_s) * waiting_share

    tensor_s: FloatOrArray = 0.0
    if isinstance(op, ops.Collective):  # It reads its buffer, and writes the result.
        dram_s = 2 * op.size_bytes / device.bytes_per_s
    else:
        dram_s = work.memory_s * (1 - kernel.l2_hits) + work.extra_passes_s
        if not work.kernel.endswith("fp32"):
            tensor_s = op.flops / device.flops_per_s(op.dtype) / clock
    # A kernel that beats the DRAM has found some of its data in L2.
    return np.array([sm_s, min(dram_s, running_s), min(tensor_s, sm_s)], dtype=float)


def _thread_blocks(op: ops.Op, device: Device) -> FloatOrArray:
    """Return about how many thread blocks a kernel has, which matters only if it has few."""
    match op:
        case ops.Gemm():
            return wave_sms(device)
        case ops.Moe():
            row_tiles = np.maximum(op.experts_read, op.rows / op.tile_rows)
            return row_tiles * ((op.matrices - 1) * op.n + op.k) / 2 / _EXPERT_TILE_COLUMNS
        case ops.AttentionOp() if op.decode:
            return op.batch * op.kv_heads * np.ceil(op.keys / _SPLIT_KEYS)
        case ops.AttentionOp():
            return op.batch * op.heads * np.ceil(op.new / op.query_tile)
        case sequence_ops.Scan() if op.fused:  # It cannot split a head's sequence.
            return op.batch * op.heads
        case sequence_ops.IndexerTopK():
            return op.tokens
        case ops.ExpertExchange():
            return op.sms or wave_sms(device)
        case ops.Collective():
            return _COLLECTIVE_BLOCKS
    return np.ceil(op.bytes_moved / _BLOCK_BYTES)
