"""What the pre-flight check knows of any job: its peak memory by batch and context, what it
offloads, and which options would lower the peak."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ...estimators.memory.overhead import (
    EXACT_PARTS,
    Count,
    MemoryOverhead,
    Need,
    Usage,
    overhead_features,
)
from ...models.base.settings import build
from ...models.hardware.devices import Device
from ...models.hardware.tiers import load_tier
from ...models.llm.architecture import Architecture
from ...models.records.calibration import Calibration
from ...models.serving.engines import EngineSpec
from ...models.serving.placement import Placement
from .node_tiers import TIER_SIZE_OPTIONS, Shortage, shortages

USUAL_CONTEXT = 2048  # in tokens, where neither the user nor the model gives one
UNKNOWN_PADDING = "Whether the batches hold padding is not known"  # how that warning begins
_MAX_DEGREE = 1024  # the largest parallel degree that is suggested
_MAX_TP = 8  # tensor parallelism stays within a node

Options = Mapping[str, Any]  # arguments of `memory`, by name
Ladder = list[Options]  # the steps of one kind of change, from the mildest up


class Query(NamedTuple):
    """A job to size. Without a `device` it gets sizes but no verdict."""

    model: Architecture
    options: Options
    calibration: Calibration
    device: Device | None


class PeakMemory(NamedTuple):
    """The peak on a job's fullest GPU as the driver would report it, and what the job needs."""

    parts: dict[str, float]  # in bytes, which add up to `peak_bytes`
    low_bytes: float  # this and `high_bytes` are the 90% interval of `needed_bytes`
    peak_bytes: float  # on a GPU with room to spare
    high_bytes: float
    allocated_bytes: float  # as PyTorch would report it
    reserved_bytes: float
    needed_bytes: float  # once the allocator has given spare blocks back

    @property
    def need(self) -> Need:
        """What decides whether the job runs out of memory."""
        return Need(self.low_bytes, self.needed_bytes, self.high_bytes)

    def within(self, capacity_bytes: float) -> "PeakMemory":
        """The peak on a GPU of this size, on which the allocator may have to keep less."""
        returned_bytes = self.peak_bytes - max(capacity_bytes, self.needed_bytes)
        if returned_bytes <= 0:
            return self
        return self._replace(
            parts=self.parts | {"overhead": self.parts.get("overhead", 0) - returned_bytes},
            peak_bytes=max(capacity_bytes, self.needed_bytes),
            reserved_bytes=self.reserved_bytes - returned_bytes,
        )

    @property
    def shown_parts(self) -> dict[str, float]:
        """The parts, none below 0. Where measured runs held less than was counted, by more than
        all the overhead, the parts that kernels decide are each lowered in proportion."""
        overhead_bytes = self.parts.get("overhead", 0)
        if overhead_bytes >= 0:
            return self.parts
        added_bytes = self.peak_bytes - self.allocated_bytes
        inexact = self.parts.keys() - {*EXACT_PARTS, "overhead"}
        share = 1 - (added_bytes - overhead_bytes) / sum(self.parts[name] for name in inexact)
        lowered = {name: share * self.parts[name] for name in inexact}
        return self.parts | lowered | {"overhead": added_bytes}


def peak_memory(parts: Mapping[str, float], usage: Usage) -> PeakMemory:
    """The peak of the counted `parts`, with all that `usage` adds to them as one more part."""
    allocated_bytes, reserved_bytes, peak_bytes = usage.middle.values()
    parts = {**parts, "overhead": peak_bytes - sum(parts.values())}
    low, needed, high = usage.need
    return PeakMemory(parts, low, peak_bytes, high, allocated_bytes, reserved_bytes, needed)


def counted_peak(count: Count, overhead: MemoryOverhead) -> PeakMemory:
    """The peak of a count of tensors, with the overhead that was learned for such sizes."""
    return peak_memory(count.parts, overhead.usage(count))


def with_overhead(
    parts: Mapping[str, float], overhead: MemoryOverhead, distributed: bool
) -> PeakMemory:
    """`counted_peak`, for tensors of which only the parts at the peak are known."""
    return counted_peak(Count(parts, overhead_features(parts, distributed)), overhead)


class MemoryModel(ABC):
    """One job on one kind of GPU. Building it checks the options, after which `at` is quick."""

    query: Query
    batch: int  # in sequences
    context: int  # in tokens
    gpus: int
    weight_dtype: str
    is_measured = False  # runs like this one stand behind its interval
    engine: EngineSpec | None = None  # the engine whose pool is part of the answer
    context_multiple = 1  # the job's context must be a multiple of this

    @abstractmethod
    def at(self, batch: int, context: int) -> PeakMemory:
        """The peak if the job had this batch and context."""

    @abstractmethod
    def result_fields(self) -> dict[str, Any]:
        """The fields of the `Memory` result that only this kind of job has."""

    @abstractmethod
    def ladders(self) -> Iterator[Ladder]:
        """The kinds of change that lower the peak, from the least disruptive."""

    @abstractmethod
    def _offloaded(self, node_gpus: int) -> dict[str, float]:
        """The bytes that a node with this many of the job's GPUs holds in each tier."""

    def warnings(self) -> list[str]:
        """What the user should know of this job, beside its sizes."""
        return []

    @cached_property
    def omissions(self) -> Sequence[str]:
        """What the job assumes and its framework has no setting for."""
        return ()

    @cached_property
    def savers(self) -> Options:
        """The unused options that save memory at a cost in time only."""
        return {}

    @property
    def peak(self) -> PeakMemory:
        """The peak at the job's own batch and context."""
        return self.at(self.batch, self.context)

    @cached_property
    def tier_bytes(self) -> dict[str, float]:
        """What the job's fullest node holds in each memory tier."""
        _, options, _, device = self.query
        node_gpus = options.get("gpus_per_node") or (device or Device).gpus_per_node
        return self._offloaded(min(self.gpus, node_gpus))

    @cached_property
    def shortages(self) -> list[Shortage]:
        """The node's tiers that are too small. A tier of no stated size has the usual one."""
        _, options, _, device = self.query
        if device is None:
            return []
        edits = build(Placement, options).tiers
        capacities = {
            tier: options.get(TIER_SIZE_OPTIONS.get(tier, ""))
            or load_tier(tier, device, edits).free_bytes
            for tier in self.tier_bytes
        }
        return shortages(self.tier_bytes, capacities)

    def _doublings(self, degree: str) -> Ladder:
        """Ever larger values of a parallel degree, such as "tp"."""
        most = _MAX_TP if degree == "tp" else _MAX_DEGREE
        sizes = (
            self.query.options.get(degree, 1) << power for power in range(1, most.bit_length())
        )
        return [{degree: size} for size in sizes if size <= most]
