"""The short-lived copies of weights and gradients on one GPU, in bytes."""

from collections.abc import Sequence
from typing import NamedTuple

from ....models.base.dtypes import value_bytes
from ....models.training.job import OPTIMIZER_MOMENTS
from ....models.training.rank_parameters import (
    BITSANDBYTES_DTYPES,
    LayerState,
    RankParameters,
    projection_widths,
)

GATHERED_LAYERS = 2  # the one that runs, and the one being prefetched


class Buffers(NamedTuple):
    """The copies that sharding, offload, quantisation and the optimizer make."""

    loading: float  # while the model is loaded and prepared
    in_gather: float  # as the forward pass starts
    in_loss: float
    in_backward: float
    in_reference: float  # what the reference model gathers or loads for its forward pass
    unit_gradient: float  # one unit's, which exists whole before it is reduced or offloaded
    in_update: float  # of an optimizer that updates one tensor at a time


def pass_buffers(
    rank: RankParameters, layers: Sequence[tuple[LayerState, int]], is_first: bool, is_last: bool
) -> Buffers:
    """Return the buffers of a pipeline stage that has so many of each of these layers."""
    job = rank.job
    ends = rank.ends(is_first, is_last)
    units = [(ends, 1), *layers]
    layer = max((state for state, _ in layers), default=ends)
    streams_weights = "weights" in job.offloaded
    # Copies are in the compute type, if that is narrower than the stored one.
    cast = min(1, job.compute_bytes / value_bytes(rank.precision.base))
    matrices = [(block, m) for block, _ in rank.model.blocks for m in job.matrices(block)]
    largest = max((matrix.inputs * matrix.outputs for _, matrix in matrices), default=0)
    projection = 0.0  # the largest, which matters only where one tensor is handled at a time
    if matrices and (rank.precision.quantised or job.use_cpu or job.optimizer == "adafactor"):
        projection = max(m.inputs * max(projection_widths(b, m, job)) for b, m in matrices)
    output = rank.model.embedding.matrices(job.parallel)[0].weights
    # A bucket is a layer, or the share of a huge layer that the framework moves at once.
    bucket_share = min(max(largest, job.traits.bucket_values) / max(layer.parameters, 1), 1)
    bucket_bytes = bucket_share * layer.base_bytes
    # When they are offloaded, the embedding and the head each take their turn, as a layer does.
    one_end = rank.ends(is_first, is_last and not is_first)
    gathered = cast * (ends.base_bytes + GATHERED_LAYERS * bucket_bytes)

    weights = head_weights = 0.0
    if job.zero == 3 and job.pp > 1:  # the stage is gathered once a step, and stays whole
        weights = sum(n * (cast * u.base_bytes + u.trained * rank.trained_bytes) for u, n in units)
    elif streams_weights and job.has_backward:
        weights = cast * GATHERED_LAYERS * bucket_bytes
        head_weights = cast * (one_end.base_bytes - bucket_bytes)
    elif job.zero == 3 or streams_weights:
        # With no backward pass, a layer is updated here, and leaves while the next one runs.
        weights = gathered + cast * streams_weights * bucket_bytes
    elif job.traits.shards_master and cast < 1:  # FSDP casts the weights that it does not shard
        weights = cast * sum(count * unit.base_bytes for unit, count in units)
    if job.is_full and not job.has_backward:  # one matrix at a time gets its noise
        weights += largest * job.compute_bytes
    # One projection at a time is dequantised.
    dequantised = bool(rank.precision.quantised) * projection * job.compute_bytes

    gradient_bytes = job.is_full * job.has_backward * job.compute_bytes
    unit_gradient = bucket_share * layer.parameters * gradient_bytes
    if "gradients" not in job.offloaded:
        unit_gradient = max(unit_gradient, ends.parameters * gradient_bytes)

    in_backward = weights + dequantised
    if job.zero >= 2 or "gradients" in job.offloaded:  # one is computed while another leaves
        in_backward += unit_gradient

    # A matrix is quantised from its 16-bit copy, and an upcast has its source beside it.
    loading = 2 * projection * (rank.precision.quantised in BITSANDBYTES_DTYPES)
    if rank.precision.quantised and cast < 1:
        loading = max(loading, 2 * output)
    is_gathered = job.reference_model == "offloaded" or (job.reference_model == "copy" and weights)
    # FSDP gathers the ends into one flat tensor, and copies their weights out of that.
    is_fsdp = job.zero == 3 and job.pp == 1 and job.traits.zero2_regathers and not streams_weights
    trains_output = job.is_full or bool(job.trained_ends)
    return Buffers(
        loading,
        is_fsdp * cast * (2 * ends.base_bytes + bucket_bytes),
        weights + head_weights,
        in_backward,
        bool(is_gathered) * gathered,
        unit_gradient,
        _one_update_bytes(rank, projection * job.is_full, output * trains_output),
    )


def _one_update_bytes(rank: RankParameters, projection: float, output: float) -> float:
    """Return what a loop over the trained tensors holds, given the values of the largest two.

    Each makes two temporaries of its size. Adafactor still holds the update of the one before.
    """
    values = max(projection, output)
    if rank.job.optimizer == "adafactor":  # it first widens the weights and their gradient
        copies = 2 + 2 * (rank.trained_bytes < 4)
        shards = rank.job.zero_group_size if rank.job.zero else 1
        return 4 * (copies * values + projection) / shards
    return 2 * values * rank.moment_bytes


def update_buffer_bytes(
    rank: RankParameters, optimizer_bytes: float, master_bytes: float, one_tensor_bytes: float
) -> float:
    """Return the temporaries of the optimizer step, given the state that is on the GPU."""
    job = rank.job
    size_bytes = 0.0
    if OPTIMIZER_MOMENTS[job.optimizer] == 2 and not job.has_fused_optimizer:
        size_bytes = optimizer_bytes / 2  # PyTorch's foreach Adam copies a whole moment
    if job.optimizer == "adafactor" or (size_bytes and job.use_cpu):
        size_bytes = one_tensor_bytes
    upcasts = job.traits.upcasts_gradients and rank.dtypes.moment == "fp32" and not job.patched
    if upcasts and job.zero < 3 and rank.gradient_bytes < rank.master_bytes:
        size_bytes += master_bytes
    return 0 if job.optimizer_in_backward else size_bytes
