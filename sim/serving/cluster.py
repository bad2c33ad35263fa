"""Pools of replicas, fed by a workload."""

from collections.abc import Callable, Generator
from functools import partial

import numpy as np
import simpy

from ...estimators.serving.step import PS_PER_S
from ...models.base.ops import Floats
from ...models.traffic.workloads import Workload
from ..core.request_metrics import RequestMetrics
from ..core.sequence import sequence_maker
from ..core.step_log import Log, unpack
from ..core.timer import TimerEvent
from ..core.wiring import Uplinks, Wiring
from .design import Design
from .disaggregation import Disaggregated, SmPartitioned
from .replica_pool import ReplicaPool, SimContext
from .run import Run

_WATCH_EVERY = 128  # requests; at least, since a watcher may read all of them

Watch = Callable[[Run, int], bool]
"""Sees the run so far and the number of requests sent. Returning True stops the run."""


def simulate(
    design: Design,
    workload: Workload,
    leap: bool = True,
    record: bool = True,
    watch: Watch | None = None,
) -> Run:
    """Without `leap`, every step is an event. Without `record`, only requests' times are kept."""
    env = simpy.Environment(0)
    cluster = Cluster(env, design, workload, leap, record, watch)
    cluster.start()
    cluster.stop.callbacks.append(simpy.core.StopSimulation.callback)
    env.run()
    return cluster.so_far([unpack([r.log for r in kv_pool.replicas]) for kv_pool in cluster.pools])


class Cluster:
    def __init__(
        self,
        env: simpy.Environment,
        design: Design,
        workload: Workload,
        leap: bool,
        record: bool,
        watch: Watch | None = None,
        uplinks: Uplinks | None = None,
    ) -> None:
        self._env, self._design, self._workload, self._watch = env, design, workload, watch
        self._ledger = metrics = RequestMetrics(len(workload))
        self._world = world = SimContext(
            env, workload, metrics, Wiring(env, record), {}, leap, record
        )
        self._sequence = sequence_maker(workload, design.costs.server.mechanisms.generation)
        if design.prefill or design.crowded:
            kind = partial(Disaggregated, uplinks=uplinks) if design.prefill else SmPartitioned
            phases = kind(world, design, self._finish)
            self.pools, self._route = [phases.decode, phases.prefill], phases.route
        else:
            self.pools = [ReplicaPool(world, "replica", design, design.router, self._finish)]
            self._route = self.pools[0].route
        self.serving = design.replicas  # among which the open streams are shared
        self._entrances = self.pools[-1].replicas
        self._rejected = design.rejects(workload)
        self._sendable = np.count_nonzero(~self._rejected)
        self._streams = np.frombuffer(metrics.streams)
        # Requests that have times of their own may never keep all the clients busy.
        self._is_paced = not workload.concurrency or bool(workload.rate_per_s)
        if clients := workload.concurrency:
            self._streams[:] = max(min(clients, len(workload)) / design.replicas - 1, 0)
            # An event loop's delays vary. Equal ones would herd a closed loop's clients into waves.
            jitter = np.random.default_rng(0).exponential(size=len(workload))
            self._client_delay_s = self._front_end_s() * jitter
        self._unsent = iter(np.flatnonzero(~self._rejected).data)
        self._next_turns: dict[int, int] = {}  # that wait for these requests' answers
        self._sent = self._finished = 0
        self._watch_every = max(_WATCH_EVERY, len(workload) // 200)
        self.stop = env.event()

    def start(self) -> None:
        if self._workload.concurrency:
            for _ in range(self._workload.concurrency):
                if (request := next(self._unsent, None)) is not None:
                    self._send_when_released(0, request)
        else:
            self._env.process(self._arrivals())

    @property
    def is_done(self) -> bool:
        return self._finished == self._sendable

    def send_again(self, request: int) -> None:
        """From the start, for it was lost. Its times still count from when it first came."""
        self._entrances[self._route(request)].submit(self._sequence(request))

    def give_up(self, request: int) -> None:
        """It then counts as rejected."""
        self._rejected[request] = True
        self._finish([request])
        self._ledger.first_token_ps[request] = self._ledger.finished_ps[request] = np.nan

    def so_far(self, logs: list[Log]) -> Run:
        names = [str(place) for kv_pool in self.pools for place in kv_pool.places] if logs else []
        facts = (self._workload, self._ledger, self._rejected, self._front_end_s())
        return Run(*facts, logs, names, self._world.wiring.transfers, self._env.now / PS_PER_S)

    def _front_end_s(self) -> Floats:
        return np.asarray(
            self._design.costs.front_end_s(self._workload.input_tokens.astype(float), self._streams)
        )

    def _arrivals(self) -> Generator[simpy.Event, None, None]:
        arrival_ps, now_ps = np.rint(self._workload.arrival_s * PS_PER_S).data, 0
        for request in self._unsent:
            if (gap_ps := int(arrival_ps[request]) - now_ps) > 0:
                yield self._env.timeout(gap_ps)
                now_ps += gap_ps
            self._send(request)

    def _send(self, request: int, _: simpy.Event | None = None) -> None:
        traits, metrics = self._workload.traits, self._ledger
        if traits.turns is not None:  # it waits for a turn, or for the conversation, before it
            before = request - traits.conversations
            if before >= 0 and metrics.engines[before] < 0 and not self._rejected[before]:
                self._next_turns[before] = request
                return
        if self._is_paced:
            metrics.streams[request] = (self._sent - self._finished) / self.serving
        metrics.queued_ps[request] = self._env.now
        self._entrances[self._route(request)].submit(self._sequence(request))
        self._sent += 1
        if self._sent % self._watch_every or not self._watch or self.stop.triggered:
            return
        if self._watch(self.so_far([]), self._sent):
            self.stop.succeed()

    def _finish(self, requests: list[int]) -> None:
        self._finished += len(requests)
        for request in requests:
            self._ledger.finished_ps[request] = self._env.now
            if request in self._next_turns:
                self._send_after(0, self._next_turns.pop(request))
            # In a closed loop the client now sends another, which first passes the front end.
            if self._workload.concurrency and (following := next(self._unsent, None)) is not None:
                self._send_when_released(self._client_delay_s[following], following)

    def _send_when_released(self, delay_s: float, request: int) -> None:
        """A client sends its request after this delay, but not before the request's arrival."""
        delay_s = max(delay_s, self._workload.arrival_s[request] - self._env.now / PS_PER_S)
        if delay_s or self._finished:
            self._send_after(delay_s, request)
        else:
            self._send(request)

    def _send_after(self, delay_s: float, request: int) -> None:
        TimerEvent(self._env, round(delay_s * PS_PER_S), partial(self._send, request))
