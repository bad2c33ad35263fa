"""Attention with a bias and a distance for each pair: stored whole, or folded into its heads.

The study `flash-ipa` uses it.
"""

import math
from typing import Annotated

from pydantic import Field

from .. import Count, Figures, GpuSetup, KernelRow, gemm_row, rowwise_row

# These are the default sizes of the paper's code.
_HIDDEN = 256
_PAIR_HIDDEN = 128
_PAIR_OUTPUTS = 32  # A head reads out the pair features at this width.
_HEADS = 8
_HEAD_DIM = 128
_KEY_POINTS = 8
_VALUE_POINTS = 12
# The width of a token's queries, keys and values, with their points in space.
_PROJECTED = _HEADS * 3 * (_HEAD_DIM + 2 * _KEY_POINTS + _VALUE_POINTS)


class Setup(GpuSetup):
    """One layer's forward pass on one sequence, in fp32 but for fused attention."""

    length: Annotated[int, Field(ge=2, le=10**5)]
    rank: Count | None = None  # The pair features are factored at this rank, or else stored whole.


def folded_dims(rank: int) -> tuple[int, int]:
    """Return the widths of a key and of a value, with the bias and the distances folded in.

    A squared distance is a dot product of two points, each with its norm and a constant. Fused
    attention pads both to the wider.
    """
    return _HEAD_DIM + 5 * _KEY_POINTS + rank, _HEAD_DIM + 3 * _VALUE_POINTS + rank * _PAIR_OUTPUTS


def _peak_bytes(length: int, rank: int | None) -> int:
    token_bytes = 4 * (_HIDDEN + _PROJECTED)
    if rank:  # Queries, keys and values are joined, cast to 16 bits, and give an output.
        folded_bytes = _HEADS * max(folded_dims(rank)) * (3 * 4 + 3 * 2 + 2)
        return length * (token_bytes + 4 * 2 * rank * _PAIR_HIDDEN + folded_bytes)
    # Bias, scores and the points' offsets last. With them come either the offsets' squares and two
    # partial sums, or the distances and the weighted value points.
    passing = max(5 * _KEY_POINTS, 1 + 3 * _VALUE_POINTS)
    pair_values = _PAIR_HIDDEN + _HEADS * (2 + 3 * _KEY_POINTS + passing)
    return length * token_bytes + 4 * length**2 * pair_values


def _operators(length: int, rank: int | None) -> list[KernelRow]:
    pairs = 2 * rank * length if rank else length**2
    rows = [
        gemm_row(length, _HIDDEN, _PROJECTED),
        gemm_row(pairs, _PAIR_HIDDEN, _HEADS + _PAIR_OUTPUTS),
        gemm_row(length, _HEADS * (_HEAD_DIM + 4 * _VALUE_POINTS + _PAIR_OUTPUTS), _HIDDEN),
    ]
    if rank:  # Unmasked attention is twice the work of the causal kernel.
        shape = {"seq_len": length, "heads": _HEADS, "head_dim": max(folded_dims(rank))}
        return [*rows, {"op": "attention_prefill", "dtype": "bf16", "batch": 2, **shape}]
    return [
        *rows,
        gemm_row(length, _HEAD_DIM, length, _HEADS),
        rowwise_row("mul", _HEADS * length, 3 * _KEY_POINTS * length, calls=2),
        rowwise_row("softmax", _HEADS * length, length),
        gemm_row(length, length, _HEAD_DIM, _HEADS),
        rowwise_row("mul", _HEADS * length, 3 * _VALUE_POINTS * length),
        gemm_row(_HEADS, length, _PAIR_OUTPUTS, length),
    ]


def run(setup: Setup) -> Figures:
    """Return the time and memory, and the powers of the length that they grow with from half."""
    lengths = (setup.length // 2, setup.length)
    half, whole = (setup.bound(_operators(n, setup.rank)) for n in lengths)
    half_bytes, peak_bytes = (_peak_bytes(n, setup.rank) for n in lengths)
    growth = lengths[1] / lengths[0]
    return {
        "peak_bytes": peak_bytes,
        "time_ms": whole.estimated_us / 1e3,
        "memory_exponent": math.log(peak_bytes / half_bytes, growth),
        "time_exponent": math.log(whole.estimated_us / half.estimated_us, growth),
        "bound_by": whole.bound_by,
    }
