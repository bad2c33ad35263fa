"""One training step on SimPy, with one rank for each pipeline stage.

A rank has a stream for compute, and one for each resource that works beside it. Like a CUDA
stream, each runs its tasks in the order in which they were issued, and waits on events of others.
Those events carry their own times, so SimPy only has to resume a stage when its input arrives.
"""

from collections import defaultdict, deque
from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import simpy

from ...estimators.training.step_plan import NOTHING, Chunk, StepPlan, Unit
from ...models.base.ops import Floats
from .schedules import Action, actions

# What the compute stream can wait for.
WAITS = ("bubble", "data_collectives", "offload")
BUBBLE, COLLECTIVES, OFFLOAD = range(3)
# A round is a micro-batch for each stage. After so many rounds, every further round is alike.
_SETTLING_ROUNDS = 3


@dataclass(slots=True)
class _Event:
    """The end of a task. From the step's last event, `after` leads back along the critical path."""

    time_s: float
    task: int
    after: "_Event | None"


_START = _Event(0.0, NOTHING, None)
# What arrives at a chunk, by the direction, the chunk's number in the model and the micro-batch.
_Inboxes = dict[tuple[bool, int, int], simpy.Event]


class Outcome(NamedTuple):
    """A simulated step. Each field is linear in the micro-batches, once the pipeline has filled."""

    step_s: Floats
    critical_path: Floats  # how often each task lies on it
    computed: Floats  # [stage, task], how often the stage's compute stream ran it
    waited_s: Floats  # [stage, cause], in the order of `WAITS`


class Pass(NamedTuple):
    """When one pass ran, in seconds from the start of the step."""

    is_backward: bool
    start_s: float
    end_s: float


def simulate_step(plan: StepPlan, durations_s: Floats) -> Outcome:
    """Simulate a step whose tasks take `durations_s`.

    A step of many micro-batches is extrapolated from two shorter ones.
    """
    pp = plan.job.pp
    fewest = _SETTLING_ROUNDS * pp + plan.micro_batches % pp
    if plan.micro_batches <= 2 * fewest + pp:
        return run_step(plan, durations_s, plan.micro_batches)
    short = run_step(plan, durations_s, fewest)
    longer = run_step(plan, durations_s, fewest + pp)
    rounds = (plan.micro_batches - fewest) // pp
    return Outcome(*(a + (b - a) * rounds for a, b in zip(short, longer, strict=True)))


def run_passes(plan: StepPlan, durations_s: Floats, micro_batches: int) -> list["Rank"]:
    """Return the ranks with their `timeline` of passes, once their gradients are reduced."""
    env = simpy.Environment()
    inboxes: _Inboxes = defaultdict(env.event)
    times_s = durations_s.tolist()
    ranks = [Rank(plan, stage, times_s, micro_batches) for stage in range(plan.job.pp)]
    env.run(env.all_of([env.process(rank.run(inboxes)) for rank in ranks]))
    return ranks


def run_step(plan: StepPlan, durations_s: Floats, micro_batches: int) -> Outcome:
    """Simulate the whole of a step of so many micro-batches."""
    ranks = run_passes(plan, durations_s, micro_batches)
    # Gradient clipping needs the norm over all stages, so no stage updates before the last is done.
    reduced = _latest(*(rank.compute for rank in ranks))
    for rank in ranks:
        rank.wait(BUBBLE, reduced)
        rank.optimizer_step()
    end = _latest(*(rank.compute for rank in ranks))
    for rank in ranks:
        rank.wait(BUBBLE, end)
    critical_path = np.zeros(len(durations_s))
    event: _Event | None = end
    while event:
        critical_path[event.task] += 1
        event = event.after
    computed = np.array([rank.computed for rank in ranks])
    waited_s = np.array([rank.waited_s for rank in ranks])
    return Outcome(np.array(end.time_s), critical_path, computed, waited_s)


class _Stream:
    """A resource that runs one task at a time. `last` is the end of its latest task."""

    def __init__(self, durations_s: list[float]) -> None:
        self.last = _START
        self._durations_s = durations_s

    def run(self, task: int, after: _Event) -> _Event:
        """Issue a task that may start after an event, and return its end."""
        if not task:
            return after
        start = after if after.time_s >= self.last.time_s else self.last
        self.last = _Event(start.time_s + self._durations_s[task], task, start)
        return self.last


def _latest(*streams: _Stream) -> _Event:
    return max((stream.last for stream in streams), key=lambda event: event.time_s)


class Rank:
    """One GPU of a pipeline stage. A task that is multiplied by False is `NOTHING`."""

    def __init__(
        self, plan: StepPlan, stage: int, durations_s: list[float], micro_batches: int
    ) -> None:
        self._job = job = plan.job
        self._index = stage
        self._micro_batches = micro_batches
        self._stage = plan.stages[stage]
        # Whether collectives and pipeline sends run beside compute.
        sharding = "sharded" if job.zero else "unsharded"
        self._overlaps = job.zero == 3 or job.traits.overlaps in ("always", sharding)
        # Whether every micro-batch reduces its gradients, and all-gathers in its forward pass.
        # Otherwise each happens once a step, as it does in any pipeline.
        self._reduces_always = job.pp == 1 and job.zero >= 2
        self._regathers = self._reduces_always and (job.zero == 3 or job.traits.zero2_regathers)
        self.compute, self._nccl, self._p2p, self._cpu, self._drive, self._h2d, self._d2h = (
            _Stream(durations_s) for _ in range(7)
        )
        self.computed = [0] * len(durations_s)  # how often the compute stream has run each task
        self.waited_s = [0.0] * len(WAITS)
        self.timeline: list[Pass] = []
        self._units = [unit for chunk in self._stage.chunks for unit in chunk.units]
        self._is_offloading = any(
            unit.load_weights
            or unit.load_reference
            or unit.copy_activations
            or unit.offload_gradients
            for unit in self._units
        )
        self._activations_copied = _START
        # All-gathers that run once a step are all issued at its start, in the order of their use.
        self._all_gathers = deque[_Event]()
        if self._overlaps and not self._regathers:
            self._all_gathers.extend(
                self._nccl.run(unit.all_gather, _START) for unit in self._units
            )

    def _issue(self, stream: _Stream, task: int) -> _Event:
        """Issue a task that starts once the compute so far is done, and return its end."""
        return stream.run(task, self.compute.last)

    def _compute(self, task: int) -> _Event:
        self.computed[task] += 1
        return self.compute.run(task, self.compute.last)

    def wait(self, cause: int, event: _Event) -> None:
        """Stall the compute stream until an event, and charge the time to one of `WAITS`."""
        if (waited_s := event.time_s - self.compute.last.time_s) > 0:
            self.waited_s[cause] += waited_s
            self.compute.last = event

    def _copy_stream(self, part: str, usual: _Stream) -> _Stream:
        """Return the stream that copies an offloaded part. A drive serves both directions."""
        return self._drive if self._job.offloaded.get(part) == "nvme" else usual

    def run(self, inboxes: _Inboxes) -> Generator[simpy.Event, _Event, None]:
        """Run the stage's schedule as a SimPy process, until its gradients are reduced."""
        stage = self._stage
        pp = self._job.pp
        chunks = len(stage.chunks)
        for action in actions(self._job, self._index, self._micro_batches):
            is_backward, own_chunk, micro_batch = action
            chunk = stage.chunks[own_chunk]
            place = own_chunk * pp + self._index  # among all the model's chunks
            direction = -1 if is_backward else 1
            if 0 <= place - direction < pp * chunks:
                self.wait(BUBBLE, (yield inboxes[is_backward, place, micro_batch]))
            elif not is_backward:
                self._compute(stage.start_micro_batch)
            start_s = self.compute.last.time_s
            self._run_chunk(chunk, action)
            self.timeline.append(Pass(is_backward, start_s, self.compute.last.time_s))
            if 0 <= place + direction < pp * chunks:
                if self._overlaps and chunks > 1:  # only interleaving has other work meanwhile
                    sent = self._issue(self._p2p, chunk.send)
                else:
                    sent = self._compute(chunk.send)
                inboxes[is_backward, place + direction, micro_batch].succeed(sent)
        if not self._overlaps and not self._reduces_always:
            for unit in self._units:
                self._send_gradients(unit, reduces=True, is_last=True)
        self.wait(COLLECTIVES, self._nccl.last)
        self.wait(COLLECTIVES, self._issue(self._nccl, stage.embedding_reduce))

    def _run_chunk(self, chunk: Chunk, action: Action) -> None:
        """Run one pass. Each unit's inputs are prefetched while the unit before it computes."""
        is_backward = action.is_backward
        is_last = action.micro_batch == self._micro_batches - 1
        gathers = self._regathers and (self._job.zero == 3 or not is_backward)
        reduces = is_backward and (self._reduces_always or (is_last and self._overlaps))
        whole_pass = chunk.backward if is_backward else chunk.forward
        if not whole_pass:
            return
        awaits_weights = self._all_gathers and action.micro_batch == 0
        if not (gathers or reduces or self._is_offloading or awaits_weights):
            self._compute(whole_pass)  # a shortcut for speed, as nothing runs between the units
            return

        units = chunk.units[::-1] if is_backward else chunk.units
        arrivals = self._prefetch(units[0], gathers, action)
        for unit, following in zip(units, [*units[1:], None], strict=True):
            for cause, event in arrivals:
                self.wait(cause, event)
            if following:
                arrivals = self._prefetch(following, gathers, action)
                self._compute(following.all_gather_contention * gathers)
            if is_backward:
                self._compute(unit.backward)
                self._compute(unit.reduce_contention * (reduces and following is not None))
                if reduces or self._overlaps or not is_last:
                    self._send_gradients(unit, reduces, is_last)
            else:
                self._compute(unit.forward)
                self.wait(OFFLOAD, self._activations_copied)  # two buffers take turns
                stream = self._copy_stream("activations", self._d2h)
                self._activations_copied = self._issue(stream, unit.copy_activations)

    def _prefetch(self, unit: Unit, gathers: bool, action: Action) -> list[tuple[int, _Event]]:
        """Start to fetch a unit's weights and activations, and return what it must wait for."""
        loader = self._copy_stream("weights", self._h2d)
        loaded = self._issue(loader, unit.load_weights)
        gathered = self._nccl.run(unit.all_gather * gathers, loaded)
        if not action.is_backward and (unit.load_reference or unit.gather_reference):
            # The reference's pass is merged with the policy's, unit by unit.
            loaded = loader.run(unit.load_reference, loaded)
            gathered = self._nccl.run(unit.gather_reference, loaded) if gathers else gathered
        arrivals = [(OFFLOAD, loaded), (COLLECTIVES, gathered)]
        if self._all_gathers and action.micro_batch == 0:
            arrivals.append((COLLECTIVES, self._all_gathers.popleft()))
        if action.is_backward:
            stream = self._copy_stream("activations", self._h2d)
            arrivals.append((OFFLOAD, self._issue(stream, unit.copy_activations)))
        return arrivals

    def _send_gradients(self, unit: Unit, reduces: bool, is_last: bool) -> None:
        """Reduce and offload a unit's gradients as one bucket. `is_last` is of the micro-batch."""
        done = self._issue(self._nccl, unit.reduce * reduces)
        done = self._nccl.run(unit.replica_reduce * is_last, done)
        if unit.offload_gradients and (is_last or "gradients" in self._job.offloaded):
            stream = self._copy_stream("gradients", self._d2h)
            self.wait(OFFLOAD, stream.last)  # the buffer of the previous copy must be free
            done = stream.run(unit.offload_gradients, done)
        if is_last and self._job.optimizer_in_backward:
            self._update_on_cpu(unit, done)

    def _update_on_cpu(self, unit: Unit, after: _Event) -> None:
        swapped = self._drive.run(unit.swap_optimizer, after)
        self._h2d.run(unit.upload, self._cpu.run(unit.cpu_update, swapped))

    def optimizer_step(self) -> None:
        """Update the weights, and all-gather them if the next step will not do that as it runs."""
        self.wait(OFFLOAD, _latest(self._d2h, self._drive))
        if not self._job.optimizer_in_backward:
            for unit in self._units:
                self._update_on_cpu(unit, self.compute.last)
        self._compute(self._stage.update)
        self.wait(OFFLOAD, _latest(self._cpu, self._h2d, self._drive))
        if not self._overlaps and not self._regathers:
            for unit in self._units:
                self.wait(COLLECTIVES, self._issue(self._nccl, unit.all_gather))
