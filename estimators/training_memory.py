"""The tensors alive on one GPU at the peak of a training step.

The peak comes at one of four moments: in the loss, in the first or the last layer of the backward
pass, or in the optimizer's update.
"""

from collections import Counter
from typing import NamedTuple

from ..models.architecture import Architecture, Layer
from ..models.blocks import Matrix
from ..models.dtypes import DTYPES, Precision, value_bytes
from ..models.sizes import stage_layers
from ..models.training import OPTIMIZERS, Training, frameworks
from .saved import Bytes, layer_memory

# Bytes for each logit while the loss and its gradient are computed. The plain loss has the
# log-softmax, its gradient and the logits' gradient, at 32 bits; the others drop some of them.
_LOGIT_BYTES = {"plain": 12.0, "fused": 8.0, "chunked": 2.25, "fused_linear": 0.25}
_GATHERED_LAYERS = 2  # the one that runs, and the one being prefetched

Parts = dict[str, float]


class States(NamedTuple):
    """What the model itself takes on one GPU, in bytes."""

    weights: float
    gradients: float
    master_weights: float
    optimizer: float


def training_precision(model: Architecture, job: Training) -> Precision:
    compute = job.dtype if DTYPES[job.dtype].bits >= 16 else "bf16"
    if job.train == "qlora" or (job.train == "lora" and model.precision.quantised):
        default = model.precision.quantised or "nf4"
    else:
        default = compute
    precision = model.precision.overridden(job.weight_dtype or default, None)
    if precision.quantised and job.unquantised_dtype and job.zero < 3:
        return Precision(
            job.unquantised_dtype, precision.quantised, precision.roles, bits=precision.bits
        )
    return precision


def _layer_ranges(model: Architecture, job: Training) -> list[range]:
    if job.pp == 1 or not frameworks()[job.framework].balances_output:
        return stage_layers(model.layers, job.pp)
    layer_flops = (
        sum(count * block.active_parameters for block, count in model.blocks) / model.layers
    )
    units = model.layers + model.embedding.vocabulary * model.embedding.hidden / layer_flops
    ends = [min(int(units * stage / job.pp) + 1, model.layers) for stage in range(1, job.pp)]
    return [range(a, b) for a, b in zip([0, *ends], [*ends, model.layers], strict=True)]


class _Weights(NamedTuple):
    parameters: float
    size_bytes: float
    expert_share: float


def _weights(matrices: list[Matrix], vectors: float, precision: Precision) -> _Weights:
    counts = [m.copies * (m.inputs + m.bias) * m.outputs for m in matrices]
    experts = sum(n for n, m in zip(counts, matrices, strict=True) if m.role == "experts")
    size_bytes = sum(map(precision.matrix_bytes, matrices)) + vectors * value_bytes(precision.base)
    parameters = sum(counts) + vectors
    return _Weights(parameters, size_bytes, experts / max(parameters, 1))


class StageMemory:
    """All that does not depend on the batch and the context is worked out once."""

    def __init__(self, model: Architecture, job: Training, stage: int) -> None:
        self._job, self._stage = job, stage
        self._framework = framework = frameworks()[job.framework]
        self.precision = precision = training_precision(model, job)
        shard, is_first, is_last = job.shard, stage == 0, stage == job.pp - 1
        indices = _layer_ranges(model, job)[stage]
        counts = Counter(model.stack[indices.start : indices.stop])
        self._compute_bytes = 4 if job.dtype in ("fp32", "tf32") else 2
        is_wide = DTYPES[precision.base].bits == 32 and job.zero < 3
        residual_bytes = 4 if is_wide else self._compute_bytes

        def weights(layer: Layer) -> _Weights:
            matrices = [matrix for block in layer for matrix in block.matrices(shard)]
            return _weights(matrices, sum(block.vector_values(shard) for block in layer), precision)

        output, table = (model.embedding.matrices(shard) * 2)[:2]
        vectors = sum(b.vector_values(shard) for b in (model.embedding, *model.outer)) * is_first
        ends = _weights(list({*[output] * is_last, *[table] * is_first}), vectors, precision)
        layers = [
            (weights(la), layer_memory(la, job, residual_bytes), n) for la, n in counts.items()
        ]
        self._set_states(
            [(ends, 1), *((own, n) for own, _, n in layers)],
            sum(n * memory.adapter_parameters for _, memory, n in layers),
        )
        self._set_buffers(ends, max((own for own, _, _ in layers), default=ends), model)

        self._held_bytes = 0.0
        if framework.holds_inputs and job.zero == 3 and job.train != "full":
            self._held_bytes = 2 * len(indices) * model.embedding.hidden * residual_bytes
        kept = [[n * size for size in memory.kept] for _, memory, n in layers]
        share = (
            min(1, _GATHERED_LAYERS / max(len(indices), 1)) if "activations" in job.offloaded else 1
        )
        self._kept = Bytes(*(share * sum(sizes) for sizes in zip(*kept, strict=True)))
        self._working = max((memory.working for _, memory, _ in layers), default=Bytes())
        logit_bytes = _LOGIT_BYTES[job.loss] + 2 * (framework.keeps_logits and job.loss == "plain")
        self._logit_bytes = is_last * model.generates * output.outputs * logit_bytes
        # A loss taken in pieces sums the output layer's gradient while the logits are still alive.
        in_pieces = is_last and job.train == "full" and job.loss in ("chunked", "fused_linear")
        self._piece_bytes = in_pieces * 2 * output.inputs * output.outputs * self._compute_bytes
        self._final_bytes = 3 * model.embedding.hidden * residual_bytes

    def _set_states(self, weights: list[tuple[_Weights, int]], adapters: float) -> None:
        job, base = self._job, self.precision.base
        group = job.shard_group or job.dp * job.cp
        # Experts spread over data-parallel ranks have fewer copies left to shard over.
        expert_group = max(1, group * job.tp / max(job.ep, job.tp))

        def total(field: str, sharded: bool) -> float:
            return float(
                sum(
                    count
                    * getattr(own, field)
                    * (
                        own.expert_share / expert_group + (1 - own.expert_share) / group
                        if sharded
                        else 1
                    )
                    for own, count in weights
                )
            )

        def trained(stage: int) -> float:
            """This GPU's share of a state that ZeRO shards from `stage` on, in parameters."""
            if job.train == "full":
                return total("parameters", job.zero >= stage)
            return adapters / (group if job.zero >= stage else 1)

        if job.train == "full":
            wanted = job.master_weights or self._framework.master_weights
            own_dtype, has_master = base, wanted == "fp32" and DTYPES[base].bits < 32
        else:  # adapters are kept in fp32, unless the job is pure 16-bit
            own_dtype, has_master = "bf16" if job.master_weights == "none" else "fp32", False
        self._own_bytes = value_bytes(own_dtype)
        moments, fixed_dtype = OPTIMIZERS[job.optimizer]
        moment_bytes = value_bytes(
            fixed_dtype or job.optimizer_state or ("fp32" if has_master else own_dtype)
        )
        on_gpu = "optimizer" not in job.offloaded
        weights_bytes = total("size_bytes", job.zero == 3) * ("weights" not in job.offloaded)
        self._trained, self._unsharded_bytes = trained(4), total("size_bytes", False)
        gradient_bytes = value_bytes(job.grad_dtype or own_dtype)
        if self._framework.narrow_gradients and gradient_bytes > self._own_bytes:
            gradient_bytes += self._own_bytes
        self.states = States(
            weights=weights_bytes + (job.train != "full") * trained(3) * self._own_bytes,
            gradients=trained(2) * gradient_bytes,
            master_weights=on_gpu * has_master * 4 * trained(1),
            optimizer=on_gpu * moments * moment_bytes * trained(1),
        )
        # PyTorch's default update works on all tensors at once, and makes one more copy.
        is_unfused = moments > 1 and on_gpu and not (self._framework.fused_optimizer or fixed_dtype)
        self._update_bytes = is_unfused * moment_bytes * trained(1)

    def _set_buffers(self, ends: _Weights, layer: _Weights, model: Architecture) -> None:
        """Copies of weights and gradients that live only while the passes run."""
        job, is_full = self._job, self._job.train == "full"
        narrowing = min(1, self._compute_bytes / value_bytes(self.precision.base))
        self._copy_bytes = self._bucket_bytes = 0.0
        if job.zero == 3 and job.pp > 1:  # gathered once a step, not for each micro-batch
            self._copy_bytes = narrowing * self._unsharded_bytes + self._trained * self._own_bytes
        elif job.zero == 3 or "weights" in job.offloaded:
            self._copy_bytes = narrowing * (ends.size_bytes + _GATHERED_LAYERS * layer.size_bytes)
        elif is_full and narrowing < 1:  # autocast keeps a 16-bit copy of each weight
            self._copy_bytes = self._trained * self._compute_bytes
        if self.precision.quantised:  # one matrix at a time is expanded
            matrices = [m for block, _ in model.blocks for m in block.matrices(job.shard)]
            self._copy_bytes += (
                max((m.inputs * m.outputs for m in matrices), default=0) * self._compute_bytes
            )
        largest_bytes = is_full * max(ends.parameters, layer.parameters) * self._compute_bytes
        self._layer_gradient_bytes = largest_bytes
        if job.zero < 2 and job.dp > 1 and not self._framework.gradient_buffer:
            self._bucket_bytes = self._trained * self._own_bytes  # DDP copies them to reduce them

    def doubtful_bytes(self, parts: Parts) -> float:
        """A compiler may fuse a plain loss, and then keeps just the logits and their gradient."""
        is_compiled = self._job.compile and self._job.loss == "plain"
        return is_compiled * parts["logits"] * (1 - 4 / _LOGIT_BYTES["plain"])

    def at_peak(self, batch: int, context: int) -> Parts:
        job, states = self._job, self.states
        passes = max(1, job.global_batch // (batch * job.dp)) if job.global_batch else job.pp
        # Under 1F1B a stage holds a micro-batch for each stage from it on; interleaving adds more.
        interleaving = 1 + (job.virtual_stages > 1) * (job.pp - 1) / (job.pp * job.virtual_stages)
        in_flight = min((job.pp - self._stage) * interleaving, passes)
        tokens = batch * context / job.cp
        kept, working = tokens * self._kept.at(context), tokens * self._working.at(context)
        gradients = self._layer_gradient_bytes if job.optimizer_in_backward else states.gradients
        earlier = gradients * (passes > 1 or self._framework.gradient_buffer)
        sharded = self._layer_gradient_bytes * (job.zero >= 2)
        copies, update = self._copy_bytes, self._update_bytes * (not job.optimizer_in_backward)
        moments = (
            (
                earlier,
                kept * in_flight + tokens * self._final_bytes,
                tokens * self._logit_bytes,
                copies + self._piece_bytes,
            ),
            (earlier, kept * in_flight + working, 0.0, copies + sharded),
            (
                gradients,
                kept * (in_flight - 1) + working + tokens * self._held_bytes,
                0.0,
                copies + sharded,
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
