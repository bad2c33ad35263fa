"""Automatic prefix caching: a prompt computes only the tokens whose KV is not already cached.

vLLM finds equal prefixes by hashing token ids. Here the workload says what is equal. Each prompt
starts with a list of *prefix blocks*, and prompts that name the same one are equal up to its end.
A prefix block may have any length. To tell the two apart, this module calls the engine's fixed-size
KV block a *page*. Only whole pages are reused.

A prefix block in use is held once, with a reference count. At a count of zero it becomes evictable:
its room counts as free, but it can be hit until that room is needed. The private rest of a sequence
is kept in the same way, so a preempted sequence recomputes only what was evicted while it waited.
A block is of use only with all those before it. So a prompt's blocks are stored from the last to
the first, which makes LRU evict them in that order.

A benchmark that reuses its seed sends prompts that an earlier run left in the cache. The workload
marks those as `repeats`, and each hits whole when it is first admitted.

Memory tiers below the GPU may have caches too. Every prompt is written through to them, and a hit
there is fetched before the prompt runs.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ...models.serving.engine_config import EngineConfig
from ..core.links import Fetch
from ..core.sequence import Sequence
from .context import SimContext, TierPaths
from .eviction import BlockStore

TOKENS_PER_STATE = 2048  # assumed: how often recurrent state is copied into the cache


class TierCache(NamedTuple):
    """The prefix cache of a memory tier. Its bytes are those of all the replica's GPUs."""

    name: str
    store: BlockStore
    capacity_bytes: float
    paths: TierPaths


def has_prefix_cache(config: EngineConfig) -> bool:
    """Whether the engine caches prefixes, and the model has a KV cache to keep them in."""
    return config.caches_prefixes and config.state.token_bytes > 0


def has_divisible_blocks(config: EngineConfig) -> bool:
    """Full attention can resume after any page. Windowed and recurrent layers have dropped what
    they would need in the middle of a prefix block."""
    return not (config.state.windows or config.state.fixed_bytes)


@dataclass(eq=False)
class PrefixCache:
    """The prefix blocks in one engine's KV cache. Bytes are those of one GPU."""

    context: SimContext
    config: EngineConfig
    block_tokens: list[int]  # by prefix block, from `RequestTraits.in_whole_pages`
    evictable: BlockStore
    tiers: list[TierCache]  # in the order in which they are searched

    def __post_init__(self) -> None:
        state = self.config.state
        self.ref_counts: dict[int, int] = {}  # the admitted sequences of each block in use
        self._repeats = self.context.workload.traits.repeats
        self._page_tokens = self.config.engine.block_tokens
        self._gpus = self.config.parallel.attention_tp * self.config.parallel.pp
        self._token_bytes = int(state.token_bytes)
        self._state_bytes = int(state.fixed_bytes)
        # Sliding windows move on, so running sequences share only the full-attention layers' KV.
        self._shared_token_bytes = int(state.full_bytes_per_token)

    @property
    def can_hit(self) -> bool:
        """Whether a new sequence may find anything in the cache."""
        return bool(self.block_tokens) or self._repeats is not None

    def shared_bytes(self, sequence: Sequence) -> int:
        """How much of a sequence's KV the admitted sequences hold."""
        in_use = self.ref_counts
        tokens = [self.block_tokens[block] for block in sequence.prefix_blocks if block in in_use]
        return self._shared_token_bytes * sum(tokens)

    def acquire(self, sequence: Sequence) -> list[Fetch]:
        """Takes a reference to each of a sequence's blocks, and sets its `num_computed_tokens` to
        the longest cached prefix. Returns the transfers of the hits in lower tiers."""
        ref_counts = self.ref_counts
        hits = {"gpu": 0}  # tokens, by tier
        is_unbroken = True  # whether everything so far was a hit; nothing after a miss is of use
        for block in sequence.prefix_blocks:
            tokens = self.block_tokens[block]
            users = ref_counts.get(block, 0)
            ref_counts[block] = users + 1
            found = tokens if users else self._reclaim(block, tokens)
            if is_unbroken:
                hits["gpu"] += found
                is_unbroken = found >= tokens or self._hit_in_tier(block, tokens - found, hits)
        if not sequence.is_new:
            hits["gpu"] += self._reclaim(self._private_block(sequence), 0) * is_unbroken
        elif self._repeats is not None and self._repeats[sequence.request_id]:
            hits = {"gpu": sequence.num_prefill_tokens}
        if sequence.remote_kv:  # its whole cache comes from there
            return []
        # The last token is always computed, for its logits.
        tokens = min(sum(hits.values()), sequence.num_prefill_tokens - 1)
        sequence.num_computed_tokens = tokens - tokens % self._page_tokens
        if sequence.is_new:
            metrics = self.context.metrics
            metrics.cached_tokens[sequence.request_id] = sequence.num_computed_tokens
            for name, tokens in hits.items():
                metrics.hit_tokens[name] += tokens
        return [
            Fetch("prefix", tier.paths.reading, self._sent_bytes(hits[tier.name]))
            for tier in self.tiers
            if tier.name in hits
        ]

    def release(self, sequence: Sequence, is_finished: bool) -> int:
        """Drops a sequence's references, and keeps what it computed as evictable blocks. Returns
        the bytes of its KV that other sequences still hold."""
        keep = self.evictable.put
        computed = sequence.num_computed_tokens // self._page_tokens * self._page_tokens
        if not (self.block_tokens or self.config.has_adapters):  # a shortcut: nothing is shared
            keep(self._private_block(sequence), computed * self._token_bytes)
            return 0
        ref_counts = self.ref_counts
        blocks = sequence.prefix_blocks
        position = sum([self.block_tokens[block] for block in blocks])
        if computed > position:
            # An engine keeps the rest too. The next turn of a conversation names it as a block.
            outputs = self.context.workload.traits.output_blocks
            rest = int(outputs[sequence.request_id]) if is_finished and outputs is not None else -1
            if rest not in ref_counts:
                rest = rest if rest >= 0 else self._private_block(sequence)
                keep(rest, (computed - position) * self._token_bytes, len(blocks))
        shared_tokens = 0
        for depth, block in reversed(list(enumerate(blocks))):
            tokens = self.block_tokens[block]
            position -= tokens
            if users := ref_counts.pop(block) - 1:
                ref_counts[block] = users
                shared_tokens += tokens
            elif 0 < tokens <= computed - position:
                keep(block, self._pool_bytes(tokens, depth == len(blocks) - 1), depth)
            elif 0 < computed - position < tokens and self.evictable.is_divisible:
                keep(block, (computed - position) * self._token_bytes, depth)
        return shared_tokens * self._shared_token_bytes

    def write_through(self, blocks: tuple[int, ...]) -> None:
        """Sends each tier those of a computed prompt's blocks that it lacks."""
        for tier in self.tiers:
            store = partial(self._store_in_tier, tier, blocks)
            if tokens := sum(self.block_tokens[b] for b in blocks if b not in tier.store.blocks):
                tier.paths.writing.send("prefix", self._sent_bytes(tokens), store)
            else:
                store()

    def _private_block(self, sequence: Sequence) -> int:
        """The id under which all that follows a sequence's prefix blocks is cached."""
        return len(self.block_tokens) + sequence.request_id

    def _reclaim(self, block: int, tokens: int) -> int:
        """Takes an evictable block of this many tokens. Returns how many of them were cached."""
        size_bytes = self.evictable.take(block)
        if self.evictable.is_divisible:
            return size_bytes // self._token_bytes // self._page_tokens * self._page_tokens
        return tokens if size_bytes else 0

    def _hit_in_tier(self, block: int, tokens: int, hits: dict[str, int]) -> bool:
        """Adds the tokens to the hits of the first tier that has the block, if any has it."""
        for tier in self.tiers:
            if block in tier.store.blocks:
                hits[tier.name] = hits.get(tier.name, 0) + tokens
                return True
        return False

    def _store_in_tier(self, tier: TierCache, blocks: tuple[int, ...]) -> None:
        for depth, block in reversed(list(enumerate(blocks))):
            tokens = self.block_tokens[block]
            state_bytes = self._saved_state_bytes(tokens, depth == len(blocks) - 1)
            tier.store.put(block, (tokens * self._token_bytes + state_bytes) * self._gpus, depth)
        tier.store.evict_to(tier.capacity_bytes)

    def _saved_state_bytes(self, tokens: int, is_last: bool) -> int:
        """Recurrent layers resume only from a copy of their state. A cached prefix has one at
        regular intervals, and one at its end."""
        return self._state_bytes and int(
            max(tokens / TOKENS_PER_STATE, is_last) * self._state_bytes
        )

    def _pool_bytes(self, tokens: int, is_last: bool) -> int:
        """The room of an evictable block. Where recurrent state has a pool of its own, the block
        is charged for whichever of the two pools it fills faster."""
        kv_bytes = tokens * self._token_bytes
        state_bytes = self._saved_state_bytes(tokens, is_last)
        ratio = self.config.engine.state_ratio
        return max(kv_bytes, int(state_bytes / ratio)) if ratio else kv_bytes + state_bytes

    def _sent_bytes(self, tokens: int) -> float:
        """What crosses a link for this many tokens, from all the GPUs."""
        compression = self.config.mechanisms.placement.transit_compression
        return tokens * self._token_bytes * self._gpus / compression
