"""What a fit assumes before it sees a row: how far constants vary, and how GPUs are ranked."""

import itertools
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from ...estimators.kernel.relatives import is_at_least
from ...models.base.shipped import shipped_toml
from ...models.hardware.devices import Device
from ...models.hardware.edits import base_device
from .levels import NORMAL_TAILS, Level, Order


def prior_levels(
    hierarchy: str,
    constants: Sequence[tuple[str, str]],
    groups: Sequence[Mapping[str, Hashable | None]],
) -> dict[str, Level]:
    """Builds the levels of one hierarchy of `data/priors.toml`, by name.

    `constants` has the name and the class of each constant, and `groups` each row's group by level.
    """
    return {
        level: Level(
            [row[level] for row in groups],
            np.array([prior.get(name, prior.get(kind, 0)) for name, kind in constants]),
            prior.get("degrees_of_freedom", NORMAL_TAILS),
        )
        for level, prior in shipped_toml("priors.toml")[hierarchy].items()
    }


def device_orders(devices: Mapping[Hashable, Device], constants: Sequence[int]) -> list[Order]:
    """Returns a constraint for each pair of groups of which one's GPU is at least the other's.

    `constants` are the indices of those constants for which a higher value means a longer time.
    """
    return [
        Order(better, worse, constants)
        for better, worse in itertools.permutations(devices, 2)
        if is_at_least(base_device(devices[better]), base_device(devices[worse]))
    ]
