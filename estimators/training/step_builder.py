"""Turns a training job into the tasks of its step: compute, collectives, offload and update."""

import math
from dataclasses import replace
from functools import cache

import numpy as np

from ...models.base.dtypes import value_bytes
from ...models.base.ops import Floats
from ...models.llm.architecture import Architecture
from ...models.records.calibration import Calibration
from ...models.training.cluster import NodeGroup
from ...models.training.job import Training
from ...models.training.linear import trained_tensors
from ...models.training.passes import ModelUnit, unit_passes
from ...models.training.rank_parameters import LayerState, RankParameters
from ...models.training.stages import chunk_layers
from ..memory.job_groups import job_groups
from .activations import RESIDENT_LAYERS
from .offload import frozen_bytes, offload_times_s
from .step_plan import NOTHING, Chunk, DataParallelGroup, Stage, StepPlan, Unit
from .tasks import (
    RankGroup,
    TaskPricer,
    as_concurrent,
    operator_timer,
    task_amounts,
    with_stragglers,
)

_UNFUSED_UPDATE = 2.5  # an unfused optimizer's memory traffic, over a fused one's
_UPDATE_LAUNCHES = 10  # for each unit
_SYNCED_UPDATE_LAUNCHES = 8  # bitsandbytes updates one tensor at a time in Python, and waits for it


class StepPlanner:
    """Plans the steps of one model. It caches prices, as a search's layouts share their layers."""

    def __init__(self, model: Architecture, calibration: Calibration) -> None:
        self.model = model
        self.calibration = calibration
        timer = cache(lambda device: operator_timer(device, calibration))
        self.pricer = cache(lambda nodes: TaskPricer(nodes, calibration, timer(nodes.device)))
        self._unit_passes = cache(lambda job, unit: unit_passes(model, job, unit))
        self._cached_passes = cache(self._price_passes)

    def passes(self, job: Training, nodes: NodeGroup, unit: ModelUnit) -> list[Floats]:
        """Return the amounts of a unit's forward pass and of its backward pass."""
        # They are the same on any number of nodes, and in any domain that holds a layer's ranks.
        domain_gpus = min(nodes.domain_gpus, max(job.tp * job.cp, job.ep * job.expert_tp))
        links = nodes._replace(gpus=0, node_gpus=0, domain_gpus=domain_gpus, tiers=())
        return self._cached_passes(_pass_options(job), links, unit)

    def _price_passes(self, job: Training, nodes: NodeGroup, unit: ModelUnit) -> list[Floats]:
        return [self.pricer(nodes).total(ops, job) for ops in self._unit_passes(job, unit)]

    def plan(self, job: Training, group: DataParallelGroup) -> StepPlan:
        """Return the step of one pipeline of this group."""
        return _StepBuilder(self, job, group).plan()


@cache
def _pass_options(job: Training) -> Training:
    """Reset the options that do not change a micro-batch's kernels, to share cached prices."""
    if job.is_contrastive:  # its loss depends on the whole batch
        return job
    return replace(
        job,
        pp=1,
        dp=1,
        virtual_stages=1,
        stage_layers=(),
        shard_group=None,
        global_batch=None,
        zero=job.zero if job.zero == 3 or job.weight_dtype == "fp32" else 0,
    )


class _StepBuilder:
    """Collects the tasks of one `StepPlan`."""

    def __init__(self, planner: StepPlanner, job: Training, group: DataParallelGroup) -> None:
        self._planner = planner
        self._model = planner.model
        self._job = job
        self._group = group
        self._rank = RankParameters(planner.model, job, group.state_share)
        self._tasks = [task_amounts()]  # the first is `NOTHING`
        self._task_nodes = [group.stage_nodes[0]]
        self._unit = cache(self._new_unit)
        # The bytes of a gradient on the wire.
        self._reduced_bytes = self._rank.trained_bytes
        if job.grad_dtype:
            self._reduced_bytes = value_bytes(job.grad_dtype)
        elif job.is_full and job.zero >= 2 and not job.traits.reduces_in_fp32:
            self._reduced_bytes = job.compute_bytes

    def _add(self, nodes: NodeGroup, task: Floats) -> int:
        """Add a task that runs on these nodes, and return its number."""
        if not task.any():
            return NOTHING
        self._tasks.append(task)
        self._task_nodes.append(nodes)
        return len(self._tasks) - 1

    def plan(self) -> StepPlan:
        """Add every stage's tasks, and return the whole step."""
        job = self._job
        layers = chunk_layers(self._model, job)
        stages = [self._stage(stage, layers[stage :: job.pp]) for stage in range(job.pp)]
        groups = job_groups(self._model, job)
        tasks = np.array(self._tasks)
        return StepPlan(job, groups, stages, self._group.micro_batches, tasks, self._task_nodes)

    def _stage(self, stage: int, layers_by_chunk: list[range]) -> Stage:
        """Add the tasks of the stage that has these layers."""
        job = self._job
        nodes = self._group.stage_nodes[stage]
        send = self._add(nodes, self._send(stage))
        parts_by_chunk: list[list[ModelUnit]] = [
            [self._model.stack[n] for n in layers] for layers in layers_by_chunk
        ]
        # With local losses, each block of layers but the last ends in a head of one layer.
        parts_by_chunk[0] += parts_by_chunk[0][-1:] * (job.local_losses - 1)
        layers_left = sum(map(len, parts_by_chunk))
        if stage == 0:
            parts_by_chunk[0].insert(0, "embedding")
        if stage == job.pp - 1:
            parts_by_chunk[-1].append("head")

        chunks = []
        # Clipping and logging end in collectives over all the GPUs. One node counts as 1.
        update = task_amounts(steps=(1 + math.log2(job.gpus)) / 4)
        for parts in parts_by_chunk:
            units = []
            for part in parts:
                unit, unit_update = self._unit(nodes, part)
                update += unit_update
                if unit.copy_activations:
                    layers_left -= 1
                    if layers_left < RESIDENT_LAYERS:  # no later layer needs its buffer
                        unit = unit._replace(copy_activations=NOTHING)
                units.append(unit)
            forward = self._add_sum(nodes, [unit.forward for unit in units])
            backward = self._add_sum(nodes, [unit.backward for unit in units])
            chunks.append(Chunk(units, forward, backward, send))

        tying = NOTHING
        if job.pp > 1 and stage in (0, job.pp - 1) and self._model.embedding.tied and job.is_full:
            size_bytes = self._rank.ends(False, True).trained * self._reduced_bytes
            tying = self._add(nodes, self._between_stages("all_reduce", size_bytes, nodes))
        start = self._add(nodes, task_amounts(passes=1))
        return Stage(chunks, self._add(nodes, update), tying, start)

    def _add_sum(self, nodes: NodeGroup, tasks: list[int]) -> int:
        """Add one task that does the work of all these, and return its number."""
        return self._add(nodes, sum((self._tasks[task] for task in tasks), task_amounts()))

    def _between_stages(
        self, collective: str, size_bytes: float, nodes: NodeGroup, bridge: float | None = None
    ) -> Floats:
        """Return a collective of two stages. If any pair crosses the network, it sets the pace."""
        job = self._job
        stride = nodes.domain_gpus if job.gpus > nodes.domain_gpus else job.gpus // job.pp
        ranks = RankGroup(2, stride, bridge)
        return self._planner.pricer(nodes).collective(collective, size_bytes, ranks)

    def _send(self, stage: int) -> Floats:
        """Return the send of a micro-batch's activations or gradients to a neighbouring stage."""
        job = self._job
        if job.pp == 1:
            return task_amounts()
        size_bytes = job.micro_batch_tokens * self._model.residual_values * job.compute_bytes
        if job.sequence_parallel or job.traits.scatters_stage_outputs:
            size_bytes /= job.tp
        nodes = self._group.stage_nodes
        is_at_bridge = len(set(nodes[max(stage - 1, 0) : stage + 2])) > 1
        bridge = self._group.pp_bridge_bytes_per_s if is_at_bridge else None
        # In an all-gather between two ranks, each sends half of the bytes.
        wire = self._between_stages("all_gather", 2 * size_bytes, nodes[stage], bridge)
        return wire + task_amounts(handovers=1)

    def _new_unit(self, nodes: NodeGroup, part: ModelUnit) -> tuple[Unit, Floats]:
        """Add a unit's tasks. Also return the amounts of its optimizer step on the GPU."""
        job = self._job
        rank = self._rank
        pricer = self._planner.pricer(nodes)
        if isinstance(part, str):
            shares_embedding = self._model.embedding.tied and job.pp == 1
            state = rank.ends(part == "embedding", part == "head" and not shares_embedding)
        else:
            state = rank.layer(part)

        forward, backward = self._planner.passes(job, nodes, part)
        accumulates = job.traits.gradient_buffer or self._group.micro_batches > 1 or job.zero >= 2
        # Accumulation reads and writes the sum. A separate 16-bit gradient makes a third trip.
        trips = accumulates * (3 if job.traits.keeps_16_bit_gradients else 2)
        summed_bytes = state.gradients * (trips * rank.gradient_bytes)
        backward = backward + pricer.traffic("gradients", summed_bytes)

        overhead = task_amounts(peers=job.tp if job.pp > 1 and job.tp > 1 else 0)  # in each pass
        if job.zero == 3 and job.pp == 1:  # each pass copies gathered weights out of their buffer
            overhead += pricer.traffic("gradients", 2 * self._gathered_bytes(state))
        offload_s = offload_times_s(rank, nodes, part, state)
        if not (job.patched or job.traits.overlaps_swaps):  # the copies run on the compute stream
            overhead += task_amounts(offload=offload_s.pop("copy_activations", 0))

        all_gather, reduce, replica_reduce = self._data_parallel(pricer, state)
        has_sharded_reference = job.zero == 3 and job.reference_model != "none"
        tasks = {
            "forward": with_stragglers(forward, job.data_ranks) + overhead,
            "backward": with_stragglers(backward, job.data_ranks) + overhead,
            "all_gather": all_gather,
            "gather_reference": all_gather * has_sharded_reference,
            "reduce": reduce,
            "replica_reduce": replica_reduce,
            "all_gather_contention": as_concurrent(all_gather),
            "reduce_contention": as_concurrent(reduce),
            **{name: task_amounts(offload=time_s) for name, time_s in offload_s.items()},
        }
        update_bytes = rank.update_traffic_bytes(state)
        if job.updates_on_cpu:
            update_bytes *= job.gpu_update_share
        if not job.has_fused_optimizer:
            update_bytes *= _UNFUSED_UPDATE
        update = pricer.traffic("update", update_bytes, _UPDATE_LAUNCHES if update_bytes else 0)
        if job.optimizer in ("adamw8bit", "paged_adamw") and not isinstance(part, str):
            launches = _SYNCED_UPDATE_LAUNCHES * trained_tensors(job, part)
            update += task_amounts(awaited_launches=launches)
        return Unit(**{name: self._add(nodes, task) for name, task in tasks.items()}), update

    def _gathered_bytes(self, state: LayerState) -> float:
        """Return the bytes of a unit's all-gather. Only ZeRO 3 shards frozen weights too."""
        job = self._job
        each_bytes = min(self._rank.trained_bytes, 1 if job.gathers_in_fp8 else job.compute_bytes)
        size_bytes = state.trained * each_bytes
        if job.zero == 3 and not job.is_full:
            size_bytes += frozen_bytes(job, state)
        return size_bytes

    def _data_parallel(self, pricer: TaskPricer, state: LayerState) -> tuple[Floats, ...]:
        """Return a unit's `all_gather`, `reduce` and `replica_reduce`.

        Dense weights and experts have collectives of their own, since experts have fewer replicas.
        """
        job = self._job
        bridge = self._group.dp_bridge_bytes_per_s
        all_gather = task_amounts()
        reduce = task_amounts()
        replica_reduce = task_amounts()
        gradient_bytes = state.gradients * self._reduced_bytes * job.has_backward
        replicas = job.data_ranks // job.zero_group_size if job.zero else 1  # of a ZeRO group
        expert_ranks = max(job.ep // job.tp, 1)  # data-parallel ranks that hold different experts
        for share, spread in ((1 - state.expert_share, 1), (state.expert_share, expert_ranks)):
            size = max(job.data_ranks // replicas // spread, 1)
            ranks = RankGroup(size, job.tp * spread, bridge if replicas == 1 else None)
            size_bytes = share * gradient_bytes
            if not job.zero:
                reduce += pricer.collective("all_reduce", size_bytes, ranks)
                continue
            all_gather += pricer.collective(
                "all_gather", share * self._gathered_bytes(state), ranks
            )
            reduce += pricer.collective("reduce_scatter", size_bytes, ranks)
            peers = RankGroup(replicas, ranks.stride * size, bridge)
            replica_reduce += pricer.collective("all_reduce", size_bytes / size, peers)
        return all_gather, reduce, replica_reduce
