"""Reads a column of dates and times as seconds.

`datetime` does the parsing, and strictly: one format must fit every line. Parsers that work out
each line on its own take 01/02 and 13/02 in different orders, and say nothing.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache, partial
from itertools import product

import numpy as np

from ..base.errors import InputError
from ..base.ops import Floats

# The formats for `strptime`, with a space in place of any punctuation. A new spelling goes here.
_DATES = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d"),
    *("%d %b %Y", "%d %b %y", "%b %d %Y", "%b %d %y", "%Y %b %d", "%d %B %Y", "%B %d %Y"),
)
_CLOCKS = (" %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p")
_OFFSETS = ("", "%z", " %z")
_FORMATS = (
    *map("".join, product(_DATES, _CLOCKS, _OFFSETS)),
    *_DATES,
    "%b %d %H:%M:%S %Y",  # C's ctime, and the date command
    "%b %d %H:%M:%S %z %Y",
)
_WITHOUT_YEAR = "%b %d %H:%M:%S"  # syslog's format, which is read in a leap year and in another
# What stands between the parts of a timestamp, or says nothing that the other parts do not.
_PUNCTUATION = re.compile(
    r"""(?: (?<=[\dZ])\[[\w/+-]+\]$                  # a zone's name after its offset, in Java,
          | \([\w ]+\)$                              # in JavaScript
          | (?<=[+-]\d{4})\ [A-Z]{3,5}$              # and in Go
          | \b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*  # the day of the week
          | (?<=\d)(?:st|nd|rd|th)\b
          | GMT | UTC
          | \bat\b | (?<=\d)T(?=\d) | (?<=/\d{4}):   # between date and time; the last is Apache's
          | (?<!:\d\d)(?<![\sTC])-                   # a hyphen, unless it is an offset's sign
          | (?<=\d)(?=[AP]M)
          | [\s/.,@_\[\]]
    )+""",
    re.VERBOSE | re.IGNORECASE,
)
_FRACTION = re.compile(r"(?<=:\d\d:\d\d)[.,](\d+)")  # of a second, which only some lines may have
_ZONE_NAME = re.compile(r"(?<=\d:\d\d)(?: [AP]M)?( [A-Z]{3,5})\b(?![+-])")
_ZONE_OFFSETS_S = range(-12 * 3600, 14 * 3600 + 1, 900)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NEARLY_A_YEAR_S = 360 * 86400
_LONGEST_GAP_S = 10 * 365 * 86400
_FIX = "Write dates like 2026-03-01 18:15:46.68+01:00, the same way on every line."

Reader = Callable[[str], float]
"""Gives a timestamp's seconds since 1970, or raises ValueError."""


def read_timestamps(texts: Sequence[str], lines: Sequence[int]) -> Floats:
    """Return seconds from the earliest timestamp. `lines` has their line numbers, for messages.

    If several formats fit the whole column, they must give the same gaps.
    """

    def refusal(index: int | np.intp, cause: str) -> InputError:
        return InputError(f"line {lines[int(index)]}: {texts[int(index)][:40]!r} {cause}")

    readings: list[Floats] = []
    most_read = 0
    for reader in _readers(texts[0]):
        times_s: list[float] = []
        with suppress(ValueError, OverflowError):
            times_s.extend(map(reader, texts))  # it keeps what it has read before a failure
        most_read = max(most_read, len(times_s))
        if len(times_s) == len(texts):
            readings.append(np.round(np.array(times_s) - min(times_s), 6))
            if reader is _read_iso:
                break
    if not readings:
        unlike = ", or has another time zone or format than the lines above it" if most_read else ""
        raise refusal(most_read, f"is not a time{unlike}. {_FIX}")
    # 14/03/26 and 15/03/26 are a day apart, and not the same day of two years.
    likely = [each for each in readings if _longest_gap_s(each) <= _NEARLY_A_YEAR_S]
    if not likely and not re.search(r"\d{4}", texts[0]):
        raise refusal(0, f"does not make its year clear. {_FIX}")
    first, *others = likely or readings
    for other in others:
        if (other != first).any():
            has_month_name = texts[0][0].isalpha()
            doubt = "has no year" if has_month_name else "may have the day or the month first"
            raise refusal(np.argmax(other != first), f"{doubt}. {_FIX}")
    if _longest_gap_s(first) > _LONGEST_GAP_S:  # as where a missing time became 1970
        stray = np.argmax(abs(first - np.median(first)))
        raise refusal(stray, "is years from the others. Mend or remove that line.")
    return first


def _readers(first: str) -> Iterator[Reader]:
    """Yield a reader for ISO 8601 and for each other format. `first` is the column's first cell."""
    yield _read_iso
    # A name such as PST fixes no offset, which is harmless as long as every line has the same.
    zone = _ZONE_NAME.search(first)
    read = partial(_read_in_format, zone[1] if zone else "")
    yield from (partial(read, each, "") for each in _FORMATS)
    yield from (partial(read, f"{_WITHOUT_YEAR} %Y", year) for year in (" 2024", " 2025"))


def _read_iso(text: str) -> float:
    return _since_1970_s(datetime.fromisoformat(text.removesuffix(" UTC")))


def _read_in_format(zone_name: str, date_format: str, year: str, text: str) -> float:
    fraction = _FRACTION.search(text)
    whole = _FRACTION.sub("", text)
    whole_s = _whole_seconds(whole.replace(zone_name, "") + year, date_format)
    return whole_s + (float(f"0.{fraction[1]}") if fraction else 0)


@lru_cache(maxsize=4096)
def _whole_seconds(text: str, date_format: str) -> float:
    """Parse a timestamp that has no fraction. In a busy log, many lines share one."""
    return _since_1970_s(datetime.strptime(_PUNCTUATION.sub(" ", text).strip(), date_format))


def _since_1970_s(moment: datetime) -> float:
    """A time with no zone counts as UTC."""
    if (offset := moment.utcoffset()) and int(offset.total_seconds()) not in _ZONE_OFFSETS_S:
        raise ValueError(f"{moment} is in no zone, and may be a range such as 12:00-12:01")
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH).total_seconds()


def _longest_gap_s(times_s: Floats) -> float:
    return float(np.diff(np.sort(times_s)).max(initial=0))
