"""Plain text for a terminal. Nothing here is markup, so users' names stay as they are.

A piece of text remembers what it was made of, so that `markup.py` can set it as HTML.
"""

import csv
import io
import textwrap
from collections.abc import Iterable, Mapping, Sequence

from ..models.records.results import Record

WIDTH = 100


class Table(str):
    """Columns are aligned right, but for those in `left`."""

    header: list[str]
    rows: list[list[str]]
    left: Sequence[int]


class Paragraph(str):
    unwrapped: str


class Block(str):
    """A command, settings or a table, set off from the text around it."""

    inner: str


class Parts(str):
    parts: list[str]


def table(
    header: Sequence[str], rows: Iterable[Sequence[object]], left: Sequence[int] = (0,)
) -> str:
    cells = [list(map(str, row)) for row in (header, *rows) if row]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligns = ["<" if index in left else ">" for index in range(len(widths))]
    padded = ("  ".join(map("{:{}{}}".format, row, aligns, widths)) for row in cells)
    made = Table("\n".join(line.rstrip() for line in padded))
    made.header, made.rows, made.left = list(header), cells[bool(header) :], left
    return made


def paragraph(text: str) -> str:
    made = Paragraph(textwrap.fill(text, WIDTH, break_long_words=False, break_on_hyphens=False))
    made.unwrapped = text
    return made


def indented(text: str) -> str:
    made = Block(textwrap.indent(text, "  "))
    made.inner = text
    return made


def lines(*parts: str | None, between: str = "\n") -> str:
    made = Parts(between.join(kept := list(filter(None, parts))))
    made.parts = kept
    return made


def sections(*parts: str | None) -> str:
    return lines(*parts, between="\n\n")


def printable(text: str) -> str:
    """Control characters in a name would reach the terminal as commands."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def warnings(messages: Iterable[str]) -> str:
    return lines(*(paragraph(f"Warning: {message}") for message in messages))


def footer(record: Record) -> str:
    parts = {
        "roofcast": record.version,
        "calibration": record.calibration,
        record.engine: record.engine_version,
        "prices": record.price_date,
        "seed": record.seed,
    }
    return ", ".join(f"{label} {value}" for label, value in parts.items() if value is not None)


def csv_text(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(_inert, columns))
    writer.writerows([_inert(row[column]) for column in columns] for row in rows)
    return buffer.getvalue().removesuffix("\n")


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(cell, str):
        return cell
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not cell[1:].isdecimal()
    return "'" * is_formula + printable(cell)
