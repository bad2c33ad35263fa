"""A column of dates and times as seconds. The libraries parse; nothing is skipped or guessed."""

import re
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any

import numpy as np

from ..base.errors import InputError
from ..base.ops import Floats

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LONGEST = 100  # characters
_FIX = "Write dates like 2026-03-01 18:15:46.68"
_SECONDS = re.compile(r"(?<![\d+-])(\d{1,2}:\d\d):([0-5]\d(?:[.,]\d+)?)(?![\d:])")
_CLOCK = re.compile(r"\d:\d\d")
# The punctuation of common logs, and what the parser expects in its place.
_PUNCTUATION = (
    (re.compile(r"^\[(.*)\]$"), r"\1"),
    (re.compile(r"(?<=/\d{4}):| @ "), " "),  # Apache's and Kibana's mark before the time
    (re.compile(r"(?:GMT|UTC)(?=[+-]\d)"), ""),  # the parser would reverse this offset's sign
    (re.compile(r"([+-]\d{4}) (?:\([\w ]+\)|[A-Z]{3,5})$"), r"\1"),  # a zone's name after it
    (re.compile(r"(?<=[\dZ])\[[\w/+-]+\]$"), ""),  # and the same as Java writes it
    (re.compile(r"\s+"), " "),
)
_NUMERIC_DATE = re.compile(
    r"(?<![\d:./-])(?<!\d )(\d\d?)[-/. ] ?(\d\d?)[-/. ] ?(\d{4}|\d\d)(?![\d:])"
)
# The parser would guess the order of a date that neither names its month nor starts with its year.
_IN_CLEAR_ORDER = re.compile(
    r"jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
    r"|(?<![\d:])(19|20)\d\d([-/. ]+\d\d?[-/. ]+\d|\d{4})",
    re.IGNORECASE,
)
_ORDERS = ("%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d")
# A part that a date leaves out is taken from each of these in turn, and must make no difference.
_DEFAULTS = (datetime(2024, 1, 1), datetime(2025, 3, 3))
_NEARLY_A_YEAR_S = 360 * 86400
_LONGEST_GAP_S = 10 * 365 * 86400
_ZONE_OFFSETS = {timedelta(minutes=minutes) for minutes in range(-12 * 60, 14 * 60 + 1, 15)}

Reader = Callable[[str], float]


def _since_epoch_s(moment: datetime) -> float:
    """A time with no zone counts as UTC."""
    if (offset := moment.utcoffset()) and offset not in _ZONE_OFFSETS:
        raise ValueError(f"{moment} is in no zone, and may be a range such as 12:00-12:01")
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH).total_seconds()


def _read_iso(text: str) -> float:
    return _since_epoch_s(datetime.fromisoformat(text.removesuffix(" UTC")))


class _SpelledReader:
    """Reads any other spelling, with one order for a date that is all numbers."""

    def __init__(self, order: str, default: datetime) -> None:
        self._order = order
        self._default = default
        self._zone_name: str | None = None
        # The parser is slow, so it sees each minute once.
        self._minute_s = cache(self._read_minute)

    def __call__(self, text: str) -> float:
        if len(text) > _LONGEST:
            raise ValueError(text)
        if not (clock := _SECONDS.search(text)):
            return self._minute_s(text)
        minute = f"{text[: clock.end(1)]}:00{text[clock.end() :]}"
        return self._minute_s(minute) + float(clock[2].replace(",", "."))

    def _read_minute(self, text: str) -> float:
        from dateutil import parser

        for pattern, replacement in _PUNCTUATION:
            text = pattern.sub(replacement, text)
        text = _NUMERIC_DATE.sub(self._as_iso_date, text)
        if not _IN_CLEAR_ORDER.search(text):
            raise ValueError(f"{text} has no date")
        first, second = (
            parser.parse(text, default=default, tzinfos=self._offset_s) for default in _DEFAULTS
        )
        has_year = first.year == second.year
        if (first.month, first.day) != (second.month, second.day):
            raise ValueError(f"{text} has no month or no day")
        if not _CLOCK.search(text) and (not has_year or first.time() != datetime.min.time()):
            raise ValueError(f"{text} is neither a whole date nor has a clock time")
        return _since_epoch_s(first if self._default is _DEFAULTS[0] else second)

    def _as_iso_date(self, found: re.Match[str]) -> str:
        numbers = " ".join(found.groups())
        return datetime.strptime(numbers, self._order).date().isoformat()

    def _offset_s(self, name: str | None, offset_s: int | None) -> Any:
        """A zone's abbreviation fixes no offset, which is harmless if every line has the same."""
        zone_name = "" if offset_s is not None else name or ""
        if self._zone_name not in (None, zone_name):
            raise InputError("has another time zone than the lines above it")
        self._zone_name = zone_name
        return offset_s


def read_timestamps(texts: Sequence[str], lines: Sequence[int]) -> Floats:
    """Seconds from the earliest. If the column can be read in several ways, they must agree."""
    readings: list[Floats] = []
    furthest, cause = 0, "is not a time"
    for reader in _readers(texts):
        times_s: list[float] = []
        try:
            times_s.extend(map(reader, texts))
        except (ValueError, ArithmeticError) as error:
            if len(times_s) >= furthest:
                furthest = len(times_s)
                cause = str(error) if isinstance(error, InputError) else "is not a time"
            continue
        readings.append(np.round(np.array(times_s) - min(times_s), 6))
        if reader is _read_iso:
            break
    if not readings:
        raise InputError(
            f"line {lines[furthest]}: {texts[furthest][:40]!r} {cause}. "
            f"{_FIX}+01:00, the same way on every line."
        )
    # 14/03/26 and 15/03/26 are a day apart, and not the same day of two years.
    likely = [each for each in readings if not (np.diff(np.sort(each)) > _NEARLY_A_YEAR_S).any()]
    if not likely and not re.search(r"\d{4}", texts[0]):
        raise InputError(f"line {lines[0]}: the year of {texts[0]!r} is not clear. {_FIX}.")
    first, *others = likely or readings
    for other in others:
        if (differs := np.flatnonzero(other != first)).size:
            text = texts[differs[0]]
            doubt = "may have the day or the month first"
            raise InputError(
                f"line {lines[differs[0]]}: {text!r} "
                f"{doubt if _NUMERIC_DATE.search(text) else 'has no year'}. {_FIX}."
            )
    if (np.diff(np.sort(first)) > _LONGEST_GAP_S).any():  # as where a missing time became 1970
        stray = int(np.argmax(abs(first - np.median(first))))
        raise InputError(
            f"line {lines[stray]}: {texts[stray]!r} is years from the others. "
            "Mend or remove that line."
        )
    return first


def _readers(texts: Sequence[str]) -> Iterator[Reader]:
    """ISO 8601 comes first, and then every other way in which the column could be meant."""
    yield _read_iso
    if any(map(_NUMERIC_DATE.search, texts)):
        yield from (_SpelledReader(order, _DEFAULTS[0]) for order in _ORDERS)
    else:
        yield from (_SpelledReader(_ORDERS[0], default) for default in _DEFAULTS)
