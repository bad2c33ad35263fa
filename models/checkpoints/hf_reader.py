"""Reads a Hugging Face config.json into an architecture."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from ..base.dtypes import DTYPE_ALIASES
from ..llm.architecture import Architecture, Checkpoint, Layer, Vision
from ..llm.attention import Attention, LatentAttention
from ..llm.blocks import Block, Embedding
from ..llm.sparse import PooledAttention
from .config import CONVENTIONS, Config, as_table, not_understood, whole_number
from .layers.stack import read_outer, read_stack
from .quantisation import group_size, stored_precision
from .towers import pooling_task, read_towers


def read_config(document: Mapping[str, Any], name: str, source: str) -> Architecture:
    """The model that a parsed config.json describes. What is not understood raises InputError."""
    config = Config(document)
    _refuse_unknown_parts(config)
    stack, prediction_layer = read_stack(config)
    towers = read_towers(config, document)
    outer = [*read_outer(config), *filter(None, towers.values())]
    caveats = [f"The {part} of {name} is not counted." for part, n in towers.items() if n is None]
    if config.has("SharedCaches"):
        caveats.append(
            f"Prompts of {name} are timed through every layer. vLLM and SGLang run only their "
            "last tokens through the layers from the last shared cache on, so long ones may take "
            "half the time."
        )
    return replace(
        assemble(config, document, name, source, _embedding(config), stack, outer),
        caveats=tuple(caveats),
        prediction_layer=prediction_layer,
    )


def assemble(
    config: Config,
    document: Mapping[str, Any],
    name: str,
    source: str,
    embedding: Embedding,
    stack: tuple[Layer, ...],
    outer: Sequence[Block],
) -> Architecture:
    """A model of these blocks, with all else that its config says, such as its weights' types."""
    context = config.optional("max_position_embeddings")
    if not config.has("Tokens"):  # an image's patches, and a class token
        context = (config.size("image_size") // config.size("patch_size")) ** 2 + 1
    state_dtype = config.get("mamba_ssm_dtype") or config.get("mamba_ssm_cache_dtype")
    return Architecture(
        name,
        source,
        embedding,
        stack,
        tuple(outer),
        context=context or None,
        precision=stored_precision(config, stack),
        is_decoder=config.is_decoder,
        pooling=pooling_task(config),
        rotary_values=context * _rotary_width(config, stack),
        remote_code=config.has("RemoteCode"),
        fills_masks=not config.is_decoder
        and any(str(each).endswith("ForMaskedLM") for each in config.items("architectures")),
        model_type=config.model_type,
        vision=_vision(as_table(document.get("vision_config"))),
        state_dtype=DTYPE_ALIASES.get(str(state_dtype)),
        checkpoint=_checkpoint(config),
        fp32_norms=config.has("Fp32Norms"),
        capped_logits=bool(config.get("final_logit_softcapping")),
        clamped_experts=bool(config.get("swiglu_limit")),
        capped_scores=bool(config.get("attn_logit_softcapping")),
        stepwise_gelu=config.get("hidden_act") == "gelu_new",
        attention_dropout=bool(config.get("attention_dropout")),
        residual_dropout=bool(config.get("resid_pdrop")),
        fused_matrices=("qkv",) * config.has("FusedQkv")
        + ("mlp_up",) * config.has("FusedGate")
        + ("experts_up",) * config.has("FusedExpertGate"),
    )


def _refuse_unknown_parts(config: Config) -> None:
    """Refuse the variants of a known family that have parts with no block kind."""
    has_part = {key: config.get(key) for key in CONVENTIONS["unsupported_keys"]} | {
        "word_embed_proj_dim": config.optional("word_embed_proj_dim") not in (0, config.hidden),
        "moe_layer_freq": config.get("moe_layer_freq") not in (None, 1)
        and not isinstance(config.get("moe_layer_freq"), list),
        "position_embedding_type": str(config.get("position_embedding_type")).startswith("relat"),
        "gating": config.has("HeadGate") and config.get("gating") not in (None, True, "per-head"),
    }
    for trait, keys in CONVENTIONS["keys_of_traits"].items():
        if not config.family.get(trait):
            has_part |= {key: config.get(key) for key in keys}
    if key := next(filter(has_part.get, has_part), None):
        raise not_understood(key, config.get(key))


def _embedding(config: Config) -> Embedding:
    positions = config.size("max_position_embeddings") if config.has("Positions") else 0
    return Embedding(
        config.hidden,
        vocabulary=config.size("vocab_size") if config.has("Tokens") else 0,
        tied=config.has("Tied") or pooling_task(config) is not None,  # or it has no output layer
        output_bias=config.has("HeadBias"),
        positions=positions + config.trait("PositionOffset"),
    )


def _vision(tower: Mapping[str, Any]) -> Vision | None:
    sizes = (whole_number(key, tower.get(key) or 0) for key in ("num_hidden_layers", "hidden_size"))
    return Vision(*sizes) if tower else None


def _rotary_width(config: Config, stack: tuple[Layer, ...]) -> int:
    """The rotary table's values for each token of the context. Linear scaling lengthens the table
    by its factor."""
    blocks = set(chain.from_iterable(stack))
    latent = (block for block in blocks if isinstance(block, LatentAttention | PooledAttention))
    widths = [] if config.get("mla_use_nope") else [block.rotary_dim for block in latent]
    if not config.has("Positions"):
        widths += [block.head_dim for block in blocks if isinstance(block, Attention)]
    scaling = as_table(config.get("rope_scaling"))
    is_scaled = scaling.get("rope_type") == "linear" and scaling.get("factor") in range(1, 1025)
    return max(widths, default=0) * (int(scaling["factor"]) if is_scaled else 1)


def _checkpoint(config: Config) -> Checkpoint:
    scheme = as_table(config.get("quantization_config"))
    rope = as_table(config.get("rope_scaling") or config.get("rope_parameters"))
    rope_type = str(rope.get("rope_type") or rope.get("type") or "").removeprefix("default")
    theta = rope.get("rope_theta") or config.get("rope_theta")
    has_other_context = any(map(config.get, CONVENTIONS["other_context_keys"]))
    return Checkpoint(
        quant_method=str(scheme.get("quant_method") or "modelopt") if scheme else "",
        group_size=group_size(scheme),
        rope_type=rope_type,
        rope_theta=theta if isinstance(theta, int | float) else None,
        has_plain_context=rope_type in CONVENTIONS["plain_rope_types"] and not has_other_context,
    )
