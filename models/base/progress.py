"""The callback through which long work reports its progress."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

Progress = Callable[[str, float], None]
"""Receives the name of the current task, and the share of it that is finished, from 0 to 1."""


def no_progress(task: str, share: float) -> None:
    """Ignore a report of progress."""


def with_progress(items: Sequence[T], task: str, progress: Progress) -> Iterator[T]:
    """Yield the items, and report before each one the share of them that is done."""
    for done, item in enumerate(items):
        progress(task, done / len(items))
        yield item
    progress(task, 1.0)
