"""Stores of cached blocks that no sequence uses, and the order in which they are evicted."""

import itertools
import math
from collections import Counter, OrderedDict
from collections.abc import Sequence
from heapq import heappop, heappush
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ...models.base.errors import InputError

if TYPE_CHECKING:
    from ..core.events import Environment


class CachedBlock(NamedTuple):
    """What a user's eviction rule sees of a block."""

    depth: int  # how many blocks come before it in its prompt
    tokens: int  # in the whole KV pages that end in it; 0 for an adapter or a private end
    uses: int  # by requests so far, in this cache
    time_s: float  # of its last use, which is now


class Eviction(Protocol):
    """An eviction rule. Any function with this signature is one."""

    def __call__(self, block: CachedBlock, /) -> float:
        """A block's worth when a request lets go of it. The lowest goes first, then the oldest."""


class BlockStore:
    """Cached blocks by id, with their sizes. The least recently used is evicted first.

    If the store `is_divisible`, a block can lose its end and still be of use.
    """

    def __init__(self, is_divisible: bool = False) -> None:
        self.is_divisible = is_divisible
        self.size_bytes = 0
        self.blocks: OrderedDict[int, int] = OrderedDict()

    def put(self, block: int, size_bytes: int, depth: int = 0) -> None:
        """Adds a block, or marks it as just used. Nothing is evicted until `evict_to` is called."""
        self.size_bytes += size_bytes - self.blocks.pop(block, 0)
        self.blocks[block] = size_bytes

    def take(self, block: int) -> int:
        """Removes a block, and returns how many of its bytes were still there."""
        size_bytes = self.blocks.pop(block, 0)
        self.size_bytes -= size_bytes
        return size_bytes

    def evict_to(self, room_bytes: float) -> None:
        """Evicts blocks until the rest fit in `room_bytes`."""
        blocks = self.blocks
        while self.size_bytes > room_bytes and blocks:
            block = self._victim()
            excess_bytes = math.ceil(self.size_bytes - room_bytes)
            if self.is_divisible and excess_bytes < blocks[block]:
                blocks[block] -= excess_bytes
                self.size_bytes -= excess_bytes
            else:
                self.size_bytes -= blocks.pop(block)

    def _victim(self) -> int:
        return next(iter(self.blocks))


class _RankedStore(BlockStore):
    """A store that evicts the block to which a rule gives the lowest worth."""

    def __init__(
        self, is_divisible: bool, rule: Eviction, env: "Environment", block_tokens: Sequence[int]
    ) -> None:
        super().__init__(is_divisible)
        self._rule = rule
        self._env = env
        self._block_tokens = block_tokens
        self._uses = Counter[int]()
        self._order = itertools.count()
        # Each use of a block adds its worth, an order, the block and its uses so far to this heap.
        # Only the entry of its latest use counts.
        self._heap: list[tuple[float, int, int, int]] = []

    def put(self, block: int, size_bytes: int, depth: int = 0) -> None:
        super().put(block, size_bytes)
        self._uses[block] += 1
        # Adapters and the private ends of sequences have ids outside the shared blocks' range.
        tokens = self._block_tokens[block] if 0 <= block < len(self._block_tokens) else 0
        worth = self._rule(CachedBlock(depth, tokens, self._uses[block], self._env.now_s))
        try:
            worth = float(worth)
        except (TypeError, ValueError):
            raise InputError(f"eviction returned {worth!r:.40}. Return a number.") from None
        heappush(self._heap, (worth, next(self._order), block, self._uses[block]))

    def _victim(self) -> int:
        while True:
            _, _, block, uses = self._heap[0]
            if block in self.blocks and self._uses[block] == uses:
                return block
            heappop(self._heap)


def make_store(
    eviction: str | Eviction, env: "Environment", block_tokens: Sequence[int], is_divisible: bool
) -> BlockStore:
    """An empty store that evicts by `lru`, by `lfu`, or by a user's rule."""
    if eviction == "lru":
        return BlockStore(is_divisible)
    rule = (lambda block: block.uses) if isinstance(eviction, str) else eviction
    return _RankedStore(is_divisible, rule, env, block_tokens)
