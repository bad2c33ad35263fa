"""Continuous batching: which requests run in the next step, and for how long that holds.

Running requests go first, then waiting ones in order of arrival, under one token budget. A full
pool preempts the newest request, to be recomputed, and that step admits nobody.
"""

from collections import deque
from heapq import heappop, heappush

from ..models.deployment import Server
from .ledger import Ledger
from .pool import Pool

# Why the head of the queue was not admitted.
NOT_BLOCKED, BY_TOKENS, BY_SEQUENCES, BY_MEMORY = range(4)

# A request, its prompt tokens in this step, those before them, and whether they are the last.
Chunk = tuple[int, int, int, bool]

# An event is one integer, which sorts by tick: the tick, the request, and whether it finishes.
_TICK_SHIFT = 32
_REQUEST_MASK = (1 << _TICK_SHIFT) - 1


class Scheduler:
    def __init__(self, server: Server, pool: Pool, ledger: Ledger) -> None:
        self.pool = pool
        self.waiting: deque[int] = deque()
        self.decoding: dict[int, int] = {}  # each request's offset, oldest first
        self.step = 0
        self.clock = 0  # steps that decoded
        # The batch that `schedule` chose.
        self.decodes = 0
        self.chunks: list[Chunk] = []
        self.blocked = NOT_BLOCKED
        self._ledger = ledger
        self._most_sequences, self._most_tokens = server.limits
        self._chunked = server.engine.chunked
        self._prefill_first = server.engine.prefill_first
        self._unfinished: tuple[int, int] | None = None  # a prompt, and its tokens done
        self._young: set[int] = set()
        self._events: list[int] = []  # a heap; those of preempted requests stay and are ignored

    def schedule(self, now_ps: int) -> int:
        """Choose a batch. Returns for how many steps it would be chosen again; 0 when idle."""
        pool, waiting = self.pool, self.waiting
        self.chunks = []
        self.blocked = NOT_BLOCKED
        if self._prefill_first and (waiting or self._unfinished):
            self._add_prompts(self._most_tokens, 0)
            if self.chunks:
                self.decodes = 0
                return 1
        preempted = False
        while (growth_bytes := pool.growth_bytes(self.clock, 1)) > pool.free_bytes:
            self._preempt(now_ps)
            preempted = True
        self.decodes = decodes = len(self.decoding)
        if preempted:
            self.blocked = BY_MEMORY
            return 1
        if not self._prefill_first and (waiting or self._unfinished):
            self._add_prompts(self._most_tokens - decodes, growth_bytes)
            if self.chunks:
                return 1
        if not decodes:
            return 0
        steps = (self._events[0] >> _TICK_SHIFT) - self.clock
        if waiting and not self.blocked:
            steps = min(steps, self._ledger.ready_step[waiting[0]] - self.step)
        return steps if steps == 1 else pool.steps_with_room(self.clock, steps)

    def _add_prompts(self, budget: int, promised_bytes: int) -> None:
        ledger, pool, waiting, chunks = self._ledger, self.pool, self.waiting, self.chunks
        # An idle engine has no step scheduled ahead, so whatever waits can join.
        is_idle = not self.decoding and not self._unfinished
        if self._unfinished:
            request, done = self._unfinished
            tokens = ledger.inputs[request] + ledger.generated[request] - done
            chunks.append((request, min(tokens, budget), done, tokens <= budget))
            budget -= tokens
        seats = self._most_sequences - len(self.decoding) - len(chunks)
        while waiting:
            request = waiting[0]
            if ledger.ready_step[request] > self.step and not is_idle:
                return
            if not seats:
                self.blocked = BY_SEQUENCES
                return
            tokens = ledger.inputs[request] + ledger.generated[request]
            # Without chunking, an engine sizes its budget so that any one prompt fits.
            if budget <= 0 or (tokens > budget and chunks and not self._chunked):
                self.blocked = BY_TOKENS
                return
            size_bytes = pool.held_bytes(tokens, ledger.inputs[request] + ledger.outputs[request])
            if size_bytes + promised_bytes > pool.free_bytes:
                self.blocked = BY_MEMORY
                return
            pool.free_bytes -= size_bytes
            is_whole = tokens <= budget or not self._chunked
            chunks.append((waiting.popleft(), tokens if is_whole else budget, 0, is_whole))
            budget -= tokens
            seats -= 1

    def _preempt(self, now_ps: int) -> None:
        ledger = self._ledger
        if self._unfinished:
            request, self._unfinished = self._unfinished[0], None
            tokens = ledger.inputs[request] + ledger.generated[request]
            self.pool.free_bytes += self.pool.held_bytes(tokens, 0)
        else:
            request = next(reversed(self.decoding))
            ledger.generated[request] = self._release(request) + 1 - ledger.inputs[request]
            ledger.preempted_ps[request] = now_ps
        ledger.preemptions += 1
        ledger.ready_step[request] = 0
        self.waiting.appendleft(request)

    def _release(self, request: int) -> int:
        """Take a decoding request out. Returns the tokens that it held."""
        pool, offset = self.pool, self.decoding.pop(request)
        pool.decoding.change(offset, -1)
        if request in self._young:
            self._young.remove(request)
            pool.young.change(offset, -1)
        tokens = offset + self.clock
        pool.free_bytes += pool.held_bytes(tokens, tokens + 1)
        return tokens

    def advance(self, steps: int, now_ps: int) -> list[int]:
        """The batch has run `steps` times. Returns the requests that finished."""
        finished: list[int] = []
        self.step += steps
        if self.decodes:
            self.pool.free_bytes -= self.pool.growth_bytes(self.clock, steps)
            self.clock += steps
            events, due = self._events, (self.clock + 1) << _TICK_SHIFT
            while events and events[0] < due:
                self._handle(heappop(events) & _REQUEST_MASK, finished)
        if self.chunks:
            self._unfinished = None
            for request, tokens, done, is_last in self.chunks:
                if is_last:
                    self._start_decoding(request, done + tokens, now_ps, finished)
                else:
                    self._unfinished = (request, done + tokens)
        return finished

    def _handle(self, event: int, finished: list[int]) -> None:
        request = event >> 1
        offset = self.decoding.get(request)
        if offset is None:
            return
        tokens, ledger = offset + self.clock, self._ledger
        if event & 1:
            if tokens + 1 == ledger.inputs[request] + ledger.outputs[request]:
                self._release(request)
                finished.append(request)
        elif tokens == self.pool.window and request in self._young:
            self._young.remove(request)
            self.pool.young.change(offset, -1)

    def _start_decoding(self, request: int, tokens: int, now_ps: int, finished: list[int]) -> None:
        """The step that ends a prompt also gives a token."""
        ledger, pool = self._ledger, self.pool
        if ledger.generated[request]:
            ledger.stalls_ps.append((request, now_ps - ledger.preempted_ps.pop(request)))
        else:
            ledger.first_token_ps[request] = now_ps
        remaining = ledger.outputs[request] - ledger.generated[request] - 1
        if not remaining:
            pool.free_bytes += pool.held_bytes(tokens, tokens + 1)
            finished.append(request)
            return
        self.decoding[request] = offset = tokens - self.clock
        pool.decoding.change(offset, 1)
        heappush(self._events, (self.clock + remaining) << _TICK_SHIFT | request << 1 | 1)
        if tokens < pool.window:
            self._young.add(request)
            pool.young.change(offset, 1)
            if tokens + remaining > pool.window:
                heappush(self._events, (pool.window - offset) << _TICK_SHIFT | request << 1)
