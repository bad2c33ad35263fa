"""Gaussian splatting over GPUs, each with a share of the Gaussians and a strip of the image.

A GPU projects its own Gaussians, and sends each to the strips that it touches.
"""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from .. import OnGpu
from .._shared import bottleneck

_PARAMETER_BYTES = 4 * 59  # place, scale, turn, opacity, and colour as harmonics of degree 3
_PROJECTED_BYTES = 4 * 11  # centre, conic, opacity, colour, radius, depth
_UPDATE_PASSES = 7  # Adam reads a weight, its gradient and two moments, and writes three
_TILE_PIXELS = 16  # on a side
_PAIR_BYTES = 12  # a tile and a depth as the key, and the Gaussian's index
_SORT_PASSES = 6  # of eight bits
_BLEND_FLOPS = 80  # assumed, for a Gaussian at a pixel, forward and backward
_PIXEL_BYTES = 12
_LOSS_IMAGES = 20  # assumed: the blurs and ratios that a structural loss keeps
_ROW = 1024


@dataclass(frozen=True, kw_only=True)
class Setup(OnGpu):
    """Without `sparse`, every GPU receives every Gaussian."""

    gpus: Annotated[int, Field(ge=1, le=1024)]
    gaussians: PositiveInt
    width_pixels: PositiveInt
    height_pixels: PositiveInt
    visible_share: Annotated[float, Field(gt=0, le=1)]
    radius_pixels: PositiveFloat
    sparse: bool = True


def cells_touched(radius: float, cell: float) -> float:
    """Along one axis, on average over where the centre falls."""
    return 1 + 2 * radius / cell


def _time_s(setup: Setup, **row: object) -> float:
    found = setup.bound([row])
    return found.estimated_us / 1e6


def _streaming_s(setup: Setup, size_bytes: float) -> float:
    """As a sum of two 32-bit tensors that moves as many bytes."""
    return _time_s(setup, op="add", dtype="fp32", m=max(round(size_bytes / 12 / _ROW), 1), n=_ROW)


def run(setup: Setup) -> dict[str, float | str]:
    device, gpus = setup.device, setup.gpus
    own, pixels = setup.gaussians / gpus, setup.width_pixels * setup.height_pixels / gpus
    visible = own * setup.visible_share
    strips = min(cells_touched(setup.radius_pixels, setup.height_pixels / gpus), gpus)
    received = visible * strips if setup.sparse else setup.gaussians
    pairs = visible * cells_touched(setup.radius_pixels, _TILE_PIXELS) ** 2
    sent_bytes = received * _PROJECTED_BYTES
    exchange_s = 0.0
    if gpus > 1:  # and their gradients come back
        size_bytes = max(round(sent_bytes), 1)
        exchange_s = 2 * _time_s(setup, op="all_to_all", dtype="fp32", gpus=gpus, bytes=size_bytes)
    image_bytes = pixels * _PIXEL_BYTES * _LOSS_IMAGES
    times_s = {
        "projecting": _streaming_s(setup, own * (3 * _PARAMETER_BYTES + 2 * _PROJECTED_BYTES)),
        "exchange": exchange_s,
        "sorting": _streaming_s(setup, 2 * (sent_bytes + pairs * _PAIR_BYTES * _SORT_PASSES)),
        "blending": pairs * _TILE_PIXELS**2 * _BLEND_FLOPS / device.flops_per_s("fp32"),
        "loss": _streaming_s(setup, 6 * image_bytes),  # two reads and a write, each way
        "update": _streaming_s(setup, own * _PARAMETER_BYTES * _UPDATE_PASSES),
    }
    state_bytes = own * (4 * _PARAMETER_BYTES + 2 * _PROJECTED_BYTES)
    return {
        **{f"{name}_s": time_s for name, time_s in times_s.items()},
        "step_s": sum(times_s.values()),
        "sent_bytes": sent_bytes * (gpus - 1) / gpus,
        "tensor_bytes": state_bytes + 2 * (sent_bytes + pairs * _PAIR_BYTES) + image_bytes,
        "bound_by": bottleneck(times_s),
    }
