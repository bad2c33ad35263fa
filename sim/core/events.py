"""The simulation's clock and timers, on SimPy.

Time is a whole number of picoseconds. Sums of step times are then exact, so a leap over many steps
ends at the very instant at which those steps would end one by one.

Simultaneous events happen in a fixed order, so that runs repeat: first steps end, then requests and
transfers arrive, and last idle engines wake. An engine therefore never calls another directly. It
uses `call_later` with no delay, which acts once all the steps of that instant have ended.
"""

from collections.abc import Callable
from operator import attrgetter

import simpy
from simpy.events import NORMAL

from ...estimators.serving.step import PS_PER_S

WAKING = NORMAL + 1  # the priority of an idle engine's wake-up; the lowest number goes first


class Environment(simpy.Environment):
    """A SimPy environment whose `now` counts picoseconds."""

    # SimPy's own `now` is a Python function. This one runs in C, and is read several times a step.
    now: int = property(attrgetter("_now"))  # type: ignore[assignment]

    @property
    def now_s(self) -> float:
        """The present time in seconds."""
        return self.now / PS_PER_S

    def call_later(self, delay_s: float, callback: Callable[..., object], *args: object) -> None:
        """Calls `callback(*args)` after a delay, as asyncio's method of this name does."""
        Timer(self, round(delay_s * PS_PER_S), lambda _: callback(*args))


class Timer(simpy.Event):
    """A SimPy timeout that has a callback, and a priority among simultaneous events.

    SimPy cannot cancel an event. So whoever may change its mind remembers its latest timer, and its
    callback ignores any other.
    """

    def __init__(
        self,
        env: Environment,
        delay_ps: int,
        callback: Callable[[simpy.Event], object],
        priority: int = NORMAL,
    ) -> None:
        # These are set as SimPy's own Timeout sets them, which saves a call for each event.
        self.env = env
        self._ok = True
        self._value = None
        self.callbacks = [callback]  # type: ignore[list-item]
        env.schedule(self, priority, delay_ps)  # type: ignore[arg-type]
