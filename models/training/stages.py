"""Which layers each stage of a training pipeline runs, and whether a layout divides its job.

With interleaving, a stage has `virtual_stages` chunks of the model. Chunks are numbered in the
model's order, and chunk `c` runs on stage `c % pp`.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise, starmap

from ..base.errors import InputError, flag
from ..llm.architecture import Architecture, Layer
from ..llm.residual import NgramMemory
from .job import Training


def head_in_layers(model: Architecture) -> float:
    """Return the FLOPs of the output head, as a multiple of the mean layer's."""
    layer = sum(count * block.active_parameters for block, count in model.blocks) / model.layers
    return model.is_decoder * model.embedding.vocabulary * model.embedding.hidden / layer


@lru_cache(4096)  # a search's layouts share their stages
def balanced_layers(model: Architecture, speeds: tuple[float, ...], pp: int) -> tuple[int, ...]:
    """Return each chunk's layer count, such that the slowest stage is as fast as it can be.

    `speeds` has a relative speed for each chunk. The last chunk also has the output head. In a tie
    the later stage gets the layer, since the first holds the embedding and the most activations.
    """
    chunks = len(speeds)
    head = head_in_layers(model)
    loads = [1] * (chunks - 1) + [head]  # of each chunk, in layers
    if chunks - 1 > model.layers:  # the first chunk has only the embedding
        loads[0] = 0
    for _ in range(model.layers - round(sum(loads[:-1]))):
        stage = min(reversed(range(pp)), key=lambda s: (sum(loads[s::pp]) + 1) / speeds[s])
        chunk = min(reversed(range(stage, chunks, pp)), key=lambda c: loads[c])
        loads[chunk] += 1
    loads[-1] -= head
    return tuple(map(round, loads))


def chunk_layers(model: Architecture, job: Training) -> list[range]:
    """Return the numbers of the layers in each chunk."""
    chunks = job.pp * job.virtual_stages
    counts = job.stage_layers
    if not counts and job.traits.balances_output:
        load = model.layers + head_in_layers(model)
        cuts = [min(int(load * n / chunks) + 1, model.layers) for n in range(1, chunks)]
    else:
        if not counts and model.layers % chunks:
            counts = balanced_layers(model, (1,) * chunks, job.pp)
        cuts = list(accumulate(counts or [model.layers // chunks] * chunks))[:-1]
    return list(starmap(range, pairwise([0, *cuts, model.layers])))


@lru_cache(4096)  # layers are slow to hash, and a search's layouts share their chunks
def count_layers(model: Architecture, *chunks: range) -> Counter[Layer]:
    """Return how many layers of each kind these chunks have. The caller must not change it."""
    return Counter(model.stack[n] for chunk in chunks for n in chunk)


def distinct_stages(
    model: Architecture, job: Training, node_groups: Sequence[Hashable] = ()
) -> list[int]:
    """Return the stages that could need the most memory. `node_groups` has each stage's nodes.

    Among stages with the same layers and nodes, the first has the most micro-batches in flight.
    """
    chunks = chunk_layers(model, job)
    firsts: dict[Hashable, int] = {}
    for stage in range(job.pp):
        layers = count_layers(model, *chunks[stage :: job.pp])
        ends = (stage == 0, stage == job.pp - 1)
        kind = (frozenset(layers.items()), ends, node_groups and node_groups[stage])
        firsts.setdefault(kind, stage)
    return list(firsts.values())


def warmup_passes(job: Training, stage: int, micro_batches: int) -> int:
    """Return the forward passes that a stage runs before forward and backward passes alternate.

    A pass takes one micro-batch through one of the stage's chunks. GPipe runs all forward passes
    first. The counts for 1F1B and interleaved 1F1B are Megatron-LM's (Narayanan et al., 2021).
    """
    chunks = job.virtual_stages
    forward_passes = chunks * micro_batches
    if job.schedule == "gpipe" and job.pp > 1:
        return forward_passes
    later_stages = job.pp - stage - 1
    warmup = later_stages if chunks == 1 else 2 * later_stages + (chunks - 1) * job.pp
    return min(warmup, forward_passes)


def divisors(size: int) -> list[int]:
    """Return all divisors of a number, from the smallest."""
    small = [n for n in range(1, math.isqrt(size) + 1) if size % n == 0]
    return sorted({*small, *(size // n for n in small)})


def nearest_values(value: int, usable: Iterable[int]) -> str:
    """Return the usable values just below and just above `value`, as text like "2 or 4"."""
    values = sorted(usable)
    near = [n for n in values if n < value][-1:] + [n for n in values if n > value][:1]
    return " or ".join(map(str, near))


def check_stages(model: Architecture, job: Training) -> None:
    """Refuse a job whose pipeline chunks or local losses do not match the model's layers."""
    if not model.stack:
        raise InputError(f"{model.name} has no config.json beside it. Add one to size training.")
    if any(isinstance(block, NgramMemory) for block, _ in model.blocks):
        raise InputError(
            f"{model.name} has n-gram tables, whose sharding and sparse updates roofcast does "
            "not model. To size the rest, remove engram_layer_ids from a copy of its config.json."
        )
    chunks = job.pp * job.virtual_stages
    counts = job.stage_layers
    if chunks > model.layers + 2:  # the embedding and the head may each be a chunk of their own
        raise InputError(
            f"--pp {job.pp} with --virtual-stages {job.virtual_stages} makes more stages than "
            f"the {model.layers} layers of {model.name}. Lower either."
        )
    if job.local_losses > model.layers:
        raise InputError(f"--local-losses exceeds the {model.layers} layers. Lower it.")
    if counts and (len(counts), sum(counts)) != (chunks, model.layers):
        raise InputError(
            f"--stage-layers has {sum(counts)} layers in {len(counts)} chunks. Give "
            f"{model.layers} layers in {chunks}, which is --pp times --virtual-stages."
        )


def check_divides(model: Architecture, job: Training) -> None:
    """Refuse a layout that does not divide the model or the batch, and name values that would."""
    model.check_parallel(job.parallel)
    check_stages(model, job)
    sequences = job.global_batch or job.batch * job.dp * job.pp
    rules = [
        ("ep", job.ep, model.experts or 1, "experts"),
        ("ep", job.ep, job.data_ranks * job.tp, "GPUs of a stage"),
        ("cp", job.cp, job.context, "tokens of a sequence"),
        ("shard_group", job.zero_group_size, job.data_ranks, "data-parallel ranks"),
        ("dp", job.dp, sequences, "sequences of a step"),
        ("micro_batch", job.batch, sequences // job.dp, "sequences of a rank"),
    ]
    for key, value, size, what in rules:
        if size % value:
            raise InputError(
                f"{flag(key)} {value} does not divide the {size:,} {what}. "
                f"Use {nearest_values(value, divisors(size))}."
            )
    if job.cp_exchange == "all_to_all" and not model.splits_over(job.tp * job.cp):
        usable = (n for n in divisors(job.context) if model.splits_over(job.tp * n))
        raise InputError(
            f"--cp {job.cp} with all_to_all does not divide the heads that --tp {job.tp} leaves. "
            f"Use {nearest_values(job.cp, usable)}, or --cp-exchange ring."
        )
    if job.optimizer_in_backward and job.micro_batches > 1 and "gradients" not in job.offloaded:
        raise InputError(
            "--optimizer-in-backward cannot accumulate gradients, so a rank must run its "
            f"{sequences // job.dp:,} sequences at once. Use that --micro-batch, or drop it."
        )
    if job.virtual_stages > 1 and job.micro_batches % job.pp:
        multiple = job.pp * job.batch * job.dp
        raise InputError(
            f"Interleaving needs the {job.micro_batches} micro-batches to be a multiple of "
            f"--pp {job.pp}. Use --virtual-stages 1, or "
            f"--global-batch {math.ceil(sequences / multiple) * multiple}."
        )
