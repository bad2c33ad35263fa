"""A measured run, run again in the simulator that `plan` uses."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...estimators.kernel.parts import PEAK_COMPUTE, StepClasses, at_peaks_s
from ...models.base.errors import DoesNotFitError
from ...models.base.ops import Floats
from ...models.records.calibration import Calibration
from ...sim.metrics.activity import ClusterActivity
from ...sim.metrics.results import distribution
from ...sim.serving.cluster import simulate
from .serving import ServingCase

# Each figure of a serving table: its name inside, and what one of its units is in base units.
COLUMNS = {
    "ttft_ms": ("ttft", 1e-3),
    "tpot_ms": ("tpot", 1e-3),
    "e2e_s": ("e2e", 1.0),
    "output_tokens_per_s": ("throughput", 1.0),
    "power_w": ("power", 1.0),
    "energy_j_per_output_token": ("energy", 1.0),
}
TAILS = {
    "ttft_p99_ms": ("ttft_p99", 1e-3),
    "tpot_p99_ms": ("tpot_p99", 1e-3),
    "e2e_p99_s": ("e2e_p99", 1.0),
}

_USUAL_WAVES = 10  # requests that each client sends, where a benchmark does not say


class Counted(NamedTuple):
    """A time as a sum of steps and of passes through the front end."""

    steps: StepClasses
    counts: Floats
    requests: float
    prompt_tokens: float
    streams: float


class Replay:
    def __init__(self, case: ServingCase, calibration: Calibration, slowdown: float = 1.0) -> None:
        self.case, self._design = case, case.design(calibration, slowdown)
        self.run = simulate(self._design, case.workload)
        if self.run.rejected.any():
            raise DoesNotFitError(f"a request does not fit in the KV pool of {case.server}.")
        self._usage = ClusterActivity(self._design, self.run)

    def _weights(self, name: str) -> Floats:
        """Each request's in a mean. A closed loop's clients start together, and a benchmark's
        mean counts the wait of that first wave. Its middle waves stand for any left out."""
        workload = self.case.workload
        weights, clients = np.zeros(len(workload)), workload.concurrency or 0
        weights[workload.measured] = 1
        if name == "ttft" and workload.is_steady and clients:
            weights[:clients] = workload.measured_count / clients / (_USUAL_WAVES - 1)
        if left_out := self.case.requests - len(workload):
            weights[clients:-clients] += left_out / (len(workload) - 2 * clients)
        return weights / float(weights.sum())

    def _times_s(self, name: str) -> Floats:
        if name == "ttft":
            return self.run.ttft_s
        times_s = np.full(len(self.case.workload), np.nan)
        times_s[self.case.workload.measured] = self.run.latencies_s[name]
        return times_s

    def _latency_s(self, name: str, rank: str = "mean") -> float:
        """A static batch is timed whole. Answers of one token have no time per token."""
        if self.case.load == "static" and name != "tpot" and rank == "mean":
            return float(self.run.latencies_s[name].max())
        latency_s = distribution(self._times_s(name), 99, self._weights(name))[rank] or np.nan
        if name == "e2e" and rank == "mean":  # with the first wave's longer wait
            latency_s += self._latency_s("ttft") - float(self.run.ttft_s @ self._weights(name))
        return latency_s

    @cached_property
    def _token_s(self) -> float:
        """One over the throughput. By Little's law, the waves left out last as the middle ones."""
        workload, duration_s, tokens = self.case.workload, self._usage.duration_s, 0.0
        if left_out := self.case.requests - len(workload):
            clients = workload.concurrency or 1
            duration_s += left_out / clients * self.run.latencies_s["e2e"][clients:-clients].mean()
            tokens = left_out * workload.output_tokens.mean()
        return float(duration_s / (self._usage.output_tokens + tokens))

    def figures(self) -> dict[str, float]:
        """In base units."""
        power_w = self._usage.power_w
        return {
            **{name: self._latency_s(name) for name in self.run.latencies_s},
            **{f"{name}_p99": self._latency_s(name, "p99") for name in self.run.latencies_s},
            "throughput": 1 / self._token_s,
            "power": power_w,
            "energy": power_w * self._token_s,
        }

    def limits(self) -> dict[str, tuple[float, float]]:
        """The least and the most that the datasheet allows each figure to be."""
        pools = self._design.pools
        limits = {"power": (0.0, sum(p.replicas * p.costs.server.power_limit_w for p in pools))}
        for name in ("throughput", *self.run.latencies_s):
            if counted := self.counted(name):
                least_s = float(counted.counts @ at_peaks_s(counted.steps.parts))
                limits[name] = (0.0, 1 / least_s) if name == "throughput" else (least_s, np.inf)
        return limits

    def counted(self, name: str) -> Counted | None:
        """What a latency is made of, or for `throughput` the time for each output token.

        None where that is not the steps of one pool.
        """
        activity, run, workload = self._usage.decode, self.run, self.case.workload
        if (self._usage.pools[1:] and name != "tpot") or not len(activity.log):
            return None
        passes = float(name in ("ttft", "e2e") and not self.case.server.offline)
        prompt_tokens = float(workload.input_tokens[workload.measured].mean())
        streams = float(np.frombuffer(run.metrics.streams)[workload.measured].mean())
        if name == "throughput":
            leaps, target_s = activity.steps_in_window, self._token_s
        else:
            starts_s = run.first_token_s if name == "tpot" else run.queued_s
            ends_s = run.first_token_s if name == "ttft" else run.finished_s
            gaps = np.maximum(workload.output_tokens - 1.0, 1)
            weights = self._weights(name) / (gaps if name == "tpot" else 1)
            leaps = activity.steps_within(starts_s, ends_s, weights)
            front_end_s = float(run.front_end_s[workload.measured].mean())
            target_s = self._latency_s(name) - passes * front_end_s
        if np.isnan(target_s):
            return None
        steps, classes = activity.classes
        steps, counts = _merged(steps, np.bincount(classes, leaps).astype(float))
        # Scaled to the simulated time, since a request waits only for its own replica's steps.
        counts *= target_s / (counts @ self._design.costs.time(steps).total_s)
        return Counted(steps, counts, passes, passes * prompt_tokens, passes * streams)


def _merged(steps: StepClasses, counts: Floats) -> tuple[StepClasses, Floats]:
    """A few classes. Time is not linear across the launch floor, nor power across its limit, so
    steps that differ much in work stay apart."""
    work = np.round(np.log2(steps.parts[:, PEAK_COMPUTE] + 1e-30) / 1.5) * 2 + steps.eager
    members = (work == np.unique(work[counts > 0])[:, None]) * counts
    totals = members.sum(axis=1)
    return StepClasses(*(members / totals[:, None] @ column for column in steps)), totals
