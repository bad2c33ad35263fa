"""The order in which a graph's blocks run, and the tensors that are alive meanwhile."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from .builder import Block, Tensor, total_bytes


class Pass(NamedTuple):
    block: Block
    is_backward: bool = False


def forward_passes(blocks: Sequence[Block]) -> list[Pass]:
    return [Pass(block) for block in blocks]


def training_passes(blocks: Sequence[Block], recompute: bool = False) -> list[Pass]:
    """With `recompute`, each segment but the last runs again just before its backward pass."""
    passes, segments = forward_passes(blocks), _segments(blocks) if recompute else [blocks]
    for segment in reversed(segments):
        passes += [] if segment is segments[-1] else forward_passes(segment)
        passes += [Pass(block, is_backward=True) for block in reversed(segment)]
    return passes


def saved_bytes(blocks: Sequence[Block]) -> dict[Block, float]:
    """A tensor that several blocks save counts for the last."""
    owners = {x: block for block in blocks for layer in block.layers for x in layer.saved}
    sizes = dict.fromkeys(blocks, 0.0)
    for tensor, block in owners.items():
        sizes[block] += tensor.size_bytes
    return sizes


def _segments(blocks: Sequence[Block]) -> list[Sequence[Block]]:
    """Checkpoints plus one segment take least when the two are equally large."""
    sizes = saved_bytes(blocks)
    checkpoint_bytes = np.mean([total_bytes(block.layers[-1].outputs) for block in blocks])
    most_bytes = math.sqrt(checkpoint_bytes * sum(sizes.values()))
    segments: list[list[Block]] = []
    held_bytes = math.inf
    for block in blocks:
        if held_bytes + sizes[block] > most_bytes:
            segments.append([])
            held_bytes = 0
        segments[-1].append(block)
        held_bytes += sizes[block]
    return list(segments)


class _Lifetimes:
    """From a buffer's writing to its last reading, counted in layers run."""

    def __init__(self) -> None:
        self.now = 0
        self._spans: list[list[float]] = []
        self._newest: dict[Hashable, list[float]] = {}

    def write(self, key: Hashable, size_bytes: float, delay: int = 0) -> None:
        self._newest[key] = [self.now + delay, self.now, size_bytes]
        self._spans.append(self._newest[key])

    def read(self, key: Hashable, size_bytes: float) -> None:
        """What nothing wrote comes into being here."""
        if key not in self._newest:
            self.write(key, size_bytes)
        self._newest[key][1] = self.now

    def peak_bytes(self) -> float:
        firsts, lasts, sizes = np.array(self._spans, float).T
        born = np.bincount(firsts.astype(int), sizes, self.now + 2)
        freed = np.bincount(lasts.astype(int) + 1, sizes, self.now + 2)
        return float(np.cumsum(born - freed).max())


def activation_peak_bytes(passes: Sequence[Pass], offload: bool = False) -> float:
    """Of activations and their gradients. An offloaded tensor leaves while its block runs, and
    returns while the block before it in the backward pass does."""
    lives = _Lifetimes()

    def saved(tensor: Tensor) -> None:
        lives.read(("returned", tensor) if offload else tensor, tensor.size_bytes)

    for (block, is_backward), following in zip(passes, [*passes[1:], None], strict=True):
        if offload and following and following.is_backward and is_backward:
            for tensor in (x for layer in following.block.layers for x in layer.saved):
                saved(tensor)
        for layer in reversed(block.layers) if is_backward else block.layers:
            if is_backward:
                for tensor in layer.saved:
                    saved(tensor)
                for tensor in (layer.outputs[0], *(x for x in layer.inputs if not x.is_input)):
                    lives.read(("gradient", tensor), tensor.size_bytes)
            else:
                for tensor in layer.inputs:
                    lives.read(tensor, tensor.size_bytes)
                for tensor in layer.outputs:
                    lives.write(tensor, tensor.size_bytes, delay=layer.in_place)
            lives.now += 1
    return lives.peak_bytes()
