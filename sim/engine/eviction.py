"""The order in which cached blocks that nobody uses give up their room."""

import itertools
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from typing import NamedTuple, Protocol

import simpy

from ...estimators.serving.step import PS_PER_S
from ...models.base.errors import InputError


class CachedBlock(NamedTuple):
    depth: int  # how many blocks come before it in its prompt
    tokens: int
    uses: int  # by requests so far, in this cache
    time_s: float  # of its last use, which is now


class Eviction(Protocol):
    def __call__(self, block: CachedBlock, /) -> float:
        """A block's worth when a request lets go of it. The lowest goes first, then the oldest."""


def least_used(block: CachedBlock) -> float:
    return block.uses


class Store:
    """Blocks with their sizes. The least recently used goes first."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self.blocks: OrderedDict[int, int] = OrderedDict()

    def put(self, block: int, size_bytes: int, depth: int) -> None:
        self.size_bytes += size_bytes - self.blocks.pop(block, 0)
        self.blocks[block] = size_bytes

    def take(self, block: int) -> int:
        """Removes a block. Returns the bytes of it that were still there."""
        size_bytes = self.blocks.pop(block, 0)
        self.size_bytes -= size_bytes
        return size_bytes

    def trim(self, room_bytes: float, in_part: bool = False) -> None:
        """Evicts until the rest fits. With `in_part`, the last block to go loses only its end."""
        blocks = self.blocks
        while self.size_bytes > room_bytes and blocks:
            block = self._next_to_go()
            excess_bytes = math.ceil(self.size_bytes - room_bytes)
            if in_part and excess_bytes < blocks[block]:
                blocks[block] -= excess_bytes
                self.size_bytes -= excess_bytes
            else:
                self.size_bytes -= blocks.pop(block)

    def _next_to_go(self) -> int:
        return next(iter(self.blocks))


class _RankedStore(Store):
    def __init__(self, worth: Eviction, env: simpy.Environment, tokens: Sequence[int]) -> None:
        super().__init__()
        self._worth, self._env, self._tokens = worth, env, tokens
        self._heap: list[tuple[float, int, int]] = []  # outdated entries stay, and are ignored
        self._latest: dict[int, int] = {}
        self._uses, self._order = Counter[int](), itertools.count()

    def put(self, block: int, size_bytes: int, depth: int) -> None:
        super().put(block, size_bytes, depth)
        self._uses[block] += 1
        tokens = self._tokens[block] if 0 <= block < len(self._tokens) else 0
        worth = self._worth(CachedBlock(depth, tokens, self._uses[block], self._env.now / PS_PER_S))
        try:
            worth = float(worth)
        except (TypeError, ValueError):
            raise InputError(f"eviction returned {worth!r:.40}. Return a number.") from None
        self._latest[block] = order = next(self._order)
        heappush(self._heap, (worth, order, block))

    def _next_to_go(self) -> int:
        while True:
            _, order, block = self._heap[0]
            if block in self.blocks and self._latest[block] == order:
                return block
            heappop(self._heap)


def store_maker(
    eviction: str | Eviction, env: simpy.Environment, block_tokens: Sequence[int]
) -> Callable[[], Store]:
    if eviction == "lru":
        return Store
    worth = least_used if isinstance(eviction, str) else eviction
    return lambda: _RankedStore(worth, env, block_tokens)
