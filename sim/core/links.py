"""Links whose bandwidth is split evenly among the transfers that cross them (processor sharing)."""

import itertools
import math
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...estimators.serving.step import PS_PER_S
from ...models.base.ops import Floats

if TYPE_CHECKING:
    from .events import Environment


@dataclass(eq=False)
class Link:
    """One direction of a wire, or the bandwidth of a memory."""

    name: str
    bytes_per_s: float
    num_transfers: int = 0  # that are crossing it
    paths: dict["Path", None] = field(default_factory=dict)  # those in use, as an ordered set


class Transfer(NamedTuple):
    """The record of a finished transfer. `what` labels it in the timeline."""

    what: str
    links: tuple[Link, ...]
    start_ps: float
    end_ps: float
    size_bytes: float


class TransferLog:
    """The finished transfers of a run, packed since a long run has one for every request."""

    def __init__(self) -> None:
        self._kinds: dict[tuple[str, tuple[Link, ...]], int] = {}  # numbers each label and route
        self._rows = array("d")  # a transfer's kind, its start, its end and its size

    def append(self, transfer: Transfer) -> None:
        """Records one transfer."""
        self._rows.extend((self.kind(transfer.what, transfer.links), *transfer[2:]))

    def kind(self, what: str, links: tuple[Link, ...]) -> int:
        """The number under which transfers with this label and these links are recorded."""
        return self._kinds.setdefault((what, links), len(self._kinds))

    def extend(self, rows: Floats) -> None:
        """Records many transfers, each as a row of its kind, its start, its end and its size."""
        self._rows.frombytes(rows.tobytes())

    def __iter__(self) -> Iterator[Transfer]:
        kinds = list(self._kinds)
        for kind, start_ps, end_ps, size_bytes in np.reshape(self._rows, (-1, 4)).tolist():
            yield Transfer(*kinds[int(kind)], start_ps, end_ps, size_bytes)

    def moved_bytes(self) -> dict[Link, float]:
        """All that each link has carried, in the order in which they were first used."""
        kinds, _, _, sizes_bytes = np.reshape(self._rows, (-1, 4)).T
        totals = np.bincount(kinds.astype(int), np.rint(sizes_bytes)).tolist()
        moved: dict[Link, float] = {}
        for (_, links), size_bytes in zip(self._kinds, totals, strict=True):
            for link in links:
                moved[link] = moved.get(link, 0) + size_bytes
        return moved


@dataclass(eq=False)
class Path:
    """A route over some links. A transfer moves at its share of the most crowded one.

    All the transfers on a path move at the same rate, so one counter of the bytes that each has
    received serves them all. A transfer ends when the counter has grown by its size.
    """

    env: "Environment"
    links: tuple[Link, ...]
    latency_s: float
    log: TransferLog | None  # None keeps no record

    def __post_init__(self) -> None:
        self._counter_bytes = self._bytes_per_ps = 0.0
        self._counted_until_ps = 0
        # A heap by the counter's value at a transfer's end, and then by the order of sending.
        self._in_flight: list[tuple[float, int, str, float, int, Callable[[], object]]] = []
        self._order = itertools.count()

    def send(self, what: str, size_bytes: float, on_arrival: Callable[[], object]) -> None:
        """Starts a transfer. `on_arrival` is called one latency after its last byte has left."""
        if self._in_flight:
            self._update_counter()
        end_bytes = self._counter_bytes + size_bytes
        entry = (end_bytes, next(self._order), what, size_bytes, self.env.now, on_arrival)
        heappush(self._in_flight, entry)
        self._share_links(1)

    def record(self, what: str, size_bytes: float, start_ps: int) -> None:
        """Logs that these bytes have crossed between `start_ps` and the present."""
        if self.log is not None and size_bytes:
            self.log.append(Transfer(what, self.links, start_ps, self.env.now, size_bytes))

    def _update_counter(self) -> None:
        now_ps = self.env.now
        self._counter_bytes += self._bytes_per_ps * (now_ps - self._counted_until_ps)
        self._counted_until_ps = now_ps

    def _share_links(self, change: int) -> None:
        """Adds a transfer to the links, or takes one off, and gives their paths new rates."""
        affected = {self: None}
        for link in self.links:
            link.num_transfers += change
            if self._in_flight:
                link.paths[self] = None
            else:
                del link.paths[self]
            affected |= link.paths
        for path in affected:
            path._update_rate()

    def _update_rate(self) -> None:
        """Sets a timer for the end of the next transfer, at the present share of the links."""
        if not self._in_flight:
            self._counter_bytes = self._bytes_per_ps = 0
            return
        self._update_counter()
        bytes_per_s = min([link.bytes_per_s / link.num_transfers for link in self.links])
        self._bytes_per_ps = bytes_per_s / PS_PER_S
        left_bytes = max(self._in_flight[0][0] - self._counter_bytes, 0)
        self._timer = self.env.start_timer(math.ceil(left_bytes / self._bytes_per_ps), self._end)

    def _end(self, timer: object) -> None:
        if timer is not self._timer:  # the rate has changed since this timer was set
            return
        _, _, what, size_bytes, start_ps, on_arrival = heappop(self._in_flight)
        self._share_links(-1)
        self.record(what, size_bytes, start_ps)
        # Bytes in flight do not hold up the next sender.
        self.env.call_later(self.latency_s, on_arrival)


class Fetch(NamedTuple):
    """Bytes that must cross a path before a sequence, or a step, can go on."""

    what: str
    path: Path
    size_bytes: float
