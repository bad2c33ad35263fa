"""Links share their bandwidth evenly among the transfers that cross them."""

import itertools
import math
from collections.abc import Callable
from heapq import heappop, heappush
from typing import NamedTuple

import simpy

from ...estimators.serving.step import PS_PER_S
from .timer import TimerEvent


class Link:
    """One direction of a wire, or the bandwidth of a memory."""

    def __init__(self, name: str, bytes_per_s: float) -> None:
        self.name, self.bytes_per_s = name, bytes_per_s
        self.transfers = 0
        self.paths: dict[Path, None] = {}  # those in use, in a fixed order


class Transfer(NamedTuple):
    what: str
    links: tuple[Link, ...]
    start_ps: int
    end_ps: int
    size_bytes: float


class Path:
    """Each transfer moves at its share of the most crowded link.

    All on one path move alike, so one count of the bytes that each has got stands for them all.
    """

    def __init__(
        self,
        env: simpy.Environment,
        links: tuple[Link, ...],
        latency_s: float,
        log: list[Transfer] | None,
    ) -> None:
        self._env, self._links, self._log = env, links, log
        self._latency_ps = round(latency_s * PS_PER_S)
        self._moved_bytes = self._bytes_per_ps = 0.0
        self._since_ps = 0
        self._open: list[tuple[float, int, str, int, float, Callable[..., None]]] = []
        self._order = itertools.count()
        self._alarm: simpy.Event | None = None

    def send(self, what: str, size_bytes: float, done: Callable[[simpy.Event], None]) -> None:
        self._catch_up()
        goal_bytes = self._moved_bytes + size_bytes
        entry = (goal_bytes, next(self._order), what, self._since_ps, size_bytes, done)
        heappush(self._open, entry)
        self._share(1)

    def note(self, what: str, size_bytes: float, start_ps: int) -> None:
        """Logs bytes that have crossed since then, with the links to themselves."""
        if self._log is not None and size_bytes:
            self._log.append(Transfer(what, self._links, start_ps, int(self._env.now), size_bytes))

    def _catch_up(self) -> None:
        now_ps = int(self._env.now)
        self._moved_bytes += self._bytes_per_ps * (now_ps - self._since_ps)
        self._since_ps = now_ps

    def _share(self, change: int) -> None:
        affected = {self: None}
        for link in self._links:
            link.transfers += change
            if self._open:
                link.paths[self] = None
            else:
                del link.paths[self]
            affected |= link.paths
        for path in affected:
            path._set_pace()

    def _set_pace(self) -> None:
        self._catch_up()
        if not self._open:
            self._moved_bytes = self._bytes_per_ps = 0
            return
        share = min([link.bytes_per_s / link.transfers for link in self._links])
        self._bytes_per_ps = share / PS_PER_S
        left_bytes = max(self._open[0][0] - self._moved_bytes, 0)
        self._alarm = TimerEvent(self._env, math.ceil(left_bytes / self._bytes_per_ps), self._end)

    def _end(self, alarm: simpy.Event) -> None:
        if alarm is not self._alarm:  # the pace has changed since
            return
        _, _, what, start_ps, size_bytes, done = heappop(self._open)
        self._share(-1)
        if self._log is not None:
            self._log.append(Transfer(what, self._links, start_ps, self._since_ps, size_bytes))
        # Bytes in flight do not hold up the next sender.
        TimerEvent(self._env, self._latency_ps, done)
