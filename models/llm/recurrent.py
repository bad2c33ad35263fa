"""Layers whose state has a fixed size: Mamba, Mamba-2 and gated DeltaNet."""

from dataclasses import dataclass

from ..base.dtypes import Precision, value_bytes
from ..base.ops import Counts, Elementwise, Op
from .blocks import Block, Matrix, ParallelConfig, Saved, State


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

    def matrices(self, shard: ParallelConfig) -> list[Matrix]:
        inner = shard.part(self.inner)
        matrices = [
            Matrix("mixer_in", "attention", self.hidden, shard.part(self.projected), self.bias),
            Matrix("mixer_out", "attention", inner, self.hidden, self.bias),
        ]
        if self.step_rank:
            matrices.insert(1, Matrix("mixer_select", "mixer", inner, self.step_outputs))
            matrices.insert(2, Matrix("mixer_step", "mixer", self.step_rank, inner, True))
        return matrices

    def vector_values(self, shard: ParallelConfig) -> int:
        return shard.part(self.conv_channels * self.conv_kernel + self.other_values)

    def state(self, shard: ParallelConfig) -> State:
        values = self.state_values + self.conv_channels * (self.conv_kernel - 1)
        return State(fixed=shard.part(values), matrix=shard.part(self.state_values))

    def saved(self, shard: ParallelConfig) -> Saved:
        return Saved(shard.part(self.projected + self.conv_channels + self.inner))

    def operators(self, tokens: Counts, shard: ParallelConfig, precision: Precision) -> list[Op]:
        passes = {"convolution": 2 * self.conv_channels, "gated_norm": 3 * self.inner}
        return [
            *super().operators(tokens, shard, precision),
            *(
                Elementwise(name, precision.base, 1.0 * tokens * shard.part(values))
                for name, values in passes.items()
            ),
            *self._all_reduce(tokens, shard),
        ]

    def attention(
        self,
        batch: Counts,
        new: Counts | None,
        prefix: Counts,
        shard: ParallelConfig,
        precision: Precision,
    ) -> list[Op]:
        """The state is read and written once for each token decoded, or each chunk of a prompt."""
        chunks = 1.0 if new is None else 1 + new / _SCAN_CHUNK_TOKENS
        state = self.state(shard)
        widening = value_bytes(precision.state or precision.base) / value_bytes(precision.base)
        values = state.fixed + (widening - 1) * state.matrix
        return [Elementwise("scan", precision.base, 2.0 * batch * chunks * values)]


_SCAN_CHUNK_TOKENS = 64
