"""Builds each rank's streams and threads, and joins the ranks."""

from collections.abc import Sequence

import numpy as np

from ....models.base.ops import Floats
from ....profilers.traces.gpu_trace import GpuTrace, Ids, take
from ....profilers.traces.kinds import CallKind
from ..graph import EdgeKind, Lane, NodeKind, TraceGraph
from .cpu_kernels import cpu_kernels
from .crossings import find_crossings, lacks_syncs, recorded_waits
from .draft import Draft
from .evidence import LONG_US
from .handoffs import Handoffs
from .launches import Launches
from .queues import Queues
from .ranks import Rank, join_ranks
from .syncs import Syncs, blocking_copies, hidden_syncs, sync_calls
from .threads import Threads

_NOTABLE_SHARE = 0.03  # of the span


def build_graph(traces: Sequence[GpuTrace]) -> TraceGraph:
    """Return the graph of a run, from the traces of one or more of its ranks."""
    draft = Draft()
    join_ranks(draft, [_add_rank(draft, rank, trace) for rank, trace in enumerate(traces)])
    return draft.finish(tuple(traces))


def _add_rank(draft: Draft, rank: int, trace: GpuTrace) -> Rank:
    queues, operators = Queues(trace), trace.operators
    starts_us = np.concatenate((queues.start_us, trace.calls.start_us, operators.start_us))
    threads = Threads(draft, rank, trace, float(starts_us.min()) if len(starts_us) else 0.0)
    kernels = np.zeros(0, np.int64) if len(queues) else cpu_kernels(operators)
    pauses = threads.pauses(busy=kernels)
    handoffs = Handoffs(draft, threads, pauses)
    kernels = kernels[~np.isin(operators.thread[kernels], handoffs.workers)]
    threads.add(
        NodeKind.KERNEL,
        operators.thread[kernels],
        operators.start_us[kernels],
        operators.end_us[kernels],
        draft.named([each.name for each in operators.signatures])[operators.signature[kernels]],
        operator=kernels,
    )

    work = roots = np.zeros(0, np.int64)
    if len(queues):
        recorded = recorded_waits(queues)
        crossings = find_crossings(queues, recorded)
        launches = Launches(queues, crossings)
        work, roots = _add_streams(draft, rank, queues, launches, crossings, threads.begin_us)
        _add_launches(draft, threads, queues, launches, work)
        for syncs in (
            blocking_copies(queues, launches),
            sync_calls(queues, launches, recorded),
            hidden_syncs(queues, launches, pauses.where(~handoffs.is_taken)),
        ):
            _add_syncs(draft, threads, syncs, work)
    roots = np.append(roots, threads.finish())

    position = take(np.argsort(queues.entry), trace.collectives.entry)
    nodes, start_us, end_us = (take(c, position) for c in (work, queues.start_us, queues.end_us))
    rows = handoffs.rows
    nodes[rows], start_us[rows], end_us[rows] = handoffs.nodes, handoffs.start_us, handoffs.end_us
    return Rank(trace, threads.begin_us, roots, nodes, start_us, end_us)


def _add_streams(
    draft: Draft,
    rank: int,
    queues: Queues,
    launches: Launches,
    crossings: tuple[Ids, Ids],
    begin_us: float,
) -> tuple[Ids, Ids]:
    """Add the GPU's work. Return its nodes by position, and the first node of each stream."""
    trace, entry = queues.trace, queues.entry
    device, head = trace.device[entry], np.flatnonzero(queues.is_head)
    lanes = [draft.lanes[Lane(rank, int(device[p]), int(queues.stream[p]))] for p in head]
    kind = np.where(trace.is_kernel[entry], NodeKind.KERNEL, NodeKind.COPY)
    work = draft.nodes.add(
        kind=np.where(queues.is_collective, NodeKind.COLLECTIVE, kind),
        lane=np.array(lanes)[queues.is_head.cumsum() - 1],
        name=draft.named(trace.names)[trace.name[entry]],
        duration_us=queues.duration_us,
        at_us=trace.issued_us[entry],
        entry=entry,
        call=queues.call,
        operator=trace.operator[entry],
    )
    # A GPU may still be busy with work from before the trace. When it is free is a starting
    # condition, and the only recorded start that the graph keeps.
    start_us = np.minimum(queues.start_us, trace.start_us[entry])
    is_late = start_us - queues.returned_us > LONG_US
    busy_us = np.zeros(len(head))
    for number in np.unique(device):
        first = np.where(device == number, start_us, np.inf).argmin()
        busy_us[device[head] == number] = is_late[first] * max(start_us[first] - begin_us, 0)
    roots = draft.nodes.add(
        lane=lanes, name=draft.names["start"], duration_us=busy_us, at_us=begin_us
    )
    before = np.roll(work, 1)
    before[head] = roots
    draft.link(before, work, EdgeKind.STREAM, launches.gaps_us * ~queues.is_head)
    source, target = crossings
    draft.link(work[source], work[target], EdgeKind.EVENT, launches.gaps_us[target])
    draft.assumptions += _assumptions(queues, launches.unexplained_us)
    return work, roots


def _add_launches(
    draft: Draft, threads: Threads, queues: Queues, launches: Launches, work: Ids
) -> None:
    calls = queues.trace.calls

    def launching(call: Ids, start_us: Floats, end_us: Floats, own_us: Floats) -> Ids:
        return threads.add(
            NodeKind.LAUNCH,
            calls.thread[call],
            start_us,
            end_us,
            draft.named(calls.names)[calls.name[call]],
            duration_us=own_us,
            call=call,
            operator=calls.operator[call],
        )

    nodes = launching(launches.call, launches.start_us, launches.left_us, launches.own_us)
    opening = np.flatnonzero(queues.opens_call)
    launch = launches.of(opening)
    draft.link(nodes[launch], work[opening], EdgeKind.LAUNCH, launches.latency_us[launch])
    position, launch = launches.queue_edges
    draft.link(work[position], nodes[launch], EdgeKind.QUEUE)
    position, start_us, end_us = launches.handovers()
    fed = launching(queues.call[position], start_us, end_us, end_us - start_us)
    draft.link(fed, work[position], EdgeKind.LAUNCH, launches.latency_us[launches.of(position)])


def _add_syncs(draft: Draft, threads: Threads, syncs: Syncs, work: Ids) -> None:
    calls, call = threads.trace.calls, syncs.call
    operator, is_hidden = take(calls.operator, call), call < 0
    if is_hidden.any():
        middle_us = (syncs.start_us + syncs.end_us)[is_hidden] / 2
        operator[is_hidden] = threads.operator_at(syncs.thread[is_hidden], middle_us)
    nodes = threads.add(
        NodeKind.WAIT,
        syncs.thread,
        syncs.start_us,
        syncs.end_us,
        draft.named([*calls.names, "wait for the GPU"])[take(calls.name, call)],
        duration_us=syncs.unexplained_us,
        call=call,
        operator=operator,
    )
    draft.link(work[syncs.awaited], nodes[syncs.awaiting], EdgeKind.SYNC)


def _assumptions(queues: Queues, unexplained_us: float) -> list[str]:
    """Say what a trace leaves open about its GPU work."""
    calls, said = queues.trace.calls, []
    is_wait = calls.kind == CallKind.STREAM_WAIT
    if not (queues.call >= 0).any():
        return ["The trace has no launches, so each stream's work is taken to run back to back."]
    if lacks_syncs(queues.trace):
        said.append("The trace has no calls that wait, so waits are inferred from its timing.")
    elif len(queues.streams) > 1 and is_wait.any() and (calls.awaited_call[is_wait] < 0).all():
        said.append("The trace has no cuda_sync records, so waits between streams are inferred.")
    if unexplained_us > _NOTABLE_SHARE * (queues.end_us.max() - queues.start_us.min()):
        said.append(
            "Queued work often waited for something that is not in the trace, such as dropped "
            "kernels or another process. The replay leaves that out, and so understates how much "
            "the GPU matters."
        )
    return said
