"""A serving plan as text: the answer, how to start and check it, and why the others lost."""

from collections.abc import Iterator
from itertools import groupby
from typing import cast

from ...estimators.intervals import least_certain
from ...models.base.units import plural
from ...models.scenarios.serving import TARGET_NAMES
from ...planners.engines.refusals import engine_title
from ...planners.serving.results import GpuMix, MixMember, Plan, PlanOption
from ..formatting import (
    dollars,
    lines,
    listing,
    milliseconds,
    paragraph,
    report,
    table,
    titled,
)
from .serving import simulation_headline
from .terms import bottleneck, certainty_text, hourly_cost_clause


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
            _options_table(plan, plan.options, rank),
            paragraph(*_remarks(best)),
            *_commands(best),
            paragraph(*best.launch_notes),
            _context_cap(best),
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
    title, *summary = simulation_headline(plan.options[0])
    goal = "takes more" if plan.ranked_by == "rate" else "costs less"
    return [title, f"For {plan.traffic}, no option tried {goal}.", *summary]


def _mix_certainty(mix: GpuMix) -> str:
    return certainty_text(least_certain([member.certainty for member in mix.members]))


def _latencies(option: PlanOption | MixMember, rank: str) -> dict[str, str]:
    return {
        f"{rank} TTFT": milliseconds(option.ttft_ms[rank]),
        f"{rank} TPOT": milliseconds(option.tpot_ms[rank]),
    }


def _options_table(plan: Plan, options: list[PlanOption], rank: str) -> str:
    rows = []
    for option in options:
        row = {
            "GPUs": f"{option.gpus} x {option.gpu}",
            "TP": "/".join(str(pool.tp) for pool in reversed(option.pools)),
            "replicas": _replicas(option),
            "$/hour": dollars(option.usd_per_hour),
            "$/M out": dollars(option.usd_per_million_output_tokens),
            **_latencies(option, rank),
        }
        if plan.ranked_by == "rate":
            row["requests/s"] = f"{option.request_rate_per_s:,.4g}"
        else:
            row["headroom"] = f"{option.headroom:.2f}x" if option.headroom else "-"
        rows.append(row | {"limited by": _limits(option), "with": _extras(option)})
    is_disaggregated = any(option.prefill_replicas for option in options)
    return lines(table(rows), "P replicas prefill, D decode." if is_disaggregated else "")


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
    if best.cautious:
        yield "This plan is sized for the slow end (--no-cautious sizes for the middle)."
    if best.middle_replicas:
        needed = plural(best.middle_replicas, "replica")
        if best.middle_prefill_replicas:
            needed = f"{best.middle_prefill_replicas}P/{best.middle_replicas}D"
        elif best.spare:
            needed += ", spares included"
        yield f"At the middle, it would need {needed}."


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
