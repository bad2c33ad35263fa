"""One run of an operator graph: its kernels, and what the GPU waits for besides."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...models.base.ops import Floats
from ...models.base.units import MIB
from ...models.graphs.job import GraphJob
from ...models.graphs.ops import stream
from ...models.graphs.passes import Pass, activation_peak_bytes, saved_bytes
from ...models.hardware.devices import Device
from ...models.records.calibration import Calibration, KernelConstants, TrainerConstants
from ...models.training.cluster import Cluster
from ..memory.job_groups import framework_groups
from ..training import tasks
from ..training.constants import trainer_constants
from .kernels import KERNELS, TIMES, graph_pricer

_TRAINING_COPIES = 3  # Training keeps each weight, its gradient and its momentum.
_UPDATE_PASSES = 8  # SGD moves a weight's size this often, to update the momentum and apply it.
_BUCKET_BYTES = 25 * MIB  # PyTorch's DDP reduces this much of the gradients together.


class GraphStep(NamedTuple):
    """The time and memory of one step, on one GPU."""

    kernels: dict[str, Floats]  # The vectors of `graph_pricer`, summed by the operators' names.
    waits_s: dict[str, float]  # The GPU's waits for the "host", the "offload" or the "link".
    parameters: int
    state_bytes: float  # The weights, and in training their gradients and momentum.
    activations_bytes: float

    @property
    def total(self) -> Floats:
        """The sum over all kernels."""
        return np.asarray(sum(self.kernels.values()))

    @property
    def time_s(self) -> float:
        return float(self.total[TIMES].sum()) + sum(self.waits_s.values())


def graph_step(
    passes: Sequence[Pass], job: GraphJob, device: Device, calibration: Calibration
) -> GraphStep:
    """Price these passes in turn, and in training the update of the weights."""
    pricer = graph_pricer(device, calibration)
    kernels: dict[str, Floats] = {}
    passes_s = np.zeros(len(passes))
    for place, (block, is_backward) in enumerate(passes):
        for layer in block.layers:
            for op in layer.backward if is_backward else layer.forward:
                priced = block.repeats * pricer(op)
                kernels[op.name] = kernels.get(op.name, 0) + priced
                passes_s[place] += priced[TIMES].sum()
    parameters = sum(block.parameters for block in {block for block, _ in passes})
    state_bytes = parameters * job.weight_bytes
    if job.train:
        kernels["update"] = pricer(stream("update", _UPDATE_PASSES * state_bytes))
        state_bytes *= _TRAINING_COPIES

    fitted = TrainerConstants(*trainer_constants(calibration, framework_groups(), device))
    waits_s = {}
    if job.offload:
        waits_s["offload"] = _offload_wait_s(passes, passes_s, device)
    if job.gpus > 1:
        task_pricer = tasks.TaskPricer(Cluster().node_groups(device, job.gpus)[0], calibration)
        waits_s["link"] = _all_reduce_wait_s(passes, passes_s, job, task_pricer, fitted)
    activations_bytes = activation_peak_bytes(passes, job.offload)
    step = GraphStep(kernels, waits_s, parameters, state_bytes, activations_bytes)
    host_s = tasks.launch_wait_s(step.time_s, step.total[KERNELS] * fitted.launch_s)
    return step._replace(waits_s=waits_s | {"host": float(host_s)})


def _offload_wait_s(passes: Sequence[Pass], passes_s: Floats, device: Device) -> float:
    """Return the seconds by which copies outlast the passes that they run beside.

    A forward pass copies out what its block saves. A backward pass fetches what the next one needs.
    """
    by_block = saved_bytes([block for block, is_backward in passes if not is_backward])
    sizes_bytes = np.array([by_block[block] for block, _ in passes])
    is_backward = [each.is_backward for each in passes]
    moved_bytes = np.where(is_backward, np.append(sizes_bytes[1:], 0), sizes_bytes)
    copies_s = moved_bytes / (device.host_link_gb_s * 1e9 * KernelConstants().memory)
    return float(np.maximum(copies_s - passes_s, 0).sum())


def _all_reduce_wait_s(
    passes: Sequence[Pass],
    passes_s: Floats,
    job: GraphJob,
    pricer: tasks.TaskPricer,
    fitted: TrainerConstants,
) -> float:
    """Return the seconds that data parallelism adds to a step.

    Buckets of gradients are reduced in turn, beside the rest of the backward pass. That pass slows
    while they are, and all GPUs wait for the slowest.
    """
    bucket_bytes = link_free_s = link_busy_s = 0.0
    for each, ready_s in zip(passes, passes_s.cumsum(), strict=True):
        bucket_bytes += each.is_backward * each.block.parameters * job.weight_bytes
        if bucket_bytes >= _BUCKET_BYTES or each is passes[-1]:
            task = pricer.collective("all_reduce", bucket_bytes, tasks.RankGroup(job.gpus, 1))
            (spent_s,) = tasks.spent_s(task[None], np.array(fitted))
            time_s = spent_s[tasks.SPENT_ON.index("layer_collectives")]
            link_free_s = max(link_free_s, ready_s) + time_s
            link_busy_s += time_s
            bucket_bytes = 0.0
    compute_s = passes_s.sum()
    exposed_s = link_free_s - compute_s
    lag_s = compute_s * fitted.lag * tasks.straggler_deviations(job.gpus)
    return float(exposed_s + (link_busy_s - exposed_s) * min(fitted.contention, 1) + lag_s)
