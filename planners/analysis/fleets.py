"""A fleet beside what it could have been: fixed in size, or with more servers in its row."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from ...models.base.errors import InputError
from ...models.base.progress import Progress, no_progress
from ...models.files import StrPath
from ...models.scenarios.fleet import Fleet, Service
from ...sim.fleet.results import FixedFleet, FleetRun, Oversubscription
from ...sim.fleet.summary import allowed_over_budget_s, run_fleet
from ...sim.fleet.views import Controller
from ..search import first_passing
from ..space.search_space import with_group

_MOST_OVERSUBSCRIPTION = 3


def evaluate_fleet(
    fleet: Fleet,
    prices: StrPath | None = None,
    controllers: Sequence[Controller] = (),
    progress: Progress = no_progress,
) -> FleetRun:
    is_searched = any(service.tenancy.latency_cost is not None for service in fleet.services)
    if is_searched and (controllers or not all(s.scenario.traffic.rate for s in fleet.services)):
        raise InputError("--latency-cost needs every service's --rate, and no own controllers.")
    run = run_fleet(fleet, prices, controllers, progress)
    if fleet.is_scaled or any(s.mean_replicas < s.replicas for s in run.services if controllers):
        own = run_fleet(fleet.fixed(), prices, (), progress, "Simulating a fixed fleet")
        fixed = FixedFleet(
            own.gpu_hours,
            own.busy_share,
            own.usd,
            own.energy_kwh,
            own.met_share,
            own.missed_targets,
        )
        run = replace(run, fixed=fixed)
    if is_searched:
        run = replace(run, oversubscription=_oversubscription(fleet, run, prices, progress))
    return run


def _resized(service: Service, factor: float) -> Service:
    """With as much traffic for each replica as before."""
    scenario = service.scenario
    deployment, traffic = scenario.deployment, scenario.traffic
    before = deployment.replicas - deployment.spare
    running = max(math.floor(before * factor + 1e-9), 1)
    prefill = math.ceil(deployment.mechanisms.phases.prefill_replicas * running / before)
    deployment = replace(deployment, replicas=running + deployment.spare)
    deployment = with_group(deployment, "phases", prefill_replicas=prefill)
    rate = (traffic.rate or 0) * (factor if service.takes else running / before)
    scenario = replace(scenario, deployment=deployment, traffic=replace(traffic, rate=rate))
    return replace(service, scenario=scenario)


def _oversubscription(
    fleet: Fleet, given: FleetRun, prices: StrPath | None, progress: Progress
) -> Oversubscription:
    """All services grow alike from what nameplate power allows, a replica of the largest at a
    time, while the budgets hold and caps raise no service's mean time by more than they may."""
    most = max(s.scenario.deployment.replicas - s.scenario.deployment.spare for s in fleet.services)

    @cache
    def run_at(replicas: int, capping: bool = fleet.racks.capping) -> FleetRun:
        services = tuple(_resized(service, replicas / most) for service in fleet.services)
        task = f"Trying {replicas / most:.2f} times the servers"
        sized = replace(fleet, services=services, racks=replace(fleet.racks, capping=capping))
        return run_fleet(sized, prices, (), progress, task)

    least = math.floor(most * (fleet.racks.row_budget_w or 0) / given.nameplate_w + 1e-9)
    if not least:
        raise InputError("--row-budget-w is below one replica's nameplate power. Raise it.")

    def costs(replicas: int) -> dict[str, float]:
        """Against the same requests with no caps. Another size's would differ by chance."""
        free = capped = run_at(replicas)
        if any(service.capped_share for service in capped.services):
            free = run_at(replicas, False)
        pairs = zip(capped.services, free.services, strict=True)
        return {a.name: (a.e2e_s["mean"] or 0) / (b.e2e_s["mean"] or 1) - 1 for a, b in pairs}

    def is_too_many(replicas: int) -> bool:
        limits = {s.name: s.tenancy.latency_cost for s in fleet.services}
        return any(
            b.longest_over_s > allowed_over_budget_s(fleet) for b in run_at(replicas).budgets
        ) or any(
            (limit := limits[name]) is not None and cost > limit
            for name, cost in costs(replicas).items()
        )

    top = _MOST_OVERSUBSCRIPTION * least
    too_many = first_passing(is_too_many, least + 1, top, round(1.3 * least), max(least // 8, 1))
    best = run_at(found := too_many - 1 if too_many else top)
    replicas = {service.name: service.replicas for service in best.services}
    return Oversubscription(run_at(least).gpus, best.gpus, replicas, costs(found))
