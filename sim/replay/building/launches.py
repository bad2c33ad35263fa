"""Tells the launches' own time from their waiting, and finds the GPU's usual delays."""

from collections import defaultdict

import numpy as np

from ....models.base.ops import Floats
from ....profilers.traces.gpu_trace import Flags, Ids, take
from ....profilers.traces.kinds import CallKind, Direction
from .evidence import (
    DELAYED_US,
    LATENCY_US,
    LONG_US,
    PROMPT_US,
    WAKING_US,
    greatest,
    median,
    tolerance_us,
)
from .queues import Queues

QUEUE_DEPTH = 1024  # launches that a CUDA stream holds before the next one blocks
_SHALLOWEST_QUEUE = 256  # fewer pending launches than this never fill one
_STAGED_BYTES = 2**16  # the driver takes a pageable upload up to this size without waiting
_STARVED_SHARE = 0.1  # of graphs' launch calls, from which gaps during them are put down to them
_LONGEST_GAP_US = 50.0  # a longer gap between queued kernels is a wait for something
# The gap before queued work where the trace does not show it, and the most that it usually is.
_GAPS_US = (
    (0.5, 12.0),  # within a graph
    (1.0, _LONGEST_GAP_US),  # beside a copy, which another engine makes
    (1.0, _LONGEST_GAP_US),  # beside a graph, or after a wait for another stream
    (1.0, 20.0),  # between kernels: 1 to 2 us in traces of NVIDIA's GPUs, and up to 12 in AMD's
)
_CORRELATED = 0.9  # gaps that follow the kernels' times this closely are not the GPU's own


class Launches:
    """Arrays with an entry for each call that queued GPU work, and the lags of that work.

    Every lag is one of six statistics of the trace: the latency of a launch and of a graph's
    launch, and the gap before queued work in each of four places.
    """

    def __init__(self, queues: Queues, crossings: tuple[Ids, Ids]) -> None:
        self._queues = queues
        calls = queues.trace.calls
        opening = np.flatnonzero(queues.opens_call)
        opening = opening[np.argsort(queues.start_us[opening], kind="stable")]
        self.call, index = np.unique(queues.call[opening], return_index=True)
        self.first = first = opening[index]  # the position of each call's first work
        self.start_us, self.end_us = calls.start_us[self.call], calls.end_us[self.call]
        self._kind, self._call_us = calls.kind[self.call], calls.duration_us[self.call]
        self._is_graph = self._kind == CallKind.GRAPH_LAUNCH
        self._usual_us = median(self._call_us[self._kind == CallKind.LAUNCH], PROMPT_US / 2)

        source, target = self._crossings = crossings
        # When all the GPU work that each position follows had ended.
        self.cleared_us = np.maximum(
            queues.free_us, greatest(len(queues), target, queues.end_us[source])
        )
        self._is_idle = self.cleared_us[first] <= self.start_us
        self._delay_us = queues.start_us[first] - self.end_us
        # The first work may have waited for work from before the trace, and so shows no latency.
        is_first = queues.start_us[first] <= queues.start_us.min(initial=np.inf)
        self._is_idle &= ~(is_first & (self._delay_us > LONG_US))
        self._is_in_graph = ~queues.opens_call & (queues.call >= 0)
        self._is_fed = self._find_fed()
        self.gaps_us, self.unexplained_us = self._find_gaps_us()

        self.is_blocking = self._find_blocking()
        self.latency_us = self._find_latencies_us()
        self.own_us = self._find_own_us()  # until the work is queued
        self.left_us = self.start_us + self.own_us  # when that was
        self.queue_edges = self._limit_queues()  # the awaited positions, and the launches

    def of(self, positions: Ids) -> Ids:
        """Return the launch of each position."""
        return np.searchsorted(self.call, self._queues.call[positions])

    def _find_fed(self) -> Flags:
        """Mark the work of graphs that their launch call hands over while the GPU runs them.

        That shows as gaps during the calls. Without those, a graph is there as a whole.
        """
        queues = self._queues
        is_fed: Flags = self._is_in_graph & (queues.start_us < queues.returned_us + PROMPT_US)
        gap_us = (queues.start_us - self.cleared_us)[is_fed]
        starved_us = gap_us[gap_us > DELAYED_US].sum()
        return is_fed & bool(starved_us > _STARVED_SHARE * self._call_us[self._is_graph].sum())

    def handovers(self) -> tuple[Ids, Floats, Floats]:
        """Return the positions that launch calls feed at an even pace, and the stretch of each."""
        queues = self._queues
        position = np.flatnonzero(self._is_in_graph & self._is_fed.any())
        position = position[np.lexsort((queues.start_us[position], queues.call[position]))]
        launch = self.of(position)
        # Feeding ends with the call, unless graphs' last work usually began before that.
        last_us = greatest(len(self.call), launch, queues.start_us[position]) - self.start_us
        is_shown = np.isfinite(last_us) & (self._call_us > 0)
        share = min(median(last_us[is_shown] / self._call_us[is_shown], 1), 1)
        feeding_us = np.maximum(self.start_us + share * self._call_us - self.left_us, 0)
        each_us = feeding_us[launch] / np.bincount(launch)[launch]
        ahead = np.arange(len(launch)) - np.searchsorted(launch, launch)
        start_us = self.left_us[launch] + ahead * each_us
        is_kept = each_us > 0
        return position[is_kept], start_us[is_kept], (start_us + each_us)[is_kept]

    def _find_blocking(self) -> Flags:
        """Mark the copies whose call returns only when they are done."""
        queues, trace = self._queues, self._queues.trace
        entry = queues.entry[self.first]
        is_upload = trace.direction[entry] == Direction.HOST_TO_DEVICE
        is_download = trace.direction[entry] == Direction.DEVICE_TO_HOST
        is_staged = is_upload & ~(trace.bytes[entry] > _STAGED_BYTES)
        must = (self._kind == CallKind.BLOCKING_COPY) | (trace.is_pageable[entry] & ~is_staged)
        slack_us = tolerance_us(self._call_us)
        did = (self._call_us > LONG_US) & (abs(queues.end_us[self.first] - self.end_us) < slack_us)
        could = (self._delay_us < slack_us) & (is_upload | is_download) & ~self._is_graph
        return np.asarray(could & (must | did))

    def _find_latencies_us(self) -> Floats:
        is_plain = ~self._is_graph & ~self.is_blocking & (self._call_us < LONG_US)
        plain_us = median(self._delay_us[self._is_idle & is_plain], LATENCY_US)
        plain_us = plain_us if plain_us <= LONG_US else LATENCY_US  # which is then no latency
        graph_us = median(self._delay_us[self._is_idle & self._is_graph], plain_us)
        return np.maximum(np.where(self._is_graph, min(graph_us, WAKING_US), plain_us), 0)

    def _find_own_us(self) -> Floats:
        """Return how long each call took to queue its work.

        That is all of it, but for a blocking copy, and for a call that stalled, as when it loads a
        module. The stall came before or after the work was queued, whichever is nearer the record.
        """
        queues = self._queues
        copy_us = self.is_blocking * (queues.duration_us[self.first] + self.latency_us)
        whole_us = np.maximum(self._call_us - copy_us, 0)
        began_us = queues.start_us[self.first] - self.start_us
        is_early = (whole_us > LONG_US) & (began_us < whole_us / 2)
        is_early |= self.is_blocking & (self.cleared_us[self.first] > self.start_us)
        own_us = np.where(is_early, np.minimum(whole_us, self._usual_us), whole_us)
        # A large graph starts while its launch is still handing over the rest.
        is_shown = self._is_graph & self._is_idle & (self._call_us > 0)
        share = np.clip(median(began_us[is_shown] / self._call_us[is_shown], 1), 0, 1)
        return np.where(self._is_graph, share * self._call_us, own_us)

    def _limit_queues(self) -> tuple[Ids, Ids]:
        """Make each launch wait for a place in its queue, and take that wait out of its time."""
        queues = self._queues
        pairs = [(np.zeros(0, np.int64),) * 2]
        for rows in queues.streams.values():
            opening = rows.start + np.flatnonzero(queues.opens_call[rows])
            launch, closing = self.of(opening), np.append(opening, rows.stop)[1:] - 1
            ended = np.searchsorted(queues.end_us[closing], self.end_us[launch])
            pending = np.arange(len(launch)) - ended
            depth, peak = QUEUE_DEPTH, int(pending.max(initial=0))
            is_plain = ~self._is_graph[launch] & ~self.is_blocking[launch]
            if peak >= _SHALLOWEST_QUEUE and len(full := launch[is_plain & (pending > 0.8 * peak)]):
                free_us = self._call_us[launch[is_plain & (pending <= 0.8 * peak)]]
                usual_us = median(free_us, self._usual_us)
                if self._call_us[full].mean() > 1.5 * usual_us:
                    depth = 0  # the trace shows the real one
                    self.own_us[full] = np.minimum(self.own_us[full], usual_us)
                    self.left_us[full] = self.end_us[full]
            depth = max(depth, peak + 1)
            pairs.append((closing[:-depth], launch[depth:]))
        pairs.append(self._blocked_graphs())
        source, target = map(np.concatenate, zip(*pairs, strict=True))
        return source, target

    def _blocked_graphs(self) -> tuple[Ids, Ids]:
        """Find the launches of graphs that were far slower than usual while the GPU was busy."""
        queues, graph = self._queues, np.flatnonzero(self._is_graph)
        sizes = np.bincount(queues.call + 1)[self.call[graph] + 1]
        usual_us = self._call_us[graph]
        for size in np.unique(sizes):
            usual_us[sizes == size] = usual_us[sizes == size].min()
        freed_us = self.end_us[graph] - usual_us
        source = np.full(len(graph), -1)
        for stream in np.unique(queues.stream[self.first[graph]]).tolist():
            own = queues.stream[self.first[graph]] == stream
            source[own] = queues.last_ended(stream, freed_us[own] + PROMPT_US)
        source = np.minimum(source, self.first[graph] - 1)
        waited_us = take(queues.end_us, source, -np.inf) - self.start_us[graph]
        is_blocked = (waited_us > np.maximum(LONG_US, 2 * usual_us)) & ~self._is_idle[graph]
        blocked = graph[is_blocked]
        self.own_us[blocked] = usual_us[is_blocked]
        self.left_us[blocked] = self.end_us[blocked]
        return source[is_blocked], blocked

    def copy_ends_us(self) -> Floats:
        """Return how far into each blocking call the copy and the work ahead of it reach."""
        start_us = np.maximum(self.left_us + self.latency_us, self.cleared_us[self.first])
        end_us: Floats = np.minimum(start_us + self._queues.duration_us[self.first], self.end_us)
        return end_us

    def explained_ends_us(self) -> Floats:
        """Return when each position would end, from the recorded launches and the dependencies."""
        queues, waits_for = self._queues, defaultdict(list)
        for source, target in np.transpose(self._crossings).tolist():
            waits_for[target].append(source)
        ends_us: Floats = queues.issued_us + queues.duration_us
        steps_us = (self.gaps_us + queues.duration_us).data
        ends, is_head = ends_us.data, queues.is_head
        for p in np.argsort(queues.start_us, kind="stable").data:
            for source in [p - 1] * (not is_head[p]) + waits_for.get(p, []):
                ends[p] = max(ends[p], ends[source] + steps_us[p])
        return ends_us

    def _find_gaps_us(self) -> tuple[Floats, float]:
        """Return the usual gap before each position, and the sum of longer gaps with no cause."""
        queues = self._queues
        gap_us = queues.start_us - self.cleared_us
        is_queued = self._is_in_graph | (queues.returned_us + PROMPT_US / 2 < self.cleared_us)
        is_queued &= np.isfinite(gap_us) & ~self._is_fed
        # Work that is late while another stream runs may have waited for room on the GPU.
        begun, ended = (np.sort(each) for each in (queues.start_us, queues.end_us))
        middle_us = (queues.start_us + self.cleared_us) / 2
        is_beside = np.searchsorted(begun, middle_us) > np.searchsorted(ended, middle_us)
        is_usual = is_queued & ~(is_beside & (gap_us > DELAYED_US))
        is_copy = ~queues.trace.is_kernel[queues.entry]
        is_joint = queues.trace.is_replayed[queues.entry]
        is_joint |= np.roll(is_joint, 1) | (self.cleared_us > queues.free_us)
        sort = np.select([self._is_in_graph, is_copy | np.roll(is_copy, 1), is_joint], range(3), 3)
        usual_us, most_us = np.transpose(_GAPS_US)
        ahead_us = np.roll(queues.duration_us, 1)
        for each, limit_us in enumerate(most_us):
            own = is_usual & (sort == each)
            if _is_dispatch(gap_us[own], ahead_us[own], limit_us):
                # A mean keeps the sum of the gaps, also where times are whole microseconds.
                mean_us = gap_us[own & (gap_us <= _LONGEST_GAP_US)].mean()
                usual_us[each] = np.clip(mean_us, 0, limit_us)
        return usual_us[sort], float(np.maximum(gap_us - most_us[sort], 0)[is_queued].sum())


def _is_dispatch(gaps_us: Floats, ahead_us: Floats, most_us: float) -> bool:
    """Tell whether gaps can be the time that a GPU takes to begin its next kernel.

    That is nearly always short, and does not grow with the time of the kernel ahead.
    """
    if not len(gaps_us) or np.quantile(gaps_us, 0.8, method="lower") > most_us:
        return False
    varies = np.ptp(gaps_us) > DELAYED_US and np.ptp(ahead_us) > DELAYED_US
    return not (varies and np.corrcoef(gaps_us, ahead_us)[0, 1] > _CORRELATED)
