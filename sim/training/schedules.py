"""The order in which a pipeline stage runs its passes."""

from typing import NamedTuple


class Turn(NamedTuple):
    is_backward: bool
    chunk: int  # of this stage
    micro_batch: int


def turns(schedule: str, stage: int, stages: int, chunks: int, passes: int) -> list[Turn]:
    """With several chunks, micro-batches go through each in groups of one for each stage."""
    groups = [range(first, min(first + stages, passes)) for first in range(0, passes, stages)]
    forward, backward = (
        [Turn(is_backward, chunk, each) for group in groups for chunk in order for each in group]
        for is_backward, order in ((False, range(chunks)), (True, range(chunks)[::-1]))
    )
    if schedule == "gpipe" and stages > 1:
        return forward + backward
    later = stages - stage - 1
    ahead = min(later if chunks == 1 else 2 * later + (chunks - 1) * stages, len(forward))
    steady = [turn for pair in zip(forward[ahead:], backward, strict=False) for turn in pair]
    return forward[:ahead] + steady + backward[len(forward) - ahead :]
