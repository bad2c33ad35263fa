"""Calling the API and printing its answer."""

import json
from collections.abc import Callable
from operator import methodcaller
from typing import Any, TypeVar

import typer

import roofcast

from ..models.base.errors import DoesNotFitError, InputError

T = TypeVar("T")


def call(name: str, options: dict[str, Any]) -> Any:
    """The API twin of a command, given only the options that the user set."""
    options |= options.pop("design", {})
    given = {key: value for key, value in options.items() if value is not None}
    as_json = given.pop("as_json")
    try:
        return getattr(roofcast, name)(**given)
    except DoesNotFitError as error:
        if as_json:
            print(json.dumps({"fits": False, "error": str(error)}))
        raise


def show(answer: T, text: Callable[[T], str], as_json: bool, is_yes: bool = True) -> None:
    from ..reports.formatting import printable

    if as_json:
        shown = json.dumps(answer, indent=1, allow_nan=False, default=methodcaller("to_dict"))
    else:
        shown = printable(text(answer))
    try:
        print(shown, flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"The answer cannot be printed ({error.strerror}). Make room.") from None
    if not is_yes:
        raise typer.Exit(1)
