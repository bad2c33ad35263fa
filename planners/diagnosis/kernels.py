"""Lists a graph's kernels and chains, with gains that come from replays."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...profilers.traces.gpu_trace import GpuTrace
from ...profilers.traces.timeline import FusionChain, RankedKernel, fusion_chains, ranked_kernel
from ...sim.replay.graph import NodeKind, TraceGraph
from ...sim.replay.what_ifs.chains import find_chains
from ...sim.replay.what_ifs.speed_ups import sped_up
from .path import Path
from .trials import affordable_replays, gain_us


def cpu_kernels(path: Path) -> list[RankedKernel]:
    """Rank the operators of a trace with no GPU work by their share of the critical path."""
    graph = path.graph
    is_kernel, count = graph.kind == NodeKind.KERNEL, len(graph.names)
    calls = np.bincount(graph.name[is_kernel], minlength=count)
    times_us = np.bincount(graph.name, graph.duration_us * is_kernel, count)
    on_path_us = np.bincount(graph.name[path.nodes], path.own_us * is_kernel[path.nodes], count)
    shares = on_path_us / (path.span_us or 1)
    return [
        ranked_kernel(
            graph.names[name], int(calls[name]), float(times_us[name]), float(shares[name])
        )
        for name in np.lexsort((-times_us, -shares))
        if calls[name]
    ]


def with_replayed_gains(kernels: list[RankedKernel], path: Path) -> list[RankedKernel]:
    """Replace the speed-ups by those of replays.

    Once no more replays are affordable, a kernel's time on the path stands in, as an upper bound.
    """
    graph, left = path.graph, affordable_replays(path.graph)
    index, is_work = {name: place for place, name in enumerate(graph.names)}, graph.is_work
    found = []
    for kernel in kernels:
        chosen = is_work & (graph.name == index.get(kernel.name, -1))
        on_path_us = path.time_us(chosen)
        gains_us = [on_path_us / 2, on_path_us]
        if on_path_us and left >= 2:
            gains_us = [gain_us(path, sped_up(graph, chosen, speed)) for speed in (2, math.inf)]
            left -= 2
        halved, gone = (1 - each_us / (path.span_us or 1) for each_us in gains_us)
        limit = 1 / gone if gone > 1e-9 else None
        found.append(replace(kernel, speedup_if_halved=1 / halved, speedup_limit=limit))
    return found


def repeated_chains(traces: Sequence[GpuTrace]) -> list[FusionChain]:
    """Return the chains that were measured to repeat, summed over the ranks."""
    alike = defaultdict(list)
    for chain in (chain for trace in traces for chain in fusion_chains(trace)):
        alike[tuple(chain.kernels)].append(chain)
    found = [
        FusionChain(
            list(kernels),
            sum(each.repeats for each in own),
            sum(each.launches_saved for each in own),
            sum(each.saved_bytes or 0 for each in own) or None,
        )
        for kernels, own in alike.items()
    ]
    return sorted(found, key=lambda chain: -chain.launches_saved)


def listed_chains(graph: TraceGraph, top: int) -> list[FusionChain]:
    """Return the first chains, in the order in which `--fuse` numbers them."""
    return [
        FusionChain(chain.kernels, chain.repeats, chain.launches_saved, chain.saved_bytes)
        for chain in find_chains(graph)[:top]
    ]
