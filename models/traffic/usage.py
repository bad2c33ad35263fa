"""Usage exports, whose rows each sum the requests of an interval, as single requests."""

import re
from collections.abc import Collection, Iterable

import numpy as np
from numpy.typing import NDArray

from ..base.errors import InputError
from ..base.ops import Floats
from ..files import StrPath
from ..files.csv_tables import Table, column_key, column_words

Places = NDArray[np.int64]

_THINGS = "(request|req|call|invocation)"
_KINDS = "(model|api|inference)?"
_COUNT = re.compile(
    rf"(n|num|numberof|total|sum|count)?{_KINDS}{_THINGS}s(count|total|sum)?"
    rf"|(total)?{_KINDS}{_THINGS}count|(n|num){_KINDS}{_THINGS}"
)
_MAY_COUNT = re.compile(
    r"^(cnt|(doc |record )?count( of records)?|queries|rpm|rps|qps)$"
    rf"|\b(requests|invocations|{_THINGS} (count|cnt|rate))\b"
)
# These may count a row's requests, or else something within one request, such as its messages.
_COUNTING = re.compile(
    r"\b(n|no|num|number|count|cnt|total|volume|freq|frequency|hits|rp[ms]|qp[ms]|req(uest)?s?$"
    r"|reqs|calls|queries|prompts|completions|generations|inferences|responses|messages"
    r"|rows|records|events|transactions|samples|traces|observations)\b"
)
# A log of single requests may note these beside each.
_OTHER_COUNT = re.compile(
    "concurrent|running|waiting|queue|active|pending|inflight|remaining|limit|max|tool|function"
    "|search|fetch|retr"
)
_OTHER_TOTAL = re.compile(r"token|cost|usd|price|byte|char|latency|duration|time|\bm?s$")
_RUNNING_TOTAL = re.compile(r" total$|\bcum")  # as Prometheus names its counters
_SHORTEST_INTERVAL_S = 5
_FEWEST_INTERVALS = 5


def count_column(path: StrPath, columns: Iterable[str]) -> str | None:
    """The column that counts each row's requests. One that only may do so is refused."""
    words = {name: column_words(name) for name in columns}
    certain = list(filter(_is_count, words))
    if len(certain) == 1:
        return certain[0]
    possible = (n for n, w in words.items() if _MAY_COUNT.search(w) and not _OTHER_COUNT.search(w))
    if name := next(iter(certain or possible), None):
        raise InputError(f"{path}: {_doubt(name)}")
    return None


def may_count_requests(column: str) -> bool:
    """Whether anything in a column's name suggests that it counts requests."""
    words = column_words(column)
    if _is_count(column) or _MAY_COUNT.search(words):
        return not _OTHER_COUNT.search(words)
    is_other = _OTHER_COUNT.search(words) or _OTHER_TOTAL.search(words)
    return bool(_COUNTING.search(words)) and not is_other


def _is_count(column: str) -> bool:
    return bool(_COUNT.fullmatch(column_key(column.rpartition(".")[2])))


def _doubt(column: str) -> str:
    return (
        f"the column {column[:60]} may count each row's requests. If it does, name it "
        "requests, or add requests=NAME to --trace-columns. If it does not, remove it."
    )


def check_single_requests(table: Table, used: Collection[str], times_s: Floats) -> tuple[str, ...]:
    """Refuse rows at regular times if a column that is not `used` may count their requests.

    Returns a note if nothing counts them, but the rows still look like totals.
    """
    gaps_s = np.diff(np.unique(np.round(times_s, 3)))
    if not gaps_s.size or gaps_s.min() < _SHORTEST_INTERVAL_S or (gaps_s % gaps_s.min()).any():
        return ()
    taken = set(map(column_key, used))
    for place, name in enumerate(table.columns):
        if column_key(name) in taken or not may_count_requests(name):
            continue
        cells = (row.cells[place].strip() for row in table if place < len(row.cells))
        if any(cell[:1].isdecimal() and cell not in ("0", "1") for cell in cells):
            raise InputError(_doubt(name))
    is_one_each = len(times_s) == len(gaps_s) + 1 >= _FEWEST_INTERVALS and not np.ptp(gaps_s)
    if not is_one_each or gaps_s[0] % 60:
        return ()
    return (
        f"The trace has one row every {gaps_s[0]:,.0f} s, and each is taken as one request. If the "
        "rows are totals of usage, add a column requests that counts them.",
    )


def check_not_cumulative(column: str, times_s: Floats, counts: Places) -> None:
    """Refuse a counter that is never reset, whose rows each include all the earlier ones."""
    rises = np.diff(counts[np.argsort(times_s)])
    if _RUNNING_TOTAL.search(column_words(column)) and rises.any() and (rises >= 0).all():
        raise InputError(
            f"the column {column[:60]} never falls, so it may be a running total. Export each "
            "interval's own requests and tokens, and name their count requests."
        )


def spread_usage(
    starts_s: Floats, counts: Places, totals: Floats, interval_s: float | None
) -> tuple[Places, Floats, Floats, str]:
    """Each request's row, arrival and lengths, and a sentence on what that assumes.

    `totals` has the rows' prompt tokens and their answer tokens. Both sums are kept exactly.
    Without `interval_s`, a row is taken to last as long as the shortest gap between rows.
    """
    edges_s = np.unique(starts_s)
    if len(edges_s) < 2 and not interval_s:
        raise InputError(
            "its rows count requests but all have one time, so the interval that they cover is "
            "unknown. Export several intervals, or give --rate, --input-tokens and --output-tokens."
        )
    gaps_s = np.diff(edges_s)
    # An export leaves out idle intervals, and its first one may start part of the way through.
    interval_s = interval_s or float((gaps_s[1:] if len(gaps_s) > 1 else gaps_s).min())
    widths_s = np.minimum(np.append(gaps_s, interval_s), interval_s)
    # In a fixed order, so that the order of the file's rows never matters.
    order = np.lexsort((*totals, counts, starts_s))
    rows = np.repeat(order, counts[order])
    firsts = np.repeat(np.cumsum(counts[order]) - counts[order], counts[order])
    places = np.arange(len(rows)) - firsts  # of each request within its row
    lengths = (totals[:, rows] + places) // counts[rows]
    shares = np.random.default_rng(0).random(len(rows))
    times_s = starts_s[rows] + shares * widths_s[np.searchsorted(edges_s, starts_s[rows])]
    prompt, answer = totals.sum(axis=1) / max(len(rows), 1)
    note = (
        f"Each row of the trace is taken as the totals of {interval_s:,.6g} s of usage. Its "
        f"{len(rows):,} requests are assumed to arrive at random within their row's interval, and "
        f"to have its mean lengths: overall {prompt:,.0f} tokens in and {answer:,.0f} out."
    )
    return rows, times_s, lengths, note
