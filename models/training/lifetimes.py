"""The tensors of a traced PyTorch step, on a clock that ticks at each allocation and each free."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class TensorLifetime:
    """One tensor's storage, from its allocation until it is freed."""

    name: str
    kind: str  # weights, gradients, optimizer, activations or buffers
    shape: tuple[int, ...]
    size_bytes: int
    made: int  # the tick at which it is allocated
    freed: int | None = None  # the tick at which it is freed, or None if it outlives the step


@dataclass(frozen=True)
class TracedStep:
    """Every tensor that a module allocates in one step."""

    module: str  # the name of the module's class
    parameters: int
    tensors: list[TensorLifetime]
    phases: list[tuple[int, str]]  # the first tick and the name of each phase, such as forward
    caveats: Sequence[str] = ()
