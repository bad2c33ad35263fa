"""CSV tables as people and spreadsheets save them, and the numbers in their cells.

The `csv` module tells the separator and splits the cells. What is added here is that a table is
known by the names of its columns, so that it may stand under a title and have them in any order.
"""

import csv
import io
import itertools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import TYPE_CHECKING

from ..base.errors import InputError, nearest
from .paths import StrPath
from .reading import lines_of, read_text

if TYPE_CHECKING:
    import _csv

_ROWS_AT_ONCE = 500  # few enough to be freed before the garbage collector looks at them
_MOST_TITLE_LINES = 30  # how far down a header is looked for
_LARGEST_NUMBER = 1e20  # above any time since 1970 in nanoseconds
_SEPARATORS = "\t;|,"  # in order of preference, since a column's name may well hold a comma
_EMPTY_CELLS = {"", "na", "n/a", "nan", "null", "none", "-"}
_UNITS = ("s", "ms", "us", "w", "mhz", "gib", "tokens")
_DECIMAL_COMMA = re.compile(r"(?:^|;) ?-?\d+,\d+ ?(?:;|$)", re.MULTILINE)
# A number that may be in groups of thousands, such as 1,234 or 1.234.567,8. Group 1 is the mark.
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,.])\d{3}(?:\1\d{3})*(?:(?!\1)[,.]\d+)?")


class NoHeaderError(InputError):
    """No line names any of the expected columns."""


def column_key(name: str) -> str:
    """Reduce a name, so that `Context Tokens`, `context_tokens` and `ContextTokens` are equal."""
    return re.sub(r"[\W_]", "", name.lower())


def column_words(name: str) -> str:
    """Split a name into words in lower case, such as `open ai calls` for `OpenAICalls`."""
    spaced = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name)
    return spaced.lower().strip()


def separator_of(header: str) -> str:
    """Return the character between the cells of a table's first line."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    try:
        return sniffer.sniff(header, _SEPARATORS).delimiter
    except csv.Error:  # the table has one column
        return ","


def parse_number(name: str, text: str, separator: str, has_thousands: bool = False) -> float:
    """Read a cell of a table with this separator. `name` stands for the cell in a message.

    A single mark before three digits, as in 1,234, groups thousands only if `has_thousands`. The
    thousands mark is a point in a table with semicolons, and otherwise a comma.
    """

    def refusal(reason: str) -> InputError:
        return InputError(f"{name} is {text[:40]!r}, {reason}")

    plain = re.sub(r"[\s'$]", "", unicodedata.normalize("NFKC", text))
    if grouped := _GROUPED.fullmatch(plain):
        mark = grouped[1]
        may_group = mark == ("." if separator == ";" else ",")
        if sum(map(plain.count, ",.")) > 1 or (may_group and has_thousands):
            plain = plain.replace(mark, "")
        elif may_group and mark == ",":
            raise refusal("whose comma may be a decimal or a thousands mark. Leave it out.")
    try:
        value = float(plain.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise refusal("which is not a number. Mend that cell.")
    if abs(value) > _LARGEST_NUMBER:
        raise refusal(f"which is over {_LARGEST_NUMBER:g}. Check its unit.")
    return value


@dataclass(frozen=True, slots=True)
class Row:
    """One row, whose cells are read by column name. An empty or absent cell gives None."""

    line: int  # in the file, counted from 1
    cells: Sequence[str]
    table: "Table"

    @property
    def location(self) -> str:
        """The file and the line, for the start of a message."""
        return f"{self.table.path}, line {self.line}"

    def text(self, column: str) -> str | None:
        """Return a cell without the space around it."""
        index = self.table.index(column)
        if index is None or index >= len(self.cells):
            return None
        return self.cells[index].strip() or None

    def number(self, column: str, whole: bool = False) -> float | None:
        """Return a cell as a number. It may repeat its column's unit, as `41.5 ms` in `ttft_ms`."""
        text = self.text(column)
        if text is None or text.lower() in _EMPTY_CELLS:
            return None
        if text.isdecimal() and len(text) < 20:  # most cells of a large trace are of this kind
            return float(text)
        unit = column.rpartition("_")[2]
        if unit in _UNITS and "_per_" not in column:
            text = re.sub(rf"(?<=\d)\s*{unit}$", "", text, flags=re.IGNORECASE)
        table = self.table
        heading = table.heading(column)
        value = parse_number(heading, text, table.separator, whole or table.has_decimal_commas)
        if whole and not value.is_integer():
            raise InputError(f"{heading} is {text!r}, which is not a whole number. Mend that cell.")
        return value

    def count(self, column: str) -> int | None:
        """Return a cell as a whole number."""
        value = self.number(column, whole=True)
        return None if value is None else int(value)


class Table:
    """The rows under the line that names the most of the `expected` columns.

    `text` is read in place of the file, if it is given. `lines_above` is then added to its line
    numbers, so that messages point into the file.
    """

    def __init__(
        self,
        path: StrPath,
        expected: Collection[str],
        text: str | None = None,
        lines_above: int = 0,
    ) -> None:
        self.path = path
        self._text = read_text(path) if text is None else text
        self._lines_above = lines_above
        self._header_line, header = self._find_header(expected)
        self.separator = separator_of(header)
        self.columns = next(csv.reader([header], delimiter=self.separator, skipinitialspace=True))
        keys = list(map(column_key, self.columns))
        if twice := next((key for key, n in Counter(keys).items() if key and n > 1), None):
            raise InputError(f"{path}: has two columns named {twice}. Remove one.")
        self._index_by_key = {key: index for index, key in enumerate(keys)}
        self._index_by_name: dict[str, int | None] = {}  # of each name that has been looked up
        self.has_decimal_commas = self.separator == ";" and bool(_DECIMAL_COMMA.search(self._text))

    def _find_header(self, expected: Collection[str]) -> tuple[int, str]:
        """Return the header's line number and its text."""
        wanted = set(map(column_key, expected))

        def matches(line: str) -> int:
            return len(wanted.intersection(map(column_key, re.split(f"[{_SEPARATORS}]", line))))

        lines = self._text[:100_000].split("\n")[:_MOST_TITLE_LINES]
        header = max(lines, key=matches)
        if not matches(header):
            names = ", ".join(itertools.islice(expected, 6))
            raise NoHeaderError(f"{self.path}: has no header row. Add one that names {names}.")
        return lines.index(header) + 1, header

    def index(self, column: str) -> int | None:
        """Return a column's place in a row, or None if the table lacks it."""
        if column not in self._index_by_name:
            self._index_by_name[column] = self._index_by_key.get(column_key(column))
        return self._index_by_name[column]

    def has(self, column: str) -> bool:
        """Tell whether the table has this column, in any spelling."""
        return self.index(column) is not None

    def heading(self, column: str) -> str:
        """Return a column's name as the file spells it."""
        index = self.index(column)
        return column if index is None else self.columns[index].strip()

    def asked_for(self) -> list[str]:
        """List the columns that have been looked up so far, whether or not the table has them."""
        return list(self._index_by_name)

    def require(self, *columns: str) -> None:
        """Refuse a table that lacks any of these columns."""
        if missing := [name for name in columns if not self.has(name)]:
            raise InputError(f"{self.path}: has no column {', '.join(missing)}. Add it.")

    def select(self, headings: Mapping[str, str]) -> None:
        """From now on, look up only these columns. Each key is a new name for its value's."""
        for heading in headings.values():
            if not self.has(heading):
                raise InputError(
                    f"{self.path}: has no column {heading[:60]!r}. "
                    f"The nearest are {nearest(heading, self.columns)}."
                )
        self._index_by_key = {
            column_key(name): self._index_by_key[column_key(heading)]
            for name, heading in headings.items()
        }
        self._index_by_name = {}

    def __iter__(self) -> Iterator[Row]:
        """Yield the rows, less empty ones, repeated headers and the end of a Markdown fence."""
        reader = self._reader()
        width = len(self.columns)
        above = self.first_line - 1
        try:
            for cells in reader:
                if not any(map(str.strip, cells)) or cells in (self.columns, ["```"]):
                    continue
                if any(map(str.strip, cells[width:])):
                    raise csv.Error(f"{len(cells)} cells under {width} columns")
                yield Row(above + reader.line_num, cells, self)
        except csv.Error as error:
            line = above + reader.line_num
            raise InputError(f"{self.path}, line {line}: {error}. Check its quotes.") from None

    @property
    def first_line(self) -> int:
        """The number of the line under the header."""
        return self._lines_above + self._header_line + 1

    def whole_columns(self, *columns: str) -> list[list[str]] | None:
        """Return the cells of these columns as written, which is far quicker than reading rows.

        It gives None unless every line under the header is one row, with a cell for every column.
        """
        reader = self._reader()
        getters = [itemgetter(self.index(column)) for column in columns]
        cells: list[list[str]] = [[] for _ in columns]
        try:
            while rows := list(itertools.islice(reader, _ROWS_AT_ONCE)):
                if set(map(len, rows)) != {len(self.columns)}:
                    return None
                for own, getter in zip(cells, getters, strict=True):
                    own += map(getter, rows)
        except csv.Error:
            return None
        return cells if reader.line_num == len(cells[0]) else None

    def _reader(self) -> "_csv.Reader":
        body = itertools.islice(lines_of(self._text), self._header_line, None)
        return csv.reader(body, delimiter=self.separator, skipinitialspace=True, strict=True)


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    """Write rows of cells as CSV text. None becomes an empty cell."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()
