"""Any result as text, as HTML, as a table or as a plot. `Result`'s methods call these."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..models.records.results import Displayable, flatten
from .markup import fragment
from .text import (
    fitting,
    fleets,
    graphs,
    inspection,
    memory,
    plans,
    profiling,
    serving,
    studies,
    sweeps,
    training,
)

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes

# By the name of a result's class, since importing some of them needs torch. With each, the field
# whose items are the rows of its table.
_KINDS: dict[str, tuple[Callable[[Any], str], str | None]] = {
    "Plan": (plans.plan_text, "options"),
    "Simulation": (serving.simulation_text, None),
    "Estimate": (serving.estimate_text, "operators"),
    "GraphRun": (graphs.graph_text, "operators"),
    "TrainingPlan": (training.training_text, "options"),
    "FleetRun": (fleets.fleet_text, "services"),
    "QueueRun": (fleets.fleet_text, "jobs"),
    "Sweep": (sweeps.sweep_text, "rows"),
    "Memory": (memory.memory_text, "at_peak"),
    "KernelTotals": (inspection.inspection_text, "top_kernels"),
    "Counters": (inspection.inspection_text, "launches"),
    "Telemetry": (inspection.inspection_text, "logs"),
    "Measurements": (inspection.inspection_text, "rows"),
    "Bound": (profiling.bound_text, "operators"),
    "Comparison": (profiling.comparison_text, "figures"),
    "Profile": (profiling.profile_text, None),
    "Samples": (profiling.samples_text, "gpus"),
    "Calibrated": (fitting.calibrated_text, "errors"),
    "Finding": (studies.finding_text, "setups"),
    "Findings": (studies.findings_text, None),
    "Refit": (fitting.refit_text, None),
}


def _kind(result: Displayable) -> tuple[Callable[[Any], str], str | None]:
    return next(_KINDS[own.__name__] for own in type(result).__mro__ if own.__name__ in _KINDS)


def text(result: Displayable) -> str:
    return _kind(result)[0](result)


def html(result: Displayable) -> str:
    return fragment(text(result))


def frame(result: Displayable) -> "pandas.DataFrame":
    import pandas

    rows = _kind(result)[1]
    results: list[Any] = result if isinstance(result, list) else [result]
    items = [each.to_dict() for each in results]
    items = items[0][rows] if rows else items
    if isinstance(items, dict):
        items = [{"part": part, "size_bytes": size} for part, size in items.items()]
    return pandas.DataFrame([dict(flatten(item)) for item in items])


def plot(result: Displayable, kind: str | None, ax: "Axes | None") -> "Axes":
    from .plots.registry import plot

    return plot(result, kind, ax)
