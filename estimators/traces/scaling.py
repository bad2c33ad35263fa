"""The factor on a measured kernel's time, from its estimates on two GPUs, and its error."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...models.base.ops import AttentionOp, Collective, Conv, Floats, Op, Rowwise
from ...models.hardware.devices import Device
from ...models.hardware.edits import base_device
from ...models.records.calibration import Calibration, KernelConstants, library_entry
from ...models.records.kernel_rows import RowOp, row_operator
from ..graphs.kernels import queued_constants
from ..kernel.constants import Library, device_key, kernel_constants, library_key
from ..kernel.learned.features import kernel_family
from ..kernel.relatives import microarchitecture
from ..kernel.timer import KernelTimer
from ..kernel.work import operator_work
from .factors import Factors
from .move import Retyping

_NEWEST = "999"  # A trace does not give its libraries' versions, so the newest measured stand in.
_ENGINES = Library("vllm", _NEWEST), Library("trtllm", _NEWEST)  # The first with a kernel counts.
_TORCH = Library("torch")
# The trees of these families were fitted to times that include the host's launch call.
_UNCORRECTED = ("rowwise", "conv")


class Rows(NamedTuple):
    """Rows of a kernels table that differ only in their sizes."""

    op: str
    dtype: str
    kv_dtype: str
    sizes: Floats  # as [column, row], for the operator's `SHAPE_COLUMNS`

    @property
    def operator(self) -> RowOp:
        """The operator, with an array for each size."""
        return row_operator(self.op, self.dtype, self.kv_dtype, *self.sizes)

    def with_work(self, work: float) -> "Rows":
        """Return the rows with their batch multiplied."""
        return self._replace(sizes=np.vstack([np.ceil(self.sizes[0] * work), self.sizes[1:]]))


class Scaled(NamedTuple):
    """Some shapes of an operator, before and after a move."""

    source_s: Floats  # each one's estimate before
    factors: Factors

    def at(self, places: NDArray[np.integer]) -> "Scaled":
        """Return the shapes at these places."""
        return Scaled(self.source_s[places], self.factors.at(places))


def _traced_constants(
    calibration: Calibration, name: str, device: Device, library: str
) -> KernelConstants:
    """A trace times kernels alone, but the benchmarks in fp32 also timed each launch call."""
    find = queued_constants if name.endswith("/fp32") else kernel_constants
    return find(calibration, name, device, library)


class Scaler:
    """Moves kernels from one GPU to another, which may be the same."""

    def __init__(
        self, source: Device, target: Device, calibration: Calibration, dtype: str | None = None
    ) -> None:
        self.retyped = Retyping(source, target, dtype)
        self.source = source
        self.target = target
        self._calibration = calibration
        trees = {k: v for k, v in calibration.corrections.items() if k not in _UNCORRECTED}
        self._timer = KernelTimer(replace(calibration, corrections=trees), _traced_constants)

    def by_rows(self, rows: Rows, resized: Rows, keeps_dtype: bool = False) -> Scaled:
        """Return `by_shape` for rows that become `resized`, in the type that the target runs."""
        return self.by_shape(rows.operator, self.retyped(resized.operator, keeps_dtype))

    def by_shape(self, op: Op, moved: Op | None = None) -> Scaled:
        """Return the ratio of each shape's two estimates. `moved` is the operator if it changes."""
        before = self._question(op, self.source)
        after = self._question(moved or op, self.target)
        source_s = self._timer.time_s(*before)
        factor = self._timer.time_s(*after) / source_s
        # GPUs with the same SM run the same kernel, so what is unknown about it cancels.
        kinds = {microarchitecture(gpu) or gpu.id for gpu in (self.source, self.target)}
        is_same_kernel = len(kinds) == 1 and len({_kernel(*before[:2]), _kernel(*after[:2])}) == 1
        deviations = np.hypot(
            self._deviations(*after, is_same_kernel),
            self._deviations(*before, is_same_kernel)[::-1],
        )
        if base_device(self.source) == base_device(self.target):  # Only the change can be off.
            deviations = deviations * np.minimum(np.abs(np.log(factor)), 1)
        return Scaled(source_s, Factors(factor, *deviations))

    def _question(self, op: Op, device: Device) -> tuple[Op, Device, Library, bool]:
        """Return what to ask the timer. Weights are cold, and a light kernel's input is warm."""
        if isinstance(op, Collective):
            return op, device, Library("nccl", _NEWEST) if op.nccl else _ENGINES[0], False
        if isinstance(op, AttentionOp) and op.dtype == "fp8" and not device.computes_in("fp8"):
            op = replace(op, dtype="bf16")
        is_profiled = device_key(device) in self._measured(op, device, _TORCH)
        if is_profiled or op.dtype == "fp32" or isinstance(op, Rowwise | Conv):
            return op, device, _TORCH, isinstance(op, Rowwise)
        if op.dtype == "fp16" and device.flops_per_s("fp16") == device.flops_per_s("bf16"):
            op = replace(op, dtype="bf16")  # Only that was measured.
        measured = (engine for engine in _ENGINES if self._measured(op, device, engine))
        return op, device, next(measured, _ENGINES[0]), False

    def _measured(self, op: Op, device: Device, library: Library) -> Collection[str]:
        """Return the GPUs that have constants for a library's kernel."""
        entry = library_entry(_kernel(op, device), library_key(library, op))
        return self._calibration.kernels.get(entry, {})

    def _deviations(
        self, op: Op, device: Device, library: Library, warm: bool, is_same_kernel: bool
    ) -> Floats:
        """Return the deviation of the log of each shape's estimate, as [side, shape]."""
        figure, groups, slopes = self._timer.sensitivity(op, device, library, warm)
        if is_same_kernel:
            figure, groups = kernel_family(op), {**groups, "architecture": None}
        posterior = self._timer.posterior
        variance = posterior.variance(groups, slopes)
        return np.array([posterior.deviation(figure, variance, up) for up in (False, True)])


def _kernel(op: Op, device: Device) -> str:
    return operator_work(op, device).kernel
