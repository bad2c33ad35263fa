"""Classes a kernel on cold data as bound by compute, by memory or by latency.

The study `cudamaster` uses it.
"""

from typing import Literal

from .. import Count, Figures, GpuSetup

_BUSY_SHARE = 0.3  # A resource is the bottleneck if the kernel reaches this share of its peak.


class Setup(GpuSetup):
    """One kernel in fp32, as in a row of a kernels table."""

    op: Literal["gemm", "add", "mul", "relu", "gelu", "softmax", "layernorm"]
    m: Count
    n: Count
    k: Count = 1


def run(setup: Setup) -> Figures:
    """Return the kernel's time, its share of the peak bandwidth, and its class."""
    row = {"op": setup.op, "dtype": "fp32", "m": setup.m, "n": setup.n, "k": setup.k, "cold": 1}
    found = setup.bound([row])
    time_s = found.estimated_us / 1e6
    bandwidth_share = found.bytes_moved / setup.device.bytes_per_s / time_s
    bound_by = "memory" if bandwidth_share > _BUSY_SHARE else "latency"
    if found.flops / setup.device.flops_per_s("fp32") / time_s > _BUSY_SHARE:
        bound_by = "compute"
    return found.to_dict() | {"bandwidth_share": bandwidth_share, "bound_by": bound_by}
