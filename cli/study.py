"""`roofcast study`."""

from functools import partial
from typing import Annotated

import typer

from . import options as o
from .output import call, show


def study(
    id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="A study's id, or its exported file.")
    ] = None,
    list: Annotated[bool, typer.Option("--list", help="List the studies.")] = False,
    all: Annotated[bool, typer.Option("--all", help="Run every one.")] = False,
    model: Annotated[str | None, o.general("MODEL", "Run the idea on this model.")] = None,
    gpu: Annotated[str | None, o.general("GPU", "Run the idea on this GPU.")] = None,
    export: Annotated[str | None, o.general("FILE", "Write its scenario, to edit.")] = None,
    calibration: o.Calibration = None,
    as_json: o.Json = False,
) -> None:
    """A published system, predicted beside its published figure, or on your own setup."""
    answer = call("study", locals())
    from ..reports.text.studies import findings_text

    show(answer, partial(findings_text, exported=export), as_json)
