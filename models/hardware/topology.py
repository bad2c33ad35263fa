"""The speed of a collective, from the flows that each direction of the GPUs' links carries.

The GPUs are in identical nodes on a non-blocking network. NVLink is a switch, and xGMI a mesh of
point-to-point links. PCIe cards are wired in one of three ways:

- Most sit in pairs on switches. Traffic between pairs bounces through host memory, which it shares.
- Data-centre and workstation cards from Hopper on need a PCIe 5 host, whose root complex passes
  peer-to-peer traffic. So each card has a path of its own, though a slower one.
- GeForce drivers have no peer-to-peer, so even two cards talk through host memory.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .devices import Device

_GPUS_PER_PCIE_SWITCH = 2
_ROOT_COMPLEX_SHARE = 0.6  # of a link's speed, from NCCL's timings on 4 and 8 RTX PRO 6000s

Ranks = NDArray[np.intp]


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
    node_gpus = min(device.domain_gpus, gpus)
    if all_to_all or (device.link == "xgmi" and gpus == node_gpus):
        senders, receivers = np.nonzero(~np.eye(gpus, dtype=bool))
    else:
        senders, receivers = _rings(gpus, node_gpus)
    flows_per_gpu = len(senders) / gpus
    routes = [
        Route(link, gb_s * 1e9 * flows_per_gpu / int(np.unique_counts(taken).counts.max()))
        for link, gb_s, taken in _links(device, gpus, node_gpus, senders, receivers)
        if len(taken)
    ]
    return min(routes, key=lambda route: (route.bytes_per_s, route.link))


def _rings(gpus: int, node_gpus: int) -> tuple[Ranks, Ranks]:
    """List each ring's flows. Across nodes, each ring leaves by another GPU's network card."""
    slots = np.arange(gpus) % node_gpus
    firsts = np.arange(gpus) - slots
    turns = np.arange(node_gpus if gpus > node_gpus else 1)[:, None]
    rings = firsts + (slots + turns) % np.minimum(node_gpus, gpus - firsts)
    return rings.ravel(), np.roll(rings, -1, axis=1).ravel()


def _links(
    device: Device, gpus: int, node_gpus: int, senders: Ranks, receivers: Ranks
) -> Iterator[tuple[str, float, Ranks]]:
    """Yield each kind of link, its speed, and the link that each of its flows takes, by number.

    Every link receives as many flows as it sends, so only the sending side is counted.
    """
    link_gb_s = device.link_gb_s or device.host_link_gb_s
    is_local = senders // node_gpus == receivers // node_gpus
    yield "network", device.network_gb_s, senders[~is_local]
    senders, receivers = senders[is_local], receivers[is_local]
    if device.link == "nvlink":
        yield "nvlink", link_gb_s, senders
        return
    if device.link == "xgmi":
        yield "xgmi", link_gb_s / max(1, device.gpus_per_node - 1), senders * gpus + receivers
        return
    firsts = senders - senders % node_gpus  # Each node goes by its first GPU, as does each switch.
    is_pair = np.minimum(node_gpus, gpus - firsts) <= _GPUS_PER_PCIE_SWITCH
    lacks_switch = is_pair & device.is_desktop
    yield "host", link_gb_s, senders[lacks_switch]
    yield "pcie", link_gb_s, senders[~lacks_switch]
    switches, theirs = (
        ranks - (ranks - firsts) % _GPUS_PER_PCIE_SWITCH for ranks in (senders, receivers)
    )
    if (device.cuda_capability or 0) >= 9 and not device.is_desktop:
        yield "pcie", _ROOT_COMPLEX_SHARE * device.host_link_gb_s, switches[switches != theirs]
    else:
        yield "host", device.host_link_gb_s, firsts[switches != theirs]
