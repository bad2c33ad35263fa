"""CSV tables as people and spreadsheets save them."""

import csv
import itertools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..base.errors import InputError, nearest
from . import StrPath, lines_of, read_text

_TITLE_LINES = 30  # how far down a header is looked for
_LARGEST = 1e20  # above any time since 1970 in nanoseconds
_SEPARATORS = ",;\t|"
_EMPTY = {"", "na", "n/a", "nan", "null", "none", "-"}
_UNITS = ("s", "ms", "us", "w", "mhz", "gib", "tokens")
_DECIMAL_COMMA = re.compile(r"(?:^|;) ?-?\d+,\d+ ?(?:;|$)", re.MULTILINE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,.])\d{3}(?:\1\d{3})*(?:(?!\1)[,.]\d+)?")


class NoHeaderError(InputError):
    """No line names any of the expected columns."""


def column_key(name: str) -> str:
    """`Context Tokens`, `context_tokens` and `ContextTokens` are one column."""
    return re.sub(r"[\W_]", "", name.lower())


def column_words(name: str) -> str:
    """The words of a column's name in lower case, such as `open ai calls` for `OpenAICalls`."""
    spaced = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name)
    return spaced.lower().strip()


@dataclass(frozen=True, slots=True)
class Row:
    """Cells are looked up by column name. An empty or absent cell gives None."""

    line: int
    cells: Sequence[str]
    table: "Table"

    def text(self, column: str) -> str | None:
        index = self.table.index(column)
        if index is None or index >= len(self.cells):
            return None
        return self.cells[index].strip() or None

    def number(self, column: str, whole: bool = False) -> float | None:
        text = self.text(column)
        if text is None or text.lower() in _EMPTY:
            return None
        if not text[-1].isdigit():  # a cell may repeat its column's unit: 41.5 ms under ttft_ms
            unit = column.rpartition("_")[2]
            if unit in _UNITS and "_per_" not in column:
                text = re.sub(rf"(?<=\d)\s*{unit}$", "", text, flags=re.IGNORECASE)
        try:
            if self.table.has_decimal_commas and _GROUPED.fullmatch(text) and "," not in text:
                text = text.replace(".", "")
            value = parse_number(text, self.table.separator, whole)
        except ValueError as error:
            raise InputError(f"{column} is {text[:40]!r}, {error}") from None
        return value

    def count(self, column: str) -> int | None:
        value = self.number(column, whole=True)
        return None if value is None else int(value)


def parse_number(text: str, separator: str = ",", whole: bool = False) -> float:
    """A cell's value. Raises ValueError with the end of a sentence about the cell."""
    if not text.isdecimal():
        text = _plain(re.sub(r"[\s'$]", "", unicodedata.normalize("NFKC", text)), separator, whole)
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError("which is not a number. Mend that cell.")
    if abs(value) > _LARGEST:
        raise ValueError(f"which is over {_LARGEST:g}. Check its unit.")
    if whole and not value.is_integer():
        raise ValueError("which is not a whole number. Mend that cell.")
    return value


def _plain(text: str, separator: str, whole: bool) -> str:
    """Without thousands marks, and with a decimal point."""
    grouped = _GROUPED.fullmatch(text)
    if grouped:
        mark = grouped[1]
        if sum(map(text.count, ",.")) > 1:
            return text.replace(mark, "").replace(",", ".")
        # One mark before three digits: 1,234. Semicolons come with decimal commas.
        decimal_mark = "," if separator == ";" else "."
        if whole and mark != decimal_mark:
            return text.replace(mark, "")
        if not whole and mark == "," and separator != ";":
            raise ValueError("whose comma may be a decimal or a thousands mark. Leave it out.")
    return text.replace(",", ".")


class Table:
    """The rows under the first line that names one of the `expected` columns."""

    def __init__(
        self,
        path: StrPath,
        expected: Collection[str],
        text: str | None = None,
        lines_above: int = 0,
    ) -> None:
        """`text` stands in for the file's, of which it leaves out `lines_above`."""
        self.path, self._lines_above = path, lines_above
        self._text = read_text(path) if text is None else text
        self._header_line, self.separator, self.columns = self._find_header(expected)
        keys = [column_key(name) for name in self.columns]
        if twice := next((key for key, n in Counter(keys).items() if key and n > 1), None):
            raise InputError(f"{path}: has two columns named {twice}. Remove one.")
        self._by_key = {key: index for index, key in enumerate(keys)}
        self._by_name: dict[str, int | None] = {}
        self.has_decimal_commas = self.separator == ";" and bool(_DECIMAL_COMMA.search(self._text))

    def _find_header(self, expected: Collection[str]) -> tuple[int, str, list[str]]:
        wanted = set(map(column_key, expected))
        lines = self._text[:100_000].split("\n")[:_TITLE_LINES]
        readings = [
            (number, separator, next(csv.reader([line], delimiter=separator), []))
            for number, line in enumerate(lines, 1)
            for separator in _SEPARATORS
        ]
        best = max(readings, key=lambda r: len(wanted.intersection(map(column_key, r[2]))))
        if wanted.isdisjoint(map(column_key, best[2])):
            names = ", ".join(itertools.islice(expected, 6))
            raise NoHeaderError(f"{self.path}: has no header row. Add one that names {names}.")
        return best

    def renamed(self, own_names: Mapping[str, str]) -> "Table":
        """From now on it has only these columns, each under its key."""
        for name in own_names.values():
            if self.index(name) is None:
                raise InputError(
                    f"{self.path}: has no column {name[:60]!r}. "
                    f"The nearest are {nearest(name, self.columns)}."
                )
        self._by_key = {
            column_key(key): self._by_key[column_key(name)] for key, name in own_names.items()
        }
        self._by_name = {}
        return self

    def index(self, column: str) -> int | None:
        if column not in self._by_name:
            self._by_name[column] = self._by_key.get(column_key(column))
        return self._by_name[column]

    def asked_for(self) -> list[str]:
        """The columns looked up so far, whether or not the table has them."""
        return list(self._by_name)

    def require(self, *columns: str) -> None:
        if missing := [name for name in columns if self.index(name) is None]:
            raise InputError(f"{self.path}: has no column {', '.join(missing)}. Add it.")

    def __iter__(self) -> Iterator[Row]:
        body = itertools.islice(lines_of(self._text), self._header_line, None)
        reader = csv.reader(body, delimiter=self.separator, skipinitialspace=True, strict=True)
        width, above = len(self.columns), self._lines_above + self._header_line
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
