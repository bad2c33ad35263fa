"""The LoRA adapters that are on an engine's GPUs."""

from ...models.serving.engine_config import EngineConfig
from ..core.links import Fetch, Path
from ..core.sequence import NO_ADAPTER
from .eviction import BlockStore


class AdapterCache:
    """Holds each adapter once, however many sequences use it, and keeps it until room is needed.

    With `adapter_slots`, as with vLLM's `--max-loras`, adapters live in slots that were set aside
    at start-up. Without, as in S-LoRA, they take room in the KV cache and are evicted with its
    unused blocks. In a store, adapter `n` has the id `~n`, which no KV block has.
    """

    def __init__(self, config: EngineConfig, evictable: BlockStore, path: Path) -> None:
        self._size_bytes = size_bytes = config.adapter_bytes // config.parallel.pp
        gpus = config.parallel.attention_tp * config.parallel.pp
        self._fetch = Fetch("adapter", path, size_bytes * gpus)
        self._slots = config.adapter_slots
        self.kv_bytes = 0 if self._slots else size_bytes  # that one takes of a GPU's KV cache
        self.ref_counts: dict[int, int] = {}  # the admitted sequences of each adapter in use
        self._unused = BlockStore() if self._slots else evictable

    def lacks_slot(self, adapter: int) -> bool:
        """Whether the adapter has no slot, and other sequences use them all."""
        is_full = 0 < self._slots <= len(self.ref_counts)
        return is_full and adapter != NO_ADAPTER and adapter not in self.ref_counts

    def acquire(self, adapter: int) -> list[Fetch]:
        """Adds a user of the adapter. Returns the transfer that loads it, if it needs one."""
        users = self.ref_counts.get(adapter, 0)
        self.ref_counts[adapter] = users + 1
        is_loaded = users or self._unused.take(~adapter) == self._size_bytes
        if self._slots:
            self._unused.evict_to((self._slots - len(self.ref_counts)) * self._size_bytes)
        return [] if is_loaded else [self._fetch]

    def release(self, adapter: int) -> int:
        """Drops a user of the adapter. Returns the bytes of KV cache that others hold for it."""
        if users := self.ref_counts.pop(adapter) - 1:
            self.ref_counts[adapter] = users
            return self.kv_bytes
        self._unused.put(~adapter, self._size_bytes)
        return 0
