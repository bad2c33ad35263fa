"""Fits the memory that a count of a training job's tensors misses, on measured peaks."""

import copy
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...estimators.memory.overhead import LEVELS, MemoryOverhead, error_scale, overhead_features
from ...models.base.errors import error_context
from ...models.base.ops import Floats
from ...models.base.units import GIB
from ...models.files.csv_tables import Row
from ...models.records.calibration import (
    MEMORY_OVERHEAD_TERMS,
    POOLED,
    Calibration,
    Intervals,
    OverheadWeights,
)
from ...models.training.job import GENERIC
from ..rows.training import PEAK_COLUMNS, MemoryCase, read_memory_case
from ..rows.typed import ModelLoader, positive_number
from ..solvers.folds import balanced_weights, conformal_interval, held_out_splits
from ..solvers.levels import Level, fit_levels, soft_l1

_TERMS = [(level, name) for level, names in MEMORY_OVERHEAD_TERMS.items() for name in names]
_LOSS = soft_l1(0.015)  # on the relative error of a peak
# How far each shared weight usually lies from its start: a share of a counted size, or some GiB.
_SPREADS = np.array([0.12 if name in ("once", "distributed") else 0.024 for _, name in _TERMS])
_FRAMEWORK_WIDENING = 1.5  # a framework's own weights move this much more freely
_ADJUSTING_WIDENING = 8  # a user's few rows describe the very jobs that they will ask about
_ITERATIONS = 50  # so sharp a loss converges slowly
_FEWEST_ROWS = 20


class _Peak(NamedTuple):
    """One measured peak: allocated, reserved, or on the device."""

    case: MemoryCase
    source: str
    level: str
    measured_bytes: float
    sizes: dict[str, float]  # the bytes that each weight multiplies

    def estimate_bytes(self, weights: dict[str, OverheadWeights]) -> float:
        """Estimates this peak with these weights."""
        overhead = MemoryOverhead(Calibration(unseen=weights), self.case.job.framework)
        return overhead.middle(self.case.logged, self.sizes)[self.level]


def _read_peaks(rows: Sequence[Row], models: ModelLoader) -> list[_Peak]:
    peaks = []
    for row in rows:
        with error_context(row.location):
            case = read_memory_case(row, models)
            sizes = overhead_features(case.logged, case.job.gpus > 1)
            for level, column in PEAK_COLUMNS.items():
                if gib := positive_number(row, f"measured_{column}"):
                    peaks.append(_Peak(case, row.text("source") or "", level, gib * GIB, sizes))
    return peaks


def fit_memory(calibration: Calibration, rows: Sequence[Row], models: ModelLoader) -> Calibration:
    """Fits the weights afresh, with intervals for a new model and for a new framework."""
    if len(peaks := _read_peaks(rows, models)) < _FEWEST_ROWS:
        return calibration
    spreads = {
        "memory/model": _intervals(peaks, lambda peak: peak.case.model.shape),
        "memory/framework": _intervals(peaks, lambda peak: peak.case.job.framework),
    }
    return replace(calibration, unseen=_fit(peaks, {}), spreads=calibration.spreads | spreads)


def adjust_memory(
    calibration: Calibration, rows: Sequence[Row], models: ModelLoader
) -> Calibration:
    """Moves the weights from where they stand towards a user's rows."""
    peaks = _read_peaks(rows, models)
    return replace(calibration, unseen=_fit(peaks, calibration.unseen, _ADJUSTING_WIDENING))


def _fit(
    peaks: Sequence[_Peak], start: dict[str, OverheadWeights], widening: float = 1
) -> dict[str, OverheadWeights]:
    """Fits allocated memory first, so that the allocator's slack cannot pass for tensors."""
    groups = {POOLED, *start, *(peak.case.job.framework for peak in peaks)} - {GENERIC}
    pooled = start.get(POOLED, MEMORY_OVERHEAD_TERMS)
    weights = {group: copy.deepcopy(start.get(group, pooled)) for group in groups}
    for levels in (LEVELS[:1], LEVELS[1:]):
        if measured := [peak for peak in peaks if peak.level in levels]:
            moves = _moves(measured, levels, weights, widening)
            for group in groups:
                total = sum(moves.get(key, 0) for key in {POOLED, group})
                for (level, name), move in zip(_TERMS, np.ravel(total).tolist(), strict=True):
                    weights[group][level][name] += move
    return weights


def _moves(
    peaks: Sequence[_Peak],
    levels: Sequence[str],
    start: dict[str, OverheadWeights],
    widening: float,
) -> dict[Hashable, Floats]:
    """Returns how the weights of `levels` should move, for all frameworks and for each."""
    measured_bytes = np.array([peak.measured_bytes for peak in peaks])
    start_bytes = np.array([peak.estimate_bytes(start) for peak in peaks])
    # Each level includes those before it, so their weights act on its peaks too.
    sizes = np.array(
        [
            [
                peak.sizes[name] * (level in levels[: levels.index(peak.level) + 1])
                for level, name in _TERMS
            ]
            for peak in peaks
        ]
    )
    frameworks = [peak.case.job.framework for peak in peaks]
    hierarchy = [
        Level([POOLED] * len(peaks), widening * _SPREADS),
        Level(
            [None if name == GENERIC else name for name in frameworks],
            widening * _FRAMEWORK_WIDENING * _SPREADS,
        ),
    ]
    return fit_levels(
        lambda moves: (start_bytes + (sizes * moves).sum(axis=1)) / measured_bytes - 1,
        balanced_weights([(peak.source, peak.level) for peak in peaks]),
        np.zeros(len(_TERMS)),
        hierarchy,
        loss=_LOSS,
        signed=True,
        iterations=_ITERATIONS,
    ).terms


def _intervals(peaks: Sequence[_Peak], group: Callable[[_Peak], Hashable]) -> Intervals:
    """Measures errors with whole groups left out, as 1 plus a share of `error_scale`."""
    errors = defaultdict(list)
    for seen, unseen in held_out_splits(peaks, group):
        weights = _fit(seen, {})
        for peak in unseen:
            estimate_bytes = peak.estimate_bytes(weights)
            miss_bytes = peak.measured_bytes - min(estimate_bytes, peak.case.device.memory_bytes)
            if miss_bytes < -peak.case.doubtful_bytes / 2:  # the interval allows for that case
                miss_bytes += peak.case.doubtful_bytes
            scale_bytes = error_scale(estimate_bytes, peak.sizes["exact"])
            errors[peak.level].append((peak.source, 1 + miss_bytes / scale_bytes))
    ends = {
        level: conformal_interval(own) for level, own in errors.items() if len(own) >= _FEWEST_ROWS
    }
    return {level: (max(low, 0.01), high) for level, (low, high) in ends.items()}
