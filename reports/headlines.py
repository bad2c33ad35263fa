"""The opening of a result's page: a title, and then what limits the result and how sure it is."""

from ..estimators.intervals import least_certain
from ..fitting.commands.inspection import Inspection, TraceInspection
from ..models.base.units import duration, gib, plural
from ..models.scenarios.serving import missed_text
from ..planners.serving.results import Plan
from ..planners.training.job_queue import QueueRun
from ..planners.training.results import TrainingPlan
from ..sim.fleet.results import FleetRun
from ..sim.metrics.results import Simulation
from .formatting import long_duration, microseconds
from .text.serving import gpus_text
from .text.terms import TRAINING_STEP_PARTS, bottleneck, certainty_text, cost_clause

HOURS_A_MONTH = 730


def plan(result: Plan) -> list[str]:
    """Headline a mix of GPU types where that is the answer, or else the first option."""
    if (mix := result.mix) and mix.saving != 0:
        gpus = " and ".join(f"{member.gpus} x {member.gpu}" for member in mix.members)
        return [
            f"{result.model} on {gpus}{_hourly_cost(mix.usd_per_hour)}",
            f"This mix meets the targets for {result.traffic}.",
            certainty_text(least_certain([member.certainty for member in mix.members])),
        ]
    if not result.options:
        return _no_option(result)
    title, *summary = simulation(result.options[0])
    goal = "takes more" if result.ranked_by == "rate" else "costs less"
    return [title, f"For {result.traffic}, no option tried {goal}.", *summary]


def simulation(run: Simulation) -> list[str]:
    """Headline one deployment with its GPUs and their price."""
    overload = "It is overloaded. " if run.overloaded else ""
    return [
        f"{run.model} on {gpus_text(run)}{_hourly_cost(run.usd_per_hour)}",
        f"{overload}{_verdict(run)} It is bound by {bottleneck(run.bound_by)}.",
        certainty_text(run.certainty),
    ]


def training(result: TrainingPlan) -> list[str]:
    """Headline the first layout with its step time, and with the whole run if one was given."""
    if not result.options:
        return _no_option(result)
    best = result.options[0]
    title = (
        f"{result.model} trains on {plural(result.gpus, 'GPU')} at {duration(best.step_s)} a step"
    )
    if best.run:
        title += f", and {best.run.days:,.1f} days in all"
    cost = f", for ${best.run.usd:,.0f}" if best.run and best.run.usd else ""
    return [
        title + (cost or _hourly_cost(best.usd_per_hour)),
        f"Each {result.gpu} needs {gib(best.peak_bytes)} ({best.verdict}). The largest "
        f"part of a step is: {TRAINING_STEP_PARTS[best.bound_by]}.",
        certainty_text(best.certainty),
    ]


def fleet(run: FleetRun) -> list[str]:
    """Headline a fleet with its largest size and its cost."""
    limits = " and ".join(dict.fromkeys(bottleneck(service.bound_by) for service in run.services))
    title = f"Up to {plural(run.gpus, 'GPU')} over {long_duration(run.duration_s)}"
    return [
        title + cost_clause(run.usd),
        f"{_verdict(run)} It is bound by {limits}.",
        certainty_text(run.certainty),
    ]


def queue(run: QueueRun) -> list[str]:
    """Headline a queue of jobs with the time until all are done."""
    title = f"The jobs take {long_duration(run.duration_s)} on {run.gpus} x {run.gpu}"
    return [title + cost_clause(run.usd), certainty_text(run.certainty)]


def trace(found: TraceInspection) -> list[str]:
    """Headline a trace with how busy its GPU was, if it shows any work."""
    if not found.bound_by:
        return file(found)
    busy = found.gpu_busy_us / (found.span_us or 1)
    return [
        f"The GPU is busy for {busy:.0%} of {microseconds(found.span_us)}",
        f"It is bound by the {'GPU' if found.bound_by == 'gpu' else 'host'}.",
    ]


def file(found: Inspection) -> list[str]:
    """Headline any other inspected file."""
    return [f"What this {found.format} file shows"]


def _no_option(result: Plan | TrainingPlan) -> list[str]:
    return [f"No option was found for {result.model}", result.message or ""]


def _hourly_cost(usd_per_hour: float | None) -> str:
    if not usd_per_hour:
        return ""
    return f"{cost_clause(usd_per_hour)} an hour (${usd_per_hour * HOURS_A_MONTH:,.0f} a month)"


def _verdict(run: Simulation | FleetRun) -> str:
    if run.meets_targets is None:
        return "No latency target was set."
    missed = missed_text(run.missed_targets)
    return "It meets the targets." if run.meets_targets else f"It misses {missed}."
