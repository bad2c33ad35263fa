"""An integer GEMM as one 1-bit GEMM for each pair of a weight's and an input's bits.

The study `arbitrary-precision` uses it.
"""

from typing import Annotated

from pydantic import Field

from roofcast import InputError

from .. import Count, Figures, GpuSetup, gemm_row, speed_of_light

Bits = Annotated[int, Field(ge=1, le=8)]
_BINARY_OVER_INT8 = 8  # The A100's peaks are 4,992 and 624 TOP/s.
_INT4_OVER_INT8 = 2
_SUM_BYTES = 4


class Setup(GpuSetup):
    """An `m` x `k` input times a `k` x `n` weight, each at its own number of bits."""

    m: Count
    k: Count
    n: Count
    weight_bits: Bits
    input_bits: Bits


def run(setup: Setup) -> Figures:
    """Return the bound on 1-bit tensor cores, beside a library's assumed time in int4."""
    device = setup.device
    if device.vendor != "NVIDIA" or not device.computes_in("int8"):
        raise InputError(f"{device.id} has no 1-bit tensor cores. Try --gpu a100-sxm-80gb.")
    int8 = setup.bound([gemm_row(setup.m, setup.k, setup.n) | {"dtype": "int8"}])
    planes = setup.weight_bits * setup.input_bits
    operands_bytes = setup.k * (setup.m * setup.input_bits + setup.n * setup.weight_bits) / 8
    # The planes are shifted and summed on the chip, so only whole sums are stored.
    moved_bytes = operands_bytes + _SUM_BYTES * setup.m * setup.n
    roofs_s = {
        "compute": planes * int8.flops / (_BINARY_OVER_INT8 * device.flops_per_s("int8")),
        "memory": moved_bytes / device.bytes_per_s,
    }
    return {
        "moved_bytes": moved_bytes,
        **speed_of_light(roofs_s),
        "library_int4_us": int8.estimated_us / _INT4_OVER_INT8,
    }
