"""One layout of a job on its nodes: the memory that it needs, and its simulated step."""

from collections import defaultdict
from functools import cached_property
from statistics import fmean
from types import MappingProxyType
from typing import TYPE_CHECKING

import numpy as np

from ...estimators.intervals import Certainty
from ...estimators.memory.job_groups import job_groups
from ...estimators.memory.overhead import MemoryOverhead
from ...estimators.training.confidence import training_certainty
from ...estimators.training.count import stage_count
from ...estimators.training.memory import StageMemory
from ...estimators.training.step_builder import StepPlanner
from ...estimators.training.step_plan import DataParallelGroup
from ...estimators.training.step_power import step_power_w
from ...estimators.training.tasks import SPENT_ON, amount
from ...models.datasets.batches import Batches
from ...models.training.defaults import Options
from ...models.training.job import OFFLOAD_TIERS, Training
from ...models.training.stages import distinct_stages
from ...sim.training.ranks import WAITS, simulate_step
from ..memory.model import counted_peak
from ..memory.node_tiers import fullest_tiers, node_tier_bytes, shortages
from .layouts import Layout

if TYPE_CHECKING:
    from .results import RolloutPlan


class Step:
    """Plans, prices and simulates the step of one kind of data-parallel rank."""

    def __init__(self, planner: StepPlanner, job: Training, group: DataParallelGroup) -> None:
        self.group = group
        self.plan = plan = planner.plan(job, group)
        self.spent_s = plan.spent_s(planner.calibration)  # [task, `SPENT_ON`]
        outcome = simulate_step(plan, self.spent_s.sum(axis=1))
        self.step_s = float(outcome.step_s)
        self.critical_path = outcome.critical_path
        # [stage, `SPENT_ON` and then `WAITS`]
        self.stage_spent_s = np.hstack([outcome.computed @ self.spent_s, outcome.waited_s])
        # For each stage, the time of its GEMMs at the datasheet's peak.
        self.peak_s = outcome.computed @ amount(plan.tasks, "peak")

    def breakdown_s(self) -> dict[str, float]:
        """Return where the time goes on the stage that has the smallest pipeline bubble."""
        times_s = min(self.stage_spent_s, key=lambda row: row[len(SPENT_ON)])
        return dict(zip(SPENT_ON + WAITS, np.maximum(times_s, 0).tolist(), strict=True))


class Candidate:
    """A layout that its framework starts. It is sized at once, and simulated on demand."""

    settled: Options = MappingProxyType({})  # what was chosen beside the job's own options

    def __init__(
        self,
        planner: StepPlanner,
        layout: Layout,
        job: Training,
        groups: list[DataParallelGroup],
        batches: Batches | None = None,
    ) -> None:
        self.planner = planner
        self.layout = layout
        self.job = job  # with the longest batch, for which memory is sized
        self._batches = batches
        self.groups = groups
        overhead = MemoryOverhead(planner.calibration, job_groups(planner.model, job))
        peaks = []
        tier_needs = [dict.fromkeys(OFFLOAD_TIERS, 0.0)]
        lacks = []
        for group in groups:
            for stage in distinct_stages(planner.model, job, group.stage_nodes):
                nodes = group.stage_nodes[stage]
                memory = StageMemory(planner.model, job, stage, group.state_share)
                peak = counted_peak(stage_count(planner.model, job, memory), overhead)
                peaks.append((peak, nodes.device.memory_bytes))
                needs = node_tier_bytes(job, memory.offloaded, nodes.node_gpus)
                tier_needs.append(needs)
                lacks += shortages(needs, {tier: nodes.tier(tier).free_bytes for tier in needs})
        # The peak and the capacity of the fullest GPU, and the verdict on those alone.
        self.peak, self.capacity_bytes = max(peaks, key=lambda pair: pair[0].peak_bytes / pair[1])
        self.peak = self.peak.within(self.capacity_bytes)
        self.verdict = self.peak.need.verdict(self.capacity_bytes)
        self.oom_chance = self.peak.need.oom_chance(self.capacity_bytes)
        self.tier_bytes = fullest_tiers(tier_needs)  # the most that a node needs in each tier
        self.shortages = {lack.tier: lack for lack in sorted(lacks)}  # the worst in each tier

    @cached_property
    def steps(self) -> list[Step]:
        """The step of each kind of data-parallel rank."""
        return [Step(self.planner, self.mean_job, group) for group in self.groups]

    @property
    def slowest_step(self) -> Step:
        """The step of the kind of rank for which the others wait."""
        return max(self.steps, key=lambda step: step.step_s)

    @property
    def step_s(self) -> float:
        """The time of a step."""
        return self.slowest_step.step_s

    @cached_property
    def certainty(self) -> Certainty:
        """How sure the time of a step is."""
        step = self.slowest_step
        is_mixed = len({nodes for group in self.groups for nodes in group.stage_nodes}) > 1
        return training_certainty(step.plan, step.critical_path, self.planner.calibration, is_mixed)

    def breakdown_s(self) -> dict[str, float]:
        """Return where the time of a step goes."""
        return self.slowest_step.breakdown_s()

    @property
    def power_w(self) -> float:
        """The mean power of all the GPUs, from the constants that serving runs have fitted."""
        calibration = self.planner.calibration
        step_s = self.step_s
        watts = defaultdict(list)  # of a GPU of each stage, by its nodes
        for step in self.steps:
            stages = zip(step.group.stage_nodes, step.stage_spent_s, step.peak_s, strict=True)
            for nodes, spent_s, peak_s in stages:
                each_w = step_power_w(spent_s, peak_s, step_s, calibration, nodes.device)
                watts[nodes].append(each_w)
        return sum(nodes.gpus * fmean(own) for nodes, own in watts.items())

    @property
    def mean_job(self) -> Training:
        """The job at the length of its mean batch."""
        return self._batches.timed(self.job) if self._batches else self.job

    @property
    def rollout(self) -> "RolloutPlan | None":
        """How the job generates its completions, if it does."""
        return None
