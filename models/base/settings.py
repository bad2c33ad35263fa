"""Options, each declared once, as a field of the description that it sets.

    class CacheConfig(OptionGroup):
        title = "KV cache"
        block_tokens: int | None = ranged(None, tokens, "N", 1, 2**14, "Tokens in a KV block.")

That field gives `--block-tokens` and its help, the Python keyword `block_tokens=`, the key of a
scenario file and the column of a measurement table. Groups nest, but users see one flat set of
names. The command that takes the whole group gets the option, as `simulate` does here, and
`also=("plan",)` gives it to others. After adding or removing an option, run `make generate`. If an
engine has a flag for it, `planners/engines/__init__.py` says where that goes.
"""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, dataclass_transform

from .dtypes import DTYPE_ALIASES
from .errors import InputError, check_choice, check_range, flag

Parser = Callable[[str, object], object]
"""Turns what a user gave into a value in base units. It takes the option's name, for messages."""


class Several(dict[str, object]):
    """What a parser returns for a name that stands for the values of several options."""


def unparsed(key: str, given: object) -> object:
    """Leave a value for the code that uses it to read."""
    return given


def text(key: str, given: object) -> str:
    """Parse a name, keeping its spelling."""
    if isinstance(given, str | os.PathLike) and (found := os.fspath(given)):
        return str(found)
    raise InputError(f"{flag(key)} is {given!r}. Give a name, in quotes if it is in a file.")


def path(key: str, given: object) -> str:
    """Parse a name that may be a file's, so that Python types the option as `StrPath`."""
    return text(key, given)


def word(key: str, given: object) -> str:
    """Parse one of roofcast's own words, in any case or usual spelling: "BFloat16" is "bf16"."""
    found = text(key, given).lower().replace("-", "_")
    return DTYPE_ALIASES.get(found, found)


def policy(key: str, given: object) -> object:
    """Parse the name of a built-in policy, or pass on the user's own function."""
    return given if callable(given) else word(key, given)


def switch(key: str, given: object) -> bool:
    """Parse true or false."""
    if isinstance(given, bool):
        return given
    raise InputError(f"{key} is {given!r}. Give true or false.")


class Option(NamedTuple):
    """The declaration of one option. Its name is that of the field or parameter that holds it."""

    metavar: str | None  # stands for the value in --help; None for a switch
    help: str  # empty for an option that only files and Python can give
    parse: Parser = unparsed
    limits: tuple[float, float] | None = None  # in base units, both included
    choices: Collection[str] | None = None
    also: tuple[str, ...] = ()  # the commands that take this option, but not its whole group
    is_repeated: bool = False  # the command line takes it any number of times
    # These two are filled in from the group and the field that declare the option.
    panel: str = "More options"
    field_type: object = None

    def check(self, key: str, value: Any) -> None:
        """Refuse a parsed value that is out of range, or none of the choices."""
        if self.limits:
            check_range(key, value, *self.limits)
        elif self.choices and not callable(value):
            check_choice(key, value, self.choices)


Options = Mapping[str, Option]
"""Declarations by their flat names."""


def _declare(default: object, option: Option) -> Any:
    return field(default=default, metadata={"option": option})


def ranged(
    default: float | None,
    parse: Parser,
    metavar: str,
    low: float,
    high: float,
    help: str,
    also: tuple[str, ...] = (),
) -> Any:
    """Declare a number from `low` to `high`, in base units."""
    return _declare(default, Option(metavar, help, parse, (low, high), also=also))


def chosen(
    default: str | None,
    choices: Collection[str],
    help: str,
    parse: Parser = word,
    also: tuple[str, ...] = (),
) -> Any:
    """Declare a choice among names."""
    return _declare(default, Option("NAME", help, parse, choices=choices, also=also))


def freeform(
    default: object,
    parse: Parser,
    metavar: str | None,
    help: str,
    also: tuple[str, ...] = (),
    is_repeated: bool = False,
) -> Any:
    """Declare a value that its parser, or the code that uses it, has to check."""
    return _declare(default, Option(metavar, help, parse, also=also, is_repeated=is_repeated))


def toggle(default: bool | None, help: str, also: tuple[str, ...] = ()) -> Any:
    """Declare a switch, which the command line spells --name and --no-name."""
    return freeform(default, switch, None, help, also)


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True)
class OptionGroup:
    """A description whose fields are options or further groups. It checks its own options.

    Each subclass is a frozen dataclass, with no decorator of its own.
    """

    title: ClassVar[str] = "More options"  # of its panel in --help
    _own_options: ClassVar[dict[str, Option]]
    _inner_groups: ClassVar[dict[str, type["OptionGroup"]]]  # by the names of their fields
    _all_options: ClassVar[Options]  # its own, and those of the inner groups
    _defaults: ClassVar[dict[str, object]]  # of every field

    def __init_subclass__(cls) -> None:
        cls._own_options = {}
        cls._inner_groups = {}
        cls._defaults = {each.name: each.default for each in fields(dataclass(frozen=True)(cls))}
        for each in fields(cls):
            if option := each.metadata.get("option"):
                cls._own_options[each.name] = option._replace(panel=cls.title, field_type=each.type)
            elif isinstance(each.type, type) and issubclass(each.type, OptionGroup):
                cls._inner_groups[each.name] = each.type
        cls._all_options = cls._own_options | declared_options(*cls._inner_groups.values())

    def __post_init__(self) -> None:
        for key, option in self._own_options.items():
            option.check(key, getattr(self, key))
        self.check()

    def check(self) -> None:
        """Override this to refuse what the declarations cannot, such as a pair of options."""

    def option_values(self) -> dict[str, Any]:
        """Return the value of every option, at any depth, by flat name."""
        values = {key: getattr(self, key) for key in self._own_options}
        for name in self._inner_groups:
            values |= getattr(self, name).option_values()
        return values

    def given(self) -> dict[str, Any]:
        """Return the values that differ from their defaults, at any depth, by flat name."""
        found: dict[str, Any] = {}
        for name, default in self._defaults.items():
            if (value := getattr(self, name)) is default:
                continue
            if isinstance(value, OptionGroup):
                found |= value.given()
            elif value != default:
                found[name] = value
        return found

    def exclude(self, *keys: str) -> None:
        """Refuse any two of these options together."""
        given = self._given_among(keys)
        if len(given) > 1:
            raise InputError(f"{flag(given[0])} and {flag(given[1])} do not go together. Drop one.")

    def require(self, needed: tuple[str, ...], *keys: str) -> None:
        """Refuse any of `keys` without one of `needed`, since it would silently do nothing."""
        if not self._given_among(needed) and (stray := self._given_among(keys)):
            raise InputError(
                f"{flag(stray[0])} does nothing without {' or '.join(map(flag, needed))}. "
                "Add that, or drop it."
            )

    def _replaced(self, changes: Mapping[str, Any]) -> Self:
        """Do what `dataclasses.replace` does, but check only the options that change.

        A search makes thousands of copies.
        """
        if unknown := changes.keys() - self._defaults.keys():
            raise TypeError(f"{type(self).__name__} has no option {min(unknown)!r}.")
        for key, option in self._own_options.items():
            if key in changes:
                option.check(key, changes[key])
        copy = object.__new__(type(self))
        vars(copy).update({name: vars(self)[name] for name in self._defaults}, **changes)
        copy.check()
        return copy

    def _given_among(self, keys: tuple[str, ...]) -> list[str]:
        # A dataclass keeps each default as an attribute of the class.
        return [key for key in keys if getattr(self, key) != getattr(type(self), key)]


G = TypeVar("G", bound=OptionGroup)


def declared_options(*groups: type[OptionGroup]) -> dict[str, Option]:
    """Return the options of these groups, and of the groups inside them."""
    return {key: option for group in groups for key, option in group._all_options.items()}


def options_for(command: str, *groups: type[OptionGroup]) -> dict[str, Option]:
    """Return those options of these groups that name `command` in their `also`."""
    return {key: each for key, each in declared_options(*groups).items() if command in each.also}


def parse(given: Mapping[str, object], options: Options) -> dict[str, Any]:
    """Return the given values in base units. None is dropped, and an undeclared key is kept."""
    values: dict[str, Any] = {}
    for key, value in given.items():
        if value is None:
            continue
        parsed = options[key].parse(key, value) if key in options else value
        if isinstance(parsed, Several):  # an option that is given outright wins
            values = parsed | values
        else:
            values[key] = parsed
    return values


def build(group: type[G], values: Mapping[str, Any]) -> G:
    """Make a description from parsed values by flat name. Those of other groups are ignored."""
    own = {}
    for each in fields(group):
        inner = group._inner_groups.get(each.name)
        if each.name in values:
            own[each.name] = values[each.name]
        elif inner and (each.default is MISSING or inner._all_options.keys() & values):
            own[each.name] = build(inner, values)
    return group(**own)


def with_options(description: G, **values: Any) -> G:
    """Return a copy with these parsed values, by flat name, in whichever groups declare them."""
    for name, inner in description._inner_groups.items():
        if keys := inner._all_options.keys() & values:
            changes = {key: values.pop(key) for key in keys}
            values[name] = with_options(values.get(name, getattr(description, name)), **changes)
    return description._replaced(values)
