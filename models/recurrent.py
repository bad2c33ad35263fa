"""Layers whose state has a fixed size: Mamba, Mamba-2 and gated DeltaNet."""

from dataclasses import dataclass

from .blocks import Block, Matrix, Saved, Shard, State
from .config import Config
from .dtypes import Precision, value_bytes
from .ops import Counts, Elementwise, Op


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

    def matrices(self, shard: Shard) -> list[Matrix]:
        inner = shard.part(self.inner)
        matrices = [
            Matrix("mixer_in", "attention", self.hidden, shard.part(self.projected), self.bias),
            Matrix("mixer_out", "attention", inner, self.hidden, self.bias),
        ]
        if self.step_rank:
            matrices.insert(1, Matrix("mixer_select", "mixer", inner, self.step_outputs))
            matrices.insert(2, Matrix("mixer_step", "mixer", self.step_rank, inner, True))
        return matrices

    def vector_values(self, shard: Shard) -> int:
        return shard.part(self.conv_channels * self.conv_kernel + self.other_values)

    def state(self, shard: Shard) -> State:
        values = self.state_values + self.conv_channels * (self.conv_kernel - 1)
        return State(fixed=shard.part(values), matrix=shard.part(self.state_values))

    def saved(self, shard: Shard) -> Saved:
        return Saved(shard.part(self.projected + self.conv_channels + self.inner))

    def operators(self, tokens: Counts, shard: Shard, precision: Precision) -> list[Op]:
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
        self, batch: Counts, new: Counts | None, prefix: Counts, shard: Shard, precision: Precision
    ) -> list[Op]:
        """The state is read and written once for each token decoded, or each chunk of a prompt."""
        chunks = 1.0 if new is None else 1 + new / _SCAN_CHUNK_TOKENS
        state = self.state(shard)
        widening = value_bytes(precision.state or precision.base) / value_bytes(precision.base)
        values = state.fixed + (widening - 1) * state.matrix
        return [Elementwise("scan", precision.base, 2.0 * batch * chunks * values)]


_SCAN_CHUNK_TOKENS = 64


def read_recurrent(config: Config, hidden: int) -> Recurrent:
    readers = {"mamba": _mamba, "mamba2": _mamba2, "gated_delta": _gated_delta}
    return readers[config.family["Recurrent"]](config, hidden)


def _mamba(config: Config, hidden: int) -> Recurrent:
    inner = config.optional("mamba_expand") * hidden or config.optional("intermediate_size")
    inner, state = inner or config.size("expand") * hidden, config.size("state_size")
    is_auto = config.get("time_step_rank") in (None, "auto")
    rank = -(-hidden // 16) if is_auto else config.size("time_step_rank")
    other = inner * (state + 1 + bool(config.get("use_conv_bias")))
    other += (rank + 2 * state) * config.has("StepNorms")
    shape = (2 * inner, inner, inner, config.size("conv_kernel"), inner * state, other)
    return Recurrent(hidden, inner, *shape, bool(config.get("use_bias")), rank, rank + 2 * state)


def _mamba2(config: Config, hidden: int) -> Recurrent:
    heads, state = config.size("mamba_num_heads"), config.size("state_size")
    inner = heads * config.size("mamba_head_dim")
    channels = inner + 2 * config.size("n_groups") * state
    other = 3 * heads + inner + channels * bool(config.get("use_conv_bias"))
    shape = (inner + channels + heads, inner, channels, config.size("conv_kernel"), inner * state)
    return Recurrent(hidden, heads, *shape, other, bool(config.get("use_bias")))


def _gated_delta(config: Config, hidden: int) -> Recurrent:
    key_heads, key_dim = config.size("linear_num_key_heads"), config.size("linear_key_head_dim")
    heads, value_dim = config.size("linear_num_value_heads"), config.size("linear_value_head_dim")
    inner = heads * value_dim
    channels = 2 * key_heads * key_dim + inner
    shape = (channels + inner + 2 * heads, inner, channels, config.size("linear_conv_kernel_dim"))
    return Recurrent(hidden, key_heads, *shape, inner * key_dim, 2 * heads + value_dim)
