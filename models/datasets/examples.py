"""Reads the length of each example of a training data set, in tokens."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from ..base.errors import InputError, error_context
from ..base.ops import Floats
from ..base.shipped import shipped_toml
from ..base.units import MOST_TOKENS
from ..files import StrPath, path_text, read_text
from ..files.csv_tables import NoHeaderError, Table, column_key
from ..traffic.readers.json_records import JsonRecords, is_json

BYTES_PER_TOKEN = 4  # of UTF-8 text, as is usual for English with today's tokenizers
_MESSAGE_TOKENS = 4  # that a chat template adds to a message, for its role and its two ends
_BARE_NUMBERS = re.compile(r"\s*(\[\s*\d|\d+(\.\d*)?\s*$)", re.MULTILINE)  # a list, or a column
_PARTS = ("whole", "prompt", "completion", "chosen", "rejected")
_SUM_LABELS = ("total", "grand total", "sum")  # of a row that a spreadsheet adds
_BINARY_SUFFIXES = (".parquet", ".arrow", ".npy", ".bin", ".pt", ".pkl")

_Record = Mapping[str, object]


class Examples(NamedTuple):
    """The tokens of each example. A pair counts as its longer sequence, and has the other too."""

    tokens: Floats
    shorter_tokens: Floats
    prompt_tokens: Floats  # of a prompt alone; an example that names none is all prompt
    is_estimated: bool  # whether any length comes from the size of a text
    has_pairs: bool


@cache
def _names() -> dict[str, dict[str, list[str]]]:
    """Return the names of the fields that hold counts and texts, for each part of an example."""
    table = shipped_toml("datasets.toml")
    counts = {}
    for part in _PARTS:
        own = table["counts"][part]
        built = [f"{a}_{b}" for b in table["counts"]["endings"] for a in own.get("stems", ())]
        counts[part] = own.get("names", built)
    return {"counts": counts, "texts": table["texts"]}


@lru_cache(maxsize=256)
def _fields(keys: tuple[str, ...], kind: str) -> dict[str, list[str]]:
    """Return the keys that hold each part, in order of preference. Absent parts are left out."""
    spelled = {column_key(key): key for key in keys}
    found = {
        part: [spelled[key] for key in map(column_key, names) if key in spelled]
        for part, names in _names()[kind].items()
    }
    return {part: own for part, own in found.items() if own}


def _count(name: str, value: object) -> float:
    size = len(value) if isinstance(value, list) else value
    if isinstance(size, str) and size.strip().isdecimal():
        size = float(size)
    if isinstance(size, bool) or not isinstance(size, int | float) or not 0 <= size <= MOST_TOKENS:
        raise InputError(
            f"{name} is {str(value)[:40]!r}, which is no number of tokens from 0 to "
            f"{MOST_TOKENS:,}. Mend it."
        )
    return size


def _text_tokens(value: object) -> float:
    """Estimate the tokens of a string, or of messages with their content in any form."""
    if isinstance(value, list):
        return sum(_text_tokens(item) + _MESSAGE_TOKENS * isinstance(item, dict) for item in value)
    if isinstance(value, dict):
        return sum(_text_tokens(item) for key, item in value.items() if key not in ("role", "from"))
    return 0 if value is None else len(str(value).encode(errors="replace")) / BYTES_PER_TOKEN


def _parts(record: _Record) -> tuple[dict[str, float], bool]:
    """Return the tokens of each part that a record has, and whether they are estimates."""
    keys = tuple(record)
    counts = _fields(keys, "counts")
    counted = {part: _count(own[0], record[own[0]]) for part, own in counts.items()}
    texts = {part: own for part, own in _fields(keys, "texts").items() if part not in counts}
    if "whole" in counts or len(counts) > 1 or not texts:
        return counted, False
    parts = {
        part: sum(_text_tokens(record[key]) for key in (own if part == "prompt" else own[:1]))
        for part, own in texts.items()
    }
    chosen = record[texts["chosen"][0]] if "chosen" in texts else None
    if isinstance(chosen, list) and len(chosen) > 1:  # a whole dialogue, its prompt included
        parts["prompt"] = 0
    return parts | counted, True


def _sequences(parts: Mapping[str, float]) -> tuple[float, float, float]:
    """Return the tokens of an example's longer sequence, of its shorter one, and of its prompt."""
    prompt = parts.get("prompt", parts.get("whole", 0))
    if "chosen" in parts and "rejected" in parts:
        shorter, longer = sorted((parts["chosen"], parts["rejected"]))
        return prompt + longer, prompt + shorter, prompt
    tokens = parts.get("whole", prompt + parts.get("completion", parts.get("chosen", 0)))
    return tokens, tokens, prompt


def _json_records(text: str) -> Iterator[tuple[int, _Record]]:
    """Yield each record with its line. One object may list all the lengths, under `lengths`."""
    names = [name for kind in _names().values() for own in kind.values() for name in own]
    records = JsonRecords(text, list(map(column_key, names)), (), "an example")
    for line, record in records:
        if isinstance(lengths := record.get("lengths"), list) and len(record) == 1:
            yield from ((line, {"length": each}) for each in lengths)
        else:
            yield line, record


def _table_records(path: StrPath, text: str, lines_above: int = 0) -> Iterator[tuple[int, _Record]]:
    counts, texts = ([name for own in kind.values() for name in own] for kind in _names().values())
    table = Table(path, counts + texts, text, lines_above)
    counted, worded = ([name for name in names if table.has(name)] for names in (counts, texts))
    for row in table:
        if row.cells[0].strip().lower() in _SUM_LABELS and not worded:
            continue
        record: dict[str, object] = {name: row.text(name) for name in worded}
        for name in counted:
            cell = row.text(name) or ""
            with error_context(row.location):  # a list of ids has its commas inside brackets
                record[name] = cell.count(",") + 1 if cell.startswith("[") else row.count(name)
        yield row.line, {name: value for name, value in record.items() if value is not None}


def _records(path: StrPath) -> Iterator[tuple[int, _Record]]:
    text = read_text(path)
    if is_json(text):
        with error_context(path_text(path)):
            yield from _json_records(text)
    elif _BARE_NUMBERS.match(text):
        yield from _table_records(path, _as_column(text), lines_above=-1)
    else:
        try:
            yield from _table_records(path, text)
        except NoHeaderError:
            raise _no_lengths(path_text(path)) from None


def _as_column(text: str) -> str:
    """Put a header over a JSON list of numbers, or over one number a line."""
    return "length\n" + (re.sub(r"[\s\[\],]+", "\n", text) if "[" in text else text)


def _no_lengths(location: str) -> InputError:
    return InputError(
        f"{location}: has neither a count of tokens nor a text. Give each example a field such as "
        "length, input_ids, text, messages, prompt and completion, or chosen and rejected."
    )


def read_examples(path: StrPath) -> Examples:
    """Read JSON Lines, JSON or CSV with lengths, token ids or texts, or a bare list of lengths."""
    name = path_text(path)
    if name.lower().endswith(_BINARY_SUFFIXES):
        raise InputError(
            f"{name}: is a binary data set, which is not read. Save it as JSON Lines, as with "
            "`dataset.to_json(...)`, or save only its lengths."
        )
    sequences = []
    is_estimated = has_pairs = False
    for line, record in _records(path):
        with error_context(f"{name}, line {line}"):
            parts, from_text = _parts(record)
        if not parts:
            raise _no_lengths(f"{name}, line {line}")
        if parts.keys() == {"completion"}:
            raise InputError(f"{name}, line {line}: has a completion and no prompt. Give both.")
        is_estimated |= from_text
        has_pairs |= "rejected" in parts
        sequences.append(tuple(map(math.ceil, _sequences(parts))))
    table = np.array([each for each in sequences if each[0]], dtype=float)
    if not table.size:
        raise InputError(f"{name}: holds no examples. Give a data set, or its lengths.")
    tokens, shorter_tokens, prompt_tokens = table.T
    return Examples(tokens, shorter_tokens, prompt_tokens, is_estimated, has_pairs)
