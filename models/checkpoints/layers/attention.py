"""The readers of attention, with the indexer and the compressors that a layer has beside it."""

from dataclasses import replace

from ...base.errors import InputError
from ...llm.attention import Attention, LatentAttention
from ...llm.blocks import Block
from ...llm.sparse import Compressor, Indexer, PooledAttention
from ..config import Config

_MAX_HEADS = 4096


def read_attention(config: Config, is_full: bool) -> Attention:
    """Grouped attention over all tokens, or else over the sliding window."""
    if not is_full:  # MiMo and Step give their windowed layers other heads
        keys = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
        config = config.with_keys({key: n for key in keys if (n := config.optional(f"swa_{key}"))})
    heads = config.size("num_attention_heads", _MAX_HEADS)
    kv_heads = config.optional("num_key_value_heads") or heads
    if not (is_full or config.get("swa_num_key_value_heads")):
        kv_heads *= config.trait("WindowKvFactor")
    if config.has("MultiQuery") and not config.get("new_decoder_architecture"):
        kv_heads = 1
    head_dim = config.optional("head_dim") or config.hidden // heads
    # Gemma 4 gives its full layers another shape than its windowed ones.
    if is_full and not config.get("per_layer_config"):
        head_dim = config.optional("global_head_dim") or head_dim
    if keys_are_values := is_full and bool(config.get("attention_k_eq_v")):
        kv_heads = config.optional("num_global_key_value_heads") or kv_heads
    if heads % kv_heads:
        raise InputError(f"{kv_heads} KV heads do not divide {heads} heads. Mend either number.")
    if not head_dim:
        raise InputError(
            f"hidden_size {config.hidden} is less than its {heads} heads. Mend either."
        )
    normed_heads = heads + kv_heads if config.has("QkNormWide") else 2 * config.has("QkNorm")
    value_dim = config.size("v_head_dim") if config.has("ValueWidth") else None
    return Attention(
        config.hidden,
        heads,
        kv_heads,
        head_dim,
        window=None if is_full else _window(config),
        qkv_bias=config.has("QkvBias"),
        output_bias=config.has("OutputBias"),
        qk_norm_values=normed_heads * head_dim,
        sinks=config.has("Sinks") if is_full else config.has("WindowSinks"),
        gated=config.has("OutputGate"),
        keys_are_values=keys_are_values,
        cached=config.is_decoder,
        v_head_dim=value_dim,
        gate_dim=head_dim if config.has("GateProjection") else int(config.has("HeadGate")),
    )


def _window(config: Config) -> int | None:
    """The tokens that a query sees, with its own."""
    key = config.family.get("EarlierTokens")
    if key and (earlier := config.optional(key)):
        return earlier + 1
    return config.optional("sliding_window") or None


def read_block_sparse(config: Config) -> list[Block]:
    """Grouped attention over the blocks of tokens that its indexer selects, as in MiniMax-M3."""
    indexer = Indexer(
        config.hidden,
        heads=config.size("index_n_heads", _MAX_HEADS),
        head_dim=config.size("index_head_dim"),
        top_k=config.size("index_topk_blocks"),
        query_inputs=config.hidden,
        key_inputs=config.hidden,
        norm_vectors=2,  # an RMSNorm on queries, and one on keys
        keys_per_block=config.size("index_block_size"),
        per_head=True,
    )
    selected = indexer.top_k * indexer.keys_per_block
    return [replace(read_attention(config, is_full=True), selected=selected), indexer]


def read_latent(config: Config) -> list[Block]:
    """Latent attention, and the indexer of a layer that selects its own tokens."""
    rotary_size = config.optional if config.get("qk_rope_head_dim") == 0 else config.size
    attention = LatentAttention(
        config.hidden,
        heads=config.size("num_attention_heads", _MAX_HEADS),
        query_rank=config.optional("q_lora_rank"),
        latent_rank=config.size("kv_lora_rank"),
        key_dim=config.size("qk_nope_head_dim"),
        rotary_dim=rotary_size("qk_rope_head_dim"),
        value_dim=config.size("v_head_dim"),
        selected=config.optional("index_topk") or None,
        bias=config.has("QkvBias"),
        gated=config.has("OutputGate"),
    )
    if not config.optional("index_n_heads"):
        return [attention]
    pooled = config.optional("index_kpool") or 1
    indexer = _indexer(config, pooled, top_k=-(-config.size("index_topk") // pooled))
    if not config.has("PooledKeys"):  # its keys have a LayerNorm
        return [attention, replace(indexer, key_inputs=config.hidden, norm_vectors=2)]
    keys = Compressor(
        config.hidden, indexer.head_dim, pooled, position_bias=True, norm_vectors=2, index=True
    )
    return [attention, keys, indexer]


def read_pooled(config: Config) -> list[Block]:
    """Attention to a window and to pooled entries, with what makes and selects those entries."""
    ratio = config.optional("compress_ratio")
    heads = config.size("num_attention_heads", _MAX_HEADS)
    if heads % (groups := config.size("o_groups")):
        raise InputError(f"o_groups {groups} does not divide {heads} heads. Mend either number.")
    attention = PooledAttention(
        config.hidden,
        heads,
        head_dim=config.size("head_dim"),
        rotary_dim=config.size("qk_rope_head_dim"),
        query_rank=config.size("q_lora_rank"),
        output_groups=groups,
        output_rank=config.size("o_lora_rank"),
        window=config.size("sliding_window"),
        tokens_per_entry=ratio,
        selected=config.size("index_topk") if config.get("is_indexed") else None,
    )
    if not ratio:
        return [attention]
    entries = Compressor(config.hidden, attention.head_dim, ratio)
    if not config.has("SharedCaches"):
        entries = replace(entries, overlaps=bool(attention.selected), position_bias=True)
    is_source = not config.get("shares_cache")
    blocks: list[Block] = [attention, *[entries] * is_source]
    if not (attention.selected and config.optional("index_n_heads")):
        return blocks
    indexer = _indexer(config, ratio, attention.selected)
    if not config.has("SharedCaches"):  # its keys are pooled as the entries are
        return [*blocks, replace(entries, width=indexer.head_dim, index=True), indexer]
    if is_source:  # its keys are projected from the entries
        indexer = replace(indexer, key_inputs=attention.head_dim, norm_vectors=1)
    return [*blocks, indexer]


def _indexer(config: Config, tokens_per_key: int, top_k: int) -> Indexer:
    """DeepSeek's lightning indexer, without the parts that make its keys."""
    return Indexer(
        config.hidden,
        heads=config.size("index_n_heads", _MAX_HEADS),
        head_dim=config.size("index_head_dim"),
        top_k=top_k,
        query_inputs=config.optional("q_lora_rank") or config.hidden,
        tokens_per_key=tokens_per_key,
        most_keys=config.optional("index_candidates") or None,
        fp8=True,
    )
