"""What happened to each request in a run."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ...estimators.serving.step import PS_PER_S
from ...models.base.ops import Floats
from ...models.scenarios.serving import Targets
from ...models.traffic.workloads import Workload
from ..core.links import Transfer
from ..core.request_metrics import RequestMetrics
from ..core.step_log import Log

# A queue is taken to grow for ever once this share of the work that was offered goes unserved.
_OVERLOAD_GROWTH = 0.02
_PERIODIC_GROWTH = 0.003  # where each pass offers the same work, so that chance plays no part
_CHANCE_GROWTH = 1.5  # over the root of the requests: what a stable queue may gain by chance
_FEWEST_FOR_A_TREND = 100


def judged_requests(workload: Workload, latency: str) -> int:
    """The requests that a target on this latency speaks of."""
    return workload.count(workload.output_tokens[workload.measured] > (latency == "tpot"))


@dataclass(frozen=True)
class Run:
    """Times are seconds on the engines' clock, and NaN for what has not happened.

    The front end delays a request without holding an engine up, so its time is added afterwards.
    """

    workload: Workload
    metrics: RequestMetrics
    rejected: NDArray[np.bool_]
    front_end_s: Floats
    logs: list[Log]  # of the engines that decode, and of any that only prefill
    engines: list[str]  # their names, by number
    transfers: list[Transfer]
    now_s: float

    @cached_property
    def queued_s(self) -> Floats:
        return np.frombuffer(self.metrics.queued_ps) / PS_PER_S

    @property
    def is_measuring(self) -> bool:
        """Whether a measured request has been sent, so that the warm-up is over."""
        return not np.isnan(self.queued_s[self.workload.warm_up :]).all()

    @cached_property
    def admitted_s(self) -> Floats:
        return np.frombuffer(self.metrics.admitted_ps) / PS_PER_S

    @cached_property
    def first_token_s(self) -> Floats:
        return np.frombuffer(self.metrics.first_token_ps) / PS_PER_S

    @cached_property
    def finished_s(self) -> Floats:
        return np.frombuffer(self.metrics.finished_ps) / PS_PER_S

    @cached_property
    def ttft_s(self) -> Floats:
        return self.first_token_s - self.queued_s + self.front_end_s

    @cached_property
    def latencies_s(self) -> dict[str, Floats]:
        """Of the measured requests. An answer of one token has no time per token."""
        outputs = self.workload.output_tokens
        gaps = np.where(outputs > 1, outputs - 1, np.nan)
        every = {
            "ttft": self.ttft_s,
            "tpot": (self.finished_s - self.first_token_s) / gaps,
            "e2e": self.finished_s - self.queued_s + self.front_end_s,
        }
        return {name: values[self.workload.measured] for name, values in every.items()}

    def miss_counts(self, targets: Targets) -> dict[str, int]:
        """For each target, how many requests are already known to miss it."""
        return {name: self.workload.count(late) for name, late in self.late(targets).items()}

    def late(self, targets: Targets) -> dict[str, NDArray[np.bool_]]:
        """For each target, which measured requests are known to miss it. Rejected ones miss all."""
        measured, found = self.workload.measured, {}
        for name, limit_s in targets.limits_s().items():
            late = (self.latencies_s[name] > limit_s) | self.rejected[measured]
            if name == "ttft":
                overdue = self.now_s - self.queued_s[measured] > limit_s
                late |= overdue & np.isnan(self.first_token_s[measured])
            found[name] = late
        return found

    def met(self, targets: Targets) -> NDArray[np.bool_]:
        """For each measured request of a finished run, whether it met every target."""
        late = [self.latencies_s[name] > limit_s for name, limit_s in targets.limits_s().items()]
        return np.asarray(~np.any([self.rejected[self.workload.measured], *late], axis=0))

    def missed(self, targets: Targets) -> list[str]:
        """The targets that a finished run fails. A queue that would grow for ever fails too."""
        names = [
            name
            for name, count in self.miss_counts(targets).items()
            if count > targets.allowed_misses(judged_requests(self.workload, name))
        ]
        # A trace is its own truth, unless it is so short that the target hides a growing queue.
        hidden = (targets.ttft or np.inf) > _OVERLOAD_GROWTH * self.workload.arrival_s[-1]
        return names + ["throughput"] * bool(
            (self.workload.is_steady or hidden) and self.overloaded
        )

    @cached_property
    def overloaded(self) -> bool:
        """Whether more work was offered than served, so that the queue would grow for ever.

        The growth of the wait for a first token, in seconds a second, is the share of the work
        that went unserved. Each early request is compared with a late one, which in a repeated
        trace is the same request in a later pass.
        """
        workload = self.workload
        start = workload.warm_up // 2
        arrival_s = workload.arrival_s[start:]
        waits_s = self.first_token_s[start:] - arrival_s
        if workload.concurrency or not workload.rate_per_s or len(waits_s) < _FEWEST_FOR_A_TREND:
            return False
        if workload.is_periodic:
            lag, most_growth = workload.measured_count, _PERIODIC_GROWTH
        else:
            lag = len(waits_s) * 9 // 10
            most_growth = min(_OVERLOAD_GROWTH, _CHANCE_GROWTH / math.sqrt(lag))
        gains_s = waits_s[lag:] - waits_s[:-lag]
        if np.isnan(gains_s).all():
            return False
        return bool(np.nanquantile(gains_s, 0.25) > most_growth * lag / workload.rate_per_s)

    @cached_property
    def window_s(self) -> tuple[float, float]:
        """The time over which rates are taken: the steady part, or else the whole run."""
        sent_s = self.queued_s[self.workload.warm_up :]
        if self.workload.is_periodic:  # whole passes, so that no part of the trace counts twice
            sent_s = sent_s[: self.workload.measured_count + 1]
        if self.workload.is_steady and not np.isnan(sent_s).all():
            start_s, end_s = float(np.nanmin(sent_s)), float(np.nanmax(sent_s))
            if np.any((start_s < self.first_token_s) & (self.first_token_s < end_s)):
                return start_s, end_s
        return float(np.nanmin(self.queued_s)), float(np.nanmax(self.finished_s))
