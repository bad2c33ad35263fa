"""The speed of light of a 16-bit GEMM whose weights are packed at any number of bits.

The study `tilus` uses it.
"""

from typing import Annotated

from pydantic import Field

from .. import Count, Figures, GpuSetup, speed_of_light

_FP16_BYTES = 2


class Setup(GpuSetup):
    """An `m` x `k` input in fp16 times a `k` x `n` weight of `weight_bits`, scaled by column."""

    m: Count
    k: Count
    n: Count
    weight_bits: Annotated[int, Field(ge=1, le=16)]


def run(setup: Setup) -> Figures:
    """Return the size of the packed weights, and the GEMM's datasheet bound."""
    device = setup.device
    weights = setup.k * setup.n
    weight_bytes = weights * setup.weight_bits / 8 + _FP16_BYTES * setup.n
    activations_bytes = _FP16_BYTES * setup.m * (setup.k + setup.n)
    roofs_s = {
        "compute": 2 * setup.m * weights / device.flops_per_s("fp16"),
        "memory": (weight_bytes + activations_bytes) / device.bytes_per_s,
    }
    return {"weight_bytes": weight_bytes, **speed_of_light(roofs_s)}
