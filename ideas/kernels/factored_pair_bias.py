"""Attention with a bias and a distance for each pair: stored whole, or folded into its heads.

The study `flash-ipa` uses it.
"""

import math
from typing import Annotated

from pydantic import Field

from .. import Figures, GpuSetup
from .._shared import KernelRow, gemm_row

Size = Annotated[int, Field(gt=0, le=4096)]
_PAIR_SHRINK = 4  # The pair features that a head reads out are this many times narrower.


class Setup(GpuSetup):
    """One layer's forward pass on one sequence, in fp32 but for fused attention."""

    length: Annotated[int, Field(ge=2, le=10**5)]
    rank: Size | None = None  # The pair features are factored at this rank, or else stored whole.
    hidden: Size = 256
    pair_hidden: Annotated[int, Field(ge=_PAIR_SHRINK, le=4096)] = 128
    heads: Size = 8
    head_dim: Size = 128
    key_points: Size = 8
    value_points: Size = 12

    @property
    def projected(self) -> int:
        """The width of a token's queries, keys and values, with their points in space."""
        return self.heads * 3 * (self.head_dim + 2 * self.key_points + self.value_points)

    def folded_dim(self, rank: int) -> int:
        """Return the size of a head into which the bias and the distances are folded.

        A squared distance is a dot product of two points, each with its norm and a constant.
        """
        keys = 5 * self.key_points + rank
        values = 3 * self.value_points + rank * self.pair_hidden // _PAIR_SHRINK
        return self.head_dim + max(keys, values)


def _peak_bytes(setup: Setup, length: int) -> int:
    token_bytes = 4 * (setup.hidden + setup.projected)
    if setup.rank:  # Queries, keys and values are joined, cast to 16 bits, and give an output.
        folded_bytes = setup.heads * setup.folded_dim(setup.rank) * (3 * 4 + 3 * 2 + 2)
        return length * (token_bytes + 4 * 2 * setup.rank * setup.pair_hidden + folded_bytes)
    # Bias, scores and the points' offsets last. With them come either the offsets' squares and two
    # partial sums, or the distances and the weighted value points.
    passing = max(5 * setup.key_points, 1 + 3 * setup.value_points)
    pair_values = setup.pair_hidden + setup.heads * (2 + 3 * setup.key_points + passing)
    return length * token_bytes + 4 * length**2 * pair_values


def _operators(setup: Setup, length: int) -> list[KernelRow]:
    heads = setup.heads
    narrow = setup.pair_hidden // _PAIR_SHRINK
    pairs = 2 * setup.rank * length if setup.rank else length**2
    rows = [
        gemm_row(length, setup.hidden, setup.projected),
        gemm_row(pairs, setup.pair_hidden, heads + narrow),
        gemm_row(length, heads * (setup.head_dim + 4 * setup.value_points + narrow), setup.hidden),
    ]
    if setup.rank:  # Unmasked attention is twice the work of the causal kernel.
        shape: KernelRow = {
            "seq_len": length,
            "heads": heads,
            "head_dim": setup.folded_dim(setup.rank),
        }
        return [*rows, {"op": "attention_prefill", "dtype": "bf16", "batch": 2, **shape}]
    each: KernelRow = {"dtype": "fp32", "m": heads * length}
    return [
        *rows,
        gemm_row(length, setup.head_dim, length, heads),
        each | {"op": "mul", "n": 3 * setup.key_points * length, "calls": 2},
        each | {"op": "softmax", "n": length},
        gemm_row(length, length, setup.head_dim, heads),
        each | {"op": "mul", "n": 3 * setup.value_points * length},
        gemm_row(heads, length, narrow, length),
    ]


def run(setup: Setup) -> Figures:
    """Return the time and memory, and the powers of the length that they grow with from half."""
    lengths = (setup.length // 2, setup.length)
    half, whole = (setup.bound(_operators(setup, n)) for n in lengths)
    half_bytes, peak_bytes = (_peak_bytes(setup, n) for n in lengths)
    growth = lengths[1] / lengths[0]
    return {
        "peak_bytes": peak_bytes,
        "time_ms": whole.estimated_us / 1e3,
        "memory_exponent": math.log(peak_bytes / half_bytes, growth),
        "time_exponent": math.log(whole.estimated_us / half.estimated_us, growth),
        "bound_by": whole.bound_by,
    }
