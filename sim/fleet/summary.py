"""A fleet, simulated and summed up."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...estimators.serving.confidence import ServingConfidence, least_certain
from ...estimators.serving.step import PS_PER_S
from ...models.base.ops import Floats
from ...models.base.progress import Progress, no_progress
from ...models.base.units import duration
from ...models.files import StrPath
from ...models.records.calibration import load_calibration
from ...models.records.results import make_record
from ...models.scenarios.fleet import Fleet
from ..metrics.details import Columns
from ..metrics.summary import latencies, length_warnings
from ..serving.run import Run, judged_requests
from .results import BudgetSummary, FleetRun, OutageSummary, ServiceSummary
from .simulation import FleetSimulator, Tenant, column_prefix
from .tenants import blame_service, make_tenants
from .views import Controller


def run_fleet(
    fleet: Fleet,
    prices: StrPath | None = None,
    controllers: Sequence[Controller] = (),
    progress: Progress = no_progress,
    task: str = "Simulating",
) -> FleetRun:
    first = fleet.services[0].scenario
    calibration, warnings = load_calibration(first.calibration), []
    tenants = make_tenants(fleet, calibration, prices)
    for service, design, workload, _ in tenants:
        with blame_service(service):
            own = [*design.costs.server.architecture.caveats, *workload.notes]
            own += length_warnings(design, workload)
        warnings += [f"{service.name}: " * (len(tenants) > 1) + text for text in own]
    simulator = FleetSimulator(fleet, tenants, calibration, controllers)
    gpus = round(simulator.site.bill.gpus.now)
    simulator.run(task, progress)

    runs = [cluster.so_far([]) for cluster in simulator.clusters.values()]
    columns = _columns(simulator, runs)
    services = [_service(simulator, *pair, columns) for pair in zip(tenants, runs, strict=True)]
    duration_s, bill = simulator.env.now / PS_PER_S, simulator.site.bill
    power_w = np.asarray(simulator.trace["power_w"])
    energy_kwh = float(power_w.mean()) * duration_s / 3.6e6
    found = [need.kind.price for tenant in tenants for need in tenant.needs]
    usd = bill.usd_per_hour.total() / 3600 if all(found) else None
    tokens = sum(service.output_tokens_per_s for service in services) * duration_s
    judged = [service for service in services if service.met_share is not None]
    met = sum((service.met_share or 0) * service.requests for service in judged)
    missed, budgets = _missed(tenants, runs, services), list(_budgets(simulator))
    warnings += [
        f"{service.name} is overloaded: its queue grew through the run. Add replicas."
        for service in services
        if service.overloaded
    ]
    return FleetRun(
        duration_s=duration_s,
        gpus=gpus,
        racks=simulator.racks,
        gpu_hours=bill.gpus.total() / 3600,
        busy_share=min(_busy_gpus(simulator) * duration_s / (bill.gpus.total() or 1), 1),
        usd=usd,
        usd_per_million_output_tokens=usd and tokens and usd / tokens * 1e6,
        energy_kwh=energy_kwh,
        energy_usd=energy_kwh * fleet.racks.usd_per_kwh,
        mean_power_w=float(power_w.mean()),
        peak_power_w=float(power_w.max()),
        nameplate_w=sum(pool.nameplate_w for pool in simulator.pools),
        services=services,
        met_share=met / sum(service.requests for service in judged) if judged else None,
        meets_targets=not missed if judged else None,
        missed_targets=missed,
        budgets=budgets,
        outages=_outages(simulator),
        fixed=None,
        oversubscription=None,
        bound_by=max(services, key=lambda service: service.busy_share).bound_by,
        cautious=all(service.scenario.cautious for service in fleet.services),
        certainty=least_certain([service.certainty for service in services]),
        warnings=warnings + _budget_warnings(fleet, budgets),
        record=make_record(
            calibration, tenants[0].design.costs.server.engine, found[0], first.seed
        ),
        _columns=columns,
    )


def _busy_gpus(simulator: FleetSimulator) -> float:
    """A mean over the run, of all pools."""
    services, trace = len(simulator.tenants), simulator.trace
    return sum(
        float(
            np.mean(trace[column_prefix(pool.service.name, pool.role, services) + "busy_replicas"])
        )
        * pool.engines.server.gpus
        for pool in simulator.pools
    )


def _columns(simulator: FleetSimulator, runs: list[Run]) -> Columns:
    """`time_s` is where each tick ends. A request counts in the tick in which it came."""
    columns: Columns = {key: np.asarray(values) for key, values in simulator.trace.items()}
    edges_s = np.concatenate([[0], simulator.trace["time_s"]])
    for tenant, run in zip(simulator.tenants, runs, strict=True):
        name, targets = (
            column_prefix(tenant.service.name, "", len(runs)),
            tenant.service.scenario.targets,
        )
        came_s = np.fmax(run.queued_s, run.workload.arrival_s)
        late_s = came_s[run.workload.measured][~run.met(targets)]
        for key, times_s in (("arrivals_per_s", came_s), ("misses_per_s", late_s)):
            columns[name + key] = np.histogram(times_s, edges_s)[0] / edges_s[1]
    return columns


def _service(
    simulator: FleetSimulator, tenant: Tenant, run: Run, columns: Columns
) -> ServiceSummary:
    (service, design, workload, needs), fleet = tenant, simulator.fleet
    server, targets, measured = design.costs.server, service.scenario.targets, workload.measured
    pools = [pool for pool in simulator.pools if pool.service is service]

    def mean(key: str, role: str = "") -> float:
        return float(np.mean(column(key, role)))

    def column(key: str, role: str = "") -> Floats:
        name = column_prefix(service.name, role, len(simulator.tenants))
        return np.asarray(columns.get(name + key, [0]), dtype=float)

    spent_ps = Counter[str]()
    for reading in (
        r for p in pools for gauge in p.gauges.values() for r in gauge.readings.values()
    ):
        spent_ps.update({name: round(s * reading.spent_ps) for name, s in reading.shares.items()})
    counted = range(len(workload))[measured]
    losses = [n for request, n in simulator.losses[service.name].items() if request in counted]
    failed = sum(count > fleet.failures.retries for count in losses)
    certainty = ServingConfidence(server, simulator.site.calibration).certainty
    capped_share = float(np.mean(np.fmin(column("cap"), column("cap", pools[-1].role)) < 1))
    shared = ("a shared GPU",) * (service.tenancy.gpu_share * service.tenancy.sm_share < 1)
    return ServiceSummary(
        name=service.name,
        model=server.architecture.name,
        gpu=needs[0].kind.device.id,
        tp=service.scenario.deployment.tp,
        replicas=design.replicas,
        prefill_replicas=design.prefill.replicas if design.prefill else 0,
        mean_replicas=mean("serving"),
        mean_prefill_replicas=mean("serving", "prefill"),
        startup_s=pools[0].startup_s,
        priority=service.tenancy.priority,
        requests=len(counted),
        completed=int(np.count_nonzero(~np.isnan(run.latencies_s["e2e"]))),
        rejected=int(np.count_nonzero(run.rejected[measured])) - failed,
        retried=len(losses) - failed,
        failed=failed,
        **latencies(run, targets.percentile),
        output_tokens_per_s=float(workload.output_tokens[~run.rejected].sum()) / run.now_s,
        met_share=float(run.met(targets).mean()) if targets.limits_s() else None,
        missed_targets=run.missed(targets) if targets.limits_s() else [],
        overloaded=run.overloaded,
        busy_share=min(mean("busy_replicas") / (mean("serving") or 1), 1),
        capped_share=capped_share,
        bound_by=max(spent_ps, key=spent_ps.__getitem__, default="host"),
        certainty=replace(certainty, unchecked=certainty.unchecked + shared),
    )


def _missed(tenants: list[Tenant], runs: list[Run], services: list[ServiceSummary]) -> list[str]:
    """Services that split one traffic share its allowance of late requests."""
    missed, late, counted = list[str](), Counter[str](), Counter[str]()
    for tenant, run, summary in zip(tenants, runs, services, strict=True):
        if not tenant.service.takes:
            missed += summary.missed_targets
            continue
        targets = tenant.service.scenario.targets
        late.update(miss_counts := run.miss_counts(targets))
        counted.update({name: judged_requests(run.workload, name) for name in miss_counts})
        missed += ["throughput"] * ("throughput" in summary.missed_targets)
    missed += [name for name, n in late.items() if n > targets.allowed_misses(counted[name])]
    return list(dict.fromkeys(missed))


def _budgets(simulator: FleetSimulator) -> Iterator[BudgetSummary]:
    racks, tick_s = simulator.fleet.racks, simulator.fleet.day.tick
    for scope, budget_w, traces in (
        ("row", racks.row_budget_w, [simulator.trace["power_w"]]),
        ("rack", racks.rack_budget_w, list(simulator.rack_power_w.values())),
    ):
        if budget_w:
            over = [np.asarray(trace) > budget_w * (1 + 1e-9) for trace in traces]
            ticks = [np.diff(np.flatnonzero(np.r_[True, ~own, True])).max() - 1 for own in over]
            over_s, longest_s = (float(max(n)) * tick_s for n in (map(np.sum, over), ticks))
            yield BudgetSummary(scope, budget_w, max(map(max, traces)), over_s, longest_s)


def allowed_over_budget_s(fleet: Fleet) -> float:
    """A tick to see it, the cap's delay, and a tick for the running steps to end."""
    return fleet.racks.cap_delay + 2 * fleet.day.tick if fleet.racks.capping else 0


def _budget_warnings(fleet: Fleet, budgets: list[BudgetSummary]) -> list[str]:
    fix = "Even the lowest caps cannot keep it" if fleet.racks.capping else "Nothing caps it"
    return [
        f"The {each.scope} is over its budget for {duration(each.longest_over_s)} on end. {fix}."
        for each in budgets
        if each.longest_over_s > allowed_over_budget_s(fleet)
    ]


def _outages(simulator: FleetSimulator) -> list[OutageSummary]:
    summaries = []
    for kind in dict.fromkeys(outage.kind for outage in simulator.outages.log):
        own = [outage for outage in simulator.outages.log if outage.kind == kind]
        most = (max(o.gpus for o in own), max(o.serving_share for o in own))
        summaries.append(OutageSummary(kind, len(own), *most, sum(o.requests for o in own)))
    return summaries
