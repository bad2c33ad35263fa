"""A trace as work and dependencies, with no recorded start times left in it."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ...models.base.ops import Floats
from ...profilers.traces.gpu_trace import Flags, GpuTrace

Indices = NDArray[np.int32]
Kinds = NDArray[np.int8]
ARRIVAL = "arrival"  # the name of the wait at which a rank reaches a collective


class NodeKind(IntEnum):
    """What a node's own duration is spent on."""

    HOST = 0  # a thread's time between calls: Python, the dispatcher and calls that never block
    LAUNCH = 1  # a call that queues GPU work, less any time for which it blocked
    KERNEL = 2  # in a trace with no GPU work, an operator that computes, on its thread
    COPY = 3  # also a memset
    COLLECTIVE = 4  # the transfer alone, which starts once the last rank has arrived
    WAIT = 5  # the end of a wait; any duration is time that nothing in the trace explains


class EdgeKind(IntEnum):
    """Why one node follows another."""

    THREAD = 0  # the order of a thread
    STREAM = 1  # the order of a stream; the lag is the gap between queued kernels
    LAUNCH = 2  # from a call to the work that it queued; the lag is the launch latency
    EVENT = 3  # from one stream to another
    SYNC = 4  # from GPU work to the host's wait for it
    QUEUE = 5  # from GPU work to the launch that needs its place in the full queue
    HANDOFF = 6  # from one thread to another
    RANK = 7  # from each rank's arrival at a collective to the transfer


class Lane(NamedTuple):
    """A thread or a stream."""

    rank: int  # an index into `TraceGraph.traces`
    device: int  # as in that trace, or -1 for a thread
    number: int  # of the stream or the thread, as in that trace

    @property
    def is_stream(self) -> bool:
        """Whether the lane is on a GPU."""
        return self.device >= 0


@dataclass(frozen=True)
class Edges:
    """Arrays with an entry for each edge. A target waits for its source's end, and then the lag."""

    source: Indices
    target: Indices
    lag_us: Floats  # never negative
    kind: Kinds  # an `EdgeKind`

    def where(self, chosen: Flags) -> "Edges":
        """Return the chosen edges."""
        return Edges(*(column[chosen] for column in vars(self).values()))

    def __add__(self, other: "Edges") -> "Edges":
        return Edges(*map(np.append, vars(self).values(), vars(other).values()))


@dataclass(frozen=True)
class TraceGraph:
    """Arrays with an entry for each node. A node starts as soon as all its edges allow.

    Every edge leads to a higher index, so the graph cannot deadlock, and an edit must keep that so.
    The nodes of a lane are in the order in which they run. To remove a node, give it no duration.
    """

    traces: tuple[GpuTrace, ...]  # one for each rank
    lanes: tuple[Lane, ...]
    names: list[str]
    kind: Kinds  # a `NodeKind`
    rank: Indices  # an index into `traces`
    lane: Indices  # an index into `lanes`
    name: Indices  # an index into `names`
    duration_us: Floats  # its own, without waiting
    # These index the arrays of the node's trace, and are -1 where there is none.
    entry: Indices  # the kernel or copy that the node is
    call: Indices  # the host's call that it is, is part of, or was launched by
    operator: Indices  # the innermost operator behind it; host time has that of the call after it
    step: Indices  # GPU work has the step and the phase of its launch
    phase: Indices  # a `Phase`
    edges: Edges
    assumptions: tuple[str, ...] = ()  # sentences on what the traces left open

    def __len__(self) -> int:
        return len(self.kind)

    @property
    def is_work(self) -> Flags:
        """Which nodes are kernels, copies or collectives."""
        return np.isin(self.kind, (NodeKind.KERNEL, NodeKind.COPY, NodeKind.COLLECTIVE))

    @property
    def is_host(self) -> Flags:
        """Which nodes are the host's own time, between its calls or in its launches."""
        return np.isin(self.kind, (NodeKind.HOST, NodeKind.LAUNCH))

    @property
    def is_on_gpu(self) -> Flags:
        """Which nodes are on a stream."""
        return np.array([lane.is_stream for lane in self.lanes], bool)[self.lane]

    def scaled(self, factors: Floats) -> Self:
        """Return the graph with each node's duration multiplied by its factor."""
        return replace(self, duration_us=self.duration_us * factors)
