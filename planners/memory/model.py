"""What a job needs on its fullest GPU, as a quick function of its batch and context."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from ...estimators.memory.overhead import MemoryOverhead
from ...estimators.training.memory import BytesByPart

USUAL_CONTEXT = 2048


class PeakMemory(NamedTuple):
    """The parts add up to `peak_bytes`. The job may just run in `least_bytes`."""

    parts: BytesByPart
    low_bytes: float
    peak_bytes: float
    high_bytes: float
    allocated_bytes: float | None = None
    reserved_bytes: float | None = None


class MemoryModel(ABC):
    batch: int
    context: int
    gpus: int
    weight_dtype: str
    warnings: Sequence[str] = ()
    context_multiple = 1  # of which the job's context must be one
    needs_fp32 = False  # whether the engine runs this model in no narrower type on this GPU
    is_measured = False  # whether runs like this one stand behind its interval
    savers: Mapping[str, str] = MappingProxyType({})  # unused options that cost at most time
    omissions: Sequence[str] = ()  # what the job assumes and its framework has no setting for

    def lower_limits(self) -> list[int]:
        """Return limits on an engine's sequences that would free memory, from the highest."""
        return []

    @abstractmethod
    def at(self, batch: int, context: int) -> PeakMemory: ...

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """Fields of the result that only this kind of job has."""


def with_overhead(
    parts: BytesByPart, unseen: MemoryOverhead, distributed: bool, doubtful_bytes: float = 0
) -> PeakMemory:
    usage = unseen.usage(parts, distributed, doubtful_bytes)
    allocated_bytes, reserved_bytes, peak_bytes = usage.middle.values()
    parts = parts | {"overhead": peak_bytes - sum(parts.values())}
    return PeakMemory(
        parts, usage.low_bytes, peak_bytes, usage.high["device"], allocated_bytes, reserved_bytes
    )
