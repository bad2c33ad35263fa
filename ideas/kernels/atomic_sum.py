"""A sum in which threads add to one address, which the L2 cache serves one in each clock.

The study `fsr` uses it.
"""

import math

from .. import Count, Figures, GpuSetup, clock_hz, speed_of_light

_VALUE_BYTES = 4


class Setup(GpuSetup):
    """A sum of 32-bit values."""

    values: Count
    values_per_atomic: Count = 1  # A warp or a block first sums this many.


def run(setup: Setup) -> Figures:
    """Return the longer of the atomics' time and the time to read the values."""
    device = setup.device
    atomics = math.ceil(setup.values / setup.values_per_atomic)
    roofs_s = {
        "atomics": atomics / clock_hz(device),
        "memory": _VALUE_BYTES * setup.values / device.bytes_per_s,
    }
    return speed_of_light(roofs_s)
