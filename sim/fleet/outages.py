"""GPUs and nodes that fail, or that the spot market takes back."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ...estimators.serving.step import PS_PER_S
from ...models.scenarios.fleet_options import FailureConfig
from .floor import Gpu
from .slots import Site, Slot, Slots, State

_Victims = dict[Slots, list[Slot]]


class Outage(NamedTuple):
    time_s: float
    kind: str
    gpus: int  # of the replicas that it stopped, with those that did not themselves fail
    serving_share: float  # the most that it took of any pool's serving replicas
    requests: int  # that were in flight there


class Outages:
    """Each GPU and node fails at a constant rate. What is switched off does not fail."""

    def __init__(
        self,
        site: Site,
        failures: FailureConfig,
        pools: list[Slots],
        resend: Callable[[Slots, list[int]], None],
        seed: int,
        until_s: float,
    ) -> None:
        self.log: list[Outage] = []
        self._site, self._failures, self._resend, self._until_s = site, failures, resend, until_s
        self._rng = np.random.default_rng([seed, 3])
        by_gpu, by_node = dict[Gpu, _Victims](), dict[int, _Victims]()
        for pool in pools:
            for slot in pool.slots:
                for gpu in slot.gpus:
                    by_gpu.setdefault(gpu, {}).setdefault(pool, []).append(slot)
                for node in dict.fromkeys(gpu.node for gpu in slot.gpus):
                    by_node.setdefault(node, {}).setdefault(pool, []).append(slot)
        nodes = list(by_node.values())
        self._parts = {"gpu": list(by_gpu.values()), "node": nodes, "spot": nodes}
        for kind, mtbf_s in failures.mtbfs_s.items():
            self._draw(kind, mtbf_s)
        for time_s, kind in failures.outages:
            site.after(time_s, partial(self._scripted, kind))

    def _draw(self, kind: str, mtbf_s: float) -> None:
        parts = self._parts[kind]

        def strike() -> None:
            self._begin(kind, parts[self._rng.integers(len(parts))])
            if self._site.env.now < self._until_s * PS_PER_S:
                self._draw(kind, mtbf_s)

        self._site.after(self._rng.exponential(mtbf_s / len(parts)), strike)

    def _scripted(self, kind: str) -> None:
        """It strikes the first that serves."""
        serving = (
            v for v in self._parts[kind] if any(_count(s, State.SERVING) for s in v.values())
        )
        self._begin(kind, next(serving, {}))

    def _begin(self, kind: str, victims: _Victims) -> None:
        failures, after = self._failures, self._site.after
        running = [
            slot
            for slots in victims.values()
            for slot in slots
            if slot.state is not State.OFF and not slot.outages
        ]
        if not running:
            return
        gpus = len({gpu for slot in running for gpu in slot.gpus})
        share = max(_count(s, State.SERVING) / max(pool.serving, 1) for pool, s in victims.items())
        for pool, slots in victims.items():
            pool.announce(slots)

        def lose() -> None:
            state = State.OFF if kind == "spot" else State.BROKEN
            lost = {pool: pool.lose(slots, state) for pool, slots in victims.items()}
            time_s = self._site.env.now / PS_PER_S
            self.log.append(Outage(time_s, kind, gpus, share, sum(map(len, lost.values()))))
            for pool, slots in victims.items():
                self._resend(pool, lost[pool])
                after(failures.repair, partial(pool.restore, slots))

        after(failures.spot_notice * (kind == "spot"), lose)


def _count(slots: list[Slot], state: State) -> int:
    return sum(slot.state is state for slot in slots)
