"""Runs a fleet's services on one clock, and stops at every tick for the controllers."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from ...estimators.serving.step import PS_PER_S
from ...models.base.progress import Progress
from ...models.hardware.tiers import BANDWIDTH_EFFICIENCY
from ..core.links import Link
from ..engine.context import SimContext
from ..serving.cluster import DeploymentSim
from ..serving.disaggregation import Uplinks
from .controllers import Autoscaler, PowerCapper
from .managed_pool import FleetContext, ManagedPool
from .meters import EngineMeter, SharedGpu
from .outages import Outages
from .placement import Gpu, place
from .tenants import Tenant
from .views import Controller, FleetView, read_pool

_LAST_FAILURES_S = 3600  # after the last arrival, so that a fleet that keeps failing still ends


@dataclass
class FleetSimulator(FleetContext):
    """A fleet that is ready to run, and the context of its pools.

    `history` and `rack_power_w` get a value at each tick.
    """

    tenants: list[Tenant]
    controllers: Sequence[Controller]  # the user's, which act after the built-in ones

    def __post_init__(self) -> None:
        super().__post_init__()
        fleet = self.fleet
        tenants = self.tenants
        self.history: dict[str, array[float]] = defaultdict(lambda: array("d"))
        racks = fleet.racks
        placed = place([demand for tenant in tenants for demand in tenant.demands], racks)
        num_racks = 1 + max(gpu.rack for pool in placed for gpus in pool for gpu in gpus)
        self.rack_power_w = [array("d") for _ in range(num_racks)]
        bytes_per_s = BANDWIDTH_EFFICIENCY * (racks.rack_uplink_gb_s or 0) * 1e9
        self._uplink = cache(lambda name: Link(name, bytes_per_s))
        # For each tenant: the pool that decodes, and then any that only prefills.
        self.service_pools = [
            self._new_pools(tenant, [placed.pop(0) for _ in tenant.demands]) for tenant in tenants
        ]
        self.pools = [pool for pools in self.service_pools for pool in pools]
        if fleet.share_by in ("time_slices", "mps"):
            self._share_gpus()
        self._end_s = max(fleet.day.duration or 0, *(t.workload.arrival_s[-1] for t in tenants))
        self.outages = Outages(self, self.pools, self._end_s + _LAST_FAILURES_S)
        self._controllers: list[Controller] = [
            Autoscaler(service, fleet.day.tick)
            for service in fleet.services
            if service.scaling.autoscale != "none"
        ]
        if racks.capping and (racks.row_budget_w or racks.rack_budget_w):
            self._controllers.append(PowerCapper(fleet))
        self._controllers += self.controllers

    def run(self, task: str, progress: Progress) -> None:
        """Runs until the traffic has ended and every request is done."""
        env = self.env
        tick_s = self.fleet.day.tick
        clusters = [pools[0].cluster for pools in self.service_pools]
        for cluster in clusters:
            cluster.start()
        while env.now < self._end_s * PS_PER_S or not all(each.is_done for each in clusters):
            env.run(env.now + round(tick_s * PS_PER_S))
            pools = [read_pool(pool, tick_s) for pool in self.pools]
            view = FleetView(env.now_s, sum(r.power_w for p in pools for r in p.racks), pools)
            self._record(view)
            for controller in self._controllers:
                controller(view)
            for pool in self.pools:
                pool.end_tick()
            progress(task, min(view.time_s / (self._end_s or view.time_s), 1))

    def _new_pools(self, tenant: Tenant, placed: list[list[list[Gpu]]]) -> list[ManagedPool]:
        """Builds a service's cluster, on the GPUs of each of its pools."""
        design = tenant.design
        uplinks = None
        if design.prefill and self.fleet.racks.rack_uplink_gb_s:
            decode_racks, prefill_racks = ([gpus[0].rack for gpus in pool] for pool in placed)
            uplinks = Uplinks(decode_racks, prefill_racks, self._uplink)
        # A neighbour on its GPU can change an engine's pace at any time, so that one cannot leap.
        leap = self.fleet.share_by == "mig" or all(gpus[0].tenants == 1 for gpus in placed[0])
        cluster = DeploymentSim(
            SimContext(self.env, tenant.workload, leap, record=False), design, uplinks=uplinks
        )
        return [
            ManagedPool(self, tenant.service, cluster, role, pool, gpus)
            for role, pool, gpus in zip(design.roles, cluster.pools, placed, strict=True)
        ]

    def _share_gpus(self) -> None:
        """Makes the engines that stand on one GPU slow each other."""
        meters = defaultdict[Gpu, list[EngineMeter]](list)
        sm_shares = defaultdict[Gpu, float](float)
        for pool in self.pools:
            for replica in pool.replicas:
                meters[replica.gpus[0]] += replica.meters.values()
                sm_shares[replica.gpus[0]] += pool.service.tenancy.sm_share
        for gpu, own in meters.items():
            if gpu.tenants > 1:
                SharedGpu(gpu, self.fleet.share_by, own, sm_shares[gpu])

    def _record(self, view: FleetView) -> None:
        self.history["time_s"].append(view.time_s)
        self.history["power_w"].append(view.power_w)
        self.history["gpus"].append(self.bill.gpus.value)
        for powers_w in self.rack_power_w:
            powers_w.append(0)
        for pool, seen in zip(self.pools, view.pools, strict=True):
            for key in ("serving", "busy_replicas", "requests", "decode_tokens_per_s"):
                pool.history[key].append(getattr(seen, key))
            pool.history["cap"].append(min(domain.cap for domain in pool.domains.values()))
            for rack in seen.racks:
                self.rack_power_w[rack.rack][-1] += rack.power_w
