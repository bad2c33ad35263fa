"""`roofcast inspect`."""

from typing import Annotated

import typer

from .. import options as o
from ..output import call, show


def inspect(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A trace, a log or a result.")],
    gpu: Annotated[
        str | None, o.general("NAME", "The GPU that made the trace, if unnamed.")
    ] = None,
    top: Annotated[
        str | None, o.general("N", "How many kernels and operators to list: 10.")
    ] = None,
    columns: Annotated[
        str | None, o.general("A,B", "Those of an nvidia-smi log with no header.")
    ] = None,
    plot: Annotated[str | None, o.general("FILE", "Write a trace's roofline, as an image.")] = None,
    calibration: o.Calibration = None,
    report: o.Report = None,
    as_json: o.Json = False,
) -> None:
    """What a profiler's trace, a GPU log or a benchmark's result shows."""
    answer = call("inspect", locals())
    from ...reports.text.inspection import inspection_text

    show(answer, inspection_text, as_json)
