"""Arithmetic on named figures, as a study states its metric. Nothing in it is ever executed."""

import ast
import math
import operator
from collections.abc import Callable, Iterator

from .errors import InputError
from .units import GIB, MIB

_UNITS = {"GiB": GIB, "MiB": MIB, "GB": 1e9, "MB": 1e6}
_OPERATORS: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_FUNCTIONS: dict[str, Callable[..., float]] = {"min": min, "max": max, "log": math.log}
_LONGEST = 500


def _name(node: ast.expr) -> str | None:
    """`a.b` and `a["b"]` are the same name."""
    match node:
        case ast.Name(id=word):
            return word
        case ast.Attribute(value=owner, attr=part) if whole := _name(owner):
            return f"{whole}.{part}"
        case ast.Subscript(value=owner, slice=ast.Constant(value=key)) if whole := _name(owner):
            return f"{whole}.{key!s}"
    return None


class Formula:
    def __init__(self, text: str) -> None:
        self.text = text
        try:
            if len(text) > _LONGEST:
                raise SyntaxError
            self._tree = ast.parse(text.strip(), mode="eval").body
            self.names = list(dict.fromkeys(self._names(self._tree)))
        except (SyntaxError, ValueError, RecursionError):
            raise InputError(
                f"{text[:60]!r} is not a formula. Use the result's keys, numbers, + - * /, "
                f"{', '.join([*_FUNCTIONS, *_UNITS])}, in up to {_LONGEST} characters."
            ) from None

    def _names(self, node: ast.expr) -> Iterator[str]:
        match node:
            case ast.Constant(value=int() | float()):
                return
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                parts = [left, right]
            case ast.Call(func=ast.Name(id=word), args=parts, keywords=[]) if word in _FUNCTIONS:
                pass
            case _ if name := _name(node):
                parts = []
                yield from {name} - _UNITS.keys()
            case _:
                raise SyntaxError
        for part in parts:
            yield from self._names(part)

    def value(self, figure: Callable[[str], float]) -> float:
        try:
            if math.isfinite(found := self._value(self._tree, figure)):
                return found
        except InputError:
            raise
        except (ArithmeticError, TypeError, ValueError):
            pass
        raise InputError(f"{self.text!r} has no value here. Check what it divides by.")

    def _value(self, node: ast.expr, figure: Callable[[str], float]) -> float:
        match node:
            case ast.Constant(value=int() | float() as number):
                return float(number)
            case ast.BinOp(left=left, op=op, right=right):
                return _OPERATORS[type(op)](self._value(left, figure), self._value(right, figure))
            case ast.Call(func=ast.Name(id=word), args=parts):
                return _FUNCTIONS[word](*(self._value(part, figure) for part in parts))
        name = _name(node) or ""
        return _UNITS.get(name) or figure(name)
