"""Works out where the time of a GPU trace went."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from .gpu_trace import GpuTrace, Ids, Shape, take
from .kinds import HEAVY, KernelKind, dtype_index

_LONGEST_CHAIN = 8  # kernels


@dataclass(frozen=True)
class GpuUsage:
    """How a trace's time divides, summed over its GPUs.

    Each GPU's span runs from the start of its first work to the end of its last.
    """

    span_us: float
    gpu_busy_us: float  # while a kernel or a copy runs
    gpu_idle_us: float
    host_wait_us: float | None  # idle time in which the next work had not yet been launched
    communication_us: float  # while a collective runs
    overlapped_us: float  # the part of that in which another kernel runs too
    tklqt_us: float | None  # total kernel launch and queue time, from each launch call to its start


@dataclass(frozen=True)
class RankedKernel:
    """All launches of one kernel, and what making it faster would gain."""

    name: str
    launches: int
    time_us: float
    share: float  # the share of the span in which it runs and nothing else does
    speedup_if_halved: float  # of the whole trace, by Amdahl's law
    speedup_limit: float | None  # the same if it took no time; None if nothing else takes any


@dataclass(frozen=True)
class FusionChain:
    """Kernels that follow each other again and again, and could be fused into one."""

    kernels: list[str]
    repeats: int
    launches_saved: int
    saved_bytes: int | None  # of the tensors between them, as far as their shapes are recorded


class _Segments:
    """Each GPU's timeline, cut wherever an entry starts or ends.

    Those moments are the edges. Of n entries, edge i is entry i's start and edge n + i its end.
    """

    def __init__(self, trace: GpuTrace) -> None:
        times_us = np.append(trace.start_us, trace.end_us)
        devices = np.tile(trace.device, 2)
        self.edges = np.lexsort((times_us, devices))  # the edge at which each segment ends
        is_same_gpu = np.diff(devices[self.edges], prepend=-1) == 0
        self.lengths_us = np.diff(times_us[self.edges], prepend=0) * is_same_gpu
        self.all_running = self.running(np.ones_like(trace.is_kernel))

    def running(self, chosen: np.ndarray) -> Ids:
        """Count the chosen entries that run in each segment."""
        changes = np.append(1 * chosen, -1 * chosen)[self.edges]
        return np.array(changes.cumsum() - changes)

    def total_us(self, chosen: np.ndarray) -> float:
        """Sum the lengths of the chosen segments."""
        return float(self.lengths_us[chosen].sum())


def gpu_usage(trace: GpuTrace) -> GpuUsage:
    """Divide a trace's time into busy, idle and communicating."""
    segments = _Segments(trace)
    communicates = trace.kind == KernelKind.COLLECTIVE
    is_idle = segments.all_running == 0
    is_sending = segments.running(trace.is_kernel & communicates) > 0
    is_computing = segments.running(trace.is_kernel & ~communicates) > 0
    delays_us = trace.start_us - trace.launched_us
    has_launches = not np.isnan(delays_us).all()
    # An idle segment ends at an entry's start. The host is to blame if it launched that so late.
    is_launched_within = np.tile(delays_us, 2)[segments.edges] < segments.lengths_us
    return GpuUsage(
        span_us=float(segments.lengths_us.sum()),
        gpu_busy_us=segments.total_us(~is_idle),
        gpu_idle_us=segments.total_us(is_idle),
        host_wait_us=segments.total_us(is_idle & is_launched_within) if has_launches else None,
        communication_us=segments.total_us(is_sending),
        overlapped_us=segments.total_us(is_sending & is_computing),
        # The sum can be negative where the host's clock and the GPU's disagree.
        tklqt_us=max(float(np.nansum(delays_us[trace.is_kernel])), 0.0) if has_launches else None,
    )


def ranked_kernel(name: str, launches: int, time_us: float, share: float) -> RankedKernel:
    """Apply Amdahl's law to a kernel that takes `share` of the whole time."""
    limit = 1 / (1 - share) if share < 1 - 1e-9 else None
    return RankedKernel(name, launches, time_us, share, 1 / (1 - share / 2), limit)


def rank_kernels(trace: GpuTrace, span_us: float) -> list[RankedKernel]:
    """Rank kernels by the time in which they run alone.

    Time that is hidden behind another stream gains nothing by shrinking.
    """
    segments = _Segments(trace)
    so_far_us = (segments.lengths_us * (segments.all_running == 1)).cumsum()
    at_start_us, at_end_us = so_far_us[np.argsort(segments.edges)].reshape(2, -1)
    alone_us = at_end_us - at_start_us
    sums = [
        np.bincount(trace.name, values * trace.is_kernel, len(trace.names)).tolist()
        for values in (1.0, trace.duration_us, alone_us / (span_us or 1))
    ]
    kernels = [
        ranked_kernel(name, int(n), *rest)
        for name, n, *rest in zip(trace.names, *sums, strict=True)
        if n
    ]
    return sorted(kernels, key=lambda kernel: (-kernel.share, -kernel.time_us))


def fusion_chains(trace: GpuTrace) -> list[FusionChain]:
    """Find the chains that repeat, each a kernel and the light ones after it on its stream."""
    order = np.lexsort((trace.start_us, trace.stream))
    is_apart = ((trace.kind == KernelKind.COLLECTIVE) | ~trace.is_kernel)[order]
    # A compiler would not fuse a heavy kernel into the one before it.
    begins = np.isin(trace.kind, HEAVY)[order] | is_apart
    begins[1:] |= is_apart[:-1] | (np.diff(trace.stream[order]) != 0)
    names = trace.name[order].tolist()
    calls = trace.operator[order].tolist()
    output_bytes = np.nan_to_num(trace.operators.column("output_bytes")).tolist()
    repeats = Counter[tuple[int, ...]]()
    saved_bytes = Counter[tuple[int, ...]]()
    bounds = [0, *np.flatnonzero(begins).tolist(), len(order)]
    for begin, end in itertools.pairwise(bounds):
        for first in range(begin, end - 1, _LONGEST_CHAIN):
            stop = min(first + _LONGEST_CHAIN, end)
            repeats[chain := tuple(names[first:stop])] += 1
            # Each operator's output but the last is written once and read once.
            for call in set(calls[first : stop - 1]) - {-1, calls[stop - 1]}:
                saved_bytes[chain] += 2 * int(output_bytes[call])
    found = [
        FusionChain(
            [trace.names[name] for name in chain],
            n,
            n * (len(chain) - 1),
            saved_bytes[chain] or None,
        )
        for chain, n in repeats.items()
        if n > 1
    ]
    return sorted(found, key=lambda chain: -chain.launches_saved)


def operator_times_us(trace: GpuTrace) -> dict[Shape, list[float]]:
    """Return, for each row of a kernels table, the time of the kernels of each of its calls."""
    own = take(trace.operators.column("is_row", bool), trace.call, False) & trace.is_kernel
    totals_us = np.bincount(trace.call[own], trace.duration_us[own], len(trace.shapes))
    tf32_calls = set(trace.call[own & (trace.dtype == dtype_index("tf32"))].tolist())
    times_us = defaultdict(list)
    for call, (shape, time_us) in enumerate(zip(trace.shapes, totals_us.tolist(), strict=True)):
        if not (shape and time_us > 0):
            continue
        if call in tf32_calls and ("dtype", "fp32") in shape:  # only a kernel's name shows TF32
            shape = tuple((dict(shape) | {"dtype": "tf32"}).items())
        times_us[shape].append(time_us)
    return times_us
