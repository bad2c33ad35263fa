"""Static batching, as servers ran before continuous batching: a whole batch starts together."""

from bisect import bisect_right
from collections import deque
from dataclasses import replace
from itertools import islice

from ..core.sequence import NO_ADAPTER, Sequence
from .scheduler import BY_SEQUENCE_SLOTS, Scheduler


class StaticScheduler(Scheduler):
    """Holds new sequences back, and forms a batch of them when the last batch has ended."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._held_back: deque[Sequence] = deque()

    def add(self, sequence: Sequence) -> bool:
        self._enqueue(self._held_back, sequence)
        return False

    def unfinished(self) -> list[Sequence]:
        return [*super().unfinished(), *self._held_back]

    def schedule(self) -> int:
        if self._held_back and not (
            self.waiting or self.prefilling or self.decoding.sequences or self.connector.fetching
        ):
            self._free_finished(0)
            self._form_batch()
        steps = super().schedule()
        if self._held_back and not self.blocked:
            self.blocked = BY_SEQUENCE_SLOTS
        return steps

    def _form_batch(self) -> None:
        """Moves as many sequences to `waiting` as fit together, and at least one."""
        slots = self.kv_cache.free_slots // self._held_back[0].num_samples
        candidates = list(islice(self._held_back, slots))
        count = 1 + bisect_right(
            range(2, len(candidates) + 1),
            self.kv_cache.free_bytes,
            key=lambda count: self._size_bytes(candidates[:count]),
        )
        self.waiting.extend(self._held_back.popleft() for _ in range(count))

    def _size_bytes(self, batch: list[Sequence]) -> int:
        return sum(self.kv_cache.held_bytes(sequence, sequence.length) for sequence in batch)


class PaddedScheduler(StaticScheduler):
    """Pads every sequence to the longest prompt and the longest answer of its batch."""

    def _form_batch(self) -> None:
        super()._form_batch()
        padded = _padded(list(self.waiting))
        for sequence in self.waiting:
            sequence.num_prefill_tokens = padded.num_prefill_tokens
            sequence.prompt_length = sequence.length = padded.length
            sequence.final_length = padded.final_length

    def _size_bytes(self, batch: list[Sequence]) -> int:
        """The sequences are equal once padded, except that only some may have an adapter."""
        size_bytes = len(batch) * super()._size_bytes([_padded(batch)])
        if adapters := self.kv_cache.adapters:
            size_bytes += adapters.kv_bytes * sum(each.adapter != NO_ADAPTER for each in batch)
        return size_bytes


def _padded(batch: list[Sequence]) -> Sequence:
    """A stand-in for each sequence of a batch, once it is padded. It has no adapter."""
    longest = max(batch, key=lambda each: each.num_prefill_tokens)
    decode_steps = max(each.final_length - each.length for each in batch)
    return replace(longest, final_length=longest.length + decode_steps, adapter=NO_ADAPTER)
