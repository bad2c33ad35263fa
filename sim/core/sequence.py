"""A request inside an engine."""

from collections.abc import Callable

import numpy as np

from ...models.serving.mechanisms import GenerationConfig
from ...models.traffic.workloads import Workload
from .links import Path

# Where a request's cache waits: the way from there, and what frees that room once it has come.
Source = tuple[Path, Callable[[], None]]


class Sequence:
    """Lengths count tokens. Where drafts are checked, those of decoding count steps instead."""

    __slots__ = (
        "admission",
        "done",
        "is_new",
        "knot",
        "last",
        "length",
        "offset",
        "preempted_ps",
        "priority",
        "ready_step",
        "request",
        "since_ps",
        "source",
        "start",
        "tokens",
        "width",
    )

    def __init__(
        self, request: int, tokens: int, start: int, last: int, width: int, priority: int
    ) -> None:
        self.request, self.priority = request, priority
        self.tokens, self.done = tokens, 0  # to prefill, and those of them that are cached
        self.start = self.length = start  # the prompt's length, and that at which it next decodes
        self.last = last  # the length at which its last token is out
        self.width = width  # its samples
        self.offset = 0  # while it decodes: its length, less its engine's decode clock
        self.knot = 0  # and the knots that it has passed
        self.ready_step = 0  # the first step of its engine that it can join
        self.admission = 0  # how many its pool had admitted before it
        self.is_new = True  # it has never been admitted
        self.source: Source | None = None
        self.since_ps = 0  # when its present fetch began
        self.preempted_ps: int | None = None


def sequence_maker(workload: Workload, generation: GenerationConfig) -> Callable[[int], Sequence]:
    inputs, each = workload.input_tokens, generation.tokens_per_step
    starts = np.ceil(inputs / each).astype(np.int64)
    lasts = starts + np.ceil((workload.output_tokens - 1) / each).astype(np.int64)
    ranks = 0 * inputs if workload.traits.priorities is None else workload.traits.priorities
    tokens, start, last, priority = (
        np.ascontiguousarray(c).data for c in (inputs, starts, lasts, ranks)
    )
    width = generation.samples
    return lambda i: Sequence(i, tokens[i], start[i], last[i], width, priority[i])
