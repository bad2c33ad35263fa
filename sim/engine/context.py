"""What all the engines of one deployment have in common during a run."""

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from ...models.hardware.tiers import Tier, port_bytes_per_s
from ...models.serving.engine_config import EngineConfig
from ...models.traffic.workloads import Workload
from ..core.links import Link, Path, TransferLog
from ..core.records import RequestMetrics
from .eviction import BlockStore

if TYPE_CHECKING:
    from ..core.events import Environment


class EngineId(NamedTuple):
    """Names one engine. A replica with P pipeline stages has P virtual engines, and others one."""

    pool: str
    replica: int
    virtual_engine: int

    def __str__(self) -> str:
        return f"{self.pool} {self.replica}" + f".{self.virtual_engine}" * bool(self.virtual_engine)

    def tier_name(self, tier: Tier) -> str:
        """Engines that get the same name share the tier's capacity and its bandwidth."""
        return f"pooled {tier.name}" if tier.pooled else f"{self.pool} {self.replica} {tier.name}"


class TierPaths(NamedTuple):
    """The paths between an engine and a memory tier, such as the host's memory or a drive."""

    reading: Path
    writing: Path
    internal: Path  # for work that is computed in the tier, and so crosses no link


def tier_links(engine: EngineId, config: EngineConfig, tier: Tier) -> list[list[tuple[str, float]]]:
    """For reading and then for writing, the name and the bytes a second of each link that a
    transfer crosses: the GPUs' ports, the tier's own link and the tier's memory."""
    name = engine.tier_name(tier)
    ports_bytes_per_s = config.parallel.tp * port_bytes_per_s(config.device, tier.port)
    return [
        [
            (f"{engine} {tier.port} port {gpu_side}", ports_bytes_per_s),
            (f"{name} {tier_side}", tier.link_bytes_per_s),
            (f"{name} memory", tier.internal_bytes_per_s),
        ]
        for gpu_side, tier_side in (("in", "out"), ("out", "in"))
    ]


@dataclass
class SimContext:
    """The clock, the traffic and the switches of a run, with its records and its links."""

    env: "Environment"
    workload: Workload
    leap: bool  # if False, every step is an event of its own
    record: bool  # if False, no steps or transfers are logged, but only the requests' times

    def __post_init__(self) -> None:
        self.metrics = RequestMetrics(len(self.workload))
        self.tier_stores: dict[str, BlockStore] = {}  # prefix caches, by `EngineId.tier_name`
        self.transfers = TransferLog()
        # A link or a path is made when it is first named, and is shared by all who name it.
        env = self.env
        log = self.transfers if self.record else None
        self.link = cache(Link)
        self.path = cache(lambda latency_s, *links: Path(env, links, latency_s, log))

    def tier_paths(self, engine: EngineId, config: EngineConfig, tier: Tier) -> TierPaths:
        """The paths over `tier_links`."""
        reading, writing = (
            [self.link(*link) for link in links] for links in tier_links(engine, config, tier)
        )
        latency_s = tier.latency_us * 1e-6
        return TierPaths(
            self.path(latency_s, *reading),
            self.path(latency_s, *writing),
            self.path(0, reading[-1]),
        )
