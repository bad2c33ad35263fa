"""A pipeline stage's count of tensors, with the sizes from which its overhead follows."""

from ...models.base.units import GIB
from ...models.llm.architecture import Architecture
from ...models.training.job import Training
from ..memory.overhead import Count, overhead_features
from .memory import StageMemory
from .tensors.loss import PLAIN_LOGIT_BYTES


def stage_count(model: Architecture, job: Training, stage: StageMemory) -> Count:
    """Return what `MemoryOverhead` needs to know of one GPU in a stage.

    The allocator keeps the segments of every moment of a step, not only those of the peak. What it
    cannot use again is a few of the largest blocks, and all that another CUDA stream has freed.
    """
    largest = stage.largest
    hidden_bytes = job.micro_batch_tokens * model.embedding.hidden * job.compute_bytes
    is_gathered = job.zero == 3 and job.data_ranks > 1
    is_streamed = is_gathered or "weights" in job.offloaded
    shard_bytes = stage.states.weights + stage.offloaded["weights"]
    # Experts are sharded over fewer ranks, as `--ep` has taken some.
    shards = job.zero_group_size * job.tp / max(job.ep, job.tp) if is_gathered else 1
    degrees = (job.dp, job.tp, job.pp, job.cp, job.ep)
    # Many training loops hold the model's own logits until the next pass, and many do not.
    is_plain = job.loss == "plain"
    may_hold = is_plain and not job.traits.keeps_logits and "plain" not in job.traits.logit_bytes
    # A compiler may fuse the plain loss, and leave only 16-bit logits and their gradient.
    sure_share = 4 / PLAIN_LOGIT_BYTES if is_plain and job.compile else 1
    output_bytes = 4 if "fp32" in (job.weight_dtype, job.unquantised_dtype) else job.compute_bytes
    logits = stage.at_peak["logits"] / PLAIN_LOGIT_BYTES
    features = overhead_features(stage.at_peak, job.gpus > 1) | {
        "allocated_outputs": may_hold * logits * output_bytes,
        # What a quantised layer saves for its backward pass differs between its library's releases.
        "allocated_quantised": (job.train == "qlora") * stage.at_peak["activations"],
        "reserved_activations": largest["activations"],
        "reserved_logits": sure_share * largest["logits"],
        "reserved_hidden_states": hidden_bytes,
        "reserved_exchanged": hidden_bytes * (job.tp > 1),
        "reserved_gathered": is_streamed * shard_bytes * shards * job.pp / model.layers,
        "reserved_scattered": is_gathered * largest["gradients"],
        "device_communicators": GIB * max(sum(degree > 1 for degree in degrees) - 1, 0),
    }
    return Count(stage.at_peak, features, stage.doubtful_bytes, stage.possible_load_bytes)
