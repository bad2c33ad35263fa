"""Finds the runs of kernels that could be fused, and those that a user names."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ....models.base.errors import InputError
from ....profilers.traces.gpu_trace import Flags, GpuTrace, Signature
from ....profilers.traces.kinds import CallKind, KernelKind
from ..graph import EdgeKind, Indices, NodeKind, TraceGraph
from .columns import call_kinds, kernel_kinds, launches, looked_up, pauses, signatures
from .speed_ups import calls_named, kernels_named
from .traffic import outer_bytes, own_bytes

_LONGEST = 12  # kernels in a chain that is found; a user's pattern may be longer
_CONDITIONAL = {f"aten::{name}" for name in ("to", "type_as", "contiguous", "dropout", "dropout_")}


@dataclass(frozen=True)
class Chain:
    """Kernels that follow each other, and each place in the graph where they do."""

    kernels: list[str]
    nodes: Indices  # [repeat, kernel]
    # These are NaN where shapes were not recorded. An operator's kernels share its bytes.
    own_bytes: NDArray[np.float64]  # [repeat, kernel]: what each moves
    outer_bytes: NDArray[np.float64]  # [repeat]: what they would move as one
    is_heavy: Flags  # [repeat, kernel]: whether it does more than pass over its tensors once

    @property
    def repeats(self) -> int:
        """How often it runs."""
        return len(self.nodes)

    @property
    def launches_saved(self) -> int:
        """By how many the kernels become fewer."""
        return self.nodes.size - self.repeats

    @property
    def saved_bytes(self) -> int | None:
        """The traffic of the tensors between its kernels, as far as their shapes are recorded."""
        return int(np.nansum(self.own_bytes.sum(axis=1) - self.outer_bytes)) or None


class _Work:
    """A graph's work, lane after lane, and where it may be joined."""

    def __init__(self, graph: TraceGraph) -> None:
        self.graph = graph
        is_idle = ~graph.is_on_gpu & looked_up(graph, graph.operator, _does_nothing, False)
        nodes = np.flatnonzero(graph.is_work & ~is_idle).astype(np.int32)
        self.nodes = nodes = nodes[np.argsort(graph.lane[nodes], kind="stable")]
        self.kind = kernel_kinds(graph)
        self.is_light = self.kind == KernelKind.ROWWISE
        self.signatures, self.signature = signatures(graph)
        is_replayed = call_kinds(graph) == CallKind.GRAPH_LAUNCH
        self.signature[is_replayed] = len(self.signatures) - 1

        launch = launches(graph)[nodes]
        # A CPU pauses to unmap a large tensor, but for less time than it took to write one.
        writing_us = graph.duration_us[self.is_light & ~graph.is_on_gpu].max(initial=0)
        is_stop = (pauses(graph) & (graph.duration_us > writing_us)) | (graph.kind == NodeKind.WAIT)
        waits_before = np.zeros(len(graph), np.int64)
        by_lane = np.argsort(graph.lane, kind="stable")
        waits_before[by_lane] = np.cumsum(is_stop[by_lane])
        issuer = np.where(launch < 0, nodes, launch)
        shared = (
            *(column[nodes] for column in (graph.lane, graph.step, graph.phase)),
            *(column[issuer] for column in (graph.lane, waits_before)),
            np.where(is_replayed[nodes], launch, -1),
        )
        # Whether each may join the one before it: no wait of the host or of a stream is between.
        self.joins = np.all([np.diff(each, prepend=-2) == 0 for each in shared], axis=0)
        events = graph.edges.where(graph.edges.kind == EdgeKind.EVENT)
        is_kernel = graph.kind[nodes] == NodeKind.KERNEL
        self.joins &= is_kernel & ~np.isin(nodes, events.target)
        self.joins[1:] &= (is_kernel & ~np.isin(nodes, events.source))[:-1]

    def chains(self, nodes: Indices) -> list[Chain]:
        """Group equally long runs of nodes by their names."""
        graph = self.graph
        operator = graph.operator[nodes]
        is_new = np.diff(operator, axis=1, prepend=-2) != 0
        keys = np.where(is_new, self.signature[nodes], -1)
        distinct, of_run = _distinct_rows(keys)
        own, outer = (np.array(each) for each in zip(*map(self._bytes, distinct), strict=True))
        names, of_chain = _distinct_rows(graph.name[nodes])
        members = np.split(np.argsort(of_chain, kind="stable"), np.bincount(of_chain).cumsum()[:-1])
        return [
            Chain(
                [graph.names[name] for name in row],
                nodes[runs],
                own[of_run[runs]],
                outer[of_run[runs]],
                ~self.is_light[nodes[runs]],
            )
            for row, runs in zip(names, members, strict=True)
        ]

    def _bytes(self, keys: list[int]) -> tuple[list[float], float]:
        """Take each kernel's signature, or -1 if it is of the same call as the one before."""
        calls: list[Signature] = [self.signatures[key] for key in keys if key >= 0]
        starts = [place for place, key in enumerate(keys) if key >= 0]
        counts = [end - start for start, end in zip(starts, [*starts[1:], len(keys)], strict=True)]
        own = [own_bytes(call) / n for call, n in zip(calls, counts, strict=True) for _ in range(n)]
        return own, min(outer_bytes(calls), sum(own))


def _does_nothing(trace: GpuTrace) -> Flags:
    """Mark the calls that returned their input, such as a cast to the type that it already has."""
    operators = trace.operators
    is_named = operators.named(lambda name: name in _CONDITIONAL)
    children = np.bincount(operators.parent + 1, minlength=len(operators.parent) + 1)[1:]
    return np.array(is_named & (children == 0))


def _distinct_rows(rows: NDArray[np.integer]) -> tuple[list[list[int]], NDArray[np.intp]]:
    """Do as `np.unique` does along the first axis, many times as fast."""
    numbers = np.zeros(len(rows), np.intp)
    for column in rows.T:
        _, firsts, numbers = np.unique(
            numbers * (int(column.max()) + 2) + column + 1, return_index=True, return_inverse=True
        )
    return rows[firsts].tolist(), numbers


def find_chains(graph: TraceGraph) -> list[Chain]:
    """Return each run of element-wise kernels, norms and reductions, which a compiler would fuse.

    Those that save most launches come first. After them come the repeated runs that begin with a
    product, as its epilogue. `--fuse` numbers them all from 1, in this order.
    """
    work = _Work(graph)
    is_light = work.is_light[work.nodes]
    follows = work.joins & is_light
    is_product = np.isin(work.kind[work.nodes], (KernelKind.GEMM, KernelKind.CONVOLUTION))
    epilogues = _runs(work, follows & np.roll(is_light | is_product, 1), is_product)
    light = _runs(work, follows & np.roll(is_light, 1), is_light)
    return light + [chain for chain in epilogues if chain.repeats > 1]


def _runs(work: _Work, follows: Flags, may_begin: Flags) -> list[Chain]:
    places = np.arange(len(follows))
    in_run = places - np.maximum.accumulate(np.where(follows, 0, places))
    firsts = np.flatnonzero(in_run % _LONGEST == 0)
    lengths = np.diff(firsts, append=len(places)) * may_begin[firsts]
    found = [
        chain
        for length in np.unique(lengths[lengths > 1])
        for chain in work.chains(work.nodes[firsts[lengths == length, None] + np.arange(length)])
    ]
    return sorted(found, key=lambda chain: (-chain.launches_saved, chain.nodes[0, 0]))


def chosen_chains(graph: TraceGraph, given: tuple[str, ...]) -> list[Chain]:
    """Return the chains that the values of `--fuse` stand for. They may overlap."""
    listed = find_chains(graph) if given else []
    chosen = []
    for each in dict.fromkeys(given):
        if each.lower() == "all":
            found = [chain for chain in listed if not chain.is_heavy.any()]
        elif each.isdecimal():
            found = listed[int(each[:9]) - 1 :][:1] if int(each[:9]) else []
        elif "," in each:
            found = _matching(graph, each)
        else:
            is_named = kernels_named(graph, each, "--fuse")
            found = [chain for chain in listed if is_named[chain.nodes].any()]
        if not found:
            numbers = f"a chain's number, from 1 to {len(listed)}, or " if listed else ""
            raise InputError(
                f"--fuse {each}: the trace has no such chain. Give {numbers}the names of kernels "
                "that follow each other, with commas between them."
            )
        chosen += found
    return chosen


def _matching(graph: TraceGraph, pattern: str) -> list[Chain]:
    """Return the runs of kernels that have a pattern's names, in order."""
    work = _Work(graph)
    names = [name.strip() for name in pattern.split(",") if name.strip()]
    size = len(work.nodes)
    # For each name and place, where the call that begins there ends. `size` + 1 is no match.
    ends = {}
    for name in set(names):
        call = calls_named(graph, name, "--fuse")[work.nodes]
        bounds = np.flatnonzero(np.diff(call, prepend=-2, append=-2))
        ends[name] = np.full(size + 2, size + 1)
        ends[name][bounds[:-1]] = np.where(call[bounds[:-1]] < 0, size + 1, bounds[1:])
    end = np.arange(size)
    for name in names:
        end = ends[name][end]
    breaks = np.cumsum(~work.joins)
    starts = np.flatnonzero((end <= size) & (end > np.arange(size) + 1))
    by_length, reached = defaultdict(list), 0
    for start in starts[breaks[starts] == breaks[end[starts] - 1]].tolist():
        if start >= reached:
            reached = int(end[start])
            by_length[reached - start].append(start)
    return [
        chain
        for length, firsts in by_length.items()
        for chain in work.chains(work.nodes[np.add.outer(firsts, range(length))])
    ]
