"""Which replica takes the next request."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from ...models.base.errors import InputError
from ...models.traffic.workloads import Workload
from ..engine.eviction import Store

# A replica may take a request for its prefix up to this many times the mean load, and a few more.
_MOST_IMBALANCE, _SLACK = 1.25, 2
CLOSED = 2**29  # added to the load of a replica that should get no requests

Choose = Callable[[int, list[int]], int]  # a request's index and the loads, to a replica


class Arrival(NamedTuple):
    request: int
    input_tokens: int
    blocks: tuple[int, ...]  # requests that name the same block share their prompts up to its end
    adapter: int | None
    priority: int


class Router(Protocol):
    def __call__(self, arrival: Arrival, loads: Sequence[int], /) -> int:
        """The index of a replica, given the unfinished requests of each."""


def least_loaded(_: int, loads: list[int]) -> int:
    """Ties go to the lowest index, so that runs repeat."""
    return loads.index(min(loads))


def _round_robin() -> Choose:
    turns = itertools.count()

    def choose(_: int, loads: list[int]) -> int:
        for _ in loads:
            if loads[index := next(turns) % len(loads)] < CLOSED:
                break
        return index

    return choose


def _prefix_aware(workload: Workload, replicas: int, cache_tokens: float) -> Choose:
    """Like real routers, it knows only what it has sent to each, as far as a cache could hold."""
    traits, sent = workload.traits, [Store() for _ in range(replicas)]
    prompts, sizes = traits.blocks or (), traits.block_tokens

    def choose(request: int, loads: list[int]) -> int:
        open_loads = [load for load in loads if load < CLOSED] or loads
        most = _MOST_IMBALANCE * sum(open_loads) / len(open_loads) + _SLACK
        best = [index for index, load in enumerate(loads) if load <= most]
        for block in prompts[request]:
            if not (holders := [index for index in best if block in sent[index].blocks]):
                break
            best = holders
        index = min(best, key=loads.__getitem__)
        for block in reversed(prompts[request]):
            sent[index].put(block, sizes[block], 0)
        sent[index].trim(cache_tokens)
        return index

    return choose if prompts else least_loaded


def _users_own(router: Router, workload: Workload) -> Choose:
    traits = workload.traits

    def choose(request: int, loads: list[int]) -> int:
        adapter = -1 if traits.adapters is None else int(traits.adapters[request])
        arrival = Arrival(
            request,
            int(workload.input_tokens[request]),
            traits.blocks[request] if traits.blocks else (),
            adapter if adapter >= 0 else None,
            0 if traits.priorities is None else int(traits.priorities[request]),
        )
        chosen = router(arrival, tuple(loads))
        if not hasattr(chosen, "__index__") or not 0 <= chosen < len(loads):
            raise InputError(
                f"router returned {chosen!r:.40}. Return an index from 0 to {len(loads) - 1}."
            )
        return operator.index(chosen)

    return choose


def make_router(
    router: str | Router, workload: Workload, replicas: int, cache_tokens: float
) -> Choose:
    if not isinstance(router, str):
        return _users_own(router, workload)
    if router == "prefix_aware" and replicas > 1:
        return _prefix_aware(workload, replicas, cache_tokens)
    return _round_robin() if router == "round_robin" else least_loaded
