"""The bytes that one head of unmasked attention moves between an SM's own memory and the rest.

The study `attention-io` uses it.
"""

import math

from roofcast import InputError

from .. import Count, Figures, GpuSetup, PositiveShare

_VALUE_BYTES = 2
# An SM's shared memory, by compute capability.
_SHARED_KIB = {"7.0": 96, "7.5": 64, "8.0": 164, "9.0": 228, "10.0": 228, "10.3": 228}
_OTHER_NVIDIA_KIB = 100
_OTHER_VENDORS_KIB = 64


class Setup(GpuSetup):
    """One head in 16 bits, and the share of an SM's shared memory that it may use."""

    seq_len: Count
    head_dim: Count
    on_chip_share: PositiveShare = 1.0


def streamed_values(length: int, width: int, held: int) -> float:
    """Return the values that fused attention moves, if `held` values fit on the chip.

    A block of queries stays there, with its outputs, maxima and sums, while keys and values pass.
    """
    rows = (held - width) // (2 * width + 3)  # One passing row and its scores take the rest.
    return 2 * length * width * (1 + math.ceil(length / rows)) if rows > 0 else math.inf


def blocked_values(length: int, width: int, held: int) -> float:
    """Return the values that two GEMMs in square blocks move, with the scores stored between."""
    side = math.isqrt(held + 1) - 1  # A block of sums fits, with a row and a column of the factors.

    def gemm(m: int, k: int, n: int) -> int:
        return m * k * math.ceil(n / side) + k * n * math.ceil(m / side) + m * n

    return gemm(length, width, length) + gemm(length, length, width)


def run(setup: Setup) -> Figures:
    """Return the traffic of the better of fused attention and two blocked GEMMs."""
    device = setup.device
    shared_kib = _OTHER_VENDORS_KIB
    if device.vendor == "NVIDIA":
        shared_kib = _SHARED_KIB.get(device.compute_capability, _OTHER_NVIDIA_KIB)
    held = int(1024 * shared_kib * setup.on_chip_share / _VALUE_BYTES)
    if held < 3:
        raise InputError("the on-chip memory must hold at least 3 values. Raise on_chip_share.")
    sizes = setup.seq_len, setup.head_dim, held
    blocked = blocked_values(*sizes)
    least = min(streamed_values(*sizes), blocked)
    return {
        "moved_bytes": _VALUE_BYTES * least,
        "stored_scores_bytes": _VALUE_BYTES * blocked,
        "uncached_us": 1e6 * _VALUE_BYTES * least / device.bytes_per_s,
    }
