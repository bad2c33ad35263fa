"""The block kind whose state has a fixed size: Mamba, Mamba-2 and the gated delta rule."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..base.dtypes import Precision
from ..base.ops import Op
from ..base.sequence_ops import CausalConv, DeltaRule, MambaScan
from .blocks import AttentionShape, Block, BlockState, Matrix, ParallelConfig, SavedActivations

_MAMBA2_CHUNK_TOKENS = 128
_DELTA_CHUNK_TOKENS = 64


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
    # The scan is a gated delta rule with this many value heads, or else Mamba's.
    delta_heads: int = 0
    channel_decay: bool = False  # each channel of a key decays at its own rate
    # The rank and the outputs of each gate that passes through a narrow vector. Every GPU computes
    # that vector whole, in the input projection.
    low_rank: tuple[tuple[int, int], ...] = ()

    def matrices(self, parallel: ParallelConfig) -> list[Matrix]:
        inner = parallel.per_rank(self.inner)
        selection = [
            Matrix("mixer_select", "mixer", inner, self.step_outputs),
            Matrix("mixer_step", "mixer", self.step_rank, inner, bias=True),
        ]
        projected = parallel.per_rank(self.projected) + sum(rank for rank, _ in self.low_rank)
        return [
            Matrix("mixer_in", "attention", self.hidden, projected, self.bias),
            *(Matrix("mixer_gate", "mixer", k, parallel.per_rank(n)) for k, n in self.low_rank),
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
        """Without its kernel, a scan runs by chunks in plain PyTorch. Each head then saves copies
        of its vectors, rows of scores within the chunk, and the state at each chunk's start."""
        inner = parallel.per_rank(self.projected + self.conv_channels + self.inner)
        state_size = self.state_values // self.inner
        if self.delta_heads:
            head = 8 * state_size + 5 * _DELTA_CHUNK_TOKENS
            plain = (
                self.delta_heads * head + 7 * self.inner + self.state_values // _DELTA_CHUNK_TOKENS
            )
        elif self.step_rank:  # Mamba-1 steps token by token, and keeps each decay, input and state
            plain = 3 * self.state_values
        else:
            head = 2 * state_size + 2 * _MAMBA2_CHUNK_TOKENS
            plain = (
                self.heads * head + 9 * self.inner + 2 * self.state_values // _MAMBA2_CHUNK_TOKENS
            )
        return SavedActivations(inner, unfused_fp32=parallel.per_rank(plain) * bool(state_size))

    def values_moved(self, parallel: ParallelConfig) -> dict[str, int]:
        return {"gated_norm": parallel.per_rank(3 * self.inner)}

    def splits_over(self, tp: int) -> bool:
        return self.heads % tp == 0

    def sequence_operators(
        self, sequences: AttentionShape, parallel: ParallelConfig, precision: Precision
    ) -> list[Op]:
        """The convolution and the scan. Each channel of Mamba-1 is a head of its own."""
        convolution = CausalConv(
            "convolution",
            precision.base,
            **sequences._asdict(),
            channels=parallel.per_rank(self.conv_channels),
            kernel_size=self.conv_kernel,
        )
        if not self.state_values:  # a gated convolution alone, as in LFM2
            return [convolution]
        if self.delta_heads:
            scan: Callable[..., Op] = partial(DeltaRule, channel_decay=self.channel_decay)
        else:
            scan = partial(MambaScan, chunk_size=1 if self.step_rank else _MAMBA2_CHUNK_TOKENS)
        heads = self.delta_heads or self.heads
        state_size = self.state_values // self.inner
        # Beside the scan's input, the convolution takes two vectors for each group of heads.
        groups = max((self.conv_channels - self.inner) // (2 * state_size), 1)
        if not self.conv_channels:  # plain linear attention, whose heads have their own keys
            groups = heads
        return [
            *([convolution] if self.conv_channels else []),
            scan(
                "scan",
                precision.base,
                **sequences._asdict(),
                state_dtype=precision.state or precision.base,
                heads=parallel.per_rank(heads),
                groups=parallel.per_rank(groups),
                head_dim=self.inner // heads,
                state_size=state_size,
            ),
        ]
