"""What the replicas did over a run, read from their logs: throughput, time, energy, token gaps."""

from functools import cached_property

import numpy as np

from ..estimators.parts import RESOURCES, Steps, active_energy
from ..estimators.step import PS_PER_S
from ..models.ops import Floats
from .cluster import Design
from .replica import LOG_COLUMNS
from .run import Run
from .scheduler import BY_MEMORY, BY_SEQUENCES

_GAP_SAMPLES = np.array([0.125, 0.375, 0.625, 0.875])  # places in a leap that stand for its steps
_NOTABLE_SHARE = 0.05  # of busy time with the queue blocked, above which that limit binds


class Activity:
    def __init__(self, design: Design, run: Run) -> None:
        self._design, self._run = design, run
        table = np.concatenate(run.logs) if len(run.logs) > 1 else run.logs[0]
        self.log = log = dict(zip(LOG_COLUMNS, table.T, strict=True))
        self.start_s = log["start"] / PS_PER_S
        self._later_ps = (
            (log["steps"] - 1) / 2 * log["increase"]
        )  # a leap's mean step, less its first
        self.length_s = log["steps"] * (log["step"] + self._later_ps) / PS_PER_S
        first_s, last_s = run.window_s
        self.duration_s = last_s - first_s
        self.in_window = self.steps_within(np.array([first_s]), np.array([last_s]), np.ones(1))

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
    def classes(self) -> tuple[Steps, np.ndarray]:
        """Steps of one shape as one class, with its mean attention; and each leap's class."""
        log = self.log
        shape = [log[name] for name in ("tokens", "decodes", "prompts", "outputs")]
        key = np.zeros(len(self.start_s), dtype=np.int64)
        for column in shape:
            key = np.unique(
                key * (int(column.max()) + 1) + column.astype(np.int64), return_inverse=True
            )[1]
        first = np.unique(key, return_index=True)[1]
        steps = np.bincount(key, log["steps"])
        decode_ps, prefill_ps = (
            np.bincount(key, log["steps"] * time_ps) / steps
            for time_ps in (log["decode"] + self._later_ps, log["prefill"])
        )
        tokens, decodes, prompts, outputs = (column[first] for column in shape)
        costs = self._design.costs
        return costs.steps(tokens, decodes, prompts, outputs, decode_ps, prefill_ps), key

    @cached_property
    def _class_counts(self) -> Floats:
        return np.bincount(self.classes[1], self.in_window).astype(float)

    @property
    def output_tokens(self) -> float:
        return float(self.in_window @ self.log["outputs"])

    @property
    def power_w(self) -> float:
        """The mean over the window, for all running GPUs."""
        design, costs = self._design, self._design.costs
        steps = self.classes[0]
        active_s = float(self._class_counts @ active_energy(steps, costs.time(steps), costs.power))
        gpus_at_limit = design.replicas * costs.server.gpus * costs.power.idle
        gpus_at_limit += costs.server.shard.tp * active_s / self.duration_s
        return gpus_at_limit * costs.server.device.tdp_w

    @cached_property
    def time_shares(self) -> dict[str, float]:
        """Of the time in steps, by what was waited for."""
        time, counts = self._design.costs.time(self.classes[0]), self._class_counts
        spent_s = dict(zip(RESOURCES, (counts @ time.gpu_s).tolist(), strict=True))
        spent_s["host"] = float(counts @ time.host_s)
        return {name: time_s / sum(spent_s.values()) for name, time_s in spent_s.items()}

    @property
    def bound_by(self) -> str:
        busy_s = self.in_window / self.log["steps"] * self.length_s
        for reason, name in ((BY_MEMORY, "kv_cache"), (BY_SEQUENCES, "max_num_seqs")):
            if busy_s @ (self.log["blocked"] == reason) > _NOTABLE_SHARE * busy_s.sum():
                return name
        return max(self.time_shares, key=self.time_shares.__getitem__)

    @property
    def peak_kv_share(self) -> float:
        """At the start of any leap."""
        return 1 - float(self.log["free_bytes"].min()) / self._design.lane_pool.size_bytes

    def token_gaps(self) -> tuple[Floats, Floats]:
        """Single gaps between tokens in seconds, and how many there were of each."""
        log, decoded = self.log, self.log["decodes"] > 0
        share, steps = (self.in_window / log["steps"])[decoded], log["steps"][decoded]
        step_ps, increase_ps = log["step"][decoded], log["increase"][decoded]
        decodes = log["decodes"][decoded]
        # Requests that sat out prefill-only steps wait for those too, before a leap's first token.
        index = np.arange(len(decoded))
        stall_start = np.maximum.accumulate(np.where(decoded | (log["held"] == 0), index + 1, 0))
        origin = np.concatenate([[0], stall_start[:-1]])[decoded]
        stalled = np.minimum(log["held"][origin], decodes) * (origin < index[decoded])
        stall_s = self.start_s[decoded] - self.start_s[origin]
        first, last, _ = self._run.workload.measured.indices(len(self._run.workload))
        resumed_ps = [gap for request, gap in self._run.ledger.stalls_ps if first <= request < last]
        long = steps > 1
        later_ps = step_ps[long, None] + (increase_ps * steps)[long, None] * _GAP_SAMPLES
        later = np.repeat(
            (share * decodes * (steps - 1))[long] / len(_GAP_SAMPLES), len(_GAP_SAMPLES)
        )
        gaps_ps = [step_ps, step_ps + stall_s * PS_PER_S, later_ps.ravel(), np.array(resumed_ps)]
        counts = [share * (decodes - stalled), share * stalled, later, np.ones(len(resumed_ps))]
        gaps_s, weights = np.concatenate(gaps_ps) / PS_PER_S, np.concatenate(counts)
        return gaps_s[weights > 0], weights[weights > 0]
