"""Scattered rows on their way into a GPU, or out of it. `docs/input-pipelines.md` has the keys."""

import math
from dataclasses import dataclass
from typing import Literal

from ..base.units import GIB

SECTOR_BYTES = 32  # A GPU reads no less than a sector.
LINE_BYTES = 128  # A request asks for at most a line, which is a warp's read of 4-byte values.

Method = Literal["pageable", "staged", "zero_copy", "aligned", "row_by_row"]
Packing = Literal["on_gpu", "staged", "zero_copy", "row_by_row"]


@dataclass(frozen=True)
class Rows:
    """Rows of a table that start at multiples of `pitch_bytes`, by default their own size."""

    count: float
    row_bytes: int
    pitch_bytes: int | None = None

    @property
    def size_bytes(self) -> float:
        return self.count * self.row_bytes

    def blocks(self, block_bytes: int) -> float:
        """Return how many aligned blocks of this size the rows touch, each row on its own."""
        step = math.gcd(self.pitch_bytes or self.row_bytes, block_bytes)
        return self.count * (1 + (math.ceil(self.row_bytes / step) - 1) * step / block_bytes)

    def requests(self, is_aligned: bool) -> tuple[float, float]:
        """Return the PCIe requests with which a kernel reads the rows, and their payload in bytes.

        A request ends with its line. Unless the kernel aligns its warps to the table, it also ends
        where a warp's part of the dense output does, and both warps then read that sector.
        """
        dense = Rows(self.count, self.row_bytes)
        cuts = 0 if is_aligned else dense.blocks(LINE_BYTES) - self.count
        step = math.gcd(self.pitch_bytes or 0, self.row_bytes, LINE_BYTES)
        sectors = self.blocks(SECTOR_BYTES) + cuts * max(1 - step / SECTOR_BYTES, 0)
        count = self.blocks(LINE_BYTES) + cuts * (1 - step / LINE_BYTES)
        return count, sectors * SECTOR_BYTES


@dataclass(frozen=True, kw_only=True)
class FeedConfig:
    """How each of a host's `gpus` gets its rows. They share its threads, memory and drives."""

    method: Method = "staged"
    gpus: int = 1
    threads: int = 16
    drives: int = 0  # These hold the table. With none, it lies in host memory.
    remote_share: float = 0  # Other hosts hold this share of the rows.
    cache_gib: float = 0  # Each GPU caches this much of the table.
    pooled: bool = False  # The GPUs' caches form one pool.
    skew: float = 0  # It is Zipf's exponent of the rows' popularity, below 1.
    overlap: bool = False  # The next batch is fetched during the step.

    def hit_share(self, table_bytes: float) -> float:
        """Return the share of reads that hit a cache of the most popular rows."""
        held_bytes = self.cache_gib * GIB * (self.gpus if self.pooled else 1)
        return math.pow(min(held_bytes / table_bytes, 1), 1 - self.skew)

    def peer_share(self, table_bytes: float) -> float:
        """Return the share of reads that hit another GPU's cache. A pool holds each row once."""
        return self.hit_share(table_bytes) * (1 - 1 / self.gpus) * self.pooled
