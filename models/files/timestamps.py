"""Reads a column of dates and times as seconds. `pandas.to_datetime` parses all but ISO 8601.

Left to itself, pandas guesses line by line: it reads 01/02 and 13/02 in different orders, and fills
in what a line leaves out. So this module keeps from it the lines on which it would have to guess.
"""

import re
from collections.abc import Sequence

import numpy as np

from ..base.errors import InputError
from ..base.ops import Floats

# What pandas does not expect: a weekday, Apache's and Kibana's punctuation, a name for UTC, and
# the zone's name that Go and JavaScript write after the offset.
_DECORATION = re.compile(
    r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,?|[][@_]| at |:(?<=/\d{4}:)|GMT|UTC"
    r"|(?<=[-+]\d{4}) (\(.*\)|[a-z]{3,5})$"
)
_ZONE_NAME = re.compile(r"(?:(?<=:\d\d)|(?<=[AP]M)) [A-Z]{2,3}T\b(?![-+])")
# What leaves pandas nothing to guess. It would give a bare clock today's date, and read the end of
# 12:00-12:01 or of 12-00-01 as an offset from UTC.
_DATE = r"(19|20)\d{6}|((\d{1,4}|[a-z]{3,9})[-/., ]+){2}\d{1,4}"
_CLOCK = r"(\d\d?:\d\d(:\d\d)?|\d{4}|\d{6})(\.\d+)?(\s?[AP]M)?"
_OFFSET = r"Z|(\+1[34]|[-+](0\d|1[0-2])):?(00|30|45)?"
_ISO = r"(?a:(?:19|20)\d\d-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:\.\d{1,9})?)"
_CTIME = r"[a-z]{3} +\d\d? [\d:]{8} +\d{4}"
_COMPLETE = re.compile(rf"(?i)({_DATE})([-,T ]+{_CLOCK} *({_OFFSET})?)?|{_CTIME}")
# A date such as 01/02/2026, whose first two numbers are the day and the month in either order.
_YEAR_LAST = re.compile(r"(\d\d?)[-/., ]+(\d\d?)[-/., ]+(\d\d)?(\d\d)(?!\d)(.*)")
_DECIMAL_COMMA = re.compile(r",(?<=:\d\d,)")
_YEAR_S = 365 * 86400
_FIX = "Write dates like 2026-03-01 18:15:46.68+01:00, the same way on every line."


def read_timestamps(texts: Sequence[str], lines: Sequence[int]) -> Floats:
    """Return seconds from the earliest timestamp. `lines` has their line numbers, for messages.

    If the whole column can be read with the day first and with the month first, both readings must
    give the same gaps.
    """

    def refusal(index: np.intp, cause: str) -> InputError:
        return InputError(f"line {lines[int(index)]}: {texts[int(index)][:40]!r} {cause}")

    def by_pandas() -> Floats:
        # A name such as PST fixes no offset, which does not matter if every line has the same one.
        zone = _ZONE_NAME.search(texts[0])
        plain = [_plain(text.replace(zone[0], "") if zone else text) for text in texts]
        columns = [plain]
        if any(map(_YEAR_LAST.match, plain)):
            columns = [[_as_iso(text, day_first) for text in plain] for day_first in (True, False)]
        readings = list(map(_seconds, columns))
        whole = [times_s for times_s in readings if not np.isnan(times_s).any()]
        if not whole:
            # Blame the line at which the reading that got the furthest stopped.
            index = np.isnan(readings).argmax(axis=1).max()
            raise refusal(index, f"is not a time with a whole date and a clear time zone. {_FIX}")
        if (differs := whole[0] != whole[-1]).any():
            raise refusal(differs.argmax(), f"may have the day or the month first. {_FIX}")
        return whole[0]

    if (times_s := _iso_seconds(texts)) is None:
        times_s = by_pandas()
    # A missing time may have become 1970. And if 26/03/14 has its year first, then its next day
    # has been read as a year later.
    has_century = re.match(r"[^:]*\b(\d{4}|\d{8})(?!\d)", _plain(_ZONE_NAME.sub("", texts[0])))
    if np.diff(np.sort(times_s)).max(initial=0) > (10 if has_century else 0.99) * _YEAR_S:
        stray = np.argmax(abs(times_s - np.median(times_s)))
        raise refusal(stray, f"is years from the others. Mend or remove that line. {_FIX}")
    return times_s


def _iso_seconds(texts: Sequence[str]) -> Floats | None:
    """A shortcut for ISO 8601 with one offset throughout, which spares loading pandas. It returns
    None for any other column."""
    if not (first := re.fullmatch(f"{_ISO}({_OFFSET})?", texts[0])):
        return None
    offset = first[1] or ""
    if not all(map(re.compile(_ISO + re.escape(offset)).fullmatch, texts)):
        return None
    try:
        moments = np.array([text.removesuffix(offset) for text in texts], "datetime64[ns]")
    except ValueError:  # such as the 30th of February
        return None
    return np.asarray((moments - moments.min()).astype(np.int64) / 1e9).round(6)


def _plain(text: str) -> str:
    """Return a timestamp without its decoration, or nothing if pandas would have to guess at it."""
    plain = _DECIMAL_COMMA.sub(".", _DECORATION.sub(" ", text)).strip()
    return plain if _COMPLETE.fullmatch(plain) else ""


def _as_iso(text: str, day_first: bool) -> str:
    """Rewrite a date such as 01/02/26 with its year first, or as nothing if that is no date."""
    if not (found := _YEAR_LAST.match(text)):
        return text
    first, second, century, year, clock = found.groups("20")
    day, month = (first, second) if day_first else (second, first)
    return f"{century}{year}-{month:0>2}-{day:0>2}{clock}" if int(month) <= 12 else ""


def _seconds(texts: list[str]) -> Floats:
    """Return seconds from the earliest, or NaN for what is no time. One with no zone is in UTC."""
    import pandas

    moments = pandas.to_datetime(texts, format="mixed", utc=True, errors="coerce")
    return np.array((moments - moments.min()).total_seconds()).round(6)
