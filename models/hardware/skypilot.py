"""Reads one cloud's price catalogue as SkyPilot keeps it: `~/.sky/catalogs/v8/CLOUD/vms.csv`.

An accelerator's name often leaves the form factor open: `H100` is the PCIe card at one cloud and
the SXM module at the next. The rest of the row, or a shipped instance, usually settles that.
Otherwise it is taken as the lesser GPU, on which a plan errs on the safe side, and that is said.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ..base.errors import InputError, error_context
from ..base.shipped import shipped_toml
from ..base.units import plural
from ..files import StrPath
from ..files.csv_tables import Row, Table, column_key
from .devices import Device, devices_with_chip, find_device
from .gpu_names import parse_name
from .instances import Instance, cloud_name, shipped_instances

_COLUMNS = ("InstanceType", "AcceleratorName", "AcceleratorCount", "Price")
_INFO_NAME = re.compile(r"""Name['"]+: ?['"]+([^'"]+)""")  # in GpuInfo, as JSON or as Python
_MOST_NAMED = 6  # of the accelerators that are left out


class Catalogue(NamedTuple):
    """The instances of a file, and what its reader should know of the rows that are not there."""

    instances: list[Instance]
    notes: list[str]


class _Listing(NamedTuple):
    """One row: a machine, its accelerators, or both."""

    instance: str
    accelerator: str
    gpus: float
    vcpus: float | None
    memory_gib: float | None
    region: str | None
    zone: str | None
    usd_per_hour: float | None
    spot_usd_per_hour: float | None
    info_name: str


def is_catalogue(text: str) -> bool:
    """Tell a catalogue from a plain price list, by the start of the file."""
    start = column_key(text[:5000])
    return bool(re.search("accelerator(name|count)", start)) and "usdperhour" not in start


def read_catalogue(path: StrPath, text: str, cloud: str | None = None) -> Catalogue:
    """Return the instances with whole GPUs that roofcast knows, in each of their regions."""
    table = Table(path, _COLUMNS, text)
    table.require(*_COLUMNS)
    listings = list(dict.fromkeys(map(_listing, table)))
    listings = [each for each in listings if each.instance and each.accelerator] + _joined(listings)
    cloud = cloud or cloud_of(path)
    gpu_of = _GpuFinder({each.instance for each in listings})
    instances = set()
    fractions = set()
    unknown = set()
    for each in listings:
        if each.gpus % 1 or not each.gpus:
            fractions.add(each.instance)
        elif not (device := gpu_of(each)):
            unknown.add((each.instance, each.accelerator))
        elif each.usd_per_hour or each.spot_usd_per_hour:
            instances.add(_instance(each, cloud, device))
    notes = [*_skipped(len(fractions), Counter(name for _, name in unknown)), *gpu_of.notes()]
    if not instances:
        why = " ".join(notes) or "Give the vms.csv of a cloud that rents GPUs."
        raise InputError(f"{path}: prices no instance with whole GPUs that roofcast knows. {why}")
    return Catalogue(sorted(instances, key=str), [f"{path}: {note}" for note in notes])


def cloud_of(path: StrPath) -> str:
    """Name the cloud after the file or, where that has SkyPilot's own name, after its folder."""
    file = Path(path).absolute()
    stem = file.name.partition(".")[0]
    return cloud_name(file.parent.name if stem.lower() == "vms" else stem)


def _listing(row: Row) -> _Listing:
    with error_context(row.location):
        columns = ("AcceleratorCount", "vCPUs", "MemoryGiB", "Price", "SpotPrice")
        values = {name: row.number(name) for name in columns}
        for name, value in values.items():
            if not 0 <= (value or 0) < 1e6:
                raise InputError(f"{name} is {value:g}, which is out of range. Mend that cell.")
        count, vcpus, memory_gib, usd_per_hour, spot_usd_per_hour = values.values()
        accelerator = row.text("AcceleratorName") or ""
        if accelerator and count is None:
            raise InputError(f"{accelerator} has no AcceleratorCount. Give its number of GPUs.")
    info = _INFO_NAME.search(row.text("GpuInfo") or "")
    return _Listing(
        row.text("InstanceType") or "",
        accelerator,
        count or 0,
        vcpus,
        memory_gib,
        row.text("Region"),
        row.text("AvailabilityZone"),
        usd_per_hour,
        spot_usd_per_hour,
        info[1] if info else "",
    )


def _joined(listings: list[_Listing]) -> list[_Listing]:
    """Add up the rows of GPUs and of the machines that hold them, where those are priced apart."""
    machines = {(e.instance, e.region, e.zone): e for e in listings if not e.accelerator}

    def total(of_gpus: float | None, of_machine: float | None) -> float | None:
        return round(of_gpus + of_machine, 6) if of_gpus and of_machine is not None else None

    return [
        attached._replace(
            instance=machine.instance,
            vcpus=machine.vcpus,
            memory_gib=machine.memory_gib,
            usd_per_hour=total(attached.usd_per_hour, machine.usd_per_hour),
            spot_usd_per_hour=total(attached.spot_usd_per_hour, machine.spot_usd_per_hour),
        )
        for attached in listings
        if attached.accelerator and not attached.instance
        for name, accelerator, count in _facts()["attached"]
        if (accelerator, count) == (attached.accelerator, attached.gpus)
        and (machine := machines.get((name, attached.region, attached.zone)))
    ]


def _instance(listing: _Listing, cloud: str, device: Device) -> Instance:
    """A price of 0 stands for none, and some clouds without spot repeat their on-demand price."""
    usd_per_hour, spot = listing.usd_per_hour or None, listing.spot_usd_per_hour or None
    return Instance(
        cloud,
        device.id,
        int(listing.gpus),
        listing.instance,
        int(listing.vcpus or 0) or None,
        listing.memory_gib or None,
        listing.region,
        "undated",
        usd_per_hour,
        None if spot and usd_per_hour and spot >= usd_per_hour else spot,
    )


def _skipped(fractions: int, unknown: Counter[str]) -> Iterator[str]:
    if unknown:
        names = sorted(unknown)
        listed = ", ".join(names[:_MOST_NAMED]) + " and others" * (len(names) > _MOST_NAMED)
        types = plural(unknown.total(), "instance type")
        yield f"Left out {types} whose accelerator is not in `roofcast gpus`: {listed}."
    if fractions:
        yield f"Left out {plural(fractions, 'instance type')} with a fraction of a GPU."


@cache
def _facts() -> dict[str, Any]:
    return shipped_toml("skypilot.toml")


class _GpuFinder:
    """Finds the GPU of each row in a file that has these instance types."""

    def __init__(self, instance_types: set[str]) -> None:
        known = [each for each in shipped_instances() if each.instance in instance_types]
        self._by_instance = {each.instance: each.gpu for each in known}
        clouds = {each.cloud for each in known}
        self._of_cloud = {each.gpu for each in shipped_instances() if each.cloud in clouds}
        self._guessed: dict[str, set[str]] = {}
        self._find = cache(self._device)

    def __call__(self, listing: _Listing) -> Device | None:
        return self._find(listing.instance, listing.accelerator, listing.info_name)

    def _device(self, instance: str, accelerator: str, info_name: str) -> Device | None:
        starts = _facts()["instances"].items()
        gpu = (
            self._by_instance.get(instance)
            or next((gpu for start, gpu in starts if instance.startswith(start)), None)
            or _facts()["accelerators"].get(column_key(accelerator))
        )
        if gpu:
            return find_device(gpu)
        found = _possible_gpus(accelerator, (instance, info_name))
        found = [device for device in found if device.id in self._of_cloud] or found
        if len(found) > 1:
            self._guessed.setdefault(f"{accelerator} as {found[0].id}", set()).add(instance)
        return found[0] if found else None

    def notes(self) -> Iterator[str]:
        """Name the accelerators whose form factor nothing settled."""
        if self._guessed:
            guesses = sorted(self._guessed.items())
            taken = ", ".join(f"{text} ({plural(len(own), 'type')})" for text, own in guesses)
            yield (
                f"Some instance types do not say which form their GPU has, so the lesser is taken: "
                f"{taken}. To correct that, write its id under AcceleratorName."
            )


def _possible_gpus(accelerator: str, hints: Iterable[str]) -> list[Device]:
    """List the GPUs that a name may mean, from the least. `hints` may state the form factor.

    SkyPilot adds the memory to a name only for the larger of two sizes, as in A100-80GB.
    """
    stated = parse_name(accelerator)
    form = ""
    if not stated.forms:
        words = (re.search("sxm|pcie|nvl(?!ink)", hint.lower()) for hint in hints)
        form = next((word[0] for word in words if word), "")
    named = find_device(f"{accelerator} {form}") or find_device(accelerator)
    if named is None or (stated.sizes_gib and (stated.forms or form)):
        return [named] if named else []
    alike = [named, *(each for each in devices_with_chip(stated.chip) if each != named)]
    if stated.forms or form:
        alike = [each for each in alike if each.link == named.link]
        alike = [named] if "nvl" in (form, *stated.forms) else alike
    size_mib = named.memory_mib if stated.sizes_gib else min(each.memory_mib for each in alike)
    sized = (each for each in alike if round(each.memory_mib / size_mib, 1) == 1)
    return sorted(sized, key=lambda each: (each.link != "pcie", each.bandwidth_gb_s))
