"""`roofcast bound`."""

from typing import Annotated

import typer

from .. import options as o
from ..output import call, show


def bound(
    operators: Annotated[str, typer.Argument(metavar="FILE", help="A table of kernels.")],
    gpu: o.Gpu,
    measured: Annotated[str | None, o.general("TIME", "What the whole took, like 3ms.")] = None,
    baseline: Annotated[str | None, o.general("TIME", "What it took before.")] = None,
    threshold: Annotated[str | None, o.general("X", "Count the speed-ups above this: 1.")] = None,
    calibration: o.Calibration = None,
    as_json: o.Json = False,
) -> None:
    """The speed of light of a list of operators, and how near measured times come."""
    answer = call("bound", locals())
    from ...reports.text.profiling import bound_text

    show(answer, bound_text, as_json)
