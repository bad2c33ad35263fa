"""The operators that stand beside or in place of dense attention: scans, and sparse attention.

Each works on `batch` sequences that add `new` tokens to `prefix` earlier ones. `decode` says that
the step generates tokens, and so runs the kernels that were written for that.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from .dtypes import value_bytes
from .ops import AttentionOp, FloatOrArray, Op, SequenceOp

SCORE_BYTES = 4  # An indexer's scores, and the positions that it chooses, have 32 bits.


@dataclass(frozen=True, kw_only=True)
class CausalConv(SequenceOp):
    """A depthwise convolution over the last `kernel_size` tokens, with its activation."""

    channels: FloatOrArray
    kernel_size: FloatOrArray

    @property
    def kind(self) -> str:
        return "conv1d_decode" if self.decode else "conv1d_prefill"

    @property
    def flops(self) -> FloatOrArray:
        return 2.0 * self.tokens * self.channels * self.kernel_size

    @property
    def bytes_moved(self) -> FloatOrArray:
        """Each sequence keeps its last inputs, which a decode also reads."""
        kept = (1 + self.decode) * self.batch * (self.kernel_size - 1)
        return (2 * self.tokens + kept + self.kernel_size) * self.channels * self._activation_bytes

    @property
    def footprint_bytes(self) -> FloatOrArray:
        """A decode overwrites what it read."""
        return self.bytes_moved / (1 + self.decode)


@dataclass(frozen=True, kw_only=True)
class Scan(SequenceOp):
    """A recurrence in which each of `heads` keeps a `state_size` x `head_dim` state.

    A token brings each head `head_dim` inputs. It also brings each of `groups` two vectors of
    `state_size`, which write to the state and read from it: the delta rule's key and query, or
    Mamba's B and C. A prompt is scanned in chunks, whose tokens are multiplied at once.
    """

    state_dtype: str
    heads: FloatOrArray
    groups: FloatOrArray
    head_dim: FloatOrArray
    state_size: FloatOrArray
    chunk_size: FloatOrArray = 64
    fused: bool = False  # One kernel scans a prompt, in place of a series of Triton's.
    most_together: FloatOrArray = np.inf  # A larger batch stands for calls of this many sequences.
    state_products: ClassVar[int] = 2  # A token multiplies the state so many times.

    @property
    def state_values(self) -> FloatOrArray:
        """The size of one sequence's state."""
        return self.heads * self.head_dim * self.state_size

    @property
    def token_values(self) -> FloatOrArray:
        """The inputs and outputs of one token."""
        return 2 * (self.heads * self.head_dim + self.groups * self.state_size)

    @property
    def flops(self) -> FloatOrArray:
        return 2.0 * self.state_products * self.tokens * self.state_values

    @property
    def bytes_moved(self) -> FloatOrArray:
        """A prompt leaves one state. A decode reads one and leaves one for each new token, since
        any draft token may be the last that is accepted."""
        states = self.batch * (1 + self.new if self.decode else 1)
        state_bytes = states * self.state_values * value_bytes(self.state_dtype)
        return state_bytes + self.tokens * self.token_values * self._activation_bytes

    @property
    def intermediate_bytes(self) -> FloatOrArray:
        """What a series of kernels hands on: a state for each chunk, and some of each token."""
        states = self.batch * np.ceil(self.new / self.chunk_size) * self.state_values
        return (states + self.tokens * self._handed_values) * self._activation_bytes

    @property
    def _handed_values(self) -> FloatOrArray:
        """A token has a row of its chunk's matrix in each group, in 32 bits."""
        return 2 * self.groups * self.chunk_size

    @property
    def footprint_bytes(self) -> FloatOrArray:
        """A decode overwrites the state that it read."""
        if self.decode:
            return self.bytes_moved - self.batch * self.state_values * value_bytes(self.state_dtype)
        return self.bytes_moved + (not self.fused) * self.intermediate_bytes


@dataclass(frozen=True, kw_only=True)
class DeltaRule(Scan):
    """The gated delta rule, which reads what the state holds for a key before it writes to it."""

    state_products: ClassVar[int] = 3
    channel_decay: bool = False  # Each channel of a key decays at its own rate, as in Kimi's KDA.

    @property
    def kind(self) -> str:
        return "delta_rule_decode" if self.decode else "delta_rule_prefill"

    @property
    def token_values(self) -> FloatOrArray:
        return super().token_values + self.channel_decay * self.heads * self.state_size

    @property
    def _handed_values(self) -> FloatOrArray:
        """Each head has a row of that matrix and of its inverse, a corrected key and two values."""
        return self.heads * (3 * self.chunk_size + self.state_size + 2 * self.head_dim)


@dataclass(frozen=True, kw_only=True)
class MambaScan(Scan):
    """Mamba-2's scan. Mamba-1's has a `chunk_size` of 1, since it takes a token at a time."""

    @property
    def kind(self) -> str:
        return "mamba2_decode" if self.decode else "mamba2_prefill"


@dataclass(frozen=True, kw_only=True)
class IndexerOp(SequenceOp):
    """A step of an indexer, in which each new token has a score for each key up to it."""

    tokens_per_key: int = 1  # So many tokens are pooled into one key.
    most_keys: FloatOrArray = np.inf  # A token scores at most these, if others chose them first.

    @property
    def keys(self) -> FloatOrArray:
        """The keys that a sequence's last token scores."""
        return np.minimum((self.prefix + self.new) / self.tokens_per_key, self.most_keys)

    @property
    def mean_keys(self) -> FloatOrArray:
        """The keys that a new token scores on average."""
        return np.minimum((self.prefix + (self.new + 1) / 2) / self.tokens_per_key, self.most_keys)

    @property
    def scores(self) -> FloatOrArray:
        return self.tokens * self.mean_keys


@dataclass(frozen=True, kw_only=True)
class IndexerScores(IndexerOp):
    """Each token's `heads` score the keys that they share. `dtype` is that of queries and keys."""

    kind: ClassVar[str] = "indexer_scores"
    heads: FloatOrArray
    head_dim: FloatOrArray
    kept_share: float = 1  # It writes so many scores for a token and a key.

    @property
    def flops(self) -> FloatOrArray:
        return 2.0 * self.scores * self.heads * self.head_dim

    @property
    def bytes_moved(self) -> FloatOrArray:
        vectors = self.batch * self.keys + self.tokens * self.heads
        scores_bytes = self.scores * self.kept_share * SCORE_BYTES
        return vectors * self.head_dim * value_bytes(self.dtype) + scores_bytes


@dataclass(frozen=True, kw_only=True)
class IndexerTopK(IndexerOp):
    """Each token chooses the keys with its `top_k` best scores."""

    kind: ClassVar[str] = "indexer_top_k"
    top_k: FloatOrArray

    @property
    def flops(self) -> FloatOrArray:
        return 0.0

    @property
    def bytes_moved(self) -> FloatOrArray:
        return SCORE_BYTES * (self.scores + self.tokens * self.top_k)


@dataclass(frozen=True)
class SparseAttention(AttentionOp):
    """Attention in which each token gathers its own cache entries, at most `window` of them.

    Prompts too attend to the entries as they are cached, since no two tokens share a list.
    """

    tokens_per_entry: int = 1  # So many tokens are pooled into one entry.
    recent: int = 0  # It also attends to so many of the last tokens, from a cache of their own.

    @property
    def kind(self) -> str:
        return "sparse_attention_decode" if self.decode else "sparse_attention"

    @property
    def pairs(self) -> FloatOrArray:
        pooled = self._pairs_within(self.window * self.tokens_per_entry) / self.tokens_per_entry
        return pooled + self._pairs_within(self.recent)

    @property
    def keys(self) -> FloatOrArray:
        """The distinct entries that a sequence reads. Its tokens may all choose different ones."""
        length = self.prefix + self.new
        pooled = np.minimum(length / self.tokens_per_entry, self.new * self.window)
        return pooled + np.minimum(length, self.recent and self.recent + self.new - 1)


@dataclass(frozen=True, kw_only=True)
class SparseLayer(SequenceOp):
    """A whole layer of sparse attention in a decode step, which a benchmark times as one."""

    kind: ClassVar[str] = "sparse_layer_decode"
    attention: SparseAttention
    others: tuple[Op, ...]  # its projections, its norms and its indexer

    @property
    def flops(self) -> FloatOrArray:
        return sum(op.flops for op in (self.attention, *self.others))

    @property
    def bytes_moved(self) -> FloatOrArray:
        return sum(op.bytes_moved for op in (self.attention, *self.others))
