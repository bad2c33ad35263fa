"""The factor on a measured kernel's time, from its estimates on two GPUs, and its error."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...models.base.ops import AttentionOp, Collective, Conv, Floats, Moe, Op, Rowwise
from ...models.hardware.devices import Device
from ...models.hardware.edits import base_device
from ...models.records.calibration import Calibration, KernelConstants, library_entry
from ...models.records.error_model import Groups
from ...models.records.kernel_rows import RowOp, row_operator
from ..graphs.kernels import queued_constants
from ..kernel.constants import Library, device_key, kernel_constants, library_key
from ..kernel.learned.features import kernel_family
from ..kernel.relatives import microarchitecture
from ..kernel.roofline import datasheet_s
from ..kernel.timer import KernelTimer
from ..kernel.work import operator_work
from ..posterior import END_CHANCE, quantile
from .factors import Factors
from .move import Retyping

_ENGINES = Library("vllm"), Library("trtllm")  # The traced one counts, if it has the kernel.
_TORCH = Library("torch")
# The trees of these families were fitted to times that include the host's launch call.
_UNCORRECTED = ("rowwise", "conv")
# These three are logs of a measured time over its estimate.
_QUIRK = 0.25  # Misses up to about this size are mostly quirks of one microarchitecture's kernel.
_SHARED_DEVIATION = 0.1  # of what else a workload may lose on only one of two GPUs
_MOST_RECOVERED = math.log(2)  # The interval allows for so much of a large miss to stay behind.
_QUIRK_SHARE = 0.75  # of a very small miss, which stays behind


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
        rows = np.maximum(np.round(self.sizes[0] * work), 1)
        return self._replace(sizes=np.vstack([rows, self.sizes[1:]]))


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
        self,
        source: Device,
        target: Device,
        calibration: Calibration,
        dtype: str | None = None,
        engine: str = "vllm",
    ) -> None:
        self.retyped = Retyping(source, target, dtype)
        self.source = source
        self.target = target
        self._calibration = calibration
        self._engines = sorted(_ENGINES, key=lambda each: each.name != engine)
        self._is_same_sm = len({microarchitecture(gpu) or gpu.id for gpu in (source, target)}) == 1
        trees = {k: v for k, v in calibration.corrections.items() if k not in _UNCORRECTED}
        self._timer = KernelTimer(replace(calibration, corrections=trees), _traced_constants)

    def by_rows(
        self, rows: Rows, resized: Rows, keeps_dtype: bool = False, measured_s: Floats | None = None
    ) -> Scaled:
        """Return `by_shape` for rows that become `resized`, in the type that the target runs."""
        return self.by_shape(rows.operator, self.retyped(resized.operator, keeps_dtype), measured_s)

    def by_shape(self, op: Op, moved: Op | None = None, measured_s: Floats | None = None) -> Scaled:
        """Return the ratio of each shape's two estimates. `moved` is the operator if it changes.

        `measured_s` has each shape's time on the source, if all of that is the operator's own.
        """
        before = self._question(op, self.source)
        after = self._question(moved or op, self.target)
        source_s, target_s = self._timer.time_s(*before), self._timer.time_s(*after)
        factor = target_s / source_s
        # GPUs with the same SM run the same kernel, so what is unknown about it cancels.
        is_same_kernel = self._is_same_sm and _kernel(*before[:2]) == _kernel(*after[:2])
        of_source = self._deviations(*before, source_s, is_same_kernel)[::-1]
        if measured_s is not None and not self._is_same_sm:
            misses = np.log(np.maximum(measured_s, 1e-12) / source_s)
            quirks = _quirks(misses, self._timer.sensitivity(*before).groups)
            factor = factor * np.exp(-quirks)
            of_source = _once_measured(of_source, misses - quirks)
        deviations = np.hypot(self._deviations(*after, target_s, is_same_kernel), of_source)
        if base_device(self.source) == base_device(self.target):  # Only the change can be off.
            deviations = deviations * np.minimum(np.abs(np.log(factor)), 1)
        return Scaled(source_s, Factors(factor, *deviations))

    def _question(self, op: Op, device: Device) -> tuple[Op, Device, Library, bool]:
        """Return what to ask the timer. Weights are cold, and a light kernel's input is warm."""
        if isinstance(op, Collective):
            return op, device, Library("nccl") if op.nccl else self._engines[0], False
        if isinstance(op, AttentionOp) and op.dtype == "fp8" and not device.computes_in("fp8"):
            op = replace(op, dtype="bf16")
        if isinstance(op, Moe) and op.dtype == "fp8" and self._engines[0].name == "vllm":
            # A trace seldom shows how experts are scaled. Most checkpoints do it by blocks, and on
            # Hopper the measured kernel for any other is several times slower.
            op = replace(op, dtype="fp8_block")
        is_profiled = device_key(device) in self._measured(op, device, _TORCH)
        if is_profiled or op.dtype == "fp32" or isinstance(op, Rowwise | Conv):
            return op, device, _TORCH, isinstance(op, Rowwise)
        if op.dtype == "fp16" and device.flops_per_s("fp16") == device.flops_per_s("bf16"):
            op = replace(op, dtype="bf16")  # Only that was measured.
        measured = (engine for engine in self._engines if self._measured(op, device, engine))
        return op, device, next(measured, self._engines[0]), False

    def _measured(self, op: Op, device: Device, library: Library) -> Collection[str]:
        """Return the GPUs that have constants for a library's kernel."""
        entry = library_entry(_kernel(op, device), library_key(library, op))
        return self._calibration.kernels.get(entry, {})

    def _deviations(
        self,
        op: Op,
        device: Device,
        library: Library,
        warm: bool,
        time_s: Floats,
        is_same_kernel: bool,
    ) -> Floats:
        """Return the deviation of the log of each shape's estimate `time_s`, as [side, shape].

        Its interval ends at the datasheet's time, which no kernel beats.
        """
        figure, groups, slopes = self._timer.sensitivity(op, device, library, warm)
        if is_same_kernel:
            figure, groups = kernel_family(op), {**groups, "architecture": None}
        posterior = self._timer.posterior
        variance = posterior.variance(groups, slopes)
        below, above = (posterior.deviation(figure, variance, up) for up in (False, True))
        room = np.log(time_s / np.maximum(datasheet_s(op, device, warm), 1e-12))
        return np.array(np.broadcast_arrays(np.minimum(below, room / quantile(END_CHANCE)), above))


def _quirks(misses: Floats, groups: Groups) -> Floats:
    """Return the part of each miss that does not follow a kernel to another microarchitecture.

    A large miss is real inefficiency. On a measured microarchitecture, so is what all the shapes
    share, which comes from the workload's clocks and caches. On any other, that is as likely to be
    the estimate's own error.
    """
    own = misses if groups["architecture"] else misses - np.median(misses)
    return np.asarray(_QUIRK_SHARE * own * np.exp(-((own / _QUIRK) ** 2) / 2))


def _once_measured(deviations: Floats, kept_misses: Floats) -> Floats:
    """Narrow what the source adds to a factor's deviations, once its misses are known.

    The doubt that is left is whether they carry over, so it lies towards the target's estimate.
    """
    towards = np.clip([kept_misses, -kept_misses], 0, _MOST_RECOVERED) / quantile(END_CHANCE)
    return np.asarray(np.hypot(np.minimum(deviations, _SHARED_DEVIATION), towards))


def _kernel(op: Op, device: Device) -> str:
    return operator_work(op, device).kernel
