"""A closed form for a layout's memory and step time, which decides what is worth simulating.

A search has thousands of layouts, and sizing and simulating one takes milliseconds. This form takes
one layer's costs from the same estimators, and replaces the schedule with arithmetic.
"""

import math
from functools import cache, lru_cache
from typing import NamedTuple

from ...estimators.memory.job_groups import framework_groups
from ...estimators.training.constants import trainer_constants
from ...estimators.training.offload import cpu_update_bytes_per_s
from ...estimators.training.step_builder import StepPlanner
from ...estimators.training.tasks import RankGroup, spent_s
from ...estimators.training.tensors.layers import LayerCounter
from ...models.base.settings import with_options
from ...models.datasets.batches import Batches
from ...models.hardware.tiers import port_bytes_per_s
from ...models.training.cluster import NodeGroup
from ...models.training.defaults import Options, named_framework, training_job
from ...models.training.job import MAX_MICRO_BATCH, SHARDED_FROM
from ...models.training.rank_parameters import RankParameters, zero_share
from ...models.training.stages import head_in_layers
from ...sim.training.placement import layer_s
from .layouts import Layout

_SEND_S = 5e-4  # from one pipeline stage to the next
_CONTENTION = 0.15  # the compute that is lost for each second of a collective beside it
_AMPLE_TOKENS = 2**15  # in a micro-batch, beyond which kernels run no better
_KERNELS_MARGIN = 0.95  # keeps the bound on time below the simulated step
_MEMORY_MARGIN = 0.8  # keeps the bound on memory below the full estimate


class _LayerBytes(NamedTuple):
    """What the model's last layer takes on one rank, before ZeRO."""

    weights: float
    gradients: float
    optimizer: float
    token_activations: float
    expert_share: float  # of its parameters


class _Layers:
    """One layer's costs under a job's options, which searches on any GPUs share."""

    def __init__(self, planner: StepPlanner, fixed: Options) -> None:
        self._model = planner.model
        self.job = job = cache(lambda **options: training_job({**fixed, **options}))
        self.size = cache(self._size_layer)
        self.timer = cache(
            lambda nodes: cache(lambda **options: layer_s(planner, job(**options), nodes))
        )

    def _size_layer(self, **options: object) -> _LayerBytes:
        job = self.job(**options)
        layer = self._model.stack[-1]
        rank = RankParameters(self._model, job)
        state = rank.layer(layer)
        keeps_every_layer = job.recompute != "sqrt" and job.local_losses == 1 and job.has_backward
        return _LayerBytes(
            rank.weights_bytes(state),
            0 if job.optimizer_in_backward else state.gradients * rank.gradient_bytes,
            rank.optimizer_bytes(state),
            LayerCounter(rank).layer(layer).kept * keeps_every_layer,
            state.expert_share,
        )


@lru_cache(maxsize=16)
def _shared_layers(planner: StepPlanner, fixed: tuple[tuple[str, object], ...]) -> _Layers:
    return _Layers(planner, dict(fixed))


class Ranker:
    """Estimates the layouts of a job with these `fixed` options. Most share one layer's costs."""

    def __init__(
        self, planner: StepPlanner, fixed: Options, nodes: NodeGroup, batches: Batches | None = None
    ) -> None:
        self._batches = batches
        self._given = fixed
        self._planner = planner
        self._model = planner.model
        self._nodes = nodes
        self._fixed = {k: v for k, v in fixed.items() if k not in (*Layout._fields, "stage_layers")}
        groups = framework_groups(named_framework(fixed).name)
        self._constants = trainer_constants(planner.calibration, groups, nodes.device)
        self._head_layers = head_in_layers(planner.model)
        layers = _shared_layers(planner, tuple(self._fixed.items()))
        self._layer_s = layers.timer(nodes._replace(gpus=0))
        self._layer_bytes = layers.size
        self._all_gather_s = cache(self._price_all_gather)
        self._timed_context = cache(self._find_timed_context)
        self.passes_s = cache(self._price_passes)
        self._unsplit = layers.job(offload=fixed.get("offload", "none"))

    def _find_timed_context(self, batch: int, dp: int, zero: int) -> int:
        """Return the length that a layout is timed at. With a data set, its padding counts."""
        if not self._batches:
            return self._unsplit.context
        job = with_options(self._unsplit, batch=batch, dp=dp, zero=zero)
        return self._batches.timed_context(job)

    def kernels_gpu_s(self) -> float:
        """Return a little less than the GPU-seconds that a step takes in any layout.

        That is the time of the whole model's kernels, on a micro-batch large enough to run them
        well, with no communication and no limit on memory.
        """
        given = self._given
        context = self._timed_context(1, 1, 0)
        batch = min(given["global_batch"], max(_AMPLE_TOKENS // context, 1))
        if self._model.experts:  # With expert parallelism, each gets the tokens of many ranks.
            batch = given["global_batch"]
        elif "batch" in given:
            batch = given["batch"]
        savers = {key: given[key] for key in ("recompute", "offload") if key in given}
        each_s = self._layer_s(batch=min(batch, MAX_MICRO_BATCH), context=context, **savers)
        layers = self._model.layers + self._head_layers
        return float(_KERNELS_MARGIN * layers * each_s * given["global_batch"] / batch)

    def _layer(self, layout: Layout) -> _LayerBytes:
        return self._layer_bytes(
            tp=layout.tp, ep=layout.ep, recompute=layout.recompute, offload=layout.offload
        )

    def _price_all_gather(self, size_bytes: float, ranks: int, stride: int) -> float:
        pricer = self._planner.pricer(self._nodes)
        task = pricer.collective("all_gather", size_bytes, RankGroup(ranks, stride))
        return float(spent_s(task[None], self._constants).sum())

    def min_bytes(self, layout: Layout) -> float:
        """Return a little less than the layout's fullest GPU needs."""
        layer = self._layer(layout)
        group_size = layout.shard_group or layout.dp * layout.cp
        share = zero_share(layer.expert_share, group_size, layout.tp, layout.ep)
        size_bytes = 0.0
        if self._fixed.get("optimizer") != "paged_adamw":
            size_bytes = sum(
                getattr(layer, part) * (share if layout.zero >= stage else 1)
                for part, stage in SHARDED_FROM.items()
                if part not in layout.offload
            )
        if "activations" not in layout.offload:  # the first stage holds `pp` micro-batches
            sequences = min(self._fixed["global_batch"] // layout.dp, layout.batch * layout.pp)
            sequences *= self._unsplit.example_sequences
            size_bytes += layer.token_activations * (sequences * self._fixed["context"] / layout.cp)
        return _MEMORY_MARGIN * size_bytes * self._model.layers / layout.pp

    def step_s(self, layout: Layout) -> float:
        """Return a rough time for a step, with any optimizer step on the CPU."""
        if "optimizer" not in layout.offload:
            return self.passes_s(layout)
        layer = self._layer(layout)
        ranks = (layout.shard_group or layout.dp * layout.cp) * layout.pp
        traffic_bytes = 2 * (layer.optimizer + layer.weights) + 3 * layer.gradients
        rank_bytes = traffic_bytes * self._model.layers / ranks
        return self.passes_s(layout) + rank_bytes / cpu_update_bytes_per_s(self._nodes)

    def _price_passes(self, layout: Layout) -> float:
        """Return a rough time for a step without the CPU's update, part of which may be hidden."""
        tp, cp, pp, dp, ep, batch, chunks, zero, shard_group, recompute, offload = layout
        layer = self._layer(layout)
        # Offload changes a layer's kernels only if a share of its activations is recomputed.
        has_share = self._fixed.keys() & {"swapped_share", "gpu_update_share"}
        priced = offload if has_share else "none"
        context = self._timed_context(batch, dp, zero)
        each_s = self._layer_s(
            tp=tp, cp=cp, ep=ep, batch=batch, recompute=recompute, offload=priced, context=context
        )
        layers = self._model.layers + self._head_layers
        stage_layers = math.ceil(layers / pp) if pp > 1 else layers

        reference = self._unsplit.reference_model  # its forward pass needs weights too
        has_reference = reference != "none"

        # A layer's all-gather. Its reduce-scatter takes as long.
        ranks = shard_group or dp * cp
        spread = max(ep // tp, 1)
        size_bytes = layer.weights if zero == 3 else min(layer.weights, layer.gradients)
        gather_s = self._all_gather_s(size_bytes * (1 - layer.expert_share), ranks, tp)
        expert_bytes = size_bytes * layer.expert_share
        gather_s += self._all_gather_s(expert_bytes, max(ranks // spread, 1), tp * spread)
        if pp == 1 and zero >= 2:  # each micro-batch has two such collectives, or in ZeRO 3 three
            collectives_s = (zero + (zero == 3 and has_reference)) * gather_s
            each_s = max(each_s, collectives_s) + _CONTENTION * collectives_s
            once_s = 0.0
        else:  # two in a step. They show beyond a layer's compute, and in the one layer at each end
            once_s = max(2 * gather_s - each_s, 0) + 2 * gather_s / stage_layers
        if shard_group:  # the all-reduce between the groups
            once_s += 2 * self._all_gather_s(size_bytes / ranks, dp * cp // ranks, tp * ranks)

        # Offloaded tensors cross the host link beside compute.
        state_bytes = (2 + has_reference) * layer.weights * ("weights" in offload)
        state_bytes = state_bytes or layer.weights * (reference == "offloaded")
        state_bytes += layer.gradients * ("gradients" in offload)
        tokens = batch * self._unsplit.example_sequences * context / cp
        activation_bytes = 2 * layer.token_activations * tokens
        copied_bytes = max(state_bytes, activation_bytes * ("activations" in offload))
        each_s = max(each_s, copied_bytes / port_bytes_per_s(self._nodes.device, "host"))

        micro_batch_s = stage_layers * each_s + 2 * chunks * _SEND_S * (pp > 1)
        micro_batches = self._fixed["global_batch"] // dp // batch
        bubble = (pp - 1) / chunks  # in micro-batches (Narayanan et al., 2021)
        return float((micro_batches + bubble) * micro_batch_s + stage_layers * once_s)
