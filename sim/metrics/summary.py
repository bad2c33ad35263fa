"""A scenario, simulated and summed up."""

from collections import Counter

import numpy as np

from ...estimators.serving.confidence import ServingConfidence
from ...estimators.serving.startup import limit_warnings
from ...models.base.errors import DoesNotFitError, InputError
from ...models.base.progress import Progress, no_progress
from ...models.base.settings import groups
from ...models.base.units import GIB, gib
from ...models.checkpoints.catalogue import load_model
from ...models.files import StrPath
from ...models.hardware.devices import Device
from ...models.hardware.prices import Price, PriceList
from ...models.llm.architecture import Architecture
from ...models.records.calibration import load_calibration
from ...models.records.results import make_record
from ...models.scenarios.serving import Scenario
from ...models.serving.deployment import resolve
from ...models.traffic.workloads import RequestSource, Traffic, Workload
from ..core.links import Link
from ..serving.cluster import simulate
from ..serving.design import Design, make_design, step_slowdown
from ..serving.run import Run
from ..serving.steady import run_steady, with_warm_up_of
from .activity import ClusterActivity
from .details import Details
from .results import LATENCY_KEYS, Latency, LinkSummary, PoolSummary, Simulation, distribution

_LINKS_LISTED = 3
_SATURATED = 0.9  # a link that carries this share of what it could is the limit


def run_scenario(
    scenario: Scenario,
    workload: Workload | None = None,
    prices: StrPath | None = None,
    leap: bool = True,
    interval: bool = False,
    progress: Progress = no_progress,
    run: Run | None = None,
) -> Simulation:
    """With `interval`, it runs twice more, with step costs at each end of theirs. A recorded `run`
    of the scenario is not repeated, and a `workload` replaces the scenario's traffic."""
    calibration, deployment = load_calibration(scenario.calibration), scenario.deployment
    model, targets = load_model(scenario.model), scenario.targets
    source = RequestSource(scenario.traffic)
    requests = run.workload if run else workload or source.workload(scenario.traffic, scenario.seed)
    server = resolve(model, deployment, has_adapters=requests.traits.adapters is not None)
    slowdown = step_slowdown(server, calibration, scenario.cautious)
    design = make_design(deployment, server, calibration, slowdown)
    price, usd_per_hour = _cost(scenario, design, prices)
    started = design.costs.server
    length_warnings(design, requests)  # refuses at once if no request could be served

    def run_with(design: Design, traffic: Traffic, task: str) -> Run:
        def watch(so_far: Run, sent: int) -> bool:
            progress(task, sent / len(so_far.workload))
            return False

        if workload:
            return simulate(design, workload, leap, watch=watch)
        return run_steady(design, source, traffic, scenario.seed, leap, watch=watch).run

    run = run or run_with(design, scenario.traffic, "Simulating")
    requests = run.workload
    warnings = [*model.caveats, *requests.notes, *length_warnings(design, requests)]
    warnings += limit_warnings(server, started)
    usage, certainty = (
        ClusterActivity(design, run),
        ServingConfidence(server, calibration).certainty,
    )
    percentile, intervals = targets.percentile, None
    if interval:
        low, high = (
            latencies(
                run_with(
                    other, with_warm_up_of(scenario.traffic, run), f"Simulating the {end} end"
                ),
                percentile,
            )
            for end, slowdown in zip(("low", "high"), certainty.step_time_interval, strict=True)
            for other in [make_design(deployment, server, calibration, slowdown)]
        )
        intervals = {k: {rank: [low[k][rank], high[k][rank]] for rank in low[k]} for k in low}

    served = ~run.rejected[requests.measured]
    inputs, outputs, cached = (
        np.asarray(column)[requests.measured][served]
        for column in (requests.input_tokens, requests.output_tokens, run.metrics.cached_tokens)
    )
    tokens_per_s, power_w = usage.output_tokens / usage.duration_s, usage.power_w
    per_output = usd_per_hour and usd_per_hour / (tokens_per_s * 3600) * 1e6
    has_targets = bool(targets.limits_s())
    missed = run.missed(targets) if has_targets else []
    met_share = float(run.met(targets).mean()) if has_targets else None
    completed_per_s = tokens_per_s / float(outputs.mean())
    gaps_s, gap_counts = usage.decode.token_gaps()
    details, pools, links = Details(run, usage, targets), _pools(usage), _links(run)
    hit_rate, hits = float(cached.sum() / inputs.sum()), +run.metrics.hit_tokens
    return Simulation(
        model=model.name,
        gpu=server.device.id,
        gpus=server.gpus * deployment.spare
        + sum(kv_pool.replicas * kv_pool.costs.server.gpus for kv_pool in design.pools),
        tp=deployment.tp,
        pp=deployment.pp,
        replicas=deployment.replicas,
        prefill_replicas=deployment.mechanisms.phases.prefill_replicas,
        spare=deployment.spare,
        max_num_seqs=started.limits.max_num_seqs,
        max_batched_tokens=server.limits.max_batched_tokens,
        mechanisms=_mechanisms(scenario),
        requests=requests.measured_count,
        completed=int(np.count_nonzero(~np.isnan(run.latencies_s["e2e"]))),
        rejected=int(np.count_nonzero(~served)),
        **latencies(run, percentile),
        itl_ms=distribution(gaps_s * 1e3, percentile, gap_counts),
        request_time_s={
            name: max(float(times_s[requests.measured][served].mean()), 0)
            for name, times_s in details.phases_s.items()
        },
        request_rate_per_s=(not requests.concurrency and requests.rate_per_s) or completed_per_s,
        goodput_per_s=met_share and completed_per_s * met_share / float(served.mean()),
        met_share=met_share,
        output_tokens_per_s=tokens_per_s,
        power_w=power_w,
        energy_j_per_output_token=power_w / tokens_per_s,
        usd_per_hour=usd_per_hour,
        usd_per_million_tokens=per_output
        and per_output / (1 + float(inputs.sum() / outputs.sum())),
        usd_per_million_output_tokens=per_output,
        prefix_hit_rate=hit_rate,
        prefix_hit_tiers={tier: tokens / hits.total() for tier, tokens in hits.items()},
        kv_pool_tokens=design.kv_pool.tokens,
        peak_kv_share=max(kv_pool.peak_kv_share for kv_pool in pools),
        preemptions=run.metrics.preemptions,
        swaps=run.metrics.swaps,
        samples_cut=run.metrics.samples_cut,
        steps=sum(int(log["steps"].sum()) for log in run.logs),
        leaps=sum(map(len, run.logs)),
        pools=pools,
        links=links,
        time_shares=usage.time_shares,
        bound_by=_bound_by(usage, pools, links),
        overloaded=run.overloaded,
        meets_targets=not missed if has_targets else None,
        missed_targets=missed,
        cautious=scenario.cautious,
        certainty=certainty,
        intervals=intervals,
        sensitivity=None,
        warnings=warnings + _idle_warnings(scenario, model, requests),
        record=make_record(calibration, server.engine, price, scenario.seed),
        _details=details,
    )


def _cost(
    scenario: Scenario, design: Design, prices: StrPath | None
) -> tuple[Price | None, float | None]:
    """The decoding GPU's price, and the whole's for an hour."""
    counts = (scenario.deployment.replicas, scenario.deployment.mechanisms.phases.prefill_replicas)
    pools: dict[Device, list[tuple[int, int]]] = {}
    for kv_pool, replicas in zip(design.pools, counts, strict=False):
        pools.setdefault(kv_pool.costs.server.device, []).append(
            (kv_pool.costs.server.gpus, replicas)
        )
    listed, (first, *others) = PriceList(prices, tuple(device.id for device in pools)), pools
    found = [listed.of(first, scenario.price), *map(listed.of, others)]
    each = [p.total_usd_per_hour(*own) for p, own in zip(found, pools.values(), strict=True) if p]
    return found[0], round(sum(each), 6) if all(found) else None


def _mechanisms(scenario: Scenario) -> dict[str, object]:
    given = {k: v for _, group in groups(scenario) for k, v in group.given().items()}
    if scenario.deployment.router != "least_loaded":
        given["router"] = scenario.deployment.router
    given |= {f"tiers.{tier}.{key}": value for tier, key, value in given.pop("tiers", ())}
    return {key: "own" if callable(value) else value for key, value in given.items()}


def _pools(usage: ClusterActivity) -> list[PoolSummary]:
    roles, pools = ("decode", "prefill") if usage.pools[1:] else ("both",), []
    for role, kv_pool in zip(roles, usage.pools, strict=True):
        server = kv_pool.design.costs.server
        layout = (server.parallel.tp, server.parallel.pp, server.parallel.ep, server.parallel.dp)
        use = (kv_pool.busy_share, float(kv_pool.kv_shares.max(initial=0)), kv_pool.bound_by)
        pools.append(PoolSummary(role, server.device.id, kv_pool.design.replicas, *layout, *use))
    return pools


def _bound_by(usage: ClusterActivity, pools: list[PoolSummary], links: list[LinkSummary]) -> str:
    shares = usage.time_shares
    longest = max(shares, key=shares.__getitem__)
    if longest != "offload" and links and links[0].busy_share > _SATURATED:
        return "transfers"
    return next((kv_pool.bound_by for kv_pool in pools if kv_pool.bound_by not in shares), longest)


def _links(run: Run) -> list[LinkSummary]:
    moved = Counter[Link]()
    for transfer in run.transfers:
        for link in transfer.links:
            moved[link] += round(transfer.size_bytes)
    links = [
        LinkSummary(link.name, n / link.bytes_per_s / run.now_s, n / GIB, link.bytes_per_s / 1e9)
        for link, n in moved.items()
    ]
    return sorted(links, key=lambda link: -link.busy_share)[:_LINKS_LISTED]


def latencies(run: Run, percentile: float) -> dict[str, Latency]:
    return {
        key: distribution(run.latencies_s[n] * per_s, percentile)
        for n, (key, per_s) in LATENCY_KEYS.items()
    }


def _idle_warnings(scenario: Scenario, model: Architecture, workload: Workload) -> list[str]:
    """Of options that this model or this traffic gives nothing to do."""
    mechanisms, traits = scenario.deployment.mechanisms, workload.traits
    cache, found = mechanisms.cache, []
    wants_prefixes = cache.prefix_caching or cache.kv_offload_gib or cache.eviction != "lru"
    if not traits.blocks and (wants_prefixes or scenario.deployment.router == "prefix_aware"):
        found.append(
            "This traffic shares no prefixes, so no cache can hit. Add --shared-prefix-tokens or "
            "--turns, or use a trace with hash_ids."
        )
    if traits.adapters is None and mechanisms.variants.given():
        found.append("This traffic uses no adapters. Add --adapters N.")
    skew, away = mechanisms.parallelism.expert_skew, mechanisms.placement.experts_offload_share
    if (skew or away) and not model.experts:
        found.append(f"{model.name} has no experts to skew or to offload.")
    return found


def describe_too_long(workload: Workload, limit_tokens: int) -> tuple[int, str]:
    """How many measured requests exceed a limit, and the start of a message about them."""
    lengths = workload.total_tokens[workload.measured]
    count = int(np.count_nonzero(lengths > limit_tokens))
    return (
        count,
        f"{count:,} of {len(lengths):,} requests, of up to {lengths.max():,} tokens, exceed",
    )


def context_message(workload: Workload, model: str, context: int, most: int | None = None) -> str:
    """Says which requests are too long. `most` is the longest context that could be asked for."""
    longest = workload.total_tokens[workload.measured].max()
    advice = "Use a model with a longer context"
    if most is None or longest <= most:
        advice += f", or raise it with --context {longest}"
    return (
        f"{describe_too_long(workload, context)[1]} the context of {context:,} tokens for {model}, and are "
        f"rejected. {advice}."
    )


def length_warnings(design: Design, workload: Workload) -> list[str]:
    server, rejected = design.costs.server, design.rejects(workload)[workload.measured]
    lengths, faults = workload.total_tokens[workload.measured], list[InputError]()
    if (lengths > server.context).any():
        faults.append(
            InputError(context_message(workload, server.architecture.name, server.context))
        )
    if (large := lengths[rejected & (lengths <= server.context)]).size:
        adapter = f"An adapter takes {gib(server.adapter_bytes)} of it. "
        is_reserved = server.mechanisms.cache.kv_allocation == "reserved"
        faults.append(
            DoesNotFitError(
                f"{large.size:,} of {len(lengths):,} requests, of up to {large.max():,} tokens, "
                f"exceed what the KV pool of {server} holds ({design.rank_pool.tokens:,} tokens"
                f"{', less in the prefill pool' * bool(design.prefill)}), and are rejected. "
                f"{adapter * (server.adapter_bytes > design.rank_pool.size_bytes / 10)}"
                f"{'Lower --context, which each reserves. ' * is_reserved}"
                "Raise --tp, choose a larger GPU, or use --kv-dtype fp8."
            )
        )
    if rejected.all():
        raise faults[-1]
    return list(map(str, faults))
