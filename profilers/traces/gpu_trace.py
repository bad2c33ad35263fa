"""What ran on the GPUs and when, as arrays, whichever profiler recorded it."""

from array import array
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ...models.base.ops import Floats

Ids = NDArray[np.int64]
Shape = tuple[tuple[str, str | int], ...]
"""An operator and its sizes, as the columns and cells of a row of a kernels table."""


@dataclass(frozen=True)
class GpuTrace:
    """Arrays with an entry for each kernel or copy. Times count from an arbitrary origin."""

    gpu_name: str | None
    names: list[str]  # the distinct names of the kernels and copies
    name: Ids  # each entry's index into `names`
    is_kernel: NDArray[np.bool_]
    device: Ids
    stream: Ids  # no two devices share a number
    start_us: Floats
    duration_us: Floats
    launched_us: Floats  # when the host's launch call began, or NaN if that is not recorded
    call: Ids  # the index into `shapes` of the operator call that launched it, or -1
    shapes: list[Shape] = field(default_factory=list)  # of each call whose shapes are recorded

    @property
    def end_us(self) -> Floats:
        """When each entry finished."""
        return self.start_us + self.duration_us


class Numbering(dict[object, int]):
    """A dict that gives each new key the next number."""

    def __missing__(self, key: object) -> int:
        self[key] = number = len(self)
        return number


class TraceBuilder:
    """Gathers entries compactly, since a trace may hold millions."""

    def __init__(self) -> None:
        self._names = Numbering()
        self._devices = Numbering()
        self._streams = Numbering()
        self._ids = array("q")  # four for each entry
        self._times_us = array("d")  # two for each entry

    def add(
        self,
        name: str,
        is_kernel: bool,
        device: object,
        stream: object,
        start_us: float,
        duration_us: float,
    ) -> None:
        """Add a kernel or a copy. `device` and `stream` are whatever the profiler calls them."""
        self._ids.extend(
            (self._names[name], is_kernel, self._devices[device], self._streams[device, stream])
        )
        self._times_us.extend((start_us, duration_us))

    def build(self, gpu_name: str | None) -> GpuTrace:
        """Return the trace, with no launches or operator calls recorded."""
        name, is_kernel, device, stream = np.array(self._ids, np.int64).reshape(-1, 4).T
        start_us, duration_us = np.array(self._times_us).reshape(-1, 2).T
        return GpuTrace(
            gpu_name,
            list(map(str, self._names)),
            name,
            is_kernel > 0,
            device,
            stream,
            start_us,
            duration_us,
            launched_us=np.full(len(name), np.nan),
            call=np.full(len(name), -1),
        )
