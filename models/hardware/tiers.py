"""Memories beside a GPU's own, and the ports that reach them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from ...data import FOLDER
from ..base.errors import InputError, check_range, error_context
from ..base.units import GIB, number
from ..base.validation import check_keys
from ..files import read_toml
from .devices import Device

TIERS = ("peer", "host", "cxl", "remote", "nvme")  # a prefix is sought in this order
BANDWIDTH_EFFICIENCY = (
    0.8  # of a link's or a memory's peak; pinned copies get 12.4 of 16 GB/s, and 26 of 32
)
COHERENT_GB_S = 256  # a GPU's half of a Grace CPU's memory, to which its link is faster still
_NUMBERS = ("capacity_gib", "cache_gib", "link_gb_s", "bandwidth_gb_s", "latency_us")

TierEdits = tuple[tuple[str, str, float], ...]  # a tier, one of its keys, and the value


@dataclass(frozen=True)
class Tier:
    """`data/tiers.toml` explains the fields."""

    name: str
    port: str
    capacity_gib: float
    bandwidth_gb_s: float
    latency_us: float
    cache_gib: float = 0
    link_gb_s: float | None = None
    pooled: bool = False
    source: str = ""

    @property
    def free_bytes(self) -> float:
        """What its prefix cache leaves."""
        return (self.capacity_gib - self.cache_gib) * GIB

    @property
    def internal_bytes_per_s(self) -> float:
        return BANDWIDTH_EFFICIENCY * self.bandwidth_gb_s * 1e9

    @property
    def link_bytes_per_s(self) -> float:
        return min(
            BANDWIDTH_EFFICIENCY * (self.link_gb_s or self.bandwidth_gb_s) * 1e9,
            self.internal_bytes_per_s,
        )


def port_bytes_per_s(device: Device, port: str) -> float:
    """Of one GPU, in one direction. In a mesh, one neighbour has only its own link."""
    peer_gb_s = device.link_gb_s or device.host_link_gb_s
    if device.link == "xgmi":
        peer_gb_s /= max(device.gpus_per_node - 1, 1)
    speeds = {"host": device.host_link_gb_s, "peer": peer_gb_s, "network": device.network_gb_s}
    return BANDWIDTH_EFFICIENCY * speeds[port] * 1e9


def parse_tier_edits(key: str, given: object) -> TierEdits:
    if not isinstance(given, Mapping) or not all(isinstance(t, Mapping) for t in given.values()):
        raise InputError(f"{key} is not a table of tiers. Write a section like [tiers.nvme].")
    check_keys(given, TIERS)
    edits = []
    for tier, table in given.items():
        with error_context(f"tiers.{tier}"):
            check_keys(table, _NUMBERS)
            for name, value in table.items():
                edits.append((tier, name, found := number(name, value)))
                check_range(name, found, 1e-3 * name.endswith("gb_s"), 10**9)
    return tuple(sorted(edits))


@cache
def _shipped() -> dict[str, dict[str, Any]]:
    return read_toml(FOLDER / "tiers.toml")


def _usual_host(device: Device) -> str:
    if not device.is_desktop:
        return "host"
    return "superchip" if device.host_link_gb_s > COHERENT_GB_S else "desktop"


def load_tier(name: str, device: Device, edits: TierEdits) -> Tier:
    own: dict[str, Any] = {key: value for tier, key, value in edits if tier == name}
    usual = _shipped()[_usual_host(device) if name == "host" else name]
    # A cache of a stated size shows that there is room for it.
    roomy = {"capacity_gib": max(usual["capacity_gib"], own.get("cache_gib", 0))}
    tier = Tier(name, **usual | roomy | own)
    if tier.free_bytes < 0:
        raise InputError(f"tiers.{name}: cache_gib exceeds capacity_gib. Lower it.")
    return tier
