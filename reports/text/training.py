"""A training plan as text."""

from collections.abc import Iterator

from ...models.base.units import duration, gib, long_duration, plural
from ...planners.training.results import Remedy, RolloutPlan, TrainingOption, TrainingPlan
from ..formatting import dollars, lines, listing, paragraph, report, significant, table, titled
from .bills import instances_cell, rent_sentences
from .terms import (
    TERMS,
    certainty_text,
    chance_text,
    cost_clause,
    edit_text,
    hourly_cost_clause,
    memory_part,
    remedies_text,
    sensitivity_text,
)

_NOTABLE_FAILURES = 0.01  # in a run
_WORTH_PACKING = 0.15  # the share of padding
_WORTH_CERTAINTY = 0.9  # the highest cost of an option, over that of the first
_SUFFIXES = {"T": 1e12, "B": 1e9, "M": 1e6}


def training_text(plan: TrainingPlan) -> str:
    """Show the layouts and then all about the first, or else what would make the job fit."""
    heading = _heading(plan)
    if not plan.options:
        rows = list(map(_change_row, plan.changes))
        edits = [edit_text(change.diff, change.note) for change in plan.changes]
        changes = remedies_text(rows, edits, "end in time" if plan.soonest else "fit")
        late = table(_run_row(plan, each) for each in filter(None, [plan.soonest]))
        nearest = late or table(map(_option_row, plan.alternatives))
        return report(plan, heading, paragraph(plan.message), nearest, changes, _gpu_types(plan))
    best = plan.options[0]
    layouts = [*plan.options, *plan.alternatives]
    return report(
        plan,
        heading,
        *(_runs(plan) if plan.searched else [table(map(_option_row, layouts))]),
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
        listing(_whole_run(plan, best)),
        *_rollout_texts(best.rollout),
        titled("For this job, change your config:", edit_text(best.diff, best.note)),
        *(() if plan.config and (best.diff or not best.note) else _settings(best)),
    )


def _heading(plan: TrainingPlan) -> str:
    gpus = f" on {plan.gpus - plan.other_gpus:,} x {plan.gpu}"
    if plan.other_gpus:
        gpus += f" + {plan.other_gpus:,} x {plan.other_gpu}"
    if "gpus" in plan.searched:
        gpus = "" if "gpu" in plan.searched else f" on {plan.gpu}"
    elif plan.searched:
        gpus = f" on {plural(plan.gpus, 'GPU')}"
    unit = "pair" if plan._values.get("objective") == "dpo" else "sequence"
    most = "up to " * bool(plan.dataset)
    batch = f"{plural(plan.global_batch, unit)} of {most}{plural(plan.seq_len, 'token')}"
    return f"{plan.model}{gpus}: {batch} a step"


def _change_row(change: Remedy) -> tuple[str, str, str]:
    cost = f"{duration(change.step_s)} a step"
    if change.run_s:
        cost = long_duration(change.run_s) + cost_clause(change.usd)
    return change.text, cost, "changes what is learned" if change.alters_results else ""


def _runs(plan: TrainingPlan) -> Iterator[str]:
    """Compare the GPUs that a search found, and then name the layout of the first."""
    best = plan.options[0]
    rows = [_run_row(plan, each) | {"": ""} for each in plan.options]
    rows += [_run_row(plan, each) | {"": _compared(each, best)} for each in plan.alternatives]
    work = f"on {_count(best.run.tokens)} tokens" if best.run else f"on {plan.usd_for}"
    if "budget_usd" in plan._values:
        work = f"for ${dollars(best.usd)}"
    deadline = ""
    if plan.deadline_s:
        deadline = f" within {long_duration(plan.deadline_s)}, at {plan.confidence:g}% confidence"
    advice = None if best.run else "For a whole run, give --tokens or --dataset."
    yield lines(paragraph(f"The cheapest ways to train {work}{deadline}.", advice), table(rows))
    yield paragraph(_surer_option(plan))
    yield _gpu_types(plan)
    yield lines(f"The first option, on {best.gpus:,} x {best.gpu}:", table([_option_row(best)]))


def _surer_option(plan: TrainingPlan) -> str | None:
    """Name another option if it costs less than the first at the slow ends of their intervals."""
    best = plan.options[0]
    surest = min(plan.options, key=lambda each: each.usd_high or 0)
    if not surest.usd_high or surest.usd_high > _WORTH_CERTAINTY * (best.usd_high or 0):
        return None
    return (
        f"The first option's speed is less sure. It may cost up to ${dollars(best.usd_high)}, and "
        f"{surest.gpus:,} x {surest.gpu} up to ${dollars(surest.usd_high)}."
    )


def _compared(option: TrainingOption, best: TrainingOption) -> str:
    """Say what an alternative gains and loses for each token."""
    speed_up = option.gpus * option.tokens_per_s_per_gpu / (best.gpus * best.tokens_per_s_per_gpu)
    is_risk = option.verdict != "fits" and best.verdict == "fits"
    notes = [] if is_risk else [f"{speed_up:.1f} times as fast"]
    if option.usd and best.usd:
        tokens = option.run.tokens / best.run.tokens if option.run and best.run else 1
        notes.append(f"{option.usd / best.usd / tokens - 1:+z.0%} cost")
    return ", ".join(notes)


def _run_row(plan: TrainingPlan, option: TrainingOption) -> dict[str, object]:
    low, high = long_duration(option.run_s_low), long_duration(option.run_s_high)
    unit = high[high.index(" ") :]
    is_budget = "budget_usd" in plan._values
    batches = {each.global_batch for each in (*plan.options, *plan.alternatives)}
    return {
        "GPU": option.gpu,
        "GPUs": option.gpus,
        "instances": instances_cell(option),
        "batch": option.global_batch if len(batches) > 1 else None,
        "tokens": _count(option.run.tokens) if is_budget and option.run else None,
        "time": long_duration(option.run_s),
        "90% interval": None if is_budget else f"{low.removesuffix(unit)} to {high}",
        "ends within": plan.deadline_s and long_duration(option.within_s),
        "cost, $": option.usd and dollars(option.usd),
        "memory": _verdict_cell(option),
    }


def _verdict_cell(option: TrainingOption) -> str:
    risk = f", {chance_text(option.oom_chance)} OOM" if option.verdict != "fits" else ""
    return option.verdict + risk


def _gpu_types(plan: TrainingPlan) -> str:
    """Say why each of the types that are not listed lost."""
    listed = {each.gpu for each in plan.options}
    lost = [(each.gpu, each.reason) for each in plan.gpu_types if each.gpu not in listed]
    return titled("Other GPUs:" if listed else "By GPU:", listing(lost))


def training_headline(plan: TrainingPlan) -> list[str]:
    """Headline the first layout with its step time, and with the whole run if one was given."""
    if not plan.options:
        return [f"No option was found for {plan.model}", plan.message or ""]
    best = plan.options[0]
    gpus = f"{plan.gpus:,} x {plan.gpu}" if plan.searched else plural(plan.gpus, "GPU")
    title = f"{plan.model} trains on {gpus} at {duration(best.step_s)} a step"
    if best.run:
        title += f", and {long_duration(best.run_s)} in all"
    cost = cost_clause(best.usd) if best.run else ""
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
        "generation": option.rollout and _split_text(option.rollout),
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
        "memory": None if option.verdict == "fits" else _verdict_cell(option),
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
        yield f"Its memory is tight: the chance of running out is {chance_text(best.oom_chance)}."
    if plan.deadline_s or "confidence" in plan._values:
        yield (
            f"With a chance of {plan.confidence:g}% it ends within {long_duration(best.within_s)}, "
            "checkpoints and failures included. Loading the model and evaluation are not."
        )
    yield from _dataset_sentences(plan, best)
    if plan.learning_changed_by:
        yield f"It fits only with {plan.learning_changed_by}, which changes what is learned."
    yield certainty_text(best.certainty)


def _dataset_sentences(plan: TrainingPlan, best: TrainingOption) -> Iterator[str]:
    if not (dataset := plan.dataset) or best.padding_share is None:
        return
    waste = "room that packing leaves" if dataset.packed else "padding"
    yield (
        f"The data set has {plural(dataset.examples, 'example')} of {dataset.mean_tokens:,.0f} "
        f"tokens on average and {dataset.longest_tokens:,} at most, and {best.padding_share:.0%} "
        f"of what is computed is {waste}."
    )
    is_sft = plan._values.get("objective", "sft") == "sft"
    if is_sft and not dataset.packed and best.padding_share > _WORTH_PACKING:
        yield "--packing would spare most of that."


def _split_text(rollout: RolloutPlan) -> str:
    """Say in a few words where generation runs, for a row of a table."""
    if rollout.place == "generate":
        return "no engine"
    where = f"{plural(rollout.gpus, 'GPU')}" if rollout.place == "server" else "shared"
    return where + f", TP {rollout.tp}" * (rollout.tp > 1)


def _rollout_texts(rollout: RolloutPlan | None) -> Iterator[str]:
    """Describe an iteration, and the engine that generates for it."""
    if not rollout:
        return
    phases = (f"{name.replace('_', ' ')} {duration(s)}" for name, s in rollout.phase_s.items() if s)
    iteration = (
        f"An iteration has {plural(rollout.completions, 'completion')}, of "
        f"{plural(rollout.mean_completion_tokens, 'token')} on average, and takes "
        f"{duration(rollout.iteration_s)}: {', '.join(phases)}."
    )
    yield paragraph(iteration, _generator_text(rollout))
    if rollout.command and rollout.place == "server":
        yield titled("Start each replica with:", rollout.command)
    elif rollout.command:
        yield titled("The trainer starts each replica, with the settings of:", rollout.command)


def _generator_text(rollout: RolloutPlan) -> str:
    if rollout.place == "generate":
        return "The trainer's own model generates them, with no engine."
    replicas = f"{rollout.engine} runs {plural(rollout.gpus // rollout.tp, 'replica')}"
    if rollout.place == "server":
        turns = "at the same time" if rollout.is_async else "in turn with it"
        return (
            f"{replicas} on {plural(rollout.gpus, 'GPU')}, and the trainer runs on the other "
            f"{rollout.trainer_gpus:,}, {turns}."
        )
    sleeps = "sleeps" if rollout.sleeps else "stays awake"
    share = f"{rollout.memory_fraction:g} of each of the trainer's GPUs"
    return f"{replicas} in {share}, and {sleeps} during the update."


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


def _whole_run(plan: TrainingPlan, best: TrainingOption) -> Iterator[tuple[str, str]]:
    if not (run := best.run):
        return
    spent = f"{long_duration(best.run_s)}, {significant(run.gpu_hours)} GPU-hours"
    cost = f", ${dollars(run.usd)}" if run.usd else ""
    yield f"{_count(run.tokens)} tokens", f"{spent}, {significant(run.energy_kwh)} kWh{cost}"
    saved = "only at the end"
    if run.checkpoint_every_s < best.run_s:
        every, stall = long_duration(run.checkpoint_every_s), duration(run.checkpoint_stall_s)
        saved = f"every {every}, each stopping it for {stall}"
    yield "Checkpoints", f"{gib(run.checkpoint_bytes)} {saved}"
    if run.failures >= _NOTABLE_FAILURES:
        useful = f"{run.useful_share:.1%} of the time is useful"
        yield "Failures", f"{significant(run.failures)} expected; {useful}"
    is_pretraining = best.method == "full" and run.tokens >= run.optimal_tokens / 2
    if is_pretraining or "budget_usd" in plan._values:
        parameters, tokens = _count(run.optimal_parameters), _count(run.optimal_tokens)
        yield "Compute-optimal", f"{parameters} parameters on {tokens} tokens"


def _count(count: float) -> str:
    """Write tokens or parameters as in 70B or 1.4T."""
    for suffix, size in _SUFFIXES.items():
        if count >= size:
            return f"{count / size:,.3g}{suffix}"
    return f"{count:,.0f}"
