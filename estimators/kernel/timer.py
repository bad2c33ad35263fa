"""The time, interval and power of a single kernel in one library, as a benchmark measures it."""

from functools import partial
from typing import NamedTuple

import numpy as np

from ...models.base.ops import FloatOrArray, Floats, Op
from ...models.hardware.devices import Device
from ...models.records.calibration import Calibration, library_entry
from ..intervals import Spread, measured_spreads, widest
from .constants import Library, is_well_measured, library_key, power_shares
from .doublings import fastest_of_doublings
from .features import kernel_family
from .parts import as_parts, uncapped_power
from .pricer import Pricer
from .roofline import Cost, datasheet_s
from .work import benchmark_work, operator_work


class Timing(NamedTuple):
    """An estimate, the ends of its 90% interval, and the datasheet's floor under all three."""

    time_s: Floats
    low_s: Floats
    high_s: Floats
    least_s: FloatOrArray


class KernelTimer:
    """Answers for single kernels, on any device and in any library."""

    def __init__(self, calibration: Calibration) -> None:
        self._calibration = calibration
        # The factors on `power_w` between which 90% of measurements lie.
        self.power_spread = self._spread("power", "shape")

    def time_s(self, op: Op, device: Device, library: Library, warm: bool = True) -> Floats:
        """Return the seconds of each shape, with the learned correction.

        `warm` says that the kernel is repeated, so that its data may stay in L2.
        """
        pricer = Pricer(device, self._calibration, library, trees=True, count_work=benchmark_work)
        return fastest_of_doublings(
            op, partial(pricer.time_s, warm=warm), partial(datasheet_s, device=device, warm=warm)
        )

    def timing(self, op: Op, device: Device, library: Library, warm: bool) -> Timing:
        """Return `time_s` with its interval."""
        time_s = self.time_s(op, device, library, warm)
        least_s = datasheet_s(op, device, warm)
        low, high = self.spread(op, device, library)
        return Timing(time_s, np.maximum(time_s * low, least_s), time_s * high, least_s)

    def spread(self, op: Op, device: Device, library: Library) -> Spread:
        """Return the spread of a new shape's time, or a new device's if this one lacks rows."""
        entry = library_entry(operator_work(op, device).kernel, library_key(library, op))
        is_measured = is_well_measured(self._calibration, entry, device)
        return self._spread(kernel_family(op), "shape" if is_measured else "device")

    def power_w(self, op: Op, device: Device, times_s: Floats) -> Floats:
        """Return the watts that a GPU draws while it repeats a kernel that takes `times_s`."""
        kernel = Pricer(device, self._calibration).kernel(op)
        cost = kernel.cost()
        parts = as_parts(kernel, Cost(*(part_s * times_s / cost.total_s for part_s in cost)))
        share = uncapped_power(parts, power_shares(self._calibration, device))
        return np.minimum(share, 1) * device.tdp_w

    def _spread(self, family: str, novelty: str) -> Spread:
        return widest(measured_spreads(self._calibration, f"kernel/{family}").get(novelty))
