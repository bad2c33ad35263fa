"""How long a queue of jobs takes, admitted by their pre-flight estimates."""

from dataclasses import dataclass, replace

import numpy as np

from ...estimators.serving.confidence import Certainty, least_certain
from ...models.base.errors import DoesNotFitError, error_context
from ...models.files import StrPath
from ...models.hardware.devices import load_device
from ...models.hardware.prices import PriceList
from ...models.records.results import Record, Result
from ...models.scenarios.jobs import JobQueue
from ...sim.training.job_queue import QueuedJob, run_queue
from .plan import plan_training


@dataclass(frozen=True)
class JobSummary:
    name: str
    count: int
    peak_bytes: int
    busy_share: float
    alone_s: float
    mean_wait_s: float
    mean_run_s: float
    bound_by: str
    certainty: Certainty


@dataclass(frozen=True)
class QueueRun(Result):
    """`docs/fleets.md` explains the fields."""

    gpu: str
    gpus: int
    admission: str
    duration_s: float
    exclusive_duration_s: float
    usd: float | None
    jobs: list[JobSummary]
    bound_by: str  # that of the jobs with the most work
    certainty: Certainty
    warnings: list[str]
    record: Record


def simulate_queue(queue: JobQueue, prices: StrPath | None) -> QueueRun:
    plans, demands = [], []
    for job in queue.jobs:
        with error_context(job.name):
            plans.append(plan := plan_training(job.values, 1, False, prices))
            if not plan.options:
                raise DoesNotFitError(f"{plan.message} `roofcast train` says what would fit.")
        best = plan.options[0]
        alone = (job.steps * best.step_s, 1 - best.time_s["host"] / best.step_s, best.peak_bytes)
        demands += [QueuedJob(job.at_s + n * job.every_s, *alone) for n in range(job.count)]
    device, rule = load_device(queue.jobs[0].values["gpu"]), queue.admission
    room_bytes = device.memory_bytes * (1 - rule.memory_margin)
    starts_s, ends_s = map(np.array, run_queue(demands, queue.gpus, room_bytes, rule))
    exclusive = run_queue(demands, queue.gpus, room_bytes, replace(rule, admission="exclusive"))
    waits_s, summaries, first = starts_s - [demand.at_s for demand in demands], [], 0
    for job, plan in zip(queue.jobs, plans, strict=True):
        own, best, demand = slice(first, first + job.count), plan.options[0], demands[first]
        shared = ("a shared GPU",) * (rule.admission != "exclusive")
        summaries.append(
            JobSummary(
                name=job.name,
                count=job.count,
                peak_bytes=best.peak_bytes,
                busy_share=demand.busy_share,
                alone_s=demand.time_s,
                mean_wait_s=float(waits_s[own].mean()),
                mean_run_s=float((ends_s - starts_s)[own].mean()),
                bound_by=best.bound_by,
                certainty=replace(best.certainty, unchecked=best.certainty.unchecked + shared),
            )
        )
        first += job.count
    price, duration_s = PriceList(prices, (device.id,)).of(device), float(ends_s.max())
    return QueueRun(
        gpu=device.id,
        gpus=queue.gpus,
        admission=rule.admission,
        duration_s=duration_s,
        exclusive_duration_s=max(exclusive[1]),
        usd=price.total_usd_per_hour((1, queue.gpus)) * duration_s / 3600 if price else None,
        jobs=summaries,
        bound_by=max(summaries, key=lambda job: job.count * job.alone_s).bound_by,
        certainty=least_certain([job.certainty for job in summaries]),
        warnings=list(dict.fromkeys(text for plan in plans for text in plan.warnings)),
        record=plans[0].record,
    )
