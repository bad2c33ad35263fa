"""How sure a training step's time is: what its critical path depends on, and what no run covers."""

import numpy as np

from ...models.base.ops import Floats
from ...models.hardware.edits import is_as_built
from ...models.records.calibration import Calibration
from ..intervals import Certainty, make_certainty
from .constants import NAMES, trainer_groups, training_posterior
from .step_plan import StepPlan
from .tasks import spent_s

STEP = "step"  # the one figure of training's model of error
_NUDGE = 1e-4  # the step of the finite differences


def step_slopes(plan: StepPlan, critical_path: Floats, calibration: Calibration) -> Floats:
    """Return the derivative of the log of a step's time by that of each constant.

    `critical_path` says how often each task lies on that path, which small changes do not move.
    """
    used = np.flatnonzero(critical_path)
    nudges = np.exp(_NUDGE * np.eye(len(NAMES) + 1, len(NAMES)))
    values = nudges[:, None] * plan.constants(calibration)[used]
    tasks = np.tile(plan.tasks[used], (len(nudges), 1))
    times_s = spent_s(tasks, values.reshape(-1, len(NAMES))).sum(axis=1)
    logs = np.log(times_s.reshape(len(nudges), -1) @ critical_path[used])
    return np.asarray((logs[:-1] - logs[-1]) / _NUDGE)


def training_certainty(
    plan: StepPlan, critical_path: Floats, calibration: Calibration, is_mixed: bool = False
) -> Certainty:
    """Return how sure a step's time is. `is_mixed` says that it spans two kinds of node."""
    job = plan.job
    device = plan.task_nodes[-1].device
    fitted = calibration.training
    groups = trainer_groups(calibration, plan.groups, device)
    posterior = training_posterior(calibration)
    spread = posterior.spread(STEP, groups, step_slopes(plan, critical_path, calibration))
    basis = "transferred" if groups["architecture"] in fitted else "datasheet"
    if groups["device"] in fitted or posterior.own_runs(groups, "device"):
        basis = "measured"

    uses = {
        "offloaded state": job.offloaded.keys() - {"activations"},
        "tiers other than the host": set(job.offloaded.values()) - {"host"},
        "two kinds of node": is_mixed,
        "hierarchical sharding": job.zero_group_size < job.data_ranks,
        "all-to-all context parallelism": job.cp > 1 and job.cp_exchange == "all_to_all",
        "GPipe": job.schedule == "gpipe",
        "sqrt recomputation": job.recompute == "sqrt",
        "low-rank savers": job.factor_rank or job.optimizer_rank or job.saved_rank_share < 1,
        "forward-only or local training": not job.has_backward or job.local_losses > 1,
        "a reference model": job.reference_model != "none",
        "LLM.int8": job.weight_dtype == "int8_weights",
        "DoRA": job.train == "dora",
        "a contrastive loss": job.is_contrastive,
        "edited hardware": not is_as_built(device),
    }
    framework = job.framework if job.framework in fitted else "all measured frameworks"
    return make_certainty(basis, spread, framework, uses)
