"""Routing policies: which replica takes the next request.

A replica's *load* is the number of its unfinished requests. A new built-in policy is a function of
the type `Choose`, a case in `make_router`, and a further choice of the option `router`.
"""

import itertools
import operator
from collections import abc
from typing import NamedTuple, Protocol

from ...models.base.errors import InputError
from ...models.traffic.sharing import RequestTraits
from ..core.sequence import NO_ADAPTER, Sequence
from ..engine.eviction import BlockStore

# A replica may take a request for its prefix up to this many times the mean load, and a few more.
MAX_IMBALANCE = 1.25
SLACK_REQUESTS = 2
CLOSED = 2**29  # a fleet adds this to the load of a replica that should get no requests

Choose = abc.Callable[[Sequence, list[int]], int]  # from a sequence and the loads, to an index


class Arrival(NamedTuple):
    """What a user's router sees of a request."""

    request: int
    input_tokens: int
    blocks: tuple[int, ...]  # requests that name the same block share their prompts up to its end
    adapter: int | None
    priority: int


class Router(Protocol):
    """A user's router. Any function with this signature is one."""

    def __call__(self, arrival: Arrival, loads: abc.Sequence[int], /) -> int:
        """The index of a replica, given the unfinished requests of each."""


def _least_loaded(_: Sequence, loads: list[int]) -> int:
    """Ties go to the lowest index, so that runs repeat."""
    return loads.index(min(loads))


def _round_robin() -> Choose:
    turns = itertools.count()

    def choose(_: Sequence, loads: list[int]) -> int:
        for _load in loads:
            if loads[index := next(turns) % len(loads)] < CLOSED:
                break
        return index

    return choose


def _prefix_aware(traits: RequestTraits, replicas: int, cache_tokens: float) -> Choose:
    """Chooses the replica with the longest matching prefix, among those that are not too busy.

    Like real routers, it cannot look into the caches. It remembers what it has sent to each, for
    as many tokens as a cache could hold.
    """
    sent = [BlockStore() for _ in range(replicas)]

    def choose(sequence: Sequence, loads: list[int]) -> int:
        open_loads = [load for load in loads if load < CLOSED] or loads
        max_load = MAX_IMBALANCE * sum(open_loads) / len(open_loads) + SLACK_REQUESTS
        best = [index for index, load in enumerate(loads) if load <= max_load]
        for block in sequence.prefix_blocks:
            if not (holders := [index for index in best if block in sent[index].blocks]):
                break
            best = holders
        index = min(best, key=loads.__getitem__)
        for block in reversed(sequence.prefix_blocks):
            sent[index].put(block, traits.block_tokens[block])
        sent[index].evict_to(cache_tokens)
        return index

    return choose


def _users_router(router: Router) -> Choose:
    """Shows a user's router only copies, and checks its answer."""

    def choose(sequence: Sequence, loads: list[int]) -> int:
        arrival = Arrival(
            sequence.request_id,
            sequence.num_prefill_tokens,
            sequence.prefix_blocks,
            None if sequence.adapter == NO_ADAPTER else sequence.adapter,
            sequence.priority,
        )
        chosen = router(arrival, tuple(loads))
        if not hasattr(chosen, "__index__") or not 0 <= chosen < len(loads):
            raise InputError(
                f"router returned {chosen!r:.40}. Return an index from 0 to {len(loads) - 1}."
            )
        return operator.index(chosen)

    return choose


def follows_prefixes(router: str | Router, traits: RequestTraits, replicas: int) -> bool:
    """Whether a router looks at prefixes. With none, or no choice, it takes the least loaded."""
    return router == "prefix_aware" and replicas > 1 and bool(traits.blocks)


def make_router(
    router: str | Router, traits: RequestTraits, replicas: int, cache_tokens: float
) -> Choose:
    """A fresh router for one run. `cache_tokens` is how much each replica can cache."""
    if not isinstance(router, str):
        return _users_router(router)
    if follows_prefixes(router, traits, replicas):
        return _prefix_aware(traits, replicas, cache_tokens)
    return _round_robin() if router == "round_robin" else _least_loaded
