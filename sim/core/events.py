"""The simulation's clock and timers, on SimPy.

Time is a whole number of picoseconds. Sums of step times are then exact, so a leap over many steps
ends at the very instant at which those steps would end one by one.

Simultaneous events happen in a fixed order, so that runs repeat: first steps end, then requests and
transfers arrive, and last idle engines wake. An engine therefore never calls another directly. It
uses `call_later` with no delay, which acts once all the steps of that instant have ended.

SimPy is slow to import, and the compiled loop does without it. So other modules reach it only
through an `Environment`, and import this module only where they make one.
"""

from collections.abc import Callable
from heapq import heappush
from operator import attrgetter

import simpy
from simpy.core import StopSimulation
from simpy.events import NORMAL, URGENT

from ...estimators.serving.step import PS_PER_S


class Timer(simpy.Event):
    """A timeout that has a callback, and a priority among simultaneous events.

    SimPy cannot cancel an event. So whoever may change its mind remembers its latest timer, and its
    callback ignores any other.
    """

    # `Environment.start_timer` sets the rest, which saves a call for each event.
    _ok = True
    _value = None


class Environment(simpy.Environment):
    """A SimPy environment whose `now` counts picoseconds."""

    # Priorities among simultaneous events, of which the lowest goes first.
    STARTING = URGENT
    WAKING = NORMAL + 1

    # SimPy's own `now` is a Python function. This one runs in C, and is read several times a step.
    now: int = property(attrgetter("_now"))  # type: ignore[assignment]

    @property
    def now_s(self) -> float:
        """The present time in seconds."""
        return float(self.now) / PS_PER_S

    def start_timer(
        self, delay_ps: int, callback: Callable[[Timer], object], priority: int = NORMAL
    ) -> Timer:
        """Calls `callback` after a delay, with the timer that this returns."""
        timer: Timer = object.__new__(Timer)
        timer.env = self
        timer.callbacks = [callback]  # type: ignore[list-item]
        # This is SimPy's own `schedule`, without the call.
        heappush(self._queue, (self._now + delay_ps, priority, next(self._eid), timer))  # type: ignore[misc]
        return timer

    def call_later(self, delay_s: float, callback: Callable[..., object], *args: object) -> None:
        """Calls `callback(*args)` after a delay, as asyncio's method of this name does."""
        self.start_timer(round(delay_s * PS_PER_S), lambda _: callback(*args))

    def stop(self) -> None:
        """Ends `run`, after the events of this instant that are already due."""
        self.start_timer(0, StopSimulation.callback)
