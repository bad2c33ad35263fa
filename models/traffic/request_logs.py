"""Opens a log of requests, in CSV or JSON lines, as a table with standard column names.

The standard names are `arrived_at`, `input_tokens`, `output_tokens` and a few optional ones. The
published traces' own names are known, and a user gives those of any other log with
`--trace-columns arrived_at=created,input_tokens=...`.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from ..base.errors import InputError, error_context, flag, nearest
from ..base.shipped import shipped_toml
from ..files.csv_tables import NoHeaderError, Table, as_csv, column_key
from ..files.paths import StrPath
from ..files.reading import lines_of
from .arrivals import UNITS_S, TimeColumn, stated_unit
from .usage import count_column, may_count_requests

_KNOWN_HEADINGS: dict[str, list[str]] = shipped_toml("traces.toml")["headings"]
_OPTIONAL = ("adapter", "priority", "measured_ttft_ms", "measured_e2e_s")
_MOONCAKE = ("timestamp", "input_length", "output_length")
_TIME_KEYS = ("arrived_at", *(f"arrived_at_{unit}" for unit in UNITS_S))
_TRACE_COLUMNS_KEYS = (*_TIME_KEYS, "input_tokens", "output_tokens", "requests", *_OPTIONAL)
_NAME_THEM = "If yours have other names, add --trace-columns arrived_at=NAME,input_tokens=NAME,..."


class RequestLog(NamedTuple):
    """A log whose `table` has only the columns that are read, under their standard names."""

    table: Table
    headings: dict[str, str]  # the file's own name for each of those columns
    time: TimeColumn


def parse_trace_columns(key: str, given: object) -> str:
    """Check the option's value, which is text or a TOML table, and return it as text."""
    if isinstance(given, Mapping):
        given = ",".join(f"{name}={heading}" for name, heading in given.items())
    pairs = _pairs(str(given))
    if not all(heading for _, heading in pairs) or len(dict(pairs)) < len(pairs):
        raise InputError(
            f"{flag(key)} {str(given)[:60]!r} is not understood. Write it like "
            "arrived_at=created,input_tokens=prompt,output_tokens=completion."
        )
    for name, _ in pairs:
        if name not in _TRACE_COLUMNS_KEYS:
            raise InputError(
                f"{flag(key)} names {name[:40]!r}, which is no column of a trace. "
                f"The nearest are {nearest(name, _TRACE_COLUMNS_KEYS)}."
            )
    return ",".join(map("=".join, pairs))


def _pairs(text: str) -> list[tuple[str, str]]:
    """Split `a=x,b=y` into standard names and headings. A heading may hold a comma."""
    parts = (part.partition("=") for part in re.split(r",(?=\s*\w+\s*=)", text))
    return [(name.strip().lower(), heading.strip()) for name, _, heading in parts]


def open_request_log(
    path: StrPath, text: str, trace_columns: str | None, has_outputs: bool = True
) -> RequestLog:
    """Find the columns in `text`, which is the content of the file `path`.

    Without `has_outputs`, the column of input tokens stands in for that of output tokens.
    """
    if text[:4096].lstrip().startswith(("[{", "[\n")):
        raise InputError(f"{path}: is a JSON array. Write one object a line, as `jq -c .[]` does.")
    log = (
        _named_log(path, text, trace_columns)
        if trace_columns
        else _known_log(path, text, has_outputs)
    )
    if not has_outputs:
        log.headings["output_tokens"] = log.headings["input_tokens"]
    # A column that counts each row's requests is read even if the user did not name it.
    with error_context(path):
        if "requests" not in log.headings and (count := count_column(unread_columns(log))):
            log.headings["requests"] = count
    log.table.select(log.headings)
    return log


def unread_columns(log: RequestLog) -> list[str]:
    """List the file's columns that have no standard name."""
    read = set(map(column_key, log.headings.values()))
    return [name for name in log.table.columns if column_key(name) not in read]


def _known_log(path: StrPath, text: str, has_outputs: bool) -> RequestLog:
    """Open a log that has the column names of a published trace, or the standard ones."""
    optional = (*_OPTIONAL, "hash_ids", "ended_at")
    if _is_json_lines(text):
        if '"parent_chat_id"' in text[:4096]:
            raise InputError(
                f"{path}: is a Bailian trace, whose times are seconds where Mooncake's are "
                "milliseconds. Add --trace-columns arrived_at_s=timestamp,input_tokens="
                "input_length,output_tokens=output_length, which reads all but its shared prefixes."
            )
        table = _json_table(path, text, (*_MOONCAKE, *optional), "input_length", _MOONCAKE)
    else:
        try:
            table = Table(path, [*chain(*_KNOWN_HEADINGS.values())], text)
        except NoHeaderError:
            raise InputError(
                f"{path}: has no header row with {', '.join(_KNOWN_HEADINGS)}. Add one. "
                + _NAME_THEM
            ) from None
    headings = {name: name for name in filter(table.has, optional)}
    for name, known in _KNOWN_HEADINGS.items():
        if name == "output_tokens" and not has_outputs:
            continue
        if not (heading := next(filter(table.has, known), None)):
            raise InputError(f"{path}: has no column {' or '.join(known[:4])}. {_NAME_THEM}")
        headings[name] = heading
    time = headings["arrived_at"]
    is_mooncake = (time, headings["input_tokens"]) == _MOONCAKE[:2]
    documented_unit = "ms" if is_mooncake else "s" if time == "arrived_at" else None
    return RequestLog(table, headings, TimeColumn(time, stated_unit(time), documented_unit))


def _named_log(path: StrPath, text: str, trace_columns: str) -> RequestLog:
    """Open a log whose columns the user has named. A required one may keep its standard name."""
    named = dict(_pairs(trace_columns))
    time_key, *others = [key for key in _TIME_KEYS if key in named] or ["arrived_at"]
    if others:
        raise InputError(f"--trace-columns names both {time_key} and {others[0]}. Keep one.")
    time = named.pop(time_key, time_key)
    headings = {name: name for name in _KNOWN_HEADINGS} | named | {"arrived_at": time}
    # A usage export may say when each row's interval ends, as `end_time` beside `start_time`.
    end = time.replace("start", "end").replace("Start", "End").replace("START", "END")
    wanted = (*headings.values(), end)
    if _is_json_lines(text):
        table = _json_table(path, text, wanted, headings["input_tokens"])
    else:
        table = Table(path, wanted, text)
    if end != time and table.has(end):
        headings["ended_at"] = end
    unit = stated_unit(time_key) or stated_unit(time)
    return RequestLog(table, headings, TimeColumn(time, unit, "s"))


def _is_json_lines(text: str) -> bool:
    return bool(re.search(r"^\s*\{", text[:4096], re.MULTILINE))


def _json_table(
    path: StrPath, text: str, wanted: Iterable[str], prompt: str, required: Collection[str] = ()
) -> Table:
    """Turn JSON lines into a table of the `wanted` fields, and of any that may count requests.

    The latter are looked for down to the first line that has the field `prompt`, since a log may
    start with other events. Every line must have the `required` fields.
    """
    fields = {column_key(name): name for name in wanted}

    def rows() -> Iterator[list[str]]:
        has_seen_request = False
        for number, line in enumerate(lines_of(text), 1):
            if line.isspace() or line.startswith(("#", "//", "```")):
                yield []  # so that the table's line numbers are the file's
                continue
            try:
                values = dict(_flattened(json.loads(line)))
                if not values.keys() >= set(required):
                    raise ValueError
            except (ValueError, RecursionError):
                raise InputError(
                    f"{path}, line {number}: is not a request. Give one JSON object a line"
                    + (f", with {', '.join(required)}. {_NAME_THEM}" if required else ".")
                ) from None
            if not has_seen_request:
                for name in filter(may_count_requests, values):
                    if re.fullmatch(r"[\d.]+", str(values[name])):
                        fields.setdefault(column_key(name), name)
                has_seen_request = prompt in values
            yield [" ".join(str(values.get(name, "")).split()) for name in fields.values()]

    body = as_csv(rows())
    return Table(path, fields.values(), as_csv([fields.values()]) + body, lines_above=-1)


def _flattened(record: object, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield each value that is not null under its dotted name, such as `usage.prompt_tokens`."""
    for name, value in record.items() if isinstance(record, dict) else ():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, value
