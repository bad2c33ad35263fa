"""A change of GPU or of precision: whether it can be made, and each kernel's type after it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...models.base.dtypes import DTYPES
from ...models.base.errors import InputError
from ...models.base.ops import AttentionOp, Conv, Gemm, Moe, Rowwise
from ...models.base.units import GIB
from ...models.hardware.devices import Device, devices_with_chip
from ...models.records.calibration import Calibration
from ...models.records.kernel_rows import RowOp
from ...profilers.traces.gpu_trace import GpuTrace
from ..posterior import ASSUMED_NOISE


class Move(NamedTuple):
    """What was asked for."""

    source: Device | None = None  # that made the trace, if that is known
    target: Device | None = None  # None stays on the source
    dtype: str | None = None  # None keeps each kernel's
    possible: Sequence[Device] = ()  # if the source is only assumed, it and all that it may be


def checked_gpus(move: Move, traces: Sequence[GpuTrace]) -> tuple[Device, Device]:
    """Return the source and the target, or refuse a change for which the traces say too little."""
    first = traces[0]
    if not any(trace.names for trace in traces):
        raise InputError(
            f"{first.path}: nothing ran on a GPU. A CPU's trace shows neither the kernels that a "
            "GPU would run nor the host's time to launch them, so it cannot be replayed on other "
            "hardware or in another type. Record it on any GPU, with ProfilerActivity.CUDA."
        )
    if not move.source:
        named = f"names its GPU only as {first.gpu_name!r}" if first.gpu_name else "names no GPU"
        likely = " or ".join(each.id for each in devices_with_chip(first.gpu_name or ""))
        raise InputError(
            f"{first.path}: {named}, and its times can be scaled only from a known one. Add --gpu "
            f"with the GPU that made it: {likely or 'see `roofcast gpus`'}."
        )
    gpus = move.source, move.target or move.source
    for device in gpus:
        if device.is_cpu:
            raise InputError(f"{device.id} is a CPU, which runs no GPU's kernels. Name a GPU.")
    return gpus


def memory_warnings(traces: Sequence[GpuTrace], source: Device, target: Device) -> list[str]:
    """Warn if the target cannot hold the traces' peak, or else one operator's arguments."""
    sizes = [trace.peak_allocated_bytes or 0.0 for trace in traces]
    for trace in traces:
        operators = trace.operators
        launching = np.unique(
            operators.signature[trace.operator[(trace.operator >= 0) & trace.is_kernel]]
        )
        sizes += [
            sum(each.bytes for each in operators.signatures[index].inputs) for index in launching
        ]
    if not target.memory_bytes < max(sizes) <= source.total_bytes:
        return []
    return [
        f"The trace holds at least {max(sizes) / GIB:.1f} GiB on a GPU, and {target.id} has "
        f"{target.memory_bytes / GIB:.1f} GiB. As it was traced, the step would not fit there."
    ]


def vendor_warnings(source: Device, target: Device, modelled_share: float) -> list[str]:
    """Warn if the target replaces the kernels, and most of them cannot be judged."""
    if len({source.vendor, target.vendor} - {""}) < 2 or modelled_share > 0.5:
        return []
    return [
        f"{1 - modelled_share:.0%} of the kernels' time has no recorded shapes, so it is taken to "
        f"be as well tuned on {target.id} as on {source.id}. Their libraries are not "
        "the same, so compare with `roofcast estimate` or `roofcast train`."
    ]


def host_speed(source: Device, target: Device) -> float:
    """Return how much faster the target's host is. An unknown traced one is the reference."""
    return target.host_speed / (source.host_speed or 1) if target.host_speed else 1.0


def host_deviation(calibration: Calibration) -> float:
    """Return the deviation of the log of an unknown machine's times on the host."""
    spreads = calibration.errors["serving"].spreads if "serving" in calibration.errors else {}
    levels = (spreads.get(level, {}).get("host", 0.0) for level in ("source", "machine"))
    return math.hypot(*levels) or ASSUMED_NOISE


@dataclass
class Retyping:
    """Finds each operator's type on the target, and notes those that the target lacks."""

    source: Device
    target: Device
    dtype: str | None = None

    def __post_init__(self) -> None:
        self.notes: dict[str, None] = {}  # an ordered set of sentences
        if self.dtype and DTYPES[self.dtype].math and not _has(self.target, self.dtype):
            usable = [each for each in DTYPES if DTYPES[each].math and _has(self.target, each)]
            raise InputError(
                f"--to-dtype {self.dtype}: {self.target.id} cannot multiply in that type. Use one "
                f"of {', '.join(usable)}, or one for weights alone, such as fp8_weights or int4."
            )

    def __call__(self, op: RowOp, keeps_dtype: bool = False) -> RowOp:
        """Return the operator as the target runs it. `keeps_dtype` allows only a forced change."""
        asked = op.dtype if keeps_dtype else self._asked(op)
        dtype = asked if isinstance(op, Rowwise) else self._supported(asked)
        if not isinstance(op, AttentionOp):
            return replace(op, dtype=dtype)
        is_cache_converted = asked != op.dtype and DTYPES[op.kv_dtype].bits >= 16
        return replace(op, dtype=dtype, kv_dtype=dtype if is_cache_converted else op.kv_dtype)

    def _asked(self, op: RowOp) -> str:
        """Quantised types are for weights, which a batched GEMM lacks, and TF32 for products."""
        if not self.dtype:
            gains_tf32 = self.target.cuda_capability and _has(self.target, "tf32")
            is_fp32_conv = isinstance(op, Conv) and op.dtype == "fp32"
            if is_fp32_conv and gains_tf32 and not _has(self.source, "tf32"):
                self._note("has TF32, which PyTorch's convolutions use by default, so they do here")
                return "tf32"
            return op.dtype
        if self.dtype == "tf32" and not isinstance(op, Gemm | Conv | Moe):
            return "fp32"
        has_weights = isinstance(op, Moe) or (isinstance(op, Gemm) and np.all(op.batch == 1))
        return self.dtype if DTYPES[self.dtype].bits >= 16 or has_weights else op.dtype

    def _supported(self, dtype: str) -> str:
        target = self.target
        if _has(target, dtype) or not DTYPES[dtype].math:
            return dtype
        if DTYPES[dtype].bits == 32:
            if not _has(target, "fp32"):
                raise InputError(
                    f"The trace multiplies in {dtype}, and {target.id} states no peak for fp32. "
                    "Add fp32_tflops to its file, or give --to-dtype fp16."
                )
            self._note("has no TF32, so those kernels run in fp32")
            return "fp32"
        if dtype == "bf16":
            self._note("has no bf16, so the job would have to change to fp16, as it does here")
            return "fp16"
        if _has(self.source, dtype):
            self._note(
                f"cannot multiply in {dtype}, so it is taken to store that type and multiply in "
                "16 bits. Check that your engine has such kernels"
            )
        return dtype  # The pricer takes a type without a peak as weight-only.

    def _note(self, predicate: str) -> None:
        self.notes[f"{self.target.id} {predicate}."] = None


def _has(device: Device, dtype: str) -> bool:
    """Tell whether a device has arithmetic of its own for a type. For TF32, fp32's is none."""
    return device.tf32_tflops is not None if dtype == "tf32" else device.computes_in(dtype)
