"""What GPUs cost to rent: the shipped list, overridden by the user's."""

import math
import re
from dataclasses import dataclass, replace
from functools import cache

from ..data import FOLDER
from .devices import Device, known_device, similar_devices
from .errors import InputError, blame
from .files import StrPath
from .hardware import Edited
from .tables import Row, Table, column_key

_KNOWN_COLUMNS = ("gpu", "usdperhour", "date", "source")
# The columns that say how many GPUs one rental has.
_GPUS_RENTED = re.compile(
    r"gpus|(gpu|accelerator)s?(per)?(instance|node|vm|machine|server|host|pod|rental)"
)
# A column may count GPUs if its name has one of the first words and none of the second.
_COUNTING = re.compile(
    r"gpu|accel|card|device|chip|count|qty|quantity|num|unit|size|amount|per(instance|node|vm)|^n?x?$"
)
_OF_OTHER_THINGS = re.compile(
    r"cpu|core|mem|ram|gi?b$|disk|storage|price|usd|cost|hour|month|year|discount|account|watt|tdp"
)
_SEVERAL = r"(?:[2-9]|[1-9]\d{1,2})"
_A_COUNT = re.compile(rf"x? ?{_SEVERAL}([.,]0+)?(?![\d.,]).*|0[.,]\d+|1/\d", re.IGNORECASE)
# As in the instance names 8xH100, gpu_8x_h100, H100x8, H100:8 and a3-highgpu-8g.
_A_MULTIPLE = re.compile(
    rf"(?<![a-z\d.]){_SEVERAL} ?(x[ _-]?[a-z]{{1,3}} ?\d|x$|gpus?\b)"
    rf"|[a-z]\d{{2,4}}s?( ?x ?|:){_SEVERAL}\b|gpu-{_SEVERAL}g",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Price:
    """The price of one rental, which is a single GPU or a whole node."""

    usd_per_hour: float
    gpus: int = 1
    date: str = "undated"
    source: str = ""

    def __post_init__(self) -> None:
        if not 0 < self.usd_per_hour < 1e9:
            raise InputError(f"usd_per_hour is {self.usd_per_hour:g}. Give a price above 0.")
        if self.gpus < 1:
            raise InputError(f"gpus is {self.gpus}. Give the GPUs that the price rents, 1 or more.")

    def rented_gpus(self, *pools: tuple[int, int]) -> int:
        """For pools of so many GPUs in so many replicas. A replica that fits in a node is never
        split over two, and pools share nodes if their replicas divide one."""
        if all(self.gpus % replica_gpus == 0 for replica_gpus, _ in pools):
            return self._rented_gpus(1, sum(map(math.prod, pools)))
        return sum(self._rented_gpus(*pool) for pool in pools)

    def _rented_gpus(self, replica_gpus: int, replicas: int) -> int:
        if replica_gpus >= self.gpus:
            return replicas * math.ceil(replica_gpus / self.gpus) * self.gpus
        return math.ceil(replicas / (self.gpus // replica_gpus)) * self.gpus

    def total_usd_per_hour(self, *pools: tuple[int, int]) -> float:
        return round(self.rented_gpus(*pools) / self.gpus * self.usd_per_hour, 6)


class PriceList:
    def __init__(self, path: StrPath | None = None, own_devices: tuple[str, ...] = ()) -> None:
        self._own = {} if path is None else _read(path, own_devices)

    def of(self, device: Device, recorded: Price | None = None) -> Price | None:
        """The user's list comes first, then a scenario's, the device file's and the shipped one."""
        if isinstance(device, Edited):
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
    return _read(FOLDER / "prices.csv", ())


def _read(path: StrPath, own_devices: tuple[str, ...]) -> dict[str, Price]:
    table = Table(path, ("gpu", "usd_per_hour"))
    table.require("gpu", "usd_per_hour")
    prices: dict[str, Price] = {}
    for row in table:
        with blame(f"{path}, line {row.line}"):
            name, usd_per_hour = row.text("gpu") or "", row.number("usd_per_hour")
            if name not in own_devices:
                if (device := known_device(name)) is None:
                    near = ", ".join([similar_devices(name), *own_devices])
                    raise InputError(f"the GPU {name!r} is not known. The nearest are {near}.")
                name = device.id
            if usd_per_hour is None:
                raise InputError(f"{name} has no usd_per_hour. Give one, or remove the line.")
            if name in prices:
                raise InputError(f"{name} has a price already. Keep one line for each GPU.")
            date, source = row.text("date") or "undated", row.text("source") or str(path)
            prices[name] = Price(usd_per_hour, _rented_gpus(row), date, source)
    if not prices:
        raise InputError(f"{path}: has no prices under its header. Add a line for each GPU.")
    return prices


def _rented_gpus(row: Row) -> int:
    """The GPUs that a row's price rents. No column that may count them is passed over."""
    keys = {name: column_key(name) for name in row.table.columns}
    counts = {name: row.count(name) for name, key in keys.items() if _GPUS_RENTED.fullmatch(key)}
    stated = {count for count in counts.values() if count is not None}
    if len(stated) > 1:
        raise InputError(f"the columns {' and '.join(counts)} disagree. Keep one, named gpus.")
    if stated:
        return stated.pop()
    for name, cell in zip(row.table.columns, map(str.strip, row.cells), strict=False):
        if keys[name] in _KNOWN_COLUMNS or not name.strip():
            continue
        is_counting = _COUNTING.search(keys[name]) and not _OF_OTHER_THINGS.search(keys[name])
        if (is_counting and _A_COUNT.fullmatch(cell)) or _A_MULTIPLE.search(cell[:200]):
            raise InputError(
                f"the column {name} has {cell[:40]!r}, which may count GPUs. If the price rents "
                "so many, rename it gpus; or else add a column gpus with the number that it rents."
            )
    return 1
