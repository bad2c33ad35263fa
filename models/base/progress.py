"""How long work reports on itself."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

Progress = Callable[[str, float], None]
"""Told what is being done, and the share of it that is finished."""


def no_progress(task: str, share: float) -> None:
    """Reports nothing."""


def with_progress(items: Sequence[T], task: str, progress: Progress) -> Iterator[T]:
    for done, item in enumerate(items):
        progress(task, done / len(items))
        yield item
    progress(task, 1.0)
