"""The one kind of event that the simulator schedules."""

from collections.abc import Callable

import simpy
from simpy.events import NORMAL, EventPriority

# At one instant, steps end first, then requests and transfers arrive, and then idle replicas wake.
# So whatever one engine does to another waits for an alarm of the second kind, even with no delay.
WAKING = EventPriority(2)


class TimerEvent(simpy.Event):
    """A timeout with its callback and a priority, which orders simultaneous events."""

    def __init__(
        self,
        env: simpy.Environment,
        delay_ps: int,
        ring: Callable[[simpy.Event], object],
        priority: EventPriority = NORMAL,
    ) -> None:
        # Set as SimPy's own Timeout sets them, which saves a call for each event.
        self.env, self._ok, self._value = env, True, None
        self.callbacks = [ring]  # type: ignore[list-item]
        env.schedule(self, priority, delay_ps)
