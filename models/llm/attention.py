"""The block kinds that attend to a cache with an entry for each token."""

import math
from dataclasses import dataclass

from ..base.dtypes import Precision
from ..base.ops import AttentionOp, Elementwise, FloatOrArray, Op
from ..base.sequence_ops import SparseAttention
from .blocks import (
    AttentionShape,
    Block,
    BlockState,
    Matrix,
    ParallelConfig,
    SavedActivations,
    matrix_gemm,
)


@dataclass(frozen=True)
class Attention(Block):
    """Multi-head, grouped-query or multi-query attention.

    It reads all tokens, a sliding window of them, or those that an `Indexer` selected.
    """

    heads: int
    kv_heads: int
    head_dim: int  # of queries and keys
    window: int | None = None  # in tokens
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm_values: int = 0  # the parameters of the norms on queries and keys
    sinks: bool = False  # each head has a learned attention sink
    gated: bool = False  # the query projection also gives a gate on the output
    keys_are_values: bool = False  # one projection gives both, which are still cached apart
    cached: bool = True  # an encoder keeps no KV cache
    v_head_dim: int | None = None  # where values are not as wide as keys
    gate_dim: int = 0  # each head's outputs of a gate that has a projection of its own
    selected: int | None = None  # in tokens

    @property
    def value_dim(self) -> int:
        """The width of a head's values."""
        return self.v_head_dim or self.head_dim

    def matrices(self, parallel: ParallelConfig) -> list[Matrix]:
        """Engines fuse the query, key and value projections into one GEMM."""
        heads = parallel.per_rank(self.heads)
        kv_width = self.head_dim + (0 if self.keys_are_values else self.value_dim)
        projected = (1 + self.gated) * heads * self.head_dim
        projected += parallel.per_rank(self.kv_heads) * kv_width
        outputs = heads * self.value_dim
        gate = Matrix("attention_gate", "attention", self.hidden, heads * self.gate_dim)
        return [
            Matrix("qkv", "attention", self.hidden, projected, self.qkv_bias),
            *([gate] if self.gate_dim else []),
            Matrix("attention_output", "attention", outputs, self.hidden, self.output_bias),
        ]

    def vector_parameters(self, parallel: ParallelConfig) -> int:
        return self.qk_norm_values + self.sinks * parallel.per_rank(self.heads)

    def state(self, parallel: ParallelConfig) -> BlockState:
        values = parallel.per_rank(self.kv_heads) * (self.head_dim + self.value_dim)
        return BlockState(values * self.cached / parallel.dcp, windowed=self.window is not None)

    def saved_activations(self, parallel: ParallelConfig) -> SavedActivations:
        """It saves queries, keys, values, gates and the output. A QK norm saves its own too."""
        qkv, *gates, output = self.matrices(parallel)
        heads = parallel.per_rank(self.heads)
        normed = (heads + parallel.per_rank(self.kv_heads)) * self.head_dim
        inner = qkv.outputs + sum(gate.outputs for gate in gates) + output.inputs
        sigmoid = output.inputs * bool(self.gated or gates)
        return SavedActivations(inner, sigmoid, heads, normed * bool(self.qk_norm_values))

    def values_moved(self, parallel: ParallelConfig) -> dict[str, int]:
        """The rotary embedding and the QK norm each read and write the projected values."""
        qkv, *gates, output = self.matrices(parallel)
        kernels = ["rotary", "qk_norm"] if self.qk_norm_values else ["rotary"]
        gating = {"output_gate": gates[0].outputs + 2 * output.inputs} if gates else {}
        return dict.fromkeys(kernels, 2 * qkv.outputs) | gating

    def sequence_operators(
        self, sequences: AttentionShape, parallel: ParallelConfig, precision: Precision
    ) -> list[Op]:
        return [
            (SparseAttention if self.selected else AttentionOp)(
                "window_attention" if self.window else "attention",
                precision.base,
                precision.kv,
                **sequences._asdict(),
                heads=parallel.per_rank(self.heads),
                kv_heads=parallel.per_rank(self.kv_heads),
                head_dim=self.head_dim,
                value_dim=self.value_dim,
                window=self.window or self.selected or math.inf,
            )
        ]

    def splits_over(self, tp: int) -> bool:
        """Query heads must divide. KV heads must divide too, or else be copied evenly."""
        return self.heads % tp == 0 and (self.kv_heads % tp == 0 or tp % self.kv_heads == 0)

    @property
    def knots(self) -> tuple[int, ...]:
        return tuple(filter(None, (self.window, self.selected)))


@dataclass(frozen=True)
class LatentAttention(Block):
    """Multi-head latent attention (MLA), as in DeepSeek-V2 and V3.

    A token's keys and values are cached as one low-rank vector, which every GPU holds whole. It
    reads all tokens, or those that an `Indexer` of this layer or of an earlier one selected.
    """

    heads: int
    query_rank: int  # 0 where queries are projected from the hidden state directly
    latent_rank: int
    key_dim: int  # the part of a head's key that has no rotary embedding
    rotary_dim: int  # the part that has one, which all heads share
    value_dim: int
    selected: int | None = None  # in tokens
    bias: bool = False  # on the GEMMs from and to the hidden state
    gated: bool = False  # a projection of the hidden state gates the heads' outputs
    absorbed: bool = False  # a prompt attends to the latent itself, as a decode does

    def matrices(self, parallel: ParallelConfig) -> list[Matrix]:
        heads = parallel.per_rank(self.heads)
        shapes = {
            "latent_down": (self.hidden, self.query_rank + self.latent_rank + self.rotary_dim),
            "query_up": (self.query_rank or self.hidden, heads * (self.key_dim + self.rotary_dim)),
            "latent_up": (self.latent_rank, heads * (self.key_dim + self.value_dim)),
            **({"attention_gate": (self.hidden, heads * self.value_dim)} if self.gated else {}),
            "attention_output": (heads * self.value_dim, self.hidden),
        }
        biased = ("latent_down", "attention_output") if self.bias else ()
        return [
            Matrix(name, "attention", *shape, bias=name in biased) for name, shape in shapes.items()
        ]

    def vector_parameters(self, parallel: ParallelConfig) -> int:
        """Both low-rank vectors have an RMSNorm."""
        return self.query_rank + self.latent_rank

    def state(self, parallel: ParallelConfig) -> BlockState:
        return BlockState((self.latent_rank + self.rotary_dim) / parallel.dcp)

    def saved_activations(self, parallel: ParallelConfig) -> SavedActivations:
        """It saves the low-rank vectors, and each head's query, key, value, gate and output."""
        heads = parallel.per_rank(self.heads)
        values = heads * (2 * (self.key_dim + self.rotary_dim) + (2 + self.gated) * self.value_dim)
        unrotated = heads * self.key_dim  # they stay alive, as the values are a view beside them
        return SavedActivations(values, unrotated, heads, self.query_rank + self.latent_rank)

    def values_moved(self, parallel: ParallelConfig) -> dict[str, int]:
        latent, query, *_, output = self.matrices(parallel)
        return {
            "latent_norm": 2 * latent.outputs,
            **({"rotary": 2 * query.outputs} if self.rotary_dim else {}),
            **({"output_gate": 3 * output.inputs} if self.gated else {}),
        }

    def sequence_operators(
        self, sequences: AttentionShape, parallel: ParallelConfig, precision: Precision
    ) -> list[Op]:
        """It attends to the latent as one KV head, but a dense prefill expands it for each head."""
        heads = parallel.per_rank(self.heads)
        expanded = not (sequences.decode or self.selected or self.absorbed)
        return [
            (SparseAttention if self.selected else AttentionOp)(
                "attention",
                precision.base,
                precision.kv,
                **sequences._asdict(),
                heads=heads,
                kv_heads=heads if expanded else 1,
                head_dim=(self.key_dim if expanded else self.latent_rank) + self.rotary_dim,
                value_dim=self.value_dim if expanded else self.latent_rank,
                window=self.selected or math.inf,
                latent=not expanded,
                expanded=expanded,
            )
        ]

    def expansion_operators(
        self, cached: FloatOrArray, parallel: ParallelConfig, precision: Precision
    ) -> list[Op]:
        """What makes keys and values again for so many cached tokens, since only latents are kept.

        They are gathered from their pages and projected, and each key is joined to its rotary part.
        """
        (matrix,) = (each for each in self.matrices(parallel) if each.name == "latent_up")
        gathered = 2 * (self.latent_rank + self.rotary_dim)
        joined = parallel.per_rank(self.heads) * (2 * self.key_dim + self.rotary_dim)
        return [
            matrix_gemm(matrix, cached, precision),
            Elementwise("latent_copies", precision.base, 1.0 * cached * (gathered + joined)),
        ]

    def splits_over(self, tp: int) -> bool:
        return self.heads % tp == 0

    @property
    def knots(self) -> tuple[int, ...]:
        return (self.selected,) if self.selected else ()
