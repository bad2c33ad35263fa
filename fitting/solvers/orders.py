"""The constraints that keep a better GPU's fitted factors from making it slower."""

import itertools
from collections.abc import Hashable, Mapping, Sequence

from ...estimators.kernel.relatives import is_at_least
from ...models.hardware.devices import Device
from ...models.hardware.edits import base_device
from .levels import Order


def device_orders(devices: Mapping[Hashable, Device], constants: Sequence[int]) -> list[Order]:
    """Returns a constraint for each pair of groups of which one's GPU is at least the other's.

    `constants` are the indices of those constants for which a higher value means a longer time.
    """
    return [
        Order(better, worse, constants)
        for better, worse in itertools.permutations(devices, 2)
        if is_at_least(base_device(devices[better]), base_device(devices[worse]))
    ]
