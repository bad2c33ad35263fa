"""Checks a branch's blocks against its weights, and keeps those that no block has a place for."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from ...llm.blocks import SINGLE_GPU, Block, Matrix, ParallelConfig
from .branches import Branch


@dataclass(frozen=True)
class Remainder(Block):
    """Weights that a token uses beside those of the ordinary blocks, such as a further gate.

    How engines split them is not known, so every GPU holds and runs them whole.
    """

    all_reduces: ClassVar[bool] = False
    vectors: int  # the parameters outside the matrices
    projections: tuple[Matrix, ...] = ()
    streams: int = 1  # the residual streams that it mixes

    def matrices(self, parallel: ParallelConfig) -> list[Matrix]:
        return list(self.projections)

    def vector_parameters(self, parallel: ParallelConfig) -> int:
        return self.vectors

    @property
    def residual_values(self) -> int:
        return self.streams * self.hidden


def with_remainder(branch: Branch, blocks: Sequence[Block], role: str) -> list[Block]:
    """The blocks, and whatever else the branch has. They must claim no weight that it lacks.

    Engines fuse the GEMMs that read one vector, so matrices are compared by their inputs' width.
    """
    outputs: Counter[int] = Counter()
    for linear in branch.linears:
        outputs[linear.inputs] += linear.outputs * linear.groups
    for matrix in (matrix for block in blocks for matrix in block.matrices(SINGLE_GPU)):
        if matrix.role != "experts":
            outputs[matrix.inputs] -= matrix.outputs
    projections = tuple(Matrix(f"other_{role}", role, k, n) for k, n in outputs.items() if n)
    parameters = sum(map(branch.trace.values, branch.weights))
    left = parameters - sum(block.parameters for block in blocks)
    vectors = left - sum(matrix.inputs * matrix.outputs for matrix in projections)
    if min([vectors, *outputs.values()]) < 0:
        raise branch.unexplained("has the weights of no known block")
    return [*blocks, Remainder(branch.hidden, vectors, projections)] if left else list(blocks)
