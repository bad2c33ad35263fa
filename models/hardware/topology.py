"""The speed of a collective, from the links that its traffic crosses.

The GPUs are in identical nodes on a non-blocking network. NVLink is a switch, and xGMI a mesh of
point-to-point links. PCIe cards sit in pairs on switches; traffic between pairs bounces through the
host, which all of it shares. GPUs are numbered node by node.
"""

import itertools
import math
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from .devices import Device

_GPUS_PER_PCIE_SWITCH = 2


class Route(NamedTuple):
    """The bottleneck of a collective's traffic, at the links' nominal speeds."""

    link: str  # the kind of link that limits it
    bytes_per_s: float  # what each GPU can send while all of them send


class _Link(NamedTuple):
    """One direction of a link, whose speed is shared by all the flows that cross it."""

    kind: str
    gb_s: float
    place: str  # this tells the links of one kind apart


@lru_cache(maxsize=1024)
def collective_route(device: Device, gpus: int, all_to_all: bool = False) -> Route:
    """Return the bottleneck of a reduction, or of an all-to-all, among so many such GPUs.

    Reductions run in rings, unless a mesh links every pair of GPUs.
    """
    if gpus <= 1:
        return Route("none", math.inf)
    node_gpus = device.link_domain_gpus or device.gpus_per_node
    if all_to_all or (device.link == "xgmi" and gpus <= node_gpus):
        flows = list(itertools.permutations(range(gpus), 2))
    else:
        flows = _ring_flows(gpus, node_gpus)
    loads = Counter(link for flow in flows for link in _path(device, node_gpus, *flow))
    flows_per_gpu = len(flows) / gpus
    routes = [
        Route(link.kind, link.gb_s * 1e9 * flows_per_gpu / load) for link, load in loads.items()
    ]
    return min(routes, key=lambda route: (route.bytes_per_s, route.link))


def _ring_flows(gpus: int, node_gpus: int) -> list[tuple[int, int]]:
    """List each ring's flows. Across nodes, each ring leaves by another GPU's network card."""
    nodes = [range(gpus)[first : first + node_gpus] for first in range(0, gpus, node_gpus)]
    flows: list[tuple[int, int]] = []
    for turn in range(node_gpus if len(nodes) > 1 else 1):
        ring = [node[(i + turn) % len(node)] for node in nodes for i in range(len(node))]
        flows += itertools.pairwise([*ring, ring[0]])
    return flows


def _path(device: Device, node_gpus: int, source: int, target: int) -> list[_Link]:
    """List the links that a flow from one GPU to another crosses."""

    def through_switch(kind: str, gb_s: float) -> list[_Link]:
        return [_Link(kind, gb_s, f"out of {source}"), _Link(kind, gb_s, f"into {target}")]

    node, source_slot = divmod(source, node_gpus)
    target_node, target_slot = divmod(target, node_gpus)
    link_gb_s = device.link_gb_s or device.host_link_gb_s
    if target_node != node:
        return through_switch("network", device.network_gb_s)
    if device.link == "nvlink":
        return through_switch("nvlink", link_gb_s)
    if device.link == "xgmi":
        return [
            _Link("xgmi", link_gb_s / max(1, device.gpus_per_node - 1), f"{source} to {target}")
        ]
    path = through_switch("pcie", link_gb_s)
    if source_slot // _GPUS_PER_PCIE_SWITCH != target_slot // _GPUS_PER_PCIE_SWITCH:
        path.append(_Link("host", device.host_link_gb_s, f"of node {node}"))
    return path
