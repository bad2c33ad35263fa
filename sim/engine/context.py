"""What all the engines of one deployment have in common during a run."""

from dataclasses import dataclass

from ...models.traffic.workloads import Workload
from ..core.events import Environment
from ..core.request_metrics import RequestMetrics
from ..core.wiring import Wiring
from .eviction import BlockStore


@dataclass
class SimContext:
    """The clock, the traffic and the switches of a run, with its records and its links."""

    env: Environment
    workload: Workload
    leap: bool  # if False, every step is an event of its own
    record: bool  # if False, no steps or transfers are logged, but only the requests' times

    def __post_init__(self) -> None:
        self.metrics = RequestMetrics(len(self.workload))
        self.wiring = Wiring(self.env, self.record)
        self.tier_stores: dict[str, BlockStore] = {}  # prefix caches, by `EngineId.tier_name`
