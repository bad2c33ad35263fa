"""The machines that a job trains on: their nodes, their network, and where they can offload."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ..base.errors import InputError
from ..base.settings import OptionGroup, chosen, freeform, path, ranged, toggle
from ..base.units import GIB, count, number, size_bytes
from ..hardware.devices import Device, load_device
from ..hardware.tiers import COHERENT_GB_S, Tier, check_can_offload, load_tier
from .job import OFFLOAD_TIERS

MAX_GPUS = 2**20
MAX_TIER_BYTES = 2**60
_GPUS_PER_SOCKET = 4
_IN_MEMORY = ("memory",)  # that command takes the options that say whether offloaded state fits
_network_gb_s = partial(ranged, None, number, "GB_S", 1e-3, 10**5)  # declares such a bandwidth


class NodeGroup(NamedTuple):
    """The nodes of a cluster that have the same GPUs and network."""

    device: Device
    gpus: int
    node_gpus: int  # the GPUs that share a host
    domain_gpus: int  # the GPUs that reach each other without the network, as over NVLink
    network_bytes_per_s: float  # of each GPU, in one direction
    tiers: tuple[Tier, ...]  # in the order of `OFFLOAD_TIERS`, each with a node's size and speed

    def tier(self, name: str) -> Tier:
        """Return a node's `host` memory, `cxl` memory or `nvme` drive."""
        return self.tiers[OFFLOAD_TIERS.index(name)]


def check_offload(device: Device, offload: str) -> None:
    """Refuse to offload from unified memory. Even a drive's data is staged in that same pool."""
    if offload != "none":
        check_can_offload(device, "--offload", "add GPUs or use --train lora")


class Cluster(OptionGroup):
    """The options that describe the nodes, of which there may be two kinds. Sizes are in bytes."""

    title = "Cluster"

    gpus_per_node: int | None = ranged(
        None, count, "N", 1, 1024, "GPUs in a node; by default as they are sold.", _IN_MEMORY
    )
    network_gb_s: float | None = _network_gb_s(
        "Each GPU's network bandwidth, in one direction: 50."
    )
    host_memory: float | None = ranged(
        None,
        size_bytes,
        "SIZE",
        GIB,
        MAX_TIER_BYTES,
        "A node's host memory, like 192GiB.",
        _IN_MEMORY,
    )
    host_bandwidth_gb_s: float | None = ranged(
        None, number, "GB_S", 0.1, 10**5, "The peak bandwidth of a node's host memory."
    )
    drive: float = ranged(
        0, size_bytes, "SIZE", 0, MAX_TIER_BYTES, "A node's NVMe capacity, like 4TB.", _IN_MEMORY
    )
    drive_gb_s: float | None = ranged(
        None, number, "GB_S", 0.01, 10**4, "A node's NVMe bandwidth: 7."
    )
    cxl_memory: float = ranged(
        0, size_bytes, "SIZE", 0, MAX_TIER_BYTES, "A node's CXL memory.", _IN_MEMORY
    )
    other_gpus: int = ranged(
        0, count, "N", 0, MAX_GPUS, "How many of --gpus are in nodes of a second kind."
    )
    other_gpu: str | None = freeform(None, path, "NAME", "The second kind's GPU; by default --gpu.")
    other_network_gb_s: float | None = _network_gb_s(
        "The second kind's network bandwidth for each GPU."
    )
    bridge_gb_s: float | None = _network_gb_s("Each GPU's bandwidth to the other kind of node.")
    split_by: str = chosen(
        "data", ("data", "stages"), "The second kind holds data-parallel ranks, or the last stages."
    )
    even_split: bool = toggle(False, "Give both kinds equal work and state.")

    def check(self) -> None:
        mixed = ("other_gpu", "other_network_gb_s", "bridge_gb_s", "split_by", "even_split")
        self.require(("other_gpus",), *mixed)
        self.require(("drive",), "drive_gb_s")

    def node_groups(self, device: Device, gpus: int) -> tuple[NodeGroup, ...]:
        """Return the one or two kinds of node that hold `gpus` GPUs in all."""
        if self.other_gpus >= gpus:
            raise InputError(f"--other-gpus {self.other_gpus} leaves none of --gpus. Lower it.")
        first = self._node_group(device, gpus - self.other_gpus)
        if not self.other_gpus:
            return (first,)
        other = load_device(self.other_gpu) if self.other_gpu else device
        return first, self._node_group(other, self.other_gpus, self.other_network_gb_s)

    def _node_group(
        self, device: Device, gpus: int, network_gb_s: float | None = None
    ) -> NodeGroup:
        node_gpus = min(self.gpus_per_node or device.gpus_per_node, gpus)
        domain_gpus = max(device.link_domain_gpus or 0, node_gpus)
        if gpus > domain_gpus > node_gpus:
            # Process groups come in powers of two, so they span only 64 of a rack's 72 GPUs.
            domain_gpus = 2 ** int(math.log2(domain_gpus))

        host, cxl, nvme = (load_tier(name, device, ()) for name in OFFLOAD_TIERS)
        host_gb_s = host.bandwidth_gb_s
        if device.host_link_gb_s > COHERENT_GB_S:  # a superchip, where each GPU has its own CPU
            host_gb_s = node_gpus * COHERENT_GB_S
        elif not device.is_desktop:
            host_gb_s *= math.ceil(node_gpus / _GPUS_PER_SOCKET)
        drive_gb_s = self.drive_gb_s or nvme.link_gb_s or nvme.bandwidth_gb_s
        tiers = (
            replace(
                host,
                capacity_gib=(self.host_memory or 0) / GIB or host.capacity_gib,
                bandwidth_gb_s=self.host_bandwidth_gb_s or host_gb_s,
            ),
            replace(cxl, capacity_gib=self.cxl_memory / GIB),
            replace(
                nvme, capacity_gib=self.drive / GIB, link_gb_s=drive_gb_s, bandwidth_gb_s=drive_gb_s
            ),
        )
        network_gb_s = network_gb_s or self.network_gb_s or device.network_gb_s
        return NodeGroup(device, gpus, node_gpus, domain_gpus, network_gb_s * 1e9, tiers)
