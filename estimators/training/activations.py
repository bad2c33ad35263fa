"""The activations that layers save for their backward pass, in bytes for each token on one GPU.

For a GPT layer, the count follows Korthikanti et al., "Reducing Activation Recomputation in Large
Transformer Models".
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ...models.base.dtypes import DTYPES, LAYER_ROLES
from ...models.llm.architecture import Layer
from ...models.llm.blocks import Experts, Norm
from ...models.training.job import Training
from ...models.training.rank_parameters import adapter_widths

# Offloaded activations pass through two buffers in turn, so those of the last two layers stay.
RESIDENT_LAYERS = 2
_SCORE_BYTES = 6  # eager attention keeps 32-bit probabilities, and their 16-bit copy
_UNFUSED_NORM_BYTES = 4  # more than a fused RMSNorm: it saves its input at 32 bits, and its output
_BACKWARD_OUTPUTS = 1.5  # the gradients that are alive at once, in outputs of the widest GEMM


@dataclass(frozen=True, order=True)
class TokenBytes:
    """The bytes for one token: a fixed part, and its attention scores, one for each key."""

    fixed: float = 0
    per_key: float = 0

    def at(self, seq_len: int) -> float:
        """Return the bytes for a token of a sequence of this length."""
        return self.fixed + self.per_key * seq_len

    def __add__(self, other: "TokenBytes") -> "TokenBytes":
        return TokenBytes(self.fixed + other.fixed, self.per_key + other.per_key)

    def __mul__(self, factor: float) -> "TokenBytes":
        return TokenBytes(factor * self.fixed, factor * self.per_key)


class LayerMemory(NamedTuple):
    """The activations of one layer."""

    kept: TokenBytes  # from its forward pass until its backward pass
    working: TokenBytes  # in addition, while its backward pass runs
    offloaded: TokenBytes  # the part of `kept` that leaves the GPU, if activations are offloaded


def layer_memory(layer: Layer, job: Training, residual_bytes: float) -> LayerMemory:
    """Return a layer's activations. `residual_bytes` is the size of a value between layers."""
    value_bytes = job.compute_bytes
    shards = job.sequence_shards
    is_unfused = not job.has_fused_ops
    saved_bytes = frozen_input_bytes = attention_output_bytes = score_heads = 0.0
    output_bytes = []  # of each GEMM
    for block in layer:
        if isinstance(block, Norm):
            extra_bytes = _UNFUSED_NORM_BYTES * is_unfused * (block.vectors == 1)  # not LayerNorm
            saved_bytes += block.hidden * (residual_bytes + extra_bytes) / shards
        elif job.dropout and getattr(block, "role", None) != "shared_experts":
            saved_bytes += block.hidden / shards  # a byte of mask for each value of its output
        top_k = block.top_k if isinstance(block, Experts) else 0
        if job.traits.applies_routing_early:
            saved_bytes -= top_k * block.hidden * value_bytes
        inside = block.saved_activations(job.parallel)
        saved_bytes += (inside.inner + inside.unfused * is_unfused) * value_bytes
        score_heads += inside.score_heads
        for index, matrix in enumerate(job.matrices(block)):
            rows = top_k if matrix.role == "experts" else 1
            # Sequence parallelism saves only a shard of a block's input, and gathers it again.
            input_bytes = rows * matrix.inputs * value_bytes / (1 if index else shards)
            if not (job.is_full or adapter_widths(block, matrix, job)):
                frozen_input_bytes += input_bytes  # only a weight's own gradient needs its input
            elif job.traits.saves_low_bit_inputs and matrix.role in LAYER_ROLES:
                narrowing = min(DTYPES[job.dtype].bits / 8 / value_bytes, 1)
                saved_bytes += input_bytes * job.saved_rank_share * narrowing
            else:
                saved_bytes += input_bytes * job.saved_rank_share
            output_bytes.append(rows * matrix.outputs * value_bytes)
        if job.attention == "fused":
            for matrix in block.matrices(job.parallel):
                if matrix.name == "attention_output":
                    attention_output_bytes += matrix.inputs * value_bytes

    layer_input = TokenBytes(layer[0].hidden * residual_bytes / shards)
    scores = TokenBytes(per_key=score_heads * _score_bytes(job))
    gradients = TokenBytes(_BACKWARD_OUTPUTS * max(output_bytes, default=0)) + layer_input * 2
    whole_layer = TokenBytes(saved_bytes + frozen_input_bytes) + gradients + scores * 2
    if job.recompute == "full":
        return LayerMemory(layer_input, whole_layer, layer_input)
    kept = TokenBytes(saved_bytes)
    working = gradients + scores
    if job.recompute != "selective":  # sqrt spans layers, so `StageActivations` applies it
        kept += scores
    elif job.traits.selective == "alternate":
        kept = layer_input * 2 + TokenBytes(sum(output_bytes) / 2)
        working = whole_layer
    else:
        working += scores
    if job.recompute == "sqrt":
        return LayerMemory(kept, working, layer_input)
    # What is not offloaded is recomputed from the layer's input and attention's output, so those
    # two always leave whole.
    always = TokenBytes(min(layer_input.fixed + attention_output_bytes, kept.fixed))
    return LayerMemory(kept, working, always * (1 - job.swapped_share) + kept * job.swapped_share)


def _score_bytes(job: Training) -> float:
    """Return the bytes that are saved for each attention score."""
    if job.attention == "fused":
        return 0
    if job.dropout is None or not job.has_fused_ops:
        return _SCORE_BYTES + bool(job.dropout)
    # A fused softmax keeps just its 16-bit output. Dropout adds a mask, and its own output.
    return 2 + 3 * job.dropout


class StageActivations:
    """The activations of one micro-batch over all the layers of a pipeline stage."""

    def __init__(
        self, layer_counts: Counter[Layer], job: Training, residual_bytes: float, hidden: int
    ) -> None:
        kept = offloaded = working = TokenBytes()
        for layer, count in layer_counts.items():
            memory = layer_memory(layer, job, residual_bytes)
            kept += memory.kept * count
            offloaded += memory.offloaded * count
            working = max(working, memory.working)
        layers = max(layer_counts.total(), 1)
        # With local losses, only one block of layers is alive at a time, with its one-layer head.
        alive_layers = math.ceil(layers / job.local_losses) + (job.local_losses > 1)
        share = min(alive_layers / layers, 1) * job.has_backward

        self.recomputed_layers = 1  # the layers that are recomputed from one saved input
        if job.recompute == "sqrt":
            # Each segment keeps its input, and one segment at a time is recomputed. Their sum is
            # least at this number of segments (Chen et al., 2016).
            input_bytes = hidden * residual_bytes / job.sequence_shards
            segments = round(math.sqrt(alive_layers * kept.fixed / layers / input_bytes))
            segments = min(max(segments, 1), alive_layers)
            self.recomputed_layers = math.ceil(alive_layers / segments)
            working += kept * (self.recomputed_layers / layers)
            offloaded = kept = TokenBytes(segments * input_bytes)
            share = job.has_backward

        resident_share = share
        self.counted_twice = TokenBytes()  # in both `kept` and `working`
        if "activations" in job.offloaded:
            resident_share = min(share, RESIDENT_LAYERS / layers)
            if job.recompute == "full":  # one resident input is that of the running layer
                self.counted_twice = kept * min(resident_share, 1 / layers)
        self.kept = kept * resident_share  # on the GPU, until the backward pass
        self.working = working  # in addition, during the backward pass
        self.offloaded = offloaded * (share - resident_share)
