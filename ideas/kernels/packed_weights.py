"""The speed of light of a 16-bit GEMM whose weights are packed at any number of bits.

The study `tilus` uses it.
"""

from typing import Annotated

from pydantic import Field, PositiveInt

from ...models.base.ops import Gemm
from .. import Figures, GpuSetup
from .._shared import speed_of_light


class Setup(GpuSetup):
    """An `m` x `k` input in fp16 times a `k` x `n` weight of `weight_bits`."""

    m: PositiveInt
    k: PositiveInt
    n: PositiveInt
    weight_bits: Annotated[int, Field(ge=1, le=16)]
    group: PositiveInt | None = None  # This many weights share a 16-bit scale, or else a column.


def run(setup: Setup) -> Figures:
    """Return the size of the packed weights, and the GEMM's datasheet bound."""
    device = setup.device
    unpacked = Gemm("gemm", "fp16", setup.m, setup.k, setup.n)
    weights = setup.k * setup.n
    weight_bytes = weights * (setup.weight_bits + 16 / (setup.group or setup.k)) / 8
    moved_bytes = float(unpacked.bytes_moved) - 2 * weights + weight_bytes
    roofs_s = {
        "compute": float(unpacked.flops) / device.flops_per_s("fp16"),
        "memory": moved_bytes / device.bytes_per_s,
    }
    return {"weight_bytes": weight_bytes, **speed_of_light(roofs_s)}
