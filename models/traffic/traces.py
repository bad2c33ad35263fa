"""Reads a trace of requests: Azure's or Vidur's CSV, Mooncake's JSON lines, or a user's own log."""

import re
from array import array
from typing import NamedTuple

import numpy as np

from ..base.errors import InputError, error_context
from ..base.ops import Floats
from ..base.units import MOST_TOKENS
from ..files import StrPath, read_text
from ..files.csv_tables import Row, Table
from . import usage
from .arrivals import read_arrivals, spread_ties
from .request_logs import RequestLog, open_request_log, unread_columns
from .sharing import BlockRegistry, RequestTraits

MOST_REQUESTS = 10_000_000

_MOST_OTHER_LINES = 1000  # titles and empty lines, beside the requests
_HASH_BLOCK_TOKENS = 512  # the length of the block that each of Mooncake's `hash_ids` names
_HASH_ID = re.compile(r"""[^\s,;|'"\[\](){}]+""")
_LENGTHS = ("input_tokens", "output_tokens")
_GIVE_FEWER = f"Give up to {MOST_REQUESTS:,} requests, such as those of the busiest day."


class Trace(NamedTuple):
    """Arrays with an entry for each request, in order of arrival."""

    arrival_s: Floats  # from the first request
    input_tokens: Floats
    output_tokens: Floats
    traits: RequestTraits
    notes: tuple[str, ...] = ()  # what was assumed in reading the file, for the user


def read_trace(path: StrPath, trace_columns: str | None = None, has_outputs: bool = True) -> Trace:
    """Read a trace. `trace_columns` names the columns of a log that has its own names.

    Without `has_outputs` it needs no column of output tokens, and those that it gives mean nothing.
    """
    text = read_text(path)
    if not text or text.isspace():
        raise InputError(f"{path}: is empty. Give a trace with at least one request.")
    if (lines := text.count("\n")) > MOST_REQUESTS + _MOST_OTHER_LINES:
        raise InputError(f"{path}: has {lines:,} lines. {_GIVE_FEWER}")
    log = open_request_log(path, text, trace_columns, has_outputs)
    rows = _Rows(log, skips_failed=bool(trace_columns))
    with error_context(path):
        return _requests(log, rows)


class _Rows:
    """A log's rows, checked and held in compact columns. A row may count several requests."""

    def __init__(self, log: RequestLog, skips_failed: bool) -> None:
        self.lines = array("q")
        self.times: list[str] = []  # as written, since a time is read together with its column
        self.ends: list[str] = []  # of each row's interval, in a usage export that has them
        self.counts = array("q")  # of requests
        self.tokens = {name: array("d") for name in _LENGTHS}  # summed over the row's requests
        self.traits = _TraitsReader()
        self.failed = 0  # rows left out for want of a token count
        self._is_usage = "requests" in log.headings
        self._has_traits = any(map(log.table.has, ("adapter", "priority", "hash_ids")))
        with error_context(log.table.path):
            self._means = [n for n in _LENGTHS if self._is_usage and usage.is_mean(log.headings[n])]
        if not (self._is_usage or self._has_traits) and self._add_whole_columns(log.table):
            return
        for row in log.table:
            try:  # `error_context` would cost too much on each of millions of rows
                requests = self._count(row)
                if skips_failed and requests and not all(map(row.text, _LENGTHS)):
                    self.failed += 1
                else:
                    self._add(row, requests)
            except InputError as error:
                raise InputError(f"{row.location}: {error}") from None

    def _add_whole_columns(self, table: Table) -> bool:
        """A shortcut for a table in which every line is a request, with its lengths in plain
        digits. Returns False, and adds nothing, for any other."""
        if not (columns := table.whole_columns("arrived_at", *_LENGTHS)):
            return False
        times, *lengths = columns
        if not all(all(cells) and "".join(cells).isdecimal() for cells in lengths):
            return False
        tokens = [array("d", map(float, cells)) for cells in lengths]
        if np.max(tokens) > MOST_TOKENS:
            return False
        self.lines.extend(range(table.first_line, table.first_line + len(times)))
        self.times = list(map(str.strip, times))
        self.counts = array("q", [1]) * len(times)
        self.tokens = dict(zip(_LENGTHS, tokens, strict=True))
        return True

    def _count(self, row: Row) -> int:
        if not self._is_usage:
            return 1
        if not any(map(row.text, ("requests", *_LENGTHS))):  # an idle interval
            return 0
        return _in_range(row, "requests", row.count("requests"), MOST_REQUESTS)

    def _add(self, row: Row, requests: int) -> None:
        self.lines.append(row.line)
        self.times.append(row.text("arrived_at") or "")
        self.counts.append(requests)
        for column, totals in self.tokens.items():
            totals.append(self._total_tokens(row, column, requests) if requests else 0)
        if self._is_usage:
            self.ends.append(row.text("ended_at") or "")
        if self._has_traits:
            self.traits.add(row, int(self.tokens["input_tokens"][-1]))

    def _total_tokens(self, row: Row, column: str, requests: int) -> int:
        if column in self._means and (mean := row.number(column)) is not None:
            return _in_range(row, column, round(mean * requests), MOST_TOKENS * requests)
        total = _in_range(row, column, row.count(column), MOST_TOKENS * requests)
        if column == "input_tokens" and 0 < total < requests:
            raise InputError(
                f"{row.table.heading(column)} is {total:,}, which is too few for {requests:,} "
                "requests. Give the total of the row's requests, and not their mean."
            )
        return total


def _in_range(row: Row, column: str, count: int | None, most: int) -> int:
    """Return a count that was read from this cell, unless it is missing or out of range."""
    if count is None or not 0 <= count <= most:
        raise InputError(
            f"{row.table.heading(column)} is {'missing' if count is None else row.text(column)}. "
            f"Give a count from 0 to {most:,}."
        )
    return count


class _TraitsReader:
    """Gathers what a trace may say beside times and lengths: adapters, priorities and prefixes."""

    def __init__(self) -> None:
        self._adapter_numbers: dict[str, int] = {}
        self._adapters = array("q")  # -1 stands for the base model
        self._priorities = array("q")
        self._registry = BlockRegistry()
        self._blocks: list[tuple[int, ...]] = []

    def add(self, row: Row, input_tokens: int) -> None:
        numbers = self._adapter_numbers
        name = row.text("adapter")
        self._adapters.append(numbers.setdefault(name, len(numbers)) if name else -1)
        priority = row.count("priority") or 0
        if abs(priority) > 2**31:
            raise InputError(f"priority is {priority}. Give a smaller whole number.")
        self._priorities.append(priority)
        hash_ids = row.text("hash_ids")
        self._blocks.append(self._prompt_blocks(hash_ids, input_tokens) if hash_ids else ())

    def _prompt_blocks(self, cell: str, input_tokens: int) -> tuple[int, ...]:
        """Number the blocks of a prompt, so that equal `hash_ids` mean a shared block."""
        ids = _HASH_ID.findall(cell)
        remaining = range(input_tokens, 0, -_HASH_BLOCK_TOKENS)
        sizes = [min(tokens, _HASH_BLOCK_TOKENS) for tokens in remaining]
        if len(ids) > len(sizes) + 1:
            raise InputError(
                f"hash_ids has {len(ids):,} ids for {input_tokens:,} tokens. Give one for every "
                "512, by keeping the id at the end of each."
            )
        names = zip(ids, sizes, strict=False)
        return tuple(dict.fromkeys(map(self._registry.number, names, sizes)))

    def build(self) -> RequestTraits:
        return RequestTraits(
            blocks=self._blocks if self._registry.tokens else None,
            block_tokens=self._registry.tokens,
            adapters=np.array(self._adapters) if self._adapter_numbers else None,
            priorities=np.array(self._priorities) if any(self._priorities) else None,
        )


def _requests(log: RequestLog, rows: _Rows) -> Trace:
    """Turn a log's rows into single requests, in order of arrival."""
    counts = np.array(rows.counts)
    if rows.failed and not len(counts):
        raise InputError("no line has both token counts. Check --trace-columns.")
    if not 1 <= counts.sum() <= MOST_REQUESTS:
        raise InputError(f"holds {counts.sum():,} requests. {_GIVE_FEWER}")
    notes = []
    if rows.failed:
        notes.append(f"{rows.failed:,} lines of the trace lack a token count, and are left out.")
    arrivals = read_arrivals(rows.times, rows.lines, log.table.separator, log.time)
    lengths = np.array(list(rows.tokens.values()))
    traits = rows.traits.build()
    notes += arrivals.notes
    if "requests" in log.headings:
        usage.check_not_cumulative(log.headings["requests"], arrivals.times_s, counts)
    else:
        notes += usage.check_single_requests(log.table, unread_columns(log), arrivals.times_s)
    if (counts == 1).all():
        times_s, assumed = spread_ties(arrivals, lengths)
    else:
        interval_s = _stated_interval_s(log, rows)
        origins, times_s, lengths, assumed = usage.expand(
            arrivals.times_s, counts, lengths, interval_s
        )
        traits = traits.take(origins)
    notes += assumed
    if empty := np.count_nonzero((lengths == 0).any(axis=0)):
        notes.append(f"{empty:,} requests of the trace have a length of 0, which is taken as 1.")
    # Lengths break ties, so that the order of the rows never matters.
    order = np.lexsort((*lengths[::-1], times_s))
    inputs, outputs = np.maximum(lengths[:, order], 1)
    return Trace(times_s[order] - times_s.min(), inputs, outputs, traits.take(order), tuple(notes))


def _stated_interval_s(log: RequestLog, rows: _Rows) -> float:
    """Return the longest time from a row's start to its stated end, or 0 if none states one."""
    ended = [index for index, end in enumerate(rows.ends) if end]
    cells = [column[index] for column in (rows.times, rows.ends) for index in ended]
    lines = [rows.lines[index] for index in ended] * 2
    times_s = read_arrivals(cells, lines, log.table.separator, log.time).times_s
    starts_s, ends_s = times_s.reshape(2, -1)
    return float((ends_s - starts_s).max(initial=0))
