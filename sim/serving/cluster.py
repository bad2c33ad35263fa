"""Sends a workload's requests to a design's engines, and collects their times.

In an *open loop*, requests arrive at their own times, however slow the service is. In a *closed
loop*, a fixed number of clients each send a request when their last one has finished. In both, a
later turn of a conversation also waits for the answer to the turn before it.

A request goes to the router of the entrance pool, which submits it to a `Replica`. From there the
engines drive themselves with timers, and report back through `DeploymentSim._finish`.

The usual designs run in a compiled twin of this loop instead; see `compiled_run.py`.
"""

from collections import Counter
from dataclasses import dataclass
from itertools import islice

import numpy as np

from ...estimators.serving.step import PS_PER_S
from ...models.traffic.workloads import Workload
from ..core.records import StepLog, join_logs
from ..core.sequence import sequence_maker
from ..engine.context import SimContext
from .clients import Clients, Watch
from .compiled_run import can_run_compiled, run_compiled
from .design import Design
from .disaggregation import Disaggregated, SmPartitioned, Uplinks
from .replica_pool import ReplicaPool
from .run import Run


def simulate(
    design: Design,
    workload: Workload,
    leap: bool = True,
    record: bool = True,
    watch: Watch | None = None,
) -> Run:
    """Serves a workload to its end, or until `watch` stops it.

    Without `leap`, every step is an event of its own, which gives the same times more slowly.
    Without `record`, no steps or transfers are logged, but only the requests' times.
    """
    run = run_compiled if can_run_compiled(design, workload) else run_in_python
    return run(design, workload, leap, record, watch)


def run_in_python(
    design: Design, workload: Workload, leap: bool, record: bool, watch: Watch | None
) -> Run:
    """As `simulate`, for any design. Where the compiled loop can run, it gives the same."""
    from ..core.events import Environment

    env = Environment()
    cluster = DeploymentSim(SimContext(env, workload, leap, record), design, watch)
    cluster.start()
    env.run()
    return cluster.so_far([join_logs([e.log for e in pool.engines]) for pool in cluster.pools])


@dataclass(eq=False)
class DeploymentSim:
    """The clients and the pools of one deployment. A fleet runs several in one environment."""

    context: SimContext
    design: Design
    watch: Watch | None = None
    uplinks: Uplinks | None = None

    def __post_init__(self) -> None:
        context = self.context
        design = self.design
        self._env = context.env
        self._metrics = context.metrics
        self._workload = workload = context.workload
        # The pool that decodes comes first, and the one that takes new requests last.
        if design.prefill:
            self.pools = Disaggregated(context, design, self._finish, self.uplinks).pools
        elif design.partitioned_costs:
            self.pools = SmPartitioned(context, design, self._finish).pools
        else:
            self.pools = [ReplicaPool(context, "replica", design, self._finish)]
        self.serving_replicas = design.replicas  # among which the open streams are shared
        self.losses = Counter[int]()  # how often failures have lost each request
        self._new_sequence = sequence_maker(workload, design.config.mechanisms.generation)

        self._clients = Clients(design, workload, self._metrics)
        self._rejected = self._clients.rejected
        accepted = np.flatnonzero(~self._rejected)
        self._unsent = iter(accepted.data)
        self._num_accepted = len(accepted)
        self._num_sent = self._num_finished = 0
        self._next_turns: dict[int, int] = {}  # the turn that waits for each of these requests
        self._watch_counts = set(self._clients.watch_counts() if self.watch else ())

    def start(self) -> None:
        """Starts the traffic. The caller then runs the environment."""
        if self._workload.concurrency:
            for request in islice(self._unsent, self._workload.concurrency):
                if delay_s := self._workload.arrival_s[request]:
                    self._env.call_later(delay_s, self._send, request)
                else:
                    self._send(request)
        else:
            self._arrival_ps = np.rint(self._workload.arrival_s * PS_PER_S).data
            self._next = next(self._unsent, None)
            self._env.start_timer(0, self._send_arrivals, self._env.STARTING)

    @property
    def is_done(self) -> bool:
        """Whether every request has finished or was rejected."""
        return self._num_finished == self._num_accepted

    def submit(self, request: int) -> None:
        """Routes a request to an engine. If one that was lost is submitted again, it starts over,
        but its times still count from when it was first sent."""
        sequence = self._new_sequence(request)
        entrance = self.pools[-1]
        entrance.engines[entrance.route(sequence)].submit(sequence)

    def retry(self, request: int, max_retries: int) -> None:
        """Submits a request that a failure has lost. One lost too often counts as rejected."""
        self.losses[request] += 1
        if self.losses[request] <= max_retries:
            self.submit(request)
            return
        self._rejected[request] = True
        self._finish([request])
        self._metrics.first_token_ps[request] = self._metrics.finished_ps[request] = np.nan

    def so_far(self, logs: list[StepLog]) -> Run:
        """The run up to the present, with each pool's step log if those are given."""
        return Run(
            self.design,
            self._workload,
            self._metrics,
            self._rejected,
            logs,
            [str(engine) for pool in self.pools for engine in pool.ids] if logs else [],
            self.context.transfers,
            self._env.now_s,
        )

    def _send_arrivals(self, _: object) -> None:
        """Sends an open loop's requests that are due, and sets a timer for the next one."""
        while self._next is not None:
            if (gap_ps := int(self._arrival_ps[self._next]) - self._env.now) > 0:
                self._env.start_timer(gap_ps, self._send_arrivals)
                return
            self._send(self._next)
            self._next = next(self._unsent, None)

    def _send(self, request: int) -> None:
        """Sends a request that is due, unless it must wait for its conversation."""
        traits = self._workload.traits
        metrics = self._metrics
        if traits.turns is not None:
            before = request - traits.conversations  # the turn, or the conversation, before it
            if before >= 0 and metrics.engines[before] < 0 and not self._rejected[before]:
                self._next_turns[before] = request
                return
        if self._clients.counts_streams:
            metrics.streams[request] = (self._num_sent - self._num_finished) / self.serving_replicas
        metrics.queued_ps[request] = self._env.now
        self.submit(request)
        self._num_sent += 1
        is_watched = self._num_sent in self._watch_counts
        if is_watched and self.watch and self.watch(self.so_far([]), self._num_sent):
            self._watch_counts.clear()
            self._env.stop()

    def _finish(self, requests: list[int]) -> None:
        """Records that these requests have ended, and sends whatever waited for them."""
        env = self._env
        self._num_finished += len(requests)
        for request in requests:
            self._metrics.finished_ps[request] = env.now
            if request in self._next_turns:
                env.call_later(0, self._send, self._next_turns.pop(request))
            if self._workload.concurrency and (following := next(self._unsent, None)) is not None:
                # The client's next request first passes the front end, and is never early.
                early_s = self._workload.arrival_s[following] - env.now_s
                env.call_later(
                    max(self._clients.delay_s[following], early_s), self._send, following
                )
