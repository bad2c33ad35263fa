"""Divides a replay's span among steps, phases and limits, along its critical path."""

from collections import Counter
from typing import Any

import numpy as np

from ...models.base.ops import Floats
from ...profilers.traces import gpu_trace
from ...profilers.traces.gpu_trace import Flags, Ids, Numbering
from ...sim.replay.graph import EdgeKind, Kinds
from ...sim.replay.run import Schedule
from ...sim.replay.what_ifs.columns import looked_up
from .results import HOST, LIMITS, NO_STEP, Breakdown, Phase, Step


class Path:
    """The critical path within the span, with the time that each of its nodes accounts for.

    The gap before queued work counts with that work, and the latency of a launch as the host's.
    """

    def __init__(self, schedule: Schedule, limit: Kinds) -> None:
        self.schedule = schedule
        self.graph = graph = schedule.graph
        self.span_us = schedule.span_us
        nodes = schedule.critical_path
        began_us = schedule.end_us[nodes].max(initial=0) - self.span_us
        self.nodes = nodes = nodes[schedule.end_us[nodes] >= began_us]
        start_us, end_us = (
            np.maximum(times_us[nodes], began_us)
            for times_us in (schedule.start_us, schedule.end_us)
        )
        self.own_us = end_us - start_us
        gap_us = np.maximum(start_us - np.append(began_us, end_us)[:-1], 0)
        is_launched = (
            np.append(graph.edges.kind, -1)[schedule.released_over[nodes]] == EdgeKind.LAUNCH
        )
        self._parts_us = np.zeros((len(nodes), len(LIMITS)))
        self._parts_us[np.arange(len(nodes)), limit[nodes]] = self.own_us + gap_us * ~is_launched
        self._parts_us[:, HOST] += gap_us * is_launched

    def time_us(self, chosen: Flags) -> float:
        """Return the own time of the chosen nodes on the path. Removing them gains no more."""
        return float(self.own_us[chosen[self.nodes]].sum())

    def whole(self) -> Breakdown:
        """Return the parts of the span."""
        return Breakdown(**_fields(self._parts_us.sum(axis=0)))

    def phases(self) -> list[Phase]:
        """Return the parts of each phase, over all steps."""
        return _phases(self._sums_us(self.graph.phase[self.nodes], len(gpu_trace.Phase)))

    def steps(self) -> list[Step]:
        """Return the parts of each step. The path may pass through several ranks in one."""
        numbers = Numbering({(NO_STEP, 1): 0})

        def numbered(trace: gpu_trace.GpuTrace) -> Ids:
            seen = Counter[str]()  # An engine gives alike steps the same label.
            found = []
            for step in trace.steps:
                seen[step.label] += 1
                found.append(numbers[step.label, seen[step.label]])
            return np.array(found, np.int64)

        step = looked_up(self.graph, self.graph.step, numbered, 0)[self.nodes]
        count = len(gpu_trace.Phase)
        sums_us = self._sums_us(step * count + self.graph.phase[self.nodes], len(numbers) * count)
        return [
            Step(**_fields(own_us.sum(axis=0)), name=label, phases=_phases(own_us))
            for (label, _), own_us in zip(numbers, np.split(sums_us, len(numbers)), strict=True)
            if own_us.any()
        ]

    def _sums_us(self, group: Any, count: int) -> Floats:
        return np.transpose([np.bincount(group, part_us, count) for part_us in self._parts_us.T])


def _phases(sums_us: Floats) -> list[Phase]:
    """Take the parts as [phase, limit]. The phase without a name comes last."""
    return [
        Phase(**_fields(sums_us[phase]), name=phase.name.lower())
        for phase in sorted(gpu_trace.Phase, key=lambda phase: not phase)
        if sums_us[phase].any()
    ]


def _fields(parts_us: Floats) -> dict[str, Any]:
    parts = {f"{limit}_us": float(each) for limit, each in zip(LIMITS, parts_us, strict=True)}
    largest = LIMITS[parts_us.argmax() if parts_us.any() else HOST]
    return {"time_us": sum(parts.values()), **parts, "bound_by": largest}
