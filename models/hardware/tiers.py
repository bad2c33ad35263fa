"""The memory tiers beyond a GPU's own, such as host memory and NVMe, and the links to them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from ..base.errors import InputError, check_range, error_context
from ..base.shipped import shipped_toml
from ..base.units import GIB, number
from ..base.validation import check_keys
from .devices import Device

TIERS = ("peer", "host", "cxl", "remote", "nvme")  # a cached prefix is sought in this order
# The share of a link's or a memory's peak that transfers reach. Copies from pinned memory get
# 12.4 of 16 GB/s, and 26 of 32.
BANDWIDTH_EFFICIENCY = 0.8
# One GPU's half of a Grace CPU's memory bandwidth. A faster link to the host marks a superchip.
COHERENT_GB_S = 256
PROCESS_BYTES = 4 * GIB  # assumed, for each process that uses a GPU: runtime, pinned buffers
HOST_SHARE = 0.95  # of the host's memory, which the operating system leaves to the job
_NUMBERS = ("capacity_gib", "cache_gib", "link_gb_s", "bandwidth_gb_s", "latency_us")

TierEdits = tuple[tuple[str, str, float], ...]
"""A scenario's changes to the shipped tiers, each as a tier, one of its keys and the value."""


@dataclass(frozen=True)
class Tier:
    """One memory that tensors can be offloaded to. data/tiers.toml explains the fields."""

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
        """The room for weights and live KV cache, beside the tier's prefix cache."""
        return (self.capacity_gib - self.cache_gib) * GIB

    @property
    def internal_bytes_per_s(self) -> float:
        """The bandwidth that work done inside the tier reaches."""
        return BANDWIDTH_EFFICIENCY * self.bandwidth_gb_s * 1e9

    @property
    def link_bytes_per_s(self) -> float:
        """The bandwidth that transfers out of the tier reach, in one direction."""
        return min(
            BANDWIDTH_EFFICIENCY * (self.link_gb_s or self.bandwidth_gb_s) * 1e9,
            self.internal_bytes_per_s,
        )


def port_bytes_per_s(device: Device, port: str) -> float:
    """Return what one GPU reaches in one direction on its `host`, `peer` or `network` link.

    In an xGMI mesh, one peer is reached over only its share of the links.
    """
    peer_gb_s = device.link_gb_s or device.host_link_gb_s
    if device.link == "xgmi":
        peer_gb_s /= max(device.gpus_per_node - 1, 1)
    speeds = {"host": device.host_link_gb_s, "peer": peer_gb_s, "network": device.network_gb_s}
    return BANDWIDTH_EFFICIENCY * speeds[port] * 1e9


def parse_tier_edits(key: str, given: object) -> TierEdits:
    """Parse and check a scenario's `[tiers.NAME]` sections."""
    if not isinstance(given, Mapping) or not all(isinstance(t, Mapping) for t in given.values()):
        raise InputError(f"{key} is not a table of tiers. Write a section like [tiers.nvme].")
    check_keys(given, TIERS)
    edits = []
    for tier, table in given.items():
        with error_context(f"tiers.{tier}"):
            check_keys(table, _NUMBERS)
            for name, text in table.items():
                value = number(name, text)
                check_range(name, value, 1e-3 if name.endswith("gb_s") else 0.0, 10**9)
                edits.append((tier, name, value))
    return tuple(sorted(edits))


@cache
def _shipped() -> dict[str, dict[str, Any]]:
    return shipped_toml("tiers.toml")


def _usual_host(device: Device) -> str:
    """Name the shipped tier that describes the host in which this GPU is usually found."""
    if device.has_unified_memory:
        return "unified"
    if not device.is_desktop:
        return "host"
    return "superchip" if device.host_link_gb_s > COHERENT_GB_S else "desktop"


def check_can_offload(device: Device, option: str, fix: str) -> None:
    """Refuse an option that offloads to a host whose memory is the GPU's own."""
    if device.has_unified_memory:
        raise InputError(
            f"{option} frees nothing on {device.id}, whose GPU and host have one pool of memory. "
            f"Drop it, and {fix}."
        )


def load_tier(name: str, device: Device, edits: TierEdits) -> Tier:
    """Return the shipped tier of this name beside this GPU, with the user's edits applied."""
    own: dict[str, Any] = {key: value for tier, key, value in edits if tier == name}
    usual = _shipped()[_usual_host(device) if name == "host" else name]
    # A cache of a stated size shows that there is room for it.
    roomy = {"capacity_gib": max(usual["capacity_gib"], own.get("cache_gib", 0))}
    tier = Tier(name, **usual | roomy | own)
    if tier.free_bytes < 0:
        raise InputError(f"tiers.{name}: cache_gib exceeds capacity_gib. Lower it.")
    return tier
