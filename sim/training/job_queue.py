"""A first-come, first-served queue of whole jobs, several of which may share a GPU."""

import math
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


@dataclass(eq=False)
class _Run:
    """A job on its GPU. While it runs, `end_s` is when it would end at its present speed."""

    job: QueuedJob
    start_s: float = 0
    end_s: float = 0
    slowdown: float = 1  # by the other jobs on its GPU


def _busy_share(gpu: list[_Run]) -> float:
    return sum(run.job.busy_share for run in gpu)


def _reschedule(gpu: list[_Run], now_s: float) -> None:
    """Move the ends of a GPU's jobs, after one has joined or left them."""
    slowdowns = mva_slowdowns([[run.job.busy_share] for run in gpu]) if gpu else []
    for run, slowdown in zip(gpu, slowdowns, strict=True):
        run.end_s = now_s + (run.end_s - now_s) * slowdown / run.slowdown
        run.slowdown = slowdown


def _run_until(running: list[list[_Run]], now_s: float) -> None:
    """Take the jobs that have ended by this time off their GPUs, in the order of their ends."""
    for gpu in running:
        while gpu and (first := min(gpu, key=lambda run: run.end_s)).end_s <= now_s:
            gpu.remove(first)
            _reschedule(gpu, first.end_s)


def run_queue(
    jobs: list[QueuedJob], gpus: int, memory_bytes: float, rule: AdmissionConfig
) -> tuple[list[float], list[float]]:
    """Return each job's start and end in seconds. It takes the least busy GPU that admits it."""

    def admits(gpu: list[_Run], job: QueuedJob) -> bool:
        if not gpu or rule.admission == "exclusive":
            return not gpu
        fits = job.peak_bytes + sum(run.job.peak_bytes for run in gpu) <= memory_bytes
        has_time = _busy_share(gpu) + job.busy_share <= rule.most_busy
        return fits and (rule.admission == "memory" or has_time)

    runs = list(map(_Run, jobs))
    running: list[list[_Run]] = [[] for _ in jobs[:gpus]]
    now_s = 0.0
    for run in sorted(runs, key=lambda run: run.job.at_s):
        now_s = max(now_s, run.job.at_s)
        _run_until(running, now_s)
        while not (admitting := [gpu for gpu in running if admits(gpu, run.job)]):
            now_s = min(other.end_s for gpu in running for other in gpu)
            _run_until(running, now_s)
        run.start_s = now_s
        run.end_s = now_s + run.job.time_s
        gpu = min(admitting, key=_busy_share)
        gpu.append(run)
        _reschedule(gpu, now_s)
    _run_until(running, math.inf)
    return [run.start_s for run in runs], [run.end_s for run in runs]
