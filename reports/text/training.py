"""A training plan as text."""

from ...estimators.training.campaign import WholeRun
from ...models.base.units import duration, gib
from ...planners.training.results import TrainingOption, TrainingPlan
from ..formatting import footer, indented, lines, paragraph, plural, sections, table, warnings
from .memory import PART_LABELS, remedies
from .serving import certainty_text, dollars, sensitivity_text

SPENT = {
    "products": "matrix products",
    "attention": "attention",
    "other_kernels": "other kernels, and the update",
    "layer_collectives": "collectives inside layers",
    "stragglers": "waiting for the slowest rank",
    "host": "launching kernels",
    "bubble": "pipeline bubble",
    "data_collectives": "exposed gathers and gradients",
    "offload": "waiting for offloaded data",
}


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _short(count: float) -> str:
    size, mark = next(
        pair for pair in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (0, "")) if count >= pair[0]
    )
    return f"{count / (size or 1):,.3g}{mark}" if size else f"{count:,.0f}"


def training_text(plan: TrainingPlan) -> str:
    heading = (
        f"{plan.model} on {plan.gpus - plan.other_gpus:,} x {plan.gpu}"
        + f" + {plan.other_gpus:,} x {plan.other_gpu}" * bool(plan.other_gpus)
        + ": "
        f"{plural(plan.global_batch, 'sequence')} of {plural(plan.seq_len, 'token')} a step"
    )
    if plan.options:
        parts = [_options_table(plan.options), *_details(plan, plan.options[0])]
    else:
        rows = [
            (
                each.text,
                f"{duration(each.step_s)} a step",
                "changes what is learned" * each.alters_results,
            )
            for each in plan.changes
        ]
        advice = remedies(rows)
        parts = [paragraph(plan.message or ""), advice]
    return sections(heading, *parts, warnings(plan.warnings), footer(plan.record))


def _options_table(options: list[TrainingOption]) -> str:
    header = ["framework", "DP", "TP", "PP", "CP", "EP", "micro-batch", "ZeRO", "recompute"]
    header += ["step", "MFU", "peak"]
    rows = [
        [
            *(o.framework, o.dp, o.tp),
            f"{o.pp}" + f" x {o.virtual_stages}" * (o.virtual_stages > 1),
            *(o.cp, o.ep),
            o.micro_batch,
            f"{o.zero}" + f" in {o.shard_group}s" * (o.shard_group < o.dp * o.cp),
            o.recompute,
            duration(o.step_s),
            f"{o.mfu:.1%}",
            gib(o.peak_bytes),
            o.offload,
        ]
        for o in options
    ]
    if any(option.offload != "none" for option in options):
        return table([*header, "offload"], rows, left=(0, 12))
    return table(header, [row[:-1] for row in rows])


def _details(plan: TrainingPlan, best: TrainingOption) -> list[str]:
    times = [
        (SPENT[name], duration(time_s), f"{time_s / best.step_s:.1%}")
        for name, time_s in best.time_s.items()
        if time_s > 5e-4 * best.step_s
    ]
    sizes = [(PART_LABELS.get(part, part), gib(size)) for part, size in best.at_peak.items()]
    cost = f", and costs ${dollars(best.usd_per_hour)}/h" * bool(best.usd_per_hour)
    notes = [
        f"The first option takes {duration(best.step_s_low)} to {duration(best.step_s_high)} a "
        f"step, trains on {best.tokens_per_s_per_gpu:,.0f} tokens/s on each GPU, draws "
        f"{best.power_w / 1e3:,.1f} kW{cost}."
    ]
    tiers = {
        "host memory": best.host_bytes,
        "CXL memory": best.cxl_bytes,
        "drive": best.drive_bytes,
    }
    if needs := [f"{gib(size)} of {name}" for name, size in tiers.items() if size]:
        notes.append(f"Each node needs {' and '.join(needs)}.")
    if best.pp > 1:
        layers = (sum(best.stage_layers[stage :: best.pp]) for stage in range(best.pp))
        notes.append(f"Its stages have {', '.join(map(str, layers))} layers.")
    if best.micro_batches[1:]:
        notes.append(
            "The two kinds of rank run up to {} and {} micro-batches.".format(*best.micro_batches)
        )
    if best.verdict != "fits":
        notes.append("Its memory is tight: it may not fit.")
    if plan.learning_changed_by:
        notes.append(
            f"It fits only with {plan.learning_changed_by}, which changes what is learned."
        )
    notes.append(certainty_text(best.certainty))
    return [
        table(["where the step goes", "time", "share"], times),
        table(["at the peak", "each GPU"], sizes),
        paragraph(" ".join(notes)),
        sensitivity_text(plan.sensitivity) or "",
        _run_text(best.run) if best.run else "",
        *_settings_text(best),
    ]


def _settings_text(option: TrainingOption) -> list[str]:
    if not option.settings:
        return []
    title = (
        f"Settings for {option.settings_for} {option.settings_version}. {option.settings_usage}:"
    )
    parts = [lines(paragraph(title), indented(option.settings))]
    if option.settings_env:
        exports = (f"export {name}={value}" for name, value in option.settings_env.items())
        parts.append(lines("They need this environment:", indented("\n".join(exports))))
    if option.settings_code:
        parts.append(lines("Set the model up with:", indented(option.settings_code)))
    if option.settings_omit:
        parts.append(paragraph(f"Set up in your own code: {', '.join(option.settings_omit)}."))
    return parts


def _run_text(run: WholeRun) -> str:
    cost = f", ${run.usd or 0:,.0f}" * bool(run.usd)
    spent = (
        f"{_rounded(run.days)} days, {run.gpu_hours:,.0f} GPU-hours, {_rounded(run.energy_kwh)} kWh"
    )
    saving = f"{gib(run.checkpoint_bytes)} every {duration(run.checkpoint_every_s)}"
    facts = [
        (f"{_short(run.tokens)} tokens", spent + cost),
        ("Checkpoints", f"{saving}, each stopping it for {duration(run.checkpoint_stall_s)}"),
        (
            "Failures",
            f"{_rounded(run.failures)} expected; {run.useful_share:.1%} of the time is useful",
        ),
        (
            "Best for these FLOPs",
            f"{_short(run.optimal_parameters)} parameters on {_short(run.optimal_tokens)} tokens",
        ),
    ]
    return table([], facts, left=(0, 1))
