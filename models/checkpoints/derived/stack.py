"""Turns a trace into a model's embedding, layers and outer blocks, with every parameter in one."""

import math
import re
from collections import defaultdict
from typing import NamedTuple

from ...llm.architecture import Layer
from ...llm.attention import Attention
from ...llm.blocks import SINGLE_GPU, Block, Embedding, Matrix, Norm, Tower
from ...llm.residual import HyperConnection
from ...llm.sparse import PooledAttention
from .attention import attention_blocks, attention_softmaxes
from .branches import Branch, biases_of, by_layer, linear, module_of, norms_of, split
from .feed_forward import dense_blocks, experts_blocks
from .recurrent import recurrent_blocks
from .remainder import Remainder
from .steps import OUTSIDE, Kind, Trace, UnexplainedError

_LARGEST_REMAINDER = 0.25  # of the weights that a token uses in a layer
_USUAL_NORMS = 2
_UP_TO_THE_LAYER = re.compile(r"^.*?\.\d+\.")


class Parts(NamedTuple):
    """The blocks of a model."""

    embedding: Embedding
    stack: tuple[Layer, ...]
    outer: list[Block]
    modules: dict[str, list[str]]  # the names within a layer of each matrix's modules


def read_parts(trace: Trace) -> Parts:
    """The blocks that the trace shows. Raise an UnexplainedError unless they have all of it."""
    layers = by_layer(trace.steps)
    outside = layers.pop(OUTSIDE)
    entering = [step.shape for step in trace.steps if step.kind == Kind.STREAM]
    if not layers or len(entering) != len(layers):
        raise UnexplainedError("it is no stack of layers that each run once")
    tables = (trace.steps[index] for index in outside if trace.steps[index].kind == Kind.TABLE)
    widths = {step.shape[1] for step in tables}
    hidden = max(widths, default=1)
    streams, spare = divmod(math.prod(entering[0]), trace.tokens * hidden)
    if len(widths) != 1 or len(set(entering)) > 1 or spare:
        raise UnexplainedError("its embedding tables and its layers differ in width")
    modules: dict[str, list[str]] = defaultdict(list)
    stack = tuple(_layer(trace, indices, hidden, streams, modules) for indices in layers.values())
    embedding, outer = _ends(trace, outside, hidden, streams)
    blocks = [embedding, *outer, *(block for layer in stack for block in layer)]
    if sum(block.parameters for block in blocks) != sum(map(trace.values, trace.parameters)):
        raise UnexplainedError("its layers share weights")
    windows = {b.window for b in blocks if isinstance(b, Attention | PooledAttention) and b.window}
    if len(windows) > 1:
        raise UnexplainedError("its sliding windows differ in length")
    return Parts(embedding, stack, outer, dict(modules))


def _layer(
    trace: Trace, indices: list[int], hidden: int, streams: int, modules: dict[str, list[str]]
) -> Layer:
    branches, on_stream = split(trace, indices, hidden)
    routed = [branch for branch in branches if branch.find(Kind.EXPERTS)]
    blocks: list[Block] = []
    for branch in _with_gates_in_routers(branches, routed):
        if not branch.linears:
            raise branch.unexplained("has no matrix")
        if branch in routed:
            own = experts_blocks(branch)
        elif branch.find(Kind.STATE) or branch.find(Kind.CONVOLVED):
            own = recurrent_blocks(branch)
        elif attention_softmaxes(branch):
            own = attention_blocks(branch)
        else:
            own = dense_blocks(branch, streams, routed)
        blocks += own
        for matrix in (matrix for block in own for matrix in block.matrices(SINGLE_GPU)):
            if (module := _module(branch, matrix)) and module not in modules[matrix.name]:
                modules[matrix.name].append(module)
    ordinary = [block for block in blocks if not isinstance(block, Remainder)]
    if not norms_of(trace, on_stream, hidden):  # Norms without weights leave no step.
        blocks += [Norm(hidden, 0)] * len(ordinary[:_USUAL_NORMS])
    blocks += _vectors(trace, on_stream, hidden)
    rest = [block for block in blocks if isinstance(block, Remainder)]
    left = sum(block.parameters for block in rest)
    if left > _LARGEST_REMAINDER * sum(block.active_parameters for block in blocks):
        layer = trace.steps[indices[0]].layer
        raise UnexplainedError(f"{left:,} parameters of layer {layer} are in no known block")
    if not rest:
        return tuple(blocks)
    projections = tuple(matrix for block in rest for matrix in block.projections)
    joined = Remainder(hidden, sum(block.vectors for block in rest), projections, streams)
    return (*(block for block in blocks if not isinstance(block, Remainder)), joined)


def _with_gates_in_routers(branches: list[Branch], routed: list[Branch]) -> list[Branch]:
    """Engines give a shared expert's gate, which has one output, to the router's GEMM."""
    for gate in [each for each in branches if [one.outputs for one in each.linears] == [1]]:
        if router := next((each for each in routed if each.operands & gate.operands), None):
            router.indices += gate.indices
            router.linears[:0] = gate.linears
            branches = [each for each in branches if each is not gate]
    return branches


def _module(branch: Branch, matrix: Matrix) -> str:
    """The module by which a quantised checkpoint names a matrix, or a fused one's first part."""
    if matrix.role == "experts":
        stacked = branch.trace.steps[branch.find(Kind.EXPERTS)[0]].weights[0]
        name = f"{module_of(stacked)}.0.{matrix.name.removeprefix('experts_')}_proj"
    else:
        is_output = matrix.outputs == branch.hidden
        alike = [each for each in branch.linears if each.inputs == matrix.inputs]
        same = (e for e in alike if e.outputs == matrix.outputs and e.writes == is_output)
        name = next(same, alike[0]).module if alike else ""
    return _UP_TO_THE_LAYER.sub("", name)


def _vectors(trace: Trace, weights: list[str], hidden: int) -> list[Block]:
    """The norms among weights that are applied to the stream, and the rest, such as scales."""
    rest = sum(values for values in map(trace.values, weights) if values != hidden)
    return [*norms_of(trace, weights, hidden), *([Remainder(hidden, rest)] if rest else [])]


def _ends(
    trace: Trace, indices: list[int], hidden: int, streams: int
) -> tuple[Embedding, list[Block]]:
    """The embedding, and the other blocks before and after the layers."""
    outside = Branch(trace, hidden, indices)
    kinds = {trace.steps[index].kind for index in indices}
    tables = [trace.steps[index] for index in outside.find(Kind.TABLE)]
    if not kinds <= {Kind.TOKENS, Kind.TABLE, Kind.LINEAR, Kind.VECTOR}:
        raise UnexplainedError("it mixes tokens outside its layers")
    table = max(tables, key=lambda step: (bool(step.sources), step.shape))
    vocabulary = table.shape[0]
    positions = sum(step.shape[0] for step in tables if step is not table)
    biases = {name for index in indices for name in biases_of(trace, index)}
    applied = {name for i in outside.find(Kind.VECTOR) for name in trace.steps[i].weights}
    outer = _vectors(trace, sorted(applied - biases), hidden)
    linears = [linear(trace, index) for index in outside.find(Kind.LINEAR)]
    embedding = Embedding(hidden, vocabulary, tied=True, positions=positions)
    if linears and (linears[-1].inputs, linears[-1].outputs) == (hidden, vocabulary):
        head = linears.pop()
        is_tied = trace.steps[head.step].weights == table.weights
        embedding = Embedding(hidden, vocabulary, is_tied, head.bias, positions)
    elif trace.generates:
        raise UnexplainedError("its output layer does not score the embedding's vocabulary")
    final_mix = HyperConnection(hidden, streams, is_final=True)
    norms = [block for block in outer if isinstance(block, Norm)]
    left = sum(each.values + each.bias * each.outputs for each in linears)
    left += sum(block.parameters for block in outer if isinstance(block, Remainder))
    if streams > 1 and left == final_mix.parameters:
        outer = [*norms, final_mix]
    elif left and not trace.generates:
        outer = [*norms, Tower(hidden, left)]  # a task's head
    elif linears:
        others = (
            Matrix("other_outer", "outer", e.inputs, e.outputs * e.groups, e.bias) for e in linears
        )
        outer.append(Remainder(hidden, 0, tuple(others)))
    used = {name for step in trace.steps for name in step.weights}
    if idle := sum(trace.values(name) for name in trace.parameters if name not in used):
        outer.append(Tower(hidden, idle))
    return embedding, outer
