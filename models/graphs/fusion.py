"""What a compiler does to a graph: each run of element-wise layers and norms becomes one kernel."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby

from .builder import Block, Layer, Tensor, total_bytes
from .ops import stream


def fused(blocks: Sequence[Block]) -> list[Block]:
    """Fuse the layers of each block. As under `torch.compile`, GEMMs stay the libraries' own."""
    readers: dict[Tensor, set[Layer]] = defaultdict(set)
    for block in blocks:
        for layer in block.layers:
            for tensor in layer.inputs:
                readers[tensor].add(layer)
    compiled = []
    for block in blocks:
        layers: list[Layer] = []
        for fuses, group in groupby(block.layers, lambda layer: layer.fuses):
            run = list(group)
            layers += [_as_one(run, readers)] if fuses else run
        compiled.append(Block(layers, block.repeats))
    return compiled


def _as_one(run: list[Layer], readers: Mapping[Tensor, set[Layer]]) -> Layer:
    """Return one kernel that touches only the tensors which enter or leave a run of layers.

    Its backward pass recomputes the tensors inside it from the inputs.
    """
    made = [tensor for layer in run for tensor in layer.outputs]
    inputs = list(dict.fromkeys(x for layer in run for x in layer.inputs if x not in made))
    outputs = [y for y in made if y is made[-1] or not readers[y].issubset(run)]
    saved = inputs if any(layer.saved for layer in run) else []
    size_bytes = total_bytes(inputs + outputs)
    reread_bytes = sum(layer.reread_bytes for layer in run)
    forward = stream("fused", size_bytes + reread_bytes)
    backward = stream("fused", size_bytes + total_bytes(saved) + 2 * reread_bytes)
    parameters = sum(layer.parameters for layer in run)
    return Layer(inputs, outputs, [forward], [backward], saved, parameters)
