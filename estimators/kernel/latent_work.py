"""The work of latent attention's prefill, of an indexer, and of the sparse attention after it."""

import numpy as np

from ...models.base.dtypes import DTYPES
from ...models.base.ops import AttentionOp, FloatOrArray
from ...models.base.sequence_ops import IndexerScores, IndexerTopK, SparseAttention
from ...models.hardware.devices import Device
from .demands import Work, in_whole_waves, padded, share_in_l2, vector_s, wave_sms

_LATENT_TILE_ROWS = 64  # Heads that share a latent entry fill tiles of this many rows.
_GROUPED_TILE_ROWS = 16  # Those that share an ordinary KV head fill one matrix instruction.
_LATENT_ENTRY_VALUES = 576
_L2_SAVING = 0.5  # of the time of a pass over what the kernel before has just written
_SCORING_TILE_ROWS = 128  # A tile of the indexer has all the heads of a few tokens.
_SCORING_TILE_KEYS = 256
_SCORE_INSTRUCTIONS = 2  # Each head's score is rectified, and added to the weighted sum.
_SELECTING_INSTRUCTIONS = 32  # A radix selection counts each score into a histogram, in passes.


def _cache_variant(op: AttentionOp) -> str:
    return "16bit" if DTYPES[op.kv_dtype].bits >= 16 else "kv8"


def _pair_s(op: AttentionOp, device: Device) -> FloatOrArray:
    """Return the whole GPU's seconds for one head's query and one key."""
    return 2 * (op.head_dim + op.value_dim) / device.flops_per_s(op.dtype)


def latent_prefill_work(op: AttentionOp, device: Device) -> Work:
    """With few heads, the kernel waits for the tile at the end of the longest sequence."""
    rows = _LATENT_TILE_ROWS if op.latent else op.query_tile
    sharing = op.heads / op.kv_heads
    tiles = op.batch * op.kv_heads * np.ceil(op.new * sharing / rows)
    diagonal = np.maximum(rows / sharing, _LATENT_TILE_ROWS) / 2  # It is computed whole.
    spread = tiles * (op.pairs / op.new + diagonal)
    longest = np.minimum(tiles, 1) * wave_sms(device) * (op.keys + diagonal)
    # Queries and keys are first rotated and joined, and for an 8-bit cache also quantised.
    # The latent entry is copied into the cache.
    side_values = (op.heads + op.kv_heads) * op.head_dim + 2 * _LATENT_ENTRY_VALUES
    side_bytes = 2 * op.batch * op.new * side_values
    side_bytes = side_bytes * (1 - _L2_SAVING * share_in_l2(op.bytes_moved, device))
    return Work(
        f"{'absorbed' if op.latent else 'expanded'}_attention_prefill/{_cache_variant(op)}",
        arithmetic_s=np.maximum(spread + longest / 2, longest) * rows * _pair_s(op, device),
        memory_s=op.bytes_moved / device.bytes_per_s,
        extra_passes_s=side_bytes / device.bytes_per_s,
        waves=in_whole_waves(tiles, device) / device.sms,
        launches=2,
    )


def scoring_work(op: IndexerScores, device: Device) -> Work:
    """A prompt's tile takes a few tokens past all their keys. A decode splits the keys over SMs."""
    score_s = 2 * op.heads * op.head_dim / device.flops_per_s(op.dtype)
    score_s = score_s + vector_s(_SCORE_INSTRUCTIONS * op.heads, device)
    memory_s = op.bytes_moved / device.bytes_per_s
    if op.decode:
        return Work("indexer_scores_decode/16bit", op.scores * score_s, memory_s)
    tile_tokens = np.maximum(_SCORING_TILE_ROWS // op.heads, 1)
    tiles = in_whole_waves(np.ceil(op.tokens / tile_tokens), device)
    # A tile with the tokens of several sequences passes the keys of each.
    sequences = np.clip(tile_tokens / op.new, 1, op.batch)
    keys = sequences * op.mean_keys + _SCORING_TILE_KEYS / 2
    return Work(
        "indexer_scores/fp8",
        arithmetic_s=tiles * tile_tokens * keys * score_s,
        memory_s=memory_s,
        waves=tiles / device.sms,
    )


def selecting_work(op: IndexerTopK, device: Device) -> Work:
    """One SM chooses for each token."""
    tiles = in_whole_waves(op.tokens, device)
    return Work(
        "indexer_top_k/16bit",
        arithmetic_s=vector_s(_SELECTING_INSTRUCTIONS * tiles * op.mean_keys, device),
        memory_s=op.bytes_moved / device.bytes_per_s,
        waves=tiles / device.sms,
    )


def sparse_work(op: SparseAttention, device: Device) -> Work:
    """A tile has one token's heads, since every token has a list of its own.

    FlashMLA's kernel for an 8-bit cache splits a list over SMs. On Hopper it also works through the
    whole length of a list that is not full.
    """
    rows = _LATENT_TILE_ROWS if op.latent else _GROUPED_TILE_ROWS
    tokens = op.batch * op.new
    tiles = tokens * op.kv_heads * padded(op.heads / op.kv_heads, rows) / rows
    entries = op.pairs / op.new
    variant = _cache_variant(op) if op.decode else "16bit"
    is_dynamic = op.recent or op.tokens_per_entry > 1 or np.isinf(op.window).any()
    if variant == "kv8" and device.architecture == "Hopper" and op.latent and not is_dynamic:
        entries = op.window
    is_split = op.decode and (variant == "kv8" or not op.latent)
    paid_tiles = tiles if is_split else in_whole_waves(tiles, device)
    # A decode's queries are joined from their two parts, and the outputs of its splits are merged.
    side_bytes = op.decode * 4 * tokens * op.heads * (op.head_dim + op.value_dim)
    return Work(
        f"{op.kind}/{variant}",
        arithmetic_s=paid_tiles * rows * entries * _pair_s(op, device),
        memory_s=op.bytes_moved / device.bytes_per_s,
        extra_passes_s=side_bytes / device.bytes_per_s,
        waves=tiles / device.sms,
        launches=3,  # One writes the cache, and one turns the chosen positions into addresses.
    )
