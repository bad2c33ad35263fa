"""What ran on one process's GPUs and threads, and when, whichever profiler recorded it.

Each table is a set of equally long arrays. An index into another table is -1 where there is none.
All times are on one clock, whose zero is `GpuTrace.origin_ns`.
"""

import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...models.base.ops import Floats
from ...models.hardware.devices import Device
from .kinds import CallKind, KernelKind, describe_entry

Ids = NDArray[np.int64]
Flags = NDArray[np.bool_]
Shape = tuple[tuple[str, str | int], ...]
"""An operator and its sizes, as the columns and cells of a row of a kernels table."""

_IDS: Callable[[], Any] = partial(np.zeros, 0, np.int64)
_FLAGS: Callable[[], Any] = partial(np.zeros, 0, bool)
_FLOATS: Callable[[], Any] = partial(np.zeros, 0, float)


def take(values: NDArray[Any], index: Ids, missing: float = -1) -> NDArray[Any]:
    """Return `values[index]`, with `missing` wherever the index is -1."""
    return np.append(values, np.array(missing, values.dtype))[index]


class Tensor(NamedTuple):
    """An operator's argument or result."""

    dims: tuple[int, ...]
    dtype: str  # roofcast's name for a float, and else one like int64 or bool
    bytes: float  # a dimension that is only broadcast adds none


class Signature(NamedTuple):
    """What all calls of one operator with the same arguments share."""

    name: str
    kind: KernelKind = KernelKind.OTHER
    shape: Shape | None = None  # the row of a kernels table that is nearest to its work
    scale: float = 1.0  # its work over that row's, such as 2.5 for attention's backward pass
    is_row: bool = False  # whether it is exactly that row, and so may calibrate it
    inputs: tuple[Tensor, ...] = ()
    output: Tensor | None = None  # its main result, where that can be inferred
    input_bytes: float = math.nan  # that it reads; NaN without recorded shapes
    output_bytes: float = math.nan  # that it writes; NaN where they cannot be inferred
    is_view: bool = False  # whether it only allocates or describes a tensor, and moves no data
    has_shapes: bool = False  # whether those of its arguments were recorded


@dataclass(frozen=True)
class Operators:
    """PyTorch's operators and annotations, ordered by thread and start, parents first."""

    signatures: list[Signature] = field(default_factory=list)
    signature: Ids = field(default_factory=_IDS)
    is_annotation: Flags = field(default_factory=_FLAGS)  # a range that `record_function` marks
    thread: Ids = field(default_factory=_IDS)
    start_us: Floats = field(default_factory=_FLOATS)
    duration_us: Floats = field(default_factory=_FLOATS)
    parent: Ids = field(default_factory=_IDS)  # the operator or annotation that it runs within
    # The forward operator, for the root of its backward pass.
    forward: Ids = field(default_factory=_IDS)

    @property
    def end_us(self) -> Floats:
        """When each returned."""
        return self.start_us + self.duration_us

    @property
    def have_shapes(self) -> bool:
        """Whether the profiler recorded the shapes of their arguments."""
        return any(each.has_shapes for each in self.signatures)

    @cached_property
    def call(self) -> Ids:
        """For each, itself or the nearest parent, whichever first has a `shape`.

        A wrapper, such as aten::linear, yields to the operator of its own kind within it.
        """
        is_call = np.array([bool(each.shape) for each in self.signatures], bool)[self.signature]
        kind = self.column("kind", np.int64)
        outer = take(self.nearest(is_call), self.parent)
        is_call[outer[is_call & (take(kind, outer) == kind)]] = False
        return self.nearest(is_call)

    def column(self, name: str, dtype: type = float) -> NDArray[Any]:
        """Return a numeric field of `Signature`, such as `input_bytes`, for each operator."""
        return np.array([getattr(each, name) for each in self.signatures], dtype)[self.signature]

    def named(self, test: Callable[[str], object]) -> Flags:
        """Mark the operators whose name passes a test, such as a pattern's `search`."""
        return np.array([bool(test(each.name)) for each in self.signatures], bool)[self.signature]

    def nearest(self, chosen: Flags) -> Ids:
        """Return, for each, the first that is `chosen` among itself and its parents."""
        found = np.where(chosen, np.arange(len(chosen)), self.parent)
        while not np.array_equal(further := take(found, found), found):
            found = further
        return found


@dataclass(frozen=True)
class RuntimeCalls:
    """The host's calls to the runtime and driver of CUDA or HIP, ordered by thread and start.

    Its device and streams come from a call's GPU work, or from its `cuda_sync` record.
    """

    names: list[str] = field(default_factory=list)
    name: Ids = field(default_factory=_IDS)
    kind: Ids = field(default_factory=_IDS)  # a `CallKind`
    thread: Ids = field(default_factory=_IDS)
    start_us: Floats = field(default_factory=_FLOATS)
    duration_us: Floats = field(default_factory=_FLOATS)
    # The innermost operator or annotation that it runs within.
    operator: Ids = field(default_factory=_IDS)
    device: Ids = field(default_factory=_IDS)
    stream: Ids = field(default_factory=_IDS)  # that it launches on, waits for, or tells to wait
    # On which the event that it waits for was recorded.
    awaited_stream: Ids = field(default_factory=_IDS)
    awaited_call: Ids = field(default_factory=_IDS)  # the call that recorded that event
    caller_names: list[str] = field(default_factory=list)
    # The innermost Python function outside PyTorch that it runs within, if stacks were recorded.
    caller: Ids = field(default_factory=_IDS)

    @property
    def end_us(self) -> Floats:
        """When each returned."""
        return self.start_us + self.duration_us


class Group(NamedTuple):
    """A process group."""

    name: str  # the same in every member's trace; empty if the trace does not say
    ranks: tuple[int, ...]  # empty if the trace does not say


@dataclass(frozen=True)
class Collectives:
    """Collectives and point-to-point transfers, in the order in which the host issued them."""

    ops: list[str] = field(default_factory=list)  # all_reduce, all_gather, send_recv and so on
    op: Ids = field(default_factory=_IDS)
    groups: list[Group] = field(default_factory=list)
    group: Ids = field(default_factory=_IDS)
    # Of the whole buffer, as nccl-tests counts it, or NaN.
    bytes: Floats = field(default_factory=_FLOATS)
    entry: Ids = field(default_factory=_IDS)  # its kernel, or -1 if it runs on the CPU
    # On the CPU, the range in which it runs, such as gloo:all_reduce.
    operator: Ids = field(default_factory=_IDS)
    # The operator that asked for it, such as c10d::allreduce_.
    issuer: Ids = field(default_factory=_IDS)


class Phase(IntEnum):
    """A part of a step."""

    OTHER = 0
    FORWARD = 1
    BACKWARD = 2
    OPTIMIZER = 3
    PREFILL = 4
    DECODE = 5
    MIXED = 6  # prefill and decode in one batch


class Step(NamedTuple):
    """One iteration on the host. Its GPU work is what was launched in it, and may end later."""

    label: str
    start_us: float
    end_us: float
    prefill_tokens: int | None = None  # None where the trace does not say
    decode_tokens: int | None = None
    prefill_requests: int | None = None
    decode_requests: int | None = None
    decode_context_tokens: int | None = None  # that the decoding requests hold together
    prefill_context_tokens: int | None = None  # likewise, with their new tokens
    prefill_pairs: int | None = None  # new tokens times context, summed over those requests

    @property
    def tokens(self) -> int:
        """The new tokens of prefill and decode together, or 0 if the trace does not say."""
        return (self.prefill_tokens or 0) + (self.decode_tokens or 0)


class PhaseSpan(NamedTuple):
    """A stretch of the host's time within one step."""

    phase: Phase
    step: int
    start_us: float
    end_us: float


@dataclass(frozen=True)
class GpuTrace:
    """Arrays with an entry for each kernel, copy or memset, and the tables of the host's side."""

    gpu_name: str | None
    names: list[str]  # the distinct names of the entries
    name: Ids  # each entry's index into `names`
    is_kernel: Flags
    device: Ids
    stream: Ids  # no two devices share a number
    start_us: Floats
    duration_us: Floats
    kind: Ids  # a `KernelKind`
    dtype: Ids  # the index into `kinds.DTYPES` of the type that it computes in, or -1
    direction: Ids  # a `Direction`
    is_pageable: Flags  # whether it copies from or to host memory that is not pinned
    bytes: Floats  # of a copy or a memset, or NaN
    blocks: Floats  # in a kernel's grid, or NaN
    launch: Ids  # its runtime call, which all the entries of a CUDA graph share
    calls: RuntimeCalls = field(default_factory=RuntimeCalls)
    operators: Operators = field(default_factory=Operators)
    collectives: Collectives = field(default_factory=Collectives)
    steps: list[Step] = field(default_factory=list)  # in order, and never overlapping
    phases: list[PhaseSpan] = field(default_factory=list)  # likewise; they fill the steps
    threads: list[str] = field(default_factory=list)  # the profiler's id of each
    streams: list[str] = field(default_factory=list)  # likewise
    rank: int | None = None
    world_size: int | None = None
    origin_ns: int = 0  # since 1970, by this rank's host
    python_calls: int = 0  # that `with_stack` recorded, each of which slowed the host
    peak_allocated_bytes: float | None = None  # on a GPU, if `profile_memory` recorded it
    alike_gpus: list[Device] = field(default_factory=list)  # as `devices_like` lists them
    path: str = ""

    @property
    def end_us(self) -> Floats:
        """When each entry finished."""
        return self.start_us + self.duration_us

    @property
    def is_replayed(self) -> Flags:
        """Which entries the launch of a CUDA graph queued."""
        return np.asarray(take(self.calls.kind, self.launch) == CallKind.GRAPH_LAUNCH)

    @cached_property
    def launched_us(self) -> Floats:
        """When each entry's launch call began, or NaN if that is not recorded."""
        return take(self.calls.start_us, self.launch, np.nan)

    @cached_property
    def operator(self) -> Ids:
        """The innermost operator or annotation that launched each entry."""
        return take(self.calls.operator, self.launch)

    @cached_property
    def call(self) -> Ids:
        """The operator whose `shape` covers each entry. One call may launch several kernels."""
        return np.where(self.is_replayed, -1, take(self.operators.call, self.operator))

    @cached_property
    def shapes(self) -> list[Shape | None]:
        """Each operator's `shape`."""
        shapes = [each.shape for each in self.operators.signatures]
        return [shapes[index] for index in self.operators.signature.tolist()]

    @cached_property
    def issued_us(self) -> Floats:
        """The time that puts each entry in a step and a phase: its launch, or else its start."""
        return np.where(self.launch < 0, self.start_us, self.launched_us)

    def step_at(self, times_us: Floats) -> Ids:
        """Return the index of the step that holds each of the host's times, or -1."""
        return _holding(self.steps, times_us)

    def phase_at(self, times_us: Floats) -> Ids:
        """Return the `Phase` at each of the host's times."""
        phases = np.array([span.phase for span in self.phases], np.int64)
        return take(phases, _holding(self.phases, times_us), Phase.OTHER)


def _holding(spans: list[Step] | list[PhaseSpan], times_us: Floats) -> Ids:
    index = np.searchsorted([span.start_us for span in spans], times_us, "right") - 1
    ends_us = np.array([span.end_us for span in spans], float)
    return np.where(times_us <= take(ends_us, index, np.nan), index, -1)


class Numbering(dict[Any, int]):
    """A dict that gives each new key the next number."""

    def __missing__(self, key: object) -> int:
        self[key] = number = len(self)
        return number


class TraceBuilder:
    """Gathers entries compactly, since a trace may hold millions."""

    def __init__(self) -> None:
        self._names = Numbering()
        self.devices = Numbering()
        self.streams = Numbering()  # by device and stream
        self._ids = array("q")  # four for each entry
        self._figures = array("d")  # four for each entry

    def __len__(self) -> int:
        return len(self._ids) // 4

    def add(
        self,
        name: str,
        is_kernel: bool,
        device: object,
        stream: object,
        start_us: float,
        duration_us: float,
        size_bytes: float = math.nan,
        blocks: float = math.nan,
    ) -> None:
        """Add a kernel or a copy. `device` and `stream` are whatever the profiler calls them."""
        self._ids.extend(
            (self._names[name], is_kernel, self.devices[device], self.streams[device, stream])
        )
        self._figures.extend((start_us, duration_us, size_bytes, blocks))

    def build(self, gpu_name: str | None) -> GpuTrace:
        """Return the trace, with nothing of the host's side."""
        name, is_kernel, device, stream = np.reshape(self._ids, (-1, 4)).T.copy()
        start_us, duration_us, size_bytes, blocks = np.reshape(self._figures, (-1, 4)).T.copy()
        names = list(map(str, self._names))
        distinct, inverse = np.unique(2 * name + is_kernel, return_inverse=True)
        described = [describe_entry(names[key // 2], key % 2 > 0) for key in distinct.tolist()]
        kind, dtype, direction, is_pageable = (
            np.array(described, np.int64).reshape(-1, 4)[inverse].T
        )
        return GpuTrace(
            gpu_name,
            names,
            name,
            is_kernel > 0,
            device,
            stream,
            start_us,
            duration_us,
            kind,
            dtype,
            direction,
            is_pageable > 0,
            size_bytes,
            blocks,
            launch=np.full(len(name), -1),
            streams=[str(stream) for _, stream in self.streams],
        )
