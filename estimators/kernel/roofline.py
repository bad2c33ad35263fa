"""The time of one operator: a launch, then compute and memory overlapped as far as they do."""

from typing import NamedTuple

import numpy as np

from ...models.base.ops import Collective, Counts, Op
from ...models.hardware.devices import Device
from ...models.records.calibration import DeviceFactors, KernelConstants
from .work import Work

CLOCK_TO_FILL_DRAM = 0.6  # assumed: below this share, the SMs ask for data too slowly


class Cost(NamedTuple):
    """Seconds by the resource that they wait for, in the order of `DeviceFactors`. They add up."""

    compute_s: Counts
    memory_s: Counts
    link_s: Counts
    launch_s: Counts

    @property
    def total_s(self) -> Counts:
        return self.compute_s + self.memory_s + self.link_s + self.launch_s


def paced(cost: Cost, pace: DeviceFactors, least_s: Counts) -> Cost:
    """As products run inside a model on this device, but no faster than its datasheet."""
    compute_s, memory_s = cost.compute_s * pace.compute, cost.memory_s * pace.memory
    stretch = max(float(least_s / (compute_s + memory_s)), 1)
    return cost._replace(compute_s=compute_s * stretch, memory_s=memory_s * stretch)


def l2_hit_share(op: Op, device: Device) -> Counts:
    """How much of a repeated kernel's data stays in L2. A model's weights never do."""
    if isinstance(op, Collective):
        return 0.0
    return np.clip(3 - 2.5 * op.bytes_moved / max(device.l2_bytes, 1), 0, 1)


def roofline_cost(
    work: Work,
    kernel: KernelConstants,
    on_link: bool = False,
    cached: Counts = 0.0,
    clock: Counts = 1.0,
    factors: tuple[float, float] = (1.0, 1.0),
) -> Cost:
    """`clock` is the SMs', as a share of their usual one.

    `factors` are what the caller will multiply the compute and the memory time by. They decide how
    far the two overlap. Applied only afterwards, they could make faster memory cost time.
    """
    launch_s, starved = kernel.launch_s / clock, np.maximum(CLOCK_TO_FILL_DRAM / clock, 1)
    on_compute, on_memory = factors
    compute_s = (work.tensor_s / kernel.compute + work.waves * kernel.wave_s) / clock * on_compute
    memory_s = work.memory_s / kernel.memory * (1 - cached + cached / kernel.cache) * starved
    memory_s = memory_s * on_memory
    longer_s = np.maximum(np.maximum(compute_s, memory_s), 1e-30)
    compute, memory = (
        (compute_s / longer_s) ** kernel.overlap,
        (memory_s / longer_s) ** kernel.overlap,
    )
    both = np.maximum(compute + memory, 1e-30)
    body_s = longer_s * both ** (1 / kernel.overlap)
    nothing = np.zeros_like(body_s)
    if on_link:
        return Cost(nothing, nothing, body_s + launch_s, nothing)
    # Each side's share is how much the time would follow a small change in it.
    memory_s = body_s * memory / both / on_memory + work.side_s / kernel.side_passes * starved
    return Cost(body_s * compute / both / on_compute, memory_s, nothing, nothing + launch_s)
