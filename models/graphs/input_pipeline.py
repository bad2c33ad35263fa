"""Scattered rows on their way into a GPU, or out of it. `docs/input-pipelines.md` has the keys."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..base.units import GIB

SECTOR_BYTES = 32  # the least that a GPU reads
LINE_BYTES = 128  # the most that one request asks for, and what a warp reads of 4-byte values

Method = Literal["pageable", "staged", "zero_copy", "aligned", "row_by_row"]
Packing = Literal["on_gpu", "staged", "zero_copy", "row_by_row"]


class Requests(NamedTuple):
    packets: float
    payload_bytes: float


@dataclass(frozen=True)
class Rows:
    """They start at multiples of `pitch_bytes`, which in a dense table is their own size."""

    count: float
    row_bytes: int
    pitch_bytes: int | None = None

    @property
    def size_bytes(self) -> float:
        return self.count * self.row_bytes

    def blocks(self, block_bytes: int) -> float:
        """How many aligned blocks of this size they touch, each row on its own."""
        step = math.gcd(self.pitch_bytes or self.row_bytes, block_bytes)
        return self.count * (1 + (math.ceil(self.row_bytes / step) - 1) * step / block_bytes)

    def requests(self, is_aligned: bool) -> Requests:
        """A request ends with its line. Unless the kernel aligns its warps to the table, it also
        ends where a warp's part of the dense output does, and both warps read that sector."""
        dense = Rows(self.count, self.row_bytes)
        cuts = 0 if is_aligned else dense.blocks(LINE_BYTES) - self.count
        step = math.gcd(self.pitch_bytes or 0, self.row_bytes, LINE_BYTES)
        sectors = self.blocks(SECTOR_BYTES) + cuts * max(1 - step / SECTOR_BYTES, 0)
        count = self.blocks(LINE_BYTES) + cuts * (1 - step / LINE_BYTES)
        return Requests(count, sectors * SECTOR_BYTES)


@dataclass(frozen=True, kw_only=True)
class FeedConfig:
    """How each of a host's `gpus` gets its rows. They share its threads, memory and drives."""

    method: Method = "staged"
    gpus: int = 1
    threads: int = 16
    drives: int = 0  # that hold the table; with none, it lies in host memory
    remote_share: float = 0  # of the rows, which other hosts hold
    cache_gib: float = 0  # on each GPU
    pooled: bool = False
    skew: float = 0  # Zipf's exponent of the rows' popularity, below 1
    overlap: bool = False

    def hit_share(self, table_bytes: float) -> float:
        """Of a cache that holds the most popular rows."""
        held_bytes = self.cache_gib * GIB * (self.gpus if self.pooled else 1)
        return math.pow(min(held_bytes / table_bytes, 1), 1 - self.skew)

    def peer_share(self, table_bytes: float) -> float:
        """A pool holds each row once, so most of its hits lie on another GPU."""
        return self.hit_share(table_bytes) * (1 - 1 / self.gpus) * self.pooled
