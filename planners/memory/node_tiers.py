"""What a job keeps in a node's host memory, CXL memory and drives, and whether they hold it."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...models.base.units import gib
from ...models.hardware.devices import Device
from ...models.hardware.tiers import HOST_SHARE, PROCESS_BYTES, load_tier
from ...models.training.job import Training, offload_tiers

# The option that gives each tier's size.
TIER_SIZE_OPTIONS = {"host": "host_memory", "cxl": "cxl_memory", "nvme": "drive"}
# The options of a cluster that `memory` takes.
NODE_OPTIONS = (*TIER_SIZE_OPTIONS.values(), "gpus_per_node")
_NAMES = {"host": "host memory", "cxl": "CXL memory", "nvme": "drive"}


class Shortage(NamedTuple):
    """A tier of a node that is too small for what the job puts there."""

    tier: str
    needed_bytes: float
    capacity_bytes: float

    def __str__(self) -> str:
        name = _NAMES.get(self.tier, f"{self.tier} memory")
        return f"{gib(self.needed_bytes)} of {name} on a node, which has {gib(self.capacity_bytes)}"


def usual_tier_sizes(options: Mapping[str, Any], device: Device) -> dict[str, float]:
    """Return the usual size, as its option, of a drive or CXL memory that `offload` names."""
    tiers = set(offload_tiers(options.get("offload", "none")).values()) & {"cxl", "nvme"}
    return {TIER_SIZE_OPTIONS[tier]: load_tier(tier, device, ()).free_bytes for tier in tiers}


def node_tier_bytes(
    job: Training, offloaded: Mapping[str, float], node_gpus: int
) -> dict[str, float]:
    """Return what a node needs in each tier, given the bytes of each part that one GPU offloads."""
    if not job.offloaded:
        return {}
    sizes = defaultdict[str, float](float, host=PROCESS_BYTES * node_gpus)
    for part, size_bytes in offloaded.items():
        sizes[job.offloaded.get(part, "host")] += round(size_bytes * node_gpus)
    sizes["host"] = round(sizes["host"] / HOST_SHARE)
    return dict(sizes)


def fullest_tiers(nodes: list[dict[str, float]]) -> dict[str, float]:
    """Return the most that any of these nodes needs in each tier."""
    return {tier: max(node.get(tier, 0) for node in nodes) for sizes in nodes for tier in sizes}


def shortages(needed: Mapping[str, float], capacities: Mapping[str, float]) -> list[Shortage]:
    """Return the tiers whose capacity, in bytes, is less than what is needed."""
    return [
        Shortage(tier, size_bytes, capacities[tier])
        for tier, size_bytes in needed.items()
        if size_bytes > capacities[tier]
    ]
