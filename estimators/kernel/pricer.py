"""The one path from an operator to its time: operator, work, fitted constants, roofline.

Serving steps, training tasks, operator graphs and single kernels are all priced here. They differ
only in the arguments of `Pricer`, and in how they add the results up.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ...models.base.ops import Collective, FloatOrArray, Floats, Gemm, Op
from ...models.base.sequence_ops import SparseLayer
from ...models.hardware.devices import Device
from ...models.records.calibration import Calibration, KernelConstants
from .constants import Library, kernel_constants, library_key
from .demands import Work
from .learned.features import feature_rows, kernel_family, learned_correction
from .relatives import reference
from .roofline import Cost, datasheet_s, l2_hit_share, roofline_cost, summed_costs
from .work import operator_work


class Kernel(NamedTuple):
    """An operator on one device, with all that its time depends on."""

    op: Op
    device: Device
    work: Work
    constants: KernelConstants
    l2_hits: FloatOrArray  # The share of its data that comes from L2.
    beside: Cost | None = None  # For a whole layer, the seconds of all its other kernels.

    def cost(self, clock: FloatOrArray = 1.0, factors: tuple[float, float] = (1.0, 1.0)) -> Cost:
        """Return its seconds on each resource. `roofline_cost` explains the arguments."""
        on_link = isinstance(self.op, Collective)
        own = roofline_cost(self.work, self.constants, on_link, self.l2_hits, clock, factors)
        return own if self.beside is None else summed_costs([own, self.beside])


@dataclass
class Pricer:
    """Prices operators on one device. Their sizes may be arrays.

    Where a method takes `warm`, it means that the kernel is repeated, so that small data stays in
    L2. A model's weights never do.
    """

    device: Device
    calibration: Calibration
    library: Library | None = None  # Its constants are used. None picks the fastest library's.
    trees: bool = False  # `time_s` applies the learned correction, which knows only GPUs.
    # A caller whose kernels differ from the benchmarked ones replaces either of these steps.
    count_work: Callable[[Op, Device], Work] = operator_work
    find_constants: Callable[[Calibration, str, Device, str], KernelConstants] = kernel_constants
    _found: dict[tuple[str, str], KernelConstants] = field(default_factory=dict)

    def kernel(self, op: Op, warm: bool = False) -> Kernel:
        """Count an operator's work, and find the constants of the kernel that does it."""
        work = self.count_work(op, self.device)
        library = library_key(self.library, op) if self.library else ""
        key = work.kernel, library
        if key not in self._found:  # Borrowing constants from other GPUs is slow.
            self._found[key] = self.find_constants(
                self.calibration, work.kernel, self.device, library
            )
        if isinstance(op, SparseLayer):  # It is priced as in a step of a model.
            fastest = replace(self, library=None)
            beside = summed_costs(fastest.kernel(each).cost() for each in op.others)
            return Kernel(op, self.device, work, self._found[key], 0.0, beside)
        l2_hits = l2_hit_share(op, self.device) if warm else 0.0
        return Kernel(op, self.device, work, self._found[key], l2_hits)

    def roofline_s(self, op: Op, warm: bool = False) -> FloatOrArray:
        """Return an operator's seconds under the calibrated roofline alone."""
        return self.kernel(op, warm).cost().total_s

    def time_s(self, op: Op, warm: bool = False) -> Floats:
        """Return the seconds of each shape, with any correction, and never below the datasheet."""
        times_s = np.atleast_1d(self.roofline_s(op, warm))
        packed = self.calibration.corrections.get(kernel_family(op))
        if self.trees and packed and not self.device.is_cpu:
            times_s = times_s * learned_correction(packed, self.tree_features(op, warm))
        return np.asarray(np.maximum(times_s, datasheet_s(op, self.device, warm)))

    def tree_features(self, op: Op, warm: bool = False) -> Floats:
        """Return what the trees see of an operator, as [shape, feature].

        They see it on the reference GPU of the microarchitecture, so that all of its GPUs get one
        correction and stay in the order of their rooflines. They learned from the library's own
        choice of tile, so only the roofline knows of any other.
        """
        if isinstance(op, Gemm) and op.tile:
            op = replace(op, tile=None)
        pricer = Pricer(reference(self.device), self.calibration, self.library)
        kernel = pricer.kernel(op, warm)
        library = self.library or Library()
        return feature_rows(op, kernel.work, kernel.cost().total_s, pricer.device, library)
