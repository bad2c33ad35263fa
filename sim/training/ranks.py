"""One training step on SimPy, with one rank for each pipeline stage.

A rank's compute, links, host and drive each run their tasks in the order in which they were issued.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np
import simpy

from ...estimators.training.step_plan import NOTHING, Chunk, StepPlan, Unit
from ...models.base.ops import Floats
from .schedules import Turn, turns

WAITS = ("bubble", "data_collectives", "offload")
_SETTLING_ROUNDS = 3  # of a micro-batch for each stage, after which every further round is alike

Mark = tuple[float, int, Any]  # a time, the task that ended then, and the mark that it waited for
_START: Mark = (0.0, NOTHING, None)


class Outcome(NamedTuple):
    """Linear in the micro-batches, once a pipeline has filled."""

    step_s: Floats
    critical_path: Floats  # how often each task lies on the longest path
    computed: Floats  # [stage, task], how often the stage's GPU ran it
    waited_s: Floats  # [stage, cause], by `WAITS`


class Pass(NamedTuple):
    is_backward: bool
    start_s: float
    end_s: float


def simulate_step(plan: StepPlan, durations_s: Floats, whole: bool = False) -> Outcome:
    """Unless `whole`, a long step is carried on from two shorter ones."""
    stages, times_s = len(plan.stages), durations_s.tolist()
    fewest = _SETTLING_ROUNDS * stages + plan.passes % stages
    if whole or plan.passes <= 2 * fewest + stages:
        return _run(plan, times_s, plan.passes)
    short, longer = (_run(plan, times_s, passes) for passes in (fewest, fewest + stages))
    rounds = (plan.passes - fewest) // stages
    return Outcome(*(a + (b - a) * rounds for a, b in zip(short, longer, strict=True)))


def pipeline_passes(plan: StepPlan, durations_s: Floats, passes: int) -> list[list[Pass]]:
    """Of each stage, in a step of so many micro-batches."""
    return [
        [Pass(*each) for each in rank.passed] for rank in _ranks(plan, durations_s.tolist(), passes)
    ]


def _ranks(plan: StepPlan, times_s: list[float], passes: int) -> list["_Rank"]:
    env = simpy.Environment()
    inboxes = defaultdict[tuple[bool, int, int], simpy.Event](env.event)
    ranks = [_Rank(plan, stage, times_s, passes) for stage in range(len(plan.stages))]
    env.run(env.all_of([env.process(rank.run(env, inboxes)) for rank in ranks]))
    return ranks


def _run(plan: StepPlan, times_s: list[float], passes: int) -> Outcome:
    ranks = _ranks(plan, times_s, passes)
    summed = max((rank.compute.mark for rank in ranks), key=_time)  # all need the gradients' norm
    ends = [rank.update(summed) for rank in ranks]
    end, critical_path = max(ends, key=_time), Counter[int]()
    for rank in ranks:
        rank.wait("bubble", end)
    mark: Mark | None = end
    while mark:
        critical_path[mark[1]] += 1
        mark = mark[2]
    counts = np.zeros((1 + len(ranks), len(times_s)))
    for row, counter in zip(
        counts, (critical_path, *(rank.computed for rank in ranks)), strict=True
    ):
        row[list(counter)] = list(counter.values())
    waited_s = np.array([[rank.waited_s[cause] for cause in WAITS] for rank in ranks])
    return Outcome(np.array(end[0]), counts[0], counts[1:], waited_s)


def _time(mark: Mark) -> float:
    return mark[0]


class _Stream:
    def __init__(self, times_s: list[float]) -> None:
        self.mark, self._times_s = _START, times_s

    def run(self, task: int, after: Mark) -> Mark:
        if not task:
            return after
        start = after if after[0] >= self.mark[0] else self.mark
        self.mark = (start[0] + self._times_s[task], task, start)
        return self.mark


class _Rank:
    def __init__(self, plan: StepPlan, stage: int, times_s: list[float], passes: int) -> None:
        self._plan, self._index, self._passes = plan, stage, passes
        self._stage, self._habits = plan.stages[stage], plan.habits
        self.compute, self._link, self._handovers, self._cpu, self._drive, self._up, self._down = (
            _Stream(times_s) for _ in range(7)
        )
        self.computed, self.waited_s = Counter[int](), dict.fromkeys(WAITS, 0.0)
        self._units = [unit for chunk in self._stage.chunks for unit in chunk.units]
        self._is_offloading = any(unit.load or unit.stash or unit.spill for unit in self._units)
        self._stashed = _START
        self.passed: list[tuple[bool, float, float]] = []
        # Weights that are gathered once a step all set out as it starts, in the order of their use.
        is_once = plan.habits.overlaps and not plan.habits.gathers_forward
        self._gathered = deque(self._link.run(u.gather, _START) for u in self._units * is_once)

    def _compute(self, task: int) -> Mark:
        self.computed[task] += 1
        return self.compute.run(task, self.compute.mark)

    def wait(self, cause: str, mark: Mark) -> None:
        if (waited_s := mark[0] - self.compute.mark[0]) > 0:
            self.waited_s[cause] += waited_s
            self.compute.mark = mark

    def _way(self, part: str, usual: _Stream) -> _Stream:
        return self._drive if part in self._habits.on_drive else usual

    def run(
        self, env: simpy.Environment, inboxes: dict[tuple[bool, int, int], simpy.Event]
    ) -> Generator[simpy.Event, Mark, None]:
        plan, stage, stages = self._plan, self._stage, len(self._plan.stages)
        last = stages * len(stage.chunks) - 1
        for turn in turns(plan.schedule, self._index, stages, len(stage.chunks), self._passes):
            is_backward, own, micro_batch = turn
            chunk, place = stage.chunks[own], own * stages + self._index
            if place != (last if is_backward else 0):
                self.wait("bubble", (yield inboxes[is_backward, place, micro_batch]))
            elif not is_backward:
                self._compute(stage.start)
            start_s = self.compute.mark[0]
            self._pass(chunk, turn)
            self.passed.append((is_backward, start_s, self.compute.mark[0]))
            if 0 <= (target := place + (-1 if is_backward else 1)) <= last:
                if self._habits.overlaps and len(stage.chunks) > 1:
                    sent = self._handovers.run(chunk.handover, self.compute.mark)
                else:
                    sent = self._compute(chunk.handover)
                inboxes[is_backward, target, micro_batch].succeed(sent)
            yield env.timeout(max(self.compute.mark[0] - env.now, 0))
        if not self._habits.overlaps and not self._habits.reduces_always:
            for unit in self._units:
                self._send_gradients(unit, True, True)
        self.wait("data_collectives", self._link.mark)
        self.wait("data_collectives", self._link.run(stage.tying, self.compute.mark))

    def _pass(self, chunk: Chunk, turn: Turn) -> None:
        habits, is_last = self._habits, turn.micro_batch == self._passes - 1
        if turn.is_backward:
            gathers = habits.gathers_backward
            reduces = habits.reduces_always or (is_last and habits.overlaps)
        else:
            gathers, reduces = habits.gathers_forward, False
        if not (chunk.backward if turn.is_backward else chunk.forward):
            return
        if gathers or reduces or self._is_offloading or (self._gathered and not turn.micro_batch):
            self._by_unit(chunk.units[:: -1 if turn.is_backward else 1], turn, gathers, reduces)
        else:
            self._compute(chunk.backward if turn.is_backward else chunk.forward)

    def _fetch(self, unit: Unit, gathers: bool, turn: Turn) -> list[tuple[str, Mark]]:
        now, is_backward, is_first = self.compute.mark, turn.is_backward, turn.micro_batch == 0
        loaded = self._way("weights", self._up).run(unit.load, now)
        waits = [
            ("offload", loaded),
            ("data_collectives", self._link.run(unit.gather * gathers, loaded)),
        ]
        if self._gathered and is_first:
            waits.append(("data_collectives", self._gathered.popleft()))
        if is_backward:
            waits.append(("offload", self._way("activations", self._up).run(unit.stash, now)))
        return waits

    def _by_unit(self, units: Sequence[Unit], turn: Turn, gathers: bool, reduces: bool) -> None:
        """Each unit's inputs are fetched while the one before it runs."""
        is_backward, is_last = turn.is_backward, turn.micro_batch == self._passes - 1
        waits = self._fetch(units[0], gathers, turn)
        for unit, following in zip(units, [*units[1:], None], strict=True):
            for cause, mark in waits:
                self.wait(cause, mark)
            if following:
                waits = self._fetch(following, gathers, turn)
                self._compute(following.rivalry[0] * gathers)
            self._compute(unit.backward if is_backward else unit.forward)
            if is_backward:
                self._compute(unit.rivalry[1] * (reduces and following is not None))
                if reduces or self._habits.overlaps or not is_last:
                    self._send_gradients(unit, reduces, is_last)
            else:  # two buffers take turns
                self.wait("offload", self._stashed)
                self._stashed = self._way("activations", self._down).run(
                    unit.stash, self.compute.mark
                )

    def _send_gradients(self, unit: Unit, reduces: bool, is_last: bool) -> None:
        """A layer is a bucket."""
        mark = self._link.run(unit.reduce * reduces, self.compute.mark)
        mark = self._link.run(unit.combine * is_last, mark)
        if unit.spill and (is_last or self._habits.spills_always):
            way = self._way("gradients", self._down)
            self.wait("offload", way.mark)
            mark = way.run(unit.spill, mark)
        if is_last and self._habits.updates_early:
            self._update_on_host(unit, mark)

    def _update_on_host(self, unit: Unit, after: Mark) -> None:
        mark = self._cpu.run(unit.host_update, self._drive.run(unit.swap, after))
        self._up.run(unit.upload, mark)

    def update(self, summed: Mark) -> Mark:
        self.wait("bubble", summed)
        self.wait("offload", max(self._down.mark, self._drive.mark, key=_time))
        if not self._habits.updates_early:
            for unit in self._units:
                self._update_on_host(unit, self.compute.mark)
        self._compute(self._stage.update)
        self.wait("offload", max(self._cpu.mark, self._up.mark, self._drive.mark, key=_time))
        if not self._habits.overlaps and not self._habits.gathers_forward:
            for unit in self._units:
                self.wait("data_collectives", self._link.run(unit.gather, self.compute.mark))
        return self.compute.mark
