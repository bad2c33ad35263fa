"""The paged KV cache of one engine, and its sequence slots.

vLLM keeps a list of free blocks. Which block a sequence gets changes no timing, so this keeps only
a count of free bytes, and rounds every sequence up to whole blocks. It counts bytes because the
blocks of full-attention layers, those of sliding-window layers and recurrent state differ in size.
All bytes are those of one GPU.

The scheduler calls `allocate` to admit a sequence, and `free` when that finishes or is preempted.
In between, decoding takes a block now and then, which `DecodeBatch` counts for the whole batch.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...estimators.memory.kv_pool import KvPool
from ...models.serving.engine_config import EngineConfig
from ...models.traffic.workloads import Workload
from ..core.links import Fetch
from ..core.sequence import NO_ADAPTER, Sequence, sequence_maker
from .adapters import AdapterCache
from .eviction import BlockStore
from .prefix_cache import PrefixCache


@dataclass(eq=False)
class KVCacheManager:
    """Says how much room a sequence needs, and allocates and frees it.

    `free_bytes` includes the `evictable` blocks, which are cached but unused. Eviction is lazy.
    Free room only shrinks between two calls of `free`, so it is enough to evict down to the free
    room just before that grows, and just before the cache is searched.

    A prompt is admitted only if all of it fits, and is charged in full at once. A real engine
    allocates it chunk by chunk, so decodes may take the part that is still unwritten, and
    `free_bytes` is then negative.
    """

    pool: KvPool
    config: EngineConfig
    evictable: BlockStore
    prefixes: PrefixCache | None = None
    adapters: AdapterCache | None = None

    def __post_init__(self) -> None:
        config = self.config
        state = self.pool.state
        generation = config.mechanisms.generation
        unit = generation.tokens_per_step  # the tokens in one unit of a `Sequence`'s lengths
        self.free_bytes = self.pool.size_bytes
        self.free_slots = config.limits.max_num_seqs * config.parallel.attention_dp
        self._admissions = 0
        # Whether sequences can have anything in common.
        self._is_shared = bool(self.adapters or (self.prefixes and self.prefixes.can_hit))

        self.block_length = max(int(self.pool.block_tokens / unit), 1)
        self.full_block_bytes = math.ceil(state.full_bytes_per_token * self.block_length * unit)
        self.page_bytes = int(state.full_bytes_per_token * self.pool.block_tokens)
        self.state_bytes = int(state.fixed_bytes)
        # A knot is a length at which some layers' KV, or what a step reads of it, stops growing.
        self.knots = [math.ceil(knot / unit) for knot in config.knots]
        # For each size of sliding window: the index of its knot, and a block of its layers.
        self.windows = [
            (config.knots.index(window), math.ceil(token_bytes * self.block_length * unit))
            for window, token_bytes in state.windows
        ]
        self.block_bytes = self.full_block_bytes + sum(size for _, size in self.windows)

        # Some engines reserve room for the whole answer at admission, or for a whole context.
        self.reserves_output = config.engine.reserve_output and config.role != "prefill"
        reserves_context = config.mechanisms.cache.kv_allocation == "reserved"
        self.reserved_length = math.ceil(config.context / unit) * reserves_context
        # After this many steps a sequence keeps one of its samples. 0 means never.
        self.cut_after_steps = math.ceil((generation.cut_after_tokens or 0) / unit)
        self._is_plain = not (self.reserves_output or self.windows or self.adapters)

    def kv_bytes(self, sequence: Sequence, length: int, num_samples: int | None = None) -> int:
        """The size of a sequence's KV at a length. Its samples share the prompt's whole blocks."""
        block = self.block_length
        size_bytes = self.state_bytes + -(-length // block) * self.full_block_bytes
        for knot, block_bytes in self.windows:
            size_bytes += -(-min(length, self.knots[knot]) // block) * block_bytes
        if others := (num_samples or sequence.num_samples) - 1:
            prompt_bytes = sequence.prompt_length // block * self.full_block_bytes
            size_bytes += others * (size_bytes - prompt_bytes)
        return size_bytes

    def held_bytes(self, sequence: Sequence, length: int) -> int:
        """What a sequence is charged at a length if it shares nothing: its KV, any room that is
        reserved for it, and its adapter."""
        if self._is_plain and sequence.num_samples == 1:  # a shortcut for the commonest case
            return self.state_bytes + -(-length // self.block_length) * self.full_block_bytes
        if self.reserves_output:
            length = max(sequence.final_length + 1, self.reserved_length)
        if self.reserves_output and self.cut_after_steps and not self.reserved_length:
            # It peaks either with all its samples just before the cut, or with one at its end.
            cut = min(sequence.prompt_length + self.cut_after_steps + 1, length)
            size_bytes = max(self.kv_bytes(sequence, cut), self.kv_bytes(sequence, length, 1))
        else:
            size_bytes = self.kv_bytes(sequence, length)
        if self.adapters and sequence.adapter != NO_ADAPTER:
            size_bytes += self.adapters.kv_bytes
        return size_bytes

    def min_bytes_to_reach(self, sequence: Sequence, length: int) -> int:
        """The least room in which a sequence can grow to a length, cutting samples if it may."""
        if self.reserves_output or not self.config.mechanisms.generation.cut_when_full:
            return self.held_bytes(sequence, length)
        prompt_bytes = self.held_bytes(sequence, sequence.prompt_length)
        return max(prompt_bytes, self.kv_bytes(sequence, length, 1))

    def cannot_hold(self, workload: Workload, room_bytes: float) -> NDArray[np.bool_]:
        """For each request, whether it would not fit in this room even alone."""
        generation = self.config.mechanisms.generation

        def may_not_fit(total_tokens: int) -> bool:
            # The worst is all output, since samples share a prompt. Two more steps cover the
            # rounding of speculative lengths.
            length = math.ceil(total_tokens / generation.tokens_per_step) + 2
            worst = Sequence(0, 0, 0, 0, length, generation.samples, 0, (), NO_ADAPTER)
            return self.held_bytes(worst, length + 1) > room_bytes

        total_tokens = workload.total_tokens
        longest = int(total_tokens.max())
        if not may_not_fit(longest):
            return np.zeros(len(workload), bool)
        is_too_long = total_tokens >= bisect_left(range(longest), True, key=may_not_fit)
        new_sequence = sequence_maker(workload, generation)
        decodes = self.config.role != "prefill"
        for request in np.flatnonzero(is_too_long).tolist():
            sequence = new_sequence(request)
            length = sequence.final_length + 1 if decodes else sequence.prompt_length
            is_too_long[request] = self.min_bytes_to_reach(sequence, length) > room_bytes
        return is_too_long

    def bytes_to_admit(self, sequence: Sequence) -> int:
        """The free room that a waiting sequence would take. What others hold costs it nothing."""
        size_bytes = self.held_bytes(sequence, sequence.length)
        if sequence.prefix_blocks and self.prefixes:
            size_bytes -= self.prefixes.shared_bytes(sequence)
        if self.adapters and sequence.adapter in self.adapters.ref_counts:
            size_bytes -= self.adapters.kv_bytes
        return size_bytes

    def unwritten_bytes(self, sequence: Sequence, num_computed_tokens: int) -> int:
        """The room of a prompt's blocks that lie beyond this many of its tokens."""
        block = self.pool.block_tokens
        blocks = math.ceil(sequence.num_prefill_tokens / block) - math.ceil(
            num_computed_tokens / block
        )
        return blocks * self.page_bytes

    def allocate(self, sequence: Sequence, promised_bytes: int) -> list[Fetch] | None:
        """Gives a sequence its slots and its room, and looks its prompt up in the prefix cache.

        `promised_bytes` of the free room are not for it, since this step's decodes will take them.
        Returns what must be fetched before the sequence can run, or None if it does not fit.
        """
        size_bytes = self.bytes_to_admit(sequence)
        room_bytes = self.free_bytes - promised_bytes
        if size_bytes > room_bytes:
            return None
        self.free_bytes -= size_bytes
        self.free_slots -= sequence.num_samples
        sequence.admission_order = self._admissions
        self._admissions += 1
        fetches = []
        if self._is_shared or not sequence.is_new:  # or else the cache can hold nothing of it
            self.evictable.evict_to(room_bytes)
            if self.adapters and sequence.adapter != NO_ADAPTER:
                fetches += self.adapters.acquire(sequence.adapter)
            if self.prefixes:
                fetches += self.prefixes.acquire(sequence)
        return fetches

    def free(self, sequence: Sequence, is_finished: bool = False, promised_bytes: int = 0) -> None:
        """Frees a sequence's room, after this step's decodes have taken `promised_bytes`.

        Its blocks stay cached until they are evicted. The caller frees its slots, since a prefill
        replica does so earlier.
        """
        # Where nothing is shared, finished sequences' blocks only compete with preempted ones'.
        if self._is_shared or self.evictable.size_bytes or not is_finished:
            self.evictable.evict_to(self.free_bytes - promised_bytes)
            if self.prefixes:
                self.free_bytes -= self.prefixes.release(sequence, is_finished)
            if self.adapters and sequence.adapter != NO_ADAPTER:
                self.free_bytes -= self.adapters.release(sequence.adapter)
        self.free_bytes += self.held_bytes(sequence, sequence.length)

    def cut_samples(self, sequence: Sequence, length: int, num_samples: int) -> None:
        """Leaves a sequence of this length `num_samples`, and frees the others' slots and room."""
        self.evictable.evict_to(self.free_bytes)
        self.free_slots += sequence.num_samples - num_samples
        self.free_bytes += self.held_bytes(sequence, length)
        sequence.num_samples = num_samples
        self.free_bytes -= self.held_bytes(sequence, length)
