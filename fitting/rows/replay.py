"""Runs a measured serving run again, in the simulator that `plan` uses."""

from functools import cached_property

import numpy as np

from ...estimators.kernel.parts import PEAK_COMPUTE, at_peaks_s
from ...estimators.serving.step_time import FrontEndWork, StepClasses, TimeBreakdown
from ...models.base.errors import DoesNotFitError
from ...models.base.ops import Floats
from ...models.records.calibration import Calibration
from ...sim.metrics.activity import ClusterActivity, PoolActivity
from ...sim.metrics.results import distribution
from ...sim.serving.cluster import simulate
from .serving import ServingCase
from .traffic import USUAL_WAVES

# For each column of a serving table, the figure's name here and the column's unit in base units.
COLUMNS = {
    "ttft_ms": ("ttft", 1e-3),
    "tpot_ms": ("tpot", 1e-3),
    "e2e_s": ("e2e", 1.0),
    "output_tokens_per_s": ("throughput", 1.0),
    "power_w": ("power", 1.0),
    "energy_j_per_output_token": ("energy", 1.0),
}
# These are predicted, but nothing is fitted on them.
TAIL_COLUMNS = {
    "ttft_p99_ms": ("ttft_p99", 1e-3),
    "tpot_p99_ms": ("tpot_p99", 1e-3),
    "e2e_p99_s": ("e2e_p99", 1.0),
}

_SATURATED = 0.9  # a pool that is busy for more of the time is the bottleneck
_CLASS_WIDTH = 1.5  # in doublings of compute; steps that differ by less are merged


class Replay:
    """One simulation of a row, with its figures measured as the row's benchmark measured them."""

    def __init__(
        self, case: ServingCase, calibration: Calibration, deviation: Floats | None = None
    ) -> None:
        self.case = case
        self._design = case.design(calibration, deviation)
        self.run = simulate(self._design, case.workload)
        if self.run.rejected.any():
            raise DoesNotFitError(f"a request does not fit in the KV pool of {case.config}.")
        self._usage = ClusterActivity(self.run)
        self._clients = case.workload.concurrency or 0
        self._not_replayed = case.requests - len(case.workload)  # of a long closed loop

    def _weights(self, name: str) -> Floats:
        """Returns each request's weight in the mean of a latency.

        A closed loop's clients start together, and a benchmark's mean counts the wait of that
        first wave. The middle waves stand for any that were not replayed.
        """
        workload = self.case.workload
        clients = self._clients
        weights = np.zeros(len(workload))
        weights[workload.measured] = 1
        if name == "ttft" and workload.is_steady and clients > 1:
            weights[:clients] = workload.measured_count / clients / (USUAL_WAVES - 1)
        if self._not_replayed:
            weights[clients:-clients] += self._not_replayed / (len(workload) - 2 * clients)
        return weights / float(weights.sum())

    @cached_property
    def _decoding_from_s(self) -> Floats:
        """When each request's TPOT starts to count, which is at its first token.

        A static batch whose prompts all run first times its decodes from the end of the last one.
        """
        run = self.run
        if not (self.case.load == "static" and self.case.config.engine.prefill_first):
            return run.first_token_s
        firsts_s = np.sort(run.first_token_s)
        return firsts_s[np.maximum(np.searchsorted(firsts_s, run.finished_s) - 1, 0)]

    def _times_s(self, name: str) -> Floats:
        if name == "ttft":
            return self.run.ttft_s
        if name == "tpot" and self.case.load == "static":
            gaps = self.case.workload.output_tokens - 1.0
            return (self.run.finished_s - self._decoding_from_s) / np.where(gaps, gaps, np.nan)
        times_s = np.full(len(self.case.workload), np.nan)
        times_s[self.case.workload.measured] = self.run.latencies_s[name]
        return times_s

    def _latency_s(self, name: str, statistic: str = "mean") -> float:
        """A static batch is timed whole. Outputs of one token have no TPOT, which gives NaN."""
        if self.case.load == "static" and name != "tpot" and statistic == "mean":
            return float(self.run.latencies_s[name].max())
        latency_s = distribution(self._times_s(name), 99, self._weights(name))[statistic] or np.nan
        if name == "e2e" and statistic == "mean":  # add the first wave's longer wait
            latency_s += self._latency_s("ttft") - float(self.run.ttft_s @ self._weights(name))
        return latency_s

    @cached_property
    def _s_per_token(self) -> float:
        """The inverse of the throughput. Waves that were not replayed last as the middle ones."""
        duration_s = self._usage.duration_s
        if self._not_replayed:
            wave_s = self.run.latencies_s["e2e"][self._clients : -self._clients].mean()
            duration_s += self._not_replayed / self._clients * wave_s  # by Little's law
        more_tokens = self._not_replayed * self.case.workload.output_tokens.mean()
        return float(duration_s / (self._usage.output_tokens + more_tokens))

    def figures(self) -> dict[str, float]:
        """Returns every figure by name, in seconds, tokens a second, watts or joules a token."""
        power_w = self._usage.power_w
        return {
            **{name: self._latency_s(name) for name in self.run.latencies_s},
            **{f"{name}_p99": self._latency_s(name, "p99") for name in self.run.latencies_s},
            "throughput": 1 / self._s_per_token,
            "power": power_w,
            "energy": power_w * self._s_per_token,
        }

    def limits(self) -> dict[str, tuple[float, float]]:
        """Returns the least and the most that the GPU's datasheet allows each figure to be."""
        pools = self._design.pools
        limits = {"power": (0.0, sum(p.replicas * p.config.replica_power_limit_w for p in pools))}
        for name in ("throughput", *self.run.latencies_s):
            if breakdown := self.breakdown(name):
                least_s = float(breakdown.counts @ at_peaks_s(breakdown.steps.parts))
                limits[name] = (0.0, 1 / least_s) if name == "throughput" else (least_s, np.inf)
        return limits

    def breakdown(self, name: str) -> TimeBreakdown | None:
        """Returns what a mean latency is made of, or for `throughput` the time per output token.

        Returns None where that time is not a sum of one pool's steps, as with a prefill pool.
        """
        if self._usage.pools[1:] and name != "tpot":
            return None
        return self._in_steps_of(self._usage.decode, name)

    def prefill_breakdown(self) -> tuple[str, TimeBreakdown] | None:
        """Returns the figure that tells most about a separate prefill pool, as that pool's steps.

        A pool that never rests sets the throughput, and the wait for it says little. Otherwise the
        figure is the TTFT, in which the transfer of the KV cache is taken to keep pace with it.
        """
        if not self._design.prefill:
            return None
        activity = self._usage.pools[-1]
        name = "throughput" if activity.busy_share > _SATURATED else "ttft"
        return (name, breakdown) if (breakdown := self._in_steps_of(activity, name)) else None

    def _in_steps_of(self, activity: PoolActivity, name: str) -> TimeBreakdown | None:
        run = self.run
        workload = self.case.workload
        if not len(activity.log):
            return None
        front_end = FrontEndWork()
        if name == "throughput":
            steps_by_entry = activity.steps_in_window
            steps_s = self._s_per_token
        else:
            starts_s = self._decoding_from_s if name == "tpot" else run.queued_s
            ends_s = run.first_token_s if name == "ttft" else run.finished_s
            gaps = np.maximum(workload.output_tokens - 1.0, 1)
            weights = self._weights(name) / (gaps if name == "tpot" else 1)
            steps_by_entry = activity.steps_within(starts_s, ends_s, weights)
            steps_s = self._latency_s(name)
            if name != "tpot" and not self.case.config.offline:
                shares = self._weights("ttft")
                front_end = FrontEndWork(*(np.sum(shares * work) for work in run.front_end_work))
                steps_s -= float(shares @ run.front_end_s)
        if np.isnan(steps_s):
            return None
        steps, classes = activity.classes
        steps, counts = _merged(steps, np.bincount(classes, steps_by_entry).astype(float))
        # A request waits only for its own replica's steps, so scale to the simulated time.
        counts *= steps_s / (counts @ activity.design.costs.time(steps).total_s)
        return TimeBreakdown(steps, counts, front_end)

    def nearest_breakdown(self, name: str) -> TimeBreakdown:
        """Returns `breakdown`, or where there is none, the step that the figure mostly follows."""
        if breakdown := self.breakdown("throughput" if name == "power" else name):
            return breakdown
        pool = self._design.pools[-1 if name == "ttft" else 0]
        prompt_tokens = round(self.case.workload.input_tokens.mean())
        if name == "ttft":
            return pool.costs.breakdown(0, 0, min(prompt_tokens, pool.config.limits[1]))
        return self.breakdown("tpot") or pool.costs.breakdown(1, prompt_tokens)


def _merged(steps: StepClasses, counts: Floats) -> tuple[StepClasses, Floats]:
    """Averages steps into a few classes, and counts the steps of each.

    Time is not linear across the launch floor, nor power across its limit. So steps stay apart if
    they differ much in compute, or in the kind of CUDA graph that they run in.
    """
    size = np.round(np.log2(steps.parts[:, PEAK_COMPUTE] + 1e-30) / _CLASS_WIDTH)
    classes = 4 * size + 2 * steps.eager + (steps.pieces > 0)
    members = (classes == np.unique(classes[counts > 0])[:, None]) * counts
    totals = members.sum(axis=1)
    return StepClasses(*(members / totals[:, None] @ column for column in steps)), totals
