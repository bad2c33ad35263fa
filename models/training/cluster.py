"""The machines that a job trains on: their nodes, their network, and where they can offload."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ..base.errors import InputError
from ..base.settings import OptionGroup, chosen, freeform, ranged, switch, text
from ..base.units import GIB, count, number, size_bytes
from ..hardware.devices import Device, load_device
from ..hardware.tiers import COHERENT_GB_S, Tier, load_tier
from .job import OFFLOAD_TIERS

MOST_GPUS = 2**20
_MOST_BYTES = 2**60
_GPUS_PER_SOCKET = 4


class NodeGroup(NamedTuple):
    """Nodes of one kind. A tier's size and speed are a node's."""

    device: Device
    gpus: int
    node_gpus: int  # that share a host
    domain_gpus: int  # that reach each other without the network
    network_bytes_per_s: float  # of each GPU
    tiers: tuple[Tier, ...]

    def tier(self, name: str) -> Tier:
        return self.tiers[OFFLOAD_TIERS.index(name)]


@dataclass(frozen=True)
class Cluster(OptionGroup):
    gpus_per_node: int | None = ranged(None, count, "N", 1, 1024, "By default as they are sold.")
    network_gb_s: float | None = ranged(
        None, number, "GB_S", 1e-3, 10**5, "Each GPU's network, in one direction: 50."
    )
    host_memory: float | None = ranged(
        None, size_bytes, "SIZE", GIB, _MOST_BYTES, "Of a node, like 192GiB."
    )
    host_bandwidth_gb_s: float | None = ranged(
        None, number, "GB_S", 0.1, 10**5, "The peak of the host's memory."
    )
    drive: float = ranged(0, size_bytes, "SIZE", 0, _MOST_BYTES, "A node's NVMe room, like 4TB.")
    drive_gb_s: float | None = ranged(None, number, "GB_S", 0.01, 10**4, "Its speed: 7.")
    cxl_memory: float = ranged(0, size_bytes, "SIZE", 0, _MOST_BYTES, "A node's CXL memory.")
    other_gpus: int = ranged(
        0, count, "N", 0, MOST_GPUS, "So many of --gpus are in nodes of another kind."
    )
    other_gpu: str | None = freeform(None, text, "NAME", "Their GPU; by default --gpu.")
    other_network_gb_s: float | None = ranged(None, number, "GB_S", 1e-3, 10**5, "Their network.")
    bridge_gb_s: float | None = ranged(
        None, number, "GB_S", 1e-3, 10**5, "Each GPU's link to the other kind."
    )
    split_by: str = chosen(
        "data", ("data", "stages"), "The other kind holds data-parallel ranks, or the last stages."
    )
    even_split: bool = freeform(False, switch, None, "Give both kinds equal work and state.")

    def __post_init__(self) -> None:
        super().__post_init__()
        kinds = ("other_gpu", "other_network_gb_s", "bridge_gb_s", "split_by", "even_split")
        self.require(("other_gpus",), *kinds)
        self.require(("drive",), "drive_gb_s")

    def node_groups(self, device: Device, gpus: int) -> tuple[NodeGroup, ...]:
        if self.other_gpus >= gpus:
            raise InputError(f"--other-gpus {self.other_gpus} leaves none of --gpus. Lower it.")
        first = self._site(device, gpus - self.other_gpus, self.network_gb_s)
        if not self.other_gpus:
            return (first,)
        other = load_device(self.other_gpu) if self.other_gpu else device
        network_gb_s = self.other_network_gb_s or self.network_gb_s
        return first, self._site(other, self.other_gpus, network_gb_s)

    def bridge_bytes_per_s(self, node_groups: tuple[NodeGroup, ...]) -> float:
        return (self.bridge_gb_s or 0) * 1e9 or min(
            site.network_bytes_per_s for site in node_groups
        )

    def _site(self, device: Device, gpus: int, network_gb_s: float | None) -> NodeGroup:
        node_gpus = min(self.gpus_per_node or device.gpus_per_node, gpus)
        domain_gpus = max(device.link_domain_gpus or 0, node_gpus)
        if gpus > domain_gpus > node_gpus:  # groups double, so they leave part of a rack unused
            domain_gpus = 1 << (domain_gpus.bit_length() - 1)
        host, cxl, nvme = (load_tier(name, device, ()) for name in OFFLOAD_TIERS)
        usual_gb_s = host.bandwidth_gb_s * (
            1 if device.is_desktop else -(-node_gpus // _GPUS_PER_SOCKET)
        )
        if device.host_link_gb_s > COHERENT_GB_S:
            usual_gb_s = node_gpus * COHERENT_GB_S
        host = replace(
            host,
            capacity_gib=(self.host_memory or 0) / GIB or host.capacity_gib,
            bandwidth_gb_s=self.host_bandwidth_gb_s or usual_gb_s,
        )
        drive_gb_s = self.drive_gb_s or nvme.link_gb_s or nvme.bandwidth_gb_s
        nvme = replace(
            nvme, capacity_gib=self.drive / GIB, link_gb_s=drive_gb_s, bandwidth_gb_s=drive_gb_s
        )
        tiers = (host, replace(cxl, capacity_gib=self.cxl_memory / GIB), nvme)
        network = (network_gb_s or device.network_gb_s) * 1e9
        return NodeGroup(device, gpus, node_gpus, domain_gpus, network, tiers)
