"""The instance types that clouds rent, with their list prices."""

import csv
from functools import cache
from typing import NamedTuple

from ..base.shipped import shipped_text

# Other names by which people know the shipped clouds.
_ALIASES = {
    "amazon": "aws",
    "ec2": "aws",
    "google": "gcp",
    "gce": "gcp",
    "microsoft": "azure",
    "verda": "datacrunch",
    "do": "digitalocean",
    "lambdalabs": "lambda",
}


class Instance(NamedTuple):
    """An instance type in one region. None stands for what its source does not say."""

    cloud: str
    gpu: str  # its id in the catalogue
    gpus: int
    instance: str
    vcpus: int | None
    host_memory_gib: float | None
    region: str | None
    date: str
    usd_per_hour: float | None  # for the whole instance, on demand
    spot_usd_per_hour: float | None

    @property
    def shape(self) -> object:
        """What the rows of one type share, in whichever region."""
        return self[:6]


def cloud_name(given: str) -> str:
    """Return a cloud's name as the shipped list spells it."""
    name = given.strip().lower()
    return _ALIASES.get(name, name)


@cache
def shipped_instances() -> tuple[Instance, ...]:
    """Return the rows of data/instances.csv."""
    return tuple(
        Instance(
            row["cloud"],
            row["gpu"],
            int(row["gpus"]),
            row["instance"],
            int(row["vcpus"] or 0) or None,
            float(row["host_memory_gib"] or 0) or None,
            row["region"] or None,
            row["date"],
            float(row["usd_per_hour"]),
            float(row["spot_usd_per_hour"] or 0) or None,
        )
        for row in csv.DictReader(shipped_text("instances.csv").splitlines())
    )
