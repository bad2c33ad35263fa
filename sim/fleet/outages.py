"""GPUs and nodes that fail, or that the spot market takes back."""

import numpy as np

from .managed_pool import FleetContext, ManagedPool, ManagedReplica, State
from .placement import Gpu
from .results import OutageSummary

_Victims = dict[ManagedPool, list[ManagedReplica]]  # the replicas that stand on one GPU or node


class Outages:
    """Each GPU and node fails as a Poisson process until `until_s`, and at any scripted times.

    What is switched off does not fail.
    """

    def __init__(self, context: FleetContext, pools: list[ManagedPool], until_s: float) -> None:
        self.summaries: dict[str, OutageSummary] = {}  # by kind
        self._env = context.env
        self._failures = context.fleet.failures
        self._until_s = until_s
        self._rng = np.random.default_rng([context.fleet.services[0].scenario.seed, 3])
        by_gpu: dict[Gpu, _Victims] = {}
        by_node: dict[int, _Victims] = {}
        for pool in pools:
            for replica in pool.replicas:
                for gpu in replica.gpus:
                    by_gpu.setdefault(gpu, {}).setdefault(pool, []).append(replica)
                for node in dict.fromkeys(gpu.node for gpu in replica.gpus):
                    by_node.setdefault(node, {}).setdefault(pool, []).append(replica)
        nodes = list(by_node.values())
        self._parts = {"gpu": list(by_gpu.values()), "node": nodes, "spot": nodes}
        for kind in self._failures.mtbfs_s:
            self._schedule_random(kind)
        for time_s, kind in self._failures.outages:
            self._env.call_later(time_s, self._strike_first_serving, kind)

    def _schedule_random(self, kind: str) -> None:
        """Of n parts, one fails n times as often as each does."""
        mean_gap_s = self._failures.mtbfs_s[kind] / len(self._parts[kind])
        self._env.call_later(self._rng.exponential(mean_gap_s), self._strike_random, kind)

    def _strike_random(self, kind: str) -> None:
        parts = self._parts[kind]
        self._announce(kind, parts[self._rng.integers(len(parts))])
        if self._env.now_s < self._until_s:
            self._schedule_random(kind)

    def _strike_first_serving(self, kind: str) -> None:
        serving = (part for part in self._parts[kind] if any(map(_serving, part.values())))
        self._announce(kind, next(serving, {}))

    def _announce(self, kind: str, victims: _Victims) -> None:
        """A spot node is lost after its notice, and anything else at once."""
        gpus = {
            gpu
            for replicas in victims.values()
            for replica in replicas
            if replica.state is not State.OFF and not replica.outages
            for gpu in replica.gpus
        }
        if not gpus:
            return
        share = max(_serving(own) / max(pool.serving, 1) for pool, own in victims.items())
        for pool, replicas in victims.items():
            pool.announce_outage(replicas)
        notice_s = self._failures.spot_notice if kind == "spot" else 0
        self._env.call_later(notice_s, self._lose, kind, victims, len(gpus), share)

    def _lose(self, kind: str, victims: _Victims, gpus: int, serving_share: float) -> None:
        """Stops all the victims before it retries their requests, so that none goes to another."""
        state = State.OFF if kind == "spot" else State.BROKEN
        lost = {pool: pool.begin_outage(replicas, state) for pool, replicas in victims.items()}
        for pool, replicas in victims.items():
            for request in lost[pool]:
                pool.cluster.retry(request, self._failures.retries)
            self._env.call_later(self._failures.repair, pool.end_outage, replicas)
        before = self.summaries.get(kind, OutageSummary(kind))
        self.summaries[kind] = OutageSummary(
            kind,
            before.count + 1,
            max(before.most_gpus, gpus),
            max(before.most_serving_share, serving_share),
            before.requests_lost + sum(map(len, lost.values())),
        )


def _serving(replicas: list[ManagedReplica]) -> int:
    return sum(replica.state is State.SERVING for replica in replicas)
