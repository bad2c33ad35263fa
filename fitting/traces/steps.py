"""The steps of a trace, each with its kernels in the order in which they ran."""

import math
from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from ...models.base.ops import Floats
from ...profilers.traces.gpu_trace import Flags, GpuTrace, Ids, Phase, Step, take
from ...profilers.traces.kinds import CallKind, KernelKind
from ...sim.replay.building.cpu_kernels import cpu_kernels
from ...sim.replay.what_ifs.overhead import overhead_inside_us, profiler_overhead_us

PRODUCTS = (KernelKind.GEMM, KernelKind.MOE)
_MOST_STEPS = 12  # of each phase of a trace, which are enough for a median
_QUEUED_GAP_S = 5e-6  # A gap up to this is part of a kernel's launch on the GPU, and not a wait.
# Two layers' attention has at least three products between it. Latent attention has fewer inside.
_PRODUCTS_BETWEEN_LAYERS = 3
_TIME_SLICE_S = 1e-3  # A thread that loses its core to another waits at least so long.
_OVERHEAD_HOST_SPEED = 1.6  # of the machine on which the profiler's own time was measured


class Kernels(NamedTuple):
    """Arrays with an entry for each kernel or copy. In a CPU's trace those are its operators."""

    kind: Ids
    name: Ids
    start_s: Floats
    end_s: Floats
    weights: Ids  # [kernel, 2]: k and n, if it is one GEMM whose shape is recorded, or else 0
    flops: Floats  # of its GEMMs, or NaN if their shapes are not recorded
    is_replayed: Flags  # from a CUDA graph

    def at(self, index: Any) -> "Kernels":
        """Return the kernels that an index or a slice chooses."""
        return Kernels(*(column[index] for column in self))

    def of(self, kinds: Collection[KernelKind]) -> Flags:
        """Tell which kernels are of these kinds."""
        return np.isin(self.kind, list(kinds))

    def only(self, kinds: Collection[KernelKind]) -> "Kernels":
        """Return the kernels of these kinds."""
        return self.at(self.of(kinds))

    @property
    def span_s(self) -> float:
        """The time from the first one's start to the last one's end."""
        return float(self.end_s.max() - self.start_s[0])

    def own_s(self) -> Floats:
        """Share the time in which any of them runs among them, so that none of it counts twice.

        Collectives get only the time in which nothing else runs, in all.
        """
        is_sending = self.kind == KernelKind.COLLECTIVE
        own_s = _first_come_s(self.start_s, self.end_s)
        busy_s = own_s.sum()
        # A kernel's gap counts even where it follows a collective, so the larger share holds.
        alone_s = _first_come_s(self.start_s[~is_sending], self.end_s[~is_sending])
        own_s[~is_sending] = np.maximum(own_s[~is_sending], alone_s)
        if sending_s := own_s[is_sending].sum():
            own_s[is_sending] *= max(busy_s - own_s[~is_sending].sum(), 0) / sending_s
        return own_s

    def layer_starts(self) -> Ids:
        """Return the first kernel of each pass through a layer's attention."""
        attention = np.flatnonzero(self.kind == KernelKind.ATTENTION)
        products = self.of(PRODUCTS).cumsum()[attention]
        return attention[np.diff(products, prepend=-math.inf) >= _PRODUCTS_BETWEEN_LAYERS]


def _first_come_s(start_s: Floats, end_s: Floats) -> Floats:
    """Give each moment to the first kernel that runs in it, and a short gap to the next one."""
    reached_s = np.maximum.accumulate(np.append(start_s[:1], end_s))
    gap_s = start_s - reached_s[:-1]
    return np.asarray(np.diff(reached_s) - gap_s * (gap_s > _QUEUED_GAP_S))


class TracedStep(NamedTuple):
    """One step of one rank."""

    trace: GpuTrace
    mark: Step
    phases: list[Phase]  # in order
    kernels: Kernels
    period_s: float | None  # from its first product to that of the next step, if there is one
    profiler_s: float  # that recording it added to the host's work, on the reference host

    @property
    def wall_s(self) -> float:
        """Its period, or the span of its kernels if no step follows it."""
        return self.period_s or self.kernels.span_s


def is_training(trace: GpuTrace) -> bool:
    """Tell whether a trace has a backward pass."""
    return any(span.phase == Phase.BACKWARD for span in trace.phases)


def traced_steps(trace: GpuTrace) -> list[TracedStep]:
    """Return the steps that multiply anything, or else a few of each phase, evenly spread."""
    kernels, issued_us, removed_us = (*_on_gpu(trace), 0.0) if trace.names else _on_cpu(trace)
    numbers = trace.step_at(issued_us)
    order = np.lexsort((kernels.start_s, numbers))
    kernels, numbers = kernels.at(order), numbers[order]
    is_product = kernels.of(PRODUCTS) & (numbers >= 0)
    busy, firsts = np.unique(numbers[is_product], return_index=True)
    begins_s = dict(zip(busy.tolist(), kernels.start_s[is_product][firsts].tolist(), strict=True))
    phases = defaultdict(list)
    for span in trace.phases:
        phases[span.step].append(span.phase)
    alike: dict[frozenset[Phase], list[int]] = defaultdict(list)
    for number in begins_s:
        own = alike[frozenset(phases[number])]
        if number + 1 in begins_s or not own:  # The last step counts only if it is alone.
            own.append(number)

    events = trace.step_at(trace.operators.start_us)
    left_us = max(profiler_overhead_us(trace) - removed_us, 0)
    event_s = _OVERHEAD_HOST_SPEED * left_us / 1e6 / max(len(events), 1)
    return [
        TracedStep(
            trace,
            trace.steps[number],
            phases[number],
            kernels.at(slice(*np.searchsorted(numbers, (number, number + 1)))),
            begins_s[number + 1] - begins_s[number] if number + 1 in begins_s else None,
            event_s * np.count_nonzero(events == number),
        )
        for own in alike.values()
        for number in own[:: math.ceil(len(own) / _MOST_STEPS)]
    ]


def _gemm_sizes(trace: GpuTrace) -> tuple[Ids, Floats]:
    """Return each operator's `weights` and FLOPs, which are 0 unless it is a GEMM with a shape."""
    sizes = np.zeros((len(trace.operators.signatures), 4))
    for row, signature in enumerate(trace.operators.signatures):
        cells: dict[str, Any] = dict(signature.shape or ())
        if cells.get("op") == "gemm":
            sizes[row] = [cells.get(key, 1) for key in ("batch", "m", "k", "n")]
    sizes = sizes[trace.operators.signature]
    return (sizes[:, 2:] * (sizes[:, :1] == 1)).astype(np.int64), 2 * sizes.prod(axis=1)


def _on_gpu(trace: GpuTrace) -> tuple[Kernels, Floats]:
    """Return the work of the busiest GPU, and when the host issued each part of it."""
    weights, flops = _gemm_sizes(trace)
    calls = np.where(np.isin(trace.kind, PRODUCTS), trace.call, -1)
    calls = np.where(take(flops, calls, 0) > 0, calls, -1)
    is_first = np.zeros(len(calls), bool)  # One call may launch several kernels.
    is_first[np.unique(calls, return_index=True)[1]] = True
    kernels = Kernels(
        trace.kind,
        trace.name,
        trace.start_us / 1e6,
        trace.end_us / 1e6,
        np.append(weights, [[0, 0]], axis=0)[calls],
        take(flops, calls, np.nan) * is_first,
        take(trace.calls.kind, trace.launch) == CallKind.GRAPH_LAUNCH,
    )
    is_kept = trace.device == np.bincount(trace.device, trace.duration_us).argmax()
    # What is offloaded crosses to the host beside the kernels, and has constants of its own.
    is_kept &= trace.is_kernel | np.isin(trace.stream, trace.stream[np.isin(trace.kind, PRODUCTS)])
    return kernels.at(is_kept), trace.issued_us[is_kept]


def _on_cpu(trace: GpuTrace) -> tuple[Kernels, Floats, float]:
    """Return the operators that compute or carry out a collective, and their recorded starts.

    Their times are without the profiler's work inside them, whose sum is returned too, and without
    the time for which other work on the machine held the core.
    """
    operators = trace.operators
    collectives = np.setdiff1d(trace.collectives.operator, -1)
    chosen = np.append(cpu_kernels(operators), collectives)
    chosen = chosen[operators.start_us[chosen].argsort(kind="stable")]
    kind = operators.column("kind", int)
    kind[collectives] = KernelKind.COLLECTIVE
    weights, flops = _gemm_sizes(trace)
    kernels = Kernels(
        kind,
        operators.signature,
        operators.start_us / 1e6,
        operators.end_us / 1e6,
        weights,
        np.where(flops > 0, flops, np.nan),
        np.zeros(len(kind), bool),
    )
    kernels = kernels.at(chosen)
    computes = kernels.kind != KernelKind.COLLECTIVE
    times_s = kernels.end_s - kernels.start_s
    recording_s = np.minimum(overhead_inside_us(trace, chosen) / 1e6, times_s / 2) * computes
    is_sized = computes & ~np.isnan(operators.column("input_bytes", float)[chosen])
    lost_s = np.maximum(_waited_s(times_s, kernels.name) * is_sized, recording_s)
    gaps_s = np.maximum(kernels.start_s[1:] - np.maximum.accumulate(kernels.end_s)[:-1], 0)
    pairs = kernels.name[:-1].astype(np.int64) * len(operators.signatures) + kernels.name[1:]
    kernels = _shortened(
        kernels,
        np.append(kernels.end_s, kernels.start_s[1:]),
        np.append(lost_s, _waited_s(gaps_s, pairs)),
    )
    return kernels, operators.start_us[chosen], 1e6 * float(recording_s.sum())


def _waited_s(times_s: Floats, work: Ids) -> Floats:
    """Return how long each of some spans waited for a core. Those of equal `work` take equal times.

    One has waited if it lasts a time slice longer than their lower quartile. Spans that are all
    longer than a slice cannot show this.
    """
    order = np.lexsort((times_s, work))
    _, firsts, counts = np.unique(work[order], return_index=True, return_counts=True)
    usual_s = np.empty_like(times_s)
    usual_s[order] = np.repeat(times_s[order][firsts + counts // 4], counts)
    extra_s = times_s - usual_s
    return np.asarray(extra_s * (extra_s > np.maximum(_TIME_SLICE_S, usual_s / 2)))


def _shortened(kernels: Kernels, until_s: Floats, lengths_s: Floats) -> Kernels:
    """Cut spans out of the timeline, each given by its end and its length."""
    order = until_s.argsort()
    so_far_s = np.append(0, lengths_s[order].cumsum())
    start_s, end_s = (
        each - so_far_s[until_s[order].searchsorted(each, "right")]
        for each in (kernels.start_s, kernels.end_s)
    )
    return kernels._replace(start_s=start_s, end_s=np.maximum(start_s, end_s))
