"""The tile of a GEMM: the one that it was given, or else the one that wastes least."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ....models.base.ops import FloatOrArray, Floats, Gemm
from ....models.hardware.devices import Device
from ..demands import wave_sms

# The rows and columns of the output tiles that a GEMM library chooses among.
_TILES = ((128, 256), (128, 128), (64, 128), (64, 64), (32, 64), (16, 64), (1, 128))
_FEW_SHAPES = 1024
_SPLIT_K_COSTS = {1: 1.0, 2: 1.15, 4: 1.3}  # The factor on time, by the splits of the inner side.


class Tiling(NamedTuple):
    """How one GEMM is cut up. Results show these fields under their names."""

    gemm_tile: str  # the rows and columns of the output that a thread block computes, as "128x256"
    split_k: int  # So many thread blocks share the inner side of each tile.
    waves: float  # its thread blocks over the device's SMs


def _sides(op: Gemm, shape_axes: int) -> Floats:
    """Return the rows and the columns of each tile that may be chosen, as [side, tile, ...]."""
    tiles = [op.tile] if op.tile else _TILES
    return np.transpose(tiles).reshape(2, -1, *(1,) * shape_axes).astype(float)


def _tiles(op: Gemm, rows: FloatOrArray, columns: FloatOrArray) -> FloatOrArray:
    return op.batch * np.ceil(op.m / rows) * np.ceil(op.n / columns)


def _outputs_per_sm(
    op: Gemm, rows: FloatOrArray, columns: FloatOrArray, sms: int
) -> Iterator[FloatOrArray]:
    """Yield for each split of the inner side the outputs that an SM pays for, with all waste."""
    tiles = _tiles(op, rows, columns)
    # A tile below 128 x 128 reuses less of what it loads, and so runs more slowly.
    reuse = np.minimum(rows * columns / (rows + columns) / 64, 1) ** 0.5
    for splits, cost in _SPLIT_K_COSTS.items():
        yield np.ceil(tiles * splits / sms) * (rows * columns * cost / splits / reuse)


def padded_outputs(op: Gemm, device: Device) -> FloatOrArray:
    """Return the outputs that a GEMM pays for under its tiling, with all that it wastes."""
    if device.is_cpu:  # Its tiles are a few registers, and waste next to nothing.
        return op.batch * op.m * op.n
    sms = wave_sms(device)
    shapes = np.broadcast(op.m, op.n, op.batch)
    sides = _sides(op, shapes.ndim)
    best: FloatOrArray = np.inf
    # Few shapes try every tile in one call. Many would then overflow the CPU's cache.
    for rows, columns in [sides] if shapes.size <= _FEW_SHAPES else sides.swapaxes(0, 1):
        for outputs in _outputs_per_sm(op, rows, columns, sms):
            best = np.minimum(best, outputs)
    return (np.min(best, axis=0) if shapes.size <= _FEW_SHAPES else best) * sms


def tilings(op: Gemm, device: Device) -> list[Tiling]:
    """Return the tiling that `padded_outputs` pays for, for each shape. A CPU has none."""
    if device.is_cpu:
        return []
    rows, columns = _sides(op, 1)
    outputs = np.concatenate(list(_outputs_per_sm(op, rows, columns, wave_sms(device))))
    split, tile = np.divmod(outputs.argmin(axis=0), len(rows))
    rows, columns, splits = rows[tile, 0], columns[tile, 0], np.take([*_SPLIT_K_COSTS], split)
    waves = _tiles(op, rows, columns) * splits / device.sms
    return [
        Tiling(f"{each[0]:.0f}x{each[1]:.0f}", int(each[2]), each[3])
        for each in np.column_stack([rows, columns, splits, waves]).tolist()
    ]
