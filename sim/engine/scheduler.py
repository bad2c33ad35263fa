"""Continuous batching: which requests run in the next step, and for how long that holds.

Running requests go first, then waiting ones by priority and arrival, under each rank's token
budget. A full pool preempts the newest request, and that step admits nobody.

An engine that schedules a step ahead has chosen the next batch before it learns that a request has
finished. So that request keeps its seat and its room for one more step.
"""

from bisect import insort_left, insort_right
from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush
from operator import attrgetter

from ...models.serving.engine_config import EngineConfig
from ..core.request_metrics import RequestMetrics
from ..core.sequence import Sequence
from .kv_cache import KVCacheManager
from .kv_connector import KVConnector
from .prefixes import Fetch

# Why the head of the queue was not admitted.
NOT_BLOCKED, BY_TOKENS, BY_SEQUENCES, BY_MEMORY, BY_ADAPTERS = range(5)

Chunk = tuple[Sequence, int, int]  # a prompt, its tokens in this step, and its rank

# An event is one integer, which sorts by tick: the tick, and then the request.
_TICK_SHIFT = 32
_REQUEST_MASK = (1 << _TICK_SHIFT) - 1
_PRIORITY = attrgetter("priority")
_ADMISSION = attrgetter("admission")
_PRIORITY_AND_ADMISSION = attrgetter("priority", "admission")


class Scheduler:
    """With `hand_over`, it only prefills, and passes on each request with its seat and its room."""

    def __init__(
        self,
        server: EngineConfig,
        kv_pool: KVCacheManager,
        metrics: RequestMetrics,
        mover: KVConnector,
        has_priorities: bool = False,
        hand_over: Callable[[Sequence], None] | None = None,
    ) -> None:
        self.kv_pool, self.mover = kv_pool, mover
        self.arriving: deque[Sequence] = deque()  # too late for the steps chosen so far
        self.waiting: deque[Sequence] = deque()
        self.decoding: dict[int, Sequence] = {}  # by request, oldest first
        self.step = 0
        self.clock = 0  # steps that decoded
        # The batch that `schedule` chose.
        self.decodes = 0
        self.chunks: list[Chunk] = []
        self.blocked = NOT_BLOCKED
        self._ledger, self._has_priorities, self._hand_over = metrics, has_priorities, hand_over
        generation, self._ranks = server.mechanisms.generation, server.parallel.dp
        self._most_tokens, self._context = server.limits.max_batched_tokens, server.context
        self._chunked, self._prefill_first = server.engine.chunked, server.engine.prefill_first
        self._width, self._tokens_each = 1 + generation.draft_tokens, generation.tokens_per_step
        self._cut_after = -int(-(generation.cut_after_tokens or 0) // self._tokens_each)
        self._cut_when_full = generation.cut_when_full
        self._started: list[Sequence] = []  # admitted, with some of the prompt to go
        self._finished: list[Sequence] = []  # that still hold their seats and their room
        self._slots = kv_pool.shared if server.adapter_slots else None
        self._may_overtake = has_priorities or server.adapter_slots > 0
        self._looks_ahead = server.engine.lookahead_steps > 0
        self._growth_bytes = 0  # that the batch's decodes take in their first step
        self._events: list[int] = []  # a heap; those of preempted requests stay and do nothing

    def enqueue(self, sequence: Sequence) -> bool:
        """Returns whether it may be the next to be admitted."""
        self.arriving.append(sequence)
        return self._may_overtake or not self.waiting

    def sequences(self) -> list[Sequence]:
        """All that it has been given and has not finished, oldest first."""
        own = {*self.decoding.values(), *self._started, *self.mover.fetching, *self.waiting}
        return sorted(own.union(self.arriving), key=attrgetter("request"))

    def _join(self, queue: deque[Sequence], sequence: Sequence) -> None:
        if self._has_priorities:
            insort_right(queue, sequence, key=_PRIORITY)
        else:
            queue.append(sequence)

    def schedule(self, now_ps: int) -> int:
        """Choose a batch. Returns for how many steps it would be chosen again; 0 when idle."""
        arriving = self.arriving
        while arriving and arriving[0].ready_step <= self.step:
            self._join(self.waiting, arriving.popleft())
        if self.mover.arrived:
            self._take_in(now_ps)
        if self._finished and not self._looks_ahead:
            self._release_finished(0)
        is_open_ended = self._choose(now_ps)
        if not (self.decodes or self.chunks):
            if not (self._finished or arriving):
                return 0 if is_open_ended else 1
            # With no step to run, the engine catches up on all that has happened and chooses again.
            self._release_finished(0)
            for sequence in arriving:
                sequence.ready_step = 0
            return self.schedule(now_ps)
        if self._finished:
            self._release_finished(self._growth_bytes)
            if self.waiting:
                return 1
        if not is_open_ended:
            return 1
        steps = (self._events[0] >> _TICK_SHIFT) - self.clock
        if arriving and (self._may_overtake or not self.waiting):
            steps = min(steps, arriving[0].ready_step - self.step)
        return steps if steps == 1 else self.kv_pool.steps_with_room(self.clock, steps)

    def _choose(self, now_ps: int) -> bool:
        """Returns whether the batch only decodes, with nobody preempted for it."""
        kv_pool, waiting, started = self.kv_pool, self.waiting, self._started
        self.chunks = []
        self.blocked = NOT_BLOCKED
        self.decodes = self._growth_bytes = 0
        if self._prefill_first and (waiting or started):
            self._add_prompts(self._most_tokens, now_ps)
            if self.chunks:
                return False
        if self.decoding:
            self.decodes = kv_pool.decoding.count
            self._growth_bytes = kv_pool.growth_bytes(self.clock, 1)
        if self._growth_bytes > kv_pool.free_bytes and (self.decodes or started):
            self._choose_in_full_pool(now_ps)
            return False
        if self._prefill_first or not (waiting or started):
            return True
        budget = self._most_tokens + -self.decodes // self._ranks * self._width
        # The commonest case, which `_add_prompts` would also handle: one prompt goes on.
        if not waiting and len(started) == 1 and self._chunked and budget > 0:
            left = started[0].tokens - started[0].done
            self.chunks.append((started[0], left if left < budget else budget, 0))
            return False
        self._add_prompts(budget, now_ps)
        return not self.chunks

    def _choose_in_full_pool(self, now_ps: int) -> None:
        """Makes room for the decodes, and then for the next chunks of the prompts under way."""
        self._make_room(now_ps)
        if not self._prefill_first:
            budget = self._most_tokens + -self.decodes // self._ranks * self._width
            self._continue_prompts([budget] * self._ranks)
            self._make_room(now_ps)
        self.blocked = BY_MEMORY

    def _unwritten_bytes(self) -> int:
        """The room of admitted prompts that the chunks chosen so far do not reach."""
        size_bytes = 0
        for sequence in self._started:
            done = sequence.done
            for owner, tokens, _ in self.chunks:
                if owner is sequence:
                    done += tokens
            if done < sequence.tokens:
                size_bytes += self.kv_pool.unwritten_bytes(sequence, done)
        return size_bytes

    def _release(self, sequence: Sequence, is_answered: bool, growth_bytes: int) -> None:
        """Frees its seat and its room, after the next step's decodes have taken `growth_bytes`."""
        kv_pool = self.kv_pool
        if self._started and kv_pool.cache and kv_pool.cache.idle.size_bytes:
            growth_bytes -= self._unwritten_bytes()
        kv_pool.release(sequence, is_answered, growth_bytes)
        kv_pool.free_seats += sequence.width

    def _release_finished(self, growth_bytes: int) -> None:
        finished = self._finished
        if len(finished) > 1:
            finished.sort(key=_ADMISSION)
        for sequence in finished:
            self._release(sequence, True, growth_bytes)
        finished.clear()

    def _take_in(self, now_ps: int) -> None:
        for sequence in self.mover.collect():
            if sequence.done < sequence.tokens:
                self._started.append(sequence)
                if sequence.preempted_ps is None:
                    self._ledger.fetching_ps[sequence.request] += now_ps - sequence.since_ps
            else:
                self._start_decoding(sequence, now_ps)

    def _continue_prompts(self, budgets: list[int]) -> bool:
        """Returns whether the budgets held a chunk of every prompt that is under way."""
        whole = budgets[0]
        for sequence in self._started:
            if not self._has_budget(sequence, budgets, whole):
                return False
            self._add_chunk(sequence, budgets)
        return True

    def _add_prompts(self, budget: int, now_ps: int) -> None:
        waiting, budgets = self.waiting, [budget] * self._ranks
        if self._started and not self._continue_prompts(budgets):
            self.blocked = BY_TOKENS
            return
        place = 0  # those before it wait for a slot for their adapters, and let others pass
        while place < len(waiting):
            sequence = waiting[place]
            if sequence.width > self.kv_pool.free_seats:
                self.blocked = BY_SEQUENCES
                return
            if not (sequence.source or self._has_budget(sequence, budgets, budget)):
                self.blocked = BY_TOKENS
                return
            if self._slots and not self._slots.has_slot(sequence.request):
                self.blocked = BY_ADAPTERS
                place += 1
                continue
            fetches = self._admit(sequence)
            if fetches is None:
                self.blocked = BY_MEMORY
                return
            del waiting[place]
            if sequence.is_new:
                sequence.is_new, self._ledger.admitted_ps[sequence.request] = False, now_ps
            if fetches or sequence.source:
                self.mover.fetch(sequence, fetches, now_ps)
            else:
                self._started.append(sequence)
                self._add_chunk(sequence, budgets)

    def _admit(self, sequence: Sequence) -> list[Fetch] | None:
        """What it must fetch first, or None if there is no room."""
        margin_bytes = self.mover.margin_bytes(sequence) if sequence.source else 0
        return self.kv_pool.admit(sequence, self._growth_bytes + margin_bytes)

    def _has_budget(self, sequence: Sequence, budgets: list[int], whole: int) -> bool:
        """Without chunking, an engine sizes its budget so that any one prompt fits."""
        left = max(budgets)
        return left > 0 and (self._chunked or left == whole or sequence.tokens <= left)

    def _add_chunk(self, sequence: Sequence, budgets: list[int]) -> None:
        rank, tokens = budgets.index(left := max(budgets)), sequence.tokens - sequence.done
        if tokens > left and self._chunked:
            tokens = left
        budgets[rank] -= tokens
        self.chunks.append((sequence, tokens, rank))

    def _make_room(self, now_ps: int) -> None:
        """Cuts samples or preempts requests until the batch fits."""
        kv_pool, running = self.kv_pool, self.decoding.values()
        while (running or self.chunks) and (
            self._growth_bytes > kv_pool.free_bytes + self._unwritten_bytes()
        ):
            widest = (
                max(running, key=attrgetter("width")) if self._cut_when_full and running else None
            )
            if widest and widest.width > 1:
                self._narrow(widest, widest.width - 1)
            else:
                self._preempt(self._victim(), now_ps)
            self.decodes = kv_pool.decoding.count if running else 0
            self._growth_bytes = kv_pool.growth_bytes(self.clock, 1) if running else 0

    def _victim(self) -> Sequence:
        """The newest request of the least urgent. It may be one that has just finished."""
        running = self.decoding.values()
        if self._has_priorities:
            return max([*running, *self._started, *self._finished], key=_PRIORITY_AND_ADMISSION)
        newest = self._started[-1] if self._started else next(reversed(running))
        return max([newest, *self._finished], key=_ADMISSION)

    def _preempt(self, sequence: Sequence, now_ps: int) -> None:
        if sequence in self._finished:
            self._finished.remove(sequence)
            self._release(sequence, True, self._growth_bytes)
            return
        if sequence.request in self.decoding:
            has_decoded = sequence.offset + self.clock > sequence.length
            self._stop_decoding(sequence)
            if has_decoded and self._looks_ahead:
                sequence.done -= 1  # a page is cached only once the engine has seen all its tokens
            self._release(sequence, False, self._growth_bytes)
            sequence.preempted_ps = now_ps
            if self.mover.swap_out(sequence, sequence.length):
                self._ledger.swaps += 1
            else:  # computing it all again also gives its next token
                sequence.length += 1
                answered = round((sequence.length - sequence.start) * self._tokens_each)
                prompt = round(sequence.start * self._tokens_each)
                sequence.tokens = min(prompt + answered * sequence.width, self._context)
        else:
            self.chunks = [chunk for chunk in self.chunks if chunk[0] is not sequence]
            self._release(sequence, False, self._growth_bytes)
            self._started.remove(sequence)
        self._ledger.preemptions += 1
        sequence.done = 0
        if self._has_priorities:
            insort_left(self.waiting, sequence, key=_PRIORITY)
        else:
            self.waiting.appendleft(sequence)

    def _narrow(self, sequence: Sequence, width: int) -> None:
        self._ledger.samples_cut += sequence.width - width
        self.kv_pool.narrow(sequence, sequence.offset + self.clock, width)

    def _stop_decoding(self, sequence: Sequence) -> None:
        """Takes it out of the batch, and brings its length and its computed tokens up to date."""
        del self.decoding[sequence.request]
        self.kv_pool.count(sequence, -sequence.width)
        length = sequence.offset + self.clock
        sequence.done += round((length - sequence.length) * self._tokens_each)
        sequence.length = length

    def advance(self, steps: int, now_ps: int) -> list[int]:
        """The batch has run `steps` times. Returns the requests that finished."""
        finished: list[int] = []
        self.step += steps
        if self.decodes:
            kv_pool = self.kv_pool
            kv_pool.free_bytes -= (
                self._growth_bytes if steps == 1 else kv_pool.growth_bytes(self.clock, steps)
            )
            self.clock += steps
            events, due = self._events, (self.clock + 1) << _TICK_SHIFT
            while events and events[0] < due:
                if sequence := self.decoding.get(heappop(events) & _REQUEST_MASK):
                    self._look_at(sequence, finished)
        if chunks := self.chunks:
            self.chunks = []
            for sequence, tokens, _ in chunks:
                sequence.done += tokens
                if sequence.done == sequence.tokens:
                    self._end_prompt(sequence, now_ps, finished)
        return finished

    def _look_at(self, sequence: Sequence, finished: list[int]) -> None:
        length, knots = sequence.offset + self.clock, self.kv_pool.knots
        if length == sequence.last:
            self._stop_decoding(sequence)
            self._finished.append(sequence)
            finished.append(sequence.request)
            return
        while sequence.knot < len(knots) and knots[sequence.knot] <= length:
            self.kv_pool.short[sequence.knot].change(sequence.offset, -sequence.width)
            sequence.knot += 1
        if sequence.width > 1 and 0 < self._cut_after <= length + 1 - sequence.start:
            self._narrow(sequence, 1)

    def _end_prompt(self, sequence: Sequence, now_ps: int, finished: list[int]) -> None:
        """The step that ends a prompt also gives a token."""
        self._started.remove(sequence)
        if shared := self.kv_pool.shared:
            shared.write_through(sequence.request)
        if sequence.length == sequence.last:
            self._note_token(sequence, now_ps)
            self._finished.append(sequence)
            finished.append(sequence.request)
        elif self._hand_over:
            self._ledger.prefilled_ps[sequence.request] = now_ps
            self._hand_over(sequence)
        else:
            self._start_decoding(sequence, now_ps)

    def _note_token(self, sequence: Sequence, now_ps: int) -> None:
        if sequence.preempted_ps is None:
            self._ledger.first_token_ps[sequence.request] = now_ps
        else:
            self._ledger.stalls_ps.append((sequence.request, now_ps - sequence.preempted_ps))

    def _start_decoding(self, sequence: Sequence, now_ps: int) -> None:
        self._note_token(sequence, now_ps)
        length, request, events = sequence.length, sequence.request, self._events
        self.decoding[request] = sequence
        sequence.offset = offset = length - self.clock
        heappush(events, (sequence.last - offset) << _TICK_SHIFT | request)
        sequence.knot = 0
        for knot in self.kv_pool.knots:
            if knot <= length:
                sequence.knot += 1
            elif knot < sequence.last:
                heappush(events, (knot - offset) << _TICK_SHIFT | request)
        if sequence.width > 1 and self._cut_after:
            cut = max(sequence.start + self._cut_after - 1, length + 1)
            heappush(events, (min(cut, sequence.last) - offset) << _TICK_SHIFT | request)
        self.kv_pool.count(sequence, sequence.width)
