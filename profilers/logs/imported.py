"""What an importer returns: rows of a measurement table, as docs/files.md describes them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

Cells = dict[str, Any]
"""One row by column name, with None for a condition that the file leaves out."""


class Imported(NamedTuple):
    """The measurements in one file."""

    table: str  # the kind of table that the rows belong to, such as kernels or serving
    rows: list[Cells]
    notes: list[str]  # what was left out or assumed, for the user
    lines: Sequence[int] = ()  # where each row's run starts in the file, if the reader tells


def checked(table: str, rows: list[Cells], notes: list[str]) -> Imported:
    """Wrap a log's rows. Raise ValueError for a value that no intact log would hold."""
    for cell in (cell for row in rows for cell in row.values()):
        if not isinstance(cell, str | None) and not 0 <= cell < 1e20:
            raise ValueError(cell)
    return Imported(table, rows, list(dict.fromkeys(notes)))
