"""Several services on one floor, under controllers that act at every tick."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import simpy

from ...estimators.serving.step import PS_PER_S
from ...models.base.progress import Progress
from ...models.hardware.tiers import BANDWIDTH_EFFICIENCY
from ...models.records.calibration import Calibration
from ...models.scenarios.fleet import Fleet, Service
from ...models.traffic.workloads import Workload
from ..core.links import Link
from ..core.wiring import Uplinks
from ..serving.cluster import Cluster
from ..serving.design import Design
from ..serving.routers import CLOSED
from .controllers import Autoscaler, Capper
from .floor import Bill, Gpu, Need, place
from .meters import Meter, Neighbours
from .outages import Outages
from .slots import Site, Slots
from .views import Controller, FleetView, PoolView, RackView

_LAST_FAILURES_S = 3600  # after the last arrival, so that a fleet that keeps failing still ends


class Tenant(NamedTuple):
    """A service, ready to run."""

    service: Service
    design: Design  # with its spares
    workload: Workload
    needs: list[Need]  # as `design.pools`


class FleetSimulator:
    """`trace` has a value for each tick, and `rack_power_w` one for each rack."""

    def __init__(
        self,
        fleet: Fleet,
        tenants: list[Tenant],
        calibration: Calibration,
        controllers: Sequence[Controller],
    ) -> None:
        self.fleet, self.tenants, self.env = fleet, tenants, simpy.Environment(0)
        self.site = Site(self.env, Bill(self.env), fleet.racks, calibration)
        self.trace: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self.rack_power_w: dict[int, array[float]] = defaultdict(lambda: array("d"))
        self.clusters: dict[str, Cluster] = {}
        self.losses = {tenant.service.name: Counter[int]() for tenant in tenants}  # by request
        self.pools: list[Slots] = []
        placed = place([need for tenant in tenants for need in tenant.needs], fleet.racks)
        self.racks = 1 + max(gpu.rack for pool in placed for gpus in pool for gpu in gpus)
        speed = BANDWIDTH_EFFICIENCY * (fleet.racks.rack_uplink_gb_s or 0) * 1e9
        self._uplinks = [
            (Link(f"rack {rack} out", speed), Link(f"rack {rack} in", speed))
            for rack in range(self.racks if speed else 0)
        ]
        for tenant in tenants:
            self._add(tenant, [placed.pop(0) for _ in tenant.needs])
        self._join_neighbours()
        self._last_s = max(fleet.day.duration or 0, *(t.workload.arrival_s[-1] for t in tenants))
        seed, until_s = fleet.services[0].scenario.seed, self._last_s + _LAST_FAILURES_S
        self.outages = Outages(self.site, fleet.failures, self.pools, self._retry, seed, until_s)
        self._controllers: list[Controller] = [
            Autoscaler(s.name, s.scaling) for s in fleet.services if s.scaling.autoscale != "none"
        ]
        if fleet.racks.capping and (fleet.racks.row_budget_w or fleet.racks.rack_budget_w):
            self._controllers.append(Capper(fleet.racks))
        self._controllers += controllers

    def _add(self, tenant: Tenant, placed: list[list[list[Gpu]]]) -> None:
        service, design, workload, _ = tenant
        racks, uplinks = [[gpus[0].rack for gpus in pool] for pool in placed], None
        if design.prefill and self._uplinks:
            uplinks = Uplinks(racks[1], racks[0], self._uplinks)
        is_alone = self.fleet.share_by == "mig" or all(gpus[0].tenants == 1 for gpus in placed[0])
        cluster = Cluster(self.env, design, workload, is_alone, False, uplinks=uplinks)
        self.clusters[service.name] = cluster
        roles = ("decode", "prefill") if design.prefill else ("both",)
        for role, engines, gpus in zip(roles, cluster.pools, placed, strict=True):
            self.pools.append(Slots(self.site, service, role, engines, gpus, cluster.send_again))
        cluster.serving = self.pools[-len(roles)].serving

    def _join_neighbours(self) -> None:
        on: dict[Gpu, list[tuple[Meter, float]]] = defaultdict(list)
        for pool in self.pools if self.fleet.share_by in ("time_slices", "mps") else ():
            for slot in pool.slots:
                on[slot.gpus[0]].append((slot.meters[slot.index], pool.service.tenancy.sm_share))
        for gpu, tenants in on.items():
            if len(tenants) > 1:
                meters, sm_shares = zip(*tenants, strict=True)
                Neighbours(gpu.kind, self.fleet.share_by, list(meters), sum(sm_shares))

    def _retry(self, pool: Slots, requests: list[int]) -> None:
        cluster, losses = self.clusters[pool.service.name], self.losses[pool.service.name]
        for request in requests:
            losses[request] += 1
            if losses[request] > self.fleet.failures.retries:
                cluster.give_up(request)
            else:
                cluster.send_again(request)

    def run(self, task: str, progress: Progress) -> None:
        clusters, env, tick_ps = (
            self.clusters.values(),
            self.env,
            round(self.fleet.day.tick * PS_PER_S),
        )
        for cluster in clusters:
            cluster.start()
        while env.now < self._last_s * PS_PER_S or not all(each.is_done for each in clusters):
            env.run(env.now + tick_ps)
            view = self._view()
            self._note(view)
            for controller in self._controllers:
                controller(view)
            for pool in self.pools:
                pool.release_drained()
                if pool.role != "prefill":
                    self.clusters[pool.service.name].serving = max(pool.serving, 1)
            progress(task, min(view.time_s / (self._last_s or view.time_s), 1))

    def _view(self) -> FleetView:
        tick_s, pools = self.fleet.day.tick, []
        for pool in self.pools:
            racks = [
                RackView(
                    s.rack, s.power_w.mean(tick_s), s.host_w, s.rated_w, s.ordered_cap, pool, s
                )
                for s in pool.sections.values()
            ]
            each = pool.engines.server.mechanisms.generation.tokens_per_step
            tokens, pool.work.decoded = each * pool.work.decoded, 0
            pools.append(
                PoolView(
                    service=pool.service.name,
                    role=pool.role,
                    priority=pool.service.tenancy.priority,
                    most_replicas=pool.most,
                    replicas=pool.wanted,
                    serving=pool.serving,
                    busy_replicas=pool.work.busy.mean(tick_s) / pool.lanes,
                    requests=sum(pool.engines.loads) % CLOSED,
                    decode_tokens_per_s=tokens / tick_s,
                    racks=racks,
                    _pool=pool,
                )
            )
        power_w = sum(rack.power_w for pool in pools for rack in pool.racks)
        return FleetView(self.env.now / PS_PER_S, power_w, pools)

    def _note(self, view: FleetView) -> None:
        row = {"time_s": view.time_s, "power_w": view.power_w, "gpus": self.site.bill.gpus.now}
        racks_w = dict.fromkeys(range(self.racks), 0.0)
        for pool in view.pools:
            name = column_prefix(pool.service, pool.role, len(self.tenants))
            for key in ("serving", "busy_replicas", "requests", "decode_tokens_per_s"):
                row[name + key] = getattr(pool, key)
            row[f"{name}cap"] = min(rack._section.cap for rack in pool.racks)
            for rack in pool.racks:
                racks_w[rack.rack] += rack.power_w
        for key, value in row.items():
            self.trace[key].append(value)
        for number, power_w in racks_w.items():
            self.rack_power_w[number].append(power_w)


def column_prefix(service: str, role: str, services: int) -> str:
    return f"{service}." * (services > 1) + "prefill_" * (role == "prefill")
