"""A Hugging Face config into an architecture."""

from collections.abc import Mapping
from typing import Any

from ..base.dtypes import DTYPE_ALIASES
from ..base.errors import InputError
from ..llm.architecture import Architecture, Layer, Vision
from ..llm.blocks import Attention, Block, Embedding, LatentAttention, Tower
from .config import Config, whole_number
from .launch_facts import read_checkpoint
from .layers import read_norm, read_stack
from .quantisation import stored_precision
from .towers import part_parameters


def read_config(document: Mapping[str, Any], name: str, source: str) -> Architecture:
    config = Config(document)
    hidden = config.size("hidden_size")
    _refuse_unknown_parts(config, hidden)
    stack = read_stack(config, hidden)
    norms = config.has("EmbeddingNorm") + config.has("FinalNorm") * (1 + config.has("Seq2Seq"))
    parts, caveats = _parts(config, document, hidden)
    context = config.optional("max_position_embeddings") or None
    if not config.has("Tokens"):  # an image's patches, and a class token
        context = (config.size("image_size") // config.size("patch_size")) ** 2 + 1
    return Architecture(
        name,
        source,
        _embedding(config, hidden),
        stack,
        outer=(*[read_norm(config, hidden)] * norms, *parts),
        context=context,
        precision=stored_precision(config, stack),
        is_decoder=not config.has("Encoder"),
        rotary_values=(context or 0) * _rotary_width(config, stack),
        remote_code=config.has("RemoteCode"),
        caveats=tuple(f"The {part} of {name} is not counted." for part in caveats),
        fills_masks=config.has("Encoder")
        and any(str(own).endswith("ForMaskedLM") for own in config.items("architectures") or []),
        model_type=config.get("model_type").removesuffix("_text"),
        vision=_vision(document),
        state_dtype=DTYPE_ALIASES.get(
            str(config.get("mamba_ssm_dtype") or config.get("mamba_ssm_cache_dtype"))
        ),
        checkpoint=read_checkpoint(document),
    )


def _vision(document: Mapping[str, Any]) -> Vision | None:
    if not isinstance(tower := document.get("vision_config"), dict) or not tower:
        return None
    keys = ("num_hidden_layers", "hidden_size")
    return Vision(*(whole_number(key, tower.get(key) or 0) for key in keys))


def _refuse_unknown_parts(config: Config, hidden: int) -> None:
    """Variants of a known family that have parts with no block kind."""
    found = {
        "word_embed_proj_dim": config.optional("word_embed_proj_dim") not in (0, hidden),
        "moe_layer_freq": config.get("moe_layer_freq") not in (None, 1),
        "indexer_types": any(kind != "full" for kind in config.items("indexer_types") or []),
        "position_embedding_type": str(config.get("position_embedding_type")).startswith("relat"),
    }
    unknown = (
        "add_cross_attention",
        "qk_layernorm",
        "hidden_size_per_layer_input",
        "num_kv_shared_layers",
        "moe_latent_size",
    )
    for key in (*unknown, *found):
        if found.get(key, config.get(key)):
            raise InputError(
                f"roofcast does not understand a model with {key} = {config.get(key)!r:.40}, "
                "and will not guess at it. Try the nearest model without that part."
            )


def _embedding(config: Config, hidden: int) -> Embedding:
    positions = config.size("max_position_embeddings") if config.has("Positions") else 0
    return Embedding(
        hidden,
        config.size("vocab_size") if config.has("Tokens") else 0,
        tied=config.has("Tied"),
        output_bias=config.has("HeadBias"),
        positions=positions + config.trait("PositionOffset"),
    )


def _parts(
    config: Config, document: Mapping[str, Any], hidden: int
) -> tuple[list[Block], list[str]]:
    """Towers and heads, and the names of those that are not described."""
    counts: dict[str, int | None] = {}
    if isinstance(vision := document.get("vision_config"), dict):
        counts["vision tower"] = part_parameters(str(document.get("model_type")), vision, hidden)
    if document.get("audio_config"):
        counts["audio tower"] = None
    if config.has("Encoder"):
        classes = config.items("architectures") or [config.family["Encoder"]]
        counts["head"] = part_parameters(str(classes[0]).removeprefix("XLM"), config.values)
    towers: list[Block] = [Tower(hidden, count) for count in counts.values() if count]
    return towers, [part for part, count in counts.items() if count is None]


def _rotary_width(config: Config, stack: tuple[Layer, ...]) -> int:
    """Values for each position. Linear scaling multiplies the positions in the table."""
    blocks = {block for layer in set(stack) for block in layer}
    widths = [
        b.head_dim for b in blocks if isinstance(b, Attention) and not config.has("Positions")
    ]
    widths += [b.rotary_dim for b in blocks if isinstance(b, LatentAttention)]
    scaling = config.get("rope_scaling")
    is_linear = isinstance(scaling, dict) and scaling.get("rope_type") == "linear"
    factor = scaling.get("factor") if is_linear else 1
    return max(widths, default=0) * (int(factor) if factor in range(1, 1025) else 1)
