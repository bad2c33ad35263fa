"""Grendel (study `grendel`): 3D Gaussian splatting over several GPUs.

Each GPU has a share of the Gaussians and a strip of the image. It projects its own Gaussians, and
sends each to the strips that it touches. The bytes of each stage of a step are counted here, and
`bound` prices them.
"""

from typing import Annotated

from pydantic import Field, PositiveFloat

from .. import Count, Figures, GpuSetup, PositiveShare, bottleneck, rowwise_row

_PARAMETER_BYTES = 4 * 59  # position, scale, rotation, opacity, and harmonics of degree 3
_PROJECTED_BYTES = 4 * 11  # centre, conic, opacity, colour, radius, depth
_UPDATE_PASSES = 7  # Adam reads a weight, its gradient and two moments, and writes three
_TILE_PIXELS = 16  # on a side
_PAIR_BYTES = 12  # a tile and a depth as the key, and the Gaussian's index
_SORT_PASSES = 6  # of eight bits
_BLEND_FLOPS = 80  # assumed, for a Gaussian at a pixel, forward and backward
_PIXEL_BYTES = 12
_LOSS_IMAGES = 20  # assumed: the blurs and ratios that a structural loss keeps
_ROW = 1024  # values in a row of a streamed tensor


class Setup(GpuSetup):
    """A scene and its image. Without `sparse`, every GPU receives every Gaussian."""

    gpus: Annotated[int, Field(ge=1, le=1024)]
    gaussians: Count
    width_pixels: Count
    height_pixels: Count
    visible_share: PositiveShare
    radius_pixels: PositiveFloat
    sparse: bool = True


def cells_touched(radius: float, cell: float) -> float:
    """Return the mean number of cells that a Gaussian touches along one axis."""
    return 1 + 2 * radius / cell


def _streaming_s(setup: Setup, size_bytes: float) -> float:
    """Return the time to move so many bytes, as an add of fp32 tensors, which moves 12 a value."""
    row = rowwise_row("add", max(round(size_bytes / 12 / _ROW), 1), _ROW)
    return setup.bound([row]).estimated_us / 1e6


def run(setup: Setup) -> Figures:
    """Return one GPU's time for a step, its traffic and its memory."""
    gpus = setup.gpus
    own = setup.gaussians / gpus
    pixels = setup.width_pixels * setup.height_pixels / gpus
    visible = own * setup.visible_share
    strips = min(cells_touched(setup.radius_pixels, setup.height_pixels / gpus), gpus)
    received = visible * strips if setup.sparse else setup.gaussians
    pairs = visible * cells_touched(setup.radius_pixels, _TILE_PIXELS) ** 2  # Gaussian and tile
    sent_bytes = received * _PROJECTED_BYTES
    exchange_s = 0.0
    if gpus > 1:  # and their gradients come back
        row = {
            "op": "all_to_all",
            "dtype": "fp32",
            "gpus": gpus,
            "bytes": max(round(sent_bytes), 1),
        }
        exchange_s = 2 * setup.bound([row]).estimated_us / 1e6
    image_bytes = pixels * _PIXEL_BYTES * _LOSS_IMAGES
    times_s = {
        "projecting": _streaming_s(setup, own * (3 * _PARAMETER_BYTES + 2 * _PROJECTED_BYTES)),
        "exchange": exchange_s,
        "sorting": _streaming_s(setup, 2 * (sent_bytes + pairs * _PAIR_BYTES * _SORT_PASSES)),
        "blending": pairs * _TILE_PIXELS**2 * _BLEND_FLOPS / setup.device.flops_per_s("fp32"),
        "loss": _streaming_s(setup, 6 * image_bytes),  # two reads and a write, each way
        "update": _streaming_s(setup, own * _PARAMETER_BYTES * _UPDATE_PASSES),
    }
    state_bytes = own * (4 * _PARAMETER_BYTES + 2 * _PROJECTED_BYTES)
    return {
        "exchange_s": exchange_s,
        "step_s": sum(times_s.values()),
        "sent_bytes": sent_bytes * (gpus - 1) / gpus,
        "tensor_bytes": state_bytes + 2 * (sent_bytes + pairs * _PAIR_BYTES) + image_bytes,
        "bound_by": bottleneck(times_s),
    }
