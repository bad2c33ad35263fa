"""Sends a workload's requests to a design's engines, and collects their times.

In an *open loop*, requests arrive at their own times, however slow the service is. In a *closed
loop*, a fixed number of clients each send a request when their last one has finished. In both, a
later turn of a conversation also waits for the answer to the turn before it.

A request goes to the router of the entrance pool, which submits it to a `Replica`. From there the
engines drive themselves with timers, and report back through `DeploymentSim._finish`.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import numpy as np
from simpy.core import StopSimulation
from simpy.events import URGENT

from ...estimators.serving.step import PS_PER_S
from ...models.traffic.workloads import Workload
from ..core.events import Environment, Timer
from ..core.records import StepLog, join_logs
from ..core.sequence import sequence_maker
from ..engine.context import SimContext
from .design import Design
from .disaggregation import Disaggregated, SmPartitioned, Uplinks
from .replica_pool import ReplicaPool
from .run import Run

_MIN_WATCH_INTERVAL = 128  # requests; longer runs are watched less often, as a watcher reads all

Watch = Callable[[Run, int], bool]
"""Sees the run so far and the number of requests sent. Returning True stops the run."""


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

        self._rejected = design.rejects(workload)
        accepted = np.flatnonzero(~self._rejected)
        self._unsent = iter(accepted.data)
        self._num_accepted = len(accepted)
        self._num_sent = self._num_finished = 0
        self._next_turns: dict[int, int] = {}  # the turn that waits for each of these requests
        self._watch_interval = max(_MIN_WATCH_INTERVAL, len(workload) // 200)
        self._stop = self._env.event()
        self._stop.callbacks.append(StopSimulation.callback)

        # Requests that have arrival times may never keep all of a closed loop's clients busy.
        self._counts_streams = not workload.concurrency or bool(workload.rate_per_s)
        if clients := workload.concurrency:
            self._metrics.streams[:] = max(min(clients, len(workload)) / design.replicas - 1, 0)
            # An event loop's delays vary. Equal ones would herd a closed loop's clients into waves.
            jitter = np.random.default_rng(0).exponential(size=len(workload))
            self._client_delay_s = self.so_far([]).front_end_s * jitter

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
            Timer(self._env, 0, self._send_arrivals, URGENT)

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
                Timer(self._env, gap_ps, self._send_arrivals)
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
        if self._counts_streams:
            metrics.streams[request] = (self._num_sent - self._num_finished) / self.serving_replicas
        metrics.queued_ps[request] = self._env.now
        self.submit(request)
        self._num_sent += 1
        if self._num_sent % self._watch_interval or not self.watch or self._stop.triggered:
            return
        if self.watch(self.so_far([]), self._num_sent):
            self._stop.succeed()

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
                env.call_later(max(self._client_delay_s[following], early_s), self._send, following)
