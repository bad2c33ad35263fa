"""Finds and opens measurement tables, and leaves out the rows that a fit may not see."""

import difflib
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ..base.errors import InputError, nearest
from ..files import StrPath
from ..files.csv_tables import Row, Table, column_key
from ..hardware.devices import is_device_file
from ..scenarios.paths import folder_of

SERVING_TABLES = ("serving", "designs", "field")  # all hold serving runs, and are fitted together
# Each table of a measurement folder, with the columns that its header must have.
TABLES = {
    "kernels": ("gpu", "op", "dtype"),
    **dict.fromkeys(SERVING_TABLES, ("model", "gpu")),
    "memory": ("model", "gpu", "seq_len"),
    "training": ("model", "gpu", "seq_len"),
    "vllm-startup": ("model", "gpu", "activations_gib"),
}
# The measured figures by which a table's kind is recognised.
_FIGURES = {
    "kernels": ("time_us",),
    "serving": ("tpot_ms", "ttft_ms", "e2e_s", "output_tokens_per_s", "power_w"),
    "training": ("step_s", "tokens_per_s_per_gpu"),
    "memory": ("peak_allocated_gib", "peak_reserved_gib", "peak_device_gib"),
}
# No constant is fitted on these tables, but `--without` may name them.
_UNFITTED = ("vision",)


def read_cases(path: StrPath, kind: str) -> list[Row]:
    """Returns the rows of a table of this kind, with the paths of device files resolved."""
    table = Table(path, TABLES[kind])
    table.require(*TABLES[kind])
    if not (rows := list(table)):
        raise InputError(f"{path}: has no rows under its header. Add at least one.")
    # A device file is looked for beside the table first, and then from the working folder.
    names = filter(is_device_file, {row.text("gpu") or "" for row in rows})
    beside = {name: folder_of(path) / name for name in names}
    found = {name: str(file) for name, file in beside.items() if os.path.isfile(file)}
    if found:
        return [replace(row, cells=[found.get(c.strip(), c) for c in row.cells]) for row in rows]
    return rows


def read_measured_tables(paths: Iterable[StrPath]) -> dict[str, list[Row]]:
    """Returns the rows of these files by kind of table, which their measured columns tell."""
    tables: dict[str, list[Row]] = {}
    for path in paths:
        table = Table(path, ("gpu", "input_tokens"))
        kinds = [
            kind
            for kind, names in _FIGURES.items()
            if any(table.has(f"measured_{n}") for n in names)
        ]
        if not kinds:
            usual = ", ".join(f"measured_{names[0]}" for names in _FIGURES.values())
            raise InputError(f"{path}: has no measured figure. Add a column such as {usual}.")
        tables.setdefault(kinds[0], []).extend(read_cases(path, kinds[0]))
    return tables


def misspelt_columns(rows: Iterable[Row]) -> list[str]:
    """Warns of columns whose names are nearly known ones.

    Call it after the rows have been read, since a known column is one that a reader asked for.
    """
    figures = [f"measured_{name}" for names in _FIGURES.values() for name in names]
    notes = []
    for table in dict.fromkeys(row.table for row in rows):
        known = {column_key(name): name for name in (*figures, *table.asked_for())}
        missing = [key for key, name in known.items() if not table.has(name)]
        for name in table.columns:
            key = column_key(name)[:60]
            # All figures start alike, so theirs must be closer.
            cutoff = 0.92 if key.startswith("measured") else 0.85
            if key not in known and (near := difflib.get_close_matches(key, missing, 1, cutoff)):
                notes.append(
                    f"{table.path}: the column {name[:60]} is not read. "
                    f"Rename it {known[near[0]]}, if it is that."
                )
    return notes


def read_folder(folder: StrPath, without: Iterable[str] = ()) -> dict[str, list[Row]]:
    """Returns each table's rows, less those that a `TABLE.COLUMN=A,B` of `without` names."""
    if not Path(folder).is_dir():
        raise InputError(f"{folder}: no such folder. Name one that holds measurement tables.")
    tables: dict[str, list[Row]] = {}
    for kind in TABLES:
        paths = [Path(folder, kind + ending) for ending in (".csv", ".csv.gz")]
        tables[kind] = [row for p in filter(Path.exists, paths) for row in read_cases(p, kind)]
    for path in sorted(Path(folder).glob("layers*.csv*")):  # These hold further kinds of kernel.
        tables["kernels"] += read_cases(path, "kernels")
    if not any(tables.values()):
        names = ", ".join(f"{kind}.csv" for kind in TABLES)
        raise InputError(f"{folder}: holds no measurements. Put one of {names} there.")
    rules = [rule for text in without if (rule := _rule(text, tables))]
    for kind, column, values in rules:
        tables[kind] = [row for row in tables[kind] if (row.text(column) or "") not in values]
    return tables


def _rule(text: str, tables: dict[str, list[Row]]) -> tuple[str, str, set[str]] | None:
    """Parses one `--without` into its table, column and values. An absent table gives None.

    A rule that matches no row is refused: it is a typing slip, and would flatter a held-out score.
    """
    target, equals, listed = text.partition("=")
    kind, _, column = target.partition(".")
    if not (equals and column) or kind not in (*TABLES, *_UNFITTED):
        raise InputError(
            f"--without {text!r} is not understood. Write TABLE.COLUMN=A,B, like "
            f"serving.gpu=h100-sxm, where TABLE is one of {', '.join(TABLES)}."
        )
    if not (rows := tables.get(kind)):
        return None
    if not any(table.has(column) for table in {row.table for row in rows}):
        near = nearest(column, rows[0].table.columns)
        raise InputError(f"--without {text!r}: {kind} has no such column. The nearest are {near}.")
    values = {value.strip() for value in listed.split(",")}
    present = {row.text(column) or "" for row in rows}
    if values.isdisjoint(present):
        near = nearest(min(values), present)
        raise InputError(f"--without {text!r} matches no row. The nearest values are {near}.")
    return kind, column, values
