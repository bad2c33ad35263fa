"""The activations that layers save for their backward pass, in bytes on one GPU.

For a GPT layer, the count follows Korthikanti et al., "Reducing Activation Recomputation in Large
Transformer Models".
"""

import math
from typing import NamedTuple

from ...models.base.dtypes import DTYPES, LAYER_ROLES
from ...models.llm.architecture import Layer
from ...models.llm.blocks import Norm
from ...models.llm.feed_forward import Experts
from ...models.llm.residual import HyperConnection
from ...models.training.job import Training
from ...models.training.rank_parameters import RankParameters, adapter_widths
from ...models.training.stages import chunk_layers, count_layers, warmup_passes

# Offloaded activations pass through two buffers in turn, so those of the last two layers stay.
RESIDENT_LAYERS = 2
_SCORE_BYTES = 6  # eager attention keeps 32-bit probabilities, and their 16-bit copy
_UNFUSED_NORM_BYTES = 4  # more than a fused RMSNorm: it saves its input at 32 bits, and its output
_BACKWARD_OUTPUTS = 1.5  # the gradients that are alive at once, in outputs of the widest GEMM


class LayerMemory(NamedTuple):
    """The activations of one layer, in bytes for each token."""

    kept: float  # from its forward pass until its backward pass
    working: float  # in addition, while its backward pass runs
    offloaded: float  # the part of `kept` that leaves the GPU, if activations are offloaded
    scores: float = 0  # the part of `kept` that is attention scores, for sqrt recomputation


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
        if job.traits.applies_routing_early and isinstance(block, Experts):
            saved_bytes -= top_k * block.expert_hidden * value_bytes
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

    streams = max((b.streams for b in layer if isinstance(b, HyperConnection)), default=1)
    layer_input = streams * layer[0].hidden * residual_bytes / shards
    scores = score_heads * job.context * _score_bytes(job)
    gradients = _BACKWARD_OUTPUTS * max(output_bytes, default=0) + 2 * layer_input
    whole_layer = saved_bytes + frozen_input_bytes + gradients + 2 * scores
    if job.recompute == "full":
        return LayerMemory(layer_input, whole_layer, layer_input)
    working = gradients + scores
    if job.recompute == "selective":
        working += scores
        scores = 0
        if job.traits.selective == "alternate":
            saved_bytes = 2 * layer_input + sum(output_bytes) / 2
            working = whole_layer
    kept = saved_bytes + scores
    if job.recompute == "sqrt":  # its segments span layers, so `stage_activations` applies it
        return LayerMemory(kept, working, layer_input, scores)
    # What is not offloaded is recomputed from the layer's input and attention's output, so those
    # two always leave whole.
    always = min(layer_input + attention_output_bytes, saved_bytes)
    return LayerMemory(kept, working, always + (kept - always) * job.swapped_share)


def _score_bytes(job: Training) -> float:
    """Return the bytes that are saved for each attention score."""
    if job.attention == "fused":
        return 0
    if job.dropout is None or not job.has_fused_ops:
        return _SCORE_BYTES + bool(job.dropout)
    # A fused softmax keeps just its 16-bit output. Dropout adds a mask, and its own output.
    return 2 + 3 * job.dropout


class StageActivations(NamedTuple):
    """The activations of a pipeline stage, over all its layers and the micro-batches in flight."""

    # The bytes on the GPU at each moment that could be the step's peak.
    in_loss: float
    backward_start: float
    backward_end: float
    offloaded: float  # the most bytes that lie outside the GPU
    recomputed_layers: int  # from one saved input


def stage_activations(rank: RankParameters, stage: int) -> StageActivations:
    """Return the activations of one GPU in a pipeline stage."""
    job = rank.job
    # Under autocast the residual stream stays in fp32. ZeRO 3 casts the weights themselves.
    is_fp32 = DTYPES[rank.precision.base].bits == 32 and job.zero < 3
    residual_bytes = 4 if is_fp32 else job.compute_bytes
    hidden_bytes = rank.model.embedding.hidden * residual_bytes

    # The sizes that follow are for one token of one micro-batch.
    layer_counts = count_layers(rank.model, *chunk_layers(rank.model, job)[stage :: job.pp])
    kept = offloaded = working = scores = 0.0
    for layer, count in layer_counts.items():
        memory = layer_memory(layer, job, residual_bytes)
        kept += memory.kept * count
        offloaded += memory.offloaded * count
        scores += memory.scores * count
        working = max(working, memory.working)
    layers = max(layer_counts.total(), 1)
    # With local losses, only one block of layers is alive at a time, with its one-layer head.
    alive_layers = math.ceil(layers / job.local_losses) + (job.local_losses > 1)
    share = min(alive_layers / layers, 1) * job.has_backward

    recomputed_layers = 1
    if job.recompute == "sqrt":
        # Each segment keeps its input, and one segment at a time is recomputed. Their sum is
        # least at this number of segments (Chen et al., 2016).
        input_bytes = hidden_bytes / job.sequence_shards
        segments = round(math.sqrt(alive_layers * (kept - scores) / layers / input_bytes))
        segments = min(max(segments, 1), alive_layers)
        recomputed_layers = math.ceil(alive_layers / segments)
        working += kept * recomputed_layers / layers
        offloaded = kept = segments * input_bytes
        share = job.has_backward

    resident_share = share
    counted_twice = 0.0  # in both `kept` and `working`
    if "activations" in job.offloaded:
        resident_share = min(share, RESIDENT_LAYERS / layers)
        if job.recompute == "full":  # one resident input is that of the running layer
            counted_twice = kept * min(resident_share, 1 / layers)
    kept *= resident_share
    holds_inputs = job.traits.holds_layer_inputs and job.zero == 3 and not job.is_full
    held_inputs = holds_inputs * 2 * layer_counts.total() * hidden_bytes
    # A chunked loss gathers only a chunk of the final norm's output at a time.
    final_norm = 3 * hidden_bytes / (job.sequence_shards if job.has_chunked_loss else 1)

    warmup = warmup_passes(job, stage, job.micro_batches)
    in_flight = min((warmup + 1) / job.virtual_stages, job.micro_batches)
    tokens = job.micro_batch_tokens
    return StageActivations(
        in_loss=tokens * (in_flight * kept + final_norm),
        backward_start=tokens * (in_flight * kept + working - counted_twice),
        backward_end=tokens * ((in_flight - 1) * kept + working + held_inputs),
        offloaded=tokens * in_flight * offloaded * (share - resident_share),
        recomputed_layers=recomputed_layers,
    )
