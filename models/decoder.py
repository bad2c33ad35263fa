"""A Hugging Face decoder's config into block kinds."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .architecture import Architecture
from .blocks import Attention, Block, Embedding, Experts, LatentAttention, Mlp, Norm
from .config import Config
from .errors import InputError
from .quantisation import stored_precision

_MOST_LAYERS = 4096
_MOST_HEADS = 4096
_WINDOWED = ("sliding_attention", "chunked_attention")
_UNWINDOWED = ("full_attention", "deepseek_sparse_attention", "indexed_attention")


def read_decoder(document: Mapping[str, Any], name: str, source: str) -> Architecture:
    config = Config(document)
    hidden = config.size("hidden_size")
    layers = config.size("num_hidden_layers", _MOST_LAYERS)
    _refuse_unknown_parts(config, hidden)

    blocks: Counter[Block] = Counter()
    attention = _latent(config, hidden) if config.has("Latent") else _attention(config, hidden)
    for window, count in Counter(_windows(config, layers)).items():
        blocks[replace(attention, window=window) if window else attention] += count
    sparse = _expert_layers(config, layers)
    if sparse < layers:
        blocks[_mlp(config, hidden)] += layers - sparse
    if sparse:
        blocks.update(dict.fromkeys(_experts(config, hidden), sparse))
    norm = Norm(hidden, config.trait("NormVectors") + (config.get("no_bias") is False))
    outer_norms = config.has("EmbeddingNorm") + config.has("FinalNorm")
    blocks[norm] += _norms_per_layer(config) * layers + outer_norms

    positions = config.size("max_position_embeddings") if config.has("Positions") else 0
    embedding = Embedding(
        hidden,
        config.size("vocab_size"),
        tied=bool(config.get("tie_word_embeddings")),
        output_bias=config.has("HeadBias"),
        positions=positions + config.trait("PositionOffset"),
    )
    towers = [
        key.removesuffix("_config")
        for key in ("vision_config", "audio_config")
        if document.get(key)
    ]
    return Architecture(
        name,
        source,
        embedding,
        tuple(blocks.items()),
        layers,
        context=config.optional("max_position_embeddings") or None,
        precision=stored_precision(config, layers),
        remote_code=config.has("RemoteCode"),
        caveats=tuple(f"The {tower} tower of {name} is not counted." for tower in towers),
    )


def _refuse_unknown_parts(config: Config, hidden: int) -> None:
    """Variants of a known family that have parts with no block kind."""
    found = {
        "word_embed_proj_dim": config.optional("word_embed_proj_dim") not in (0, hidden),
        "add_cross_attention": config.get("add_cross_attention"),
        "qk_layernorm": config.get("qk_layernorm"),
        "moe_layer_freq": config.get("moe_layer_freq") not in (None, 1),
        "indexer_types": any(kind != "full" for kind in config.items("indexer_types") or []),
    }
    for key, present in found.items():
        if present:
            raise InputError(
                f"roofcast does not understand a model with {key} = {config.get(key)!r:.40}, "
                "and will not guess at it. Try the nearest model without that part."
            )


def _attention(config: Config, hidden: int) -> Attention:
    heads = config.size("num_attention_heads", _MOST_HEADS)
    kv_heads = config.optional("num_key_value_heads") or heads
    if config.has("MultiQuery") and not config.get("new_decoder_architecture"):
        kv_heads = 1
    if heads % kv_heads:
        raise InputError(f"{kv_heads} KV heads do not divide {heads} heads. Mend either number.")
    head_dim = config.optional("head_dim") or hidden // heads
    if not head_dim:
        raise InputError(f"hidden_size {hidden} is less than its {heads} heads. Mend either.")
    normed_heads = heads + kv_heads if config.has("QkNormWide") else 2 * config.has("QkNorm")
    return Attention(
        hidden,
        heads,
        kv_heads,
        head_dim,
        qkv_bias=config.has("QkvBias"),
        output_bias=config.has("OutputBias"),
        qk_norm_values=normed_heads * head_dim,
        sinks=config.has("Sinks"),
    )


def _latent(config: Config, hidden: int) -> LatentAttention:
    return LatentAttention(
        hidden,
        heads=config.size("num_attention_heads", _MOST_HEADS),
        query_rank=config.optional("q_lora_rank") or None,
        latent_rank=config.size("kv_lora_rank"),
        key_dim=config.size("qk_nope_head_dim"),
        rotary_dim=config.size("qk_rope_head_dim"),
        value_dim=config.size("v_head_dim"),
        index_heads=config.optional("index_n_heads"),
        index_dim=config.optional("index_head_dim"),
        window=config.optional("index_topk") or None,
    )


def _windows(config: Config, layers: int) -> list[int]:
    """Each layer's window, or 0 where it attends to everything."""
    if kinds := config.items("layer_types"):
        if unknown := [kind for kind in kinds if kind not in _WINDOWED + _UNWINDOWED]:
            raise InputError(
                f"roofcast does not understand layers of type {unknown[0]!r:.40}, and will not "
                "guess at them. Try the nearest model with attention in every layer."
            )
        if len(kinds) != layers:
            raise InputError(f"layer_types lists {len(kinds)} of {layers} layers. Mend either.")
        windowed = [kind in _WINDOWED for kind in kinds]
    elif not config.has("Windows"):
        return [0] * layers
    elif period := config.optional("sliding_window_pattern"):
        windowed = [(layer + 1) % period != 0 for layer in range(layers)]
    else:
        first = config.optional("max_window_layers")
        windowed = [layer >= first for layer in range(layers)]
    window = config.optional("sliding_window") if any(windowed) else 0
    return [window * sliding for sliding in windowed]


def _norms_per_layer(config: Config) -> int:
    """Attention and MLP that run side by side may share one norm."""
    if count := config.optional("num_ln_in_parallel_attn"):
        return count
    shared = config.get("parallel_attn") and not config.get("new_decoder_architecture")
    return 1 if shared else int(config.trait("Norms"))


def _expert_layers(config: Config, layers: int) -> int:
    if not config.has("Experts") or config.get("num_experts") == 0:
        return 0
    if (listed := config.items("moe_layers")) is not None:
        return sum(layer in listed for layer in range(layers))
    if kinds := config.items("mlp_layer_types"):
        return kinds[:layers].count("sparse")
    period = config.optional("decoder_sparse_step") or 1
    dense = config.items("mlp_only_layers") or []
    candidates = range(config.optional("first_k_dense_replace"), layers)
    return sum((layer + 1) % period == 0 and layer not in dense for layer in candidates)


def _mlp(config: Config, hidden: int) -> Mlp:
    width = config.optional("intermediate_size_mlp") or config.optional("intermediate_size")
    ratio = config.trait("MlpRatio")
    if not width and type(ratio) in (int, float) and 1 <= ratio <= 64:
        width = int(ratio * hidden)
    width = width or config.size("intermediate_size")
    return Mlp(hidden, width, config.has("Gated"), config.has("MlpBias"))


def _experts(config: Config, hidden: int) -> list[Block]:
    width = config.optional("moe_intermediate_size") or config.size("intermediate_size")
    experts = config.size("num_experts")
    top_k = config.size("num_experts_per_tok", largest=experts)
    gated, bias = config.has("Gated"), config.has("ExpertBias")
    routed = Experts(hidden, width, experts, top_k, gated, bias, config.has("SharedGate"))
    shared_width = config.optional("shared_expert_intermediate_size")
    shared_width = shared_width or width * config.optional("n_shared_experts")
    shared = [Mlp(hidden, shared_width, gated, role="shared_experts")] if shared_width else []
    return [routed, *shared]
