"""What engines did over a run, read from their logs: throughput, time, energy, token gaps."""

from functools import cached_property

import numpy as np

from ...estimators.kernel.parts import RESOURCES, StepClasses, active_energy
from ...estimators.serving.step import PS_PER_S, StepBatches
from ...models.base.ops import Floats
from ..core.step_log import Log
from ..engine.scheduler import BY_MEMORY, BY_SEQUENCES
from ..serving.design import Design
from ..serving.run import Run

_GAP_SAMPLES = np.array([0.125, 0.375, 0.625, 0.875])  # places in a leap that stand for its steps
_NOTABLE_SHARE = 0.05  # of busy time with the queue blocked, above which that limit binds
_SHAPE = ("decodes", "prompts", "prompt_tokens", "all_prompt_tokens", "ends")
_AMOUNTS = ("adapters", "transit_bytes", "tier_weights_bytes", "tier_cache_bytes")


class PoolActivity:
    """Of the engines of one pool."""

    def __init__(self, design: Design, run: Run, log: Log) -> None:
        self.design, self._run, self.log = design, run, log
        self.start_s = log["start"] / PS_PER_S
        self.length_s = log["steps"] * (log["step"] + self._later_ps) / PS_PER_S
        first_s, last_s = run.window_s
        self.duration_s = last_s - first_s
        self.steps_in_window = self.steps_within(
            np.array([first_s]), np.array([last_s]), np.ones(1)
        )

    @property
    def _later_ps(self) -> Floats:
        """A leap's mean step, less its first."""
        return np.asarray((self.log["steps"] - 1) / 2 * self.log["increase"])

    def steps_within(self, starts_s: Floats, ends_s: Floats, weights: Floats) -> Floats:
        """For each leap, the weighted number of its steps that lie inside these intervals."""
        times_s = np.concatenate([starts_s, ends_s])
        order = np.argsort(times_s, kind="stable")
        times_s, open_weight = times_s[order], np.concatenate([weights, -weights])[order].cumsum()
        covered_s = np.concatenate([[0], (open_weight[:-1] * np.diff(times_s)).cumsum()])
        before, after = (
            np.interp(t, times_s, covered_s) for t in (self.start_s, self.start_s + self.length_s)
        )
        return np.asarray(self.log["steps"] * np.maximum(after - before, 0) / self.length_s)

    @cached_property
    def classes(self) -> tuple[StepClasses, np.ndarray]:
        """Steps of one shape as one class, with its mean attention; and each leap's class."""
        log = self.log
        key = np.zeros(len(log), dtype=np.int64)
        for name in _SHAPE:
            size = int(log[name].max(initial=0)) + 1
            if int(key.max(initial=0)) * size > 2**62:
                key = np.unique(key, return_inverse=True)[1]
            key = key * size + log[name]
        _, first, key = np.unique(key, return_index=True, return_inverse=True)
        steps = np.bincount(key, log["steps"])

        def mean(values: Floats) -> Floats:
            return np.bincount(key, np.multiply(log["steps"], values, dtype=float)) / steps

        batches = StepBatches(
            **{name: log[name][first].astype(float) for name in _SHAPE},
            **{name: mean(log[name]) for name in _AMOUNTS},
            decode_ps=mean(log["decode"] + self._later_ps),
            prefill_ps=mean(log["prefill"]),
        )
        return self.design.costs.steps(batches), key

    @cached_property
    def _class_counts(self) -> Floats:
        return np.bincount(self.classes[1], self.steps_in_window).astype(float)

    @cached_property
    def _busy_s(self) -> Floats:
        return np.asarray(self.steps_in_window / self.log["steps"] * self.length_s)

    @property
    def busy_share(self) -> float:
        return (
            float(self._busy_s.sum()) / self.duration_s / self.design.replicas / self.design.lanes
        )

    @property
    def active_w(self) -> float:
        """The mean over the window, above idle."""
        costs, steps = self.design.costs, self.classes[0]
        active_s = float(self._class_counts @ active_energy(steps, costs.time(steps), costs.power))
        return costs.server.parallel.tp * costs.server.device.tdp_w * active_s / self.duration_s

    @cached_property
    def spent_s(self) -> dict[str, float]:
        """The time in steps, by what was waited for."""
        time, counts = self.design.costs.time(self.classes[0]), self._class_counts
        spent_s = dict(zip(RESOURCES, (counts @ time.gpu_s).tolist(), strict=True))
        spent_s["host"] = float(counts @ time.host_s)
        if self.design.costs.streaming:  # with what its links' other users cost it
            spent_s["offload"] = max(float(self._busy_s.sum()) - sum(spent_s.values()), 0)
        return spent_s

    @property
    def bound_by(self) -> str:
        busy_s = self._busy_s
        for reason, name in ((BY_MEMORY, "kv_cache"), (BY_SEQUENCES, "max_num_seqs")):
            if busy_s @ (self.log["blocked"] == reason) > _NOTABLE_SHARE * busy_s.sum():
                return name
        return max(self.spent_s, key=self.spent_s.__getitem__)

    @property
    def kv_shares(self) -> Floats:
        """In use at the start of each leap."""
        free = self.log["free_bytes"].astype(float) / self.design.lane_pool.size_bytes
        return np.asarray(np.clip(1 - free, 0, 1))

    def token_gaps(self) -> tuple[Floats, Floats]:
        """Single gaps between tokens in seconds, and how many there were of each."""
        log, decoded = self.log, self.log["decodes"] > 0
        share, steps = (self.steps_in_window / log["steps"])[decoded], log["steps"][decoded]
        step_ps, increase_ps = log["step"][decoded], log["increase"][decoded]
        decodes = log["decodes"][decoded]
        # Requests that sat out prefill-only steps wait for those too, before a leap's first token.
        index = np.arange(len(decoded))
        stall_start = np.maximum.accumulate(np.where(decoded | (log["held"] == 0), index + 1, 0))
        origin = np.concatenate([[0], stall_start[:-1]])[decoded]
        stalled = np.minimum(log["held"][origin], decodes) * (origin < index[decoded])
        stall_s = self.start_s[decoded] - self.start_s[origin]
        first, last, _ = self._run.workload.measured.indices(len(self._run.workload))
        resumed_ps = [
            gap for request, gap in self._run.metrics.stalls_ps if first <= request < last
        ]
        long = steps > 1
        later_ps = step_ps[long, None] + (increase_ps * steps)[long, None] * _GAP_SAMPLES
        later = np.repeat(
            (share * decodes * (steps - 1))[long] / len(_GAP_SAMPLES), len(_GAP_SAMPLES)
        )
        gaps_ps = [step_ps, step_ps + stall_s * PS_PER_S, later_ps.ravel(), np.array(resumed_ps)]
        counts = [share * (decodes - stalled), share * stalled, later, np.ones(len(resumed_ps))]
        gaps_s, weights = np.concatenate(gaps_ps) / PS_PER_S, np.concatenate(counts)
        return gaps_s[weights > 0], weights[weights > 0]


class ClusterActivity:
    """Of all the pools. `decode` is the only one, unless prefill runs apart."""

    def __init__(self, design: Design, run: Run) -> None:
        self._design, self._run = design, run
        designs = [design, design.prefill or design]
        self.pools = [
            PoolActivity(own, run, log) for own, log in zip(designs, run.logs, strict=False)
        ]
        self.decode, self.duration_s = self.pools[0], self.pools[0].duration_s

    @cached_property
    def useful_share(self) -> float:
        """Answers' tokens for each one that a step gave. Drafts add to it; padding takes away."""
        given = sum(float(p.log["steps"] @ outputs(p.log)) for p in self.pools)
        return float(self._run.workload.output_tokens[~self._run.rejected].sum()) / given

    @property
    def output_tokens(self) -> float:
        return self.useful_share * sum(
            float(p.steps_in_window @ outputs(p.log)) for p in self.pools
        )

    @property
    def power_w(self) -> float:
        """The mean over the window, for all running GPUs."""
        idle_w = limit_w = 0.0
        for pool in self._design.pools:
            server = pool.costs.server
            idle_w += pool.replicas * server.gpus * server.device.tdp_w * pool.costs.power.idle
            limit_w += pool.replicas * server.power_limit_w
        return min(idle_w + sum(pool.active_w for pool in self.pools), max(limit_w, idle_w))

    @property
    def time_shares(self) -> dict[str, float]:
        spent_s = {k: sum(p.spent_s.get(k, 0) for p in self.pools) for k in self.decode.spent_s}
        return {name: time_s / sum(spent_s.values()) for name, time_s in spent_s.items()}


def outputs(log: Log) -> Floats:
    return np.asarray(log["decodes"] + log["ends"], dtype=float)
