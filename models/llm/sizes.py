"""The bytes of weights and of sequence state on each GPU of a layout."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from ..base.dtypes import Precision, value_bytes
from .architecture import Architecture
from .blocks import Block, ParallelConfig, Tower


class SequenceState(NamedTuple):
    """The bytes that one sequence keeps on one GPU."""

    full_bytes_per_token: float
    windows: tuple[tuple[int, float], ...] = ()  # a length, and more bytes for each token up to it
    fixed_bytes: float = 0  # recurrent state

    @property
    def token_bytes(self) -> float:
        return self.full_bytes_per_token + sum(each_bytes for _, each_bytes in self.windows)

    def size_bytes(self, tokens: int, block_tokens: int = 1) -> float:
        """In whole blocks."""
        size_bytes = -(-tokens // block_tokens) * self.full_bytes_per_token
        for window, each_bytes in self.windows:
            size_bytes += -(-min(tokens, window) // block_tokens) * each_bytes
        return block_tokens * size_bytes + self.fixed_bytes

    def plus(self, other: "SequenceState") -> "SequenceState":
        return SequenceState(
            self.full_bytes_per_token + other.full_bytes_per_token,
            self.windows + other.windows,
            self.fixed_bytes + other.fixed_bytes,
        )


class Stage(NamedTuple):
    """One GPU of one pipeline stage."""

    layers: range
    blocks: tuple[tuple[Block, int], ...]  # of those layers, with counts
    weights_by_role: Mapping[str, float]
    weights_bytes: float
    state: SequenceState


def stage_layers(layers: int, pp: int) -> list[range]:
    """As vLLM deals them: spare layers go to the stages before the last, which has the output."""
    counts = [layers // pp + (2 <= pp - stage <= layers % pp + 1) for stage in range(pp)]
    return [range(sum(counts[:stage]), sum(counts[: stage + 1])) for stage in range(pp)]


def stages(
    model: Architecture, parallel: ParallelConfig, precision: Precision
) -> tuple[Stage, ...]:
    return tuple(
        _stage(model, parallel, precision, layers, index == 0, index == parallel.pp - 1)
        for index, layers in enumerate(stage_layers(model.layers, parallel.pp))
    )


@lru_cache(maxsize=1024)
def fullest_stage(model: Architecture, parallel: ParallelConfig, precision: Precision) -> Stage:
    """The most weights and the most state that any stage has, which is what must fit."""
    each = stages(model, parallel, precision)
    state = max((stage.state for stage in each), key=lambda state: state.size_bytes(2**14))
    return max(each, key=lambda stage: stage.weights_bytes)._replace(state=state)


def _stage(
    model: Architecture,
    parallel: ParallelConfig,
    precision: Precision,
    layers: range,
    first: bool,
    last: bool,
) -> Stage:
    blocks: Counter[Block] = Counter()
    for layer, repeats in Counter(model.stack[layers.start : layers.stop]).items():
        for block in layer:
            blocks[block] += repeats
    sizes: dict[str, float] = defaultdict(float)
    base_bytes = value_bytes(precision.base)
    outer = [block for block in model.outer if (first if isinstance(block, Tower) else last)]
    for block, count in (*blocks.items(), *((block, 1) for block in outer)):
        sizes[block.vector_role] += count * block.vector_parameters(parallel) * base_bytes
        for matrix in block.matrices(parallel):
            sizes[matrix.role] += count * precision.matrix_bytes(matrix)
    plain = Precision(precision.base)
    for index, name in precision.spared:
        if index in layers:
            for matrix in (
                m for b in model.stack[index] for m in b.matrices(parallel) if m.name == name
            ):
                sizes[matrix.role] += plain.matrix_bytes(matrix) - precision.matrix_bytes(matrix)
    # A tied matrix is kept at both ends of a pipeline.
    output, table = (model.embedding.matrices(parallel) * 2)[:2]
    for matrix in {*[output] * last, *[table] * first}:
        sizes[matrix.role] += precision.matrix_bytes(matrix)
    sizes["embedding"] += first * model.embedding.vector_parameters(parallel) * base_bytes
    by_role = {role: size * precision.stored_factor(role) for role, size in sizes.items() if size}
    state = _state(blocks, parallel, precision, model.window)
    return Stage(layers, tuple(blocks.items()), by_role, sum(by_role.values()), state)


def _state(
    blocks: Mapping[Block, int], parallel: ParallelConfig, precision: Precision, window: int | None
) -> SequenceState:
    values = {False: 0, True: 0}
    fixed_bytes = 0.0
    for block, count in blocks.items():
        state = block.state(parallel)
        values[state.windowed] += count * state.per_token
        fixed_bytes += count * state.fixed_bytes(precision)
    each_bytes = value_bytes(precision.kv)
    windows = ((window, values[True] * each_bytes),) if window and values[True] else ()
    return SequenceState(values[False] * each_bytes, windows, fixed_bytes)
