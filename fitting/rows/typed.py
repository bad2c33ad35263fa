"""Reads a table's row into a frozen dataclass whose fields are named after its columns."""

from collections.abc import Callable
from dataclasses import MISSING, fields
from typing import TYPE_CHECKING, TypeVar, get_args

from ...models.base.errors import InputError, check_positive
from ...models.files.csv_tables import Row
from ...models.llm.architecture import Architecture

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T", bound="DataclassInstance")
ModelLoader = Callable[[str], Architecture]  # finds the model that a `model` cell names
_READERS: dict[object, Callable[[Row, str], object]] = {
    str: Row.text,
    int: Row.count,
    float: Row.number,
}


def read_row(kind: type[T], row: Row) -> T:
    """Reads each field by its type. An empty cell gives the field's default, if it has one."""
    cells = {}
    for field in fields(kind):
        cell_type, *_ = get_args(field.type) or [field.type]  # `int | None` is read as `int`
        if (value := _READERS[cell_type](row, field.name)) is not None:
            cells[field.name] = value
        elif field.default is MISSING:
            raise InputError(f"{field.name} is empty. Fill it in.")
    return kind(**cells)


def positive_number(row: Row, column: str) -> float | None:
    """Reads a cell, such as a measured figure, that must be above 0 unless it is empty."""
    value = row.number(column)
    check_positive(column, value)
    return value
