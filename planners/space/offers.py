"""The GPU types that a plan may rent, with their prices, stock and degrees of parallelism."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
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

    def tensor_parallel_sizes(
        self, model: Architecture, deployment: Deployment, asked: Sequence[int], gpus: int | None
    ) -> list[int]:
        """Lists the sizes that were `asked` for, or else the powers of two that split the model.

        A replica stays inside one node, so that one command starts it.
        """
        rented = self.price.gpus if self.price and self.price.gpus > 1 else math.inf
        gpus = min(filter(None, (gpus, self.available_gpus)), default=None)
        replica_gpus = (gpus or math.inf) / (deployment.spare + 1)
        if replica_gpus < 1:
            raise InputError(
                f"--spare {deployment.spare} leaves none of --gpus {gpus} running. Lower it."
            )
        for tp in asked:
            check_range("tp", tp, 1, 256)
            model.check_parallel(replace(deployment.parallel, tp=tp))
        usable = asked or filter(model.splits_over, (2**power for power in range(9)))
        largest = min(self.device.gpus_per_node, rented, replica_gpus)
        return [tp for tp in dict.fromkeys(usable) if tp <= largest]


def gpu_offers(
    names: Sequence[str], available: Mapping[str, int], prices: StrPath | None
) -> list[GpuOffer]:
    """Loads the GPUs that `--gpu` names. With none, it takes the catalogue's usual choices."""
    known = catalogue()
    usual = [device.id for device in known.values() if device.plan_default]
    devices: dict[str, tuple[str, Device]] = {}
    for given in names or [*usual, *available]:
        for name in known if given == "all" else [given]:
            device = load_device(name)
            entry = device.id if known.get(device.id) == device else name, device
            if devices.setdefault(device.id, entry)[1] != device:
                raise InputError(f"--gpu {given}: two GPUs are called {device.id}. Change its id.")
    stock = {load_device(name).id: count for name, count in available.items()}
    for name, count in stock.items():
        check_range("available", count, 0, 100_000)
        if name not in devices:
            raise InputError(f"--available names {name}, which no --gpu does. Add --gpu {name}.")
    price_list = PriceList(prices, tuple(devices))
    return [
        GpuOffer(name, device, price_list.of(device), stock.get(device.id))
        for name, device in devices.values()
    ]
