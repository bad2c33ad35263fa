"""How long a queue of one-GPU training jobs takes, when they are admitted by their estimates."""

from dataclasses import dataclass, replace

import numpy as np

from ...estimators.intervals import Certainty, least_certain
from ...models.base.errors import DoesNotFitError, error_context
from ...models.files import StrPath
from ...models.hardware.devices import load_device
from ...models.hardware.price_lists import PriceList
from ...models.records.results import Record, Result
from ...models.scenarios.jobs import JobQueue
from ...sim.training.job_queue import QueuedJob, run_queue
from .plan import plan_training


@dataclass(frozen=True)
class JobSummary:
    """How the `count` copies of one job fared."""

    name: str
    count: int
    peak_bytes: int
    busy_share: float  # of its time, in which it keeps a GPU of its own busy
    alone_s: float  # the time that it takes on a GPU of its own
    mean_wait_s: float
    mean_run_s: float
    bound_by: str
    certainty: Certainty


@dataclass(frozen=True)
class QueueRun(Result):
    """A simulated queue of training jobs. `docs/fleets.md` explains the fields."""

    gpu: str
    gpus: int
    admission: str
    duration_s: float
    exclusive_duration_s: float  # if no GPU were shared
    usd: float | None
    jobs: list[JobSummary]
    bound_by: str  # that of the jobs with the most work
    certainty: Certainty
    warnings: list[str]
    record: Record


def simulate_queue(queue: JobQueue, prices: StrPath | None) -> QueueRun:
    """Find each job's fastest layout on one GPU, and run them all through the queue."""
    plans = []
    queued = []
    for job in queue.jobs:
        with error_context(job.name):
            plan = plan_training(job.values, 1, False, prices)
            if not plan.options:
                raise DoesNotFitError(f"{plan.message} `roofcast train` says what would fit.")
        plans.append(plan)
        best = plan.options[0]
        alone = (job.steps * best.step_s, 1 - best.time_s["host"] / best.step_s, best.peak_bytes)
        queued += [QueuedJob(job.at + n * job.every, *alone) for n in range(job.count)]
    device = load_device(queue.jobs[0].values["gpu"])
    rule = queue.admission
    usable_bytes = device.memory_bytes * (1 - rule.memory_margin)
    starts_s, ends_s = run_queue(queued, queue.gpus, usable_bytes, rule)
    exclusive = replace(rule, admission="exclusive")
    waits_s = np.subtract(starts_s, [job.at_s for job in queued])
    runs_s = np.subtract(ends_s, starts_s)
    unchecked = () if rule == exclusive else ("a shared GPU",)

    summaries = []
    copies = slice(0)
    for job, plan in zip(queue.jobs, plans, strict=True):
        copies = slice(copies.stop, copies.stop + job.count)
        first = queued[copies.start]
        best = plan.options[0]
        summaries.append(
            JobSummary(
                name=job.name,
                count=job.count,
                peak_bytes=best.peak_bytes,
                busy_share=first.busy_share,
                alone_s=first.time_s,
                mean_wait_s=float(waits_s[copies].mean()),
                mean_run_s=float(runs_s[copies].mean()),
                bound_by=best.bound_by,
                certainty=replace(best.certainty, unchecked=best.certainty.unchecked + unchecked),
            )
        )
    price = PriceList(prices, (device.id,)).of(device)
    duration_s = max(ends_s)
    return QueueRun(
        gpu=device.id,
        gpus=queue.gpus,
        admission=rule.admission,
        duration_s=duration_s,
        exclusive_duration_s=max(run_queue(queued, queue.gpus, usable_bytes, exclusive)[1]),
        usd=price.total_usd_per_hour((1, queue.gpus)) * duration_s / 3600 if price else None,
        jobs=summaries,
        bound_by=max(summaries, key=lambda job: job.count * job.alone_s).bound_by,
        certainty=least_certain([job.certainty for job in summaries]),
        warnings=list(dict.fromkeys(text for plan in plans for text in plan.warnings)),
        record=plans[0].record,
    )
