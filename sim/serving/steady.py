"""The steady state of traffic that goes on for ever.

A simulation starts empty, so its first requests see an idle system with cold caches. They are a
*warm-up*, and are not measured. How long that must be depends on the design, so the run decides.
When its first measured request arrives, the warm-up must pass three tests:

1. The batches have filled: it lasted five mean service times. By Little's law, that is five times
   as many requests as run at once.
2. The caches are warm: each replica has seen each prefix and adapter that it can keep five times.
3. Nothing drifts: no backlog is draining, and the requests in the system, a standing queue and the
   prompt tokens computed have all levelled off, by the MSER rule or to within a tenth.

If one fails, the run starts again with a warm-up at least twice as long. A backlog that grows needs
only the first two, since more time cannot help it; `Run.overloaded` then reports it.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...models.base.ops import Floats
from ...models.base.units import GIB
from ...models.hardware.tiers import TIERS
from ...models.traffic.workloads import MAX_GENERATED_REQUESTS, RequestSource, Traffic, Workload
from .clients import Watch
from .cluster import simulate
from .design import Design
from .run import Run

WARM_UP_SERVICE_TIMES = 5  # the least length of a warm-up
USES_TO_WARM = 5  # of each prefix or adapter on each replica; it is then unseen once in 150 times
MAX_REQUESTS_TO_WARM = 20_000  # the most that cold caches can ask for
_MAX_WARM_UP = 1_000_000  # requests; only a fleet that is still filling gets over 100,000
_POINTS = 40  # at which the warm-up is sampled
_MIN_REQUESTS_FOR_A_TREND = 200
_NOTABLE_DRIFT = 0.1  # between the last two quarters of the warm-up


class SteadyRun(NamedTuple):
    """A run, and the traffic with the counts that make the same run again."""

    traffic: Traffic
    run: Run


def run_steady(
    design: Design,
    source: RequestSource,
    traffic: Traffic,
    seed: int,
    leap: bool = True,
    record: bool = True,
    watch: Watch | None = None,
    requests_for: Callable[[float], int] | None = None,
) -> SteadyRun:
    """As `simulate`, but open-ended traffic is run again until its warm-up is long enough.

    `requests_for` gives the fewest requests to measure, from those that arrive in a service time.
    """
    is_examined = traffic.warm_up == 0  # which turns the tests off
    longer = traffic

    def must_restart(run: Run) -> bool:
        nonlocal is_examined, longer
        if not is_examined and run.workload.is_steady and run.is_measuring:
            is_examined = True
            longer = _lengthened(design, traffic, run, requests_for)
        return longer is not traffic

    def stops(run: Run, sent: int) -> bool:
        return must_restart(run) or bool(watch and watch(run, sent))

    run = simulate(design, source.workload(traffic, seed), leap, record, stops)
    if not must_restart(run):  # a short run may end before it is ever watched
        return SteadyRun(with_warm_up_of(traffic, run), run)
    return run_steady(design, source, longer, seed, leap, record, watch, requests_for)


def with_warm_up_of(traffic: Traffic, run: Run) -> Traffic:
    """The traffic with this run's warm-up, so that designs that settle as soon get its requests."""
    return replace(traffic, warm_up=run.workload.warm_up) if run.workload.is_steady else traffic


def settled_workload(design: Design, traffic: Traffic, seed: int) -> Workload:
    """The requests that `run_steady` would run, found by simulating only their warm-up."""
    source = RequestSource(traffic, contents=design.contents)
    steady = run_steady(
        design, source, traffic, seed, record=False, watch=lambda run, _: run.is_measuring
    )
    return steady.run.workload


def _lengthened(
    design: Design, traffic: Traffic, run: Run, requests_for: Callable[[float], int] | None
) -> Traffic:
    """The traffic to run instead, or the same object if this run is long enough."""
    warm_up = _WarmUp(run)
    shortfall = warm_up.shortfall(_requests_to_warm(design, traffic))
    to_fill = round(WARM_UP_SERVICE_TIMES * warm_up.service_requests)
    enough = min(max(MAX_GENERATED_REQUESTS, to_fill), _MAX_WARM_UP)
    if shortfall > 1 and warm_up.requests < enough:
        # Doubling lets the trials of a search share their samples.
        factor = 2 ** math.ceil(math.log2(min(shortfall, 16)))
        longest = _MAX_WARM_UP if enough > MAX_GENERATED_REQUESTS else enough
        traffic = replace(traffic, warm_up=min(factor * warm_up.requests, longest))
    if requests_for and not warm_up.is_overloaded:
        requests = requests_for(warm_up.service_requests)
        if requests > run.workload.measured_count:
            traffic = replace(traffic, requests=requests)
    return traffic


class _WarmUp:
    """What a run shows up to the arrival of its first measured request."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.requests = run.workload.warm_up
        end_s = np.nanmin(run.queued_s[self.requests :])
        times_s = np.linspace(0, end_s, _POINTS + 1)[1:]
        queued, admitted, finished = (
            np.searchsorted(np.sort(events_s[: self.requests]), times_s).astype(float)
            for events_s in (run.queued_s, run.admitted_s, run.finished_s)
        )
        self._admitted = int(admitted[-1])
        self._waiting = queued - admitted
        self._running = admitted - finished

        last_quarter = slice(-_POINTS // 4, None)
        running = float(self._running[last_quarter].mean())
        # By Little's law, `running` requests arrive in one service time. A batch holds mostly long
        # answers, so with a heavy tail the time that counts is the mean residual one, which is
        # (1 + cv^2) / 2 times the mean.
        outputs = run.workload.output_tokens
        cv = float(outputs.std() / outputs.mean())
        self.service_requests = running * max(1, (1 + cv**2) / 2)
        # A backlog is more requests waiting than running. A shorter queue is normal while it fills.
        self._has_backlog = self._waiting[last_quarter].min() > max(running, 2)
        is_open_loop = not run.workload.concurrency
        self.is_overloaded = is_open_loop and self._has_backlog and _drift(self._waiting) > 0

    def shortfall(self, requests_to_warm: int) -> float:
        """About how many times longer it should have been; at most 1 if it passes the tests."""
        workload = self._run.workload
        filling = WARM_UP_SERVICE_TIMES * self.service_requests / self.requests
        cold = requests_to_warm / max(self._admitted, 1)
        # A trace has trends of its own, and a closed loop has a fixed population.
        can_settle = not (self.is_overloaded or workload.is_periodic or workload.concurrency)
        is_drifting = can_settle and self.requests >= _MIN_REQUESTS_FOR_A_TREND and self._drifts()
        return max(filling, cold, 2 if is_drifting else 0)

    def _drifts(self) -> bool:
        """Whether a backlog is draining, or the population or the cache's misses still move."""
        if self._has_backlog:
            return True
        run = self._run
        series = [self._running + self._waiting]
        if self._waiting[_POINTS // 2 :].min() > 2:  # a standing queue must have levelled off too
            series.append(self._waiting)
        if run.workload.traits.blocks and self._admitted >= _POINTS:
            order = np.argsort(run.admitted_s[: self.requests], kind="stable")
            computed = run.workload.input_tokens - run.metrics.cached_tokens
            batches = np.array_split(computed[order[: self._admitted]], _POINTS)
            series.append(np.array([batch.mean() for batch in batches]))
        return any(
            mser_truncation(values) > _POINTS // 2 and abs(_drift(values)) > _NOTABLE_DRIFT
            for values in series
        )


def mser_truncation(values: Floats) -> int:
    """How many leading values to drop so that the mean of the rest has the least standard error.

    This is the marginal standard error rule (White, 1997). A cut beyond the middle means that the
    series ended before its transient did. The last quarter is always kept.
    """
    backwards = (values - values[-1])[::-1]  # so that a constant end has exactly no variance
    kept = np.arange(1, len(values) + 1)
    variances = (backwards**2).cumsum() / kept - (backwards.cumsum() / kept) ** 2
    return int(np.argmin((variances / kept)[::-1][: len(values) * 3 // 4 + 1]))


def _drift(values: Floats) -> float:
    """The change from the third quarter's mean to the last quarter's, as a share of the larger."""
    *_, third, last = (float(quarter.mean()) for quarter in np.array_split(values, 4))
    return (last - third) / max(third, last, 1)


def _requests_to_warm(design: Design, traffic: Traffic) -> int:
    """The requests after which every replica has met the prefixes and adapters that it can keep."""
    sharing = traffic.shared
    entrance = design.pools[-1]
    config = entrance.config
    kinds = float(sharing.adapters)
    if sharing.shared_prefix_tokens and config.mechanisms.cache.prefix_caching:
        tier_bytes = max(config.tier(name).cache_gib for name in TIERS) * GIB
        tier_tokens = tier_bytes / max(config.state.token_bytes * config.gpus, 1)
        kept = max(entrance.kv_pool.tokens, tier_tokens) / sharing.shared_prefix_tokens
        kinds = min((sharing.prefix_groups or 1) * max(kinds, 1), kept)
    return min(round(USES_TO_WARM * kinds * entrance.replicas), MAX_REQUESTS_TO_WARM)
