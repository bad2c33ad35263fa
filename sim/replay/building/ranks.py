"""Matches collectives over ranks, so that waiting for a late rank becomes an edge."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ....models.base.ops import Floats
from ....profilers.traces.gpu_trace import GpuTrace, Ids
from ..graph import ARRIVAL, EdgeKind, NodeKind
from .draft import Draft
from .evidence import LONG_US, PROMPT_US, WAKING_US

# In these no rank can finish before all have arrived. In the others a sender may.
_SYMMETRIC = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")
_PREEMPTED_US = 20_000.0  # on a busy machine, a thread may be this long without a core
_NEIGHBOURS = 8  # in the order of their ends, among which a transfer's other side is sought


class Rank(NamedTuple):
    """What joining needs of a rank's part of the graph."""

    trace: GpuTrace
    begin_us: float
    roots: Ids  # the first node of each lane
    # These have an entry for each of the trace's collectives.
    nodes: Ids
    start_us: Floats
    end_us: Floats


class _Series(NamedTuple):
    """Collectives that every rank runs in the same order."""

    group: str  # empty if the traces do not name it
    op: str
    on_cpu: bool


class _Member(NamedTuple):
    """One rank's part in a collective, on that rank's clock or on the common one."""

    end_us: float
    start_us: float
    rank: int
    node: int


def join_ranks(draft: Draft, ranks: list[Rank]) -> None:
    """Start each rank when it did, and make the parts of each collective end together."""
    origins_us = np.array([(r.trace.origin_ns - ranks[0].trace.origin_ns) / 1e3 for r in ranks])
    series: dict[_Series, dict[int, list[_Member]]] = defaultdict(dict)
    for index, rank in enumerate(ranks if len(ranks) > 1 else ()):
        table = rank.trace.collectives
        times_us = (each + origins_us[index] for each in (rank.end_us, rank.start_us))
        columns = (table.group, table.op, table.entry < 0, rank.nodes, *times_us)
        for group, op, on_cpu, node, *span_us in zip(*(c.tolist() for c in columns), strict=True):
            key = _Series(table.groups[group].name, table.ops[op], on_cpu)
            series[key].setdefault(index, []).append(_Member(span_us[0], span_us[1], index, node))
    matches = {key: _by_order(each) for key, each in series.items() if key.op != "send_recv"}
    leads_us = _clock_leads_us(
        [match for key, each in matches.items() if key.op in _SYMMETRIC for match in each],
        len(ranks),
    )
    begins_us = origins_us + [rank.begin_us for rank in ranks] - leads_us
    for rank, delay_us in zip(ranks, begins_us - begins_us.min(), strict=True):
        draft.nodes["duration_us"][rank.roots] += delay_us

    meetings = []
    for key, by_rank in series.items():
        unsure = []
        for match in matches.get(key, [[m for each in by_rank.values() for m in each]]):
            members = sorted(
                _Member(m.end_us - leads_us[m.rank], m.start_us - leads_us[m.rank], *m[2:])
                for m in match
            )
            overlap = max(m.start_us for m in members) < members[0].end_us + LONG_US
            # Kernels of one collective end within microseconds, which tells unnamed groups apart.
            is_sure = key in matches and (key.on_cpu or (key.group and key.op in _SYMMETRIC))
            if is_sure and overlap:
                meetings.append(members)
            else:
                unsure += members
        if key.on_cpu and key.op == "send_recv":
            meetings += _pairs(sorted(unsure), draft)
        else:
            meetings += _by_end(sorted(unsure), key)
    meetings = [members for members in meetings if len(members) > 1]
    _meet(draft, meetings)
    _state_assumptions(draft, ranks, sum(map(len, meetings)))


def _by_order(by_rank: dict[int, list[_Member]]) -> list[list[_Member]]:
    """Match the collectives of one group and kind in order. A trace may miss the first or last."""
    longest = max(by_rank.values(), key=len)
    reference_us = np.array([member.end_us for member in longest])
    matches = defaultdict(list)
    for members in by_rank.values():
        shift = _shift(reference_us, np.array([member.end_us for member in members]))
        for place, member in enumerate(members, shift):
            matches[place].append(member)
    return list(matches.values())


def _shift(reference_us: Floats, ends_us: Floats) -> int:
    """Return the place of a rank's first collective in a longer list, by their ends."""
    count, spare = len(ends_us), len(reference_us) - len(ends_us)
    halfway_us = (reference_us[1:] + reference_us[:-1]) / 2
    nearest = int(np.median(np.searchsorted(halfway_us, ends_us) - np.arange(count)))

    def spread_us(shift: int) -> float:
        own = np.arange(max(-shift, 0), min(count, len(reference_us) - shift))
        if len(own) < 3:
            return np.inf
        apart_us = ends_us[own] - reference_us[own + shift]
        # Lists of one length are most likely of the same collectives.
        return float(np.abs(apart_us - np.median(apart_us)).mean()) * (
            1 if spare or not shift else 4
        )

    return min((nearest, 0, spare) if spare else (0, nearest), key=spread_us)


def _clock_leads_us(matches: list[list[_Member]], count: int) -> Floats:
    """Return how far each rank's clock is ahead, given that collectives end together."""
    apart_us = defaultdict(list)
    for first, *others in matches:
        for other in others:
            apart_us[first.rank, other.rank].append(other.end_us - first.end_us)
    pairs, medians_us = np.zeros((len(apart_us), count)), np.zeros(len(apart_us))
    for row, (pair, each_us) in enumerate(apart_us.items()):
        lead_us = np.median(each_us)
        is_clear = abs(lead_us) > 2 * np.median(np.abs(np.subtract(each_us, lead_us)))
        pairs[row, pair], medians_us[row] = (-1, 1), lead_us * is_clear
    if not apart_us:
        return np.zeros(count)
    return np.asarray(np.linalg.lstsq(pairs, medians_us, rcond=None)[0], float)


def _by_end(members: list[_Member], series: _Series) -> list[list[_Member]]:
    """Group members, given in the order of their ends, that ran at once and ended together."""
    groups: list[list[_Member]] = []
    slack_us = WAKING_US if series.on_cpu else 2 * PROMPT_US
    for member in members:
        first = groups[-1][0] if groups else member
        length_us = member.end_us - min(member.start_us, first.start_us)
        is_close = member.end_us - first.end_us < slack_us + 0.05 * length_us
        is_joining = groups and is_close and member.start_us < first.end_us + PROMPT_US
        if is_joining and all(member.rank != other.rank for other in groups[-1]):
            groups[-1].append(member)
        else:
            groups.append([member])
    return groups


def _pairs(members: list[_Member], draft: Draft) -> list[list[_Member]]:
    """Pair threads' sends with receives that ran at once, and first those that ended nearest."""
    names, name = list(draft.names), draft.nodes["name"]
    sends = ["send" in names[name[member.node]] for member in members]
    candidates = sorted(
        (other.end_us - one.end_us, first, second)
        for first, one in enumerate(members)
        for second, other in enumerate(members[first + 1 : first + _NEIGHBOURS], first + 1)
        if sends[first] != sends[second]
        and one.rank != other.rank
        and other.start_us < one.end_us + PROMPT_US
    )
    pairs, taken = [], set[int]()
    for apart_us, *both in candidates:
        if apart_us < _PREEMPTED_US and taken.isdisjoint(both):
            taken.update(both)
            pairs.append([members[index] for index in both])
    return pairs


def _meet(draft: Draft, meetings: list[list[_Member]]) -> None:
    """Put each rank's arrival before its transfer, and one node between for the last to arrive.

    The shortest of the recorded times is that of the last rank, and so of the transfer alone.
    Threads end further apart than kernels, as each has to get a core again. That is host time.
    """
    if not meetings:
        return
    nodes, edges = draft.nodes, draft.edges
    transfer = np.array([member.node for members in meetings for member in members])
    meeting = np.repeat(np.arange(len(meetings)), list(map(len, meetings)))
    first = np.searchsorted(meeting, np.arange(len(meetings)))
    is_stream = np.array([lane.is_stream for lane in draft.lanes])[nodes["lane"][transfer]]
    end_us, start_us = np.array([member[:2] for members in meetings for member in members]).T
    shortest_us = np.minimum.reduceat(nodes["duration_us"][transfer], first)[meeting]
    done_us = np.minimum.reduceat(end_us, first)[meeting]
    shared_us = np.maximum(done_us - np.maximum.reduceat(start_us, first)[meeting], 0)
    nodes["duration_us"][transfer] = np.where(is_stream, shortest_us, shared_us)

    def beside(chosen: Ids, kind: NodeKind, name: str, duration_us: Floats | float = 0.0) -> Ids:
        alike = {column: nodes[column][chosen] for column in ("lane", "at_us", "operator")}
        return nodes.add(kind=kind, name=draft.names[name], duration_us=duration_us, **alike)

    def move(end: str, old: Ids, new: Ids) -> None:
        moved = np.arange(len(nodes["lane"]))
        moved[old] = new
        edges[end][:] = moved[edges[end]]

    arrival = beside(transfer, NodeKind.WAIT, ARRIVAL)
    all_there = beside(transfer[first], NodeKind.WAIT, "all arrived")
    on_cpu = transfer[~is_stream]
    waking = beside(on_cpu, NodeKind.HOST, "host", (end_us - done_us)[~is_stream])
    move("target", transfer, arrival)
    move("source", on_cpu, waking)
    draft.link(on_cpu, waking, EdgeKind.THREAD)
    in_lane = np.where(is_stream, EdgeKind.STREAM, EdgeKind.THREAD)
    is_host = np.isin(transfer, transfer[first])  # the meeting's node is in this one's lane
    across = np.where(is_host, in_lane, EdgeKind.RANK)
    draft.link(arrival, all_there[meeting], across)
    draft.link(all_there[meeting], transfer, across)
    draft.link(arrival[~is_host], transfer[~is_host], in_lane[~is_host])


def _state_assumptions(draft: Draft, ranks: list[Rank], matched: int) -> None:
    total = sum(len(rank.nodes) for rank in ranks)
    world_size = ranks[0].trace.world_size or len(ranks)
    if total and world_size > len(ranks):
        draft.assumptions.append(
            f"The traces cover {len(ranks)} of {world_size} ranks. The others are taken to keep "
            "pace, so any wait for them counts as part of a collective's own time."
        )
    elif matched < total and len(ranks) > 1:
        draft.assumptions.append(
            f"Of {total:,} collectives, {total - matched:,} did not end together with one on "
            "another rank. They keep their recorded times."
        )
