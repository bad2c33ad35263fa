"""Caches and adapters on their way into an engine, and swapped out of it."""

from collections.abc import Callable
from functools import partial

import simpy

from ...models.serving.engine_config import EngineConfig
from ..core.sequence import Sequence
from ..core.wiring import TierPaths
from .kv_cache import KVCacheManager
from .prefixes import Fetch


class KVConnector:
    """A request holds its seat and its room while it waits for what it fetches."""

    def __init__(
        self, server: EngineConfig, kv_pool: KVCacheManager, swap: TierPaths, swap_room_bytes: float
    ) -> None:
        self.arrived: list[Sequence] = []
        self.on_arrival: Callable[[], object] = lambda: None
        self._swap, self.swap_room_bytes = swap, swap_room_bytes
        self.swapping_bytes = 0.0  # that the next step must first write out
        self._pool, self._gpus = kv_pool, server.parallel.attention_tp * server.parallel.pp
        self._compression = server.mechanisms.placement.transit_compression
        # A recurrent state moves with its cache, even where it has a pool of its own.
        self._state_bytes = int(server.state.fixed_bytes) if server.engine.state_ratio else 0
        self._left: dict[Sequence, int] = {}  # transfers

    @property
    def open(self) -> int:
        return len(self._left)

    @property
    def fetching(self) -> list[Sequence]:
        return list(self._left)

    def margin_bytes(self, sequence: Sequence) -> int:
        """Room for a first step of each cache that is moved in. Without it, two could take turns
        to push each other out for ever."""
        kv_pool = self._pool
        if not sequence.source or kv_pool.free_bytes == kv_pool.size_bytes:
            return 0
        return (len(self._left) + 1) * sequence.width * kv_pool.block_bytes

    def _moved_bytes(self, sequence: Sequence, length: int) -> int:
        state_bytes = self._state_bytes * sequence.width
        return (self._pool.cache_bytes(sequence, length) + state_bytes) * self._gpus

    def fetch(self, sequence: Sequence, fetches: list[Fetch], now_ps: int) -> None:
        if sequence.source:
            cache_bytes = self._moved_bytes(sequence, sequence.length)
            fetches.append(("cache", sequence.source[0], cache_bytes / self._compression))
        sequence.since_ps, self._left[sequence] = now_ps, len(fetches)
        for what, path, size_bytes in fetches:
            path.send(what, size_bytes, partial(self._arrive, sequence))

    def _arrive(self, sequence: Sequence, _: simpy.Event) -> None:
        self._left[sequence] -= 1
        if self._left[sequence]:
            return
        if source := sequence.source:
            source[1]()
            sequence.source, sequence.done = None, sequence.tokens
        self.arrived.append(sequence)
        self.on_arrival()

    def collect(self) -> list[Sequence]:
        arrived, self.arrived = self.arrived, []
        for sequence in arrived:
            self._left.pop(sequence, None)  # one that is handed over in place never left
        return arrived

    def swap_out(self, sequence: Sequence, length: int) -> bool:
        """False if it must be computed again instead."""
        size_bytes = self._moved_bytes(sequence, length)
        if size_bytes >= self.swap_room_bytes:
            return False
        self.swap_room_bytes -= size_bytes
        self.swapping_bytes += size_bytes / self._compression
        sequence.source = (self._swap.reading, partial(self._free, size_bytes))
        return True

    def _free(self, size_bytes: float) -> None:
        self.swap_room_bytes += size_bytes
