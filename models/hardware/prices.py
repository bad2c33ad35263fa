"""The price of one rental, and the whole nodes that pools of replicas rent."""

import math
from dataclasses import dataclass

from ..base.errors import InputError


def whole_nodes(node_gpus: int, *pools: tuple[int, int]) -> int:
    """Count the nodes that hold pools, each given as its GPUs per replica and its replicas.

    A replica that fits in a node is never split over two. Pools share nodes if they all fit in
    one, or if the size of every replica divides a node's.
    """
    gpus = sum(map(math.prod, pools))
    if gpus <= node_gpus or all(node_gpus % replica_gpus == 0 for replica_gpus, _ in pools):
        return math.ceil(gpus / node_gpus)
    return sum(
        replicas * math.ceil(gpus / node_gpus)
        if gpus >= node_gpus
        else math.ceil(replicas / (node_gpus // gpus))
        for gpus, replicas in pools
    )


@dataclass(frozen=True)
class Price:
    """The price of one rental, which is a single GPU, a whole node or a cloud's instance."""

    usd_per_hour: float
    gpus: int = 1  # that the rental has
    date: str = "undated"
    source: str = ""
    # The rest describe an instance, as far as its list does.
    cloud: str | None = None
    instance: str | None = None
    region: str | None = None
    vcpus: int | None = None
    host_memory_gib: float | None = None
    spot: bool | None = None

    def __post_init__(self) -> None:
        if not 0 < self.usd_per_hour < 1e9:
            raise InputError(f"usd_per_hour is {self.usd_per_hour:g}. Give a price above 0.")
        if self.gpus < 1:
            raise InputError(f"gpus is {self.gpus}. Give the GPUs that the price rents, 1 or more.")
        for key in ("vcpus", "host_memory_gib"):
            if (value := getattr(self, key)) is not None and not 0 < value < 1e9:
                raise InputError(f"{key} is {value:g}. Give a number above 0, or remove it.")

    def rented_gpus(self, *pools: tuple[int, int]) -> int:
        """Count the GPUs to rent for pools, given as for `whole_nodes`."""
        return whole_nodes(self.gpus, *pools) * self.gpus

    def total_usd_per_hour(self, *pools: tuple[int, int]) -> float:
        """Return the price of all the rentals that these pools need, given as for `rented_gpus`."""
        return round(self.rented_gpus(*pools) / self.gpus * self.usd_per_hour, 6)
