"""The diagnosis of a replayed trace as text: the verdict first, and what to change last."""

import statistics
from collections import Counter

from ....models.base.units import plural
from ....planners.diagnosis.changes import LEAST_GAIN
from ....planners.diagnosis.results import NO_STEP, Breakdown, DiagnosedTrace, Diagnosis, Stall
from ...formatting import lines, microseconds, paragraph, sections, table, titled
from ..inspection import file_headline, short_name, trace_headline
from .measured import measured_text

_LIMIT_NAMES = {"host": "the host", "memory": "memory bandwidth"}
_STEPS_SHOWN = 4
_STALLS_SHOWN = 3
_NOTABLE_SHARE = 0.1
_STEP_WIDTH = 32  # characters


def diagnosis_text(found: DiagnosedTrace) -> str:
    """Show what bounds the run, what holds it up, what was measured, and the best changes."""
    title, notes = f"Format: {found.format}", paragraph(*found.warnings) if found.warnings else ""
    if not found.replay.span_us:
        return sections(title, notes)
    diagnosis = found.diagnosis
    holdups = [*_stalls(diagnosis, found._is_brief), _ranks(diagnosis)]
    return sections(
        title,
        lines(paragraph(*_verdict(found)), _warm_up(found)),
        _parts(diagnosis),
        lines(*(paragraph(each) for each in holdups if each)),
        measured_text(found),
        notes,
        _changes(found),
    )


def diagnosis_headline(found: DiagnosedTrace) -> list[str]:
    """Headline a trace with how busy its GPU was, or with its span, and then the verdict."""
    if not found.replay.span_us:
        return file_headline(found)
    span = microseconds(found.replay.span_us)
    if found.what_ifs:
        return [f"With {found.what_ifs}, the run would take {span}", *_verdict(found)]
    title = trace_headline(found)[0] if found.bound_by else f"The run takes {span} on the CPU"
    return [title, *_verdict(found)]


def _verdict(found: DiagnosedTrace) -> list[str]:
    diagnosis, replay = found.diagnosis, found.replay
    span = microseconds(replay.span_us)
    if found.what_ifs:
        ends = f"{microseconds(replay.span_us_low)} to {microseconds(replay.span_us_high)}"
        interval = f" (90% interval: {ends})" * (replay.span_us_low < replay.span_us_high)
        said = [
            f"This is a projection. With {found.what_ifs}, the run would take {span}{interval}.",
            f"That is {found.speedup:.2f} times as fast as the {microseconds(found.baseline_us)} "
            f"it takes {'as traced' if found.bound_by else 'with the profiler off'}.",
            f"It would be {_bound(diagnosis)}.",
        ]
        if interval and found.bound_by:
            said.append(f"Shapes are known for {replay.modelled_share:.0%} of the kernels' time.")
    else:
        on = f" on {found.gpu}" if found.gpu else ""
        said = [
            f"The run is {_bound(diagnosis)}.",
            f"Replayed{on if found.bound_by else ' on the CPU'}, it takes {span}.",
        ]
        if diagnosis.bound_by == "host" and found.gpu_busy_us > _NOTABLE_SHARE * found.span_us:
            said.append(_idling(found))
    if (outside_us := found._schedule.wall_us - replay.span_us) > _NOTABLE_SHARE * replay.span_us:
        outside = microseconds(outside_us)
        said.append(f"The trace has {outside} more, before its first kernel or after its last.")
    return said


def _idling(found: DiagnosedTrace) -> str:
    share = 1 - (found.host_wait_us or 0) / (found.gpu_idle_us or 1)
    if share * found.gpu_idle_us < 2 * _NOTABLE_SHARE * found.span_us:
        return "The GPU finishes its work before the host has launched the next."
    return (
        f"But in {share:.0%} of the GPU's idle time its next work was already launched, so the "
        "trace may lack some of what kept it busy."
    )


def _warm_up(found: DiagnosedTrace) -> str:
    if not (warm := found.diagnosis.warm):
        return ""
    one_off = microseconds(found.diagnosis.one_off_us)
    example, warmed = "loading kernels or weights", "Warmed up"
    if not found.bound_by:
        example, warmed = "a first step's", "Warmed up and with the profiler off"
    return paragraph(
        f"One-off work, such as {example}, takes {one_off} of it.",
        f"{warmed}, it would take {microseconds(warm.time_us)} and be {_bound(warm)}.",
        "Costs and gains below are of that run. To measure it, record after a few steps.",
    )


def _bound(parts: Breakdown) -> str:
    (first, first_us), (second, second_us) = Counter(parts.parts_us).most_common(2)
    first, second = (_LIMIT_NAMES.get(limit, limit) for limit in (first, second))
    whole_us = parts.time_us or 1
    also = f", and by {second} for {second_us / whole_us:.0%}"
    bound = f"bound by {first} for {first_us / whole_us:.0%} of its time"
    return bound + also * (second_us > _NOTABLE_SHARE * whole_us)


def _parts(diagnosis: Diagnosis) -> str:
    """Tabulate a few steps, or the median and the slowest of many, and then the mean phases."""
    steps = [step for step in diagnosis.steps if step.name != NO_STEP]
    rows: list[tuple[str, Breakdown, int]] = [(step.name, step, 1) for step in diagnosis.steps]
    title = ""
    if len(steps) > _STEPS_SHOWN:
        median_us = statistics.median_low(step.time_us for step in steps)
        median = next(step for step in steps if step.time_us == median_us)
        slowest = max(steps, key=lambda step: step.time_us)
        rows = [("the median step", median, 1), ("the slowest step", slowest, 1)]
        title = paragraph(
            f"Of {len(steps):,} steps, the slowest is number {steps.index(slowest) + 1:,}, "
            f"{short_name(slowest.name)}."
        )
    counts = Counter(phase.name for step in diagnosis.steps for phase in step.phases)
    phases = [phase for phase in diagnosis.phases if phase.time_us > LEAST_GAIN * diagnosis.time_us]
    if len(rows) == len(phases) == 1:
        rows = [
            ("the trace" if phases[0].name == "other" else f"a {phases[0].name} step", diagnosis, 1)
        ]
    elif [phase.name for phase in phases] != ["other"]:
        for phase in phases:
            count = counts[phase.name]
            rows.append((phase.name + f", mean of {count:,}" * (count > 1), phase, count))
    parts = table(
        {
            "critical path": short_name(name, _STEP_WIDTH),
            "time": microseconds(own.time_us / count),
            **{limit: f"{each_us / own.time_us:.0%}" for limit, each_us in own.parts_us.items()},
        }
        for name, own, count in rows
    )
    return lines(parts, title)


def _stalls(diagnosis: Diagnosis, is_brief: bool) -> list[str]:
    least_us = LEAST_GAIN / 10 * (diagnosis.warm or diagnosis).time_us
    costly = [stall for stall in diagnosis.stalls if (stall.cost_us or 0) > least_us]
    if costly or not diagnosis.stalls:
        return [
            f"{_stall_name(stall)} cost{'s' * (stall.calls == 1)} {microseconds(stall.cost_us)}."
            for stall in costly[: _STALLS_SHOWN if is_brief else None]
        ]
    replayed = [stall for stall in diagnosis.stalls if stall.cost_us is not None]
    if not replayed:
        return []
    longest = max(replayed, key=lambda stall: stall.blocked_us)
    ending, when = "s" * (longest.calls == 1), " once warmed up" * bool(diagnosis.warm)
    return [
        f"{_stall_name(longest)} hold{ending} the host for {microseconds(longest.blocked_us)}, but "
        f"cost{ending} next to nothing{when}."
        + " Nor does any other stall cost much by itself."
        * (1 < len(replayed) == len(diagnosis.stalls))
    ]


def _stall_name(stall: Stall) -> str:
    counted = plural(stall.calls, stall.kind).replace("copys", "copies")
    name = f"The {stall.kind if stall.calls == 1 else counted}"
    if within := stall.operator or stall.call:
        name += f" in {short_name(within)}"
    return f"{name}, from {stall.source[-80:]}," if stall.source else name


def _ranks(diagnosis: Diagnosis) -> str:
    if not diagnosis.ranks:
        return ""
    slowest = max(diagnosis.ranks, key=lambda each: each.delaying_us)
    share = slowest.delaying_us / (diagnosis.warm or diagnosis).time_us
    if share < LEAST_GAIN:
        return f"The {plural(len(diagnosis.ranks), 'rank')} keep pace with each other."
    return (
        f"Rank {slowest.rank} is the slowest. On average, each other rank waits "
        f"{microseconds(slowest.delaying_us)} for it in collectives, or {share:.0%} of the run."
    )


def _changes(found: DiagnosedTrace) -> str:
    changes = found.diagnosis.changes
    if not changes:
        return paragraph(f"No change that was tried would gain even {LEAST_GAIN:.0%}.")
    title = "The change worth most" if len(changes) == 1 else "The changes worth most, each alone"
    steps = sum(step.name != NO_STEP for step in found.diagnosis.steps) or 1
    each = " a step" if steps > 1 else ""
    return lines(
        paragraph(f"{title}, with the option to {'add' if found.what_ifs else 'replay it'}:"),
        *(
            titled(
                f"{number}. {change.name}, to save {microseconds(change.gain_us / steps)}{each} "
                f"({1 - 1 / change.speedup:.0%}). {change.how}",
                change.options,
            )
            for number, change in enumerate(changes, 1)
        ),
    )
