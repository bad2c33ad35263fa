"""`roofcast predict`."""

import sys
import warnings
from typing import Annotated

import typer

from .. import options as o
from ..output import call, show


def predict(
    kind: Annotated[
        str, typer.Argument(metavar="KIND", help="kernels, serving, training or memory")
    ],
    cases: Annotated[str, typer.Argument(metavar="CASES", help="A CSV table, one case a row.")],
    calibration: o.Calibration = None,
    as_json: o.Json = False,
) -> None:
    """Many cases at once, as CSV with 90% intervals."""
    options = dict(locals())
    with warnings.catch_warnings(record=True) as notes:
        answers = call("predict", options)
    from ...reports.formatting import csv_text, printable

    for note in notes:
        print(printable(f"roofcast: {note.message}"), file=sys.stderr)
    show(answers, lambda rows: csv_text(list(rows[0]), rows), as_json)
    if errors := [row["error"] for row in answers if row["error"]]:
        summary = f"{len(errors):,} of {len(answers):,} rows failed. The first is {errors[0]}"
        print(printable(f"roofcast: {cases}: {summary}"), file=sys.stderr)
    if len(errors) == len(answers):
        raise typer.Exit(2)
