"""The block kinds that work on the residual stream itself, between attention and the MLPs."""

from dataclasses import dataclass
from typing import ClassVar

from ..base.dtypes import Precision
from ..base.ops import Collective, FloatOrArray, Op
from .blocks import SINGLE_GPU, Block, Matrix, ParallelConfig, SavedActivations

NGRAM_ROLE = "ngram_tables"  # Rows of such a matrix are looked up, and it is never multiplied.


@dataclass(frozen=True)
class HyperConnection(Block):
    """The mixing of several residual streams around one sublayer, which every GPU runs whole.

    A projection of all the streams says how much of each the sublayer reads, how much of its
    output each gets, and how they mix with one another.
    """

    all_reduces: ClassVar[bool] = False
    streams: int
    is_final: bool = False  # it only reads, to join the streams after the last layer

    @property
    def _weights(self) -> int:
        return self.streams * (1 if self.is_final else 2 + self.streams)

    def matrices(self, parallel: ParallelConfig) -> list[Matrix]:
        return [Matrix("stream_mix", "streams", self.residual_values, self._weights)]

    def vector_parameters(self, parallel: ParallelConfig) -> int:
        """Each weight has a bias, and each kind of weight a scale."""
        return self._weights + (1 if self.is_final else 3)

    def saved_activations(self, parallel: ParallelConfig) -> SavedActivations:
        """The weights' gradients need the streams and the sublayer's output. An unfused norm
        saves the streams again, at 32 bits."""
        return SavedActivations(self.residual_values + self.hidden, 2 * self.residual_values)

    def values_moved(self, parallel: ParallelConfig) -> dict[str, int]:
        read = {"stream_read": self.residual_values + self.hidden}
        write = {"stream_write": 2 * self.residual_values + self.hidden}
        return read if self.is_final else read | write

    @property
    def residual_values(self) -> int:
        return self.streams * self.hidden


@dataclass(frozen=True)
class AttentionResidual(Block):
    """A sublayer's input as a learned mix of `sources`: the outputs of earlier blocks of layers,
    and the running sum of its own. They live for one step, and none is cached."""

    sources: int

    def vector_parameters(self, parallel: ParallelConfig) -> int:
        """A norm and a learned query score each source."""
        return 2 * self.hidden

    def saved_activations(self, parallel: ParallelConfig) -> SavedActivations:
        """All layers share the earlier outputs, unless plain PyTorch stacks copies of them."""
        return SavedActivations(self.hidden, self.residual_values)

    def values_moved(self, parallel: ParallelConfig) -> dict[str, int]:
        return {"attention_residual": self.residual_values + self.hidden}

    @property
    def residual_values(self) -> int:
        return self.sources * self.hidden


@dataclass(frozen=True)
class NgramMemory(Block):
    """A table whose rows are found by hashing a token's n-grams, as in DeepSeek's Engram.

    The rows are projected to one value, and to a key for each stream, which gates that value.
    """

    rows: int
    row_width: int
    lookups: int  # the rows that one token reads
    streams: int = 1

    def matrices(self, parallel: ParallelConfig) -> list[Matrix]:
        """The table is split by its rows, and the projection by its outputs."""
        outputs = parallel.per_rank((self.streams + 1) * self.hidden)
        return [
            Matrix("ngram_table", NGRAM_ROLE, parallel.per_rank(self.rows), self.row_width),
            Matrix("ngram_projection", "mlp", self.lookups * self.row_width, outputs),
        ]

    def vector_parameters(self, parallel: ParallelConfig) -> int:
        """Each stream and each key has a norm."""
        return 2 * self.streams * self.hidden

    def saved_activations(self, parallel: ParallelConfig) -> SavedActivations:
        return SavedActivations((2 * self.streams + 1) * self.hidden)

    def values_moved(self, parallel: ParallelConfig) -> dict[str, int]:
        return {
            "ngram_lookup": 2 * parallel.per_rank(self.lookups) * self.row_width,
            "ngram_gate": (3 * self.streams + 1) * self.hidden,
        }

    def operators(
        self, tokens: FloatOrArray, parallel: ParallelConfig, precision: Precision
    ) -> list[Op]:
        return [
            op for op in super().operators(tokens, parallel, precision) if op.name != "ngram_table"
        ]

    @property
    def active_parameters(self) -> int:
        return self.parameters - (self.rows - self.lookups) * self.row_width

    def _all_reduce(self, tokens: FloatOrArray, parallel: ParallelConfig) -> list[Op]:
        """The GPUs gather each other's rows, and then each other's outputs."""
        projection = self.matrices(SINGLE_GPU)[-1]
        return [
            Collective("ngram_gather", "all_gather", 2.0 * tokens * width, parallel.attention_tp)
            for width in (projection.inputs, projection.outputs)
            if parallel.attention_tp > 1
        ]
