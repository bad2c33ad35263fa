"""What requests share in a KV pool: the blocks of common prefixes, and adapters.

A block in use is held once, however many requests use it. An unused one stays in the pool's free
room until that is needed, so a preempted request may find some of its own blocks again. Prompts
are also written through to the caches of lower tiers.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import simpy

from ...models.serving.engine_config import EngineConfig
from ...models.traffic.sharing import RequestTraits
from ..core.links import Path
from ..core.request_metrics import RequestMetrics
from ..core.sequence import Sequence
from ..core.wiring import TierPaths
from .eviction import Store

_TOKENS_PER_STATE = 2048  # assumed

Fetch = tuple[str, Path, float]  # what it is, the way, and its bytes


class TierCache(NamedTuple):
    name: str
    store: Store
    capacity_bytes: float
    paths: TierPaths


def in_whole_pages(traits: RequestTraits, page_tokens: int) -> RequestTraits:
    """An engine shares only whole pages, so a page belongs to the block in which it ends."""
    if not traits.blocks or page_tokens == 1:
        return traits
    sizes = traits.block_tokens
    if not any(size % page_tokens for size in sizes):
        return traits
    paged = list(sizes)
    for blocks in set(traits.blocks):
        left_over = 0
        for block in blocks:
            pages, left_over = divmod(left_over + sizes[block], page_tokens)
            paged[block] = pages * page_tokens
    return replace(traits, block_tokens=paged)


class SharedBlocks:
    """Bytes are those of one GPU; in tiers and on links, those of all. The `traits` must be
    `in_whole_pages`.
    """

    def __init__(
        self,
        server: EngineConfig,
        traits: RequestTraits,
        metrics: RequestMetrics,
        idle: Store,
        tiers: list[TierCache],
        adapter_path: Path,
        keeps_prefixes: bool,
    ) -> None:
        self.idle, self.users = idle, dict[int, int]()
        self._decoding: dict[int, int] = {}  # the requests of each adapter
        self._readers: dict[int, int] = {}  # and those of each block
        self.reread_tokens = 0  # that a decode step reads for a further sequence
        self._traits, self._ledger, self._tiers = traits, metrics, tiers
        self._blocks = traits.blocks if keeps_prefixes else None
        self._adapters = None if traits.adapters is None else traits.adapters.tolist()
        self._adapter_path, self._page = adapter_path, server.engine.block_tokens
        self._fetched_adapter_bytes = server.adapter_bytes // server.parallel.pp
        # Adapters live in the pool, or else in slots that were set aside at start-up.
        self._adapter_bytes = 0 if server.adapter_slots else self._fetched_adapter_bytes
        self._has_slots = server.adapter_slots > 0
        self._free_slots = server.adapter_slots
        self._idle_slots = Store()  # the adapters in free slots, each of size 1
        # Windowed layers move on, so running requests share only the other layers' part.
        self._shared_bytes = int(server.state.full_bytes_per_token)
        self._kept_bytes = int(server.state.token_bytes)
        self._state_bytes = int(server.state.fixed_bytes)
        self._state_ratio = server.engine.state_ratio
        self._gpus = server.parallel.attention_tp * server.parallel.pp
        self._compression = server.mechanisms.placement.transit_compression
        self._keeps_prefixes = keeps_prefixes
        # Full attention can resume after any page. Windowed and recurrent layers have dropped what
        # they would need in the middle of a block.
        self._is_divisible = not (server.state.windows or server.state.fixed_bytes)
        self.has_sharing = bool(self._blocks) or server.has_adapters

    def evict(self, room_bytes: int) -> None:
        """Drops unused blocks until the rest fit in `room_bytes`."""
        if self.idle.size_bytes > room_bytes:
            self.idle.trim(room_bytes, self._is_divisible)

    def _own_block(self, request: int) -> int:
        """The name of all that follows a request's shared blocks."""
        return len(self._traits.block_tokens) + request

    def _take(self, block: int, tokens: int) -> int:
        """Takes an unused block of so many tokens. Returns how many of them are still cached."""
        size_bytes = self.idle.take(block)
        if self._is_divisible:
            return size_bytes // self._kept_bytes // self._page * self._page
        return tokens if size_bytes else 0

    def _adapter(self, request: int) -> int:
        """As a block, which is negative; 0 for none."""
        return ~self._adapters[request] if self._adapters else 0

    def _cached_bytes(self, tokens: int, is_last: bool) -> int:
        """Recurrent layers resume only from a copy of their state, kept now and then."""
        if not self._state_bytes:
            return tokens * self._kept_bytes
        copies = max(tokens / _TOKENS_PER_STATE, is_last)
        return tokens * self._kept_bytes + int(copies * self._state_bytes)

    def _idle_bytes(self, tokens: int, is_last: bool) -> int:
        """Where states have a pool of their own, a block takes the larger of its two shares."""
        size_bytes = self._cached_bytes(tokens, is_last)
        if not self._state_ratio:
            return size_bytes
        token_bytes = tokens * self._kept_bytes
        return max(token_bytes, int((size_bytes - token_bytes) / self._state_ratio))

    def has_slot(self, request: int) -> bool:
        """Whether its adapter is in use already, or can take a slot that nobody uses."""
        adapter = self._adapter(request)
        return self._free_slots > 0 or not adapter or adapter in self.users

    def _take_adapter(self, adapter: int) -> bool:
        """Makes room for an adapter that nobody uses. Returns whether it was still there."""
        if not self._has_slots:
            return self.idle.take(adapter) == self._adapter_bytes
        is_there = self._idle_slots.take(adapter) > 0
        self._free_slots -= 1
        self._idle_slots.trim(self._free_slots)
        return is_there

    def count(self, request: int, by: int) -> None:
        """A request starts to decode, or with -1 stops."""
        if (adapter := self._adapter(request)) and (now := self._decoding.pop(adapter, 0) + by):
            self._decoding[adapter] = now
        readers, sizes = self._readers, self._traits.block_tokens
        common_tokens = 0  # that another decoding request reads too
        for block in self._blocks[request] if self._blocks else ():
            before = readers.get(block, 0)
            if now := before + by:
                readers[block] = now
                if before:
                    common_tokens += sizes[block]
            else:
                del readers[block]
        self.reread_tokens += by * common_tokens

    def adapters(self, decodes: bool, prompts: Iterable[int]) -> int:
        """How many different ones a step reads."""
        if not self._adapters:
            return 0
        decoding = self._decoding if decodes else {}
        others = {adapter for adapter in map(self._adapter, prompts) if adapter not in decoding}
        return len(decoding) + len(others - {0})

    def extra_bytes(self, request: int) -> int:
        """What a request needs beside its cache."""
        return self._adapter_bytes if self._adapter(request) else 0

    def in_use_bytes(self, request: int) -> int:
        """How much of what it needs others hold already."""
        users, sizes = self.users, self._traits.block_tokens
        blocks = self._blocks[request] if self._blocks else ()
        shared_bytes = self._shared_bytes * sum([sizes[b] for b in blocks if b in users])
        adapter = self._adapter(request)
        return shared_bytes + self._adapter_bytes * bool(adapter and adapter in users)

    def acquire(self, sequence: Sequence) -> list[Fetch]:
        """Marks what it finds as done. Returns what must first come from other tiers."""
        users, request, fetches = self.users, sequence.request, list[Fetch]()
        if adapter := self._adapter(request):
            if adapter not in users and not self._take_adapter(adapter):
                size_bytes = self._fetched_adapter_bytes * self._gpus
                fetches.append(("adapter", self._adapter_path, size_bytes))
            users[adapter] = users.get(adapter, 0) + 1
        if not self._keeps_prefixes:
            return fetches
        sizes = self._traits.block_tokens
        found = {"gpu": 0}
        is_unbroken = True
        for block in self._blocks[request] if self._blocks else ():
            if block in users:
                users[block] += 1
                tokens = sizes[block]
            else:
                users[block] = 1
                tokens = self._take(block, sizes[block])
            if is_unbroken:
                found["gpu"] += tokens
                if tokens < sizes[block]:
                    is_unbroken = self._find_below(block, sizes[block] - tokens, found)
        if not sequence.is_new:
            own_tokens = self._take(self._own_block(request), 0)
            found["gpu"] += own_tokens if is_unbroken else 0
        if sequence.source:  # its whole cache comes from elsewhere
            return fetches
        # The last token is computed again, for its logits.
        sequence.done = min(sum(found.values()), sequence.tokens - 1) // self._page * self._page
        if sequence.is_new:
            self._ledger.cached_tokens[request] = sequence.done
            for name, tokens in found.items():
                self._ledger.hit_tokens[name] += tokens
        for tier in self._tiers:
            if tokens := found.get(tier.name, 0):
                fetches.append(("prefix", tier.paths.reading, self._sent_bytes(tokens)))
        return fetches

    def _find_below(self, block: int, tokens: int, found: dict[str, int]) -> bool:
        for tier in self._tiers:
            if block in tier.store.blocks:
                found[tier.name] = found.get(tier.name, 0) + tokens
                return True
        return False

    def _sent_bytes(self, tokens: int) -> float:
        return tokens * self._kept_bytes * self._gpus / self._compression

    def write_through(self, request: int) -> None:
        blocks, sizes = self._blocks[request] if self._blocks else (), self._traits.block_tokens
        for tier in self._tiers:
            if new_tokens := sum(sizes[b] for b in blocks if b not in tier.store.blocks):
                stored = partial(self._store, tier, blocks)
                tier.paths.writing.send("prefix", self._sent_bytes(new_tokens), stored)
            else:
                self._store(tier, blocks)

    def _store(
        self, tier: TierCache, blocks: tuple[int, ...], _: simpy.Event | None = None
    ) -> None:
        for depth, block in _tail_first(blocks):
            size_bytes = self._cached_bytes(
                self._traits.block_tokens[block], depth == len(blocks) - 1
            )
            tier.store.put(block, size_bytes * self._gpus, depth)
        tier.store.trim(tier.capacity_bytes)

    def release(self, sequence: Sequence, is_answered: bool) -> int:
        """Keeps what it has computed as unused blocks. Returns the bytes that others still hold."""
        users, request, put = self.users, sequence.request, self.idle.put
        tokens = sequence.done - sequence.done % self._page
        if not self.has_sharing:  # a shortcut
            put(self._own_block(request), tokens * self._kept_bytes, 0)
            return 0
        held_bytes = 0
        if self._keeps_prefixes:
            blocks = self._blocks[request] if self._blocks else ()
            sizes = self._traits.block_tokens
            end = sum([sizes[block] for block in blocks])
            if tokens > end:  # an engine keeps the rest too, not knowing whether it is of use
                answers = self._traits.output_blocks
                answer = int(answers[request]) if is_answered and answers is not None else -1
                if answer not in users or answer < 0:
                    rest = answer if answer >= 0 else self._own_block(request)
                    put(rest, (tokens - end) * self._kept_bytes, len(blocks))
            for depth, block in _tail_first(blocks):
                size = sizes[block]
                end -= size
                if others := users.pop(block) - 1:
                    users[block] = others
                    held_bytes += size * self._shared_bytes
                elif size and end + size <= tokens:
                    put(block, self._idle_bytes(size, depth == len(blocks) - 1), depth)
                elif end < tokens < end + size and self._is_divisible:
                    put(block, (tokens - end) * self._kept_bytes, depth)
        if adapter := self._adapter(request):
            if others := users.pop(adapter) - 1:
                users[adapter] = others
                return held_bytes + self._adapter_bytes
            if self._has_slots:
                self._free_slots += 1
                self._idle_slots.put(adapter, 1, 0)
            else:
                put(adapter, self._adapter_bytes, 0)
        return held_bytes


def _tail_first(blocks: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """A block is of use only with all before it, so it must be the first of them to go."""
    return zip(range(len(blocks) - 1, -1, -1), reversed(blocks), strict=True)
