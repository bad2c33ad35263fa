"""Samples of a long trace or of a large deployment, and the levels at which a load is tried."""

import math
from dataclasses import replace

import numpy as np

from ...models.traffic.workloads import Workload
from ...sim.serving.design import Design

STRATIFIED_REQUESTS = 32_000  # A longer trace is screened on a stratified sample of this size.
_WINDOWS = 16  # The stratified sample consists of this many windows of consecutive requests.
_PEAK_WINDOWS = 6  # This many of them are the trace's busiest windows.
_PEAK_SHARE = 0.15  # A trace's peak holds this share of its requests.
_MIN_REQUESTS_FOR_PEAK = 8000  # A shorter trace is quick enough to simulate whole.
_PART_REPLICAS = 16  # A router evens the load out over so many replicas about as well as over more.
_LOAD_STEP = 1.02  # Neighbouring load levels differ by this factor.


def peak_window(workload: Workload) -> Workload | None:
    """Returns the requests during which tokens arrive fastest, or None if not a long trace."""
    if len(workload) < _MIN_REQUESTS_FOR_PEAK or not workload.rate_per_s or workload.is_steady:
        return None
    size = int(_PEAK_SHARE * len(workload))
    tokens = workload.total_tokens.cumsum()
    spans_s = np.maximum(workload.arrival_s[size:] - workload.arrival_s[:-size], 1e-9)
    start = int(np.argmax((tokens[size:] - tokens[:-size]) / spans_s))
    return workload.excerpt(start, start + size)


def stratified_sample(workload: Workload) -> Workload:
    """Returns windows of a long trace, joined end to end. A short trace is returned whole.

    The trace is cut into windows, which are ranked by their token rate. Each of the busiest is its
    own stratum, because tail latency is decided there. The others form equal strata, and the median
    window of each stratum is weighted by the number of windows that it stands for.
    """
    if len(workload) <= STRATIFIED_REQUESTS:
        return workload
    size = STRATIFIED_REQUESTS // _WINDOWS
    starts = np.minimum(np.arange(0, len(workload), size), len(workload) - size)
    ends = starts + size - 1
    tokens = workload.total_tokens.cumsum()
    arrival_s = workload.arrival_s
    tokens_per_s = (tokens[ends] - tokens[starts]) / np.maximum(
        arrival_s[ends] - arrival_s[starts], 1e-9
    )
    busiest_first = starts[np.argsort(-tokens_per_s, kind="stable")]
    strata = [
        *busiest_first[:_PEAK_WINDOWS, None],
        *np.array_split(busiest_first[_PEAK_WINDOWS:], _WINDOWS - _PEAK_WINDOWS),
    ]
    chosen = sorted((stratum[len(stratum) // 2], len(stratum)) for stratum in strata)
    picked = np.concatenate([np.arange(start, start + size) for start, _ in chosen])
    measured = np.searchsorted(np.sort(picked), workload.measured.indices(len(workload))[:2])
    return Workload(
        np.diff(arrival_s, prepend=0)[picked].cumsum(),
        workload.input_tokens[picked],
        workload.output_tokens[picked],
        slice(*measured.tolist()),
        workload.concurrency,
        weights=np.repeat([float(windows) for _, windows in chosen], size),
        traits=workload.traits.take(picked),
    )


def part_of(design: Design) -> tuple[Design, float]:
    """Returns a part of a large deployment that behaves like the whole, and its share of the load.

    A warm-up grows with the replicas, so the whole of a large one is slow to simulate. Two pools
    keep their ratio as nearly as whole replicas allow, and neither gets less than its share.
    """
    counts = np.array([pool.replicas for pool in design.pools])
    if counts.min() < 2 * _PART_REPLICAS:
        return design, 1.0
    parts = np.round(np.outer(np.arange(_PART_REPLICAS, 2 * _PART_REPLICAS), counts / counts.min()))
    shares = parts / counts
    best = int(np.argmin(shares.max(axis=1) / shares.min(axis=1)))
    return design.sized(*map(int, parts[best])), float(shares[best].max())


def scale_load(workload: Workload, factor: float) -> Workload:
    """Multiplies the arrival rate by `factor`, or in a closed loop the number of clients."""
    if workload.concurrency:
        return replace(workload, concurrency=math.ceil(workload.concurrency * factor - 1e-9))
    return replace(workload, arrival_s=workload.arrival_s / factor)


def load_at(level: int, lightest: float) -> float:
    """Returns the load at a level. Level 0 is `lightest`, and each lower level is 2% heavier.

    Higher levels are therefore easier to serve, as `first_passing` expects. Loads are rounded to
    three digits, so that the load that is printed is the one that was simulated.
    """
    return float(f"{lightest * _LOAD_STEP**-level:.3g}")


def level_of(load: float, lightest: float) -> int:
    """Returns the heaviest level whose load does not exceed `load`. It inverts `load_at`."""
    return -int(math.log(max(load, lightest) / lightest, _LOAD_STEP) + 0.01)
