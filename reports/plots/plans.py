"""Plots of a serving plan: its options, and the curve of speed against cost."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ...models.scenarios.serving import TARGET_NAMES
from ...planners.serving.results import CurvePoint, Plan
from ..text.plans.options import layout_cells
from .drawing import COLOURS, Plot, limit_style, literal, logarithmic, point_style
from .serving import simulation_plots

_MOST_POINTS = 120  # on a line
_MOST_MARKERS = 30
_WIDE_RANGE = 8  # An axis whose ends differ by this factor is logarithmic.
_PAST_TARGET = 2  # An axis of latency ends at this many times the target.
_COST_RANGE = 12  # The axis of cost ends at this many times the least, or the plan's.
_MOST_NAMED = 5  # A curve has colours and names for this many GPU types.
_OTHERS_STYLE: dict[str, Any] = {"color": "#ccc", "label": "other GPUs", "lw": 0.8, "zorder": 1}


def plan_plots(plan: Plan) -> Iterator[Plot]:
    """A plan has its options' costs and chances, the curve, and the plots of its first option."""
    if plan.curve:
        yield from _curve_plots(plan, any(point.usd_per_million_tokens for point in plan.curve))
    if not plan.options:
        return
    if is_priced := all(option.usd_per_million_output_tokens for option in plan.options):
        yield Plot("frontier", "Each option's cost and latency", partial(_frontier, plan))
    against = "load" if plan.ranked_by == "rate" else "GPUs rented"
    yield Plot("chance", f"The chance of meeting the targets, by {against}", partial(_chance, plan))
    for name in plan.targets_ms if plan.options[0].headroom else ():
        caption = (
            f"{TARGET_NAMES[name]} against load, with the first option's command. The band differs "
            "from a step's interval, since slower steps also make batches and queues grow"
        )
        yield Plot(name, caption, partial(_latency_by_load, plan, name))
    if plan._find_curve:
        yield from _curve_plots(plan, is_priced)
    for plot in simulation_plots(plan.options[0]):
        yield plot._replace(caption=f"{plot.caption}, in the first option")


def _frontier(plan: Plan, ax: Axes) -> None:
    """Draw cost against TPOT, or against TTFT if only that has a target."""
    name = "tpot" if "tpot" in plan.targets_ms else "ttft"
    rank = f"p{plan.percentile:g}"
    options = [*plan.options, *(plan.frontier or [])]
    gpus = sorted({option.gpu for option in options})
    for option in options:
        ax.scatter(
            getattr(option, f"{name}_ms")[rank] or 0,
            option.usd_per_million_output_tokens or 0,
            s=50,
            label=literal(option.gpu),
            **point_style(gpus.index(option.gpu)),
        )
    if name in plan.targets_ms:
        ax.axvline(plan.targets_ms[name], **limit_style("target"))
    ax.set(xlabel=f"{rank} {TARGET_NAMES[name]}, ms", ylabel="USD per million output tokens")
    ax.set(xlim=(0, 1.05 * ax.get_xlim()[1]), ylim=(0, 1.1 * ax.get_ylim()[1]))


def _chance(plan: Plan, ax: Axes) -> None:
    """Draw each option's chance against its GPUs, or against the rate if the GPUs are given."""
    is_by_rate = plan.ranked_by == "rate"
    for index, option in enumerate(plan.options):
        outlook = option._outlook
        style = point_style(index)
        if is_by_rate:
            planned = option.request_rate_per_s
            lightest, heaviest = max(outlook.rate_at(0.99), planned / 4), outlook.rate_at(0.01)
            sizes = np.linspace(min(lightest, planned), max(heaviest, planned), _MOST_POINTS)
        else:
            planned = option.gpus
            fewest = outlook.gpus_at(0.01) or planned
            most = min(outlook.gpus_at(0.99) or math.inf, 2 * planned)
            sizes = np.arange(min(fewest, planned), max(most, planned) + 1, outlook.gpu_step)
        percents = [100 * outlook.chance_of(size) for size in sizes]
        markersize = 4 * (len(sizes) <= _MOST_MARKERS)
        label = literal(f"{option.gpu}, {layout_cells(option)['layout']}")
        ax.plot(sizes, percents, label=label, markersize=markersize, **style)
        ax.scatter(planned, 100 * outlook.chance_of(planned), s=70, zorder=3, **style)
    ax.axhline(plan.confidence, **limit_style(f"planned for {plan.confidence:g}%"))
    ax.set(xlabel="requests a second" if is_by_rate else "GPUs rented")
    ax.set(ylabel="chance of meeting the targets, %", ylim=(0, 103))
    if is_by_rate:
        ax.set_xlim(0, None)
    elif ax.dataLim.xmax > _WIDE_RANGE * ax.dataLim.xmin:
        logarithmic(ax, "x")
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))


def _latency_by_load(plan: Plan, name: str, ax: Axes) -> None:
    """Draw the middle estimate and its 90% interval. A line leaves the plot where it overloads."""
    best = plan.options[0]
    rank = f"p{plan.percentile:g}"
    clients = best._outlook.load.traffic.concurrency
    planned = clients or best.request_rate_per_s
    target_ms = plan.targets_ms[name]
    top_ms = _PAST_TARGET * target_ms
    factors, curves = best._outlook.load_curves
    loads = planned * np.array(factors)
    fast, middle, slow = (np.minimum(curve[name], 2 * top_ms) for curve in curves)
    ax.plot(loads, middle, label="middle estimate")
    ax.fill_between(loads, fast, slow, alpha=0.25, lw=0, color=COLOURS[0], label="90% interval")
    at_plan = getattr(best, f"{name}_ms")[rank] or 0
    label = f"planned load, at {plan.confidence:g}%"
    ax.scatter(planned, at_plan, s=50, zorder=3, label=label, **point_style(1))
    ax.axhline(target_ms, **limit_style("target"))
    ax.set(xlabel="clients" if clients else "requests a second", xlim=(0, None))
    ax.set(ylabel=f"{rank} {TARGET_NAMES[name]}, ms", ylim=(0, top_ms))


def _curve_plots(plan: Plan, is_priced: bool) -> Iterator[Plot]:
    against = "against speed, with the best layout of each GPU type"
    yield Plot("curve", f"Throughput {against}", partial(_curve, plan, False))
    if is_priced:
        yield Plot("cost", f"Cost {against}", partial(_curve, plan, True))


def _curve(plan: Plan, is_cost: bool, ax: Axes) -> None:
    """Draw a line for each GPU type, and mark the first option if there is one."""

    def height(point: CurvePoint) -> float | None:
        return point.usd_per_million_output_tokens if is_cost else point.tokens_per_s_per_gpu

    points = plan._find_curve() if plan._find_curve else plan.curve or []
    gpus = _by_importance(plan, points)
    for index, gpu in enumerate(gpus):
        own = [(p.tokens_per_s_per_user, height(p)) for p in points if p.gpu == gpu and height(p)]
        style: dict[str, Any] = {**point_style(index), "label": literal(gpu), "markersize": 4}
        if index >= _MOST_NAMED:
            style = _OTHERS_STYLE
        if own:
            ax.plot(*zip(*own, strict=True), linestyle="-", **style)
    for best in plan.options[:1]:
        per_gpu = best.output_tokens_per_s / best.gpus
        at = (best.usd_per_million_output_tokens or 0) if is_cost else per_gpu
        speed = 1e3 / (best.tpot_ms["mean"] or math.nan)
        ax.scatter(speed, at, s=160, marker="*", color="black", zorder=3, label="this plan")
    ax.set(xlabel="output tokens/s for each user", xlim=(0, None))
    if is_cost:
        least, most = ax.dataLim.intervaly
        planned = max(
            (each.usd_per_million_output_tokens or 0 for each in plan.options[:1]), default=0
        )
        top = max(min(most, _COST_RANGE * least), planned)
        ax.set(ylabel="USD per million output tokens", yscale="log", ylim=(least / 1.1, 1.2 * top))
        logarithmic(ax, "y")
    else:
        ax.set(ylabel="output tokens/s for each GPU", ylim=(0, None))


def _by_importance(plan: Plan, points: list[CurvePoint]) -> list[str]:
    """List the options' GPU types, then those that are cheapest at some speed, then by cost."""
    ranked = sorted(
        points, key=lambda p: (not p.is_cheapest, p.usd_per_million_output_tokens or math.inf)
    )
    return list(dict.fromkeys([*(each.gpu for each in plan.options), *(p.gpu for p in ranked)]))
