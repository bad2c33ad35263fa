"""A fleet of services, or a queue of training jobs, as text."""

from collections.abc import Iterator

from ...models.base.units import duration, gib, long_duration, plural
from ...models.scenarios.serving import missed_text
from ...planners.training.job_queue import QueueRun
from ...sim.fleet.results import FleetRun, ServiceSummary
from ..formatting import (
    dollars,
    listing,
    milliseconds,
    number,
    paragraph,
    report,
    table,
)
from .serving import NO_TARGET, targets_text
from .terms import TERMS, bottleneck, certainty_text, cost_clause

_USUAL_RANKS = ("mean", "p50", "p90", "p99")


def fleet_text(run: FleetRun) -> str:
    """Show the fleet's totals beside those of one that never scales, and then each service."""
    totals = table(
        {
            "": name,
            "GPU-hours": f"{fleet.gpu_hours:,.1f}",
            "$": dollars(fleet.usd),
            "kWh": f"{fleet.energy_kwh:,.1f}",
            "met every target": number(fleet.met_share, ".2%"),
            "misses": missed_text(fleet.missed_targets) or "-",
        }
        for name, fleet in (("this fleet", run), ("fixed in size", run.fixed))
        if fleet
    )
    size = f"{plural(run.gpus, 'GPU')} in {plural(run.racks, 'rack')}"
    return report(
        run,
        f"{size}, over {long_duration(run.duration_s)}",
        totals,
        _services_table(run.services),
        listing(_facts(run)),
        paragraph(targets_text(run), *_savings(run)),
        paragraph(certainty_text(run.certainty, run.confidence)),
    )


def fleet_headline(run: FleetRun) -> list[str]:
    """Headline a fleet with its largest size and its cost."""
    limits = " and ".join(dict.fromkeys(bottleneck(service.bound_by) for service in run.services))
    title = f"Up to {plural(run.gpus, 'GPU')} over {long_duration(run.duration_s)}"
    return [
        title + cost_clause(run.usd),
        f"{targets_text(run) or NO_TARGET} It is bound by {limits}.",
        certainty_text(run.certainty),
    ]


def _services_table(services: list[ServiceSummary]) -> str:
    """Each service has a column. A row that is empty for all of them is left out."""
    rank = next((key for key in services[0].ttft_ms if key not in _USUAL_RANKS), "p99")
    has_prefill = any(service.prefill_replicas for service in services)
    replicas = "replicas + prefill" if has_prefill else "replicas"
    columns = [
        {
            "model": each.model.rpartition("/")[2],
            "GPUs of a replica": f"{each.tp} x {each.gpu}",
            replicas: _replicas(each, each.replicas, each.prefill_replicas),
            "serving, on average": _replicas(each, each.mean_replicas, each.mean_prefill_replicas),
            "requests": each.requests,
            "rejected": each.rejected or None,
            "retried": each.retried or None,
            "failed": each.failed or None,
            f"TTFT {rank}": milliseconds(each.ttft_ms.get(rank)),
            f"TPOT {rank}": milliseconds(each.tpot_ms.get(rank)),
            "end to end, mean": duration(each.e2e_s["mean"] or 0),
            "met every target": number(each.met_share, ".2%"),
            "output, tokens/s": number(each.output_tokens_per_s),
            "busy": f"{each.busy_share:.0%}",
            "time under a power cap": number(each.capped_share or None, ".1%"),
            "bound by": bottleneck(each.bound_by),
        }
        for each in services
    ]
    rows = (
        [label, *(column[label] for column in columns)]
        for label in columns[0]
        if any(column[label] not in (None, "-") for column in columns)
    )
    return listing(rows, ["", *(service.name for service in services)])


def _replicas(service: ServiceSummary, decode: float, prefill: float) -> str:
    text = f"{round(decode, 1):g}"
    return f"{text} + {round(prefill, 1):g}" if service.prefill_replicas else text


def _kw(power_w: float) -> str:
    return f"{power_w / 1e3:,.{2 if power_w < 1e4 else 1}f} kW"


def _facts(run: FleetRun) -> Iterator[tuple[str, str]]:
    drawn = f"{_kw(run.mean_power_w)} on average, {_kw(run.peak_power_w)} at the peak"
    yield "Power", f"{drawn}, of {_kw(run.nameplate_w)} on the nameplates"
    yield "Energy", f"${dollars(run.energy_usd)}, which rented GPUs' prices already include"
    if run.usd_per_million_output_tokens:
        yield "Cost", f"${dollars(run.usd_per_million_output_tokens)} per million output tokens"
    for budget in run.budgets:
        kept = "never over it"
        if budget.over_s:
            longest = long_duration(budget.longest_over_s)
            kept = f"over it for {long_duration(budget.over_s)}, at most {longest} at a stretch"
        drawn = f"{_kw(budget.budget_w)}: peak {_kw(budget.peak_w)}"
        yield f"{budget.scope.title()} budget", f"{drawn}, {kept}"
    for outage in run.outages:
        worst = f"{plural(outage.most_gpus, 'GPU')} and {outage.most_serving_share:.0%} of a pool"
        lost = f"{plural(outage.requests_lost, 'request')} lost in flight"
        yield TERMS["outages"][outage.kind], f"{outage.count:,}: up to {worst} at once, {lost}"


def _savings(run: FleetRun) -> Iterator[str]:
    """Say what autoscaling and oversubscribing the row's power gain."""
    if run.fixed:
        startup = long_duration(max(service.startup_s for service in run.services))
        saved = 1 - run.gpu_hours / run.fixed.gpu_hours
        yield f"Scaling saves {saved:.0%} of the GPU-hours; a replica starts in {startup}."
    if room := run.oversubscription:
        costs = ", ".join(f"{name} {cost:+.1%}" for name, cost in room.latency_costs.items())
        more = room.gpus / room.nameplate_gpus - 1
        yield (
            f"The row takes {room.gpus:,} GPUs, {more:.0%} more than the {room.nameplate_gpus:,} "
            f"that nameplates allow. Mean times then change by: {costs}."
        )


def queue_text(run: QueueRun) -> str:
    """Show each kind of job, and what sharing GPUs gains over one job on each."""
    jobs = table(
        {
            "job": job.name,
            "count": job.count,
            "memory": gib(job.peak_bytes),
            "GPU busy": f"{job.busy_share:.0%}",
            "alone": long_duration(job.alone_s),
            "runs for": long_duration(job.mean_run_s),
            "waits": long_duration(job.mean_wait_s),
        }
        for job in run.jobs
    )
    count = plural(sum(job.count for job in run.jobs), "job")
    return report(
        run,
        f"{count} on {run.gpus} x {run.gpu}, with {run.admission} admission",
        jobs,
        f"All are done after {long_duration(run.duration_s)}{cost_clause(run.usd)}. "
        f"With one job on a GPU, after {long_duration(run.exclusive_duration_s)}.",
        paragraph(certainty_text(run.certainty)),
    )


def queue_headline(run: QueueRun) -> list[str]:
    """Headline a queue of jobs with the time until all are done."""
    title = f"The jobs take {long_duration(run.duration_s)} on {run.gpus} x {run.gpu}"
    return [title + cost_clause(run.usd), certainty_text(run.certainty)]
