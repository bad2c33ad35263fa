"""What a deployment rents: how many of which instance hold its replicas, at the least cost.

An instance with the GPUs of a whole node is taken to have that node's network too. A smaller one
has no fast link to another, so neither a replica nor the KV cache of separate pools leaves it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..base.errors import InputError
from ..base.units import GIB, gib, plural
from .devices import Device
from .price_lists import PriceList
from .prices import Price, whole_nodes
from .tiers import HOST_SHARE, PROCESS_BYTES

_VCPUS_PER_PROCESS = 2  # Engines' processes spin, so each needs a core, and a vCPU is half of one.
SAME_PRICE = 1.0001  # Lists round their prices, so costs within this factor count as equal.


class ReplicaNeeds(NamedTuple):
    """What one replica takes of the machines that it runs on."""

    gpus: int
    processes: int = 0
    offloaded_bytes: float = 0  # in host memory

    @property
    def vcpus(self) -> int:
        """The vCPUs that keep its processes from waiting for each other."""
        return _VCPUS_PER_PROCESS * self.processes

    @property
    def host_bytes(self) -> float:
        """The host memory that it needs, with the operating system's share."""
        return (self.processes * PROCESS_BYTES + self.offloaded_bytes) / HOST_SHARE

    def __str__(self) -> str:
        gpus = plural(self.gpus, "GPU")
        return f"{gpus}, {self.vcpus} vCPUs and {gib(self.host_bytes)} of host memory"


Pools = Sequence[tuple[ReplicaNeeds, int]]
"""Pools on one type of GPU, each as the needs of a replica and the number of them."""


@dataclass(frozen=True, kw_only=True)
class Billed:
    """The part of a result that names its instances. It is all None at a plain price for GPUs."""

    cloud: str | None = None
    instance: str | None = None
    instances: int | None = None
    instance_gpus: int | None = None  # of each
    instance_usd_per_hour: float | None = None
    region: str | None = None
    spot: bool | None = None
    price_date: str | None = None


class Rental(NamedTuple):
    """So many of what one price rents."""

    price: Price
    units: int

    @property
    def usd_per_hour(self) -> float:
        """The cost of them all."""
        return round(self.units * self.price.usd_per_hour, 6)

    @property
    def gpus(self) -> int:
        """The GPUs that are paid for, idle ones included."""
        return self.units * self.price.gpus


def billed(rental: Rental | None) -> dict[str, Any]:
    """Return the fields of `Billed`."""
    if not (rental and rental.price.instance):
        return {}
    price = rental.price
    return {
        "cloud": price.cloud,
        "instance": price.instance,
        "instances": rental.units,
        "instance_gpus": price.gpus,
        "instance_usd_per_hour": price.usd_per_hour,
        "region": price.region,
        "spot": bool(price.spot),
        "price_date": price.date,
    }


def host_bytes(price: Price, device: Device) -> float:
    """Return an instance's host memory. If its list does not say, it is that of its GPUs."""
    return (price.host_memory_gib or price.gpus * device.memory_mib / 1024) * GIB


def is_whole_node(price: Price, device: Device) -> bool:
    """Tell whether an instance is a node such as replicas can span."""
    return price.gpus == device.gpus_per_node


def replicas_held(price: Price, device: Device, needs: ReplicaNeeds) -> float:
    """Return the replicas that one instance holds, or a fraction if they span nodes."""
    by_host = host_bytes(price, device) / needs.host_bytes if needs.host_bytes else math.inf
    if price.vcpus and needs.vcpus:
        by_host = min(by_host, price.vcpus / needs.vcpus)
    if needs.gpus <= device.gpus_per_node:
        return math.floor(min(price.gpus / needs.gpus, by_host))
    share = 1 / math.ceil(needs.gpus / price.gpus)
    return share if is_whole_node(price, device) and by_host >= share else 0


def usable_part(price: Price, device: Device, needs: ReplicaNeeds) -> Price:
    """Return a price for only those of an instance's GPUs that its host lets such replicas use."""
    if (
        price.instance
        and (held := int(replicas_held(price, device, needs))) < price.gpus // needs.gpus
    ):
        return replace(price, gpus=held * needs.gpus)
    return price


def rental_at(price: Price, device: Device, pools: Pools) -> Rental | None:
    """Return what the pools rent at one price, or None if that instance cannot hold them."""
    sizes = [(needs.gpus, replicas) for needs, replicas in pools]
    if not price.instance:
        return Rental(price, whole_nodes(price.gpus, *sizes))
    if len(pools) > 1:
        if (together := _together(pools)).gpus <= device.gpus_per_node:
            return Rental(price, 1) if replicas_held(price, device, together) else None
        if not is_whole_node(price, device):
            return None
    held = [(replicas_held(price, device, needs), needs, replicas) for needs, replicas in pools]
    if not all(each for each, _, _ in held):
        return None
    if all(each >= price.gpus // needs.gpus for each, needs, _ in held):  # Only the GPUs limit it.
        return Rental(price, whole_nodes(price.gpus, *sizes))
    return Rental(price, sum(math.ceil(replicas / each - 1e-9) for each, _, replicas in held))


def _together(pools: Pools) -> ReplicaNeeds:
    """Add up the needs of pools that share one machine."""
    return ReplicaNeeds(
        sum(needs.gpus * replicas for needs, replicas in pools),
        sum(needs.processes * replicas for needs, replicas in pools),
        sum(needs.offloaded_bytes * replicas for needs, replicas in pools),
    )


def cheapest_rental(prices: Sequence[Price], device: Device, pools: Pools) -> Rental | None:
    """Return the cheapest way to hold the pools, and of equals that with the fewest instances."""
    found = [rental for price in prices if (rental := rental_at(price, device, pools))]
    if len(found) <= 1:
        return found[0] if found else None
    least_usd = SAME_PRICE * min(each.usd_per_hour for each in found)
    cheapest = (each for each in found if each.usd_per_hour <= least_usd)
    return min(cheapest, key=lambda each: (each.units, each.usd_per_hour))


def no_room(prices: Sequence[Price], device: Device, pools: Pools) -> str:
    """Say that none of these instances holds the pools, and what the largest has."""
    largest = max(prices, key=lambda price: (price.gpus, host_bytes(price, device)))
    vcpus = f", {largest.vcpus} vCPUs" if largest.vcpus else ""
    what = "a replica needs" if len(pools) == 1 else "the pools need, on one machine,"
    return (
        f"{what} {pools[0][0] if len(pools) == 1 else _together(pools)}, and {largest.instance} "
        f"has {plural(largest.gpus, 'GPU')}{vcpus} and {gib(host_bytes(largest, device))}"
    )


def rent(
    price_list: PriceList, device: Device, pools: Pools, recorded: Price | None = None
) -> Rental | None:
    """Return the cheapest rental, or None with no price. Refuse pools that no instance holds."""
    prices = price_list.choices(device, recorded)
    if (rental := cheapest_rental(prices, device, pools)) or not prices:
        return rental
    fix = "Add --cloud to choose the instance again"
    if price_list.instances:
        fix = "Make it smaller, or name another --cloud"
    raise InputError(f"No instance holds this deployment: {no_room(prices, device, pools)}. {fix}.")
