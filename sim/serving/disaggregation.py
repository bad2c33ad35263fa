"""Prefill and decode in engines of their own, and how a request passes from one to the other."""

from collections.abc import Callable
from functools import cache, partial

import simpy

from ..core.links import Path
from ..core.sequence import Sequence
from ..core.timer import TimerEvent
from ..core.wiring import Uplinks, handover_port
from ..engine.replica import Replica
from .design import Design
from .replica_pool import ReplicaPool, SimContext

OnFinish = Callable[[list[int]], None]


class Disaggregated:
    """A decode replica makes room for a request and then pulls its cache, which the prefill
    replica holds until then. The first token is sent from there.

    With `uplinks`, a cache stays in its rack unless the decoders there are much busier.
    """

    def __init__(
        self, world: SimContext, design: Design, on_finish: OnFinish, uplinks: Uplinks | None = None
    ) -> None:
        assert design.prefill
        self._world, self._uplinks = world, uplinks
        # Prefixes lie in the prefill pool, so only a blind router is of use for decoding.
        router = design.router if design.router == "round_robin" else "least_loaded"
        self.decode = decode = ReplicaPool(world, "decode", design, router, on_finish)
        self.prefill = ReplicaPool(
            world,
            "prefill",
            design.prefill,
            design.router,
            on_finish,
            self._hand_over,
            first_index=len(decode.replicas),
        )
        self.route = self.prefill.route
        gpus = sum(kv_pool.replicas * kv_pool.costs.server.gpus for kv_pool in design.pools)
        self._port = handover_port(self.prefill.server, decode.server, gpus)
        self._path = cache(self._new_path)

    def _new_path(self, source: int, target: int) -> Path:
        prefill, decode = self.prefill, self.decode
        ends = (prefill.places[source], prefill.server, decode.places[target], decode.server)
        shared = self._uplinks.crossed(ends[0].replica, ends[2].replica) if self._uplinks else ()
        return self._world.wiring.between(*ends, self._port, shared)

    def _hand_over(self, source: int, prefilled: Sequence) -> None:
        self.prefill.count(source, -1)
        holder = self.prefill.replicas[source]
        holder.scheduler.kv_pool.free_seats += prefilled.width
        TimerEvent(self._world.env, 0, partial(self._queue, source, holder, prefilled))

    def _queue(self, source: int, holder: Replica, prefilled: Sequence, _: simpy.Event) -> None:
        decode, p, near = self.decode, prefilled, None
        if self._uplinks:
            near = self._uplinks.near(self.prefill.places[source].replica, decode.loads)
        target = decode.route(p.request, near)
        sequence = Sequence(p.request, p.tokens, p.start, p.last, p.width, p.priority)
        path = self._path(source, target)
        sequence.is_new, sequence.source = False, (path, partial(self._free, holder, prefilled))
        decode.replicas[target].submit(sequence)

    @staticmethod
    def _free(replica: Replica, prefilled: Sequence) -> None:
        replica.scheduler.kv_pool.release(prefilled)
        if replica.scheduler.waiting:
            replica.interrupt()


class SmPartitioned:
    """Both engines of a replica use one pool, so no cache moves. Each has the whole GPU while the
    other is idle."""

    def __init__(self, world: SimContext, design: Design, on_finish: OnFinish) -> None:
        assert design.crowded
        self._env, self._ledger, self._on_finish = world.env, world.metrics, on_finish
        self.decode = decode = ReplicaPool(world, "decode", design, design.router, self._finish)
        self.prefill = ReplicaPool(
            world,
            "prefill",
            design,
            "least_loaded",
            self._finish,
            self._hand_over,
            beside=decode,
            first_index=len(decode.replicas),
        )
        self.route = decode.route
        self._costs = design.costs, design.crowded
        for index, pair in enumerate(zip(decode.replicas, self.prefill.replicas, strict=True)):
            for other, replica in enumerate(pair):  # `other` is its neighbour's place in `crowded`
                replica.on_busy = partial(self._crowd, index, other)

    def _crowd(self, index: int, phase: int, is_busy: bool) -> None:
        replica, (alone, crowded) = (self.prefill, self.decode)[phase].replicas[index], self._costs

        def change(_: simpy.Event) -> None:
            replica.costs = crowded[phase] if is_busy else alone
            replica.interrupt()

        TimerEvent(self._env, 0, change)

    def _hand_over(self, index: int, sequence: Sequence) -> None:
        replica = self.decode.replicas[index]

        def join(_: simpy.Event) -> None:
            replica.scheduler.mover.arrived.append(sequence)
            replica.interrupt()

        TimerEvent(self._env, 0, join)

    def _finish(self, requests: list[int]) -> None:
        is_prefill, index = divmod(self._ledger.engines[requests[0]], len(self.decode.replicas))
        if is_prefill:  # an answer of one token; its load was counted with the decoders
            self.decode.count(index, -len(requests))
        waiter = self.prefill.replicas[index]  # for room, perhaps
        TimerEvent(self._env, 0, lambda _: waiter.interrupt())
        self._on_finish(requests)
