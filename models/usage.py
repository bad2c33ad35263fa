"""Usage exports, whose rows each sum the requests of an interval, as single requests."""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from .errors import InputError
from .files import StrPath
from .ops import Floats
from .tables import column_key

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
# A log of single requests may note these beside each.
_OTHER_COUNT = re.compile(
    "concurrent|running|waiting|queue|active|pending|inflight|remaining|limit|max|tool|function"
    "|search|fetch|retr"
)


def count_column(path: StrPath, columns: Iterable[str]) -> str | None:
    """The column that counts each row's requests. One that only may do so is refused."""
    keys = {name: _words(name) for name in columns}
    certain = [name for name in keys if _COUNT.fullmatch(column_key(name.rpartition(".")[2]))]
    if len(certain) == 1:
        return certain[0]
    possible = (n for n, k in keys.items() if _MAY_COUNT.search(k) and not _OTHER_COUNT.search(k))
    if name := next(iter(certain or possible), None):
        raise InputError(
            f"{path}: the column {name[:60]} may count each row's requests. If it does, name it "
            "requests, or add requests=NAME to --trace-columns. If it does not, remove it."
        )
    return None


def _words(name: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).lower().strip()


def spread_usage(
    starts_s: Floats, counts: Places, totals: Floats
) -> tuple[Places, Floats, Floats, str]:
    """Each request's row, arrival and lengths, and a sentence on what that assumes.

    `totals` has the rows' prompt tokens and their answer tokens. Both sums are kept exactly.
    """
    edges_s = np.unique(starts_s)
    if len(edges_s) < 2:
        raise InputError(
            "its rows count requests but all have one time, so the interval that they cover is "
            "unknown. Export several intervals, or give --rate, --input-tokens and --output-tokens."
        )
    gaps_s = np.diff(edges_s)
    # An export leaves out idle intervals, and its first one may start part of the way through.
    interval_s = float((gaps_s[1:] if len(gaps_s) > 1 else gaps_s).min())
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
