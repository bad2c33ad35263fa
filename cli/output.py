"""Calling a public function, printing its answer, and choosing the exit status."""

import json
import sys
import warnings
from collections.abc import Callable, Mapping
from operator import methodcaller
from typing import Any

import typer

from ..models.base.errors import DoesNotFitError, InputError
from ..reports.formatting import csv_text, printable

# When a command's answer is a no, which exits with 1.
_IS_NO: dict[str, Callable[[Any], object]] = {
    "plan": lambda plan: not (plan.options or plan.mix or plan.curve),
    "allocate": lambda allocation: allocation.shortfalls,
    "train": lambda plan: not plan.options,
    "memory": lambda memory: memory.fits is False,
    "estimate": lambda estimate: not estimate.fits,
    "graph": lambda graph: not graph.fits,
    "sweep": lambda sweep: sweep.failed == len(sweep.rows),
    "profile": lambda profile: getattr(profile, "exit_status", 0),  # that of a sampled command
}


def complain(message: object) -> None:
    """Print one line to stderr."""
    print(printable(f"roofcast: {message}"), file=sys.stderr)


def answer(
    command: str, function: Callable[..., Any], options: Mapping[str, Any], as_json: bool
) -> None:
    """Call a command's function, and print its result as text or as JSON."""
    try:
        # These return bare rows, so they have only Python's warnings for their notes.
        with warnings.catch_warnings(record=command in ("predict", "gpus")) as notes:
            result = function(**options)
    except DoesNotFitError as error:
        if as_json:
            print(json.dumps({"fits": False, "error": str(error)}))
        raise
    for note in notes or ():
        complain(note.message)
    if as_json:
        _print(json.dumps(result, indent=1, allow_nan=False, default=methodcaller("to_dict")))
    else:
        _print(printable(_text(command, result, options)))
    if command == "predict":
        _count_failures(result, options["cases"])
    if command in _IS_NO and _IS_NO[command](result):
        raise typer.Exit(1)


def _text(command: str, result: Any, options: Mapping[str, Any]) -> str:
    """A result prints itself. The cases are the commands that return lists."""
    match command:
        case "gpus" | "models" | "examples":
            from ..reports.catalogues import examples_text, gpus_text, models_text

            texts = {"gpus": gpus_text, "models": models_text, "examples": examples_text}
            return texts[command](result)
        case "study":
            from ..reports.text.studies import findings_text

            return findings_text(result, exported=options["export"])
        case "predict":
            return csv_text(list(result[0]), result)
    return str(result)


def _print(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"The answer cannot be printed ({error.strerror}). Make room.") from None


def _count_failures(rows: list[dict[str, object]], table: str) -> None:
    """Say how many of `predict`'s rows failed. If all did, the input is bad."""
    if errors := [row["error"] for row in rows if row["error"]]:
        complain(f"{table}: {len(errors):,} of {len(rows):,} rows failed. The first is {errors[0]}")
    if len(errors) == len(rows):
        raise typer.Exit(2)
