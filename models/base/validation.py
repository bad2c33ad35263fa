"""Checks of a user's document: its keys, and its values against a description's types."""

from collections.abc import Collection, Iterable
from typing import TypeVar

from .errors import InputError, nearest

T = TypeVar("T")


def check_keys(keys: Iterable[str], known: Collection[str]) -> None:
    """Refuse a key that is not known, and suggest the nearest ones."""
    for key in keys:
        if key not in known:
            raise InputError(f"{key!r} is not a known key. The nearest are {nearest(key, known)}.")


def validate(kind: type[T], values: object) -> T:
    """Make a `kind` from plain values, or raise an InputError that names the first bad key."""
    import pydantic  # slow to load, and most commands read no such document

    try:
        return pydantic.TypeAdapter(kind).validate_python(values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        if isinstance(cause := first.get("ctx", {}).get("error"), InputError):
            raise cause from None
        key = ".".join(map(str, first["loc"]))
        if first["type"] == "missing":
            raise InputError(f"{key} is missing. Add it.") from None
        raise InputError(f"{key} is {str(first['input'])[:40]!r}. {first['msg']}.") from None
