"""One engine's loop: schedule a batch, then advance it many steps at once, in closed form."""

import math
from collections.abc import Callable, Generator

import simpy
from simpy.events import EventPriority

from ...estimators.serving.step import NO_PROMPTS, PS_PER_S, PromptTotals, StepBatch, StepCosts
from ...estimators.serving.streaming import Streaming
from ..core.links import Path
from ..core.sequence import Sequence
from ..core.step_log import pack
from ..core.timer import WAKING, TimerEvent
from ..core.wiring import TierPaths
from .scheduler import Scheduler

_NOTHING_MOVED = (0.0, 0.0, 0.0)

OnStep = Callable[[int, StepBatch | None], None]  # a leap's first step and its time; None once idle


class Replica:
    """It acts in event callbacks, since interrupting a SimPy process costs more than a step."""

    def __init__(
        self,
        env: simpy.Environment,
        index: int,
        scheduler: Scheduler,
        costs: StepCosts,
        on_finish: Callable[[int, list[int]], None],
        tier: TierPaths,
        leap: bool = True,
        record: bool = True,
    ) -> None:
        self.log, self.scheduler, self.costs = bytearray(), scheduler, costs
        self.on_busy: Callable[[bool], None] | None = None
        self.on_step: OnStep | None = None
        self.is_halted, self._stretch = False, 1.0
        self._env, self._index, self._tier = env, index, tier
        self._on_finish, self._leap, self._record = on_finish, leap, record
        self._priority = EventPriority(-index)
        self._lookahead_steps, self._ranks = (
            costs.server.engine.lookahead_steps,
            costs.server.parallel.dp,
        )
        self._alarm: TimerEvent | None = None  # None while idle
        self._start_ps = self._steps = self._step_ps = self._increase_ps = 0
        self._moved = _NOTHING_MOVED
        self._row: tuple[float, ...] = ()
        scheduler.mover.on_arrival = self.interrupt

    def submit(self, sequence: Sequence) -> None:
        # Behind other waiting requests it changes nothing, so the leap goes on.
        is_next = self.scheduler.enqueue(sequence)
        sequence.ready_step = self.interrupt(self._lookahead_steps, is_next)

    def interrupt(self, after_steps: int = 0, cuts: bool = True) -> int:
        """Has it schedule again, `after_steps` past the present one. Returns that step's number."""
        if not self._steps:
            if self._alarm is None:
                self._alarm = TimerEvent(self._env, 0, self._wake, WAKING)
            return self.scheduler.step
        now_ps = int(self._env.now)
        steps = self._steps_done(now_ps - self._start_ps) + 1 + after_steps
        if steps < self._steps and cuts:
            self._run_for(steps, now_ps)
        return self.scheduler.step + steps

    def halt(self) -> None:
        """Its present step never ends, and it starts no other."""
        self.is_halted, self._steps, self._alarm = True, 0, None

    def stretch(self, factor: float) -> None:
        """From now on its steps take this many times their time alone. It must not leap."""
        before, self._stretch, now_ps = self._stretch, factor, int(self._env.now)
        if self._steps and self._alarm and factor != before:
            done_ps = now_ps - self._start_ps
            self._step_ps = done_ps + round((self._step_ps - done_ps) * factor / before)
            self._run_for(1, now_ps)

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
        self._alarm = TimerEvent(self._env, delay_ps, self._end, self._priority)

    def _end(self, alarm: simpy.Event) -> None:
        if alarm is not self._alarm:  # the leap was cut short
            return
        if self._record:
            self.log += pack(self._start_ps, self._steps, self._step_ps, *self._row)
            if self.costs.streaming and self.costs.streaming.is_even:
                for what, path, size_bytes in self._stages():
                    path.note(what, size_bytes * self._steps, self._start_ps)
        if finished := self.scheduler.advance(self._steps, now_ps := int(self._env.now)):
            self._on_finish(self._index, finished)
        self._begin(now_ps)

    def _wake(self, _: simpy.Event) -> None:
        self._begin(int(self._env.now))

    def _begin(self, now_ps: int) -> None:
        if self.is_halted:
            self._alarm = None
            return
        scheduler, costs = self.scheduler, self.costs
        steps, kv_pool = scheduler.schedule(now_ps), scheduler.kv_pool
        if self.on_busy and bool(steps) != bool(self._steps):
            self.on_busy(bool(steps))
        if not steps:
            self._steps, self._alarm = 0, None
            if self.on_step:
                self.on_step(0, None)
            return
        decodes, chunks = scheduler.decodes, scheduler.chunks
        decode_ps = increase_ps = adapters = 0
        if decodes:
            cached = kv_pool.decoding.offsets + decodes * scheduler.clock
            below = kv_pool.below(scheduler.clock) if kv_pool.knots else ()
            reread = kv_pool.reread_tokens + (kv_pool.shared.reread_tokens if kv_pool.shared else 0)
            decode_ps, increase_ps = costs.decode_ps(decodes, cached, below, reread)
        prompts = self._prompts() if chunks else NO_PROMPTS
        if kv_pool.shared:
            adapters = kv_pool.shared.adapters(decodes > 0, (chunk[0].request for chunk in chunks))
        step_ps, increase_ps, horizon = costs.step_ps(
            decodes, decode_ps, increase_ps, prompts, adapters
        )
        moved, is_known = _NOTHING_MOVED, not scheduler.mover.swapping_bytes
        if streaming := costs.streaming:
            self._moved = moved = self._streamed_bytes(streaming, prompts[3])
            if is_known := streaming.is_even:
                step_ps, increase_ps, crossing = costs.streamed_ps(step_ps, increase_ps, moved)
                horizon = min(horizon, crossing)
        self._start_ps, self._step_ps, self._increase_ps = now_ps, step_ps, increase_ps
        if is_known and (steps == 1 or not self._leap):
            self._steps, self._alarm = 1, TimerEvent(self._env, step_ps, self._end, self._priority)
        elif is_known:
            self._run_for(min(steps, horizon), now_ps)
        else:
            self._steps, self._alarm = 1, None
            swap = ("swap", self._tier.writing, scheduler.mover.swapping_bytes)
            scheduler.mover.swapping_bytes = 0
            self._env.process(self._waiting_step([swap, *self._stages()]))
        if self.on_step:
            self._stretch = 1.0
            self.on_step(step_ps, (decodes, decode_ps, prompts, adapters, moved))
        if self._record:
            held = kv_pool.decoding.count if scheduler.decoding else 0
            free_bytes = kv_pool.free_bytes if kv_pool.free_bytes > 0 else 0
            batch = (self._index, increase_ps, decodes, decode_ps, *prompts, adapters)
            self._row = (*batch, held, scheduler.blocked, free_bytes, *moved)

    def _prompts(self) -> PromptTotals:
        chunk_ps, chunks, ranks = self.costs.chunk_ps, self.scheduler.chunks, self._ranks
        if len(chunks) == 1:  # by far the most common
            sequence, new, _ = chunks[0]
            return (
                1,
                new,
                chunk_ps(new, sequence.done),
                new,
                int(sequence.done + new == sequence.tokens),
            )
        tokens, attention_ps, ends = [0] * ranks, [0] * ranks, 0
        for sequence, new, rank in chunks:
            tokens[rank] += new
            attention_ps[rank] += chunk_ps(new, sequence.done)
            ends += sequence.done + new == sequence.tokens
        return -(-len(chunks) // ranks), max(tokens), max(attention_ps), sum(tokens), ends

    def _streamed_bytes(
        self, streaming: Streaming, prompt_tokens: int
    ) -> tuple[float, float, float]:
        scheduler = self.scheduler
        kv_pool, decodes, clock = scheduler.kv_pool, scheduler.decodes, scheduler.clock
        reached = [
            *(n for n, _ in kv_pool.below(clock)),
            kv_pool.decoding.offsets + decodes * clock,
        ]
        lengths = [sequence.done + new for sequence, new, _ in scheduler.chunks]
        decoded = reached if decodes else [0] * len(reached)
        return streaming.step_bytes(decodes, prompt_tokens, decoded, lengths)

    def _stages(self) -> list[tuple[str, Path, float]]:
        """What the present step reads from the tier."""
        if not (streaming := self.costs.streaming):
            return []
        transit, *inside = (n * f for n, f in zip(self._moved, streaming.factors, strict=True))
        return [
            ("compute", self._tier.inside, sum(inside)),
            ("stream", self._tier.reading, transit),
        ]

    def _waiting_step(
        self, stages: list[tuple[str, Path, float]]
    ) -> Generator[simpy.Event, None, None]:
        """Others may change the pace of its links, so it cannot leap. Only the stream overlaps the
        GPU's work."""
        env, streaming, busy_ps = self._env, self.costs.streaming, self._step_ps
        left_ps = busy_ps
        for what, path, size_bytes in stages:
            if not size_bytes:
                continue
            start_ps, done = env.now, env.event()
            path.send(what, size_bytes, done.trigger)
            yield done
            slow_ps = (env.now - start_ps) * (self.costs.slowdown - 1)
            if streaming and what == "stream":
                transit_ps = env.now - start_ps + slow_ps + streaming.latency_s * PS_PER_S
                both_ps = max(transit_ps, busy_ps) + min(transit_ps, busy_ps) * streaming.exposed
                left_ps += round(both_ps - busy_ps - (env.now - start_ps))
            else:
                left_ps += round(slow_ps)
        if not self.is_halted:
            self._step_ps = int(env.now) - self._start_ps + max(left_ps, 0)
            self._run_for(1, int(env.now))
