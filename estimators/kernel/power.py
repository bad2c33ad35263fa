"""The power that kernels draw, and the clock at which they run under a limit.

A lower clock first lets the voltage fall too, so it saves much power for little speed. Once the
voltage is at its floor, power only follows the clock. What the memory draws does not follow it.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...models.base.ops import FloatOrArray, Floats
from ...models.hardware.devices import Device
from ...models.records.calibration import PowerShares
from .borrowing import sm_w_per_ghz
from .parts import (
    ALL_RESOURCES,
    FACTOR_KINDS,
    PARTS_SIZE,
    PEAK_COMPUTE,
    PEAK_MEMORY,
    RESOURCES,
    TIMES,
    by_kind,
)
from .relatives import microarchitecture, reference, sm_clocks_per_s
from .roofline import CLOCK_TO_FILL_DRAM

_SLOWEST_CLOCK = 0.15  # A driver does not go below this share of the boost clock.
_POWER_EXPONENT = 3  # Above its floor the voltage follows the clock, so power goes as its cube.
_FLOOR_GHZ = 1.2  # The voltage reaches its floor at about this clock.
# These are shares of the rated power.
_FULL_LOAD = 1.3  # The SMs draw at most this at the boost clock, whatever they run.
_STREAMING = 0.25  # The memory draws this at its peak bandwidth, and in proportion below it.
_GDDR_STANDBY = 0.06  # GDDR also draws this with no traffic, for as long as its clock is high.
_GDDR_CAPABILITIES = ("7.5", "8.6", "8.9", "12.0")
# Ampere's graphics dies are made on Samsung's 8 nm. At their highest clock and voltage they draw
# this much more than other dies do, even for the lightest kernel.
_EXTRA_BUSY = {"Ampere 8.6": 0.6}

_WORKING = np.isin(RESOURCES, ("compute", "memory")).astype(float)


def _working_weights(suffix: str) -> Floats:
    """Return the weights on parts that sum the compute and memory time of the kinds so named."""
    weights = np.outer([kind.endswith(suffix) for kind in FACTOR_KINDS], _WORKING).ravel()
    return np.pad(weights, (0, PARTS_SIZE - len(weights)))


_DECODE_ATTENTION = _working_weights("attention_decode")
_DEQUANTISING = _working_weights("weight_only")


class BoardPower(NamedTuple):
    """How a GPU's power differs from the fitted `PowerShares`, by its datasheet."""

    scale: FloatOrArray  # It multiplies all that kernels draw.
    extra_busy: FloatOrArray  # It adds to `PowerShares.busy`.
    standby: FloatOrArray  # The memory draws this share while steps run, even between kernels.


@lru_cache
def board_power(device: Device) -> BoardPower:
    """Return what a GPU's die, memory and rating change in its power.

    A lower rating does not make a kernel need fewer watts, so a GPU with more SM clocks for each
    watt than its microarchitecture's reference draws a larger share. Such a GPU runs at a lower
    voltage, and so the share grows only as about the cube root.
    """
    name, usual = microarchitecture(device), reference(device)
    own_per_w, usual_per_w = (sm_clocks_per_s(gpu) / gpu.tdp_w for gpu in (device, usual))
    return BoardPower(
        math.cbrt(own_per_w / usual_per_w) if name == microarchitecture(usual) else 1.0,
        _EXTRA_BUSY.get(name, 0.0),
        _GDDR_STANDBY * (device.compute_capability in _GDDR_CAPABILITIES),
    )


def uncapped_energy(
    parts: Floats, gpu_s: Floats, power: PowerShares, board: BoardPower, clock: FloatOrArray = 1.0
) -> Floats:
    """Return the energy above idle and standby under no limit, in seconds at the rated power.

    `gpu_s` is the time on each resource. Power goes as the square of the `clock`, which is a share
    of the usual one, so the energy of a FLOP goes as the clock.
    """
    by_time = gpu_s @ ALL_RESOURCES * (power.busy + board.extra_busy)
    by_time += gpu_s @ _WORKING * power.working
    by_time += parts @ _DECODE_ATTENTION * power.attending + parts @ _DEQUANTISING * power.unpacking
    by_flops = parts[..., PEAK_COMPUTE] * power.compute * clock
    by_bytes = parts[..., PEAK_MEMORY] * power.memory
    return np.asarray(board.scale * (by_time * clock**2 + by_flops + by_bytes))


def uncapped_power(parts: Floats, power: PowerShares, device: Device) -> Floats:
    """Return the share of the rated power that these kernels would draw under no power limit."""
    board = board_power(device)
    gpu_s = by_kind(parts).sum(axis=-2)
    active = uncapped_energy(parts, gpu_s, power, board) / gpu_s.sum(axis=-1)
    return np.asarray(power.idle + board.standby + active)


def clock_under_limit(parts: Floats, power: PowerShares, device: Device, limit: float) -> Floats:
    """Return the share of the boost clock at which a kernel with these parts meets a limit.

    `limit` is a share of the rated power.
    """
    fixed = power.idle + board_power(device).standby
    streaming = _STREAMING * np.minimum(parts[..., PEAK_MEMORY] / parts[..., TIMES].sum(axis=-1), 1)
    budget = limit - fixed
    # What the SMs would draw at the boost clock, and what they draw per clock at the floor.
    at_boost = uncapped_power(parts, power, device) - fixed - streaming
    at_boost = np.clip(at_boost, power.busy, _FULL_LOAD)
    floor_w = device.sms * sm_w_per_ghz(device) * _FLOOR_GHZ
    floor_load = min(floor_w / device.tdp_w / _FULL_LOAD, 1)
    at_floor = at_boost * floor_load ** (1 - 1 / _POWER_EXPONENT)

    left = np.maximum(budget - streaming, 0)
    clock = np.minimum((left / at_boost) ** (1 / _POWER_EXPONENT), left / at_floor)
    # Once the SMs are too slow to keep the memory busy, its power falls with their clock too.
    starved = np.minimum(budget / (at_floor + streaming / CLOCK_TO_FILL_DRAM), CLOCK_TO_FILL_DRAM)
    return np.asarray(np.clip(np.maximum(clock, starved), _SLOWEST_CLOCK, 1))
