"""Time split by kernel kind and resource, as one vector that sums and interpolates.

The last two entries are not time spent: they are the seconds that the FLOPs and the bytes would
take at the datasheet's peaks, from which power follows.
"""

from typing import NamedTuple

import numpy as np

from ..models.architecture import Repeated
from ..models.calibration import Calibration, Overheads, Pace, Power
from ..models.devices import Device
from ..models.ops import Collective, Counts, Floats, Op
from . import constants
from .roofline import price
from .work import work

KINDS = ("gemm", "moe", "attention_decode", "attention_prefill", "elementwise", "collective")
RESOURCES = Pace._fields
TIMES = len(KINDS) * len(RESOURCES)
WIDTH = TIMES + 2


class Pricer:
    """Operators into parts, on one device."""

    def __init__(self, device: Device, calibration: Calibration) -> None:
        self.device = device
        self._calibration = calibration
        self._kernels: dict[str, constants.Kernel] = {}

    def one(self, op: Op) -> Floats:
        demand = work(op, self.device)
        if demand.kernel not in self._kernels:
            found = constants.kernel(self._calibration, demand.kernel, self.device)
            self._kernels[demand.kernel] = found
        cost = price(demand, self._kernels[demand.kernel], isinstance(op, Collective))
        parts = np.zeros((*np.shape(cost.total_s), WIDTH))
        kind = "collective" if isinstance(op, Collective) else op.kind.removeprefix("latent_")
        for index, time_s in enumerate(cost, KINDS.index(kind) * len(RESOURCES)):
            parts[..., index] = time_s
        if not isinstance(op, Collective):
            parts[..., -2] = op.flops / self.device.flops_per_s(op.dtype)
            parts[..., -1] = op.bytes_moved / self.device.bytes_per_s
        return parts

    def total(self, ops: Repeated) -> Floats:
        return sum((count * self.one(op) for op, count in ops), np.zeros(WIDTH))


def scales(overheads: Overheads, pace: Pace) -> Floats:
    """What each part is multiplied by in this engine on this device: [..., kind, resource]."""
    by_kind = np.stack([getattr(overheads, kind) for kind in KINDS], axis=-1)
    factors = by_kind[..., None] * np.ones(len(RESOURCES))
    factors[..., RESOURCES.index("launch")] = np.asarray(overheads.launch)[..., None]
    return factors * np.stack(pace, axis=-1)[..., None, :]


def scaled(parts: Floats, factors: Floats) -> Floats:
    """Seconds as [..., kind, resource]."""
    return parts[..., :TIMES].reshape(*parts.shape[:-1], len(KINDS), len(RESOURCES)) * factors


class Steps(NamedTuple):
    """Classes of steps, a row each: all that their time and energy depend on."""

    parts: Floats
    sequences: Floats
    eager_layers: Floats  # layers that the host launches one kernel at a time
    broadcasts: Floats  # 1 where other ranks must be told of the step


class StepTime(NamedTuple):
    gpu_s: Floats  # [..., kind, resource]
    starved_s: Floats  # the GPU waits for the host's launches
    host_s: Floats

    @property
    def total_s(self) -> Floats:
        return self.gpu_s.sum(axis=(-2, -1)) + self.starved_s + self.host_s


def host_s(overheads: Overheads, sequences: Counts, broadcasts: Counts) -> Counts:
    return overheads.step_s + overheads.sequence_s * sequences + overheads.broadcast_s * broadcasts


def step_time(steps: Steps, overheads: Overheads, pace: Pace) -> StepTime:
    """The constants may be arrays, with a value for each class."""
    gpu_s = scaled(steps.parts, scales(overheads, pace))
    launching_s = steps.eager_layers * overheads.layer_launch_s
    starved_s = np.maximum(launching_s - gpu_s.sum(axis=(-2, -1)), 0)
    between_s = host_s(overheads, steps.sequences, steps.broadcasts)
    return StepTime(gpu_s, starved_s, np.asarray(between_s))


def activity_s(steps: Steps, time: StepTime) -> Floats:
    """For each step, the seconds that each term of `Power` after `idle` is drawn."""
    busy_s = time.gpu_s.sum(axis=(-2, -1))
    return np.stack([busy_s, steps.parts[..., -2], steps.parts[..., -1]], axis=-1)


def active_energy(activity: Floats, power: Power) -> Floats:
    """Energy above idle, in seconds at the power limit, which a busy GPU never exceeds."""
    unlimited = (activity * np.stack(power[1:], axis=-1)).sum(axis=-1)
    return np.minimum(unlimited, np.maximum(1 - power.idle, 0) * activity[..., 0])
