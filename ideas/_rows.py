"""Scattered rows of a table, and the aligned blocks of memory that reading them touches."""

import math
from dataclasses import dataclass

SECTOR_BYTES = 32  # A GPU reads no less than a sector.
LINE_BYTES = 128  # A request asks for at most a line, which is a warp's read of 4-byte values.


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
