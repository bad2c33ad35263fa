"""Simulates a fleet, and compares it with one of fixed size or with more servers in its row."""

import math
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cache

from ...models.base.errors import InputError
from ...models.base.progress import Progress, no_progress
from ...models.base.settings import with_options
from ...models.files import StrPath
from ...models.scenarios.fleet import Fleet, Service
from ...sim.fleet.results import FixedFleet, FleetRun, Oversubscription
from ...sim.fleet.summary import allowed_over_budget_s, run_fleet
from ...sim.fleet.views import Controller
from ..search import first_passing

_MAX_OVERSUBSCRIPTION = 3  # The search stops at this many times the nameplate's servers.


def evaluate_fleet(
    fleet: Fleet,
    prices: StrPath | None = None,
    controllers: Sequence[Controller] = (),
    progress: Progress = no_progress,
) -> FleetRun:
    """Answers `roofcast fleet`."""
    is_searched = any(service.tenancy.latency_cost is not None for service in fleet.services)
    if is_searched and (controllers or not all(s.scenario.traffic.rate for s in fleet.services)):
        raise InputError("--latency-cost needs every service's --rate, and no own controllers.")
    run = run_fleet(fleet, prices, controllers, progress)
    if fleet.is_scaled or any(s.mean_replicas < s.replicas for s in run.services if controllers):
        fixed = run_fleet(fleet.fixed(), prices, (), progress, "Simulating a fixed fleet")
        figures = (getattr(fixed, figure.name) for figure in fields(FixedFleet))
        run = replace(run, fixed=FixedFleet(*figures))
    if is_searched:
        run = replace(run, oversubscription=_oversubscription(fleet, run, prices, progress))
    return run


def _resized(service: Service, factor: float) -> Service:
    """Multiplies a service's replicas by `factor`, and keeps the traffic of each the same."""
    scenario = service.scenario
    before = scenario.deployment.running_replicas
    after = max(math.floor(before * factor + 1e-9), 1)
    prefill_replicas = scenario.deployment.mechanisms.phases.prefill_replicas
    scenario = with_options(
        scenario,
        replicas=after + scenario.deployment.spare,
        prefill_replicas=math.ceil(prefill_replicas * after / before),
        rate=(scenario.traffic.rate or 0) * (factor if service.takes else after / before),
    )
    return replace(service, scenario=scenario)


def _oversubscription(
    fleet: Fleet, given: FleetRun, prices: StrPath | None, progress: Progress
) -> Oversubscription:
    """Finds how many servers the row's power budget can hold when power capping protects it.

    All services grow alike, from the size that nameplate power allows, in steps of one replica of
    the largest. They grow while the budgets hold, and while capping raises no service's mean
    latency by more than its `latency_cost`.
    """
    given_replicas = max(service.scenario.deployment.running_replicas for service in fleet.services)
    limits = {service.name: service.tenancy.latency_cost for service in fleet.services}

    @cache
    def run_at(replicas: int, capping: bool = fleet.racks.capping) -> FleetRun:
        factor = replicas / given_replicas
        services = tuple(_resized(service, factor) for service in fleet.services)
        sized = replace(fleet, services=services, racks=replace(fleet.racks, capping=capping))
        return run_fleet(sized, prices, (), progress, f"Trying {factor:.2f} times the servers")

    def latency_costs(replicas: int) -> dict[str, float]:
        """Compares with the same requests uncapped, since another size's would differ by chance."""
        free = capped = run_at(replicas)
        if any(service.capped_share for service in capped.services):
            free = run_at(replicas, False)
        pairs = zip(capped.services, free.services, strict=True)
        return {a.name: (a.e2e_s["mean"] or 0) / (b.e2e_s["mean"] or 1) - 1 for a, b in pairs}

    def is_too_many(replicas: int) -> bool:
        allowed_s = allowed_over_budget_s(fleet)
        return any(budget.longest_over_s > allowed_s for budget in run_at(replicas).budgets) or any(
            (limit := limits[name]) is not None and cost > limit
            for name, cost in latency_costs(replicas).items()
        )

    safe = math.floor(given_replicas * (fleet.racks.row_budget_w or 0) / given.nameplate_w + 1e-9)
    if not safe:
        raise InputError("--row-budget-w is below one replica's nameplate power. Raise it.")
    highest = _MAX_OVERSUBSCRIPTION * safe
    too_many = first_passing(is_too_many, safe + 1, highest, round(1.3 * safe), max(safe // 8, 1))
    found = too_many - 1 if too_many else highest
    replicas = {service.name: service.replicas for service in run_at(found).services}
    return Oversubscription(run_at(safe).gpus, run_at(found).gpus, replicas, latency_costs(found))
