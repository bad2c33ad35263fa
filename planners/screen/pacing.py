"""Suggests batch limits that pace a replica, so that even its fullest steps meet a TPOT target.

Lower limits trade a longer wait for the first token against even gaps after it. A lower token
budget also leaves more memory for the KV cache.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...estimators.memory.kv_pool import kv_pool
from ...models.base.ops import Floats
from ...models.serving.deployment import Deployment
from ...models.traffic.sharing import Ints
from ..space.replicas import SMALLEST_MEASURED_BUDGET, PricedReplica
from .demand import Demand
from .steps import StepArrays

_TOKEN_BUDGETS = (8192, 6144, 4096, 3072, 2048, 1536, 1024, 768, 512, 384, 256)
_SEQUENCE_LIMITS = np.array(
    [1, 2, 3, *(size << power for power in range(10) for size in (4, 5, 6, 7))]
)
_NOTABLE_ROOM = 0.03  # A budget is lowered for memory alone if the KV cache grows by this share.
_DECODE_SHARE = 0.9  # Where prompts run too, a full batch's decodes take this share of the target.
_DECODE_POOL_SHARE = 0.97  # Contexts vary, so a pool that only decodes needs a little room too.


class Limits(NamedTuple):
    """Batch limits, as columns with a row for each way to run a replica."""

    replica: Ints  # This is the replica's row in the `StepArrays`.
    sequences: Ints  # of each attention rank
    tokens: Ints
    batch: Floats  # So many mean requests can decode at once in one engine, over all its ranks.
    graph_tokens: Floats  # The plan widens the decode graphs to this size.


def batch_limits(
    replicas: Sequence[PricedReplica], steps: StepArrays, demand: Demand, fixed: Deployment
) -> Limits:
    """Lists each replica's own limits and the paced ones. Those that `fixed` gives are kept."""
    config = steps.config
    request = demand.request.in_pool(config)
    rank_batches = np.array([_rank_batch(replica, demand) for replica in replicas])
    paced = np.zeros(len(replicas), dtype=np.int64)
    if request.decode_tokens and fixed.max_num_seqs is None:
        paced = _paced_sequences(steps, demand, rank_batches)
    engine = config.engine
    # Where prompts run first, decodes wait for a whole prompt, however it is chunked.
    shares_steps = engine.chunked and not engine.prefill_first
    paces_tokens = shares_steps and demand.targets.tpot
    can_vary = engine.chunked and request.decode_tokens and not config.role
    budgets = _TOKEN_BUDGETS if can_vary and fixed.max_batched_tokens is None else ()
    query_len = config.decode_query_len
    rows = []
    for row, replica in enumerate(replicas):
        sequences, tokens = own = replica.config.limits
        chosen = int(paced[row]) or sequences
        fewest = (fixed.max_num_seqs or 1) * query_len
        lower = [budget for budget in budgets if fewest <= budget < tokens]
        # The KV cache grows in line with the tokens that a step does not have.
        gain = 0.0
        if lower and rank_batches[row] < sequences and tokens > SMALLEST_MEASURED_BUDGET:
            gain = _freed_share(replica) / (tokens - SMALLEST_MEASURED_BUDGET)
        if not paces_tokens:
            frees = (b for b in lower if gain * (tokens - b) > _NOTABLE_ROOM)
            lower = [budget for budget in frees if budget >= SMALLEST_MEASURED_BUDGET]
        paced_limits = ((min(chosen, budget // query_len), budget) for budget in lower)
        for limit, budget in dict.fromkeys([own, (chosen, tokens), *paced_limits]):
            room = rank_batches[row] * (1 + gain * (tokens - budget))
            batch = min(limit, room) * steps.ranks[row]
            rows.append((row, limit, budget, batch, limit * query_len * (limit != sequences)))
    return Limits(*(np.array(column)[:, None] for column in zip(*rows, strict=True)))


def _freed_share(replica: PricedReplica) -> float:
    """Returns the share by which the KV cache grows under the smallest measured token budget."""
    config = replica.config
    smaller = replace(
        config, limits=config.limits._replace(max_batched_tokens=SMALLEST_MEASURED_BUDGET)
    )
    size_bytes = kv_pool(smaller, replica.settings.calibration).size_bytes
    return max(size_bytes / replica.kv_pool.size_bytes - 1, 0)


def _rank_batch(replica: PricedReplica, demand: Demand) -> float:
    """Returns how many mean requests one rank's limit and KV cache let decode at once."""
    config = replica.config
    request = demand.request.in_pool(config)
    tokens = max(1, round(request.decode_context - request.shared_tokens))
    room_bytes = replica.kv_pool.size_bytes / config.virtual_engines
    room = room_bytes / max(replica.kv_pool.state.size_bytes(tokens), 1)  # An encoder keeps none.
    return max(1, min(config.limits.max_num_seqs, room))


def _paced_sequences(steps: StepArrays, demand: Demand, rank_batches: Floats) -> Ints:
    """Returns the largest limit whose decodes meet the target, or 0 to leave the engine's own.

    A limit is also given where the batch could outgrow the default CUDA graphs, to widen them.
    """
    config = steps.config
    rows = np.arange(len(rank_batches))[:, None]
    batches = np.minimum(_SEQUENCE_LIMITS, rank_batches[:, None])
    tokens = batches * config.decode_query_len
    context = demand.request.decode_context
    step_s = steps.step_s(rows, batches * steps.ranks[rows], context, graph_tokens=tokens)
    limit_s = (demand.targets.tpot or np.inf) * config.mechanisms.generation.tokens_per_step
    share = _DECODE_POOL_SHARE if config.role else _DECODE_SHARE
    is_needed = np.r_[0, _SEQUENCE_LIMITS[:-1]] < rank_batches[:, None]
    largest = (_SEQUENCE_LIMITS * (is_needed & (step_s <= share * limit_s))).max(axis=1)
    lacks_graph = (steps.decode_graph_tokens > 0) & (tokens[:, -1] > steps.decode_graph_tokens)
    return np.asarray(largest * ((step_s[:, -1] > limit_s) | lacks_graph))
