"""The errors that a user can mend, and the checks of input that many modules share."""

import difflib
import math
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

_LONG_WORD = re.compile(r"([^\s/\\]{100})[^\s/\\]{20,}([^\s/\\]{10})")


class InputError(ValueError):
    """A fault in the input. The message names the file or option, the cause and the fix."""

    def __init__(self, message: str) -> None:
        # A message may quote a value of any length, so very long words lose their middle.
        super().__init__(_LONG_WORD.sub(r"\1...\2", message))


class DoesNotFitError(InputError):
    """The input is valid, but the model or its KV cache is too large for the GPUs."""


def flag(key: str) -> str:
    """Return the command-line spelling of a Python argument or a scenario key."""
    return "--" + key.replace("_", "-")


def nearest(name: str, known: Iterable[str]) -> str:
    """List the three known names that are most like `name`, for use in a message."""
    matches = difflib.get_close_matches(name.lower()[:100], dict.fromkeys(known), cutoff=0)
    return ", ".join(matches)


def check_choice(key: str, value: str | None, choices: Collection[str]) -> None:
    """Refuse an option that is not among `choices`. None means the default, and passes."""
    if value is not None and value not in choices:
        raise InputError(f"{flag(key)} {value!r} is not known. Use one of: {', '.join(choices)}.")


def check_range(key: str, value: float | None, low: float, high: float) -> None:
    """Refuse an option below `low` or above `high`. None means the default, and passes."""
    if value is not None and not low <= value <= high:
        raise InputError(
            f"{flag(key)} {value} is out of range. Give a value from {low:,} to {high:,}."
        )


def check_positive(key: str, value: float | None) -> None:
    """Refuse an option that is not finite and above 0. None means the default, and passes."""
    if value is not None and not 0 < value < math.inf:
        raise InputError(f"{flag(key)} {value:g} is not a positive number. Give a value above 0.")


@contextmanager
def error_context(where: object) -> Iterator[None]:
    """Put `where`, such as a file or a row, in front of any `InputError` that the block raises."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{where}: {error}") from None
