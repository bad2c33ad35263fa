"""A replayed trace in Chrome's Trace Event format, which Perfetto opens."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from ...models.base.ops import Floats
from ...profilers.traces.gpu_trace import Flags, Phase
from ..core.trace_events import Event, name_event, span_event, trace_json, track_of
from .graph import EdgeKind, NodeKind, TraceGraph
from .run import Schedule

MAX_NODES = 300_000  # the timeline ends after these, so that it still opens
_OVERVIEW = 1  # the id of the process that holds the critical path; each rank's follows
_STEPS, _PHASES, _PATH = (track_of(_OVERVIEW, number) for number in (1, 2, 3))


def timeline_json(schedule: Schedule, title: str) -> str:
    """The trace: the critical path with its steps and phases, then each rank's lanes."""
    graph = schedule.graph
    cut_us = np.sort(schedule.start_us)[MAX_NODES:].min(initial=np.inf)
    if np.isfinite(cut_us):
        title += f", cut after {cut_us / 1e3:,.0f} ms"
    began_us = beginnings_us(schedule)
    is_shown = (schedule.start_us < cut_us) & (schedule.end_us > began_us)
    tracks = [track_of(_OVERVIEW + 1 + lane.rank, at) for at, lane in enumerate(graph.lanes, 1)]
    return trace_json(
        chain(
            _names(graph, title, tracks),
            _overview(schedule, cut_us),
            _nodes(schedule, began_us, is_shown, tracks),
            _launches(schedule, is_shown, tracks),
        )
    )


def lane_names(graph: TraceGraph) -> list[str]:
    """Name each thread and stream by the id that the profiler gave it."""
    return [
        f"stream {graph.traces[lane.rank].streams[lane.number]}"
        if lane.is_stream
        else f"thread {graph.traces[lane.rank].threads[lane.number]}"
        for lane in graph.lanes
    ]


def rank_name(graph: TraceGraph, rank: int) -> str:
    """Name one of the graph's traces by the rank that recorded it."""
    recorded = graph.traces[rank].rank
    return f"rank {rank if recorded is None else recorded}"


def beginnings_us(schedule: Schedule) -> Floats:
    """Return when each node began. A wait begins as soon as the node before it on its lane ends."""
    graph = schedule.graph
    order = np.argsort(graph.lane, kind="stable")
    before, after = order[:-1], order[1:]
    waits = (graph.kind[after] == NodeKind.WAIT) & (graph.lane[before] == graph.lane[after])
    began_us = schedule.start_us.copy()
    began_us[after[waits]] = schedule.end_us[before[waits]]
    return began_us


def _names(graph: TraceGraph, title: str, tracks: list[Event]) -> Iterator[Event]:
    yield name_event("process", title, _STEPS)
    for name, track in (("steps", _STEPS), ("phases", _PHASES), ("critical path", _PATH)):
        yield name_event("thread", name, track)
    for rank in range(len(graph.traces)):
        yield name_event("process", rank_name(graph, rank), track_of(_OVERVIEW + 1 + rank, 0))
    for name, track in zip(lane_names(graph), tracks, strict=True):
        yield name_event("thread", name, track)


def _overview(schedule: Schedule, cut_us: float) -> Iterator[Event]:
    """A span for each node of the critical path, and one for each stretch of a step or a phase."""
    graph, path = schedule.graph, schedule.critical_path
    runs = (graph.duration_us > 0) & (graph.kind != NodeKind.WAIT)
    path = path[runs[path] & (schedule.start_us[path] < cut_us)]
    starts_us, ends_us = schedule.start_us[path].tolist(), schedule.end_us[path].tolist()
    for name, start_us, end_us in zip(graph.name[path].tolist(), starts_us, ends_us, strict=True):
        yield span_event(graph.names[name], start_us, end_us, _PATH)
    steps, phases = graph.step[path], graph.phase[path]
    is_new_step = np.diff(steps, prepend=-2) != 0
    for track, is_new in (
        (_STEPS, is_new_step),
        (_PHASES, is_new_step | (np.diff(phases, prepend=-2) != 0)),
    ):
        firsts = np.flatnonzero(is_new).tolist()
        for first, stop in zip(firsts, [*firsts[1:], len(path)], strict=False):
            if steps[first] >= 0:
                step = graph.traces[graph.rank[path[first]]].steps[steps[first]]
                name = step.label if track is _STEPS else Phase(phases[first]).name.lower()
                yield span_event(name, starts_us[first], ends_us[stop - 1], track)


def _nodes(
    schedule: Schedule, began_us: Floats, is_shown: Flags, tracks: list[Event]
) -> Iterator[Event]:
    """A span for each node, with its kind and the operator behind it."""
    graph = schedule.graph
    kinds = [kind.name.lower() for kind in NodeKind]
    columns = (graph.name, graph.kind, graph.rank, graph.lane, graph.operator)
    rows = (column[is_shown].tolist() for column in (*columns, began_us, schedule.end_us))
    for name, kind, rank, lane, operator, start_us, end_us in zip(*rows, strict=True):
        operators = graph.traces[rank].operators
        args = {}
        if operator >= 0:
            args["operator"] = operators.signatures[operators.signature[operator]].name
        span = span_event(graph.names[name], start_us, end_us, tracks[lane], **args)
        yield span | {"cat": kinds[kind]}


def _launches(schedule: Schedule, is_shown: Flags, tracks: list[Event]) -> Iterator[Event]:
    """An arrow from each launch to its work. Each end is bound to the span that it lies in."""
    graph, edges = schedule.graph, schedule.graph.edges
    chosen = (edges.kind == EdgeKind.LAUNCH) & is_shown[edges.source] & is_shown[edges.target]
    middles_us = (schedule.start_us + schedule.end_us) / 2
    for phase, nodes in (("s", edges.source[chosen]), ("f", edges.target[chosen])):
        ends = zip(graph.lane[nodes].tolist(), middles_us[nodes].round(3).tolist(), strict=True)
        for number, (lane, time_us) in enumerate(ends, 1):
            arrow = {"ph": phase, "bp": "e", "id": number, "name": "launch", "cat": "launch"}
            yield arrow | {"ts": time_us} | tracks[lane]
