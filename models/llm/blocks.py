"""The block kinds that a layer is made of: attention, MLPs, experts, norms and the embedding.

A block gives one GPU's share of its weights, operators and state under a `ParallelConfig`. Sizes
are counts of values, which a `Precision` turns into bytes. Token counts may be arrays, so that one
call describes steps of many sizes.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ..base.dtypes import Matrix as Matrix
from ..base.dtypes import Precision, value_bytes
from ..base.errors import InputError
from ..base.ops import AttentionOp, Collective, Elementwise, FloatOrArray, Gemm, Moe, Op
from ..base.sequence_ops import SparseAttention
from ..base.units import round_up

_VOCABULARY_PADDING = 64  # vLLM pads the vocabulary to a multiple of this before it splits it


@dataclass(frozen=True)
class ParallelConfig:
    """How one replica splits the model over its `tp * pp` GPUs.

    As in SGLang, `attention_dp` divides `tp`. What vLLM calls TP 2 with DP 4 is `tp` 8 with
    `attention_dp` 4.
    """

    tp: int = 1  # the GPUs of each pipeline stage, which split its matrices
    pp: int = 1  # pipeline stages
    ep: int = 1  # the groups of those `tp` GPUs over which whole experts are spread
    attention_dp: int = 1  # the groups of them that run all but the experts on their own tokens
    dcp: int = 1  # the GPUs with copies of a KV cache that instead split it along the tokens

    @property
    def attention_tp(self) -> int:
        """The GPUs of one data-parallel group, which split attention and dense MLPs."""
        return self.tp // self.attention_dp

    def per_rank(self, size: int) -> int:
        """One GPU's share of a dimension. What does not divide is padded or, as KV heads are,
        copied."""
        return -(-size * self.attention_dp // self.tp)

    def check_ep(self) -> None:
        """Raise an InputError unless a served replica's experts spread evenly over a stage."""
        if self.tp % self.ep:
            raise InputError(
                f"--ep {self.ep} spreads experts over the --tp {self.tp} GPUs, so it must "
                f"divide that number. Use --tp {self.ep}."
            )

    def __str__(self) -> str:
        """Such as "TP4 PP2" or "DP32 EP32". As in vLLM, TP is that of one data-parallel rank."""
        degrees = self.attention_tp, self.attention_dp, self.ep, self.pp, self.dcp
        named = zip(("TP", "DP", "EP", "PP", "DCP"), degrees, strict=True)
        return " ".join(f"{name}{degree}" for name, degree in named if degree > 1) or "TP1"


SINGLE_GPU = ParallelConfig()


class AttentionShape(NamedTuple):
    """`batch` sequences that each add `new` tokens to `prefix` cached ones in one step."""

    batch: FloatOrArray
    prefix: FloatOrArray
    new: FloatOrArray = 1
    decode: bool = False  # the step generates a token, and so runs the decode kernels


class BlockState(NamedTuple):
    """The values that one sequence keeps between steps, in one block on one GPU."""

    per_token: float = 0  # the KV cache of each token
    windowed: bool = False  # that cache covers only the tokens of a sliding window
    fixed: int = 0  # recurrent state, which does not grow with the sequence
    matrix: int = 0  # the part of `fixed` that is the state matrix, not the convolution's inputs
    tokens_per_entry: int = 1  # so many tokens are pooled in one entry; `per_token` allows for it
    unpooled: int = 0  # what it holds at most of the tokens that wait to be pooled
    index: bool = False  # the cache has an indexer's keys, whose type the engine chooses

    def fixed_bytes(self, precision: Precision) -> float:
        """The bytes of recurrent state. Engines never quantise it, and may widen its matrix."""
        plain_bytes = max(value_bytes(precision.kv), 2)
        matrix_bytes = value_bytes(precision.state) if precision.state else plain_bytes
        return self.matrix * matrix_bytes + (self.fixed - self.matrix) * plain_bytes


class SavedActivations(NamedTuple):
    """The values that one token leaves on one GPU for the backward pass, beside GEMM inputs."""

    inner: int = 0  # those that any implementation keeps
    unfused: int = 0  # more that are kept unless kernels are fused or compiled
    score_heads: int = 0  # the heads for which eager attention keeps a row of scores


@dataclass(frozen=True)
class Block:
    """A part of a layer. By default it has no weights, does no work and keeps no state."""

    hidden: int  # the width of the residual stream
    vector_role: ClassVar[str] = "norms"  # the role under which its vector parameters are reported
    all_reduces: ClassVar[bool] = True  # each GPU ends with a part of a sum, and not all of it

    def matrices(self, parallel: ParallelConfig) -> list[Matrix]:
        """One GPU's weight matrices, in the order in which a token meets them."""
        return []

    def vector_parameters(self, parallel: ParallelConfig) -> int:
        """One GPU's parameters outside the matrices and their biases."""
        return 0

    def state(self, parallel: ParallelConfig) -> BlockState:
        """What each sequence keeps on one GPU between steps."""
        return BlockState()

    def saved_activations(self, parallel: ParallelConfig) -> SavedActivations:
        """What each token leaves on one GPU for the backward pass."""
        return SavedActivations()

    def values_moved(self, parallel: ParallelConfig) -> dict[str, int]:
        """The values that each elementwise kernel reads and writes for one token, by its name."""
        return {}

    def operators(
        self, tokens: FloatOrArray, parallel: ParallelConfig, precision: Precision
    ) -> list[Op]:
        """The work that depends only on a step's tokens: a GEMM for each matrix, the elementwise
        kernels, and the all-reduce of the last GEMM's output."""
        matrices = self.matrices(parallel)
        ops: list[Op] = [_gemm(matrix, tokens, precision) for matrix in matrices]
        for name, values in self.values_moved(parallel).items():
            ops.append(Elementwise(name, precision.base, 1.0 * tokens * values))
        # A shared expert's output joins the routed experts' all-reduce.
        if self.all_reduces and matrices and matrices[-1].role != "shared_experts":
            ops += self._all_reduce(tokens, parallel)
        return ops

    def cross_dp_operators(
        self, tokens: FloatOrArray, parallel: ParallelConfig, precision: Precision
    ) -> list[Op]:
        """The work that data-parallel attention groups do together, on the tokens of them all."""
        return []

    def sequence_operators(
        self, sequences: AttentionShape, parallel: ParallelConfig, precision: Precision
    ) -> list[Op]:
        """The work that depends on each sequence's length or state, such as attention."""
        return []

    def splits_over(self, tp: int) -> bool:
        """Whether tensor parallelism can split it over `tp` GPUs."""
        return True

    @property
    def knots(self) -> tuple[int, ...]:
        """The lengths in tokens past which some of its work no longer grows with a sequence."""
        return ()

    @property
    def residual_values(self) -> int:
        """The values of one token that must reach it from the layer before."""
        return self.hidden

    @property
    def parameters(self) -> int:
        """The parameters of the whole block, before it is split over GPUs."""
        matrices = self.matrices(SINGLE_GPU)
        in_matrices = sum(m.copies * (m.inputs + m.bias) * m.outputs for m in matrices)
        return in_matrices + self.vector_parameters(SINGLE_GPU)

    @property
    def active_parameters(self) -> int:
        """The parameters that one token uses."""
        return self.parameters

    def _all_reduce(self, tokens: FloatOrArray, parallel: ParallelConfig) -> list[Op]:
        """The sum of the tensor-parallel ranks' 16-bit outputs, by the engine's own kernel."""
        if parallel.attention_tp <= 1:
            return []
        size_bytes = 2.0 * tokens * self.hidden
        return [
            Collective("all_reduce", "all_reduce", size_bytes, parallel.attention_tp, nccl=False)
        ]


def _gemm(matrix: Matrix, tokens: FloatOrArray, precision: Precision) -> Gemm:
    return Gemm(matrix.name, precision.of(matrix), tokens, matrix.inputs, matrix.outputs)


@dataclass(frozen=True)
class Norm(Block):
    """RMSNorm or LayerNorm, which every GPU runs whole."""

    vectors: int = 1  # a weight, and for LayerNorm a bias

    def vector_parameters(self, parallel: ParallelConfig) -> int:
        return self.vectors * self.hidden

    def values_moved(self, parallel: ParallelConfig) -> dict[str, int]:
        """The norm is fused with the residual sum, so it reads two tensors and writes two."""
        return {"norm": 4 * self.hidden}


@dataclass(frozen=True)
class Tower(Block):
    """An image encoder or a task's head. Its weights are counted, but its work is not timed."""

    vector_role: ClassVar[str] = "towers"
    values: int  # all of its parameters

    def vector_parameters(self, parallel: ParallelConfig) -> int:
        return parallel.per_rank(self.values)


@dataclass(frozen=True)
class DraftInput(Block):
    """The start of an EAGLE or MTP head, which every GPU runs whole. It normalises a token's
    embedding and the model's hidden state, and projects the two into one vector."""

    all_reduces: ClassVar[bool] = False

    def matrices(self, parallel: ParallelConfig) -> list[Matrix]:
        return [Matrix("draft_input", "draft_input", 2 * self.hidden, self.hidden)]

    def values_moved(self, parallel: ParallelConfig) -> dict[str, int]:
        return {"draft_norm": 4 * self.hidden}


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
        """It saves queries, keys, values, gates and the output. A QK norm saves its inputs too."""
        qkv, *gates, output = self.matrices(parallel)
        normed = qkv.outputs if self.qk_norm_values else 0
        inner = qkv.outputs + sum(gate.outputs for gate in gates) + output.inputs + normed
        return SavedActivations(inner, 2 * normed, parallel.per_rank(self.heads))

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
        return SavedActivations(values + self.matrices(parallel)[0].outputs, score_heads=heads)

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
        expanded = not (sequences.decode or self.selected)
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

    def splits_over(self, tp: int) -> bool:
        return self.heads % tp == 0

    @property
    def knots(self) -> tuple[int, ...]:
        return (self.selected,) if self.selected else ()


@dataclass(frozen=True)
class Mlp(Block):
    """A dense feed-forward block, or the shared expert that runs beside routed ones."""

    width: int  # the intermediate size
    gated: bool = True  # it has a gate projection, as SwiGLU does
    bias: bool = False
    role: str = "mlp"  # or "shared_experts"

    def matrices(self, parallel: ParallelConfig) -> list[Matrix]:
        """Engines fuse the gate and up projections into one GEMM."""
        width = parallel.per_rank(self.width)
        return [
            Matrix(f"{self.role}_up", self.role, self.hidden, (1 + self.gated) * width, self.bias),
            Matrix(f"{self.role}_down", self.role, width, self.hidden, self.bias),
        ]

    def saved_activations(self, parallel: ParallelConfig) -> SavedActivations:
        """It saves the activation's inputs. An unfused gate saves the activation's output too."""
        width = parallel.per_rank(self.width)
        return SavedActivations((1 + self.gated) * width, self.gated * width)

    def values_moved(self, parallel: ParallelConfig) -> dict[str, int]:
        return {"activation": (2 + self.gated) * parallel.per_rank(self.width)}


@dataclass(frozen=True)
class Experts(Block):
    """A mixture of experts: a router sends each token to `top_k` of `experts` MLPs."""

    width: int  # the intermediate size of one expert
    experts: int
    top_k: int
    gated: bool = True
    bias: bool = False
    shared_gate: bool = False  # the router has one more output, which weighs the shared expert
    scaled: bool = False  # each expert has a learned scale
    latent: int = 0  # the width of the experts' inputs, if a `LatentProjection` narrows them

    @property
    def expert_hidden(self) -> int:
        """The width of a token as the experts take it and give it back."""
        return self.latent or self.hidden

    def matrices(self, parallel: ParallelConfig) -> list[Matrix]:
        """Expert parallelism deals out whole experts. The `tp // ep` GPUs of a group split each."""
        width = math.ceil(self.width / max(1, parallel.tp // parallel.ep))
        local_experts = math.ceil(self.experts / parallel.ep)
        up_width = (1 + self.gated) * width
        return [
            Matrix("router", "router", self.hidden, self.experts + self.shared_gate, self.bias),
            Matrix("experts_up", "experts", self.expert_hidden, up_width, self.bias, local_experts),
            Matrix("experts_down", "experts", width, self.expert_hidden, self.bias, local_experts),
        ]

    def vector_parameters(self, parallel: ParallelConfig) -> int:
        return self.scaled * self.experts

    def saved_activations(self, parallel: ParallelConfig) -> SavedActivations:
        """Each chosen expert saves what an MLP does, and its output, which the router weighs."""
        width = parallel.per_rank(self.width)
        inner = (1 + self.gated) * width + self.expert_hidden
        return SavedActivations(self.top_k * inner, self.top_k * self.gated * width)

    @property
    def active_parameters(self) -> int:
        one_expert = sum((m.inputs + m.bias) * m.outputs for m in self.matrices(SINGLE_GPU)[1:])
        return self.parameters - (self.experts - self.top_k) * one_expert

    def operators(
        self, tokens: FloatOrArray, parallel: ParallelConfig, precision: Precision
    ) -> list[Op]:
        """Under data-parallel attention, the experts run in `cross_dp_operators` instead."""
        return [
            _gemm(self.matrices(parallel)[0], tokens, precision),
            *([self._moe(tokens, parallel, precision)] if parallel.attention_dp == 1 else []),
            *self._all_reduce(tokens, parallel),
        ]

    def cross_dp_operators(
        self, tokens: FloatOrArray, parallel: ParallelConfig, precision: Precision
    ) -> list[Op]:
        """The engine adds the exchanges that bring the tokens here and take them back."""
        return [self._moe(tokens, parallel, precision)] if parallel.attention_dp > 1 else []

    def _moe(self, tokens: FloatOrArray, parallel: ParallelConfig, precision: Precision) -> Moe:
        """The grouped GEMMs of all the experts, as one operator."""
        return Moe(
            "experts",
            precision.of(self.matrices(parallel)[1]),
            m=tokens,
            k=self.expert_hidden,
            n=self.matrices(parallel)[2].inputs,
            experts=self.experts,
            top_k=self.top_k,
            ep=parallel.ep,
            matrices=2 + self.gated,
        )


@dataclass(frozen=True)
class LatentProjection(Block):
    """The way down to the width of latent experts, and back up. Every GPU runs both whole."""

    latent: int
    normed: bool = False  # the experts' sum has an RMSNorm before it is projected back
    bias: bool = False

    def matrices(self, parallel: ParallelConfig) -> list[Matrix]:
        return [
            Matrix("latent_in", "latent_projections", self.hidden, self.latent, self.bias),
            Matrix("latent_out", "latent_projections", self.latent, self.hidden, self.bias),
        ]

    def vector_parameters(self, parallel: ParallelConfig) -> int:
        return self.normed * self.latent

    def saved_activations(self, parallel: ParallelConfig) -> SavedActivations:
        return SavedActivations(self.normed * self.latent)

    def values_moved(self, parallel: ParallelConfig) -> dict[str, int]:
        return {"experts_norm": 2 * self.latent} if self.normed else {}

    def _all_reduce(self, tokens: FloatOrArray, parallel: ParallelConfig) -> list[Op]:
        """A norm needs the whole sum. Without one, the GPUs' parts are projected and then added."""
        return Block(self.latent)._all_reduce(tokens, parallel) if self.normed else []


@dataclass(frozen=True)
class Embedding(Block):
    """The token table at the model's start and the output layer (LM head) at its end."""

    vocabulary: int
    tied: bool = False  # the two are one matrix
    output_bias: bool = False
    positions: int = 0  # the rows of a learned position table

    def matrices(self, parallel: ParallelConfig) -> list[Matrix]:
        """The output layer comes first, then the table unless it is tied. Both split by rows."""
        padding = _VOCABULARY_PADDING if parallel.attention_tp > 1 else 1
        rows = parallel.per_rank(round_up(self.vocabulary, padding))
        output = Matrix("output", "output", self.hidden, rows, self.output_bias)
        return [output] if self.tied else [output, Matrix("table", "embedding", rows, self.hidden)]

    def vector_parameters(self, parallel: ParallelConfig) -> int:
        return self.positions * self.hidden

    def operators(
        self, tokens: FloatOrArray, parallel: ParallelConfig, precision: Precision
    ) -> list[Op]:
        """Every token is looked up. The output layer runs in `sampling_operators`."""
        lookup = Elementwise("embedding", precision.base, 2.0 * tokens * self.hidden)
        return [lookup, *self._all_reduce(tokens, parallel)]

    def sampling_operators(
        self, batch: FloatOrArray, parallel: ParallelConfig, precision: Precision
    ) -> list[Op]:
        """Only the last token of each of `batch` sequences needs logits. They are gathered from the
        ranks, cast, normalised and drawn from."""
        logits = 1.0 * batch * self.vocabulary
        gather = Collective("gather_logits", "all_gather", 2 * logits, parallel.attention_tp)
        return [
            _gemm(self.matrices(parallel)[0], batch, precision),
            *([gather] if parallel.attention_tp > 1 else []),
            Elementwise("sampling", "fp32", 4 * logits),
        ]
