"""The paged KV cache of one replica. It alone owns memory, and is asked before it is changed."""

import math

from ...estimators.serving.memory import KvPool
from ...estimators.serving.step import TokensBelowKnots
from ...models.serving.engine_config import EngineConfig
from ..core.sequence import Sequence
from .prefixes import Fetch, SharedBlocks


class _Growth:
    """Sequences that each gain a token at every tick of the decode clock.

    A sequence is known by its offset: the tokens that it holds, less the clock. Counting them by
    the tick at which they next need a block gives any number of steps' demand without a loop.
    """

    __slots__ = ("_block", "count", "due", "offsets")

    def __init__(self, block_tokens: int) -> None:
        self._block = block_tokens
        self.due = [0] * (2 * block_tokens)  # laid out twice, so that a slice never wraps
        self.count = 0
        self.offsets = 0

    def change(self, offset: int, by: int) -> None:
        phase = -offset % self._block
        self.due[phase] += by
        self.due[phase + self._block] += by
        self.count += by
        self.offsets += by * offset

    def blocks(self, clock: int, steps: int) -> int:
        block = self._block
        phase = clock % block
        return steps // block * self.count + sum(self.due[phase : phase + steps % block])


class KVCacheManager:
    """Lengths are as in `Sequence`. Cached blocks that nobody uses count as free room.

    A prompt is given all its room when it is admitted. An engine allocates that room only chunk by
    chunk, so others may use the unwritten part, and `free_bytes` is then negative.
    """

    def __init__(
        self,
        kv: KvPool,
        server: EngineConfig,
        decodes: bool = True,
        cache: SharedBlocks | None = None,
    ) -> None:
        self.size_bytes = self.free_bytes = kv.size_bytes
        self.free_seats = server.limits.max_num_seqs * server.parallel.dp
        self.cache = cache
        self.shared = cache if cache and cache.has_sharing else None
        self._admissions = 0
        self._page_tokens = kv.block_tokens
        self._page_bytes = int(kv.state.full_bytes_per_token * kv.block_tokens)
        self.reread_tokens = 0  # of prompts, that a decode step reads for their further samples
        generation = server.mechanisms.generation
        self._tokens_each = each = generation.tokens_per_step
        self._cut_after = math.ceil((generation.cut_after_tokens or 0) / each)
        self._cut_when_full = generation.cut_when_full
        self._block = block = max(int(kv.block_tokens / each), 1)
        self._full_block_bytes = math.ceil(kv.state.full_bytes_per_token * block * each)
        self._fixed_bytes = int(kv.state.fixed_bytes)
        self.knots = [math.ceil(knot / each) for knot in server.knots]
        self._windows = [
            (server.knots.index(window), math.ceil(token_bytes * block * each))
            for window, token_bytes in kv.state.windows
        ]
        # Such a sequence is given all that it will need when it is admitted.
        self._reserving = decodes and server.engine.reserve_output
        is_reserved = server.mechanisms.cache.kv_allocation == "reserved"
        self._least = math.ceil(server.context / each) * is_reserved
        self.block_bytes = self._full_block_bytes + sum(size for _, size in self._windows)
        self._is_plain = not (self._reserving or self._windows or server.has_adapters)
        self.decoding = _Growth(block)
        self.short = [_Growth(block) for _ in self.knots]  # the sequences below each knot

    def cache_bytes(self, sequence: Sequence, length: int, width: int | None = None) -> int:
        """Its samples share the whole blocks of their prompt."""
        block = self._block
        size_bytes = self._fixed_bytes + -(-length // block) * self._full_block_bytes
        for place, block_bytes in self._windows:
            size_bytes += -(-min(length, self.knots[place]) // block) * block_bytes
        if (others := (width or sequence.width) - 1) > 0:
            size_bytes += others * (size_bytes - sequence.start // block * self._full_block_bytes)
        return size_bytes

    def held_bytes(self, sequence: Sequence, length: int) -> int:
        """As if no other request shared anything with it."""
        if self._is_plain and sequence.width == 1:  # a shortcut for the commonest case
            return self._fixed_bytes - -length // self._block * self._full_block_bytes
        if self._reserving:
            length = max(sequence.last + 1, self._least)
        if self._reserving and self._cut_after and not self._least:
            cut = min(sequence.start + self._cut_after + 1, length)
            size_bytes = max(self.cache_bytes(sequence, cut), self.cache_bytes(sequence, length, 1))
        else:
            size_bytes = self.cache_bytes(sequence, length)
        return size_bytes + self.shared.extra_bytes(sequence.request) if self.shared else size_bytes

    def needed_bytes(self, sequence: Sequence, length: int) -> int:
        """The least in which it can grow so long. Samples may be cut to make room."""
        if self._reserving or not self._cut_when_full:
            return self.held_bytes(sequence, length)
        return max(self.held_bytes(sequence, sequence.start), self.cache_bytes(sequence, length, 1))

    def unwritten_bytes(self, sequence: Sequence, done: int) -> int:
        """The pages that its prompt has not reached when `done` of its tokens are computed."""
        page = self._page_tokens
        return (-(-sequence.tokens // page) + -done // page) * self._page_bytes

    def admit(self, sequence: Sequence, promised_bytes: int) -> list[Fetch] | None:
        """What it must fetch first, or None if there is no room."""
        size_bytes, shared = self.held_bytes(sequence, sequence.length), self.shared
        if shared:
            size_bytes -= shared.in_use_bytes(sequence.request)
        room_bytes = self.free_bytes - promised_bytes
        if size_bytes > room_bytes:
            return None
        self.free_bytes -= size_bytes
        self.free_seats -= sequence.width
        sequence.admission = self._admissions
        self._admissions += 1
        if not self.cache or (sequence.is_new and not shared):
            return []
        self.cache.evict(room_bytes)
        return self.cache.acquire(sequence)

    def release(
        self, sequence: Sequence, is_answered: bool = False, promised_bytes: int = 0
    ) -> None:
        """Frees its room, after the next step has taken `promised_bytes` of what was free before.

        Free room only shrinks between releases, so unused blocks need be evicted only here and
        before they are looked up. Where nothing is shared, they matter only after a preemption.
        """
        cache = self.cache
        if cache and (self.shared or cache.idle.size_bytes or not is_answered):
            cache.evict(self.free_bytes - promised_bytes)
            self.free_bytes -= cache.release(sequence, is_answered)
        self.free_bytes += self.held_bytes(sequence, sequence.length)

    def narrow(self, sequence: Sequence, length: int, width: int) -> None:
        """Cuts a decoding sequence's samples down to `width`."""
        if self.cache:
            self.cache.evict(self.free_bytes)
        self.count(sequence, width - sequence.width)
        self.free_seats += sequence.width - width
        self.free_bytes += self.held_bytes(sequence, length)
        sequence.width = width
        self.free_bytes -= self.held_bytes(sequence, length)

    def count(self, sequence: Sequence, by: int) -> None:
        """Adds samples of a decoding sequence to the running sums."""
        self.decoding.change(sequence.offset, by)
        requests = by
        if sequence.width > 1:
            requests = int(by / sequence.width)  # none, if some of its samples are cut
            self.reread_tokens += (by - requests) * int(sequence.start * self._tokens_each)
        if self.shared and requests:
            self.shared.count(sequence.request, requests)
        if self.short:
            for short in self.short[sequence.knot :]:
                short.change(sequence.offset, by)

    def below(self, clock: int) -> TokensBelowKnots:
        decodes = self.decoding.count
        return [
            (short.offsets + short.count * clock + (decodes - short.count) * knot, short.count)
            for knot, short in zip(self.knots, self.short, strict=True)
        ]

    def growth_bytes(self, clock: int, steps: int) -> int:
        """What the decoding sequences take in their next `steps`."""
        if self._reserving:
            return 0
        if steps == 1 and not self._windows:
            return self.decoding.due[clock % self._block] * self._full_block_bytes
        size_bytes = self.decoding.blocks(clock, steps) * self._full_block_bytes
        for place, block_bytes in self._windows:
            size_bytes += self.short[place].blocks(clock, steps) * block_bytes
        return size_bytes

    def steps_with_room(self, clock: int, most: int) -> int:
        """How many of the next `most` steps the pool can serve. The first one is known to fit."""
        most_blocks = (most // self._block + 1) * self.decoding.count  # a bound that is quick
        if most_blocks * self.block_bytes <= self.free_bytes:
            return most
        if self.growth_bytes(clock, most) <= self.free_bytes:
            return most
        fits = 1
        while most - fits > 1:
            middle = (fits + most) // 2
            if self.growth_bytes(clock, middle) <= self.free_bytes:
                fits = middle
            else:
                most = middle
        return fits
