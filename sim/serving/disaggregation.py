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

HANDOVER_LATENCY_S = 1e-3  # assumed: the two engines tell each other where the blocks lie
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


class Port(NamedTuple):
    """Where KV caches enter or leave each engine of a pool."""

    name: str
    bytes_per_s: float


def handover_ports(design: Design) -> list[Port]:
    """The decode pool's port and the prefill pool's. Each GPU moves its own part of a cache."""
    device = design.config.device
    # The pools talk over the GPUs' own links only if they all fit in one node.
    fits_in_node = design.gpus <= device.domain_gpus
    kind = "peer" if fits_in_node and design.pools[-1].config.device == device else "network"
    given_bytes_per_s = (
        BANDWIDTH_EFFICIENCY * (design.config.mechanisms.phases.transfer_gb_s or 0) * 1e9
    )
    ports = []
    for pool, way in zip(design.pools, ("in", "out"), strict=True):
        bytes_per_s = given_bytes_per_s or port_bytes_per_s(pool.config.device, kind)
        ports.append(Port(f"{kind} port {way}", pool.config.parallel.tp * bytes_per_s))
    return ports


def routed_pools(design: Design) -> list[Design]:
    """The decode pool and the prefill pool, each with its own router. Prefixes lie in the prefill
    pool, so decoders are chosen without regard to them."""
    assert design.prefill
    router = design.router if design.router == "round_robin" else "least_loaded"
    return [replace(design, router=router), replace(design.prefill, router=design.router)]


class Disaggregated:
    """A prefill pool and a decode pool, on GPUs of their own.

    A prefilled sequence queues at a decoder. That admits it and then pulls its KV cache, which the
    prefill replica holds until then. The decoder sends the first token.
    """

    def __init__(
        self, context: SimContext, design: Design, on_finish: OnFinish, uplinks: Uplinks | None
    ) -> None:
        self._context = context
        self._uplinks = uplinks
        decode, prefill = routed_pools(design)
        self._decode = ReplicaPool(context, "decode", decode, on_finish)
        self._prefill = ReplicaPool(
            context, "prefill", prefill, on_finish, self._decode, self._hand_over
        )
        self.pools = [self._decode, self._prefill]
        self._ports = handover_ports(design)
        self._path = cache(self._new_path)

    def _new_path(self, source: int, target: int) -> Path:
        """The path between two engines."""
        sender = self._prefill.ids[source]
        receiver = self._decode.ids[target]
        inward, outward = self._ports
        links = [
            self._context.link(f"{sender} {outward.name}", outward.bytes_per_s),
            self._context.link(f"{receiver} {inward.name}", inward.bytes_per_s),
        ]
        if self._uplinks:
            links += self._uplinks.crossed(sender.replica, receiver.replica)
        return self._context.path(HANDOVER_LATENCY_S, *links)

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
