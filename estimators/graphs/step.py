"""One run of an operator graph: its kernels, and what the GPU waits for besides."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...models.base.ops import Floats
from ...models.graphs.builder import Block
from ...models.graphs.catalogue import GraphJob
from ...models.graphs.ops import stream
from ...models.graphs.passes import Pass, activation_peak_bytes, saved_bytes
from ...models.hardware.devices import Device
from ...models.records.calibration import Calibration, KernelConstants, TrainerConstants
from ...models.training.cluster import Cluster
from ...models.training.job import GENERIC
from ..training.tasks import SPENT_ON, RankGroup, TaskPricer, spent_s, trainer_constants
from .kernels import KERNELS, TIMES, GraphPricer

_TRAINING_COPIES = 3  # of each weight: itself, its gradient and its momentum
_UPDATE_PASSES = 8  # over a weight's size, to scale and add the momentum and then apply it
_BUCKET_BYTES = 25 * 2**20  # of gradients that PyTorch reduces together
_HOST_OVERLAP = 4  # the p-norm of the host's time and the GPU's, as in a training step


class GraphStep(NamedTuple):
    kernels: dict[str, Floats]  # what `GraphPricer` gives, summed by name
    waits_s: dict[str, float]  # for the host, the offload or the link
    parameters: int
    state_bytes: float
    activations_bytes: float

    @property
    def total(self) -> Floats:
        return np.asarray(sum(self.kernels.values()))

    @property
    def time_s(self) -> float:
        return float(self.total[TIMES].sum()) + sum(self.waits_s.values())


def _parameters(block: Block) -> int:
    return sum(layer.parameters for layer in block.layers)


def graph_step(
    passes: Sequence[Pass], job: GraphJob, device: Device, calibration: Calibration
) -> GraphStep:
    pricer, values = (
        GraphPricer(device, calibration),
        trainer_constants(calibration, GENERIC, device),
    )
    kernels: dict[str, Floats] = defaultdict(float)  # type: ignore[arg-type]
    passes_s = np.zeros(len(passes))
    for place, (block, is_backward) in enumerate(passes):
        for layer in block.layers:
            for op in layer.backward if is_backward else layer.forward:
                priced = block.repeats * pricer(op)
                kernels[op.name] += priced
                passes_s[place] += priced[TIMES].sum()
    parameters = sum(map(_parameters, {block for block, _ in passes}))
    weights_bytes = parameters * job.mode.weight_bytes
    if job.train:
        kernels["update"] = pricer(stream("update", _UPDATE_PASSES * weights_bytes))
    waits_s = {}
    if job.offload:
        waits_s["offload"] = _offload_wait_s(passes, passes_s, device)
    if job.gpus > 1:
        waits_s["link"] = _reduction_wait_s(passes, passes_s, job, device, calibration)
    state_bytes = weights_bytes * (_TRAINING_COPIES if job.train else 1)
    activations_bytes = activation_peak_bytes(passes, job.offload)
    step = GraphStep(dict(kernels), waits_s, parameters, state_bytes, activations_bytes)
    ends_s = step.time_s, step.total[KERNELS] * TrainerConstants(*values).launch_s
    host_s = float(np.linalg.norm(ends_s, _HOST_OVERLAP)) - step.time_s
    return step._replace(waits_s=waits_s | {"host": host_s})


def _offload_wait_s(passes: Sequence[Pass], passes_s: Floats, device: Device) -> float:
    """A pass ends when its copy does: of what its block saves, or of what the next one needs."""
    sizes = saved_bytes([block for block, is_backward in passes if not is_backward])
    own = np.array([sizes[block] for block, _ in passes])
    is_backward = np.array([each.is_backward for each in passes])
    moved_bytes = np.where(is_backward, np.append(own[1:], 0), own)
    copies_s = moved_bytes / (device.host_link_gb_s * 1e9 * KernelConstants().memory)
    return float(np.maximum(copies_s - passes_s, 0).sum())


def _reduction_wait_s(
    passes: Sequence[Pass],
    passes_s: Floats,
    job: GraphJob,
    device: Device,
    calibration: Calibration,
) -> float:
    """Buckets of gradients are reduced in turn, beside the rest of the backward pass.

    That pass slows while they are, and all wait for the slowest GPU.
    """
    pricer = TaskPricer(Cluster().node_groups(device, job.gpus)[0], calibration)
    values = trainer_constants(calibration, GENERIC, device)
    bucket_bytes = free_s = busy_s = 0.0
    for each, ready_s in zip(passes, passes_s.cumsum(), strict=True):
        bucket_bytes += each.is_backward * _parameters(each.block) * job.mode.weight_bytes
        if bucket_bytes >= _BUCKET_BYTES or each is passes[-1]:
            task = pricer.collective("all_reduce", bucket_bytes, RankGroup(job.gpus, 1))
            time_s = spent_s(task[None], values)[0, SPENT_ON.index("layer_collectives")]
            free_s, busy_s, bucket_bytes = max(free_s, ready_s) + time_s, busy_s + time_s, 0.0
    own, compute_s = TrainerConstants(*values), passes_s.sum()
    exposed_s = free_s - compute_s
    lag_s = compute_s * own.lag * np.sqrt(2 * np.log(job.gpus))
    return float(exposed_s + (busy_s - exposed_s) * min(own.contention, 1) + lag_s)
