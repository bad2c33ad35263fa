"""The block kinds with which attention reads less than every token: indexers and pooled caches.

Each keeps one cache. A layer that shares an earlier layer's selection has no `Indexer`, and one
that reads an earlier layer's pooled entries has no `Compressor`.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

from ..base.dtypes import Precision
from ..base.ops import Op
from ..base.sequence_ops import IndexerScores, IndexerTopK, SparseAttention
from .blocks import AttentionShape, Block, BlockState, Matrix, ParallelConfig, SavedActivations


@dataclass(frozen=True)
class Compressor(Block):
    """It pools each group of tokens into one cache entry, as a mean that a gate weighs.

    Every GPU runs it whole and holds all of its entries.
    """

    all_reduces: ClassVar[bool] = False
    width: int  # of an entry
    tokens_per_entry: int
    overlaps: bool = False  # an entry also pools the group before its own
    position_bias: bool = False  # the gate has a learned bias for each place in a group
    norm_vectors: int = 1  # 1 for an RMSNorm on each entry, and 2 for a LayerNorm
    index: bool = False  # the entries are the keys of the layer's `Indexer`

    @property
    def _projected(self) -> int:
        """A token's values and their gates. An entry of one token needs no gate."""
        return (1 + (self.tokens_per_entry > 1)) * (1 + self.overlaps) * self.width

    def matrices(self, parallel: ParallelConfig) -> list[Matrix]:
        return [Matrix("compressor", "compressors", self.hidden, self._projected)]

    def vector_parameters(self, parallel: ParallelConfig) -> int:
        biases = self.position_bias * self.tokens_per_entry * (1 + self.overlaps)
        return (biases + self.norm_vectors) * self.width

    def state(self, parallel: ParallelConfig) -> BlockState:
        waiting = (1 + self.overlaps) * self.tokens_per_entry if self.tokens_per_entry > 1 else 0
        return BlockState(
            self.width / self.tokens_per_entry / parallel.dcp,
            tokens_per_entry=self.tokens_per_entry,
            unpooled=waiting * self._projected,
            is_index=self.index,
        )

    def saved_activations(self, parallel: ParallelConfig) -> SavedActivations:
        return SavedActivations(self._projected)

    def values_moved(self, parallel: ParallelConfig) -> dict[str, int]:
        """One kernel stores a token's projection, and another pools the groups that are full."""
        return {"compressor_store": 2 * self._projected, "compressor_pool": self._projected}


@dataclass(frozen=True)
class Indexer(Block):
    """A few narrow heads that score one key of every token, and select the best for attention.

    Every GPU holds all the keys. It runs all the heads too, unless each selects for itself.
    """

    all_reduces: ClassVar[bool] = False
    heads: int
    head_dim: int
    top_k: int  # the keys that it selects, or the blocks of them
    query_inputs: int  # the width of the vector from which its queries are projected
    # The same for its keys. It is 0 where they are those of a `Compressor` or an earlier layer.
    key_inputs: int = 0
    norm_vectors: int = 0  # the weights and biases of its norms, each of `head_dim`
    tokens_per_key: int = 1
    keys_per_block: int = 1  # it selects whole blocks, by their best key
    most_keys: int | None = None  # it scores only the candidates that an earlier layer selected
    per_head: bool = False  # each head selects for its own KV heads; otherwise scores are summed
    fp8: bool = False  # it scores in 8 bits
    weighted: bool = True  # a projection of the hidden state weighs the scores that are summed

    def _heads(self, parallel: ParallelConfig) -> int:
        return parallel.per_rank(self.heads) if self.per_head else self.heads

    def matrices(self, parallel: ParallelConfig) -> list[Matrix]:
        """The weights of the heads' sum come from the hidden state, in the keys' GEMM if theirs
        does too."""
        weights = self.heads if self.weighted and not self.per_head else 0
        shapes = {"index_query": (self.query_inputs, self._heads(parallel) * self.head_dim)}
        if self.key_inputs == self.hidden:
            shapes["index_key"] = (self.hidden, self.head_dim + weights)
        else:
            shapes["index_key"] = (self.key_inputs, self.head_dim)
            shapes["index_weights"] = (self.hidden, weights)
        return [Matrix(name, "attention", *shape) for name, shape in shapes.items() if all(shape)]

    def vector_parameters(self, parallel: ParallelConfig) -> int:
        return self.norm_vectors * self.head_dim

    def state(self, parallel: ParallelConfig) -> BlockState:
        if not self.key_inputs:
            return BlockState()
        values = self.head_dim / self.tokens_per_key / parallel.dcp
        return BlockState(values, tokens_per_entry=self.tokens_per_key, is_index=True)

    def sequence_operators(
        self, sequences: AttentionShape, parallel: ParallelConfig, precision: Precision
    ) -> list[Op]:
        heads = self._heads(parallel)
        selections = sequences._replace(batch=sequences.batch * (heads if self.per_head else 1))
        return [
            IndexerScores(
                "indexer",
                "fp8" if self.fp8 else precision.base,
                **sequences._asdict(),
                heads=heads,
                head_dim=self.head_dim,
                tokens_per_key=self.tokens_per_key,
                most_keys=self.most_keys or math.inf,
                kept_share=(heads if self.per_head else 1) / self.keys_per_block,
            ),
            IndexerTopK(
                "indexer_top_k",
                "fp32",
                **selections._asdict(),
                top_k=self.top_k,
                tokens_per_key=self.tokens_per_key * self.keys_per_block,
                most_keys=(self.most_keys or math.inf) / self.keys_per_block,
            ),
        ]

    @property
    def knots(self) -> tuple[int, ...]:
        return (self.most_keys * self.tokens_per_key,) if self.most_keys else ()


@dataclass(frozen=True)
class PooledAttention(Block):
    """Attention to a short window of tokens and to a `Compressor`'s entries, as in DeepSeek V4.

    One vector is the key and the value of every head, and every GPU holds it whole. The heads'
    outputs are narrowed in groups, and then projected together.
    """

    heads: int
    head_dim: int
    rotary_dim: int  # the part of `head_dim` that has a rotary embedding
    query_rank: int
    output_groups: int
    output_rank: int  # the outputs of each group
    window: int  # in tokens
    tokens_per_entry: int = 0  # of the pooled entries that it reads, or 0 if it reads none
    selected: int | None = None  # the entries that an `Indexer` selects, or None to read them all

    def matrices(self, parallel: ParallelConfig) -> list[Matrix]:
        """The groups' projections run as one batched GEMM, so they are listed side by side."""
        narrowed = parallel.per_rank(self.output_groups) * self.output_rank
        shapes = {
            "latent_down": (self.hidden, self.query_rank + self.head_dim),
            "query_up": (self.query_rank, parallel.per_rank(self.heads) * self.head_dim),
            "output_groups": (self.heads * self.head_dim // self.output_groups, narrowed),
            "attention_output": (narrowed, self.hidden),
        }
        return [Matrix(name, "attention", *shape) for name, shape in shapes.items()]

    def vector_parameters(self, parallel: ParallelConfig) -> int:
        """The low-rank query and the cached vector have an RMSNorm, and each head has a sink."""
        return self.query_rank + self.head_dim + parallel.per_rank(self.heads)

    def state(self, parallel: ParallelConfig) -> BlockState:
        return BlockState(self.head_dim, windowed=True)

    def saved_activations(self, parallel: ParallelConfig) -> SavedActivations:
        """It saves the low-rank vectors, and each head's query and output."""
        latent, query, *_ = self.matrices(parallel)
        values = latent.outputs + 2 * query.outputs
        return SavedActivations(values, score_heads=parallel.per_rank(self.heads))

    def values_moved(self, parallel: ParallelConfig) -> dict[str, int]:
        """Values carry the keys' rotation, so the heads' outputs are rotated back."""
        latent, query, *_ = self.matrices(parallel)
        return {
            "latent_norm": 2 * latent.outputs,
            "rotary": 2 * query.outputs,
            "inverse_rotary": 2 * query.outputs,
        }

    def sequence_operators(
        self, sequences: AttentionShape, parallel: ParallelConfig, precision: Precision
    ) -> list[Op]:
        return [
            SparseAttention(
                "attention",
                precision.base,
                precision.kv,
                **sequences._asdict(),
                heads=parallel.per_rank(self.heads),
                kv_heads=1,
                head_dim=self.head_dim,
                value_dim=self.head_dim,
                window=(self.selected or math.inf) if self.tokens_per_entry else 0,
                latent=True,
                tokens_per_entry=self.tokens_per_entry or 1,
                recent=self.window,
            )
        ]

    def splits_over(self, tp: int) -> bool:
        """Each GPU takes whole groups of heads."""
        return self.output_groups % tp == 0

    @property
    def knots(self) -> tuple[int, ...]:
        return tuple(filter(None, (self.window, (self.selected or 0) * self.tokens_per_entry)))
