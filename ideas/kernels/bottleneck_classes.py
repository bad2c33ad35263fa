"""A kernel on cold data is classed by the peak of which it reaches a set share, if of any."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from .. import OnGpu

Size = Annotated[int, Field(gt=0, le=2**40)]


@dataclass(frozen=True, kw_only=True)
class Setup(OnGpu):
    op: Literal["gemm", "add", "mul", "relu", "gelu", "softmax", "layernorm"]
    m: Size
    n: Size
    k: Size = 1
    dtype: str = "fp32"
    busy_share: Annotated[float, Field(gt=0, lt=1)] = 0.3  # of a peak, for it to be the bottleneck


def run(setup: Setup) -> dict[str, Any]:
    row = {key: getattr(setup, key) for key in ("op", "dtype", "m", "n", "k")}
    found, device = setup.bound([row | {"cold": 1}]), setup.device
    shares = {
        "compute": 1e6 * found.flops / device.flops_per_s(setup.dtype) / found.estimated_us,
        "memory": 1e6 * found.bytes_moved / device.bytes_per_s / found.estimated_us,
    }
    return found.to_dict() | {
        "compute_share": shares["compute"],
        "bandwidth_share": shares["memory"],
        "bound_by": next((k for k, share in shares.items() if share > setup.busy_share), "latency"),
    }
