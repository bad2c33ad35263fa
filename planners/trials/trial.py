"""One simulation of a design against latency targets, which stops as soon as it has failed."""

from dataclasses import dataclass, replace

from ...models.scenarios.serving import Targets
from ...models.traffic.workloads import Traffic, Workload
from ...sim.metrics.results import distribution
from ...sim.serving.cluster import simulate
from ...sim.serving.design import Design
from ...sim.serving.run import Run, judged_requests
from .sampling import peak_window

# A peak that runs alone differs a little from the same requests within the trace, so it rules a
# design out only if it has this many times the late requests that the whole trace may have.
_PEAK_MARGIN = 1.25


@dataclass(frozen=True)
class Trial:
    """The names of the targets that a design missed, and the run that shows it."""

    missed: list[str]
    run: Run


@dataclass(frozen=True)
class SteadyTrial(Trial):
    """A steady-state trial. `traffic` has the warm-up and the length that reproduce its run."""

    traffic: Traffic


def run_trial(design: Design, workload: Workload, targets: Targets, record: bool = False) -> Trial:
    """Simulates the whole workload, unless too many requests are late before its end."""
    stop = EarlyStop(targets)
    run = simulate(design, workload, record=record, watch=stop)
    return Trial(stop.missed or failed(run, targets) or run.missed(targets), run)


def failure_at_peak(
    design: Design, workload: Workload, targets: Targets, margin: float = _PEAK_MARGIN
) -> Trial | None:
    """Returns a trial of a long trace's peak if that alone fails the whole trace, or else None.

    Most designs that fail do so at the peak, which takes a fraction of the time to simulate.
    """
    if (peak := peak_window(workload)) is None:
        return None
    stop = EarlyStop(targets, workload, margin)
    run = simulate(design, peak, record=False, watch=stop)
    missed = stop.missed or failed(run, targets, workload, margin)
    return Trial(missed, run) if missed else None


def quick_trial(design: Design, workload: Workload, targets: Targets) -> Trial:
    """Tries the peak first, and the whole workload only if the peak does not decide."""
    return failure_at_peak(design, workload, targets) or run_trial(design, workload, targets)


def percentile_ms(run: Run, latency: str, targets: Targets) -> float | None:
    """Returns a finished run's "ttft" or "tpot" at the targets' percentile."""
    return distribution(run.latencies_s[latency] * 1e3, targets.percentile)[
        f"p{targets.percentile:g}"
    ]


def failed(
    run: Run, targets: Targets, whole: Workload | None = None, margin: float = 1
) -> list[str]:
    """Names the targets that a run, which need not be finished, can no longer meet.

    A target has failed once `margin` times as many requests are late as its percentile allows in
    `whole`, which is the run's own workload by default.
    """
    return [
        name
        for name, count in run.miss_counts(targets).items()
        if count > margin * _allowed(targets, whole or run.workload, name)
    ]


class EarlyStop:
    """A `Watch` that stops a run once it has `failed`, and keeps the targets that it `missed`.

    It must be quick, so it counts only what is late without the front end's time. A run that it
    lets end may therefore still have failed.
    """

    def __init__(self, targets: Targets, whole: Workload | None = None, margin: float = 1) -> None:
        self.missed: list[str] = []
        self._targets = targets
        self._whole = whole
        self._margin = margin

    def __call__(self, run: Run, sent: int) -> bool:
        workload = run.workload
        start, stop, _ = workload.measured.indices(len(workload))
        if sent <= start and _only_gets_busier(workload):
            # Nothing is measured yet. It has failed if the warm-up's misses are too many already.
            workload = replace(workload, measured=slice(None))
            start, stop = 0, len(workload)
        self.missed = [
            name
            for name, count in run.least_miss_counts(self._targets, start, min(sent, stop)).items()
            if count
            and count > self._margin * _allowed(self._targets, self._whole or workload, name)
        ]
        return bool(self.missed)


def _allowed(targets: Targets, workload: Workload, latency: str) -> int:
    return targets.allowed_misses(judged_requests(workload, latency))


def _only_gets_busier(workload: Workload) -> bool:
    """An open system that starts empty does, unless it has caches to warm."""
    has_caches = workload.traits.blocks or workload.traits.adapters is not None
    return workload.is_steady and not (has_caches or workload.concurrency)
