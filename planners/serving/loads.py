"""The load that a plan must carry, and the trials that say whether a design carries it.

A search screens many designs on a short run, and confirms the few that could win on a long one.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from ...models.scenarios.serving import Scenario
from ...models.traffic.workloads import MAX_GENERATED_REQUESTS, RequestSource, Traffic, Workload
from ...sim.serving.cluster import simulate
from ...sim.serving.design import Design
from ...sim.serving.run import Run
from ...sim.serving.steady import (
    MAX_REQUESTS_TO_WARM,
    USES_TO_WARM,
    WARM_UP_SERVICE_TIMES,
    run_steady,
    with_warm_up_of,
)
from ..space.margins import REPLICATIONS, doubtful_across, doubtful_targets, surge_factor
from . import trials

SCREENED_REQUESTS = 3000
CONFIRMED_REQUESTS = 12_000  # at least
_CONFIRMED_PER_MISS = 0.01  # of those, the fewest that the percentile must allow to be late
_CONFIRMED_SERVICE_TIMES = 25  # the least length of the run that confirms a design
_RETRIAL = 4  # times as many requests settle a design that passed within the sampling error
_SURGE_SEED = 2**31  # added to the seed, for a sample that the user is unlikely to ask for


class Trial(NamedTuple):
    """The targets that a design missed, the run that shows it, and the traffic that repeats it."""

    missed: list[str]
    run: Run
    traffic: Traffic


Check = Callable[["Load"], list[str]]
"""Gives the targets that one design misses under a load."""


class Load(ABC):
    """A scenario's traffic and targets. Its copies at other loads share their samples."""

    def __init__(self, scenario: Scenario) -> None:
        self.traffic = scenario.traffic
        self.targets = scenario.targets
        self._seed = scenario.seed
        self._source = RequestSource(scenario.traffic)

    def _with(self, traffic: Traffic) -> Self:
        other = copy.copy(self)
        vars(other).pop("workload", None)
        other.traffic = traffic
        return other

    def at_rate(self, rate_per_s: float) -> Self:
        """The same traffic at another mean rate."""
        return self._with(replace(self.traffic, rate=rate_per_s))

    def warmed_like(self, run: Run) -> Self:
        """The same traffic, whose trials start with the warm-up that this run needed."""
        return self._with(with_warm_up_of(self.traffic, run))

    def scaled(self, factor: float) -> Self:
        """The same traffic with its rate, or its number of clients, multiplied."""
        if clients := self.traffic.concurrency:
            return self._with(replace(self.traffic, concurrency=math.ceil(clients * factor - 1e-9)))
        return self.at_rate((self.traffic.rate or 0) * factor)

    @cached_property
    def workload(self) -> Workload:
        """Requests that stand for this load in closed forms."""
        return self._sample()

    def _steady_trial(
        self,
        design: Design,
        traffic: Traffic,
        seed: int,
        record: bool = False,
        requests_for: Callable[[float], int] | None = None,
    ) -> Trial:
        """A run that stops as soon as too many requests have missed a target."""

        def lost(run: Run) -> list[str]:
            return trials.lost_targets(run, self.targets) or trials.lost_early(run, self.targets)

        traffic, run = run_steady(
            design,
            self._source,
            traffic,
            seed,
            record=record,
            watch=lambda run, _: bool(lost(run)),
            requests_for=requests_for,
        )
        return Trial(lost(run) or run.missed(self.targets), run, traffic)

    @property
    def is_screened_whole(self) -> bool:
        """Whether screening a design is the same as confirming it."""
        return False

    @property
    def surge_factor(self) -> float:
        """The factor on the rate that leaves room for the sampling error."""
        return 1

    def finished_run(self, design: Design) -> Run:
        """A short run that goes on to its end however many requests miss, for its latencies."""
        traffic = self.traffic
        if not traffic.trace:
            traffic = replace(traffic, requests=SCREENED_REQUESTS)
        elif not self.is_screened_whole:
            return simulate(design, trials.stratified_sample(self.workload), record=False)
        return run_steady(design, self._source, traffic, self._seed, record=False).run

    def fixed_sample(self, service_s: float) -> tuple[Traffic, Workload]:
        """One sample for all designs whose requests take at most this long, and its traffic."""
        traffic = self.traffic
        if traffic.rate:
            filling = round(WARM_UP_SERVICE_TIMES * traffic.rate * service_s)
            warm_up = min(max(filling, self.workload.warm_up, 500), MAX_GENERATED_REQUESTS)
            traffic = replace(traffic, warm_up=warm_up)
        if not traffic.trace:
            traffic = replace(traffic, requests=max(traffic.requests or 0, CONFIRMED_REQUESTS))
        return traffic, self._source.workload(traffic, self._seed)

    @abstractmethod
    def _sample(self) -> Workload: ...

    @abstractmethod
    def screen(self, design: Design) -> Trial:
        """A quick trial, which may err either way by a few percent of the load."""

    @abstractmethod
    def confirm(self, design: Design, record: bool = True, retry: bool = False) -> Trial:
        """The trial that decides. With `record`, a run that passes is fit for the report.

        With `retry`, a design that passes only within the sampling error gets a longer trial.
        """

    @abstractmethod
    def headroom(self, design: Design, guess: float, most: float) -> tuple[float, list[str]]:
        """The largest factor on this load that passes, and the targets that fail just above it."""


class GeneratedLoad(Load):
    """A random sample of endless traffic. The answer must not depend on its size or its seed.

    `is_exact` says that the search tries finely spaced loads. One of them always passes within the
    sampling error, so a second, longer trial would settle nothing.
    """

    def __init__(self, scenario: Scenario, is_exact: bool = False) -> None:
        super().__init__(scenario)
        self._is_exact = is_exact
        allowed_share = max(1 - scenario.targets.percentile / 100, 1e-9)
        scale = max(1, _CONFIRMED_PER_MISS / allowed_share)
        fewest = min(
            round(CONFIRMED_REQUESTS * scale * (2 if is_exact else 1)), MAX_GENERATED_REQUESTS
        )
        self._requests = max(fewest, scenario.traffic.requests or 0)
        self._screened = round(SCREENED_REQUESTS * min(scale, _RETRIAL))

    def _sample(self) -> Workload:
        sharing = self.traffic.shared
        prefixes = (sharing.prefix_groups or 1) * max(sharing.adapters, 1)
        warm_up = None
        if sharing.prefix_groups and not sharing.turns:
            warm_up = min(max(USES_TO_WARM * prefixes, 1000), MAX_REQUESTS_TO_WARM)
        traffic = replace(self.traffic, requests=CONFIRMED_REQUESTS, warm_up=warm_up)
        return self._source.workload(traffic, self._seed)

    def _surged(self, traffic: Traffic, requests: int) -> Traffic:
        if not traffic.rate:
            return traffic
        factor = surge_factor(requests, self.targets.percentile, traffic.burstiness)
        return replace(traffic, rate=min(traffic.rate * factor, 1e6))

    @property
    def surge_factor(self) -> float:
        return (self._surged(self.traffic, self._requests).rate or 1) / (self.traffic.rate or 1)

    def screen(self, design: Design) -> Trial:
        requests = max(self._screened, 2 * (self.traffic.concurrency or 0))
        traffic = self._surged(replace(self.traffic, requests=requests), _RETRIAL * self._requests)
        return self._steady_trial(design, traffic, self._seed)

    def _requests_for(self, service_requests: float) -> int:
        """Enough that the run outlasts its own slow swings, in steps that trials can share."""
        doublings = math.log2(max(_CONFIRMED_SERVICE_TIMES * service_requests / self._requests, 1))
        return min(
            self._requests * 2 ** math.ceil(doublings), max(self._requests, MAX_GENERATED_REQUESTS)
        )

    def _long_trial(self, design: Design, traffic: Traffic, record: bool = False) -> Trial:
        return self._steady_trial(design, traffic, self._seed, record, self._requests_for)

    def confirm(self, design: Design, record: bool = True, retry: bool = False) -> Trial:
        trial = self._long_trial(design, replace(self.traffic, requests=self._requests), record)
        if trial.missed or not (doubts := self._doubts(design, trial)):
            return trial
        requests = trial.run.workload.measured_count
        longer = min(_RETRIAL * requests, MAX_GENERATED_REQUESTS)
        is_decided_at_start = self.traffic.concurrency and trial.run.workload.has_equal_outputs
        if self._is_exact or is_decided_at_start or not retry or longer < 2 * requests:
            return trial._replace(missed=doubts)
        trial = self._long_trial(design, replace(trial.traffic, requests=longer), record)
        return trial._replace(missed=trial.missed or self._doubts(design, trial))

    def _doubts(self, design: Design, passed: Trial) -> list[str]:
        """The targets that another sample might miss, though this one met them."""
        if doubts := doubtful_targets(passed.run, self.targets):
            return doubts
        if not passed.traffic.rate:  # the clients of a closed loop cannot surge
            return self._doubts_of_start(design, passed)
        surged = self._surged(passed.traffic, passed.run.workload.measured_count)
        return self._steady_trial(design, surged, (self._seed + _SURGE_SEED) % 2**63).missed

    def _doubts_of_start(self, design: Design, passed: Trial) -> list[str]:
        """Clients in lockstep keep the groups that the start dealt them, so no run shows how
        another seed would go, however long it is. Only further starts can."""
        workload = passed.run.workload
        if not (workload.concurrency and workload.has_equal_outputs):
            return []
        traffic = replace(passed.traffic, requests=max(self._screened, 2 * workload.concurrency))
        runs = []
        for start in range(REPLICATIONS):
            trial = self._steady_trial(design, traffic, (self._seed + _SURGE_SEED + start) % 2**63)
            if trial.missed:
                return trial.missed
            runs.append(trial.run)
            if len(runs) == 2 and np.array_equal(runs[0].ttft_s, runs[1].ttft_s):
                return []  # the seed plays no part in this traffic
        return doubtful_across(runs, self.targets)

    def headroom(self, design: Design, guess: float, most: float) -> tuple[float, list[str]]:
        def with_both_margins(load: Load) -> list[str]:
            """One run bears both margins, which is quicker than `confirm` and a little stricter."""
            traffic = self._surged(replace(load.traffic, requests=self._requests), self._requests)
            trial = self._long_trial(design, traffic)
            missed = trial.missed or doubtful_targets(trial.run, self.targets)
            return missed or self._doubts_of_start(design, trial)

        search = _HeadroomSearch(self)
        surge = self.surge_factor
        likely = search.largest(lambda load: load.scaled(surge).screen(design).missed, guess, most)
        found = search.largest(with_both_margins, likely, likely)
        return found, search.missed_above(found)


class TraceLoad(Load):
    """Recorded requests, which are their own truth. Under a given load they repeat for ever."""

    _clock_factor = 1.0  # by which a trace that has no rate of its own is sped up

    def scaled(self, factor: float) -> Self:
        if self.traffic.is_open_ended:
            return super().scaled(factor)
        other = self._with(self.traffic)
        other._clock_factor *= factor
        return other

    def _sample(self) -> Workload:
        one_pass = self._source.workload(self.traffic, self._seed, steady=False)
        return trials.loaded(one_pass, self._clock_factor)

    @property
    def is_screened_whole(self) -> bool:
        return len(self.workload) <= trials.STRATIFIED_REQUESTS

    def screen(self, design: Design) -> Trial:
        if self.is_screened_whole:
            return self.confirm(design)
        return Trial(
            *trials.trial(design, trials.stratified_sample(self.workload), self.targets),
            self.traffic,
        )

    def confirm(self, design: Design, record: bool = True, retry: bool = False) -> Trial:
        if lost := trials.lost_at_peak(design, self.workload, self.targets):
            return Trial(*lost, self.traffic)
        return self._whole_trial(design, record)

    def _whole_trial(self, design: Design, record: bool = False) -> Trial:
        if self.traffic.is_open_ended:
            return self._steady_trial(design, self.traffic, self._seed, record)
        return Trial(*trials.whole_trial(design, self.workload, self.targets, record), self.traffic)

    def headroom(self, design: Design, guess: float, most: float) -> tuple[float, list[str]]:
        def at_peak(load: Load) -> list[str]:
            return trials.missed_at_peak(
                design, trials.stratified_sample(load.workload), self.targets
            )

        def on_whole(load: Load) -> list[str]:
            assert isinstance(load, TraceLoad)
            return load._whole_trial(design).missed

        search, ceiling = _HeadroomSearch(self), most
        if trials.has_peak(self.workload):  # what the peak allows is only confirmed, or lowered
            guess = ceiling = search.largest(at_peak, guess, most)
        if not self.is_screened_whole:
            guess = search.largest(lambda load: load.screen(design).missed, guess, ceiling)
            ceiling = most
        found = search.largest(on_whole, guess, ceiling)
        return found, search.missed_above(found)


class _HeadroomSearch:
    """Searches for the largest load with ever better checks, and remembers what each missed."""

    def __init__(self, load: Load) -> None:
        self._load = load
        self._missed: dict[float, list[str]] = {}

    def largest(self, check: Check, guess: float, most: float) -> float:
        def passes(factor: float) -> bool:
            self._missed[factor] = check(self._load.scaled(factor)) if factor > 1 else []
            return not self._missed[factor]

        return trials.largest_load(passes, guess, most, close=bool(self._missed))

    def missed_above(self, factor: float) -> list[str]:
        above = (self._missed[tried] for tried in sorted(self._missed) if tried > factor)
        return next(filter(None, above), ["throughput"])


def load_of(scenario: Scenario, is_exact: bool = False) -> Load:
    """The load of a scenario. `GeneratedLoad` explains `is_exact`."""
    return TraceLoad(scenario) if scenario.traffic.trace else GeneratedLoad(scenario, is_exact)
