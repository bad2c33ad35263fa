"""The tensors of a traced step, on a clock that ticks at each event."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class TensorLifetime:
    name: str
    kind: str  # weights, gradients, optimizer, activations or buffers
    shape: tuple[int, ...]
    size_bytes: int
    made: int
    freed: int | None = None


@dataclass(frozen=True)
class TracedStep:
    module: str
    parameters: int
    tensors: list[TensorLifetime]
    phases: list[tuple[int, str]]  # the tick at which each starts
    caveats: Sequence[str] = ()
