"""Fits the constants of training frameworks on measured steps.

A step's time is the sum of the tasks on its critical path. Each round simulates every row to find
that path, and then solves for the constants on it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from ...estimators.kernel.constants import device_key, training_device_factors
from ...estimators.training.confidence import NEW_FRAMEWORK, NEW_JOB, job_group
from ...estimators.training.tasks import spent_s, trainer_constants, trainer_groups
from ...models.base.errors import InputError, error_context
from ...models.base.ops import Floats
from ...models.base.progress import Progress, no_progress, with_progress
from ...models.files.csv_tables import Row
from ...models.hardware.devices import Device
from ...models.records.calibration import Calibration, Intervals, TrainerConstants
from ..rows.training import STEP_COLUMNS, CriticalPath, TrainingCase, case_reader
from ..rows.typed import ModelLoader, positive_number
from ..solvers.folds import balanced_weights, conformal_interval, held_out_splits
from ..solvers.levels import fit_levels
from ..solvers.priors import device_orders, prior_levels

_ROUNDS = 3
_ROW_WEIGHT = 4.0
_FEWEST_ERRORS = 40
_FEWEST_OF_A_SOURCE = 5  # sources weigh alike, so a smaller one would set the ends alone
_STALL = 2.5  # a run that is so many times off met a fault, which no interval is meant to cover
_PARENT_ROWS = 30  # a wider group's interval weighs as so many rows of a narrower one
_NAMES = TrainerConstants._fields
# The name and the class of each constant, by which `data/priors/` gives its prior.
_CONSTANTS = [
    (name, "times" if name.endswith("_s") else name if name in ("compute", "memory") else "factors")
    for name in _NAMES
]


class _Run(NamedTuple):
    """One measured step, with its critical path under the latest constants."""

    case: TrainingCase
    source: str
    measured_s: float
    path: CriticalPath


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
                source = row.text("source") or ""
                runs.append(_Run(case, source, step_s, case.critical_path(calibration)))
    return runs


def _error_function(runs: Sequence[_Run]) -> Callable[[Floats], Floats]:
    """Maps each run's constants to the log of its predicted time over the measured one."""
    tasks = np.concatenate([run.path.tasks for run in runs])
    counts = np.concatenate([run.path.counts for run in runs])
    owners = np.repeat(np.arange(len(runs)), [len(run.path.counts) for run in runs])
    measured_s = np.array([run.measured_s for run in runs])

    def errors(values: Floats) -> Floats:
        times_s = counts * spent_s(tasks, values[owners]).sum(axis=1)
        return np.asarray(np.log(np.bincount(owners, times_s) / measured_s))

    return errors


def _constants(runs: Sequence[_Run], calibration: Calibration) -> Floats:
    lookup = cache(lambda framework, device: trainer_constants(calibration, framework, device))
    return np.array([lookup(run.case.job.framework, run.case.device) for run in runs])


def _solve(start: Calibration, runs: Sequence[_Run], adjusting: bool = False) -> Calibration:
    """Multiplies the factors of `start` by a fitted term for each group.

    A new fit balances its sources, and keeps a better GPU from being slower. A user's rows, on
    which a calibration is adjusted, count in full and may break that order.
    """
    groups = [trainer_groups(start, run.case.job.framework, run.case.device) for run in runs]
    devices: dict[Hashable, Device] = {
        ("device", device_key(run.case.device)): run.case.device for run in runs
    }
    levels = prior_levels("training_adjusted" if adjusting else "training", _CONSTANTS, groups)
    weights = np.full(len(runs), _ROW_WEIGHT)
    orders = []
    if not adjusting:
        weights *= balanced_weights([run.source for run in runs])
        orders = device_orders(devices, np.flatnonzero(levels["device"].spread).tolist())
    values = _constants(runs, start)
    fit = fit_levels(_error_function(runs), weights, values, levels.values(), orders)
    training = dict(start.training)
    for group, logs in fit.terms.items():
        assert isinstance(group, tuple)
        key = group[1]
        if group in devices:  # an unmeasured GPU starts from its place between the measured ones
            before = training_device_factors(start, devices[group])
        else:
            before = np.array([training.get(str(key), {}).get(name, 1) for name in _NAMES])
        factors = zip(_NAMES, (before * np.exp(logs)).tolist(), strict=True)
        training[str(key)] = {name: factor for name, factor in factors if factor != 1}
    return replace(start, training=training)


def fit_training(
    start: Calibration, rows: Sequence[Row], models: ModelLoader, progress: Progress = no_progress
) -> Calibration:
    """Fits the training constants and their intervals afresh, on top of the kernel constants."""
    start = replace(start, training={})
    if not (runs := _read_runs(rows, models, start)):
        return start
    for _ in with_progress(range(_ROUNDS - 1), "Fitting training steps", progress):
        runs = _traced_again(runs, _solve(start, runs))
    return replace(_solve(start, runs), spreads=start.spreads | _intervals(start, runs))


def adjust_training(start: Calibration, rows: Sequence[Row], models: ModelLoader) -> Calibration:
    """Moves these runs' GPUs, and their frameworks on those GPUs, from where they stand."""
    if not (runs := _read_runs(rows, models, start)):
        return start
    for _ in range(_ROUNDS - 1):
        runs = _traced_again(runs, _solve(start, runs, adjusting=True))
    return _solve(start, runs, adjusting=True)


def _traced_again(runs: Sequence[_Run], calibration: Calibration) -> list[_Run]:
    return [run._replace(path=run.case.critical_path(calibration)) for run in runs]


def _intervals(start: Calibration, runs: Sequence[_Run]) -> dict[str, Intervals]:
    """Measures the errors of step times with whole models, and whole frameworks, left out."""
    groupings: dict[str, Callable[[_Run], Hashable]] = {
        NEW_JOB: lambda run: run.case.model.shape,
        NEW_FRAMEWORK: lambda run: run.case.job.framework,
    }
    misses = defaultdict(list)
    source_rows = Counter(run.source for run in runs)
    for novelty, group in groupings.items():
        for seen, unseen in held_out_splits(runs, group):
            errors = _error_function(unseen)(_constants(unseen, _solve(start, seen)))
            for run, error in zip(unseen, errors.tolist(), strict=True):
                if abs(error) > math.log(_STALL) or source_rows[run.source] < _FEWEST_OF_A_SOURCE:
                    continue
                for name in (novelty, job_group(run.case.model, run.case.job, novelty)):
                    misses[name].append((run.source, -error))
    ends = {}
    for name, own in misses.items():  # a wider group comes before those inside it
        if name in groupings and len(own) >= _FEWEST_ERRORS:
            ends[name] = conformal_interval(own, alike_from=1)
        elif (wider := name.rpartition("/")[0]) in ends:
            share = len(own) / (len(own) + _PARENT_ROWS)
            ends[name] = share * conformal_interval(own) + (1 - share) * ends[wider]
    return {name: {"step": tuple(np.exp(logs))} for name, logs in ends.items()}
