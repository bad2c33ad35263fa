"""Makes the changes that a `WhatIf` asks for, and replays the result."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from ....estimators.traces.factors import Factors
from ....estimators.traces.source import possible_gpus
from ....models.base.errors import InputError, flag
from ....models.hardware.devices import Device, load_device
from ....models.records.calibration import Calibration
from ....models.replay.what_if import WhatIf
from ..graph import NodeKind, TraceGraph
from ..moving import Move, Moved, Replay, Resized, move, replay_moved
from ..run import Schedule, replay
from ..warm_up import warmed_up
from .batch import Batch, scaled_batch
from .chains import Chain, chosen_chains
from .columns import kernel_kinds, signatures, synchronisations
from .cpu import CpuTimes
from .fusion import fused
from .host import with_cuda_graphs, with_host_speed
from .overhead import profiler_overhead_us, without_profiler
from .speed_ups import kernels_named, sped_up
from .stalls import (
    slowest_rank,
    with_level_rank,
    with_pinned_copies,
    within_pageable_uploads,
    without_synchronisations,
)

Edit = Callable[[TraceGraph], TraceGraph]

_NEED_A_GPU = ("cuda_graphs", "without_syncs", "pinned_copies")
_FUSION_DEVIATION = 0.4  # of the log of a fused kernel's time
_NOTABLE_OVERHEAD = 0.05  # of the span


@dataclass(frozen=True)
class Outcome:
    """A trace, replayed after the changes."""

    replay: Replay
    graph: TraceGraph
    schedule: Schedule
    unedited: TraceGraph  # on the target and at the new batch, but before what `edited` does
    baseline_us: float  # the span without the changes, on the same terms
    source: Device | None  # that made the trace, or is taken to have
    target: Device | None  # that it then runs on
    resized: Resized | None  # what another batch did
    warnings: list[str]


def apply_what_if(
    graph: TraceGraph, what_if: WhatIf, source: Device | None, calibration: Calibration
) -> Outcome:
    """Replay a graph with the changes. `source` is the device that ran the trace, if known.

    With no change it repeats the trace. With any, a CPU's trace first loses the profiler's time.
    """
    given = what_if.given()
    is_cpu = not graph.is_on_gpu.any()
    edits = replace(what_if.hardware, host_speed=None).given()
    if is_cpu and (stray := [*(key for key in _NEED_A_GPU if key in given), *edits]):
        raise InputError(f"{flag(stray[0])} needs a trace in which a GPU ran. Drop it.")
    unchanged = graph
    if is_cpu and given:
        unchanged, graph = unedited_on_cpu(graph, WhatIf(), source), without_profiler(graph)
    baseline = replay(unchanged, fast=True) if given else None
    target = load_device(what_if.to_gpu) if what_if.to_gpu else source
    is_moved = target or what_if.to_dtype or what_if.hardware.edits_gpu or what_if.scale_batch != 1
    possible = possible_gpus(graph.traces, target) if is_moved and not (source or is_cpu) else []
    if possible:
        source, target = possible[0], target or possible[0]
    if what_if.hardware.edits_gpu:
        if not target:
            raise InputError("The trace's GPU is not known, so it cannot be edited. Add --gpu.")
        target = replace(what_if.hardware, host_speed=None).edited(target)

    batch = None
    if what_if.scale_batch != 1:
        batch = scaled_batch(graph, what_if.scale_batch, what_if.traced_batch)
    resized = batch.resized if batch else None
    dtype = None if is_cpu else what_if.to_dtype
    moved = move(graph, Move(source, target, dtype, possible), calibration, resized)
    chains = chosen_chains(graph, what_if.fuse)
    if is_cpu and given:
        moved = _scaled(moved, _cpu_factors(graph, what_if, source, batch, chains))
    if chains:
        unsure = np.zeros(len(graph))
        unsure[np.concatenate([c.nodes[~c.is_heavy] for c in chains])] = _FUSION_DEVIATION
        moved = _scaled(moved, Factors(np.ones(len(graph)), unsure, unsure))
    found, changed, schedule = replay_moved(
        moved,
        _edit(graph, what_if, target, chains),
        host_is_known=what_if.hardware.host_speed is not None,
    )
    warnings = [*moved.warnings, *_warnings(graph, what_if, batch, chains)]
    if not is_cpu:
        warnings += _overhead_warnings(graph, baseline or schedule)
    elif given:
        warnings.append(
            "Both spans are without the profiler's own time. On a CPU, page faults can move a "
            "step by a third from one process to the next, so time the change before you rely "
            "on a small gain."
        )
    baseline_us = (baseline or schedule).span_us
    return Outcome(
        found, changed, schedule, moved.graph, baseline_us, source, target, resized, warnings
    )


def edited(graph: TraceGraph, what_if: WhatIf, device: Device | None = None) -> TraceGraph:
    """Make only the changes that need no estimates: all but the GPU, precision and batch.

    This is quick, and may be given an `Outcome`'s `unedited` graph, to try other changes.
    """
    return _edit(graph, what_if, device, chosen_chains(graph, what_if.fuse))(graph)


def unedited_on_cpu(graph: TraceGraph, what_if: WhatIf, device: Device | None) -> TraceGraph:
    """Return an `Outcome`'s `unedited` graph for a CPU's trace. There, `--fuse` changes it too."""
    graph = without_profiler(graph)
    batch = scaled_batch(graph, what_if.scale_batch, what_if.traced_batch)
    chains = chosen_chains(graph, what_if.fuse)
    return graph.scaled(_cpu_factors(graph, what_if, device, batch, chains).factor)


def _edit(graph: TraceGraph, what_if: WhatIf, device: Device | None, chains: list[Chain]) -> Edit:
    """Return those changes as one function of any graph with these nodes.

    Waits go before graphs are captured, since they would break a capture.
    """
    edits: list[Edit] = [warmed_up] * what_if.warmed_up
    if what_if.level_ranks:
        if len(graph.traces) < 2:
            raise InputError("--level-ranks needs the traces of two ranks or more. Give them all.")
        edits.append(partial(with_level_rank, rank=slowest_rank(replay(graph, fast=True))))
    if chains:
        edits.append(partial(fused, chains=chains))
    for name, speed in what_if.speed_up:
        chosen = kernels_named(graph, name, "--speed-up")
        edits.append(partial(sped_up, chosen=chosen, speed=speed))
    if what_if.pinned_copies:
        edits.append(partial(with_pinned_copies, device=device))
    if what_if.without_syncs:
        chosen = synchronisations(graph) & ~within_pageable_uploads(graph)
        edits.append(partial(without_synchronisations, chosen=chosen))
    if what_if.cuda_graphs:
        edits.append(partial(with_cuda_graphs, is_pinned=what_if.pinned_copies))
    if host_speed := what_if.hardware.host_speed:
        edits.append(partial(with_host_speed, speed=host_speed))
    return lambda given: reduce(lambda so_far, edit: edit(so_far), edits, given)


def _cpu_factors(
    graph: TraceGraph,
    what_if: WhatIf,
    device: Device | None,
    batch: Batch | None,
    chains: list[Chain],
) -> Factors:
    """Return what the changes do to a CPU's operators, before any are fused."""
    is_inner = np.zeros(len(graph), bool)
    for chain in chains:
        is_inner[chain.nodes[:, :-1]] = True
    cpu = _profiled_cpu(graph, what_if.to_dtype, device) if what_if.to_dtype else None
    return CpuTimes(graph, batch or scaled_batch(graph, 1)).factors(is_inner, cpu)


def _profiled_cpu(graph: TraceGraph, dtype: str, device: Device | None) -> Device:
    """Return the CPU, if enough is known to change the precision of its trace."""
    if dtype != "bf16" or not any(call.inputs for call in signatures(graph)[0]):
        raise InputError(
            f"--to-dtype {dtype}: a CPU's trace can only go from fp32 to bf16, and needs "
            "record_shapes=True for that."
        )
    if not (device and device.is_cpu and device.bf16_tflops):
        raise InputError(
            "--to-dtype bf16: CPUs differ too much in that type to guess. Measure this one with "
            "`roofcast profile --device cpu --out cpu.csv --budget 1s`, and add --gpu cpu.toml."
        )
    return device


def _scaled(moved: Moved, factors: Factors) -> Moved:
    """Apply further factors, whose errors are independent of those that it has.

    On a CPU the errors of all kinds move together, since one heap and one host cause them.
    """
    factor, below, above = moved.factors
    return replace(
        moved,
        graph=moved.graph.scaled(factors.factor),
        factors=Factors(
            factor * factors.factor, np.hypot(below, factors.below), np.hypot(above, factors.above)
        ),
        kernel_kind=np.maximum(kernel_kinds(moved.graph), 0) * moved.graph.is_on_gpu,
    )


def _warnings(
    graph: TraceGraph, what_if: WhatIf, batch: Batch | None, chains: list[Chain]
) -> list[str]:
    said = []
    if batch and batch.traced is None:
        said.append(
            "The trace has no shapes, so all work but the optimizer's and the gradients' "
            "collectives is taken to grow with the batch. Record with record_shapes=True."
        )
    elif batch and not what_if.traced_batch:
        said.append(
            f"From its shapes, the trace's batch is taken to be {batch.traced}. If it is not, "
            "give --traced-batch."
        )
    if batch and batch.traced and batch.traced * what_if.scale_batch < 1:
        said.append(f"--scale-batch {what_if.scale_batch:g} leaves a batch of less than 1.")
    if any(np.isnan(chain.outer_bytes).any() for chain in chains):
        said.append(
            "Some fused kernels have no recorded shapes, so their chains take as long as their "
            "slowest kernel."
        )
    if what_if.cuda_graphs and not (graph.kind == NodeKind.LAUNCH).any():
        said.append("The trace has no launches, so CUDA graphs change nothing in it.")
    return said


def _overhead_warnings(graph: TraceGraph, baseline: Schedule) -> list[str]:
    path = baseline.critical_path
    host_us = graph.duration_us[path] @ graph.is_host[path]
    overhead_us = max(map(profiler_overhead_us, graph.traces))
    if min(overhead_us, float(host_us) / 2) <= _NOTABLE_OVERHEAD * baseline.span_us:
        return []
    return [
        f"The profiler itself added about {overhead_us / 1000:,.1f} ms or more to the host's time. "
        "Without it the host limits less, and changes to the host gain less. Record without "
        "stacks and shapes to judge those."
    ]
