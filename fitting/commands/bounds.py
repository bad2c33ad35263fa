"""Finds the speed of light of some operators on a GPU, and how near a measured time comes to it.

The speed of light is the least time that the datasheet's peak FLOP/s and bandwidths allow.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...estimators.kernel.constants import Library
from ...estimators.kernel.roofline import datasheet_s, l2_hit_share, min_compute_s
from ...estimators.kernel.tiles.gemm import tilings
from ...estimators.kernel.timer import KernelTimer
from ...models.base.dtypes import value_bytes
from ...models.base.errors import InputError, error_context
from ...models.base.ops import AttentionOp, Collective, Conv, Gemm, Moe, Op, Rowwise, Tile
from ...models.files.csv_tables import Row
from ...models.hardware.devices import Device
from ...models.records.calibration import Calibration
from ...models.records.results import Record, Result, make_record
from ..rows.kernels import read_operator
from ..rows.typed import positive_number

# The columns that name an operator whose row has no `id`.
_NAMED_BY = ("batch", "m", "n", "k", "seq_len", "heads", "image_size", "kernel_size", "bytes")


class ListedOperator(NamedTuple):
    """One row of the list of operators to bound. Sizes and times are those of one call."""

    name: str
    op: Op
    library: Library
    calls: float
    bytes_moved: float
    may_be_warm: bool  # its input may still be in cache from the operator before
    measured_us: float | None
    baseline_us: float | None


@dataclass(frozen=True)
class Score:
    """How a measured time compares. A field is None without the times that it needs."""

    share_of_bound: float | None  # the bound over the measured time
    speedup: float | None  # the baseline's time over the measured one
    sol_score: float | None  # 0.5 at the baseline, and 1 at the speed of light


@dataclass(frozen=True)
class OperatorBound(Score):
    """The bound and the estimate of one call of one operator."""

    name: str
    calls: float
    bound_us: float
    bound_by: str  # compute, memory or link
    estimated_us: float
    gemm_tile: str | None = None  # Only a GEMM on a GPU has these three, which are its `Tiling`.
    split_k: int | None = None
    waves: float | None = None


@dataclass(frozen=True)
class Bound(Score, Result):
    """The bounds and the estimate of a whole list. `docs/profiling.md` explains the fields."""

    gpu: str
    flops: float
    bytes_moved: float  # unfused
    unfused_us: float
    fused_us: float
    bound_by: str
    estimated_us: float
    estimated_us_low: float
    estimated_us_high: float
    power_w: float
    energy_j: float
    geometric_mean_speedup: float | None
    threshold: float
    share_above_threshold: float | None
    operators: list[OperatorBound]
    warnings: list[str]
    record: Record


def read_listed_operator(row: Row) -> ListedOperator:
    """Reads a row of a kernels table, which may also give its calls and two times."""
    with error_context(row.location):
        library, op = read_operator(row)
        sizes = (f"{key}={row.text(key)}" for key in _NAMED_BY if row.text(key))
        return ListedOperator(
            name=row.text("id") or " ".join([row.text("op") or "", *sizes]),
            op=op,
            library=library,
            calls=positive_number(row, "calls") or 1,
            bytes_moved=_scalar(op.bytes_moved),
            # Activations can come warm from the operator before; weights and KV caches cannot.
            may_be_warm=isinstance(op, Rowwise) and not row.number("cold"),
            measured_us=positive_number(row, "measured_time_us"),
            baseline_us=positive_number(row, "baseline_time_us"),
        )


def with_tile(listed: Sequence[ListedOperator], tile: Tile, device: Device) -> list[ListedOperator]:
    """Gives this tile to each GEMM whose row has none."""
    if device.is_cpu or not any(isinstance(each.op, Gemm) for each in listed):
        raise InputError("--gemm-tile applies only to GEMMs on a GPU. Drop it.")
    return [
        each._replace(op=replace(each.op, tile=each.op.tile or tile))
        if isinstance(each.op, Gemm)
        else each
        for each in listed
    ]


def _scalar(value: object) -> float:
    return float(np.asarray(value).item())


def fused_traffic_bytes(listed: Sequence[ListedOperator]) -> float:
    """Returns the bytes that a list must move if each operator feeds the next one on the chip.

    Those are its weights and KV caches, once each, its first input and its last output.
    """

    def stored_bytes(op: Op) -> float:
        if isinstance(op, Conv):
            op = op.as_gemm
        if isinstance(op, Gemm):  # a batched GEMM's operands are both activations
            return _scalar((op.batch == 1) * op.k * op.n) * value_bytes(op.dtype)
        is_decode = isinstance(op, AttentionOp) and op.decode
        return _scalar(op.bytes_moved) if is_decode or isinstance(op, Moe) else 0.0

    def ends_bytes(op: Op) -> tuple[float, float]:
        """Returns the least size of the input and of the output, where the shape tells them."""
        if isinstance(op, Gemm):
            column_bytes = _scalar(op.batch * op.m) * value_bytes(op.dtype)
            return column_bytes * _scalar(op.k), column_bytes * _scalar(op.n)
        size_bytes = (
            _scalar(op.m * op.n) * value_bytes(op.dtype) if isinstance(op, Rowwise) else 0.0
        )
        return size_bytes, size_bytes

    if len(listed) == 1 and listed[0].calls == 1:
        return listed[0].bytes_moved
    edges_bytes = ends_bytes(listed[0].op)[0] + ends_bytes(listed[-1].op)[1]
    return edges_bytes + sum(stored_bytes(each.op) for each in listed)


def _score(bound_us: float, measured_us: float | None, baseline_us: float | None) -> Score:
    """Gives no SOL score where a time is below the bound, since it would mean nothing."""
    if not (measured_us and baseline_us):
        return Score(measured_us and bound_us / measured_us, None, None)
    gap_us = baseline_us - bound_us
    left_us = measured_us - bound_us
    sol_score = gap_us / (gap_us + left_us) if gap_us > 0 <= left_us else None
    return Score(bound_us / measured_us, baseline_us / measured_us, sol_score)


def _too_fast(name: str, bound_us: float, measured_us: float | None) -> list[str]:
    if not measured_us or measured_us >= bound_us:
        return []
    return [
        f"{name} cannot take {measured_us:,.4g} us: the datasheet allows no less than "
        f"{bound_us:,.4g} us. Check that the timer waits for the GPU, that the data is not "
        "cached, and that the work is done in the stated type."
    ]


def _roofs_s(op: Op, bytes_moved: float, device: Device, warm: bool) -> dict[str, float]:
    """Returns the least time that each resource allows."""
    if isinstance(op, Collective):
        return {"link": _scalar(datasheet_s(op, device))}
    cold_share = 1 - _scalar(l2_hit_share(op, device)) if warm else 1
    memory_s = cold_share * bytes_moved / device.bytes_per_s
    return {"compute": _scalar(min_compute_s(op, device)), "memory": memory_s}


def speed_of_light(
    listed: Sequence[ListedOperator],
    outside_bytes: float,
    device: Device,
    calibration: Calibration,
    times_us: tuple[float | None, float | None],
    threshold: float,
) -> Bound:
    """Bounds the operators one by one, and as if they were all fused.

    `outside_bytes` is the memory traffic that remains after fusing. `times_us` are the measured
    time of the whole list, and its baseline's.

    A bound and its estimate assume the same. On a GPU all data is cold. On a CPU activations stay
    in the cache, which is how `profile` times its element-wise kernels.
    """
    timer = KernelTimer(calibration)
    operators = []
    warnings = []
    fused_roofs_us = {
        "compute": 0.0,
        "memory": 1e6 * outside_bytes / device.bytes_per_s,
        "link": 0.0,
    }
    energy_j = 0.0
    ends_us = np.zeros(2)
    for name, op, library, calls, bytes_moved, may_be_warm, measured_us, baseline_us in listed:
        warm = may_be_warm and device.is_cpu
        roofs_s = _roofs_s(op, bytes_moved, device, warm)
        bound_by = max(roofs_s, key=roofs_s.__getitem__)
        bound_us = 1e6 * roofs_s[bound_by]
        # A traced operator may move more bytes than the kernel that stands in for it.
        time_s = np.maximum(timer.time_s(op, device, library, warm), roofs_s[bound_by])
        estimated_us = 1e6 * _scalar(time_s)
        score = vars(_score(bound_us, measured_us, baseline_us))
        for tiling in tilings(op, device) if isinstance(op, Gemm) else ():
            score |= tiling._asdict()
        operators.append(
            OperatorBound(
                **score,
                name=name,
                calls=calls,
                bound_us=bound_us,
                bound_by=bound_by,
                estimated_us=estimated_us,
            )
        )
        warnings += _too_fast(name, bound_us, measured_us)
        energy_j += calls * _scalar(time_s * timer.power_w(op, device, time_s))
        if not isinstance(op, Rowwise):  # vector units do that work while tensor cores run GEMMs
            fused_roofs_us["compute"] += 1e6 * calls * roofs_s.get("compute", 0)
        fused_roofs_us["link"] += 1e6 * calls * roofs_s.get("link", 0)
        ends_us += calls * estimated_us * timer.spread(op, device, library, warm)[:, 0]
    unfused_us = sum(each.calls * each.bound_us for each in operators)
    fused_us = min(max(fused_roofs_us.values()), unfused_us)
    whole_us = sum(each.calls * each.estimated_us for each in operators)
    speedups = [each.speedup for each in operators if each.speedup]
    return Bound(
        **vars(_score(fused_us, *times_us)),
        gpu=device.id,
        flops=sum(each.calls * _scalar(each.op.flops) for each in listed),
        bytes_moved=sum(each.calls * each.bytes_moved for each in listed),
        unfused_us=unfused_us,
        fused_us=fused_us,
        bound_by=max(fused_roofs_us, key=fused_roofs_us.__getitem__),
        estimated_us=whole_us,
        estimated_us_low=max(float(ends_us[0]), unfused_us),
        estimated_us_high=float(ends_us[1]),
        power_w=1e6 * energy_j / whole_us,
        energy_j=energy_j,
        geometric_mean_speedup=statistics.geometric_mean(speedups) if speedups else None,
        threshold=threshold,
        share_above_threshold=statistics.fmean(s > threshold for s in speedups)
        if speedups
        else None,
        operators=sorted(operators, key=lambda each: -each.calls * each.estimated_us),
        warnings=_too_fast("The whole", fused_us, times_us[0]) + warnings,
        record=make_record(calibration),
    )
