"""Moves KV blocks and adapters into an engine, and swaps preempted sequences out of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..core.links import Fetch
from ..core.sequence import RemoteKV, Sequence
from .context import TierPaths
from .kv_cache import KVCacheManager


@dataclass(eq=False)
class KVConnector:
    """The transfers that one engine's sequences wait for.

    As in vLLM's state `WAITING_FOR_REMOTE_KVS`, a sequence is admitted first. It holds its slots
    and its KV blocks, but joins no batch until its transfers have arrived.
    """

    kv_cache: KVCacheManager
    tier: TierPaths  # to the offload tier
    swap_room_bytes: float  # that is free there; 0 if preempted sequences are recomputed

    def __post_init__(self) -> None:
        self.fetching: dict[Sequence, int] = {}  # with how many transfers each still waits for
        self.arrived: list[Sequence] = []  # ready to run, until the scheduler collects them
        self.on_arrival: Callable[[], object] = lambda: None
        self.swapping_bytes = 0.0  # that the next step must first write out
        self._compression = self.kv_cache.config.mechanisms.placement.transit_compression

    def margin_bytes(self, sequence: Sequence) -> int:
        """The further room that admitting a sequence with a remote cache needs: a block for the
        first step of each one in transit. Without it, two could swap each other out for ever."""
        kv_cache = self.kv_cache
        if kv_cache.free_bytes == kv_cache.pool.size_bytes:
            return 0
        return (len(self.fetching) + 1) * sequence.num_samples * kv_cache.block_bytes

    def fetch(self, sequence: Sequence, fetches: list[Fetch]) -> None:
        """Starts these transfers for an admitted sequence, and that of its remote cache."""
        if remote := sequence.remote_kv:
            size_bytes = self._cache_bytes(sequence) / self._compression
            fetches.append(Fetch("cache", remote.path, size_bytes))
        self.fetching[sequence] = len(fetches)
        for what, path, size_bytes in fetches:
            path.send(what, size_bytes, partial(self._end_transfer, sequence))

    def deliver(self, sequence: Sequence) -> None:
        """Tells the engine of a sequence that has all that it needs in this KV cache."""
        self.arrived.append(sequence)
        self.on_arrival()

    def collect(self) -> list[Sequence]:
        """Returns the sequences that have arrived, and forgets them."""
        arrived, self.arrived = self.arrived, []
        for sequence in arrived:
            self.fetching.pop(sequence, None)  # one that was delivered in place fetched nothing
        return arrived

    def swap_out(self, sequence: Sequence) -> bool:
        """Moves a preempted sequence's KV to the offload tier. Returns False if it does not fit."""
        size_bytes = self._cache_bytes(sequence)
        if size_bytes >= self.swap_room_bytes:
            return False

        def free() -> None:
            self.swap_room_bytes += size_bytes

        self.swap_room_bytes -= size_bytes
        self.swapping_bytes += size_bytes / self._compression
        sequence.remote_kv = RemoteKV(self.tier.reading, free)
        return True

    def _end_transfer(self, sequence: Sequence) -> None:
        self.fetching[sequence] -= 1
        if self.fetching[sequence]:
            return
        if sequence.remote_kv:
            sequence.remote_kv.free()
            sequence.remote_kv = None
            sequence.num_computed_tokens = sequence.num_prefill_tokens
        self.deliver(sequence)

    def _cache_bytes(self, sequence: Sequence) -> int:
        """A sequence's KV on all the GPUs of its attention rank."""
        config = self.kv_cache.config
        size_bytes = self.kv_cache.kv_bytes(sequence, sequence.length)
        if config.engine.state_ratio:  # recurrent state has a pool of its own, but moves too
            size_bytes += int(config.state.fixed_bytes) * sequence.num_samples
        return size_bytes * config.parallel.attention_tp * config.parallel.pp
