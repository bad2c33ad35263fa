"""Whether a design meets the targets on given requests, with as little simulation as it takes."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...estimators.serving.step import PS_PER_S
from ...models.scenarios.serving import Targets
from ...models.serving.engines import SchedulerConfig
from ...models.traffic.workloads import Workload
from ...sim.serving.cluster import simulate
from ...sim.serving.design import Design
from ...sim.serving.run import Run, judged_requests
from ..search import first_passing

_PEAK_SHARE = 0.15
_FEWEST_FOR_A_PEAK = 8000  # requests; a shorter workload is quick enough whole
_PEAK_MARGIN = 1.25  # a peak run alone differs a little from the same requests in their place
_PEAK_MISSES = 0.9  # of those allowed; the rest of the workload has some too
_LOAD_STEP = 1.02
STRATIFIED_REQUESTS = 32_000
_STRETCHES, _PEAK_STRETCHES = 16, 6


class Failure(NamedTuple):
    """A layout's miss, which settles some of its other trials without a run."""

    replicas: int
    limits: SchedulerConfig
    missed: list[str]

    def implies(self, replicas: int, limits: SchedulerConfig) -> list[str]:
        """A smaller token budget only delays first tokens; a larger one, only the later ones."""
        if replicas > self.replicas:
            return []
        larger = limits.max_batched_tokens - self.limits.max_batched_tokens
        more = limits.max_num_seqs - self.limits.max_num_seqs
        no_better = {"ttft": larger <= 0 and more <= 0, "tpot": larger >= 0 and more >= 0}
        return [name for name in self.missed if no_better.get(name)]


def trial(design: Design, workload: Workload, targets: Targets) -> tuple[list[str], Run]:
    """The missed targets, and the run that shows it. Most that fail do so at the peak."""
    return lost_at_peak(design, workload, targets) or whole_trial(design, workload, targets)


def whole_trial(
    design: Design, workload: Workload, targets: Targets, record: bool = False
) -> tuple[list[str], Run]:
    """The missed targets and the run, which ends early if too many requests miss."""
    names, run = _until_lost(design, workload, workload, targets, 1, record)
    return names or run.missed(targets), run


def lost_at_peak(
    design: Design, workload: Workload, targets: Targets
) -> tuple[list[str], Run] | None:
    """The targets that a long trace's busiest stretch is enough to lose, if any, and its run."""
    if not has_peak(workload):
        return None
    names, run = _until_lost(design, _peak(workload), workload, targets, _PEAK_MARGIN)
    return (names, run) if names else None


def missed_at_peak(design: Design, workload: Workload, targets: Targets) -> list[str]:
    """The targets that a long trace would probably miss, judged by its busiest stretch alone."""
    return _until_lost(design, _peak(workload), workload, targets, _PEAK_MISSES)[0]


def has_peak(workload: Workload) -> bool:
    """Whether it is a trace so long that its busiest stretch is worth trying first."""
    is_long = len(workload) >= _FEWEST_FOR_A_PEAK
    is_trace = workload.is_periodic or not workload.is_steady
    return bool(is_long and workload.rate_per_s and is_trace)


def lost_targets(
    run: Run, targets: Targets, whole: Workload | None = None, margin: float = 1
) -> list[str]:
    """The targets that `margin` times as many requests have missed as may in the `whole`, which by
    default is the run's own workload. The run need not be finished."""
    return [
        name
        for name, count in run.miss_counts(targets).items()
        if count > margin * targets.allowed_misses(judged_requests(whole or run.workload, name))
    ]


def lost_early(run: Run, targets: Targets) -> list[str]:
    """The targets that lasting traffic has lost already in its warm-up.

    An open system that starts empty only gets busier, unless it has caches to warm.
    """
    workload = run.workload
    has_caches = workload.traits.blocks or workload.traits.adapters is not None
    is_warming = workload.is_steady and not run.is_measuring
    if has_caches or workload.concurrency or not is_warming:
        return []
    return lost_targets(replace(run, workload=replace(workload, measured=slice(None))), targets)


def _until_lost(
    design: Design,
    requests: Workload,
    whole: Workload,
    targets: Targets,
    margin: float,
    record: bool = False,
) -> tuple[list[str], Run]:
    def is_lost(run: Run, _: int) -> bool:
        return bool(lost_targets(run, targets, whole, margin))

    run = simulate(design, requests, record=record, watch=is_lost)
    return lost_targets(run, targets, whole, margin), run


def waits_for_prefill(run: Run) -> bool:
    """Whether the latest first tokens lost more time in the prefill pool than after it."""
    sent = ~np.isnan(run.queued_s)
    first_s = np.fmin(run.first_token_s, run.now_s)[sent]
    prefilled_s = np.fmin(np.frombuffer(run.metrics.prefilled_ps)[sent] / PS_PER_S, first_s)
    waits_s = first_s - run.queued_s[sent]
    latest = waits_s >= np.quantile(waits_s, 0.98)
    return bool(2 * (first_s - prefilled_s)[latest].sum() < waits_s[latest].sum())


def _peak(workload: Workload) -> Workload:
    """The stretch in which tokens arrive fastest."""
    size = int(_PEAK_SHARE * len(workload))
    tokens, arrival_s = workload.total_tokens.cumsum(), workload.arrival_s
    spans_s = np.maximum(arrival_s[size:] - arrival_s[:-size], 1e-9)
    start = int(np.argmax((tokens[size:] - tokens[:-size]) / spans_s))
    return workload.excerpt(start, start + size)


def stratified_sample(workload: Workload) -> Workload:
    """Stretches of a long workload, joined end to end, each weighted by how many it stands for.

    The busiest stretches stand for themselves; the others are spread evenly by how busy they are.
    """
    size = STRATIFIED_REQUESTS // _STRETCHES
    if len(workload) <= STRATIFIED_REQUESTS:
        return workload
    starts = np.minimum(np.arange(0, len(workload), size), len(workload) - size)
    tokens, arrival_s = workload.total_tokens.cumsum(), workload.arrival_s
    spans_s = np.maximum(arrival_s[starts + size - 1] - arrival_s[starts], 1e-9)
    by_load = starts[
        np.argsort((tokens[starts] - tokens[starts + size - 1]) / spans_s, kind="stable")
    ]
    groups = [
        *by_load[:_PEAK_STRETCHES, None],
        *np.array_split(by_load[_PEAK_STRETCHES:], _STRETCHES - _PEAK_STRETCHES),
    ]
    chosen = sorted((group[len(group) // 2], len(group)) for group in groups)
    picked = np.concatenate([np.arange(start, start + size) for start, _ in chosen])
    first, last = np.searchsorted(
        np.sort(picked), workload.measured.indices(len(workload))[:2]
    ).tolist()
    return Workload(
        np.diff(arrival_s, prepend=0)[picked].cumsum(),
        workload.input_tokens[picked],
        workload.output_tokens[picked],
        slice(first, last),
        workload.concurrency,
        weights=np.repeat([float(count) for _, count in chosen], size),
        traits=workload.traits.take(picked),
    )


def load_at(rung: int, least: float) -> float:
    """Rung 0 is the least load, and each below it is 2% more.

    Loads have three digits, so that what is printed is what was simulated.
    """
    return float(f"{least * _LOAD_STEP**-rung:.3g}")


def rung_of(load: float, least: float) -> int:
    return -int(math.log(max(load, least) / least, _LOAD_STEP) + 0.01)


def largest_load(
    passes: Callable[[float], bool], guess: float, most: float, close: bool = False
) -> float:
    """The largest factor from 1 to `most` that passes. `close` says that the guess is near."""
    found = first_passing(
        lambda n: passes(load_at(n, 1)), rung_of(most, 1), 0, rung_of(guess, 1), 1 if close else 2
    )
    return load_at(found or 0, 1)


def loaded(workload: Workload, factor: float) -> Workload:
    """With the rate, or the number of clients, multiplied."""
    if workload.concurrency:
        return replace(workload, concurrency=math.ceil(workload.concurrency * factor - 1e-9))
    return replace(workload, arrival_s=workload.arrival_s / factor)
