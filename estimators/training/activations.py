"""The activations of a pipeline stage on one GPU, over its layers and micro-batches, in bytes."""

import math
from typing import NamedTuple

from ...models.llm.blocks import Norm
from ...models.training.rank_parameters import RankParameters
from ...models.training.stages import chunk_layers, count_layers, warmup_passes
from .tensors.blocks import NORM_BACKWARD_BYTES
from .tensors.layers import LayerCounter

# Offloaded activations pass through two buffers in turn, so those of the last two layers stay.
RESIDENT_LAYERS = 2


class BackwardMoment(NamedTuple):
    """A moment of the backward pass that could be the step's peak."""

    activations: float
    buffers: float  # copies of weights, and a gradient that is not yet added to its sum
    done_share: float  # the share of the layers' gradients that exists by then


class StageActivations(NamedTuple):
    """The activations of a pipeline stage, over all its layers and the micro-batches in flight."""

    in_loss: float
    in_embedding: float  # as the backward pass ends
    forward: float  # the most that a layer's forward pass holds beyond what it saves
    weight_copies: float  # the cast or merged weights that wait for the backward pass
    backward: list[BackwardMoment]  # in the final norm, the last layer and the first
    offloaded: float  # the most bytes that lie outside the GPU
    pinned: float  # those that only a reentrant checkpoint frees
    recomputed_layers: int  # from one saved input


def stage_activations(rank: RankParameters, stage: int) -> StageActivations:
    """Return the activations of one GPU in a pipeline stage."""
    job, model = rank.job, rank.model
    counter = LayerCounter(rank)
    widths = counter.widths
    hidden_bytes = model.embedding.hidden * widths.residual

    # The sizes that follow are for one token of one micro-batch.
    layer_counts = count_layers(model, *chunk_layers(model, job)[stage :: job.pp])
    memories = [(counter.layer(layer), count) for layer, count in layer_counts.items()]
    kept = sum(count * memory.kept for memory, count in memories)
    offloaded = sum(count * memory.offloaded for memory, count in memories)
    layers = max(layer_counts.total(), 1)
    # With local losses, only one block of layers is alive at a time, with its one-layer head.
    alive_layers = math.ceil(layers / job.local_losses) + (job.local_losses > 1)
    share = min(alive_layers / layers, 1) * job.has_backward

    recomputed_layers = 1
    segment = 0.0
    if job.recompute == "sqrt":
        # Each segment keeps its input, and one segment at a time is recomputed. Their sum is
        # least at this number of segments (Chen et al., 2016).
        input_bytes = hidden_bytes / job.sequence_shards
        scores = sum(count * memory.scores for memory, count in memories)
        segments = round(math.sqrt(alive_layers * (kept - scores) / layers / input_bytes))
        segments = min(max(segments, 1), alive_layers)
        recomputed_layers = math.ceil(alive_layers / segments)
        segment = kept * recomputed_layers / layers
        offloaded = kept = segments * input_bytes
        share = job.has_backward
    elif memories and stage == 0:
        kept -= memories[0][0].idle

    resident_share = share
    if "activations" in job.offloaded:
        resident_share = min(share, RESIDENT_LAYERS / layers)
    kept *= resident_share
    # A checkpoint holds its layer's arguments, among them one boolean mask that all layers share.
    mask = job.context * (counter.is_padded and job.recompute == "full")
    kept += mask
    warmup = warmup_passes(job, stage, job.micro_batches)
    in_flight = min((warmup + 1) / job.virtual_stages, job.micro_batches)
    saves_copies = job.has_backward and job.recompute in ("none", "selective")
    copies = saves_copies * sum(count * memory.weight_copies for memory, count in memories)
    holds_inputs = job.traits.holds_layer_inputs and job.zero == 3 and not job.is_full
    at_end = (in_flight - 1) * kept + mask + holds_inputs * 2 * layer_counts.total() * hidden_bytes

    # The final norm saves its input, and the output layer its own. A chunked loss gathers only a
    # chunk of that at a time.
    hidden = model.embedding.hidden
    is_rms = any(isinstance(block, Norm) and block.vectors == 1 for block in model.outer)
    final = hidden / job.sequence_shards * counter.norm_bytes(widths.residual, is_rms)
    if job.has_chunked_loss:
        final += hidden_bytes / job.sequence_shards
    elif job.is_full or "head" in job.trained_ends:
        final += hidden * widths.gemm

    tokens = job.micro_batch_tokens
    at_start = in_flight * kept
    forward = max((memory.forward for memory, _ in memories), default=0)
    backward = [BackwardMoment(tokens * forward, 0, 0)]
    if job.has_backward:
        if is_rms and not job.has_fused_ops:
            in_norm = hidden / job.sequence_shards * NORM_BACKWARD_BYTES
            backward.append(BackwardMoment(tokens * (at_start + in_norm), copies, 0))
        for memory, _ in memories:
            own = 0 if segment else memory.kept
            others = copies - saves_copies * memory.weight_copies
            for token_bytes, done_share, buffer_bytes in memory.peaks:
                last = tokens * (at_start + segment + token_bytes)
                first = tokens * (at_end + own + segment + token_bytes)
                backward += [
                    BackwardMoment(last, others + buffer_bytes, done_share / layers),
                    BackwardMoment(first, buffer_bytes, 1 - (1 - done_share) / layers),
                ]
    return StageActivations(
        in_loss=tokens * (at_start + final),
        in_embedding=tokens * (at_end + hidden_bytes),
        forward=tokens * forward,
        weight_copies=copies,
        backward=backward,
        offloaded=tokens * in_flight * offloaded * (share - resident_share),
        pinned=tokens * sum(count * memory.pinned for memory, count in memories),
        recomputed_layers=recomputed_layers,
    )
