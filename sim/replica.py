"""One engine's loop: schedule a batch, then advance it many steps at once, in closed form."""

import math
from array import array
from collections.abc import Callable

import simpy
from simpy.events import EventPriority

from ..estimators.step import StepCosts
from .scheduler import Scheduler

# One row of a replica's log for each leap. Times are picoseconds; those of a step are its first.
LOG_COLUMNS = (
    "start",
    "steps",
    "step",
    "increase",
    "tokens",
    "decodes",
    "prompts",
    "outputs",
    "decode",
    "prefill",
    "held",  # decoding requests, whether or not they are in the batch
    "blocked",
    "free_bytes",
)
# At one instant, steps end first, then requests arrive, and then idle replicas wake.
_WAKE_PRIORITY = EventPriority(2)


class _Alarm(simpy.Event):
    """A timeout with a priority, which fixes the order of simultaneous events."""

    def __init__(
        self,
        env: simpy.Environment,
        delay_ps: int,
        priority: EventPriority,
        ring: Callable[..., None],
    ) -> None:
        # Set as SimPy's own Timeout sets them, which saves a call for each event.
        self.env, self.callbacks, self._ok, self._value = env, [ring], True, None
        env.schedule(self, priority, delay_ps)


class Replica:
    """It acts in event callbacks, since interrupting a SimPy process costs more than a step."""

    def __init__(
        self,
        env: simpy.Environment,
        index: int,
        scheduler: Scheduler,
        costs: StepCosts,
        on_finish: Callable[[int, list[int]], None],
        leap: bool = True,
        record: bool = True,
    ) -> None:
        self.log = array("d")
        self._env, self._index, self._scheduler, self._costs = env, index, scheduler, costs
        self._on_finish, self._leap, self._record = on_finish, leap, record
        self._priority = EventPriority(-index)
        self._lookahead_steps = costs.server.engine.lookahead_steps
        self._alarm: _Alarm | None = None  # None while idle
        self._start_ps = self._steps = self._step_ps = self._increase_ps = 0

    def submit(self, request: int) -> int:
        """Queue a request. Returns the first step that it can join."""
        scheduler = self._scheduler
        scheduler.waiting.append(request)
        if not self._steps:
            if self._alarm is None:
                self._alarm = _Alarm(self._env, 0, _WAKE_PRIORITY, self._begin)
            return scheduler.step
        now_ps = int(self._env.now)
        steps = self._steps_done(now_ps - self._start_ps) + 1 + self._lookahead_steps
        # Behind other waiting requests it changes nothing, so the leap goes on.
        if steps < self._steps and len(scheduler.waiting) == 1:
            self._run_for(steps, now_ps)
            if self._record:
                self.log[1 - len(LOG_COLUMNS)] = steps
        return scheduler.step + steps

    def _steps_done(self, elapsed_ps: int) -> int:
        """The largest n with n * step + n * (n - 1) / 2 * increase <= elapsed."""
        if self._steps == 1:
            return 0
        if not self._increase_ps:
            return elapsed_ps // self._step_ps
        b = 2 * self._step_ps - self._increase_ps
        return (math.isqrt(b * b + 8 * self._increase_ps * elapsed_ps) - b) // (
            2 * self._increase_ps
        )

    def _run_for(self, steps: int, now_ps: int) -> None:
        self._steps = steps
        length_ps = steps * self._step_ps + steps * (steps - 1) // 2 * self._increase_ps
        delay_ps = self._start_ps + length_ps - now_ps
        self._alarm = _Alarm(self._env, delay_ps, self._priority, self._end)

    def _end(self, alarm: simpy.Event) -> None:
        if alarm is not self._alarm:  # the leap was cut short
            return
        if finished := self._scheduler.advance(self._steps, int(self._env.now)):
            self._on_finish(self._index, finished)
        self._begin(alarm)

    def _begin(self, _: simpy.Event) -> None:
        scheduler, costs, now_ps = self._scheduler, self._costs, int(self._env.now)
        steps = scheduler.schedule(now_ps)
        if not steps:
            self._steps, self._alarm = 0, None
            return
        tokens = outputs = decodes = scheduler.decodes
        decode_ps = prefill_ps = increase_ps = 0
        if decodes:
            decode_ps, increase_ps = costs.decode_ps(
                decodes, *scheduler.pool.reads(scheduler.clock)
            )
        for _request, new, done, ends in scheduler.chunks:
            tokens += new
            outputs += ends
            prefill_ps += costs.chunk_ps(new, done)
        prompts = len(scheduler.chunks)
        step_ps, starved_ps = costs.step_ps(
            tokens, decodes, prompts, outputs, decode_ps + prefill_ps
        )
        if starved_ps:  # steps take the same time until attention has used up the slack
            steps = min(steps, starved_ps // (increase_ps or 1) + 1)
            increase_ps = 0
        if not self._leap:
            steps = 1
        self._start_ps, self._step_ps, self._increase_ps = now_ps, step_ps, increase_ps
        self._run_for(steps, now_ps)
        if self._record:
            batch = (tokens, decodes, prompts, outputs, decode_ps, prefill_ps)
            state = (len(scheduler.decoding), scheduler.blocked, scheduler.pool.free_bytes)
            self.log.extend((now_ps, steps, step_ps, increase_ps, *batch, *state))
