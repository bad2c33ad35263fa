"""The order in which a graph's blocks run, and the tensors that are alive meanwhile."""

import math
from collections.abc import Sequence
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


def activation_peak_bytes(passes: Sequence[Pass], offload: bool = False) -> float:
    """Return the peak size of the activations and their gradients.

    A buffer is alive from the layer that writes it to the last one that reads it. An offloaded
    tensor leaves while its block runs. It is fetched one backward pass ahead of need.
    """
    alive_bytes = np.zeros(sum(len(block.layers) for block, _ in passes))  # While each layer runs.
    counted_until: dict[tuple[Tensor, str], int] = {}
    now = 0

    def keep(tensors: Sequence[Tensor], role: str = "") -> None:
        """Keep these alive up to this layer, or the copies or gradients that `role` names."""
        for tensor in tensors:
            alive_bytes[counted_until.get((tensor, role), now) : now + 1] += tensor.size_bytes
            counted_until[tensor, role] = now + 1

    saved_role = "fetched" if offload else ""
    for (block, is_backward), following in zip_longest(passes, passes[1:]):
        if offload and is_backward and following and following.is_backward:
            for layer in following.block.layers:
                keep(layer.saved, saved_role)
        for layer in reversed(block.layers) if is_backward else block.layers:
            if is_backward:
                keep(layer.saved, saved_role)
                keep([layer.outputs[0], *(x for x in layer.inputs if not x.is_input)], "gradient")
            else:
                for tensor in layer.outputs:  # An in-place output takes over its input's memory.
                    counted_until[tensor, ""] = now + layer.in_place
                keep([*layer.inputs, *layer.outputs])
            now += 1
    return float(alive_bytes.max())
