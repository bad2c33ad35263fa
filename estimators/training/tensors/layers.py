"""What one layer keeps under a job's recomputation, and the moments at which it holds the most.

The backward pass frees a layer's blocks from the last to the first, so a block's temporaries meet
only what it and the blocks before it saved.
"""

from typing import NamedTuple

from ....models.llm.architecture import Layer
from ....models.llm.blocks import Block, Norm
from ....models.llm.feed_forward import Experts, Mlp
from ....models.llm.residual import HyperConnection
from .blocks import BlockCounter, Peak


class LayerMemory(NamedTuple):
    """The tensors of one layer. Activations are in bytes for each token."""

    kept: float  # from its forward pass until its backward pass
    offloaded: float  # the part of `kept` that leaves the GPU, if activations are offloaded
    scores: float  # the part of `kept` that is attention scores, for sqrt recomputation
    idle: float  # the part that comes before any adapter, and so is not saved in the first layer
    pinned: float  # the part that full recomputation does not free
    forward: float  # the most that a forward pass without gradients holds
    weight_copies: float  # the bytes of cast or merged weights that its backward pass reads
    peaks: list[Peak]  # beyond `kept`


def _running_order(layer: Layer) -> list[Block]:
    """Put a norm before the mixer and before the MLP. A layer with more ends with one too."""
    norms = [block for block in layer if isinstance(block, Norm)]
    mlps = [block for block in layer if isinstance(block, Mlp | Experts)]
    mixers = [block for block in layer if not isinstance(block, Norm | Mlp | Experts)]
    before_mlps = len(norms) - (len(norms) > 2)
    return [*norms[:1], *mixers, *norms[1:before_mlps], *mlps, *norms[before_mlps:]]


class LayerCounter(BlockCounter):
    """Counts the tensors of a job's layers on one GPU."""

    def layer(self, layer: Layer) -> LayerMemory:
        """Return a layer's tensors."""
        job = self._job
        blocks = [self.block(block) for block in _running_order(layer)]
        gemms = [gemm for block in blocks for gemm in block.gemms]
        streams = max((b.streams for b in layer if isinstance(b, HyperConnection)), default=1)
        layer_input = streams * layer[0].hidden * self.widths.residual / job.sequence_shards
        all_weights = max(sum(gemm.weights for gemm in gemms), 1)

        peaks = []
        saved = scores = weights = weight_copies = idle = 0.0
        for block in blocks:
            weights += sum(gemm.weights for gemm in block.gemms)
            earlier = saved + scores + layer_input  # the last is the residual stream's gradient
            peaks += [
                (earlier + size, 1 - (weights - done) / all_weights, weight_copies + buffer_bytes)
                for size, done, buffer_bytes in block.peaks
            ]
            saved += block.saved
            scores += block.scores * (job.recompute != "selective")
            weight_copies += sum(gemm.weight_copies for gemm in block.gemms)
            if not (weights or job.is_full or "embed" in job.trained_ends):
                idle = saved

        kept = shared = saved + scores  # `shared` is the part of `kept` that the peaks count too
        offloaded = layer_input
        pinned = sum(gemm.pinned for gemm in gemms) * (job.recompute == "full")
        if job.recompute == "full":
            kept = layer_input + pinned
            # An unfused norm saves an fp32 copy of a narrower input, and otherwise that input.
            shared = layer_input * (not self._is_unfused or self.widths.residual == 4)
            idle = scores = 0
        elif job.recompute == "selective" and job.traits.selective == "alternate":
            kept = 2 * layer_input + sum(gemm.outputs for gemm in gemms) / 2
            shared = idle = 0
        if job.recompute in ("none", "selective"):
            # What is not offloaded is recomputed from the layer's input and attention's output, so
            # those two always leave whole.
            always = min(layer_input + self._attention_output_bytes(layer), kept)
            offloaded = always + (kept - always) * job.swapped_share
        forward = 2 * layer_input + max(block.forward for block in blocks)
        beyond = [Peak(size - shared, done, more) for size, done, more in peaks]
        return LayerMemory(kept, offloaded, scores, idle, pinned, forward, weight_copies, beyond)

    def _attention_output_bytes(self, layer: Layer) -> float:
        if self._job.swapped_share == 1 or self._job.attention != "fused":
            return 0
        matrices = (matrix for block in layer for matrix in block.matrices(self._parallel))
        return self.widths.gemm * sum(m.inputs for m in matrices if m.name == "attention_output")
