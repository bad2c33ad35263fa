"""The bytes of weights, KV cache and recurrent state on one GPU, before an engine pads them."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from ..base.dtypes import Format, Precision, value_bytes
from ..base.units import round_up
from .architecture import Architecture, CountedBlocks, count_blocks
from .blocks import SINGLE_GPU, Block, BlockState, ParallelConfig, Tower

_TYPICAL_TOKENS = 2**14  # the length at which the stages' KV caches are compared


class SequenceState(NamedTuple):
    """The bytes that one sequence keeps on one GPU, as a function of its length."""

    full_bytes_per_token: float  # the KV cache of the layers that keep every token
    # For the other layers: each window's length in tokens, and the bytes for each token up to it.
    windows: tuple[tuple[int, float], ...] = ()
    fixed_bytes: float = 0  # recurrent state

    @property
    def token_bytes(self) -> float:
        """The KV cache of one token, in a sequence that is shorter than every window."""
        return self.full_bytes_per_token + sum(each_bytes for _, each_bytes in self.windows)

    def size_bytes(self, tokens: int, block_tokens: int = 1) -> float:
        """All that a sequence of `tokens` keeps, with its KV cache rounded up to whole blocks."""
        size_bytes = round_up(tokens, block_tokens) * self.full_bytes_per_token
        for window, each_bytes in self.windows:
            size_bytes += round_up(min(tokens, window), block_tokens) * each_bytes
        return size_bytes + self.fixed_bytes

    def plus(self, other: "SequenceState") -> "SequenceState":
        """The state of a sequence that runs in two models, such as a target and its draft."""
        return SequenceState(
            self.full_bytes_per_token + other.full_bytes_per_token,
            self.windows + other.windows,
            self.fixed_bytes + other.fixed_bytes,
        )


class Stage(NamedTuple):
    """What one GPU of one pipeline stage holds."""

    layers: range
    blocks: CountedBlocks  # of those layers
    weights_by_role: Mapping[str, float]  # in bytes
    state: SequenceState

    @property
    def weights_bytes(self) -> float:
        """The weights of every role together."""
        return sum(self.weights_by_role.values())


@lru_cache(maxsize=1024)
def fullest_stage(
    model: Architecture, parallel: ParallelConfig, precision: Precision, towers: bool = True
) -> Stage:
    """The most weights and the most state that any stage has, which is what each GPU must fit.

    Without `towers`, the language model is loaded alone.
    """
    stages = [
        _stage(model, parallel, precision, layers, towers)
        for layers in _stage_layers(model.layers, parallel.pp)
    ]
    state = max((s.state for s in stages), key=lambda state: state.size_bytes(_TYPICAL_TOKENS))
    return max(stages, key=lambda stage: stage.weights_bytes)._replace(state=state)


@lru_cache(maxsize=1024)
def typed_blocks(
    model: Architecture, precision: Precision, layers: range | None = None
) -> tuple[tuple[Block, Precision, int], ...]:
    """Each distinct block of `layers`, or of all, with the types that it has and how often it has
    them. A block is listed again where some layers store it in other types."""
    counts: Counter[tuple[Block, tuple[Format | None, ...]]] = Counter()
    first_types: dict[tuple[Block, tuple[Format | None, ...]], Precision] = {}
    groups: dict[tuple[bool, ...], list[int]] = defaultdict(list)
    for index in range(model.layers) if layers is None else layers:
        groups[tuple(index in differing for differing, _ in precision.layer_formats)].append(index)
    for indices in groups.values():
        types = precision.in_layer(indices[0])
        for block, count in count_blocks(model.stack[index] for index in indices):
            key = block, tuple(map(types.format_of, block.matrices(SINGLE_GPU)))
            first_types.setdefault(key, types)
            counts[key] += count
    return tuple((key[0], first_types[key], count) for key, count in counts.items())


def _stage_layers(layers: int, pp: int) -> list[range]:
    """Deal layers as vLLM does: spare ones go to the stages just before the last, since that one
    has the output layer."""
    counts = (layers // pp + (2 <= pp - stage <= layers % pp + 1) for stage in range(pp))
    return [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]


def _stage(
    model: Architecture, parallel: ParallelConfig, precision: Precision, layers: range, towers: bool
) -> Stage:
    is_first = layers.start == 0
    is_last = layers.stop == model.layers
    blocks = count_blocks(model.stack[index] for index in layers)
    outer = [
        (block, precision, 1)
        for block in model.outer
        if (is_first and towers if isinstance(block, Tower) else is_last)
    ]
    sizes: dict[str, float] = defaultdict(float)
    base_bytes = value_bytes(precision.base)
    for block, types, count in (*typed_blocks(model, precision, layers), *outer):
        sizes[block.vector_role] += count * block.vector_parameters(parallel) * base_bytes
        for matrix in block.matrices(parallel):
            sizes[matrix.role] += count * types.matrix_bytes(matrix)

    # A tied embedding is one matrix: a single stage holds it once, and a pipeline at both ends.
    ends = model.embedding.matrices(parallel)
    for matrix in {end for end, is_held in ((ends[0], is_last), (ends[-1], is_first)) if is_held}:
        sizes[matrix.role] += precision.matrix_bytes(matrix)
    sizes["embedding"] += is_first * model.embedding.vector_parameters(parallel) * base_bytes
    by_role = {role: size * precision.stored_factor(role) for role, size in sizes.items() if size}
    return Stage(layers, blocks, by_role, _state(blocks, parallel, precision, model.window))


def token_bytes(state: BlockState, precision: Precision) -> float:
    """The bytes that each token adds to one block's cache."""
    is_own_type = state.is_index and precision.index_bits
    return state.per_token * (precision.index_bits / 8 if is_own_type else precision.kv_value_bytes)


def _state(
    blocks: CountedBlocks, parallel: ParallelConfig, precision: Precision, window: int | None
) -> SequenceState:
    states = [(block.state(parallel), count) for block, count in blocks]
    full_bytes = sum(n * token_bytes(state, precision) for state, n in states if not state.windowed)
    window_bytes = sum(n * token_bytes(state, precision) for state, n in states if state.windowed)
    return SequenceState(
        full_bytes,
        windows=((window, window_bytes),) if window and window_bytes else (),
        fixed_bytes=sum(n * state.fixed_bytes(precision) for state, n in states),
    )
