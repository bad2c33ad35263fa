"""A training job into the plan of its step."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from ...models.base.dtypes import value_bytes
from ...models.base.ops import Floats
from ...models.hardware.tiers import BANDWIDTH_EFFICIENCY, port_bytes_per_s
from ...models.llm.architecture import Architecture, Layer
from ...models.records.calibration import Calibration
from ...models.training.cluster import NodeGroup
from ...models.training.job import Training, frameworks
from ...models.training.passes import Passes, PassMaker
from ...models.training.rank_parameters import Holding, RankParameters
from ...models.training.stages import chunk_layers
from .activations import RESIDENT_LAYERS, layer_memory
from .step_plan import NOTHING, Chunk, CommOverlapConfig, DataParallelGroup, Stage, StepPlan, Unit
from .tasks import RankGroup, TaskPricer, as_concurrent, task_amounts, with_stragglers

_UNFUSED_UPDATE = 2.5  # times the traffic of a fused one
CPU_UPDATE = 0.6  # assumed: the share of what a copy reaches in the host's memory
_KERNELS_PER_UPDATE = 10


def habits(job: Training) -> CommOverlapConfig:
    framework = frameworks()[job.framework]
    overlaps = framework.overlaps in ("always", "sharded" if job.zero else "unsharded")
    is_regathered = job.pp == 1 and (job.zero == 3 or (job.zero == 2 and framework.regathers))
    return CommOverlapConfig(
        overlaps or job.zero == 3,
        is_regathered,
        is_regathered and job.zero == 3,
        job.pp == 1 and job.zero >= 2,
        "gradients" in job.offloaded,
        job.optimizer_in_backward,
        frozenset(part for part, tier in job.offloaded.items() if tier == "nvme"),
    )


class StepPlanner:
    """It keeps what it has priced, since a search asks for many layouts with the same layers."""

    def __init__(self, model: Architecture, calibration: Calibration) -> None:
        self.model, self.calibration = model, calibration
        self.pricer = cache(lambda site: TaskPricer(site, calibration))
        self._passes = cache(self._price_passes)

    def passes(self, job: Training, site: NodeGroup, part: Layer | str) -> tuple[Floats, Floats]:
        """A layer's, or those of the `entrance` or the `exit`."""
        return self._passes(_of_one_pass(job), site, part)

    def _price_passes(
        self, job: Training, site: NodeGroup, part: Layer | str
    ) -> tuple[Floats, Floats]:
        maker = PassMaker(self.model, job)
        own: Passes = getattr(maker, part)() if isinstance(part, str) else maker.layer(part)
        return self.pricer(site).total(own.forward, job), self.pricer(site).total(own.backward, job)

    def plan(self, job: Training, role: DataParallelGroup) -> StepPlan:
        return _Builder(self, job, role).plan()


@cache
def _of_one_pass(job: Training) -> Training:
    """Without what plays no part in a micro-batch's operators."""
    if job.is_contrastive:
        return job
    unsplit = {"pp": 1, "dp": 1, "virtual_stages": 1, "stage_layers": (), "shard_group": None}
    return replace(job, **unsplit, global_batch=None, zero=3 * (job.zero == 3))  # type: ignore[arg-type]


def _with_last_layers_kept(chunks: list[Chunk]) -> tuple[Chunk, ...]:
    """No later layer needs their buffers, so their activations stay on the GPU."""
    found, left = list(chunks), RESIDENT_LAYERS
    for place in reversed(range(len(found))):
        units = list(found[place].units)
        for index in [index for index, unit in enumerate(units) if unit.stash][::-1][:left]:
            units[index], left = units[index]._replace(stash=NOTHING), left - 1
        found[place] = found[place]._replace(units=tuple(units))
    return tuple(found)


class _Builder:
    def __init__(self, planner: StepPlanner, job: Training, role: DataParallelGroup) -> None:
        self._planner, self._model, self._job, self._role = planner, planner.model, job, role
        self._holdings, self._framework = (
            RankParameters(planner.model, job),
            frameworks()[job.framework],
        )
        self._sites, self._habits = tuple(dict.fromkeys(role.node_groups)), habits(job)
        self._tasks, self._task_sites = [task_amounts()], [0]
        self._unit = cache(self._new_unit)
        self._holding = cache(self._holdings.layer)

    def _add(self, site: NodeGroup, task: Floats) -> int:
        if not task.any():
            return NOTHING
        self._tasks.append(task)
        self._task_sites.append(self._sites.index(site))
        return len(self._tasks) - 1

    def plan(self) -> StepPlan:
        job, ranges = self._job, chunk_layers(self._model, self._job)
        stages = tuple(
            self._stage(stage, [(c, ranges[c]) for c in range(stage, len(ranges), job.pp)])
            for stage in range(job.pp)
        )
        facts = (self._role.passes, job.schedule, self._habits, np.array(self._tasks))
        return StepPlan(stages, *facts, self._sites, self._task_sites)

    def _stage(self, stage: int, ranges: list[tuple[int, range]]) -> Stage:
        job, model, site = self._job, self._model, self._role.node_groups[stage]
        last, chunks, update = job.pp * job.virtual_stages - 1, [], task_amounts(steps=1)
        handover = self._add(site, self._handover(stage))
        for place, layers in ranges:
            parts: list[Layer | str] = [*model.stack[layers.start : layers.stop]]
            if job.local_losses > 1:  # each block but the last ends in a head of one layer
                parts += parts[-1:] * (job.local_losses - 1)
            parts = ["entrance"] * (place == 0) + parts + ["exit"] * (place == last)
            units = tuple(self._unit(site, part)[0] for part in parts)
            update = update + sum(self._unit(site, part)[1] for part in parts)
            forward, backward = (
                self._add(site, sum((self._tasks[task] for task in own), task_amounts()))
                for own in ([u.forward for u in units], [u.backward for u in units])
            )
            chunks.append(Chunk(units, forward, backward, handover))
        tying, is_end = task_amounts(), job.pp > 1 and stage in (0, job.pp - 1)
        if is_end and model.embedding.tied and job.train == "full":
            size_bytes = self._holdings.ends(False, True).trained * self._reduced_bytes
            tying = self._between_stages("all_reduce", size_bytes, site, None)
        others = (update, tying, task_amounts(passes=1))
        return Stage(_with_last_layers_kept(chunks), *(self._add(site, task) for task in others))

    def _between_stages(
        self, kind: str, size_bytes: float, site: NodeGroup, far: float | None
    ) -> Floats:
        ranks = RankGroup(2, self._job.gpus // self._job.pp, far)
        if self._job.gpus > site.domain_gpus:  # the slowest handover sets the pace
            ranks = ranks._replace(stride=site.domain_gpus)
        return self._planner.pricer(site).collective(kind, size_bytes, ranks)

    def _handover(self, stage: int) -> Floats:
        job, node_groups = self._job, self._role.node_groups
        if job.pp == 1:
            return task_amounts()
        values = job.batch * job.context / job.cp * self._model.embedding.hidden
        is_split = job.sequence_parallel or self._framework.scatters_handover
        size_bytes = values * self._holdings.widths.compute / (job.tp if is_split else 1)
        is_border = len(set(node_groups[max(stage - 1, 0) : stage + 2])) > 1
        far = self._role.stage_bytes_per_s if is_border else None
        sending = self._between_stages("all_gather", 2 * size_bytes, node_groups[stage], far)
        return sending + task_amounts(handovers=1)

    @property
    def _reduced_bytes(self) -> float:
        job, widths = self._job, self._holdings.widths
        if job.grad_dtype:
            return value_bytes(job.grad_dtype)
        is_wide = self._framework.reduces_wide or job.zero < 2
        return widths.trained if is_wide or job.train != "full" else widths.compute

    def _new_unit(self, site: NodeGroup, part: Layer | str) -> tuple[Unit, Floats]:
        """With its part of the update on the GPU."""
        job, holdings, pricer = self._job, self._holdings, self._planner.pricer(site)
        if not isinstance(part, str):
            holding = self._holding(part)
        elif part == "exit" and self._model.embedding.tied and job.pp == 1:
            holding = holdings.ends(False, False)
        else:
            holding = holdings.ends(part == "entrance", part == "exit")
        forward, backward = self._planner.passes(job, site, part)
        backward = backward + pricer.traffic("gradients", holding.gradients * self._summing_bytes)
        forward, backward = (with_stragglers(task, job.dp * job.cp) for task in (forward, backward))
        if job.pp > 1 and job.tp > 1:
            forward, backward = (task + task_amounts(peers=job.tp) for task in (forward, backward))
        gather, reduce, combine = self._sharding(pricer, holding)
        if job.zero == 3:  # gathered weights are copied out of their buffer
            copying = pricer.traffic("gradients", 2 * self._gathered_bytes(holding))
            forward = forward + copying * self._habits.gathers_forward
            backward = backward + copying * self._habits.gathers_backward
        offloads = self._offloads(site, holding, part)
        if "stash" in offloads and not job.overlaps_swaps:  # the copies run on the compute stream
            swapping = task_amounts(offload=offloads.pop("stash"))
            forward = forward + swapping
            backward = backward + swapping
        tasks = [self._add(site, task) for task in (forward, backward, gather, reduce, combine)]
        rivalry = (self._add(site, as_concurrent(gather)), self._add(site, as_concurrent(reduce)))
        moves = {name: self._add(site, task_amounts(offload=s)) for name, s in offloads.items()}
        size_bytes = self._update_bytes(holding) * self._gpu_update_share
        size_bytes *= 1 if self._framework.fused_optimizer else _UNFUSED_UPDATE
        update = pricer.traffic("update", size_bytes, _KERNELS_PER_UPDATE * bool(size_bytes))
        return Unit(tasks[0], tasks[1], tasks[2], tasks[3], tasks[4], rivalry, **moves), update

    @property
    def _summing_bytes(self) -> float:
        """For each value, to add a pass's gradient to those before it."""
        widths = self._holdings.widths
        if self._framework.gradient_buffer or self._role.passes > 1 or self._job.zero >= 2:
            return 3 * widths.gradient * (1 if self._framework.narrow_gradients else 2 / 3)
        return 0

    @property
    def _gpu_update_share(self) -> float:
        job = self._job
        is_on_gpu = "optimizer" not in job.offloaded or job.optimizer == "paged_adamw"
        return 1 if is_on_gpu else job.gpu_update_share

    def _owned(self, holding: Holding, from_zero: int) -> float:
        is_sharded = self._job.zero >= from_zero
        return self._holdings.share(holding, from_zero) * (
            self._role.state_share if is_sharded else 1
        )

    def _update_bytes(self, holding: Holding) -> float:
        """State and weights are read and written. Gradients are read for their norm too."""
        widths = self._holdings.widths
        each_bytes = 2 * widths.trained + 3 * min(widths.gradient, 4)
        each_bytes *= 1 if self._job.has_backward else 4  # three perturbations, and the step
        size_bytes = 2 * self._holdings.state_bytes(holding) + holding.trained * each_bytes
        return size_bytes * self._owned(holding, 1)

    def _gathered_bytes(self, holding: Holding) -> float:
        job, widths = self._job, self._holdings.widths
        size_bytes = holding.trained * min(
            widths.trained, 1 if job.has_narrow_gathers else widths.compute
        )
        if job.zero == 3 and job.train != "full":
            return size_bytes + min(holding.size_bytes, holding.parameters * widths.compute)
        return size_bytes

    def _sharding(self, pricer: TaskPricer, holding: Holding) -> tuple[Floats, Floats, Floats]:
        job, bridge = self._job, self._role.data_bytes_per_s
        gather, reduce, combine = task_amounts(), task_amounts(), task_amounts()
        reduced_bytes = holding.gradients * self._reduced_bytes * job.has_backward
        copies = job.dp * job.cp // job.zero_group_size if job.zero else 1
        own_size = job.dp * job.cp // copies
        spread = max(job.ep // job.tp, 1)
        for share, size, stride in (
            (1 - holding.expert_share, own_size, job.tp),
            (holding.expert_share, max(own_size // spread, 1), job.tp * spread),
        ):
            ranks = RankGroup(size, stride, bridge if copies == 1 else None)
            if not job.zero:
                reduce += pricer.collective("all_reduce", share * reduced_bytes, ranks)
                continue
            gather += pricer.collective("all_gather", share * self._gathered_bytes(holding), ranks)
            reduce += pricer.collective("reduce_scatter", share * reduced_bytes, ranks)
            others = RankGroup(copies, stride * size, bridge)
            combine += pricer.collective("all_reduce", share * reduced_bytes / size, others)
        return gather, reduce, combine

    def _offloads(self, site: NodeGroup, holding: Holding, part: Layer | str) -> dict[str, float]:
        """In seconds. All the GPUs of a node use its tiers at once."""
        job, holdings, tiers = self._job, self._holdings, self._job.offloaded
        if not tiers:
            return {}
        port = port_bytes_per_s(site.device, "host")

        def speed(name: str) -> float:
            return min(port, site.tier(tiers.get(name, "host")).link_bytes_per_s / site.node_gpus)

        times_s: dict[str, float] = {}
        trained_bytes = holding.trained * holdings.widths.trained
        if "weights" in tiers:
            times_s["load"] = holding.size_bytes * self._owned(holding, 3) / speed("weights")
        if "activations" in tiers and not isinstance(part, str) and job.has_backward:
            swapped = layer_memory(part, job, holdings.widths.compute).swapped.at(job.context)
            size_bytes = swapped * job.batch * job.context / job.cp
            times_s["stash"] = size_bytes / speed("activations")
        if "optimizer" in tiers:
            times_s |= self._offloaded_update(site, holding, trained_bytes, speed)
        elif "weights" in tiers and job.train == "full":  # what the GPU has updated goes back
            times_s["upload"] = trained_bytes * self._owned(holding, 3) / speed("weights")
        return times_s

    def _offloaded_update(
        self, site: NodeGroup, holding: Holding, trained_bytes: float, speed: Callable[[str], float]
    ) -> dict[str, float]:
        tiers, owned, on_gpu = self._job.offloaded, self._owned(holding, 1), self._gpu_update_share
        state_bytes = self._holdings.state_bytes(holding) * owned
        is_on_drive = tiers["optimizer"] == "nvme"
        memory = site.tier("host" if is_on_drive else tiers["optimizer"])
        cpu_bytes_per_s = CPU_UPDATE * memory.link_bytes_per_s / site.node_gpus
        spilled = 1 if "gradients" in tiers else 1 - on_gpu
        spilled *= holding.gradients / max(holding.trained, 1)
        stays_away = "weights" in tiers and self._job.train == "full"
        uploaded_bytes = on_gpu * state_bytes + (1 - on_gpu) * trained_bytes * owned * (
            not stays_away
        )
        drive_bytes = 2 * state_bytes * is_on_drive
        drive_bytes += trained_bytes * owned * len(self._habits.on_drive & {"weights", "gradients"})
        drive_bytes_per_s = (
            BANDWIDTH_EFFICIENCY * site.tier("nvme").bandwidth_gb_s * 1e9 / site.node_gpus
        )
        return {
            "spill": spilled * trained_bytes * self._owned(holding, 2) / speed("gradients"),
            "swap": drive_bytes / drive_bytes_per_s,
            "host_update": (1 - on_gpu) * self._update_bytes(holding) / cpu_bytes_per_s,
            "upload": uploaded_bytes / speed("host"),
        }
