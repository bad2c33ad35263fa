"""The order in which a pipeline stage runs its passes: GPipe, 1F1B or interleaved 1F1B."""

from typing import NamedTuple

from ...models.training.job import Training
from ...models.training.stages import warmup_passes


class Action(NamedTuple):
    """One forward or backward pass of a micro-batch through one of a stage's chunks."""

    is_backward: bool
    chunk: int
    micro_batch: int


def actions(job: Training, stage: int, micro_batches: int) -> list[Action]:
    """Return a stage's passes in order: the warm-up, the steady 1F1B phase and the cool-down.

    With several chunks, `pp` micro-batches go through one chunk before they go on to the next.
    """
    chunks = job.virtual_stages
    forward = []
    for first in range(0, micro_batches, job.pp):
        group = range(first, min(first + job.pp, micro_batches))
        forward += [Action(False, chunk, each) for chunk in range(chunks) for each in group]
    backward = [Action(True, chunks - 1 - chunk, each) for _, chunk, each in forward]
    warmup = warmup_passes(job, stage, micro_batches)
    steady = [action for pair in zip(forward[warmup:], backward, strict=False) for action in pair]
    return forward[:warmup] + steady + backward[len(forward) - warmup :]
