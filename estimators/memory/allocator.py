"""A model of PyTorch's CUDA caching allocator, on one stream and with its default settings."""

from bisect import bisect_left, insort
from dataclasses import dataclass

from ...models.base.units import MIB

_GRAIN_BYTES = 512
_SMALL_REQUEST_BYTES = MIB
_SMALL_SEGMENT_BYTES = 2 * MIB
_MEDIUM_REQUEST_BYTES = 10 * MIB
_MEDIUM_SEGMENT_BYTES = 20 * MIB
_LARGE_GRAIN_BYTES = 2 * MIB


def _round_up(size_bytes: int, grain_bytes: int) -> int:
    return -(-size_bytes // grain_bytes) * grain_bytes


@dataclass(eq=False)
class Block:
    """A piece of a segment, linked to its neighbours in that segment."""

    size_bytes: int
    address: int
    is_small: bool
    is_free: bool = True
    before: "Block | None" = None
    after: "Block | None" = None


def _order(block: Block) -> tuple[int, int]:
    return block.size_bytes, block.address


class CachingAllocator:
    """Past `capacity_bytes` it gives unused segments back, as the real one does before it fails."""

    def __init__(self, capacity_bytes: float = float("inf")) -> None:
        self.allocated_bytes = self.reserved_bytes = 0
        self._capacity_bytes = capacity_bytes
        self._free: dict[bool, list[Block]] = {True: [], False: []}  # by pool, smallest first
        self._next_address = 0

    def allocate(self, size_bytes: int) -> Block:
        size_bytes = _round_up(size_bytes, _GRAIN_BYTES)
        is_small = size_bytes <= _SMALL_REQUEST_BYTES
        pool = self._free[is_small]
        place = bisect_left(pool, (size_bytes, 0), key=_order)
        block = pool.pop(place) if place < len(pool) else self._new_segment(size_bytes, is_small)
        spare_bytes = block.size_bytes - size_bytes
        if spare_bytes >= _GRAIN_BYTES if is_small else spare_bytes > _SMALL_REQUEST_BYTES:
            rest = Block(
                spare_bytes, block.address + size_bytes, is_small, True, block, block.after
            )
            if block.after:
                block.after.before = rest
            block.size_bytes, block.after = size_bytes, rest
            insort(pool, rest, key=_order)
        block.is_free = False
        self.allocated_bytes += block.size_bytes
        return block

    def free(self, block: Block) -> None:
        self.allocated_bytes -= block.size_bytes
        block.is_free, pool = True, self._free[block.is_small]
        if block.after and block.after.is_free:
            self._absorb(block, self._taken(block.after))
        if block.before and block.before.is_free:
            block = self._absorb(self._taken(block.before), block)
        insort(pool, block, key=_order)

    def _taken(self, block: Block) -> Block:
        pool = self._free[block.is_small]
        return pool.pop(bisect_left(pool, _order(block), key=_order))

    @staticmethod
    def _absorb(first: Block, second: Block) -> Block:
        first.size_bytes, first.after = first.size_bytes + second.size_bytes, second.after
        if second.after:
            second.after.before = first
        return first

    def _new_segment(self, size_bytes: int, is_small: bool) -> Block:
        if size_bytes < _MEDIUM_REQUEST_BYTES:
            size_bytes = _SMALL_SEGMENT_BYTES if is_small else _MEDIUM_SEGMENT_BYTES
        size_bytes = _round_up(size_bytes, _LARGE_GRAIN_BYTES)
        if self.reserved_bytes + size_bytes > self._capacity_bytes:
            for pool in self._free.values():  # only a segment that is not split can go back
                self.reserved_bytes -= sum(b.size_bytes for b in pool if not (b.before or b.after))
                pool[:] = [block for block in pool if block.before or block.after]
        self.reserved_bytes += size_bytes
        self._next_address += size_bytes
        return Block(size_bytes, self._next_address - size_bytes, is_small)
