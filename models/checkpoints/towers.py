"""Counts the parts of `data/towers.toml`. Its formulas are shipped; configs supply only numbers."""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from ...data import FOLDER
from ..base.errors import InputError
from ..files import read_toml
from .config import whole_number

_COUNTED = ("id2label", "deepstack_visual_indexes")  # lists that stand for their length
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}


@cache
def _parts() -> dict[str, dict[str, Any]]:
    written = read_toml(FOLDER / "towers.toml")
    return {name: part for key, part in written.items() for name in (key, *part.get("also", ()))}


def part_parameters(name: str, values: Mapping[str, Any], text: int = 0) -> int | None:
    """None for a part that is not described."""
    if (part := _parts().get(name)) is None:
        return None
    known = (
        {"text": text}
        | part.get("defaults", {})
        | {k: v for k, v in values.items() if v is not None}
    )

    def evaluate(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](evaluate(node.left), evaluate(node.right))
        if not isinstance(node, ast.Name):
            return int(ast.literal_eval(node))
        value = known.get(node.id)
        if isinstance(value, bool):
            return int(value)
        if isinstance(value, list | dict) and node.id in _COUNTED:
            return len(value)
        if not value:
            raise InputError(f"{node.id} of the {name} part is missing or 0. Add it.")
        return whole_number(node.id, value)

    return evaluate(ast.parse(f"({part['parameters']})", mode="eval").body)
