"""Quantities as people type them. Inside, everything is seconds, bytes, FLOPs and watts."""

import math
import re
from collections.abc import Mapping

from .errors import InputError, flag

MIB = 2**20
GIB = 2**30
MOST_TOKENS = 2**24  # in a prompt or an answer

_QUANTITY = re.compile(r"([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?) ?(\S*)")
_SECONDS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "sec": 1, "min": 60, "h": 3600, "d": 86400}
_TOKENS = {"": 1, "k": 2**10, "m": 2**20}  # a "128k" context is 131,072 tokens
_COUNT = {"": 1, "k": 10**3, "m": 10**6}
_BYTES = {"mib": MIB, "gib": GIB, "tib": 2**40, "mb": 1e6, "gb": 1e9, "tb": 1e12}
_PER_SECOND = {"": 1, "/s": 1, "/min": 1 / 60, "/h": 1 / 3600, "/day": 1 / 86400}


def _parse(key: str, given: object, units: Mapping[str, float], example: str) -> float:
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
    """Text needs its unit, since "60" may mean either; a Python number is seconds."""
    units = _SECONDS if isinstance(given, str) else {"": 1.0}
    return _parse(key, given, units, "50ms or 2s, with the unit")


def tokens(key: str, given: object) -> int:
    return _whole(key, given, _TOKENS, "4096 or 128k")


def count(key: str, given: object) -> int:
    return _whole(key, given, _COUNT, "8 or 10k")


def counts(key: str, given: object) -> tuple[int, ...]:
    words = given if isinstance(given, list | tuple) else str(given).split(",")
    found = tuple(_whole(key, each, {"": 1}, "7,8,8,7") for each in words)
    if min(found, default=0) < 0:
        raise InputError(f"{flag(key)} has a negative count. Write it like 7,8,8,7.")
    return found


def large_count(key: str, given: object) -> float:
    return _parse(key, given, _COUNT | {"b": 1e9, "t": 1e12}, "300B or 15T")


def size_bytes(key: str, given: object) -> float:
    """Text needs its unit; a Python or TOML number is bytes."""
    is_text = isinstance(given, str) and given.strip() != "0"
    return _parse(key, given, _BYTES if is_text else {"": 1}, "192GiB or 4TB, with the unit")


def per_second(key: str, given: object) -> float:
    return _parse(key, given, _PER_SECOND, "20, 600/min or 50000/day")


def watts(key: str, given: object) -> float:
    return _parse(key, given, {"": 1, "w": 1, "kw": 1e3, "mw": 1e6}, "400 or 400W")


def megahertz(key: str, given: object) -> float:
    return _parse(key, given, {"": 1, "mhz": 1, "ghz": 1e3}, "1200 or 1.2GHz")


def number(key: str, given: object) -> float:
    return _parse(key, given, {"": 1}, "0.5")


def gib(size_bytes: float) -> str:
    return f"{size_bytes / GIB:,.1f} GiB"


def duration(time_s: float) -> str:
    if time_s >= 1:
        return f"{time_s:,.2f} s" if time_s < 100 else f"{time_s:,.0f} s"
    return f"{time_s * 1e3:.3g} ms" if time_s < 0.1 else f"{time_s * 1e3:.0f} ms"
