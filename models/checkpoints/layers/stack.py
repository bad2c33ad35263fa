"""Puts each layer together from the readers of its blocks."""

import math
from dataclasses import replace

from ...llm.architecture import Layer
from ...llm.blocks import Block, Norm
from ...llm.residual import AttentionResidual, HyperConnection, NgramMemory
from ..config import Config
from .attention import read_attention, read_block_sparse, read_latent, read_pooled
from .feed_forward import read_experts, read_mlp
from .kinds import EXPERTS, FULL, MAX_LAYERS, MLP, RECURRENT, SPARSE, Kinds, layer_kinds
from .own_keys import own_keys
from .recurrent import read_recurrent

_MAX_STREAMS = 64


def read_stack(config: Config) -> tuple[tuple[Layer, ...], Layer]:
    """Every layer of the model in order, and its first prediction (MTP) layer or else ()."""
    *kinds, predicting = layer_kinds(config)
    *keys, prediction_keys = own_keys(config, len(kinds))
    read: dict[str, Layer] = {}  # Most layers are alike, and are read once.
    stack: tuple[Layer, ...] = ()
    for each_kinds, each_keys in zip(kinds, keys, strict=True):
        if (name := repr((each_kinds, each_keys))) not in read:
            read[name] = _layer(config.with_keys(each_keys), each_kinds)
        stack += (read[name],)
    if config.has("Seq2Seq"):
        return stack + _decoder_layers(config, len(stack)), ()
    return stack, _layer(config.with_keys(prediction_keys), predicting) if predicting else ()


def read_norm(config: Config) -> Norm:
    """The norm that the model uses throughout."""
    return Norm(config.hidden, config.trait("NormVectors") + (config.get("no_bias") is False))


def read_outer(config: Config) -> list[Block]:
    """The blocks before and after the layers, but for the embedding."""
    norms = config.has("EmbeddingNorm") + config.has("FinalNorm") * (1 + config.has("Seq2Seq"))
    blocks: list[Block] = [read_norm(config)] * norms
    if config.has("StreamHead"):
        blocks.append(HyperConnection(config.hidden, _streams(config), is_final=True))
    if sources := _residual_sources(config):
        blocks.append(AttentionResidual(config.hidden, sources))
    return blocks


def _layer(config: Config, kinds: Kinds) -> Layer:
    kept = [kind for kind in kinds if kind not in config.items("absent_kinds")]
    blocks = [block for kind in kept for block in _blocks(config, kind)]
    norms = len(kept) if config.has("OneBlock") or len(kept) < len(kinds) else _norms(config)
    blocks += [read_norm(config)] * norms
    if config.has("Streams"):
        blocks += [HyperConnection(config.hidden, _streams(config))] * len(kept)
    if sources := _residual_sources(config):  # They grow from 2. Each layer is given the mean.
        blocks += [AttentionResidual(config.hidden, (2 + sources) // 2)] * len(kept)
    if rows := config.optional("ngram_rows", largest=2**40):
        blocks.append(_ngram_memory(config, rows))
    return tuple(blocks) or (Block(config.hidden),)


def _blocks(config: Config, kind: str) -> list[Block]:
    """The blocks that one of a layer's kinds stands for in this family."""
    if kind == MLP:
        return [read_mlp(config)]
    if kind == EXPERTS:
        return read_experts(config)
    if kind == RECURRENT:
        return [read_recurrent(config)]
    if config.has("Pooled"):
        return read_pooled(config)
    if config.has("Latent"):
        return read_latent(config)
    if kind == SPARSE:
        return read_block_sparse(config)
    return [read_attention(config, is_full=kind == FULL)]


def _norms(config: Config) -> int:
    """Attention and an MLP that run side by side, as in Falcon, may share one norm."""
    if count := config.optional("num_ln_in_parallel_attn", largest=2):
        return count
    is_shared = config.get("parallel_attn") and not config.get("new_decoder_architecture")
    return 1 if is_shared else int(config.trait("Norms") + 4 * config.has("ExpertsBesideMlp"))


def _streams(config: Config) -> int:
    return config.size("hc_mult", _MAX_STREAMS) if config.has("Streams") else 1


def _residual_sources(config: Config) -> int:
    """What the last attention residual mixes: the embedding, and each block of layers."""
    if not (block_layers := config.optional("attn_res_block_size")):
        return 0
    return 1 + math.ceil(config.size("num_hidden_layers") / block_layers)


def _ngram_memory(config: Config, rows: int) -> NgramMemory:
    """Each head hashes every n-gram of two tokens or more."""
    lookups = (config.size("engram_max_ngram_size") - 1) * config.size("engram_n_heads")
    row_width = config.size("engram_head_dim")
    return NgramMemory(config.hidden, rows, row_width, lookups, _streams(config))


def _decoder_layers(config: Config, encoder_layers: int) -> tuple[Layer, ...]:
    """A decoder's layer also attends to the encoder's output, and caches both."""
    cached = replace(read_attention(config, is_full=True), cached=True)
    layers = config.optional("num_decoder_layers", MAX_LAYERS) or encoder_layers
    return ((cached, cached, read_mlp(config), *[read_norm(config)] * 3),) * layers
