"""One layout of a job on its nodes: the memory that it needs, and its simulated step."""

from functools import cached_property

import numpy as np

from ...estimators.intervals import Certainty
from ...estimators.memory.job_groups import job_groups
from ...estimators.memory.overhead import MemoryOverhead, oom_chance, verdict
from ...estimators.training.confidence import training_certainty
from ...estimators.training.memory import StageMemory
from ...estimators.training.step_builder import StepPlanner
from ...estimators.training.step_plan import DataParallelGroup
from ...estimators.training.tasks import SPENT_ON, amount
from ...models.training.job import OFFLOAD_TIERS, Training
from ...models.training.stages import distinct_stages
from ...sim.training.ranks import WAITS, simulate_step
from ..memory.model import with_overhead
from ..memory.node_tiers import fullest_tiers, node_tier_bytes, shortages
from .layouts import Layout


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

    def __init__(
        self, planner: StepPlanner, layout: Layout, job: Training, groups: list[DataParallelGroup]
    ) -> None:
        self.planner = planner
        self.layout = layout
        self.job = job
        self.groups = groups
        overhead = MemoryOverhead(planner.calibration, job_groups(planner.model, job))
        peaks = []
        tier_needs = [dict.fromkeys(OFFLOAD_TIERS, 0.0)]
        lacks = []
        for group in groups:
            for stage in distinct_stages(planner.model, job, group.stage_nodes):
                nodes = group.stage_nodes[stage]
                memory = StageMemory(planner.model, job, stage, group.state_share)
                peak = with_overhead(memory.at_peak, overhead, job.gpus > 1, memory.doubtful_bytes)
                peaks.append((peak, nodes.device.memory_bytes))
                needs = node_tier_bytes(job, memory.offloaded, nodes.node_gpus)
                tier_needs.append(needs)
                lacks += shortages(needs, {tier: nodes.tier(tier).free_bytes for tier in needs})
        # The peak and the capacity of the fullest GPU, and the verdict on those alone.
        self.peak, self.capacity_bytes = max(peaks, key=lambda pair: pair[0].peak_bytes / pair[1])
        judged = (self.peak.low_bytes, self.peak.high_bytes, self.capacity_bytes)
        self.verdict = verdict(*judged)
        self.oom_chance = oom_chance(*judged)
        self.tier_bytes = fullest_tiers(tier_needs)  # the most that a node needs in each tier
        self.shortages = {lack.tier: lack for lack in sorted(lacks)}  # the worst in each tier

    @cached_property
    def steps(self) -> list[Step]:
        """The step of each kind of data-parallel rank."""
        return [Step(self.planner, self.job, group) for group in self.groups]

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
