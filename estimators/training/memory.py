"""The tensors alive on one GPU at the peak of a training step, and those that are offloaded.

The peak is the fullest of a few moments: as the model loads, as the forward pass ends, in the
reference's pass, in the loss, in the backward pass of the last layer, the first layer and the
embedding, and in the optimizer step. All sizes are in bytes.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...models.llm.architecture import Architecture
from ...models.training.job import OFFLOAD_PARTS, Training
from ...models.training.rank_parameters import LayerState, RankParameters
from ...models.training.stages import chunk_layers, count_layers, distinct_stages
from .activations import StageActivations, stage_activations
from .tensors.buffers import GATHERED_LAYERS, Buffers, pass_buffers, update_buffer_bytes
from .tensors.loss import PLAIN_LOGIT_BYTES, LossMemory, loss_memory
from .tensors.widths import widths_of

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
    `possible_load_bytes` are those of a load that only some releases make, or 0.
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

        buffers = pass_buffers(rank, self._layers, self._is_first, self._is_last)
        moments = list(self._moments(activations, buffers))
        peak = max(moments, key=sum)
        self.largest = dict(zip(_Moment._fields, map(max, *moments), strict=True))
        self.at_peak = self.states._asdict() | peak._asdict()
        self.at_peak["weights"] += self.reference_bytes
        if job.zero < 2 and job.dp > 1 and job.has_backward and not job.traits.gradient_buffer:
            # DDP's buckets are a second copy of the gradients.
            self.at_peak["buffers"] += self._total(lambda unit: unit.trained) * rank.trained_bytes
        loaded_bytes = self.at_peak["weights"]
        whole_bytes = self._total(lambda unit: unit.base_bytes) + self.reference_bytes
        # Transformers 5 puts a whole quantised model on each GPU before FSDP or DeepSpeed shards
        # it. Release 4 and some front ends move each weight back to the host.
        may_load = job.loads_whole is None and job.traits.hugging_face_models and not job.patched
        may_load = may_load and bool(rank.precision.quantised) and whole_bytes > loaded_bytes
        self.possible_load_bytes = may_load * (whole_bytes + buffers.loading)
        if job.loads_whole:
            loaded_bytes = max(loaded_bytes, whole_bytes)
        if loaded_bytes + buffers.loading > sum(self.at_peak.values()):
            loading = {"weights": loaded_bytes, "buffers": buffers.loading}
            self.at_peak = dict.fromkeys(self.at_peak, 0.0) | loading
        # A compiler may fuse a plain loss, and then keeps only 16-bit logits and their gradient.
        is_compiled = job.compile and job.loss == "plain"
        self.doubtful_bytes = is_compiled * self.at_peak["logits"] * (1 - 4 / PLAIN_LOGIT_BYTES)
        # Checkpoints were reentrant by default until Transformers 5.
        self.doubtful_bytes += min(activations.pinned, self.at_peak["activations"])

    def _moments(self, activations: StageActivations, buffers: Buffers) -> Iterator[_Moment]:
        """Yield each moment of a step that could be its peak."""
        rank = self._rank
        job = rank.job
        widths = widths_of(rank)
        loss = loss_memory(rank, widths) if self._is_last or job.is_contrastive else LossMemory()
        accumulates = job.micro_batches > 1
        gradients = self.states.gradients
        streams = "gradients" in job.offloaded or (job.optimizer_in_backward and not accumulates)
        if streams:
            gradients = buffers.unit_gradient
        has_sums = accumulates or job.traits.gradient_buffer
        earlier = gradients * has_sums
        saved, copies = activations.in_loss, activations.weight_copies

        yield _Moment(earlier, buffers=buffers.in_gather)
        # Autocast keeps its copies of the trained weights until the forward pass ends.
        cached = widths.weight_cast * self._total(lambda unit: unit.trained)
        in_forward = [(activations.forward, 0.0), (0.0, loss.forward)]
        if cached and job.recompute == "full":
            cached -= widths.weight_cast * self._ends.trained
            yield _Moment(earlier, saved + activations.forward, 0, cached)
            yield _Moment(earlier, saved, loss.forward, cached + loss.weight_cast)
        if job.objective == "dpo" and job.reference_model != "none":
            # The reference runs while all that the policy saved waits for the backward pass.
            own = buffers.in_reference + copies + cached * (job.reference_model != "base")
            for working, logits in in_forward:
                cast = loss.weight_cast * bool(logits)
                yield _Moment(earlier, saved + working, loss.kept + logits, own + cast)
        for logits, size_bytes in loss.backward:
            yield _Moment(earlier, saved, logits, buffers.in_loss + copies + size_bytes)

        # The gradients appear in turn: the output layer's, the layers', and the embedding's.
        each_bytes = gradients / max(self._total(lambda unit: unit.gradients), 1)
        head = rank.ends(False, self._is_last).gradients
        layers = sum(count * layer.gradients for layer, count in self._layers)
        # A tied matrix's first gradient waits for its second, and only then joins the sum.
        is_tied = rank.model.embedding.tied and job.pp == 1 and job.is_full
        table = rank.ends(self._is_first, False).gradients * widths.residual * job.has_backward
        waiting = table * (is_tied and has_sums and job.zero < 2)
        for working, size_bytes, done_share in activations.backward:
            made = gradients if streams or has_sums else each_bytes * (head + done_share * layers)
            yield _Moment(made, working, 0, buffers.in_backward + size_bytes + waiting)
        # Autograd adds the two in place, unless the first is a GEMM's transposed output.
        is_transposed = job.loss in ("plain", "fused") and not widths.weight_cast
        tables = (has_sums or job.zero >= 2) + is_tied * (1 + is_transposed)
        yield _Moment(gradients, activations.in_embedding, 0, buffers.in_loss + tables * table)

        master, moments = self.states.master_weights, self.states.optimizer
        update_bytes = update_buffer_bytes(rank, moments, master, buffers.in_update)
        yield _Moment(gradients, buffers=update_bytes)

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
                two_bytes = GATHERED_LAYERS * largest * rank.gradient_bytes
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


def stage_memories(model: Architecture, job: Training) -> list[StageMemory]:
    """Return the memory of the first pipeline stage, and of each other that could need more."""
    return [StageMemory(model, job, stage) for stage in distinct_stages(model, job)]
