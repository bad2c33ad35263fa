"""The paged KV cache of one replica. It alone owns memory, and is asked before it is changed."""

from ..estimators.memory import KvPool


class _Growth:
    """Sequences that each gain a token at every tick of the decode clock.

    A sequence is known by its offset: the tokens that it holds, less the clock. Counting them by
    the tick at which they next need a block gives any number of steps' demand without a loop.
    """

    __slots__ = ("_block", "_due", "count", "offsets")

    def __init__(self, block_tokens: int) -> None:
        self._block = block_tokens
        self._due = [0] * (2 * block_tokens)  # laid out twice, so that a slice never wraps
        self.count = 0
        self.offsets = 0

    def change(self, offset: int, by: int) -> None:
        phase = -offset % self._block
        self._due[phase] += by
        self._due[phase + self._block] += by
        self.count += by
        self.offsets += by * offset

    def blocks(self, clock: int, steps: int) -> int:
        block = self._block
        phase = clock % block
        if steps == 1:
            return self._due[phase]
        return steps // block * self.count + sum(self._due[phase : phase + steps % block])


class Pool:
    """With `reserving`, a sequence is given all that it will need when it is admitted."""

    def __init__(self, kv: KvPool, reserving: bool) -> None:
        self.size_bytes = self.free_bytes = kv.size_bytes
        self.window = kv.state.window or 0
        self._block = kv.block_tokens
        self._full_block_bytes = int(kv.state.full_bytes_per_token) * kv.block_tokens
        self._window_block_bytes = int(kv.state.window_bytes_per_token) * kv.block_tokens
        self._fixed_bytes = int(kv.state.fixed_bytes)
        self._reserving = reserving
        self.decoding = _Growth(kv.block_tokens)
        # The sequences that have not filled the window. Without a window, that is all of them.
        self.young = _Growth(kv.block_tokens) if self.window else self.decoding

    def held_bytes(self, tokens: int, final_tokens: int) -> int:
        if self._reserving:
            tokens = final_tokens
        size_bytes = self._fixed_bytes + -(-tokens // self._block) * self._full_block_bytes
        if self.window:
            size_bytes += -(-min(tokens, self.window) // self._block) * self._window_block_bytes
        return size_bytes

    def reads(self, clock: int) -> tuple[int, int, int]:
        """The tokens cached, those of them inside the window, and the sequences still below it."""
        decoding, young = self.decoding, self.young
        inside = young.offsets + young.count * clock + (decoding.count - young.count) * self.window
        return decoding.offsets + decoding.count * clock, inside, young.count

    def growth_bytes(self, clock: int, steps: int) -> int:
        """What the decoding sequences take in their next `steps`."""
        if self._reserving:
            return 0
        size_bytes = self.decoding.blocks(clock, steps) * self._full_block_bytes
        if self.window:
            size_bytes += self.young.blocks(clock, steps) * self._window_block_bytes
        return size_bytes

    def steps_with_room(self, clock: int, most: int) -> int:
        """How many of the next `most` steps the pool can serve. The first one is known to fit."""
        if self.growth_bytes(clock, most) <= self.free_bytes:
            return most
        fits = 1
        while most - fits > 1:
            middle = (fits + most) // 2
            if self.growth_bytes(clock, middle) <= self.free_bytes:
                fits = middle
            else:
                most = middle
        return fits
