"""The clock at which a kernel runs under a power limit.

A lower clock first lets the voltage fall too, so it saves much power for little speed. Once the
voltage is at its floor, power only follows the clock. What the memory draws does not follow it.
"""

import numpy as np

from ...models.base.ops import Floats
from ...models.hardware.devices import Device
from ...models.records.calibration import PowerShares
from .borrowing import sm_w_per_ghz
from .parts import PEAK_MEMORY, TIMES, uncapped_power
from .roofline import CLOCK_TO_FILL_DRAM

_SLOWEST_CLOCK = 0.15  # A driver does not go below this share of the boost clock.
_POWER_EXPONENT = 2.3  # Above the voltage's floor, the SMs' power goes as this power of the clock.
_FLOOR_GHZ = 1.2  # The voltage reaches its floor at about this clock.
# These three are shares of the rated power.
_FULL_LOAD = 1.25  # A GEMM at the boost clock would draw this much above idle.
_STREAMING = 0.2  # The memory draws this at its peak bandwidth, and in proportion below it.
_GDDR_STANDBY = 0.1  # GDDR also draws this with no traffic, for as long as its clock is high.
_GDDR_CAPABILITIES = ("7.5", "8.6", "8.9", "12.0")


def clock_under_limit(parts: Floats, power: PowerShares, device: Device, limit: float) -> Floats:
    """Return the share of the boost clock at which a kernel with these parts meets a limit.

    `limit` is a share of the rated power.
    """
    standby = _GDDR_STANDBY * (device.compute_capability in _GDDR_CAPABILITIES)
    streaming = _STREAMING * np.minimum(parts[..., PEAK_MEMORY] / parts[..., TIMES].sum(axis=-1), 1)
    budget = limit - power.idle - standby
    # What the SMs would draw at the boost clock, and what they draw per clock at the floor.
    at_boost = np.maximum(
        uncapped_power(parts, power) - power.idle - standby - streaming, power.busy
    )
    floor_w = device.sms * sm_w_per_ghz(device) * _FLOOR_GHZ
    floor_load = min(floor_w / device.tdp_w / (_FULL_LOAD - standby), 1)
    at_floor = at_boost * floor_load ** (1 - 1 / _POWER_EXPONENT)

    left = np.maximum(budget - streaming, 0)
    clock = np.minimum((left / at_boost) ** (1 / _POWER_EXPONENT), left / at_floor)
    # Once the SMs are too slow to keep the memory busy, its power falls with their clock too.
    starved = np.minimum(budget / (at_floor + streaming / CLOCK_TO_FILL_DRAM), CLOCK_TO_FILL_DRAM)
    return np.asarray(np.clip(np.maximum(clock, starved), _SLOWEST_CLOCK, 1))
