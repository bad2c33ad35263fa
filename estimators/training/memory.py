"""The tensors alive on one GPU at the peak of a training step, and those that lie in tiers.

The peak comes at one of four moments: in the loss, in the first or the last layer of the backward
pass, or in the optimizer's update.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from ...models.base.dtypes import DTYPES, value_bytes
from ...models.llm.architecture import Architecture, Layer
from ...models.training.job import OPTIMIZERS, Training, frameworks
from ...models.training.rank_parameters import Holding, RankParameters, adapted_outputs
from ...models.training.stages import chunk_layers
from .activations import RESIDENT_LAYERS, Bytes, layer_memory

# Bytes for each logit while the loss and its gradient are computed. The plain loss has the
# log-softmax, its gradient and the logits' gradient, at 32 bits; the others drop some of them.
_LOGIT_BYTES = {"plain": 12.0, "fused": 8.0, "chunked": 2.25, "fused_linear": 0.25}
_LOSS_TILE = 4096  # columns of a tiled contrastive loss
_GATHERED_LAYERS = 2  # the one that runs, and the one being prefetched
# Of a rank's features in a tiled loss: both sides and their gradients. A ring adds a block in use
# and one arriving, the same two of its gradient, and each side's gradient from one block.
_FEATURE_COPIES, _RING_COPIES = 4, 6
_MERGING_COPIES = 4  # for DoRA's norm: the adapter's product, scaled, the cast weight, and the sum

BytesByPart = dict[str, float]


class States(NamedTuple):
    """What the model itself takes on one GPU, in bytes."""

    weights: float
    gradients: float
    master_weights: float
    optimizer: float


def _merging_values(model: Architecture, job: Training) -> float:
    """Unfused DoRA forms each adapter's product by running an identity matrix through it."""
    if job.train != "dora" or job.has_fused_ops:
        return 0
    sizes = (
        matrix.inputs * (matrix.inputs + _MERGING_COPIES * width)
        for block, _ in model.blocks
        for matrix in job.matrices(block)
        for width in adapted_outputs(block, matrix, job)
    )
    return max(sizes, default=0)


class StageMemory:
    """All that does not depend on the batch and the context is worked out once.

    `state_share` is this GPU's part of what ZeRO shards, over an even one.
    """

    def __init__(
        self, model: Architecture, job: Training, stage: int, state_share: float = 1
    ) -> None:
        self._job, self._stage, self._hidden = job, stage, model.embedding.hidden
        self._framework = framework = frameworks()[job.framework]
        self._holdings = holdings = RankParameters(model, job)
        self.precision, compute_bytes = holdings.precision, holdings.widths.compute
        is_first, is_last = stage == 0, stage == job.pp - 1
        counts = Counter(
            layer
            for chunk in chunk_layers(model, job)[stage :: job.pp]
            for layer in model.stack[chunk.start : chunk.stop]
        )
        is_wide = DTYPES[self.precision.base].bits == 32 and job.zero < 3
        residual_bytes = 4 if is_wide else compute_bytes
        ends = holdings.ends(is_first, is_last)
        layers = [(holdings.layer(layer), n) for layer, n in counts.items()]
        self._set_states([(ends, 1), *layers], state_share)
        self._set_buffers(ends, max((own for own, _ in layers), default=ends), model)
        self._set_activations(counts, residual_bytes)

        self._held_bytes = 0.0
        if framework.holds_inputs and job.zero == 3 and job.train != "full":
            self._held_bytes = 2 * counts.total() * self._hidden * residual_bytes
        output, logit_bytes = (
            model.embedding.matrices(job.parallel)[0],
            _LOGIT_BYTES.get(job.loss, 0),
        )
        logit_bytes += 2 * (framework.keeps_logits and job.loss == "plain")
        self._logit_bytes = is_last * model.has_logits * output.outputs * logit_bytes
        # A loss taken in pieces sums the output layer's gradient while the logits are still alive.
        in_pieces = is_last and job.train == "full" and job.has_chunked_loss
        self._piece_bytes = (
            in_pieces * job.has_backward * 2 * output.inputs * output.outputs * compute_bytes
        )
        self._final_bytes = 3 * self._hidden * residual_bytes
        if job.sequence_parallel and job.has_chunked_loss:  # only a piece is gathered at a time
            self._final_bytes /= job.tp

    def _set_activations(self, counts: Counter[Layer], residual_bytes: float) -> None:
        job, layers = self._job, max(counts.total(), 1)
        memories = [(layer_memory(layer, job, residual_bytes), n) for layer, n in counts.items()]
        kept = Bytes(*(sum(n * memory.kept[i] for memory, n in memories) for i in range(2)))
        swapped = Bytes(*(sum(n * memory.swapped[i] for memory, n in memories) for i in range(2)))
        self._working = max((memory.working for memory, _ in memories), default=Bytes())
        alive = math.ceil(layers / job.local_losses) + (job.local_losses > 1)  # and its own head
        share = min(alive / layers, 1) * job.has_backward
        self.recomputed_layers = 1  # in one segment, of which only the input is kept
        if job.recompute == "sqrt":  # the segments' inputs, and all that one segment saves
            inputs = self._hidden * residual_bytes / (job.tp if job.sequence_parallel else 1)
            segments = max(round(math.sqrt(alive * kept.fixed / layers / inputs)), 1)
            segments = min(segments, alive)
            self.recomputed_layers = math.ceil(alive / segments)
            self._working = self._working.plus(kept, self.recomputed_layers / layers)
            swapped = kept = Bytes(segments * inputs)
            share = job.has_backward
        self._swapped = self._running = Bytes()
        if "activations" in job.offloaded:
            resident = min(share, RESIDENT_LAYERS / layers)
            self._swapped, share = Bytes().plus(swapped, share - resident), resident
            if job.recompute == "full":  # one of those inputs is among the running layer's tensors
                self._running = Bytes().plus(kept, min(share, 1 / layers))
        self._kept = Bytes().plus(kept, share)

    def _set_states(self, held: list[tuple[Holding, int]], state_share: float) -> None:
        job, holdings, widths = self._job, self._holdings, self._holdings.widths

        def total(size: Callable[[Holding], float], from_zero: int = 4) -> float:
            share = state_share if job.zero >= from_zero else 1
            return share * sum(n * size(own) * holdings.share(own, from_zero) for own, n in held)

        frozen_bytes = total(lambda own: own.size_bytes, 3)
        self._trained = total(lambda own: own.trained)
        self._unsharded_bytes = total(lambda own: own.size_bytes)
        whole = States(
            weights=total(holdings.weights_bytes, 3),
            gradients=total(lambda own: own.gradients, 2) * widths.gradient,
            master_weights=total(lambda own: own.trained, 1) * widths.master,
            optimizer=total(lambda own: own.moments, 1) * widths.moment,
        )
        away = States(
            frozen_bytes * ("weights" in job.offloaded),
            whole.gradients * ("gradients" in job.offloaded),
            *(size * ("optimizer" in job.offloaded) for size in whole[2:]),
        )
        self.states = States(*(own - gone for own, gone in zip(whole, away, strict=True)))
        self._away = {
            "weights": away.weights,
            "gradients": away.gradients,
            "optimizer": away.master_weights + away.optimizer,
        }
        if job.optimizer_in_backward and job.passes == 1:  # one is updated as the next arrives
            each = max(own.gradients * holdings.share(own, 2) for own, _ in held) * widths.gradient
            each *= state_share if job.zero >= 2 else 1
            self._away["gradients"] = min(away.gradients, _GATHERED_LAYERS * each)
        elif job.optimizer != "paged_adamw" and not (away.gradients and widths.gradient >= 4):
            # The CPU updates master weights from a copy of the gradients that is as wide.
            self._away["optimizer"] += away.master_weights * (1 - job.gpu_update_share)
        # PyTorch's default update works on all tensors at once, and makes one more copy.
        moments, fixed_dtype = OPTIMIZERS[job.optimizer]
        is_unfused = moments > 1 and not (self._framework.fused_optimizer or fixed_dtype)
        self._update_bytes = is_unfused * self.states.optimizer / max(moments, 1)
        is_widened = self._framework.widens_gradients and holdings.dtypes.moment == "fp32"
        if is_widened and not job.patched and job.zero < 3 and widths.gradient < widths.master:
            self._update_bytes += self.states.master_weights

    def _set_buffers(self, ends: Holding, layer: Holding, model: Architecture) -> None:
        """Copies of weights and gradients that live only while the passes run."""
        job, widths, is_full = self._job, self._holdings.widths, self._job.train == "full"
        narrowing = min(1, widths.compute / value_bytes(self.precision.base))
        matrices = [m for block, _ in model.blocks for m in job.matrices(block)]
        widest = max((m.inputs * m.outputs for m in matrices), default=0)
        at_once = min(max(widest, self._framework.bucket_values) / max(layer.parameters, 1), 1)
        self._copy_bytes = self._bucket_bytes = self._end_bytes = self._end_gradient_bytes = 0.0
        # Offloaded, the token table and the output layer each take their turn, as a layer does.
        end = self._holdings.ends(self._stage == 0, self._stage > 0 and self._stage == job.pp - 1)
        largest = max(ends.parameters, at_once * layer.parameters)
        if "gradients" in job.offloaded:
            largest = at_once * layer.parameters
            self._end_gradient_bytes = is_full * job.has_backward * end.parameters * widths.compute
        if job.zero == 3 and job.pp > 1:  # gathered once a step, not for each micro-batch
            self._copy_bytes = narrowing * self._unsharded_bytes + self._trained * widths.trained
        elif "weights" in job.offloaded and job.has_backward:
            self._copy_bytes = narrowing * _GATHERED_LAYERS * at_once * layer.size_bytes
            self._end_bytes = narrowing * (end.size_bytes - at_once * layer.size_bytes)
        elif job.zero == 3 or "weights" in job.offloaded:
            # With no backward pass, a layer is updated here, and leaves while the next one runs.
            layers = _GATHERED_LAYERS + ("weights" in job.offloaded and not job.has_backward)
            self._copy_bytes = narrowing * (ends.size_bytes + layers * at_once * layer.size_bytes)
        elif is_full and narrowing < 1:  # autocast keeps a 16-bit copy of each weight
            self._copy_bytes = self._trained * widths.compute
        # One matrix at a time is expanded, or with no backward pass gets its noise.
        if self.precision.quantised or (is_full and not job.has_backward):
            self._copy_bytes += widest * widths.compute
        self._merging_bytes = _merging_values(model, job) * widths.trained
        self._layer_gradient_bytes = is_full * job.has_backward * largest * widths.compute
        is_copied = job.zero < 2 and job.dp > 1 and not self._framework.gradient_buffer
        if is_copied and job.has_backward:
            self._bucket_bytes = self._trained * widths.trained  # DDP copies them to reduce them

    def doubtful_bytes(self, parts: BytesByPart) -> float:
        """A compiler may fuse a plain loss, and then keeps just the logits and their gradient."""
        is_compiled = self._job.compile and self._job.loss == "plain"
        return is_compiled * parts["logits"] * (1 - 4 / _LOGIT_BYTES["plain"])

    def _passes(self, batch: int) -> int:
        job = self._job
        return max(1, job.global_batch // (batch * job.dp)) if job.global_batch else job.pp

    def _in_flight(self, batch: int) -> float:
        """Under 1F1B a stage holds a micro-batch for each stage from it on; interleaving adds."""
        job, passes = self._job, self._passes(batch)
        if job.schedule == "gpipe" and job.pp > 1:
            return passes
        if (chunks := job.virtual_stages) == 1:
            return min(job.pp - self._stage, passes)
        return min((2 * (job.pp - self._stage) - 1 + (chunks - 1) * job.pp) / chunks, passes)

    def _similarity_bytes(self, batch: int) -> float:
        """A contrastive loss scores each of a rank's sequences against all of the step's."""
        job = self._job
        if not job.is_contrastive:
            return 0
        own = batch * self._passes(batch)
        if job.loss == "contrastive":
            return own * job.dp * (own * _LOGIT_BYTES["plain"] + 8 * self._hidden)
        copies = _FEATURE_COPIES + _RING_COPIES * (job.dp > 1)
        return 4 * copies * own * self._hidden + min(own, _LOSS_TILE) ** 2 * _LOGIT_BYTES["plain"]

    def offloaded(self, batch: int, context: int) -> BytesByPart:
        """The bytes of each part that lie outside the GPU."""
        tokens = batch * context / self._job.cp * self._in_flight(batch)
        return self._away | {"activations": tokens * self._swapped.at(context)}

    def at_peak(self, batch: int, context: int) -> BytesByPart:
        job, states = self._job, self.states
        passes, in_flight = self._passes(batch), self._in_flight(batch)
        tokens = batch * context / job.cp
        kept, working = tokens * self._kept.at(context), tokens * self._working.at(context)
        is_passing = (job.optimizer_in_backward and passes == 1) or "gradients" in job.offloaded
        gradients = self._layer_gradient_bytes if is_passing else states.gradients
        earlier = gradients * (passes > 1 or self._framework.gradient_buffer)
        # One layer's gradient is computed while that of the one after it is reduced, or leaves.
        is_leaving = job.zero >= 2 or "gradients" in job.offloaded
        in_layer = self._layer_gradient_bytes * is_leaving + self._merging_bytes
        others = kept * in_flight - tokens * self._running.at(context)
        copies, update = self._copy_bytes, self._update_bytes * (not job.optimizer_in_backward)
        moments = (
            (
                earlier,
                kept * in_flight + tokens * self._final_bytes,
                tokens * self._logit_bytes + self._similarity_bytes(batch),
                copies + self._end_bytes + max(self._piece_bytes, self._end_gradient_bytes),
            ),
            (earlier, others + working, 0.0, copies + in_layer),
            (
                gradients,
                kept * (in_flight - 1) + working + tokens * self._held_bytes,
                0.0,
                copies + in_layer,
            ),
            (gradients, 0.0, 0.0, update),
        )
        gradients, activations, logits, buffers = max(moments, key=sum)
        return {
            "weights": states.weights,
            "master_weights": states.master_weights,
            "optimizer": states.optimizer,
            "gradients": gradients,
            "activations": activations,
            "logits": logits,
            "buffers": buffers + self._bucket_bytes,
        }
