"""The time, interval and power of a single kernel in one library, as a benchmark measures it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ...models.base.ops import FloatOrArray, Floats, Op
from ...models.hardware.devices import Device
from ...models.records.calibration import Calibration, KernelConstants, library_entry
from ...models.records.error_model import Groups
from ..posterior import END_CHANCE, posterior_of, quantile
from .constants import Library, kernel_constants, kernel_groups, library_key, power_shares
from .learned.doublings import fastest_of_doublings
from .learned.features import kernel_family
from .parts import as_parts
from .power import uncapped_power
from .pricer import Pricer
from .roofline import Cost, datasheet_s
from .work import benchmark_work

RESOURCES = tuple(name.removesuffix("_s") for name in Cost._fields)
POWER = "power"  # the figure of a kernel's power, in its model of error


class Timing(NamedTuple):
    """An estimate, the ends of its 90% interval, and the datasheet's floor under all three."""

    time_s: Floats
    low_s: Floats
    high_s: Floats
    least_s: FloatOrArray


class Sensitivity(NamedTuple):
    """Where an operator's times lie in the model of error."""

    figure: str  # its family, which is named apart on a microarchitecture that nobody measured
    groups: Groups
    slopes: Floats  # [shape, resource]: the share of its time that it waits for each


class KernelTimer:
    """Answers for single kernels, on any device and in any library."""

    def __init__(
        self,
        calibration: Calibration,
        find_constants: Callable[
            [Calibration, str, Device, str], KernelConstants
        ] = kernel_constants,
    ) -> None:
        self._calibration = calibration
        self._pricer = partial(
            Pricer,
            calibration=calibration,
            count_work=benchmark_work,
            find_constants=find_constants,
        )
        self.posterior = posterior_of(calibration.errors.get("kernels"), RESOURCES)
        # The factors on `power_w` between which 90% of measurements lie.
        self.power_spread = self.posterior.spread(POWER, {}, np.zeros(len(RESOURCES)))

    def time_s(self, op: Op, device: Device, library: Library, warm: bool = True) -> Floats:
        """Return the seconds of each shape, with the learned correction.

        `warm` says that the kernel is repeated, so that its data may stay in L2.
        """
        pricer = self._pricer(device, library=library, trees=True)
        return fastest_of_doublings(
            op, partial(pricer.time_s, warm=warm), partial(datasheet_s, device=device, warm=warm)
        )

    def timing(self, op: Op, device: Device, library: Library, warm: bool) -> Timing:
        """Return `time_s` with its interval."""
        time_s = self.time_s(op, device, library, warm)
        least_s = datasheet_s(op, device, warm)
        low, high = self.spread(op, device, library, warm)
        return Timing(time_s, np.maximum(time_s * low, least_s), time_s * high, least_s)

    def sensitivity(self, op: Op, device: Device, library: Library, warm: bool) -> Sensitivity:
        """Return what the error of each shape's time depends on."""
        kernel = self._pricer(device, library=library).kernel(op, warm)
        entry = library_entry(kernel.work.kernel, library_key(library, op))
        groups = kernel_groups(self._calibration, entry, device)
        figure = kernel_family(op) + (", borrowed" if groups["architecture"] else "")
        costs_s = np.column_stack(np.broadcast_arrays(*kernel.cost()))
        return Sensitivity(figure, groups, costs_s / costs_s.sum(axis=1, keepdims=True))

    def spread(self, op: Op, device: Device, library: Library, warm: bool) -> Floats:
        """Return the factors on `time_s` that give its 90% interval, as [end, shape]."""
        figure, groups, slopes = self.sensitivity(op, device, library, warm)
        variance = self.posterior.variance(groups, slopes)
        deviations = np.array(
            [self.posterior.deviation(figure, variance, up) for up in (False, True)]
        )
        return np.asarray(np.exp(quantile(END_CHANCE) * deviations * [[-1], [1]]))

    def power_w(self, op: Op, device: Device, times_s: Floats) -> Floats:
        """Return the watts that a GPU draws while it repeats a kernel that takes `times_s`."""
        kernel = Pricer(device, self._calibration).kernel(op)
        cost = kernel.cost()
        parts = as_parts(kernel, Cost(*(part_s * times_s / cost.total_s for part_s in cost)))
        share = uncapped_power(parts, power_shares(self._calibration, device), device)
        return np.minimum(share, 1) * device.tdp_w
