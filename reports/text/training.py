"""A training plan as text."""

from collections.abc import Iterator

from ...estimators.training.campaign import WholeRun
from ...models.base.units import duration, gib, plural
from ...planners.training.results import TrainingOption, TrainingPlan
from ..formatting import dollars, listing, paragraph, report, significant, table, titled
from .bills import rent_sentences
from .terms import (
    TERMS,
    certainty_text,
    hourly_cost_clause,
    memory_part,
    remedies_text,
    sensitivity_text,
)

_SUFFIXES = {"T": 1e12, "B": 1e9, "M": 1e6}


def training_text(plan: TrainingPlan) -> str:
    """Show the layouts and then all about the first, or else what would make the job fit."""
    gpus = f"{plan.gpus - plan.other_gpus:,} x {plan.gpu}"
    if plan.other_gpus:
        gpus += f" + {plan.other_gpus:,} x {plan.other_gpu}"
    batch = f"{plural(plan.global_batch, 'sequence')} of {plural(plan.seq_len, 'token')}"
    heading = f"{plan.model} on {gpus}: {batch} a step"
    if not plan.options:
        changes = [
            (
                change.text,
                f"{duration(change.step_s)} a step",
                "changes what is learned" if change.alters_results else "",
            )
            for change in plan.changes
        ]
        return report(plan, heading, paragraph(plan.message), remedies_text(changes))
    best = plan.options[0]
    return report(
        plan,
        heading,
        table(map(_option_row, plan.options)),
        table(
            {
                "where the step goes": part,
                "time": duration(time_s),
                "share": f"{time_s / best.step_s:.1%}",
            }
            for part, time_s in step_parts_s(best).items()
        ),
        table(
            {"at the peak": memory_part(part), "each GPU": gib(size_bytes)}
            for part, size_bytes in best.at_peak.items()
        ),
        paragraph(*_remarks(plan, best)),
        sensitivity_text(plan.sensitivity),
        listing(_whole_run(best.run)) if best.run else "",
        *_settings(best),
    )


def training_headline(plan: TrainingPlan) -> list[str]:
    """Headline the first layout with its step time, and with the whole run if one was given."""
    if not plan.options:
        return [f"No option was found for {plan.model}", plan.message or ""]
    best = plan.options[0]
    title = f"{plan.model} trains on {plural(plan.gpus, 'GPU')} at {duration(best.step_s)} a step"
    if best.run:
        title += f", and {best.run.days:,.1f} days in all"
    cost = f", for ${best.run.usd:,.0f}" if best.run and best.run.usd else ""
    return [
        title + (cost or hourly_cost_clause(best.usd_per_hour)),
        f"Each {plan.gpu} needs {gib(best.peak_bytes)} ({best.verdict}). The largest "
        f"part of a step is: {TERMS['step_parts'][best.bound_by]}.",
        certainty_text(best.certainty),
    ]


def step_parts_s(option: TrainingOption) -> dict[str, float]:
    """Return the seconds of each part of a step by its label, less those that round to 0.0%."""
    return {
        TERMS["step_parts"][name]: time_s
        for name, time_s in option.time_s.items()
        if time_s > 5e-4 * option.step_s
    }


def _option_row(option: TrainingOption) -> dict[str, object]:
    is_hybrid_sharded = option.shard_group < option.dp * option.cp
    return {
        "framework": option.framework,
        "DP": option.dp,
        "TP": option.tp,
        "PP": f"{option.pp} x {option.virtual_stages}" if option.virtual_stages > 1 else option.pp,
        "CP": option.cp,
        "EP": option.ep,
        "micro-batch": option.micro_batch,
        "ZeRO": f"{option.zero} in {option.shard_group}s" if is_hybrid_sharded else option.zero,
        "recompute": option.recompute,
        "step": duration(option.step_s),
        "MFU": f"{option.mfu:.1%}",
        "peak": gib(option.peak_bytes),
        "offload": None if option.offload == "none" else option.offload,
    }


def _remarks(plan: TrainingPlan, best: TrainingOption) -> Iterator[str]:
    cost = f", and costs ${dollars(best.usd_per_hour)}/h" if best.usd_per_hour else ""
    yield (
        f"The first option takes {duration(best.step_s_low)} to {duration(best.step_s_high)} a "
        f"step, trains on {best.tokens_per_s_per_gpu:,.0f} tokens/s on each GPU, draws "
        f"{best.power_w / 1e3:,.1f} kW{cost}."
    )
    yield from rent_sentences(best, plan.gpus)
    tiers = {
        "host memory": best.host_bytes,
        "CXL memory": best.cxl_bytes,
        "drive": best.drive_bytes,
    }
    if needs := [
        f"{gib(size_bytes)} of {name}" for name, size_bytes in tiers.items() if size_bytes
    ]:
        yield f"Each node needs {' and '.join(needs)}."
    if best.pp > 1:
        layers = (sum(best.stage_layers[stage :: best.pp]) for stage in range(best.pp))
        yield f"Its stages have {', '.join(map(str, layers))} layers."
    if best.micro_batches[1:]:
        yield "The two kinds of rank run up to {} and {} micro-batches.".format(*best.micro_batches)
    if best.verdict != "fits":
        yield "Its memory is tight: it may not fit."
    if plan.learning_changed_by:
        yield f"It fits only with {plan.learning_changed_by}, which changes what is learned."
    yield certainty_text(best.certainty)


def _settings(option: TrainingOption) -> Iterator[str]:
    if not option.settings:
        return
    tool = f"{option.settings_for} {option.settings_version}"
    yield titled(f"Settings for {tool}. {option.settings_usage}:", option.settings)
    exports = (f"export {name}={value}" for name, value in option.settings_env.items())
    yield titled("They need this environment:", "\n".join(exports))
    yield titled("Set the model up with:", option.settings_code)
    if option.settings_omit:
        yield paragraph(f"Set up in your own code: {', '.join(option.settings_omit)}.")


def _whole_run(run: WholeRun) -> Iterator[tuple[str, str]]:
    spent = f"{significant(run.days)} days, {run.gpu_hours:,.0f} GPU-hours"
    cost = f", ${run.usd:,.0f}" if run.usd else ""
    yield f"{_count(run.tokens)} tokens", f"{spent}, {significant(run.energy_kwh)} kWh{cost}"
    saved = f"{gib(run.checkpoint_bytes)} every {duration(run.checkpoint_every_s)}"
    yield "Checkpoints", f"{saved}, each stopping it for {duration(run.checkpoint_stall_s)}"
    useful = f"{run.useful_share:.1%} of the time is useful"
    yield "Failures", f"{significant(run.failures)} expected; {useful}"
    optimum = f"{_count(run.optimal_parameters)} parameters on {_count(run.optimal_tokens)} tokens"
    yield "Compute-optimal", optimum


def _count(count: float) -> str:
    """Write tokens or parameters as in 70B or 1.4T."""
    for suffix, size in _SUFFIXES.items():
        if count >= size:
            return f"{count / size:,.3g}{suffix}"
    return f"{count:,.0f}"
