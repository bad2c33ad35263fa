"""Classes a kernel on cold data as bound by compute, by memory or by latency.

The study `cudamaster` uses it.
"""

from typing import Annotated, Literal

from pydantic import Field

from .. import Figures, GpuSetup

Size = Annotated[int, Field(gt=0, le=2**40)]


class Setup(GpuSetup):
    """One kernel, as in a row of a kernels table."""

    op: Literal["gemm", "add", "mul", "relu", "gelu", "softmax", "layernorm"]
    m: Size
    n: Size
    k: Size = 1
    dtype: str = "fp32"
    # A resource is the bottleneck if the kernel reaches this share of its peak.
    busy_share: Annotated[float, Field(gt=0, lt=1)] = 0.3


def run(setup: Setup) -> Figures:
    """Return the kernel's shares of both peaks, and whether it is bound by one or by latency."""
    row = {key: getattr(setup, key) for key in ("op", "dtype", "m", "n", "k")}
    found = setup.bound([row | {"cold": 1}])
    device = setup.device
    shares = {
        "compute": 1e6 * found.flops / device.flops_per_s(setup.dtype) / found.estimated_us,
        "memory": 1e6 * found.bytes_moved / device.bytes_per_s / found.estimated_us,
    }
    return found.to_dict() | {
        "compute_share": shares["compute"],
        "bandwidth_share": shares["memory"],
        "bound_by": next((k for k, share in shares.items() if share > setup.busy_share), "latency"),
    }
