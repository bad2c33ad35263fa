"""Puts a fleet's replicas on GPUs, nodes and racks."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ...models.hardware.devices import Device
from ...models.hardware.prices import Price
from ...models.scenarios.fleet_options import RackConfig


class GpuType(NamedTuple):
    """One type of GPU, with the price at which it is rented and the power that it draws idle."""

    device: Device
    price: Price | None
    idle_w: float


class PoolDemand(NamedTuple):
    """The GPUs that one pool asks for."""

    gpu_type: GpuType
    replicas: int
    gpus_per_replica: int
    gpu_share: float  # of a GPU's memory, that each replica takes


@dataclass(eq=False)
class Gpu:
    """One GPU of the fleet."""

    type: GpuType
    number: int  # among those of its type
    node: int
    rack: int
    free_share: float = 1
    tenants: int = 0  # the replicas that were placed on it


def place(demands: list[PoolDemand], racks: RackConfig) -> list[list[list[Gpu]]]:
    """For each pool and each of its replicas, the GPUs. A replica takes the first place with room,
    and one that fits in a node is never split over two."""
    order = [(pool, n) for pool, demand in enumerate(demands) for n in range(demand.replicas)]
    if racks.packing == "together":  # interleaved, so that each rack has the pools in their ratio
        order.sort(key=lambda replica: replica[1] / demands[replica[0]].replicas)
    placed: list[list[list[Gpu]]] = [[] for _ in demands]
    nodes = Counter[GpuType]()
    unused: list[list[Gpu]] = []  # by node
    part_used: list[Gpu] = []

    def take_whole(gpu_type: GpuType, count: int) -> list[Gpu]:
        free = next(
            (gpus for gpus in unused if len(gpus) >= count and gpus[0].type == gpu_type), []
        )
        if not free:
            unused.append(free)
        while len(free) < count:  # open a further node
            size = gpu_type.device.gpus_per_node
            node = nodes.total()
            rack = node // racks.nodes_per_rack
            free += [Gpu(gpu_type, size * nodes[gpu_type] + n, node, rack) for n in range(size)]
            nodes[gpu_type] += 1
        taken = free[:count]
        del free[:count]
        unused[:] = filter(None, unused)
        return taken

    for pool, _ in order:
        gpu_type, _, count, share = demands[pool]
        roomy = [gpu for gpu in part_used if gpu.type == gpu_type and gpu.free_share > share - 1e-9]
        gpus = roomy[:1] or take_whole(gpu_type, count)
        for gpu in gpus:
            gpu.free_share -= share
            gpu.tenants += 1
        # Less than a hundredth of a GPU is of no use to anybody.
        part_used = [gpu for gpu in dict.fromkeys([*part_used, gpus[0]]) if gpu.free_share > 0.009]
        placed[pool].append(gpus)
    return placed
