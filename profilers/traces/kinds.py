"""Tells what a kernel, a copy, a runtime call or an operator does, from its name.

The patterns are in data/profilers.toml.
"""

import re
from enum import IntEnum
from functools import cache, lru_cache

from ...models.base import dtypes
from ..tool_names import TOOL_NAMES

DTYPES = tuple(dtypes.DTYPES)
_LONGEST_NAME = 2000  # characters that are searched; C++ templates make far longer names


class KernelKind(IntEnum):
    """The kind of work that a kernel or an operator does."""

    OTHER = 0
    GEMM = 1
    ATTENTION = 2
    MOE = 3  # the experts' products; routing is INDEXING
    CONVOLUTION = 4
    ROWWISE = 5  # one pass over its tensors: element-wise work, norms, reductions, casts
    INDEXING = 6  # gathers, scatters, embeddings, sorts and top-k
    COLLECTIVE = 7
    COPY = 8
    MEMSET = 9


# The kinds that multiply matrices.
HEAVY = (KernelKind.GEMM, KernelKind.ATTENTION, KernelKind.MOE, KernelKind.CONVOLUTION)


class CallKind(IntEnum):
    """What a call to the runtime or the driver does."""

    OTHER = 0
    LAUNCH = 1
    GRAPH_LAUNCH = 2
    COPY = 3  # asynchronous, unless its host memory is pageable
    BLOCKING_COPY = 4
    MEMSET = 5
    STREAM_SYNC = 6
    EVENT_SYNC = 7
    DEVICE_SYNC = 8
    EVENT_RECORD = 9
    EVENT_QUERY = 10
    STREAM_WAIT = 11
    MALLOC = 12
    FREE = 13  # waits for the device


# The calls that do nothing but wait for the GPU.
SYNC_CALLS = (CallKind.STREAM_SYNC, CallKind.EVENT_SYNC, CallKind.DEVICE_SYNC)


class Direction(IntEnum):
    """Where a copy goes."""

    NONE = 0
    HOST_TO_DEVICE = 1
    DEVICE_TO_HOST = 2
    DEVICE_TO_DEVICE = 3
    PEER_TO_PEER = 4
    HOST_TO_HOST = 5


@cache
def _patterns(table: str) -> list[tuple[str, re.Pattern[str]]]:
    return [(label, re.compile("|".join(parts))) for label, *parts in TOOL_NAMES["patterns"][table]]


@lru_cache(maxsize=2**14)  # an operator comes with many shapes
def label_of(table: str, name: str) -> str | None:
    """Return the label of the first row of a table of patterns that is found in `name`."""
    text = name[:_LONGEST_NAME].lower()
    return next((label for label, pattern in _patterns(table) if pattern.search(text)), None)


def call_kind(name: str) -> CallKind:
    """Return the kind of a call such as cudaLaunchKernel."""
    return CallKind[(label_of("calls", name) or "other").upper()]


def operator_kind(name: str) -> KernelKind:
    """Return the kind of an operator such as aten::mm."""
    is_rowwise = label_of("results", name) not in (None, "view")
    return KernelKind[
        (label_of("operators", name) or ("rowwise" if is_rowwise else "other")).upper()
    ]


def kernel_kind(name: str) -> KernelKind:
    """Return a kernel's kind. Its own name counts before those of its templates and arguments."""
    own = re.split(r"[<(]", name.replace("(anonymous namespace)", ""), maxsplit=1)[0]
    return KernelKind[(label_of("kernels", own) or label_of("kernels", name) or "other").upper()]


def dtype_index(dtype: str | None) -> int:
    """Return a type's index into `DTYPES`, or -1."""
    return DTYPES.index(dtype) if dtype in DTYPES else -1


def describe_entry(name: str, is_kernel: bool) -> tuple[KernelKind, int, Direction, bool]:
    """Return the kind, dtype and direction of work on a GPU, and whether it is pageable."""
    if is_kernel:
        return kernel_kind(name), dtype_index(label_of("dtypes", name)), Direction.NONE, False
    kind = KernelKind.MEMSET if re.search("(?i)memset|fill", name) else KernelKind.COPY
    direction = Direction[(label_of("directions", name) or "none").upper()]
    return kind, -1, direction, "pageable" in name.lower()
