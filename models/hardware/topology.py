"""The speed of a collective, from a graph of the GPUs' links with an edge for each direction.

The GPUs are in identical nodes on a non-blocking network. NVLink is a switch, and xGMI a mesh of
point-to-point links. PCIe cards are wired in one of three ways:

- Most sit in pairs on switches. Traffic between pairs bounces through host memory, which it shares.
- Data-centre and workstation cards from Hopper on need a PCIe 5 host, whose root complex passes
  peer-to-peer traffic. So each card has a path of its own, though a slower one.
- GeForce drivers have no peer-to-peer, so even two cards talk through host memory.
"""

import itertools
import math
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import networkx as nx

from .devices import Device

_GPUS_PER_PCIE_SWITCH = 2
_ROOT_COMPLEX_SHARE = 0.6  # of a link's speed, from NCCL's timings on 4 and 8 RTX PRO 6000s


class Route(NamedTuple):
    """The bottleneck of a collective's traffic, at the links' nominal speeds."""

    link: str  # the kind of link that limits it
    bytes_per_s: float  # what each GPU can send while all of them send


@lru_cache(maxsize=1024)
def collective_route(device: Device, gpus: int, all_to_all: bool = False) -> Route:
    """Return the bottleneck of a reduction, or of an all-to-all, among so many such GPUs.

    Every flow takes its shortest path, and the busiest link sets the speed. Reductions run in
    rings, unless a mesh links every pair of GPUs.
    """
    if gpus <= 1:
        return Route("none", math.inf)
    names = [f"GPU {index}" for index in range(gpus)]
    size = device.link_domain_gpus or device.gpus_per_node
    nodes = [names[first : first + size] for first in range(0, gpus, size)]
    graph = topology(device, nodes)
    is_mesh = all(graph.has_edge(names[0], gpu) for gpu in names[1:])
    flows = list(itertools.permutations(names, 2)) if all_to_all or is_mesh else _rings(nodes)
    paths = (nx.shortest_path(graph, *flow, weight="hops") for flow in flows)
    loads = Counter(edge for path in paths for edge in itertools.pairwise(path))
    flows_per_gpu = len(flows) / gpus
    routes = [
        Route(graph.edges[edge]["link"], graph.edges[edge]["gb_s"] * 1e9 * flows_per_gpu / load)
        for edge, load in loads.items()
    ]
    return min(routes, key=lambda route: (route.bytes_per_s, route.link))


def topology(device: Device, nodes: list[list[str]]) -> "nx.DiGraph[str]":
    """Build the graph of these nodes, each given as its GPUs' names.

    An edge has its kind of `link` and its speed `gb_s`, and counts as one hop unless it has `hops`.
    """
    graph: nx.DiGraph[str] = nx.DiGraph()
    link_gb_s = device.link_gb_s or device.host_link_gb_s

    def connect(a: str, b: str, link: str, gb_s: float, hops: int = 1) -> None:
        graph.add_edges_from([(a, b), (b, a)], link=link, gb_s=gb_s, hops=hops)

    for node, gpus in enumerate(nodes):
        for slot, gpu in enumerate(gpus):
            # With so many hops, no traffic within a node takes the network.
            connect(gpu, "network", "network", device.network_gb_s, hops=10)
            if device.link == "nvlink":
                connect(gpu, f"NVSwitch {node}", "nvlink", link_gb_s)
            elif device.link == "xgmi":
                for peer in gpus[:slot]:
                    connect(gpu, peer, "xgmi", link_gb_s / max(1, device.gpus_per_node - 1))
            elif device.is_desktop and len(gpus) <= _GPUS_PER_PCIE_SWITCH:
                connect(gpu, f"host {node}", "host", link_gb_s)
            else:
                switch = f"PCIe switch {node}.{slot // _GPUS_PER_PCIE_SWITCH}"
                connect(gpu, switch, "pcie", link_gb_s)
                if (device.cuda_capability or 0) >= 9 and not device.is_desktop:
                    root_gb_s = _ROOT_COMPLEX_SHARE * device.host_link_gb_s
                    connect(switch, f"root complex {node}", "pcie", root_gb_s)
                    continue
                through_host = [switch, f"into host {node}", f"out of host {node}", switch]
                nx.add_path(graph, through_host, link="host", gb_s=device.host_link_gb_s)
    return graph


def _rings(nodes: list[list[str]]) -> list[tuple[str, str]]:
    """List each ring's flows. Across nodes, each ring leaves by another GPU's network card."""
    flows: list[tuple[str, str]] = []
    for turn in range(len(nodes[0]) if len(nodes) > 1 else 1):
        ring = [node[(i + turn) % len(node)] for node in nodes for i in range(len(node))]
        flows += itertools.pairwise([*ring, ring[0]])
    return flows
