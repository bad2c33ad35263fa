"""The answer of `roofcast fleet`. `docs/fleets.md` explains the fields."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ...estimators.intervals import Certainty
from ...models.records.results import Record, Result
from ..metrics.details import Columns
from ..metrics.results import Latency, frame

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class ServiceSummary:
    """How one service fared over the whole run."""

    name: str
    model: str
    gpu: str
    tp: int
    replicas: int
    prefill_replicas: int
    mean_replicas: float
    mean_prefill_replicas: float
    startup_s: float
    priority: int
    requests: int
    completed: int
    rejected: int
    retried: int
    failed: int
    ttft_ms: Latency
    tpot_ms: Latency
    e2e_s: Latency
    output_tokens_per_s: float
    met_share: float | None
    missed_targets: list[str]
    overloaded: bool
    busy_share: float
    capped_share: float
    bound_by: str
    certainty: Certainty


@dataclass(frozen=True)
class BudgetSummary:
    """How well a power budget was kept: the row's, or that of the worst rack."""

    scope: str  # row or rack
    budget_w: float
    peak_w: float
    over_s: float
    longest_over_s: float


@dataclass(frozen=True)
class OutageSummary:
    """The outages of one kind, and the blast radius of the worst."""

    kind: str  # gpu, node or spot
    count: int = 0
    most_gpus: int = 0  # of the replicas that one stopped, with GPUs that did not themselves fail
    most_serving_share: float = 0.0  # that one took of any pool's serving replicas
    requests_lost: int = 0


@dataclass(frozen=True)
class FixedFleet:
    """The same fleet without autoscaling, for comparison."""

    gpu_hours: float
    busy_share: float
    usd: float | None
    energy_kwh: float
    met_share: float | None
    missed_targets: list[str]


@dataclass(frozen=True)
class Oversubscription:
    """The largest fleet that power capping fits in the budgets, beside what nameplates allow."""

    nameplate_gpus: int
    gpus: int
    replicas: dict[str, int]
    latency_costs: dict[str, float]


@dataclass(frozen=True)
class FleetRun(Result):
    """The cost, power and service quality of a fleet over a run."""

    duration_s: float
    gpus: int
    racks: int
    gpu_hours: float
    busy_share: float
    usd: float | None
    usd_per_million_output_tokens: float | None
    energy_kwh: float
    energy_usd: float
    mean_power_w: float
    peak_power_w: float
    nameplate_w: float
    services: list[ServiceSummary]
    met_share: float | None
    meets_targets: bool | None
    missed_targets: list[str]
    budgets: list[BudgetSummary]
    outages: list[OutageSummary]
    fixed: FixedFleet | None
    oversubscription: Oversubscription | None
    bound_by: str  # that of the busiest service
    confidence: float  # in percent: the chance that the real deployment does at least as well
    cautious: bool  # whether that is over 50
    certainty: Certainty
    warnings: list[str]
    record: Record
    _columns: Columns = field(repr=False, compare=False)

    def over_time(self) -> "pandas.DataFrame":
        """A row for each tick: power, GPUs, and each pool's replicas, load and cap."""
        return frame(self._columns)
