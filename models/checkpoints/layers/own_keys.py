"""The keys whose values differ from layer to layer. A layer's readers see them as the config's.

Most are a config's own keys, such as `intermediate_size`. These exist only here:

    absent_kinds       the kinds of block that were pruned from the layer
    compress_ratio     the tokens of a pooled entry, or 0 where the layer reads none
    is_indexed         it reads only the pooled entries that an indexer selects
    shares_cache       it reads an earlier layer's pooled entries and indexer keys
    index_candidates   the most keys that its indexer scores
    ngram_rows         the rows of its n-gram table
"""

from collections.abc import Iterator, Mapping
from typing import Any

from ...base.errors import InputError
from ...base.units import round_up
from ..config import Config, as_table, not_understood, whole_number
from .kinds import FULL, MLP, by_layer

_OwnKeys = Iterator[tuple[int, Mapping[str, Any]]]  # a layer's index, with some of its keys

_PER_LAYER_KEYS = ("head_dim", "num_attention_heads", "num_key_value_heads", "intermediate_size")
_NAS_UNKNOWN = ("replace_with_linear", "sparsify", "window_length", "num_sink_tokens", "moe")
_NAS_WIDTH_MULTIPLE = 256


def own_keys(config: Config, layers: int) -> list[dict[str, Any]]:
    """The keys of each layer, and last those of the first prediction layer."""
    keys: list[dict[str, Any]] = [{} for _ in range(layers + 1)]
    for rule in (_stated, _pruned, _shared_indexers, _pooling, _ngrams):
        for index, own in rule(config, layers):
            keys[index] |= own
    return keys


def _stated(config: Config, layers: int) -> _OwnKeys:
    """Transformers writes the keys in which a layer differs under its index."""
    for index, own in as_table(config.get("per_layer_config")).items():
        if unknown := as_table(own).keys() - _PER_LAYER_KEYS:
            raise not_understood(
                f"per_layer_config.{index:.9}.{min(unknown):.40}", own[min(unknown)]
            )
        if not (index.isdecimal() and len(index) < 9 and int(index) < layers):
            raise InputError(
                f"per_layer_config has a layer {index!r:.40} of {layers}. Mend either."
            )
        yield int(index), as_table(own)


def _pruned(config: Config, layers: int) -> _OwnKeys:
    """An architecture search gave each layer its own sizes, and dropped some of its blocks."""
    for index, parts in enumerate(by_layer(config, "block_configs", layers)):
        attention, ffn = (as_table(as_table(parts).get(name)) for name in ("attention", "ffn"))
        for key in _NAS_UNKNOWN:
            if value := attention.get(key) or ffn.get(key):
                raise not_understood(f"{key} in block_configs", value)
        absent = [kind for kind, part in ((FULL, attention), (MLP, ffn)) if part.get("no_op")]
        own: dict[str, Any] = {"absent_kinds": absent}
        if FULL not in absent:
            heads = config.size("num_attention_heads")
            group = whole_number("n_heads_in_group", attention.get("n_heads_in_group"), heads)
            own["num_key_value_heads"] = heads / max(group, 1)
        if MLP not in absent:
            own["intermediate_size"] = ffn.get("intermediate_size") or _nas_width(config, ffn)
        yield index, own


def _nas_width(config: Config, ffn: Mapping[str, Any]) -> int:
    """The factor is that of an MLP with two matrices, and a gated one has three."""
    factor: Any = ffn.get("ffn_mult")
    if type(factor) not in (int, float) or not 0 < factor <= 1024:
        raise InputError(f"ffn_mult is {factor!r:.40}. Give a number above 0, up to 1,024.")
    return round_up(int(2 * factor * config.hidden / 3), _NAS_WIDTH_MULTIPLE)


def _shared_indexers(config: Config, layers: int) -> _OwnKeys:
    """A layer with no indexer reads the tokens that the last indexer selected."""
    period = config.optional("index_topk_freq") or 1
    offset = config.optional("index_skip_topk_offset", default=2)
    periodic = ["S" if max(index - offset + 1, 0) % period else "F" for index in range(layers)]
    for index, kind in enumerate(by_layer(config, "indexer_types", layers, "F") or periodic):
        if kind in ("shared", "S"):
            yield index, {"index_n_heads": 0}
        elif kind not in ("full", "F"):
            raise not_understood("indexer_types", kind)


def _pooling(config: Config, layers: int) -> _OwnKeys:
    """Which layers pool their cache, select from it, or use an earlier layer's."""
    if not config.has("Pooled"):
        return
    names = by_layer(config, "layer_types", layers, "sliding_attention")
    ratios = [config.optional(f"compress_rates.{name}") for name in names]
    if not (ratios := ratios or by_layer(config, "compress_ratios", layers, 0)):
        raise InputError("compress_ratios is missing. Copy the model's config.json again.")
    for index, ratio in enumerate(ratios):
        own = {"compress_ratio": whole_number("compress_ratios", ratio)}
        if not config.has("SharedCaches"):
            sparse_ratio = config.size("compress_rates.compressed_sparse_attention")
            yield index, own | {"is_indexed": ratio == sparse_ratio}
            continue
        own["is_indexed"] = ratio > 0
        own["shares_cache"] = index not in config.indices("kv_source_layer_ids")
        if index not in config.indices("index_source_layer_ids"):
            own["index_n_heads"] = 0
        blocks = config.optional("candidate_topk_blocks")
        if blocks and index > config.optional("candidate_source_layer_id", default=layers):
            own["index_candidates"] = blocks * config.size("candidate_block_size")
        yield index, own


def _ngrams(config: Config, layers: int) -> _OwnKeys:
    indices = config.indices("engram_layer_ids")
    rows = config.items("engram_num_embeddings")
    if indices and (len(indices) != len(rows) or max(indices) >= layers):
        raise InputError(
            f"engram_layer_ids must name one of the {layers} layers for each entry of "
            "engram_num_embeddings. Mend either."
        )
    for index, count in zip(indices, rows, strict=False):
        yield index, {"ngram_rows": whole_number("engram_num_embeddings", count, 2**40)}
