"""The sequences that are decoding, kept so that any number of steps takes the same time to apply.

Every decode step makes each of these sequences one longer. So no length is stored. The batch has a
*decode clock* that counts its steps, and a sequence's length is its fixed `clock_offset` plus that
clock. Running sums over the offsets then give what a leap needs, with no loop over the sequences:
how many tokens attention reads, and how many KV blocks the next n steps allocate.

A sequence needs attention of its own only at a few lengths: where it finishes, where it passes a
knot such as the end of a sliding window, and where its samples are cut. A heap has those events.
"""

from bisect import bisect_right
from dataclasses import dataclass
from heapq import heappop, heappush

from ...estimators.serving.step import TokensBelowKnots
from ..core.records import RequestMetrics
from ..core.sequence import NO_ADAPTER, Sequence
from .kv_cache import KVCacheManager


class _Sums:
    """Running sums over a group of decoding sequences, in which each sample counts as one."""

    def __init__(self, block_length: int) -> None:
        self.count = self.offsets = 0
        self._block = block_length
        # How many need a new block at each value of the clock, modulo the block's length. The
        # cycle is laid out twice, so that a slice of it never wraps.
        self.due = [0] * (2 * block_length)

    def add(self, offset: int, count: int) -> None:
        """Adds samples with this clock offset to the group. A negative count removes them."""
        phase = -offset % self._block
        self.due[phase] += count
        self.due[phase + self._block] += count
        self.count += count
        self.offsets += count * offset

    def new_blocks(self, clock: int, steps: int) -> int:
        """The blocks that the group allocates in its next `steps`."""
        phase = clock % self._block
        return steps // self._block * self.count + sum(
            self.due[phase : phase + steps % self._block]
        )


@dataclass(eq=False)
class DecodeBatch:
    """The running sequences of one scheduler whose prompts are done."""

    kv_cache: KVCacheManager
    metrics: RequestMetrics

    def __post_init__(self) -> None:
        kv_cache = self.kv_cache
        self.sequences: dict[int, Sequence] = {}  # by request id, oldest first
        self.clock = 0
        self.all = _Sums(kv_cache.block_length)
        self.adapters: dict[int, int] = {}  # the sequences of each adapter that a step reads
        # Tokens that a step reads again for a further sample or sequence, and so finds in L2.
        self.reread_tokens = 0
        self._readers: dict[int, int] = {}  # the sequences of each prefix block
        self._below_knot = [_Sums(kv_cache.block_length) for _ in kv_cache.knots]
        # For each kind of layer: the sequences whose KV still grows there, and its block's bytes.
        self._growing = [(self.all, kv_cache.full_block_bytes)]
        self._growing += [(self._below_knot[knot], size) for knot, size in kv_cache.windows]
        if kv_cache.reserves_output:
            self._growing = []
        # A heap of clock values with request ids. Those of preempted sequences stay, unused.
        self._events: list[tuple[int, int]] = []
        self._tokens_per_step = kv_cache.config.mechanisms.generation.tokens_per_step

    def add(self, sequence: Sequence) -> None:
        """Starts to decode a sequence from its `length`."""
        request = sequence.request_id
        self.sequences[request] = sequence
        sequence.clock_offset = offset = sequence.length - self.clock
        heappush(self._events, (sequence.final_length - offset, request))
        sequence.knots_passed = 0
        for knot in self.kv_cache.knots:
            if knot <= sequence.length:
                sequence.knots_passed += 1
            elif knot < sequence.final_length:
                heappush(self._events, (knot - offset, request))
        if sequence.num_samples > 1 and self.kv_cache.cut_after_steps:
            cut = min(max(self._cut_length(sequence), sequence.length + 1), sequence.final_length)
            heappush(self._events, (cut - offset, request))
        self._tally(sequence, 1)

    def remove(self, sequence: Sequence) -> None:
        """Stops decoding a sequence, and brings its length and its computed tokens up to date."""
        del self.sequences[sequence.request_id]
        self._tally(sequence, -1)
        steps = sequence.clock_offset + self.clock - sequence.length
        sequence.length += steps
        sequence.num_computed_tokens += round(steps * self._tokens_per_step)

    def cut_samples(self, sequence: Sequence, num_samples: int) -> None:
        """Leaves a sequence only this many samples."""
        self.metrics.samples_cut += sequence.num_samples - num_samples
        self._tally(sequence, -1)
        self.kv_cache.cut_samples(sequence, sequence.clock_offset + self.clock, num_samples)
        self._tally(sequence, 1)

    def advance(self, steps: int) -> list[Sequence]:
        """Applies this many decode steps. Removes the sequences that finish, and returns them."""
        self.clock += steps
        events = self._events
        finished = []
        while events and events[0][0] <= self.clock:
            if not (sequence := self.sequences.get(heappop(events)[1])):
                continue
            length = sequence.clock_offset + self.clock
            if length == sequence.final_length:
                self.remove(sequence)
                finished.append(sequence)
                continue
            passed = bisect_right(self.kv_cache.knots, length)
            for sums in self._below_knot[sequence.knots_passed : passed]:
                sums.add(sequence.clock_offset, -sequence.num_samples)
            sequence.knots_passed = passed
            can_cut = sequence.num_samples > 1 and self.kv_cache.cut_after_steps
            if can_cut and length >= self._cut_length(sequence):
                self.cut_samples(sequence, 1)
        return finished

    def total_length(self) -> int:
        """The sum of the lengths of all the samples, which a step's attention reads."""
        return self.all.offsets + self.all.count * self.clock

    def below_knots(self) -> TokensBelowKnots:
        """For each knot: the sum of the lengths if none counts beyond it, and how many samples are
        shorter than it."""
        return [
            (
                sums.offsets + sums.count * self.clock + (self.all.count - sums.count) * knot,
                sums.count,
            )
            for knot, sums in zip(self.kv_cache.knots, self._below_knot, strict=True)
        ]

    def next_growth_bytes(self) -> int:
        """A shortcut for `growth_bytes(1)`, which every scheduling needs."""
        size_bytes = 0
        for sums, block_bytes in self._growing:
            size_bytes += sums.due[self.clock % self.kv_cache.block_length] * block_bytes
        return size_bytes

    def growth_bytes(self, steps: int) -> int:
        """The KV blocks that the batch allocates in its next `steps`."""
        size_bytes = 0
        for sums, block_bytes in self._growing:
            size_bytes += sums.new_blocks(self.clock, steps) * block_bytes
        return size_bytes

    def steps_unchanged(self, most: int) -> int:
        """How many steps, up to `most`, can run before a sequence has an event or the KV cache is
        full. The caller has made room for the first."""
        kv_cache = self.kv_cache
        if (to_event := self._events[0][0] - self.clock) < most:
            most = to_event
        # This bound on the growth is quick, and usually shows that there is room.
        most_blocks = (most // kv_cache.block_length + 1) * self.all.count
        room_bytes = kv_cache.free_bytes
        if (
            most_blocks * kv_cache.block_bytes <= room_bytes
            or self.growth_bytes(most) <= room_bytes
        ):
            return most
        return 1 + bisect_right(range(2, most), room_bytes, key=self.growth_bytes)

    def _cut_length(self, sequence: Sequence) -> int:
        """The length at which a sequence keeps only one sample. Its prompt gave the first token."""
        return sequence.prompt_length + self.kv_cache.cut_after_steps - 1

    def _tally(self, sequence: Sequence, sign: int) -> None:
        """Adds a sequence to all the running sums, or with a sign of -1 takes it out."""
        samples = sign * sequence.num_samples
        self.all.add(sequence.clock_offset, samples)
        if self._below_knot:
            for sums in self._below_knot[sequence.knots_passed :]:
                sums.add(sequence.clock_offset, samples)
        if sequence.num_samples > 1:
            prompt_tokens = int(sequence.prompt_length * self._tokens_per_step)
            self.reread_tokens += (samples - sign) * prompt_tokens
        adapter = sequence.adapter
        if adapter != NO_ADAPTER and (users := self.adapters.pop(adapter, 0) + sign):
            self.adapters[adapter] = users
        if sequence.prefix_blocks and (prefixes := self.kv_cache.prefixes):
            readers = self._readers
            for block in sequence.prefix_blocks:
                before = readers.pop(block, 0)
                if after := before + sign:
                    readers[block] = after
                    if before:  # another sequence reads it too
                        self.reread_tokens += sign * prefixes.block_tokens[block]
