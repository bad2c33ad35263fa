"""Which plots each result has."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from matplotlib.axes import Axes

from ...estimators.graphs.estimate import GraphRun
from ...estimators.serving.point import Estimate
from ...fitting.commands.calibrate import Calibrated
from ...fitting.commands.inspection import KernelTotals, TraceInspection
from ...models.base.errors import InputError, nearest
from ...models.records.results import Displayable
from ...planners.analysis.comparison import Comparison
from ...planners.analysis.studies import Finding, Findings
from ...planners.memory.preflight import Memory
from ...planners.serving.results import Plan
from ...planners.sweeps.sweep import Sweep
from ...planners.training.results import TrainingPlan
from ...sim.fleet.results import FleetRun
from ...sim.metrics.results import Simulation
from ..text.sweeps import main_figures
from . import measured, serving, training
from .drawing import SIZE_INCHES, Drawing, draw


class Plot(NamedTuple):
    kind: str
    caption: str
    drawing: Drawing


def plots(result: Displayable) -> list[Plot]:
    """The first is the default."""
    return [Plot(kind, text, partial(how, *what)) for kind, text, how, *what in _listed(result)]


def _listed(result: Displayable) -> Iterator[tuple[Any, ...]]:
    """A kind, a caption, a function and its arguments but the axes."""
    match result:
        case Plan(options=[best, *_]):
            if all(option.usd_per_million_output_tokens for option in result.options):
                yield "frontier", "Each option's cost and latency", serving.frontier, result
            for kind, caption, *call in _listed(best):
                yield kind, f"{caption}, in the first option", *call
        case Simulation() if result.completed:
            yield "latency", "The latencies of all requests", serving.latency, result
            yield "time", "Where a request's time goes", serving.request_time, result
            yield "load", "Requests in the system", serving.load, result
        case FleetRun():
            if result.over_time().gpus.nunique() > 1:
                yield "gpus", "The GPUs in use", serving.fleet_gpus, result
            yield "power", "The fleet's power", serving.fleet_power, result
            yield "traffic", "The fleet's traffic", serving.fleet_traffic, result
        case TrainingPlan(options=[best, *_]):
            yield "time", "Where a step goes", training.step_time, best
            yield "memory", "Memory by part", training.memory_parts, best.at_peak, None
            yield "pipeline", "Each stage's passes; gaps are waits", training.pipeline, best
        case Memory():
            parts = training.memory_parts, result.at_peak, result.capacity_bytes
            yield "memory", "Memory by part", *parts
            if result.timeline:
                yield "timeline", "Memory over time", training.memory_over_time, result.timeline
        case Estimate():
            for phase in ("decode", "prefill"):
                yield phase, "The slowest operators", measured.operator_times, result, phase
        case GraphRun():
            yield "operators", "The slowest operators", measured.graph_times, result
        case KernelTotals():
            if isinstance(result, TraceInspection) and result.operators and result._device:
                caption = "Operators under the GPU's roofs; a larger point took more of the time"
                yield "roofline", caption, measured.roofline, result.operators, result._device
                if any(each.estimated_us for each in result.operators):
                    caption = "Operators' predicted and measured times"
                    yield "predicted", caption, measured.operators_beside_estimates, result
            if result.top_kernels:
                yield (
                    "kernels",
                    "The time of the kernels that matter most",
                    measured.kernels,
                    result,
                )
        case Comparison() if any(figure.predicted for figure in result.figures):
            yield (
                "predicted",
                "The run beside its prediction",
                measured.run_beside_estimates,
                result,
            )
        case Calibrated() if result.errors:
            yield "errors", "Errors before and after", measured.errors, result
        case Findings([Finding() as only]):
            yield from _listed(only)
        case Finding() if result.setups:
            yield "setups", "Each setup's prediction", measured.figures_by_setup, result
        case Findings() if judged := [f for f in result if f.holds is not None and f.published]:
            yield "predicted", "Predicted over published figures", measured.claims, judged
        case Sweep():
            numeric = (k for row in result.rows for k, v in row.items() if type(v) in (int, float))
            for column in dict.fromkeys([*main_figures(result), *numeric]):
                yield column, column, serving.swept, result, column


def plot(result: Displayable, kind: str | None, ax: Axes | None) -> Axes:
    known = {each.kind: each.drawing for each in plots(result)}
    if not known:
        raise InputError("This result has nothing to plot. Print it, or call to_frame().")
    if kind is not None and kind not in known:
        choices = nearest(str(kind), known) if isinstance(result, Sweep) else ", ".join(known)
        raise InputError(f"This result has no plot {kind!r}. Use one of: {choices}.")
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=SIZE_INCHES, layout="constrained")[1]
    return draw(known[kind or next(iter(known))], ax)
