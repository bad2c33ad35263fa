"""The block kind whose state has a fixed size: Mamba, Mamba-2 and gated DeltaNet."""

from dataclasses import dataclass

from ..base.dtypes import Precision, value_bytes
from ..base.ops import Elementwise, Op
from .blocks import AttentionShape, Block, BlockState, Matrix, ParallelConfig, SavedActivations

_SCAN_CHUNK_TOKENS = 64  # a prompt is scanned in chunks of this many tokens


@dataclass(frozen=True)
class Recurrent(Block):
    """An input projection, a short causal convolution, a scan over a state matrix, and an output
    projection."""

    heads: int  # the units that tensor parallelism must divide
    projected: int  # the outputs of the input projection
    inner: int  # the outputs of the scan
    conv_channels: int
    conv_kernel: int  # in tokens
    state_values: int  # the size of one sequence's state matrix
    other_values: int  # the parameters of the convolution's bias, decays, skips and norms
    bias: bool = False
    # Mamba-1 alone gets its step size, B and C from the scan's input, through two more GEMMs.
    step_rank: int = 0
    step_outputs: int = 0

    def matrices(self, parallel: ParallelConfig) -> list[Matrix]:
        inner = parallel.per_rank(self.inner)
        selection = [
            Matrix("mixer_select", "mixer", inner, self.step_outputs),
            Matrix("mixer_step", "mixer", self.step_rank, inner, bias=True),
        ]
        return [
            Matrix(
                "mixer_in", "attention", self.hidden, parallel.per_rank(self.projected), self.bias
            ),
            *(selection if self.step_rank else []),
            Matrix("mixer_out", "attention", inner, self.hidden, self.bias),
        ]

    def vector_parameters(self, parallel: ParallelConfig) -> int:
        return parallel.per_rank(self.conv_channels * self.conv_kernel + self.other_values)

    def state(self, parallel: ParallelConfig) -> BlockState:
        """A sequence keeps the state matrix, and the convolution's inputs from earlier tokens."""
        values = self.state_values + self.conv_channels * (self.conv_kernel - 1)
        return BlockState(
            fixed=parallel.per_rank(values), matrix=parallel.per_rank(self.state_values)
        )

    def saved_activations(self, parallel: ParallelConfig) -> SavedActivations:
        return SavedActivations(parallel.per_rank(self.projected + self.conv_channels + self.inner))

    def values_moved(self, parallel: ParallelConfig) -> dict[str, int]:
        return {
            "convolution": parallel.per_rank(2 * self.conv_channels),
            "gated_norm": parallel.per_rank(3 * self.inner),
        }

    def sequence_operators(
        self, sequences: AttentionShape, parallel: ParallelConfig, precision: Precision
    ) -> list[Op]:
        """The state is read and written once for each token decoded, or each chunk of a prompt."""
        chunks = 1.0 if sequences.decode else 1 + sequences.new / _SCAN_CHUNK_TOKENS
        state = self.state(parallel)
        widening = value_bytes(precision.state or precision.base) / value_bytes(precision.base)
        values = state.fixed + (widening - 1) * state.matrix
        return [Elementwise("scan", precision.base, 2.0 * sequences.batch * chunks * values)]
