"""What requests have in common: prefixes, conversations, adapters and priorities."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..base.settings import OptionGroup, ranged
from ..base.units import MOST_TOKENS, count, number, tokens

Ints: TypeAlias = NDArray[np.int64]

_PREFIX_PIECES = 8  # in which a shared prefix is cached and evicted
_SHORTEST_PIECE = 64


@dataclass(frozen=True)
class Sharing(OptionGroup):
    shared_prefix_tokens: int | None = ranged(
        None, tokens, "N", 0, MOST_TOKENS, "Each prompt starts with a prefix of this length."
    )
    prefix_groups: int | None = ranged(None, count, "N", 1, 10**6, "Different prefixes: 1.")
    turns: int | None = ranged(
        None, count, "N", 1, 100, "Turns in a conversation; each prompt holds those before."
    )
    conversations: int | None = ranged(
        None, count, "N", 1, 10**6, "Open at once; by default a turn every 30 s."
    )
    adapters: int = ranged(0, count, "N", 0, 10**6, "Each request uses one of so many adapters.")
    adapter_skew: float = ranged(1, number, "X", 0, 10, "The Zipf exponent of their popularity: 1.")
    urgent_share: float = ranged(
        0, number, "SHARE", 0, 1, "The share of requests that go ahead of the others."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(("adapters",), "adapter_skew")


@dataclass(frozen=True)
class RequestTraits:
    """Each request's, or None where no request has any.

    A prompt starts with blocks. Requests that name the same block share it and all before it.
    """

    blocks: Sequence[tuple[int, ...]] | None = None
    output_blocks: Ints | None = None  # that a later turn's prompt holds, or -1
    turns: Ints | None = None  # from 0; each follows the request `conversations` places before it
    adapters: Ints | None = None  # -1 for the base model
    priorities: Ints | None = None  # the lowest goes first
    block_tokens: Sequence[int] = ()  # by block
    conversations: int = 0

    def take(self, places: Ints) -> "RequestTraits":
        columns: dict[str, Any] = {
            k: v[places] for k, v in vars(self).items() if isinstance(v, np.ndarray)
        }
        blocks = self.blocks and [self.blocks[place] for place in places.tolist()]
        return replace(self, blocks=blocks, **columns)

    def apart_by(self, owners: Ints | None) -> "RequestTraits":
        """The same traits, but requests with different `owners` share no block."""
        if self.blocks is None or owners is None:
            return self
        numbers, sizes = BlockRegistry(), self.block_tokens
        blocks = [
            tuple(numbers.number((owner, block), sizes[block]) for block in own)
            for owner, own in zip(owners.tolist(), self.blocks, strict=True)
        ]
        return replace(self, blocks=blocks, block_tokens=numbers.tokens)


class BlockRegistry:
    """Numbers the blocks as they first appear."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._numbers: dict[Hashable, int] = {}

    def number(self, name: Hashable, size: int) -> int:
        found = self._numbers.setdefault(name, len(self.tokens))
        if found == len(self.tokens):
            self.tokens.append(size)
        return found


def with_sharing(
    traits: RequestTraits, sharing: Sharing, inputs: Ints, outputs: Ints, rng: np.random.Generator
) -> tuple[RequestTraits, Ints]:
    """The traits that the options add to a trace's own, and the prompts' lengths with them."""
    count, added = len(inputs), dict[str, Any]()
    urgent, adapter, group = rng.spawn(3)
    if sharing.urgent_share:
        added["priorities"] = (urgent.random(count) >= sharing.urgent_share).astype(np.int64)
    if sharing.adapters:
        weights = np.arange(1.0, sharing.adapters + 1) ** -sharing.adapter_skew
        added["adapters"] = adapter.choice(sharing.adapters, count, p=weights / weights.sum())
    traits = replace(traits, **added)
    if sharing.shared_prefix_tokens or (sharing.turns or 1) > 1:
        groups = group.permutation(np.arange(count) % (sharing.prefix_groups or 1))
        return _with_prefixes(traits, sharing, groups, inputs, outputs)
    # The same text has another cache under another adapter.
    return traits.apart_by(traits.adapters), inputs


def _with_prefixes(
    traits: RequestTraits, sharing: Sharing, groups: Ints, inputs: Ints, outputs: Ints
) -> tuple[RequestTraits, Ints]:
    count, prefix, numbers = len(inputs), sharing.shared_prefix_tokens or 0, BlockRegistry()
    pieces = min(_PREFIX_PIECES, -(-prefix // _SHORTEST_PIECE))
    ends = np.arange(1, pieces + 1) * prefix // max(pieces, 1)
    sizes, held = np.diff(ends, prepend=0).tolist(), np.searchsorted(ends, inputs, "right")
    adapters = np.zeros(count, dtype=np.int64) if traits.adapters is None else traits.adapters
    names = list(zip(groups.tolist(), adapters.tolist(), held.tolist(), strict=True))
    prefixes = {
        name: tuple(numbers.number((*name[:2], i), sizes[i]) for i in range(name[2]))
        for name in dict.fromkeys(names)
    }
    blocks = [prefixes[name] for name in names]
    traits = replace(traits, blocks=blocks, block_tokens=numbers.tokens)
    if (sharing.turns or 1) == 1:
        return traits, inputs
    messages = np.maximum(inputs - np.append(0, ends)[held], 1)
    return _in_conversations(traits, sharing, numbers, messages, outputs)


def _in_conversations(
    traits: RequestTraits, sharing: Sharing, numbers: BlockRegistry, messages: Ints, outputs: Ints
) -> tuple[RequestTraits, Ints]:
    """Conversations take turns. The first ones are cut short, so that they do not go in step."""
    count, gap, length = len(messages), sharing.conversations or 1, sharing.turns or 1
    places = np.arange(count)
    turns = np.minimum((places // gap + places % gap) % length, places // gap)
    blocks, answers = list(traits.blocks or ()), np.full(count, -1)
    for place, (turn, size) in enumerate(zip(turns.tolist(), messages.tolist(), strict=True)):
        if turn:
            before = place - gap
            answers[before] = answer = numbers.number(("answer", before), int(outputs[before]))
            blocks[place] = (*blocks[before], answer)
        blocks[place] += (numbers.number(("message", place), size),)
    inputs = np.array([sum(map(numbers.tokens.__getitem__, own)) for own in blocks])
    opening = traits.take(places - turns * gap)  # a conversation keeps its adapter and priority
    talks = replace(opening, blocks=blocks, output_blocks=answers, turns=turns, conversations=gap)
    return talks, inputs
