"""What an engine allocates beyond the bytes that weights and sequences really hold."""

import math
from collections import Counter
from collections.abc import Sequence

from ..base.dtypes import LAYER_ROLES, Precision, value_bytes
from ..llm.architecture import Architecture
from ..llm.blocks import Experts, ParallelConfig
from ..llm.sizes import SequenceState, Stage


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def with_padded_experts(
    stage: Stage, parallel: ParallelConfig, precision: Precision, padding: Sequence[int]
) -> Stage:
    """The stage with its MXFP4 experts padded for their kernel, by an engine's `mxfp4_padding`."""
    if not padding or precision.of("experts") != "mxfp4":
        return stage
    width_multiple, hidden_multiple, inputs_multiple, outputs_multiple = padding
    extra_bytes = 0.0
    for block, count in stage.blocks:
        if not isinstance(block, Experts):
            continue
        _, up, down = block.matrices(parallel)
        width = _round_up(down.inputs, width_multiple)
        hidden = _round_up(block.hidden, hidden_multiple)
        up_width = width * (up.outputs // down.inputs)
        for matrix, inputs, outputs in ((up, hidden, up_width), (down, width, hidden)):
            padded = matrix._replace(
                inputs=_round_up(inputs, inputs_multiple),
                outputs=_round_up(outputs, outputs_multiple),
            )
            extra_bytes += count * (precision.matrix_bytes(padded) - precision.matrix_bytes(matrix))
    by_role = {
        role: size + extra_bytes if role == "experts" else size
        for role, size in stage.weights_by_role.items()
    }
    return stage._replace(weights_by_role=by_role, weights_bytes=sum(by_role.values()))


def adapter_slot_bytes(
    stage: Stage, parallel: ParallelConfig, precision: Precision, rank: int
) -> float:
    """The room on one GPU for a LoRA adapter on every projection, each expert's included."""
    values = 0
    for block, count in stage.blocks:
        for matrix in block.matrices(parallel):
            if matrix.role not in LAYER_ROLES:
                continue
            # Each projection of a fused matrix has a first factor of its own.
            projections = 1
            if matrix.name == "qkv":
                projections = 3
            elif matrix.name == f"{matrix.role}_up" and getattr(block, "gated", False):
                projections = 2
            values += count * matrix.copies * (projections * matrix.inputs + matrix.outputs)
    return values * rank * value_bytes(precision.base)


def without_windows(state: SequenceState) -> SequenceState:
    """The state of a sequence whose windowed layers keep every token."""
    return SequenceState(state.token_bytes, (), state.fixed_bytes)


def in_split_pools(state: SequenceState, ratio: float) -> SequenceState:
    """What a sequence uses up where windowed layers have a pool of `ratio` times the tokens.

    Each token of the other layers' pool comes with its share of the windowed one, needed or not.
    Up to the window's length the windowed pool fills first, so such tokens count for more. That is
    exact for a sequence within the window, and errs on the safe side for a longer one.
    """
    ((window, window_bytes),) = state.windows
    token_bytes = state.full_bytes_per_token + ratio * window_bytes
    return SequenceState(token_bytes, ((window, token_bytes * (1 / ratio - 1)),), state.fixed_bytes)


class LayerGroups:
    """vLLM's hybrid cache. A block holds one page for each layer of a group.

    Each kind of layer (full, windowed or recurrent) is padded to whole groups of one size, and a
    recurrent layer's state is padded to the page of an attention layer.
    """

    def __init__(self, model: Architecture, parallel: ParallelConfig, precision: Precision) -> None:
        self._layers: Counter[str] = Counter()
        self._token_bytes = 0.0  # in one attention layer
        self._state_bytes = 0.0  # of one recurrent layer
        for block, count in model.blocks:
            state = block.state(parallel)
            if state.fixed:
                self._layers["recurrent"] += count
                self._state_bytes = state.fixed_bytes(precision)
            elif state.per_token:
                self._layers["windowed" if state.windowed else "full"] += count
                self._token_bytes = state.per_token * value_bytes(precision.kv)
        fewest = min(self._layers.values(), default=1)
        most = max(self._layers.values(), default=1)
        self._size = most if most < 1.5 * fewest else fewest

    @property
    def state_blocks(self) -> int:
        """The blocks that one sequence's recurrent state takes."""
        return math.ceil(self._layers["recurrent"] / self._size)

    def block_tokens(self, usual_tokens: int) -> int:
        """The least multiple of the usual block whose page holds a recurrent layer's state."""
        if not (self._token_bytes and self._state_bytes):
            return usual_tokens
        return _round_up(math.ceil(self._state_bytes / self._token_bytes), usual_tokens)

    def padded(self, state: SequenceState, block_tokens: int) -> SequenceState:
        """A sequence's state with the padding of its groups and pages."""
        fixed_bytes = state.fixed_bytes * self._padding("recurrent")
        if self._token_bytes and self._state_bytes:
            fixed_bytes *= max(block_tokens * self._token_bytes / self._state_bytes, 1)
        return SequenceState(
            state.full_bytes_per_token * self._padding("full"),
            tuple((window, size * self._padding("windowed")) for window, size in state.windows),
            fixed_bytes,
        )

    def _padding(self, kind: str) -> float:
        layers = self._layers[kind]
        return _round_up(layers, self._size) / layers if layers else 1
