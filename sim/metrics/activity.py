"""What engines did over a run, read from their step logs: throughput, time, energy, token gaps."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ...estimators.kernel.parts import RESOURCES
from ...estimators.serving.step import PS_PER_S, StepBatches
from ...estimators.serving.step_time import StepClasses, StepTime, active_energy
from ...models.base.ops import Floats
from ..core.records import StepLog
from ..serving.design import Design
from ..serving.run import Run

_GAP_SAMPLES = np.array([0.125, 0.375, 0.625, 0.875])  # places in a leap that stand for its steps
_CLASSES_AT_ONCE = 400  # so few are priced within the CPU's cache, which is much quicker
# Steps that agree in these columns form a class, which takes the mean of the others.
_SHAPE = ("decodes", "prompts", "prompt_tokens", "all_prompt_tokens", "ends")
_AMOUNTS = (
    "prefill_attention_ps",
    "adapters",
    "transit_bytes",
    "tier_weights_bytes",
    "tier_cache_bytes",
)


def integral(starts_s: Floats, ends_s: Floats, levels: Floats, until_s: Floats) -> Floats:
    """The area up to each of `until_s` under a sum of pulses, each on from its start to its end."""
    times_s = np.concatenate([[0], starts_s, ends_s])
    order = np.argsort(times_s, kind="stable")
    sums = np.concatenate([[0], levels, -levels])[order].cumsum()
    areas = np.concatenate([[0], (sums[:-1] * np.diff(times_s[order])).cumsum()])
    return np.asarray(np.interp(until_s, times_s[order], areas))


class PoolActivity:
    """What the engines of one pool did. Arrays are by leap, and means are over `Run.window_s`."""

    def __init__(self, design: Design, run: Run, log: StepLog) -> None:
        self.design = design
        self.log = log
        self.run = run
        self.num_engines = design.replicas * design.config.virtual_engines
        self._mean_increase_ps = (log["steps"] - 1) / 2 * log["increase_ps"]  # over the first step
        self.start_s = log["start_ps"] / PS_PER_S
        self.length_s = log["steps"] * (log["step_ps"] + self._mean_increase_ps) / PS_PER_S
        self.end_s = self.start_s + self.length_s
        self.tokens_per_step = (log["decodes"] + log["ends"]).astype(float)
        first_s, last_s = run.window_s
        self.duration_s = last_s - first_s
        self.steps_in_window = self.steps_within(
            np.array([first_s]), np.array([last_s]), np.ones(1)
        )
        # A batch that waits behind others in a pipeline keeps no GPU busy.
        self.wait_s = log["wait_ps"].astype(float) / PS_PER_S
        self.busy_s = self.steps_in_window / log["steps"] * (self.length_s - self.wait_s)

    def steps_within(self, starts_s: Floats, ends_s: Floats, weights: Floats) -> Floats:
        """For each leap, the weighted number of its steps that lie inside these intervals."""
        before, after = integral(starts_s, ends_s, weights, np.stack([self.start_s, self.end_s]))
        return np.asarray(self.log["steps"] * np.maximum(after - before, 0) / self.length_s)

    @cached_property
    def classes(self) -> tuple[StepClasses, NDArray[np.intp]]:
        """The classes of steps with the same shape, priced once each; and each leap's class."""
        log = self.log
        # The shape's columns are packed into one integer, which sorts far faster than rows do.
        keys = np.zeros(len(log), dtype=np.int64)
        for name in _SHAPE:
            size = int(log[name].max(initial=0)) + 1
            if int(keys.max(initial=0)) * size > 2**62:
                keys = np.unique(keys, return_inverse=True)[1]
            keys = keys * size + log[name]
        _, first, classes = np.unique(keys, return_index=True, return_inverse=True)
        steps = np.bincount(classes, log["steps"])

        def mean(values: Floats) -> Floats:
            return np.bincount(classes, np.multiply(log["steps"], values, dtype=float)) / steps

        batches = StepBatches(
            **{name: log[name][first].astype(float) for name in _SHAPE},
            **{name: mean(log[name]) for name in _AMOUNTS},
            decode_attention_ps=mean(log["decode_attention_ps"] + self._mean_increase_ps),
        )
        pieces = np.array_split(np.array(batches), len(first) // _CLASSES_AT_ONCE + 1, axis=1)
        priced = [self.design.costs.steps(StepBatches(*piece)) for piece in pieces]
        return StepClasses(*map(np.concatenate, zip(*priced, strict=True))), classes

    @cached_property
    def _time(self) -> StepTime:
        return self.design.costs.time(self.classes[0])

    @cached_property
    def _class_counts(self) -> Floats:
        return np.bincount(self.classes[1], self.steps_in_window).astype(float)

    @property
    def busy_share(self) -> float:
        """The share of the time in which an engine ran a step."""
        return float(self.busy_s.sum()) / self.duration_s / self.num_engines

    @property
    def active_w(self) -> float:
        """The mean power of the pool's GPUs, above what they draw when idle."""
        costs = self.design.costs
        steps = self.classes[0]
        active_s = float(self._class_counts @ active_energy(steps, self._time, costs.power))
        return costs.config.parallel.tp * costs.config.device.tdp_w * active_s / self.duration_s

    @cached_property
    def spent_s(self) -> dict[str, float]:
        """The time in steps, by the resource that bounded it."""
        time = self._time
        spent_s = dict(zip(RESOURCES, (self._class_counts @ time.gpu_s).tolist(), strict=True))
        spent_s["host"] = float(self._class_counts @ time.host_s)
        if self.design.costs.streaming:  # the rest, which includes the waits for shared links
            spent_s["offload"] = max(float(self.busy_s.sum()) - sum(spent_s.values()), 0)
        return spent_s

    @property
    def kv_shares(self) -> Floats:
        """The share of its engine's KV cache that was in use at the start of each leap."""
        free = self.log["free_bytes"].astype(float) / self.design.engine_pool.size_bytes
        return np.asarray(np.clip(1 - free, 0, 1))

    def token_gaps(self) -> tuple[Floats, Floats]:
        """Inter-token latencies in seconds, and how many gaps between tokens each stands for."""
        has_decodes = self.log["decodes"] > 0
        steps, step_ps, increase_ps, decodes = (
            self.log[name][has_decodes] for name in ("steps", "step_ps", "increase_ps", "decodes")
        )
        share = self.steps_in_window[has_decodes] / steps  # of each leap, in the window

        # A leap's first token comes after one step. Sequences that sat out prefill-only steps just
        # before it have waited since the first of those, which is the leap at `origin`.
        index = np.arange(len(self.log))
        stalls_nobody = has_decodes | (self.log["decoding"] == 0)
        next_origin = np.maximum.accumulate(np.where(stalls_nobody, index + 1, 0))
        origin = np.concatenate([[0], next_origin[:-1]])[has_decodes]
        stalled = np.minimum(self.log["decoding"][origin], decodes)
        stalled *= origin < index[has_decodes]
        stall_ps = (self.start_s[has_decodes] - self.start_s[origin]) * PS_PER_S

        # The later steps of a leap are sampled at a few places.
        is_long = steps > 1
        rise_ps = (increase_ps * steps)[is_long, None]
        later_ps = step_ps[is_long, None] + rise_ps * _GAP_SAMPLES
        later = (share * decodes * (steps - 1))[is_long] / len(_GAP_SAMPLES)

        measured = range(len(self.run.workload))[self.run.workload.measured]
        preempted_ps = [gap for request, gap in self.run.metrics.stalls_ps if request in measured]
        gaps_ps, counts = np.hstack(
            [
                (step_ps, share * (decodes - stalled)),
                (step_ps + stall_ps, share * stalled),
                (later_ps.ravel(), later.repeat(len(_GAP_SAMPLES))),
                (np.array(preempted_ps), np.ones(len(preempted_ps))),
            ]
        )
        return gaps_ps[counts > 0] / PS_PER_S, counts[counts > 0]


@dataclass
class ClusterActivity:
    """What all the pools did. `decode` is the only pool, unless prefill has engines of its own."""

    run: Run

    def __post_init__(self) -> None:
        run = self.run
        designs = [run.design, run.design.prefill or run.design]
        self.pools = [
            PoolActivity(own, run, log) for own, log in zip(designs, run.logs, strict=False)
        ]
        self.decode = self.pools[0]
        self.duration_s = self.decode.duration_s

    @cached_property
    def useful_share(self) -> float:
        """Output tokens for each token that the log counts. Drafts raise it; padding lowers it."""
        logged = sum(float(pool.log["steps"] @ pool.tokens_per_step) for pool in self.pools)
        return float(self.run.workload.output_tokens[~self.run.rejected].sum()) / logged

    @property
    def output_tokens(self) -> float:
        """The output tokens in the window."""
        logged = sum(float(pool.steps_in_window @ pool.tokens_per_step) for pool in self.pools)
        return self.useful_share * logged

    @property
    def power_w(self) -> float:
        """The mean power of all the running GPUs."""
        idle_w = limit_w = 0.0
        for pool in self.run.design.pools:
            config = pool.config
            idle_w += pool.replicas * config.gpus * config.device.tdp_w * pool.costs.power.idle
            limit_w += pool.replicas * config.replica_power_limit_w
        return min(idle_w + sum(pool.active_w for pool in self.pools), max(limit_w, idle_w))

    @property
    def time_shares(self) -> dict[str, float]:
        """The share of all step time that each resource bounded."""
        spent_s = {k: sum(p.spent_s.get(k, 0) for p in self.pools) for k in self.decode.spent_s}
        return {name: time_s / sum(spent_s.values()) for name, time_s in spent_s.items()}
