"""A user's own log of requests, whose columns they name: `arrived_at=created,input_tokens=...`."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..base.errors import InputError, flag, nearest
from ..files import StrPath, lines_of
from ..files.csv_tables import Table, column_key
from .arrivals import UNITS_S
from .usage import count_column, may_count_requests

ENDED_AT = "ended_at"  # the key of the column that ends each interval of a usage export
_LENGTHS = ("input_tokens", "output_tokens")
_TIMES = ("arrived_at", *(f"arrived_at_{unit}" for unit in UNITS_S))
_OPTIONAL = ("requests", "adapter", "priority", "measured_ttft_ms", "measured_e2e_s")
_ROLES = (*_TIMES, *_LENGTHS, *_OPTIONAL)


def parse_trace_columns(key: str, given: object) -> str:
    """As text, whether it was given so or as a table."""
    if isinstance(given, Mapping):
        given = ",".join(f"{role}={name}" for role, name in given.items())
    pairs = _pairs(str(given))
    if not pairs or not all(name for _, name in pairs) or len(dict(pairs)) < len(pairs):
        raise InputError(
            f"{flag(key)} {str(given)[:60]!r} is not understood. Write it like "
            "arrived_at=created,input_tokens=prompt,output_tokens=completion."
        )
    for role, _ in pairs:
        if role not in _ROLES:
            raise InputError(
                f"{flag(key)} names {role[:40]!r}, which is no column of a trace. "
                f"The nearest are {nearest(role, _ROLES)}."
            )
    return ",".join(map("=".join, pairs))


def _pairs(text: str) -> list[tuple[str, str]]:
    """A name may hold a comma."""
    parts = (part.partition("=") for part in re.split(r",(?=\s*\w+\s*=)", text))
    return [(role.strip().lower(), name.strip()) for role, _, name in parts]


def is_json_lines(text: str) -> bool:
    return bool(re.search(r"^\s*\{", text[:4096], re.MULTILINE))


def own_names(columns: str) -> dict[str, str]:
    """The log's name for each of roofcast's. A length that is not named has that name already."""
    named = dict(_pairs(columns))
    times = [role for role in _TIMES if role in named]
    if len(times) > 1:
        raise InputError(f"--trace-columns names both {' and '.join(times)}. Keep one.")
    return {role: role for role in (*(times or _TIMES[:1]), *_LENGTHS)} | named


def own_table(path: StrPath, text: str, columns: str) -> Table:
    """Under roofcast's names. A column that counts requests is read even if it is not named."""
    named = own_names(columns)
    if is_json_lines(text):
        table = Table(path, list(named.values()), _as_csv(path, text, named), lines_above=-1)
    else:
        table = Table(path, list(named.values()), text)
    if (end := _end_column(named)) and table.index(end) is not None:
        named[ENDED_AT] = end
    return table.renamed(_with_count(path, named, table.columns))


def _end_column(named: Mapping[str, str]) -> str | None:
    """The name that pairs with the time's, as `end_time` does with `start_time`."""
    start = next(named[role] for role in _TIMES if role in named)
    end = start.replace("start", "end").replace("Start", "End").replace("START", "END")
    return end if end != start else None


def _with_count(path: StrPath, named: dict[str, str], columns: Iterable[str]) -> dict[str, str]:
    taken = set(map(column_key, named.values()))
    others = (name for name in columns if column_key(name) not in taken)
    if "requests" not in named and (count := count_column(path, others)):
        return named | {"requests": count}
    return named


def _numeric_fields(record: Any, depth: int = 3) -> Iterator[str]:
    """The dotted names of a record's numbers, which some logs put in quotes."""
    for name, value in record.items() if isinstance(record, dict) and depth else ():
        if type(value) in (int, float) or (isinstance(value, str) and value.isdecimal()):
            yield name
        yield from (f"{name}.{inner}" for inner in _numeric_fields(value, depth - 1))


def _field(record: Any, name: str) -> Any:
    """`usage.prompt_tokens` looks inside `usage`."""
    if not isinstance(record, dict):
        return None
    outer, _, inner = name.partition(".")
    return record.get(name) if name in record or not inner else _field(record.get(outer), inner)


def _as_csv(path: StrPath, text: str, named: dict[str, str]) -> str:
    """Line for line, under a header: the named fields, and those that may count requests."""
    writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
    fields = {column_key(name): name for name in (*named.values(), _end_column(named)) if name}
    has_seen_usage = False
    for number, line in enumerate(lines_of(text), 1):
        cells = []
        if not (line.isspace() or line.startswith(("#", "//", "```"))):
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                raise InputError(
                    f"{path}, line {number}: is not JSON. Give one object a line."
                ) from None
            if not has_seen_usage:  # the first lines may be of other events
                for name in filter(may_count_requests, _numeric_fields(record)):
                    fields.setdefault(column_key(name), name)
                has_seen_usage = _field(record, named["input_tokens"]) is not None
            values = (_field(record, name) for name in fields.values())
            cells = ["" if value is None else " ".join(str(value).split()) for value in values]
        writer.writerow(cells)
    csv.writer(header := io.StringIO(), lineterminator="\n").writerow(fields.values())
    return header.getvalue() + buffer.getvalue()
