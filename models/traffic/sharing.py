"""What requests have in common: prefixes, conversations, adapters and priorities."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..base.settings import OptionGroup, ranged
from ..base.units import MOST_TOKENS, count, number, tokens

Ints: TypeAlias = NDArray[np.int64]

_MAX_PREFIX_BLOCKS = 8  # a shared prefix is cached and evicted in at most this many blocks
_MIN_BLOCK_TOKENS = 64


class Sharing(OptionGroup):
    """The options that make requests share prefixes or adapters, or differ in priority."""

    title = "Shared prefixes, conversations and adapters"

    shared_prefix_tokens: int | None = ranged(
        None, tokens, "N", 0, MOST_TOKENS, "Each prompt starts with a shared prefix of this length."
    )
    prefix_groups: int | None = ranged(
        None, count, "N", 1, 10**6, "How many different prefixes there are. Default: 1."
    )
    turns: int | None = ranged(
        None, count, "N", 1, 100, "Turns in a conversation. Each prompt holds the earlier turns."
    )
    conversations: int | None = ranged(
        None,
        count,
        "N",
        1,
        10**6,
        "Conversations open at once. Default: enough that each has a turn every 30 s.",
    )
    adapters: int = ranged(0, count, "N", 0, 10**6, "Each request uses one of N LoRA adapters.")
    adapter_skew: float = ranged(
        1, number, "X", 0, 10, "The Zipf exponent of the adapters' popularity. Default: 1."
    )
    urgent_share: float = ranged(
        0, number, "SHARE", 0, 1, "The share of requests that have high priority."
    )

    def check(self) -> None:
        self.require(("adapters",), "adapter_skew")


@dataclass(frozen=True)
class RequestTraits:
    """What each request of a workload shares, as columns. A column is None if none of them does.

    A prompt starts with a chain of blocks, as in Mooncake's `hash_ids`. Two requests that name the
    same block share it and all the blocks before it. A block here may span many KV pages.
    """

    blocks: Sequence[tuple[int, ...]] | None = None
    output_blocks: Ints | None = None  # the block that its output is in a later turn, or -1
    turns: Ints | None = None  # from 0; a turn follows the request `conversations` before it
    adapters: Ints | None = None  # -1 for the base model
    priorities: Ints | None = None  # the lowest goes first
    repeats: NDArray[np.bool_] | None = None  # whether its whole prompt was cached before the run
    block_tokens: Sequence[int] = ()  # the length of each block, by its number
    conversations: int = 0  # how many are open at once

    @cached_property
    def flat_blocks(self) -> tuple[Ints, Ints, Ints]:
        """Every request's blocks end to end; where each request's start there, and the last one's
        end; and `block_tokens`. All are empty if there are no blocks."""
        chains = self.blocks or ()
        blocks = np.fromiter(chain.from_iterable(chains), np.int64)
        starts = np.cumsum([0, *map(len, chains)] if chains else [], dtype=np.int64)
        return blocks, starts, np.array(self.block_tokens, np.int64)

    def in_whole_pages(self, page_tokens: int) -> Ints:
        """Return each block's tokens, when a KV page belongs to the block in which it ends."""
        if page_tokens not in self._paged_tokens:
            blocks, starts, block_tokens = self.flat_blocks
            paged = block_tokens.copy()
            if len(blocks) and (block_tokens % page_tokens).any():
                tokens = block_tokens[blocks]
                so_far = np.append(0, tokens.cumsum())
                ends = so_far[1:] - so_far[starts[:-1]].repeat(np.diff(starts))  # in each prompt
                paged[blocks] = (ends // page_tokens - (ends - tokens) // page_tokens) * page_tokens
            self._paged_tokens[page_tokens] = paged
        return self._paged_tokens[page_tokens]

    @cached_property
    def _paged_tokens(self) -> dict[int, Ints]:
        return {}

    def take(self, indices: Ints) -> "RequestTraits":
        """Return the traits of the requests at these indices."""
        columns: dict[str, Any] = {
            name: column[indices]
            for name, column in vars(self).items()
            if isinstance(column, np.ndarray)
        }
        blocks = self.blocks and [self.blocks[index] for index in indices.tolist()]
        return replace(self, blocks=blocks, **columns)

    def salted(self, salts: Ints | None) -> "RequestTraits":
        """Return the same traits, except that requests with different salts share no block."""
        if self.blocks is None or salts is None:
            return self
        registry = BlockRegistry()
        blocks = [
            tuple(registry.number((salt, block), self.block_tokens[block]) for block in own)
            for salt, own in zip(salts.tolist(), self.blocks, strict=True)
        ]
        return replace(self, blocks=blocks, block_tokens=registry.tokens)


class BlockRegistry:
    """Numbers blocks from 0 as they first appear. `tokens` has the length of each."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._numbers: dict[Hashable, int] = {}

    def number(self, name: Hashable, tokens: int) -> int:
        """Return the number of the block with this name, registering it if it is new."""
        found = self._numbers.setdefault(name, len(self.tokens))
        if found == len(self.tokens):
            self.tokens.append(tokens)
        return found


def with_sharing(
    traits: RequestTraits,
    sharing: Sharing,
    input_tokens: Ints,
    output_tokens: Ints,
    seed: int,
    image_tokens: int = 0,
) -> tuple[RequestTraits, Ints]:
    """Add what the options ask for to a trace's own traits.

    Also return the prompts' lengths, which grow in a conversation. Each message ends with
    `image_tokens`, which no other request has.
    """
    if not sharing.given():
        return traits.salted(traits.adapters), input_tokens + image_tokens
    requests = len(input_tokens)
    priority_rng, adapter_rng, prefix_rng = np.random.default_rng([seed, 1]).spawn(3)
    if sharing.urgent_share:
        is_ordinary = priority_rng.random(requests) >= sharing.urgent_share
        traits = replace(traits, priorities=is_ordinary.astype(np.int64))
    if sharing.adapters:
        zipf = np.arange(1.0, sharing.adapters + 1) ** -sharing.adapter_skew
        adapters = adapter_rng.choice(sharing.adapters, requests, p=zipf / zipf.sum())
        traits = replace(traits, adapters=adapters)
    has_turns = (sharing.turns or 1) > 1
    if not (sharing.shared_prefix_tokens or has_turns):
        # The same text has a different KV cache under a different adapter.
        return traits.salted(traits.adapters), input_tokens + image_tokens
    groups = prefix_rng.permutation(np.arange(requests) % (sharing.prefix_groups or 1))
    registry = BlockRegistry()
    blocks, prefix_tokens = _prefix_blocks(
        registry, sharing.shared_prefix_tokens or 0, groups, traits.adapters, input_tokens
    )
    traits = replace(traits, blocks=blocks, block_tokens=registry.tokens)
    if not has_turns:
        return traits, input_tokens + image_tokens
    message_tokens = np.maximum(input_tokens - prefix_tokens, 1) + image_tokens
    return _in_conversations(
        traits, sharing, registry, prefix_tokens, message_tokens, output_tokens
    )


def _prefix_blocks(
    registry: BlockRegistry,
    prefix_tokens: int,
    groups: Ints,
    adapters: Ints | None,
    input_tokens: Ints,
) -> tuple[list[tuple[int, ...]], Ints]:
    """Return the blocks of its group's prefix that fit in each prompt, and their total tokens."""
    block_count = min(_MAX_PREFIX_BLOCKS, math.ceil(prefix_tokens / _MIN_BLOCK_TOKENS))
    edges = np.arange(block_count + 1) * prefix_tokens // max(block_count, 1)
    sizes = np.diff(edges).tolist()
    fitting = np.searchsorted(edges[1:], input_tokens, "right")

    @cache
    def prefix(group: int, adapter: int, blocks: int) -> tuple[int, ...]:
        return tuple(registry.number((group, adapter, i), sizes[i]) for i in range(blocks))

    adapters = np.zeros_like(groups) if adapters is None else adapters
    return list(map(prefix, groups.tolist(), adapters.tolist(), fitting.tolist())), edges[fitting]


def _in_conversations(
    traits: RequestTraits,
    sharing: Sharing,
    registry: BlockRegistry,
    prefix_tokens: Ints,
    message_tokens: Ints,
    output_tokens: Ints,
) -> tuple[RequestTraits, Ints]:
    """Deal the requests to the open conversations in turn; return their traits and prompt lengths.

    The first conversations are cut short, so that they are not all at the same turn.
    """
    open_count = sharing.conversations or 1
    indices = np.arange(len(message_tokens))
    rounds, conversations = np.divmod(indices, open_count)
    turns = np.minimum((rounds + conversations) % (sharing.turns or 1), rounds)
    # Each request adds the block of its message, after that of the last turn's output.
    later = np.flatnonzero(turns)
    messages = len(registry.tokens) + (1 + (turns > 0)).cumsum() - 1
    output_blocks = np.full_like(indices, -1)
    output_blocks[later - open_count] = messages[later] - 1
    block_tokens = np.zeros(messages[-1] + 1, np.int64)
    block_tokens[: len(registry.tokens)] = registry.tokens
    block_tokens[messages] = message_tokens
    block_tokens[messages[later] - 1] = output_tokens[later - open_count]
    blocks: list[tuple[int, ...]] = []
    for prefix, turn, message in zip(
        traits.blocks or (), turns.tolist(), messages.tolist(), strict=True
    ):
        blocks.append((*blocks[-open_count], message - 1, message) if turn else (*prefix, message))
    input_tokens = prefix_tokens + message_tokens
    for turn in range(1, sharing.turns or 1):
        own = np.flatnonzero(turns == turn)
        history_tokens = input_tokens[own - open_count] + output_tokens[own - open_count]
        input_tokens[own] = history_tokens + message_tokens[own]
    # A conversation keeps the adapter and the priority of its first turn.
    traits = replace(
        replace(traits, blocks=None).take(indices - turns * open_count),
        blocks=blocks,
        block_tokens=block_tokens.tolist(),
        output_blocks=output_blocks,
        turns=turns,
        conversations=open_count,
    )
    return traits, input_tokens
