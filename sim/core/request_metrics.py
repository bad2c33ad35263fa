"""The record of what happens to each request."""

from collections import Counter

import numpy as np

from ...models.base.ops import Floats


class RequestMetrics:
    """Arrays by request id, and totals over the run. A time is NaN until it has happened."""

    def __init__(self, count: int) -> None:
        self.queued_ps: Floats = np.full(count, np.nan)  # it reached an engine's queue
        self.admitted_ps: Floats = np.full(count, np.nan)  # it was first given a slot and KV blocks
        self.prefilled_ps = np.full(count, np.nan)  # a prefill-only engine handed it over
        self.first_token_ps: Floats = np.full(count, np.nan)
        self.finished_ps: Floats = np.full(count, np.nan)
        self.fetching_ps = np.zeros(count)  # how long it waited for its prefix or its adapter
        self.streams = np.zeros(count)  # the other open requests per replica when it arrived
        self.engines = np.full(count, -1)  # the number of the engine on which it finished
        self.cached_tokens = np.zeros(count, np.int32)  # of its prompt, that were not computed
        self.hit_tokens = Counter[str]()  # prefix cache hits, by the tier that held them
        # For each preemption of a decoding request: its id, and the gap between its two tokens.
        self.stalls_ps: list[tuple[int, int]] = []
        self.preemptions = self.swaps = self.samples_cut = 0
