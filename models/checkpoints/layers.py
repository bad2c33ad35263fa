"""Builds each layer's blocks from a config. Every block kind has one reader here."""

import math
from dataclasses import replace
from functools import cache

from ..base.errors import InputError
from ..llm.architecture import Layer
from ..llm.blocks import Attention, Block, Experts, LatentAttention, Mlp, Norm
from ..llm.recurrent import Recurrent
from .config import Config
from .layer_kinds import EXPERTS, FULL, MAX_LAYERS, MLP, RECURRENT, layer_kinds

_MAX_HEADS = 4096


def read_stack(config: Config) -> tuple[Layer, ...]:
    """Every layer of the model, in order."""
    norm = read_norm(config)

    @cache
    def layer(kinds: tuple[str, ...]) -> Layer:
        blocks = (block for kind in kinds for block in _blocks(config, kind))
        return (*blocks, *[norm] * _norms_per_layer(config))

    stack = tuple(map(layer, layer_kinds(config)))
    if not config.has("Seq2Seq"):
        return stack
    # A decoder's layer also attends to the encoder's output, and caches both.
    cached = replace(_attention(config, is_full=True), cached=True)
    decoder_layers = config.optional("num_decoder_layers", MAX_LAYERS) or len(stack)
    return stack + ((cached, cached, _mlp(config), norm, norm, norm),) * decoder_layers


def _blocks(config: Config, kind: str) -> list[Block]:
    """The blocks that one of a layer's kinds stands for in this family."""
    if kind == MLP:
        return [_mlp(config)]
    if kind == EXPERTS:
        return _experts(config)
    if kind == RECURRENT:
        return [_RECURRENT_READERS[config.family["Recurrent"]](config)]
    if config.has("Latent"):
        return [_latent_attention(config)]
    return [_attention(config, is_full=kind == FULL)]


def read_norm(config: Config) -> Norm:
    """The norm that the model uses throughout."""
    return Norm(config.hidden, config.trait("NormVectors") + (config.get("no_bias") is False))


def _norms_per_layer(config: Config) -> int:
    """Attention and an MLP that run side by side, as in Falcon, may share one norm."""
    if count := config.optional("num_ln_in_parallel_attn", largest=2):
        return count
    is_shared = config.get("parallel_attn") and not config.get("new_decoder_architecture")
    return 1 if is_shared else int(config.trait("Norms") + 4 * config.has("ExpertsBesideMlp"))


def _attention(config: Config, is_full: bool) -> Attention:
    heads = config.size("num_attention_heads", _MAX_HEADS)
    kv_heads = config.optional("num_key_value_heads") or heads
    if config.has("MultiQuery") and not config.get("new_decoder_architecture"):
        kv_heads = 1
    head_dim = config.optional("head_dim") or config.hidden // heads
    # Gemma 4 gives its full layers another shape than its windowed ones.
    if is_full:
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
    return Attention(
        config.hidden,
        heads,
        kv_heads,
        head_dim,
        window=None if is_full else config.optional("sliding_window") or None,
        qkv_bias=config.has("QkvBias"),
        output_bias=config.has("OutputBias"),
        qk_norm_values=normed_heads * head_dim,
        sinks=config.has("Sinks"),
        gated=config.has("OutputGate"),
        keys_are_values=keys_are_values,
        cached=config.is_decoder,
    )


def _latent_attention(config: Config) -> LatentAttention:
    return LatentAttention(
        config.hidden,
        heads=config.size("num_attention_heads", _MAX_HEADS),
        query_rank=config.optional("q_lora_rank"),
        latent_rank=config.size("kv_lora_rank"),
        key_dim=config.size("qk_nope_head_dim"),
        rotary_dim=config.size("qk_rope_head_dim"),
        value_dim=config.size("v_head_dim"),
        index_heads=config.optional("index_n_heads"),
        index_dim=config.optional("index_head_dim"),
        window=config.optional("index_topk") or None,
        bias=config.has("QkvBias"),
    )


def _mlp(config: Config) -> Mlp:
    width = config.optional("intermediate_size_mlp") or config.optional("intermediate_size")
    ratio = config.trait("MlpRatio")
    if not width and type(ratio) in (int, float) and 1 <= ratio <= 64:
        width = int(ratio * config.hidden)
    gated = config.has("Gated") or str(config.get("feed_forward_proj")).startswith("gated")
    return Mlp(
        config.hidden, width or config.size("intermediate_size"), gated, config.has("MlpBias")
    )


def _experts(config: Config) -> list[Block]:
    """The routed experts, and any shared expert or dense MLP that runs beside them."""
    width = config.optional("moe_intermediate_size") or config.size("intermediate_size")
    experts = config.size("num_experts")
    routed = Experts(
        config.hidden,
        width,
        experts,
        top_k=config.size("num_experts_per_tok", largest=experts),
        gated=config.has("Gated"),
        bias=config.has("ExpertBias"),
        shared_gate=config.has("SharedGate"),
        scaled=config.has("ExpertsBesideMlp"),
    )
    blocks: list[Block] = [routed]
    stated_width = config.optional("shared_expert_intermediate_size")
    if shared_width := stated_width or width * config.optional("n_shared_experts"):
        blocks.append(Mlp(config.hidden, shared_width, routed.gated, role="shared_experts"))
    if config.has("ExpertsBesideMlp"):
        blocks.append(_mlp(config))
    return blocks


def _mamba(config: Config) -> Recurrent:
    inner = (
        config.optional("mamba_expand") * config.hidden
        or config.optional("intermediate_size")
        or config.size("expand") * config.hidden
    )
    state = config.size("state_size")
    is_auto = config.get("time_step_rank") in (None, "auto")
    step_rank = math.ceil(config.hidden / 16) if is_auto else config.size("time_step_rank")
    step_outputs = step_rank + 2 * state  # the step size, B and C
    per_channel = state + 1 + bool(config.get("use_conv_bias"))  # A, D and the convolution's bias
    return Recurrent(
        config.hidden,
        heads=inner,
        projected=2 * inner,  # the scan's input, and a gate
        inner=inner,
        conv_channels=inner,
        conv_kernel=config.size("conv_kernel"),
        state_values=inner * state,
        other_values=inner * per_channel + step_outputs * config.has("StepNorms"),
        bias=bool(config.get("use_bias")),
        step_rank=step_rank,
        step_outputs=step_outputs,
    )


def _mamba2(config: Config) -> Recurrent:
    heads = config.size("mamba_num_heads")
    state = config.size("state_size")
    inner = heads * config.size("mamba_head_dim")
    channels = inner + 2 * config.size("n_groups") * state  # the scan's input, B and C
    return Recurrent(
        config.hidden,
        heads,
        projected=inner + channels + heads,  # a gate, the convolution's input, and step sizes
        inner=inner,
        conv_channels=channels,
        conv_kernel=config.size("conv_kernel"),
        state_values=inner * state,
        other_values=3 * heads + inner + channels * bool(config.get("use_conv_bias")),
        bias=bool(config.get("use_bias")),
    )


def _gated_delta(config: Config) -> Recurrent:
    key_heads = config.size("linear_num_key_heads")
    key_dim = config.size("linear_key_head_dim")
    value_heads = config.size("linear_num_value_heads")
    value_dim = config.size("linear_value_head_dim")
    inner = value_heads * value_dim
    channels = 2 * key_heads * key_dim + inner  # queries, keys and values
    return Recurrent(
        config.hidden,
        key_heads,
        projected=channels + inner + 2 * value_heads,  # with a gate, and two scalars a head
        inner=inner,
        conv_channels=channels,
        conv_kernel=config.size("linear_conv_kernel_dim"),
        state_values=inner * key_dim,
        other_values=2 * value_heads + value_dim,
    )


_RECURRENT_READERS = {"mamba": _mamba, "mamba2": _mamba2, "gated_delta": _gated_delta}
