"""Plots of memory, and of a training step."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby

import numpy as np
from matplotlib.axes import Axes

from ...estimators.memory.timeline import Moment
from ...models.base.units import GIB, MIB
from ...planners.memory.preflight import Memory
from ...planners.training.results import TrainingOption, TrainingPlan
from ...sim.training.ranks import run_passes
from ..text.terms import memory_part
from ..text.training import step_parts_s
from .drawing import COLOURS, Plot, bars, limit_style, literal, logarithmic, point_style

_MOST_PASSES = 32  # forward passes on a stage; more could not be told apart
_MOST_STAGE_LABELS = 16
_TIME_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60), ("s", 1))


def plan_plots(plan: TrainingPlan) -> Iterator[Plot]:
    """A training plan has the plots of its first option, after any that compares GPUs."""
    if plan.searched and (plan.options or plan.soonest) and "budget_usd" not in plan._values:
        caption = f"Cost against time for {plan.usd_for}, with 90% intervals"
        yield Plot("cost", caption, partial(_cost_against_time, plan))
    for best in plan.options[:1]:
        yield Plot(
            "time", "Where a step goes", partial(bars, step_parts_s(best), "time of a step, s")
        )
        yield Plot("memory", "Memory by part", partial(_memory_parts, best.at_peak, None))
        yield Plot("pipeline", "Each stage's passes; gaps are waits", partial(_pipeline, best))


def memory_plots(memory: Memory) -> Iterator[Plot]:
    """A traced module also has its memory over time."""
    parts = partial(_memory_parts, memory.at_peak, memory.capacity_bytes)
    yield Plot("memory", "Memory by part", parts)
    if memory.timeline:
        yield Plot("timeline", "Memory over time", partial(_memory_over_time, memory.timeline))


def _cost_against_time(plan: TrainingPlan, ax: Axes) -> None:
    """Each option lies on a line, since a slower run costs more in proportion."""
    options = [*plan.options, *plan.alternatives, *filter(None, [plan.soonest])]
    longest_s = max(each.run_s for each in options)
    unit, unit_s = next(each for each in _TIME_UNITS if longest_s >= 3 * each[1] or each[1] == 1)
    gpus = list(dict.fromkeys(each.gpu for each in options))
    for each in options:
        style = point_style(gpus.index(each.gpu))
        times = np.array([each.run_s_low, each.run_s, each.run_s_high]) / unit_s
        costs = times * (each.usd / times[1] if each.usd else each.gpus * unit_s / 3600)
        ax.plot(times, costs, "-", color=style["color"], alpha=0.35)
        is_tight = each.verdict != "fits"
        label = literal(each.gpu) + ", tight" * is_tight
        fill = "white" if is_tight else style["color"]
        ax.plot(times[1], costs[1], linestyle="", label=label, markerfacecolor=fill, **style)
        beside = {"textcoords": "offset points", "ha": "right", "color": style["color"]}
        ax.annotate(f"{each.gpus:,} x", (times[1], costs[1]), (-6, 3), **beside)
    if plan.deadline_s:
        ax.axvline(plan.deadline_s / unit_s, **limit_style("deadline"))
    logarithmic(ax, "xy")
    cost = "cost, USD" if options[0].usd else "GPU-hours"
    ax.set(xlabel=f"time, {unit}", ylabel=cost)


def _unit(size_bytes: float) -> tuple[str, float]:
    return ("GiB", GIB) if size_bytes >= GIB else ("MiB", MIB)


def _memory_parts(at_peak: Mapping[str, int], capacity_bytes: int | None, ax: Axes) -> None:
    """The GPU's capacity is left out where it would dwarf the bars."""
    total_bytes = sum(at_peak.values())
    unit, unit_bytes = _unit(total_bytes)
    sizes = {memory_part(part): size / unit_bytes for part, size in at_peak.items()}
    bars(sizes | {"total": total_bytes / unit_bytes}, f"on each GPU at the peak, {unit}", ax)
    if capacity_bytes and capacity_bytes < 10 * total_bytes:
        ax.axvline(capacity_bytes / unit_bytes, **limit_style("the GPU's memory"))


def _memory_over_time(moments: Sequence[Moment], ax: Axes) -> None:
    """Every other phase is shaded, and each is named if it is wide enough."""
    unit, unit_bytes = _unit(max(moment.reserved_bytes for moment in moments))
    ax.plot([moment.allocated_bytes / unit_bytes for moment in moments], label="allocated")
    ax.plot([moment.reserved_bytes / unit_bytes for moment in moments], label="reserved")
    start = 0
    for index, (phase, own) in enumerate(groupby(moment.phase for moment in moments)):
        end = start + len(list(own))
        ax.axvspan(start, end, color="black", alpha=0.06 * (index % 2), lw=0)
        if end - start > len(moments) / 25:
            upright = {"rotation": 90, "ha": "center", "transform": ax.get_xaxis_transform()}
            ax.text((start + end) / 2, 0.02, phase, upright)
        start = end
    ax.set(xlabel="tensors made so far", ylabel=f"memory, {unit}", xlim=(0, start), ylim=(0, None))


def _pipeline(option: TrainingOption, ax: Axes) -> None:
    """Draw each stage's forward and backward passes, in a step cut to a few micro-batches."""
    plan = option._step.plan
    rounds = max(_MOST_PASSES // (option.pp * option.virtual_stages), 2)
    shown = min(plan.micro_batches, rounds * option.pp)
    for stage, rank in enumerate(run_passes(plan, option._step.spent_s.sum(axis=1), shown)):
        for is_backward, name in enumerate(("forward", "backward")):
            own = [each for each in rank.timeline if each.is_backward == is_backward]
            ax.broken_barh(
                [(each.start_s, each.end_s - each.start_s) for each in own],
                (stage - 0.4, 0.8),
                facecolor=COLOURS[is_backward],
                edgecolor="white",
                linewidth=0.3,
                label=name,
            )
    cut = ""
    if shown < plan.micro_batches:
        cut = f", with {shown:,} of its {plan.micro_batches:,} micro-batches"
    ax.set(xlabel=f"time in a step{cut}, s", ylabel="pipeline stage", ylim=(option.pp - 0.5, -0.5))
    ax.set_yticks(range(0, option.pp, math.ceil(option.pp / _MOST_STAGE_LABELS)))
