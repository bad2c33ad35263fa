"""Quantities as people type them, and as messages print them.

Each parser takes the option's key, which its message names, and the value that was given.
"""

import math
import re
from collections.abc import Mapping
from functools import partial

from .errors import InputError, flag

MIB = 2**20
GIB = 2**30
MOST_TOKENS = 2**24  # the limit on the length of a prompt or an answer

_QUANTITY = re.compile(r"([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?) ?(\S*)")
_SECONDS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "sec": 1, "min": 60, "h": 3600, "d": 86400}
_WORDS = {"second": 1, "min": 60, "minute": 60, "hr": 3600, "hour": 3600, "day": 86400}
_SECONDS |= {word + plural: size for word, size in _WORDS.items() for plural in ("", "s")}
_COUNT = {"": 1, "k": 10**3, "m": 10**6}
_BYTES = {"mib": MIB, "gib": GIB, "tib": 2**40, "mb": 1e6, "gb": 1e9, "tb": 1e12}
_PER_SECOND = {"": 1, "/s": 1, "/min": 1 / 60, "/h": 1 / 3600, "/day": 1 / 86400}
_NO_UNIT = {"": 1}
_TILE = re.compile(r"(\d{1,9}) ?[x\u00d7] ?(\d{1,9})")
_MOST_TILE_OUTPUTS = 2**16  # Their 32-bit sums fill an SM's registers.


def _parse(units: Mapping[str, float], example: str, key: str, given: object) -> float:
    """Read a number and its suffix. `units` gives the factor for each suffix, in lower case."""
    match = _QUANTITY.fullmatch(str(given).strip().lower()[:100])
    if match and match[2] in units:
        value = float(match[1].replace("_", "")) * units[match[2]]
        if math.isfinite(value):
            return value
    raise InputError(f"{flag(key)} {given!r} is not understood. Write it like {example}.")


def _whole(units: Mapping[str, float], example: str, key: str, given: object) -> int:
    value = _parse(units, example, key, given)
    if value != round(value):
        raise InputError(f"{flag(key)} {given} is not a whole number. Write it like {example}.")
    return round(value)


# Each of these parsers gives its value in the unit whose factor is 1.
number = partial(_parse, _NO_UNIT, "0.5")
count = partial(_whole, _COUNT, "8 or 10k")
large_count = partial(_parse, _COUNT | {"b": 1e9, "t": 1e12}, "300B or 15T")
tokens = partial(_whole, {"": 1, "k": 2**10, "m": 2**20}, "4096 or 128k")  # 128k is 131,072
per_second = partial(_parse, _PER_SECOND, "20, 600/min or 50000/day")
watts = partial(_parse, {"": 1, "w": 1, "kw": 1e3, "mw": 1e6}, "400 or 400W")
megahertz = partial(_parse, {"": 1, "mhz": 1, "ghz": 1e3}, "1200 or 1.2GHz")


def percent(key: str, given: object) -> float:
    """Parse a number of percent, with or without its sign."""
    try:
        return number(key, str(given).strip().removesuffix("%"))
    except InputError:
        raise InputError(f"{flag(key)} {given!r} is not understood. Write it like 90.") from None


def seconds(key: str, given: object) -> float:
    """Parse a time into seconds. Text needs a unit, but a Python or TOML number is seconds."""
    units = _SECONDS if isinstance(given, str) else _NO_UNIT
    return _parse(units, "50ms, 2s, 30min or 12h, with the unit", key, given)


def size_bytes(key: str, given: object) -> float:
    """Parse a size into bytes. Text needs a unit, but a Python or TOML number is bytes."""
    units = _BYTES if isinstance(given, str) and given.strip() != "0" else _NO_UNIT
    return _parse(units, "192GiB or 4TB, with the unit", key, given)


def counts(key: str, given: object) -> tuple[int, ...]:
    """Parse whole numbers from a list, or from text with commas between them."""
    words = given if isinstance(given, list | tuple) else str(given).split(",")
    found = tuple(_whole(_NO_UNIT, "7,8,8,7", key, each) for each in words)
    if min(found, default=0) < 0:
        raise InputError(f"{flag(key)} has a negative count. Write it like 7,8,8,7.")
    return found


def tile(key: str, given: object) -> tuple[int, int]:
    """Parse the rows and columns of a GEMM's tile, from text or from a pair."""
    written = "x".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
    match = _TILE.fullmatch(written.strip().lower())
    rows, columns = map(int, match.groups()) if match else (0, 0)
    if not rows * columns:
        raise InputError(
            f"{flag(key)} {given!r:.40} is not understood. Write the rows and the columns of the "
            "output that a thread block computes, like 128x256."
        )
    if rows * columns > _MOST_TILE_OUTPUTS:
        raise InputError(
            f"{flag(key)} {rows}x{columns} is too large: an SM has room for the sums of "
            f"{_MOST_TILE_OUTPUTS:,} outputs. Use at most so many, like 256x256."
        )
    return rows, columns


def round_up(size: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `size`."""
    return -(-size // multiple) * multiple


def plural(count: int, noun: str) -> str:
    """Format a count with its noun, such as `1 GPU` or `1,024 GPUs`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def gib(size_bytes: float) -> str:
    """Format a size for a message, such as `12.5 GiB`."""
    return f"{size_bytes / GIB:,.1f} GiB"


def long_duration(time_s: float) -> str:
    """Format a time that may last for hours, or for weeks."""
    if time_s < 600:
        return duration(time_s)
    if time_s >= 10 * 86400:
        return f"{time_s / 86400:,.1f} days"
    return f"{time_s / 60:,.0f} min" if time_s < 7200 else f"{time_s / 3600:,.1f} h"


def duration(time_s: float) -> str:
    """Format a time for a message, in milliseconds or seconds."""
    if time_s >= 1:
        return f"{time_s:,.2f} s" if time_s < 100 else f"{time_s:,.0f} s"
    return f"{time_s * 1e3:.3g} ms" if time_s < 0.1 else f"{time_s * 1e3:.0f} ms"
