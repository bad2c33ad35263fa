"""Sets the parts of a traced training step beside their estimates."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from ...estimators.training.constants import NAMES, trainer_constants
from ...estimators.training.step_builder import StepPlanner
from ...estimators.training.tasks import SPENT_ON, amount, spent_s, task_amounts
from ...models.base.errors import InputError
from ...models.base.ops import AttentionOp, Floats
from ...models.hardware.devices import Device
from ...models.llm.architecture import Architecture
from ...models.records.calibration import Calibration, TrainerConstants
from ...models.training import linear
from ...models.training.cluster import Cluster
from ...models.training.defaults import data_ranks, training_job
from ...models.training.job import Training
from ...models.training.passes import ModelUnit, unit_passes
from ...models.training.stages import check_stages, chunk_layers
from ...profilers.traces.gpu_trace import Phase
from ...profilers.traces.kinds import KernelKind
from ...sim.training.placement import data_parallel_groups
from ...sim.training.ranks import simulate_step
from .comparisons import (
    PART_DOUBT,
    Comparison,
    Estimate,
    check_experts,
    check_flops,
    check_times,
    has_exact_flops,
    kernel_comparisons,
    with_doubt,
)
from .steps import PRODUCTS, TracedStep

_KINDS = {"gemm": PRODUCTS, "attention": [KernelKind.ATTENTION]}
_COLUMNS = {"gemm": "products", "attention": "attention", "other": "other_kernels"}  # of SPENT_ON
_NO_OFFLOAD = np.array(NAMES) != "offload"  # Those copies and updates are no kernels.
# These deviations are assumed: of the whole step, and of a wait.
_STEP_NOISE = 0.02
_WAIT_NOISE = 0.2


def traced_job(steps: Sequence[TracedStep], options: Mapping[str, Any], device: Device) -> Training:
    """Return the job of these options. The trace gives the ranks and sizes that they leave out."""
    trace = steps[0].trace
    shapes: list[dict[str, Any]] = [dict(each.shape or ()) for each in trace.operators.signatures]
    sizes = {(s["batch"], s["seq_len"]) for s in shapes if s.get("op") == "attention_prefill"}
    values = dict(options)
    if len(sizes) == 1 and values.get("cp", 1) == 1:
        values = dict(zip(("batch", "context"), sizes.pop(), strict=True)) | values
    if not values.keys() >= {"batch", "context"}:
        raise InputError("does not say what its steps ran. Add --seq-len and --micro-batch.")
    if "gpus" in values or "dp" not in values:
        values["dp"] = data_ranks({"gpus": trace.world_size or 1, **values})
    passes = Counter(step.phases.count(Phase.BACKWARD) for step in steps).most_common(1)[0][0]
    passes = values.get("accumulation_steps", max(passes, 1))
    values.setdefault("global_batch", passes * values["batch"] * values["dp"])
    return training_job(values, device)


class TrainerSteps:
    """Compares traced steps with one job. `notes` gathers what the user should know."""

    def __init__(
        self,
        model: Architecture,
        job: Training,
        device: Device,
        cluster: Cluster,
        calibration: Calibration,
    ) -> None:
        if job.objective == "grpo" or cluster.other_gpus:
            raise InputError("cannot calibrate GRPO, or two kinds of node. Give a table of steps.")
        check_stages(model, job)
        self.notes: list[str] = []
        self._model = model
        self._cut = cache(
            lambda layers: TrainerSteps(
                replace(model, stack=model.stack[:layers]), job, device, cluster, calibration
            )
        )
        planner = StepPlanner(model, calibration)
        (group,) = data_parallel_groups(
            planner, job, cluster, cluster.node_groups(device, job.gpus)
        )
        self.plan = planner.plan(job, group)
        # The peak's floor under the GEMMs would hide how their time depends on the constants.
        self._tasks = self.plan.tasks * (1 - task_amounts(peak=1))
        self._vector = trainer_constants(calibration, self.plan.groups, device)
        self.outcome = simulate_step(self.plan, self.plan.spent_s(calibration).sum(axis=1))

    def estimate(self, counts: Floats, *columns: str) -> Estimate:
        """Return the time on some of `SPENT_ON` of the plan's tasks, each run so many times."""
        used = np.flatnonzero(counts)
        chosen = np.isin(SPENT_ON, columns)

        def time_s(vectors: Floats) -> Floats:
            tasks = np.tile(self._tasks[used], (len(vectors), 1))
            times_s = spent_s(tasks, np.repeat(vectors, len(used), axis=0)) @ chosen
            return np.asarray(times_s.reshape(len(vectors), -1) @ counts[used])

        return time_s

    def compare(self, step: TracedStep) -> list[Comparison]:
        """Return a step's comparisons. If it is not of this job, raise with the cause."""
        job = self.plan.job
        kernels = step.kernels
        stage = min((step.trace.rank or 0) * job.pp // job.gpus, job.pp - 1)
        passes = step.phases.count(Phase.BACKWARD) if job.pp == 1 else job.micro_batches
        if not passes or Phase.FORWARD not in step.phases:
            raise InputError("it lacks a forward or a backward pass")
        check_experts(kernels, bool(self._model.experts))
        attentions, flops = self._work(stage)
        products = kernels.only(PRODUCTS)
        if (traced := len(kernels.layer_starts())) != passes * attentions:
            layers, spare = divmod(traced * self._model.layers, max(passes * attentions, 1))
            if job.pp == 1 and 0 < layers < self._model.layers and not spare:
                cut = self._cut(layers)
                if has_exact_flops(products, passes * cut._work(stage)[1]):
                    return self._by_some_layers(step, cut)
            raise InputError(
                f"it passes through fused attention {traced} times, and the job would do so "
                f"{passes * attentions} times"
            )
        is_confirmed = check_flops(products, passes * flops)

        has_update = Phase.OPTIMIZER in step.phases
        counts = self.outcome.computed[stage] * (passes / job.micro_batches)
        counts[self.plan.stages[stage].update] = has_update
        estimates = {kind: self._kernels(counts, column) for kind, column in _COLUMNS.items()}
        found = kernel_comparisons(kernels, _KINDS, estimates)
        check_times(found, self._vector, is_confirmed)
        peak_s = amount(self.plan.tasks, "peak") @ counts
        if found[0].kind == "gemm" and found[0].measured_s < peak_s:
            self.notes.append(
                "Its GEMMs beat the device's peak, which no estimate will. Check --dtype, and the "
                "peaks in a device file."
            )
        if has_update and passes == job.micro_batches and job.pp == 1 and not job.offloaded:
            return found + self._waits(step)
        self.notes.append(
            "Only its kernels count. Waits for the host and for other ranks need whole steps with "
            "their optimizer, and no pipeline or offload."
        )
        return found

    def _by_some_layers(self, step: TracedStep, cut: "TrainerSteps") -> list[Comparison]:
        """Compare a step with the same job on the model's first layers, which is `cut`."""
        found = [with_doubt(each, PART_DOUBT) for each in cut.compare(step)]
        self.notes += [
            f"A step has only {cut._model.layers} of the model's {self._model.layers} layers. "
            "Their shapes are the model's, so they stand for all.",
            *cut.notes,
        ]
        return found

    def _kernels(self, counts: Floats, column: str) -> Estimate:
        estimate = self.estimate(counts, column)
        return lambda vectors: estimate(vectors * _NO_OFFLOAD)

    def _work(self, stage: int) -> tuple[int, float]:
        """Return a stage's runs of fused attention and its GEMMs' FLOPs, in one micro-batch."""
        model, job = self._model, self.plan.job
        layers = (n for chunk in chunk_layers(model, job)[stage :: job.pp] for n in chunk)
        units = Counter[ModelUnit](model.stack[n] for n in layers)
        units["head"] = stage == job.pp - 1
        attentions, flops = 0, 0.0
        for unit, count in units.items():
            for ops in unit_passes(model, job, unit):
                own = [each for each in ops if isinstance(each, linear.Kernels)]
                fused = sum(isinstance(each.op, AttentionOp) for each in own)
                # Selective recomputation runs attention again right before its backward pass.
                attentions += count * (min(fused, 1) if job.recompute == "selective" else fused)
                products = (each for each in own if each.kind.endswith(("product", "experts")))
                flops += count * sum(each.times * float(each.op.flops) for each in products)
        return attentions, flops

    def _waits(self, step: TracedStep) -> list[Comparison]:
        """Compare the time in which only collectives run, and that in which nothing does.

        The first includes the wait for the slowest rank, as its estimate does. The second includes
        the profiler's work, which is in doubt by as much as it is.
        """
        own_s = step.kernels.own_s()
        busy_s = float(own_s.sum())
        sending_s = float(own_s[step.kernels.of([KernelKind.COLLECTIVE])].sum())
        path = self.outcome.critical_path
        launch = NAMES.index("launch_s")
        launching_s = (
            float(amount(self.plan.tasks, "launches") @ path) * TrainerConstants().launch_s
        )
        inflation = 1 + step.profiler_s / launching_s * (np.arange(len(NAMES)) == launch)
        unprofiled = self.estimate(path, "host")

        def host(vectors: Floats) -> Floats:
            return unprofiled(vectors * inflation)

        idle_s = max(step.wall_s - busy_s, 0)
        doubt_s = math.hypot(_WAIT_NOISE * idle_s, min(step.profiler_s, idle_s))
        if not step.period_s:  # A lone step does not show the wait for the next one's batch.
            unseen_s = amount(self.plan.tasks, "steps") @ path * self._vector[NAMES.index("step_s")]
            doubt_s = math.hypot(doubt_s, unseen_s)
        noise = math.hypot(_STEP_NOISE, doubt_s / step.wall_s)
        found = [Comparison("host", idle_s, host, noise, busy_s)]
        if sending_s and self.plan.job.gpus > 1:
            links = self.estimate(path, "layer_collectives", "stragglers")
            noise = math.hypot(_STEP_NOISE, _WAIT_NOISE * sending_s / busy_s)
            found.append(Comparison("collectives", sending_s, links, noise, busy_s - sending_s))
        return found
