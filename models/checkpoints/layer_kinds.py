"""Which kinds of block each layer of a config has. Families state that in many different ways."""

from ..base.errors import InputError
from .config import CONVENTIONS, Config

MAX_LAYERS = 4096

# The kinds that mix tokens, and then the feed-forward kinds.
FULL, WINDOW, RECURRENT = "full", "window", "recurrent"
MLP, EXPERTS = "mlp", "experts"


def layer_kinds(config: Config) -> list[tuple[str, ...]]:
    """The kinds of each layer: a mixer and a feed-forward block, or in some families just one."""
    mixers = _listed_mixers(config) or _periodic_mixers(config)
    if config.has("OneBlock"):
        return [(kind,) for kind in mixers]
    sparse = _expert_layers(config, len(mixers))
    return [(kind, EXPERTS if index in sparse else MLP) for index, kind in enumerate(mixers)]


def _listed_mixers(config: Config) -> list[str]:
    """The kinds that the config lists layer by layer, if it does."""
    pattern = config.get("hybrid_override_pattern")
    listed = list(pattern) if isinstance(pattern, str) else config.items("layer_types")
    if not listed:
        return []
    allowed = {FULL, WINDOW}
    if "Recurrent" in config.family:
        allowed.add(RECURRENT)
    if config.has("OneBlock"):
        allowed |= {MLP, EXPERTS}
    kinds = CONVENTIONS["layer_types"]
    for name in listed:
        if kinds.get(str(name)) not in allowed:
            raise InputError(
                f"roofcast does not understand layers of type {name!r:.40} in this family, "
                "and will not guess at them. Try the nearest model without them."
            )
    layers = config.optional("num_hidden_layers", MAX_LAYERS)
    if not layers or config.has("OneBlock"):  # the list then decides how many there are
        layers = min(len(listed), MAX_LAYERS)
    if len(listed) != layers:
        raise InputError(f"layer_types lists {len(listed)} of {layers} layers. Mend either.")
    return [kinds[name] for name in listed]


def _periodic_mixers(config: Config) -> list[str]:
    """The kinds that a period or a first index gives."""
    layers = config.size("num_hidden_layers", MAX_LAYERS)
    if "Recurrent" in config.family:
        other = RECURRENT
        period = config.optional("attn_layer_period")
        full = _every(period, config.optional("attn_layer_offset", default=period - 1), layers)
    elif config.has("Windows"):
        other = WINDOW
        period = config.optional("sliding_window_pattern")
        full = (
            _every(period, period - 1, layers)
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
        return config.items("moe_layers")
    if len(kinds := config.items("mlp_layer_types")) == layers:
        return [index for index, kind in enumerate(kinds) if kind == "sparse"]
    period = config.optional("decoder_sparse_step") or 1
    periodic = _every(period, config.optional("expert_layer_offset", default=period - 1), layers)
    first = config.optional("first_k_dense_replace")
    dense = config.items("mlp_only_layers")
    return [index for index in periodic if index >= first and index not in dense]


def _every(period: int, offset: int, layers: int) -> range:
    """The indices that leave `offset` when divided by `period`."""
    return range(offset, layers, period) if 0 <= offset < period else range(0)
