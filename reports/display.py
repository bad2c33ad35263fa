"""Any result as text, as HTML, as a data frame or as a plot. A result's own methods call these."""

from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from ..models.records.results import Displayable, flatten
from .formatting import markup

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes

    from .plots.drawing import Plot

# Scoped, and in the colours of its surroundings, since a notebook shows it among other things.
STYLE = """
.roofcast p { margin: .7em 0; max-width: 50em; white-space: pre-line; overflow-wrap: anywhere }
.roofcast pre { margin: .5em 0; padding: .6em .8em; background: #8881; border-radius: 4px;
  white-space: pre-wrap; overflow-wrap: anywhere; font-size: .85em }
.roofcast .rows { overflow-x: auto; margin: .9em 0 }
.roofcast table { border-collapse: collapse; margin: 0; table-layout: auto;
  font-variant-numeric: tabular-nums }
.roofcast th, .roofcast td { padding: .25em .6em; text-align: right; white-space: nowrap;
  vertical-align: top; border-bottom: 1px solid #8884 }
.roofcast .left { text-align: left }
.roofcast .long { white-space: normal; min-width: 11em }
"""


class View(NamedTuple):
    """How one kind of result is shown.

    Classes and functions are given by name, so that showing a result imports only what it needs.
    `roofcast memory` must start without SciPy or matplotlib, and everything must run without torch.
    """

    text: str  # a function in text/
    rows: str | None = None  # the field whose items are the frame's rows; else the result is one
    plots: str | None = None  # a function in plots/
    headline: str | None = None  # a function in text/, for a result that has a page


# By the name of the result's class, or of its nearest base class.
VIEWS = {
    "Plan": View(
        "plans.answer.plan_text", "options", "plans.plan_plots", "plans.answer.plan_headline"
    ),
    "Allocation": View(
        "plans.allocation.allocation_text", "services", None, "plans.allocation.allocation_headline"
    ),
    "Simulation": View(
        "serving.simulation_text", None, "serving.simulation_plots", "serving.simulation_headline"
    ),
    "FleetRun": View(
        "fleets.fleet_text", "services", "serving.fleet_plots", "fleets.fleet_headline"
    ),
    "QueueRun": View("fleets.queue_text", "jobs", None, "fleets.queue_headline"),
    "Sweep": View("sweeps.sweep_text", "rows", "serving.sweep_plots"),
    "TrainingPlan": View(
        "training.training_text", "options", "training.plan_plots", "training.training_headline"
    ),
    "Memory": View("memory.memory_text", "at_peak", "training.memory_plots"),
    "Estimate": View("estimates.estimate_text", "operators", "measured.estimate_plots"),
    "GraphRun": View("estimates.graph_text", "operators", "measured.graph_plots"),
    "DiagnosedTrace": View(
        "traces.diagnosis.diagnosis_text",
        "top_kernels",
        "replay.replay_plots",
        "traces.diagnosis.diagnosis_headline",
    ),
    "TraceInspection": View(
        "inspection.trace_text", "top_kernels", "measured.trace_plots", "inspection.trace_headline"
    ),
    "KernelTotals": View(
        "inspection.totals_text", "top_kernels", "measured.kernel_plots", "inspection.file_headline"
    ),
    "Counters": View("inspection.counters_text", "launches", None, "inspection.file_headline"),
    "Telemetry": View("inspection.telemetry_text", "logs", None, "inspection.file_headline"),
    "Measurements": View("inspection.measurements_text", "rows", None, "inspection.file_headline"),
    "ServiceMetrics": View("inspection.metrics_text", "rows", None, "inspection.file_headline"),
    "RecordedTraffic": View("inspection.traffic_text", None, None, "inspection.file_headline"),
    "Bound": View("profiling.bound_text", "operators"),
    "Comparison": View("plans.comparison.comparison_text", "figures", "measured.comparison_plots"),
    "Profile": View("profiling.profile_text"),
    "Samples": View("profiling.samples_text", "gpus"),
    "Calibrated": View("fitting.calibrated_text", "errors", "measured.calibration_plots"),
    "Refit": View("fitting.refit_text"),
    "Finding": View("studies.finding_text", "setups", "studies.finding_plots"),
    "Findings": View("studies.findings_text", None, "studies.findings_plots"),
}


def _view(result: Displayable) -> View:
    return next(VIEWS[kind.__name__] for kind in type(result).__mro__ if kind.__name__ in VIEWS)


def _function(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(import_module(f".{module}", __package__), name)


def text(result: Displayable) -> str:
    """Return what the result's command prints."""
    shown: str = _function(f"text.{_view(result).text}")(result)
    return shown


def html(result: Displayable) -> str:
    """Return the same as HTML. Its classes keep Jupyter from reading dollar signs as a formula."""
    classes = "roofcast tex2jax_ignore mathjax_ignore"
    return f'<style>{STYLE}</style><div class="{classes}">{markup(text(result))}</div>'


def headline(result: Displayable) -> list[str]:
    """Return the title of the result's page, and then sentences on its limit and its certainty."""
    return list(_function(f"text.{_view(result).headline}")(result))


def frame(result: Displayable) -> "pandas.DataFrame":
    """Return the result's rows, with nested values in columns under dotted names."""
    import pandas

    rows = _view(result).rows
    results: list[Any] = result if isinstance(result, list) else [result]
    items = [each.to_dict() for each in results]
    if rows:
        items = items[0].get("curve") or items[0][rows]
    if isinstance(items, dict):  # memory by part
        items = [{"part": part, "size_bytes": size} for part, size in items.items()]
    return pandas.DataFrame([dict(flatten(item)) for item in items])


def plots(result: Displayable) -> list["Plot"]:
    """Return the plots that the result has. The first is its default."""
    lister = _view(result).plots
    return list(_function(f"plots.{lister}")(result)) if lister else []


def plot(result: Displayable, kind: str | None, ax: "Axes | None") -> "Axes":
    """Draw one kind of the result's plots on `ax`, or on a new figure."""
    from .plots.drawing import draw_chosen

    return draw_chosen(plots(result), kind, ax)
