"""Plots of kernels and operators, and of measurements beside estimates."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes

from ...estimators.graphs.estimate import GraphRun
from ...estimators.serving.point import Estimate
from ...fitting.commands.calibrate import Calibrated
from ...fitting.commands.inspection import Inspection, KernelTotals, TimedOperator, TraceInspection
from ...models.base.errors import InputError
from ...models.files import StrPath
from ...models.hardware.devices import Device
from ...planners.analysis.comparison import Comparison
from ...planners.analysis.studies import REPRODUCED_WITHIN, Finding
from ..text.inspection import short
from .drawing import COLOURS, bars, limit, literal, logarithmic, point, write_image

_MOST_BARS = 10
_FURTHEST = 10


def roofline(operators: list[TimedOperator], device: Device, ax: Axes) -> None:
    """Each operator under the roof of each type that they use. A larger point took more time."""
    intensities = [o.flops / o.bytes_moved for o in operators]
    span = np.geomspace(min(*intensities, 1) / 3, max(*intensities, 300) * 3, 200)
    for index, dtype in enumerate(sorted({str(o.shape["dtype"]) for o in operators})):
        roof = np.minimum(span * device.bytes_per_s, device.flops_per_s(dtype))
        ax.plot(span, roof / 1e12, **limit(f"{dtype} roof of {device.id}", index - 1))
    most_us = max(o.calls * o.measured_us for o in operators)
    kinds = sorted({(o.shape["op"], o.shape["dtype"]) for o in operators}, key=str)
    for index, kind in enumerate(kinds):
        points = [
            (intensity, o.flops / o.measured_us / 1e6, 20 + 120 * o.calls * o.measured_us / most_us)
            for o, intensity in zip(operators, intensities, strict=True)
            if (o.shape["op"], o.shape["dtype"]) == kind
        ]
        label = literal(f"{kind[0]}, {kind[1]}")
        ax.scatter(*np.array(points).T, alpha=0.7, linewidths=0, label=label, **point(index))
    ax.set(xlabel="FLOPs per byte", ylabel="measured TFLOP/s")
    logarithmic(ax, "xy")


def write_roofline(path: StrPath, found: Inspection) -> None:
    if not (isinstance(found, TraceInspection) and found.operators):
        raise InputError(
            "--plot needs a PyTorch trace with recorded shapes. "
            "Profile with record_shapes=True, or drop --plot."
        )
    if not found._device:
        raise InputError("--plot needs a known GPU, and the trace names none. Add --gpu.")
    write_image(path, partial(roofline, found.operators, found._device))


def kernels(found: KernelTotals, ax: Axes) -> None:
    ranked = enumerate(found.top_kernels[:_MOST_BARS], 1)
    bars(ax, {f"{n}. {short(k.name, 30)}": k.time_us / 1e3 for n, k in ranked}, "kernel time, ms")


def operators_beside_estimates(found: TraceInspection, ax: Axes) -> None:
    rows = [
        (o.measured_us, o.estimated_us, o.estimated_us_low, o.estimated_us_high)
        for o in found.operators
        if o.estimated_us
    ]
    measured, middle, low, high = np.array(rows).T
    reach = np.abs([middle - low, high - middle])
    ax.errorbar(measured, middle, reach, linestyle="", label="with its 90% interval", **point(0))
    ends = (min(measured.min(), low.min()) / 1.5, max(measured.max(), high.max()) * 1.5)
    ax.plot(ends, ends, **limit("equal"))
    ax.set(xlabel="measured time, \N{MICRO SIGN}s", ylabel="predicted time, \N{MICRO SIGN}s")
    logarithmic(ax, "xy")


def run_beside_estimates(found: Comparison, ax: Axes) -> None:
    """Its figures have different units, so each is shown over its prediction."""
    figures = [figure for figure in found.figures if figure.predicted]
    places = range(len(figures))
    low, measured, high = np.array(
        [np.divide((f.low, f.measured, f.high), f.predicted) for f in figures]
    ).T
    ax.barh(places, high - low, 0.5, low, color=COLOURS[5], alpha=0.5, label="interval")
    ax.scatter(measured, places, color="black", zorder=3, label="measured")
    ax.axvline(1, **limit("predicted"))
    ax.set_yticks(places, [figure.name for figure in figures])
    ax.set(xlabel="times the prediction", ylim=(len(figures) - 0.4, -0.6))
    ax.use_sticky_edges = False
    logarithmic(ax, "x")


def claims(findings: list[Finding], ax: Axes) -> None:
    """Each study's prediction over its published figure, in order, with the span of its setups.

    Ratios are cut at a factor of ten.
    """
    rows = []
    for each in findings:
        ours = np.array([setup.predicted for setup in each.setups])
        theirs = np.array(each.published_each)
        if each.published_high is not None:  # the nearest point of the range
            theirs = np.clip(ours, theirs[0], each.published_high)
        shares = np.clip(ours / theirs, 1 / _FURTHEST, _FURTHEST)
        rows.append((shares[0], shares[0] - shares.min(), shares.max() - shares[0], each.level))
    rows.sort()
    ax.axhspan(1 - REPRODUCED_WITHIN, 1 + REPRODUCED_WITHIN, color="0.9", label="within 20%")
    for index, level in enumerate(sorted({row[3] for row in rows}, reverse=True)):
        own = [(place, *row[:3]) for place, row in enumerate(rows, 1) if row[3] == level]
        places, firsts, *reach = np.array(own).T
        ax.errorbar(places, firsts, reach, linestyle="", markersize=4, label=level, **point(index))
    ax.set(xlabel="studies, in order", ylabel="predicted over published")
    logarithmic(ax, "y")


def figures_by_setup(finding: Finding, ax: Axes) -> None:
    """A figure of one setup is drawn beside it, and a claim for all of them across them."""
    sizes = {f"setup {place}": each.predicted for place, each in enumerate(finding.setups, 1)}
    bars(ax, sizes, literal(finding.metric))
    ax.containers[-1].set_label("speed of light" if finding.level == "limit" else "predicted")
    if len(finding.published_each) == len(sizes) > 1:
        places = np.arange(len(sizes)) + 0.25  # clear of the bars' numbers
        ax.scatter(finding.published_each, places, color="black", zorder=3, label="published")
    elif finding.published is not None:
        ax.axvline(finding.published, **limit("published"))
        if finding.published_high is not None:
            ax.axvline(finding.published_high, **limit("_published"))


def operator_times(estimate: Estimate, phase: str, ax: Axes) -> None:
    own = sorted((o for o in estimate.operators if o.phase == phase), key=lambda o: -o.time_ms)
    bars(ax, {o.name: o.time_ms for o in own[:_MOST_BARS]}, f"time of a {phase} step, ms")


def graph_times(run: GraphRun, ax: Axes) -> None:
    own = sorted(run.operators, key=lambda operator: -operator.time_ms)
    bars(ax, {o.name: o.time_ms for o in own[:_MOST_BARS]}, "time in a step, ms")


def errors(done: Calibrated, ax: Axes) -> None:
    shares = {
        f"{error.figure}, {when}": 100 * share
        for error in done.errors
        for when, share in (("before", error.before), ("after", error.after))
        if share is not None
    }
    bars(ax, shares, "median error, %")
