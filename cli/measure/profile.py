"""`roofcast profile`."""

from typing import Annotated

import typer

from .. import options as o
from ..output import call, show


def profile(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="To run and sample.")
    ] = None,
    out: Annotated[str | None, o.general("FILE", "The kernels table to write, or resume.")] = None,
    device: Annotated[str | None, o.general("NAME", "cuda, cuda:N, mps or cpu.")] = None,
    budget: Annotated[str | None, o.general("TIME", "When to stop: 5min.")] = None,
    interval: Annotated[
        str | None, o.general("TIME", "Between a command's samples: 100ms.")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Time kernels on this machine, or sample its GPUs while a command runs."""
    answer = call("profile", locals())
    from ...reports.text.profiling import profile_text, samples_text

    if command:
        show(answer, samples_text, as_json, is_yes=not answer.exit_status)
    else:
        show(answer, profile_text, as_json)
