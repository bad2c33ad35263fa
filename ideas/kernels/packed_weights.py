"""The speed of light of a 16-bit product whose weights are packed at any number of bits."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from ...models.base.ops import Gemm
from .. import OnGpu
from .._shared import speed_of_light


@dataclass(frozen=True, kw_only=True)
class Setup(OnGpu):
    m: PositiveInt
    k: PositiveInt
    n: PositiveInt
    weight_bits: Annotated[int, Field(ge=1, le=16)]
    group: PositiveInt | None = None  # weights that share a 16-bit scale; by default a column's


def run(setup: Setup) -> dict[str, Any]:
    device, wide = setup.device, Gemm("product", "fp16", setup.m, setup.k, setup.n)
    weights = setup.k * setup.n
    weight_bytes = weights * (setup.weight_bits + 16 / (setup.group or setup.k)) / 8
    moved_bytes = float(wide.bytes_moved) - 2 * weights + weight_bytes
    roofs_s = {
        "compute": float(wide.flops) / device.flops_per_s("fp16"),
        "memory": moved_bytes / device.bytes_per_s,
    }
    return {"weight_bytes": weight_bytes, **speed_of_light(roofs_s)}
