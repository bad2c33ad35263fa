"""The tensors alive on one GPU at the peak of a training step, and those that are offloaded.

The peak comes at one of four moments: in the loss, at the start or at the end of the backward
pass, or in the optimizer step. All sizes are in bytes.
"""

from collections.abc import Callable
from typing import NamedTuple

from ...models.base.dtypes import DTYPES, value_bytes
from ...models.llm.architecture import Architecture
from ...models.training.job import OPTIMIZER_MOMENTS, Training
from ...models.training.rank_parameters import LayerState, RankParameters, adapter_widths
from ...models.training.stages import chunk_layers, count_layers, warmup_passes
from .activations import StageActivations

# The plain loss holds the log-softmax, its gradient and the logits' gradient, each at 32 bits.
_PLAIN_LOGIT_BYTES = 12
_LOGIT_BYTES = {"plain": _PLAIN_LOGIT_BYTES, "fused": 8, "chunked": 2.25, "fused_linear": 0.25}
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
    gradients: float
    master_weights: float
    optimizer: float


class _Moment(NamedTuple):
    """The bytes that come and go during a step, at one moment of it."""

    gradients: float
    activations: float = 0
    logits: float = 0
    buffers: float = 0


class StageMemory:
    """The memory of one GPU in a pipeline stage, at any micro-batch size and sequence length.

    Searches try many of those, so all that does not depend on them is worked out once.
    `state_share` is this GPU's part of what ZeRO shards, as a multiple of an even part.
    """

    def __init__(
        self, model: Architecture, job: Training, stage: int, state_share: float = 1
    ) -> None:
        self._job = job
        self._stage = stage
        self._hidden = hidden = model.embedding.hidden
        rank = RankParameters(model, job, state_share)
        self.precision = rank.precision
        is_last = stage == job.pp - 1
        layer_counts = count_layers(model, chunk_layers(model, job)[stage :: job.pp])
        ends = rank.ends(stage == 0, is_last)
        layers = [(rank.layer(layer), count) for layer, count in layer_counts.items()]
        self._units = [(ends, 1), *layers]
        self._size_states(rank)
        self._size_buffers(model, rank, ends, max((state for state, _ in layers), default=ends))

        # Under autocast the residual stream stays in fp32. ZeRO 3 casts the weights themselves.
        is_fp32 = DTYPES[self.precision.base].bits == 32 and job.zero < 3
        residual_bytes = 4 if is_fp32 else job.compute_bytes
        self._activations = StageActivations(layer_counts, job, residual_bytes, hidden)
        self.recomputed_layers = self._activations.recomputed_layers

        # These three are for each token.
        self._held_input_bytes = 0
        if job.traits.holds_layer_inputs and job.zero == 3 and not job.is_full:
            self._held_input_bytes = 2 * layer_counts.total() * hidden * residual_bytes
        vocabulary = model.embedding.matrices(job.parallel)[0].outputs
        logit_bytes = _LOGIT_BYTES.get(job.loss, 0)
        logit_bytes += 2 * (job.traits.keeps_logits and job.loss == "plain")
        self._logit_bytes = is_last * model.has_logits * vocabulary * logit_bytes
        self._final_norm_bytes: float = 3 * hidden * residual_bytes
        if job.has_chunked_loss:
            self._final_norm_bytes /= job.sequence_shards  # only a chunk is gathered at a time

    def _size_states(self, rank: RankParameters) -> None:
        """Size the model states on the GPU and off it, and the optimizer step's temporaries."""
        job = self._job

        def shard(part: str, size: Callable[[LayerState], float]) -> float:
            return sum(n * size(state) * rank.share(state, part) for state, n in self._units)

        weights = shard("weights", rank.weights_bytes)
        gradients = shard("gradients", lambda state: state.gradients) * rank.gradient_bytes
        master = shard("optimizer", lambda state: state.trained) * rank.master_bytes
        moments = shard("optimizer", lambda state: state.moments) * rank.moment_bytes
        self._offloaded = offloaded = dict.fromkeys(("weights", "gradients", "optimizer"), 0.0)
        if "weights" in job.offloaded:  # adapters stay
            offloaded["weights"] = shard("weights", lambda state: state.base_bytes)
        if "gradients" in job.offloaded:
            offloaded["gradients"] = gradients
            gradients = 0
        if "optimizer" in job.offloaded:
            offloaded["optimizer"] = master + moments
            if job.optimizer_in_backward and job.micro_batches == 1:
                # The host holds one layer's gradients to update it, while the next one's arrive.
                largest = max(s.gradients * rank.share(s, "gradients") for s, _ in self._units)
                two_bytes = _GATHERED_LAYERS * largest * rank.gradient_bytes
                offloaded["gradients"] = min(offloaded["gradients"], two_bytes)
            elif job.updates_on_cpu and not (offloaded["gradients"] and rank.gradient_bytes >= 4):
                # The CPU updates master weights from a copy of the gradients that is as wide.
                offloaded["optimizer"] += master * (1 - job.gpu_update_share)
            master = moments = 0
        self.states = ModelStates(weights - offloaded["weights"], gradients, master, moments)

        self._update_bytes = 0.0
        is_fused = job.traits.fused_optimizer or job.optimizer == "adamw8bit"
        if OPTIMIZER_MOMENTS[job.optimizer] == 2 and not is_fused:
            self._update_bytes = moments / 2  # PyTorch's foreach Adam copies one whole moment
        upcasts = job.traits.upcasts_gradients and rank.dtypes.moment == "fp32" and not job.patched
        if upcasts and job.zero < 3 and rank.gradient_bytes < rank.master_bytes:
            self._update_bytes += master

    def _size_buffers(
        self, model: Architecture, rank: RankParameters, ends: LayerState, layer: LayerState
    ) -> None:
        """Size the copies of weights and gradients that live only while the passes run.

        `layer` is the stage's largest layer.
        """
        job = self._job
        streams_weights = "weights" in job.offloaded
        trained = sum(count * state.trained for state, count in self._units)
        # Copies are in the compute type, if that is narrower than the stored one.
        cast = min(1, job.compute_bytes / value_bytes(self.precision.base))
        matrices = [(block, matrix) for block, _ in model.blocks for matrix in job.matrices(block)]
        largest = max((matrix.inputs * matrix.outputs for _, matrix in matrices), default=0)
        # A bucket is a layer, or the share of a huge layer that the framework moves at once.
        bucket_share = min(max(largest, job.traits.bucket_values) / max(layer.parameters, 1), 1)
        bucket_bytes = bucket_share * layer.base_bytes
        # When they are offloaded, the embedding and the head each take their turn, as a layer does.
        one_end = rank.ends(self._stage == 0, 0 < self._stage == job.pp - 1)

        self._weight_copy_bytes = self._head_copy_bytes = 0.0
        if job.zero == 3 and job.pp > 1:  # the stage is gathered once a step, and stays whole
            whole_bytes = sum(count * state.base_bytes for state, count in self._units)
            self._weight_copy_bytes = cast * whole_bytes + trained * rank.trained_bytes
        elif streams_weights and job.has_backward:
            self._weight_copy_bytes = cast * _GATHERED_LAYERS * bucket_bytes
            self._head_copy_bytes = cast * (one_end.base_bytes - bucket_bytes)
        elif job.zero == 3 or streams_weights:
            # With no backward pass, a layer is updated here, and leaves while the next one runs.
            buckets = _GATHERED_LAYERS + streams_weights
            self._weight_copy_bytes = cast * (ends.base_bytes + buckets * bucket_bytes)
        elif job.is_full and cast < 1:  # autocast caches a 16-bit copy of each weight
            self._weight_copy_bytes = trained * job.compute_bytes
        # One matrix at a time is dequantised, or with no backward pass gets its noise.
        if self.precision.quantised or (job.is_full and not job.has_backward):
            self._weight_copy_bytes += largest * job.compute_bytes

        # A unit's whole gradient exists before it is reduce-scattered or offloaded.
        gradient_bytes = job.is_full * job.has_backward * job.compute_bytes
        self._unit_gradient_bytes = bucket_share * layer.parameters * gradient_bytes
        self._head_gradient_bytes = 0.0
        if "gradients" in job.offloaded:
            self._head_gradient_bytes = one_end.parameters * gradient_bytes
        else:
            ends_bytes = ends.parameters * gradient_bytes
            self._unit_gradient_bytes = max(self._unit_gradient_bytes, ends_bytes)
        if job.has_chunked_loss and self._stage == job.pp - 1:
            # A chunk's gradient of the output layer is added to the sum inside the loss.
            output = model.embedding.matrices(job.parallel)[0]
            both_bytes = 2 * output.inputs * output.outputs * gradient_bytes
            self._head_gradient_bytes = max(self._head_gradient_bytes, both_bytes)

        has_ddp_buckets = job.zero < 2 and job.dp > 1 and not job.traits.gradient_buffer
        self._ddp_bucket_bytes = has_ddp_buckets * job.has_backward * trained * rank.trained_bytes

        self._dora_bytes = 0.0
        if job.train == "dora" and not job.has_fused_ops:
            # PEFT forms an adapter's dense matrix by running an identity matrix through it.
            sizes = (
                matrix.inputs * (matrix.inputs + _DORA_COPIES * width)
                for block, matrix in matrices
                for width in adapter_widths(block, matrix, job)
            )
            self._dora_bytes = max(sizes, default=0) * rank.trained_bytes

    def _in_flight(self, batch: int) -> float:
        """Return the most micro-batches whose activations the stage holds at once."""
        job = self._job
        micro_batches = job.micro_batches_of(batch)
        warmup = warmup_passes(job.schedule, self._stage, job.pp, job.virtual_stages, micro_batches)
        return min((warmup + 1) / job.virtual_stages, micro_batches)

    def _contrastive_bytes(self, batch: int) -> float:
        """Return what it takes to score a rank's sequences against all those of the step."""
        job = self._job
        rows = batch * job.micro_batches_of(batch)
        if job.loss == "contrastive":
            return rows * job.dp * (rows * _PLAIN_LOGIT_BYTES + 8 * self._hidden)
        if job.loss == "contrastive_tiled":
            copies = _FEATURE_COPIES + _RING_COPIES * (job.dp > 1)
            return (
                4 * copies * rows * self._hidden + min(rows, _LOSS_TILE) ** 2 * _PLAIN_LOGIT_BYTES
            )
        return 0

    def offloaded(self, batch: int, context: int) -> BytesByPart:
        """Return what lies outside the GPU, with `batch` sequences of `context` tokens."""
        tokens = batch * context / self._job.cp * self._in_flight(batch)
        return self._offloaded | {"activations": tokens * self._activations.offloaded.at(context)}

    def at_peak(self, batch: int, context: int) -> BytesByPart:
        """Return the GPU's tensors at the peak, with `batch` sequences of `context` tokens."""
        job = self._job
        activations = self._activations
        tokens = batch * context / job.cp
        kept = tokens * activations.kept.at(context)
        all_kept = kept * self._in_flight(batch)
        working = tokens * activations.working.at(context)

        accumulates = job.micro_batches_of(batch) > 1
        offloads_gradients = "gradients" in job.offloaded
        gradients = self.states.gradients
        if offloads_gradients or (job.optimizer_in_backward and not accumulates):
            gradients = self._unit_gradient_bytes
        earlier_gradients = gradients if accumulates or job.traits.gradient_buffer else 0
        backward_buffers = self._weight_copy_bytes + self._dora_bytes
        if job.zero >= 2 or offloads_gradients:  # one gradient is computed while another leaves
            backward_buffers += self._unit_gradient_bytes

        in_loss = _Moment(
            earlier_gradients,
            all_kept + tokens * self._final_norm_bytes,
            tokens * self._logit_bytes + self._contrastive_bytes(batch),
            self._weight_copy_bytes + self._head_copy_bytes + self._head_gradient_bytes,
        )
        backward_start = _Moment(
            earlier_gradients,
            all_kept + working - tokens * activations.counted_twice.at(context),
            buffers=backward_buffers,
        )
        backward_end = _Moment(
            gradients,
            all_kept - kept + working + tokens * self._held_input_bytes,
            buffers=backward_buffers,
        )
        update = _Moment(gradients, buffers=0 if job.optimizer_in_backward else self._update_bytes)
        peak = max(in_loss, backward_start, backward_end, update, key=sum)
        parts = {
            "weights": self.states.weights,
            "master_weights": self.states.master_weights,
            "optimizer": self.states.optimizer,
            **peak._asdict(),
        }
        parts["buffers"] += self._ddp_bucket_bytes
        return parts

    def doubtful_bytes(self, parts: BytesByPart) -> float:
        """Return the bytes of `parts` that may not exist.

        A compiler may fuse a plain loss, and then keeps just the 16-bit logits and their gradient.
        """
        is_compiled = self._job.compile and self._job.loss == "plain"
        return is_compiled * parts["logits"] * (1 - 4 / _PLAIN_LOGIT_BYTES)
