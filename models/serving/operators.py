"""The operators of one step on one GPU, as an engine runs them.

They come in groups by what their cost depends on, so that each group can be tabulated once: the
step's tokens, the sequences that it samples, and each sequence's length. Counts cover the layers
of every pipeline stage, and include the work of a speculative draft.
"""

from dataclasses import replace

from ..base.ops import AttentionOp, Collective, FloatOrArray, Moe, Op
from ..llm.architecture import CountedOps
from ..llm.blocks import AttentionShape
from .engine_config import EngineConfig
from .retention import View


def token_operators(config: EngineConfig, tokens: FloatOrArray) -> CountedOps:
    """The work that depends only on the tokens of one data-parallel attention group."""
    ops: CountedOps = [
        (_as_run(config, op), count)
        for block, count in config.architecture.all_blocks
        for op in block.operators(tokens, config.parallel, config.precision)
    ]
    ops += config.adapter_operators(tokens) + _stage_transfers(config, tokens)
    return ops + (token_operators(config.draft, tokens) if config.draft else [])


def cross_dp_operators(config: EngineConfig, tokens: FloatOrArray) -> CountedOps:
    """The work that data-parallel attention groups do together, on the tokens of them all."""
    ops: CountedOps = [
        (_as_run(config, op), count)
        for block, count in config.architecture.blocks
        for op in block.cross_dp_operators(tokens, config.parallel, config.precision)
    ]
    return ops + (cross_dp_operators(config.draft, tokens) if config.draft else [])


def sampling_operators(config: EngineConfig, batch: FloatOrArray) -> CountedOps:
    """The output layer and the sampler, for `batch` sequences."""
    embedding = config.architecture.embedding
    return [
        (op, 1) for op in embedding.sampling_operators(batch, config.parallel, config.precision)
    ]


def attention_operators(
    config: EngineConfig, batch: FloatOrArray, new: FloatOrArray | None, prefix: FloatOrArray
) -> CountedOps:
    """The work of `batch` sequences that each add `new` tokens to `prefix` cached ones.

    `new` is None for a decode step.
    """
    retention = config.mechanisms.retention
    if new is not None:
        ops = _attention(config, AttentionShape(batch, prefix, new), retention.kept_views())
        return ops + (attention_operators(config.draft, batch, new, prefix) if config.draft else [])
    placement = config.mechanisms.placement
    views = retention.read_views()
    if share := placement.kv_offload_share:  # reads are then sparse only in the offloaded part
        fetched_share = 0 if placement.computes("attention") else share
        views = _weighted(retention.kept_views(), 1 - share) + _weighted(views, fetched_share)
    ops = _attention(config, AttentionShape(batch, prefix, decode=True), views)
    return ops + _draft_passes(config, batch, prefix)


def offloaded_reads(config: EngineConfig, prefix: FloatOrArray, decode: bool) -> CountedOps:
    """One query's attention to the part of a sequence's KV cache that lies in the offload tier."""
    retention = config.mechanisms.retention
    views = retention.read_views() if decode else retention.kept_views()
    views = _weighted(views, config.mechanisms.placement.kv_offload_share)
    ops = _attention(config, AttentionShape(1, prefix, decode=True), views)
    return [(op, count) for op, count in ops if isinstance(op, AttentionOp)]


def _attention(config: EngineConfig, sequences: AttentionShape, views: list[View]) -> CountedOps:
    """Each attention kernel is listed once for each view, over the tokens that the view sees."""
    # Draft tokens are verified as more query heads, since they read the same cache.
    queries = config.decode_query_len if sequences.decode else 1
    ops: CountedOps = []
    for block, count in config.architecture.blocks:
        for op in block.sequence_operators(sequences, config.parallel, config.precision):
            if not isinstance(op := _as_run(config, op), AttentionOp):
                ops.append((op, count))
                continue
            for view in views:
                window = min(float(op.window), view.max_tokens)
                prefix = op.prefix * view.share
                seen = replace(op, heads=op.heads * queries, prefix=prefix, window=window)
                ops.append((seen, count * view.weight))
    return ops


def _draft_passes(config: EngineConfig, batch: FloatOrArray, prefix: FloatOrArray) -> CountedOps:
    """A draft runs once for each draft token. Its first pass takes in the step's tokens, so the
    GEMMs of that pass are in `token_operators`."""
    if not (draft := config.draft):
        return []
    passes = config.mechanisms.generation.draft_tokens
    every = attention_operators(draft, batch, None, prefix) + sampling_operators(draft, batch)
    later = token_operators(draft, batch) + cross_dp_operators(
        draft, batch * draft.parallel.attention_dp
    )
    return [(op, n * passes) for op, n in every] + [(op, n * (passes - 1)) for op, n in later]


def _stage_transfers(config: EngineConfig, tokens: FloatOrArray) -> CountedOps:
    """Each GPU sends its share of the hidden state to the next pipeline stage. That is priced as an
    all-gather between two GPUs, within a node or across nodes. Each of the two sends half of the
    buffer, so the buffer is twice the hidden state's 2 bytes a value."""
    device = config.device
    parallel = config.parallel
    size_bytes = 4.0 * tokens * config.architecture.embedding.hidden / parallel.attention_tp
    node_gpus = max(device.link_domain_gpus or device.gpus_per_node, parallel.tp)
    in_one_host = device.gpus_per_node == 1  # such cards are put side by side
    crossings = 0 if in_one_host else min((config.gpus - 1) // node_gpus, parallel.pp - 1)
    counts = {False: parallel.pp - 1 - crossings, True: crossings}
    return [
        (Collective("stage_transfer", "all_gather", size_bytes, 2, across_nodes=across), count)
        for across, count in counts.items()
        if count
    ]


def _as_run(config: EngineConfig, op: Op) -> Op:
    """The operator with the traits of this engine's kernel for it."""
    engine = config.engine
    if isinstance(op, Moe):
        skew = config.mechanisms.parallelism.expert_skew or op.skew
        return replace(op, looped=engine.loops_experts, skew=skew)
    if not isinstance(op, AttentionOp):
        return op
    is_ungrouped = op.decode and not op.latent and config.device.vendor in engine.ungrouped_on
    kv_heads = op.heads if is_ungrouped else op.kv_heads
    return replace(
        op, unfused=engine.eager_attention, copied=engine.copies_cache, kv_heads=kv_heads
    )


def _weighted(views: list[View], weight: float) -> list[View]:
    return [view._replace(weight=view.weight * weight) for view in views if weight]
