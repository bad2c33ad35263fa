"""Request traces: Azure's and Vidur's CSV, Mooncake's JSON lines, and users' own logs."""

import json
import re
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base.errors import InputError, error_context
from ..base.ops import Floats
from ..base.units import MOST_TOKENS
from ..files import StrPath, lines_of, read_text
from ..files.csv_tables import NoHeaderError, Row, Table, column_words
from .arrivals import (
    UNITS_S,
    Arrivals,
    TimeColumn,
    read_arrivals,
    read_numbers,
    spread_ties,
    stated_unit,
)
from .request_logs import ENDED_AT, is_json_lines, own_names, own_table
from .sharing import BlockRegistry, RequestTraits
from .usage import check_not_cumulative, check_single_requests, count_column, spread_usage

MOST_REQUESTS = 10_000_000

_OTHER_LINES = 1000  # titles and gaps
_HASHED_TOKENS = 512  # that each of Mooncake's `hash_ids` names
_LABELS = ("adapter", "priority")
_PLAIN_TIMES = ("timestamp", "arrived_at")
_TIMES = (*_PLAIN_TIMES, *(f"{name}_{unit}" for name in _PLAIN_TIMES for unit in UNITS_S))
_INPUTS = ("ContextTokens", "num_prefill_tokens", "input_tokens", "input_length")
_OUTPUTS = ("GeneratedTokens", "num_decode_tokens", "output_tokens", "output_length")
_OWN = ("arrived_at", "input_tokens", "output_tokens")
_MOONCAKE = ("timestamp", "input_length")  # these count milliseconds, wherever they are saved
_MEAN = re.compile(r"avg|average|mean|per.?(req|call)", re.IGNORECASE)
_QUANTILE = re.compile(r"\b(median|p\d\d|max|maximum|min|minimum)\b(?<!per min)")
_NAME_THEM = "If yours have other names, add --trace-columns arrived_at=NAME,input_tokens=NAME,..."


class Trace(NamedTuple):
    arrival_s: Floats
    input_tokens: Floats
    output_tokens: Floats
    traits: RequestTraits
    notes: tuple[str, ...] = ()


def read_trace(path: StrPath, columns: str | None = None) -> Trace:
    """In order of arrival, from time 0. `columns` names those of the user's own log."""
    text = read_text(path)
    if not text or text.isspace():
        raise InputError(f"{path}: is empty. Give a trace with at least one request.")
    if text[:4096].lstrip().startswith(("[{", "[\n")):
        raise InputError(f"{path}: is a JSON array. Write one object a line, as `jq -c .[]` does.")
    if (lines := text.count("\n")) > MOST_REQUESTS + _OTHER_LINES:
        raise InputError(
            f"{path}: has {lines:,} lines. Give up to {MOST_REQUESTS:,} requests, "
            "such as those of the busiest day."
        )
    if columns:
        trace = _csv(own_table(path, text, columns), own_names(columns))
    elif is_json_lines(text):
        trace = _json_lines(path, text)
    else:
        trace = _csv(_known_table(path, text), {})
    if not 1 <= len(trace.arrival_s) <= MOST_REQUESTS:
        raise InputError(
            f"{path}: holds {len(trace.arrival_s):,} requests. Give 1 to {MOST_REQUESTS:,}."
        )
    notes = trace.notes
    if empty := np.count_nonzero((trace.input_tokens == 0) | (trace.output_tokens == 0)):
        notes += (f"{empty:,} requests of the trace have a length of 0, which is taken as 1.",)
    # Lengths break ties, so that the order of the rows never matters.
    order = np.lexsort((trace.output_tokens, trace.input_tokens, trace.arrival_s))
    arrival_s, inputs, outputs = (column[order] for column in trace[:3])
    lengths = (np.maximum(inputs, 1), np.maximum(outputs, 1))
    return Trace(arrival_s - arrival_s[0], *lengths, trace.traits.take(order), notes)


class _Marks:
    """What a trace may say of a request beside its time and lengths."""

    def __init__(self) -> None:
        self._numbers, self._names = BlockRegistry(), dict[str, int]()
        self._blocks: list[tuple[int, ...]] = []
        self._adapters, self._priorities = array("q"), array("q")

    def add(self, adapter: object, priority: object) -> None:
        name = "" if adapter is None else str(adapter)
        self._adapters.append(self._names.setdefault(name, len(self._names)) if name else -1)
        priority = priority or 0
        if not isinstance(priority, int | float) or not abs(priority) <= 2**31 or priority % 1:
            raise InputError(f"priority is {priority!r:.40}. Give a whole number.")
        self._priorities.append(int(priority))

    def add_hashes(self, hashes: Any, input_tokens: int) -> None:
        if not isinstance(hashes, list) or not set(map(type, hashes)) <= {int, float, str}:
            raise InputError("hash_ids is no list of ids. Give one for every 512 prompt tokens.")
        sizes = [min(left, _HASHED_TOKENS) for left in range(input_tokens, 0, -_HASHED_TOKENS)]
        if len(hashes) > len(sizes) + 1:
            raise InputError(
                f"hash_ids has {len(hashes):,} ids for {input_tokens:,} tokens. Give one for every "
                "512, by keeping the id at the end of each."
            )
        names = zip(hashes, sizes, strict=False)
        self._blocks.append(tuple(dict.fromkeys(map(self._numbers.number, names, sizes))))

    @property
    def traits(self) -> RequestTraits:
        return RequestTraits(
            blocks=self._blocks if self._numbers.tokens else None,
            block_tokens=self._numbers.tokens,
            adapters=np.array(self._adapters) if self._names else None,
            priorities=np.array(self._priorities) if any(self._priorities) else None,
        )


def _length(name: str, value: object, most: float = MOST_TOKENS) -> float:
    if isinstance(value, str) and value.isdecimal():
        value = float(value)
    if isinstance(value, int | float) and 0 <= value <= most and not value % 1:
        return value
    shown = "missing" if value is None else f"{value!r:.40}"
    raise InputError(f"{name} is {shown}. Give a count of tokens from 0 to {most:,}.")


def _known_table(path: StrPath, text: str) -> Table:
    try:
        return Table(path, (*_OWN, *_TIMES, *_INPUTS, *_OUTPUTS), text)
    except NoHeaderError:
        raise InputError(
            f"{path}: has no header row with {', '.join(_OWN)}. Add one. {_NAME_THEM}"
        ) from None


def _csv(table: Table, named: Mapping[str, str]) -> Trace:
    """`named` has the log's own names, if the user gave them."""
    path = table.path
    time, prompt, answer = (_column(table, names) for names in (_TIMES, _INPUTS, _OUTPUTS))
    count = "requests" if named else count_column(path, table.columns)
    has_counts = count is not None and table.index(count) is not None
    if has_counts:
        _check_totals(path, (named.get(name, name) for name in (prompt, answer)))
    stamps: list[str] = []
    lines, counts, inputs, outputs = array("q"), array("q"), array("d"), array("d")
    marks, is_marked = _Marks(), any(table.index(name) is not None for name in _LABELS)
    has_hashes, failed = table.index("hash_ids") is not None, 0
    for row in table:
        try:
            requests = _requests(row, count, (prompt, answer)) if count and has_counts else 1
            if named and requests and not (row.text(prompt) and row.text(answer)):
                failed += 1
                continue
            if is_marked:
                marks.add(row.text("adapter"), row.count("priority"))
            for column, totals in ((prompt, inputs), (answer, outputs)):
                if has_counts:
                    totals.append(_total(row, column, named.get(column, column), requests))
                else:
                    totals.append(_length(column, row.count(column)))
            if has_hashes:
                marks.add_hashes(re.findall(r"[\w-]+", row.text("hash_ids") or ""), int(inputs[-1]))
        except InputError as error:
            raise InputError(f"{path}, line {row.line}: {error}") from None
        stamps.append(row.text(time) or "")
        lines.append(row.line)
        counts.append(requests)
    if failed and not stamps:
        raise InputError(f"{path}: no line has both token counts. Check --trace-columns.")
    own_name = named.get(time, time)
    documented_unit = "ms" if (time, prompt) == _MOONCAKE else "s" if time == "arrived_at" else None
    times = TimeColumn(own_name, stated_unit(time) or stated_unit(own_name), documented_unit)
    with error_context(path):
        arrivals = read_arrivals(stamps, lines, table.separator, times)
        interval_s = None
        if count and has_counts:
            check_not_cumulative(named.get(count, count), arrivals.times_s, np.array(counts))
            interval_s = _stated_interval_s(table, time, times)
        else:
            used = (time, prompt, answer, *named.values())
            notes = check_single_requests(table, used, arrivals.times_s)
            arrivals = arrivals._replace(notes=arrivals.notes + notes)
        trace = _requests_of(arrivals, counts, inputs, outputs, marks.traits, interval_s)
    if failed:
        note = f"{failed:,} lines of the trace lack a token count, and are left out."
        return trace._replace(notes=(note, *trace.notes))
    return trace


def _check_totals(path: StrPath, columns: Iterable[str]) -> None:
    for name in columns:
        if _QUANTILE.search(column_words(name)):
            raise InputError(
                f"{path}: the column {name[:60]} does not say how many tokens a row's requests "
                "have in all. Name a column of totals or of means."
            )


def _stated_interval_s(table: Table, time: str, column: TimeColumn) -> float | None:
    """How long a row of usage lasts, if the table says when each ends."""
    if table.index(ENDED_AT) is None:
        return None
    rows = [row for row in table if row.text(time) and row.text(ENDED_AT)]
    stamps = [row.text(name) or "" for row in rows for name in (time, ENDED_AT)]
    lines = [row.line for row in rows for _ in range(2)]
    times_s = read_arrivals(stamps, lines, table.separator, column).times_s
    return float((times_s[1::2] - times_s[::2]).max(initial=0)) or None


def _requests(row: Row, column: str, lengths: Sequence[str]) -> int:
    """An export leaves the count and the lengths of an idle interval empty."""
    if not any(map(row.text, (column, *lengths))):
        return 0
    requests = row.count(column)
    if requests is None or not 0 <= requests <= MOST_REQUESTS:
        raise InputError(
            f"{column} is {row.text(column) or 'missing'}. "
            f"Give a count of requests from 0 to {MOST_REQUESTS:,}."
        )
    return requests


def _total(row: Row, column: str, own_name: str, requests: int) -> float:
    """The tokens of all the requests that a row of usage counts."""
    if _MEAN.search(own_name) and (mean := row.number(column)) is not None:
        return _length(own_name, round(mean * requests), MOST_TOKENS * requests)
    total = _length(own_name, row.count(column) if requests else 0, MOST_TOKENS * requests)
    if column in _INPUTS and 0 < total < requests:
        raise InputError(
            f"{own_name} is {total:,.0f}, which is too few for {requests:,} requests. "
            "Give the total of the row's requests, and not their mean."
        )
    return total


def _requests_of(
    arrivals: Arrivals,
    counts: Sequence[int],
    inputs: Sequence[float],
    outputs: Sequence[float],
    traits: RequestTraits,
    interval_s: float | None = None,
) -> Trace:
    """Single requests, from rows that may each count several."""
    lengths = np.array([inputs, outputs])
    if set(counts) <= {1}:
        arrivals = spread_ties(arrivals, lengths)
        return Trace(arrivals.times_s, lengths[0], lengths[1], traits, arrivals.notes)
    if (requests := sum(counts)) > MOST_REQUESTS:
        raise InputError(
            f"its rows count {requests:,} requests. Give up to {MOST_REQUESTS:,}, "
            "such as those of the busiest day."
        )
    rows, times_s, lengths, note = spread_usage(
        arrivals.times_s, np.array(counts), lengths, interval_s
    )
    return Trace(times_s, lengths[0], lengths[1], traits.take(rows), (note,))


def _column(table: Table, names: tuple[str, ...]) -> str:
    for name in names:
        if table.index(name) is not None:
            return name
    usual = _PLAIN_TIMES if names is _TIMES else names
    raise InputError(f"{table.path}: has no column {' or '.join(usual)}. {_NAME_THEM}")


def _json_lines(path: StrPath, text: str) -> Trace:
    times_ms, inputs, outputs = array("d"), array("d"), array("d")
    marks, lines = _Marks(), array("q")
    for number, line in enumerate(lines_of(text), 1):
        if line.isspace() or line.startswith(("#", "//", "```")):
            continue
        try:
            request = json.loads(line)
            if "parent_chat_id" in request:
                raise InputError(
                    "is from a Bailian trace, whose times are seconds where Mooncake's are "
                    "milliseconds. Add --trace-columns arrived_at_s=timestamp,"
                    "input_tokens=input_length,output_tokens=output_length, which reads all but "
                    "its shared prefixes."
                )
            if not lines and (count := count_column(path, map(str, request))):
                raise InputError(
                    f"counts requests in {count}. Add --trace-columns arrived_at_ms=timestamp,"
                    "input_tokens=input_length,output_tokens=output_length."
                )
            times_ms.append(float(request["timestamp"]))
            if not abs(times_ms[-1]) < np.inf:
                raise ValueError
            inputs.append(_length("input_length", request.get("input_length")))
            outputs.append(_length("output_length", request.get("output_length")))
            marks.add(*map(request.get, _LABELS))
            marks.add_hashes(request.get("hash_ids") or [], int(inputs[-1]))
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            raise InputError(
                f"{path}, line {number}: is not a request. Give one JSON object a line, with "
                "timestamp in milliseconds, input_length and output_length. " + _NAME_THEM
            ) from None
        lines.append(number)
    with error_context(path):
        arrivals = read_numbers(np.array(times_ms), lines, TimeColumn("timestamp", None, "ms"))
    return _requests_of(arrivals, (), inputs, outputs, marks.traits)
