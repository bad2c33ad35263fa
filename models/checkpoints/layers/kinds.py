"""Which kinds of block each layer of a config has. Families state that in many different ways.

Every list here has one more entry than the model has layers, for its first prediction layer.
"""

from typing import Any

from ...base.errors import InputError
from ..config import CONVENTIONS, Config

MAX_LAYERS = 4096

# The kinds that mix tokens, and then the feed-forward kinds.
FULL, WINDOW, SPARSE, POOLED, RECURRENT = "full", "window", "sparse", "pooled", "recurrent"
MLP, EXPERTS = "mlp", "experts"

Kinds = tuple[str, ...]


def layer_kinds(config: Config) -> list[Kinds]:
    """The kinds of each layer: a mixer and a feed-forward block, or in some families just one.

    The last entry is empty if the model has no prediction layer.
    """
    pattern = _pattern(config, "layer_types")[:MAX_LAYERS] if config.has("OneBlock") else []
    layers = len(pattern) or config.optional("num_hidden_layers", MAX_LAYERS)
    layers = layers or len(config.items("layer_types")[:MAX_LAYERS])
    layers = layers or config.size("num_hidden_layers")
    mixers = _named(config, pattern or by_layer(config, "layer_types", layers))
    mixers = mixers or _marked_mixers(config, layers) or _periodic_mixers(config, layers + 1)
    predicts = config.optional("num_nextn_predict_layers") > 0
    if config.has("OneBlock"):
        predicting = _named(config, _pattern(config, "mtp_layer_types")) if predicts else []
        return [*((kind,) for kind in mixers[:layers]), tuple(predicting)]
    if mixers[-1] == RECURRENT:  # The prediction layers of hybrid models have attention.
        mixers[-1] = FULL
    sparse = _expert_layers(config, layers)
    kinds = [(kind, EXPERTS if index in sparse else MLP) for index, kind in enumerate(mixers)]
    return [*kinds[:layers], kinds[layers] if predicts else ()]


def by_layer(config: Config, key: str, layers: int, prediction: Any = None) -> list[Any]:
    """A key's entry for each layer, or none if the config does not list them.

    The list may go on into the prediction layers. If not, they have `prediction`, or else the
    last layer's entry.
    """
    if not (listed := _pattern(config, key)):
        return []
    if not layers <= len(listed) <= layers + config.optional("num_nextn_predict_layers"):
        raise InputError(f"{key} lists {len(listed)} of {layers} layers. Mend either.")
    usual = listed[-1] if prediction is None else prediction
    return [*listed, *config.items(f"mtp_{key}"), usual][: layers + 1]


def _pattern(config: Config, key: str) -> list[Any]:
    """A list, which may be written as a string with a letter for each entry."""
    letters = config.get(key)
    return list(letters) if isinstance(letters, str) else config.items(key)


def _named(config: Config, names: list[Any]) -> list[str]:
    """The kinds that these entries of `layer_types` mean."""
    is_allowed = {
        FULL: True,
        WINDOW: True,
        SPARSE: config.has("Indexer"),
        POOLED: config.has("Pooled"),
        RECURRENT: "Recurrent" in config.family,
        **dict.fromkeys((MLP, EXPERTS), config.has("OneBlock")),
    }
    kinds = CONVENTIONS["layer_types"]
    for name in names:
        if not is_allowed.get(kinds.get(str(name))):
            raise _unknown_type(name)
    return [kinds[name] for name in names]


def _unknown_type(name: Any) -> InputError:
    return InputError(
        f"roofcast does not understand layers of type {name!r:.40} in this family, "
        "and will not guess at them. Try the nearest model without them."
    )


def _marked_mixers(config: Config, layers: int) -> list[str]:
    """The kinds that a list of flags or of indices gives, if the config has one."""
    if flags := by_layer(config, "hybrid_layer_pattern", layers):
        return [WINDOW if flag else FULL for flag in flags]
    if flags := by_layer(config, "sparse_attention_config.sparse_attention_freq", layers):
        return [SPARSE if flag else FULL for flag in flags]
    if full := config.items("linear_attn_config.full_attn_layers"):
        first = config.trait("FirstLayer")
        return [FULL if index + first in full else RECURRENT for index in range(layers + 1)]
    return []


def _periodic_mixers(config: Config, layers: int) -> list[str]:
    """The kinds that a period or a first index gives."""
    if "Recurrent" in config.family:
        other = RECURRENT
        period = config.optional("attn_layer_period")
        full = _every(period, config.optional("attn_layer_offset", default=period - 1), layers)
    elif config.has("Windows"):
        other = WINDOW
        period = config.optional("sliding_window_pattern")
        full = (
            _every(period, config.optional("sliding_window_offset", default=period - 1), layers)
            if period
            else range(config.optional("max_window_layers"))
        )
    else:
        return [FULL] * layers
    return [FULL if index in full else other for index in range(layers)]


def _expert_layers(config: Config, layers: int) -> list[int]:
    """The indices of the layers that have experts in place of a dense MLP."""
    if not config.has("Experts") or config.get("num_experts") in config.family["DenseWith"]:
        return []
    if config.get("moe_layers") is not None:
        return config.indices("moe_layers")
    if names := by_layer(config, "mlp_layer_types", layers):
        kinds = CONVENTIONS["mlp_layer_types"]
        if unknown := [name for name in names if str(name) not in kinds]:
            raise _unknown_type(unknown[0])
        return [index for index, name in enumerate(names) if kinds[name] == EXPERTS]
    if isinstance(config.get("moe_layer_freq"), list):
        return [i for i, flag in enumerate(by_layer(config, "moe_layer_freq", layers)) if flag]
    period = config.optional("decoder_sparse_step") or 1
    offset = config.optional("expert_layer_offset", default=period - 1)
    first = config.optional("first_k_dense_replace")
    dense = config.items("mlp_only_layers")
    return [i for i in _every(period, offset, layers + 1) if i >= first and i not in dense]


def _every(period: int, offset: int, layers: int) -> range:
    """The indices that leave `offset` when divided by `period`."""
    return range(offset, layers, period) if 0 <= offset < period else range(0)
