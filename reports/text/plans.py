"""A plan as text: the answer, how to run and check it, and why the others lost."""

from itertools import groupby
from typing import cast

from ...estimators.serving.confidence import least_certain
from ...models.scenarios.serving import TARGET_NAMES
from ...planners.serving.results import GpuMix, MixMember, Plan, PlanOption
from ..formatting import footer, indented, lines, paragraph, plural, sections, table, warnings
from .launch import launch_sections
from .serving import LIMITS, certainty_text, dollars, milliseconds


def plan_text(plan: Plan) -> str:
    rank = f"p{plan.percentile:g}"
    targets = ", ".join(
        f"{TARGET_NAMES[name]} {milliseconds(ms)}" for name, ms in plan.targets_ms.items()
    )
    parts = [f"{plan.model}: {plan.traffic}\nTargets at {rank}: {targets}"]
    if plan.options:
        parts += [_options_table(plan, plan.options, rank), *_advice(plan.options[0], rank)]
    else:
        parts.append(paragraph("With one type of GPU: " * bool(plan.mix) + (plan.message or "")))
    if plan.mix:
        parts += _mix(plan.mix, rank)
    if plan.frontier:
        title = "The best option as the targets go from a quarter of these to four times them:"
        parts.append(lines(title, _options_table(plan, plan.frontier, rank)))
    return sections(*parts, _losses(plan), warnings(plan.warnings), footer(plan.record))


def _mix(mix: GpuMix, rank: str) -> list[str]:
    if mix.saving == 0:
        return ["No mix of GPU types is cheaper than the first option."]
    header = ["GPUs", "TP", "$/hour", "requests", f"{rank} TTFT", f"{rank} TPOT", "bound by"]
    rows = [
        (
            *(f"{m.gpus} x {m.gpu}", m.tp, dollars(m.usd_per_hour), f"{m.request_share:.0%}"),
            *(milliseconds(m.ttft_ms[rank]), milliseconds(m.tpot_ms[rank]), LIMITS[m.bound_by]),
        )
        for m in mix.members
    ]
    certainty = least_certain([m.certainty for m in mix.members])
    saving = f", {mix.saving:.0%} less than the first option" if mix.saving else ""
    return [
        lines(
            f"The cheapest mix costs ${dollars(mix.usd_per_hour)} an hour{saving}:",
            table(header, rows, left=(0, 6)),
        ),
        paragraph(f"For its least sure GPU: {certainty_text(certainty)}"),
        *(
            lines(
                paragraph(f"The {m.gpu} replicas take {_taken(m)}. Start each with:"),
                indented(m.command),
                *_context_cap(m),
            )
            for m in mix.members
        ),
        paragraph(" ".join(dict.fromkeys(note for m in mix.members for note in m.launch_notes))),
    ]


def _taken(member: MixMember) -> str:
    """Neighbouring lengths with one share are joined."""
    spans, start = [], 1.0
    for share, own in groupby(member.takes, key=lambda pair: pair[1]):
        end = list(own)[-1][0]
        is_last = end == member.takes[-1][0]
        lengths = f"{start:,.0f} " + ("tokens or more" if is_last else f"to {end:,.0f} tokens")
        spans += [f"{'all' if share == 1 else f'{share:.0%} of'} prompts of {lengths}"] * (
            share > 0
        )
        start = end + 1
    return ", and ".join(spans)


def _options_table(plan: Plan, options: list[PlanOption], rank: str) -> str:
    by_rate = plan.ranked_by == "rate"
    header = ["GPUs", "TP", "replicas", "$/hour", "$/M out", f"{rank} TTFT", f"{rank} TPOT"]
    header += ["requests/s" if by_rate else "headroom", "binds"]
    rows = [
        [
            f"{option.gpus} x {option.gpu}",
            "/".join(str(pool.tp) for pool in reversed(option.pools)),
            _replicas(option),
            dollars(option.usd_per_hour),
            dollars(option.usd_per_million_output_tokens),
            milliseconds(option.ttft_ms[rank]),
            milliseconds(option.tpot_ms[rank]),
            f"{option.request_rate_per_s:,.4g}"
            if by_rate
            else f"{option.headroom:.2f}x"
            if option.headroom
            else "-",
            _binding(option),
        ]
        for option in options
    ]
    if any(extras := list(map(_extras, options))):
        header.append("with")
        rows = [[*row, extra] for row, extra in zip(rows, extras, strict=True)]
    is_apart = any(option.prefill_replicas for option in options)
    return lines(table(header, rows, left=(0, 8, 9)), "P replicas prefill, D decode." * is_apart)


def _replicas(option: PlanOption) -> str:
    if option.prefill_replicas:
        return f"{option.prefill_replicas}P/{option.replicas}D"
    return f"{option.replicas - option.spare}" + f" + {option.spare}" * bool(option.spare)


def _extras(option: PlanOption) -> str:
    has = {
        "fp8 weights": "--quantization" in option.command,
        "fp8 cache": option.kv_dtype == "fp8",
        "host cache": option.mechanisms.get("kv_offload_gib"),
        "offload": option.mechanisms.get("weights_offload_gib"),
    }
    return ", ".join(name for name, is_used in has.items() if is_used)


def _binding(option: PlanOption) -> str:
    first = "+".join(name.upper() if name != "throughput" else "rate" for name in option.limited_by)
    return ", ".join(
        filter(None, [first, {"memory": "bandwidth"}.get(option.bound_by, option.bound_by)])
    )


def _advice(best: PlanOption, rank: str) -> list[str]:
    notes = [
        f"The first option is bound by {LIMITS[best.bound_by]}, and draws {best.power_w:,.0f} W."
    ]
    if best.rented_gpus > best.gpus:
        notes.append(f"Its price is that of whole nodes, which have {best.rented_gpus} GPUs.")
    offloaded_gib, cache_gib = (
        cast(float, best.mechanisms.get(key, 0))
        for key in ("weights_offload_gib", "kv_offload_gib")
    )
    if host_gib := offloaded_gib * best.tp + cache_gib:
        notes.append(f"Each replica needs {host_gib:,.0f} GiB of host memory.")
    if best.prefix_hit_rate:
        notes.append(f"{best.prefix_hit_rate:.0%} of its prompt tokens come from a cache.")
    if best.prefill_replicas and best.links:
        link = best.links[0]
        each_gb_s = link.peak_gb_s / (best.pools[0] if "decode" in link.name else best.pools[1]).tp
        notes.append(f"It takes caches to move between the pools at {each_gb_s:,.0f} GB/s a GPU.")
    if best.overloaded:
        notes.append("Its queue is still growing as the trace ends.")
    if best.spare:
        notes.append(f"Its figures are with {plural(best.spare, 'replica')} down.")
    notes.append(certainty_text(best.certainty))
    if best.cautious:
        notes.append("This plan is sized for the slow end (--no-cautious sizes for the middle).")
    if best.middle_replicas:
        needed = plural(best.middle_replicas, "replica") + ", spares included" * bool(best.spare)
        if best.middle_prefill_replicas:
            needed = f"{best.middle_prefill_replicas}P/{best.middle_replicas}D"
        notes.append(f"At the middle, it would need {needed}.")
    return [
        paragraph(" ".join(notes)),
        *launch_sections(best),
        *_context_cap(best),
        lines(paragraph(_check_text(best, rank)), indented(best.bench_command)),
    ]


def _context_cap(best: PlanOption | MixMember) -> list[str]:
    if best.context >= (best.model_context or 0):
        return []
    return [
        paragraph(
            f"This deployment refuses any request of over {best.context:,} tokens, prompt and "
            f"answer together, where the model allows {best.model_context:,}. To keep a longer "
            "context, plan with --context."
        )
    ]


def _check_text(best: PlanOption, rank: str) -> str:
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


def _losses(plan: Plan) -> str:
    """Each GPU type's nearest miss. For a type that won, only if there are few types."""
    types = {entry.gpu for entry in plan.rejected} | {option.gpu for option in plan.options}
    shown, rows = {option.gpu for option in plan.options}, []
    for loss in plan.rejected:
        if loss.gpu not in shown or len(types) <= 2:
            shown.add(loss.gpu)
            rows.append((loss.gpu, f"TP {loss.tp}" if loss.tp else "", loss.reason))
    title = "Why the others lost:" if plan.options else "Why each lost:"
    return lines(title, indented(table([], rows, left=(0, 1, 2)))) if rows else ""
