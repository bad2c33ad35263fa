"""Plots of simulations, fleets and sweeps."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from pandas import DataFrame

from ...models.scenarios.serving import TARGET_NAMES
from ...planners.sweeps.sweep import Sweep
from ...sim.fleet.results import FleetRun
from ...sim.metrics.results import LATENCY_KEYS, Simulation
from ..text.sweeps import main_figures
from ..text.terms import TERMS
from .drawing import Plot, bars, limit_style, literal, logarithmic, point_style

_PERCENTILES = np.linspace(0, 100, 1001)
_MOST_POINTS = 120  # on a line over time


def simulation_plots(run: Simulation) -> Iterator[Plot]:
    """A simulation has plots if any request completed."""
    if not run.completed:
        return
    yield Plot("latency", "The latencies of all requests", partial(_latency, run))
    least_s = 1e-3 * sum(run.request_time_s.values())
    spent_s = {
        TERMS["request_phases"][name]: s for name, s in run.request_time_s.items() if s > least_s
    }
    yield Plot(
        "time", "Where a request's time goes", partial(bars, spent_s, "a request's mean time, s")
    )
    yield Plot("load", "Requests in the system", partial(_load, run))


def _latency(run: Simulation, ax: Axes) -> None:
    """Draw the cumulative distributions of TTFT and TPOT, with their targets."""
    requests = run.per_request()
    for index, name in enumerate(("ttft", "tpot")):
        label = TARGET_NAMES[name]
        if len(times_ms := requests[LATENCY_KEYS[name][0]].dropna()):
            ax.plot(np.percentile(times_ms, _PERCENTILES), _PERCENTILES, label=label)
        if target_s := getattr(run._details.targets, name):
            ax.axvline(target_s * 1e3, **limit_style(f"{label} target", index))
    ax.set(xlabel="latency, ms", ylabel="requests at or below it, %", ylim=(0, 101))
    logarithmic(ax, "x")


def _load(run: Simulation, ax: Axes) -> None:
    _over_time(run.over_time(_MOST_POINTS), ax, {"running": "running", "waiting": "waiting"})
    ax.set(ylabel="requests", ylim=(0, None))


def fleet_plots(run: FleetRun) -> Iterator[Plot]:
    """A fleet has its power and its traffic over time, and its GPUs if their number changes."""
    if run.over_time().gpus.nunique() > 1:
        yield Plot("gpus", "The GPUs in use", partial(_fleet_gpus, run))
    yield Plot("power", "The fleet's power", partial(_fleet_power, run))
    yield Plot("traffic", "The fleet's traffic", partial(_fleet_traffic, run))


def _over_time(table: DataFrame, ax: Axes, labels: dict[str, str], scale: float = 1) -> None:
    """Draw these columns, averaged over runs of rows. Power's peaks show as a band."""
    end_s = table.time_s.max()
    unit, size_s = ("hours", 3600) if end_s > 7200 else ("minutes", 60) if end_s > 600 else ("s", 1)
    ax.set_xlabel(f"time, {unit}")
    joined = table.groupby(table.index // math.ceil(len(table) / _MOST_POINTS))
    times = joined.time_s.mean() / size_s
    for column, label in labels.items():
        rows = joined[column]
        ax.plot(times, rows.mean() * scale, label=literal(label))
        if column == "power_w" and len(joined) < len(table):
            ends = (rows.min() * scale, rows.max() * scale)
            ax.fill_between(times, *ends, alpha=0.25, lw=0, label="its range")


def _fleet_gpus(run: FleetRun, ax: Axes) -> None:
    _over_time(run.over_time(), ax, {"gpus": "paid for"})
    ax.axhline(run.gpus, **limit_style("the whole fleet"))
    ax.set(ylabel="GPUs", ylim=(0, 1.05 * run.gpus))


def _fleet_power(run: FleetRun, ax: Axes) -> None:
    _over_time(run.over_time(), ax, {"power_w": "drawn"}, 1e-3)
    ax.axhline(run.nameplate_w / 1e3, **limit_style("nameplates"))
    for budget in run.budgets:
        if budget.scope == "row":
            ax.axhline(budget.budget_w / 1e3, **limit_style("the row's budget", 1))
    ax.set(ylabel="power with the hosts, kW", ylim=(0, 1.05 * ax.get_ylim()[1]))


def _fleet_traffic(run: FleetRun, ax: Axes) -> None:
    """With several services, each column's name starts with its service's."""
    labels = {
        column: f"{column.removesuffix(ending).rstrip('._')} {label}".strip()
        for ending, label in (("arrivals_per_s", "arriving"), ("misses_per_s", "missing a target"))
        for column in run.over_time()
        if column.endswith(ending)
    }
    _over_time(run.over_time(), ax, labels)
    ax.set(ylabel="requests a second", ylim=(0, None))


def sweep_plots(sweep: Sweep) -> Iterator[Plot]:
    """Every column of numbers is a kind of plot, with the main figures first."""
    numeric = (key for row in sweep.rows for key, cell in row.items() if type(cell) in (int, float))
    for column in dict.fromkeys([*main_figures(sweep), *numeric]):
        yield Plot(column, column, partial(_swept, sweep, column))


def _swept(sweep: Sweep, column: str, ax: Axes) -> None:
    """Draw a column against the first varied option, with a line for each setting of the others."""
    first, *others = sweep.varied
    lines: dict[str, list[tuple[object, float]]] = defaultdict(list)
    for row in sweep.rows:
        if row[column] is not None:
            value = row[first] if isinstance(row[first], int | float) else literal(row[first])
            lines[", ".join(f"{key}={row[key]}" for key in others)].append((value, row[column]))
    for index, (label, points) in enumerate(lines.items()):
        ax.plot(*zip(*points, strict=True), label=literal(label), **point_style(index))
    ax.set(xlabel=literal(first), ylabel=literal(column))
