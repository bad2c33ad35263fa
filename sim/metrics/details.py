"""The tables behind a summary: a run request by request, and over time."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ...estimators.serving.step import PS_PER_S
from ...models.base.ops import Floats
from ...models.scenarios.serving import Targets
from .activity import ClusterActivity, integral

Columns = dict[str, NDArray[np.generic]]


@dataclass
class Details(ClusterActivity):
    """What a `Simulation` keeps of its run: the activity, and tables that are made on demand."""

    targets: Targets

    @cached_property
    def phases_s(self) -> dict[str, Floats]:
        """Each request's time in each phase. They add up to its end-to-end time."""
        run = self.run
        fetch_s = run.metrics.fetching_ps / PS_PER_S
        prefilled_s = np.fmin(run.metrics.prefilled_ps / PS_PER_S, run.first_token_s)
        preempted_s = np.zeros(len(run.workload))
        for request, stall_ps in run.metrics.stalls_ps:
            preempted_s[request] += stall_ps / PS_PER_S
        running_s = run.finished_s - run.first_token_s - preempted_s
        behind_s = np.minimum(self._behind_prompts_s(), running_s)
        phases_s = {
            "front_end": run.front_end_s,
            "queue": run.admitted_s - run.queued_s,
            "fetch": fetch_s,
            "prefill": prefilled_s - run.admitted_s - fetch_s,
            "handover": run.first_token_s - prefilled_s,
            "decode": running_s - behind_s,
            "behind_prompts": behind_s,
            "preempted": preempted_s,
        }
        return {name: np.where(run.rejected, np.nan, own_s) for name, own_s in phases_s.items()}

    def _behind_prompts_s(self) -> Floats:
        """The time that each request spent decoding in steps that also ran others' prompts, or
        behind such steps in a pipeline."""
        run = self.run
        pool = self.decode
        if not len(pool.log):
            return np.zeros(len(run.workload))
        # The engines are laid end to end on one time axis, so that one search serves them all.
        span_s = run.now_s + 1
        starts_s = pool.start_s + span_s * pool.log["engine"]
        spent_s = np.where(pool.log["prompts"] > 0, pool.length_s, pool.wait_s)
        times_s = np.nan_to_num([run.first_token_s, run.finished_s]) + span_s * run.metrics.engines
        leaps = np.maximum(np.searchsorted(starts_s, times_s, "right") - 1, 0)
        in_leap_s = np.clip(times_s - starts_s[leaps], 0, spent_s[leaps])
        at_first_s, at_last_s = (spent_s.cumsum() - spent_s)[leaps] + in_leap_s
        return np.asarray(at_last_s - at_first_s)

    def per_request(self) -> Columns:
        """A row for each measured request."""
        run = self.run
        workload = run.workload
        every = {
            "request": np.arange(len(workload)),
            "arrived_at": np.where(run.rejected, workload.arrival_s, run.queued_s),
            "input_tokens": workload.input_tokens,
            "output_tokens": workload.output_tokens,
            "cached_tokens": run.metrics.cached_tokens,
            "adapter": workload.traits.adapters,
            "priority": workload.traits.priorities,
            "turn": workload.traits.turns,
            "engine": np.array([*run.engines, ""], dtype=object)[run.metrics.engines],
            "rejected": run.rejected,
        }
        return {
            **{name: own[workload.measured] for name, own in every.items() if own is not None},
            "met_targets": run.met(self.targets),
            "ttft_ms": run.latencies_s["ttft"] * 1e3,
            "tpot_ms": run.latencies_s["tpot"] * 1e3,
            "e2e_s": run.latencies_s["e2e"],
            **{f"{name}_s": own_s[workload.measured] for name, own_s in self.phases_s.items()},
        }

    def over_time(self, points: int) -> Columns:
        """Means over equal intervals of the whole run. `time_s` is where each starts."""
        run = self.run
        edges_s = np.linspace(0, np.nanmax(run.finished_s), points + 1)
        queued_s, admitted_s, finished_s = (
            times_s[~run.rejected] for times_s in (run.queued_s, run.admitted_s, run.finished_s)
        )

        def mean_level(starts_s: Floats, ends_s: Floats, levels: Floats | float = 1) -> Floats:
            areas = integral(starts_s, ends_s, np.full(len(starts_s), levels), edges_s)
            return np.maximum(np.diff(areas), 0) / np.diff(edges_s)

        logged_per_s = sum(
            mean_level(p.start_s, p.end_s, p.log["steps"] * p.tokens_per_step / p.length_s)
            for p in self.pools
        )
        columns: Columns = {
            "time_s": edges_s[:-1],
            "arrivals_per_s": np.histogram(queued_s, edges_s)[0] / edges_s[1],
            "completions_per_s": np.histogram(finished_s, edges_s)[0] / edges_s[1],
            "waiting": mean_level(queued_s, admitted_s),
            "running": mean_level(admitted_s, finished_s),
            "output_tokens_per_s": np.asarray(logged_per_s * self.useful_share),
        }
        for prefix, pool in zip(("", "prefill_"), self.pools, strict=False):
            busy = 1 - pool.wait_s / pool.length_s
            for name, levels in (("busy_share", busy), ("kv_share", pool.kv_shares)):
                columns[prefix + name] = (
                    mean_level(pool.start_s, pool.end_s, levels) / pool.num_engines
                )
        return columns
