"""Finds the records of a data set's file, be it JSON, a table or bare numbers."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ..base.errors import InputError, error_context
from ..files import StrPath, path_text, read_text
from ..files.csv_tables import NoHeaderError, Row, Table, column_key, separator_of
from ..traffic.readers.json_records import JsonRecords, is_json
from .fields import Record, frequency_names, guessed_length, known_names

_NUMBER = r"\d+(\.\d*)?(e\+?\d+)?"
# A list, a column, or the file's only line.
_BARE_NUMBERS = re.compile(rf"\s*(\[\s*\d|{_NUMBER}[ \t\r]*(\n|\Z)|\d+([, ]+\d+)+\s*\Z)")
_ID_LISTS = re.compile(r"\s*(\[\s*\[\s*\d|\[[\d\s,]*\]\s*\[)")
_ID_LIST = re.compile(r"\[[\d\s,]*\]")
_SUM_ROW = re.compile(r"(?im)^\W*(total|grand total|sum) *(\W|$)")  # which a spreadsheet adds
_PLAIN_DIGITS = 7  # A count with no more is never too large.


class Found(NamedTuple):
    """A record, and where it is."""

    line: int
    record: Record
    examples: int = 1  # that it stands for
    guess: str | None = None  # the field with an unknown name that became its `length`


def records_of(path: StrPath) -> Iterator[Found]:
    """Yield the records of a file. A list of token ids may have become its length."""
    text = read_text(path)
    if is_json(text):
        with error_context(path_text(path)):
            yield from _json_records(text)
    elif _ID_LISTS.match(text):
        for line, ids in enumerate(_ID_LIST.finditer(text), 1):
            yield Found(line, {"length": _count_ids(ids[0])})
    elif _BARE_NUMBERS.match(text):
        is_list = "[" in text or "\n" not in text.strip()
        column = re.sub(r"[\s\[\],]+", "\n", text) if is_list else text
        yield from _table_records(
            Table(path, ["length"], f"length\n{column}", lines_above=-1), None, False
        )
    else:
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # A text may be a whole book.
        yield from _table_records(*_table(path, text), has_sum=bool(_SUM_ROW.search(text, 1)))


def no_lengths(location: str) -> InputError:
    """Return the error for a file or a record in which nothing tells a length."""
    return InputError(
        f"{location}: has neither a count of tokens nor a text. Give each example a field such as "
        "length, input_ids, text, messages, prompt and completion, or chosen and rejected."
    )


def _json_records(text: str) -> Iterator[Found]:
    """One object may list all the lengths, under `lengths`."""
    keys = list(map(column_key, known_names("counts") + known_names("texts")))
    for line, record in JsonRecords(text, keys, (), "an example"):
        if isinstance(lengths := record.get("lengths"), list) and len(record) == 1:
            yield from (Found(line, {"length": each}) for each in lengths)
        elif (guess := guessed_length(tuple(record))) and isinstance(record[guess], int):
            yield Found(line, {"length": record[guess]}, guess=guess)
        else:
            yield Found(line, record)


def _table(path: StrPath, text: str) -> tuple[Table, str | None]:
    """Return the table, and its column of lengths if that has an unknown name."""
    try:
        return Table(path, known_names("counts") + known_names("texts"), text), None
    except NoHeaderError:
        header = text.lstrip().partition("\n")[0].strip()
        columns = next(csv.reader([header], delimiter=separator_of(header)), [])
        if not (guess := guessed_length(tuple(columns))):
            raise no_lengths(path_text(path)) from None
    table = Table(path, [guess], text)
    table.select({name: name for name in frequency_names() if table.has(name)} | {"length": guess})
    return table, guess


def _table_records(table: Table, guess: str | None, has_sum: bool) -> Iterator[Found]:
    counted, worded, frequencies = (
        [name for name in names if table.has(name)]
        for names in (known_names("counts"), known_names("texts"), frequency_names())
    )
    is_histogram = not worded and table.index("length") not in map(table.index, frequencies[:1])
    frequency = frequencies[0] if frequencies and is_histogram else None
    if not (worded or frequency or has_sum) and (rows := _plain_rows(table, counted)):
        for cells, examples in rows.items():
            yield Found(table.first_line, dict(zip(counted, cells, strict=True)), examples, guess)
        return
    if worded:  # Part of an example may be under a name that is not known.
        taken = set(map(table.index, counted + worded))
        worded += [name for index, name in enumerate(table.columns) if index not in taken]
    for row in table:
        if not worded and _SUM_ROW.fullmatch(row.cells[0]):
            continue
        record: dict[str, object] = {name: row.text(name) for name in worded}
        with error_context(row.location):
            record |= {name: _cell_count(row, name) for name in counted}
            examples = max(row.count(frequency) or 0, 0) if frequency else 1
        given = {name: value for name, value in record.items() if value is not None}
        yield Found(row.line, given, examples, guess)


def _plain_rows(table: Table, columns: list[str]) -> Counter[tuple[str, ...]] | None:
    """Count the equal rows of a table that has only digits there, which is quick for millions."""
    rows = Counter(zip(*table.whole_columns(*columns) or [], strict=True))
    is_plain = all(cell.isdecimal() and len(cell) <= _PLAIN_DIGITS for row in rows for cell in row)
    return rows if is_plain else None


def _cell_count(row: Row, column: str) -> int | None:
    cell = row.text(column) or ""
    return _count_ids(cell) if cell.startswith("[") else row.count(column)


def _count_ids(text: str) -> int:
    """Count the items of a list as Python or NumPy prints it."""
    if "..." in text:
        raise InputError("has a list that was shortened with '...'. Save its length instead.")
    return text.count(",") + 1 if "," in text else len(text.strip("[]").split())
