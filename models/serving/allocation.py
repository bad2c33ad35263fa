"""What an engine allocates beyond the bytes that weights and sequences really hold."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from ..base.dtypes import LAYER_ROLES, Precision
from ..base.units import round_up
from ..llm.architecture import Architecture
from ..llm.blocks import ParallelConfig
from ..llm.feed_forward import Experts
from ..llm.sizes import SequenceState, Stage, token_bytes
from .engines import EngineSpec

_UNPOOLED_BYTES = 4  # engines keep the tokens that wait to be pooled in 32 bits


def with_padded_experts(
    stage: Stage, parallel: ParallelConfig, precision: Precision, padding: Sequence[int]
) -> Stage:
    """The stage with its MXFP4 experts padded for their kernel, by an engine's `mxfp4_padding`."""
    if not padding or precision.of("experts") != "mxfp4":
        return stage
    width_multiple, hidden_multiple, inputs_multiple, outputs_multiple = padding
    by_role = dict(stage.weights_by_role)
    for block, count in stage.blocks:
        if not isinstance(block, Experts):
            continue
        _, up, down = block.matrices(parallel)
        width = round_up(down.inputs, width_multiple)
        hidden = round_up(block.expert_hidden, hidden_multiple)
        up_width = (1 + block.gated) * width
        for matrix, inputs, outputs in ((up, hidden, up_width), (down, width, hidden)):
            padded = matrix._replace(
                inputs=round_up(inputs, inputs_multiple),
                outputs=round_up(outputs, outputs_multiple),
            )
            extra_bytes = precision.matrix_bytes(padded) - precision.matrix_bytes(matrix)
            by_role["experts"] += count * extra_bytes
    return stage._replace(weights_by_role=by_role)


def adapter_slot_values(stage: Stage, parallel: ParallelConfig) -> int:
    """One GPU's parameters for a LoRA adapter of rank 1 on every projection, each expert's too."""
    values = 0
    for block, count in stage.blocks:
        for matrix in block.matrices(parallel):
            if matrix.role in LAYER_ROLES:
                # Each projection of a fused matrix has an A factor of its own.
                fused = {"qkv": 3, f"{matrix.role}_up": 1 + getattr(block, "gated", False)}
                inputs = fused.get(matrix.name, 1) * matrix.inputs
                values += count * matrix.copies * (inputs + matrix.outputs)
    return values


def unpooled_bytes(stage: Stage, parallel: ParallelConfig) -> int:
    """The most that one sequence holds of tokens that wait to be pooled, before any padding."""
    return _UNPOOLED_BYTES * sum(n * block.state(parallel).unpooled for block, n in stage.blocks)


def in_split_pools(state: SequenceState, ratio: float) -> SequenceState:
    """What a sequence uses up in SGLang, whose windowed layers have a pool of their own with
    `ratio` times the tokens of the other layers' pool.

    Each token of the other layers' pool comes with its share of the windowed one, needed or not.
    Up to the window's length the windowed pool fills first, so such tokens count for more. That is
    exact for a sequence within the window, and errs on the safe side for a longer one.
    """
    ((window, window_bytes),) = state.windows
    token_bytes = state.full_bytes_per_token + ratio * window_bytes
    return SequenceState(token_bytes, ((window, token_bytes * (1 / ratio - 1)),), state.fixed_bytes)


class LayerGroups:
    """The layout of vLLM's hybrid KV cache, in which a block has a page for each layer of a group.

    The layers of each kind (full, windowed or recurrent) are padded to whole groups of one size,
    and a recurrent layer's state is padded to the page of an attention layer. Where pages differ in
    size, as those of pooled entries do, a block is the pages of all the caches that grow, and each
    other kind of cache is packed into such blocks.
    """

    def __init__(self, model: Architecture, parallel: ParallelConfig, precision: Precision) -> None:
        self._layers: Counter[str] = Counter()
        self._attention_bytes = 0.0  # the KV cache of one token in one attention layer
        self._window_bytes = 0.0  # the same in one windowed layer
        self._full_bytes = 0.0  # what one token adds to all the caches that grow
        self._state_bytes = 0.0  # the state of one recurrent layer
        # For each number of tokens to a pooled entry: the bytes that a token takes until it is
        # pooled, and the most tokens that wait.
        self._unpooled_bytes: dict[int, float] = defaultdict(float)
        self._waiting_tokens: dict[int, int] = {}
        for block, count in model.blocks:
            state = block.state(parallel)
            size_bytes = token_bytes(state, precision)
            if state.fixed:
                self._layers["recurrent"] += count
                self._state_bytes = state.fixed_bytes(precision)
            elif state.windowed and size_bytes:
                self._layers["windowed"] += count
                self._attention_bytes = self._window_bytes = size_bytes
            elif size_bytes:
                self._full_bytes += count * size_bytes
                if not state.is_index:  # An indexer's keys share its layer's attention's blocks.
                    self._layers["full"] += count
                    self._attention_bytes = size_bytes
            if state.unpooled:
                values = block.matrices(parallel)[0].outputs
                self._unpooled_bytes[state.tokens_per_entry] += count * values * _UNPOOLED_BYTES
                self._waiting_tokens[state.tokens_per_entry] = state.unpooled // values
        # A group has the layers of the rarest kind, unless one group for each kind wastes little.
        fewest = min(self._layers.values(), default=1)
        most = max(self._layers.values(), default=1)
        self._group_layers = most if most < 1.5 * fewest else fewest

    @property
    def state_blocks(self) -> int:
        """The blocks that one sequence's recurrent state takes."""
        return math.ceil(self._layers["recurrent"] / self._group_layers)

    def block_tokens(self, usual_tokens: int) -> int:
        """The least multiple of the usual block size whose page holds a recurrent layer's state."""
        if not (self._attention_bytes and self._state_bytes):
            return usual_tokens
        return round_up(math.ceil(self._state_bytes / self._attention_bytes), usual_tokens)

    def allocated(self, state: SequenceState, engine: EngineSpec, states: int) -> SequenceState:
        """A sequence's state with the padding of its groups and pages, where it keeps so many
        recurrent `states`."""
        block_bytes = engine.block_tokens * self._full_bytes
        fixed_bytes = states * state.fixed_bytes * self._padding("recurrent")
        if self._layers["full"] and self._state_bytes:
            fixed_bytes *= max(block_bytes / self._layers["full"] / self._state_bytes, 1)
        full_padding, window_padding = self._padding("full"), self._padding("windowed")
        if engine.window_block_tokens and self._window_bytes and block_bytes:
            page_bytes = engine.window_block_tokens * self._window_bytes
            groups = math.ceil(self._layers["windowed"] / max(block_bytes // page_bytes, 1))
            full_padding = 1
            window_padding = groups * max(block_bytes / page_bytes, 1) / self._layers["windowed"]
        if engine.pages_unpooled:  # The waiting tokens may straddle one more block.
            for ratio, tokens in self._unpooled_block_tokens(block_bytes).items():
                fixed_bytes += (math.ceil(self._waiting_tokens[ratio] / tokens) + 1) * block_bytes
        elif self._unpooled_bytes:  # They go round in one block.
            fixed_bytes += block_bytes
        return SequenceState(
            state.full_bytes_per_token * full_padding,
            tuple((window, size * window_padding) for window, size in state.windows),
            fixed_bytes,
        )

    def unpooled_token_bytes(self, engine: EngineSpec) -> float:
        """What a prompt's token holds until its step has pooled it, if that is in the pool."""
        if not engine.pages_unpooled:
            return 0
        block_bytes = engine.block_tokens * self._full_bytes
        return sum(block_bytes / n for n in self._unpooled_block_tokens(block_bytes).values())

    def _unpooled_block_tokens(self, block_bytes: float) -> dict[int, float]:
        """For each size of pooled entry, the waiting tokens that a block holds: a power of two."""
        return {
            ratio: 2 ** math.floor(math.log2(block_bytes / size_bytes))
            for ratio, size_bytes in self._unpooled_bytes.items()
        }

    def _padding(self, kind: str) -> float:
        """The layers that are allocated for a kind, over those that the model has."""
        layers = self._layers[kind]
        return round_up(layers, self._group_layers) / layers if layers else 1
