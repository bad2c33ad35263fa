"""All that one rank of each pipeline stage does in a training step, as tasks with no order yet."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...models.base.ops import Floats
from ...models.records.calibration import Calibration
from ...models.training.cluster import NodeGroup
from .tasks import trainer_constants

NOTHING = 0  # the task that takes no time


class Unit(NamedTuple):
    """A layer, or an end of the model. Each field is a task's number."""

    forward: int
    backward: int
    gather: int = NOTHING  # its weights, from the other ranks
    reduce: int = NOTHING  # its gradients, to their owners
    combine: int = NOTHING  # those, with the other groups that shard them, once a step
    rivalry: tuple[int, int] = (NOTHING, NOTHING)  # what a gather, and a reduction, cost compute
    load: int = NOTHING  # its weights, from their tier
    spill: int = NOTHING  # its gradients, to the host
    stash: int = NOTHING  # its activations, to their tier or back
    swap: int = NOTHING  # its optimizer state, off the drive and on again
    host_update: int = NOTHING
    upload: int = NOTHING  # new weights, and any state that the GPU updates


class Chunk(NamedTuple):
    units: tuple[Unit, ...]
    forward: int  # all the units at once
    backward: int
    handover: int


class Stage(NamedTuple):
    chunks: tuple[Chunk, ...]
    update: int
    tying: int  # of the two copies of a tied embedding
    start: int  # of each micro-batch


class CommOverlapConfig(NamedTuple):
    """When a framework moves weights and gradients."""

    overlaps: bool = True
    gathers_forward: bool = False  # in every pass, not once a step
    gathers_backward: bool = False
    reduces_always: bool = False
    spills_always: bool = False  # gradients are summed on the host
    updates_early: bool = False
    on_drive: frozenset[str] = frozenset()  # the parts that share it


@dataclass(frozen=True)
class StepPlan:
    stages: tuple[Stage, ...]
    passes: int
    schedule: str
    habits: CommOverlapConfig
    tasks: Floats  # [task, amount]
    node_groups: tuple[NodeGroup, ...]
    task_sites: Sequence[int]

    def constants(self, calibration: Calibration, framework: str) -> Floats:
        """A `Trainer` for each task."""
        rows = [trainer_constants(calibration, framework, site.device) for site in self.node_groups]
        return np.array(rows)[list(self.task_sites)]


class DataParallelGroup(NamedTuple):
    """Data-parallel ranks that are alike."""

    node_groups: tuple[NodeGroup, ...]  # by stage
    passes: int
    state_share: float = 1
    data_bytes_per_s: float | None = None  # where their gradients cross to the other kind of node
    stage_bytes_per_s: float | None = None  # or their activations do
