"""Says where the host's time on the critical path goes."""

import numpy as np

from ...profilers.traces.gpu_trace import GpuTrace, Ids, Numbering, take
from .path import Path


def host_shares(path: Path) -> list[tuple[str, float]]:
    """Return the outermost operators' shares of that time, by name and with the largest first.

    The rest is between the operators that launch work or compute.
    """
    graph, numbers = path.graph, Numbering()
    is_host = graph.is_host[path.nodes]
    is_computing = graph.is_work & ~graph.is_on_gpu
    names, times_us = [], []
    for rank, trace in enumerate(graph.traces):
        operators, outermost = trace.operators, _outermost(trace)
        count, is_own = len(outermost) + 1, graph.rank == rank
        place = take(outermost, np.where(is_own, graph.operator, -1)) + 1
        on_path_us = np.bincount(place[path.nodes], path.own_us * is_host, count)[1:]
        # The time before a call has that call's operator, even if most of it was spent outside.
        computing_us = np.bincount(place, graph.duration_us * is_computing, count)[1:]
        times_us.append(np.clip(operators.duration_us - computing_us, 0, on_path_us))
        labels = (each.name.rpartition("evaluate_function: ")[2] for each in operators.signatures)
        names.append(np.array([numbers[label] for label in labels], np.int64)[operators.signature])
    sums_us = np.bincount(np.concatenate(names), np.concatenate(times_us), len(numbers))
    shares = sums_us / (path.own_us[is_host].sum() or 1)
    return sorted(zip(numbers, shares.tolist(), strict=True), key=lambda pair: -pair[1])


def loading_share(trace: GpuTrace) -> float:
    """Return the share of a trace in which it waits for a DataLoader."""
    operators = trace.operators
    loads = operators.named(lambda name: "(DataLoader)" in name)
    if not loads.any():
        return 0.0
    traced_us = operators.end_us.max() - operators.start_us.min()
    return float(operators.duration_us[loads].sum() / (traced_us or 1))


def _outermost(trace: GpuTrace) -> Ids:
    operators = trace.operators
    is_operator = ~operators.is_annotation
    return operators.nearest(
        is_operator & (take(operators.nearest(is_operator), operators.parent) < 0)
    )
