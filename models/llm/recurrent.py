"""Layers whose state has a fixed size: Mamba, Mamba-2 and gated DeltaNet."""

from dataclasses import dataclass

from ..base.dtypes import Precision, value_bytes
from ..base.ops import Counts, Elementwise, Op
from .blocks import Block, BlockState, Matrix, ParallelConfig, SavedActivations


@dataclass(frozen=True)
class Recurrent(Block):
    """A projection, a short causal convolution, a scan over a state matrix, and a projection."""

    heads: int
    projected: int
    inner: int
    conv_channels: int
    conv_kernel: int
    state_values: int
    other_values: int  # the convolution's bias, decays, skips and norms
    bias: bool = False
    step_rank: int = 0  # Mamba gets its step size, and B and C, through two more products
    step_outputs: int = 0

    def matrices(self, parallel: ParallelConfig) -> list[Matrix]:
        inner = parallel.per_rank(self.inner)
        matrices = [
            Matrix(
                "mixer_in", "attention", self.hidden, parallel.per_rank(self.projected), self.bias
            ),
            Matrix("mixer_out", "attention", inner, self.hidden, self.bias),
        ]
        if self.step_rank:
            matrices.insert(1, Matrix("mixer_select", "mixer", inner, self.step_outputs))
            matrices.insert(2, Matrix("mixer_step", "mixer", self.step_rank, inner, True))
        return matrices

    def vector_parameters(self, parallel: ParallelConfig) -> int:
        return parallel.per_rank(self.conv_channels * self.conv_kernel + self.other_values)

    def state(self, parallel: ParallelConfig) -> BlockState:
        values = self.state_values + self.conv_channels * (self.conv_kernel - 1)
        return BlockState(
            fixed=parallel.per_rank(values), matrix=parallel.per_rank(self.state_values)
        )

    def saved_activations(self, parallel: ParallelConfig) -> SavedActivations:
        return SavedActivations(parallel.per_rank(self.projected + self.conv_channels + self.inner))

    def operators(self, tokens: Counts, parallel: ParallelConfig, precision: Precision) -> list[Op]:
        passes = {"convolution": 2 * self.conv_channels, "gated_norm": 3 * self.inner}
        return [
            *super().operators(tokens, parallel, precision),
            *(
                Elementwise(name, precision.base, 1.0 * tokens * parallel.per_rank(values))
                for name, values in passes.items()
            ),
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
        """The state is read and written once for each token decoded, or each chunk of a prompt."""
        chunks = 1.0 if new is None else 1 + new / _SCAN_CHUNK_TOKENS
        state = self.state(parallel)
        widening = value_bytes(precision.state or precision.base) / value_bytes(precision.base)
        values = state.fixed + (widening - 1) * state.matrix
        return [Elementwise("scan", precision.base, 2.0 * batch * chunks * values)]


_SCAN_CHUNK_TOKENS = 64
