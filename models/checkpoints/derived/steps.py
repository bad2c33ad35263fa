"""A forward pass as plain data: the steps that use a weight, mix tokens or fill the cache."""

import math
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cached_property
from typing import NamedTuple

from pydantic import TypeAdapter

from ...base.errors import InputError

OUTSIDE = -1  # the layer of a step that runs before or after all layers
# The prompt that shows an indexer's sizes: longer than any keeps, and a multiple of any pool.
MANY_TOKENS = 2**17


class UnexplainedError(InputError):
    """The model has a part that cannot be built, run, or told as blocks. The text is a clause."""


class Kind(StrEnum):
    """What a step is. Each comment names the numbers of its `shape`."""

    TOKENS = auto()  # the model's input
    STREAM = auto()  # the residual stream enters a layer: the values of a token
    RESULT = auto()  # it leaves the layer
    TABLE = auto()  # a lookup: rows, width
    LINEAR = auto()  # a GEMM with a weight: inputs, outputs, groups
    EXPERTS = auto()  # routed experts: their number, those of a token, their inputs
    VECTOR = auto()  # a weight is applied elementwise, and the values pass on
    CONVOLUTION = auto()  # channels, kernel
    PRODUCT = auto()  # a GEMM of two activations: batch, rows, inner, columns
    SOFTMAX = auto()
    TOP_K = auto()  # the items that it keeps, those that it scores, and its choices for a token
    # What the cache holds after the pass.
    KEYS = auto()  # heads, head size, and the window or 0
    VALUES = auto()  # the same
    ENTRIES = auto()  # a further sequence of vectors: the tokens of each, and its width
    CONVOLVED = auto()  # a convolution's last inputs: channels, kernel
    STATE = auto()  # a recurrent state, in its own shape


CACHED = (Kind.KEYS, Kind.VALUES, Kind.ENTRIES, Kind.CONVOLVED, Kind.STATE)


class Step(NamedTuple):
    """One operation. Those between steps, such as activations and reshapes, are not recorded."""

    kind: Kind
    layer: int
    sources: frozenset[int]  # the indices of the nearest steps that its inputs come from
    shape: tuple[int, ...] = ()
    weights: tuple[str, ...] = ()  # the parameters that it uses
    operand: int = 0  # equal for the steps that read the very same tensor


@dataclass(frozen=True)
class Trace:
    """What Transformers built, and what it did with a few tokens."""

    origin: str  # the class and the version that built it
    parameters: dict[str, tuple[int, ...]]  # the shape of each, and of tied ones once
    steps: list[Step]
    tokens: int
    generates: bool  # its class gives tokens, and not embeddings or labels
    context: int | None  # the config's max_position_embeddings, or its class's default
    rotary_dim: int  # the widest rotary embedding
    ignored_keys: list[str]  # those of the config that the class's source never mentions

    @cached_property
    def is_decoder(self) -> bool:
        """Whether it keeps anything of a sequence between steps."""
        return any(step.kind in CACHED for step in self.steps)

    def values(self, parameter: str) -> int:
        """The size of a parameter."""
        return math.prod(self.parameters[parameter])


ANSWER: TypeAdapter[Trace | str] = TypeAdapter(Trace | str)  # a trace, or why there is none
