"""A serving plan as text: the answer, how to start and check it, and why the others lost."""

import shlex
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import cast

from ...estimators.intervals import least_certain
from ...models.base.units import plural
from ...models.scenarios.serving import TARGET_NAMES
from ...planners.engines.refusals import engine_title
from ...planners.serving.results import GpuMix, Measurement, MixMember, Plan, PlanOption
from ..formatting import (
    dollars,
    lines,
    listing,
    milliseconds,
    number,
    paragraph,
    report,
    significant,
    table,
    titled,
)
from .serving import simulation_headline
from .terms import bottleneck, certainty_text, hourly_cost_clause

_NOTABLE_GAIN = 1.03  # A benchmark is advised if it should raise the safe rate by this factor.


def plan_text(plan: Plan) -> str:
    """Show the options, then all about the first, then any mix of GPU types and the frontier."""
    rank = f"p{plan.percentile:g}"
    targets = ", ".join(
        f"{TARGET_NAMES[name]} {milliseconds(ms)}" for name, ms in plan.targets_ms.items()
    )
    parts = [f"{plan.model}: {plan.traffic}\nTargets at {rank}: {targets}"]
    if plan.options:
        best = plan.options[0]
        parts += [
            paragraph(*_answer(best)),
            _options_table(plan, plan.options, rank),
            paragraph(*_close_calls(plan), *_remarks(best)),
            *_commands(best),
            paragraph(*best.launch_notes),
            _context_cap(best),
            _measurement(plan),
            titled(_check_text(best, rank), best.bench_command),
        ]
    else:
        parts.append(paragraph("With one type of GPU:" if plan.mix else "", plan.message))
    if plan.mix:
        parts += _mix(plan.mix, rank)
    if plan.frontier:
        title = "The best option as the targets go from a quarter of these to four times them:"
        parts.append(lines(title, _options_table(plan, plan.frontier, rank)))
    return report(plan, *parts, _losses(plan))


def plan_headline(plan: Plan) -> list[str]:
    """Headline a mix of GPU types where that is the answer, or else the first option."""
    if (mix := plan.mix) and mix.saving != 0:
        gpus = " and ".join(f"{member.gpus} x {member.gpu}" for member in mix.members)
        return [
            f"{plan.model} on {gpus}{hourly_cost_clause(mix.usd_per_hour)}",
            f"This mix meets the targets for {plan.traffic}.",
            _mix_certainty(mix),
        ]
    if not plan.options:
        return [f"No option was found for {plan.model}", plan.message or ""]
    best = plan.options[0]
    title, verdict, certainty = simulation_headline(best)
    if best.middle_request_rate_per_s:
        title += f": {_rate(best.request_rate_per_s)} requests/s"
    if best.cautious and best.middle_request_rate_per_s:
        title += f" are safe, and {_rate(best.middle_request_rate_per_s)} likely"
    elif best.cautious and best.middle_gpus != best.gpus:
        title += f" to be safe, and most likely {best.middle_gpus} will do"
    goal = "takes more" if plan.ranked_by == "rate" else "costs less"
    ranking = " ".join([f"For {plan.traffic}, no option tried {goal}.", *_close_calls(plan)])
    return [title, " ".join(_answer(best)), f"{ranking} {verdict}", certainty]


def _rate(rate_per_s: float | None) -> str:
    return number(rate_per_s, ",.4g")


def _answer(best: PlanOption) -> Iterator[str]:
    """Give the safe size and the likely one, or the two rates."""
    gpus = f"{best.gpus} x {best.gpu}"
    met = f"The targets are met with a chance of {best.confidence:g}%"
    if best._outlook.sized.rate_per_s:
        yield f"{met} at {_rate(best.request_rate_per_s)} requests/s, on {gpus}."
        likely = f"they hold up to {_rate(best.middle_request_rate_per_s)}"
    else:
        yield f"{met} on {gpus}{_hourly(best.usd_per_hour)}."
        size = f"{best.middle_gpus}{_hourly(best.middle_usd_per_hour)}"
        likely = f"{size} will do" if best.cautious else f"it takes {size}"
        if best.middle_prefill_replicas:
            likely += f", as {best.middle_prefill_replicas}P/{best.middle_replicas}D"
        if best.middle_gpus == best.gpus:
            likely = "no fewer will do" if best.cautious else "it takes no more"
    middle = best._outlook.middle
    if middle and middle.limits != best._outlook.sized.limits:
        sequences, tokens = middle.limits
        likely += f", with steps of at most {sequences:,} sequences and {tokens:,} tokens"
    if best.confidence != 50:
        yield f"Most likely {likely if middle else 'no size will do'}."


def _hourly(usd_per_hour: float | None) -> str:
    return f" (${dollars(usd_per_hour)} an hour)" if usd_per_hour else ""


def _close_calls(plan: Plan) -> Iterator[str]:
    """Name the runners-up that may in truth be better than the first option."""
    better = "takes more" if plan.ranked_by == "rate" else "costs less"
    close = [
        f"{option.chance_beats_first:g}% for option {place} ({option.gpu})"
        for place, option in enumerate(plan.options, 1)
        if option.ranking_within_error
    ]
    if close:
        yield (
            f"The ranking is within the error: the chance that another really {better} is "
            f"{' and '.join(close)}."
        )


def _mix_certainty(mix: GpuMix) -> str:
    return certainty_text(least_certain([member.certainty for member in mix.members]))


def _latencies(option: PlanOption | MixMember, rank: str) -> dict[str, str]:
    return {
        f"{rank} TTFT": milliseconds(option.ttft_ms[rank]),
        f"{rank} TPOT": milliseconds(option.tpot_ms[rank]),
    }


def _options_table(plan: Plan, options: list[PlanOption], rank: str) -> str:
    is_by_cost = plan.ranked_by == "cost"
    rows = []
    for option in options:
        row: dict[str, object] = {
            "GPUs": f"{option.gpus} x {option.gpu}",
            "TP": "/".join(str(pool.tp) for pool in reversed(option.pools)),
            "replicas": _replicas(option),
            "$/hour": dollars(option.usd_per_hour),
            "likely": _likely(option) if plan.confidence != 50 and is_by_cost else None,
            "$/M out": dollars(option.usd_per_million_output_tokens),
            **_latencies(option, rank),
        }
        if plan.ranked_by == "rate":
            row["requests/s"] = _rate(option.request_rate_per_s)
            if plan.confidence != 50:
                row["likely/s"] = _rate(option.middle_request_rate_per_s)
        else:
            row["headroom"] = f"{option.headroom:.2f}x" if option.headroom else "-"
        rows.append(row | {"limited by": _limits(option), "with": _extras(option)})
    is_disaggregated = any(option.prefill_replicas for option in options)
    return lines(table(rows), "P replicas prefill, D decode." if is_disaggregated else "")


def _likely(option: PlanOption) -> str:
    if not option.middle_gpus:
        return "-"
    return f"{option.middle_gpus} (${dollars(option.middle_usd_per_hour)})"


def _replicas(option: PlanOption) -> str:
    if option.prefill_replicas:
        return f"{option.prefill_replicas}P/{option.replicas}D"
    serving = option.replicas - option.spare
    return f"{serving} + {option.spare}" if option.spare else str(serving)


def _extras(option: PlanOption) -> str:
    uses = {
        "fp8 weights": "--quantization" in option.command,
        "fp8 KV cache": option.kv_dtype == "fp8",
        "KV offload": option.mechanisms.get("kv_offload_gib"),
        "weight offload": option.mechanisms.get("weights_offload_gib"),
    }
    return ", ".join(name for name, is_used in uses.items() if is_used)


def _limits(option: PlanOption) -> str:
    """Name the targets that more load would miss first, and then the busiest resource."""
    targets = "+".join(
        "rate" if name == "throughput" else name.upper() for name in option.limited_by
    )
    resource = "bandwidth" if option.bound_by == "memory" else option.bound_by
    return f"{targets}, {resource}" if targets else resource


def _remarks(best: PlanOption) -> Iterator[str]:
    limit = bottleneck(best.bound_by)
    yield f"The first option is bound by {limit}, and draws {best.power_w:,.0f} W."
    if best.rented_gpus > best.gpus:
        yield f"Its price is that of whole nodes, which have {best.rented_gpus} GPUs."
    sizes_gib = cast(dict[str, float], best.mechanisms)
    host_gib = sizes_gib.get("weights_offload_gib", 0) * best.tp + sizes_gib.get(
        "kv_offload_gib", 0
    )
    if host_gib:
        yield f"Each replica needs {host_gib:,.0f} GiB of host memory."
    if best.prefix_hit_rate:
        yield f"{best.prefix_hit_rate:.0%} of its prompt tokens come from the prefix cache."
    if best.prefill_replicas and best.links:
        link = best.links[0]
        pool = best.pools[0] if "decode" in link.name else best.pools[1]
        gpu_gb_s = link.peak_gb_s / pool.tp
        yield f"It assumes KV transfer between the pools at {gpu_gb_s:,.0f} GB/s a GPU."
    if best.overloaded:
        yield "Its queue is still growing as the trace ends."
    if best.spare:
        yield f"Its figures are with {plural(best.spare, 'replica')} down."
    yield certainty_text(best.certainty)


def _commands(best: PlanOption) -> Iterator[str]:
    """Each command goes under a title that names the release it is for."""
    release = f"{engine_title(best.record.engine or '')} {best.record.engine_version}"
    if best.prefill_command:
        prefill = plural(best.prefill_replicas, "prefill replica")
        yield titled(f"Start {prefill} on {release} with:", best.prefill_command)
        title = f"Start {plural(best.replicas, 'decode replica')} with:"
    elif best.replicas > 1:
        title = f"Start each of its {best.replicas} replicas, behind one router, on {release} with:"
    else:
        title = f"Start it on {release} with:"
    yield titled(title, best.command)
    where = "variables" if best.prefill_command else "variable"
    yield titled(
        f"Start the router, with the replicas' addresses in the {where}:", best.router_command
    )


def _context_cap(option: PlanOption | MixMember) -> str:
    if option.context >= (option.model_context or 0):
        return ""
    return paragraph(
        f"This deployment refuses any request of over {option.context:,} tokens, prompt and "
        f"answer together, where the model allows {option.model_context:,}. To keep a longer "
        "context, plan with --context."
    )


def _measurement(plan: Plan) -> str:
    """Say what a benchmark would be worth and, if it is worth anything, how to run and use it."""
    best = plan.options[0]
    measurement = plan.measurement
    if not (measurement and (worth := _worth(best, measurement))):
        return paragraph("Measuring a replica first is unlikely to change this answer.")
    measured = "one replica of each pool" if best.prefill_replicas else "one replica"
    minutes = plural(max(round(measurement.duration_s / 60), 1), "minute")
    scenario = plan._saved or "plan.toml"
    given = best._outlook.load.scenario.calibration
    own = "own-2.json" if Path(given or "").name == "own.json" else "own.json"
    files = [run.file for run in measurement.runs]
    commands = [
        *(run.command for run in measurement.runs),
        shlex.join(["roofcast", "calibrate", scenario, *files, "--out", own]),
        f"{plan._asked} --calibration {own}",
    ]
    target = "their router" if best.prefill_replicas else "that replica"
    saving = "" if plan._saved else f" Save this plan with --save {scenario}."
    aim = ""
    if not best.cautious:
        aim = f"to raise the chance from {best.confidence:g}% to {measurement.confidence:g}%, "
    title = f"Measure, then buy: {aim}{measured} for about {minutes} {worth}."
    intro = paragraph(f"{title}{saving} Against {target}, run:")
    return lines(intro, *(titled("", command) for command in commands))


def _worth(best: PlanOption, measurement: Measurement) -> str:
    """Say how near the benchmark would bring the safe figure to the likely one, if any nearer."""
    rate_per_s = measurement.safe_request_rate_per_s or 0
    if (
        after_per_s := measurement.safe_request_rate_after_per_s
    ) and best.middle_request_rate_per_s:
        likely_per_s = best.middle_request_rate_per_s
        if after_per_s < _NOTABLE_GAIN * rate_per_s:
            return ""
        span = f"{significant(rate_per_s)} to {_rate(likely_per_s)} requests/s"
        return f"should settle {span} to within {max(1 - after_per_s / likely_per_s, 0.01):.0%}"
    safe, after, likely = measurement.safe_gpus, measurement.safe_gpus_after, best.middle_gpus
    is_same_price = best.cautious and best.middle_usd_per_hour == best.usd_per_hour
    if not (after and likely) or likely == safe or is_same_price:
        return ""
    unit, size = ("GPU", 1) if best.prefill_replicas else ("replica", best.tp)
    if safe is None:
        return f"should make {plural(after // size, unit)} safe, where today no number is"
    if safe - likely <= size or after == safe:
        return f"may show that {plural((safe - 1) // size, unit)} will do"
    span = f"{likely // size} to {plural(safe // size, unit)}"
    return f"should settle {span} to within {max(after - likely, size) // size}"


def _check_text(best: PlanOption, rank: str) -> str:
    """Introduce the benchmark's command, with what it should measure."""
    expected = " and ".join(
        f"{name} near {milliseconds(best.bench_expects[key])}"
        for name, key in (("TTFT", "ttft_ms"), ("TPOT", "tpot_ms"))
        if best.bench_expects[key] is not None
    )
    checked = "it through the router" if best.prefill_command else "one replica"
    load = ""
    if best.bench_load_share < 1:
        load = f", at {best.bench_load_share:.0%} of its load"
    elif best.bench_load_share > 1:
        load = f", at {best.bench_load_share:,.0f} times its load to save time"
    verdict = "It must meet the targets"
    if best.confidence < 50:
        verdict = "It is sure to meet the targets only if steps are quicker than they likely are"
    if not best.bench_meets_targets:
        verdict = "Its cold start and its lengths are not your traffic's, so ignore the targets"
    return f"Check {checked} with this{load}. {verdict}; expect a {rank} {expected}:"


def _mix(mix: GpuMix, rank: str) -> Iterator[str]:
    if mix.saving == 0:
        yield "No mix of GPU types is cheaper than the first option."
        return
    members = table(
        {
            "GPUs": f"{member.gpus} x {member.gpu}",
            "TP": member.tp,
            "$/hour": dollars(member.usd_per_hour),
            "requests": f"{member.request_share:.0%}",
            **_latencies(member, rank),
            "bound by": bottleneck(member.bound_by),
        }
        for member in mix.members
    )
    saving = f", {mix.saving:.0%} less than the first option" if mix.saving else ""
    yield lines(f"The cheapest mix costs ${dollars(mix.usd_per_hour)} an hour{saving}:", members)
    yield paragraph("For its least sure GPU:", _mix_certainty(mix))
    for member in mix.members:
        title = f"The {member.gpu} replicas take {_routed_prompts(member)}. Start each with:"
        yield lines(titled(title, member.command), _context_cap(member))
    yield paragraph(*dict.fromkeys(note for member in mix.members for note in member.launch_notes))


def _routed_prompts(member: MixMember) -> str:
    """Say which prompts a member gets. Neighbouring lengths with the same share are joined."""
    spans = []
    start = 1.0
    for share, buckets in groupby(member.takes, key=lambda pair: pair[1]):
        end = list(buckets)[-1][0]
        lengths = "tokens or more" if end == member.takes[-1][0] else f"to {end:,.0f} tokens"
        if share > 0:
            part = "all" if share == 1 else f"{share:.0%} of"
            spans.append(f"{part} prompts of {start:,.0f} {lengths}")
        start = end + 1
    return ", and ".join(spans)


def _losses(plan: Plan) -> str:
    """Show each GPU type's nearest miss. With at most two types, show every miss."""
    shown = {option.gpu for option in plan.options}
    types = shown | {loss.gpu for loss in plan.rejected}
    rows = []
    for loss in plan.rejected:
        if loss.gpu not in shown or len(types) <= 2:
            shown.add(loss.gpu)
            rows.append((loss.gpu, f"TP {loss.tp}" if loss.tp else "", loss.reason))
    return titled("Why the others lost:" if plan.options else "Why each lost:", listing(rows))
