"""What every block of a layer answers, and the simplest kinds, such as norms and the embedding.

A block gives one GPU's share of its weights, operators and state under a `ParallelConfig`. Sizes
are counts of values, which a `Precision` turns into bytes. Token counts may be arrays, so that one
call describes steps of many sizes.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ..base.dtypes import Matrix as Matrix
from ..base.dtypes import Precision, value_bytes
from ..base.errors import InputError
from ..base.ops import Collective, Elementwise, FloatOrArray, Gemm, Op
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
    is_index: bool = False  # the cache has an indexer's keys, whose type the engine chooses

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
    normed: int = 0  # those that pass an RMSNorm inside the block
    unfused_fp32: int = 0  # more that plain PyTorch keeps at 32 bits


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

    def peak_values(self, parallel: ParallelConfig) -> int:
        """What a token holds in it during inference: each matrix's output, and the last's input."""
        matrices = self.matrices(parallel)
        return sum(m.outputs for m in matrices) + matrices[-1].inputs if matrices else 0

    def values_moved(self, parallel: ParallelConfig) -> dict[str, int]:
        """The values that each elementwise kernel reads and writes for one token, by its name."""
        return {}

    def operators(
        self, tokens: FloatOrArray, parallel: ParallelConfig, precision: Precision
    ) -> list[Op]:
        """The work that depends only on a step's tokens: a GEMM for each matrix, the elementwise
        kernels, and the all-reduce of the last GEMM's output."""
        matrices = self.matrices(parallel)
        ops: list[Op] = [matrix_gemm(matrix, tokens, precision) for matrix in matrices]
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
        in_matrices = sum(matrix.parameters for matrix in self.matrices(SINGLE_GPU))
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


def matrix_gemm(matrix: Matrix, tokens: FloatOrArray, precision: Precision) -> Gemm:
    """The product of so many tokens with a matrix."""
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
            matrix_gemm(self.matrices(parallel)[0], batch, precision),
            *([gather] if parallel.attention_tp > 1 else []),
            Elementwise("sampling", "fp32", 4 * logits),
        ]
