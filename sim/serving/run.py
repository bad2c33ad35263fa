"""The outcome of a run, request by request: latencies, missed targets and overload."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ...estimators.serving.step import PS_PER_S
from ...estimators.serving.step_time import FrontEndWork
from ...models.base.ops import Floats
from ...models.scenarios.serving import Targets
from ...models.traffic.workloads import Workload
from ..core.links import TransferLog
from ..core.records import RequestMetrics, StepLog
from .design import Design

# A queue is taken to grow for ever once this share of the offered work goes unserved.
_OVERLOAD_GROWTH = 0.02
_PERIODIC_GROWTH = 0.003  # for a repeated trace, whose passes are equal, so chance plays no part
_CHANCE_GROWTH = 1.5  # over the root of the requests: what a stable queue may gain by chance
_MIN_REQUESTS_FOR_A_TREND = 100
_BURST_S = 0.01  # requests that arrive within this time queue in the HTTP server


def judged_requests(workload: Workload, latency: str) -> int:
    """How many measured requests have this latency. An answer of one token has no `tpot`."""
    return workload.count(workload.output_tokens[workload.measured] > (latency == "tpot"))


@dataclass
class Run:
    """A run that has finished, or one that is being watched. Arrays are by request id.

    Times are seconds on the engines' clock, and NaN for what has not happened. The front end delays
    a request without holding an engine up, so its time is added to the latencies afterwards.
    """

    design: Design
    workload: Workload
    metrics: RequestMetrics
    rejected: NDArray[np.bool_]  # too long for the context or the KV cache, and so never sent
    logs: list[StepLog]  # of the pool that decodes, and then of any that only prefills
    engines: list[str]  # their names, by number
    transfers: TransferLog
    now_s: float

    @cached_property
    def queued_s(self) -> Floats:
        """When each request reached an engine's queue."""
        return self.metrics.queued_ps / PS_PER_S

    @cached_property
    def admitted_s(self) -> Floats:
        """When each request was first admitted."""
        return self.metrics.admitted_ps / PS_PER_S

    @cached_property
    def first_token_s(self) -> Floats:
        """When each request gave its first token."""
        return self.metrics.first_token_ps / PS_PER_S

    @cached_property
    def finished_s(self) -> Floats:
        """When each request gave its last token."""
        return self.metrics.finished_ps / PS_PER_S

    @cached_property
    def front_end_work(self) -> FrontEndWork:
        """What each request waits for in its replica's HTTP server."""
        sent = np.flatnonzero(~np.isnan(self.queued_s))
        sent_s = self.queued_s[sent]
        if (sent_s[1:] < sent_s[:-1]).any():
            order = np.argsort(sent_s, kind="stable")
            sent, sent_s = sent[order], sent_s[order]
        ahead = np.arange(len(sent)) - np.searchsorted(sent_s, sent_s - _BURST_S)
        burst = np.zeros(len(self.workload))
        burst[sent] = ahead / self.design.replicas
        return FrontEndWork(
            1, self.workload.input_tokens.astype(float), self.metrics.streams, burst
        )

    @cached_property
    def front_end_s(self) -> Floats:
        """Each request's time in the HTTP server and the tokenizer, outside any engine's loop."""
        return np.asarray(self.design.costs.front_end_s(self.front_end_work))

    @property
    def is_measuring(self) -> bool:
        """Whether a measured request has been sent, so that the warm-up is over."""
        return not np.isnan(self.metrics.queued_ps[self.workload.warm_up :]).all()

    @cached_property
    def ttft_s(self) -> Floats:
        """The time to first token of every request, including those of the warm-up."""
        return self.first_token_s - self.queued_s + self.front_end_s

    @cached_property
    def latencies_s(self) -> dict[str, Floats]:
        """The measured requests' time to first token, time per output token and end-to-end time."""
        outputs = self.workload.output_tokens
        gaps = np.where(outputs > 1, outputs - 1, np.nan)
        every = {
            "ttft": self.ttft_s,
            "tpot": (self.finished_s - self.first_token_s) / gaps,
            "e2e": self.finished_s - self.queued_s + self.front_end_s,
        }
        return {name: values[self.workload.measured] for name, values in every.items()}

    @property
    def completed(self) -> int:
        """How many of the measured requests have finished."""
        return int(np.count_nonzero(~np.isnan(self.latencies_s["e2e"])))

    def late(self, targets: Targets) -> dict[str, NDArray[np.bool_]]:
        """For each target, which measured requests are known to miss it. Rejected ones miss all."""
        measured = self.workload.measured
        late = {}
        for name, limit_s in targets.limits_s().items():
            late[name] = (self.latencies_s[name] > limit_s) | self.rejected[measured]
            if name == "ttft":  # a request that still waits may be late already
                is_overdue = self.now_s - self.queued_s[measured] > limit_s
                late[name] |= is_overdue & np.isnan(self.first_token_s[measured])
        return late

    def miss_counts(self, targets: Targets) -> dict[str, int]:
        """For each target, how many requests are known to miss it."""
        return {name: self.workload.count(late) for name, late in self.late(targets).items()}

    def least_miss_counts(self, targets: Targets, start: int, stop: int) -> dict[str, int]:
        """A lower bound on `miss_counts`, among the requests from `start` to `stop`. It leaves out
        the front end's time, which makes it many times quicker."""
        metrics = self.metrics
        workload = self.workload
        some = slice(start, stop)
        counts = {}
        for name, limit_s in targets.limits_s().items():
            limit_ps = limit_s * PS_PER_S * (1 + 1e-9)  # so that no rounding makes a request late
            first_token_ps = metrics.first_token_ps[some]
            if name == "ttft":
                waits_ps = np.fmin(first_token_ps, self.now_s * PS_PER_S) - metrics.queued_ps[some]
                late = waits_ps > limit_ps
            else:
                gaps = workload.output_tokens[some] - 1
                late = metrics.finished_ps[some] - first_token_ps > limit_ps * gaps
            late |= self.rejected[some]
            weights = workload.weights
            counts[name] = int(np.count_nonzero(late) if weights is None else weights[some] @ late)
        return counts

    def met(self, targets: Targets) -> NDArray[np.bool_]:
        """For each measured request of a finished run, whether it met every target."""
        failed = [self.rejected[self.workload.measured], *self.late(targets).values()]
        return np.asarray(~np.any(failed, axis=0))

    def missed(self, targets: Targets) -> list[str]:
        """The targets that a finished run fails, with `throughput` if it is overloaded."""
        names = [
            name
            for name, count in self.miss_counts(targets).items()
            if count > targets.allowed_misses(judged_requests(self.workload, name))
        ]
        # A trace is its own truth, unless it is so short that the target hides a growing queue.
        is_hidden = (targets.ttft or np.inf) > _OVERLOAD_GROWTH * self.workload.arrival_s[-1]
        if (self.workload.is_steady or is_hidden) and self.overloaded:
            names.append("throughput")
        return names

    @cached_property
    def overloaded(self) -> bool:
        """Whether more work was offered than served, so that the queue would grow for ever.

        The growth of the wait for a first token, in seconds a second, is the share of the work
        that went unserved. Each early request is compared with a late one, which in a repeated
        trace is the same request in a later pass. Three quarters of the pairs must show growth.
        """
        workload = self.workload
        start = workload.warm_up // 2
        waits_s = self.first_token_s[start:] - workload.arrival_s[start:]
        if (
            workload.concurrency
            or not workload.rate_per_s
            or len(waits_s) < _MIN_REQUESTS_FOR_A_TREND
        ):
            return False
        if workload.is_periodic:
            lag = workload.measured_count
            max_growth = _PERIODIC_GROWTH
        else:
            lag = len(waits_s) * 9 // 10
            max_growth = min(_OVERLOAD_GROWTH, _CHANCE_GROWTH / math.sqrt(lag))
        gains_s = waits_s[lag:] - waits_s[:-lag]
        gains_s = gains_s[~np.isnan(gains_s)]
        max_gain_s = max_growth * lag / workload.rate_per_s
        if 2 * np.count_nonzero(gains_s > max_gain_s) <= len(gains_s):  # a shortcut
            return False
        return bool(np.quantile(gains_s, 0.25) > max_gain_s)

    @cached_property
    def window_s(self) -> tuple[float, float]:
        """The start and end of the time over which rates are taken. That is the steady part, from
        the end of the warm-up to the last arrival, or else the whole run."""
        sent_s = self.queued_s[self.workload.warm_up :]
        if self.workload.is_periodic:  # whole passes, so that no part of the trace counts twice
            sent_s = sent_s[: self.workload.measured_count + 1]
        if self.workload.is_steady and not np.isnan(sent_s).all():
            start_s, end_s = float(np.nanmin(sent_s)), float(np.nanmax(sent_s))
            if np.any((start_s < self.first_token_s) & (self.first_token_s < end_s)):
                return start_s, end_s
        return float(np.nanmin(self.queued_s)), float(np.nanmax(self.finished_s))
