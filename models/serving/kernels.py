"""The kernels with which an engine runs a block's operators, attention's above all."""

from dataclasses import replace
from functools import partial

import numpy as np

from ..base.dtypes import DTYPES, value_bytes
from ..base.ops import AttentionOp, Collective, Elementwise, Moe, Op, SequenceOp
from ..base.sequence_ops import IndexerOp, IndexerTopK, Scan, SparseAttention
from ..llm.architecture import CountedOps
from ..llm.attention import LatentAttention
from ..llm.blocks import AttentionShape, Block
from ..llm.image_tower import bidirectional
from .cuda_graphs import captured_graphs
from .engine_config import EngineConfig
from .retention import View

# Served batches are more alike than the mix on which a router was balanced, so they share experts.
_SERVING_SKEW = 2.0
# A scan's time depends on how many prompts share the GPU. A step is taken to have this many tokens.
_USUAL_STEP_TOKENS = 8192
# A sampler that sorts for top-p moves this many times the bytes of one that searches for a cut-off.
_SORTING_SAMPLER_PASSES = 3


def absorbed_tokens(config: EngineConfig) -> int:
    """The longest chunk of a prompt that attends to latents themselves, and expands none."""
    engine = config.engine
    if not latent_blocks(config):
        return 0
    if engine.absorbs_in_graphs and captured_graphs(config).prefill.max_tokens:
        return engine.graph_tokens
    return engine.absorbed_tokens[DTYPES[config.precision.kv].bits < 16]


def attention_kernels(
    config: EngineConfig, sequences: AttentionShape, views: list[View]
) -> CountedOps:
    """Each attention kernel is listed once for each view, over the tokens that the view sees."""
    queries = config.decode_query_len if sequences.decode else 1
    ops: CountedOps = []
    for block, count in config.architecture.blocks:
        for listed in _sequence_operators(config, block, sequences):
            op = as_run(config, listed)
            if isinstance(op, AttentionOp | IndexerOp):
                ops += [(each, count) for each in _dcp_exchanges(config, block, op, queries)]
                for view in views:
                    seen = _on_dcp_rank(_in_view(op, view), config.parallel.dcp)
                    run = *_expansions(config, block, seen), _with_queries(config, seen, queries)
                    ops += [(each, count * view.weight) for each in run]
            else:
                ops.append((_with_queries(config, op, queries), count))
    return ops


def _sequence_operators(config: EngineConfig, block: Block, sequences: AttentionShape) -> list[Op]:
    """A prompt that has no more tokens than an indexer would select gets dense attention."""
    types = config.parallel, config.precision
    if sequences.decode or not isinstance(block, LatentAttention):
        return block.sequence_operators(sequences, *types)
    is_absorbed = bool(np.max(sequences.new) <= absorbed_tokens(config))
    if is_absorbed or not block.selected:
        return replace(block, absorbed=is_absorbed).sequence_operators(sequences, *types)
    short = sequences.batch * np.less_equal(sequences.prefix + sequences.new, block.selected)
    dense = replace(block, selected=None).sequence_operators(
        sequences._replace(batch=short), *types
    )
    return dense + block.sequence_operators(
        sequences._replace(batch=sequences.batch - short), *types
    )


def latent_blocks(config: EngineConfig) -> list[LatentAttention]:
    """The model's distinct blocks of latent attention."""
    return [block for block, _ in config.architecture.blocks if isinstance(block, LatentAttention)]


def _expansions(config: EngineConfig, block: Block, op: Op) -> list[Op]:
    """Each chunk of a prompt expands the cached latents anew, if its kernel needs them expanded."""
    if not (isinstance(block, LatentAttention) and isinstance(op, AttentionOp) and op.expanded):
        return []
    cached = op.batch * np.minimum(op.prefix, op.window)
    if not np.any(cached):
        return []
    return block.expansion_operators(cached, config.parallel, config.precision)


def _in_view(op: AttentionOp | IndexerOp, view: View) -> AttentionOp | IndexerOp:
    prefix = op.prefix * view.share
    if isinstance(op, IndexerOp):
        most_keys = min(float(op.most_keys), view.max_tokens / op.tokens_per_key)
        return replace(op, prefix=prefix, most_keys=most_keys)
    pooling = op.tokens_per_entry if isinstance(op, SparseAttention) else 1
    return replace(op, prefix=prefix, window=min(float(op.window), view.max_tokens / pooling))


def _with_queries(config: EngineConfig, op: Op, queries: int) -> Op:
    """A decode's operator, where each sequence also has draft tokens to verify."""
    if queries == 1:
        return op
    if isinstance(op, SequenceOp | SparseAttention):
        return replace(op, new=queries)
    if not isinstance(op, AttentionOp):
        return op
    if _runs_as_prefill(config, op):
        return replace(_as_prefill(config, op), new=queries)
    return replace(op, heads=op.heads * queries)  # Like more heads, they read the same cache.


def _on_dcp_rank(op: AttentionOp | IndexerOp, dcp: int) -> Op:
    """A decode attends with all the group's heads to one rank's share of the cached tokens.

    Every rank has all of an indexer's heads anyway. A prompt's FLOPs stay as they are.
    """
    if dcp == 1 or not op.decode:
        return op
    if isinstance(op, IndexerOp):
        return replace(op, prefix=op.prefix / dcp, most_keys=op.most_keys / dcp)
    return replace(op, heads=op.heads * dcp, prefix=op.prefix / dcp, window=op.window / dcp)


def _dcp_exchanges(
    config: EngineConfig, block: Block, op: AttentionOp | IndexerOp, queries: int
) -> list[Op]:
    """What the ranks that split a KV cache by its tokens exchange around one attention kernel."""
    if (dcp := config.parallel.dcp) == 1:
        return []
    collective = partial(Collective, "dcp_exchange", gpus=dcp)
    tokens = 1.0 * op.batch * op.new * queries
    if isinstance(
        op, IndexerTopK
    ):  # Each rank offers its best, as an index and a score in 32 bits.
        return [collective("all_gather", 8 * tokens * op.top_k * dcp)]
    if isinstance(op, IndexerOp):
        return []
    if isinstance(block, LatentAttention) and not op.decode:
        # A prompt's chunk gathers the cached latents instead, which are smaller than its queries.
        entry_bytes = (block.latent_rank + block.rotary_dim) * value_bytes(config.precision.base)
        return [collective("all_gather", op.batch * op.prefix * entry_bytes)]
    # The partial outputs are weighted by each rank's log-sum-exp, which is in 32 bits.
    heads = tokens * op.heads * dcp
    ops: list[Op] = [
        collective("all_gather", 2 * heads * op.head_dim),
        Elementwise("dcp_merge", config.precision.base, 2 * heads * op.value_dim),
    ]
    if config.engine.dcp_exchange == "all_to_all":
        return [*ops, collective("all_to_all", heads * (2 * op.value_dim + 4))]
    sums = collective("all_gather", 4 * heads * dcp)
    return [*ops, sums, collective("reduce_scatter", 2 * heads * op.value_dim)]


def _runs_as_prefill(config: EngineConfig, op: AttentionOp) -> bool:
    """Whether a decode leaves its own kernel once any sequence of the step has several queries."""
    is_dense_decode = op.kind == "attention_decode"
    return (
        is_dense_decode and bool(config.engine.mixed_query_tile) and DTYPES[op.kv_dtype].bits == 16
    )


def _as_prefill(config: EngineConfig, op: AttentionOp) -> AttentionOp:
    return replace(op, decode=False, query_tile=config.engine.mixed_query_tile)


def beside_longer_queries(config: EngineConfig, op: Op) -> Op:
    """A decode's operator, in a step in which other sequences have several tokens."""
    if isinstance(op, AttentionOp) and _runs_as_prefill(config, op):
        return _as_prefill(config, op)
    return op


def most_gpus_without_nccl(config: EngineConfig) -> int:
    """The most GPUs over which the engine runs its own all-reduce."""
    return min(config.device.domain_gpus, config.engine.all_reduce_gpus)


def as_run(config: EngineConfig, op: Op) -> Op:
    """The operator with the traits of this engine's kernel for it."""
    engine = config.engine
    if engine.backend:
        op = config.ggml_graph.restated(op)
    if isinstance(op, Moe):
        skew = config.mechanisms.parallelism.expert_skew or _SERVING_SKEW
        is_masked = config.parallel.attention_dp == 1  # no dispatch sorts the tokens out first
        is_dispatched = config.all_to_all is not None
        return replace(
            op, looped=engine.loops_experts, skew=skew, masked=is_masked, dispatched=is_dispatched
        )
    if isinstance(op, Elementwise) and op.name == "sampling" and engine.sorts_logits:
        return replace(op, values=op.values * _SORTING_SAMPLER_PASSES)
    if isinstance(op, Collective) and config.device.link == "pcie":
        # The engine's own all-reduce needs peer-to-peer, and on PCIe takes only two GPUs.
        return replace(op, nccl=op.nccl or op.gpus > 2 or config.device.is_desktop)
    if isinstance(op, Collective) and not op.nccl:
        return replace(op, nccl=True) if op.gpus > most_gpus_without_nccl(config) else op
    if isinstance(op, Scan) and not op.decode:
        together = np.maximum(_USUAL_STEP_TOKENS / op.new, 1)
        return replace(op, fused=not engine.triton_scan, most_together=together)
    if not isinstance(op, AttentionOp):
        return op
    if not (op.decode or config.architecture.is_decoder):
        op = bidirectional(op)
    is_ungrouped = op.decode and not op.latent and config.device.vendor in engine.ungrouped_on
    kv_heads = op.heads if is_ungrouped else op.kv_heads
    return replace(
        op,
        unfused=engine.eager_attention,
        copied=engine.copies_cache or op.copied,
        kv_heads=kv_heads,
        query_tile=engine.query_tile,
    )
