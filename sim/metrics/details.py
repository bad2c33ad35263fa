"""A run request by request, and over time."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ...estimators.serving.step import PS_PER_S
from ...models.base.ops import Floats
from ...models.scenarios.serving import Targets
from ..serving.run import Run
from .activity import ClusterActivity, PoolActivity, outputs

Columns = dict[str, NDArray[np.generic]]


class Details:
    def __init__(self, run: Run, usage: ClusterActivity, targets: Targets) -> None:
        self.run, self.usage, self.targets = run, usage, targets

    @cached_property
    def phases_s(self) -> dict[str, Floats]:
        """Where each request's time went. They add up to its whole time."""
        run, metrics = self.run, self.run.metrics
        admitted_s, prefilled_s, fetch_s = (
            np.frombuffer(times_ps) / PS_PER_S
            for times_ps in (metrics.admitted_ps, metrics.prefilled_ps, metrics.fetching_ps)
        )
        prefilled_s = np.fmin(prefilled_s, run.first_token_s)
        preempted_s = np.zeros(len(run.workload))
        for request, stall_ps in metrics.stalls_ps:
            preempted_s[request] += stall_ps / PS_PER_S
        running_s = run.finished_s - run.first_token_s - preempted_s
        behind_s = np.minimum(self._behind_prompts_s(), running_s)
        return {
            "front_end": np.where(run.rejected, np.nan, run.front_end_s),
            "queue": admitted_s - run.queued_s,
            "fetch": np.where(run.rejected, np.nan, fetch_s),
            "prefill": prefilled_s - admitted_s - fetch_s,
            "handover": run.first_token_s - prefilled_s,
            "decode": running_s - behind_s,
            "behind_prompts": behind_s,
            "preempted": np.where(run.rejected, np.nan, preempted_s),
        }

    def _behind_prompts_s(self) -> Floats:
        """The time of each answer in steps that also ran other requests' prompts."""
        run, pool = self.run, self.usage.decode
        if not len(pool.log):
            return np.zeros(len(run.workload))
        # Engines are laid end to end on one axis, so that one lookup serves them all.
        span_s, spent_s = run.now_s + 1, pool.length_s * (pool.log["prompts"] > 0)
        starts_s = pool.start_s + span_s * pool.log["engine"]
        before_s, shift_s = spent_s.cumsum() - spent_s, span_s * np.asarray(run.metrics.engines)

        def until(times_s: Floats) -> Floats:
            at_s = np.nan_to_num(times_s) + shift_s
            leap = np.maximum(np.searchsorted(starts_s, at_s, "right") - 1, 0)
            return np.asarray(before_s[leap] + np.clip(at_s - starts_s[leap], 0, spent_s[leap]))

        return until(run.finished_s) - until(run.first_token_s)

    def per_request(self) -> Columns:
        run, workload, traits = self.run, self.run.workload, self.run.workload.traits
        own = {"adapter": traits.adapters, "priority": traits.priorities, "turn": traits.turns}
        every: Columns = {
            "request": np.arange(len(workload)),
            "arrived_at": np.where(run.rejected, workload.arrival_s, run.queued_s),
            "input_tokens": workload.input_tokens,
            "output_tokens": workload.output_tokens,
            "cached_tokens": np.asarray(run.metrics.cached_tokens),
            **{name: column for name, column in own.items() if column is not None},
            "engine": np.array([*run.engines, ""], dtype=object)[np.asarray(run.metrics.engines)],
            "rejected": run.rejected,
        }
        latencies_s = run.latencies_s
        return {
            **{name: column[workload.measured] for name, column in every.items()},
            "met_targets": run.met(self.targets),
            "ttft_ms": latencies_s["ttft"] * 1e3,
            "tpot_ms": latencies_s["tpot"] * 1e3,
            "e2e_s": latencies_s["e2e"],
            **{f"{name}_s": times_s[workload.measured] for name, times_s in self.phases_s.items()},
        }

    def over_time(self, points: int) -> Columns:
        """Means over equal stretches of the whole run. `time_s` is where each starts."""
        run, usage = self.run, self.usage
        edges_s = np.linspace(0, float(np.nanmax(run.finished_s)), points + 1)
        admitted_s = run.admitted_s
        served = ~run.rejected

        def rate(times_s: Floats) -> Floats:
            return np.asarray(np.histogram(times_s[served], edges_s)[0] / edges_s[1])

        def present(starts_s: Floats, ends_s: Floats) -> Floats:
            return _mean_level(edges_s, starts_s[served], ends_s[served], np.ones(served.sum()))

        def level(pool: PoolActivity, values: Floats) -> Floats:
            return _mean_level(edges_s, pool.start_s, pool.start_s + pool.length_s, values)

        given = sum(level(p, p.log["steps"] * outputs(p.log) / p.length_s) for p in usage.pools)
        columns: Columns = {
            "time_s": edges_s[:-1],
            "arrivals_per_s": rate(run.queued_s),
            "completions_per_s": rate(run.finished_s),
            "waiting": present(run.queued_s, admitted_s),
            "running": present(admitted_s, run.finished_s),
            "output_tokens_per_s": np.asarray(given * usage.useful_share),
        }
        for prefix, pool in zip(("", "prefill_"), usage.pools, strict=False):
            engines = pool.design.replicas * pool.design.lanes
            columns[f"{prefix}busy_share"] = level(pool, np.ones(len(pool.log))) / engines
            columns[f"{prefix}kv_share"] = level(pool, pool.kv_shares) / engines
        return columns


def _mean_level(edges_s: Floats, starts_s: Floats, ends_s: Floats, levels: Floats) -> Floats:
    """Between each two edges, the mean sum of the levels that are on from a start to an end."""
    times_s = np.concatenate([[0], starts_s, ends_s])
    order = np.argsort(times_s, kind="stable")
    times_s, sums = times_s[order], np.concatenate([[0], levels, -levels])[order].cumsum()
    areas = np.concatenate([[0], (sums[:-1] * np.diff(times_s)).cumsum()])
    return np.asarray(np.maximum(np.diff(np.interp(edges_s, times_s, areas)), 0) / np.diff(edges_s))
