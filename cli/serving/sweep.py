"""`roofcast sweep`."""

from typing import Annotated

from .. import options as o
from ..output import call, show


def sweep(
    scenario: o.Scenario,
    vary: Annotated[
        list[str], o.general("KEY=A,B,C", "A scenario's key and its values; repeat it for a grid.")
    ],
    out: Annotated[str | None, o.general("FILE", "Write every column, as CSV.")] = None,
    store: Annotated[
        str | None, o.general("FOLDER", "For finished points: ~/.cache/roofcast/sweeps.")
    ] = None,
    workers: Annotated[str | None, o.general("N", "Local processes: one for each core.")] = None,
    ray: Annotated[str | None, o.general("ADDRESS", "Run on this Ray cluster, or auto.")] = None,
    prices: o.Prices = None,
    as_json: o.Json = False,
) -> None:
    """A grid of serving, training or fleet scenarios, as a table. Run it again to resume."""
    answer = call("sweep", locals())
    from ...reports.text.sweeps import sweep_text

    show(answer, sweep_text, as_json, is_yes=answer.failed < len(answer.rows))
