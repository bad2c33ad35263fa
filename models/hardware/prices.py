"""What GPUs cost to rent: the shipped list, overridden by the user's."""

import math
from dataclasses import dataclass, replace
from functools import cache

from ..base.errors import InputError, error_context
from ..base.shipped import shipped_text
from ..files import StrPath
from ..files.csv_tables import Table
from .devices import Device, find_device, similar_devices
from .edits import EditedDevice
from .rentals import check_not_an_instance, stated_gpus

_COLUMNS = ("gpu", "usd_per_hour")  # that a price list must have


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
    """The price of one rental, which is a single GPU or a whole node."""

    usd_per_hour: float
    gpus: int = 1  # that the rental has
    date: str = "undated"
    source: str = ""

    def __post_init__(self) -> None:
        if not 0 < self.usd_per_hour < 1e9:
            raise InputError(f"usd_per_hour is {self.usd_per_hour:g}. Give a price above 0.")
        if self.gpus < 1:
            raise InputError(f"gpus is {self.gpus}. Give the GPUs that the price rents, 1 or more.")

    def rented_gpus(self, *pools: tuple[int, int]) -> int:
        """Count the GPUs to rent for pools, given as for `whole_nodes`."""
        return whole_nodes(self.gpus, *pools) * self.gpus

    def total_usd_per_hour(self, *pools: tuple[int, int]) -> float:
        """Return the price of all the rentals that these pools need, given as for `rented_gpus`."""
        return round(self.rented_gpus(*pools) / self.gpus * self.usd_per_hour, 6)


class PriceList:
    """The shipped prices, and over them the user's list at `path`.

    `own_devices` has the ids of the user's device files, which that list may price too.
    """

    def __init__(self, path: StrPath | None = None, own_devices: tuple[str, ...] = ()) -> None:
        self._own = {} if path is None else _read(Table(path, _COLUMNS), own_devices, _shipped())

    def of(self, device: Device, recorded: Price | None = None) -> Price | None:
        """Return a device's price, or None if nothing gives one.

        The user's list comes first, then the price `recorded` in a scenario, then the device
        file's, and last the shipped one.
        """
        if isinstance(device, EditedDevice):
            whole = self.of(device.base, recorded)
            return whole and replace(whole, gpus=whole.gpus * device.pieces)
        if device.id in self._own:
            return self._own[device.id]
        if recorded:
            return recorded
        if device.usd_per_hour:
            return Price(device.usd_per_hour, source="the device file")
        return _shipped().get(device.id)


@cache
def _shipped() -> dict[str, Price]:
    return _read(Table("prices.csv", _COLUMNS, shipped_text("prices.csv")), (), {})


def _read(table: Table, own_devices: tuple[str, ...], usual: dict[str, Price]) -> dict[str, Price]:
    """Read a price list. Against the `usual` price of one GPU, a whole instance's stands out."""
    table.require(*_COLUMNS)
    prices: dict[str, Price] = {}
    for row in table:
        with error_context(row.location):
            name = _device_id(row.text("gpu") or "", own_devices)
            usd_per_hour = row.number("usd_per_hour")
            if usd_per_hour is None:
                raise InputError(f"{name} has no usd_per_hour. Give one, or remove the line.")
            if name in prices:
                raise InputError(f"{name} has a price already. Keep one line for each GPU.")
            gpus = stated_gpus(row)
            if gpus is None and name in usual:
                check_not_an_instance(row, usd_per_hour / usual[name].usd_per_hour)
            prices[name] = Price(
                usd_per_hour,
                1 if gpus is None else gpus,
                row.text("date") or "undated",
                row.text("source") or str(table.path),
            )
    if not prices:
        raise InputError(f"{table.path}: has no prices under its header. Add a line for each GPU.")
    return prices


def _device_id(name: str, own_devices: tuple[str, ...]) -> str:
    if name in own_devices:
        return name
    if device := find_device(name):
        return device.id
    near = ", ".join([similar_devices(name), *own_devices])
    raise InputError(f"the GPU {name!r} is not known. The nearest are {near}.")
