"""Simulations and estimates as text."""

from collections.abc import Callable, Iterator

from ...estimators.serving.confidence import Certainty
from ...estimators.serving.point import Estimate
from ...models.base.units import duration
from ...models.hardware.edits import RoofSensitivity
from ...models.scenarios.serving import missed_text
from ...sim.metrics.results import Latency, Simulation
from ..formatting import footer, lines, paragraph, plural, sections, table, warnings

LIMITS = {
    "compute": "compute",
    "memory": "memory bandwidth",
    "link": "the links between GPUs",
    "launch": "kernel launches",
    "host": "the host's CPU",
    "offload": "the link to the offload tier",
    "transfers": "the links that move caches",
    "kv_cache": "KV cache capacity",
    "max_num_seqs": "the cap on sequences",
}
_ROOFS = {
    "compute": "compute",
    "bandwidth": "memory bandwidth",
    "memory": "memory's size",
    "links": "links between GPUs",
    "host_link": "link to the host",
    "network": "network",
}
_FIGURES = {
    "e2e_s": "mean end to end",
    "ttft_ms": "TTFT",
    "tpot_ms": "TPOT",
    "output_tokens_per_s": "output",
    "step_s": "step time",
}
_NOTABLE_STALL, _IDLE_POOL = 0.25, 0.5  # shares of the time
_BASES = {
    "measured": "calibrated on this GPU",
    "transferred": "carried over from related GPUs",
    "datasheet": "from the datasheet alone",
}


def milliseconds(time_ms: float | None) -> str:
    return "-" if time_ms is None else duration(time_ms / 1e3)


def dollars(usd: float | None) -> str:
    return "-" if usd is None else f"{usd:,.2f}" if usd >= 0.1 else f"{usd:.2g}"


def certainty_text(certainty: Certainty) -> str:
    low, high = certainty.step_time_interval
    kind = "90% interval"
    if certainty.unchecked:
        kind = f"an assumed range: no measurement covers {' or '.join(certainty.unchecked)}"
    return (
        f"Steps take {low:.2f} to {high:.2f} times the middle estimate ({kind}), "
        f"{_BASES[certainty.basis]}, with the overheads of {certainty.overheads_from}."
    )


def sensitivity_text(roofs: list[RoofSensitivity] | None) -> str | None:
    if not roofs:
        return None
    header = [f"{roofs[0].factor:g} times the", *(_FIGURES[key] for key in roofs[0].changes)]
    rows = [
        (_ROOFS[r.name], *(f"{round(c, 3) + 0:+.1%}" for c in r.changes.values())) for r in roofs
    ]
    return lines(table(header, rows), f"It is most sensitive to the {_ROOFS[roofs[0].name]}.")


def _latency_row(label: str, latency: Latency, per_ms: float = 1) -> list[str]:
    return [label, *(milliseconds(value and value * per_ms) for value in latency.values())]


PHASES = {
    "front_end": "in the front end",
    "queue": "queued",
    "fetch": "fetching its prefix or adapter",
    "prefill": "in prefill",
    "handover": "passing to a decoder",
    "decode": "decoding",
    "behind_prompts": "decoding behind others' prompts",
    "preempted": "preempted",
}


def gpus_text(run: Simulation) -> str:
    first, *others = run.pools
    if not others or others[0].gpu == first.gpu:
        return f"{run.gpus} x {run.gpu}"
    apart = others[0].replicas * others[0].tp * others[0].pp
    return f"{run.gpus - apart} x {run.gpu} + {apart} x {others[0].gpu}"


def _design_facts(run: Simulation) -> Iterator[tuple[str, str]]:
    if run.met_share is not None:
        yield "Goodput", f"{run.goodput_per_s:,.4g}/s: {run.met_share:.1%} meet every target"
    if run.prefix_hit_rate:
        tiers = ", ".join(f"{tier} {share:.0%}" for tier, share in run.prefix_hit_tiers.items())
        yield "Prefixes", f"{run.prefix_hit_rate:.1%} of prompt tokens hit ({tiers})"
    if run.samples_cut:
        yield "Samples", f"{run.samples_cut:,} cut"
    for link in run.links[:1]:
        yield "Busiest link", f"{link.name}: {link.moved_gib:,.1f} GiB, {link.busy_share:.0%} used"


def _pools_table(run: Simulation) -> str:
    rows = [
        (
            p.role,
            f"{p.replicas} x {p.tp * p.pp} x {p.gpu}",
            f"{p.busy_share:.0%}",
            f"{p.peak_kv_share:.0%}",
            LIMITS[p.bound_by],
        )
        for p in reversed(run.pools)
    ]
    return table(["pool", "GPUs", "busy", "peak KV", "bound by"], rows, left=(0, 1, 4))


def _time_table(run: Simulation) -> str:
    whole_s = sum(run.request_time_s.values())
    rows = [
        (PHASES[name], duration(time_s), f"{time_s / whole_s:.1%}")
        for name, time_s in run.request_time_s.items()
        if time_s > 1e-5 * whole_s
    ]
    return table(["a request's time", "mean", "share"], rows)


def _phases_text(run: Simulation) -> str:
    """What keeping prefill and decode together, or apart, does to this traffic."""
    spent_s = run.request_time_s
    if not run.prefill_replicas:
        behind = spent_s["behind_prompts"] / (spent_s["behind_prompts"] + spent_s["decode"] or 1)
        return (behind > _NOTABLE_STALL and not run.pools[1:]) * (
            f"Answers spend {behind:.0%} of their time in steps with others' prompts. A prefill "
            "pool (--prefill-replicas) would spare them that."
        )
    prefill = run.pools[1]
    text = f"No answer waits behind a prompt, for a handover of {duration(spent_s['handover'])}."
    return text + (prefill.busy_share < _IDLE_POOL) * (
        f" But the prefill pool idles {1 - prefill.busy_share:.0%} of the time, and lends the "
        "decoders neither its memory nor its bandwidth."
    )


def simulation_text(run: Simulation) -> str:
    layout = (
        f"TP {run.tp}" + f", PP {run.pp}" * (run.pp > 1) + f", {plural(run.replicas, 'replica')}"
    )
    layout += f" that decode, {run.prefill_replicas:,} that prefill" * bool(run.prefill_replicas)
    settings = paragraph(", ".join(f"{key}={value}" for key, value in run.mechanisms.items()))
    down = f", {run.spare} of them down" * bool(run.spare)
    rows = [
        _latency_row("time to first token", run.ttft_ms),
        _latency_row("time per output token", run.tpot_ms),
        _latency_row("gap between tokens", run.itl_ms),
        _latency_row("end to end", run.e2e_s, 1e3),
    ]
    if run.intervals:
        rows += [
            _latency_row(
                f"{name.upper()}, {end} end",
                {rank: ends[side] for rank, ends in run.intervals[f"{name}_ms"].items()},
            )
            for side, end in enumerate(("low", "high"))
            for name in ("ttft", "tpot")
        ]
    shares = ", ".join(f"{name} {share:.0%}" for name, share in run.time_shares.items())
    cost = "no price is known; give one with --prices"
    if run.usd_per_hour:
        per_million = dollars(run.usd_per_million_output_tokens)
        cost = f"${dollars(run.usd_per_hour)}/h, ${per_million} per million output tokens"
    done = f"{run.completed:,} completed, {run.rejected:,} rejected"
    pool = f"{run.kv_pool_tokens:,} tokens, {run.peak_kv_share:.0%} used at the peak"
    swaps = f", {run.swaps:,} of them swapped" * bool(run.swaps)
    facts = [
        ("Requests", f"{done}, at {run.request_rate_per_s:,.4g}/s"),
        ("Output", f"{run.output_tokens_per_s:,.0f} tokens/s"),
        ("Power", f"{run.power_w:,.0f} W, {run.energy_j_per_output_token:.3g} J per output token"),
        ("Cost", cost),
        *_design_facts(run),
        ("KV pool", f"{pool}, {plural(run.preemptions, 'preemption')}{swaps}"),
        ("Bound by", f"{LIMITS[run.bound_by]} (step time: {shares})"),
    ]
    verdicts = ["Overloaded: the queue grew all through the run."] * run.overloaded
    if run.meets_targets is not None:
        missed = missed_text(run.missed_targets)
        verdicts.append("Meets the targets." if run.meets_targets else f"Misses {missed}.")
    end = (
        "These figures are for the slow end."
        if run.cautious
        else "These figures are for the middle."
    )
    return sections(
        f"{run.model} on {gpus_text(run)}: {layout}{down}\n{settings}".strip(),
        table(["", *run.ttft_ms], rows),
        table([], facts, left=(0, 1)),
        _pools_table(run) if run.pools[1:] else None,
        _time_table(run),
        paragraph(" ".join([*verdicts, _phases_text(run)]).strip()),
        sensitivity_text(run.sensitivity),
        paragraph(f"{certainty_text(run.certainty)} {end}"),
        warnings(run.warnings),
        footer(run.record),
    )


_ESTIMATED: dict[str, tuple[str, Callable[[float], str]]] = {
    "ttft_ms": ("time to first token", milliseconds),
    "tpot_ms": ("time per output token", milliseconds),
    "power_w": ("power, W", "{:,.0f}".format),
    "output_tokens_per_s": ("output, tokens/s", "{:,.0f}".format),
    "energy_j_per_output_token": ("energy, J/token", "{:.3g}".format),
}


def estimate_text(estimate: Estimate) -> str:
    figures = [
        (label, text(getattr(estimate, key)), " to ".join(map(text, estimate.intervals[key])))
        for key, (label, text) in _ESTIMATED.items()
    ]
    prefill, decode = (
        [o for o in estimate.operators if o.phase == p] for p in ("prefill", "decode")
    )
    rows = [
        (
            first.name,
            milliseconds(first.time_ms),
            first.bound_by,
            milliseconds(each.time_ms),
            each.bound_by,
        )
        for first, each in sorted(
            zip(prefill, decode, strict=True), key=lambda pair: -pair[1].time_ms
        )
    ]
    return sections(
        f"{estimate.model} on {estimate.gpus} x {estimate.gpu}, a batch of {estimate.batch:,}: "
        f"bound by {LIMITS[estimate.bound_by]}",
        table(["", "estimate", "90% interval"], figures),
        table(["operator", "prefill", "bound by", "decode step", "bound by"], rows, left=(0, 2, 4)),
        paragraph(certainty_text(estimate.certainty)),
        warnings(estimate.warnings),
        footer(estimate.record),
    )
