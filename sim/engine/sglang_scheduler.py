"""Admission as SGLang does it: only if the cache will still fit at its coming peak."""

from bisect import bisect_left, insort
from typing import Any, NamedTuple

from ..core.sequence import Sequence
from .prefixes import Fetch
from .scheduler import Scheduler


class _Course(NamedTuple):
    """The room that one request takes, as a straight line over its engine's decode clock."""

    end: int  # the tick by which it has left
    request: int
    start: int
    start_bytes: int  # less what others already held of it
    bytes_per_step: int


class _Projection:
    """The courses of all admitted requests."""

    def __init__(self) -> None:
        self._by_request: dict[int, _Course] = {}
        self._by_end: list[_Course] = []
        self._bytes_per_step = 0
        self._growth_bytes = 0  # from tick 0 to the end of each

    def add(self, course: _Course) -> None:
        self._by_request[course.request] = course
        insort(self._by_end, course)
        self._bytes_per_step += course.bytes_per_step
        self._growth_bytes += course.bytes_per_step * course.end

    def remove(self, request: int) -> _Course:
        course = self._by_request.pop(request)
        del self._by_end[bisect_left(self._by_end, course)]
        self._bytes_per_step -= course.bytes_per_step
        self._growth_bytes -= course.bytes_per_step * course.end
        return course

    def fits(self, room_bytes: int, clock: int) -> bool:
        """The cache grows until a request ends, so it is enough to look just before each end."""
        if len(self._by_end) == 1:  # one that cannot fit alone was rejected on arrival
            return True
        all_bytes_per_step = self._bytes_per_step
        growth_bytes = self._growth_bytes - all_bytes_per_step * clock
        for end, _, start, start_bytes, bytes_per_step in self._by_end:
            if growth_bytes <= room_bytes:
                break
            if (end - clock) * all_bytes_per_step > room_bytes:
                return False
            room_bytes += start_bytes + bytes_per_step * (clock - start)
            growth_bytes -= bytes_per_step * (end - clock)
            all_bytes_per_step -= bytes_per_step
        return True


class ProjectingScheduler(Scheduler):
    """Runs every answer to its end on paper, so that it seldom has to preempt.

    SGLang does so for requests of a known length, such as a benchmark's. Once it has refused a
    request, it tries again only when another has left.
    """

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._projection = _Projection()
        self._refused: Sequence | None = None

    def _admit(self, sequence: Sequence) -> list[Fetch] | None:
        if sequence is self._refused:
            return None
        course = self._course(sequence)
        self._projection.add(course)
        fits = self._projection.fits(self.kv_pool.free_bytes - course.start_bytes, self.clock)
        fetches = super()._admit(sequence) if fits else None
        if fetches is None:
            self._projection.remove(sequence.request)
            self._refused = sequence
        return fetches

    def _course(self, sequence: Sequence) -> _Course:
        kv_pool, steps = self.kv_pool, sequence.last + 1 - sequence.length
        size_bytes = kv_pool.held_bytes(sequence, sequence.length)
        growth_bytes = max(kv_pool.needed_bytes(sequence, sequence.last + 1) - size_bytes, 0)
        if kv_pool.shared:
            size_bytes -= kv_pool.shared.in_use_bytes(sequence.request)
        bytes_per_step = -(-growth_bytes // steps)
        return _Course(self.clock + steps, sequence.request, self.clock, size_bytes, bytes_per_step)

    def _take_in(self, now_ps: int) -> None:
        """Others have decoded while these were fetched, so their courses start later."""
        for sequence in self.mover.arrived:
            course = self._projection.remove(sequence.request)
            end = course.end + self.clock - course.start
            self._projection.add(course._replace(start=self.clock, end=end))
        super()._take_in(now_ps)

    def _release(self, sequence: Sequence, is_answered: bool, growth_bytes: int) -> None:
        super()._release(sequence, is_answered, growth_bytes)
        self._projection.remove(sequence.request)
        self._refused = None
