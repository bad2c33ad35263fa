"""What one GPU holds of a trained model, layer by layer, before ZeRO shards it."""

from dataclasses import replace
from typing import NamedTuple

from ..base.dtypes import DTYPES, LAYER_ROLES, Precision, value_bytes
from ..llm.architecture import Architecture, Layer
from ..llm.blocks import Attention, Block, Matrix
from .job import OPTIMIZERS, Training, frameworks

_TARGETS = {
    "qkv": ("q", "k", "v"),
    "query_up": ("q",),
    "latent_up": ("k", "v"),
    "attention_output": ("o",),
    "mixer_in": ("q", "k", "v"),
    "mixer_out": ("o",),
}
BITSANDBYTES_DTYPES = ("nf4", "int8_weights")
# The formats whose kernels have a backward pass: those of bitsandbytes, GPTQ and AWQ.
TRAINABLE_DTYPES = (*BITSANDBYTES_DTYPES, "int4", "int3", "int2")


def training_precision(model: Architecture, job: Training) -> Precision:
    """Return the types in which a trainer holds the model's own weights.

    A checkpoint in a format with no backward pass, such as MXFP4, is dequantised as it loads.
    bitsandbytes replaces only linear layers, so it leaves experts, which are fused parameters.
    """
    stored = model.precision.quantised
    default = job.dtype if DTYPES[job.dtype].bits >= 16 else "bf16"
    if job.train != "full" and stored in TRAINABLE_DTYPES:
        default = stored
    elif job.train == "qlora" and not stored:
        default = "nf4"
    precision = model.precision.overridden(job.weight_dtype or default, None)
    is_quantised_on_load = (
        precision.quantised in BITSANDBYTES_DTYPES and precision.quantised != stored
    )
    if is_quantised_on_load and not job.quantised_experts:
        precision = replace(precision, roles=precision.roles - {"experts"})
    if precision.quantised and job.unquantised_dtype and job.zero < 3:
        return Precision(
            job.unquantised_dtype, precision.quantised, precision.roles, bits=precision.bits
        )
    return precision


def adapted_outputs(block: Block, matrix: Matrix, job: Training) -> list[float]:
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
        keys = job.parallel.per_rank(block.kv_heads) * block.head_dim
        widths = [matrix.outputs - (2 - block.keys_are_values) * keys, keys, keys]
    return [width for name, width in zip(names, widths, strict=True) if name in job.lora_modules]


class Holding(NamedTuple):
    """Counts of values, but for `size_bytes`, which is that of the model's own weights."""

    parameters: float
    size_bytes: float
    trained: float  # with a gradient
    gradients: float  # fewer, where products save projected inputs
    moments: float
    expert_share: float


class StateDtypes(NamedTuple):
    """The types of what is trained, its summed gradients, its master copy and its moments."""

    trained: str
    gradient: str
    master: str  # "none" where there is no such copy
    moment: str


class Widths(NamedTuple):
    """Bytes for each value."""

    trained: float
    gradient: float
    master: float
    moment: float
    compute: float


class RankParameters:
    def __init__(self, model: Architecture, job: Training) -> None:
        self._model, self._job = model, job
        self.precision = training_precision(model, job)
        framework, base = frameworks()[job.framework], self.precision.base
        if job.train == "full":
            master = job.master_weights or framework.master_weights
            own = base
        else:  # adapters are kept in fp32, unless the job is pure 16-bit
            master = job.master_weights or "fp32"
            narrow = "fp16" if job.dtype == "fp16" else "bf16"
            own = "fp32" if master == "fp32" else narrow
        if DTYPES[own].bits == 32 or not job.has_backward:
            master = "none"
        usual_moment = "fp32" if master == "fp32" else own
        moment = OPTIMIZERS[job.optimizer][1] or job.optimizer_state or usual_moment
        self.dtypes = StateDtypes(own, job.grad_dtype or own, master, moment)
        own_bytes = value_bytes(own)
        gradient_bytes = value_bytes(self.dtypes.gradient)
        if framework.narrow_gradients and gradient_bytes > own_bytes:
            gradient_bytes += own_bytes
        self.widths = Widths(
            own_bytes,
            gradient_bytes * job.has_backward,
            0 if master == "none" else value_bytes(master),
            value_bytes(moment),
            4 if job.dtype in ("fp32", "tf32") else 2,
        )

    def layer(self, layer: Layer) -> Holding:
        job = self._job
        pairs = [(block, matrix) for block in layer for matrix in job.matrices(block)]
        adapters = sum(
            matrix.copies
            * (job.lora_rank * (matrix.inputs + width) + (job.train == "dora") * width)
            for block, matrix in pairs
            for width in adapted_outputs(block, matrix, job)
        )
        vectors = sum(block.vector_parameters(job.parallel) for block in layer)
        return self._holding([m for _, m in pairs], vectors, adapters / job.adapter_sharing)

    def ends(self, is_first: bool, is_last: bool) -> Holding:
        """The token table and the output layer. A tied one is kept at both ends of a pipeline."""
        model, parallel = self._model, self._job.parallel
        output, table = (model.embedding.matrices(parallel) * 2)[:2]
        vectors = (
            sum(b.vector_parameters(parallel) for b in (model.embedding, *model.outer)) * is_first
        )
        return self._holding(list({*[output] * is_last, *[table] * is_first}), vectors, 0)

    def _holding(self, matrices: list[Matrix], vectors: float, adapters: float) -> Holding:
        job, precision = self._job, self.precision
        counts = [m.copies * (m.inputs + m.bias) * m.outputs for m in matrices]
        experts = sum(n for n, m in zip(counts, matrices, strict=True) if m.role == "experts")
        size_bytes = sum(map(precision.matrix_bytes, matrices))
        size_bytes += vectors * value_bytes(precision.base)
        parameters, each = sum(counts) + vectors, OPTIMIZERS[job.optimizer][0]
        moments = each * (trained := parameters if job.train == "full" else adapters)
        for matrix in matrices if job.optimizer_rank and each else ():
            short, long = sorted((matrix.inputs, matrix.outputs))
            if matrix.role in LAYER_ROLES:  # the moments of a projection, and the projection
                basis = short * max(2 / self.widths.moment, 1)  # never under 16 bits
                projected = (job.optimizer_rank or 0) * (each * long + basis)
                moments -= matrix.copies * max(each * short * long - projected, 0)
        weights = sum(m.copies * m.inputs * m.outputs for m in matrices if m.role in LAYER_ROLES)
        gradients = trained - (job.train == "full") * (1 - job.saved_rank_share) * weights
        share = job.trained_share
        kept = (share * trained, share * gradients, share * moments)
        return Holding(parameters, size_bytes, *kept, experts / max(parameters, 1))

    @property
    def expert_group(self) -> float:
        """Experts spread over data-parallel ranks have fewer copies left to shard over."""
        job = self._job
        return max(1, job.zero_group_size * job.tp / max(job.ep, job.tp))

    def share(self, holding: Holding, from_zero: int) -> float:
        """One GPU's, of a state that ZeRO shards from this stage on."""
        if self._job.zero < from_zero:
            return 1
        experts = holding.expert_share
        return experts / self.expert_group + (1 - experts) / self._job.zero_group_size

    def weights_bytes(self, holding: Holding) -> float:
        return (
            holding.size_bytes + (self._job.train != "full") * holding.trained * self.widths.trained
        )

    def state_bytes(self, holding: Holding) -> float:
        """Master weights and moments."""
        return holding.trained * self.widths.master + holding.moments * self.widths.moment
