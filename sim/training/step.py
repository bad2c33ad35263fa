"""A job's simulated step, and where its time goes."""

import numpy as np

from ...estimators.training.step_builder import StepPlanner
from ...estimators.training.step_plan import DataParallelGroup
from ...estimators.training.tasks import SPENT_ON, amount, spent_s
from ...models.training.job import Training
from .ranks import WAITS, simulate_step


class Step:
    """Plans, prices and simulates the step of one kind of data-parallel rank."""

    def __init__(self, planner: StepPlanner, job: Training, group: DataParallelGroup) -> None:
        self.group = group
        self.plan = plan = planner.plan(job, group)
        constants = plan.constants(planner.calibration, job.framework)
        self.spent_s = spent_s(plan.tasks, constants)  # [task, `SPENT_ON`]
        outcome = simulate_step(plan, self.spent_s.sum(axis=1))
        self.step_s = float(outcome.step_s)
        # [stage, `SPENT_ON` and then `WAITS`]
        self.stage_spent_s = np.hstack([outcome.computed @ self.spent_s, outcome.waited_s])
        # For each stage, the time of its GEMMs at the datasheet's peak, as a share of the step.
        self.peak_shares = outcome.computed @ amount(plan.tasks, "peak") / self.step_s

    def breakdown_s(self) -> dict[str, float]:
        """Return where the time goes on the stage that has the smallest pipeline bubble."""
        times_s = min(self.stage_spent_s, key=lambda row: row[len(SPENT_ON)])
        return dict(zip(SPENT_ON + WAITS, np.maximum(times_s, 0).tolist(), strict=True))
