"""The speed of a collective, from a graph of the GPUs' links with an edge for each direction."""

import itertools
import math
from collections import Counter
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import networkx as nx

from .devices import Device

Node: TypeAlias = tuple[str, int]
"""A vertex of the graph, such as a GPU or a switch, as its kind and its number."""

_GPUS_PER_PCIE_SWITCH = 2


class Route(NamedTuple):
    """The bottleneck of a collective's traffic, at the links' nominal speeds."""

    link: str  # the kind of link that limits it
    bytes_per_s: float  # what each GPU can send while all of them send


class Topology:
    """Identical nodes on a non-blocking network.

    NVLink is a switch, and xGMI a mesh of point-to-point links. PCIe cards sit in pairs on
    switches; traffic between pairs bounces through the host, which all of it shares.
    """

    def __init__(self, device: Device, gpus: int) -> None:
        self.graph: nx.DiGraph[Node] = nx.DiGraph()
        self.gpus: list[Node] = [("gpu", index) for index in range(gpus)]
        self.graph.add_nodes_from(self.gpus)
        size = device.link_domain_gpus or device.gpus_per_node
        self._nodes = [self.gpus[first : first + size] for first in range(0, gpus, size)]
        for number, node in enumerate(self._nodes):
            self._wire_node(device, number, node)
        if gpus > size:
            for gpu in self.gpus:  # with so many hops, no traffic within a node takes the network
                self._connect(gpu, ("network", 0), "network", device.network_gb_s, hops=10)

    def _connect(self, a: Node, b: Node, link: str, gb_s: float, hops: int = 1) -> None:
        self.graph.add_edges_from([(a, b), (b, a)], link=link, bytes_per_s=gb_s * 1e9, hops=hops)

    def _wire_node(self, device: Device, node: int, gpus: list[Node]) -> None:
        link_gb_s = device.link_gb_s or device.host_link_gb_s
        if device.link == "nvlink":
            for gpu in gpus:
                self._connect(gpu, ("nvswitch", node), "nvlink", link_gb_s)
        elif device.link == "xgmi":
            for a, b in itertools.combinations(gpus, 2):
                self._connect(a, b, "xgmi", link_gb_s / max(1, device.gpus_per_node - 1))
        else:
            host = {"link": "host", "bytes_per_s": device.host_link_gb_s * 1e9, "hops": 1}
            self.graph.add_edge(("host_in", node), ("host_out", node), **host)
            for place, gpu in enumerate(gpus):
                switch = ("pcie_switch", gpus[place - place % _GPUS_PER_PCIE_SWITCH][1])
                self._connect(gpu, switch, "pcie", link_gb_s)
                uplinks = [(switch, ("host_in", node)), (("host_out", node), switch)]
                self.graph.add_edges_from(uplinks, **host)

    def route(self, all_to_all: bool = False) -> Route:
        """Find the busiest link, by sending every flow of a collective along its shortest path.

        Reductions run in rings, unless a mesh links every pair of GPUs.
        """
        is_mesh = all(self.graph.has_edge(self.gpus[0], gpu) for gpu in self.gpus[1:])
        flows = (
            list(itertools.permutations(self.gpus, 2)) if all_to_all or is_mesh else self._rings()
        )
        loads: Counter[tuple[Node, Node]] = Counter()
        for source, target in flows:
            path = nx.shortest_path(self.graph, source, target, weight="hops")
            loads.update(itertools.pairwise(path))
        flows_per_gpu = len(flows) / len(self.gpus)
        edges = self.graph.edges
        routes = [
            Route(edges[edge]["link"], edges[edge]["bytes_per_s"] * flows_per_gpu / load)
            for edge, load in loads.items()
        ]
        return min(routes, key=lambda route: (route.bytes_per_s, route.link))

    def _rings(self) -> list[tuple[Node, Node]]:
        """List each ring's flows. Across nodes, each ring leaves by another GPU's network card."""
        nodes = self._nodes
        flows: list[tuple[Node, Node]] = []
        for turn in range(len(nodes[0]) if len(nodes) > 1 else 1):
            ring = [node[(i + turn) % len(node)] for node in nodes for i in range(len(node))]
            flows += itertools.pairwise([*ring, ring[0]])
        return flows


@lru_cache(maxsize=1024)
def collective_route(device: Device, gpus: int, all_to_all: bool = False) -> Route:
    """Return the bottleneck of a reduction, or of an all-to-all, among so many such GPUs."""
    return Topology(device, gpus).route(all_to_all) if gpus > 1 else Route("none", math.inf)
