"""Queued jobs that take turns on the GPUs that admit them."""

import math
from collections import deque
from typing import NamedTuple

from ...estimators.serving.power import mva_slowdowns
from ...models.scenarios.fleet_options import AdmissionConfig


class QueuedJob(NamedTuple):
    """Of a job that has a GPU to itself."""

    at_s: float
    time_s: float
    busy_share: float
    peak_bytes: float


def run_queue(
    jobs: list[QueuedJob], gpus: int, memory_bytes: float, rule: AdmissionConfig
) -> tuple[list[float], list[float]]:
    """Each job's start and end. They start in order of arrival, on the least busy GPU."""
    starts_s, ends_s = [0.0] * len(jobs), [0.0] * len(jobs)
    queue, now_s = deque(sorted(range(len(jobs)), key=lambda index: jobs[index].at_s)), 0.0
    running: list[dict[int, float]] = [{} for _ in range(min(gpus, len(jobs)))]  # time left, alone
    paces = [1.0] * len(jobs)

    def busy(gpu: dict[int, float]) -> float:
        return sum(jobs[index].busy_share for index in gpu)

    def admits(gpu: dict[int, float], job: QueuedJob) -> bool:
        if not gpu or rule.admission == "exclusive":
            return not gpu
        fits = job.peak_bytes + sum(jobs[index].peak_bytes for index in gpu) <= memory_bytes
        return fits and (rule.admission == "memory" or busy(gpu) + job.busy_share <= rule.most_busy)

    def share(gpu: dict[int, float]) -> None:
        for index, factor in zip(
            gpu, mva_slowdowns([[jobs[i].busy_share] for i in gpu]), strict=True
        ):
            paces[index] = 1 / factor

    while queue or any(running):
        while queue and (job := jobs[queue[0]]).at_s <= now_s:
            if (gpu := min((g for g in running if admits(g, job)), key=busy, default=None)) is None:
                break
            gpu[index := queue.popleft()], starts_s[index] = job.time_s, now_s
            share(gpu)
        next_s = min(
            (now_s + s / paces[i] for g in running for i, s in g.items()), default=math.inf
        )
        if queue and jobs[queue[0]].at_s > now_s:
            next_s = min(next_s, jobs[queue[0]].at_s)
        for gpu in running:
            done = [
                index for index, left_s in gpu.items() if now_s + left_s / paces[index] <= next_s
            ]
            for index in gpu:
                gpu[index] -= (next_s - now_s) * paces[index]
            for index in done:
                ends_s[index] = next_s
                del gpu[index]
            if done and gpu:
                share(gpu)
        now_s = next_s
    return starts_s, ends_s
