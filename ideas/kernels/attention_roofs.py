"""Attention's forward pass under the roofs inside an SM, in clocks for a tile of scores.

The study `flashattention-4` uses it.
"""

import math

from .. import Count, Figures, GpuSetup, Share, bottleneck, clock_hz

_TILE = 128  # A matrix instruction has this many rows and columns.
_LANES = 128
_EXPONENTIALS_PER_CLOCK = 16
_SHARED_BYTES_PER_CLOCK = 128
_SOFTMAX_OPS = 3  # Each score takes a maximum, a scaling and a sum.
_POLYNOMIAL_OPS = 6  # Three split off the exponent and put it back, and three are a cubic.


class Setup(GpuSetup):
    """One causal attention layer on one sequence, in bf16."""

    seq_len: Count
    heads: Count
    head_dim: Count
    # This share of the exponentials is computed as a polynomial on the fp32 lanes.
    emulated_share: Share = 0.0
    overlap: bool = True  # One tile's softmax runs beside another's GEMMs.


def tile_clocks(setup: Setup, flops_per_clock: float) -> dict[str, float]:
    """Return the clocks for which one tile of scores keeps each unit of an SM busy."""
    scores = _TILE**2
    lane_ops = _SOFTMAX_OPS + _POLYNOMIAL_OPS * setup.emulated_share
    return {
        "tensor cores": 4 * scores * setup.head_dim / flops_per_clock,
        # Queries, keys and values are read; the probabilities never leave the accumulators.
        "shared memory": 3 * _TILE * setup.head_dim * 2 / _SHARED_BYTES_PER_CLOCK,
        "exponentials": scores * (1 - setup.emulated_share) / _EXPONENTIALS_PER_CLOCK,
        "lanes": scores * lane_ops / _LANES,
    }


def run(setup: Setup) -> Figures:
    """Return the bound that the busiest unit sets, beside the library's estimated time."""
    device = setup.device
    shape = {"seq_len": setup.seq_len, "heads": setup.heads, "head_dim": setup.head_dim}
    plain = setup.bound([{"op": "attention_prefill", **shape}])
    # An SM's FLOPs a clock are a power of two, and the peak holds at a clock near the boost.
    peak = device.flops_per_s("bf16")
    clocks = tile_clocks(setup, 2 ** round(math.log2(peak / device.sms / clock_hz(device))))
    gemms = max(clocks["tensor cores"], clocks["shared memory"])
    softmax = max(clocks["exponentials"], clocks["lanes"])
    tile = max(gemms, softmax) if setup.overlap else gemms + softmax
    on_chip_us = 1e6 * plain.flops / peak * tile / clocks["tensor cores"]
    is_on_chip = plain.bound_by == "compute" or on_chip_us >= plain.fused_us
    return {
        "flops": plain.flops,
        "bound_us": max(on_chip_us, plain.fused_us),
        "bound_by": bottleneck(clocks) if is_on_chip else "memory",
        "library_us": plain.estimated_us,
        "clocks": clocks,
    }
