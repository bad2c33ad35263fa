"""Tensor lifetimes replayed through the caching allocator."""

from dataclasses import dataclass
from typing import NamedTuple

from ...models.training.lifetimes import TensorLifetime, TracedStep
from .allocator import Block, CachingAllocator


@dataclass(frozen=True)
class Moment:
    """Memory just after one tensor was made."""

    phase: str
    name: str
    tensor_bytes: int
    allocated_bytes: int
    reserved_bytes: int


class Timeline(NamedTuple):
    moments: list[Moment]
    peak: Moment  # of the tensors themselves
    live_at_peak: list[TensorLifetime]  # largest first


def replay(lifetimes: TracedStep, capacity_bytes: float = float("inf")) -> Timeline:
    events: list[tuple[int, TensorLifetime | str]] = [*lifetimes.phases]
    events += [
        (tick, t) for t in lifetimes.tensors for tick in (t.made, t.freed) if tick is not None
    ]
    allocator = CachingAllocator(capacity_bytes)
    blocks: dict[int, Block] = {}
    moments: dict[int, Moment] = {}
    phase, tensor_bytes = "", 0
    for tick, event in sorted(events, key=lambda event: event[0]):
        if isinstance(event, str):
            phase = event
        elif tick == event.made:
            blocks[tick] = allocator.allocate(event.size_bytes)
            tensor_bytes += event.size_bytes
            sizes = (tensor_bytes, allocator.allocated_bytes, allocator.reserved_bytes)
            moments[tick] = Moment(phase, event.name, *sizes)
        else:
            allocator.free(blocks.pop(event.made))
            tensor_bytes -= event.size_bytes
    if not moments:
        return Timeline([], Moment(phase, "", 0, 0, 0), [])
    peak = max(moments, key=lambda tick: moments[tick].tensor_bytes)
    live = [t for t in lifetimes.tensors if t.made <= peak and (t.freed is None or t.freed > peak)]
    return Timeline(
        list(moments.values()), moments[peak], sorted(live, key=lambda t: -t.size_bytes)
    )
