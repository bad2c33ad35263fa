"""Continuous batching, as vLLM's V1 scheduler does it: which sequences run in the next step.

A sequence passes through these queues, of which the last three are vLLM's `running`:

    arriving -> waiting -> prefilling -> decoding -> finished
                   ^------- preempted -------'

Each step has a token budget. Every decoding sequence takes its token first. Prompts that are under
way get chunks of what is left. Then waiting sequences are admitted in order of priority and
arrival, for as long as there are tokens, sequence slots and KV blocks for the first in line. An
engine with `prefill_first`, such as SGLang, runs prompts in steps of their own instead.

If the decodes need more KV blocks than are free, the newest running sequence is *preempted*, and
that step admits nobody. The victim frees its blocks and returns to the front of `waiting`. Later it
recomputes its prompt and its output so far, less what the prefix cache still has. With swapping,
it fetches them back from the offload tier instead.

With *asynchronous scheduling*, an engine chooses a batch while the step before it still runs. So a
new request misses the step that is already chosen, and spends that time in `arriving`. And the
engine learns late that a sequence has ended, so one in `finished` holds its slots and its blocks
for one more step.
"""

from bisect import insort_left, insort_right
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from ...estimators.serving.step import UNLIMITED
from ..core.links import Fetch
from ..core.sequence import Sequence
from .context import SimContext
from .decode_batch import DecodeBatch
from .kv_cache import KVCacheManager
from .kv_connector import KVConnector

# Why the first waiting sequence was not admitted. They are plain ints, which the step log packs.
NOT_BLOCKED, BY_TOKEN_BUDGET, BY_SEQUENCE_SLOTS, BY_KV_CACHE, BY_ADAPTER_SLOTS = range(5)

Chunk = tuple[Sequence, int, int]  # a prompt, its tokens in this step, and its data-parallel rank

_PRIORITY = attrgetter("priority")
_ADMISSION = attrgetter("admission_order")


@dataclass(eq=False)
class Scheduler:
    """The queues of one engine. `Replica` calls `schedule`, lets time pass, and calls `update`."""

    context: SimContext
    kv_cache: KVCacheManager
    connector: KVConnector
    # An engine that only prefills passes each prefilled sequence to this, with its slots and KV.
    hand_over: Callable[[Sequence], None] | None = None

    def __post_init__(self) -> None:
        self.config = config = self.kv_cache.config
        self.metrics = self.context.metrics
        self.arriving: deque[Sequence] = deque()
        self.waiting: deque[Sequence] = deque()
        self.prefilling: list[Sequence] = []
        self.decoding = DecodeBatch(self.kv_cache, self.metrics)
        self.finished: list[Sequence] = []
        self.step = 0  # how many steps have run

        # The batch that `schedule` chose. It has either all the decoding samples or none.
        self.num_decodes = 0
        self.chunks: list[Chunk] = []
        self.blocked = NOT_BLOCKED
        self._growth_bytes = 0  # the KV blocks that its decodes allocate in one step

        # The settings that are read at every step.
        self._ranks = config.parallel.attention_dp
        self._max_batched_tokens = config.limits.max_batched_tokens
        self._decode_query_len = config.decode_query_len
        self._prefill_first = config.engine.prefill_first
        self._is_chunked = config.engine.chunked
        self._is_async = config.engine.lookahead_steps > 0
        self._has_priorities = self.context.workload.traits.priorities is not None
        # Whether a new sequence can be admitted before those that already wait.
        self._can_overtake = self._has_priorities or config.adapter_slots > 0

    def add(self, sequence: Sequence) -> bool:
        """Queues a new sequence. Returns whether it may be next in line, and so change a batch."""
        self.arriving.append(sequence)
        return self._can_overtake or not self.waiting

    def unfinished(self) -> list[Sequence]:
        """Every sequence that this engine has still to finish, oldest first."""
        admitted = {*self.decoding.sequences.values(), *self.prefilling, *self.connector.fetching}
        return sorted(admitted.union(self.waiting, self.arriving), key=attrgetter("request_id"))

    def schedule(self) -> int:
        """Chooses the next batch, and returns for how many steps it would be chosen again.

        That is 0 if there is nothing to run. It is more than 1 only for a batch that just decodes,
        which repeats until a sequence finishes, the KV cache fills or an arrival becomes ready.
        """
        arriving = self.arriving
        while arriving and arriving[0].ready_step <= self.step:
            self._enqueue(self.waiting, arriving.popleft())
        if self.connector.arrived:
            for sequence in self.connector.collect():
                self._resume(sequence)
        if self.finished and not self._is_async:
            self._free_finished(0)

        can_repeat = self._choose_batch()
        if not (self.num_decodes or self.chunks):
            if not (self.finished or arriving):
                return 0 if can_repeat else 1  # a step that preempted everybody still passes
            # No step is running, so the engine frees finished sequences and queues arrivals now.
            self._free_finished(0)
            for sequence in arriving:
                sequence.ready_step = 0
            return self.schedule()
        if self.finished:
            self._free_finished(self._growth_bytes)
            if self.waiting:  # the next step may admit it into the room just freed
                return 1
        if not can_repeat:
            return 1
        if arriving and (self._can_overtake or not self.waiting):
            return self.decoding.steps_unchanged(arriving[0].ready_step - self.step)
        return self.decoding.steps_unchanged(UNLIMITED)

    def update(self, steps: int) -> list[Sequence]:
        """Applies the batch, which has run this many times. Returns the sequences that finished."""
        self.step += steps
        finished = []
        if self.num_decodes:
            grown_bytes = self._growth_bytes if steps == 1 else self.decoding.growth_bytes(steps)
            self.kv_cache.free_bytes -= grown_bytes
            finished = self.decoding.advance(steps)
        if self.chunks:
            for sequence, tokens, _ in self.chunks:
                sequence.num_computed_tokens += tokens
                if sequence.num_computed_tokens == sequence.num_prefill_tokens:
                    self._end_prefill(sequence, finished)
            self.chunks = []
        self.finished += finished
        return finished

    # Choosing a batch.

    def _choose_batch(self) -> bool:
        """Sets `num_decodes` and `chunks`. Returns whether the next step could repeat them."""
        self.blocked = NOT_BLOCKED
        self.num_decodes = self._growth_bytes = 0
        prefill_first = self._prefill_first
        has_prompts = self.waiting or self.prefilling
        if prefill_first and has_prompts:
            self._schedule_prompts()
            if self.chunks:
                return False

        if self.decoding.sequences:
            self._schedule_decodes()
        if self._growth_bytes > self.kv_cache.free_bytes and (self.num_decodes or self.prefilling):
            # Make room for the decodes, and then for the chunks of the prompts under way.
            self._preempt_until_batch_fits()
            if not prefill_first:
                self._schedule_prefilling([self._token_budget()] * self._ranks)
                self._preempt_until_batch_fits()
            self.blocked = BY_KV_CACHE
            return False

        if has_prompts and not prefill_first:
            self._schedule_prompts()
        return not self.chunks

    def _schedule_decodes(self) -> None:
        self.num_decodes = self.decoding.all.count
        self._growth_bytes = self.decoding.next_growth_bytes()

    def _token_budget(self) -> int:
        """The tokens that each data-parallel rank has for prompts, after its decodes."""
        decodes_per_rank = -(-self.num_decodes // self._ranks)
        return self._max_batched_tokens - decodes_per_rank * self._decode_query_len

    def _schedule_prompts(self) -> None:
        budget = self._token_budget()
        if len(self.prefilling) == 1 and not self.waiting and self._is_chunked and budget > 0:
            # A shortcut for the commonest case, in which one long prompt goes on. A change to the
            # size of a chunk belongs both here and in `_add_chunk`.
            sequence = self.prefilling[0]
            tokens = sequence.num_prefill_tokens - sequence.num_computed_tokens
            self.chunks.append((sequence, tokens if tokens < budget else budget, 0))
            return
        budgets = [budget] * self._ranks
        if self.prefilling and not self._schedule_prefilling(budgets):
            self.blocked = BY_TOKEN_BUDGET
        elif self.waiting:
            self.blocked = self._schedule_waiting(budgets)

    def _schedule_prefilling(self, budgets: list[int]) -> bool:
        """Gives each prompt that is under way a chunk. Returns False if the budgets ran out."""
        for sequence in self.prefilling:
            if not (left := self._tokens_left(sequence, budgets)):
                return False
            self._add_chunk(sequence, budgets, left)
        return True

    def _schedule_waiting(self, budgets: list[int]) -> int:
        """Admits waiting sequences in order, until one does not fit. Returns what blocked it."""
        waiting = self.waiting
        adapters = self.kv_cache.adapters
        skipped = 0  # sequences that wait for an adapter slot let those behind them pass
        while skipped < len(waiting):
            sequence = waiting[skipped]
            if sequence.num_samples > self.kv_cache.free_slots:
                return BY_SEQUENCE_SLOTS
            left = self._tokens_left(sequence, budgets)
            if not (left or sequence.remote_kv):
                return BY_TOKEN_BUDGET
            if adapters and adapters.lacks_slot(sequence.adapter):
                skipped += 1
                continue
            fetches = self._allocate(sequence)
            if fetches is None:
                return BY_KV_CACHE
            del waiting[skipped]
            if sequence.is_new:
                sequence.is_new = False
                self.metrics.admitted_ps[sequence.request_id] = self.context.env.now
            if fetches or sequence.remote_kv:
                sequence.fetch_start_ps = self.context.env.now
                self.connector.fetch(sequence, fetches)
            else:
                self.prefilling.append(sequence)
                self._add_chunk(sequence, budgets, left)
        return BY_ADAPTER_SLOTS if skipped else NOT_BLOCKED

    def _allocate(self, sequence: Sequence) -> list[Fetch] | None:
        """As `KVCacheManager.allocate`. A subclass may refuse more."""
        margin_bytes = self.connector.margin_bytes(sequence) if sequence.remote_kv else 0
        return self.kv_cache.allocate(sequence, self._growth_bytes + margin_bytes)

    def _tokens_left(self, sequence: Sequence, budgets: list[int]) -> int:
        """The largest of the ranks' budgets, or 0 if this prompt cannot use it.

        Without chunked prefill a prompt must fit whole. A rank's first one always does, since such
        an engine sizes its budget for the longest.
        """
        left = max(budgets)
        fits = (
            self._is_chunked
            or len(self.chunks) < len(budgets)
            or sequence.num_prefill_tokens <= left
        )
        return left if fits and left > 0 else 0

    def _add_chunk(self, sequence: Sequence, budgets: list[int], left: int) -> None:
        """Puts as much of a prompt as fits on the rank that has this many tokens left."""
        rank = budgets.index(left)
        tokens = sequence.num_prefill_tokens - sequence.num_computed_tokens
        if tokens > left and self._is_chunked:
            tokens = left
        budgets[rank] -= tokens
        self.chunks.append((sequence, tokens, rank))

    # Preemption.

    def _preempt_until_batch_fits(self) -> None:
        """With `cut_when_full`, it drops parallel samples before it preempts any sequence."""
        decoding = self.decoding.sequences.values()
        cuts_samples = self.config.mechanisms.generation.cut_when_full
        while (decoding or self.chunks) and (
            self._growth_bytes > self.kv_cache.free_bytes + self._unwritten_bytes()
        ):
            if cuts_samples and self.num_decodes > len(decoding):
                widest = max(decoding, key=attrgetter("num_samples"))
                self.decoding.cut_samples(widest, widest.num_samples - 1)
            else:
                self._preempt(self._victim())
            self._schedule_decodes()

    def _unwritten_bytes(self) -> int:
        """The room that prompts were charged for, but that no chunk so far has reached."""
        scheduled = {sequence: tokens for sequence, tokens, _ in self.chunks}
        return sum(
            self.kv_cache.unwritten_bytes(each, each.num_computed_tokens + scheduled.get(each, 0))
            for each in self.prefilling
        )

    def _victim(self) -> Sequence:
        """The last admitted of the least urgent sequences. It may be one that has just finished."""
        decoding = self.decoding.sequences.values()
        if self._has_priorities:
            running = [*decoding, *self.prefilling, *self.finished]
            return max(running, key=attrgetter("priority", "admission_order"))
        newest = next(reversed(self.prefilling or decoding))
        return max([newest, *self.finished], key=_ADMISSION)

    def _preempt(self, sequence: Sequence) -> None:
        """Frees a running sequence, and puts it first in line among those of its priority."""
        if sequence in self.finished:
            self.finished.remove(sequence)
            self._free(sequence, True, self._growth_bytes)
            return
        if sequence in self.prefilling:
            self.chunks = [chunk for chunk in self.chunks if chunk[0] is not sequence]
            self._free(sequence, False, self._growth_bytes)
            self.prefilling.remove(sequence)
        else:
            self._preempt_decoding(sequence)
        self.metrics.preemptions += 1
        sequence.num_computed_tokens = 0
        if self._has_priorities:
            insort_left(self.waiting, sequence, key=_PRIORITY)
        else:
            self.waiting.appendleft(sequence)

    def _preempt_decoding(self, sequence: Sequence) -> None:
        """Swaps a sequence's KV out if there is room for it, or else marks it to be recomputed."""
        start_length = sequence.length
        self.decoding.remove(sequence)
        if self._is_async and sequence.length > start_length:
            # A block is cached only once the engine has seen all its tokens, and it is one behind.
            sequence.num_computed_tokens -= 1
        self._free(sequence, False, self._growth_bytes)
        sequence.preempted_ps = self.context.env.now
        if self.connector.swap_out(sequence):
            self.metrics.swaps += 1
            return
        sequence.length += 1  # the prefill that recomputes it also gives its next token
        unit = self.config.mechanisms.generation.tokens_per_step
        output_tokens = round((sequence.length - sequence.prompt_length) * unit)
        tokens = round(sequence.prompt_length * unit) + output_tokens * sequence.num_samples
        sequence.num_prefill_tokens = min(tokens, self.config.context)

    # Moving sequences between the queues.

    def _enqueue(self, queue: deque[Sequence], sequence: Sequence) -> None:
        """Puts a sequence last in line among those of its priority."""
        if self._has_priorities:
            insort_right(queue, sequence, key=_PRIORITY)
        else:
            queue.append(sequence)

    def _resume(self, sequence: Sequence) -> None:
        """Lets an admitted sequence run, once its transfers have arrived."""
        if sequence.num_computed_tokens >= sequence.num_prefill_tokens:
            self._record_token(sequence)
            self.decoding.add(sequence)
            return
        self.prefilling.append(sequence)
        if sequence.preempted_ps is None:
            waited_ps = self.context.env.now - sequence.fetch_start_ps
            self.metrics.fetching_ps[sequence.request_id] += waited_ps

    def _end_prefill(self, sequence: Sequence, finished: list[Sequence]) -> None:
        """The step that ends a prompt also gives a token, which may be the sequence's last."""
        self.prefilling.remove(sequence)
        if sequence.prefix_blocks and self.kv_cache.prefixes:
            self.kv_cache.prefixes.write_through(sequence.prefix_blocks)
        if sequence.length == sequence.final_length:
            self._record_token(sequence)
            finished.append(sequence)
        elif self.hand_over:
            self.metrics.prefilled_ps[sequence.request_id] = self.context.env.now
            self.hand_over(sequence)
        else:
            self._record_token(sequence)
            self.decoding.add(sequence)

    def _record_token(self, sequence: Sequence) -> None:
        """Records a sequence's first token, or its first since it was preempted."""
        now_ps = self.context.env.now
        if sequence.preempted_ps is None:
            self.metrics.first_token_ps[sequence.request_id] = now_ps
        else:
            self.metrics.stalls_ps.append((sequence.request_id, now_ps - sequence.preempted_ps))

    def _free_finished(self, promised_bytes: int) -> None:
        if len(self.finished) > 1:
            self.finished.sort(key=_ADMISSION)
        for sequence in self.finished:
            self._free(sequence, True, promised_bytes)
        self.finished.clear()

    def _free(self, sequence: Sequence, is_finished: bool, promised_bytes: int) -> None:
        """Frees a sequence's slots and room, after this step has taken `promised_bytes`."""
        kv_cache = self.kv_cache
        if self.prefilling and kv_cache.evictable.size_bytes:
            promised_bytes -= self._unwritten_bytes()  # unwritten blocks have evicted nothing yet
        kv_cache.free(sequence, is_finished, promised_bytes)
        kv_cache.free_slots += sequence.num_samples
