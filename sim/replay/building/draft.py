"""A graph while it is being built, and how it is put in an order that cannot deadlock."""

from array import array
from heapq import heappop, heappush
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ....models.base.ops import Floats
from ....profilers.traces.gpu_trace import GpuTrace, Ids, Numbering
from ..graph import EdgeKind, Edges, Lane, NodeKind, TraceGraph


class _Table:
    """Columns that grow by whole arrays. Each is given as its value by default, in its type."""

    def __init__(self, **defaults: np.generic) -> None:
        self._defaults = defaults
        self._parts = {name: [np.zeros(0, value.dtype)] for name, value in defaults.items()}
        self._count = 0

    def add(self, **given: ArrayLike) -> Ids:
        """Add rows, and return their indices. A single value stands for all of them."""
        count = np.broadcast(*given.values()).size
        for name, default in self._defaults.items():
            self._parts[name].append(np.full(count, given.get(name, default), default.dtype))
        self._count += count
        return np.arange(self._count - count, self._count)

    def __getitem__(self, name: str) -> NDArray[Any]:
        """Return a column, which may be changed in place."""
        if len(parts := self._parts[name]) > 1:
            parts[:] = [np.concatenate(parts)]
        return parts[0]


class Draft:
    """The nodes and edges of all ranks, in any order."""

    def __init__(self) -> None:
        ids = dict.fromkeys(("lane", "name", "entry", "call", "operator"), np.int32(-1))
        # A node's `at_us` is the host's time that gives it a step and a phase.
        times = dict.fromkeys(("duration_us", "at_us"), np.float64(0))
        self.nodes = _Table(kind=np.int8(NodeKind.WAIT), **ids, **times)
        self.edges = _Table(
            source=np.int32(0), target=np.int32(0), lag_us=np.float64(0), kind=np.int8(0)
        )
        self.names = Numbering()
        self.lanes = Numbering()
        self.assumptions: list[str] = []

    def link(self, source: Ids, target: Ids, kind: ArrayLike, lag_us: ArrayLike = 0.0) -> None:
        """Add edges."""
        self.edges.add(source=source, target=target, kind=kind, lag_us=lag_us)

    def named(self, names: list[str]) -> Ids:
        """Return the index of each name."""
        return np.array([self.names[name] for name in names], np.int64)

    def finish(self, traces: tuple[GpuTrace, ...]) -> TraceGraph:
        """Return the graph, with its nodes in an order in which they can run."""
        lanes: tuple[Lane, ...] = tuple(self.lanes)
        nodes, edges = self.nodes, Edges(*(self.edges[name] for name in Edges.__annotations__))
        order = _runnable_order(edges, nodes["lane"], nodes["at_us"], lanes)
        place = np.empty(len(order), np.int32)
        place[order] = np.arange(len(order))
        edges = Edges(place[edges.source], place[edges.target], edges.lag_us, edges.kind)
        is_kept = edges.source < edges.target
        if not is_kept.all():
            self.assumptions.append(
                f"Of the inferred dependencies, {np.sum(~is_kept):,} contradict the others and "
                "are left out."
            )
        columns = {
            name: nodes[name][order]
            for name in ("kind", "lane", "name", "duration_us", "entry", "call", "operator")
        }
        rank = np.array([lane.rank for lane in lanes], np.int32)[columns["lane"]]
        at_us = nodes["at_us"][order]
        step, phase = np.zeros((2, len(order)), np.int32)
        for index, trace in enumerate(traces):
            own = rank == index
            step[own], phase[own] = trace.step_at(at_us[own]), trace.phase_at(at_us[own])
        return TraceGraph(
            traces,
            lanes,
            list(self.names),
            rank=rank,
            step=step,
            phase=phase,
            edges=edges.where(is_kept),
            assumptions=tuple(dict.fromkeys(self.assumptions)),
            **columns,
        )


def _runnable_order(edges: Edges, lane: Ids, at_us: Floats, lanes: tuple[Lane, ...]) -> Ids:
    """Sort the nodes so that edges lead forward, and else by time, with Kahn's algorithm.

    Where inferred edges form a cycle, the next node of some lane goes ahead without its other
    sources. The order within a lane always holds, and so does a launch before its work.
    """
    by_source = np.argsort(edges.source, kind="stable")
    first_edge = np.searchsorted(edges.source[by_source], np.arange(len(lane) + 1)).data
    is_in_lane = np.isin(edges.kind, (EdgeKind.THREAD, EdgeKind.STREAM))
    targets, in_lane, lane_of = edges.target[by_source].data, is_in_lane[by_source].data, lane.data
    incoming = np.bincount(edges.target, minlength=len(lane))
    is_meeting = np.bincount(edges.target[edges.kind == EdgeKind.RANK], minlength=len(lane)) > 0
    by_time = np.argsort(at_us, kind="stable")
    node_at, turn_of, awaited = by_time.data, np.argsort(by_time).data, incoming.data
    ready = np.flatnonzero(incoming[by_time] == 0).tolist()  # a heap of turns
    heads: dict[int, int] = {}  # the node at which each lane last had to wait
    order = array("q")

    def reluctance(node: int) -> tuple[bool, bool, float]:
        return not is_meeting[node], lanes[lane_of[node]].is_stream, at_us[node]

    while len(order) < len(lane):
        if not ready:
            node = min((head for head in heads.values() if awaited[head] > 0), key=reluctance)
            ready, awaited[node] = [turn_of[node]], 0
        order.append(node := node_at[heappop(ready)])
        for edge in range(first_edge[node], first_edge[node + 1]):
            target = targets[edge]
            awaited[target] = left = awaited[target] - 1
            if not left:
                heappush(ready, turn_of[target])
            elif in_lane[edge]:
                heads[lane_of[target]] = target
    return np.array(order, np.int64)
