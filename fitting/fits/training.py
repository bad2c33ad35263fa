"""Fits the constants of training frameworks on measured steps.

A step's time is the sum of the tasks on its critical path. Each round simulates every row to find
that path, and then solves for the constants on it.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...estimators.memory.job_groups import job_groups
from ...estimators.training.confidence import STEP
from ...estimators.training.constants import NAMES, fitted_constants, trainer_groups
from ...estimators.training.tasks import spent_s
from ...models.base.errors import InputError, error_context
from ...models.base.ops import Floats
from ...models.base.progress import Progress, no_progress, with_progress
from ...models.files.csv_tables import Row
from ...models.hardware.devices import Device
from ...models.records.calibration import Calibration, TrainerConstants, host_factors
from ...models.records.error_model import OWN_SOURCE, ErrorModel
from ..rows.training import STEP_COLUMNS, CriticalPath, TrainingCase, case_reader
from ..rows.typed import ModelLoader, positive_number
from ..solvers.conditioning import Measurement, condition
from ..solvers.error_model import HeldOut, error_model, prior_model, with_conformal_scales
from ..solvers.folds import authors_of, balanced_weights, held_out_splits
from ..solvers.levels import RowFunction, fit_levels, slopes_at, student
from ..solvers.priors import device_orders, prior_levels

_ROUNDS = 3
_NOISE = 0.05  # the scale of a run's miss, once its site's terms are known
_DEGREES_OF_FREEDOM = 1  # of that miss; stalls give it very heavy tails
# A few sources cannot show that the constants are surer than the fit says, so none is taken to be.
_LEAST_SCALE = 1.0
# The name and the class of each constant, by which `data/priors/training.toml` gives its prior.
_UNCLASSED = ("compute", "memory", "offload")
_CONSTANTS = [
    (name, "times" if name.endswith("_s") else name if name in _UNCLASSED else "factors")
    for name in NAMES
]


class _Run(NamedTuple):
    """One measured step, with its critical path under the latest constants."""

    case: TrainingCase
    row: Row
    measured_s: float
    path: CriticalPath

    @property
    def source(self) -> str:
        return self.row.text("source") or ""


def _read_runs(rows: Sequence[Row], models: ModelLoader, calibration: Calibration) -> list[_Run]:
    read = case_reader(models, calibration)
    runs = []
    for row in rows:
        with error_context(row.location):
            case = read(row)
            step_s, rate = (positive_number(row, f"measured_{name}") for name in STEP_COLUMNS)
            if len(case.plans) > 1 or len(set(case.plans[0].task_nodes)) > 1:
                raise InputError("has two kinds of node, which a fit cannot tell apart. Drop it.")
            if step_s := step_s or (rate and case.tokens_per_gpu / rate):
                runs.append(_Run(case, row, step_s, case.critical_path(calibration)))
    return runs


def _traced_again(runs: Sequence[_Run], calibration: Calibration) -> list[_Run]:
    return [run._replace(path=run.case.critical_path(calibration)) for run in runs]


def _error_function(runs: Sequence[_Run]) -> RowFunction:
    """Maps each run's constants to the log of its predicted time over the measured one."""
    counts = np.concatenate([run.path.counts for run in runs])
    used = np.flatnonzero(counts)
    tasks = np.concatenate([run.path.plan.tasks for run in runs])[used]
    owners = np.repeat(np.arange(len(runs)), [len(run.path.counts) for run in runs])[used]
    measured_s = np.array([run.measured_s for run in runs])

    def errors(values: Floats) -> Floats:
        times_s = counts[used] * spent_s(tasks, values[owners]).sum(axis=1)
        return np.asarray(np.log(np.bincount(owners, times_s) / measured_s))

    return errors


def _constants(runs: Sequence[_Run], calibration: Calibration) -> Floats:
    return np.array(
        [fitted_constants(calibration, r.path.plan.groups, r.case.device) for r in runs]
    )


def _measurements(
    runs: Sequence[_Run], calibration: Calibration, source: str = ""
) -> list[Measurement]:
    """Places each run in the hierarchy, under its own source unless one is given."""
    measurements = []
    for run in runs:
        model, job, device, _ = run.case
        groups = trainer_groups(calibration, job_groups(model, job, source or run.source), device)
        measurements.append(Measurement(run.source, groups, run.row.location, STEP))
    return measurements


def _solve(start: Calibration, runs: Sequence[_Run]) -> Calibration:
    """Fits a factor on each constant for each group. A better GPU never gets slower factors."""
    groups = [each.groups for each in _measurements(runs, start)]
    devices: dict[Hashable, Device] = {
        ("device", own["device"]): run.case.device for own, run in zip(groups, runs, strict=True)
    }
    levels = prior_levels("training", _CONSTANTS, groups)
    errors_of = _error_function(runs)
    hosts = np.array([host_factors(NAMES, run.case.device.host_speed) for run in runs])
    fit = fit_levels(
        lambda constants: errors_of(constants * hosts),
        balanced_weights([own["source"] for own in groups]),
        np.array(TrainerConstants()),
        levels.values(),
        device_orders(devices, np.flatnonzero(levels["device"].spread).tolist()),
        loss=student(_NOISE, _DEGREES_OF_FREEDOM),
    )
    training = {}
    for key, logs in fit.terms.items():
        assert isinstance(key, tuple)
        level, group = key
        if not levels[level].is_local:
            factors = zip(NAMES, np.exp(logs).tolist(), strict=True)
            training[group] = {name: factor for name, factor in factors if factor != 1}
    errors = start.errors | {"training": error_model(fit, levels, NAMES, {STEP: _NOISE})}
    return replace(start, training=training, errors=errors)


def _held_out(fitted: Calibration, runs: Sequence[_Run]) -> HeldOut:
    """Returns the errors and slopes of runs under a fit that did not see them."""
    errors = _error_function(runs)
    values = _constants(runs, fitted)
    slopes = slopes_at(errors, values)
    return HeldOut(fitted.errors["training"], _measurements(runs, fitted), errors(values), slopes)


def fit_training(
    start: Calibration, rows: Sequence[Row], models: ModelLoader, progress: Progress = no_progress
) -> Calibration:
    """Fits the training constants and their error afresh, on top of the kernel constants."""
    start = replace(start, training={})
    if not (runs := _read_runs(rows, models, start)):
        model = prior_model(prior_levels("training", _CONSTANTS, []), NAMES, {STEP: _NOISE})
        return replace(start, errors=start.errors | {"training": model})
    for _ in with_progress(range(_ROUNDS - 1), "Fitting training steps", progress):
        runs = _traced_again(runs, _solve(start, runs))
    folds = [
        _held_out(_solve(start, seen), unseen)
        for seen, unseen in held_out_splits(runs, lambda run: authors_of(run.source))
    ]
    fitted = _solve(start, runs)
    model = with_conformal_scales(fitted.errors["training"], NAMES, folds, _LEAST_SCALE)
    return replace(fitted, errors=fitted.errors | {"training": model})


def adjust_training(
    calibration: Calibration, rows: Sequence[Row], models: ModelLoader
) -> tuple[Calibration, list[tuple[Row, float]]]:
    """Conditions a calibration on a user's runs.

    Also returns the broken rows, which it left out. Each has the ratio of its step's time to what
    its site's other runs imply.
    """
    if not (runs := _read_runs(rows, models, calibration)):
        return calibration, []
    before = calibration.errors.get("training", ErrorModel())
    measurements = _measurements(runs, calibration, OWN_SOURCE)
    fitted = _constants(runs, calibration)

    def conditioned(runs: Sequence[_Run]) -> tuple[Calibration, list[tuple[Row, float]]]:
        errors = _error_function(runs)
        model, broken = condition(
            before, NAMES, measurements, lambda shifts: errors(fitted * np.exp(shifts))
        )
        adjusted = replace(calibration, errors=calibration.errors | {"training": model})
        return adjusted, [(runs[index].row, ratio) for index, ratio in broken.items()]

    return conditioned(_traced_again(runs, conditioned(runs)[0]))
