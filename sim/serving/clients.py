"""What a run settles about its traffic before it starts, for either of the two event loops."""

from collections.abc import Callable

import numpy as np

from ...estimators.serving.step_time import FrontEndWork
from ...models.base.ops import Floats
from ...models.traffic.workloads import Workload
from ..core.records import RequestMetrics
from .design import Design
from .run import Run

Watch = Callable[[Run, int], bool]
"""Sees the requests' times so far, and how many were sent. Returning True stops the run."""

# A watcher reads every request, which takes as long as the compiled loop needs for a hundredth of
# them. So it looks only a few times, but in a long run often enough to show progress.
_USUAL_WATCHES = 10
_MOST_WATCHES = 200
_WATCH_INTERVALS = (500, 20_000)  # the least and the most requests between two of the usual ones


class Clients:
    """Who sends a workload. Making them also fills in the `streams` of a closed loop's metrics."""

    def __init__(self, design: Design, workload: Workload, metrics: RequestMetrics) -> None:
        self._workload = workload
        self.rejected = design.rejects(workload)
        # Requests that have arrival times may never keep all of a closed loop's clients busy.
        self.counts_streams = not workload.concurrency or bool(workload.rate_per_s)
        # In a closed loop, how long after the end of a client's last request each one is sent.
        self.delay_s: Floats = np.zeros(0)
        if clients := workload.concurrency:
            metrics.streams[:] = max(min(clients, len(workload)) / design.replicas - 1, 0)
            work = FrontEndWork(1, workload.input_tokens.astype(float), metrics.streams, 0)
            # An event loop's delays vary. Equal ones would herd a closed loop's clients into waves.
            jitter = np.random.default_rng(0).exponential(size=len(workload))
            self.delay_s = design.costs.front_end_s(work) * jitter

    def watch_counts(self) -> list[int]:
        """The numbers of sent requests at which a run is watched, in rising order.

        They depend on no clock, so a run always stops at the same request. Besides evenly spaced
        ones, they are the last request of the warm-up and the first that is measured.
        """
        count = len(self._workload)
        least, most = _WATCH_INTERVALS
        interval = max(least, min(count // _USUAL_WATCHES, most), count // _MOST_WATCHES)
        warm_up = int(np.count_nonzero(~self.rejected[: self._workload.warm_up]))
        around_warm_up = (warm_up, warm_up + 1) if warm_up else ()
        return sorted({*range(interval, count, interval), *around_warm_up})
