"""All that one rank of each pipeline stage does in a training step, as tasks with no order yet.

A task is a row of `StepPlan.tasks`, and everything else refers to it by its number. Layers that are
alike share their tasks. A plan holds amounts of work and not times, so that a fit can price the
same plan with many sets of constants.
"""

from functools import cache, partial
from typing import NamedTuple

import numpy as np

from ...models.base.ops import Floats
from ...models.records.calibration import Calibration
from ...models.records.error_model import Groups
from ...models.training.cluster import NodeGroup
from ...models.training.job import Training
from .constants import trainer_constants
from .tasks import spent_s

NOTHING = 0  # the number of the task that takes no time


class Unit(NamedTuple):
    """The tasks of a layer, the embedding or the output head, for one micro-batch or one step."""

    forward: int
    backward: int
    all_gather: int = NOTHING  # of its weights
    reduce: int = NOTHING  # the reduce-scatter of its gradients, or without ZeRO their all-reduce
    replica_reduce: int = NOTHING  # the all-reduce between ZeRO groups, once a step
    all_gather_contention: int = NOTHING  # the compute that is lost while that collective runs
    reduce_contention: int = NOTHING
    load_weights: int = NOTHING  # from where they are offloaded
    load_reference: int = NOTHING  # the same, for the reference model's forward pass
    gather_reference: int = NOTHING
    copy_activations: int = NOTHING  # to where they are offloaded, or back
    offload_gradients: int = NOTHING
    swap_optimizer: int = NOTHING  # its state, off the drive and on again
    cpu_update: int = NOTHING
    upload: int = NOTHING  # of new weights, and of any optimizer state that the GPU updates


class Chunk(NamedTuple):
    """Consecutive units on one stage. An interleaved stage has several chunks."""

    units: list[Unit]
    forward: int  # of all the units as one task, for a pass with nothing between them
    backward: int
    send: int  # of activations or their gradients, to the neighbouring stage


class Stage(NamedTuple):
    """The tasks of one pipeline stage."""

    chunks: list[Chunk]
    update: int  # the optimizer step on the GPU
    embedding_reduce: int  # the all-reduce between the two copies of a tied embedding
    start_micro_batch: int  # the host's overhead, which only the first stage waits for


class StepPlan(NamedTuple):
    """The step of one pipeline."""

    job: Training
    groups: Groups  # from `job_groups`
    stages: list[Stage]
    micro_batches: int  # the job's own, unless two kinds of node share them unevenly
    tasks: Floats  # [task, amount]
    task_nodes: list[NodeGroup]  # the nodes that run each task

    def constants(self, calibration: Calibration) -> Floats:
        """Return the `TrainerConstants` of each task."""
        on_device = cache(partial(trainer_constants, calibration, self.groups))
        return np.array([on_device(nodes.device) for nodes in self.task_nodes])

    def spent_s(self, calibration: Calibration) -> Floats:
        """Return each task's seconds on each of `SPENT_ON`."""
        return spent_s(self.tasks, self.constants(calibration))


class DataParallelGroup(NamedTuple):
    """The data-parallel ranks that run on the same kinds of node, so that one stands for all."""

    stage_nodes: tuple[NodeGroup, ...]  # the nodes of each pipeline stage
    micro_batches: int
    state_share: float = 1  # a rank's part of what ZeRO shards, as a multiple of an even part
    # The bandwidth to the other kind of node, if gradients cross to it, or if activations do.
    dp_bridge_bytes_per_s: float | None = None
    pp_bridge_bytes_per_s: float | None = None
