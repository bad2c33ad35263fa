"""Splits a layer's steps into its norms, and the branches that leave the residual stream."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...llm.blocks import Norm
from .steps import CACHED, Kind, Step, Trace, UnexplainedError


class Linear(NamedTuple):
    """A GEMM with a weight matrix, or with one for each of several groups of its inputs."""

    step: int
    module: str
    inputs: int
    outputs: int
    groups: int
    bias: bool
    reads: bool  # its input is the residual stream
    writes: bool  # its output is added to the stream

    @property
    def values(self) -> int:
        """Its weights, without the bias."""
        return self.inputs * self.outputs * self.groups


@dataclass(eq=False)
class Branch:
    """Steps that pass values to each other but not through the stream, such as an MLP's."""

    trace: Trace
    hidden: int
    indices: list[int] = field(default_factory=list)  # of its steps, in order
    linears: list[Linear] = field(default_factory=list)
    vectors: dict[str, int] = field(default_factory=dict)  # the step of each elementwise weight

    def find(self, kind: Kind, among: Iterable[int] | None = None) -> list[int]:
        """The indices of its steps of one kind, or of those `among` any steps."""
        indices = self.indices if among is None else sorted(among)
        return [index for index in indices if self.trace.steps[index].kind == kind]

    def shapes(self, kind: Kind) -> list[tuple[int, ...]]:
        """The shapes of its steps of one kind."""
        return [self.trace.steps[index].shape for index in self.find(kind)]

    def before(self, index: int) -> set[int]:
        """Those of its steps that lead to a step, directly or not."""
        found = set(self.trace.steps[index].sources)
        for each in reversed(self.indices):
            if each in found:
                found |= self.trace.steps[each].sources
        return found.intersection(self.indices)

    @property
    def weights(self) -> set[str]:
        """The names of all its parameters."""
        return {name for index in self.indices for name in self.trace.steps[index].weights}

    @property
    def operands(self) -> set[int]:
        """The tensors that its matrices read."""
        return {self.trace.steps[index].operand for index in self.indices} - {0}

    def check_kinds(self, *kinds: Kind) -> None:
        """Raise an UnexplainedError if it does more than apply weights and steps of these kinds."""
        found = {self.trace.steps[index].kind for index in self.indices}
        if others := found - {Kind.LINEAR, Kind.VECTOR, *kinds}:
            what = "keeps a state" if others.intersection(CACHED) else "mixes or routes tokens"
            raise self.unexplained(f"{what} in an unknown way")

    def unexplained(self, why: str) -> UnexplainedError:
        """An error that names its first module."""
        return UnexplainedError(f"the part with {min(self.weights, default='no weights')} {why}")


class SplitLayer(NamedTuple):
    """A layer's branches in order, and the weights that are applied to the stream itself."""

    branches: list[Branch]
    on_stream: list[str]


def split(trace: Trace, indices: list[int], hidden: int) -> SplitLayer:
    """Group the steps of one layer."""
    steps = {index: trace.steps[index] for index in indices}
    streams: set[int] = set()  # the layer's input, and what mixes several streams into new ones
    written: set[int] = set()  # the steps whose outputs have joined the stream
    parents = {index: index for index in indices}

    def root(index: int) -> int:
        return index if parents[index] == index else root(parents[index])

    for index, step in steps.items():
        reads = not streams.isdisjoint(step.sources)
        if step.kind == Kind.STREAM or (reads and step.kind == Kind.PRODUCT):
            streams.add(index)
        if step.kind == Kind.RESULT or (reads and step.kind == Kind.LINEAR):
            written |= step.sources
        elif step.kind != Kind.VECTOR:
            if reads and step.kind in (*CACHED, Kind.CONVOLUTION):
                raise UnexplainedError(f"layer {step.layer} caches the residual stream itself")
            own = step.sources - written - streams if reads else step.sources
            for source in own & steps.keys():
                first, last = sorted((root(source), root(index)))
                parents[last] = first

    branches: dict[int, Branch] = defaultdict(lambda: Branch(trace, hidden))
    on_stream: list[str] = []
    biases = {name for index in indices for name in biases_of(trace, index)}
    for index, step in steps.items():
        if step.kind == Kind.VECTOR:
            own = (step.sources & steps.keys()) - streams
            is_bias = not biases.isdisjoint(step.weights)
            is_wide = all(trace.values(name) == hidden for name in step.weights)
            if not own or step.sources & streams or (is_wide and own <= written and not is_bias):
                on_stream += step.weights
                continue
            branch = branches[root(max(own))]
            branch.indices.append(index)
            branch.vectors |= {name: index for name in step.weights if name not in biases}
        elif step.kind not in (Kind.STREAM, Kind.RESULT):
            branch = branches[root(index)]
            branch.indices.append(index)
            if step.kind == Kind.LINEAR:
                reads = not streams.isdisjoint(step.sources)
                branch.linears.append(linear(trace, index, reads, index in written))
    return SplitLayer(list(branches.values()), list(dict.fromkeys(on_stream)))


def module_of(weight: str) -> str:
    """The name of the module that holds a parameter."""
    return weight.rpartition(".")[0]


def biases_of(trace: Trace, index: int) -> list[str]:
    """A GEMM's bias is the one vector that the very next step applies, if it is its module's."""
    step = trace.steps[index]
    if step.kind != Kind.LINEAR:
        return []
    return [
        name
        for added in trace.steps[index + 1 : index + 2]
        if added.kind == Kind.VECTOR and index in added.sources and len(added.weights) == 1
        for name in added.weights
        # A tied matrix has the name of the embedding's module.
        if (module_of(name) == module_of(step.weights[0]) or name.endswith(".bias"))
        and trace.parameters[name] == (step.shape[1] * step.shape[2],)
    ]


def linear(trace: Trace, index: int, reads: bool = False, writes: bool = False) -> Linear:
    """The GEMM of a step, which must use all of its weights."""
    step = trace.steps[index]
    if sum(map(trace.values, step.weights)) != math.prod(step.shape):
        raise UnexplainedError(f"a token uses only a part of {step.weights[0]}")
    inputs, outputs, groups = step.shape
    module = step.weights[0].removesuffix(".weight")
    bias = bool(biases_of(trace, index))
    return Linear(index, module, inputs, outputs, groups, bias, reads, writes)


def norms_of(trace: Trace, weights: Iterable[str], hidden: int) -> list[Norm]:
    """A module's vectors that are as wide as the stream make a norm: a weight, and maybe a bias."""
    modules = Counter(module_of(name) for name in weights if trace.values(name) == hidden)
    return [Norm(hidden, vectors) for vectors in modules.values()]


def by_layer(steps: list[Step]) -> dict[int, list[int]]:
    """The indices of each layer's steps."""
    layers: dict[int, list[int]] = defaultdict(list)
    for index, step in enumerate(steps):
        layers[step.layer].append(index)
    return layers
