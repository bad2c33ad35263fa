"""What happens to every request, by its index in the workload."""

import math
from array import array
from collections import Counter


class RequestMetrics:
    """Times are picoseconds, and NaN until they happen."""

    def __init__(self, count: int) -> None:
        self.queued_ps, self.admitted_ps, self.prefilled_ps = (
            array("d", [math.nan]) * count for _ in range(3)
        )
        self.first_token_ps, self.finished_ps = (array("d", [math.nan]) * count for _ in range(2))
        self.fetching_ps = array("d", [0]) * count  # its prefix or adapter, before its prompt ran
        self.streams = array("d", [0]) * count  # other requests on its replica when it came
        self.engines = array("i", [-1]) * count  # the one on which it finished
        self.cached_tokens = array("i", [0]) * count
        self.hit_tokens = Counter[str]()  # by tier
        self.stalls_ps: list[tuple[int, int]] = []  # each preempted request's gap between tokens
        self.preemptions = self.swaps = self.samples_cut = 0
