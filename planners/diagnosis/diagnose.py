"""Replays the traces of one run with the what-ifs, and diagnoses the result."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ...fitting.commands.inspection import inspect_traces, tracing_gpu
from ...models.files import StrPath
from ...models.hardware.devices import Device
from ...models.records.calibration import Calibration
from ...models.replay.what_if import WhatIf
from ...profilers.formats import KINETO
from ...profilers.traces.gpu_trace import GpuTrace
from ...profilers.traces.ranks import read_ranks
from ...sim.replay.building import build_graph
from ...sim.replay.graph import TraceGraph
from ...sim.replay.moving import Move, move
from ...sim.replay.run import replay
from ...sim.replay.what_ifs.applying import Outcome, apply_what_if, edited, unedited_on_cpu
from .changes import Evidence, best_changes, options_text
from .kernels import cpu_kernels, listed_chains, repeated_chains, with_replayed_gains
from .limits import Limits, find_limits
from .path import Path
from .ranks import rank_waits
from .results import DiagnosedTrace, Diagnosis
from .stalls import find_stalls

# These are shares of the span.
_NOTABLE_WARM_UP = 0.05
_NOTABLE_MISS = 0.05


def diagnose_traces(
    paths: Sequence[StrPath],
    device: Device | None,
    what_if: WhatIf,
    calibration: Calibration,
    top: int,
    is_brief: bool,
) -> DiagnosedTrace:
    """Take files or folders as the ranks of one run, which `device` may be said to have made."""
    traces = read_ranks(paths)
    source = tracing_gpu(traces, device)
    measured = inspect_traces(KINETO.name, traces, source, calibration, top)
    graph = build_graph(traces)
    outcome = apply_what_if(graph, what_if, source, calibration)
    limits = find_limits(outcome, outcome.source, what_if.to_dtype)

    traced = Path(replay(graph, fast=True) if what_if.given() else outcome.schedule, limits.limit)
    kernels = measured.top_kernels or cpu_kernels(traced)[:top]
    doubts = _doubts(traces, traced.span_us)
    measured = replace(
        measured,
        warnings=[*doubts, *measured.warnings, *graph.assumptions, *outcome.warnings],
        top_kernels=kernels if doubts else with_replayed_gains(kernels, traced),
        chains=repeated_chains(traces)[:top],
    )

    # A CPU's trace loses the profiler's own time with any change, and so must what they improve on.
    is_profiled = not (graph.is_on_gpu.any() or what_if.given())

    def graph_of(tried: WhatIf) -> TraceGraph:
        """Return the graph that `apply_what_if` would, without its interval."""
        moved = outcome.unedited
        if not graph.is_on_gpu.any():
            moved = unedited_on_cpu(graph, tried, source)
        elif tried.to_dtype != what_if.to_dtype:
            asked = Move(outcome.source, outcome.target, tried.to_dtype)
            moved = move(graph, asked, calibration, outcome.resized).graph
        return edited(moved, tried, outcome.target)

    found = _diagnose(outcome, what_if, limits, graph_of, is_profiled)
    return DiagnosedTrace(
        **vars(measured),
        what_ifs=options_text(what_if),
        baseline_us=outcome.baseline_us,
        speedup=outcome.baseline_us / outcome.replay.span_us if outcome.replay.span_us else 1.0,
        replay=outcome.replay,
        diagnosis=replace(found, stalls=found.stalls[:top], chains=listed_chains(graph, top)),
        _graph=outcome.graph,
        _schedule=outcome.schedule,
        _limit=limits.limit,
        _is_brief=is_brief,
    )


def _doubts(traces: Sequence[GpuTrace], replayed_us: float) -> list[str]:
    """Warn if the unchanged replay does not repeat the span that was recorded."""
    spans_us = [float(each.end_us.max() - each.start_us.min()) for each in traces if each.names]
    if not any(spans_us) or abs(share := replayed_us / max(spans_us) - 1) <= _NOTABLE_MISS:
        return []
    return [
        f"Unchanged, the replay is {abs(share):.0%} {'longer' if share > 0 else 'shorter'} than "
        "the trace, which does not show all that its work waited for. Treat its figures as rough."
    ]


def _diagnose(
    outcome: Outcome,
    what_if: WhatIf,
    limits: Limits,
    graph_of: Callable[[WhatIf], TraceGraph],
    is_profiled: bool,
) -> Diagnosis:
    """Describe the replay. Where one-off work is a notable part, costs and gains leave it out."""
    path = Path(outcome.schedule, limits.limit)
    schedule = replay(graph_of(what_if), fast=True) if is_profiled else outcome.schedule
    usual, one_off_us = what_if, 0.0
    warmed = graph_of(warming := replace(what_if, warmed_up=True))
    if (warmed.duration_us != schedule.graph.duration_us).any():
        warm = replay(warmed, fast=True)
        one_off_us = max(schedule.span_us - warm.span_us, 0.0)
        if one_off_us > _NOTABLE_WARM_UP * schedule.span_us:
            schedule, usual = warm, warming
    steady = path if schedule is outcome.schedule else Path(schedule, limits.limit)
    stalls = find_stalls(steady, outcome.target, what_if.pinned_copies, outcome.schedule)
    ranks = rank_waits(schedule)
    slowest = max(ranks, key=lambda each: each.delaying_us, default=None)
    evidence = Evidence(usual, steady, limits, outcome.target, stalls, ranks)
    return Diagnosis(
        **vars(path.whole()),
        one_off_us=one_off_us,
        warm=None if usual is what_if else steady.whole(),
        steps=path.steps(),
        phases=path.phases(),
        stalls=stalls,
        slowest_rank=slowest.rank if slowest and slowest.delaying_us else None,
        ranks=ranks,
        chains=[],
        changes=best_changes(evidence, graph_of, what_if),
    )
