"""What an operator asks of a device, and how its tiles fill the device's SMs."""

from typing import NamedTuple

import numpy as np

from ...models.base.ops import FloatOrArray
from ...models.hardware.devices import Device
from ...models.hardware.edits import base_device
from .relatives import reference


class Work(NamedTuple):
    """The demands of one operator, as the seconds that each would take at the datasheet's peak."""

    kernel: str  # The fitted constants that apply, as "kind/variant", such as "gemm/fp8".
    arithmetic_s: FloatOrArray = 0.0  # The arithmetic, with its padding.
    memory_s: FloatOrArray = 0.0  # The traffic in DRAM, or for a collective on the link.
    extra_passes_s: FloatOrArray = 0.0  # Further passes over memory, around the main kernel.
    waves: FloatOrArray = 0.0  # Each has a fixed cost. A collective pays it for each GPU instead.
    launches: int = 1


def wave_sms(device: Device) -> int:
    """Return the SMs that a wave spans: the reference GPU's, or a MIG slice's share of them.

    All GPUs of a microarchitecture then waste the same share. With their own, more SMs could be
    slower.
    """
    return max(round(reference(device).sms * device.sms / base_device(device).sms), 1)


def in_whole_waves(tiles: FloatOrArray, device: Device) -> FloatOrArray:
    """Return the tiles that a kernel pays for, since SMs without one idle in its last wave."""
    return padded(tiles, wave_sms(device))


def padded(size: FloatOrArray, tile: FloatOrArray) -> FloatOrArray:
    """Round a size up to whole tiles."""
    return np.asarray(np.ceil(size / tile) * tile)


def vector_s(instructions: FloatOrArray, device: Device) -> FloatOrArray:
    """Return the seconds of so many fp32 instructions, each on one value."""
    return 2 * instructions / device.flops_per_s("fp32")


def share_in_l2(size_bytes: FloatOrArray, device: Device) -> FloatOrArray:
    """Return the share of some data that is still in L2 just after it was used.

    It is all up to 0.8 times the size of L2, and none from 1.2 times.
    """
    return np.clip(3 - 2.5 * size_bytes / max(device.l2_bytes, 1), 0, 1)
