"""A training job on a cluster: how its kinds of node share the work, and its simulated step."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...estimators.training.step_builder import StepPlanner
from ...estimators.training.step_plan import DataParallelGroup, StepPlan
from ...estimators.training.tasks import SPENT_ON, amount, spent_s, trainer_constants
from ...models.base.errors import InputError
from ...models.base.ops import Floats
from ...models.training.cluster import Cluster, NodeGroup
from ...models.training.job import Training
from ...models.training.stages import balanced_layers, nearest_values
from .ranks import WAITS, Outcome, simulate_step


def layer_s(planner: StepPlanner, job: Training, site: NodeGroup) -> float:
    """The mean layer's forward and backward pass, with nothing else running."""
    model, values = (
        planner.model,
        trainer_constants(planner.calibration, job.framework, site.device),
    )
    counts = {layer: model.stack.count(layer) for layer in set(model.stack)}
    tasks = np.array(
        [n * task for la, n in counts.items() for task in planner.passes(job, site, la)]
    )
    return float(spent_s(tasks, values).sum()) / model.layers


def stage_sites(
    job: Training, cluster: Cluster, node_groups: tuple[NodeGroup, ...]
) -> tuple[NodeGroup, ...]:
    if len(node_groups) == 1 or cluster.split_by == "data":
        return node_groups[:1] * job.pp
    others = _whole_parts(cluster, job.gpus // job.pp, job.gpus, "a pipeline stage")
    return node_groups[:1] * (job.pp - others) + node_groups[1:] * others


def _whole_parts(cluster: Cluster, size: int, gpus: int, what: str) -> int:
    if cluster.other_gpus % size:
        near = nearest_values(cluster.other_gpus, range(size, gpus, size))
        raise InputError(
            f"--other-gpus {cluster.other_gpus} is no multiple of the {size} GPUs of {what}. "
            f"{f'Use {near}, or change' if near else 'Change'} the layout or --split-by."
        )
    return cluster.other_gpus // size


def with_stages(
    planner: StepPlanner, job: Training, cluster: Cluster, node_groups: tuple[NodeGroup, ...]
) -> Training:
    """With its layers dealt out by the stages' speeds, unless it says how."""
    if job.pp == 1 or job.stage_layers:
        return job
    own = stage_sites(job, cluster, node_groups)
    is_even = cluster.even_split or len(set(own)) == 1
    times_s = {site: 1 if is_even else layer_s(planner, job, site) for site in set(own)}
    speeds = [1 / times_s[site] for site in own] * job.virtual_stages
    return replace(job, stage_layers=balanced_layers(planner.model, speeds, job.pp))


def data_parallel_groups(
    planner: StepPlanner, job: Training, cluster: Cluster, node_groups: tuple[NodeGroup, ...]
) -> list[DataParallelGroup]:
    """Faster ranks take more micro-batches, and larger ones more of the sharded state."""
    bridge = cluster.bridge_bytes_per_s(node_groups)
    if len(node_groups) == 1 or cluster.split_by == "stages":
        return [
            DataParallelGroup(
                stage_sites(job, cluster, node_groups), job.passes, stage_bytes_per_s=bridge
            )
        ]
    others = _whole_parts(cluster, job.gpus // job.dp, job.gpus, "a data-parallel rank")
    if cluster.other_gpus // job.pp % job.ep or (job.gpus - cluster.other_gpus) // job.pp % job.ep:
        raise InputError(f"--ep {job.ep} would spread experts over both kinds of node. Lower it.")
    ranks, passes, shares = np.array([job.dp - others, others]), [job.passes] * 2, np.ones(2)
    if not cluster.even_split:
        memories = np.array([site.device.memory_bytes for site in node_groups])
        shares = memories / (memories @ ranks / job.dp)
        times_s = [layer_s(planner, job, site) for site in node_groups]
        grain = job.pp if job.virtual_stages > 1 else 1
        total = job.passes * job.dp // grain
        ideal = total / (ranks[0] + ranks[1] * times_s[0] / times_s[1])
        splits = [
            [grain * first, grain * max(math.ceil((total - first * ranks[0]) / ranks[1]), 1)]
            for first in (max(math.floor(ideal), 1), math.ceil(ideal))
        ]
        passes = min([passes, *splits], key=lambda split: np.multiply(split, times_s).max())
    return [
        DataParallelGroup((site,) * job.pp, own, float(share), data_bytes_per_s=bridge)
        for site, own, share in zip(node_groups, passes, shares, strict=True)
    ]


@dataclass(frozen=True)
class Step:
    """Of one role."""

    role: DataParallelGroup
    plan: StepPlan
    spent_s: Floats  # [task, `SPENT_ON`]
    outcome: Outcome

    @property
    def step_s(self) -> float:
        return float(self.outcome.step_s)

    @cached_property
    def stage_spent_s(self) -> Floats:
        """[stage, `SPENT_ON` and then `WAITS`]."""
        return np.hstack([self.outcome.computed @ self.spent_s, self.outcome.waited_s])

    @property
    def time_s(self) -> dict[str, float]:
        """Where the step goes on the stage that has least bubble."""
        own = min(self.stage_spent_s, key=lambda row: row[len(SPENT_ON)])
        return dict(zip((*SPENT_ON, *WAITS), np.maximum(own, 0).tolist(), strict=True))

    @property
    def peak_shares(self) -> Floats:
        """Of each stage: its products' time at the datasheet's peak, over the step's."""
        return np.asarray(self.outcome.computed @ amount(self.plan.tasks, "peak") / self.step_s)


def run_step(
    planner: StepPlanner, job: Training, role: DataParallelGroup, plan: StepPlan | None = None
) -> Step:
    plan = plan or planner.plan(job, role)
    times_s = spent_s(plan.tasks, plan.constants(planner.calibration, job.framework))
    return Step(role, plan, times_s, simulate_step(plan, times_s.sum(axis=1)))
