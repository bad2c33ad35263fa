"""What one layer keeps for backward, in bytes for each token on one GPU."""

from typing import NamedTuple

from ..models.architecture import Layer
from ..models.blocks import Attention, Block, Experts, Matrix, Norm
from ..models.training import Training, frameworks

_SCORE_BYTES = 6  # eager attention keeps 32-bit probabilities, and their 16-bit copy
_UNFUSED_NORM_BYTES = 4  # more than a fused RMSNorm: it saves its input at 32 bits, and its output
_BACKWARD_OUTPUTS = 1.5  # gradients alive at once, in outputs of the widest product
_TARGETS = {
    "qkv": ("q", "k", "v"),
    "query_up": ("q",),
    "latent_up": ("k", "v"),
    "attention_output": ("o",),
    "mixer_in": ("q", "k", "v"),
    "mixer_out": ("o",),
}


class Bytes(NamedTuple):
    """For one token: a fixed size, and more for each token of its sequence."""

    fixed: float = 0
    per_key: float = 0

    def at(self, context: int) -> float:
        return self.fixed + self.per_key * context


class LayerMemory(NamedTuple):
    kept: Bytes  # from its forward pass until its backward pass
    working: Bytes  # more, while its backward pass runs
    adapter_parameters: float


def _adapted_outputs(block: Block, matrix: Matrix, job: Training) -> list[float]:
    """The width of each adapter on this matrix. Fused projections have one each."""
    if job.train == "full":
        return []
    names = _TARGETS.get(matrix.name, ())
    if matrix.name.endswith("_up") and not names:
        names = ("gate", "up") if getattr(block, "gated", False) else ("up",)
    elif matrix.name.endswith("_down") and matrix.role != "attention":
        names = ("down",)
    widths = [matrix.outputs / max(len(names), 1)] * len(names)
    if isinstance(block, Attention) and matrix.name == "qkv":
        keys = job.shard.part(block.kv_heads) * block.head_dim
        widths = [matrix.outputs - (2 - block.keys_are_values) * keys, keys, keys]
    return [width for name, width in zip(names, widths, strict=True) if name in job.targets]


def layer_memory(layer: Layer, job: Training, residual_bytes: float) -> LayerMemory:
    """`residual_bytes` is the size of a value in the stream between layers."""
    framework, shard = frameworks()[job.framework], job.shard
    is_fused = job.compile or (framework.fused_ops if job.fused_ops is None else job.fused_ops)
    value_bytes = 4 if job.dtype in ("fp32", "tf32") else 2
    split = job.tp if job.sequence_parallel else 1
    saved = frozen_inputs = outputs = widest = scores = adapters = 0.0
    for block in layer:
        if isinstance(block, Norm):
            is_unfused = block.vectors == 1 and not is_fused  # LayerNorm is always one kernel
            saved += block.hidden * (residual_bytes + is_unfused * _UNFUSED_NORM_BYTES) / split
        own = block.saved(shard)
        saved += (own.inner + own.unfused * (not is_fused)) * value_bytes
        scores += own.scored_heads * _SCORE_BYTES * (job.attention == "eager")
        for index, matrix in enumerate(block.matrices(shard)):
            rows = block.top_k if isinstance(block, Experts) and matrix.role == "experts" else 1
            input_bytes = rows * matrix.inputs * value_bytes / (1 if index else split)
            widths = _adapted_outputs(block, matrix, job)
            adapters += matrix.copies * job.lora_rank * sum(matrix.inputs + w for w in widths)
            # Only a weight's own gradient needs its input.
            if job.train == "full" or widths:
                saved += input_bytes
            else:
                frozen_inputs += input_bytes
            outputs += rows * matrix.outputs * value_bytes
            widest = max(widest, rows * matrix.outputs * value_bytes)

    hidden_bytes = layer[0].hidden * residual_bytes / split
    backward = _BACKWARD_OUTPUTS * widest + 2 * hidden_bytes
    redone = Bytes(saved + frozen_inputs + backward, 2 * scores)
    if job.recompute == "full":
        return LayerMemory(Bytes(hidden_bytes), redone, adapters)
    if job.recompute == "none":
        return LayerMemory(Bytes(saved, scores), Bytes(backward, scores), adapters)
    if framework.selective == "alternate":
        return LayerMemory(Bytes(2 * hidden_bytes + outputs / 2), redone, adapters)
    return LayerMemory(Bytes(saved), Bytes(backward, 2 * scores), adapters)
