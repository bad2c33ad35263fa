"""A rank's GPU work in the order in which each stream was given it, on the host's clock."""

import re

import numpy as np

from ....models.base.ops import Floats
from ....profilers.traces.gpu_trace import GpuTrace, Ids, take
from ....profilers.traces.kinds import CallKind, KernelKind
from .evidence import LATENCY_US, LONG_US, PROMPT_US, ROUNDING_US, begins_run, last_marked, runs

_BEFORE_TRACE_US = -1e18
_WINDOW = 32  # launches on an idle GPU that give one reading of its clock
_PLAIN_LAUNCH = re.compile(r"cu(da)?LaunchKernel(_ptsz)?")  # it takes no attribute for an overlap
# Of a stream's work, the most that may begin early, if more than so much of it also ends early.
_MOST_OVERLAPPING, _MOST_OVERTAKING = 0.4, 0.1


class Queues:
    """Arrays with a position for each entry of a trace, by stream and then by launch."""

    def __init__(self, trace: GpuTrace) -> None:
        self.trace = trace
        # Work whose launch is not recorded was queued right behind the work before it.
        by_start = np.lexsort((trace.start_us, trace.stream))
        known = last_marked(trace.launch[by_start] >= 0, trace.stream[by_start])
        issued_us = take(trace.launched_us[by_start], known, _BEFORE_TRACE_US)
        order = np.lexsort((issued_us, trace.stream[by_start]))
        self.entry = entry = by_start[order]
        self.issued_us = issued_us[order]
        self.stream, self.call = trace.stream[entry], trace.launch[entry]
        self.returned_us = take(trace.calls.end_us, self.call, -np.inf)  # when its launch did
        self.is_collective = trace.kind[entry] == KernelKind.COLLECTIVE
        self.streams = runs(self.stream)
        self.is_head = begins_run(self.stream)
        self.opens_call = begins_run(self.stream, self.call) & (self.call >= 0)

        self.duration_us = np.maximum(trace.duration_us[entry] - self._overlaps_us(), 0)
        end_us = self._running_max((trace.end_us - _clock_leads_us(trace))[entry])
        self.end_us = np.maximum(end_us, self._earliest_ends_us())
        self.start_us = self.end_us - self.duration_us
        self.free_us = self.before(self.end_us)  # when the stream had done all the work ahead

    def __len__(self) -> int:
        return len(self.entry)

    def before(self, times_us: Floats) -> Floats:
        """Return the time of the position before each, on its stream."""
        return np.where(self.is_head, -np.inf, np.roll(times_us, 1))

    def _running_max(self, times_us: Floats) -> Floats:
        parts = [np.maximum.accumulate(times_us[rows]) for rows in self.streams.values()]
        return np.concatenate([np.zeros(0), *parts])

    def _overlaps_us(self) -> Floats:
        """Return how long each kernel waited for the one ahead of it, having started too early.

        A programmatic dependent launch does that. A plain launch cannot, and nor can a stream keep
        finishing its work out of order. Such starts are wrong, and the durations stay whole.
        """
        trace, calls = self.trace, self.trace.calls
        start_us, duration_us = trace.start_us[self.entry], trace.duration_us[self.entry]
        overlap_us = np.maximum(
            self.before(self._running_max(start_us + duration_us)) - start_us, 0
        )
        is_early, is_ahead = overlap_us > ROUNDING_US, overlap_us > duration_us + ROUNDING_US
        is_plain = np.array([bool(_PLAIN_LAUNCH.fullmatch(name)) for name in calls.names], bool)
        is_wrong = is_early & take(is_plain[calls.name], self.call, False)
        is_wrong |= start_us <= self.before(self._running_max(start_us))
        for rows in self.streams.values():
            is_often = is_early[rows].mean() > _MOST_OVERLAPPING
            is_wrong[rows] |= is_often and is_ahead[rows].mean() > _MOST_OVERTAKING
        return np.where(is_wrong, 0, overlap_us)

    def _earliest_ends_us(self) -> Floats:
        """Return when each would end if it started as soon as it was issued and had its turn."""
        total_us: Floats = self.duration_us.cumsum()
        return self._running_max(self.issued_us - (total_us - self.duration_us)) + total_us

    def last_issued(self, stream: int, times_us: Floats) -> Ids:
        """Return the last position of a stream that was issued before each time, or -1."""
        return self._last(stream, self.issued_us, times_us)

    def last_ended(self, stream: int, times_us: Floats) -> Ids:
        """Return the last position of a stream that ended before each time, or -1."""
        return self._last(stream, self.end_us, times_us)

    def _last(self, stream: int, column_us: Floats, times_us: Floats) -> Ids:
        rows = self.streams[stream]
        count = np.searchsorted(column_us[rows], times_us)
        return np.where(count > 0, rows.start + count - 1, -1)


def _clock_leads_us(trace: GpuTrace) -> Floats:
    """Return how far the GPU's clock is ahead of the host's at each entry.

    Work that finds a GPU idle starts a few microseconds after its launch returns. Where a run of
    such work agrees on some other delay, that is the clocks' difference, which may drift.
    """
    leads_us = np.zeros(len(trace.start_us))
    call_us = take(trace.calls.duration_us, trace.launch, np.inf)
    order = np.lexsort((trace.start_us, trace.device))
    for rows in runs(trace.device[order]).values():
        own = order[rows]
        start_us = trace.start_us[own]
        since_us = np.nan_to_num(start_us - trace.launched_us[own], nan=np.inf)
        idle_us = start_us[1:] - np.maximum.accumulate(trace.end_us[own])[:-1]
        idle = 1 + np.flatnonzero((idle_us > PROMPT_US) & (call_us[own[1:]] < LONG_US))
        readings = []
        for window in np.array_split(idle, max(len(idle) // _WINDOW, 1)) if len(idle) > 1 else ():
            delays_us = since_us[window] - call_us[own[window]]
            low_us, middle_us = np.quantile(delays_us, (0.1, 0.5))
            least_us = since_us[window[0] : window[-1] + 1].min()
            if middle_us - low_us < PROMPT_US and middle_us < least_us + PROMPT_US:
                is_usual = abs(middle_us) < PROMPT_US / 2 and least_us >= 0
                lead_us = 0 if is_usual else middle_us - LATENCY_US
                readings.append((np.median(start_us[window]), lead_us))
        if readings:
            leads_us[own] = np.interp(start_us, *np.transpose(readings))
        else:  # at least, work neither starts before its launch nor outlasts a wait for it
            overrun_us = _overrun_us(trace) if len(own) == len(order) else 0
            leads_us[own] = min(since_us[np.append(idle, 0)].min(), overrun_us)
    return leads_us


def _overrun_us(trace: GpuTrace) -> float:
    """Return how long a GPU's work seems to go on after a call that waited for all of it."""
    calls, order = trace.calls, np.argsort(trace.launched_us)
    is_sync = calls.kind == CallKind.DEVICE_SYNC
    is_sync |= (calls.kind == CallKind.STREAM_SYNC) & (np.ptp(trace.stream) == 0)
    last = np.searchsorted(trace.launched_us[order], calls.start_us[is_sync]) - 1
    done_us = take(np.maximum.accumulate(trace.end_us[order]), last, -np.inf)
    return float((done_us - calls.end_us[is_sync]).max(initial=0))
