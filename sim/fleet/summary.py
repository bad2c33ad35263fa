"""Runs a fleet scenario, and sums the run up as a `FleetRun`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...estimators.intervals import least_certain
from ...estimators.serving.confidence import ServingConfidence
from ...models.base.progress import Progress, no_progress
from ...models.base.units import duration
from ...models.files import StrPath
from ...models.records.calibration import load_calibration
from ...models.records.results import make_record
from ...models.scenarios.fleet import Fleet, Service
from ...models.scenarios.serving import MIDDLE_CONFIDENCE
from ..metrics.details import Columns
from ..metrics.summary import judge, latencies
from ..serving.design_point import run_sensitivities
from ..serving.run import Run, judged_requests
from .managed_pool import ManagedPool
from .results import BudgetSummary, FleetRun, ServiceSummary
from .simulation import FleetSimulator
from .tenants import make_tenants
from .views import Controller


def run_fleet(
    fleet: Fleet,
    prices: StrPath | None = None,
    controllers: Sequence[Controller] = (),
    progress: Progress = no_progress,
    task: str = "Simulating",
) -> FleetRun:
    """Simulates a fleet. The user's `controllers` act at every tick, after the built-in ones."""
    first = fleet.services[0].scenario
    calibration = load_calibration(first.calibration)
    tenants = make_tenants(fleet, calibration, prices)
    warnings = [
        f"{tenant.service.name}: " * (len(tenants) > 1) + text
        for tenant in tenants
        for text in tenant.warnings
    ]
    simulator = FleetSimulator(fleet, calibration, tenants, controllers)
    bill = simulator.bill
    gpus = round(bill.gpus.value)
    simulator.run(task, progress)

    runs = [pools[0].cluster.so_far([]) for pools in simulator.service_pools]
    services = list(map(_service_summary, simulator.service_pools, runs))
    duration_s = simulator.env.now_s
    power_w = np.asarray(simulator.history["power_w"])
    energy_kwh = float(power_w.mean()) * duration_s / 3.6e6
    found = [demand.gpu_type.price for tenant in tenants for demand in tenant.demands]
    usd = bill.usd_per_hour.total() / 3600 if all(found) else None
    tokens = sum(service.output_tokens_per_s for service in services) * duration_s
    busy_gpus = sum(_mean(p, "busy_replicas") * p.pool.config.gpus for p in simulator.pools)
    judged = [service for service in services if service.met_share is not None]
    met = sum((service.met_share or 0) * service.requests for service in judged)
    missed = _missed_targets(fleet.services, runs, services)
    budgets = list(_budgets(simulator))
    warnings += [
        f"{service.name} is overloaded: its queue grew through the run. Add replicas."
        for service in services
        if service.overloaded
    ]
    fix = "Even the lowest caps cannot keep it" if fleet.racks.capping else "Nothing caps it"
    warnings += [
        f"The {each.scope} is over its budget for {duration(each.longest_over_s)} on end. {fix}."
        for each in budgets
        if each.longest_over_s > allowed_over_budget_s(fleet)
    ]
    confidence = min(service.scenario.confidence_percent for service in fleet.services)
    return FleetRun(
        duration_s=duration_s,
        gpus=gpus,
        racks=len(simulator.rack_power_w),
        gpu_hours=bill.gpus.total() / 3600,
        busy_share=min(busy_gpus * duration_s / (bill.gpus.total() or 1), 1),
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
        outages=list(simulator.outages.summaries.values()),
        fixed=None,
        oversubscription=None,
        bound_by=max(services, key=lambda service: service.busy_share).bound_by,
        confidence=confidence,
        cautious=confidence > MIDDLE_CONFIDENCE,
        certainty=least_certain([service.certainty for service in services]),
        warnings=warnings,
        record=make_record(calibration, tenants[0].design.config.engine, found[0], first.seed),
        _columns=_over_time(simulator, runs),
    )


def allowed_over_budget_s(fleet: Fleet) -> float:
    """How long capping takes to end an excess: a tick to see it, the cap's delay, and a tick for
    the running steps to end."""
    return fleet.racks.cap_delay + 2 * fleet.day.tick if fleet.racks.capping else 0


def _mean(pool: ManagedPool, key: str) -> float:
    return float(np.mean(pool.history[key]))


def _over_time(simulator: FleetSimulator, runs: list[Run]) -> Columns:
    """A row for each tick, whose end is `time_s`. A request counts in the tick in which it came."""
    services = simulator.fleet.services
    prefixes = {service.name: f"{service.name}." * (len(services) > 1) for service in services}
    columns: Columns = {key: np.asarray(values) for key, values in simulator.history.items()}
    for pool in simulator.pools:
        prefix = prefixes[pool.service.name] + "prefill_" * (pool.role == "prefill")
        columns |= {prefix + key: np.asarray(values) for key, values in pool.history.items()}
    edges_s = np.concatenate([[0], simulator.history["time_s"]])
    for service, run in zip(services, runs, strict=True):
        came_s = np.fmax(run.queued_s, run.workload.arrival_s)
        late_s = came_s[run.workload.measured][~run.met(service.scenario.targets)]
        for key, times_s in (("arrivals_per_s", came_s), ("misses_per_s", late_s)):
            columns[prefixes[service.name] + key] = np.histogram(times_s, edges_s)[0] / edges_s[1]
    return columns


def _service_summary(pools: list[ManagedPool], run: Run) -> ServiceSummary:
    decode, *prefill = pools
    service = decode.service
    config = decode.pool.config
    workload = run.workload
    spent_ps = Counter[str]()  # in steps, by the resource that bounded them
    for pool in pools:
        for model in pool.power_models.values():
            for step in model.readings.values():
                spent_ps.update({name: round(s * step.spent_ps) for name, s in step.shares.items()})
    measured = range(len(workload))[workload.measured]
    losses = [count for request, count in decode.cluster.losses.items() if request in measured]
    failed = sum(count > decode.context.fleet.failures.retries for count in losses)
    met_share, missed = judge(run, service.scenario.targets)
    confidence = ServingConfidence(config, decode.context.calibration)
    certainty = confidence.certainty(run_sensitivities(run, decode.context.calibration)[0])
    if service.tenancy.gpu_share * service.tenancy.sm_share < 1:
        certainty = replace(certainty, unchecked=(*certainty.unchecked, "a shared GPU"))
    return ServiceSummary(
        name=service.name,
        model=config.architecture.name,
        gpu=decode.gpus[0][0].type.device.id,
        tp=config.parallel.tp,
        replicas=len(decode.replicas),
        prefill_replicas=len(prefill[0].replicas) if prefill else 0,
        mean_replicas=_mean(decode, "serving"),
        mean_prefill_replicas=_mean(prefill[0], "serving") if prefill else 0.0,
        startup_s=decode.startup_s,
        priority=service.tenancy.priority,
        requests=len(measured),
        completed=run.completed,
        rejected=int(run.rejected[workload.measured].sum()) - failed,
        retried=len(losses) - failed,
        failed=failed,
        **latencies(run, service.scenario.targets),
        output_tokens_per_s=float(workload.output_tokens[~run.rejected].sum()) / run.now_s,
        met_share=met_share,
        missed_targets=missed,
        overloaded=run.overloaded,
        busy_share=min(_mean(decode, "busy_replicas") / (_mean(decode, "serving") or 1), 1),
        capped_share=float(np.mean(np.fmin(decode.history["cap"], pools[-1].history["cap"]) < 1)),
        bound_by=max(spent_ps, key=spent_ps.__getitem__, default="host"),
        certainty=certainty,
    )


def _missed_targets(
    services: Sequence[Service], runs: list[Run], summaries: list[ServiceSummary]
) -> list[str]:
    """The fleet's missed targets. Services that split one traffic share its allowance of misses."""
    missed = []
    late = Counter[str]()
    judged = Counter[str]()
    for service, run, summary in zip(services, runs, summaries, strict=True):
        if not service.takes:
            missed += summary.missed_targets
            continue
        targets = service.scenario.targets
        for name, count in run.miss_counts(targets).items():
            late[name] += count
            judged[name] += judged_requests(run.workload, name)
        missed += ["throughput"] * ("throughput" in summary.missed_targets)
    missed += [name for name in late if late[name] > targets.allowed_misses(judged[name])]
    return list(dict.fromkeys(missed))


def _budgets(simulator: FleetSimulator) -> Iterator[BudgetSummary]:
    """How each power budget was kept. Each figure for the racks is that of the worst one."""
    racks = simulator.fleet.racks
    tick_s = simulator.fleet.day.tick
    for scope, budget_w, powers_w in (
        ("row", racks.row_budget_w, [simulator.history["power_w"]]),
        ("rack", racks.rack_budget_w, simulator.rack_power_w),
    ):
        if budget_w:
            is_over = np.asarray(powers_w) > budget_w * (1 + 1e-9)
            over_s = float(is_over.sum(axis=1).max()) * tick_s
            # With a tick within budget around each row, the longest gap between such ticks counts.
            kept = np.flatnonzero(~np.pad(is_over, 1))
            longest_s = float(np.diff(kept).max() - 1) * tick_s
            yield BudgetSummary(scope, budget_w, max(map(max, powers_w)), over_s, longest_s)
