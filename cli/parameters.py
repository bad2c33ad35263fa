"""A public function's declared options as Typer's parameters, and its docstring as help."""

import inspect
import re
from collections import Counter
from collections.abc import Callable
from inspect import Parameter
from typing import Any

import typer
from typer.core import TyperCommand

from .._command import COMMAND_OPTIONS
from ..models.base.errors import InputError, flag
from ..models.base.settings import Option

_JSON = typer.Option(False, "--json", metavar="", help="Print one JSON document.")


class TextCommand(TyperCommand):
    """A command that hands its values on as they were typed, for its function to read.

    It refuses a second --gpu or --tp where only one counts. Whoever repeats those expects a
    comparison, as in `plan`. Of any other option the last value counts, so that a suggested change
    can be added to the end of a command.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, extra, order = self.make_parser(ctx).parse_args(list(args))
        for option, times in Counter[Any](order).items():
            if times > 1 and option.name in ("gpu", "tp") and not option.multiple:
                raise InputError(
                    f"{option.opts[0]} is given {times} times, but `roofcast {self.name}` takes "
                    "one value for it. Keep one, or run the command once for each."
                )
        given = {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in values.items()
            if isinstance(value, str | bool | list | tuple) and value != ()
        }
        is_missing = any(each.required and each.name not in given for each in self.params)
        if extra or is_missing or "help" in given:
            return super().parse_args(ctx, args)
        # Typer would load pydantic to check that text is text, which takes a fifth of the start-up.
        ctx.params = given
        return []


def command_help(function: Callable[..., object]) -> str:
    """Return the docstring up to its notes for Python, with its lines left to the terminal."""
    text = re.split(r"\n\n(?:In Python|Options:)", function.__doc__ or "")[0]
    return re.sub(r"(?<!\n)\n(?!\n)", " ", text)


def command_parameters(function: Callable[..., object]) -> list[Parameter]:
    """Return the parameters from which Typer makes the function's command line."""
    in_python = inspect.signature(function).parameters
    parameters = [
        _parameter(in_python[name], option)
        for name, option in COMMAND_OPTIONS[function.__name__].items()
        if option.help
    ]
    as_json = Parameter("as_json", Parameter.KEYWORD_ONLY, default=_JSON, annotation=bool)
    return [*parameters, as_json]


def _parameter(in_python: Parameter, option: Option) -> Parameter:
    """Values stay text, or None if they are not given: the function reads their units."""
    default = ... if in_python.default is Parameter.empty else None
    if in_python.kind is Parameter.POSITIONAL_OR_KEYWORD:
        declaration = typer.Argument(default, metavar=option.metavar, help=option.help)
    else:
        # Typer adds a --no-name to any other switch than one that it is given the name of.
        names = [flag(in_python.name)] if in_python.default is False else []
        declaration = typer.Option(
            default,
            *names,
            metavar=option.metavar or "",
            help=option.help,
            rich_help_panel=option.panel,
            show_default=False,
        )
    kind = list[str] if option.is_repeated else str if option.metavar else bool
    return in_python.replace(kind=Parameter.KEYWORD_ONLY, default=declaration, annotation=kind)
