"""Where a fleet's replicas stand, and what the GPUs under them cost and draw."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import simpy

from ...estimators.serving.step import PS_PER_S
from ...models.hardware.devices import Device
from ...models.hardware.prices import Price
from ...models.scenarios.fleet_options import RackConfig


class TimeWeightedValue:
    """A quantity that changes in steps, and its integral over time."""

    __slots__ = ("_area", "_env", "_read", "_since_ps", "now")

    def __init__(self, env: simpy.Environment) -> None:
        self._env, self._since_ps = env, 0
        self.now = self._area = self._read = 0.0

    def add(self, change: float) -> None:
        now_ps = int(self._env.now)
        self._area += self.now * (now_ps - self._since_ps)
        self._since_ps, self.now = now_ps, self.now + change

    def total(self) -> float:
        """Times seconds."""
        self.add(0)
        return self._area / PS_PER_S

    def mean(self, over_s: float) -> float:
        """Since the last call, which was so long ago."""
        before, self._read = self._read, self.total()
        return max(self._read - before, 0) / over_s


@dataclass(frozen=True)
class Kind:
    """One type of GPU, as it is rented."""

    device: Device
    price: Price | None
    idle_w: float


class Need(NamedTuple):
    """Of one pool."""

    kind: Kind
    replicas: int
    gpus: int  # of each
    share: float  # of its GPU


@dataclass(eq=False)
class Gpu:
    kind: Kind
    number: int  # among its kind
    node: int
    rack: int
    free_share: float = 1
    tenants: int = 0


def place(needs: list[Need], racks: RackConfig) -> list[list[list[Gpu]]]:
    """The GPUs of each pool's replicas. One that fits in a node is never split over two."""
    order = [(pool, n) for pool, need in enumerate(needs) for n in range(need.replicas)]
    if racks.packing == "together":
        order.sort(key=lambda slot: slot[1] / needs[slot[0]].replicas)
    placed: list[list[list[Gpu]]] = [[] for _ in needs]
    nodes: list[tuple[Kind, list[Gpu]]] = []  # with their unused GPUs
    opened, shared = Counter[Kind](), list[Gpu]()

    def new_node(kind: Kind) -> list[Gpu]:
        size, node = kind.device.gpus_per_node, sum(opened.values())
        numbers = range(size * opened[kind], size * (opened[kind] + 1))
        opened[kind] += 1
        return [Gpu(kind, number, node, node // racks.nodes_per_rack) for number in numbers]

    def take(kind: Kind, count: int) -> list[Gpu]:
        free = next((gpus for own, gpus in nodes if own == kind and len(gpus) >= count), [])
        if not free:
            while len(free) < count:
                free += new_node(kind)
            nodes.append((kind, free))
        taken, free[:] = free[:count], free[count:]
        nodes[:] = [node for node in nodes if node[1]]
        return taken

    for pool, _ in order:
        kind, _, count, share = needs[pool]
        roomy = (gpu for gpu in shared if gpu.kind == kind and gpu.free_share > share - 1e-9)
        gpus = [found] if (found := next(roomy, None)) else take(kind, count)
        for gpu in gpus:
            gpu.free_share, gpu.tenants = gpu.free_share - share, gpu.tenants + 1
        shared = [gpu for gpu in dict.fromkeys([*shared, gpus[0]]) if gpu.free_share > 0.009]
        placed[pool].append(gpus)
    return placed


class Bill:
    """A GPU is paid for while any replica has it, and a rented node while any of its GPUs is."""

    def __init__(self, env: simpy.Environment) -> None:
        self.gpus, self.usd_per_hour = TimeWeightedValue(env), TimeWeightedValue(env)
        self._tenants, self._rentals = Counter[Gpu](), Counter[tuple[Kind, int]]()

    def hold(self, gpus: list[Gpu], change: int) -> None:
        for gpu in gpus:
            self._tenants[gpu] += change
            if self._tenants[gpu] != (change > 0):
                continue
            self.gpus.add(change)
            if price := gpu.kind.price:
                self._rentals[rental := (gpu.kind, gpu.number // price.gpus)] += change
                if self._rentals[rental] == (change > 0):
                    self.usd_per_hour.add(change * price.usd_per_hour)
