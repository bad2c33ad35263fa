"""The speed of light of some operators on a device, and how near a measured time comes to it."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...estimators.kernel.roofline import l2_hit_share
from ...estimators.kernel.timer import KernelTimer, Library, datasheet_s, min_compute_s
from ...models.base.dtypes import value_bytes
from ...models.base.errors import check_positive, error_context
from ...models.base.ops import AttentionOp, Collective, Conv, Gemm, Moe, Op, Rowwise
from ...models.files.csv_tables import Row
from ...models.hardware.devices import Device
from ...models.records.calibration import Calibration
from ...models.records.results import Record, Result, make_record
from ..rows.kernels import read_operator


class ListedOperator(NamedTuple):
    name: str
    op: Op
    library: Library
    calls: float
    bytes_moved: float
    warm: bool
    measured_us: float | None = None
    baseline_us: float | None = None


@dataclass(frozen=True)
class Score:
    """None without the times that it needs."""

    share_of_bound: float | None
    speedup: float | None
    sol_score: float | None


@dataclass(frozen=True)
class OperatorBound(Score):
    name: str
    calls: float
    bound_us: float  # of one call
    bound_by: str
    estimated_us: float


@dataclass(frozen=True)
class Bound(Score, Result):
    """`docs/profiling.md` explains the fields."""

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
    with error_context(f"{row.table.path}, line {row.line}"):
        library, op = read_operator(row)
        numbers = {
            key: row.number(key) for key in ("calls", "measured_time_us", "baseline_time_us")
        }
        for key, value in numbers.items():
            check_positive(key, value)
        # Activations can come warm from the operator before; weights and caches cannot.
        warm = isinstance(op, Rowwise) and not row.number("cold")
    calls, measured_us, baseline_us = numbers.values()
    sizes = (f"{key}={row.text(key)}" for key in _NAMED_BY if row.text(key))
    name = row.text("id") or " ".join([row.text("op") or "", *sizes])
    return ListedOperator(
        name, op, library, calls or 1, _one(op.bytes_moved), warm, measured_us, baseline_us
    )


_NAMED_BY = ("batch", "m", "n", "k", "seq_len", "heads", "image_size", "kernel_size", "bytes")


def _one(value: object) -> float:
    return float(np.asarray(value).item())


def fused_traffic_bytes(listed: Sequence[ListedOperator]) -> float:
    """What a list must move if each operator feeds the next: its weights and caches, once each,
    its first input and its last output."""

    def stored_bytes(op: Op) -> float:
        if isinstance(op, Conv):
            op = op.as_gemm
        if isinstance(op, Gemm):  # a batched product's factors are both activations
            return _one((op.batch == 1) * op.k * op.n) * value_bytes(op.dtype)
        return (
            _one(op.bytes_moved)
            if isinstance(op, Moe) or (isinstance(op, AttentionOp) and op.decode)
            else 0.0
        )

    def ends_bytes(op: Op) -> tuple[float, float]:
        """The least of its input and its output, of the kinds whose shapes tell them."""
        if isinstance(op, Gemm):
            column_bytes = _one(op.batch * op.m) * value_bytes(op.dtype)
            return column_bytes * _one(op.k), column_bytes * _one(op.n)
        size_bytes = _one(op.m * op.n) * value_bytes(op.dtype) if isinstance(op, Rowwise) else 0.0
        return size_bytes, size_bytes

    if len(listed) == 1 and listed[0].calls == 1:
        return listed[0].bytes_moved
    edges_bytes = ends_bytes(listed[0].op)[0] + ends_bytes(listed[-1].op)[1]
    return edges_bytes + sum(stored_bytes(each.op) for each in listed)


def _score(bound_us: float, measured_us: float | None, baseline_us: float | None) -> Score:
    """The SOL score is 0.5 at the baseline and 1 at the bound. Past the bound it means nothing."""
    if not (measured_us and baseline_us):
        return Score(measured_us and bound_us / measured_us, None, None)
    gap_us, left_us = baseline_us - bound_us, measured_us - bound_us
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
    if isinstance(op, Collective):
        return {"link": _one(datasheet_s(op, device))}
    cold_share = 1 - _one(l2_hit_share(op, device)) if warm else 1
    memory_s = cold_share * bytes_moved / device.bytes_per_s
    return {"compute": _one(min_compute_s(op, device)), "memory": memory_s}


def speed_of_light(
    listed: Sequence[ListedOperator],
    outside_bytes: float,
    device: Device,
    calibration: Calibration,
    times_us: tuple[float | None, float | None],
    threshold: float,
) -> Bound:
    """`times_us` are the whole's, measured and its baseline's.

    A bound and its estimate assume the same. On a GPU all data is cold. On a CPU activations stay
    in the cache, which is how `profile` times its element-wise kernels.
    """
    timer, operators, warnings = KernelTimer(calibration), [], []
    compute_us = links_us = energy_j = 0.0
    ends_us = np.zeros(2)
    for name, op, library, calls, bytes_moved, may_be_warm, measured_us, baseline_us in listed:
        warm = may_be_warm and device.is_cpu
        roofs_s = _roofs_s(op, bytes_moved, device, warm)
        bound_by = max(roofs_s, key=roofs_s.__getitem__)
        bound_us = 1e6 * roofs_s[bound_by]
        # A traced operator may move more bytes than the kernel that stands in for it.
        time_s = np.maximum(timer.time_s(op, device, library, warm), roofs_s[bound_by])
        estimated_us = 1e6 * _one(time_s)
        score = vars(_score(bound_us, measured_us, baseline_us))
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
        energy_j += calls * _one(time_s * timer.power_w(op, device, time_s))
        if not isinstance(op, Rowwise):  # other units do that work, beside the products
            compute_us += 1e6 * calls * roofs_s.get("compute", 0)
        links_us += 1e6 * calls * roofs_s.get("link", 0)
        ends_us += calls * estimated_us * np.array(timer.spread(op, device, library))
    unfused_us = sum(each.calls * each.bound_us for each in operators)
    roofs_us = {
        "compute": compute_us,
        "memory": 1e6 * outside_bytes / device.bytes_per_s,
        "link": links_us,
    }
    fused_us = min(max(roofs_us.values()), unfused_us)
    whole_us = sum(each.calls * each.estimated_us for each in operators)
    speedups = [each.speedup for each in operators if each.speedup]
    return Bound(
        **vars(_score(fused_us, *times_us)),
        gpu=device.id,
        flops=sum(each.calls * _one(each.op.flops) for each in listed),
        bytes_moved=sum(each.calls * each.bytes_moved for each in listed),
        unfused_us=unfused_us,
        fused_us=fused_us,
        bound_by=max(roofs_us, key=roofs_us.__getitem__),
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
