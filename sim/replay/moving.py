"""Moves a trace's graph to another GPU, precision or batch, and replays it with an interval."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from ...estimators.posterior import END_CHANCE, quantile
from ...estimators.traces.entries import Resized, kernel_factors, shape_signatures
from ...estimators.traces.factors import Factors
from ...estimators.traces.move import (
    Move,
    checked_gpus,
    host_deviation,
    host_speed,
    memory_warnings,
    vendor_warnings,
)
from ...estimators.traces.scaling import Scaler
from ...estimators.traces.source import assumption, source_deviations, traced_engine
from ...estimators.traces.transfers import collective_bytes, move_collectives, move_copies
from ...models.base.ops import Floats
from ...models.hardware.edits import base_device
from ...models.records.calibration import Calibration
from ...profilers.traces.gpu_trace import Ids, take
from .graph import NodeKind, TraceGraph
from .run import Schedule, replay
from .what_ifs.host import with_host_speed

__all__ = ["Move", "Moved", "Replay", "Resized", "move", "replay_moved"]

_OFF_PATH_WEIGHT = 0.1  # Work off the critical path counts this much, since it may come onto it.


@dataclass(frozen=True)
class Replay:
    """The span of a replayed trace, with its 90% interval."""

    gpu: str | None
    span_us: float
    span_us_low: float
    span_us_high: float
    modelled_share: float  # of the kernels' traced time, in kernels whose shape is known


@dataclass(frozen=True)
class Moved:
    """A graph with the nodes and edges of the traced one and new durations, and their error."""

    graph: TraceGraph
    gpu: str | None
    modelled_share: float
    factors: Factors  # that each node's duration was multiplied by
    kernel_kind: Ids  # each node's `KernelKind`, or 0; errors of one kind move together
    host_deviation: float = 0.0  # of the log of the host's times, if the machine is another
    warnings: list[str] = field(default_factory=list)


def move(
    graph: TraceGraph, asked: Move, calibration: Calibration, resized: Resized | None = None
) -> Moved:
    """Scale each kernel, copy and collective of a graph. `resized` has an entry for each node."""
    source, target = asked.source, asked.target or asked.source
    unmoved = Moved(
        graph,
        target.id if target else graph.traces[0].gpu_name or None,
        _modelled_share(graph),
        Factors.ones(len(graph)),
        np.zeros(len(graph), np.int64),
        warnings=[assumption(graph.traces[0], asked.possible)] if asked.possible else [],
    )
    if target == source and not asked.dtype and not (resized and graph.is_on_gpu.any()):
        return unmoved
    source, target = checked_gpus(asked, graph.traces)
    scaler = Scaler(source, target, calibration, asked.dtype, traced_engine(graph.traces))
    factors, kernel_kind = unmoved.factors, unmoved.kernel_kind
    waits = []
    for rank, trace in enumerate(graph.traces):
        nodes = np.flatnonzero((graph.rank == rank) & (graph.entry >= 0) & graph.is_work)
        entries = graph.entry[nodes]
        own = Resized(np.ones(len(trace.name)), np.full(len(trace.name), -1))
        if resized:
            own = own._replace(shapes=resized.shapes)
            own.work[entries], own.shape[entries] = resized.work[nodes], resized.shape[nodes]
        # A node lacks the time for which its kernel waited for another kernel or a traced rank.
        durations_us = trace.duration_us.copy()
        durations_us[entries] = graph.duration_us[nodes]
        working = replace(trace, duration_us=durations_us)
        found = kernel_factors(working, scaler, own)
        move_copies(working, scaler, own.work, found)
        waits += move_collectives(working, scaler, own.work, found, len(graph.traces))
        factors.put(nodes, found.at(entries))
        kernel_kind[nodes] = trace.kind[entries]
    is_elsewhere = base_device(source) != base_device(target)
    if is_elsewhere and asked.possible:
        for side, deviation in zip(factors[1:], source_deviations(asked.possible), strict=True):
            np.hypot(side, deviation, out=side, where=graph.is_work)
    scaled = graph.scaled(factors.factor)
    speed = host_speed(source, target)
    is_host_new = is_elsewhere and not (source.host_speed and target.host_speed)
    return replace(
        unmoved,
        graph=scaled if speed == 1 else with_host_speed(scaled, speed),
        host_deviation=host_deviation(calibration) if is_host_new else 0.0,
        warnings=[
            *unmoved.warnings,
            *scaler.retyped.notes,
            *waits[:1],
            *memory_warnings(graph.traces, source, target),
            *vendor_warnings(source, target, unmoved.modelled_share),
        ],
    )


def _modelled_share(graph: TraceGraph) -> float:
    """On a CPU, the kernels are operators, and a shape is known if their tensors are recorded."""
    known_us = all_us = 0.0
    for rank, trace in enumerate(graph.traces):
        if trace.names:
            is_known = (shape_signatures(trace) >= 0) | (collective_bytes(trace) > 0)
            times_us = trace.duration_us * trace.is_kernel
        else:
            nodes = (graph.rank == rank) & (graph.kind == NodeKind.KERNEL)
            is_known = take(trace.operators.column("input_bytes"), graph.operator[nodes]) >= 0
            times_us = graph.duration_us[nodes]
        known_us += times_us[is_known].sum()
        all_us += times_us.sum()
    return min(float(known_us / (all_us or 1)), 1.0)


def replay_moved(
    moved: Moved,
    edit: Callable[[TraceGraph], TraceGraph] = lambda graph: graph,
    *,
    host_is_known: bool = False,
) -> tuple[Replay, TraceGraph, Schedule]:
    """Replay a moved graph after an `edit` that keeps its nodes, and find the span's interval.

    Each end is a further replay at a design point: the likeliest errors that put the GPU's work at
    that quantile. A span follows the slower of the GPU and the host, so another machine's host is
    tried at its quantile too, alone and together with the GPU.
    """
    graph = edit(moved.graph)
    schedule = replay(graph)
    weights_us = graph.duration_us * _OFF_PATH_WEIGHT
    weights_us[schedule.critical_path] /= _OFF_PATH_WEIGHT
    host = graph.is_host * (0.0 if host_is_known else moved.host_deviation)
    spans_us = [schedule.span_us]
    for sign, deviations in ((-1, moved.factors.below), (1, moved.factors.above)):
        gpu = _design_point(deviations, weights_us, moved.kernel_kind)
        points = [each for each in (gpu, host) if each.any()]
        for point in points + [(gpu + host) / math.sqrt(2)] * (len(points) > 1):
            erred = moved.graph.scaled(np.exp(sign * quantile(END_CHANCE) * point))
            spans_us.append(replay(edit(erred), fast=True).span_us)
    found = Replay(moved.gpu, spans_us[0], min(spans_us), max(spans_us), moved.modelled_share)
    return found, graph, schedule


def _design_point(deviations: Floats, weights_us: Floats, kind: Ids) -> Floats:
    """Return the likeliest errors that add one deviation to the weighted sum of the durations."""
    by_kind = np.bincount(kind, deviations * weights_us)
    return np.asarray(deviations * (by_kind / (np.linalg.norm(by_kind) or 1))[kind])
