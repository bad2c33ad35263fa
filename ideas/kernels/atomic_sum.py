"""A sum in which threads add to one address, which the L2 cache serves one at a time.

The study `fsr` uses it.
"""

import math

from pydantic import PositiveFloat, PositiveInt

from .. import Figures, GpuSetup
from .._shared import clock_hz, speed_of_light

_VALUE_BYTES = 4


class Setup(GpuSetup):
    """A sum of 32-bit values."""

    values: PositiveInt
    values_per_atomic: PositiveInt = 1  # A warp or a block first sums this many.
    clocks_per_atomic: PositiveFloat = 1.0


def run(setup: Setup) -> Figures:
    """Return the longer of the atomics' time and the time to read the values."""
    device = setup.device
    atomics = math.ceil(setup.values / setup.values_per_atomic)
    roofs_s = {
        "atomics": atomics * setup.clocks_per_atomic / clock_hz(device),
        "memory": _VALUE_BYTES * setup.values / device.bytes_per_s,
    }
    return speed_of_light(roofs_s)
