"""`roofcast refit`."""

from typing import Annotated

import typer

from .. import options as o
from ..output import call, show


def refit(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A folder of measurement tables.")],
    out: Annotated[str, o.general("FILE", "Where to write the calibration.")],
    without: Annotated[
        list[str] | None, o.general("TABLE.COLUMN=A,B", "Rows to leave out; repeat it.")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Fit every constant afresh, from measurements."""
    answer = call("refit", locals())
    from ...reports.text.fitting import refit_text

    show(answer, refit_text, as_json)
