"""An engine's step loop: schedule a batch, price it, wait that long, and apply it.

Most steps only decode, and the scheduler would choose the same batch many times over. A *leap* runs
all those steps as one event. Each step reads one more token of every sequence's KV cache, so each
takes a fixed `increase` longer than the last, and n of them take the arithmetic series

    n * step + n * (n - 1) / 2 * increase.

The scheduler says how long the batch stays the same, and `StepCosts` how long that line holds. If a
request arrives in the meantime, `interrupt` cuts the leap short at the end of a step. All times are
whole picoseconds, so every request gets exactly the times that it gets without leaps (`--no-leap`).
A step with a prompt in it, or one that waits for a shared link, is a leap of one.

The virtual engines of a pipeline pass through the same stages, and no batch can overtake another.
So all the batches in flight queue behind one that has a prompt in it. Batches that only decode are
about equally long, and are taken to follow each other without waiting, which lets them leap.
"""

import math
import operator
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...estimators.serving.step import NO_PROMPTS, PS_PER_S, PromptTotals, StepBatch, StepCosts
from ...estimators.serving.streaming import OffloadTraffic
from ..core.links import Fetch
from ..core.records import pack_row
from ..core.sequence import NO_ADAPTER, Sequence
from .scheduler import Scheduler

if TYPE_CHECKING:
    import simpy

    from ..core.events import Timer

_NOTHING_STREAMED = (0.0, 0.0, 0.0)


@dataclass(eq=False)
class Replica:
    """One engine, which alternates between `_start_leap` and `_end_leap` while it has work.

    These are timer callbacks and not a SimPy process, since interrupting a process costs more than
    a step does. A replica with P pipeline stages is P of these; see `Design`.
    """

    number: int  # among all the deployment's engines; it orders steps that end at the same instant
    scheduler: Scheduler
    costs: StepCosts  # may be replaced between leaps, as by a power cap
    on_finish: Callable[[int, list[Sequence]], None]  # gets `number`, and the sequences that ended
    # In a pipeline: gives all the replica's virtual engines, of which there is one for each stage.
    pipeline: Callable[[], list["Replica"]] | None = None

    def __post_init__(self) -> None:
        self.log = bytearray()  # the rows of a `StepLog`
        self.is_halted = False
        # Observers. One is told when the engine turns busy or idle. The other is told the time
        # and the batch of each leap's first step, and gets None for the batch when it turns idle.
        self.on_busy: Callable[[bool], None] | None = None
        self.on_leap: Callable[[int, StepBatch | None], None] | None = None
        self.busy_share = 1.0  # for `on_leap`: of that step's time, not spent waiting in a pipeline
        self._context = self.scheduler.context
        self._env = self._context.env
        self.scheduler.connector.on_arrival = self.interrupt

        # The present leap, which has no steps while the engine is idle.
        self._start_ps = self._steps = self._step_ps = self._increase_ps = 0
        self._timer: Timer | None = None
        # If it is a step that had to keep its place in a pipeline: when it leaves the first stage,
        # and whether it has a prompt in it.
        self._first_stage_end_ps: int | None = None
        self._holds_up_others = False
        self._slowdown = 1.0
        self._streamed_bytes = _NOTHING_STREAMED
        self._log_row: tuple[float, ...] = ()

    def submit(self, sequence: Sequence) -> None:
        """Takes a new sequence. Behind other waiting ones it changes nothing, so a leap goes on."""
        is_next = self.scheduler.add(sequence)
        sequence.ready_step = self.interrupt(self.scheduler.config.engine.lookahead_steps, is_next)

    def interrupt(self, after_steps: int = 0, cuts_leap: bool = True) -> int:
        """Has the engine schedule again, `after_steps` after the step that is running, or at once
        if it is idle. Returns the number of the step that it will then choose."""
        if not self._steps:
            env = self._env
            self._timer = self._timer or env.start_timer(0, self._start_leap, env.WAKING)
            return self.scheduler.step
        steps = self._steps_done(self._env.now) + 1 + after_steps
        if cuts_leap and steps < self._steps:
            self._end_after(steps)
        return self.scheduler.step + steps

    def halt(self) -> None:
        """Stops the engine, as a failure does. The running step never ends."""
        self.is_halted = True
        self._holds_up_others = False
        self._steps = 0
        self._timer = None

    def slow_down(self, factor: float) -> None:
        """Makes the rest of the running step take `factor` times as long as it would with the GPU
        to itself. Only an engine that does not leap can be slowed."""
        if self._steps and self._timer and factor != self._slowdown:
            done_ps = self._env.now - self._start_ps
            self._step_ps = done_ps + round((self._step_ps - done_ps) * factor / self._slowdown)
            self._end_after(1)
        self._slowdown = factor

    def _start_leap(self, _: object = None) -> None:
        """Schedules a batch, and sets a timer for the end of the last step that repeats it."""
        self._timer = None
        if self.is_halted:
            return
        scheduler = self.scheduler
        steps = scheduler.schedule()
        if self.on_busy and bool(steps) != bool(self._steps):
            self.on_busy(bool(steps))
        if not steps:
            self._steps = 0
            if self.on_leap:
                self.on_leap(0, None)
            return

        # Price the first step, and the increase. They hold for `horizon` steps, after which
        # another resource, such as the host or a link, would bound the step.
        costs = self.costs
        decoding = scheduler.decoding
        kv_cache = scheduler.kv_cache
        decodes = scheduler.num_decodes
        decode_attention_ps = increase_ps = 0
        if decodes:
            below = decoding.below_knots() if kv_cache.knots else ()
            decode_attention_ps, increase_ps = costs.decode_attention_ps(
                decodes, decoding.total_length(), below, decoding.reread_tokens
            )
        prompts = self._prompt_totals() if scheduler.chunks else NO_PROMPTS
        adapters = self._count_adapters() if kv_cache.adapters else 0
        step_ps, increase_ps, horizon = costs.step_ps(
            decodes, decode_attention_ps, increase_ps, prompts, adapters
        )
        waits_for_links = scheduler.connector.swapping_bytes > 0
        streamed = _NOTHING_STREAMED
        if streaming := costs.streaming:
            self._streamed_bytes = streamed = self._count_streamed_bytes(streaming)
            waits_for_links = not streaming.is_even
            if streaming.is_even:  # it has its link to itself, so the time is known in advance
                step_ps, increase_ps, crossing = costs.streamed_ps(step_ps, increase_ps, streamed)
                horizon = min(horizon, crossing)

        wait_ps = 0
        if self.pipeline:
            self._first_stage_end_ps = None
            self._holds_up_others = bool(scheduler.chunks) and not waits_for_links
            engines = self.pipeline()
            if not waits_for_links and any(each._holds_up_others for each in engines):
                wait_ps = self._wait_in_pipeline_ps(engines, step_ps)
                step_ps += wait_ps
                steps = 1

        self._start_ps = self._env.now
        self._step_ps = step_ps
        self._increase_ps = increase_ps
        if waits_for_links:
            self._steps = 1
            self._env.process(self._step_with_transfers())
        elif steps > 1 and self._context.leap:
            self._end_after(min(steps, horizon))
        else:  # a shortcut for `_end_after(1)`
            self._steps = 1
            self._timer = self._env.start_timer(step_ps, self._end_leap, -self.number)

        if self.on_leap:
            self._slowdown = 1.0
            self.busy_share = 1 - wait_ps / step_ps
            batch = (decodes, decode_attention_ps, prompts, adapters, streamed)
            self.on_leap(step_ps - wait_ps, batch)
        if self._context.record:
            self._log_row = (
                increase_ps,
                wait_ps,
                self.number,
                decoding.all.count,
                scheduler.blocked,
                kv_cache.free_bytes if kv_cache.free_bytes > 0 else 0,
                decodes,
                decode_attention_ps,
                *prompts,
                adapters,
                *streamed,
            )

    def _end_after(self, steps: int) -> None:
        """Sets the leap's length in steps, and a timer for its end in place of any earlier one."""
        self._steps = steps
        length_ps = steps * self._step_ps + steps * (steps - 1) // 2 * self._increase_ps
        delay_ps = self._start_ps + length_ps - self._env.now
        self._timer = self._env.start_timer(delay_ps, self._end_leap, -self.number)

    def _end_leap(self, timer: object) -> None:
        if timer is not self._timer:  # the leap was cut short, or the engine halted
            return
        if self._context.record:
            self.log += pack_row(self._start_ps, self._steps, self._step_ps, *self._log_row)
            if (streaming := self.costs.streaming) and streaming.is_even:
                for what, path, size_bytes in self._tier_reads(streaming):
                    path.record(what, size_bytes * self._steps, self._start_ps)
        self._holds_up_others = False
        if finished := self.scheduler.update(self._steps):
            self.on_finish(self.number, finished)
        self._start_leap()

    def _wait_in_pipeline_ps(self, engines: list["Replica"], step_ps: int) -> int:
        """How long a step that starts now waits for the batches ahead of it, in all the stages.

        With equal stages, two bounds are exact. It enters the first stage once the batch before it
        has left that, and it ends at least one stage's time after that batch has ended.
        """
        start_ps = last_end_ps = now_ps = self._env.now
        for other in engines:
            if other is not self and other._steps:
                # Of the steps that end at one instant, those of lower numbers end after this one's.
                is_pending = self._steps > 0 and other.number < self.number
                first_stage_end_ps, end_ps = other._end_leap_early(
                    now_ps - is_pending, len(engines)
                )
                start_ps = max(start_ps, first_stage_end_ps)
                last_end_ps = max(last_end_ps, end_ps)
        stage_ps = step_ps // len(engines)
        self._first_stage_end_ps = start_ps + stage_ps
        return max(start_ps, last_end_ps + stage_ps - step_ps) - now_ps

    def _end_leap_early(self, at_ps: int, stages: int) -> tuple[int, int]:
        """Ends the leap with the step that runs at this time. Returns when that step leaves the
        first of the pipeline's stages, and when it leaves the last."""
        done = self._steps_done(at_ps)
        if done + 1 < self._steps:
            self._end_after(done + 1)
        start_ps = (
            self._start_ps + done * self._step_ps + done * (done - 1) // 2 * self._increase_ps
        )
        step_ps = self._step_ps + done * self._increase_ps
        return self._first_stage_end_ps or start_ps + step_ps // stages, start_ps + step_ps

    def _steps_done(self, at_ps: int) -> int:
        """How many steps of the present leap have ended by a time: its series, solved for n."""
        if self._steps == 1:
            return 0
        elapsed_ps = at_ps - self._start_ps
        increase_ps = self._increase_ps
        if not increase_ps:
            return elapsed_ps // self._step_ps
        b = 2 * self._step_ps - increase_ps
        return (math.isqrt(b * b + 8 * increase_ps * elapsed_ps) - b) // (2 * increase_ps)

    def _prompt_totals(self) -> PromptTotals:
        """Sums up the batch's chunks. Data-parallel ranks step together, so the busiest counts."""
        chunks = self.scheduler.chunks
        if len(chunks) == 1:  # a shortcut for by far the most common case
            sequence, new_tokens, _ = chunks[0]
            computed = sequence.num_computed_tokens
            ends = int(computed + new_tokens == sequence.num_prefill_tokens)
            return (
                1,
                new_tokens,
                self.costs.prefill_attention_ps(new_tokens, computed),
                new_tokens,
                ends,
            )
        ranks = self.scheduler.config.parallel.attention_dp
        tokens = [0] * ranks
        attention_ps = [0] * ranks
        ends = 0
        for sequence, new_tokens, rank in chunks:
            tokens[rank] += new_tokens
            attention_ps[rank] += self.costs.prefill_attention_ps(
                new_tokens, sequence.num_computed_tokens
            )
            ends += sequence.num_computed_tokens + new_tokens == sequence.num_prefill_tokens
        return -(-len(chunks) // ranks), max(tokens), max(attention_ps), sum(tokens), ends

    def _count_adapters(self) -> int:
        """How many different adapters the batch reads."""
        scheduler = self.scheduler
        decoding = scheduler.decoding.adapters if scheduler.num_decodes else {}
        prefilling = {sequence.adapter for sequence, _, _ in scheduler.chunks}
        return len(decoding) + len(prefilling.difference(decoding, [NO_ADAPTER]))

    # The rest is for engines that offload weights or KV, or that swap.

    def _count_streamed_bytes(self, streaming: OffloadTraffic) -> tuple[float, float, float]:
        """The offloaded bytes that the batch moves over the link, and that it reads in the tier of
        weights and of KV."""
        scheduler = self.scheduler
        decoding = scheduler.decoding
        lengths = [*(length for length, _ in decoding.below_knots()), decoding.total_length()]
        return streaming.step_bytes(
            scheduler.num_decodes,
            sum(tokens for _, tokens, _ in scheduler.chunks),
            lengths if scheduler.num_decodes else [0] * len(lengths),
            [sequence.num_computed_tokens + tokens for sequence, tokens, _ in scheduler.chunks],
        )

    def _tier_reads(self, streaming: OffloadTraffic) -> list[Fetch]:
        """What one step computes in the offload tier, and what it streams from there."""
        tier = self.scheduler.connector.tier
        transit_bytes, *in_tier = map(operator.mul, self._streamed_bytes, streaming.factors)
        return [
            Fetch("compute", tier.internal, sum(in_tier)),
            Fetch("stream", tier.reading, transit_bytes),
        ]

    def _step_with_transfers(self) -> Generator["simpy.Event", None, None]:
        """Runs a step whose time is not known in advance, since others may share its links.

        It swaps out what it preempted, reads the offload tier, and then does the GPU's work. Only
        the stream overlaps that work: of the shorter of the two, just the share `streaming.exposed`
        adds to the step.
        """
        env = self._env
        streaming = self.costs.streaming
        connector = self.scheduler.connector
        transfers = [Fetch("swap", connector.tier.writing, connector.swapping_bytes)]
        connector.swapping_bytes = 0
        if streaming:
            transfers += self._tier_reads(streaming)
        gpu_ps = left_ps = self._step_ps
        for what, path, size_bytes in transfers:
            if not size_bytes:
                continue
            start_ps = env.now
            arrival = env.event()
            path.send(what, size_bytes, arrival.succeed)
            yield arrival
            waited_ps = env.now - start_ps
            # A cautious run slows every time down, and the links know nothing of that.
            extra_ps = waited_ps * (self.costs.overheads.overall - 1)
            if streaming and what == "stream":
                transit_ps = waited_ps + extra_ps + streaming.latency_s * PS_PER_S
                both_ps = max(transit_ps, gpu_ps) + min(transit_ps, gpu_ps) * streaming.exposed
                extra_ps = both_ps - gpu_ps - waited_ps
            left_ps += round(extra_ps)
        if not self.is_halted:
            self._step_ps = env.now - self._start_ps + max(left_ps, 0)
            self._end_after(1)
