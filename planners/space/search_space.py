"""What the user lets a plan choose among: GPU types, degrees of parallelism and precisions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...models.base.errors import InputError, check_range
from ...models.files import StrPath
from ...models.hardware.devices import Device, catalogue, load_device
from ...models.hardware.prices import Price, PriceList
from ...models.llm.architecture import Architecture
from ...models.llm.blocks import ParallelConfig
from ...models.serving.deployment import MAX_REPLICAS, Deployment
from .layouts import Degrees, LayoutRules

_ANY_GPUS = 2**30


class GpuOffer(NamedTuple):
    """One GPU type. `name` is what a scenario calls it: its id, or the path of the user's file."""

    name: str
    device: Device
    price: Price | None
    available_gpus: int | None


class Layout(NamedTuple):
    """A GPU type, and how one replica is split over such GPUs."""

    offer: GpuOffer
    parallel: ParallelConfig

    @property
    def gpus(self) -> int:
        """The GPUs of one replica."""
        return self.parallel.tp * self.parallel.pp

    @property
    def key(self) -> tuple[str, ParallelConfig]:
        """The GPU's id and the degrees of parallelism."""
        return self.offer.device.id, self.parallel


def _by_type(*pools: tuple[Layout, int]) -> Iterator[tuple[Price | None, list[tuple[int, int]]]]:
    """Groups pools by their GPU type, since those of one type may share rented nodes."""
    for name, price in {each.offer.name: each.offer.price for each, _ in pools}.items():
        yield price, [(each.gpus, replicas) for each, replicas in pools if each.offer.name == name]


def pools_usd_per_hour(*pools: tuple[Layout, int]) -> float | None:
    """Prices pools, each given as a layout and its replicas, unless a GPU has no price."""
    costs = [price.total_usd_per_hour(*own) if price else 0 for price, own in _by_type(*pools)]
    return round(sum(costs), 6) if all(costs) else None


def rented_gpus(*pools: tuple[Layout, int]) -> int:
    """Counts the GPUs that such pools pay for, which may be those of whole nodes."""
    return sum((price or Price(1)).rented_gpus(*own) for price, own in _by_type(*pools))


@dataclass(frozen=True)
class SearchSpace:
    """The options of `roofcast plan` that say where to search. Its help explains each."""

    gpu_names: Sequence[str]
    degrees: Degrees
    gpus: int | None
    spare: int
    available: Mapping[str, int]
    prices: StrPath | None
    disaggregate: bool
    try_fp8: bool
    choose_router: bool  # The user named no router.

    def __post_init__(self) -> None:
        check_range("gpus", self.gpus, 1, 100_000)
        check_range("spare", self.spare, 0, 1000)

    def offers(self) -> list[GpuOffer]:
        """Loads the GPUs that `--gpu` names. With none, it takes the catalogue's usual choices."""
        known = catalogue()
        usual = [device.id for device in known.values() if device.plan_default]
        devices: dict[str, tuple[str, Device]] = {}
        for given in self.gpu_names or [*usual, *self.available]:
            for name in known if given == "all" else [given]:
                device = load_device(name)
                entry = device.id if known.get(device.id) == device else name, device
                if devices.setdefault(device.id, entry)[1] != device:
                    raise InputError(
                        f"--gpu {given}: two GPUs are called {device.id}. Change its id."
                    )
        stock = {load_device(name).id: count for name, count in self.available.items()}
        for name, count in stock.items():
            check_range("available", count, 0, 100_000)
            if name not in devices:
                raise InputError(
                    f"--available names {name}, which no --gpu does. Add --gpu {name}."
                )
        price_list = PriceList(self.prices, tuple(devices))
        return [
            GpuOffer(name, device, price_list.of(device), stock.get(device.id))
            for name, device in devices.values()
        ]

    def layouts(self, offer: GpuOffer, model: Architecture, needed_bytes: float) -> list[Layout]:
        """Lists the layouts to try on one GPU type, for a replica that must hold so many bytes."""
        gpus = min(self.gpus or math.inf, offer.available_gpus or math.inf)
        replica_gpus = gpus / (self.spare + 1)
        if replica_gpus < 1:
            raise InputError(
                f"--spare {self.spare} leaves none of --gpus {gpus} running. Lower it."
            )
        if offer.price and 1 < offer.price.gpus < offer.device.gpus_per_node:
            # Such an instance is a part of a node, with no fast link to another instance.
            replica_gpus = min(replica_gpus, offer.price.gpus)
        rules = LayoutRules(model, offer.device, self.degrees, needed_bytes)
        return [Layout(offer, parallel) for parallel in rules.layouts(replica_gpus)]

    def has_room(self, *pools: tuple[Layout, int]) -> bool:
        """Whether the GPUs of these pools, each a layout and its replicas, can be had."""
        return self.most_replicas(pools[0][0], *pools[1:]) >= pools[0][1]

    def most_replicas(self, layout: Layout, *others: tuple[Layout, int]) -> int:
        """Returns how many replicas of a layout can run beside other pools, not counting spares."""
        gpus = (self.gpus or _ANY_GPUS) - sum(other.gpus * count for other, count in others)
        stock = {layout.offer.name: layout.offer.available_gpus or _ANY_GPUS}
        for other, count in others:
            left = stock.get(other.offer.name, other.offer.available_gpus or _ANY_GPUS)
            stock[other.offer.name] = left - other.gpus * count
        if min(stock.values()) < 0:
            return 0
        return min(min(gpus, stock[layout.offer.name]) // layout.gpus, MAX_REPLICAS) - self.spare

    @property
    def pairs_gpu_types(self) -> bool:
        """Whether a prefill pool may have another GPU type than its decode pool.

        Both must stand on one network. The catalogue's types are rented from different clouds, so
        only a user who names them can say that they do.
        """
        return bool(self.gpu_names) and "all" not in self.gpu_names

    def precisions(self, model: Architecture, deployment: Deployment) -> list[Deployment]:
        """Lists the deployment in each precision to try, from the most accurate to the least."""
        found = [deployment]
        if self.try_fp8 and not (deployment.weight_dtype or model.precision.quantised):
            found.append(replace(deployment, weight_dtype="fp8"))
        if self.try_fp8 and not deployment.kv_dtype and model.precision.kv != "fp8":
            found.append(replace(found[-1], kv_dtype="fp8"))
        return found
