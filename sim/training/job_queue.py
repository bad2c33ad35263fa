"""A first-come, first-served queue of whole jobs, several of which may share a GPU."""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from ...estimators.serving.power import mva_slowdowns
from ...models.scenarios.fleet_options import AdmissionConfig


class QueuedJob(NamedTuple):
    """When a job arrives, and what it takes on a GPU of its own."""

    at_s: float
    time_s: float
    busy_share: float  # of its time, in which it keeps the GPU busy
    peak_bytes: float


@dataclass
class _Running:
    index: int
    job: QueuedJob
    left_s: float  # the time that it would still take alone
    speed: float = 1  # as a share of its speed alone


def _busy_share(gpu: list[_Running]) -> float:
    return sum(each.job.busy_share for each in gpu)


def _set_speeds(gpu: list[_Running]) -> None:
    slowdowns = mva_slowdowns([[each.job.busy_share] for each in gpu])
    for each, slowdown in zip(gpu, slowdowns, strict=True):
        each.speed = 1 / slowdown


def run_queue(
    jobs: list[QueuedJob], gpus: int, memory_bytes: float, rule: AdmissionConfig
) -> tuple[list[float], list[float]]:
    """Return each job's start and end in seconds. It takes the least busy GPU that admits it."""

    def admits(gpu: list[_Running], job: QueuedJob) -> bool:
        if not gpu or rule.admission == "exclusive":
            return not gpu
        fits = job.peak_bytes + sum(each.job.peak_bytes for each in gpu) <= memory_bytes
        has_time = _busy_share(gpu) + job.busy_share <= rule.most_busy
        return fits and (rule.admission == "memory" or has_time)

    starts_s = [0.0] * len(jobs)
    ends_s = starts_s.copy()
    queue = deque(sorted(enumerate(jobs), key=lambda pair: pair[1].at_s))
    running: list[list[_Running]] = [[] for _ in jobs[:gpus]]
    now_s = 0.0
    while queue or any(running):
        next_s = math.inf  # the time of the next arrival or completion
        while queue:
            index, job = queue[0]
            if job.at_s > now_s:
                next_s = job.at_s
                break
            if not (admitting := [gpu for gpu in running if admits(gpu, job)]):
                break
            queue.popleft()
            starts_s[index] = now_s
            gpu = min(admitting, key=_busy_share)
            gpu.append(_Running(index, job, job.time_s))
            _set_speeds(gpu)
        ends = {each.index: now_s + each.left_s / each.speed for gpu in running for each in gpu}
        next_s = min([next_s, *ends.values()])
        for gpu in running:
            for each in gpu:
                each.left_s -= (next_s - now_s) * each.speed
                ends_s[each.index] = next_s
            staying = [each for each in gpu if ends[each.index] > next_s]
            if len(staying) < len(gpu):
                gpu[:] = staying
                if gpu:
                    _set_speeds(gpu)
        now_s = next_s
    return starts_s, ends_s
