"""Finds the synchronisations and pageable copies of a replay, who makes them, and their cost."""

from collections.abc import Iterator

import numpy as np

from ...estimators.traces.factors import equal_rows
from ...models.hardware.devices import Device
from ...profilers.traces.gpu_trace import Flags, GpuTrace, Ids, Numbering, take
from ...profilers.traces.kinds import Direction
from ...sim.replay.graph import EdgeKind, TraceGraph
from ...sim.replay.run import Schedule
from ...sim.replay.what_ifs.columns import directions, launches, looked_up, pageable_copies
from ...sim.replay.what_ifs.stalls import with_pinned_copies, without_synchronisations
from .path import Path
from .results import Stall
from .trials import affordable_replays, gain_us

SYNCHRONISATION, PAGEABLE_COPY = "synchronisation", "pageable copy"


def find_stalls(path: Path, device: Device | None, is_pinned: bool, cold: Schedule) -> list[Stall]:
    """Return the stalls, with the costliest first. `is_pinned` says that none copies any more.

    The host's time in them is that of `cold`, the same run with its one-off work.
    """
    graph, edges = path.graph, path.graph.edges
    waits = np.zeros(len(graph), bool)
    waits[edges.target[edges.kind == EdgeKind.SYNC]] = True
    copies = pageable_copies(graph) & (not is_pinned)
    # Each call of an operator has a number, as has each runtime call outside any.
    issuer = np.where(graph.operator >= 0, graph.operator, -2 - graph.call).astype(np.int64)
    issuer = issuer * len(graph.traces) + graph.rank
    # A download that is waited for is a synchronisation, since pinned memory would leave the wait.
    direction = directions(graph)
    copies &= ~((direction == Direction.DEVICE_TO_HOST) & np.isin(issuer, issuer[waits]))
    copying = np.isin(issuer, issuer[copies])  # also the wait that follows an upload

    in_thread = edges.where((edges.kind == EdgeKind.THREAD) & waits[edges.target])
    blocked_us = np.zeros(len(graph))
    blocked_us[in_thread.target] = cold.end_us[in_thread.target] - cold.end_us[in_thread.source]
    launch = launches(graph)
    blocked_us[copies] = take(cold.graph.duration_us, launch[copies].astype(np.int64), 0)

    # Only a stall that the path passes through can cost anything.
    is_on_path = np.zeros(len(graph), bool)
    is_on_path[path.nodes] = True
    over = path.schedule.released_over
    holds_up = is_on_path & (copies | (np.append(edges.kind, -1)[over] == EdgeKind.SYNC))
    holds_up |= copies & take(is_on_path, launch.astype(np.int64), False)

    groups = list(_groups(graph, waits | copies, copying))
    groups.sort(key=lambda group: -holds_up[group[-1]].sum())
    found = []
    for place, (operator, source, nodes) in enumerate(groups):
        is_copy = copies[nodes].any()
        cost_us: float | None = 0.0
        if holds_up[nodes].any():
            cost_us = None
            if place < affordable_replays(graph):
                own = np.bincount(nodes, minlength=len(graph)) > 0
                edited = (
                    with_pinned_copies(graph, device, own)
                    if is_copy
                    else without_synchronisations(graph, own)
                )
                cost_us = gain_us(path, edited)
        counted = nodes[copies[nodes]] if is_copy else nodes
        calls, call = graph.traces[graph.rank[counted[0]]].calls, graph.call[counted[0]]
        found.append(
            Stall(
                PAGEABLE_COPY if is_copy else SYNCHRONISATION,
                calls.names[calls.name[call]] if call >= 0 else None,
                operator,
                source,
                len(counted),
                float(blocked_us[nodes].sum()),
                cost_us,
            )
        )
    return sorted(found, key=lambda stall: (-(stall.cost_us or 0), -stall.blocked_us))


def _groups(
    graph: TraceGraph, stalls: Flags, copying: Flags
) -> Iterator[tuple[str | None, str | None, Ids]]:
    """Yield an operator's name, its Python caller's, and the nodes of its stalls of one kind."""
    names = Numbering({None: 0})

    def operator_names(trace: GpuTrace) -> Ids:
        operators = trace.operators
        own = np.array([names[each.name] for each in operators.signatures], np.int64)
        # People call aten::item or aten::to, and not what those call.
        is_aten = operators.named(lambda name: name.startswith("aten::"))
        outer = operators.nearest(~(is_aten & take(is_aten, operators.parent, False)))
        return np.asarray(own[operators.signature[outer]])

    def caller_names(trace: GpuTrace) -> Ids:
        own = np.array([names[name] for name in trace.calls.caller_names], np.int64)
        return take(own, trace.calls.caller, 0)

    operator = looked_up(graph, graph.operator, operator_names, 0)
    source = looked_up(graph, graph.call, caller_names, 0)
    labels = list(names)
    call_name = np.where(copying | (operator > 0), -1, graph.name)
    for node, nodes in equal_rows(np.flatnonzero(stalls), copying, operator, source, call_name):
        yield labels[operator[node]], labels[source[node]], nodes
