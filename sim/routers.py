"""Which replica takes the next request."""

import itertools
from collections.abc import Callable, Sequence
from typing import Protocol


class Router(Protocol):
    def __call__(self, loads: Sequence[int], /) -> int:
        """The index of a replica, given the unfinished requests of each."""


def least_loaded(loads: Sequence[int]) -> int:
    """Ties go to the lowest index, so that runs repeat."""
    return loads.index(min(loads))


def round_robin() -> Router:
    turns = itertools.count()
    return lambda loads: next(turns) % len(loads)


_MAKERS: dict[str, Callable[[], Router]] = {
    "least_loaded": lambda: least_loaded,
    "round_robin": round_robin,
}


def make_router(name: str) -> Router:
    return _MAKERS[name]()
