"""Prefill and decode in engines of their own, and how a sequence passes from one to the other."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from ...estimators.serving.step import StepCosts
from ...models.hardware.tiers import BANDWIDTH_EFFICIENCY, port_bytes_per_s
from ..core.links import Link, Path
from ..core.sequence import RemoteKV, Sequence
from ..engine.context import SimContext
from ..engine.replica import Replica
from .design import Design
from .replica_pool import OnFinish, ReplicaPool

_HANDOVER_LATENCY_S = 1e-3  # assumed: the two engines tell each other where the blocks lie
# A cache stays in its rack while a decoder there has at most this many times the least load, and a
# few requests more.
_MAX_IMBALANCE = 1.5
_SLACK_REQUESTS = 4


class Uplinks(NamedTuple):
    """Which rack each replica stands in, and the links that all traffic between racks shares."""

    decode_racks: list[int]
    prefill_racks: list[int]
    link: Callable[[str], Link]  # gives the same link for the same name

    def crossed(self, prefill_replica: int, decode_replica: int) -> tuple[Link, ...]:
        """The uplinks between two replicas."""
        source = self.prefill_racks[prefill_replica]
        target = self.decode_racks[decode_replica]
        if source == target:
            return ()
        return self.link(f"rack {source} out"), self.link(f"rack {target} in")

    def nearby_decoder(self, prefill_replica: int, loads: list[int]) -> int | None:
        """The least loaded decoder in a prefill replica's rack, unless that is too busy."""
        rack = self.prefill_racks[prefill_replica]
        max_load = _MAX_IMBALANCE * min(loads) + _SLACK_REQUESTS
        near = (
            i for i, own in enumerate(self.decode_racks) if own == rack and loads[i] <= max_load
        )
        return min(near, key=loads.__getitem__, default=None)


class Disaggregated:
    """A prefill pool and a decode pool, on GPUs of their own.

    A prefilled sequence queues at a decoder. That admits it and then pulls its KV cache, which the
    prefill replica holds until then. The decoder sends the first token.
    """

    def __init__(
        self, context: SimContext, design: Design, on_finish: OnFinish, uplinks: Uplinks | None
    ) -> None:
        assert design.prefill
        self._context = context
        self._uplinks = uplinks
        # Prefixes lie in the prefill pool, so decoders are chosen without regard to them.
        router = design.router if design.router == "round_robin" else "least_loaded"
        self._decode = ReplicaPool(context, "decode", replace(design, router=router), on_finish)
        prefill = replace(design.prefill, router=design.router)
        self._prefill = ReplicaPool(
            context, "prefill", prefill, on_finish, self._decode, self._hand_over
        )
        self.pools = [self._decode, self._prefill]
        # The pools talk over the GPUs' own links only if they all fit in one node.
        device = design.config.device
        fits_in_node = design.gpus <= (device.link_domain_gpus or device.gpus_per_node)
        self._port = "peer" if fits_in_node and prefill.config.device == device else "network"
        self._path = cache(self._new_path)

    def _new_path(self, source: int, target: int) -> Path:
        """The path between two engines. Each GPU of a replica moves its own part of a cache."""
        sender = self._prefill.ids[source]
        receiver = self._decode.ids[target]
        given_gb_s = self._decode.config.mechanisms.phases.transfer_gb_s or 0
        links = []
        for engine, pool, way in ((sender, self._prefill, "out"), (receiver, self._decode, "in")):
            usual_bytes_per_s = port_bytes_per_s(pool.config.device, self._port)
            bytes_per_s = BANDWIDTH_EFFICIENCY * given_gb_s * 1e9 or usual_bytes_per_s
            name = f"{engine} {self._port} port {way}"
            links.append(self._context.link(name, pool.config.parallel.tp * bytes_per_s))
        if self._uplinks:
            links += self._uplinks.crossed(sender.replica, receiver.replica)
        return self._context.path(_HANDOVER_LATENCY_S, *links)

    def _hand_over(self, source: int, prefilled: Sequence) -> None:
        """A prefilled sequence gives up its slots at once, and its KV when that has been pulled."""
        self._prefill.add_load(source, -1)
        holder = self._prefill.engines[source]
        holder.scheduler.kv_cache.free_slots += prefilled.num_samples
        self._context.env.call_later(0, self._queue_at_decoder, source, holder, prefilled)

    def _queue_at_decoder(self, source: int, holder: Replica, prefilled: Sequence) -> None:
        def free() -> None:
            holder.scheduler.kv_cache.free(prefilled)
            if holder.scheduler.waiting:
                holder.interrupt()

        nearby = None
        if self._uplinks:
            nearby = self._uplinks.nearby_decoder(
                self._prefill.ids[source].replica, self._decode.loads
            )
        target = self._decode.route(prefilled, nearby)
        sequence = prefilled.moved(RemoteKV(self._path(source, target), free))
        self._decode.engines[target].submit(sequence)


class SmPartitioned:
    """A prefill engine and a decode engine on each replica's GPUs, each with a share of the SMs.

    The two use one KV cache, so nothing moves. Each has the whole GPU while the other is idle.
    """

    def __init__(self, context: SimContext, design: Design, on_finish: OnFinish) -> None:
        assert design.partitioned_costs
        self._context = context
        self._on_finish = on_finish
        self._costs_alone = design.costs
        self._decode = ReplicaPool(context, "decode", design, self._finish)
        self._prefill = ReplicaPool(
            context, "prefill", design, self._finish, self._decode, self._hand_over
        )
        self.pools = [self._decode, self._prefill]
        prefill_costs, decode_costs = design.partitioned_costs
        for decoder, prefiller in zip(self._decode.engines, self._prefill.engines, strict=True):
            tell = partial(context.env.call_later, 0, self._neighbour_changed)
            decoder.on_busy = partial(tell, prefiller, prefill_costs)
            prefiller.on_busy = partial(tell, decoder, decode_costs)

    def _neighbour_changed(self, engine: Replica, shared_costs: StepCosts, is_busy: bool) -> None:
        """An engine's neighbour has turned busy or idle, which changes its next step's cost."""
        engine.costs = shared_costs if is_busy else self._costs_alone
        engine.interrupt()

    def _hand_over(self, index: int, sequence: Sequence) -> None:
        connector = self._decode.engines[index].scheduler.connector
        self._context.env.call_later(0, connector.deliver, sequence)

    def _finish(self, requests: list[int]) -> None:
        """The replica's prefill engine may be waiting for the room that these requests free."""
        index = self._context.metrics.engines[requests[0]] % len(self._prefill.engines)
        self._context.env.call_later(0, self._prefill.engines[index].interrupt)
        self._on_finish(requests)
