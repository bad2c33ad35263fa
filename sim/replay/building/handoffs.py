"""Finds where one thread waited for another, such as autograd's or one that runs collectives."""

import numpy as np

from ....profilers.traces.gpu_trace import Flags, Ids, take
from ..graph import EdgeKind, NodeKind
from .draft import Draft
from .evidence import LONG_US, WAKING_US, greatest
from .threads import Pauses, Threads


class Handoffs:
    """Adds the collectives that run on a rank's threads, and the waits between those threads."""

    def __init__(self, draft: Draft, threads: Threads, pauses: Pauses) -> None:
        self._draft, self._threads, self._pauses = draft, threads, pauses
        collectives, operators = threads.trace.collectives, threads.trace.operators
        self.rows = np.flatnonzero(collectives.operator >= 0)  # of the trace's collectives
        self._span, self._issuer = collectives.operator[self.rows], collectives.issuer[self.rows]
        self._thread = operators.thread[self._span]
        self.start_us, self.end_us = operators.start_us[self._span], operators.end_us[self._span]
        # A backend's own threads only run collectives. A send or a receive runs on its caller's.
        self.workers = np.setdiff1d(self._thread, operators.thread[self._issuer[self._issuer >= 0]])
        if len(self.workers) == len(threads.moments_us):
            self.workers = self.workers[:0]
        self._on_worker = np.isin(self._thread, self.workers)
        self.nodes = self._add_collectives()
        self.is_taken = self._add_waits()  # the pauses that these explain

    def _add_collectives(self) -> Ids:
        threads, operators = self._threads, self._threads.trace.operators
        free_us = self.start_us.copy()  # when each one's thread had done what came before
        for thread in np.unique(self._thread).tolist():
            own, moments_us = self._thread == thread, threads.moments_us[thread]
            edge_us = np.where(self._on_worker, self.start_us, self.end_us)[own]
            free_us[own] = take(
                moments_us, np.searchsorted(moments_us, edge_us) - 1, threads.begin_us
            )
        # The caller of an asynchronous transfer goes on, and spends only the last stretch on it.
        self.start_us = np.where(self._on_worker, self.start_us, np.maximum(self.start_us, free_us))
        # One that it waits for at once began with its call, which may have sent all of it already.
        is_at_once = ~self._on_worker & (free_us <= take(operators.end_us, self._issuer, -np.inf))
        self.start_us[is_at_once] = operators.start_us[self._issuer[is_at_once]]
        asked = np.flatnonzero(self._on_worker & (self._issuer >= 0))
        asked_us = operators.start_us[self._issuer[asked]]
        until_us = np.maximum(asked_us, free_us[asked])
        waits = threads.add(NodeKind.WAIT, self._thread[asked], free_us[asked], until_us, "wait")
        asking = threads.cut(operators.thread[self._issuer[asked]], asked_us)
        self._draft.link(asking, waits, EdgeKind.HANDOFF)
        names = self._draft.named([each.name for each in operators.signatures])
        return threads.add(
            NodeKind.COLLECTIVE,
            self._thread,
            self.start_us,
            self.end_us,
            names[operators.signature[self._span]],
            operator=self._span,
        )

    def _add_waits(self) -> Flags:
        threads, pauses = self._threads, self._pauses
        others = [thread for thread in threads.moments_us if thread not in self.workers]
        if not others:
            return np.zeros(len(pauses.thread), bool)
        main = self._main_thread(others)
        is_open = ~np.isin(pauses.thread, self.workers)
        for row in np.flatnonzero(~self._on_worker).tolist():  # its own transfer fills the pause
            is_open[self._pause_at(self._thread[row], self.end_us[row])] = False
        found = [self._behind_thread(other, other == main, is_open) for other in others]
        found += [self._behind_worker(worker, is_open) for worker in self.workers.tolist()]
        index, source, times_us = map(np.concatenate, zip(*found, strict=True))
        until_us = greatest(len(pauses.thread), index, times_us)
        is_taken = np.asarray(until_us > pauses.start_us)
        thread, start_us, end_us, _ = pauses._replace(end_us=until_us).where(is_taken)
        operator = threads.operator_at(thread, (start_us + end_us) / 2)
        waits = threads.add(NodeKind.WAIT, thread, start_us, end_us, "wait", operator=operator)
        is_used = is_taken[index]
        target = waits[is_taken.cumsum()[index[is_used]] - 1]
        self._draft.link(source[is_used], target, EdgeKind.HANDOFF)
        self._await_results(main)
        return is_taken

    def _pause_at(self, thread: int, end_us: float) -> slice:
        """Return the pause of a thread that ends at this time, if there is one."""
        first, last = np.searchsorted(self._pauses.thread, (thread, thread + 1))
        ends_us = self._pauses.end_us[first:last]
        return slice(*(first + ends_us.searchsorted(end_us, side) for side in ("left", "right")))

    def _main_thread(self, candidates: list[int]) -> int:
        """Return the thread that is at work for longest, of those that do a fair share."""
        moments_us = self._threads.moments_us
        most = max(len(moments_us[thread]) for thread in candidates)
        busy = (thread for thread in candidates if len(moments_us[thread]) >= most / 20)
        return max(busy, key=lambda thread: np.ptp(moments_us[thread]))

    def _behind_thread(self, other: int, is_main: bool, is_open: Flags) -> tuple[np.ndarray, ...]:
        """Return the pauses that waited for a thread, the nodes that ended them, and when.

        Every other thread gets its work from the main one. Otherwise the thread must have stopped,
        and either have filled most of the pause or have stopped just before its end.
        """
        pauses, moments_us = self._pauses, self._threads.moments_us[other]
        first, stop = np.searchsorted(moments_us, (pauses.start_us, pauses.end_us))
        index = np.flatnonzero(is_open & (pauses.thread != other) & (stop > first))
        last_us, length_us = moments_us[stop[index] - 1], (pauses.end_us - pauses.start_us)[index]
        has_stopped = np.append(moments_us, np.inf)[stop[index]] - last_us > LONG_US
        is_prompt = pauses.end_us[index] - last_us < length_us / 5
        has_filled = last_us - moments_us[first[index]] > length_us / 3
        is_wait = is_main | (has_stopped & (is_prompt | has_filled))
        index, last_us = index[is_wait], last_us[is_wait]
        return index, self._threads.cut(np.full(len(index), other), last_us), last_us

    def _behind_worker(self, worker: int, is_open: Flags) -> tuple[np.ndarray, ...]:
        """Return the pauses that a worker's collectives precede, the last of those, and its end.

        The end is minus infinity if the pause went on for too long after it to be a wait for it.
        """
        pauses, own = self._pauses, np.flatnonzero(self._thread == worker)
        own = own[np.argsort(self.end_us[own], kind="stable")]
        # A worker wakes its caller first, and only then records that it is done.
        late_us = np.minimum((pauses.end_us - pauses.start_us) / 10, WAKING_US)
        row = take(own, np.searchsorted(self.end_us[own], pauses.end_us + late_us) - 1)
        index = np.flatnonzero(is_open & (take(self.start_us, row, np.inf) < pauses.end_us))
        row, start_us, end_us = row[index], pauses.start_us[index], pauses.end_us[index]
        done_us = np.minimum(self.end_us[row], end_us)
        is_cause = end_us - done_us < np.maximum(done_us - start_us, WAKING_US)
        return index, self.nodes[row], np.where(is_cause, done_us, -np.inf)

    def _await_results(self, main: int) -> None:
        """Have the next phase wait for a collective that was hidden, in case it no longer is."""
        starts_us = np.array([span.start_us for span in self._threads.trace.phases])
        rows = np.flatnonzero(self._on_worker)
        phase = np.searchsorted(starts_us, self.end_us[rows])
        rows, phase = rows[phase < len(starts_us)], phase[phase < len(starts_us)]
        used, index = np.unique(phase, return_inverse=True)
        thread, times_us = np.full(len(used), main), starts_us[used]
        waits = self._threads.add(NodeKind.WAIT, thread, times_us, times_us, "wait")
        self._draft.link(self.nodes[rows], waits[index], EdgeKind.HANDOFF)
