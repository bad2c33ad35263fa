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
    """Builds the levels of one hierarchy of `data/priors/`, by name.

    `constants` has the name and the class of each constant, and `groups` each row's group by level.
    A group's key in the fit is the pair of its level and its name.

    Each table of such a file is one level, from the widest to the narrowest. A number says how far
    the log of a constant usually lies from its value at the level above. Its key is the constant's
    name, or else its class, and a constant with neither stays as it is. The other keys are fields
    of `Level`.
    """
    return {
        level: Level(
            [None if row[level] is None else (level, row[level]) for row in groups],
            np.array([prior.get(name, prior.get(kind, 0)) for name, kind in constants]),
            prior.get("degrees_of_freedom", NORMAL_TAILS),
            prior.get("fits_spread", False),
            prior.get("is_local", False),
        )
        for level, prior in shipped_toml(f"priors/{hierarchy}.toml").items()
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
