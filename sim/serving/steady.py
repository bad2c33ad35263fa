"""Runs of lasting traffic in its steady state.

How long a design takes to settle depends on the design, so the run itself decides. When its first
measured request arrives, the warm-up is examined. If the batches were still filling, a cache was
still cold or a backlog was still draining, the run starts again with a longer warm-up.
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
from .cluster import Watch, simulate
from .design import Design
from .run import Run

WARM_UP_SERVICE_TIMES = 5  # the least length of a warm-up
USES_TO_WARM = 5  # of each prefix or adapter on each replica; it is then unseen once in 150 times
MAX_REQUESTS_TO_WARM = 20_000  # requests
_LONGEST = 1_000_000  # requests of warm-up; only a fleet that is still filling gets over 100,000
_POINTS = 40  # at which the warm-up is sampled
_FEWEST_FOR_A_TREND = 200  # requests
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
    """Simulates the traffic, after a warm-up that is long enough if the traffic is lasting.

    `requests_for` gives the fewest requests to measure, from those that arrive in a service time.
    """
    while True:
        workload = source.workload(traffic, seed)
        examiner = _Examiner(design, traffic, watch, requests_for)
        run = simulate(design, workload, leap, record, examiner.stops)
        longer = examiner.longer_traffic(run)
        if longer is None:
            return SteadyRun(with_warm_up_of(traffic, run), run)
        traffic = longer


def with_warm_up_of(traffic: Traffic, run: Run) -> Traffic:
    """The traffic with this run's warm-up, so that designs that settle as soon get its requests."""
    return replace(traffic, warm_up=run.workload.warm_up) if run.workload.is_steady else traffic


def settled_workload(design: Design, traffic: Traffic, seed: int) -> Workload:
    """The requests that `run_steady` would run, found by simulating only their warm-up."""
    source = RequestSource(traffic)
    steady = run_steady(
        design, source, traffic, seed, record=False, watch=lambda run, _: run.is_measuring
    )
    return steady.run.workload


class _Examiner:
    """Watches one run, and examines its warm-up as soon as that is over."""

    def __init__(
        self,
        design: Design,
        traffic: Traffic,
        watch: Watch | None,
        requests_for: Callable[[float], int] | None,
    ) -> None:
        self._design = design
        self._traffic = traffic
        self._watch = watch
        self._requests_for = requests_for
        self._is_examined = traffic.warm_up == 0
        self._longer: Traffic | None = None

    def stops(self, run: Run, sent: int) -> bool:
        """Whether the run should stop, to start again or because its own watcher says so."""
        return bool(self.longer_traffic(run) or (self._watch and self._watch(run, sent)))

    def longer_traffic(self, run: Run) -> Traffic | None:
        """The traffic to run instead, or None if this run will do as far as it has gone."""
        if not self._is_examined and run.workload.is_steady and run.is_measuring:
            self._is_examined = True
            self._longer = self._lengthened(run)
        return self._longer

    def _lengthened(self, run: Run) -> Traffic | None:
        warm_up, traffic = WarmUp(run), self._traffic
        shortfall = warm_up.shortfall(_requests_to_warm(self._design, traffic))
        most = min(
            max(MAX_GENERATED_REQUESTS, round(WARM_UP_SERVICE_TIMES * warm_up.service_requests)),
            _LONGEST,
        )
        if shortfall > 1 and warm_up.requests < most:
            # Doubling lets the trials of a search share their samples.
            factor = 2 ** math.ceil(math.log2(min(shortfall, 16)))
            longest = _LONGEST if most > MAX_GENERATED_REQUESTS else most
            traffic = replace(traffic, warm_up=min(factor * warm_up.requests, longest))
        if self._requests_for and not warm_up.is_overloaded:
            requests = self._requests_for(warm_up.service_requests)
            if requests > run.workload.measured_count:
                traffic = replace(traffic, requests=requests)
        return None if traffic is self._traffic else traffic


class WarmUp:
    """What a run shows up to the arrival of its first measured request."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.requests = run.workload.warm_up
        end_s = float(np.nanmin(run.queued_s[self.requests :]))
        times_s = np.linspace(0, end_s, _POINTS + 1)[1:]

        def counted(events_s: Floats) -> Floats:
            return np.searchsorted(np.sort(events_s[: self.requests]), times_s).astype(float)

        admitted = counted(run.admitted_s)
        self._admitted = int(admitted[-1])
        self._waiting = counted(run.queued_s) - admitted
        self._running = admitted - counted(run.finished_s)

    @property
    def running(self) -> float:
        """The mean number of admitted and unfinished requests, in the last quarter."""
        return float(self._running[-_POINTS // 4 :].mean())

    @property
    def service_requests(self) -> float:
        """The requests that arrive in one service time, which by Little's law is `running`.

        A batch holds mostly long answers, so with a heavy tail the time that counts is the mean
        residual one, which is (1 + cv^2) / 2 times the mean.
        """
        outputs = self._run.workload.output_tokens
        cv = float(outputs.std() / outputs.mean())
        return self.running * max(1, (1 + cv**2) / 2)

    @property
    def _has_backlog(self) -> bool:
        """Whether more requests wait than run. Shorter queues are normal while a fleet fills."""
        return bool(self._waiting[-_POINTS // 4 :].min() > max(self.running, 2))

    @property
    def is_overloaded(self) -> bool:
        """Whether a backlog is growing. Once the caches are warm, more time cannot help it."""
        is_open = not self._run.workload.concurrency
        return is_open and self._has_backlog and _drift(self._waiting) > 0

    def shortfall(self, requests_to_warm: int) -> float:
        """About how many times longer it should have been; at most 1 if the run has settled."""
        workload = self._run.workload
        cold = requests_to_warm / max(self._admitted, 1)
        filling = WARM_UP_SERVICE_TIMES * self.service_requests / self.requests
        if self.is_overloaded:
            return max(cold, filling)
        # A trace has trends of its own, and a closed loop has a fixed population.
        can_drift = not (workload.is_periodic or workload.concurrency)
        is_drifting = can_drift and self.requests >= _FEWEST_FOR_A_TREND and self._is_drifting()
        return max(cold, filling, 2 if is_drifting else 0)

    def _is_drifting(self) -> bool:
        """Whether a backlog is draining, or the population or the cache's misses still move."""
        if self._has_backlog:
            return True
        series = [self._running + self._waiting]
        if self._waiting[_POINTS // 2 :].min() > 2:  # a standing queue must have levelled off too
            series.append(self._waiting)
        if self._run.workload.traits.blocks and self._admitted >= _POINTS:
            order = np.argsort(self._run.admitted_s[: self.requests], kind="stable")
            computed = self._run.workload.input_tokens - np.asarray(self._run.metrics.cached_tokens)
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
    cuts = range(len(values) * 3 // 4 + 1)
    return min(cuts, key=lambda cut: values[cut:].var() / (len(values) - cut))


def _drift(values: Floats) -> float:
    """The change from the third quarter's mean to the last quarter's, as a share of the larger."""
    *_, third, last = (float(quarter.mean()) for quarter in np.array_split(values, 4))
    return (last - third) / max(third, last, 1)


def _requests_to_warm(design: Design, traffic: Traffic) -> int:
    """The requests after which every replica has met the prefixes and adapters that it can keep."""
    sharing = traffic.shared
    entrance = design.pools[-1]
    server, prefix_tokens = entrance.costs.server, sharing.shared_prefix_tokens
    kinds = float(sharing.adapters)
    if prefix_tokens and server.mechanisms.cache.prefix_caching:
        tier_bytes = max(server.tier(name).cache_gib for name in TIERS) * GIB
        tier_tokens = tier_bytes / max(server.state.token_bytes * server.gpus, 1)
        kept = max(entrance.kv_pool.tokens, tier_tokens) / prefix_tokens
        kinds = min((sharing.prefix_groups or 1) * max(kinds, 1), kept)
    return min(round(USES_TO_WARM * kinds * entrance.replicas), MAX_REQUESTS_TO_WARM)
