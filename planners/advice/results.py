"""What `roofcast allocate` reports. `docs/commands.md` explains the fields."""

from dataclasses import dataclass, field, fields
from typing import Self

from ...estimators.intervals import Certainty
from ...models.records.results import Record, Result
from ...sim.metrics.results import Latency, PoolSummary
from ..serving.results import PlanOption


@dataclass(frozen=True)
class PlacedReplica:
    """Where one replica runs. Nodes count from 0 for each GPU type, and GPUs for each node."""

    role: str  # It is both, prefill or decode.
    nodes: list[int]
    node_gpus: list[int]  # It takes these GPUs on each of its nodes.


@dataclass(frozen=True)
class AllocatedService:
    """One model's share of the pool. The fields from `model` on are those of a plan's option."""

    name: str
    placement: list[PlacedReplica]
    gpus_by_type: dict[str, int]  # It would need so many of each type that meets its targets.
    model: str
    gpu: str
    gpus: int
    replicas: int
    prefill_replicas: int
    spare: int
    pools: list[PoolSummary]
    request_rate_per_s: float
    ttft_ms: Latency
    tpot_ms: Latency
    headroom: float | None
    limited_by: list[str]
    middle_gpus: int | None
    confidence: float
    certainty: Certainty
    node_commands: list[str]
    prefill_node_commands: list[str] | None
    worker_command: str | None
    prefill_worker_command: str | None
    router_command: str | None
    launch_notes: list[str]
    context: int
    model_context: int | None
    bench_command: str
    _option: PlanOption = field(repr=False, compare=False)  # Its prices only count its GPUs.

    @classmethod
    def of(
        cls, option: PlanOption, name: str, placement: list[PlacedReplica], gpus: dict[str, int]
    ) -> Self:
        """Takes from an option all that has nothing to do with its price."""
        taken = {
            own.name: vars(option)[own.name] for own in fields(cls) if own.name in vars(option)
        }
        return cls(name, placement, gpus, **taken, _option=option)


@dataclass(frozen=True)
class Shortfall:
    """A service that the pool cannot hold. With a `reason`, no number of these GPUs would do."""

    name: str
    model: str
    gpu: str | None
    gpus: int | None  # It needs so many.
    missing_gpus: int | None  # The pool must grow by so many, on top of earlier shortfalls.
    reason: str | None


@dataclass(frozen=True)
class PoolUse:
    """One GPU type of the pool."""

    gpu: str
    available_gpus: int
    used_gpus: int
    gpus_per_node: int


@dataclass(frozen=True)
class Allocation(Result):
    """The answer of `roofcast allocate`."""

    services: list[AllocatedService]  # These are the ones that fit.
    shortfalls: list[Shortfall]
    pool: list[PoolUse]
    scenario: str | None  # This is the text of a fleet file, if every service fits.
    warnings: list[str]
    record: Record
