"""Attention's forward pass under the roofs inside an SM, in clocks for a tile of scores."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from .. import OnGpu
from .._shared import bottleneck, clock_hz

_TILE = 128  # a matrix instruction's rows and columns
_LANES = 128
_SOFTMAX_OPS = 3  # for each score: the maximum, the scaling and the sum
_POLYNOMIAL_OPS = 6  # three to split off the exponent and put it back, three for a cubic


@dataclass(frozen=True, kw_only=True)
class Setup(OnGpu):
    batch: PositiveInt = 1
    seq_len: PositiveInt
    heads: PositiveInt
    head_dim: PositiveInt
    emulated_share: Annotated[float, Field(ge=0, le=1)] = 0.0  # of the exponentials, on the lanes
    overlap: bool = True  # one tile's softmax runs beside another's products
    exponentials_per_clock: PositiveInt = 16
    shared_bytes_per_clock: PositiveInt = 128


def tile_clocks(setup: Setup, flops_per_clock: float) -> dict[str, float]:
    scores, width = _TILE**2, setup.head_dim
    lane_ops = _SOFTMAX_OPS + _POLYNOMIAL_OPS * setup.emulated_share
    return {
        "tensor cores": 4 * scores * width / flops_per_clock,
        # Queries, keys and values are read; the probabilities never leave the accumulators.
        "shared memory": 3 * _TILE * width * 2 / setup.shared_bytes_per_clock,
        "exponentials": scores * (1 - setup.emulated_share) / setup.exponentials_per_clock,
        "lanes": scores * lane_ops / _LANES,
    }


def run(setup: Setup) -> dict[str, Any]:
    device = setup.device
    row = {key: getattr(setup, key) for key in ("batch", "seq_len", "heads", "head_dim")}
    plain = setup.bound([row | {"op": "attention_prefill"}])
    # The width is a power of two, and the datasheet's peak holds at a clock near the boost.
    peak = device.flops_per_s("bf16")
    clocks = tile_clocks(setup, 2 ** round(math.log2(peak / device.sms / clock_hz(device))))
    products = max(clocks["tensor cores"], clocks["shared memory"])
    softmax = max(clocks["exponentials"], clocks["lanes"])
    tile = max(products, softmax) if setup.overlap else products + softmax
    on_chip_us = 1e6 * plain.flops / peak * tile / clocks["tensor cores"]
    is_on_chip = plain.bound_by == "compute" or on_chip_us >= plain.fused_us
    return {
        "flops": plain.flops,
        "bound_us": max(on_chip_us, plain.fused_us),
        "bound_by": bottleneck(clocks) if is_on_chip else "memory",
        "library_us": plain.estimated_us,
        "clocks": clocks,
    }
