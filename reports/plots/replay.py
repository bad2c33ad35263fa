"""Plots of a replayed trace: what bounds it, what a change would gain, and its timeline."""

import textwrap
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from ...models.base.ops import Floats
from ...models.files import StrPath
from ...planners.diagnosis.results import LIMITS, DiagnosedTrace, Phase, Step
from ...sim.replay.graph import NodeKind
from ...sim.replay.run import Schedule
from ...sim.replay.timeline import lane_names, rank_name
from ..formatting import significant
from ..text.inspection import short_name
from .drawing import COLOURS, Plot, bars, literal, write_image
from .measured import trace_plots

_LIMIT_COLOURS = (*COLOURS[:4], "#BBBBBB")  # in the order of `LIMITS`
_MOST_ROWS = 12
_COLUMNS = 600  # of a timeline, which so takes as long to draw for any trace
_IN_IMAGE = ("diagnosis", "timeline", "changes", "roofline")


def replay_plots(found: DiagnosedTrace) -> Iterator[Plot]:
    """A replayed trace has the plots of any trace, and those of its diagnosis."""
    yield from trace_plots(found)
    diagnosis = found.diagnosis
    if not diagnosis.time_us:
        return
    yield Plot("diagnosis", "What bounds each phase", partial(_parts, diagnosis.phases, "phase"))
    if len(diagnosis.steps) > 1:
        yield Plot("steps", "What bounds each step", partial(_parts, diagnosis.steps, "step"))
    yield Plot("timeline", "The replay on its threads and streams", partial(_timeline, found))
    if gains_ms := {
        textwrap.fill(short_name(c.name, 80), 24): c.gain_us / 1e3 for c in diagnosis.changes
    }:
        drawing = partial(bars, gains_ms, "time that the change saves, ms")
        yield Plot("changes", "The changes worth most", drawing)


def write_trace_plots(path: StrPath, found: DiagnosedTrace) -> None:
    """Save what `inspect --plot` asks for: the diagnosis, and the roofline if there is one."""
    drawings = {plot.kind: plot.drawing for plot in replay_plots(found)}
    write_image(path, *(drawings[kind] for kind in _IN_IMAGE if kind in drawings))


def _parts(rows: Sequence[Phase] | Sequence[Step], noun: str, ax: Axes) -> None:
    """Stack each row's parts. Of many rows, the longest are kept, in their order."""
    longest = np.argsort([-row.time_us for row in rows], kind="stable")[:_MOST_ROWS]
    shown = [rows[index] for index in sorted(longest)]
    places, left_ms = range(len(shown)), np.zeros(len(shown))
    for limit, colour in zip(LIMITS, _LIMIT_COLOURS, strict=True):
        parts_ms = np.array([row.parts_us[limit] for row in shown]) / 1e3
        drawn = ax.barh(places, parts_ms, 0.6, left_ms, color=colour, label=limit)
        left_ms += parts_ms
    ax.bar_label(drawn, list(map(significant, left_ms)), padding=3)
    ax.set_yticks(places, [literal(short_name(row.name, 30)) for row in shown])
    margin = max(0.6, 2 - len(shown) / 2)  # so that a lone bar does not fill the plot
    cut = f" (the {len(shown)} longest of {len(rows):,} {noun}s)" * (len(shown) < len(rows))
    ax.set(xlabel=f"time on the critical path, ms{cut}", ylim=(len(shown) - 1 + margin, -margin))
    ax.set_xlim(0, 1.15 * left_ms.max())


def _timeline(found: DiagnosedTrace, ax: Axes) -> None:
    """Draw the critical path above the busiest lanes.

    Each column of a row stacks the shares of its time that the limits take, so work that is too
    short to see still adds up, and white is time in which the lane waits.
    """
    graph, schedule = found._graph, found._schedule
    runs = (graph.kind != NodeKind.WAIT) & (graph.duration_us > 0)
    first_us, last_us = schedule.start_us[graph.is_work].min(), schedule.end_us[graph.is_work].max()
    edges_us = np.linspace(first_us, last_us, _COLUMNS + 1)
    busy_us = np.bincount(graph.lane, graph.duration_us * runs, len(graph.lanes))
    busiest = [lane for lane in np.argsort(-busy_us)[:_MOST_ROWS] if busy_us[lane]]
    names = lane_names(graph)
    rows: dict[str, NDArray[np.integer]] = {"critical path": schedule.critical_path}
    for lane in sorted(busiest, key=graph.lanes.__getitem__):
        prefix = f"{rank_name(graph, graph.lanes[lane].rank)}, " * (len(graph.traces) > 1)
        rows[prefix + names[lane]] = np.flatnonzero(runs & (graph.lane == lane))
    times_ms = (edges_us - first_us) / 1e3
    bases = np.add.outer(np.arange(len(rows)), np.full(_COLUMNS, 0.4))
    for index, (limit, colour) in enumerate(zip(LIMITS, _LIMIT_COLOURS, strict=True)):
        for place, nodes in enumerate(rows.values()):
            if len(own := nodes[found._limit[nodes] == index]):
                base = bases[place].copy()
                bases[place] -= 0.8 * _busy_shares(schedule, own, edges_us)
                ax.stairs(
                    bases[place], times_ms, baseline=base, fill=True, color=colour, label=limit
                )
    ax.set_yticks(range(len(rows)), list(map(literal, rows)))
    where = f" on {found.replay.gpu}" if found.replay.gpu else ""
    ax.set(xlabel=literal(f"replayed time{where}, ms"), ylim=(len(rows) - 0.4, -0.6))
    ax.set_xlim(0, times_ms[-1])


def _busy_shares(schedule: Schedule, nodes: NDArray[np.integer], edges_us: Floats) -> Floats:
    """Return the share of each stretch between the edges in which one of these nodes runs."""
    ends_us = np.column_stack([schedule.start_us[nodes], schedule.end_us[nodes]]).ravel()
    # The time that they have run so far rises during each, and stays level between them.
    so_far_us = np.append(0, schedule.graph.duration_us[nodes].cumsum()).repeat(2)[1:-1]
    return np.asarray(np.diff(np.interp(edges_us, ends_us, so_far_us)) / np.diff(edges_us))
