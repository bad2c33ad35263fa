"""Arithmetic on named values, such as a study's metric. The text is parsed and never executed."""

import ast
import math
import operator
from collections.abc import Callable

from .errors import InputError
from .units import GIB, MIB

Lookup = Callable[[str], float]
"""Gives the value of a name in a formula."""

_UNITS = {"GiB": GIB, "MiB": MIB, "GB": 1e9, "MB": 1e6}
_OPERATORS: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: math.pow,  # unlike **, it gives neither complex numbers nor huge integers
}
_FUNCTIONS: dict[str, Callable[..., float]] = {"min": min, "max": max, "log": math.log}
_MOST_CHARACTERS = 500


class Formula:
    """An expression in Python's syntax. `names` lists the values that it needs."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.names: list[str] = []
        try:
            if len(text) > _MOST_CHARACTERS:
                raise SyntaxError
            self._evaluate = self._compile(ast.parse(text.strip(), mode="eval").body)
        except (SyntaxError, ValueError, RecursionError):
            raise InputError(
                f"{text[:60]!r} is not a formula. Use the result's keys, numbers, + - * / // **, "
                f"{', '.join([*_FUNCTIONS, *_UNITS])}, in up to {_MOST_CHARACTERS} characters."
            ) from None

    def value(self, lookup: Lookup) -> float:
        """Evaluate the formula. A result that is not a finite number is an `InputError`."""
        try:
            if math.isfinite(result := self._evaluate(lookup)):
                return result
        except InputError:
            raise
        except (ArithmeticError, TypeError, ValueError):
            pass
        raise InputError(f"{self.text!r} has no value here. Check what it divides by.")

    def _compile(self, node: ast.expr) -> Callable[[Lookup], float]:
        """Turn a node into a function of the lookup, and note the names that it uses."""
        match node:
            case ast.Constant(value=int() | float() as number):
                return lambda _: float(number)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                function = _OPERATORS[type(op)]
                operands = [left, right]
            case ast.Call(func=ast.Name(id=word), args=operands, keywords=[]) if word in _FUNCTIONS:
                function = _FUNCTIONS[word]
            case _:
                name = _dotted_name(node)
                if name not in (*_UNITS, *self.names):
                    self.names.append(name)
                return lambda lookup: _UNITS.get(name) or lookup(name)
        parts = list(map(self._compile, operands))
        return lambda lookup: function(*(part(lookup) for part in parts))


def _dotted_name(node: ast.expr) -> str:
    """Return `a.b` for both `a.b` and `a["b"]`. Any other kind of node is a syntax error."""
    match node:
        case ast.Name(id=word):
            return word
        case ast.Attribute(value=owner, attr=part):
            return f"{_dotted_name(owner)}.{part}"
        case ast.Subscript(value=owner, slice=ast.Constant(value=key)):
            return f"{_dotted_name(owner)}.{key!s}"
    raise SyntaxError
