"""Faults that the user can mend, and the checks that many readers share."""

import difflib
import math
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

_LONG_WORD = re.compile(r"([^\s/\\]{100})[^\s/\\]{20,}([^\s/\\]{10})")


class InputError(ValueError):
    """A fault in the input. The text names the file or option, the cause and the fix."""

    def __init__(self, message: str) -> None:
        """A value that it quotes may be of any length."""
        super().__init__(_LONG_WORD.sub(r"\1...\2", message))


class DoesNotFitError(InputError):
    """The input is sound, but the model or its cache is too large for the GPUs."""


def flag(key: str) -> str:
    """The command-line spelling of an argument or scenario key."""
    return "--" + key.replace("_", "-")


def nearest(name: str, known: Iterable[str]) -> str:
    """The known names most like `name`, as text for a message."""
    matches = difflib.get_close_matches(
        name.lower()[:100], list(dict.fromkeys(known)), n=3, cutoff=0
    )
    return ", ".join(matches)


def check_choice(key: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise InputError(f"{flag(key)} {value!r} is not known. Use one of: {', '.join(choices)}.")


def check_range(key: str, value: float | None, low: float, high: float) -> None:
    """Both ends are allowed. None, which means the default, passes."""
    if value is not None and not low <= value <= high:
        raise InputError(
            f"{flag(key)} {value} is out of range. Give a value from {low:,} to {high:,}."
        )


def check_positive(key: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise InputError(f"{flag(key)} {value:g} is not a positive number. Give a value above 0.")


@contextmanager
def error_context(where: object) -> Iterator[None]:
    """Put the file or row that a fault came from in front of its message."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{where}: {error}") from None
