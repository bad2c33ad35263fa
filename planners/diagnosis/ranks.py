"""Finds how long ranks wait for each other in collectives."""

import numpy as np

from ...sim.replay.graph import EdgeKind, NodeKind
from ...sim.replay.run import Schedule
from .results import RankWait


def rank_waits(schedule: Schedule) -> list[RankWait]:
    """Return each rank's waiting and delaying, or nothing if no collective joins ranks.

    Of several collectives, a rank's first is left out: it shows only who began to record first.
    """
    graph = schedule.graph
    edges, count = graph.edges, len(graph.traces)
    meetings = edges.target[edges.kind == EdgeKind.RANK]
    arrivals = edges.where(np.isin(edges.target, meetings[graph.kind[meetings] == NodeKind.WAIT]))
    if not len(arrivals.source):
        return []
    waits_us = np.zeros((count, count))  # as [waiting, awaited]
    for rank in range(count):
        own = arrivals.where(graph.rank[arrivals.source] == rank)
        order = np.argsort(schedule.end_us[own.source], kind="stable")[int(len(own.source) > 1) :]
        meeting, since_us = own.target[order], schedule.end_us[own.source[order]]
        until_us = schedule.start_us[meeting]
        # A rank may wait in several collectives at once.
        since_us[1:] = np.maximum(since_us[1:], np.maximum.accumulate(until_us)[:-1])
        awaited = graph.rank[schedule.released_by[meeting]]
        waits_us[rank] = np.bincount(awaited, np.maximum(until_us - since_us, 0), count)
    return [
        RankWait(
            index if trace.rank is None else trace.rank,
            float(waits_us[index].sum()),
            float(waits_us[:, index].sum() / (count - 1)),
        )
        for index, trace in enumerate(graph.traces)
    ]
