"""The blocks in each layer of a Hugging Face config."""

from dataclasses import replace
from functools import cache

from ..base.errors import InputError
from ..llm.architecture import Layer
from ..llm.blocks import Attention, Block, Experts, LatentAttention, Mlp, Norm
from ..llm.recurrent import Recurrent
from .config import Config

_MOST_LAYERS = 4096
_MOST_HEADS = 4096
FULL, WINDOW, RECURRENT, MLP, EXPERTS = "full", "window", "recurrent", "mlp", "experts"
_KINDS = {
    **dict.fromkeys(("full_attention", "attention", "*"), FULL),
    **dict.fromkeys(("deepseek_sparse_attention", "indexed_attention"), FULL),
    **dict.fromkeys(("sliding_attention", "chunked_attention"), WINDOW),
    **dict.fromkeys(("linear_attention", "mamba", "M"), RECURRENT),
    **dict.fromkeys(("mlp", "-"), MLP),
    **dict.fromkeys(("moe", "E"), EXPERTS),
}


def read_stack(config: Config, hidden: int) -> tuple[Layer, ...]:
    norm = read_norm(config, hidden)

    @cache
    def blocks(kind: str) -> Layer:
        if kind == RECURRENT:
            return (read_recurrent(config, hidden),)
        if kind == MLP:
            return (_mlp(config, hidden),)
        if kind == EXPERTS:
            return _experts(config, hidden)
        if config.has("Latent"):
            return (_latent(config, hidden),)
        return (_attention(config, hidden, kind == WINDOW),)

    @cache
    def layer(*kinds: str) -> Layer:
        return (*(b for kind in kinds for b in blocks(kind)), *[norm] * _norms_per_layer(config))

    mixers = _mixers(config)
    if config.has("OneBlock"):
        return tuple(map(layer, mixers))
    stack = tuple(map(layer, mixers, _feed_forwards(config, len(mixers))))
    if not config.has("Seq2Seq"):
        return stack
    # A decoder's layer also attends to the encoder's output, and caches both.
    cached = replace(_attention(config, hidden, False), cached=True)
    decoders = config.optional("num_decoder_layers", _MOST_LAYERS) or len(stack)
    return stack + ((cached, cached, *blocks(MLP), norm, norm, norm),) * decoders


def read_norm(config: Config, hidden: int) -> Norm:
    return Norm(hidden, config.trait("NormVectors") + (config.get("no_bias") is False))


def _mixers(config: Config) -> list[str]:
    """What mixes tokens in each layer."""
    pattern = config.get("hybrid_override_pattern")
    listed = list(pattern) if isinstance(pattern, str) else config.items("layer_types")
    if listed:
        allowed = {FULL, WINDOW, *[RECURRENT] * (config.has("Recurrent"))}
        allowed |= {MLP, EXPERTS} if config.has("OneBlock") else set()
        if unknown := [kind for kind in listed if _KINDS.get(str(kind)) not in allowed]:
            raise InputError(
                f"roofcast does not understand layers of type {unknown[0]!r:.40} in this family, "
                "and will not guess at them. Try the nearest model without them."
            )
        layers = config.optional("num_hidden_layers", _MOST_LAYERS) or min(
            len(listed), _MOST_LAYERS
        )
        if len(listed) != layers and not (config.has("OneBlock") and len(listed) <= _MOST_LAYERS):
            raise InputError(f"layer_types lists {len(listed)} of {layers} layers. Mend either.")
        return [_KINDS[kind] for kind in listed]
    indices = range(config.size("num_hidden_layers", _MOST_LAYERS))
    if config.has("Recurrent"):
        period = config.optional("attn_layer_period")
        offset = (
            period - 1
            if config.get("attn_layer_offset") is None
            else config.optional("attn_layer_offset")
        )
        return [FULL if period and index % period == offset else RECURRENT for index in indices]
    if not config.has("Windows"):
        return [FULL] * len(indices)
    if period := config.optional("sliding_window_pattern"):
        return [WINDOW if (index + 1) % period else FULL for index in indices]
    first = config.optional("max_window_layers")
    return [WINDOW if index >= first else FULL for index in indices]


def _feed_forwards(config: Config, layers: int) -> list[str]:
    if not config.has("Experts") or config.get("num_experts") in config.family["DenseWith"]:
        return [MLP] * layers
    if (listed := config.items("moe_layers")) is not None:
        return [EXPERTS if index in listed else MLP for index in range(layers)]
    if len(kinds := config.items("mlp_layer_types") or []) == layers:
        return [EXPERTS if kind == "sparse" else MLP for kind in kinds]
    period, first = (
        config.optional("decoder_sparse_step") or 1,
        config.optional("first_k_dense_replace"),
    )
    offset = (
        period - 1
        if config.get("expert_layer_offset") is None
        else config.optional("expert_layer_offset")
    )
    dense = config.items("mlp_only_layers") or []
    is_sparse = [i >= first and i % period == offset and i not in dense for i in range(layers)]
    return [EXPERTS if sparse else MLP for sparse in is_sparse]


def _norms_per_layer(config: Config) -> int:
    """Attention and MLP that run side by side may share one norm."""
    if count := config.optional("num_ln_in_parallel_attn", 2):
        return count
    shared = config.get("parallel_attn") and not config.get("new_decoder_architecture")
    return 1 if shared else int(config.trait("Norms") + 4 * config.has("ExpertsBesideMlp"))


def _attention(config: Config, hidden: int, windowed: bool) -> Attention:
    heads = config.size("num_attention_heads", _MOST_HEADS)
    kv_heads = config.optional("num_key_value_heads") or heads
    if config.has("MultiQuery") and not config.get("new_decoder_architecture"):
        kv_heads = 1
    head_dim = config.optional("head_dim") or hidden // heads
    keys_are_values = not windowed and bool(config.get("attention_k_eq_v"))
    if not windowed:
        head_dim = config.optional("global_head_dim") or head_dim
        kv_heads = (keys_are_values and config.optional("num_global_key_value_heads")) or kv_heads
    if heads % kv_heads:
        raise InputError(f"{kv_heads} KV heads do not divide {heads} heads. Mend either number.")
    if not head_dim:
        raise InputError(f"hidden_size {hidden} is less than its {heads} heads. Mend either.")
    normed_heads = heads + kv_heads if config.has("QkNormWide") else 2 * config.has("QkNorm")
    return Attention(
        hidden,
        heads,
        kv_heads,
        head_dim,
        window=(windowed and config.optional("sliding_window")) or None,
        qkv_bias=config.has("QkvBias"),
        output_bias=config.has("OutputBias"),
        qk_norm_values=normed_heads * head_dim,
        sinks=config.has("Sinks"),
        gated=config.has("OutputGate"),
        keys_are_values=keys_are_values,
        cached=not config.has("Encoder"),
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
        bias=config.has("QkvBias"),
    )


def _mlp(config: Config, hidden: int) -> Mlp:
    width = config.optional("intermediate_size_mlp") or config.optional("intermediate_size")
    ratio = config.trait("MlpRatio")
    if not width and type(ratio) in (int, float) and 1 <= ratio <= 64:
        width = int(ratio * hidden)
    gated = config.has("Gated") or str(config.get("feed_forward_proj")).startswith("gated")
    return Mlp(hidden, width or config.size("intermediate_size"), gated, config.has("MlpBias"))


def _experts(config: Config, hidden: int) -> Layer:
    width = config.optional("moe_intermediate_size") or config.size("intermediate_size")
    experts = config.size("num_experts")
    top_k = config.size("num_experts_per_tok", largest=experts)
    gated, beside = config.has("Gated"), config.has("ExpertsBesideMlp")
    traits = (gated, config.has("ExpertBias"), config.has("SharedGate"), beside)
    blocks: list[Block] = [Experts(hidden, width, experts, top_k, *traits)]
    shared_width = config.optional("shared_expert_intermediate_size")
    if shared_width := shared_width or width * config.optional("n_shared_experts"):
        blocks.append(Mlp(hidden, shared_width, gated, role="shared_experts"))
    return (*blocks, *([_mlp(config, hidden)] if beside else []))


def read_recurrent(config: Config, hidden: int) -> Recurrent:
    readers = {"mamba": _mamba, "mamba2": _mamba2, "gated_delta": _gated_delta}
    return readers[config.family["Recurrent"]](config, hidden)


def _mamba(config: Config, hidden: int) -> Recurrent:
    inner = config.optional("mamba_expand") * hidden or config.optional("intermediate_size")
    inner, state = inner or config.size("expand") * hidden, config.size("state_size")
    is_auto = config.get("time_step_rank") in (None, "auto")
    rank = -(-hidden // 16) if is_auto else config.size("time_step_rank")
    other = inner * (state + 1 + bool(config.get("use_conv_bias")))
    other += (rank + 2 * state) * config.has("StepNorms")
    shape = (2 * inner, inner, inner, config.size("conv_kernel"), inner * state, other)
    return Recurrent(hidden, inner, *shape, bool(config.get("use_bias")), rank, rank + 2 * state)


def _mamba2(config: Config, hidden: int) -> Recurrent:
    heads, state = config.size("mamba_num_heads"), config.size("state_size")
    inner = heads * config.size("mamba_head_dim")
    channels = inner + 2 * config.size("n_groups") * state
    other = 3 * heads + inner + channels * bool(config.get("use_conv_bias"))
    shape = (inner + channels + heads, inner, channels, config.size("conv_kernel"), inner * state)
    return Recurrent(hidden, heads, *shape, other, bool(config.get("use_bias")))


def _gated_delta(config: Config, hidden: int) -> Recurrent:
    key_heads, key_dim = config.size("linear_num_key_heads"), config.size("linear_key_head_dim")
    heads, value_dim = config.size("linear_num_value_heads"), config.size("linear_value_head_dim")
    inner = heads * value_dim
    channels = 2 * key_heads * key_dim + inner
    shape = (channels + inner + 2 * heads, inner, channels, config.size("linear_conv_kernel_dim"))
    return Recurrent(hidden, key_heads, *shape, inner * key_dim, 2 * heads + value_dim)
