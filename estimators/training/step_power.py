"""The power that a GPU draws in a training step, by the rules and constants of serving's steps."""

import numpy as np

from ...models.base.ops import Floats
from ...models.hardware.devices import Device
from ...models.records.calibration import Calibration, KernelConstants
from ..kernel.constants import power_shares
from ..kernel.parts import PARTS_SIZE, PEAK_COMPUTE, PEAK_MEMORY
from ..kernel.power import board_power, uncapped_energy


def step_power_w(
    spent_s: Floats, peak_s: float, step_s: float, calibration: Calibration, device: Device
) -> float:
    """Return a GPU's mean power over a step.

    `spent_s` starts with its seconds on each of `SPENT_ON`, and `peak_s` is the time of its GEMMs
    at the datasheet's peak. The limit holds while kernels run, so a bubble earns no credit.
    """
    products_s, attention_s, others_s, links_s = spent_s[:4]
    gpu_s = np.array([products_s + attention_s, others_s, links_s, 0])
    parts = np.zeros(PARTS_SIZE)
    parts[PEAK_COMPUTE] = peak_s
    parts[PEAK_MEMORY] = others_s * KernelConstants().memory
    power = power_shares(calibration, device)
    board = board_power(device)
    resting = power.idle + board.standby
    energy = min(float(uncapped_energy(parts, gpu_s, power, board)), (1 - resting) * gpu_s.sum())
    return float(device.tdp_w * (resting + energy / step_s))
