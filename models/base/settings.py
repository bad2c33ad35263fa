"""Fields that declare an option once: its parser, its limits and its help.

The command line, the API and scenario files all take these fields under their flat names.
"""

import inspect
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import Field, dataclass, field, fields, is_dataclass
from functools import cache
from typing import Any, NamedTuple, TypeVar

from .dtypes import DTYPE_ALIASES
from .errors import InputError, check_choice, check_range, flag

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Parser = Callable[[str, object], object]


def text(key: str, given: object) -> str:
    if isinstance(given, str | os.PathLike) and (found := os.fspath(given)):
        return str(found)
    raise InputError(f"{flag(key)} is {given!r}. Give a name, in quotes if it is in a file.")


def word(key: str, given: object) -> str:
    found = text(key, given).lower().replace("-", "_")
    return DTYPE_ALIASES.get(found, found)


def policy(key: str, given: object) -> object:
    """A built-in one's name, or from Python a function."""
    return given if callable(given) else word(key, given)


def switch(key: str, given: object) -> bool:
    if isinstance(given, bool):
        return given
    raise InputError(f"{key} is {given!r}. Give true or false.")


class Option(NamedTuple):
    parse: Parser
    metavar: str | None  # None for a switch
    help: str  # empty for what only files and Python can give
    limits: tuple[float, float] | None = None
    choices: Collection[str] | None = None


Annotate = Callable[[type, Option], object]  # a parameter's annotation, or None to leave it out


def ranged(default: Any, parse: Parser, metavar: str, low: float, high: float, help: str) -> Any:
    return field(default=default, metadata={"setting": Option(parse, metavar, help, (low, high))})


def chosen(default: Any, choices: Collection[str], help: str, parse: Parser = word) -> Any:
    setting = Option(parse, "NAME", help, choices=choices)
    return field(default=default, metadata={"setting": setting})


def freeform(default: Any, parse: Parser, metavar: str | None, help: str) -> Any:
    return field(default=default, metadata={"setting": Option(parse, metavar, help)})


@dataclass(frozen=True)
class OptionGroup:
    """Settings of one mechanism. With their defaults it is off."""

    def __post_init__(self) -> None:
        for key, setting in declared_options(type(self)).items():
            value = getattr(self, key)
            if setting.limits:
                check_range(key, value, *setting.limits)
            elif setting.choices and not callable(value):
                check_choice(key, value, setting.choices)

    def given(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        values = ((each, getattr(self, each.name)) for each in fields(self))
        return {each.name: value for each, value in values if value != each.default}

    def exclude(self, *keys: str) -> None:
        first, *others = [key for key in keys if key in self.given()] or [""]
        if others:
            raise InputError(f"{flag(first)} and {flag(others[0])} do not go together. Drop one.")

    def require(self, needed: tuple[str, ...], *keys: str) -> None:
        """Refuses any of `keys` without one of `needed`, since it would silently do nothing."""
        given = self.given()
        if given.keys().isdisjoint(needed) and (stray := [key for key in keys if key in given]):
            raise InputError(
                f"{flag(stray[0])} does nothing without {' or '.join(map(flag, needed))}. "
                "Add that, or drop it."
            )


_fields: Callable[[type], tuple[Field[Any], ...]] = cache(fields)


def _settings(kind: type) -> dict[str, Option]:
    """Those of a description, and of the descriptions inside it."""
    found: dict[str, Option] = {}
    for each in _fields(kind):
        if "setting" in each.metadata:
            found[each.name] = each.metadata["setting"]
        elif is_dataclass(each.default):
            found |= declared_options(type(each.default))
    return found


declared_options: Callable[[type], dict[str, Option]] = cache(_settings)


def groups(description: object) -> Iterator[tuple[str, OptionGroup]]:
    """The groups at any depth inside a description, by name."""
    for each in _fields(type(description)):
        if isinstance(value := getattr(description, each.name), OptionGroup):
            yield each.name, value
        elif is_dataclass(value):
            yield from groups(value)


def build(kind: type[T], values: Mapping[str, Any]) -> T:
    """The description that these parsed options have fields for."""
    own = {}
    for each in _fields(kind):
        if each.name in values:
            own[each.name] = values[each.name]
        elif (
            is_dataclass(each.default)
            and declared_options(inner := type(each.default)).keys() & values
        ):
            own[each.name] = build(inner, values)
    return kind(**own)


def taking(
    *kinds: type, annotate: Annotate = lambda *_: Any, only: Collection[str] | None = None
) -> Callable[[F], F]:
    """Shows a function's `**design` as the settings of these groups, in help and in completion."""

    def sign(function: F) -> F:
        signature = inspect.signature(function)
        own = [
            parameter for parameter in signature.parameters.values() if parameter.name != "design"
        ]
        own += [
            inspect.Parameter(
                key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
            )
            for kind in kinds
            for key, setting in declared_options(kind).items()
            if (only is None or key in only) and (annotation := annotate(kind, setting))
        ]
        function.__signature__ = signature.replace(parameters=own)  # type: ignore[attr-defined]
        function.__annotations__ |= {parameter.name: parameter.annotation for parameter in own}
        return function

    return sign
