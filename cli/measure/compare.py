"""`roofcast compare`."""

from typing import Annotated

import typer

from .. import options as o
from ..output import call, show


def compare(
    scenario: Annotated[str, typer.Argument(metavar="SCENARIO.toml", help="The deployment.")],
    result: Annotated[
        str, typer.Argument(metavar="RESULT", help="A benchmark's result, or a log.")
    ],
    replicas: Annotated[str | None, o.design("N", "How many served the run.")] = None,
    trace_columns: o.TraceColumns = None,
    calibration: o.Calibration = None,
    as_json: o.Json = False,
) -> None:
    """A real run beside its prediction."""
    answer = call("compare", locals())
    from ...reports.text.profiling import comparison_text

    show(answer, comparison_text, as_json)
