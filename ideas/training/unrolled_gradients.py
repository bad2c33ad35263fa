"""TESLA (study `tesla`): the memory of dataset distillation, which differentiates through SGD.

The gradient with respect to the synthetic images needs the graph of every unrolled step. TESLA
builds each graph again when it is needed, and so keeps only one. The sizes come from the network's
operator graph.
"""

from collections.abc import Sequence

import roofcast

from ...models.graphs.builder import Block, total_bytes
from ...models.graphs.catalogue import load_graph, record_blocks
from ...models.graphs.job import GraphJob
from ...models.graphs.passes import saved_bytes
from .. import Count, Figures, ModelSetup

_IMAGE_COPIES = 3  # the learned pixels, their gradient and its momentum


class Setup(ModelSetup):
    """`steps` of SGD are unrolled, on batches drawn from `images` synthetic images."""

    batch: int
    images: Count
    steps: Count
    replays: bool = True  # each step's graph is built again when its gradient is wanted


def graph_bytes(blocks: Sequence[Block]) -> float:
    """Return what a backward pass with `create_graph=True` keeps alive.

    That is the saved activations, and the gradient that reached each GEMM, convolution and norm.
    """
    layers = [layer for block in blocks for layer in block.layers]
    gradients = [layer.outputs[0] for layer in layers if layer.parameters and layer.saved]
    return sum(saved_bytes(blocks).values()) + total_bytes(gradients)


def run(setup: Setup) -> Figures:
    """Return the peak memory."""
    step = roofcast.graph(batch=setup.batch, dtype="fp32", train=True, **setup.options)
    blocks = record_blocks(load_graph(setup.model), GraphJob(setup.batch, "fp32", train=True))
    batch_bytes = blocks[0].layers[0].inputs[0].size_bytes
    in_flight_bytes = step.activations_bytes - sum(saved_bytes(blocks).values())
    graphs_bytes = graph_bytes(blocks) * (1 if setup.replays else setup.steps)
    trajectory_bytes = setup.steps * (4 * step.parameters + batch_bytes)
    images_bytes = _IMAGE_COPIES * setup.images * batch_bytes / setup.batch
    return {"peak_bytes": graphs_bytes + trajectory_bytes + images_bytes + in_flight_bytes}
