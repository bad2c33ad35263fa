"""Lays out a rank's threads: what each did and when it paused, with host time in between."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ....models.base.ops import Floats
from ....profilers.traces.gpu_trace import Flags, GpuTrace, Ids, take
from ....profilers.traces.kinds import CallKind
from ..graph import EdgeKind, Lane, NodeKind
from .draft import Draft
from .evidence import LONG_US, begins_run, runs


class Pauses(NamedTuple):
    """Long stretches in which a thread began and ended nothing, and was in no call or kernel."""

    thread: Ids
    start_us: Floats
    end_us: Floats
    queries: Ids  # how often it asked whether an event was done

    def where(self, chosen: Flags) -> "Pauses":
        """Return the chosen ones."""
        return Pauses._make(column[chosen] for column in self)


class Threads:
    """Gathers the nodes of a rank's threads, and then fills the time between them."""

    def __init__(self, draft: Draft, rank: int, trace: GpuTrace, begin_us: float) -> None:
        self._draft, self.trace, self.begin_us = draft, trace, begin_us
        calls, operators = trace.calls, trace.operators
        own = calls.kind != CallKind.EVENT_QUERY
        thread = np.tile(np.append(operators.thread, calls.thread[own]), 2)
        times_us = np.concatenate(
            (operators.start_us, calls.start_us[own], operators.end_us, calls.end_us[own])
        )
        order = np.lexsort((times_us, thread))
        # The times at which each thread began or ended anything.
        self.moments_us = {t: times_us[order[rows]] for t, rows in runs(thread[order]).items()}
        self._lane = np.full(max(self.moments_us, default=0) + 1, -1)
        for number in self.moments_us:
            self._lane[number] = draft.lanes[Lane(rank, -1, number)]
        self._parts: list[tuple[Ids, Floats, Floats]] = []
        self._roots = self.add(
            NodeKind.WAIT, np.array(list(self.moments_us), np.int64), begin_us, begin_us, "start"
        )

    def add(
        self,
        kind: NodeKind,
        thread: Ids,
        start_us: ArrayLike,
        end_us: ArrayLike,
        name: str | Ids,
        **columns: ArrayLike,
    ) -> Ids:
        """Add nodes that stand for these stretches of threads' time, and return them.

        Unless `duration_us` says otherwise, a wait keeps none of its time and the rest keep all.
        """
        starts_us, ends_us = (np.full(len(thread), each, float) for each in (start_us, end_us))
        defaults = {"duration_us": (ends_us - starts_us) * (kind != NodeKind.WAIT)}
        nodes = self._draft.nodes.add(
            kind=kind,
            lane=self._lane[thread],
            name=self._draft.names[name] if isinstance(name, str) else name,
            at_us=starts_us,
            **defaults | columns,
        )
        self._parts.append((nodes, starts_us, ends_us))
        return nodes

    def cut(self, thread: Ids, times_us: ArrayLike) -> Ids:
        """Divide threads' host time at these moments, and return nodes that are reached then."""
        return self.add(NodeKind.HOST, thread, times_us, times_us, "host")

    def pauses(self, busy: Ids) -> Pauses:
        """Return the pauses outside calls and the `busy` operators, by thread and time."""
        calls, operators = self.trace.calls, self.trace.operators
        is_query = calls.kind == CallKind.EVENT_QUERY
        parts = [(np.zeros(0, np.int64), np.zeros(0), np.zeros(0), np.zeros(0, np.int64))]
        for thread, moments_us in self.moments_us.items():
            starts_us = np.append(self.begin_us, moments_us[:-1])
            is_long = moments_us - starts_us > LONG_US
            start_us, end_us = starts_us[is_long], moments_us[is_long]
            middle_us = (start_us + end_us) / 2
            is_own, own = calls.thread == thread, busy[operators.thread[busy] == thread]
            begun, ended = (
                np.searchsorted(np.sort(np.append(a[is_own & ~is_query], b[own])), middle_us)
                for a, b in ((calls.start_us, operators.start_us), (calls.end_us, operators.end_us))
            )
            asked = np.searchsorted(calls.start_us[is_own & is_query], (start_us, end_us))
            columns = (np.full(len(end_us), thread), start_us, end_us, asked[1] - asked[0])
            parts.append(Pauses(*columns).where(begun == ended))
        return Pauses._make(map(np.concatenate, zip(*parts, strict=True)))

    def finish(self) -> Ids:
        """Fill each thread with host time, and put it in order. Return the first node of each."""
        bounds_us = np.unique([(span.start_us, span.end_us) for span in self.trace.phases])
        for thread, moments_us in self.moments_us.items():
            within_us = bounds_us[(bounds_us > moments_us[0]) & (bounds_us < moments_us[-1])]
            self.cut(np.full(len(within_us) + 1, thread), np.append(within_us, moments_us[-1]))
        draft, table = self._draft, self._draft.nodes
        nodes, start_us, end_us = map(np.concatenate, zip(*self._parts, strict=True))
        order = np.lexsort((end_us, start_us, table["lane"][nodes]))
        nodes, start_us, end_us = nodes[order], start_us[order], end_us[order]
        lane = table["lane"][nodes]
        reached_us = np.full(len(nodes), self.begin_us)  # by the nodes before each
        for rows in runs(lane).values():
            reached_us[rows][1:] = np.maximum.accumulate(end_us[rows])[:-1]
        # Where calls nest, the time counts once.
        room_us = np.maximum(end_us - np.maximum(start_us, reached_us), 0)
        table["duration_us"][nodes] = np.minimum(table["duration_us"][nodes], room_us)

        gap = np.flatnonzero(start_us > reached_us)
        host = table.add(
            kind=NodeKind.HOST,
            lane=lane[gap],
            name=draft.names["host"],
            duration_us=(start_us - reached_us)[gap],
            at_us=(start_us + reached_us)[gap] / 2,
            operator=table["operator"][nodes[gap]],
        )
        nodes = np.insert(nodes, gap, host)
        follows = np.flatnonzero(~begins_run(table["lane"][nodes]))
        draft.link(nodes[follows - 1], nodes[follows], EdgeKind.THREAD)
        return self._roots

    def operator_at(self, thread: Ids, times_us: Floats) -> Ids:
        """Return the innermost operator that each thread was in at each time, or -1."""
        operators = self.trace.operators
        # Complex numbers sort by their real part first, as operators do by their thread.
        found = np.searchsorted(operators.thread + 1j * operators.start_us, thread + 1j * times_us)
        found = np.where(take(operators.thread, found - 1) == thread, found - 1, -1)
        while (is_over := take(operators.end_us, found, np.inf) < times_us).any():
            found[is_over] = operators.parent[found[is_over]]
        return found
