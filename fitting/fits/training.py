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
from ..solvers.levels import NORMAL_TAILS, Level, Order, fit_levels
from ..solvers.orders import device_orders

_ROUNDS = 3
_ROW_WEIGHT = 4.0
_FRAMEWORK_TAILS = 4  # degrees of freedom; a few frameworks are far slower than the rest
_FEWEST_ERRORS = 40
_FEWEST_OF_A_SOURCE = 5  # sources weigh alike, so a smaller one would set the ends alone
_STALL = 2.5  # a run that is so many times off met a fault, which no interval is meant to cover
_PARENT_ROWS = 30  # a wider group's interval weighs as so many rows of a narrower one
_NAMES = TrainerConstants._fields


def _spread(factors: float = 0, times: float = 0, **named: float) -> Floats:
    """Says how far the log of each constant usually lies from its parent's.

    `factors` and `times` apply to those not named, except for a GPU's `compute` and `memory`.
    """
    named = {"compute": 0, "memory": 0} | named
    return np.array([named.get(name, times if name.endswith("_s") else factors) for name in _NAMES])


_LOW_BIT_GEMMS = ("low_product", "scaled_product", "fp4_product")
_LEVELS = {
    "all": _spread(
        0.4, 1.0, product=0.1, link=0.2, launch_s=0.2, peer_s=0.2, lag=0.7, low_experts=0.05
    ),
    "framework": _spread(
        0.25,
        1.0,
        product=0.04,
        **dict.fromkeys(_LOW_BIT_GEMMS, 0.1),
        network=0.5,
        launch_s=0.4,
        peer_s=2,
        low_experts=0,
        lag=0.5,  # pauses of the host, such as for garbage collection, differ by framework
    ),
    "vendor": _spread(0.5, 0.3, product=0.2, lag=0),
    "architecture": _spread(
        compute=0.08, memory=0.1, link=0.15, **dict.fromkeys(_LOW_BIT_GEMMS, 0.15)
    ),
    "device": _spread(compute=0.06, memory=0.1, link=0.15, **dict.fromkeys(_LOW_BIT_GEMMS, 0.08)),
    "port": _spread(0.1, 0.3, product=0.02, network=0.3, lag=0),  # one framework on one GPU
}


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


def _devices(runs: Sequence[_Run]) -> dict[Hashable, Device]:
    return {device_key(run.case.device): run.case.device for run in runs}


def _solve(
    start: Calibration,
    runs: Sequence[_Run],
    weights: Floats | float,
    spreads: dict[str, Floats],
    orders: Sequence[Order] = (),
) -> Calibration:
    """Multiplies the factors of `start` by a fitted term for each group at these levels."""
    groups = [trainer_groups(start, run.case.job.framework, run.case.device) for run in runs]
    levels = [
        Level(
            [own[name] for own in groups],
            spread,
            _FRAMEWORK_TAILS if name == "framework" else NORMAL_TAILS,
        )
        for name, spread in spreads.items()
    ]
    fit = fit_levels(_error_function(runs), weights, _constants(runs, start), levels, orders)
    devices = _devices(runs)
    training = dict(start.training)
    for key, logs in fit.terms.items():
        if key in devices:  # an unmeasured GPU starts from its place between the measured ones
            before = training_device_factors(start, devices[key])
        else:
            before = np.array([training.get(str(key), {}).get(name, 1) for name in _NAMES])
        factors = zip(_NAMES, (before * np.exp(logs)).tolist(), strict=True)
        training[str(key)] = {name: factor for name, factor in factors if factor != 1}
    return replace(start, training=training)


def _fit(start: Calibration, runs: Sequence[_Run]) -> Calibration:
    weights = _ROW_WEIGHT * balanced_weights([run.source for run in runs])
    orders = device_orders(_devices(runs), np.flatnonzero(_LEVELS["device"]).tolist())
    return _solve(start, runs, weights, _LEVELS, orders)


def _with_settled_paths(
    runs: list[_Run],
    solve: Callable[[Sequence[_Run]], Calibration],
    progress: Progress = no_progress,
) -> list[_Run]:
    """Solves and finds the critical paths again, for every round but the last."""
    for _ in with_progress(range(_ROUNDS - 1), "Fitting training steps", progress):
        calibration = solve(runs)
        runs = [run._replace(path=run.case.critical_path(calibration)) for run in runs]
    return runs


def fit_training(
    start: Calibration, rows: Sequence[Row], models: ModelLoader, progress: Progress = no_progress
) -> Calibration:
    """Fits the training constants and their intervals afresh, on top of the kernel constants."""
    start = replace(start, training={})
    if not (runs := _read_runs(rows, models, start)):
        return start
    runs = _with_settled_paths(runs, lambda runs: _fit(start, runs), progress)
    return replace(_fit(start, runs), spreads=start.spreads | _intervals(start, runs))


def adjust_training(start: Calibration, rows: Sequence[Row], models: ModelLoader) -> Calibration:
    """Moves these runs' GPUs, and their frameworks on those GPUs, from where they stand."""
    if not (runs := _read_runs(rows, models, start)):
        return start

    def solve(runs: Sequence[_Run]) -> Calibration:
        spreads = {"device": 2 * _LEVELS["device"], "port": _LEVELS["framework"]}
        return _solve(start, runs, _ROW_WEIGHT, spreads)

    return solve(_with_settled_paths(runs, solve))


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
            errors = _error_function(unseen)(_constants(unseen, _fit(start, seen)))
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
