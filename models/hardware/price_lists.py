"""What GPUs cost to rent: the shipped list, the user's over it, or a cloud's instances."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

from ..base.errors import InputError, check_choice, error_context
from ..base.shipped import shipped_text
from ..files import StrPath, read_text
from ..files.csv_tables import Table
from .devices import Device, catalogue, find_device, similar_devices
from .edits import EditedDevice, base_device
from .instances import Instance, cloud_name, shipped_instances
from .mig import find_slice
from .prices import Price
from .rentals import check_not_an_instance, stated_gpus
from .skypilot import is_catalogue, read_catalogue

_COLUMNS = ("gpu", "usd_per_hour")  # that a price list must have
_OF_AN_INSTANCE = ("gpus", "date", "cloud", "instance", "region", "vcpus", "host_memory_gib")


class PriceList:
    """The shipped prices, and over them the user's list at `path`; or else clouds' instances.

    `own_devices` has the ids of the user's device files, which that list may price too. Whole
    instances are rented if `clouds` names any, or if the list is a SkyPilot catalogue.
    """

    def __init__(
        self,
        path: StrPath | None = None,
        own_devices: tuple[str, ...] = (),
        clouds: Sequence[str] = (),
        spot: bool = False,
    ) -> None:
        self._own: dict[str, Price] = {}
        self._spot = spot
        self.instances: list[Instance] = []
        self.notes: list[str] = []  # These are for the user, on what the prices leave out.
        named = list(dict.fromkeys(map(cloud_name, clouds)))
        if path is not None and is_catalogue(text := read_text(path)):
            # A cloud that is not shipped can only be the file's own.
            cloud = next((name for name in named if name not in shipped_clouds()), None)
            self.instances, self.notes = read_catalogue(path, text, cloud)
            named = [name for name in named if name != self.instances[0].cloud]
        elif path is not None:
            self._own = _read(Table(path, _COLUMNS, text), own_devices, _shipped())
            if clouds:
                raise InputError(
                    f"--cloud has prices of its own, and {path} prices GPUs and not instances. "
                    "Drop one, or give a SkyPilot catalogue."
                )
        for name in named:
            check_choice("cloud", name, shipped_clouds())
        self.instances += [each for each in shipped_instances() if each.cloud in named]
        if spot:
            self.notes += _spot_notes(self.instances)

    @property
    def gpus(self) -> list[str]:
        """The ids of the GPUs that its instances have, in the catalogue's order."""
        found = {each.gpu for each in self.instances if each.usd_per_hour or self._spot}
        return [gpu for gpu in catalogue() if gpu in found]

    def instance_types(self) -> list[Instance]:
        """Return each instance type in the region where it is cheapest on demand, in order."""

        def order(each: Instance) -> tuple[object, ...]:
            return each.cloud, each.gpu, each.gpus, each.usd_per_hour or math.inf

        cheapest: dict[object, Instance] = {}
        for each in sorted(self.instances, key=order):
            cheapest.setdefault(each.shape, each)
        return list(cheapest.values())

    def choices(self, device: Device, recorded: Price | None = None) -> tuple[Price, ...]:
        """Return the prices at which a device can be had: each instance type's, or else one.

        Instances or the user's list come first, then the price `recorded` in a scenario, then the
        device file's, and last the shipped one. A price counts a GPU's parts as its GPUs.
        """
        real = base_device(device)
        pieces, slices = (
            (device.pieces, device.slices) if isinstance(device, EditedDevice) else (1, 1)
        )
        found: Iterable[Price | None]
        if self.instances:
            found = self._instance_prices(real)
        elif device.id in self._own or (recorded and real.id not in self._own):
            found, slices = [self._own.get(device.id, recorded)], 1
        elif real.id in self._own or not real.usd_per_hour:
            found = [self._own.get(real.id) or _shipped().get(real.id)]
        else:
            found = [Price(real.usd_per_hour, source="the device file")]
        return tuple(replace(each, gpus=each.gpus * pieces * slices) for each in found if each)

    def of(self, device: Device, recorded: Price | None = None) -> Price | None:
        """Return a device's price, which of several is the lowest for a GPU, or None."""
        choices = self.choices(device, recorded)
        return min(choices, key=lambda price: price.usd_per_hour / price.gpus, default=None)

    def _instance_prices(self, device: Device) -> list[Price]:
        """Return each instance type that has this GPU, at the price of its cheapest region."""
        cheapest: dict[object, Price] = {}
        for each in self.instances:
            is_spot = bool(self._spot and each.spot_usd_per_hour)
            usd_per_hour = each.spot_usd_per_hour if is_spot else each.usd_per_hour
            if each.gpu != device.id or not usd_per_hour:
                continue
            shape = each.shape
            if shape not in cheapest or usd_per_hour < cheapest[shape].usd_per_hour:
                own = {key: getattr(each, key) for key in _OF_AN_INSTANCE}
                cheapest[shape] = Price(usd_per_hour, source=each.cloud, spot=is_spot, **own)
        if not cheapest:
            clouds = " or ".join(dict.fromkeys(each.cloud for each in self.instances))
            others = dict.fromkeys(e.cloud for e in shipped_instances() if e.gpu == device.id)
            elsewhere = f", or --cloud {' or '.join(others)}" if others else ""
            raise InputError(
                f"No instance with {device.id} is listed for {clouds}. Use one of "
                f"{', '.join(self.gpus) or 'its spot instances, with --spot'}{elsewhere}."
            )
        return list(cheapest.values())


def shipped_clouds() -> list[str]:
    """Return the names of the clouds whose instances are shipped."""
    return list(dict.fromkeys(each.cloud for each in shipped_instances()))


def _spot_notes(instances: list[Instance]) -> list[str]:
    """Refuse --spot where it would change no price, and say where it changes only some."""
    if not any(each.spot_usd_per_hour for each in instances):
        listed = dict.fromkeys(e.cloud for e in shipped_instances() if e.spot_usd_per_hour)
        clouds = " or ".join(dict.fromkeys(each.cloud for each in instances))
        cause = f"no spot price is listed for {clouds}" if clouds else "only instances have one"
        raise InputError(
            f"--spot asks for spot prices, and {cause}. Use --cloud {' or '.join(listed)}, or give "
            "--prices a SkyPilot catalogue that has them."
        )
    notes = ["Spot instances can be taken back at short notice, which the figures leave out."]
    with_spot = {(each.cloud, each.gpu) for each in instances if each.spot_usd_per_hour}
    for cloud in dict.fromkeys(each.cloud for each in instances):
        gpus = {each.gpu for each in instances if each.cloud == cloud}
        if lacking := sorted(gpu for gpu in gpus if (cloud, gpu) not in with_spot):
            which = "" if len(lacking) == len(gpus) else f" for {', '.join(lacking)}"
            notes.append(f"{cloud} lists no spot price{which}, so on-demand prices stand there.")
    return notes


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
    if device := find_device(name) or find_slice(name):
        return device.id
    near = ", ".join([similar_devices(name), *own_devices])
    raise InputError(f"the GPU {name!r} is not known. The nearest are {near}.")
