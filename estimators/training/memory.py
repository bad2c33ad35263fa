"""The tensors alive on one GPU at the peak of a training step, and those that are offloaded.

The peak comes at one of four moments: in the loss, at the start or at the end of the backward
pass, or in the optimizer step. All sizes are in bytes.
"""

from collections.abc import Callable
from typing import NamedTuple

from ...models.base.dtypes import value_bytes
from ...models.llm.architecture import Architecture
from ...models.training.job import OFFLOAD_PARTS, OPTIMIZER_MOMENTS, Training
from ...models.training.rank_parameters import LayerState, RankParameters, adapter_widths
from ...models.training.stages import chunk_layers, count_layers, distinct_stages
from .activations import stage_activations

# The plain loss holds the log-softmax, its gradient and the logits' gradient, each at 32 bits.
_PLAIN_LOGIT_BYTES = 12
_LOGIT_BYTES = {"plain": _PLAIN_LOGIT_BYTES, "fused": 8, "chunked": 2.25, "fused_linear": 0.25}
_LOGIT_BYTES["tiled"] = 0.25
_GATHERED_LAYERS = 2  # the one that runs, and the one being prefetched
_LOSS_TILE = 4096  # the columns of a tiled contrastive loss
# That loss holds the features of both sides, and their gradients. A ring adds a block in use and
# one arriving, the same two of its gradient, and each side's gradient from one block.
_FEATURE_COPIES = 4
_RING_COPIES = 6
_DORA_COPIES = 4  # of a dense matrix: the adapter's BA, that scaled, the cast weight, and the sum

BytesByPart = dict[str, float]


class ModelStates(NamedTuple):
    """The bytes that ZeRO calls model states, as far as they are on the GPU."""

    weights: float
    master_weights: float
    optimizer: float
    gradients: float


class _Moment(NamedTuple):
    """The bytes that come and go during a step, at one moment of it."""

    gradients: float
    activations: float = 0
    logits: float = 0
    buffers: float = 0


class StageMemory:
    """The memory of one GPU in a pipeline stage.

    `at_peak` has its tensors at the peak of a step, of which `doubtful_bytes` may not exist.
    `states` has its model states, and `offloaded` what lies outside the GPU.
    `state_share` is this GPU's part of what ZeRO shards, as a multiple of an even part.
    """

    def __init__(
        self, model: Architecture, job: Training, stage: int, state_share: float = 1
    ) -> None:
        self._rank = rank = RankParameters(model, job, state_share)
        self._is_first = stage == 0
        self._is_last = stage == job.pp - 1
        layer_counts = count_layers(model, *chunk_layers(model, job)[stage :: job.pp])
        self._ends = rank.ends(self._is_first, self._is_last)
        self._layers = [(rank.layer(layer), count) for layer, count in layer_counts.items()]
        self._units = [(self._ends, 1), *self._layers]
        activations = stage_activations(rank, stage)
        self._size_states()
        self.offloaded["activations"] = activations.offloaded

        loss_buffers, backward_buffers, unit_gradient_bytes = self._pass_buffers()
        accumulates = job.micro_batches > 1
        gradients = self.states.gradients
        if "gradients" in job.offloaded or (job.optimizer_in_backward and not accumulates):
            gradients = unit_gradient_bytes
        earlier_gradients = gradients if accumulates or job.traits.gradient_buffer else 0
        moments = (
            _Moment(earlier_gradients, activations.in_loss, self._loss_bytes(), loss_buffers),
            _Moment(earlier_gradients, activations.backward_start, buffers=backward_buffers),
            _Moment(gradients, activations.backward_end, buffers=backward_buffers),
            _Moment(gradients, buffers=self._update_buffers()),
        )
        peak = max(moments, key=sum)
        self.largest = dict(zip(_Moment._fields, map(max, *moments), strict=True))
        self.at_peak = self.states._asdict() | peak._asdict()
        self.at_peak["weights"] += self.reference_bytes
        if job.zero < 2 and job.dp > 1 and job.has_backward and not job.traits.gradient_buffer:
            # DDP's buckets are a second copy of the gradients.
            self.at_peak["buffers"] += self._total(lambda unit: unit.trained) * rank.trained_bytes
        # A compiler may fuse a plain loss, and then keeps only 16-bit logits and their gradient.
        is_compiled = job.compile and job.loss == "plain"
        self.doubtful_bytes = is_compiled * peak.logits * (1 - 4 / _PLAIN_LOGIT_BYTES)

    def _total(self, size: Callable[[LayerState], float]) -> float:
        """Return the sum of a size over the stage's layers and its ends of the model."""
        return sum(count * size(unit) for unit, count in self._units)

    def _size_states(self) -> None:
        """Divide the model states between `states` and `offloaded`."""
        rank = self._rank
        job = rank.job

        def shard(part: str, size: Callable[[LayerState], float]) -> float:
            return self._total(lambda unit: size(unit) * rank.share(unit, part))

        weights = shard("weights", rank.weights_bytes)
        gradients = shard("gradients", lambda unit: unit.gradients) * rank.gradient_bytes
        master = shard("optimizer", lambda unit: unit.trained) * rank.master_bytes
        moments = shard("optimizer", lambda unit: unit.moments) * rank.moment_bytes
        self.offloaded = offloaded = dict.fromkeys(OFFLOAD_PARTS, 0.0)
        if "weights" in job.offloaded:  # adapters stay
            offloaded["weights"] = shard("weights", lambda unit: unit.base_bytes)
        if "gradients" in job.offloaded:
            offloaded["gradients"] = gradients
            gradients = 0
        if "optimizer" in job.offloaded:
            offloaded["optimizer"] = master + moments
            if job.optimizer_in_backward and job.micro_batches == 1:
                # The host holds one layer's gradients to update it, while the next one's arrive.
                largest = max(u.gradients * rank.share(u, "gradients") for u, _ in self._units)
                two_bytes = _GATHERED_LAYERS * largest * rank.gradient_bytes
                offloaded["gradients"] = min(offloaded["gradients"], two_bytes)
            elif job.updates_on_cpu and not (offloaded["gradients"] and rank.gradient_bytes >= 4):
                # The CPU updates master weights from a copy of the gradients that is as wide.
                offloaded["optimizer"] += master * (1 - job.gpu_update_share)
            master = moments = 0
        # A reference is sharded and offloaded as the trained weights are.
        copies = job.reference_model in ("copy", "offloaded")
        self.reference_bytes = copies * shard("weights", lambda unit: unit.base_bytes)
        self.states = ModelStates(weights - offloaded["weights"], master, moments, gradients)
        if job.reference_model == "offloaded" or "weights" in job.offloaded:
            offloaded["weights"] += self.reference_bytes
            self.reference_bytes = 0

    def _update_buffers(self) -> float:
        """Return the temporaries of the optimizer step."""
        rank = self._rank
        job = rank.job
        size_bytes = 0.0
        if OPTIMIZER_MOMENTS[job.optimizer] == 2 and not job.has_fused_optimizer:
            size_bytes = self.states.optimizer / 2  # PyTorch's foreach Adam copies a whole moment
        upcasts = job.traits.upcasts_gradients and rank.dtypes.moment == "fp32" and not job.patched
        if upcasts and job.zero < 3 and rank.gradient_bytes < rank.master_bytes:
            size_bytes += self.states.master_weights
        return 0 if job.optimizer_in_backward else size_bytes

    def _pass_buffers(self) -> tuple[float, float, float]:
        """Return the short-lived copies of weights and gradients.

        The three sizes are all those in the loss, all those in the backward pass, and the gradient
        of one unit, which exists whole before it is reduce-scattered or offloaded.
        """
        rank = self._rank
        job = rank.job
        blocks = rank.model.blocks
        layer = max((state for state, _ in self._layers), default=self._ends)
        streams_weights = "weights" in job.offloaded
        trained = self._total(lambda unit: unit.trained)
        # Copies are in the compute type, if that is narrower than the stored one.
        cast = min(1, job.compute_bytes / value_bytes(rank.precision.base))
        matrices = [(block, matrix) for block, _ in blocks for matrix in job.matrices(block)]
        largest = max((matrix.inputs * matrix.outputs for _, matrix in matrices), default=0)
        # A bucket is a layer, or the share of a huge layer that the framework moves at once.
        bucket_share = min(max(largest, job.traits.bucket_values) / max(layer.parameters, 1), 1)
        bucket_bytes = bucket_share * layer.base_bytes
        # When they are offloaded, the embedding and the head each take their turn, as a layer does.
        one_end = rank.ends(self._is_first, self._is_last and not self._is_first)

        weights = head_weights = 0.0
        if job.zero == 3 and job.pp > 1:  # the stage is gathered once a step, and stays whole
            whole_bytes = self._total(lambda unit: unit.base_bytes)
            weights = cast * whole_bytes + trained * rank.trained_bytes
        elif streams_weights and job.has_backward:
            weights = cast * _GATHERED_LAYERS * bucket_bytes
            head_weights = cast * (one_end.base_bytes - bucket_bytes)
        elif job.zero == 3 or streams_weights:
            # With no backward pass, a layer is updated here, and leaves while the next one runs.
            buckets = _GATHERED_LAYERS + streams_weights
            weights = cast * (self._ends.base_bytes + buckets * bucket_bytes)
        elif job.is_full and cast < 1:  # autocast caches a 16-bit copy of each weight
            weights = trained * job.compute_bytes
        # One matrix at a time is dequantised, or with no backward pass gets its noise.
        if rank.precision.quantised or (job.is_full and not job.has_backward):
            weights += largest * job.compute_bytes

        gradient_bytes = job.is_full * job.has_backward * job.compute_bytes
        unit_gradient = bucket_share * layer.parameters * gradient_bytes
        head_gradient = 0.0
        if "gradients" in job.offloaded:
            head_gradient = one_end.parameters * gradient_bytes
        else:
            unit_gradient = max(unit_gradient, self._ends.parameters * gradient_bytes)
        if job.has_chunked_loss and self._is_last:
            # A chunk's gradient of the output layer is added to the sum inside the loss.
            output = rank.model.embedding.matrices(job.parallel)[0]
            head_gradient = max(head_gradient, 2 * output.inputs * output.outputs * gradient_bytes)

        in_backward = weights
        if job.zero >= 2 or "gradients" in job.offloaded:  # one is computed while another leaves
            in_backward += unit_gradient
        if job.train == "dora" and not job.has_fused_ops:
            # PEFT forms an adapter's dense matrix by running an identity matrix through it.
            sizes = (
                matrix.inputs * (matrix.inputs + _DORA_COPIES * width)
                for block, matrix in matrices
                for width in adapter_widths(block, matrix, job)
            )
            in_backward += max(sizes, default=0) * rank.trained_bytes
        return weights + head_weights + head_gradient, in_backward, unit_gradient

    def _loss_bytes(self) -> float:
        """Return a micro-batch's logits, or a contrastive loss's scores for the whole step."""
        job = self._rank.job
        model = self._rank.model
        hidden = model.embedding.hidden
        rows = job.batch * job.micro_batches
        if job.loss == "contrastive":
            return rows * job.dp * (rows * _PLAIN_LOGIT_BYTES + 8 * hidden)
        if job.loss == "contrastive_tiled":
            copies = _FEATURE_COPIES + _RING_COPIES * (job.dp > 1)
            return 4 * copies * rows * hidden + min(rows, _LOSS_TILE) ** 2 * _PLAIN_LOGIT_BYTES
        logits = job.micro_batch_tokens * model.embedding.matrices(job.parallel)[0].outputs
        logits *= min((job.completion_tokens or job.context) / job.context, 1)
        each_bytes = _LOGIT_BYTES[job.loss] + 2 * (job.traits.keeps_logits and job.loss == "plain")
        return self._is_last * model.has_logits * logits * each_bytes


def stage_memories(model: Architecture, job: Training) -> list[StageMemory]:
    """Return the memory of the first pipeline stage, and of each other that could need more."""
    return [StageMemory(model, job, stage) for stage in distinct_stages(model, job)]
