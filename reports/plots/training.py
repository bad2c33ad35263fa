"""Plots of memory, and of a training step."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from matplotlib.axes import Axes

from ...estimators.memory.timeline import Moment
from ...models.base.units import GIB, MIB
from ...planners.training.results import TrainingOption
from ...sim.training.ranks import pipeline_passes
from ..text.memory import PART_LABELS
from ..text.training import SPENT
from .drawing import COLOURS, bars, limit, line

_MOST_PASSES = 32  # forward, on a stage; more could not be told apart


def _unit(size_bytes: float) -> tuple[str, float]:
    return ("GiB", GIB) if size_bytes >= GIB else ("MiB", MIB)


def memory_parts(at_peak: Mapping[str, int], capacity_bytes: int | None, ax: Axes) -> None:
    unit, unit_bytes = _unit(total_bytes := sum(at_peak.values()))
    sizes = {PART_LABELS.get(part, part): size / unit_bytes for part, size in at_peak.items()}
    bars(ax, sizes | {"total": total_bytes / unit_bytes}, f"on each GPU at the peak, {unit}")
    if capacity_bytes and capacity_bytes < 10 * total_bytes:
        ax.axvline(capacity_bytes / unit_bytes, **limit("the GPU's memory"))


def memory_over_time(moments: Sequence[Moment], ax: Axes) -> None:
    unit, unit_bytes = _unit(max(moment.reserved_bytes for moment in moments))
    for index, name in enumerate(("allocated", "reserved")):
        sizes = [getattr(moment, f"{name}_bytes") / unit_bytes for moment in moments]
        ax.plot(sizes, label=name, **line(index))
    start = 0
    for index, (phase, own) in enumerate(groupby(moment.phase for moment in moments)):
        end = start + len(list(own))
        ax.axvspan(start, end, color="black", alpha=0.06 * (index % 2), lw=0)
        if end - start > len(moments) / 25:
            upright = {"rotation": 90, "ha": "center", "transform": ax.get_xaxis_transform()}
            ax.text((start + end) / 2, 0.02, phase, upright)
        start = end
    ax.set(xlabel="tensors made so far", ylabel=f"memory, {unit}", xlim=(0, start), ylim=(0, None))


def step_time(option: TrainingOption, ax: Axes) -> None:
    spent_s = {SPENT[name]: s for name, s in option.time_s.items() if s > 5e-4 * option.step_s}
    bars(ax, spent_s, "time of a step, s")


def pipeline(option: TrainingOption, ax: Axes) -> None:
    plan = option._step.plan
    rounds = max(_MOST_PASSES // (option.pp * option.virtual_stages), 2)
    shown = min(plan.passes, rounds * option.pp)
    for stage, passes in enumerate(pipeline_passes(plan, option._step.spent_s.sum(axis=1), shown)):
        for is_backward, name in enumerate(("forward", "backward")):
            ax.broken_barh(
                [(p.start_s, p.end_s - p.start_s) for p in passes if p.is_backward == is_backward],
                (stage - 0.4, 0.8),
                facecolor=COLOURS[is_backward],
                edgecolor="white",
                linewidth=0.3,
                label=name * (stage == 0),
            )
    cut = f", with {shown:,} of its {plan.passes:,} micro-batches" * (shown < plan.passes)
    ax.set(xlabel=f"time in a step{cut}, s", ylabel="pipeline stage", ylim=(option.pp - 0.5, -0.5))
    ax.set_yticks(range(0, option.pp, -(-option.pp // 16)))
