"""Fuses chains of kernels: each moves only its outer bytes, and is launched once."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ....models.base.ops import Floats
from ....profilers.traces.gpu_trace import Flags
from ..graph import TraceGraph
from .chains import Chain
from .columns import between, launches, without
from .cpu import OPERATOR_US

_LEAST_KERNEL_US = 2.0  # on a GPU, of a kernel that moves next to nothing
_FUSED_ARITHMETIC = 0.6  # of its time alone, since a core overlaps the operators of one loop


def fused(graph: TraceGraph, chains: Iterable[Chain]) -> TraceGraph:
    """Give each chain's first kernel the fused time, and remove the rest and their launches.

    A run that overlaps one of an earlier chain is left out.
    """
    duration_us = graph.duration_us.copy()
    is_on_gpu = graph.is_on_gpu
    is_taken, is_absorbed = np.zeros((2, len(graph)), bool)
    ends = [np.zeros((0, 2), np.int32)]
    for chain in chains:
        runs = ~is_taken[chain.nodes].any(axis=1)
        nodes = chain.nodes[runs]
        fused_us = _on_gpu_us if is_on_gpu[chain.nodes[0, 0]] else _on_cpu_us
        duration_us[nodes[:, 0]] = fused_us(
            duration_us[nodes], chain.own_bytes[runs], chain.outer_bytes[runs], chain.is_heavy[runs]
        )
        is_taken[nodes] = is_absorbed[nodes[:, 1:]] = True
        ends.append(nodes[:, [0, -1]])

    # The host's time goes too, from a chain's first launch to its last. A CPU has no launches.
    launch = launches(graph)
    issuers = np.where(is_on_gpu, launch, np.arange(len(graph)))[np.concatenate(ends)]
    by_lane = np.argsort(graph.lane, kind="stable")
    places = np.argsort(by_lane)[issuers[(issuers >= 0).all(axis=1)]]
    is_within = np.zeros(len(graph), bool)
    is_within[by_lane] = between(len(graph), *places.T)
    # Work for other streams may be launched in between.
    is_within[launch[(launch >= 0) & ~is_absorbed]] = False
    return without(replace(graph, duration_us=duration_us), is_absorbed | is_within)


def _on_gpu_us(times_us: Floats, own_bytes: Floats, outer_bytes: Floats, is_heavy: Flags) -> Floats:
    """Move the outer bytes at the speed at which the light kernels moved theirs.

    The result is no faster than the slowest kernel, which is all that is known without shapes. A
    heavy kernel, such as a GEMM, keeps its time, and the rest become its epilogue.
    """
    least_us = np.minimum(times_us.min(axis=1), _LEAST_KERNEL_US)
    moving_us = ((times_us - least_us[:, None]) * ~is_heavy).sum(axis=1)
    heavy_us = (times_us * is_heavy).sum(axis=1)
    left_us = moving_us * _share_left(own_bytes, outer_bytes, is_heavy)
    return np.array(np.fmax(np.maximum(heavy_us, least_us) + left_us, times_us.max(axis=1)))


def _on_cpu_us(times_us: Floats, own_bytes: Floats, outer_bytes: Floats, is_heavy: Flags) -> Floats:
    """Save the traffic of the inner tensors, and keep most of the arithmetic.

    The operator that moves its bytes fastest is taken to do nothing else. The last one keeps the
    rest of its time, which holds the page faults of the result.
    """
    least_us = np.minimum(times_us.min(axis=1), OPERATOR_US)
    busy_us = times_us - least_us[:, None]
    light_bytes = own_bytes * ~is_heavy
    is_large = light_bytes > 0.25 * light_bytes.max(axis=1, keepdims=True)
    us_per_byte = np.divide(busy_us, own_bytes, out=np.full(busy_us.shape, np.inf), where=is_large)
    best = np.nan_to_num(us_per_byte.min(axis=1), posinf=0)
    moving_us = np.minimum(busy_us, best[:, None] * light_bytes)
    saved_us = moving_us.sum(axis=1) * (1 - _share_left(own_bytes, outer_bytes, is_heavy))
    saved_us += (busy_us * ~is_heavy - moving_us)[:, :-1].sum(axis=1) * (1 - _FUSED_ARITHMETIC)
    known_us = least_us + busy_us.sum(axis=1) - saved_us
    return np.where(
        np.isnan(known_us), _on_gpu_us(times_us, own_bytes, outer_bytes, is_heavy), known_us
    )


def _share_left(own_bytes: Floats, outer_bytes: Floats, is_heavy: Flags) -> Floats:
    """Return the share of the light kernels' traffic that remains."""
    light_bytes = (own_bytes * ~is_heavy).sum(axis=1)
    saved_bytes = own_bytes.sum(axis=1) - outer_bytes
    return np.asarray(np.clip(1 - saved_bytes / np.maximum(light_bytes, 1), 0, 1))
