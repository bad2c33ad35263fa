"""Replays the tensors of a traced step through the caching allocator."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ...models.training.lifetimes import TensorLifetime, TracedStep
from .allocator import Block, CachingAllocator


@dataclass(frozen=True)
class Moment:
    """The memory in use just after the tensor `name` was made."""

    phase: str
    name: str
    tensor_bytes: int  # of the live tensors themselves
    allocated_bytes: int  # of the allocator's blocks that hold them
    reserved_bytes: int  # of the segments that the allocator has taken from the driver


class Timeline(NamedTuple):
    """A moment for each allocation of a step, and the one at which its tensors are largest."""

    moments: list[Moment]
    peak: Moment
    live_at_peak: list[TensorLifetime]  # largest first


def replay(step: TracedStep, capacity_bytes: float = math.inf) -> Timeline:
    """Allocate and free the step's tensors in order, on a GPU with `capacity_bytes` for them."""
    events: dict[int, TensorLifetime | str] = dict(step.phases)
    events |= {tick: t for t in step.tensors for tick in (t.made, t.freed) if tick is not None}
    allocator = CachingAllocator(capacity_bytes)
    blocks: dict[int, Block] = {}  # by the tick at which each tensor was made
    moments: dict[int, Moment] = {}
    phase = ""
    tensor_bytes = 0
    for tick, event in sorted(events.items()):
        if isinstance(event, str):
            phase = event
        elif tick == event.made:
            blocks[tick] = allocator.allocate(event.size_bytes)
            tensor_bytes += event.size_bytes
            moments[tick] = Moment(
                phase, event.name, tensor_bytes, allocator.allocated_bytes, allocator.reserved_bytes
            )
        else:
            allocator.free(blocks.pop(event.made))
            tensor_bytes -= event.size_bytes
    if not moments:
        return Timeline([], Moment(phase, "", 0, 0, 0), [])
    peak = max(moments, key=lambda tick: moments[tick].tensor_bytes)
    live = [t for t in step.tensors if t.made <= peak < (t.freed or math.inf)]
    live.sort(key=lambda tensor: -tensor.size_bytes)
    return Timeline(list(moments.values()), moments[peak], live)
