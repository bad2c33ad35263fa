"""Moves a kernel of unknown shape as the typical shapes of its kind that take about as long."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...models.base.ops import Collective, FloatOrArray, Floats
from ..kernel.relatives import sm_clocks_per_s
from ..posterior import END_CHANCE, quantile
from .factors import Factors
from .scaling import Rows, Scaled, Scaler

STREAMING = "relu"  # It stands for any kernel that makes one pass over its tensors.
_TOKENS = 2 ** np.arange(16)
_LENGTHS = 2 * 4 ** np.arange(2, 8)
_WIDTHS = (128, 512, 2048, 4096, 8192)
_NO_WINDOW = [np.inf]
# For each operator, the values of each of its `SHAPE_COLUMNS`. Every combination is a shape.
_GRIDS = {
    "gemm": (_TOKENS, (*_WIDTHS, 16384), (*_WIDTHS, 32768), [1]),
    "moe": (_TOKENS, (2048, 6144), (256, 768, 2048), (16, 128), (2, 8)),
    "conv2d": ((2, 16, 128), (7, 14, 28, 56, 112), (64, 256), (64, 256), (1, 3), [1], [0]),
    "attention_prefill": ((1, 4, 32), _LENGTHS, (8, 32), (2, 8), (64, 128), _NO_WINDOW),
    "attention_decode": (_TOKENS[:10], _LENGTHS, (8, 32), (2, 8), [128], _NO_WINDOW),
    "latent_attention_decode": (_TOKENS[:10], _LENGTHS, (16, 128), [1], [576], _NO_WINDOW),
    STREAMING: (np.round(2 ** np.arange(1, 18, 0.5)), [4096]),  # The first is all launch.
}
_MESSAGES_BYTES = 2 ** np.arange(8, 33, 0.5)
_SMS_TO_FILL_DRAM = 0.5  # It is assumed that this share of the SMs, with a block each, can do so.
_ALIKE = 0.35  # Shapes take about as long if the logs of their times are about this near.
_DURATIONS = 100  # A kind's factor is worked out at so many durations, and interpolated.


class Kind(NamedTuple):
    """All that is known of some kernels but their times."""

    ops: tuple[str, ...]  # the operators of a kernels table that they may be
    dtype: str
    kv_dtype: str
    # The least and the most rows that a GEMM or an expert layer may have.
    tokens: tuple[float, float] = (0, np.inf)
    work: float = 1.0  # the factor on their batch
    keeps_dtype: bool = False  # whether a change of precision spares them
    is_guessed: bool = False  # whether they are taken to stream only since nothing says otherwise


def nearest_tokens(tokens: float) -> float:
    """Return the count of tokens that stands for a step of so many in `Kind.tokens`."""
    return float(_TOKENS[np.abs(np.log(_TOKENS / tokens)).argmin()])


def by_kind(
    scaler: Scaler, kind: Kind, measured_s: Floats, blocks: FloatOrArray = np.nan
) -> Factors:
    """Return the factors of kernels of this kind that took so long, with so many `blocks`.

    One that is no longer than the source's launch floor follows only that floor, and from twice as
    long only the typical shapes.
    """
    typical = _by_duration([_typical(scaler, op, kind) for op in kind.ops], measured_s)
    floor_s, floor = _typical(scaler, STREAMING, kind._replace(dtype="bf16")).at(np.array([0]))
    if kind.ops == (STREAMING,):
        typical = _short_of_streaming(scaler, kind, typical, floor, blocks)
    share = np.clip(2 - measured_s / floor_s, 0, 1)
    below, above = (a + share * (b - a) for a, b in zip(typical[1:], floor[1:], strict=True))
    return Factors(typical.factor * (floor.factor / typical.factor) ** share, below, above)


def _short_of_streaming(
    scaler: Scaler, kind: Kind, streaming: Factors, floor: Factors, blocks: FloatOrArray
) -> Factors:
    """Allow for light kernels that do not wait for the DRAM.

    One with few blocks waits for latencies, as a launch does, until its traffic fills the target's
    DRAM. One that is only guessed to stream may wait for the SMs, so its interval reaches that far.
    """
    source, target = scaler.source, scaler.target
    filled = blocks / (_SMS_TO_FILL_DRAM * source.sms)
    factor = np.where(
        filled < 1, np.maximum(floor.factor, streaming.factor * filled), streaming.factor
    )
    before, after = (gpu.bytes_per_s / sm_clocks_per_s(gpu) for gpu in (source, target))
    gap = kind.is_guessed * math.log(after / before) / quantile(END_CHANCE)
    return Factors(
        factor, np.hypot(streaming.below, min(gap, 0)), np.hypot(streaming.above, max(gap, 0))
    )


def collective_by_kind(scaler: Scaler, op: Collective, work: float, measured_s: Floats) -> Factors:
    """Return the factors of collectives like `op` but of unknown size, which took so long."""
    before, after = (replace(op, size_bytes=_MESSAGES_BYTES * factor) for factor in (1, work))
    return _by_duration([scaler.by_shape(before, after)], measured_s)


def _typical(scaler: Scaler, op: str, kind: Kind) -> Scaled:
    rows, scaled = _whole_grid(scaler, op, kind.dtype, kind.kv_dtype, kind.work, kind.keeps_dtype)
    least, most = kind.tokens if op in ("gemm", "moe") else (0, np.inf)
    return scaled.at(np.flatnonzero((least <= rows) & (rows <= most)))


@lru_cache(maxsize=64)
def _whole_grid(
    scaler: Scaler, op: str, dtype: str, kv_dtype: str, work: float, keeps_dtype: bool
) -> tuple[Floats, Scaled]:
    """Return the first size of each typical shape, and what the move does to it."""
    rows = Rows(op, dtype, kv_dtype, np.array(list(itertools.product(*_GRIDS[op])), float).T)
    return rows.sizes[0], scaler.by_rows(rows, rows.with_work(work), keeps_dtype)


def _by_duration(typical: Sequence[Scaled], measured_s: Floats) -> Factors:
    """Return the mean factor of the shapes that take about as long on the source.

    The weights depend on the source alone, so targets stay in the order of their estimates. Where
    such shapes disagree, as when some compute and others stream, that adds to the deviation.
    """
    log_times = np.log(np.concatenate([each.source_s for each in typical]))
    factor, below, above = np.concatenate([each.factors for each in typical], axis=1)
    grid = np.linspace(log_times.min(), log_times.max(), _DURATIONS)
    distances = ((grid[:, None] - log_times) / _ALIKE) ** 2
    weights = np.exp((distances.min(axis=1, keepdims=True) - distances) / 2)
    weights /= weights.sum(axis=1, keepdims=True)
    mean = weights @ np.log(factor)
    variance = (weights * (np.log(factor) - mean[:, None]) ** 2).sum(axis=1)
    at = np.log(np.maximum(measured_s, 1e-12))
    sides = (np.interp(at, grid, np.sqrt(weights @ side**2 + variance)) for side in (below, above))
    return Factors(np.exp(np.interp(at, grid, mean)), *sides)
