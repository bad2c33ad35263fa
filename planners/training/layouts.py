"""The ways to parallelise a training job over its GPUs, and to save memory in each."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import product
from typing import NamedTuple, TypeVar

from ...models.llm.architecture import Architecture
from ...models.training.cluster import Cluster, NodeGroup
from ...models.training.defaults import (
    Options,
    min_zero_stage,
    named_framework,
    with_implied_offloads,
)
from ...models.training.job import Framework
from ...models.training.stages import divisors

T = TypeVar("T")

# The bounds of the search. They do not limit what the user fixes.
_MAX_TP = 16
_MAX_CP = 64
_MIN_CP_TOKENS = 2048  # of a sequence, on each rank
_MAX_MICRO_BATCH_TOKENS = 2**16  # on each rank
_MICRO_BATCH_SIZES = 5  # that are tried
_VIRTUAL_STAGES = (2, 4, 8)
_ODD_VIRTUAL_STAGES = (3, 5, 7)
# Frameworks take some values of these options only with ZeRO, and others only without it.
_STATE_OPTIONS = ("master_weights", "optimizer", "optimizer_state", "grad_dtype")


class Layout(NamedTuple):
    """The fields of `Training` that the search chooses."""

    tp: int
    cp: int
    pp: int
    dp: int
    ep: int
    batch: int
    virtual_stages: int
    zero: int
    shard_group: int | None
    recompute: str
    offload: str


def layouts(
    model: Architecture, fixed: Options, nodes: NodeGroup, gpus: int, offloads: Sequence[str]
) -> Iterator[Layout]:
    """Yield the layouts that divide the model and the batch, and keep the user's `fixed` values."""
    framework = named_framework(fixed)
    context = fixed["context"]

    def choices(key: str, usual: Sequence[T]) -> Sequence[T]:
        return [fixed[key]] if key in fixed else usual

    def divisors_to_try(key: str, size: int, most: float = math.inf) -> list[int]:
        if key not in (*framework.parallelisms, "batch"):
            most = 1
        return [n for n in choices(key, [n for n in divisors(size) if n <= most]) if size % n == 0]

    most_cp = min(max(context // _MIN_CP_TOKENS, 1), _MAX_CP)
    meshes = [
        (tp, cp, pp, gpus // (tp * cp * pp))
        for tp in divisors_to_try("tp", gpus, min(nodes.domain_gpus, _MAX_TP))
        if model.splits_over(tp)
        for cp in divisors_to_try("cp", math.gcd(gpus // tp, context), most_cp)
        for pp in divisors_to_try("pp", gpus // (tp * cp), model.layers)
    ]
    savers = cache(partial(_memory_savers, fixed, offloads))
    may_need_zero = not fixed.keys().isdisjoint(_STATE_OPTIONS)
    for tp, cp, pp, dp in meshes:
        sequences, remainder = divmod(fixed["global_batch"], dp)
        if remainder or fixed.get("dp", dp) != dp:
            continue
        ranks = dp * cp
        zero_stages = framework.zero_stages
        if pp > 1:  # a pipeline avoids sharded gradients, if the framework has another stage
            zero_stages = [zero for zero in zero_stages if zero < 2] or zero_stages
        # On one rank ZeRO shards nothing, but frameworks offload and narrow states only with it.
        if ranks == 1 and offloads == ["none"]:
            zero_stages = zero_stages[: 2 if may_need_zero else 1]
        elif not may_need_zero and 1 in zero_stages:  # It sends no more than plain DDP does.
            zero_stages = [zero for zero in zero_stages if zero]
        shard_groups: list[int | None] = [None]
        if tp < nodes.domain_gpus < ranks * tp:  # hybrid sharding, inside each NVLink domain
            shard_groups.append(nodes.domain_gpus // tp)
        virtual_stages = [1]
        if fixed.get("schedule") != "gpipe":
            virtual_stages += [n for n in _VIRTUAL_STAGES if pp * n <= model.layers + 2]
            if model.layers / pp in _ODD_VIRTUAL_STAGES:  # a chunk for each layer
                virtual_stages.append(model.layers // pp)
        most_batch = max(_MAX_MICRO_BATCH_TOKENS * cp // context, 1)
        for ep, batch, chunks, zero, group in product(
            divisors_to_try("ep", math.gcd(model.experts or 1, ranks * tp)),
            _evenly_spaced(divisors_to_try("batch", sequences, most_batch)),
            choices("virtual_stages", virtual_stages),
            choices("zero", zero_stages),
            choices("shard_group", shard_groups),
        ):
            if group and (ranks % group or (zero < 2 and "shard_group" not in fixed)):
                continue
            if chunks > 1 and (pp == 1 or sequences // batch % pp):
                continue
            for recompute, offload in savers(zero, zero == zero_stages[-1]):
                yield Layout(tp, cp, pp, dp, ep, batch, chunks, zero, group, recompute, offload)


def _evenly_spaced(sizes: list[int]) -> list[int]:
    step = max((len(sizes) - 1) / (_MICRO_BATCH_SIZES - 1), 1)
    return [sizes[round(n * step)] for n in range(min(len(sizes), _MICRO_BATCH_SIZES))]


def _memory_savers(
    fixed: Options, offloads: Sequence[str], zero: int, is_highest_stage: bool
) -> list[tuple[str, str]]:
    """Return the pairs of activation recomputation and offload to try at a ZeRO stage."""
    framework = named_framework(fixed)
    recomputes = ["none", "selective", "full"]
    # Fused attention keeps no scores, so to recompute them saves nothing.
    has_scores = fixed.get("attention") == "eager" and framework.overlaps_swaps
    if "recompute" in fixed:
        recomputes = [fixed["recompute"]]
    elif framework.selective == "attention" and not has_scores:
        recomputes.remove("selective")
    # The user's own offload is tried at some stage, so that the framework can say why it refuses.
    if not ("offload" in fixed and ("zero" in fixed or is_highest_stage)):
        offloads = [offload for offload in offloads if zero >= min_zero_stage(offload)]
    offloads_only_inputs = False
    if framework.has_rules and not fixed.get("patched"):
        offloads = [with_implied_offloads(framework, offload, zero) for offload in offloads]
        are_both_fixed = fixed.keys() >= {"recompute", "offload"}
        offloads_only_inputs = not framework.overlaps_swaps and not are_both_fixed
    return [
        (recompute, offload)
        for recompute, offload in product(recomputes, dict.fromkeys(offloads))
        if not (offloads_only_inputs and "activations" in offload and recompute != "full")
    ]


def offloads_to_try(framework: Framework, cluster: Cluster) -> list[str]:
    """Return the framework's offloads to the host, and to the other tiers that a node has."""
    offloads = list(framework.offloads)
    sizes = {"cxl": cluster.cxl_memory, "nvme": cluster.drive}
    for tier, offload in product(sizes, framework.offloads):
        if sizes[tier] and framework.offloads_beyond_host and "optimizer+gradients" in offload:
            # Either the optimizer alone goes to the tier, or all that the framework can put there.
            whole = offload.replace("+", f":{tier}+") + f":{tier}"
            if not framework.overlaps_swaps:
                whole = whole.replace("activations:nvme", "activations")
            offloads += [offload.replace("optimizer", f"optimizer:{tier}"), whole]
    return offloads
