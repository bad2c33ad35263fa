"""The ways to split a training job over its GPUs, and a closed form that ranks them."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from ...estimators.training.activations import layer_memory
from ...estimators.training.step_builder import CPU_UPDATE, StepPlanner
from ...estimators.training.tasks import RankGroup, spent_s, trainer_constants
from ...models.hardware.tiers import port_bytes_per_s
from ...models.llm.architecture import Architecture
from ...models.training.cluster import Cluster, NodeGroup
from ...models.training.defaults import least_zero, training_job, whole_offload
from ...models.training.job import Framework, Training, frameworks
from ...models.training.rank_parameters import RankParameters
from ...models.training.stages import divisors, output_layers
from ...sim.training.placement import layer_s

_MOST_TP, _MOST_CP = 16, 64
_FEWEST_CP_TOKENS = 2048  # on a rank
_MOST_PASS_TOKENS = 2**16
_MOST_BATCH_SIZES = 5
_CHUNKS = (2, 4, 8)
_HANDOVER_S = 5e-4
# Frameworks take some values of these only with ZeRO, and others only without it.
_STATE_OPTIONS = ("master_weights", "optimizer", "optimizer_state", "grad_dtype")
_OFFLOAD_SHARES = {"swapped_share", "gpu_update_share"}

Options = Mapping[str, Any]


class Split(NamedTuple):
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


def splits(
    model: Architecture, fixed: Options, site: NodeGroup, gpus: int, offloads: Sequence[str]
) -> Iterator[Split]:
    """Each divides the heads, the experts and the batch. `fixed` has the user's own choices."""
    framework, context = frameworks()[fixed["framework"]], fixed["context"]

    def choices(key: str, usual: Sequence[Any]) -> Sequence[Any]:
        return [fixed[key]] if key in fixed else usual

    def sizes(key: str, size: int, most: float) -> list[int]:
        most = most if key in framework.splits or key in ("batch", "dp") else 1
        return [n for n in choices(key, [n for n in divisors(size) if n <= most]) if size % n == 0]

    savers = cache(partial(_savers, fixed, offloads))
    # On one rank ZeRO shards nothing, but frameworks offload and narrow their states only with it.
    needs_zero = list(offloads) != ["none"]
    may_need_zero = not fixed.keys().isdisjoint(_STATE_OPTIONS)
    most_cp = min(max(context // _FEWEST_CP_TOKENS, 1), _MOST_CP)
    for tp in filter(model.splits_over, sizes("tp", gpus, min(site.domain_gpus, _MOST_TP))):
        for cp in sizes("cp", math.gcd(gpus // tp, context), most_cp):
            for pp in sizes("pp", gpus // tp // cp, model.layers):
                dp = gpus // tp // cp // pp
                if fixed["global_batch"] % dp or fixed.get("dp", dp) != dp:
                    continue
                own, ranks = fixed["global_batch"] // dp, dp * cp
                batches = sizes("batch", own, max(_MOST_PASS_TOKENS * cp // context, 1))
                zeros = [z for z in framework.zeros if pp == 1 or z < 2] or framework.zeros
                if ranks == 1 and not needs_zero:
                    zeros = zeros[: 2 if may_need_zero else 1]
                elif not may_need_zero:
                    zeros = [z for z in zeros if z] or zeros
                is_wide = site.domain_gpus < ranks * tp and site.domain_gpus > tp
                groups = [None, site.domain_gpus // tp] if is_wide else [None]
                chunks = [n for n in _CHUNKS if 1 < pp * n <= model.layers + 2 and pp > 1]
                for ep, batch, stages, zero, group in itertools.product(
                    sizes("ep", math.gcd(model.experts or 1, ranks * tp), math.inf),
                    _spread_out(batches),
                    choices("virtual_stages", [1, *chunks * (fixed.get("schedule") != "gpipe")]),
                    choices("zero", zeros),
                    choices("shard_group", groups),
                ):
                    is_grouped = group and (
                        ranks % group or (zero < 2 and "shard_group" not in fixed)
                    )
                    if is_grouped or (stages > 1 and (pp == 1 or own // batch % pp)):
                        continue
                    for recompute, offload in savers(zero, zero == zeros[-1]):
                        yield Split(
                            tp, cp, pp, dp, ep, batch, stages, zero, group, recompute, offload
                        )


def _savers(
    fixed: Options, offloads: Sequence[str], zero: int, is_highest: bool
) -> list[tuple[str, str]]:
    """Return the pairs of recomputation and offload to try at a ZeRO stage."""
    framework = frameworks()[fixed["framework"]]
    is_stock = framework.has_rules and not fixed.get("patched")
    recomputes = ["none", "selective", "full"]
    # Fused attention keeps no scores, so to recompute them saves nothing.
    has_scores = fixed.get("attention") == "eager" and framework.overlaps_swaps
    if framework.selective == "attention" and not has_scores:
        recomputes.remove("selective")
    if "recompute" in fixed:
        recomputes = [fixed["recompute"]]
    takes_any = "offload" in fixed and ("zero" in fixed or is_highest)
    usable = [offload for offload in offloads if takes_any or zero >= least_zero(offload)]
    if is_stock:
        usable = [whole_offload(framework, offload, zero) for offload in usable]
    swaps_only_inputs = is_stock and not framework.overlaps_swaps
    is_open = not fixed.keys() >= {"recompute", "offload"}
    return [
        (recompute, offload)
        for recompute, offload in itertools.product(recomputes, dict.fromkeys(usable))
        if not (swaps_only_inputs and is_open and "activations" in offload and recompute != "full")
    ]


def offloads_to_try(framework: Framework, cluster: Cluster) -> list[str]:
    """Return the framework's offloads to the host, and to the other tiers that a node has."""
    found = list(framework.offloads)
    sizes = {"cxl": cluster.cxl_memory, "nvme": cluster.drive}
    tiers = [tier for tier, size in sizes.items() if size and framework.offloads_beyond_host]
    for tier, offload in itertools.product(tiers, framework.offloads):
        if offload.startswith("optimizer+gradients"):
            parts = offload.split("+")
            stays = ("activations",) if tier == "nvme" and not framework.overlaps_swaps else ()
            found.append("+".join([f"optimizer:{tier}", *parts[1:]]))
            found.append("+".join(part if part in stays else f"{part}:{tier}" for part in parts))
    return found


def _spread_out(sizes: list[int]) -> list[int]:
    step = max((len(sizes) - 1) / (_MOST_BATCH_SIZES - 1), 1)
    return [sizes[round(place * step)] for place in range(min(len(sizes), _MOST_BATCH_SIZES))]


class Ranker:
    """It prices one mean layer for all the splits that share it."""

    def __init__(self, planner: StepPlanner, fixed: Options, site: NodeGroup) -> None:
        self._planner, self._model, self._site = planner, planner.model, site
        self._fixed = {k: v for k, v in fixed.items() if k not in (*Split._fields, "stage_layers")}
        self._values = trainer_constants(planner.calibration, fixed["framework"], site.device)
        self._head = output_layers(self._model)
        self._layer_s, self._holding = cache(self._price_layer), cache(self._size_layer)
        self._sharing_s = cache(self._price_sharing)
        self.passes_s = cache(self._price_passes)

    def _job(self, **split: Any) -> Training:
        return training_job({**self._fixed, **split})

    def _price_layer(self, tp: int, cp: int, ep: int, batch: int, *savers: str) -> float:
        job = self._job(tp=tp, cp=cp, ep=ep, batch=batch, recompute=savers[0], offload=savers[1])
        return layer_s(self._planner, job, self._site)

    def _size_layer(self, tp: int, ep: int, recompute: str, offload: str) -> tuple[float, ...]:
        """The last layer's weights, gradients, state and a token's bytes; its experts' share."""
        job = self._job(tp=tp, ep=ep, recompute=recompute, offload=offload)
        holdings, layer = RankParameters(self._model, job), self._model.stack[-1]
        own, kept = holdings.layer(layer), layer_memory(layer, job, 2).kept.at(job.context)
        is_whole = recompute != "sqrt" and job.local_losses == 1 and job.has_backward
        gradients = own.gradients * holdings.widths.gradient * (not job.optimizer_in_backward)
        sizes = (holdings.weights_bytes(own), gradients, holdings.state_bytes(own))
        return *sizes, kept * is_whole, own.expert_share

    def least_bytes(self, split: Split) -> float:
        """A little less than its fullest GPU needs."""
        *states, kept, experts = self._holding(split.tp, split.ep, *split[-2:])
        group = split.shard_group or split.dp * split.cp
        sharded = (1 - experts) / group + experts / max(
            group * split.tp / max(split.ep, split.tp), 1
        )
        size_bytes = sum(
            size * (sharded if split.zero >= zero else 1) * (part not in split.offload)
            for size, zero, part in zip(
                states, (3, 2, 1), ("weights", "gradients", "optim"), strict=True
            )
        )
        sequences = min(self._fixed["global_batch"] // split.dp, split.batch * split.pp)
        tokens = (
            sequences * self._fixed["context"] / split.cp * ("activations" not in split.offload)
        )
        is_paged = self._fixed.get("optimizer") == "paged_adamw"
        layer_bytes: float = size_bytes * (not is_paged) + kept * tokens
        return 0.8 * layer_bytes * self._model.layers / split.pp

    def _price_sharing(self, size_bytes: float, ranks: int, stride: int) -> float:
        task = self._planner.pricer(self._site).collective(
            "all_gather", size_bytes, RankGroup(ranks, stride)
        )
        return float(spent_s(task[None], self._values).sum())

    def step_s(self, split: Split) -> float:
        """Return a rough time for a step, which is good enough to rank splits."""
        if "optimizer" not in split.offload:
            return self.passes_s(split)
        weights, gradients, state, *_ = self._holding(split.tp, split.ep, *split[-2:])
        ranks = (split.shard_group or split.dp * split.cp) * split.pp
        size_bytes = (2 * (state + weights) + 3 * gradients) * self._model.layers / ranks
        bytes_per_s = CPU_UPDATE * self._site.tier("host").link_bytes_per_s / self._site.node_gpus
        return self.passes_s(split) + size_bytes / bytes_per_s

    def _price_passes(self, split: Split) -> float:
        """A step without the update on the CPU, part of which may be hidden."""
        tp, cp, pp, dp, ep, batch, chunks, zero, group, recompute, offload = split
        # Offload changes a layer's kernels only if a share of its activations is recomputed.
        priced = offload if self._fixed.keys() & _OFFLOAD_SHARES else "none"
        each_s = self._layer_s(tp, cp, ep, batch, recompute, priced)
        weights, gradients, _, kept, experts = self._holding(tp, ep, recompute, offload)
        ranks, spread = group or dp * cp, max(ep // tp, 1)
        moved = weights if zero == 3 else min(weights, gradients)
        gather_s = self._sharing_s(moved * (1 - experts), ranks, tp)
        gather_s += self._sharing_s(moved * experts, max(ranks // spread, 1), tp * spread)
        passes, layers = self._fixed["global_batch"] // dp // batch, self._model.layers
        stage_layers = math.ceil((layers + self._head) / pp) if pp > 1 else layers + self._head
        once_s = max(2 * gather_s - each_s, 0) + 2 * gather_s / stage_layers
        if pp == 1 and zero >= 2:
            each_s, once_s = max(each_s, zero * gather_s) + 0.15 * zero * gather_s, 0
        if group:
            once_s += 2 * self._sharing_s(moved / group, dp * cp // group, tp * group)
        streamed = 2 * weights * ("weights" in offload) + gradients * ("gradients" in offload)
        swapped = 2 * kept * batch * self._fixed["context"] / cp * ("activations" in offload)
        link_bytes_per_s = port_bytes_per_s(self._site.device, "host")
        each_s = max(each_s, streamed / link_bytes_per_s, swapped / link_bytes_per_s)
        pass_s = stage_layers * each_s + 2 * chunks * _HANDOVER_S * (pp > 1)
        return float((passes + (pp - 1) / chunks) * pass_s + stage_layers * once_s)
