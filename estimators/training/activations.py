"""What one layer keeps for backward, in bytes for each token on one GPU."""

from typing import NamedTuple

from ...models.base.dtypes import DTYPES, LAYER_ROLES
from ...models.llm.architecture import Layer
from ...models.llm.blocks import Experts, Norm
from ...models.training.job import Training, frameworks
from ...models.training.rank_parameters import adapted_outputs

RESIDENT_LAYERS = 2  # of swapped activations: two buffers take turns, and the last two never leave
_SCORE_BYTES = 6  # eager attention keeps 32-bit probabilities, and their 16-bit copy
_UNFUSED_NORM_BYTES = 4  # more than a fused RMSNorm: it saves its input at 32 bits, and its output
_BACKWARD_OUTPUTS = 1.5  # gradients alive at once, in outputs of the widest product


class Bytes(NamedTuple):
    """For one token: a fixed size, and more for each token of its sequence."""

    fixed: float = 0
    per_key: float = 0

    def at(self, context: int) -> float:
        return self.fixed + self.per_key * context

    def plus(self, other: "Bytes", times: float = 1) -> "Bytes":
        return Bytes(self.fixed + times * other.fixed, self.per_key + times * other.per_key)


class LayerMemory(NamedTuple):
    kept: Bytes  # from its forward pass until its backward pass
    working: Bytes  # more, while its backward pass runs
    swapped: Bytes  # of what is kept, if activations are offloaded


def _score_bytes(job: Training) -> float:
    """A fused softmax keeps just its 16-bit output. Dropout adds a mask, and its own output."""
    if job.dropout is None or not job.has_fused_ops:
        return _SCORE_BYTES + bool(job.dropout)
    return 2 + 3 * job.dropout


def layer_memory(layer: Layer, job: Training, residual_bytes: float) -> LayerMemory:
    """`residual_bytes` is the size of a value in the stream between layers."""
    framework, parallel = frameworks()[job.framework], job.parallel
    has_fused_ops = job.has_fused_ops
    value_bytes = 4 if job.dtype in ("fp32", "tf32") else 2
    split = job.tp if job.sequence_parallel else 1
    narrow_bytes = min(DTYPES[job.dtype].bits / 8, value_bytes)
    saved_activations = frozen_inputs = outputs = widest = scores = 0.0
    for block in layer:
        if isinstance(block, Norm):
            is_unfused = block.vectors == 1 and not has_fused_ops  # LayerNorm is always one kernel
            saved_activations += (
                block.hidden * (residual_bytes + is_unfused * _UNFUSED_NORM_BYTES) / split
            )
        elif job.dropout and getattr(block, "role", None) != "shared_experts":
            saved_activations += (
                block.hidden / split
            )  # a byte of mask for each value added to the stream
        if isinstance(block, Experts) and framework.weighs_early:
            saved_activations -= block.top_k * block.hidden * value_bytes
        own = block.saved_activations(parallel)
        saved_activations += (own.inner + own.unfused * (not has_fused_ops)) * value_bytes
        scores += own.score_heads * _score_bytes(job) * (job.attention == "eager")
        for index, matrix in enumerate(job.matrices(block)):
            rows = block.top_k if isinstance(block, Experts) and matrix.role == "experts" else 1
            input_bytes = rows * matrix.inputs * value_bytes / (1 if index else split)
            # Only a weight's own gradient needs its input.
            if job.train == "full" or adapted_outputs(block, matrix, job):
                is_narrow = framework.narrow_inputs and matrix.role in LAYER_ROLES
                narrowing = narrow_bytes / value_bytes if is_narrow else 1
                saved_activations += input_bytes * job.saved_rank_share * narrowing
            else:
                frozen_inputs += input_bytes
            outputs += rows * matrix.outputs * value_bytes
            widest = max(widest, rows * matrix.outputs * value_bytes)

    hidden_bytes = layer[0].hidden * residual_bytes / split
    backward = _BACKWARD_OUTPUTS * widest + 2 * hidden_bytes
    redone = Bytes(saved_activations + frozen_inputs + backward, 2 * scores)
    if job.recompute == "full":
        return LayerMemory(Bytes(hidden_bytes), redone, Bytes(hidden_bytes))
    if job.recompute == "sqrt":  # it spans layers, and only inputs are swapped
        return LayerMemory(
            Bytes(saved_activations, scores), Bytes(backward, scores), Bytes(hidden_bytes)
        )
    if job.recompute == "none":
        kept, working = Bytes(saved_activations, scores), Bytes(backward, scores)
    elif framework.selective == "alternate":
        kept, working = Bytes(2 * hidden_bytes + outputs / 2), redone
    else:
        kept, working = Bytes(saved_activations), Bytes(backward, 2 * scores)
    # The rest is recomputed from the layer's input and attention's output, so those go whole.
    matrices = (matrix for block in layer for matrix in block.matrices(parallel))
    attended = sum(m.inputs for m in matrices if m.name == "attention_output") * value_bytes
    attended *= job.attention == "fused"
    whole = Bytes((1 - job.swapped_share) * min(hidden_bytes + attended, kept.fixed))
    return LayerMemory(kept, working, whole.plus(kept, job.swapped_share))
