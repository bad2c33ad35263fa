"""The order in which a graph's blocks run, and the tensors that are alive meanwhile."""

import math
from collections.abc import Hashable, Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from .builder import Block, Tensor, total_bytes


class Pass(NamedTuple):
    """One block's forward or backward pass."""

    block: Block
    is_backward: bool = False


def forward_passes(blocks: Sequence[Block]) -> list[Pass]:
    """Return the passes of inference."""
    return list(map(Pass, blocks))


def training_passes(blocks: Sequence[Block], recompute: bool = False) -> list[Pass]:
    """Return the passes of a training step.

    With `recompute`, each segment but the last runs forward again just before its backward pass.
    """
    passes = forward_passes(blocks)
    segments = _segments(blocks) if recompute else [list(blocks)]
    for segment in reversed(segments):
        if segment is not segments[-1]:
            passes += forward_passes(segment)
        passes += [Pass(block, is_backward=True) for block in reversed(segment)]
    return passes


def saved_bytes(blocks: Sequence[Block]) -> dict[Block, float]:
    """Return what each block saves for the backward pass. A shared tensor counts for the last."""
    owners = {x: block for block in blocks for layer in block.layers for x in layer.saved}
    sizes = dict.fromkeys(blocks, 0.0)
    for tensor, block in owners.items():
        sizes[block] += tensor.size_bytes
    return sizes


def _segments(blocks: Sequence[Block]) -> list[list[Block]]:
    """Cut the blocks at checkpoints. Those and one segment take least when they are equal."""
    sizes = saved_bytes(blocks)
    checkpoint_bytes = np.mean([total_bytes(block.layers[-1].outputs) for block in blocks])
    segment_bytes = math.sqrt(checkpoint_bytes * sum(sizes.values()))
    segments: list[list[Block]] = []
    held_bytes = math.inf
    for block in blocks:
        if held_bytes + sizes[block] > segment_bytes:
            segments.append([])
            held_bytes = 0
        segments[-1].append(block)
        held_bytes += sizes[block]
    return segments


class _Lifetimes:
    """The span of each buffer from its writing to its last reading, counted in layers run."""

    def __init__(self) -> None:
        self.now = 0
        self._spans: list[list[float]] = []  # Each has a first layer, a last layer and its bytes.
        self._newest: dict[Hashable, list[float]] = {}

    def write(self, tensor: Tensor, role: str = "", delay: int = 0) -> None:
        """Start a new buffer for a tensor, or for a copy or the gradient that `role` names."""
        span = [self.now + delay, self.now, tensor.size_bytes]
        self._newest[tensor, role] = span
        self._spans.append(span)

    def read(self, tensors: Iterable[Tensor], role: str = "") -> None:
        """Keep these buffers alive until now. One that nothing wrote starts here."""
        for tensor in tensors:
            if (tensor, role) not in self._newest:
                self.write(tensor, role)
            self._newest[tensor, role][1] = self.now

    def peak_bytes(self) -> float:
        firsts, lasts, sizes = np.array(self._spans, float).T
        allocated = np.bincount(firsts.astype(int), sizes, self.now + 2)
        freed = np.bincount(lasts.astype(int) + 1, sizes, self.now + 2)
        return float(np.cumsum(allocated - freed).max())


def activation_peak_bytes(passes: Sequence[Pass], offload: bool = False) -> float:
    """Return the peak size of the activations and their gradients.

    An offloaded tensor leaves while its block runs. It is fetched one backward pass ahead of need.
    """
    lifetimes = _Lifetimes()
    saved_role = "fetched" if offload else ""
    for (block, is_backward), following in zip_longest(passes, passes[1:]):
        if offload and is_backward and following and following.is_backward:
            for layer in following.block.layers:
                lifetimes.read(layer.saved, saved_role)
        for layer in reversed(block.layers) if is_backward else block.layers:
            if is_backward:
                lifetimes.read(layer.saved, saved_role)
                inputs = [x for x in layer.inputs if not x.is_input]
                lifetimes.read([layer.outputs[0], *inputs], "gradient")
            else:
                lifetimes.read(layer.inputs)
                for tensor in layer.outputs:  # An in-place output takes over its input's memory.
                    lifetimes.write(tensor, delay=layer.in_place)
            lifetimes.now += 1
    return lifetimes.peak_bytes()
