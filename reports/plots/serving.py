"""Plots of plans, simulations, fleets and sweeps."""

from itertools import groupby

import numpy as np
from matplotlib.axes import Axes

from ...models.base.ops import Floats
from ...models.scenarios.serving import TARGET_NAMES
from ...planners.serving.results import Plan
from ...planners.sweeps.sweep import Sweep
from ...sim.fleet.results import FleetRun
from ...sim.metrics.results import LATENCY_KEYS, Simulation
from ..text.serving import PHASES
from .drawing import bars, limit, line, literal, logarithmic, point

_SHARES = np.linspace(0, 100, 1001)
_MOST_POINTS = 120


def latency(run: Simulation, ax: Axes) -> None:
    requests, targets = run.per_request(), run._details.targets
    for index, name in enumerate(("ttft", "tpot")):
        if len(times_ms := requests[LATENCY_KEYS[name][0]].dropna()):
            ax.plot(
                np.percentile(times_ms, _SHARES), _SHARES, label=TARGET_NAMES[name], **line(index)
            )
        if target_s := getattr(targets, name):
            ax.axvline(target_s * 1e3, **limit(f"{TARGET_NAMES[name]} target", index))
    ax.set(xlabel="latency, ms", ylabel="requests at or below it, %", ylim=(0, 101))
    logarithmic(ax, "x")


def request_time(run: Simulation, ax: Axes) -> None:
    least_s = 1e-3 * sum(run.request_time_s.values())
    spent_s = {PHASES[name]: s for name, s in run.request_time_s.items() if s > least_s}
    bars(ax, spent_s, "a request's mean time, s")


def _clock(ax: Axes, times_s: Floats) -> Floats:
    end_s = times_s[-1]
    unit, size_s = ("hours", 3600) if end_s > 7200 else ("minutes", 60) if end_s > 600 else ("s", 1)
    ax.set_xlabel(f"time, {unit}")
    return times_s / size_s


def load(run: Simulation, ax: Axes) -> None:
    table = run.over_time()
    times = _clock(ax, table.time_s.to_numpy())
    for index, name in enumerate(("running", "waiting")):
        ax.plot(times, table[name], label=name, **line(index))
    ax.set(ylabel="requests", ylim=(0, None))


def frontier(plan: Plan, ax: Axes) -> None:
    """Against the time per token, unless only the first token has a target."""
    name, rank = "tpot" if "tpot" in plan.targets_ms else "ttft", f"p{plan.percentile:g}"
    options = sorted([*plan.options, *(plan.frontier or [])], key=lambda option: option.gpu)
    for index, (gpu, own) in enumerate(groupby(options, key=lambda option: option.gpu)):
        same = list(own)
        times_ms = [getattr(option, f"{name}_ms")[rank] or 0 for option in same]
        costs_usd = [option.usd_per_million_output_tokens or 0 for option in same]
        ax.scatter(times_ms, costs_usd, s=50, label=literal(gpu), **point(index))
    if name in plan.targets_ms:
        ax.axvline(plan.targets_ms[name], **limit("target"))
    ax.set(xlabel=f"{rank} {TARGET_NAMES[name]}, ms", ylabel="USD per million output tokens")
    ax.set(xlim=(0, 1.05 * ax.get_xlim()[1]), ylim=(0, 1.1 * ax.get_ylim()[1]))


def _over_the_day(run: FleetRun, ax: Axes, columns: dict[str, str], scale: float = 1) -> None:
    """Ticks are joined into means. Power also shows its range, since its peaks matter."""
    table = run.over_time()
    joined = table.groupby(table.index // -(-len(table) // _MOST_POINTS))
    times = _clock(ax, joined.time_s.mean().to_numpy())
    for index, (column, label) in enumerate(columns.items()):
        style, own = line(index), joined[column]
        ax.plot(times, own.mean() * scale, label=literal(label), **style)
        if column == "power_w" and len(joined) < len(table):
            ends = (own.min() * scale, own.max() * scale)
            ax.fill_between(times, *ends, color=style["color"], alpha=0.25, lw=0, label="its range")


def fleet_gpus(run: FleetRun, ax: Axes) -> None:
    _over_the_day(run, ax, {"gpus": "paid for"})
    ax.axhline(run.gpus, **limit("the whole fleet"))
    ax.set(ylabel="GPUs", ylim=(0, 1.05 * run.gpus))


def fleet_power(run: FleetRun, ax: Axes) -> None:
    _over_the_day(run, ax, {"power_w": "drawn"}, 1e-3)
    ax.axhline(run.nameplate_w / 1e3, **limit("nameplates"))
    for budget in (each for each in run.budgets if each.scope == "row"):
        ax.axhline(budget.budget_w / 1e3, **limit("the row's budget", 1))
    ax.set(ylabel="power with the hosts, kW", ylim=(0, 1.05 * ax.get_ylim()[1]))


def fleet_traffic(run: FleetRun, ax: Axes) -> None:
    columns = {
        column: f"{column.removesuffix(ending).rstrip('._')} {label}".strip()
        for ending, label in (("arrivals_per_s", "arriving"), ("misses_per_s", "missing a target"))
        for column in run.over_time()
        if column.endswith(ending)
    }
    _over_the_day(run, ax, columns)
    ax.set(ylabel="requests a second", ylim=(0, None))


def swept(sweep: Sweep, column: str, ax: Axes) -> None:
    """Against the first varied key, with a line for each combination of the others."""
    first, *others = sweep.varied
    lines: dict[str, list[tuple[object, float]]] = {}
    for row in (row for row in sweep.rows if row[column] is not None):
        value = row[first] if isinstance(row[first], int | float) else literal(row[first])
        label = ", ".join(f"{key}={row[key]}" for key in others)
        lines.setdefault(label, []).append((value, row[column]))
    for index, (label, spots) in enumerate(lines.items()):
        ax.plot(*zip(*spots, strict=True), label=literal(label), **line(index) | point(index))
    ax.set(xlabel=literal(first), ylabel=literal(column))
