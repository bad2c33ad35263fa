"""Quantities as people type them, and as messages print them.

Each parser takes the option's key, which its message names, and the value that was given.
"""

import math
import re
from collections.abc import Mapping

from .errors import InputError, flag

MIB = 2**20
GIB = 2**30
MOST_TOKENS = 2**24  # the limit on the length of a prompt or an answer

_QUANTITY = re.compile(r"([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?) ?(\S*)")
_SECONDS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "sec": 1, "min": 60, "h": 3600, "d": 86400}
_TOKENS = {"": 1, "k": 2**10, "m": 2**20}  # a "128k" context is 131,072 tokens
_COUNT = {"": 1, "k": 10**3, "m": 10**6}
_BYTES = {"mib": MIB, "gib": GIB, "tib": 2**40, "mb": 1e6, "gb": 1e9, "tb": 1e12}
_PER_SECOND = {"": 1, "/s": 1, "/min": 1 / 60, "/h": 1 / 3600, "/day": 1 / 86400}


def _parse(key: str, given: object, units: Mapping[str, float], example: str) -> float:
    """Read a number and its suffix. `units` gives the factor for each suffix, in lower case."""
    match = _QUANTITY.fullmatch(str(given).strip().lower()[:100])
    if match and match[2] in units:
        value = float(match[1].replace("_", "")) * units[match[2]]
        if math.isfinite(value):
            return value
    raise InputError(f"{flag(key)} {given!r} is not understood. Write it like {example}.")


def _whole(key: str, given: object, units: Mapping[str, float], example: str) -> int:
    value = _parse(key, given, units, example)
    if value != round(value):
        raise InputError(f"{flag(key)} {given} is not a whole number. Write it like {example}.")
    return round(value)


def seconds(key: str, given: object) -> float:
    """Parse a time into seconds. Text needs a unit, but a Python or TOML number is seconds."""
    units = _SECONDS if isinstance(given, str) else {"": 1.0}
    return _parse(key, given, units, "50ms or 2s, with the unit")


def tokens(key: str, given: object) -> int:
    """Parse a number of tokens, in which k is 1,024."""
    return _whole(key, given, _TOKENS, "4096 or 128k")


def count(key: str, given: object) -> int:
    """Parse a whole number, in which k is 1,000."""
    return _whole(key, given, _COUNT, "8 or 10k")


def counts(key: str, given: object) -> tuple[int, ...]:
    """Parse whole numbers from a list, or from text with commas between them."""
    words = given if isinstance(given, list | tuple) else str(given).split(",")
    found = tuple(_whole(key, each, {"": 1}, "7,8,8,7") for each in words)
    if min(found, default=0) < 0:
        raise InputError(f"{flag(key)} has a negative count. Write it like 7,8,8,7.")
    return found


def large_count(key: str, given: object) -> float:
    """Parse a count that may be in billions (B) or trillions (T), such as a run's tokens."""
    return _parse(key, given, _COUNT | {"b": 1e9, "t": 1e12}, "300B or 15T")


def size_bytes(key: str, given: object) -> float:
    """Parse a size into bytes. Text needs a unit, but a Python or TOML number is bytes."""
    is_text = isinstance(given, str) and given.strip() != "0"
    return _parse(key, given, _BYTES if is_text else {"": 1}, "192GiB or 4TB, with the unit")


def per_second(key: str, given: object) -> float:
    """Parse a rate into events per second."""
    return _parse(key, given, _PER_SECOND, "20, 600/min or 50000/day")


def watts(key: str, given: object) -> float:
    """Parse a power into watts."""
    return _parse(key, given, {"": 1, "w": 1, "kw": 1e3, "mw": 1e6}, "400 or 400W")


def megahertz(key: str, given: object) -> float:
    """Parse a clock frequency into MHz."""
    return _parse(key, given, {"": 1, "mhz": 1, "ghz": 1e3}, "1200 or 1.2GHz")


def number(key: str, given: object) -> float:
    """Parse a finite number that has no unit."""
    return _parse(key, given, {"": 1}, "0.5")


def round_up(size: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `size`."""
    return -(-size // multiple) * multiple


def plural(count: int, noun: str) -> str:
    """Format a count with its noun, such as `1 GPU` or `1,024 GPUs`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def gib(size_bytes: float) -> str:
    """Format a size for a message, such as `12.5 GiB`."""
    return f"{size_bytes / GIB:,.1f} GiB"


def duration(time_s: float) -> str:
    """Format a time for a message, in milliseconds or seconds."""
    if time_s >= 1:
        return f"{time_s:,.2f} s" if time_s < 100 else f"{time_s:,.0f} s"
    return f"{time_s * 1e3:.3g} ms" if time_s < 0.1 else f"{time_s * 1e3:.0f} ms"
