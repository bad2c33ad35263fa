"""What the user lets a plan choose among: GPU types, degrees of parallelism and precisions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...models.base.errors import InputError, check_range
from ...models.files import StrPath
from ...models.hardware.devices import Device, catalogue, load_device
from ...models.hardware.prices import Price, PriceList
from ...models.llm.architecture import Architecture
from ...models.serving.deployment import Deployment


class GpuOffer(NamedTuple):
    """One GPU type. `name` is what a scenario calls it: its id, or the path of the user's file."""

    name: str
    device: Device
    price: Price | None
    available_gpus: int | None


@dataclass(frozen=True)
class SearchSpace:
    """The options of `roofcast plan` that say where to search. Its help explains each."""

    gpu_names: Sequence[str]
    tps: Sequence[int]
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

    def tensor_parallel_sizes(
        self, offer: GpuOffer, model: Architecture, deployment: Deployment
    ) -> list[int]:
        """Lists the sizes that were asked for, or else the powers of two that split the model.

        A replica stays inside one node, so that one command starts it.
        """
        rented = offer.price.gpus if offer.price and offer.price.gpus > 1 else math.inf
        gpus = min(self.gpus or math.inf, offer.available_gpus or math.inf)
        replica_gpus = gpus / (self.spare + 1)
        if replica_gpus < 1:
            raise InputError(
                f"--spare {self.spare} leaves none of --gpus {gpus} running. Lower it."
            )
        for tp in self.tps:
            check_range("tp", tp, 1, 256)
            model.check_parallel(replace(deployment.parallel, tp=tp))
        usable = self.tps or filter(model.splits_over, (2**power for power in range(9)))
        largest = min(offer.device.gpus_per_node, rented, replica_gpus)
        return [tp for tp in dict.fromkeys(usable) if tp <= largest]

    def precisions(self, model: Architecture, deployment: Deployment) -> list[Deployment]:
        """Lists the deployment in each precision to try, from the most accurate to the least."""
        found = [deployment]
        if self.try_fp8 and not (deployment.weight_dtype or model.precision.quantised):
            found.append(replace(deployment, weight_dtype="fp8"))
        if self.try_fp8 and not deployment.kv_dtype and model.precision.kv != "fp8":
            found.append(replace(found[-1], kv_dtype="fp8"))
        return found
