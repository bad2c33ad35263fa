"""Which layers each stage of a training pipeline runs, and whether a layout divides its job."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from ..base.errors import InputError, flag
from ..llm.architecture import Architecture
from .job import Training, frameworks


def output_layers(model: Architecture) -> float:
    """The FLOPs of the output layer, in layers."""
    each = sum(count * block.active_parameters for block, count in model.blocks) / model.layers
    return model.is_decoder * model.embedding.vocabulary * model.embedding.hidden / each


def balanced_layers(model: Architecture, speeds: Sequence[float], pp: int) -> tuple[int, ...]:
    """For each chunk, so that the slowest stage is as quick as it can be.

    The last stage also has the loss. Of equals the first gets fewer, as it holds the token table
    and the most activations.
    """
    chunks, head = len(speeds), output_layers(model)
    counts, loads = [1] * (chunks - 1) + [0], [0.0] * pp
    counts[0] -= chunks - 1 > model.layers
    for chunk, size in enumerate([*counts[:-1], head]):
        loads[chunk % pp] += size
    for _ in range(model.layers - sum(counts)):
        stage = min(range(pp), key=lambda s: ((loads[s] + 1) / speeds[s], -s))
        own = range(stage, chunks, pp)
        chunk = min(own, key=lambda c: (counts[c] + head * (c == chunks - 1), -c))
        counts[chunk] += 1
        loads[stage] += 1
    return tuple(counts)


def chunk_layers(model: Architecture, job: Training) -> list[range]:
    """In the model's order. Chunk `c` runs on stage `c % pp`."""
    chunks, counts = job.pp * job.virtual_stages, job.stage_layers
    if not counts and frameworks()[job.framework].balances_output:
        units = model.layers + output_layers(model)
        ends = [min(int(units * n / chunks) + 1, model.layers) for n in range(1, chunks)]
        return list(itertools.starmap(range, itertools.pairwise([0, *ends, model.layers])))
    if not counts and model.layers % chunks:
        counts = balanced_layers(model, [1] * chunks, job.pp)
    ends = list(itertools.accumulate(counts or [model.layers // chunks] * chunks, initial=0))
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def distinct_stages(
    model: Architecture, job: Training, kinds: Sequence[Hashable] = ()
) -> list[int]:
    """Any may be the fullest. Of those with the same layers, on the same one of `kinds` of node,
    the first holds the most micro-batches."""
    chunks, firsts = chunk_layers(model, job), dict[Hashable, int]()
    for stage in range(job.pp):
        layers = Counter(model.stack[n] for chunk in chunks[stage :: job.pp] for n in chunk)
        ends = (stage == 0, stage == job.pp - 1)
        firsts.setdefault((frozenset(layers.items()), ends, kinds and kinds[stage]), stage)
    return list(firsts.values())


def divisors(size: int) -> list[int]:
    low = [n for n in range(1, int(size**0.5) + 1) if size % n == 0]
    return sorted({*low, *(size // n for n in low)})


def nearest_values(value: int, usable: Iterable[int]) -> str:
    """The next below and the next above."""
    values = sorted(usable)
    near = [*[n for n in values if n < value][-1:], *[n for n in values if n > value][:1]]
    return " or ".join(map(str, near))


def check_stages(model: Architecture, job: Training) -> None:
    if not model.stack:
        raise InputError(f"{model.name} has no config.json beside it. Add one to size training.")
    chunks, counts = job.pp * job.virtual_stages, job.stage_layers
    if chunks > model.layers + 2:  # either end may be a chunk of its own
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
    """Refuses a layout that a framework would, with the nearest values that it would take."""
    model.check_parallel(job.parallel)
    check_stages(model, job)
    sequences, ranks = job.global_batch or job.batch * job.dp * job.pp, job.dp * job.cp
    rules = [
        ("ep", job.ep, model.experts or 1, "experts"),
        ("ep", job.ep, ranks * job.tp, "GPUs of a stage"),
        ("cp", job.cp, job.context, "tokens of a sequence"),
        ("shard_group", job.zero_group_size, ranks, "data-parallel ranks"),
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
    if job.optimizer_in_backward and job.passes > 1 and "gradients" not in job.offloaded:
        raise InputError(
            "--optimizer-in-backward keeps no gradients to sum, so a rank must run its "
            f"{sequences // job.dp:,} sequences in one pass. Use that --micro-batch, or drop it."
        )
    if job.virtual_stages > 1 and job.passes % job.pp:
        each = job.pp * job.batch * job.dp
        raise InputError(
            f"Interleaving needs the {job.passes} micro-batches to be a multiple of --pp {job.pp}. "
            f"Use --virtual-stages 1, or --global-batch {-(-sequences // each) * each}."
        )
