"""A pipeline stage's count of tensors, with the sizes from which its overhead follows."""

from ...models.base.units import GIB
from ...models.llm.architecture import Architecture
from ...models.training.job import Training
from ..memory.overhead import Count, overhead_features
from .memory import StageMemory


def stage_count(model: Architecture, job: Training, stage: StageMemory) -> Count:
    """Return what `MemoryOverhead` needs to know of one GPU in a stage.

    The allocator keeps the segments of every moment of a step, not only those of the peak. What it
    cannot use again is a few of the largest blocks, and all that another CUDA stream has freed.
    """
    largest = stage.largest
    hidden_bytes = job.micro_batch_tokens * model.embedding.hidden * job.compute_bytes
    is_gathered = job.zero == 3 and job.data_ranks > 1
    shard_bytes = stage.states.weights + stage.offloaded["weights"]
    # Experts are sharded over fewer ranks, as `--ep` has taken some.
    shards = job.zero_group_size * job.tp / max(job.ep, job.tp)
    degrees = (job.dp, job.tp, job.pp, job.cp, job.ep)
    features = overhead_features(stage.at_peak, job.gpus > 1) | {
        "reserved_activations": largest["activations"],
        "reserved_logits": largest["logits"] - stage.doubtful_bytes,
        "reserved_hidden_states": hidden_bytes,
        "reserved_exchanged": hidden_bytes * (job.tp > 1),
        "reserved_gathered": is_gathered * shard_bytes * shards * job.pp / model.layers,
        "reserved_scattered": is_gathered * largest["gradients"],
        "device_communicators": GIB * max(sum(degree > 1 for degree in degrees) - 1, 0),
    }
    return Count(stage.at_peak, features, stage.doubtful_bytes)
