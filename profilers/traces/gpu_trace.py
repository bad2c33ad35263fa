"""What ran on the GPUs and when, as arrays, whichever profiler recorded it."""

from array import array
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ...models.base.ops import Floats

Ids = NDArray[np.int64]
Shape = tuple[tuple[str, str | int], ...]  # the cells of a row of a kernels table


@dataclass(frozen=True)
class GpuTrace:
    """An entry for each kernel or copy. Times are microseconds from an arbitrary origin."""

    gpu_name: str | None
    names: list[str]
    name: Ids  # into `names`
    is_kernel: NDArray[np.bool_]
    device: Ids
    stream: Ids  # distinct over devices
    start_us: Floats
    duration_us: Floats
    launched_us: Floats  # when the host's call began; NaN if that is not recorded
    call: Ids  # of the operator with recorded shapes that launched it, or -1
    shapes: list[Shape] = field(default_factory=list)  # of each such call

    @property
    def end_us(self) -> Floats:
        return self.start_us + self.duration_us


class Numbering(dict[object, int]):
    """Gives each new key the next number."""

    def __missing__(self, key: object) -> int:
        self[key] = number = len(self)
        return number


class TraceBuilder:
    """Gathers entries compactly, since a trace may hold millions."""

    def __init__(self) -> None:
        self._names, self._devices, self._streams = Numbering(), Numbering(), Numbering()
        self._ids, self._times_us = array("q"), array("d")

    def add(
        self,
        name: str,
        is_kernel: bool,
        place: tuple[object, object],
        times_us: tuple[float, float],
    ) -> None:
        """`place` is a device and a stream; `times_us` a start and a duration."""
        self._ids.extend(
            (self._names[name], is_kernel, self._devices[place[0]], self._streams[place])
        )
        self._times_us.extend(times_us)

    def build(self, gpu_name: str | None) -> GpuTrace:
        name, is_kernel, device, stream = np.array(self._ids, np.int64).reshape(-1, 4).T
        start_us, duration_us = np.array(self._times_us).reshape(-1, 2).T
        unknown = (np.full(len(name), np.nan), np.full(len(name), -1))
        names = list(map(str, self._names))
        return GpuTrace(
            gpu_name, names, name, is_kernel > 0, device, stream, start_us, duration_us, *unknown
        )
