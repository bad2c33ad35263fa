"""Runs a design in the compiled event loop, if that has every mechanism that the design uses.

The lists below name what it has. So a mechanism that is added later runs in Python, until it has
been written in C too, and listed here. An option that only changes what a step costs, or how large
the KV cache is, needs no C and can be listed at once.
"""

from dataclasses import fields
from functools import cache
from typing import Any

import numpy as np

from ...estimators.serving.step import PS_PER_S, StepCosts
from ...models.base.units import GIB
from ...models.hardware.edits import Hardware
from ...models.serving.deployment import DisaggConfig, Mechanisms
from ...models.serving.mechanisms import DRAFT_OPTIONS
from ...models.traffic.sharing import Ints, RequestTraits
from ...models.traffic.workloads import Workload
from ..compiled import load_loop
from ..core.links import Link, TransferLog
from ..core.records import RequestMetrics, StepLog, unpack_log
from ..core.sequence import sequence_lengths
from ..engine.context import EngineId, tier_links
from ..engine.eviction import BlockStore
from ..engine.kv_cache import KVCacheManager
from ..engine.prefix_cache import (
    TOKENS_PER_STATE,
    has_divisible_blocks,
    has_prefix_cache,
)
from .clients import Clients, Watch
from .design import Design
from .disaggregation import HANDOVER_LATENCY_S, Port, handover_ports, routed_pools
from .replica_pool import engine_ids, routers_cache_tokens
from .routers import MAX_IMBALANCE, SLACK_REQUESTS, Router, follows_prefixes
from .run import Run

_OPTIONS = {
    *("kv_allocation", "block_tokens", "prefix_caching", "kv_offload_gib"),
    *("attention_dp", "dcp", "expert_skew", "draft_tokens", *DRAFT_OPTIONS, "images", "image_size"),
    *("prefetch_depth", "compute_in_tier"),  # an engine sets these even if nothing is offloaded
    *Hardware().option_values(),
    *DisaggConfig().option_values().keys() - {"prefill_sm_share"},
}
_ROUTERS = ("least_loaded", "round_robin", "prefix_aware")
_TRAITS = ("blocks", "block_tokens", "output_blocks", "turns", "conversations")
_PARTS_OF_A_DESIGN = ("costs", "kv_pool", "replicas", "router", "prefill")

Settings = dict[str, Any]  # the fields of a struct in `compiled/types.h`


def can_run_compiled(design: Design, workload: Workload) -> bool:
    """Whether the compiled loop covers this run, and is installed."""
    return (
        design.router in _ROUTERS
        and _sets_only(workload.traits, _TRAITS)
        and all(
            _sets_only(pool, _PARTS_OF_A_DESIGN)
            and type(pool.costs) is StepCosts
            and not (pool.costs.streaming or pool.config.has_adapters)
            and not pool.config.tier().pooled
            and _has_listed_options(pool.config.mechanisms)
            for pool in design.pools
        )
        and load_loop() is not None
    )


def _sets_only(description: Design | RequestTraits, names: tuple[str, ...]) -> bool:
    others = (each for each in fields(description) if each.name not in names)
    return all(getattr(description, each.name) is each.default for each in others)


def _has_listed_options(mechanisms: Mechanisms) -> bool:
    return mechanisms.given().keys() <= _OPTIONS


def run_compiled(
    design: Design, workload: Workload, leap: bool, record: bool, watch: Watch | None
) -> Run:
    """As `cluster.simulate`. Other threads can run meanwhile."""
    loop = load_loop()
    assert loop
    metrics = RequestMetrics(len(workload))
    clients = Clients(design, workload, metrics)
    transfers = TransferLog()

    def so_far(now_ps: float, logs: list[StepLog], engines: list[EngineId]) -> Run:
        names = list(map(str, engines))
        now_s = now_ps / PS_PER_S
        return Run(design, workload, metrics, clients.rejected, logs, names, transfers, now_s)

    def stops(now_ps: float, sent: int) -> bool:
        return bool(watch and watch(so_far(now_ps, [], []), sent))

    pools = routed_pools(design) if design.prefill else [design]
    ports = handover_ports(design) if design.prefill else [Port("unused", 0)]
    end_ps, metrics.preemptions, hit_tokens, stalls, moves, logs = loop.run(
        _requests(design, workload, clients, clients.watch_counts() if watch else []),
        vars(metrics),
        leap,
        record,
        stops,
        *(_pool(pool, port, workload.traits) for pool, port in zip(pools, ports, strict=True)),
    )
    metrics.hit_tokens.update(
        dict(zip(("gpu", design.config.tier().name), hit_tokens, strict=True))
    )
    requests, gaps_ps = np.frombuffer(stalls, np.int64).reshape(-1, 2).T.tolist()
    metrics.stalls_ps = list(zip(requests, gaps_ps, strict=True))
    names = ("decode", "prefill") if design.prefill else ("replica",)
    engines = [
        each for name, pool in zip(names, pools, strict=True) for each in engine_ids(name, pool)
    ]
    if moves:
        _log_transfers(transfers, moves, engines, design)
    return so_far(end_ps, list(map(unpack_log, logs[: len(pools)])), engines)


def _log_transfers(
    log: TransferLog, packed: bytes, engines: list[EngineId], design: Design
) -> None:
    """Records the loop's transfers by their links. Each row has the numbers of its source and its
    target, of which one may be that of no engine, and then stands for the offload tier."""
    link = cache(Link)
    ports = handover_ports(design) if design.prefill else []
    entrance = design.pools[-1].config
    tier_number = len(engines)

    def kind(source: int, target: int) -> int:
        if tier_number in (source, target):
            reading, writing = tier_links(engines[min(source, target)], entrance, entrance.tier())
            links = reading if source == tier_number else writing
            return log.kind("prefix", tuple(link(*each) for each in links))
        ends = zip((source, target), reversed(ports), strict=True)
        own = (link(f"{engines[end]} {port.name}", port.bytes_per_s) for end, port in ends)
        return log.kind("cache", tuple(own))

    rows = np.frombuffer(packed).reshape(-1, 5)
    pairs = (rows[:, 0] * (tier_number + 1) + rows[:, 1]).astype(np.int64)
    distinct, firsts, places = np.unique(pairs, return_index=True, return_inverse=True)
    kinds = np.empty(len(distinct))
    for place in np.argsort(firsts).tolist():  # in the order of their first use
        kinds[place] = kind(*divmod(int(distinct[place]), tier_number + 1))
    log.extend(np.column_stack([kinds[places], rows[:, 2:]]))


def _ints(values: Any) -> Ints:
    return np.ascontiguousarray(values, np.int64)


def _requests(
    design: Design, workload: Workload, clients: Clients, watch_counts: list[int]
) -> Settings:
    traits = workload.traits
    blocks, block_starts, block_tokens = traits.flat_blocks
    prompt_lengths, final_lengths = sequence_lengths(workload, design.config.mechanisms.generation)
    return {
        "arrival_s": np.ascontiguousarray(workload.arrival_s, float),
        "delay_s": clients.delay_s,
        "input_tokens": _ints(workload.input_tokens),
        "prompt_lengths": prompt_lengths,
        "final_lengths": final_lengths,
        "rejected": clients.rejected,
        "concurrency": workload.concurrency or 0,
        "counts_streams": clients.counts_streams,
        "conversations": 0 if traits.turns is None else traits.conversations,
        "block_starts": block_starts,
        "blocks": blocks,
        "block_tokens": block_tokens,
        "output_blocks": _ints(() if traits.output_blocks is None else traits.output_blocks),
        "watch_counts": _ints(watch_counts),
    }


def _pool(design: Design, port: Port, traits: RequestTraits) -> Settings:
    config = design.config
    engine = config.engine
    stages = config.virtual_engines
    return {
        "replicas": design.replicas,
        "stages": stages,
        "costs": design.costs.lookups._asdict(),
        "kv_cache": _kv_cache(design),
        "prefixes": _prefixes(design, traits),
        "tier": _tier(design),
        "scheduler": {
            "max_batched_tokens": config.limits.max_batched_tokens,
            "prefill_first": engine.prefill_first,
            "is_chunked": engine.chunked,
            "lookahead_steps": engine.lookahead_steps,
            "projects_peak": engine.projects_peak,
            "context": config.context,
            "tokens_per_step": config.mechanisms.generation.tokens_per_step,
        },
        "router": _router(design.router, traits, design.replicas, routers_cache_tokens(design)),
        "engine_router": _router("prefix_aware", traits, stages, design.engine_pool.tokens),
        "port": {
            "gpus": config.parallel.attention_tp * config.parallel.pp,
            "extra_state_bytes": int(config.state.fixed_bytes) if engine.state_ratio else 0,
            "bytes_per_s": port.bytes_per_s,
            "latency_s": HANDOVER_LATENCY_S,
        },
    }


def _kv_cache(design: Design) -> Settings:
    empty = KVCacheManager(design.engine_pool, design.config, BlockStore())
    return vars(empty) | {
        "size_bytes": empty.free_bytes,
        "slots": empty.free_slots,
        "page_tokens": empty.pool.block_tokens,
        "knots": _ints(empty.knots),
        "window_knots": _ints([knot for knot, _ in empty.windows]),
        "window_block_bytes": _ints([size_bytes for _, size_bytes in empty.windows]),
    }


def _prefixes(design: Design, traits: RequestTraits) -> Settings:
    config = design.config
    is_on = has_prefix_cache(config)
    return {
        "is_on": is_on,
        "is_divisible": has_divisible_blocks(config),
        "page_tokens": config.engine.block_tokens,
        "token_bytes": int(config.state.token_bytes),
        "shared_token_bytes": int(config.state.full_bytes_per_token),
        "state_bytes": int(config.state.fixed_bytes),
        "tokens_per_state": TOKENS_PER_STATE,
        "state_ratio": config.engine.state_ratio or 0,
        "block_tokens": traits.in_whole_pages(config.engine.block_tokens) if is_on else _ints(()),
    }


def _tier(design: Design) -> Settings:
    config = design.config
    tier = config.tier()
    reading, _ = tier_links(EngineId("any", 0, 0), config, tier)
    return {
        "has_cache": has_prefix_cache(config) and tier.cache_gib > 0,
        "capacity_bytes": int(tier.cache_gib * GIB),
        "links_bytes_per_s": np.array([bytes_per_s for _, bytes_per_s in reading], float),
        "latency_s": tier.latency_us * 1e-6,
    }


def _router(
    router: str | Router, traits: RequestTraits, choices: int, cache_tokens: float
) -> Settings:
    return {
        "is_round_robin": router == "round_robin",
        "is_prefix_aware": follows_prefixes(router, traits, choices),
        "cache_tokens": int(cache_tokens),
        "max_imbalance": MAX_IMBALANCE,
        "slack_requests": SLACK_REQUESTS,
    }
