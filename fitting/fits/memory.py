"""Fits the memory that a count of a training job's tensors misses, on measured peaks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...estimators.memory.job_groups import job_groups
from ...estimators.memory.overhead import (
    LEVELS,
    NAMES,
    TERMS,
    fitted_weights,
    term_bytes,
)
from ...models.base.errors import error_context
from ...models.base.ops import Floats
from ...models.base.units import GIB
from ...models.files.csv_tables import Row
from ...models.records.calibration import (
    MEMORY_OVERHEAD_TERMS,
    POOLED,
    Calibration,
    OverheadWeights,
)
from ...models.records.error_model import OWN_SOURCE, ErrorModel
from ..rows.training import PEAK_COLUMNS, MemoryCase, read_memory_case
from ..rows.typed import ModelLoader, positive_number
from ..solvers.conditioning import Measurement, condition
from ..solvers.error_model import HeldOut, error_model, prior_model, with_conformal_scales
from ..solvers.folds import authors_of, balanced_weights, held_out_splits
from ..solvers.levels import RowFunction, fit_levels, slopes_at, student
from ..solvers.priors import prior_levels

_MISS_SCALE = 0.02  # of a peak's relative miss, once its site's terms are known
# The noise between a site's runs, where too few sites have enough runs to measure it.
_NOISE = {"allocated": 0.03, "reserved": 0.08, "device": 0.06}
_LEAST_SCALE = 1.2  # so few sources measure each level that their folds may only widen its interval
# The name and the class of each weight, by which `data/priors/memory.toml` gives its prior.
_CLASSES = dict.fromkeys(("once", "distributed", "communicators"), "fixed") | dict.fromkeys(
    ("hidden_states", "exchanged"), "blocks"
)
_WEIGHTS = [
    (name, _CLASSES.get(size, "shares")) for name, (_, size) in zip(NAMES, TERMS, strict=True)
]
_FEWEST_ROWS = 20
_FULL_SHARE = 0.9  # of a GPU, above which the allocator may have given blocks back
_LEAST_SHARE = 0.1  # of the counted bytes, which no weights may bring a peak below


class _Peak(NamedTuple):
    """One measured peak: allocated, reserved, or on the device."""

    case: MemoryCase
    row: Row
    place: Measurement  # its figure is its level
    measured_bytes: float
    sizes: Floats  # the bytes that each weight multiplies


def _read_peaks(rows: Sequence[Row], models: ModelLoader, as_source: str = "") -> list[_Peak]:
    """Places each peak in the hierarchy, under its row's source unless one is given."""
    peaks = []
    for row in rows:
        with error_context(row.location):
            case = read_memory_case(row, models)
            source = as_source or row.text("source") or ""
            groups = job_groups(case.model, case.job, source)
            by_level = term_bytes(case.stages[0].features)
            for level, sizes in zip(LEVELS, by_level, strict=True):
                if gib := positive_number(row, f"measured_{PEAK_COLUMNS[level]}"):
                    place = Measurement(source, groups, row.location, level)
                    peaks.append(_Peak(case, row, place, gib * GIB, sizes))
    return peaks


def _error_function(peaks: Sequence[_Peak], is_capped: bool = True) -> RowFunction:
    """Maps each peak's weights to the log of its estimate over its measurement.

    A run that nearly fills its GPU would have reserved more on a larger one, so its estimate is
    capped at the GPU's size.
    """
    counted_bytes = np.array([sum(peak.case.stages[0].parts.values()) for peak in peaks])
    measured_bytes = np.array([peak.measured_bytes for peak in peaks])
    sizes = np.array([peak.sizes for peak in peaks])
    capacities = np.array([peak.case.device.memory_bytes for peak in peaks])
    is_full = is_capped & (measured_bytes > _FULL_SHARE * capacities)
    ceilings = np.where(is_full, np.maximum(capacities, measured_bytes), np.inf)

    def errors(weights: Floats) -> Floats:
        estimates = counted_bytes + (sizes * weights).sum(axis=1)
        estimates = estimates.clip(_LEAST_SHARE * counted_bytes, ceilings)
        return np.asarray(np.log(estimates / measured_bytes))

    return errors


def _weights(peaks: Sequence[_Peak], calibration: Calibration) -> Floats:
    return np.array([fitted_weights(calibration, peak.place.groups) for peak in peaks])


def _solve(calibration: Calibration, peaks: Sequence[_Peak]) -> Calibration:
    """Fits the weights that all frameworks share, and those of each."""
    groups = [peak.place.groups for peak in peaks]
    levels = prior_levels("memory", _WEIGHTS, groups)
    start = fitted_weights(Calibration(), groups[0])
    fit = fit_levels(
        _error_function(peaks),
        balanced_weights([(peak.place.source, peak.place.figure) for peak in peaks]),
        start,
        levels.values(),
        loss=student(_MISS_SCALE),
        signed=True,
    )
    unseen: dict[str, OverheadWeights] = {}
    for name in {own["framework"] or POOLED for own in groups} | {POOLED}:
        weights = start + fit.terms["all", POOLED] + fit.terms.get(("framework", name), 0)
        found = dict(zip(TERMS, weights.tolist(), strict=True))
        unseen[name] = {
            level: {size: found[level, size] for size in sizes}
            for level, sizes in MEMORY_OVERHEAD_TERMS.items()
        }
    model = error_model(fit, levels, NAMES, _NOISE)
    return replace(calibration, unseen=unseen, errors=calibration.errors | {"memory": model})


def _held_out(fitted: Calibration, peaks: Sequence[_Peak]) -> HeldOut:
    """Returns the errors and slopes of peaks under a fit that did not see them."""
    errors = _error_function(peaks, is_capped=False)
    weights = _weights(peaks, fitted)
    misses = []
    for peak, error in zip(peaks, errors(weights), strict=True):
        estimate_bytes = min(peak.measured_bytes * np.exp(error), peak.case.device.memory_bytes)
        # An interval allows for doubtful bytes by itself, so the nearer case counts.
        doubtful_bytes = peak.case.stages[0].doubtful_bytes
        if estimate_bytes - peak.measured_bytes > doubtful_bytes / 2:
            estimate_bytes -= doubtful_bytes
        misses.append(estimate_bytes / peak.measured_bytes)
    slopes = slopes_at(errors, weights, signed=True)
    return HeldOut(fitted.errors["memory"], [peak.place for peak in peaks], np.log(misses), slopes)


def fit_memory(calibration: Calibration, rows: Sequence[Row], models: ModelLoader) -> Calibration:
    """Fits the weights and their error afresh."""
    if len(peaks := _read_peaks(rows, models)) < _FEWEST_ROWS:
        model = prior_model(prior_levels("memory", _WEIGHTS, []), NAMES, _NOISE)
        return replace(calibration, errors=calibration.errors | {"memory": model})
    folds = [
        _held_out(_solve(calibration, seen), unseen)
        for seen, unseen in held_out_splits(peaks, lambda peak: authors_of(peak.place.source))
    ]
    fitted = _solve(calibration, peaks)
    model = with_conformal_scales(fitted.errors["memory"], NAMES, folds, _LEAST_SCALE)
    return replace(fitted, errors=fitted.errors | {"memory": model})


def adjust_memory(
    calibration: Calibration, rows: Sequence[Row], models: ModelLoader
) -> tuple[Calibration, list[tuple[Row, float]]]:
    """Conditions a calibration on a user's peaks.

    Also returns the broken rows, which it left out. Each has the ratio of its peak to what its
    site's other runs imply.
    """
    if not (peaks := _read_peaks(rows, models, OWN_SOURCE)):
        return calibration, []
    errors = _error_function(peaks)
    fitted = _weights(peaks, calibration)
    model, broken = condition(
        calibration.errors.get("memory", ErrorModel()),
        NAMES,
        [peak.place for peak in peaks],
        lambda shifts: errors(fitted + shifts),
    )
    adjusted = replace(calibration, errors=calibration.errors | {"memory": model})
    return adjusted, [(peaks[index].row, ratio) for index, ratio in broken.items()]
