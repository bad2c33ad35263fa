"""Fleets and queues of jobs as text."""

from collections.abc import Iterator

from ...models.base.units import duration, gib
from ...models.scenarios.serving import missed_text
from ...planners.training.job_queue import QueueRun
from ...sim.fleet.results import FixedFleet, FleetRun, ServiceSummary
from ..formatting import footer, paragraph, plural, sections, table, warnings
from .serving import LIMITS, certainty_text, dollars, milliseconds

_LOSSES = {"gpu": "GPU failure", "node": "node failure", "spot": "spot loss"}


def span_text(time_s: float) -> str:
    if time_s < 600:
        return duration(time_s)
    return f"{time_s / 60:,.0f} min" if time_s < 7200 else f"{time_s / 3600:,.1f} h"


def _kw(power_w: float) -> str:
    return f"{power_w / 1e3:,.{1 + (power_w < 1e4)}f} kW"


def _share(share: float | None) -> str:
    return "-" if share is None else f"{share:.2%}"


def _replicas(service: ServiceSummary, decode: float, prefill: float) -> str:
    return f"{round(decode, 1):g}" + f" + {round(prefill, 1):g}" * bool(service.prefill_replicas)


def services_table(services: list[ServiceSummary]) -> str:
    """A column for each. Replicas that only prefill follow the plus."""
    rank = next(
        (key for key in services[0].ttft_ms if key not in ("mean", "p50", "p90", "p99")), "p99"
    )
    columns = [
        {
            "model": s.model.rpartition("/")[2],
            "GPUs of a replica": f"{s.tp} x {s.gpu}",
            "replicas" + " + prefill" * any(o.prefill_replicas for o in services): _replicas(
                s, s.replicas, s.prefill_replicas
            ),
            "serving, on average": _replicas(s, s.mean_replicas, s.mean_prefill_replicas),
            "requests": f"{s.requests:,}",
            "rejected": s.rejected and f"{s.rejected:,}",
            "sent again": s.retried and f"{s.retried:,}",
            "failed": s.failed and f"{s.failed:,}",
            f"TTFT {rank}": milliseconds(s.ttft_ms.get(rank)),
            f"TPOT {rank}": milliseconds(s.tpot_ms.get(rank)),
            "end to end, mean": duration(s.e2e_s["mean"] or 0),
            "met every target": 0 if s.met_share is None else _share(s.met_share),
            "output, tokens/s": f"{s.output_tokens_per_s:,.0f}",
            "busy": f"{s.busy_share:.0%}",
            "time under a cap": s.capped_share and f"{s.capped_share:.1%}",
            "bound by": LIMITS[s.bound_by],
        }
        for s in services
    ]
    rows = [(key, *(column[key] or "-" for column in columns)) for key in columns[0]]
    return table(["", *(s.name for s in services)], [r for r in rows if set(r[1:]) != {"-"}])


def _totals(run: FleetRun) -> str:
    def row(name: str, own: FleetRun | FixedFleet) -> tuple[str, ...]:
        spent = (f"{own.gpu_hours:,.1f}", dollars(own.usd), f"{own.energy_kwh:,.1f}")
        return name, *spent, _share(own.met_share), missed_text(own.missed_targets) or "-"

    rows = [row("this fleet", run), *([row("fixed in size", run.fixed)] if run.fixed else [])]
    return table(["", "GPU-hours", "$", "kWh", "met every target", "misses"], rows)


def _facts(run: FleetRun) -> Iterator[tuple[str, str]]:
    drawn = f"{_kw(run.mean_power_w)} on average, {_kw(run.peak_power_w)} at the peak"
    yield "Power", f"{drawn}, of {_kw(run.nameplate_w)} on the nameplates"
    yield "Energy", f"${dollars(run.energy_usd)}, which rented GPUs' prices already hold"
    if run.usd_per_million_output_tokens:
        yield "Cost", f"${dollars(run.usd_per_million_output_tokens)} per million output tokens"
    for each in run.budgets:
        over, longest = span_text(each.over_s), span_text(each.longest_over_s)
        kept = f"over it for {over}, at most {longest} on end" if each.over_s else "never over it"
        yield (
            f"{each.scope.title()} budget",
            f"{_kw(each.budget_w)}: peak {_kw(each.peak_w)}, {kept}",
        )
    for own in run.outages:
        worst = f"up to {plural(own.most_gpus, 'GPU')} and {own.most_serving_share:.0%} of a pool"
        lost = f"{plural(own.requests_lost, 'request')} in flight lost"
        yield (
            _LOSSES[own.kind].capitalize().replace("Gpu", "GPU"),
            f"{own.count:,}: {worst} at once, {lost}",
        )


def _verdicts(run: FleetRun) -> Iterator[str]:
    if run.meets_targets is not None:
        yield (
            "Meets the targets."
            if run.meets_targets
            else f"Misses {missed_text(run.missed_targets)}."
        )
    if run.fixed:
        startup = span_text(max(service.startup_s for service in run.services))
        saved = 1 - run.gpu_hours / run.fixed.gpu_hours
        yield f"Scaling saves {saved:.0%} of the GPU-hours; a replica starts in {startup}."
    if room := run.oversubscription:
        costs = ", ".join(f"{name} {cost:+.1%}" for name, cost in room.latency_costs.items())
        more = room.gpus / room.nameplate_gpus - 1
        yield (
            f"The row takes {room.gpus:,} GPUs, {more:.0%} more than the {room.nameplate_gpus:,} "
            f"that nameplates allow. Mean times then change by: {costs}."
        )


def fleet_text(run: FleetRun | QueueRun) -> str:
    if isinstance(run, QueueRun):
        return _queue_text(run)
    end = "slow end" if run.cautious else "middle"
    size = f"{plural(run.gpus, 'GPU')} in {plural(run.racks, 'rack')}"
    return sections(
        f"{size}, over {span_text(run.duration_s)}",
        _totals(run),
        services_table(run.services),
        table([], _facts(run), left=(0, 1)),
        paragraph(" ".join(_verdicts(run))),
        paragraph(f"{certainty_text(run.certainty)} These figures are for the {end}."),
        warnings(run.warnings),
        footer(run.record),
    )


def _queue_text(run: QueueRun) -> str:
    rows = [
        (
            *(job.name, f"{job.count:,}", gib(job.peak_bytes), f"{job.busy_share:.0%}"),
            *map(span_text, (job.alone_s, job.mean_run_s, job.mean_wait_s)),
        )
        for job in run.jobs
    ]
    count = plural(sum(job.count for job in run.jobs), "job")
    cost = f", for ${dollars(run.usd)}" * bool(run.usd)
    return sections(
        f"{count} on {run.gpus} x {run.gpu}, with {run.admission} admission",
        table(["job", "count", "memory", "GPU busy", "alone", "runs for", "waits"], rows),
        f"All are done after {span_text(run.duration_s)}{cost}. "
        f"With one job on a GPU, after {span_text(run.exclusive_duration_s)}.",
        paragraph(certainty_text(run.certainty)),
        warnings(run.warnings),
        footer(run.record),
    )
