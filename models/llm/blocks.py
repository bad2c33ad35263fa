"""Block kinds. Each gives one GPU's weights, operators and state, and knows no device."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from ..base.dtypes import Matrix as Matrix
from ..base.dtypes import Precision, value_bytes
from ..base.ops import AttentionOp, Collective, Counts, Elementwise, Gemm, Moe, Op

VOCABULARY_PADDING = 64


@dataclass(frozen=True)
class ParallelConfig:
    """How a replica splits the model. `ep` spreads experts over the `tp` GPUs.

    `dp` splits those same GPUs into groups that each run all but the experts on their own tokens.
    """

    tp: int = 1
    pp: int = 1
    ep: int = 1
    dp: int = 1

    @property
    def attention_tp(self) -> int:
        """The GPUs that split attention."""
        return self.tp // self.dp

    def per_rank(self, size: int) -> int:
        """One rank's share. What does not divide is padded or, like a KV head, copied."""
        return -(-size * self.dp // self.tp)


SINGLE_GPU = ParallelConfig()


class BlockState(NamedTuple):
    """The values that a sequence keeps in one block on one GPU."""

    per_token: int = 0
    windowed: bool = False
    fixed: int = 0
    matrix: int = 0  # of the fixed values, those of a recurrent layer's state matrix

    def fixed_bytes(self, precision: Precision) -> float:
        """Engines do not quantise recurrent state, and may keep its matrix in a wider type."""
        plain_bytes = max(value_bytes(precision.kv), 2)
        matrix_bytes = value_bytes(precision.state) if precision.state else plain_bytes
        return self.matrix * matrix_bytes + (self.fixed - self.matrix) * plain_bytes


class SavedActivations(NamedTuple):
    """The values that one token leaves for backward on one GPU, beside its products' inputs."""

    inner: int = 0
    unfused: int = 0  # more, unless kernels are fused or compiled
    score_heads: int = 0  # eager attention also keeps a row of scores for each


@dataclass(frozen=True)
class Block:
    hidden: int
    vector_role: ClassVar[str] = "norms"

    def matrices(self, parallel: ParallelConfig) -> list[Matrix]:
        return []

    def saved_activations(self, parallel: ParallelConfig) -> SavedActivations:
        return SavedActivations()

    def vector_parameters(self, parallel: ParallelConfig) -> int:
        """Parameters outside the matrices and their biases."""
        return 0

    def state(self, parallel: ParallelConfig) -> BlockState:
        return BlockState()

    def operators(self, tokens: Counts, parallel: ParallelConfig, precision: Precision) -> list[Op]:
        """The work that depends only on the number of tokens in a step."""
        return [_product(matrix, tokens, precision) for matrix in self.matrices(parallel)]

    def pooled(self, tokens: Counts, parallel: ParallelConfig, precision: Precision) -> list[Op]:
        """The work that data-parallel ranks do together, on the tokens of them all."""
        return []

    def attention(
        self,
        batch: Counts,
        new: Counts | None,
        prefix: Counts,
        parallel: ParallelConfig,
        precision: Precision,
    ) -> list[Op]:
        """The work that depends on each sequence's length. `new` is None for a decode step."""
        return []

    @property
    def parameters(self) -> int:
        matrices = sum(
            m.copies * (m.inputs + m.bias) * m.outputs for m in self.matrices(SINGLE_GPU)
        )
        return matrices + self.vector_parameters(SINGLE_GPU)

    @property
    def active_parameters(self) -> int:
        return self.parameters

    def _all_reduce(self, tokens: Counts, parallel: ParallelConfig) -> list[Op]:
        size_bytes, attention_tp = 2.0 * tokens * self.hidden, parallel.attention_tp
        return [Collective("all_reduce", "all_reduce", size_bytes, attention_tp, False)] * (
            attention_tp > 1
        )


def _product(matrix: Matrix, tokens: Counts, precision: Precision) -> Gemm:
    return Gemm(matrix.name, precision.of(matrix.role), tokens, matrix.inputs, matrix.outputs)


@dataclass(frozen=True)
class Norm(Block):
    vectors: int = 1  # a weight, and for LayerNorm a bias

    def vector_parameters(self, parallel: ParallelConfig) -> int:
        return self.vectors * self.hidden

    def operators(self, tokens: Counts, parallel: ParallelConfig, precision: Precision) -> list[Op]:
        """Fused with the residual sum, so two tensors come in and two go out."""
        return [Elementwise("norm", precision.base, 4.0 * tokens * self.hidden)]


@dataclass(frozen=True)
class Tower(Block):
    """An image encoder or a task's head: sized, but never timed."""

    vector_role: ClassVar[str] = "towers"
    values: int

    def vector_parameters(self, parallel: ParallelConfig) -> int:
        return parallel.per_rank(self.values)


@dataclass(frozen=True)
class Attention(Block):
    """Multi-head, grouped-query or multi-query attention, over all tokens or a window."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm_values: int = 0
    sinks: bool = False
    gated: bool = False  # the query projection also gives a gate on the output
    keys_are_values: bool = False  # one projection gives both, which are still cached apart
    cached: bool = True

    def matrices(self, parallel: ParallelConfig) -> list[Matrix]:
        queries = parallel.per_rank(self.heads) * self.head_dim
        keys = parallel.per_rank(self.kv_heads) * self.head_dim
        projected = (1 + self.gated) * queries + (2 - self.keys_are_values) * keys
        return [
            Matrix("qkv", "attention", self.hidden, projected, self.qkv_bias),
            Matrix("attention_output", "attention", queries, self.hidden, self.output_bias),
        ]

    def vector_parameters(self, parallel: ParallelConfig) -> int:
        return self.qk_norm_values + self.sinks * parallel.per_rank(self.heads)

    def state(self, parallel: ParallelConfig) -> BlockState:
        values = 2 * parallel.per_rank(self.kv_heads) * self.head_dim
        return BlockState(values * self.cached, self.window is not None)

    def saved_activations(self, parallel: ParallelConfig) -> SavedActivations:
        """Queries, keys, values and the output. A norm on the first two keeps their inputs."""
        qkv, output = self.matrices(parallel)
        normed = qkv.outputs * bool(self.qk_norm_values)
        return SavedActivations(
            qkv.outputs + output.inputs + normed, 2 * normed, parallel.per_rank(self.heads)
        )

    def operators(self, tokens: Counts, parallel: ParallelConfig, precision: Precision) -> list[Op]:
        values = 2.0 * tokens * self.matrices(parallel)[0].outputs
        passes = ["rotary", "qk_norm"] if self.qk_norm_values else ["rotary"]
        return [
            *super().operators(tokens, parallel, precision),
            *(Elementwise(name, precision.base, values) for name in passes),
            *self._all_reduce(tokens, parallel),
        ]

    def attention(
        self,
        batch: Counts,
        new: Counts | None,
        prefix: Counts,
        parallel: ParallelConfig,
        precision: Precision,
    ) -> list[Op]:
        return [
            AttentionOp(
                "window_attention" if self.window else "attention",
                precision.base,
                precision.kv,
                decode=new is None,
                batch=batch,
                new=1 if new is None else new,
                prefix=prefix,
                heads=parallel.per_rank(self.heads),
                kv_heads=parallel.per_rank(self.kv_heads),
                head_dim=self.head_dim,
                value_dim=self.head_dim,
                window=self.window or np.inf,
            )
        ]


@dataclass(frozen=True)
class LatentAttention(Block):
    """Keys and values cached as one low-rank vector, which every GPU holds whole.

    With `index_heads`, a light indexer scores all tokens and attention reads the best `window`.
    """

    heads: int
    query_rank: int | None
    latent_rank: int
    key_dim: int
    rotary_dim: int
    value_dim: int
    index_heads: int = 0
    index_dim: int = 0
    window: int | None = None
    bias: bool = False  # on the products to and from the hidden state

    def matrices(self, parallel: ParallelConfig) -> list[Matrix]:
        heads, query_rank = parallel.per_rank(self.heads), self.query_rank or 0
        query_inputs = query_rank or self.hidden
        sizes = {
            "latent_down": (self.hidden, query_rank + self.latent_rank + self.rotary_dim),
            "query_up": (query_inputs, heads * (self.key_dim + self.rotary_dim)),
            "latent_up": (self.latent_rank, heads * (self.key_dim + self.value_dim)),
            "attention_output": (heads * self.value_dim, self.hidden),
        }
        if self.index_heads:
            sizes["index_query"] = (query_inputs, self.index_heads * self.index_dim)
            sizes["index_key"] = (self.hidden, self.index_dim + self.index_heads)
        biased = ("latent_down", "attention_output") if self.bias else ()
        return [
            Matrix(name, "attention", *size, bias=name in biased) for name, size in sizes.items()
        ]

    def vector_parameters(self, parallel: ParallelConfig) -> int:
        return (self.query_rank or 0) + self.latent_rank + 2 * self.index_dim

    def state(self, parallel: ParallelConfig) -> BlockState:
        return BlockState(self.latent_rank + self.rotary_dim + self.index_dim)

    def saved_activations(self, parallel: ParallelConfig) -> SavedActivations:
        heads = parallel.per_rank(self.heads)
        values = 2 * heads * (self.key_dim + self.rotary_dim + self.value_dim)
        return SavedActivations(values + self.matrices(parallel)[0].outputs, 0, heads)

    def operators(self, tokens: Counts, parallel: ParallelConfig, precision: Precision) -> list[Op]:
        down, up = self.matrices(parallel)[:2]
        return [
            *super().operators(tokens, parallel, precision),
            Elementwise("latent_norm", precision.base, 2.0 * tokens * down.outputs),
            Elementwise("rotary", precision.base, 2.0 * tokens * up.outputs),
            *self._all_reduce(tokens, parallel),
        ]

    def attention(
        self,
        batch: Counts,
        new: Counts | None,
        prefix: Counts,
        parallel: ParallelConfig,
        precision: Precision,
    ) -> list[Op]:
        """Decode attends to the latent itself; prefill first expands it for each head."""
        heads, decode = parallel.per_rank(self.heads), new is None
        common = (precision.base, precision.kv, decode, batch, 1 if new is None else new, prefix)
        if decode:
            shape = (heads, 1, self.latent_rank + self.rotary_dim, self.latent_rank)
        else:
            shape = (heads, heads, self.key_dim + self.rotary_dim, self.value_dim)
        ops: list[Op] = [AttentionOp("attention", *common, *shape, self.window or np.inf, decode)]
        if self.index_heads:
            ops.append(AttentionOp("indexer", *common, self.index_heads, 1, self.index_dim, 0))
        return ops


@dataclass(frozen=True)
class Mlp(Block):
    width: int
    gated: bool = True
    bias: bool = False
    role: str = "mlp"

    def matrices(self, parallel: ParallelConfig) -> list[Matrix]:
        """Engines fuse the gate and the up projection into one product."""
        width = parallel.per_rank(self.width)
        return [
            Matrix(f"{self.role}_up", self.role, self.hidden, (1 + self.gated) * width, self.bias),
            Matrix(f"{self.role}_down", self.role, width, self.hidden, self.bias),
        ]

    def saved_activations(self, parallel: ParallelConfig) -> SavedActivations:
        """What went into the activation; unfused, also what came out, to be gated."""
        width = parallel.per_rank(self.width)
        return SavedActivations((1 + self.gated) * width, self.gated * width)

    def operators(self, tokens: Counts, parallel: ParallelConfig, precision: Precision) -> list[Op]:
        values = (2.0 + self.gated) * tokens * parallel.per_rank(self.width)
        return [
            *super().operators(tokens, parallel, precision),
            Elementwise("activation", precision.base, values),
            # A shared expert's output joins the routed experts' all-reduce.
            *(self._all_reduce(tokens, parallel) if self.role == "mlp" else []),
        ]


@dataclass(frozen=True)
class Experts(Block):
    width: int
    experts: int
    top_k: int
    gated: bool = True
    bias: bool = False
    shared_gate: bool = False  # one more router output, which weighs the shared expert
    scaled: bool = False  # a learned scale for each expert

    def matrices(self, parallel: ParallelConfig) -> list[Matrix]:
        width = math.ceil(self.width / max(1, parallel.tp // parallel.ep))
        local = math.ceil(self.experts / parallel.ep)
        up_width = (1 + self.gated) * width
        return [
            Matrix("router", "router", self.hidden, self.experts + self.shared_gate, self.bias),
            Matrix("experts_up", "experts", self.hidden, up_width, self.bias, local),
            Matrix("experts_down", "experts", width, self.hidden, self.bias, local),
        ]

    def vector_parameters(self, parallel: ParallelConfig) -> int:
        return self.scaled * self.experts

    def saved_activations(self, parallel: ParallelConfig) -> SavedActivations:
        """As an MLP for each chosen expert, whose output is kept to be weighted."""
        width = parallel.per_rank(self.width)
        return SavedActivations(
            self.top_k * ((1 + self.gated) * width + self.hidden), self.top_k * self.gated * width
        )

    @property
    def active_parameters(self) -> int:
        one_expert = sum((m.inputs + m.bias) * m.outputs for m in self.matrices(SINGLE_GPU)[1:])
        return self.parameters - (self.experts - self.top_k) * one_expert

    def operators(self, tokens: Counts, parallel: ParallelConfig, precision: Precision) -> list[Op]:
        return [
            _product(self.matrices(parallel)[0], tokens, precision),
            *([self._experts(tokens, parallel, precision)] if parallel.dp == 1 else []),
            *self._all_reduce(tokens, parallel),
        ]

    def pooled(self, tokens: Counts, parallel: ParallelConfig, precision: Precision) -> list[Op]:
        """Tokens go to their own experts' GPUs, or to all GPUs where those are no more."""
        if parallel.dp == 1:
            return []
        size_bytes, kinds = 2.0 * tokens * self.hidden, ("all_gather", "reduce_scatter")
        if parallel.ep > self.top_k:
            size_bytes, kinds = size_bytes * self.top_k / parallel.ep, ("all_to_all", "all_to_all")
        exchanges = [Collective("dispatch", kind, size_bytes, parallel.tp) for kind in kinds]
        return [self._experts(tokens, parallel, precision), *exchanges]

    def _experts(self, tokens: Counts, parallel: ParallelConfig, precision: Precision) -> Op:
        shape = (tokens, self.hidden, self.matrices(parallel)[2].inputs, self.experts, self.top_k)
        return Moe("experts", precision.of("experts"), *shape, parallel.ep, 2 + self.gated)


@dataclass(frozen=True)
class Embedding(Block):
    """The token table at the start and the output layer at the end, which may be one matrix."""

    vocabulary: int
    tied: bool = False
    output_bias: bool = False
    positions: int = 0

    def _rows(self, parallel: ParallelConfig) -> int:
        padding = VOCABULARY_PADDING if parallel.attention_tp > 1 else 1
        return parallel.per_rank(math.ceil(self.vocabulary / padding) * padding)

    def matrices(self, parallel: ParallelConfig) -> list[Matrix]:
        rows = self._rows(parallel)
        output = Matrix("output", "output", self.hidden, rows, self.output_bias)
        return [output] if self.tied else [output, Matrix("table", "embedding", rows, self.hidden)]

    def vector_parameters(self, parallel: ParallelConfig) -> int:
        return self.positions * self.hidden

    def operators(self, tokens: Counts, parallel: ParallelConfig, precision: Precision) -> list[Op]:
        lookup = Elementwise("embedding", precision.base, 2.0 * tokens * self.hidden)
        return [lookup, *self._all_reduce(tokens, parallel)]

    def sampling(
        self, sequences: Counts, parallel: ParallelConfig, precision: Precision
    ) -> list[Op]:
        """Only each sequence's last token needs logits. They are cast, normalised and drawn."""
        logits = 1.0 * sequences * self.vocabulary
        gather = Collective("gather_logits", "all_gather", 2 * logits, parallel.attention_tp)
        return [
            _product(self.matrices(parallel)[0], sequences, precision),
            *([gather] if parallel.attention_tp > 1 else []),
            Elementwise("sampling", "fp32", 4 * logits),
        ]
