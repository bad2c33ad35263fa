"""A cache for functions of frozen descriptions that take about as long to hash as to use."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
R = TypeVar("R")

_KEPT_CALLS = 64


def cached_by_identity(function: Callable[[*Arguments], R]) -> Callable[[*Arguments], R]:
    """Remember a function's latest results for the very same objects. Threads may share it."""
    # The arguments are kept too, so that no other object can get their ids.
    calls: dict[tuple[int, ...], tuple[R, object]] = {}

    @wraps(function)
    def cached(*arguments: *Arguments) -> R:
        key = tuple(map(id, arguments))
        if (call := calls.get(key)) is None:
            if len(calls) >= _KEPT_CALLS:
                calls.clear()
            call = calls[key] = function(*arguments), arguments
        return call[0]

    return cached
