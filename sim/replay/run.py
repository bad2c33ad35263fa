"""Runs a `TraceGraph`, on SimPy or in one pass. Both count picoseconds, and agree exactly."""

from array import array
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from ...models.base.ops import Floats
from ...profilers.traces.gpu_trace import Flags
from .graph import ARRIVAL, Indices, TraceGraph

_PS_PER_US = 1e6
_Whole = NDArray[np.int64]


@dataclass(frozen=True)
class Schedule:
    """When each node of a graph ran, counted from the start of the replay."""

    graph: TraceGraph
    start_us: Floats
    end_us: Floats
    released_by: Indices  # the predecessor that it waited for longest, or -1 if it has none
    released_over: Indices  # the index of that edge, or -1

    @cached_property
    def _work(self) -> Flags:
        """The work that spans are measured on, which is the GPUs' if there is any."""
        graph = self.graph
        # A recorded collective begins when its rank arrives, and so does a span.
        is_arrival = np.array([name == ARRIVAL for name in graph.names], bool)[graph.name]
        is_work: Flags = graph.is_work | is_arrival
        on_gpu = is_work & graph.is_on_gpu
        return on_gpu if on_gpu.any() else is_work

    @cached_property
    def rank_spans_us(self) -> list[float]:
        """For each rank, the time from the start of its first work to the end of its last."""
        chosen = (self._work & (self.graph.rank == rank) for rank in range(len(self.graph.traces)))
        return [
            float(self.end_us[own].max() - self.start_us[own].min()) if own.any() else 0.0
            for own in chosen
        ]

    @property
    def span_us(self) -> float:
        """The time from the first kernel, copy or collective to the last, on the longest rank."""
        return max(self.rank_spans_us)

    @property
    def wall_us(self) -> float:
        """The whole time, with the host's before the first work and after the last."""
        return float(self.end_us.max(initial=0))

    @cached_property
    def critical_path(self) -> Indices:
        """The chain of nodes, each released by the one before, that ends with the last work.

        It goes back to the start of the replay, and so may begin before the span does.
        """
        rank = np.argmax(self.rank_spans_us)
        work = np.flatnonzero(self._work & (self.graph.rank == rank))[::-1]
        return self.path_to(int(work[self.end_us[work].argmax()]) if len(work) else -1)

    def path_to(self, node: int) -> Indices:
        """Return the chain of nodes that set when this one ran, in order and with it last."""
        released_by = self.released_by.data
        path = array("i")
        while node >= 0:
            path.append(node)
            node = released_by[node]
        return np.array(path[::-1], np.int32)


def replay(graph: TraceGraph, *, fast: bool = False) -> Schedule:
    """Run a graph on SimPy, or if `fast`, get the same times from one pass over its edges."""
    edges = graph.edges
    if (edges.source >= edges.target).any():
        raise ValueError("Every edge of a graph must lead to a higher index.")
    duration_ps, lag_ps = (
        np.rint(times_us * _PS_PER_US).astype(np.int64)
        for times_us in (graph.duration_us, edges.lag_us)
    )
    delay_ps = duration_ps[edges.source] + lag_ps  # from the source's start
    start_ps = np.zeros(len(graph), np.int64)
    (_sweep if fast else _simulate)(edges.source, edges.target, delay_ps, start_ps)
    # Of edges that tie, the one from the latest node releases the target.
    tight = np.flatnonzero(start_ps[edges.source] + delay_ps == start_ps[edges.target])
    tight = tight[np.argsort(edges.source[tight], kind="stable")]
    released_over = np.full(len(graph), -1, np.int32)
    released_over[edges.target[tight]] = tight
    released_by = np.append(edges.source, -1).astype(np.int32)[released_over]
    end_ps = start_ps + duration_ps
    return Schedule(graph, start_ps / _PS_PER_US, end_ps / _PS_PER_US, released_by, released_over)


def _sweep(source: Indices, target: Indices, delay_ps: _Whole, start_ps: _Whole) -> None:
    """Fill in the starts. In the order of their sources, edges find those already final."""
    order = np.argsort(source, kind="stable")
    starts = start_ps.data  # a memoryview gives plain integers, and needs no list of them
    columns = (column[order].data for column in (source, target, delay_ps))
    for before, after, delay in zip(*columns, strict=True):
        if (ready := starts[before] + delay) > starts[after]:
            starts[after] = ready


def _simulate(source: Indices, target: Indices, delay_ps: _Whole, start_ps: _Whole) -> None:
    """Fill in the starts. Each edge is a timer, and a node starts when its last one fires."""
    from ..core.events import Environment

    env = Environment()
    order = np.argsort(source, kind="stable")
    first_edge = np.searchsorted(source[order], np.arange(len(start_ps) + 1)).data
    targets, delays, starts = target[order].data, delay_ps[order].data, start_ps.data
    incoming = np.bincount(target, minlength=len(start_ps))
    awaited = np.maximum(incoming, 1).data

    def arrive(node: int, _: object) -> None:
        awaited[node] -= 1
        if not awaited[node]:
            starts[node] = env.now
            for edge in range(first_edge[node], first_edge[node + 1]):
                env.start_timer(delays[edge], partial(arrive, targets[edge]))

    for root in np.flatnonzero(incoming == 0).tolist():
        arrive(root, None)
    env.run()
