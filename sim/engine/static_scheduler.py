"""Batches that start together, as servers ran before continuous batching."""

from collections import deque
from functools import cached_property
from itertools import islice

from ..core.sequence import Sequence
from .scheduler import BY_SEQUENCES, Scheduler


class StaticScheduler(Scheduler):
    """The next batch is formed when the last request of the one before has ended."""

    @cached_property
    def _lobby(self) -> deque[Sequence]:
        return deque()

    def enqueue(self, sequence: Sequence) -> bool:
        self._join(self._lobby, sequence)
        return False

    def sequences(self) -> list[Sequence]:
        return [*super().sequences(), *self._lobby]

    def schedule(self, now_ps: int) -> int:
        if self._lobby and not (self.waiting or self._started or self.decoding or self.mover.open):
            self._release_finished(0)
            self._form_batch()
        steps = super().schedule(now_ps)
        self.blocked = self.blocked or BY_SEQUENCES * bool(self._lobby)
        return steps

    def _form_batch(self) -> None:
        """As many as fit together, and at least one."""
        kv_pool, first = self.kv_pool, self._lobby[0]
        seats, count = max(kv_pool.free_seats // first.width, 1), 1
        batch = list(islice(self._lobby, seats))
        too_many = len(batch) + 1
        while too_many - count > 1:
            middle = (count + too_many) // 2
            if self._size_bytes(batch[:middle]) <= kv_pool.free_bytes:
                count = middle
            else:
                too_many = middle
        self._shape(batch[:count])
        for _ in range(count):
            self.waiting.append(self._lobby.popleft())

    def _size_bytes(self, batch: list[Sequence]) -> int:
        return sum(self.kv_pool.held_bytes(sequence, sequence.length) for sequence in batch)

    def _shape(self, batch: list[Sequence]) -> None:
        """Each request keeps its own lengths."""


class PaddedScheduler(StaticScheduler):
    """Every request takes as long as its batch's longest prompt and longest answer."""

    @staticmethod
    def _longest(batch: list[Sequence]) -> Sequence:
        start, answer = max(s.start for s in batch), max(s.last - s.start for s in batch)
        tokens, first = max(s.tokens for s in batch), batch[0]
        request = max(batch, key=lambda sequence: sequence.request).request
        return Sequence(request, tokens, start, start + answer, first.width, 0)

    def _size_bytes(self, batch: list[Sequence]) -> int:
        longest, kv_pool = self._longest(batch), self.kv_pool
        return len(batch) * kv_pool.held_bytes(longest, longest.length)

    def _shape(self, batch: list[Sequence]) -> None:
        longest = self._longest(batch)
        for sequence in batch:
            sequence.tokens, sequence.last = longest.tokens, longest.last
            sequence.start = sequence.length = longest.start
