"""Finds the records in JSON: one a line, in an array, printed one after another, or in pages."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from ...base.errors import InputError
from ...base.shipped import shipped_toml
from .layouts import field_key

Record = dict[str, Any]
"""The values that are not null, by dotted names such as `usage.prompt_tokens`."""

_START = re.compile(r"^[ \t]*(\[\s*)*\{|\A\s*\[\s*\]", re.MULTILINE)
# Brackets count as space, so that an array is read a record at a time.
_BETWEEN = re.compile(r"(?:[\s,\[\]]+|(?:#|//|```).*)*")
_OTHER_LINE = re.compile(r".*")
_PAIRED = ("attributes", "tags")  # lists of keys and values, as in OTLP and Jaeger


def is_json(text: str) -> bool:
    """Tell JSON from CSV, which may hold JSON in a quoted cell."""
    start = _START.search(text[:4096])
    return bool(start and text.count('"', 0, start.start()) % 2 == 0)


class JsonRecords:
    """The records of a text, each with the line on which its outermost object starts.

    `prompts` has the keys of the fields that make an object a request. `times` has those of the
    fields that a record with no time of its own takes from the object around it. `noun` is what
    messages call a record.
    """

    def __init__(
        self, text: str, prompts: Collection[str], times: Collection[str], noun: str = "a request"
    ) -> None:
        self._noun = noun
        self.other_lines = 0  # passed over so far, such as what a program printed between spans
        self.has_more: bool | None = None  # what the last page of an API's answer says of itself
        self._text = text
        self._prompts = frozenset(prompts)
        self._times = frozenset(times)
        self._lists = frozenset(shipped_toml("traces.toml")["json"]["lists"])

    def __iter__(self) -> Iterator[tuple[int, Record]]:
        text, decode = self._text, json.JSONDecoder().raw_decode
        line, counted, end = 1, 0, 0
        while (start := _end_of(_BETWEEN, text, end)) < len(text):
            line += text.count("\n", counted, start)
            counted = start
            if text[start] != "{":
                self.other_lines += 1
                end = _end_of(_OTHER_LINE, text, start)
                continue
            try:
                value, end = decode(text, start)
                self.has_more = value.get("has_more", self.has_more)
                yield from ((line, record) for record in self._within(value, {}))
            except (ValueError, RecursionError) as error:
                is_one_line = text.startswith(('{"', "{'"), start)
                where = line if is_one_line else getattr(error, "lineno", line)
                raise InputError(
                    f"line {where}: is not {self._noun}, or is cut short. Give whole JSON objects."
                ) from None

    def is_request(self, record: Record) -> bool:
        """Tell whether a record has a prompt's length."""
        return not self._prompts.isdisjoint(map(field_key, record))

    def _within(self, value: dict[str, Any], around: Record) -> Iterator[Record]:
        record = _flattened(value, "", {})
        if around and self._times.isdisjoint(map(field_key, record)):
            record |= around
        lists = [record[name] for name in sorted(self._lists.intersection(record))]
        inner = [
            item for each in lists if type(each) is list for item in each if type(item) is dict
        ]
        # A request or a span may have lists of its own. A list of requests may have totals by it.
        if (
            not inner
            or "spanID" in record
            or (self.is_request(record) and not self.is_request(_flattened(inner[0], "", {})))
        ):
            yield record
            return
        times = {name: each for name, each in record.items() if field_key(name) in self._times}
        for item in inner:
            yield from self._within(item, times)


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start


def _flattened(value: dict[str, Any], prefix: str, record: Record) -> Record:
    """Add an object's values to `record`, and return that."""
    for name, item in value.items():
        if type(item) is list and item and type(item[0]) is dict:
            if name in _PAIRED:
                item = dict(map(_pair, item))
            elif name == "references":  # Jaeger's first one is the parent
                item = item[0]
        if type(item) is dict:
            _flattened(item, f"{prefix}{name}.", record)
        elif item is not None:
            record[prefix + name] = item
    return record


def _pair(item: object) -> tuple[str, object]:
    """Return an attribute's key and value. OTLP wraps the value, as in {"intValue": "5"}."""
    if not isinstance(item, dict):
        return "", None
    value = item.get("value")
    return str(item.get("key")), next(iter(value.values()), None) if type(value) is dict else value
