"""Rows of a memory table: their analytic sizes, the fit of what those miss, and `predict`."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...estimators.memory.overhead import (
    DOES_NOT_FIT,
    LEVELS,
    TIGHT,
    MemoryOverhead,
    error_scale,
    overhead_features,
    verdict,
)
from ...estimators.training.memory import BytesByPart, StageMemory
from ...models.base.errors import check_positive, error_context
from ...models.base.units import GIB
from ...models.files.csv_tables import Row
from ...models.hardware.devices import Device, load_device
from ...models.llm.architecture import Architecture
from ...models.records.calibration import MEMORY_OVERHEAD_TERMS, POOLED, Calibration
from ...models.training.job import GENERIC, Training
from ...models.training.stages import distinct_stages
from ..rows.serving import ModelLoader
from ..rows.training import read_job
from ..solvers.folds import assign_folds, balanced_weights, conformal_interval

COLUMNS = {level: f"peak_{level}_gib" for level in LEVELS}
_FRAMEWORK_FREEDOM = 1.5
_SHRINKAGE = 30.0
_ADJUSTING_SHRINKAGE = 0.5  # a user's few rows describe the very jobs that they will ask about
_FEWEST_ROWS = 20

Weights = dict[str, dict[str, dict[str, float]]]


class MemoryCase(NamedTuple):
    model: Architecture
    device: Device
    job: Training
    logged: BytesByPart  # of the first stage, which is the rank that trainers log
    fullest: BytesByPart
    doubtful_bytes: float


def read_memory_case(row: Row, models: ModelLoader) -> MemoryCase:
    model, job = read_job(row, models)
    stages = [StageMemory(model, job, stage) for stage in distinct_stages(model, job)]
    peaks = [stage.at_peak(job.batch, job.context) for stage in stages]
    fullest = max(peaks, key=lambda parts: sum(parts.values()))
    device = load_device(row.text("gpu") or "")
    return MemoryCase(model, device, job, peaks[0], fullest, stages[0].doubtful_bytes(peaks[0]))


def answer_memory(case: MemoryCase, calibration: Calibration) -> dict[str, float]:
    unseen, distributed = MemoryOverhead(calibration, case.job.framework), case.job.gpus > 1
    usage = unseen.usage(case.logged, distributed, case.doubtful_bytes)
    fullest = unseen.usage(case.fullest, distributed, case.doubtful_bytes)
    capacity_bytes = case.device.memory_bytes
    said = verdict(fullest.low_bytes, fullest.high["device"], capacity_bytes)
    answer = {}
    for level, column in COLUMNS.items():
        for end, sizes in (("", usage.middle), ("_low", usage.low), ("_high", usage.high)):
            # A run that fits stays under the GPU's size, since its allocator then keeps less.
            most_bytes = math.inf if said == DOES_NOT_FIT else capacity_bytes
            answer[column + end] = float(f"{min(sizes[level], most_bytes) / GIB:.6g}")
    return answer | {"oom": {DOES_NOT_FIT: 1, TIGHT: 0.5}.get(said, 0)}


class _Peak(NamedTuple):
    case: MemoryCase
    source: str
    level: str
    measured_bytes: float

    @property
    def sizes(self) -> dict[str, float]:
        return overhead_features(self.case.logged, self.case.job.gpus > 1)


def _read_peaks(rows: Sequence[Row], models: ModelLoader) -> list[_Peak]:
    peaks = []
    for row in rows:
        with error_context(f"{row.table.path}, line {row.line}"):
            case = read_memory_case(row, models)
            for level, column in COLUMNS.items():
                gib = row.number(f"measured_{column}")
                check_positive(f"measured_{column}", gib)
                if gib:
                    peaks.append(_Peak(case, row.text("source") or "", level, gib * GIB))
    return peaks


def adjust_memory(
    calibration: Calibration, rows: Sequence[Row], models: ModelLoader
) -> Calibration:
    return replace(
        calibration,
        unseen=_fit(_read_peaks(rows, models), calibration.unseen, _ADJUSTING_SHRINKAGE),
    )


def fit_memory(calibration: Calibration, rows: Sequence[Row], models: ModelLoader) -> Calibration:
    if len(peaks := _read_peaks(rows, models)) < _FEWEST_ROWS:
        return calibration
    groupings: dict[str, Callable[[_Peak], Hashable]] = {
        "model": lambda peak: peak.case.model.shape,
        "framework": lambda peak: peak.case.job.framework,
    }
    spreads = {f"memory/{name}": _spreads(peaks, group) for name, group in groupings.items()}
    return replace(calibration, unseen=_fit(peaks, {}), spreads=calibration.spreads | spreads)


def _fit(peaks: Sequence[_Peak], start: Weights, shrinkage: float = _SHRINKAGE) -> Weights:
    """Allocated memory first, so that the allocator's slack cannot pass for tensors."""
    groups = {POOLED, *start, *(peak.case.job.framework for peak in peaks)} - {GENERIC}
    pooled = start.get(POOLED, MEMORY_OVERHEAD_TERMS)
    weights = {group: copy.deepcopy(start.get(group, pooled)) for group in groups}
    for levels in (LEVELS[:1], LEVELS[1:]):
        if own := [peak for peak in peaks if peak.level in levels]:
            for (group, level, name), move in _regress(
                own, levels, Calibration(unseen=weights), shrinkage
            ):
                for moved in groups if group == POOLED else [group]:
                    weights[moved][level][name] += move
    return weights


def _regress(
    peaks: Sequence[_Peak], levels: Sequence[str], start: Calibration, shrinkage: float
) -> Iterator[tuple[list[str], float]]:
    """A robust ridge regression on relative errors. Yields each term's group, level and name."""
    from sklearn.feature_extraction import DictVectorizer
    from sklearn.linear_model import HuberRegressor

    features, gaps = [], []
    for peak in peaks:
        sizes, framework = peak.sizes, peak.case.job.framework
        features.append(
            {
                f"{group} {level} {name}": _freedom(group, name) * sizes[name] / peak.measured_bytes
                for group in {POOLED, framework} - {GENERIC}
                for level in levels[: levels.index(peak.level) + 1]
                for name in MEMORY_OVERHEAD_TERMS[level]
            }
        )
        middle = MemoryOverhead(start, framework).middle(peak.case.logged, sizes)[peak.level]
        gaps.append(1 - middle / peak.measured_bytes)
    vectorizer = DictVectorizer(sparse=False)
    regression = HuberRegressor(epsilon=1.1, alpha=shrinkage, fit_intercept=False, max_iter=5000)
    weights = balanced_weights([(peak.source, peak.level) for peak in peaks])
    regression.fit(vectorizer.fit_transform(features), gaps, weights)
    for feature, coefficient in zip(vectorizer.feature_names_, regression.coef_, strict=True):
        group, _, name = key = feature.split()
        yield key, _freedom(group, name) * float(coefficient)


def _freedom(group: str, name: str) -> float:
    """A framework's own term moves more freely than the shared one, and GiB more than shares."""
    return (1 if group == POOLED else _FRAMEWORK_FREEDOM) * (
        5 if name in ("once", "distributed") else 1
    )


def _spreads(
    peaks: Sequence[_Peak], group: Callable[[_Peak], Hashable]
) -> dict[str, tuple[float, float]]:
    """Errors with whole groups left out, as shares of `error_scale`."""
    keys = list(map(group, peaks))
    errors: dict[str, list[tuple[str, float]]] = defaultdict(list)
    for fold in assign_folds(keys):
        if not (seen := [peak for peak, key in zip(peaks, keys, strict=True) if key not in fold]):
            continue
        fitted = Calibration(unseen=_fit(seen, {}))
        for peak in (peak for peak, key in zip(peaks, keys, strict=True) if key in fold):
            sizes = peak.sizes
            middle = MemoryOverhead(fitted, peak.case.job.framework).middle(
                peak.case.logged, sizes
            )[peak.level]
            miss_bytes = peak.measured_bytes - min(middle, peak.case.device.memory_bytes)
            if miss_bytes < -peak.case.doubtful_bytes / 2:  # the interval allows for that case
                miss_bytes += peak.case.doubtful_bytes
            errors[peak.level].append(
                (peak.source, 1 + miss_bytes / error_scale(middle, sizes["exact"]))
            )
    ends = {
        level: conformal_interval(own) for level, own in errors.items() if len(own) >= _FEWEST_ROWS
    }
    return {level: (max(float(low), 0.01), float(high)) for level, (low, high) in ends.items()}
