"""Admission as SGLang does it: only if the KV cache will still fit at its coming peak."""

from bisect import bisect_left, insort
from typing import NamedTuple

from ..core.links import Fetch
from ..core.sequence import Sequence
from .scheduler import Scheduler


class _Forecast(NamedTuple):
    """The room that one sequence will take, as a straight line over the decode clock."""

    end: int  # the clock by which it has finished; forecasts sort by this
    request_id: int
    start: int  # the clock at its admission
    start_bytes: int
    bytes_per_step: int


class _Projection:
    """The forecasts of all the admitted sequences."""

    def __init__(self) -> None:
        self._by_request: dict[int, _Forecast] = {}
        self._by_end: list[_Forecast] = []
        self._bytes_per_step = 0
        self._growth_bytes = 0  # if each grew from a clock of 0 to its end

    def add(self, forecast: _Forecast) -> None:
        self._by_request[forecast.request_id] = forecast
        insort(self._by_end, forecast)
        self._bytes_per_step += forecast.bytes_per_step
        self._growth_bytes += forecast.bytes_per_step * forecast.end

    def remove(self, sequence: Sequence) -> _Forecast:
        forecast = self._by_request.pop(sequence.request_id)
        del self._by_end[bisect_left(self._by_end, forecast)]
        self._bytes_per_step -= forecast.bytes_per_step
        self._growth_bytes -= forecast.bytes_per_step * forecast.end
        return forecast

    def fits(self, room_bytes: int, clock: int) -> bool:
        """Whether the growth never exceeds this free room, with what finishing sequences add to it.

        Use rises until a sequence ends, so it is enough to look just before each end.
        """
        if len(self._by_end) == 1:  # a request that cannot fit alone was rejected on arrival
            return True
        all_bytes_per_step = self._bytes_per_step
        growth_bytes = self._growth_bytes - all_bytes_per_step * clock
        for end, _, start, start_bytes, bytes_per_step in self._by_end:
            if growth_bytes <= room_bytes:  # the rest fit even if none of them frees anything
                break
            if (end - clock) * all_bytes_per_step > room_bytes:
                return False
            room_bytes += start_bytes + bytes_per_step * (clock - start)
            growth_bytes -= bytes_per_step * (end - clock)
            all_bytes_per_step -= bytes_per_step
        return True


class ProjectingScheduler(Scheduler):
    """Runs every answer to its end on paper before it admits one, and so seldom has to preempt.

    SGLang does this for requests of a known length, such as a benchmark's. Once it has refused a
    sequence, it tries that one again only when another has left.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._projection = _Projection()
        self._refused: Sequence | None = None

    def _allocate(self, sequence: Sequence) -> list[Fetch] | None:
        if sequence is self._refused:
            return None
        kv_cache = self.kv_cache
        clock = self.decoding.clock
        steps = sequence.final_length + 1 - sequence.length
        end_bytes = kv_cache.min_bytes_to_reach(sequence, sequence.final_length + 1)
        growth_bytes = max(end_bytes - kv_cache.held_bytes(sequence, sequence.length), 0)
        start_bytes = kv_cache.bytes_to_admit(sequence)
        bytes_per_step = -(-growth_bytes // steps)
        self._projection.add(
            _Forecast(clock + steps, sequence.request_id, clock, start_bytes, bytes_per_step)
        )
        fits = self._projection.fits(kv_cache.free_bytes - start_bytes, clock)
        fetches = super()._allocate(sequence) if fits else None
        if fetches is None:
            self._projection.remove(sequence)
            self._refused = sequence
        return fetches

    def _resume(self, sequence: Sequence) -> None:
        """The others decoded while this one waited for its transfers, so its forecast shifts."""
        clock = self.decoding.clock
        forecast = self._projection.remove(sequence)
        end = forecast.end + clock - forecast.start
        self._projection.add(forecast._replace(start=clock, end=end))
        super()._resume(sequence)

    def _free(self, sequence: Sequence, is_finished: bool, promised_bytes: int) -> None:
        super()._free(sequence, is_finished, promised_bytes)
        self._projection.remove(sequence)
        self._refused = None
