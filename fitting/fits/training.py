"""Training frameworks' constants, from measured steps; and `predict training`.

A step's time is the sum of the tasks on its longest path. Each round simulates every row to find
that path, and then solves for the constants on it.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from ...estimators.kernel.constants import device_key, training_device_factors
from ...estimators.training.confidence import NEW_FRAMEWORK, NEW_JOB, TrainingConfidence, job_group
from ...estimators.training.step_builder import StepPlanner
from ...estimators.training.step_plan import DataParallelGroup, StepPlan
from ...estimators.training.tasks import spent_s, trainer_constants, trainer_groups
from ...models.base.errors import InputError, check_positive, error_context
from ...models.base.ops import Floats
from ...models.base.progress import Progress, no_progress, with_progress
from ...models.base.settings import build
from ...models.files.csv_tables import Row
from ...models.hardware.devices import Device, load_device
from ...models.llm.architecture import Architecture
from ...models.records.calibration import Calibration, TrainerConstants
from ...models.scenarios.options import parse_options
from ...models.training.cluster import Cluster
from ...models.training.job import Training
from ...sim.training.placement import data_parallel_groups
from ...sim.training.ranks import simulate_step
from ..rows.serving import ModelLoader, read_design
from ..rows.training import read_job
from ..solvers.folds import assign_folds, balanced_weights, conformal_interval
from ..solvers.levels import NORMAL_TAILS, Level, Order, fit_levels
from ..solvers.orders import device_orders

COLUMNS = ("step_s", "tokens_per_s_per_gpu")
_ROUNDS = 3
_ROW_WEIGHT = 4.0
_FEWEST_ERRORS = 40
_FEWEST_OF_A_SOURCE = 5  # sources weigh alike, so a smaller one would set the ends alone
_STALL = 2.5  # a run that is so much slower met a fault, which no interval is meant to cover
_PARENT_ROWS = 30  # a wider group's ends weigh as so many rows of a narrower one
_START = np.array(TrainerConstants())


def _spread(rest: float = 0, times: float = 0, **named: float) -> Floats:
    """How far the log of each constant usually lies from its parent's."""
    own = {"compute": 0, "memory": 0} | named
    return np.array(
        [own.get(n, times if n.endswith("_s") else rest) for n in TrainerConstants._fields]
    )


_LOW = ("low_product", "scaled_product", "fp4_product")
_LEVELS = {
    "all": _spread(
        0.4, 1.0, product=0.1, link=0.2, launch_s=0.2, peer_s=0.2, lag=0.7, low_experts=0.05
    ),
    "framework": _spread(
        0.25,
        1.0,
        product=0.04,
        **dict.fromkeys(_LOW, 0.1),
        network=0.5,
        launch_s=0.4,
        peer_s=2,
        low_experts=0,
        lag=0.5,  # pauses of the host, such as for garbage collection, differ by framework
    ),
    "vendor": _spread(0.5, 0.3, product=0.2, lag=0),
    "architecture": _spread(compute=0.08, memory=0.1, link=0.15, **dict.fromkeys(_LOW, 0.15)),
    "device": _spread(compute=0.06, memory=0.1, link=0.15, **dict.fromkeys(_LOW, 0.08)),
    "port": _spread(0.1, 0.3, product=0.02, network=0.3, lag=0),
}


class TrainingCase(NamedTuple):
    model: Architecture
    job: Training
    device: Device
    plans: list[StepPlan]  # of each role

    @property
    def tokens(self) -> int:
        job = self.job
        return (job.global_batch or job.batch * job.dp * job.passes) * job.context

    def slowest(self, calibration: Calibration) -> tuple[float, Floats, Floats]:
        """The step's time, and the tasks on its longest path with their counts."""
        found = []
        for plan in self.plans:
            times_s = spent_s(plan.tasks, plan.constants(calibration, self.job.framework))
            outcome = simulate_step(plan, times_s.sum(axis=1))
            used = np.flatnonzero(outcome.critical_path)
            found.append((float(outcome.step_s), plan.tasks[used], outcome.critical_path[used]))
        return max(found, key=lambda each: each[0])


def case_reader(models: ModelLoader, calibration: Calibration) -> Callable[[Row], TrainingCase]:
    planners = cache(lambda model: StepPlanner(model, calibration))

    def read(row: Row) -> TrainingCase:
        (model, job), device = read_job(row, models), load_device(row.text("gpu") or "")
        if job.passes % job.pp:
            job = replace(job, virtual_stages=1)
        options = read_design(row, Cluster)
        if gbps := row.number("network_gbps_per_gpu"):
            options.setdefault("network_gb_s", gbps / 8)
        cluster, planner = build(Cluster, parse_options(options)), planners(model)
        own: list[DataParallelGroup] = data_parallel_groups(
            planner, job, cluster, cluster.node_groups(device, job.gpus)
        )
        return TrainingCase(model, job, device, [planner.plan(job, role) for role in own])

    return read


def answer_training(case: TrainingCase, calibration: Calibration) -> dict[str, float]:
    step_s = case.slowest(calibration)[0]
    low, high = TrainingConfidence(case.model, case.job, case.device, calibration).spread
    times_s = np.array([step_s, step_s * low, step_s * high])
    figures = (times_s, case.tokens / case.job.gpus / times_s[[0, 2, 1]])
    return {
        column + end: float(f"{value:.6g}")
        for column, values in zip(COLUMNS, figures, strict=True)
        for end, value in zip(("", "_low", "_high"), values, strict=True)
    }


class _Measured(NamedTuple):
    case: TrainingCase
    source: str
    step_s: float
    tasks: Floats = _START[:0]  # on the longest path
    counts: Floats = _START[:0]


def _read(rows: Sequence[Row], models: ModelLoader, calibration: Calibration) -> list[_Measured]:
    read, found = case_reader(models, calibration), []
    for row in rows:
        with error_context(f"{row.table.path}, line {row.line}"):
            case, (step_s, rate) = read(row), (row.number(f"measured_{c}") for c in COLUMNS)
            for column, value in zip(COLUMNS, (step_s, rate), strict=True):
                check_positive(f"measured_{column}", value)
            if len(case.plans) > 1 or len(case.plans[0].node_groups) > 1:
                raise InputError("has two kinds of node, which a fit cannot tell apart. Drop it.")
            if step_s := step_s or (rate and case.tokens / case.job.gpus / rate):
                found.append(_Measured(case, row.text("source") or "", step_s))
    return found


def _traced(runs: Sequence[_Measured], calibration: Calibration) -> list[_Measured]:
    paths = [run.case.slowest(calibration) for run in runs]
    return [r._replace(tasks=p[1], counts=p[2]) for r, p in zip(runs, paths, strict=True)]


def _errors(runs: Sequence[_Measured]) -> Callable[[Floats], Floats]:
    """From each run's constants to the log of its prediction over its measurement."""
    tasks, counts = (np.concatenate(own) for own in zip(*(r[3:] for r in runs), strict=True))
    owners = np.repeat(np.arange(len(runs)), [len(run.counts) for run in runs])
    measured_s = np.array([run.step_s for run in runs])

    def errors(values: Floats) -> Floats:
        times_s = counts * spent_s(tasks, values[owners]).sum(axis=1)
        return np.asarray(np.log(np.bincount(owners, times_s) / measured_s))

    return errors


def _values(runs: Sequence[_Measured], calibration: Calibration) -> Floats:
    own = cache(lambda framework, device: trainer_constants(calibration, framework, device))
    return np.array([own(run.case.job.framework, run.case.device) for run in runs])


def _devices(runs: Sequence[_Measured]) -> dict[Hashable, Device]:
    return {device_key(run.case.device): run.case.device for run in runs}


def _solve(
    start: Calibration,
    runs: Sequence[_Measured],
    weights: Floats,
    spreads: dict[str, Floats],
    orders: Sequence[Order] = (),
) -> Calibration:
    groups = [trainer_groups(start, run.case.job.framework, run.case.device) for run in runs]
    levels = [
        Level([own[name] for own in groups], spread, 4 if name == "framework" else NORMAL_TAILS)
        for name, spread in spreads.items()
    ]
    errors, values, training = _errors(runs), _values(runs, start), dict(start.training)
    ones = np.ones(len(_START))
    terms = fit_levels(lambda own: errors(values * own), weights, ones, levels, orders)
    devices = _devices(runs)
    for key, logs in terms.items():
        before = training.get(str(key), {})
        if key in devices:  # one that was unmeasured goes on from its place in the order
            paces = zip(
                TrainerConstants._fields,
                training_device_factors(start, devices[key]).tolist(),
                strict=True,
            )
            before = {name: factor for name, factor in paces if factor != 1}
        factors = zip(TrainerConstants._fields, np.exp(logs).tolist(), strict=True)
        training[str(key)] = before | {n: before.get(n, 1) * f for n, f in factors if f != 1}
    return replace(start, training=training)


def _fit(start: Calibration, runs: Sequence[_Measured]) -> Calibration:
    weights = _ROW_WEIGHT * balanced_weights([run.source for run in runs])
    orders = device_orders(_devices(runs), np.flatnonzero(_LEVELS["device"]).tolist())
    return _solve(start, runs, weights, _LEVELS, orders)


def fit_training(
    start: Calibration, rows: Sequence[Row], models: ModelLoader, progress: Progress = no_progress
) -> Calibration:
    """The kernel constants stay as they are."""
    calibration = start = replace(start, training={})
    if not (runs := _read(rows, models, start)):
        return start
    for _ in with_progress(range(_ROUNDS), "Fitting training steps", progress):
        calibration = _fit(start, runs := _traced(runs, calibration))
    return replace(calibration, spreads=start.spreads | _spreads(start, runs))


def adjust_training(start: Calibration, rows: Sequence[Row], models: ModelLoader) -> Calibration:
    """Moves these runs' devices, and their frameworks on them, from where they stand."""
    calibration, runs = start, _read(rows, models, start)
    spreads = {"device": 2 * _LEVELS["device"], "port": _LEVELS["framework"]}
    for _ in range(_ROUNDS * bool(runs)):
        runs = _traced(runs, calibration)
        calibration = _solve(start, runs, np.full(len(runs), _ROW_WEIGHT), spreads)
    return calibration


def _spreads(
    start: Calibration, runs: Sequence[_Measured]
) -> dict[str, dict[str, tuple[float, float]]]:
    groupings: dict[str, Callable[[_Measured], Hashable]] = {
        NEW_JOB: lambda run: run.case.model.shape,
        NEW_FRAMEWORK: lambda run: run.case.job.framework,
    }
    misses: dict[str, list[tuple[str, float]]] = {}
    sizes = Counter(run.source for run in runs)
    for novelty, group in groupings.items():
        keys = list(map(group, runs))
        for fold in assign_folds(keys):
            seen = [run for run, key in zip(runs, keys, strict=True) if key not in fold]
            unseen = [run for run, key in zip(runs, keys, strict=True) if key in fold]
            if not seen:
                continue
            errors = _errors(unseen)(_values(unseen, _fit(start, seen)))
            for run, error in zip(unseen, errors.tolist(), strict=True):
                if abs(error) > math.log(_STALL) or sizes[run.source] < _FEWEST_OF_A_SOURCE:
                    continue
                for name in (novelty, job_group(run.case.model, run.case.job, novelty)):
                    misses.setdefault(name, []).append((run.source, -error))
    ends = {}
    for name, own in misses.items():  # a wider group comes before those inside it
        if name in groupings and len(own) >= _FEWEST_ERRORS:
            ends[name] = conformal_interval(own, alike_from=1)
        elif (wider := name.rpartition("/")[0]) in ends:
            share = len(own) / (len(own) + _PARENT_ROWS)
            ends[name] = share * conformal_interval(own) + (1 - share) * ends[wider]
    return {name: {"step": (math.exp(low), math.exp(high))} for name, (low, high) in ends.items()}
