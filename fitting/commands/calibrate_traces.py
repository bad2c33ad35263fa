"""Conditions a calibration on the steps of PyTorch traces, and says what that gained.

All the traces of one command are of one site. The steps of each phase give one measurement of each
kind of kernel, however many they are, since they would all miss alike.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...estimators.kernel.parts import FACTOR_KINDS
from ...estimators.memory.job_groups import job_groups
from ...estimators.posterior import posterior_of
from ...estimators.serving import constants as serving
from ...estimators.serving.step_time import FrontEndWork, TimeBreakdown
from ...estimators.training import constants as training
from ...estimators.training.confidence import STEP, step_slopes
from ...estimators.training.tasks import SPENT_ON
from ...models.base.errors import InputError, error_context, flag
from ...models.base.ops import Floats
from ...models.base.settings import build
from ...models.base.units import plural
from ...models.checkpoints.catalogue import load_model
from ...models.hardware.devices import Device, find_device, load_device
from ...models.hardware.edits import Hardware, base_device
from ...models.records.calibration import Calibration
from ...models.records.error_model import OWN_SOURCE, ErrorModel, Groups
from ...models.scenarios.traced_batch import TracedBatch
from ...models.scenarios.training import as_arguments
from ...models.serving.deployment import Deployment
from ...models.serving.resolve import resolve
from ...models.training.cluster import Cluster
from ...models.training.defaults import usual_frameworks
from ...profilers.traces.gpu_trace import GpuTrace
from ..rows.observations import Observation
from ..solvers.conditioning import condition_on_parts
from ..traces.comparisons import WAITS, Comparison
from ..traces.serving import EngineSteps
from ..traces.steps import TracedStep, is_training, traced_steps
from ..traces.training import TrainerSteps, traced_job
from .calibrate_serving import Narrowing, narrowings

_Options = Mapping[str, Any]
_Compared = dict[str, list[list[Comparison]]]  # by phase, those of each step
_BY_SHAPE = (*FACTOR_KINDS, "weight_reads")
_JOB_KEYS = ("framework", "train", "dtype", "zero", "recompute", "context", "batch", "global_batch")


@dataclass(frozen=True)
class TracedPart:
    """One part of the middle step of a phase, as it was traced and as it is estimated."""

    phase: str  # decode; prefill, with any decodes beside it; or training
    kind: str
    steps: int
    measured_ms: float
    before_ms: float
    after_ms: float


class TraceFit(NamedTuple):
    """A calibration that has seen traces."""

    calibration: Calibration
    table: str  # serving or training
    # By phase, the estimate of each step's kernels over their time: before, and if left out.
    ratios: dict[str, tuple[list[float], list[float]]]
    parts: list[TracedPart]
    intervals: list[Narrowing]
    warnings: list[str]


class _Site(NamedTuple):
    """What was traced, in its model of error."""

    table: str
    names: tuple[str, ...]
    groups: Groups
    fitted: Floats  # its constants before any of the user's runs
    compared: _Compared
    narrowings: Callable[[Calibration], list[Narrowing]]  # given the calibration after
    notes: list[str]
    alike: tuple[Groups, ...] = ()  # further sites that are taken to miss as this one does

    def vector(self, model: ErrorModel) -> Floats:
        return self.fitted * np.exp(posterior_of(model, self.names).shift(self.groups))


def calibrate_on_traces(
    start: Calibration, traces: Sequence[GpuTrace], options: _Options
) -> TraceFit:
    """Adjusts `start` to traces of the deployment or the job that the parsed `options` describe."""
    by_print = {_fingerprint(trace): trace for trace in traces}
    fresh = [trace for key, trace in by_print.items() if key not in start.seen_rows]
    warnings = [
        f"{trace.path}: skipped, since the calibration {start.name} has already seen it."
        for key, trace in by_print.items()
        if key in start.seen_rows
    ]
    if not fresh:
        return TraceFit(start, "", {}, [], [], warnings)
    if len(set(map(is_training, fresh))) > 1:
        raise InputError("The traces are of training and of serving. Calibrate one at a time.")
    steps = [step for trace in fresh for step in traced_steps(trace)]
    if not steps:
        raise InputError(f"{fresh[0].path}: holds no step of a model. Profile a whole step.")
    options = {**options, "gpu": _gpu(fresh, options)}
    site = (_of_job if is_training(fresh[0]) else _of_deployment)(start, steps, options)

    before = start.errors.get(site.table, ErrorModel())
    after = _conditioned(site, before, site.compared)
    for groups in site.alike:
        after = _conditioned(site._replace(groups=groups), after, site.compared)
    sources = sorted({*start.sources.get(site.table, []), OWN_SOURCE})
    adjusted = replace(
        start,
        errors=start.errors | {site.table: after},
        sources=start.sources | {site.table: sources},
        seen_rows=sorted({*start.seen_rows, *by_print}),
    )
    first, last = site.vector(before), site.vector(after)
    parts = [
        TracedPart(
            phase,
            each.kind,
            count,
            1e3 * each.measured_s,
            *(1e3 * each.estimate(np.array([first, last]))).tolist(),
        )
        for phase, own in site.compared.items()
        for each, count in _middles(own, first)
    ]
    if not any(part.kind == "host" for part in parts) and site.table == "serving":
        warnings.append(
            "The traces do not show the host. That takes several steps in a row, run as the "
            "deployment runs them, and best recorded without stacks."
        )
    ratios = {
        phase: (_ratios(own, first), _held_out_ratios(site, before, phase))
        for phase, own in site.compared.items()
    }
    return TraceFit(
        adjusted, site.table, ratios, parts, site.narrowings(adjusted), site.notes + warnings
    )


def _fingerprint(trace: GpuTrace) -> str:
    times_us = np.append(trace.duration_us, trace.operators.duration_us)
    return hashlib.sha256(times_us.tobytes()).hexdigest()[:12]


def _gpu(traces: Sequence[GpuTrace], options: _Options) -> str:
    """Return the GPU that made the traces, and refuse another."""
    gpu = options.get("gpu")
    for trace in traces:
        named = find_device(trace.gpu_name) if trace.gpu_name else None
        gpu = gpu or (named and named.id)
        if not gpu:
            raise InputError(
                f"{trace.path}: names no GPU of the catalogue. Add --gpu with a name from "
                "`roofcast gpus`, or with the TOML file that `roofcast profile` writes."
            )
        device = base_device(load_device(gpu))
        if named and named != device and find_device(device.id) == device:
            raise InputError(f"{trace.path}: ran on {named.id}, not {gpu}. Give --gpu {named.id}.")
        if device.is_cpu == bool(trace.names):
            raise InputError(
                f"{trace.path}: has {'work' if trace.names else 'no work'} on a GPU, so it was not "
                f"made on {device.id}. Change --gpu, or profile with the CUDA activity."
            )
    return str(gpu)


def _compare(
    steps: Sequence[TracedStep],
    compare: Callable[[TracedStep], list[Comparison]],
    phase_of: Callable[[TracedStep], str],
    subject: str,
    to_check: str,
) -> tuple[_Compared, list[str]]:
    """Compare each step. A trace's first and last may be cut short, but most must fit."""
    compared: _Compared = defaultdict(list)
    causes: dict[str, list[str]] = defaultdict(list)
    for step in steps:
        with error_context(step.trace.path):
            phase = phase_of(step)
        try:
            if found := compare(step):
                compared[phase].append(found)
        except InputError as cause:
            causes[step.trace.path].append(str(cause))
    notes = []
    for path, count in Counter(step.trace.path for step in steps).items():
        if own := causes[path]:
            usual = Counter(own).most_common(1)[0][0]
            if len(own) == count or len(own) > max(count / 2, 2):
                raise InputError(f"{path}: is not of {subject}: {usual}. Check {to_check}.")
            notes.append(f"{path}: left out {plural(len(own), 'step')} of {count}, since {usual}.")
    if not compared:
        raise InputError(f"{steps[0].trace.path}: has nothing to compare. Add --traced-context.")
    return compared, notes


def _of_deployment(start: Calibration, steps: Sequence[TracedStep], options: _Options) -> _Site:
    trace = steps[0].trace
    ranks = trace.world_size or 1
    notes = []
    if ranks > 1 and not options.keys() & {"tp", "pp"}:
        options = {**options, "tp": ranks}
        notes.append(f"It is one of {ranks} ranks, which are taken to be --tp {ranks}.")
    config = resolve(load_model(options["model"]), build(Deployment, options))
    if trace.world_size and ranks % config.gpus:
        raise InputError(
            f"{trace.path}: is of a run on {plural(ranks, 'GPU')}, and a replica of {config} has "
            f"{config.gpus}. Check --tp and --pp."
        )
    engine = EngineSteps(
        config, start, build(TracedBatch, options), len({s.trace.rank for s in steps})
    )
    by_phase = defaultdict(list)

    def phase_of(step: TracedStep) -> str:
        batch = engine.batch(step)
        by_phase[phase := "prefill" if batch.prompts else "decode"].append(batch)
        return phase

    to_check = "--model, --gpu, --tp, --weight-dtype and any draft"
    compared, left_out = _compare(steps, engine.compare, phase_of, str(config), to_check)

    def narrowed(adjusted: Calibration) -> list[Narrowing]:
        observations = []
        for phase in compared:
            batch = sorted(by_phase[phase], key=lambda each: each.tokens)[len(by_phase[phase]) // 2]
            arrival = FrontEndWork(1, batch.new) if batch.prompts else FrontEndWork()
            breakdown = TimeBreakdown(engine.classes(batch), np.ones(1), arrival)
            figure = "ttft" if batch.prompts else "tpot"
            observations.append(Observation("", trace.path, config, figure, 1, breakdown))
        return list(narrowings(observations, start, adjusted))

    notes = [f"{trace.path}: {note}" for note in dict.fromkeys(notes + engine.notes)]
    groups, fitted = serving.serving_groups(config), serving.fitted_vector(start, config)
    return _Site("serving", serving.NAMES, groups, fitted, compared, narrowed, notes + left_out)


def _of_job(start: Calibration, steps: Sequence[TracedStep], options: _Options) -> _Site:
    path = steps[0].trace.path
    model = load_model(options["model"])
    device: Device = build(Hardware, options).edited(load_device(options["gpu"]))
    with error_context(path):
        job = traced_job(steps, options, device)
        if (ranks := steps[0].trace.world_size) and ranks != job.gpus:
            raise InputError(f"is of {ranks} ranks, and the job has {job.gpus}. Check --gpus.")
        trainer = TrainerSteps(model, job, device, build(Cluster, options), start)
    subject = f"{model.name} on {job.gpus} x {device.id}"
    to_check = "--model, --seq-len, --micro-batch, --method, --dtype, --recompute and --attention"
    compared, left_out = _compare(steps, trainer.compare, lambda _: "training", subject, to_check)
    plan, counts = trainer.plan, trainer.outcome.critical_path
    groups = training.trainer_groups(start, plan.groups, device)

    def narrowed(adjusted: Calibration) -> list[Narrowing]:
        both = (start, adjusted)
        vectors = np.array([training.trainer_constants(c, plan.groups, device) for c in both])
        before_s, after_s = trainer.estimate(counts, *SPENT_ON)(vectors).tolist()
        before, after = (
            training.training_posterior(c).spread(STEP, groups, step_slopes(plan, counts, c))
            for c in both
        )
        factor = after_s / before_s
        return [Narrowing(subject, 1, "this job", "step_s", factor, before[:2], after[:2])]

    notes = list(dict.fromkeys(trainer.notes))
    if assumed := as_arguments({key: getattr(job, key) for key in _JOB_KEYS if key not in options}):
        flags = " ".join(f"{flag(key)} {value}" for key, value in assumed.items())
        notes.append(f"It is taken to have run {flags}. Give any that were otherwise.")
    # `train` answers by default for other frameworks than plain PyTorch, and must gain too.
    alike = tuple(
        training.trainer_groups(start, job_groups(model, replace(job, framework=name)), device)
        for name in usual_frameworks(options)
        if name != job.framework
    )
    notes = [f"{path}: {note}" for note in notes]
    fitted = training.fitted_constants(start, plan.groups, device)
    notes += left_out
    return _Site("training", training.NAMES, groups, fitted, compared, narrowed, notes, alike)


def _middles(steps: Sequence[list[Comparison]], vector: Floats) -> list[tuple[Comparison, int]]:
    """Return, for each kind, the comparison with the median miss, and how many there were.

    Collectives take the lower quartile of their time, as the rank that comes last waits least.
    """
    by_kind = defaultdict(list)
    for each in (each for step in steps for each in step):
        by_kind[each.kind].append(each)
    middles = []
    for kind, own in by_kind.items():
        own.sort(key=lambda each: -each.errors(vector[None])[0])
        middles.append((own[(len(own) - 1) // (4 if kind == "collectives" else 2)], len(own)))
    return middles


def _conditioned(site: _Site, model: ErrorModel, compared: _Compared) -> ErrorModel:
    vector = site.vector(model)
    chosen = [each for own in compared.values() for each, _ in _middles(own, vector)]

    def errors(shifts: Floats) -> Floats:
        return np.array([each.errors(site.fitted * np.exp(shifts)) for each in chosen])

    noise = np.array([each.noise for each in chosen])
    return condition_on_parts(model, site.names, site.groups, errors, noise, _BY_SHAPE)


def _ratios(steps: Sequence[list[Comparison]], vector: Floats) -> list[float]:
    """Return the estimate of each step's kernels over their time."""
    kernels = ([each for each in step if each.kind not in WAITS] for step in steps)
    return [
        math.fsum(each.estimate(vector[None])[0] for each in own) / sum(e.measured_s for e in own)
        for own in kernels
        if own
    ]


def _held_out_ratios(site: _Site, model: ErrorModel, phase: str) -> list[float]:
    """Return `_ratios` of every other step of a phase, under a fit to all the rest."""
    own = site.compared[phase]
    ratios = []
    for half in range(2 if len(own) > 1 else 0):
        fitted = _conditioned(site, model, site.compared | {phase: own[1 - half :: 2]})
        ratios += _ratios(own[half::2], site.vector(fitted))
    return ratios
