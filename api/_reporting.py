"""The files that the functions write: their checks, and the `report` that several share."""

import inspect
import os
import shlex
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from roofcast.models.base.errors import InputError, flag
from roofcast.models.files import about_to_write, path_text, read_text, write_text
from roofcast.models.records.results import Result
from roofcast.models.scenarios.examples import scenario_path

P = ParamSpec("P")
R = TypeVar("R", bound=Result)
T = TypeVar("T")
_OUTPUTS = ("report", "save", "out", "export", "plot", "per_request", "over_time", "timeline")


def writing(function: Callable[P, T]) -> Callable[P, T]:
    """Refuses, before any work, an output that cannot be written or that is also an input."""

    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        paths = (path_text(options[key]) for key in _OUTPUTS if options.get(key) is not None)
        with about_to_write(paths):
            return function(*arguments, **options)

    return call


def reporting(function: Callable[P, R]) -> Callable[P, R]:
    """Writes the page that `report` names, once the function has answered."""
    parameters = inspect.signature(function).parameters
    first = next(iter(parameters))

    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        path: Any = options.pop("report", None)
        if path is None:
            return function(*arguments, **options)
        if not os.fspath(path).lower().endswith((".html", ".htm")):
            raise InputError(f"--report {path} is a web page. End its name in .html.")
        result = function(*arguments, **options)
        from roofcast.reports.pages import page

        subject: Any = arguments[0] if arguments else options.pop(first)
        words = ["roofcast", function.__name__, os.fspath(subject)]
        for key, value in options.items():
            if value is not None and not (key in parameters and value is parameters[key].default):
                words += _words(key, value)
        scenario = None if first == "file" else scenario_path(os.fspath(subject))
        write_text(path, page(result, shlex.join(words), read_text(scenario) if scenario else None))
        return result

    return writing(call)


def _words(key: str, value: Any) -> Iterator[str]:
    """A function has no spelling on the command line, so its name stands for it."""
    if isinstance(value, bool):
        yield flag(key if value else f"no_{key}")
    elif key in ("gpu", "tp", "available") and isinstance(value, list | tuple | Mapping):
        for each in value:
            yield from _words(key, f"{each}={value[each]}" if isinstance(value, Mapping) else each)
    else:
        own = value if isinstance(value, list | tuple) else [value]
        yield from (flag(key), ",".join(str(getattr(each, "__name__", each)) for each in own))
