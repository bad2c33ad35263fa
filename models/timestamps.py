"""A column of times, in any one spelling, as seconds."""

import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

import numpy as np

from .errors import InputError
from .ops import Floats

_EPOCH = datetime(1970, 1, 1)
_CLOCK = re.compile(r"(.*?)[ ,T]*(\d{1,2}):(\d\d)(?::(\d\d(?:[.,]\d+)?))? ?([AP]M)?", re.I)
_DATES = ("%Y %m %d", "%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y", "%d %b %y")
_DAY_OR_MONTH_FIRST = ("%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y")

Reader = Callable[[str], float]


def _iso(text: str) -> float:
    moment = datetime.fromisoformat(text.removesuffix(" UTC"))
    if moment.tzinfo:
        moment = moment.astimezone(UTC).replace(tzinfo=None)
    return (moment - _EPOCH).total_seconds()


def _spelled(date_format: str) -> Reader:
    days_s: dict[str, float] = {}

    def read(text: str) -> float:
        if not (found := _CLOCK.fullmatch(text[:60])):
            raise ValueError(text)
        date, hour, minute, second, half = found.groups()
        if date not in days_s:
            day = datetime.strptime(re.sub(r"[-/., ]+", " ", date), date_format)
            days_s[date] = (day - _EPOCH).total_seconds()
        hours = int(hour) % 12 + 12 * (half.upper() == "PM") if half else int(hour)
        seconds = float((second or "0").replace(",", "."))
        return days_s[date] + 3600 * hours + 60 * int(minute) + seconds

    return read


def read_timestamps(texts: Sequence[str], lines: Sequence[int]) -> Floats:
    """Seconds from the earliest. Day-first and month-first must not both fit and disagree."""
    readings: list[Floats] = []
    furthest = 0
    for reader in (_iso, *map(_spelled, _DATES + _DAY_OR_MONTH_FIRST)):
        times_s: list[float] = []
        try:
            times_s.extend(map(reader, texts))
        except (ValueError, OverflowError):
            furthest = max(furthest, len(times_s))
            continue
        readings.append(np.round(np.array(times_s) - min(times_s), 6))
        if reader is _iso:
            break
    if not readings:
        raise InputError(
            f"line {lines[furthest]}: {texts[furthest][:40]!r} is not a time. "
            "Write seconds, or a date like 2026-03-01 18:15:46.68, the same way on every line."
        )
    for other in readings[1:]:
        if (differs := np.flatnonzero(other != readings[0])).size:
            raise InputError(
                f"line {lines[differs[0]]}: {texts[differs[0]]!r} may have the day or the month "
                "first. Write dates like 2026-03-01 18:15:46.68."
            )
    return readings[0]
