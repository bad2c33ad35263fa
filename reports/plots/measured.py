"""Plots of kernels and operators, and of measurements beside estimates."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from ...estimators.graphs.estimate import GraphRun
from ...estimators.serving.point import Estimate
from ...fitting.commands.calibrate import Calibrated
from ...fitting.commands.inspection import KernelTotals, TimedOperator, TraceInspection
from ...models.hardware.devices import Device
from ...planners.comparison.results import Comparison
from ..text.inspection import short_name
from .drawing import (
    COLOURS,
    Plot,
    bars,
    limit_style,
    literal,
    logarithmic,
    point_style,
)

_MOST_BARS = 10


def estimate_plots(estimate: Estimate) -> Iterator[Plot]:
    """Each phase has a plot of its slowest operators."""
    for phase in ("decode", "prefill"):
        times_ms = {each.name: each.time_ms for each in estimate.operators if each.phase == phase}
        yield _slowest(phase, times_ms, f"time of a {phase} step, ms")


def graph_plots(run: GraphRun) -> Iterator[Plot]:
    """A graph has a plot of its slowest operators."""
    times_ms = {each.name: each.time_ms for each in run.operators}
    yield _slowest("operators", times_ms, "time in a step, ms")


def _slowest(kind: str, times_ms: dict[str, float], unit: str) -> Plot:
    slowest = dict(Counter(times_ms).most_common(_MOST_BARS))
    return Plot(kind, "The slowest operators", partial(bars, slowest, unit))


def kernel_plots(found: KernelTotals) -> Iterator[Plot]:
    """Kernels are numbered, since their shortened names may be alike."""
    times_ms = {
        f"{place}. {short_name(kernel.name, 30)}": kernel.time_us / 1e3
        for place, kernel in enumerate(found.top_kernels[:_MOST_BARS], 1)
    }
    if times_ms:
        caption = "The time of the kernels that matter most"
        yield Plot("kernels", caption, partial(bars, times_ms, "kernel time, ms"))


def trace_plots(found: TraceInspection) -> Iterator[Plot]:
    """A trace with recorded shapes, on a known GPU, also has plots of its operators."""
    if found.operators and found._device:
        caption = "Operators under the GPU's roofs; a larger point took more of the time"
        yield Plot("roofline", caption, partial(_roofline, found.operators, found._device))
        if estimated := [each for each in found.operators if each.estimated_us]:
            caption = "Operators' predicted and measured times"
            yield Plot("predicted", caption, partial(_operators_beside_estimates, estimated))
    yield from kernel_plots(found)


def _roofline(operators: list[TimedOperator], device: Device, ax: Axes) -> None:
    """Draw a roof for each type that the operators use. A point's area grows with its time."""
    intensities = np.array([each.flops / each.bytes_moved for each in operators])
    tflops = np.array([each.flops / each.measured_us / 1e6 for each in operators])
    times_us = np.array([each.calls * each.measured_us for each in operators])
    areas = 20 + 120 * times_us / times_us.max()
    span = np.geomspace(min(*intensities, 1) / 3, max(*intensities, 300) * 3, 200)
    for index, dtype in enumerate(sorted({str(each.shape["dtype"]) for each in operators})):
        roof = np.minimum(span * device.bytes_per_s, device.flops_per_s(dtype))
        ax.plot(span, roof / 1e12, **limit_style(f"{dtype} roof of {device.id}", index - 1))
    kinds = np.array([f"{each.shape['op']}, {each.shape['dtype']}" for each in operators])
    for index, kind in enumerate(np.unique(kinds)):
        own = kinds == kind
        points = intensities[own], tflops[own], areas[own]
        ax.scatter(*points, alpha=0.7, linewidths=0, label=literal(kind), **point_style(index))
    ax.set(xlabel="FLOPs per byte", ylabel="measured TFLOP/s")
    logarithmic(ax, "xy")


def _operators_beside_estimates(operators: list[TimedOperator], ax: Axes) -> None:
    rows = [
        (each.measured_us, each.estimated_us, each.estimated_us_low, each.estimated_us_high)
        for each in operators
    ]
    measured, middle, low, high = np.array(rows).T
    reach = np.abs([middle - low, high - middle])
    ax.errorbar(
        measured, middle, reach, linestyle="", label="with its 90% interval", **point_style(0)
    )
    ends = (min(measured.min(), low.min()) / 1.5, max(measured.max(), high.max()) * 1.5)
    ax.plot(ends, ends, **limit_style("equal"))
    ax.set(xlabel="measured time, \N{MICRO SIGN}s", ylabel="predicted time, \N{MICRO SIGN}s")
    logarithmic(ax, "xy")


def comparison_plots(comparison: Comparison) -> Iterator[Plot]:
    """A comparison has a plot if anything was predicted."""
    if any(figure.predicted for figure in comparison.figures):
        yield Plot("predicted", "The run beside its prediction", partial(_ratios, comparison))


def _ratios(comparison: Comparison, ax: Axes) -> None:
    """The figures have different units, so each is shown over its prediction."""
    figures = [figure for figure in comparison.figures if figure.predicted]
    places = range(len(figures))
    ratios = [np.divide((each.low, each.measured, each.high), each.predicted) for each in figures]
    low, measured, high = np.array(ratios).T
    ax.barh(places, high - low, 0.5, low, color=COLOURS[5], alpha=0.5, label="interval")
    ax.scatter(measured, places, color="black", zorder=3, label="measured")
    ax.axvline(1, **limit_style("predicted"))
    ax.set_yticks(places, [figure.name for figure in figures])
    ax.set(xlabel="times the prediction", ylim=(len(figures) - 0.4, -0.6))
    ax.use_sticky_edges = False
    logarithmic(ax, "x")


def calibration_plots(calibrated: Calibrated) -> Iterator[Plot]:
    """A calibration has a plot of each figure's error, before the fit and after it."""
    percents = {
        f"{error.figure}, {when}": 100 * share
        for error in calibrated.errors
        for when, share in (("before", error.before), ("after", error.after))
        if share is not None
    }
    if percents:
        yield Plot("errors", "Errors before and after", partial(bars, percents, "median error, %"))
