"""The links and tiers of a deployment, made when they are first used."""

from collections.abc import Hashable
from functools import cache
from typing import NamedTuple

import simpy

from ...models.hardware.tiers import BANDWIDTH_EFFICIENCY, Tier, port_bytes_per_s
from ...models.serving.engine_config import EngineConfig
from .links import Link, Path, Transfer

_HANDOVER_LATENCY_S = 1e-3  # assumed: the two engines tell each other where the blocks lie
_MOST_IMBALANCE, _SLACK = 1.5, 4


class Place(NamedTuple):
    """One engine: a replica, or one of the batches in its pipeline."""

    pool: str
    replica: int
    lane: int

    def __str__(self) -> str:
        return f"{self.pool} {self.replica}" + f".{self.lane}" * bool(self.lane)


class TierPaths(NamedTuple):
    reading: Path
    writing: Path
    inside: Path


class Uplinks(NamedTuple):
    """The racks of two pools' replicas, and each rack's links out and in."""

    sender_racks: list[int]
    receiver_racks: list[int]
    links: list[tuple[Link, Link]]

    def crossed(self, sender: int, receiver: int) -> tuple[Link, ...]:
        source, target = self.sender_racks[sender], self.receiver_racks[receiver]
        return () if source == target else (self.links[source][0], self.links[target][1])

    def near(self, sender: int, loads: list[int]) -> int | None:
        """The least loaded receiver in the sender's rack, unless it is much busier than others."""
        rack, most = self.sender_racks[sender], _MOST_IMBALANCE * min(loads) + _SLACK
        own = (i for i, each in enumerate(self.receiver_racks) if each == rack and loads[i] <= most)
        return min(own, key=loads.__getitem__, default=None)


class Wiring:
    def __init__(self, env: simpy.Environment, record: bool) -> None:
        self.transfers: list[Transfer] = []
        self._env, self._log = env, self.transfers if record else None
        self._link, self._path = cache(Link), cache(self._new_path)

    def _new_path(self, latency_s: float, *links: Link) -> Path:
        return Path(self._env, links, latency_s, self._log)

    @staticmethod
    def owner(place: Place, tier: Tier) -> Hashable:
        """Those who name the same owner share a tier's room and its bandwidth."""
        return f"pooled {tier.name}" if tier.pooled else f"{place._replace(lane=0)} {tier.name}"

    def tier(self, place: Place, server: EngineConfig, tier: Tier) -> TierPaths:
        owner, latency_s = self.owner(place, tier), tier.latency_us * 1e-6
        port_speed = server.parallel.tp * port_bytes_per_s(server.device, tier.port)
        inside = self._link(f"{owner} memory", tier.internal_bytes_per_s)
        reading, writing = (
            self._path(
                latency_s,
                self._link(f"{place} {tier.port} port {ours}", port_speed),
                self._link(f"{owner} {theirs}", tier.link_bytes_per_s),
                inside,
            )
            for ours, theirs in (("in", "out"), ("out", "in"))
        )
        return TierPaths(reading, writing, self._path(0, inside))

    def between(
        self,
        source: Place,
        sender: EngineConfig,
        target: Place,
        receiver: EngineConfig,
        port: str,
        shared: tuple[Link, ...] = (),
    ) -> Path:
        """Every GPU of a replica sends, or receives, its own part of a cache."""
        stated_gb_s = receiver.mechanisms.phases.transfer_gb_s
        links = []
        for place, server, way in ((source, sender, "out"), (target, receiver, "in")):
            speed = (
                BANDWIDTH_EFFICIENCY * stated_gb_s * 1e9
                if stated_gb_s
                else port_bytes_per_s(server.device, port)
            )
            links.append(self._link(f"{place} {port} port {way}", server.parallel.tp * speed))
        return self._path(_HANDOVER_LATENCY_S, *links, *shared)


def handover_port(sender: EngineConfig, receiver: EngineConfig, gpus: int) -> str:
    """Pools talk over the GPUs' own links only if all their `gpus` fit in one node."""
    device = receiver.device
    is_near = sender.device == device and gpus <= (device.link_domain_gpus or device.gpus_per_node)
    return "peer" if is_near else "network"
