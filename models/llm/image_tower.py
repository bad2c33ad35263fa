"""The vision transformer that turns an image's patches into a language model's input tokens."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..base.dtypes import Matrix, Precision
from ..base.ops import AttentionOp, FloatOrArray, Gemm
from .architecture import Architecture, CountedBlocks, CountedOps
from .attention import Attention
from .blocks import AttentionShape, ParallelConfig, Tower
from .image_processors import ImageProcessor, ProcessedImage


class Projection(NamedTuple):
    """A matrix before or after a tower's layers, which runs once for every so many patches."""

    matrix: Matrix
    patches: int


@dataclass(frozen=True)
class ImageTower(Tower):
    """It takes no part in a step unless that has images. Its weights are never quantised."""

    layer: CountedBlocks  # the blocks of each layer
    layers: int
    projections: tuple[Projection, ...]
    processor: ImageProcessor
    windowed_layers: int = 0
    window_patches: int = 0  # those layers attend within squares with this side
    outputs: int = 1  # the vectors of the language model's width that it gives for each token

    def image_operators(
        self, image: ProcessedImage, images: FloatOrArray, parallel: ParallelConfig, dtype: str
    ) -> CountedOps:
        """One GPU's work to encode so many equal images as one batch."""
        precision = Precision(dtype, kv=dtype)
        patches = 1.0 * images * image.patches
        ops: CountedOps = [
            (Gemm(m.name, dtype, patches / each, m.inputs, parallel.per_rank(m.outputs)), m.copies)
            for m, each in self.projections
        ]
        for block, count in self.layer:
            ops += [
                (op, count * self.layers) for op in block.operators(patches, parallel, precision)
            ]
            for (length, layers), batch in self._sequences(image).items():
                shape = AttentionShape(1.0 * images * batch, 0, length)
                ops += [
                    (bidirectional(op), layers)
                    for op in block.sequence_operators(shape, parallel, precision)
                    if isinstance(op, AttentionOp)
                ]
        return ops

    def _sequences(self, image: ProcessedImage) -> Counter[tuple[int, int]]:
        """How many groups of patches attend among themselves, by their size and their layers."""
        found = Counter[tuple[int, int]]()
        for count, rows, columns in image.grids:
            found[rows * columns, self.layers - self.windowed_layers] += count
            if not self.windowed_layers:
                continue
            for height, down in self._windows(rows):
                for width, across in self._windows(columns):
                    found[height * width, self.windowed_layers] += count * down * across
        return found

    def _windows(self, side: int) -> list[tuple[int, int]]:
        """The sides of the windows along one side of a view, each with its number."""
        whole, rest = divmod(side, self.window_patches)
        return [(size, n) for size, n in ((self.window_patches, whole), (rest, 1)) if size and n]

    def live_values(self, parallel: ParallelConfig) -> int:
        """The values that one patch has on a GPU at the peak of a pass: its pixels, the residual
        stream with its norm and a block's output, and what the widest block holds inside."""
        widest = 0
        for block, _ in self.layer:
            if matrices := block.matrices(parallel):
                # Attention copies its queries and keys to rotate them.
                copies = 2 if isinstance(block, Attention) else 1
                widest = max(widest, copies * matrices[0].outputs + matrices[-1].inputs)
        embedding = self.projections[0].matrix
        return embedding.inputs + 3 * embedding.outputs + widest


def image_tower(model: Architecture) -> ImageTower | None:
    """The model's image tower, if it has one that `data/towers.toml` describes."""
    return next((block for block in model.outer if isinstance(block, ImageTower)), None)


def bidirectional(op: AttentionOp) -> AttentionOp:
    """The causal operator with as many query-key pairs as if each token saw the later ones too.

    A causal query sees half of its own sequence on average, so the other half counts as a prefix.
    """
    return replace(op, prefix=op.prefix + (np.minimum(op.new, op.window) - 1) / 2)
