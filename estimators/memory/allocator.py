"""A model of PyTorch's CUDA caching allocator, on one stream and with its default settings.

The allocator reserves segments from the driver, and splits them into blocks. Small and large
requests have separate pools, and each request takes the smallest free block that holds it.
"""

import math
from bisect import bisect_left, insort
from typing import NamedTuple

from ...models.base.units import MIB, round_up

_BLOCK_GRAIN_BYTES = 512
_SEGMENT_GRAIN_BYTES = 2 * MIB
_SMALL_REQUEST_BYTES = MIB
_SMALL_SEGMENT_BYTES = 2 * MIB
_MEDIUM_REQUEST_BYTES = 10 * MIB
_MEDIUM_SEGMENT_BYTES = 20 * MIB


class Block(NamedTuple):
    """A piece of a segment. Blocks sort by size and then by address, as PyTorch's pools do."""

    size_bytes: int
    address: int
    segment_bytes: int

    @property
    def edges(self) -> tuple[int, int]:
        """The addresses at which it starts and ends."""
        return self.address, self.address + self.size_bytes


class CachingAllocator:
    """Past `capacity_bytes` it gives unused segments back, as the real one does before it fails."""

    def __init__(self, capacity_bytes: float = math.inf) -> None:
        self.allocated_bytes = 0
        self.reserved_bytes = 0
        self._capacity_bytes = capacity_bytes
        self._small_pool: list[Block] = []  # the free blocks, sorted
        self._large_pool: list[Block] = []
        self._free_by_edge: dict[int, Block] = {}
        self._next_address = 0

    def allocate(self, size_bytes: int) -> Block:
        """Take a block for a tensor that is not empty. The block may be larger than asked."""
        size_bytes = round_up(size_bytes, _BLOCK_GRAIN_BYTES)
        is_small = size_bytes <= _SMALL_REQUEST_BYTES
        pool = self._small_pool if is_small else self._large_pool
        place = bisect_left(pool, (size_bytes,))
        block = self._take(pool[place]) if place < len(pool) else self._new_segment(size_bytes)
        spare_bytes = block.size_bytes - size_bytes
        if spare_bytes > (0 if is_small else _SMALL_REQUEST_BYTES):
            self._put(Block(spare_bytes, block.address + size_bytes, block.segment_bytes))
            block = block._replace(size_bytes=size_bytes)
        self.allocated_bytes += block.size_bytes
        return block

    def free(self, block: Block) -> None:
        """Return a block to its pool, merged with any free neighbours."""
        self.allocated_bytes -= block.size_bytes
        for neighbour in filter(None, map(self._free_by_edge.get, block.edges)):
            size_bytes = block.size_bytes + self._take(neighbour).size_bytes
            block = Block(size_bytes, min(block.address, neighbour.address), block.segment_bytes)
        self._put(block)

    def _pool_of(self, block: Block) -> list[Block]:
        return self._small_pool if block.segment_bytes == _SMALL_SEGMENT_BYTES else self._large_pool

    def _put(self, block: Block) -> None:
        insort(self._pool_of(block), block)
        self._free_by_edge |= dict.fromkeys(block.edges, block)

    def _take(self, block: Block) -> Block:
        for edge in block.edges:
            del self._free_by_edge[edge]
        pool = self._pool_of(block)
        return pool.pop(bisect_left(pool, block))

    def _new_segment(self, size_bytes: int) -> Block:
        if size_bytes <= _SMALL_REQUEST_BYTES:
            size_bytes = _SMALL_SEGMENT_BYTES
        elif size_bytes < _MEDIUM_REQUEST_BYTES:
            size_bytes = _MEDIUM_SEGMENT_BYTES
        size_bytes = round_up(size_bytes, _SEGMENT_GRAIN_BYTES)
        if self.reserved_bytes + size_bytes > self._capacity_bytes:
            for block in self._small_pool + self._large_pool:
                if block.size_bytes == block.segment_bytes:  # only a whole segment can go back
                    self.reserved_bytes -= self._take(block).size_bytes
        self.reserved_bytes += size_bytes
        segment = Block(size_bytes, self._next_address, size_bytes)
        self._next_address += size_bytes + 1  # the gap keeps blocks of two segments from merging
        return segment
