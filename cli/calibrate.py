"""`roofcast calibrate`."""

from typing import Annotated

import typer

from . import options as o
from .output import call, show


def calibrate(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="Measurement tables.")],
    out: Annotated[str, o.general("FILE", "Where to write the calibration.")],
    calibration: o.Calibration = None,
    as_json: o.Json = False,
) -> None:
    """Fit to your own measurements; three rows are enough."""
    answer = call("calibrate", locals())
    from ..reports.fitting import calibrated_text

    show(answer, calibrated_text, as_json)
