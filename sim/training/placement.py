"""How a job's stages and data-parallel ranks are placed on one or two kinds of node."""

import math
from dataclasses import replace

import numpy as np

from ...estimators.memory.job_groups import job_groups
from ...estimators.training.constants import trainer_constants
from ...estimators.training.step_builder import StepPlanner
from ...estimators.training.step_plan import DataParallelGroup
from ...estimators.training.tasks import spent_s
from ...models.base.errors import InputError
from ...models.training.cluster import Cluster, NodeGroup
from ...models.training.job import Training
from ...models.training.stages import balanced_layers, count_layers, nearest_values


def layer_s(planner: StepPlanner, job: Training, nodes: NodeGroup) -> float:
    """Return the mean layer's forward and backward time, with nothing else running."""
    model = planner.model
    tasks = [
        count * task
        for layer, count in count_layers(model, range(model.layers)).items()
        for task in planner.passes(job, nodes, layer)
    ]
    constants = trainer_constants(planner.calibration, job_groups(model, job), nodes.device)
    return float(spent_s(np.array(tasks), constants).sum()) / model.layers


def _parts_on_other_nodes(cluster: Cluster, job: Training, parts: int, what: str) -> int:
    """Return how many of a job's equal `parts` lie on the second kind of node."""
    size = job.gpus // parts
    if cluster.other_gpus % size:
        near = nearest_values(cluster.other_gpus, range(size, job.gpus, size))
        raise InputError(
            f"--other-gpus {cluster.other_gpus} is no multiple of the {size} GPUs of {what}. "
            f"{f'Use {near}, or change' if near else 'Change'} the layout or --split-by."
        )
    return cluster.other_gpus // size


def with_stages(
    planner: StepPlanner, job: Training, stage_nodes: tuple[NodeGroup, ...], even_split: bool
) -> Training:
    """Return the job with its layers dealt out by the stages' speeds, unless it says how."""
    if job.pp == 1 or job.stage_layers:
        return job
    is_even = even_split or len(set(stage_nodes)) == 1
    speeds = [1 if is_even else 1 / layer_s(planner, job, nodes) for nodes in stage_nodes]
    layers = balanced_layers(planner.model, tuple(speeds) * job.virtual_stages, job.pp)
    return replace(job, stage_layers=layers)


def data_parallel_groups(
    planner: StepPlanner, job: Training, cluster: Cluster, node_groups: tuple[NodeGroup, ...]
) -> list[DataParallelGroup]:
    """Return the job's kinds of data-parallel rank, or refuse a job that the nodes cannot hold.

    Faster ranks take more micro-batches, and ranks with more memory take more of the ZeRO state.
    """
    slowest_network = min(nodes.network_bytes_per_s for nodes in node_groups)
    bridge = (cluster.bridge_gb_s or 0) * 1e9 or slowest_network
    if len(node_groups) == 1 or cluster.split_by == "stages":
        others = _parts_on_other_nodes(cluster, job, job.pp, "a pipeline stage")
        stage_nodes = node_groups[:1] * (job.pp - others) + node_groups[1:] * others
        return [DataParallelGroup(stage_nodes, job.micro_batches, pp_bridge_bytes_per_s=bridge)]
    others = _parts_on_other_nodes(cluster, job, job.dp, "a data-parallel rank")
    if any(nodes.gpus // job.pp % job.ep for nodes in node_groups):
        raise InputError(f"--ep {job.ep} would spread experts over both kinds of node. Lower it.")
    firsts = job.dp - others
    micro_batches = [job.micro_batches] * 2
    state_shares = np.ones(2)
    if not cluster.even_split:
        memory_bytes = np.array([nodes.device.memory_bytes for nodes in node_groups])
        state_shares = memory_bytes / (memory_bytes @ [firsts, others] / job.dp)
        times_s = [layer_s(planner, job, nodes) for nodes in node_groups]
        multiple = job.pp if job.virtual_stages > 1 else 1  # as interleaving needs
        total = job.micro_batches * job.dp // multiple
        # The first kind's share at which both would finish together is rounded each way.
        ideal = total / (firsts + others * times_s[0] / times_s[1])
        splits = [
            [multiple * first, multiple * max(math.ceil((total - first * firsts) / others), 1)]
            for first in (max(math.floor(ideal), 1), math.ceil(ideal))
        ]
        micro_batches = min(micro_batches, *splits, key=lambda n: np.multiply(n, times_s).max())
    return [
        DataParallelGroup((nodes,) * job.pp, count, float(share), bridge)
        for nodes, count, share in zip(node_groups, micro_batches, state_shares, strict=True)
    ]
