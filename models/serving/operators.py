"""The operators of one step on one GPU, as an engine runs them.

They come in groups by what their cost depends on, so that each group can be tabulated once: the
step's tokens, the sequences that it samples, and each sequence's length. Counts cover the layers
of every pipeline stage, and include the work of a speculative draft.
"""

import math
from dataclasses import replace

import numpy as np

from ..base.dtypes import Precision
from ..base.ops import AttentionOp, Collective, Elementwise, FloatOrArray, Gemm, Moe, Op
from ..base.sequence_ops import IndexerScores
from ..base.units import MIB
from ..llm.architecture import CountedOps
from ..llm.attention import Attention
from ..llm.blocks import AttentionShape, Block
from ..llm.feed_forward import Mlp
from ..llm.sizes import typed_blocks
from .dispatch import exchanges
from .engine_config import EngineConfig
from .kernels import (
    as_run,
    attention_kernels,
    beside_longer_queries,
    latent_blocks,
    most_gpus_without_nccl,
)
from .retention import View


def token_operators(config: EngineConfig, tokens: FloatOrArray) -> CountedOps:
    """The work that depends only on the tokens of one data-parallel attention group."""
    model = config.architecture
    embedding, *outer = ((block, config.precision, 1) for block in (model.embedding, *model.outer))
    ops: CountedOps = [
        (as_run(config, op), count)
        for block, types, count in (embedding, *typed_blocks(model, config.precision), *outer)
        for op in _block_operators(config, block, types, tokens)
    ]
    ops = _with_fused_norms(config, ops, tokens) + _variance_sums(config, tokens)
    ops += config.adapter_operators(tokens) + _stage_transfers(config, tokens)
    return ops + (token_operators(config.draft, tokens) if config.draft else [])


def cross_dp_operators(config: EngineConfig, tokens: FloatOrArray) -> CountedOps:
    """The work that data-parallel attention groups do together, on the tokens of them all."""
    ops: CountedOps = []
    for block, types, count in typed_blocks(config.architecture, config.precision):
        for op in block.cross_dp_operators(tokens, config.parallel, types):
            ops.append((op := as_run(config, op), count))
            if isinstance(op, Moe):
                ops += [(exchange, count) for exchange in exchanges(config, op)]
    return ops + (cross_dp_operators(config.draft, tokens) if config.draft else [])


def sampling_operators(config: EngineConfig, batch: FloatOrArray) -> CountedOps:
    """The output layer and the sampler, for `batch` sequences; or else the pooling of each."""
    embedding = config.architecture.embedding
    if config.architecture.pooling:
        return [(Elementwise("pooling", "fp32", 2.0 * batch * embedding.hidden), 1)]
    ops = embedding.sampling_operators(batch, config.parallel, config.precision)
    return [(as_run(config, op), 1) for op in ops]


def image_operators(config: EngineConfig, requests: FloatOrArray) -> CountedOps:
    """The image tower's work for so many requests of one data-parallel attention group."""
    if not (given := config.mechanisms.vision.taken_by(config.architecture)):
        return []
    ops = given.tower.image_operators(
        given.each, requests * given.images, config.parallel, config.precision.base
    )
    return [(as_run(config, op), count) for op, count in ops]


def attention_operators(
    config: EngineConfig, batch: FloatOrArray, new: FloatOrArray | None, prefix: FloatOrArray
) -> CountedOps:
    """The work of `batch` sequences that each add `new` tokens to `prefix` cached ones.

    `new` is None for a decode step. An array must lie on one side of `absorbed_tokens`.
    """
    retention = config.mechanisms.retention
    if new is not None:
        ops = attention_kernels(config, AttentionShape(batch, prefix, new), retention.kept_views())
        return ops + (attention_operators(config.draft, batch, new, prefix) if config.draft else [])
    placement = config.mechanisms.placement
    views = retention.read_views()
    if share := placement.kv_offload_share:  # reads are then sparse only in the offloaded part
        fetched_share = 0 if placement.computes("attention") else share
        views = _weighted(retention.kept_views(), 1 - share) + _weighted(views, fetched_share)
    ops = attention_kernels(config, AttentionShape(batch, prefix, decode=True), views)
    return ops + _draft_passes(config, batch, prefix)


def prompt_operators(config: EngineConfig, batch: FloatOrArray, tokens: float) -> CountedOps:
    """The work of `batch` whole prompts on their own tokens.

    That of dense latent attention depends on the chunks, so there a prompt is cut into equal ones.
    """
    is_dense = any(not block.selected for block in latent_blocks(config))
    is_cut = is_dense and config.engine.chunked
    chunks = math.ceil(tokens / config.limits.max_batched_tokens) if is_cut else 1
    new = tokens / chunks
    return attention_operators(config, batch * chunks, new, (tokens - new) / 2)


def mixed_decode_operators(config: EngineConfig, batch: FloatOrArray, prefix: float) -> CountedOps:
    """The attention of `batch` decoding sequences, in a step that also has prompt tokens."""
    return [
        (beside_longer_queries(config, op), count)
        for op, count in attention_operators(config, batch, None, prefix)
    ]


def offloaded_reads(config: EngineConfig, prefix: FloatOrArray, decode: bool) -> CountedOps:
    """One query's attention to the part of a sequence's KV cache that lies in the offload tier."""
    retention = config.mechanisms.retention
    views = retention.read_views() if decode else retention.kept_views()
    views = _weighted(views, config.mechanisms.placement.kv_offload_share)
    ops = attention_kernels(config, AttentionShape(1, prefix, decode=True), views)
    return [(op, count) for op, count in ops if isinstance(op, AttentionOp | IndexerScores)]


def _block_operators(
    config: EngineConfig, block: Block, types: Precision, tokens: FloatOrArray
) -> list[Op]:
    """A shared expert may run on a second stream, where the routed ones hide its launches."""
    ops = block.operators(tokens, config.parallel, types)
    if config.architecture.embedding.positions and not config.architecture.is_decoder:
        ops = [op for op in ops if op.name != "rotary"]  # It rotates no keys, and stores none.
    is_shared = isinstance(block, Mlp) and block.role == "shared_experts"
    if is_shared and config.engine.overlaps_shared_experts:
        return [replace(op, fused=True) for op in ops if isinstance(op, Gemm | Elementwise)]
    return ops


def _with_fused_norms(config: EngineConfig, ops: CountedOps, tokens: FloatOrArray) -> CountedOps:
    """FlashInfer's all-reduce also adds the residual and does the next norm, up to some size."""
    limits_mib = dict(zip((2, 4, 8), config.engine.fused_norm_mib, strict=False))
    tp = config.parallel.tp
    limit_mib = limits_mib.get(min(tp, 8)) if tp <= most_gpus_without_nccl(config) else None
    if not limit_mib or config.parallel.attention_dp > 1 or config.device.link != "nvlink":
        return ops
    fits = np.less_equal(2.0 * tokens * config.architecture.embedding.hidden, limit_mib * MIB)
    all_reduces = sum(count for op, count in ops if op.kind == "all_reduce")
    fused_ops: CountedOps = []
    for op, count in ops:
        if isinstance(op, Elementwise) and op.name == "norm":
            fused_count = min(count, all_reduces)
            all_reduces -= fused_count
            fused_ops.append((replace(op, fused=fits), fused_count))
            count -= fused_count
        if count:
            fused_ops.append((op, count))
    return fused_ops


def _variance_sums(config: EngineConfig, tokens: FloatOrArray) -> CountedOps:
    """A norm over all heads at once, as MiniMax-M2 has, needs every rank's sums of squares.

    Each token has one in fp32 for its queries, and one for its keys.
    """
    gpus = config.parallel.attention_tp
    op = as_run(config, Collective("all_reduce", "all_reduce", 8.0 * tokens, gpus, nccl=False))
    return [
        (op, count)
        for block, count in config.architecture.blocks
        if gpus > 1 and isinstance(block, Attention) and block.qk_norm_values > 2 * block.head_dim
    ]


def _draft_passes(config: EngineConfig, batch: FloatOrArray, prefix: FloatOrArray) -> CountedOps:
    """A draft runs once for each draft token. Its first pass takes in the step's tokens, so the
    GEMMs of that pass are in `token_operators`."""
    if not (draft := config.draft):
        return []
    passes = config.mechanisms.generation.draft_tokens
    every = attention_operators(draft, batch, None, prefix) + _drafted_token(config, draft, batch)
    later = token_operators(draft, batch) + cross_dp_operators(
        draft, batch * draft.parallel.attention_dp
    )
    return [(op, n * passes) for op, n in every] + [(op, n * (passes - 1)) for op, n in later]


def _drafted_token(config: EngineConfig, draft: EngineConfig, batch: FloatOrArray) -> CountedOps:
    """A draft takes its likeliest token, which needs no sampler. A head may score fewer tokens."""
    embedding = draft.architecture.embedding
    scored = min(config.mechanisms.generation.draft_vocabulary or np.inf, embedding.vocabulary)
    embedding = replace(embedding, vocabulary=int(scored))
    *logits, _ = embedding.sampling_operators(batch, draft.parallel, draft.precision)
    argmax = Elementwise("draft_argmax", draft.precision.base, 1.0 * batch * scored)
    return [(op, 1) for op in (*logits, argmax)]


def pipeline_waits(config: EngineConfig) -> tuple[float, float]:
    """The factors by which a full pipeline stretches its layers, and its output layer and sampler.

    Every stage then waits for the slowest, which has a layer more than others, or is the last and
    also samples. The two are compared by the weights that a token reads.
    """
    stages = config.virtual_engines
    if stages == 1 or config.engine.splits_by_layer:
        return 1, 1
    model = config.architecture
    fewest, spare = divmod(model.layers, stages)
    layer_bytes = sum(
        count * block.active_parameters / block.parameters * config.precision.matrix_bytes(matrix)
        for block, count in model.blocks
        for matrix in block.matrices(config.parallel)
    )
    output_bytes = config.precision.matrix_bytes(model.embedding.matrices(config.parallel)[0])
    # The last stage has no spare layer, so it has that much time for its own work.
    exposed = max(1 - layer_bytes / model.layers / output_bytes, 0) if spare else 1
    return stages * (fewest + bool(spare)) / model.layers, max(stages * exposed, 1)


def _stage_transfers(config: EngineConfig, tokens: FloatOrArray) -> CountedOps:
    """Each GPU sends its share of the hidden state to the next pipeline stage. That is priced as an
    all-gather between two GPUs, within a node or across nodes. Each of the two sends half of the
    buffer, so the buffer is twice the hidden state's 2 bytes a value."""
    device = config.device
    parallel = config.parallel
    size_bytes = 4.0 * tokens * config.architecture.residual_values / parallel.attention_tp
    node_gpus = max(device.domain_gpus, parallel.tp)
    crossings = min((config.gpus - 1) // node_gpus, parallel.pp - 1)
    counts = {False: parallel.pp - 1 - crossings, True: crossings}
    return [
        (Collective("stage_transfer", "all_gather", size_bytes, 2, across_nodes=across), count)
        for across, count in counts.items()
        if count
    ]


def _weighted(views: list[View], weight: float) -> list[View]:
    return [view._replace(weight=view.weight * weight) for view in views if weight]
